"""Which handler, and which of its tasks, a process descends from.

A daemon that forks twice leaves its parent, process group and session, and may overwrite its
environment. But it keeps its resource limits, and anyone can read those in /proc. So a handler
writes a mark into the soft RLIMIT_LOCKS, which Linux has not enforced since 2.4, and all that it
starts inherits the mark. Under a finite hard limit there are no marks.
"""

import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_RLIMIT_LOCKS = 10
_IS_MARK, _IS_DETACHED = 1 << 61, 1 << 60
_HANDLERS, _TASKS = 1 << 28, 1 << 32


class ProcessMark(NamedTuple):
    handler: int  # numbered by its executor
    task: int = 0  # numbered by its handler; 0 for what belongs to the handler's process
    is_detached: bool = False  # meant to outlive the daemon's processes


def mark_of(pid: int) -> ProcessMark | None:
    with suppress(OSError, IndexError, ValueError):  # it has ended, or reads "unlimited"
        limits = Path(f"/proc/{pid}/limits").read_bytes()
        return _parse(int(limits.split(b"Max file locks")[1].split()[0]))
    return None


def own_mark() -> ProcessMark | None:
    return _parse(resource.getrlimit(_RLIMIT_LOCKS)[0])


def set_mark(mark: ProcessMark | None) -> None:
    """For this process, and whatever it starts from now on."""
    hard = soft = resource.getrlimit(_RLIMIT_LOCKS)[1]
    if mark:
        numbers = mark.handler % _HANDLERS * _TASKS + mark.task % _TASKS
        soft = _IS_MARK | _IS_DETACHED * mark.is_detached | numbers
    with suppress(ValueError, OSError):
        resource.setrlimit(_RLIMIT_LOCKS, (soft, hard))


@contextmanager
def marking(*, is_detached: bool) -> Iterator[None]:
    """Mark what is started in the block. Outside a handler's process this does nothing."""
    if before := own_mark():
        set_mark(before._replace(is_detached=is_detached))
    try:
        yield
    finally:
        if before:
            set_mark(before)


def is_detached(pid: int) -> bool:
    return (mark := mark_of(pid)) is not None and mark.is_detached


def children(pid: int) -> list[int]:
    """Of all its threads."""
    with suppress(OSError):
        lists = (Path(f"/proc/{pid}/task", t, "children") for t in os.listdir(f"/proc/{pid}/task"))
        return [int(child) for each in lists for child in each.read_bytes().split()]
    with suppress(psutil.Error):  # a thread has just ended, or the kernel keeps no such lists
        return [child.pid for child in psutil.Process(pid).children()]
    return []


def _parse(limit: int) -> ProcessMark | None:
    if limit >> 61 != 1:
        return None
    return ProcessMark(limit // _TASKS % _HANDLERS, limit % _TASKS, bool(limit & _IS_DETACHED))
