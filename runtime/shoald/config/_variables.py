"""Where a config's `${VARIABLES}` come from: the environment, or else the file beside it."""

import os
import re
from functools import cached_property
from pathlib import Path

# As systemd reads an EnvironmentFile: a value in quotes may span lines, and "#" ends no value.
_ASSIGNMENT = re.compile(
    r"""^[ \t]*(\w+)[ \t]*=[ \t]*(?:('[^']*'|"(?:[^"\\]|\\.)*")[ \t]*$|((?:[^\\\n]|\\.)*))""",
    re.MULTILINE | re.DOTALL,
)


class Variables:
    """The file is the one that the unit reads. It is opened only for what the environment lacks."""

    def __init__(self, config_path: Path | None = None) -> None:
        self._path = config_path and config_path.with_suffix(".env")
        self._trouble = ""

    def get(self, name: str) -> str | None:
        return os.environ[name] if name in os.environ else self._in_file.get(name)

    def about_missing(self, names: list[str]) -> str:
        them = "them" if len(names) > 1 else "it"
        where = f", or put {names[0]}=... in {self._path}{self._trouble}" if self._path else ""
        return (
            f"the environment has no {', '.join(names)}: set {them}{where}; "
            f"for the text itself, write $${{{names[0]}}}"
        )

    @cached_property
    def _in_file(self) -> dict[str, str]:
        try:
            text = self._path.read_text("utf-8-sig") if self._path else ""
        except FileNotFoundError:
            return {}
        except (OSError, UnicodeDecodeError) as error:
            self._trouble = f" (which cannot be read: {getattr(error, 'strerror', 'not UTF-8')})"
            return {}
        if re.search(r"^export ", text, re.MULTILINE):
            self._trouble = ' (without "export", which systemd does not take)'
        return {name: _value(quoted, bare) for name, quoted, bare in _ASSIGNMENT.findall(text)}


def _value(quoted: str, bare: str) -> str:
    if quoted.startswith("'"):
        return quoted[1:-1]
    escape = r'\\\n|\\(["\\`$])' if quoted else r"\\\n|\\(.)"
    return re.sub(escape, r"\1", quoted[1:-1] or bare.strip())
