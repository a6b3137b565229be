"""The file that takes the journal's writes first, at the cost of one block and one sync each.

A frame is a salt, a length, a checksum and its data, and starts a block of its own, so a torn write
spoils no earlier one. The log is the frames from the start of the file that have the present salt.
A new salt therefore empties it, and its blocks are used again, which syncs faster than an append.
"""

import errno
import mmap
import os
import struct
from pathlib import Path
from zlib import crc32

from shoal import storage

BLOCK = 4096
FIRST_SIZE, FULL_SIZE = 8 * BLOCK, 256 * BLOCK
LARGEST_DATA = 64 << 10
_HEADER = struct.Struct("<8sII")


class RedoLog:
    """Its user makes the file, keeps writers apart, and knows the salt and where the frames end."""

    def __init__(self, path: Path) -> None:
        self._path = path
        flags = os.O_RDWR | os.O_DSYNC
        try:
            descriptor = os.open(path, flags | os.O_DIRECT)
        except OSError as error:
            if error.errno != errno.EINVAL:  # which says that the file system has no direct I/O
                raise
            descriptor = os.open(path, flags)
        self._file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115
        self._buffer = _aligned(LARGEST_DATA + BLOCK)
        self._size = 0  # the file is at least this long

    def close(self) -> None:
        self._file.close()

    def write(self, salt: bytes, start: int, data: bytes) -> int:
        """Put a frame on disk, and return where the next one starts."""
        frame = _HEADER.pack(salt, len(data), crc32(data)) + data
        length = _whole_blocks(len(frame))
        if start + length > self._size:
            self._grow(start + length)
        self._buffer[: len(frame)] = frame
        self._write(memoryview(self._buffer)[:length], start)
        return start + length

    def erase(self, start: int) -> None:
        """Take back the last frame."""
        self._write(_aligned(BLOCK), start)

    def read(self, salt: bytes, known_end: int) -> list[bytes]:
        content = _aligned(os.fstat(self._file.fileno()).st_size + BLOCK)
        os.preadv(self._file.fileno(), [content], 0)
        return frames_in(content, self._path, salt, known_end)

    def _grow(self, least: int) -> None:
        size = os.fstat(self._file.fileno()).st_size // BLOCK * BLOCK
        if size < least:
            more = max(least, min(max(2 * size, FIRST_SIZE), FULL_SIZE)) - size
            self._write(_aligned(more), size)
            size += more
        if not self._size:  # the file may have been put there by hand
            storage.sync_directory(self._path.parent)
        self._size = size

    def _write(self, blocks: memoryview | mmap.mmap, start: int) -> None:
        if os.pwrite(self._file.fileno(), blocks, start) < len(blocks):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def frames_in(content: bytes | mmap.mmap, path: Path, salt: bytes, known_end: int) -> list[bytes]:
    """The data of each frame. Only the last can be torn, and only if it is past `known_end`."""
    frames: list[bytes] = []
    end = 0
    for start in range(0, len(content) - _HEADER.size, BLOCK):
        found, length, checksum = _HEADER.unpack_from(content, start)
        if found != salt or start < end:
            continue
        if start > end:
            known_end = start
            break
        data = content[start + _HEADER.size : start + _HEADER.size + length]
        if length and crc32(data) == checksum:
            frames.append(data)
            end += _whole_blocks(_HEADER.size + length)
    if end < known_end:
        raise storage.DamagedFile(
            f"{path} is damaged (at byte {end}): empty it, to go on without the journal's latest "
            "tasks and results"
        )
    return frames


def _whole_blocks(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def _aligned(size: int) -> mmap.mmap:
    """Zeros, placed as direct I/O needs."""
    return mmap.mmap(-1, _whole_blocks(size), flags=mmap.MAP_PRIVATE)
