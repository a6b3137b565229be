"""The records that the bus keeps of a task and of its attempts.

TaskRecord itself is compiled, from cext/tasks/record.pxi.
"""

from typing import Any, NamedTuple

from shoal.board import decode
from shoal.tasks._core import TaskRecord as TaskRecord
from shoal.tasks._core import attempt_of as attempt_of
from shoal.tasks.task import DeadlinePassed, ResultDropped, TaskFailed

ENDINGS = ("done", "failed", "cancelled")
# The stored reasons of a task that ends unstarted on its own account, and not a dependency's.
CANCELLED, DEADLINE_PASSED = "it was cancelled", "its deadline passed"
EVERY_WORKER = ""  # In `refused`, it marks a permanent failure. A retry clears that.


def is_expired(t: TaskRecord) -> bool:
    return t.state == "failed" and t.error == DEADLINE_PASSED and t.exception is None


def is_permanent(t: TaskRecord) -> bool:
    """Whether it failed with `Permanent`, or its child did."""
    return t.state == "failed" and EVERY_WORKER in (t.refused or ())


def keeps_failures(t: TaskRecord) -> bool:
    """Whether it waits for all its children, however they end. A third item of `gather` says so."""
    return t.gather is not None and len(t.gather) > 2


def failure_of(t: TaskRecord, with_traceback: bool = True) -> TaskFailed:
    failure = DeadlinePassed if is_expired(t) else TaskFailed
    traceback = t.traceback if with_traceback else None
    return failure(t.id, t.state, t.error or "", t.exception, traceback, permanent=is_permanent(t))


def result_of(t: TaskRecord) -> Any:
    """The result of a finished task that was read with its blob, or the reason that it has none."""
    if t.state != "done":
        raise failure_of(t)
    if not (encoded := t.result or t.blob):
        raise ResultDropped(t.id)
    return decode(encoded)


class Attempt(NamedTuple):
    """The end of an attempt, or of a task that was not running."""

    id: str
    kind: str
    attempt: int
    outcome: str  # done, failed, refused, postponed, lapsed, timeout, cancelled or dropped
    state: str  # the task's, afterwards
    worker: str | None
    pid: int | None
    submitted: float
    started: float | None
    finished: float
    error: str | None
    reward: float
