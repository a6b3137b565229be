"""What a handler has started: which of it dies with the handler, and which was left running."""

import os
import resource
import signal
import time
from collections.abc import Iterator
from contextlib import suppress

import psutil

from shoald.process import lineage
from shoald.process.lineage import ProcessMark

WORKER_VARIABLE = "SHOAL_WORKER"  # in the environment of everything that a handler starts
_KILL_SECONDS = 1.0  # for what keeps forking, or is stuck in the kernel


def kill_descendants(handler: int, worker_id: str, number: int) -> None:
    """Kill what a stopped or dead handler's process owns, and all that its present task started.

    The caller is its parent, and adopts orphans. What earlier actions left running is spared.
    """
    running = lineage.mark_of(handler)
    tasks = {0, running.task if running else 0}

    def is_doomed(pid: int, parent: int) -> bool:
        if mark := lineage.mark_of(pid):
            return mark.handler == number and (mark.task in tasks or _is_helper(pid, handler))
        with suppress(psutil.Error):
            named = psutil.Process(pid).environ().get(WORKER_VARIABLE)
            return parent == handler or named == worker_id
        return False

    def doomed(parent: int, all_of_them: bool) -> Iterator[int]:
        for pid in lineage.children(parent):
            if pid != handler and (all_of_them or is_doomed(pid, parent)):
                yield pid
                yield from doomed(pid, True)

    deadline, unkillable = time.monotonic() + _KILL_SECONDS, set[int]()
    while time.monotonic() < deadline:
        found = {*doomed(handler, False), *doomed(os.getpid(), False)} - unkillable
        if not (living := list(filter(_is_alive, found))):
            return
        for pid in living:
            try:
                os.kill(pid, signal.SIGKILL)
            except OSError:  # it has ended, or become another user
                unkillable.add(pid)
        time.sleep(0.001)


class TaskMarks:
    """In a handler's process: marks what each task starts, so that a later one's timeout spares it.

    A task's mark is set as the one before it ends, so that no task waits for it.
    """

    def __init__(self) -> None:
        self._mark = lineage.own_mark()
        self._reaped = resource.getrusage(resource.RUSAGE_CHILDREN)
        self._advance()

    def end_task(self, may_leave_programs: bool) -> list[str]:
        """Returns the programs that it has left running."""
        mark = self._mark
        self._advance()
        return _left_running(mark) if mark and may_leave_programs and self._has_forked() else []

    def _advance(self) -> None:
        if self._mark:
            self._mark = ProcessMark(self._mark.handler, self._mark.task + 1)
            lineage.set_mark(self._mark)

    def _has_forked(self) -> bool:
        """Reading /proc is slow. A new child is still there, or its usage has been added up."""
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            before, self._reaped = self._reaped, resource.getrusage(resource.RUSAGE_CHILDREN)
            # With SIGCHLD ignored, a child leaves no trace.
            return self._reaped != before or signal.getsignal(signal.SIGCHLD) is signal.SIG_IGN
        return True


def _left_running(mark: ProcessMark) -> list[str]:
    """The processes with this mark that are this one's children, or orphans."""
    own, found = os.getpid(), []
    for pid in (*lineage.children(own), *lineage.children(os.getppid())):
        if pid != own and lineage.mark_of(pid) == mark:
            with suppress(psutil.Error):
                if _is_alive(pid) and not _is_helper(pid, own):
                    found.append(f"{psutil.Process(pid).name()} (pid {pid})")
    return found


def _is_helper(pid: int, handler: int) -> bool:
    """Whether it is a part of the handler's process, as a worker of a multiprocessing pool is."""
    with suppress(psutil.Error, OSError):
        argv = psutil.Process(pid).cmdline()
        is_python = argv == psutil.Process().cmdline() or "from multiprocessing" in " ".join(argv)
        return is_python and os.getpgid(pid) == handler
    return False


def _is_alive(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
