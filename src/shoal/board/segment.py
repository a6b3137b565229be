"""Finds, creates and removes the files behind boards, and attaches to each once in a process."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakValueDictionary

import posix_ipc

from shoal.board import _error_text
from shoal.board._core import Attachment, format_segment, residents
from shoal.errors import BoardFull, BoardNotFound, Refused
from shoal.units import parse_size

PREFIX = "shoal."
DEFAULT_SIZE = 1 << 30
DEFAULT_KEYS = 65_536
SIZE_RANGE = range(1 << 20, (255 << 30) + 1)
KEYS_RANGE = range(1, 1 << 24)

_attachments: WeakValueDictionary[tuple[int, int], Attachment] = WeakValueDictionary()
_stand_ins: dict[str, int] | None = None  # within `stand_ins`, the file of each by its name


@dataclass(frozen=True)
class Request:
    """What the caller wants of a board. None is the default, or whatever an existing one has."""

    size: int | None
    max_keys: int | None
    mode: int
    group: str | int | None
    preallocate: bool

    def __post_init__(self) -> None:
        if self.size is not None and not _is_in(self.size, SIZE_RANGE):
            raise Refused(f"size is a number of bytes from 1 MiB to 255 GiB, not {self.size!r}")
        if self.max_keys is not None and not _is_in(self.max_keys, KEYS_RANGE):
            raise Refused(f"max_keys is from 1 to {KEYS_RANGE[-1]}, not {self.max_keys!r}")


def bytes_in(size: int | str | None) -> int | None:
    try:
        return parse_size(size) if isinstance(size, str) else size
    except ValueError as error:
        raise Refused(str(error)) from None


def _is_in(number: object, allowed: range) -> bool:
    return isinstance(number, int) and allowed.start <= number < allowed.stop


def path_of(name: str) -> Path:
    if not isinstance(name, str) or not re.fullmatch(r"[^/\0-\x1f]+", name):
        raise Refused(f"{name!r} is no name for a board: use letters, digits and '_.-'")
    if len(os.fsencode(name)) > 200:
        raise Refused("a board's name is at most 200 bytes long")
    return Path(_error_text.DIRECTORY, PREFIX + name)


def names() -> list[str]:
    return sorted(
        p.name.removeprefix(PREFIX) for p in Path(_error_text.DIRECTORY).glob(f"{PREFIX}?*")
    )


def _open(name: str) -> int | None:
    try:
        return int(posix_ipc.SharedMemory(f"/{path_of(name).name}").fd)
    except posix_ipc.ExistentialError:
        return None
    except posix_ipc.PermissionsError:
        raise PermissionError(
            f'no permission to open board "{name}": its creator can share it with mode= and group='
        ) from None


def _fill(name: str, fd: int, request: Request) -> None:
    size = request.size or DEFAULT_SIZE
    # Keys take 512 bytes each, and by default at most a quarter of the board.
    max_keys = request.max_keys or min(DEFAULT_KEYS, size // 2048)
    if not format_segment(name, fd, size, max_keys, int.from_bytes(os.urandom(8))):
        raise Refused(
            f"{max_keys} keys, at 512 bytes each, leave no room for values in "
            f"{_error_text.size_text(size)}: raise size or lower max_keys"
        )
    if request.preallocate:
        try:
            os.posix_fallocate(fd, 0, size)
        except OSError:
            raise BoardFull(_error_text.no_tmpfs(None, size)) from None
    if request.group is not None:
        try:
            shutil.chown(f"/proc/self/fd/{fd}", group=request.group)
        except LookupError as error:
            raise Refused(f'board "{name}": {error}') from None
    os.fchmod(fd, request.mode)


def _create(name: str, request: Request) -> bool:
    """Builds the board in a file with no name, and then names it. False if another was first."""
    directory = os.open(_error_text.DIRECTORY, os.O_PATH)
    try:
        with open(os.open(".", os.O_TMPFILE | os.O_RDWR, 0o600, dir_fd=directory), "rb") as file:
            _fill(name, file.fileno(), request)
            os.link(f"/proc/self/fd/{file.fileno()}", path_of(name).name, dst_dir_fd=directory)
    except FileExistsError:
        return False
    finally:
        os.close(directory)
    return True


@contextmanager
def stand_ins() -> Iterator[None]:
    """Meanwhile, opening a board that does not exist gives one that no other process can find.

    It is for importing a program only to check it, which must leave no board behind.
    """
    global _stand_ins
    before, files = _stand_ins, dict[str, int]()
    _stand_ins = files if before is None else before
    try:
        yield
    finally:
        _stand_ins = before
        for fd in files.values():
            os.close(fd)


def _open_stand_in(name: str, request: Request, files: dict[str, int]) -> int:
    if name not in files:
        with open(os.open(_error_text.DIRECTORY, os.O_TMPFILE | os.O_RDWR, 0o600), "rb") as file:
            _fill(name, file.fileno(), replace(request, preallocate=False))
            files[name] = os.dup(file.fileno())
    return os.open(f"/proc/self/fd/{files[name]}", os.O_RDWR)


def _attach(name: str, fd: int) -> Attachment:
    file = os.fstat(fd)
    if known := _attachments.get((file.st_dev, file.st_ino)):
        os.close(fd)
        return known
    try:
        return _attachments.setdefault((file.st_dev, file.st_ino), Attachment(name, fd))
    except Exception:
        os.close(fd)
        raise


def attach(name: str, request: Request, create: bool) -> tuple[Attachment, bool]:
    """The attachment, and whether this call created the board."""
    created = False
    while (fd := _open(name)) is None:
        if _stand_ins is not None:
            fd = _open_stand_in(name, request, _stand_ins)
            break
        if not create:
            raise BoardNotFound(f'there is no board named "{name}"')
        created = _create(name, request)
    attachment = _attach(name, fd)
    for field in ("size", "max_keys"):
        wanted, actual = getattr(request, field), getattr(attachment, field)
        if wanted is not None and wanted > actual:
            raise Refused(
                f'board "{name}" exists with {field} {actual}, less than the {wanted} asked for: '
                "ask for less, or remove it and create it again"
            )
    return attachment, created


def is_removed(attachment: Attachment) -> bool:
    return _stand_ins is None and os.fstat(attachment.fd).st_nlink == 0


def leave_removed_boards() -> None:
    """No process can attach to a removed board, so ephemeral keys need not keep it in memory."""
    for attachment in list(residents):
        with suppress(KeyError):
            if is_removed(attachment):
                residents.remove(attachment)


def remove(name: str) -> None:
    """Unlink a board. Open handles and views go on, and its memory returns after the last."""
    try:
        path_of(name).unlink()
    except FileNotFoundError:
        raise BoardNotFound(f'there is no board named "{name}"') from None
    leave_removed_boards()
