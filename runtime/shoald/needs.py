"""What a part of a config needs of the machine."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import tzinfo
from importlib import import_module
from pathlib import Path
from typing import Self

from shoal.extras import needs_extra
from shoald.fields import ConfigTable
from shoald.process.user_code import resolve, search_path

# A device in an argument, unless it is one of those that every unit has.
_DEVICE = re.compile(
    r"(?<![\w./-])/dev/(?!(?:null|zero|full|u?random|tty|std\w+|fd|shm|log|tcp|udp)\b)"
    r"(?:serial/[\w./:+-]+|[\w./+-]+)"
)
_SERIAL_PORT = re.compile(r"/dev/(?:(tty[A-Za-z]+)\d|serial)")
_USB_SERIAL = "ttyUSB", "ttyACM"


@dataclass(frozen=True, kw_only=True)
class Needs:
    """`shoal check` and `shoal doctor` say what is missing, and `shoal unit` opens up to it.

    - `reads` and `writes` are files, and `visible` are other paths that it looks at.
    - `programs` are sought on the PATH, and `calls` are "module:function" names.
    - `devices` are values for systemd's DeviceAllow, `groups` are groups that its user must be in,
      and `ports` are those that it listens on.
    - `sees_processes` is true if it looks at other users' processes.
    """

    extras: Mapping[str, str] = field(default_factory=dict)  # each with a module that it brings
    programs: Sequence[str] = ()
    search_path: str | None = None  # for `programs`, if it is not the daemon's own PATH
    calls: Sequence[str] = ()
    reads: Sequence[Path] = ()
    writes: Sequence[Path] = ()  # files, which may have to be created
    visible: Sequence[Path] = ()  # other paths, which the unit must not hide
    devices: Sequence[str] = ()
    groups: Sequence[str] = ()
    ports: Sequence[int] = ()
    sees_processes: bool = False  # of other users; any code of the user's own may want to

    @classmethod
    def to_run(cls, argv: Sequence[str], search_path: str | None = None) -> Self:
        paths = [found for word in argv for found in _DEVICE.findall(word)]
        ports = [port for path in paths if (port := _SERIAL_PORT.match(path))]
        # Whole classes, since a port may be plugged in later, or come back under a new number.
        classes = [f"char-{c}" for port in ports for c in ([port[1]] if port[1] else _USB_SERIAL)]
        return cls(
            devices=[*classes, *paths],
            groups=["dialout"] * bool(ports),
            programs=argv[:1],
            search_path=search_path,
            visible=[Path(word) for word in argv if word.startswith("/")],
            sees_processes=True,
        )

    def import_extras(self) -> None:
        """Raise a ShoalError that says how to install an extra, if one is missing."""
        for extra, module in self.extras.items():
            with needs_extra(extra):
                import_module(module)

    def missing(self, directory: Path) -> Iterator[str]:
        """The programs that are absent. An absent extra or function raises a ShoalError."""
        self.import_extras()
        for call in self.calls:
            resolve(call, directory)
        for name in self.programs:
            program = os.path.join(directory, name) if "/" in name else name
            if not shutil.which(program, path=self.search_path or search_path()):
                yield f"there is no program {name}, or it is not executable"


class Part(ConfigTable, frozen=True, kw_only=True):
    """A table of the config that checks its own fields, and may need something of the machine."""

    def check(self) -> None:
        """Raise ConfigError(field, why) for a mistake that the fields' types let through."""

    def needs(self, directory: Path) -> Needs:
        """`directory` is the config's. Fields of type Path have been joined to it already."""
        return Needs()

    def warnings(self, directory: Path, zone: tzinfo) -> Iterable[str]:
        """What else a look at this machine shows to be wrong, once its needs are met."""
        return ()
