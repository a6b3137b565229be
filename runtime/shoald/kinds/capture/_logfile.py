"""One open log file, plain or compressed, and the mark by which it is known again."""

import os
import stat
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from shoal.errors import ShoalError
from shoald.kinds.capture._decoding import BLOCK_BYTES, MAX_LINE_BYTES, exact_codec, newline_of
from shoald.kinds.capture._lines import QUIET_SECONDS, LineCapture, LineReader
from shoald.kinds.capture._unpacking import PACKED_SUFFIXES, Unpacker

ANCHOR_BYTES = 512
_COUNTED_BYTES = 256 << 20


class FilePosition(NamedTuple):
    """A mark: an offset in a file, and what identifies that file after a rename or a copy.

    An inode number is not enough: they are reused, and a truncated file keeps its own. So a mark
    also has an anchor, the checksum of the last bytes that were seen. An empty file has none.
    """

    offset: int
    inode: int
    modified_ns: int
    anchor_end: int
    anchor: int


class LogFile:
    def __init__(self, path: Path, spec: LineCapture, tick: Callable[[], None]) -> None:
        self.path = path
        self.fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        status = os.fstat(self.fd)
        if not stat.S_ISREG(status.st_mode):
            os.close(self.fd)
            raise ShoalError(f"cannot follow {path}: it is not a regular file")
        self.inode = status.st_ino
        self.watch = -1
        is_packed = path.suffix in PACKED_SUFFIXES
        self.unpacker = Unpacker(self.fd, path.suffix, tick) if is_packed else None
        self._spec = spec
        self.seek(0)

    @property
    def position(self) -> FilePosition:
        return FilePosition(*self.mark)

    def seek(self, offset: int) -> None:
        modified_ns = self.modified_ns()  # first, so that any change after the read shows in it
        self.head = self.read_at(0, ANCHOR_BYTES)
        self.read_to = offset
        self.is_at_end = False
        self.last_growth = time.monotonic()
        self._counted = (0, 1)
        anchored = self._before(offset) if offset > len(self.head) else self.head
        end = max(offset, len(self.head))
        # A FilePosition, as a list: its offset moves with every line that is committed.
        self.mark = [offset, self.inode, modified_ns, end, zlib.crc32(anchored)]
        self.lines = LineReader(self._spec, offset, self.head[:4], self._before(offset))

    def seek_end(self) -> None:
        """Go to the end, or to the start of a line that is still being written."""
        status = os.fstat(self.fd)
        newline = newline_of(exact_codec(self._spec.encoding, self.head[:4]))
        end = status.st_size - status.st_size % len(newline)
        if time.time() - status.st_mtime < QUIET_SECONDS:
            start = max(0, end - MAX_LINE_BYTES)
            text, at = self.read_at(start, end - start), end
            while (at := text.rfind(newline, 0, at)) > 0 and at % len(newline):
                pass
            end = start if at < 0 else start + at + len(newline)
        self.seek(end)

    def holds(self, mark: FilePosition) -> bool:
        """Whether this file has the bytes that were last seen in the file of `mark`."""
        return zlib.crc32(self._before(mark.anchor_end)) == mark.anchor

    def may_be_truncated(self) -> bool:
        """If so, the next `read` gives None."""
        if self.unpacker:
            return False
        mark = self.position
        return not self.holds(mark) if mark.anchor_end else self.modified_ns() != mark.modified_ns

    def read(self) -> bytes | None:
        """The next block: empty at the end, and None if the file may have been truncated.

        With no anchor, or no growth, only the file's time can show that.
        """
        block = self.read_at(self.read_to, BLOCK_BYTES)
        end, mark = self.read_to + len(block), self.position
        anchor, status = zlib.crc32(self._before(end)), os.fstat(self.fd)
        is_touched = status.st_mtime_ns != mark.modified_ns and not self.unpacker
        # Checked last, so that it also catches a truncation during the reads above.
        if not self.holds(mark) or (not mark.anchor_end and (block or is_touched)):
            return None
        if block:
            self.read_to, self.last_growth = end, time.monotonic()
            self.mark[2:] = status.st_mtime_ns, end, anchor
        elif is_touched and status.st_size == end:
            return None
        self.is_at_end = not block
        return block

    def read_at(self, offset: int, size: int) -> bytes:
        if self.unpacker:
            return self.unpacker.read_at(offset, size)
        return os.pread(self.fd, size, offset)

    def place(self, end: int) -> str:
        """PATH:LINE of the line that ends at `end`, or the byte if lines are costly to count."""
        offset, number = self._counted if self._counted[0] < end else (0, 1)
        if end - offset > _COUNTED_BYTES or self.unpacker:
            return f"{self.path}, the line that ends at byte {end}"
        newline = newline_of(exact_codec(self._spec.encoding, self.head[:4]))
        while (left := end - len(newline) - offset) > 0:
            if not (block := self.read_at(offset, min(1 << 20, left))):
                break
            offset, number = offset + len(block), number + block.count(newline)
        self._counted = offset, number
        return f"{self.path}:{number}"

    def size(self) -> int:
        """As it is stored."""
        return os.fstat(self.fd).st_size

    def modified_ns(self) -> int:
        return os.fstat(self.fd).st_mtime_ns

    def is_deleted(self) -> bool:
        return os.fstat(self.fd).st_nlink == 0

    def close(self) -> None:
        if self.unpacker:
            self.unpacker.close()
        os.close(self.fd)

    def _before(self, end: int) -> bytes:
        start = max(0, end - ANCHOR_BYTES)
        return self.read_at(start, end - start)
