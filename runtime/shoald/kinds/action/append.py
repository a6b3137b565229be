"""`append`: add the record to a file as a JSON line, once however often its task is delivered.

Under a lock, the handler looks for the line in the file and writes it only if it is not there. So
there is no second record of what was written, which a kill could leave out of step with the file.
"""

import fcntl
import json
import os
import stat
from pathlib import Path

from shoal.errors import ShoalError
from shoald.kinds.action._base import Action, ActionInput, Invocation
from shoald.needs import Needs

# A first attempt is searched for too, but only near the end: after a reboot, the journal may bring
# back the last few tasks as new.
_RECENT_BYTES = 1 << 18
_BLOCK_BYTES = 1 << 20
_OPENING = b'{"id": '


class AppendAction(Action, frozen=True, kw_only=True, tag="append"):
    """Appends the decision's record to a file, as a JSON line.

    The line is on disk before a durable task is done. The handler locks the file and looks for its
    line before it writes, so a task that comes again after a kill adds nothing, and half a record
    is removed. The file is opened anew each time, and may be rotated; only the present file is
    searched. With several workers, lines may be out of order: sort them by `time`.
    """

    path: Path
    """The file to append to."""

    def needs(self, directory: Path) -> Needs:
        return Needs(writes=[self.path])

    def describe(self, given: ActionInput) -> str:
        return f"append to {self.path}: {given.json_line().decode().strip()}"

    def perform(self, run: Invocation) -> dict[str, bool]:
        line = run.json_line()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            fd = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
            try:
                if not stat.S_ISREG(os.fstat(fd).st_mode):
                    raise ShoalError(f"cannot append to {self.path}: it is not a regular file")
                fcntl.flock(fd, fcntl.LOCK_EX)
                size = _end_last_line(fd)
                start = 0 if run.task.attempt > 1 else max(0, size - _RECENT_BYTES - len(line))
                is_new = not _contains(fd, line, start, size)
                if is_new:
                    _write(fd, line, size)
                fcntl.flock(fd, fcntl.LOCK_UN)
                if self.durable:
                    os.fdatasync(fd)
            finally:
                os.close(fd)
        except OSError as error:
            raise ShoalError(f"cannot append to {self.path}: {error.strerror}") from None
        return {"appended": is_new}


def _end_last_line(fd: int) -> int:
    """Make the file end in a newline, and return its size.

    Half a record is removed, since its task will run again. Any other text is given a newline.
    """
    size = end = os.fstat(fd).st_size
    if size == 0 or os.pread(fd, 1, size - 1) == b"\n":
        return size
    line_start = 0
    while end and not line_start:
        start = max(0, end - _BLOCK_BYTES)
        newline = os.pread(fd, end - start, start).rfind(b"\n")
        line_start, end = start + newline + 1 if newline >= 0 else 0, start
    last = os.pread(fd, size - line_start, line_start)
    if _OPENING.startswith(last[: len(_OPENING)]) and not _is_json(last):
        os.ftruncate(fd, line_start)
        return line_start
    return size + os.write(fd, b"\n")


def _is_json(text: bytes) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _contains(fd: int, line: bytes, start: int, end: int) -> bool:
    """Search backward, in blocks that overlap by the length of the line."""
    while end > start:
        begin = max(start, end - _BLOCK_BYTES)
        if line in os.pread(fd, end - begin + len(line), begin):
            return True
        end = begin
    return False


def _write(fd: int, line: bytes, size: int) -> None:
    try:
        while line:
            line = line[os.write(fd, line) :]
    except OSError:
        os.ftruncate(fd, size)
        raise
