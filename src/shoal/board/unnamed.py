"""A board with no name, for one process and its children."""

import ctypes
import os
import weakref
from multiprocessing.reduction import DupFd
from typing import Any

from shoal.board import segment
from shoal.board._base import Board
from shoal.board._core import Attachment, Handle, adopt_methods, format_segment
from shoal.board._core import copy_on_write as copy_on_write
from shoal.board._shared import Blackboard

NAME = "unnamed"
CLOSE_ON_EXEC = 1

# Of the closed boards that views keep alive, each with its descriptors and its mappings.
kept_by_views: weakref.WeakSet[Attachment] = weakref.WeakSet()


@adopt_methods
class UnnamedBoard(Blackboard):
    """Its file is in no directory, so /dev/shm's size does not bound it, and the kernel frees it
    when the last process that has it ends. A child has it by fork, or as a Process's argument.
    """

    def __init__(self, fd: int) -> None:
        attachment = Attachment(NAME, fd)
        Handle.__init__(self, attachment, None)
        Board.__init__(self)
        self.name, self.epoch, self.created = NAME, f"{attachment.epoch:016x}", False
        self._timeout = self._waker = None
        self._fd = fd

    @classmethod
    def create(cls, size: int) -> "UnnamedBoard":
        # Python builds for old C libraries lack os.memfd_create.
        fd = ctypes.CDLL(None, use_errno=True).memfd_create(b"shoal", CLOSE_ON_EXEC)
        if fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        try:
            size = min(size, segment.SIZE_RANGE[-1])
            keys = min(segment.DEFAULT_KEYS, size // 2048)
            format_segment(NAME, fd, size, keys, int.from_bytes(os.urandom(8)))
            return cls(fd)
        except Exception:
            os.close(fd)
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (DupFd(self._fd),)

    def trim(self) -> None:
        """Before closing, give free memory back to the kernel: one view keeps the whole file."""
        self._attachment.trim()
        kept_by_views.add(self._attachment)


def _inherit(duplicate: Any) -> UnnamedBoard:
    fd = duplicate.detach()
    os.set_inheritable(fd, False)
    return UnnamedBoard(fd)
