"""Where a log's rotations are, what they are called, and the order in which they were made."""

import os
import re
import shlex
import stat
import time
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import groupby, islice, pairwise
from pathlib import Path
from typing import NamedTuple

from shoald.kinds.capture._unpacking import PACKED_SUFFIXES

LOGROTATE_CONFIG = Path("/etc/logrotate.conf")
LOGROTATE_DIRECTORY = Path("/etc/logrotate.d")
_MAX_SUBDIRECTORIES = 64
_MAX_PAST = 16
_STANZA = re.compile(r"((?:^[ \t]*[\"'/~][^{\n]*\s*)+)\{(.*?)^[ \t]*\}", re.MULTILINE | re.DOTALL)
_OLDDIR = re.compile(r"^[ \t]*olddir[ \t=]+(\S.*?)[ \t]*$", re.MULTILINE)
_SORTABLE_DATE = re.compile(r"20[2-9]\d|1\d{9}")


class Rotation(NamedTuple):
    age: int  # the time of its last line in ns, as far as that is known; it rises along a listing
    path: Path
    inode: int
    modified_ns: int
    label: str  # its number or date
    is_doubtful: bool  # named like app.1.log, which may as well be another worker's log


class PastRotations:
    """The newest of the rotations that are read, or were there before the capture first started.

    Each is known by its time of modification, which outlasts a rename and most compression. These
    times are only compared for equality, so it does not matter how the clock was set.
    """

    def __init__(self, times: Iterable[int] = ()) -> None:
        self.times = list(times)[-_MAX_PAST:]

    @classmethod
    def of(cls, listed: Iterable[Rotation]) -> "PastRotations":
        return cls(each.modified_ns for each in listed)

    def has(self, rotation: Rotation, reading: Rotation | None = None) -> bool:
        """A burst may give one time to a past rotation, the one being read, and the next."""
        is_shared = reading is not None and reading.modified_ns == rotation.modified_ns
        return rotation.modified_ns in self.times and not is_shared

    @property
    def is_complete(self) -> bool:
        return len(self.times) < _MAX_PAST

    def after(self, listed: list[Rotation]) -> list[Rotation]:
        """Those that follow all of these in a listing."""
        end = max((index + 1 for index, each in enumerate(listed) if self.has(each)), default=0)
        if end or self.is_complete:
            return listed[end:]
        return [each for each in listed if each.age > min(self.times)]  # not those it forgot

    def strays(self, listed: list[Rotation], index: int) -> list[Rotation]:
        """Those that are listed before the one being read, and yet are certainly not past.

        A log's first numbers may run either way, so reading may have begun at the wrong end.
        """
        scheme = _scheme(listed[index])
        is_certain = self.is_complete and {*self.times} <= {each.modified_ns for each in listed}
        if scheme[0] != "number" or not is_certain:
            return []
        return [each for each in listed[:index] if _scheme(each) == scheme and not self.has(each)]


def unpacked_name(path: Path) -> str:
    return path.stem if path.suffix in PACKED_SUFFIXES else path.name


def _names(log: Path) -> re.Pattern[str]:
    name, stem, suffix = map(re.escape, (log.name, log.stem, log.suffix))
    return re.compile(
        rf"{name}[._-](\d[\d._T:Z-]*(?:\.backup)?|old)(?:{suffix})?"
        rf"|{stem}[._-](\d{{6}}[\d._T:Z-]*|\d{{2,4}}[._-]\d\d[._-][\d._T:Z-]+){suffix}"
        rf"|{stem}[._-](\d{{1,5}}){suffix}"
    )


def is_rotation_among(path: Path, logs: Container[Path]) -> bool:
    """Whether `path` is named like a rotation of one of `logs`. app-2.log is a log of its own."""
    name = unpacked_name(path)
    for cut in re.finditer(r"(?<=[^.])[._-](?=\d|old)", name):
        start = name[: cut.start()]
        for log in path.with_name(start), path.with_name(start + Path(name).suffix):
            match = log != path and log in logs and _names(log).fullmatch(name)
            if match and (not match[3] or cut[0] == "."):
                return True
    return False


def rotations(log: Path, past: PastRotations, reading: int | None = None) -> list[Rotation]:
    """The rotations of `log`, oldest first. `reading` is the inode of the one after `past`."""
    found = _scan(log)
    while found != (found := _scan(log)):  # a rotation renames its files one by one
        pass
    present = time.time_ns()
    with suppress(OSError):  # a file server's clock may be ahead
        present = max(present, log.stat().st_mtime_ns)
    ordered: list[tuple[int, int, Rotation]] = []
    for _, scheme in groupby(sorted(found, key=_scheme), _scheme):
        # Late compression, or a writer that went on, gives a file a time after its successor's.
        age = None
        for rank, rotation in enumerate(reversed(_by_name(list(scheme), present, past, reading))):
            age = rotation.age if age is None else min(age, rotation.age)
            ordered.append((age, -rank, rotation._replace(age=age)))
    return [rotation for *_, rotation in sorted(ordered)]


