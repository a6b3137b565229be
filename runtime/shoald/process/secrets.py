"""Keeping what came from the environment out of logs and messages."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote, quote_plus

_SHORT = 6  # a value shorter than this turns up inside other words by chance


class Secrets:
    """Values that must not be shown, each with the name of its environment variable."""

    def __init__(self, values: Mapping[str, str] | None = None) -> None:
        self._names: dict[str, str] = {}
        self._pattern: re.Pattern[str] | None = None
        self._learn({form: name for name, v in (values or {}).items() for form in _spellings(v)})

    def include(self, other: "Secrets") -> None:
        """Hide what `other` hides as well."""
        self._learn(other._names)

    def hide(self, text: str) -> str:
        """`text` with each secret replaced by `${ITS_NAME}`."""
        if self._pattern is None:
            return text
        return self._pattern.sub(lambda found: f"${{{self._names[found[0]]}}}", text)

    def _learn(self, names: Mapping[str, str]) -> None:
        self._names |= names
        choices = [
            re.escape(form) if len(form) >= _SHORT else rf"(?<!\w){re.escape(form)}(?!\w)"
            for form in sorted(self._names, key=len, reverse=True)
        ]
        self._pattern = re.compile("|".join(choices)) if choices else None

    def __repr__(self) -> str:
        return f"Secrets({sorted(set(self._names.values()))})"


def hidden_in(data: Any, hide: Callable[[str], str]) -> Any:
    """JSON-able data, with its text and its names passed through `hide`."""
    if isinstance(data, dict):
        return {hide(str(name)): hidden_in(item, hide) for name, item in data.items()}
    if isinstance(data, list):
        return [hidden_in(item, hide) for item in data]
    return hide(data) if isinstance(data, str) else data


def _spellings(value: str) -> set[str]:
    """The ways in which a value reaches a message: as it is, quoted, in a URL, or line by line."""
    raw = value.encode(errors="surrogateescape")
    forms = {value, value.strip(), repr(value)[1:-1], repr(raw)[2:-1], json.dumps(value)[1:-1]}
    forms |= {quote(raw), quote(raw, safe=""), quote_plus(raw)}
    forms |= {line.strip() for line in value.splitlines() if len(line.strip()) >= _SHORT}
    return forms if value.strip() else set()
