"""A task that a worker is running: keeping its lease, and telling the bus how its handler ended."""

import logging
import math
import os
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from shoal.errors import BoardFull, ShoalError
from shoal.tasks._eviction import ResultsHeld
from shoal.tasks._failure import Failure, describe
from shoal.tasks._lease import Lease
from shoal.tasks._transitions import Transitions
from shoal.tasks.record import TaskRecord
from shoal.tasks.task import LeaseLost, Permanent, Retry, TaskFailed

TOO_LATE = "its time was up before it could start"
_UNSTORABLE = TypeError, ValueError, OverflowError, RecursionError, BoardFull

log = logging.getLogger("shoal.tasks")


class TaskRefused(Exception):
    """The worker will not run the task."""


@dataclass(slots=True, eq=False)
class RunningTask:
    lease: Lease
    record: TaskRecord  # as it was leased: its `revision` is the lease's token
    started: float  # monotonic
    renewed: float
    cancel: Callable[[], object] | None = None  # stops its coroutine; for any thread
    slot: tuple[str, int] | None = None  # a key and its version, while an executor renews the lease
    others: Sequence["RunningTask"] = ()  # the rest of the batch that it leads
    returned: float | None = None  # when its coroutine did; the report may come later
    is_done: bool | None = None  # once it has been reported

    @property
    def limit(self) -> float:
        """The monotonic time of the task's timeout or deadline."""
        return self.lease._limit

    def report(self, result: Any, error: BaseException | None, hide: Callable[[str], str]) -> bool:
        """Returns whether the task is done. `hide` takes the secrets out of an error.

        Only the first report that goes through counts.
        """
        if self.is_done is None:
            self.is_done = self._report(result, error, hide)
        return self.is_done

    def _report(self, result: Any, error: BaseException | None, hide: Callable[[str], str]) -> bool:
        lease, raised = self.lease, error
        try:
            if error is None:
                try:
                    lease.complete(result)
                    return True
                except ResultsHeld:
                    raise
                except (TaskFailed, CancelledError) as failed:  # one of the futures in it
                    error = Permanent(describe(failed))
                except _UNSTORABLE as unstorable:
                    error = Permanent(f"its result cannot be stored: {unstorable}")
            if isinstance(error, TaskRefused):
                lease.reject()
            elif isinstance(error, Retry):
                lease.postpone(error.after)
            else:
                why = hide(describe(error))
                _, kind, stack, _ = Failure.of(error)
                # A result that could not be stored ends the task too, but a later one may fit.
                lease.fail(
                    Failure(why, kind, stack and hide(stack), isinstance(raised, Permanent)),
                    permanent=isinstance(error, Permanent),
                )
                unexpected = None if isinstance(error, Permanent | ShoalError) else error
                self._warn(f"failed on attempt {lease.task.attempt}: {why}", unexpected)
        except LeaseLost:
            # Callers give up all the time, and are told if that was by their deadline.
            is_unwanted = (self.record.deadline or math.inf) <= time.time()
            if not (is_unwanted or lease._transitions.is_cancelled(self.record.id)):
                is_late = time.monotonic() >= self.limit
                self._warn(f"ended after its {'time was up' if is_late else 'lease was lost'}")
        return False

    def _warn(self, what: str, error: BaseException | None = None) -> None:
        record = self.record
        extra = {"task_id": record.id, "agent_id": record.worker}
        log.warning("%s %s", record.kind, what, exc_info=error, extra=extra)


def keep_leases(
    transitions: Transitions, running_tasks: Sequence[RunningTask], renew: float
) -> None:
    """Renew the leases that are due, and cancel the coroutines that have no lease left."""
    held = transitions.held([(each.record.id, each.record.revision) for each in running_tasks])
    lost = {running for running, holds in zip(running_tasks, held, strict=True) if not holds}
    for running in running_tasks:
        now, holds = time.monotonic(), running not in lost
        if not holds and lost.issuperset(running.others) and (cancel := running.cancel):
            running.cancel = None
            cancel()
        elif holds and not running.slot and now - running.renewed >= renew:
            with suppress(LeaseLost):
                running.lease.renew()
            running.renewed = now


def exit_forked_child(error: BaseException | None) -> NoReturn:
    """A child that a handler forked has left the handler. The task is still its parent's."""
    code = error.code if isinstance(error, SystemExit) else error
    with suppress(OSError, ValueError):
        if isinstance(code, BaseException):
            traceback.print_exception(code)
        elif not isinstance(code, int | None):
            print(code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code if isinstance(code, int) else int(code is not None))