def _scheme(rotation: Rotation) -> tuple[str, bool, Path]:
    is_number = rotation.label.isdecimal() and len(rotation.label) < 6
    kind = "number" if is_number else "date" if _SORTABLE_DATE.match(rotation.label) else "other"
    return kind, rotation.is_doubtful, rotation.path.parent


def _by_name(
    scheme: list[Rotation], present: int, past: PastRotations, reading: int | None
) -> list[Rotation]:
    """Rotations that are named alike, oldest first."""
    kind = _scheme(scheme[0])[0]
    if kind == "other":
        return sorted(scheme)
    rising = sorted(scheme, key=lambda each: [int(n) for n in re.findall(r"\d+", each.label)])
    return rising if kind == "date" or _counts_up(rising, present, past, reading) else rising[::-1]


def _counts_up(
    rising: list[Rotation], present: int, past: PastRotations, reading: int | None
) -> bool:
    """Most programs give the oldest the highest number. Log4j and some others count up."""
    if rising[-1].path.suffix in PACKED_SUFFIXES and rising[0].path.suffix not in PACKED_SUFFIXES:
        return False
    # The past ones came first, then the one being read, then the rest. Times only settle a tie.
    current = [each.modified_ns for each in rising if each.inode == reading]
    stages = [1 if each.modified_ns in current else 0 if past.has(each) else 2 for each in rising]
    # Once the oldest are forgotten they pass for unread, but the order of the others is known.
    places = [past.times.index(each.modified_ns) for each in rising if past.has(each)]
    if trend := _trend(stages if past.is_complete else places):
        return trend > 0
    # If the clock has stepped back since the oldest was written, the newest only seem older.
    is_backdated = rising[0].age <= present < rising[-1].age
    is_packed = [each.path.suffix in PACKED_SUFFIXES for each in rising]
    trend = _trend(each.age for each in rising) or -_trend(is_packed)  # old ones are compressed
    return trend > 0 and not is_backdated


def _trend(numbers: Iterable[int]) -> int:
    """How many more rises there are than falls."""
    return sum((one < following) - (one > following) for one, following in pairwise(numbers))


def _scan(log: Path) -> list[Rotation]:
    found: dict[Path, Rotation] = {}
    inodes = set()
    with suppress(OSError):
        inodes.add(log.stat().st_ino)
    for target in dict.fromkeys([log, Path(os.path.realpath(log))]):
        names = _names(target)
        for directory in _directories(target):
            # Plain names come first: a compressed twin may be half written.
            for name in sorted(name for name in _list(directory) if name.startswith(target.stem)):
                path = directory / name
                match = names.fullmatch(unpacked_name(path))
                if match and (plain := directory / match[0]) not in found:
                    with suppress(OSError):
                        status = path.stat()
                        if stat.S_ISREG(status.st_mode) and status.st_ino not in inodes:
                            inodes.add(status.st_ino)
                            label, age = match[match.lastindex or 0], status.st_mtime_ns
                            found[plain] = Rotation(
                                age, path, status.st_ino, age, label, bool(match[3])
                            )
    return list(found.values())


def beside(log: Path, inode: int) -> Iterator[Path]:
    """The other names that `inode` has where the rotations of `log` may be."""
    for target in dict.fromkeys([log, Path(os.path.realpath(log))]):
        for directory in _directories(target):
            for path in (directory / name for name in _list(directory)):
                with suppress(OSError):
                    status = path.stat()
                    if status.st_ino == inode and stat.S_ISREG(status.st_mode) and path != log:
                        yield path


def _list(directory: Path) -> list[str]:
    try:
        return os.listdir(directory)
    except OSError:
        return []


def _directories(log: Path) -> list[Path]:
    """The log's own, those in it that have no log of that name, and logrotate's `olddir`."""
    inner: list[Path] = []
    with suppress(OSError), os.scandir(log.parent) as entries:
        inner = [Path(each) for each in islice(filter(_is_directory, entries), _MAX_SUBDIRECTORIES)]
    archives = [each for each in sorted(inner) if not os.path.lexists(each / log.name)]
    return list(dict.fromkeys([log.parent, *archives, *_olddirs(log)]))


def _is_directory(entry: os.DirEntry[str]) -> bool:
    return entry.is_dir() and not entry.name.startswith(".")


def _olddirs(log: Path) -> Iterator[Path]:
    configs = [LOGROTATE_CONFIG, *(LOGROTATE_DIRECTORY / n for n in _list(LOGROTATE_DIRECTORY))]
    for config in configs:
        with suppress(OSError, ValueError):
            if "olddir" not in (text := config.read_text(errors="replace")):
                continue
            scopes = [_STANZA.sub("", text)] + [
                body
                for logs, body in _STANZA.findall(text)
                if any(fnmatchcase(str(log), glob) for glob in shlex.split(logs))
            ]
            for found in _OLDDIR.findall("\n".join(scopes)):
                yield Path(os.path.normpath(log.parent / found.strip("\"'")))
