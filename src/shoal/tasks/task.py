"""What users meet: a task, its status, and the exceptions that go each way."""

import math
import re
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from typing import Any

from shoal.board import register_serializer
from shoal.errors import ShoalError

STATES = ("waiting", "ready", "running", "done", "failed", "cancelled", "stuck")
STATE_FILTERS = ("unfinished", *STATES)  # what a listing of tasks may ask for


@dataclass(slots=True)
class Task:
    """What a handler is given. It may set `progress`, from 0 to 1, which its worker reports."""

    id: str
    kind: str
    payload: Any = None
    attempt: int = 1
    inputs: dict[str, Any] = field(default_factory=dict)
    progress: float | None = None


Handler = Callable[[Task], Any]

running_task: ContextVar[Task] = ContextVar("running_task")


def current_task() -> Task:
    """The task whose handler is calling, or the first of its batch.

    Outside a worker, as when a test calls the function, it is a stand-in whose `id` is empty.
    """
    return running_task.get(None) or Task("", "")


@dataclass(frozen=True, slots=True)
class Status:
    """A task's state when it was asked for. `error` also says why it is stuck."""

    id: str
    kind: str
    state: str
    error: str | None
    slow: bool
    attempt: int
    attempts: int
    priority: float
    reward: float
    after: tuple[str, ...]
    affinity: str | None
    core: bool
    durable: bool
    worker: str | None
    version: str | None
    pid: int | None
    submitter: int
    submitted: float
    ready_at: float
    started: float | None
    ended: float | None
    cpu: float | None
    exception: str | None = None  # the type of what the last attempt raised, such as "KeyError"
    traceback: str | None = None

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


class Retry(Exception):
    """Raised by a handler, to run again in `after` seconds without using an attempt."""

    def __init__(self, after: float = 1.0) -> None:
        if not 0 <= after < math.inf:
            raise ValueError(f"after must be a number of seconds, not {after!r}")
        super().__init__(after)
        self.after = after


class Permanent(Exception):
    """Raised by a handler, to fail its task with no further attempt."""


class LeaseLost(ShoalError):
    """The lease lapsed or was revoked, so the task is no longer this worker's."""


class RemoteTraceback(Exception):
    """The text of a traceback from another process, as the cause of an exception in this one."""

    def __str__(self) -> str:
        return f'\n"""\n{self.args[0]}"""'


class TaskFailed(ShoalError):
    """The task ended without a result. `state` is "failed" or "cancelled".

    If a handler raised, `exception` is the name of that type and `traceback` is its text.
    `permanent` says that it, or a child, raised `Permanent` or was given a bad argument.
    """

    def __init__(
        self,
        task_id: str,
        state: str,
        reason: str,
        exception: str | None = None,
        traceback: str | None = None,
        *,
        permanent: bool = False,
    ) -> None:
        super().__init__(task_id, state, reason, exception, traceback)
        self.task_id, self.state, self.reason = task_id, state, reason
        self.exception, self.traceback, self.permanent = exception, traceback, permanent
        if traceback:
            self.__cause__ = RemoteTraceback(traceback)

    @property
    def message(self) -> str:
        """The reason where the trouble began, without the children or dependencies on the way."""
        return re.sub(r"^(its (child|dependency)\b.*? failed: )+", "", self.reason)

    def __str__(self) -> str:
        return f"task {self.task_id} ended {self.state}: {self.reason}"


class DeadlinePassed(TaskFailed):
    """The task was not done by its `deadline`."""


def _fields(failure: TaskFailed) -> dict[str, Any]:
    names = "task_id", "state", "reason", "exception", "traceback", "permanent"
    return {name: getattr(failure, name) for name in names}


# A result may hold these, with `return_exceptions`. Their names are part of the stored format.
register_serializer(TaskFailed, _fields, lambda d: TaskFailed(**d), "shoal.TaskFailed")
register_serializer(DeadlinePassed, _fields, lambda d: DeadlinePassed(**d), "shoal.DeadlinePassed")


class UnknownTask(ShoalError, KeyError):
    """No task with that id is remembered. `dropped` counts the bus's results that went unread."""

    def __init__(self, task_id: str, dropped: int = 0) -> None:
        super().__init__(task_id, *[dropped] if dropped else [])
        self.task_id, self.dropped = task_id, dropped

    def __str__(self) -> str:
        text = f"no task {self.task_id!r}: it was never submitted, or has been forgotten"
        if self.dropped:
            text += (
                f", or its result is among the {self.dropped:,} that were dropped unread because "
                "the board had no room"
            )
        return text


class ResultDropped(UnknownTask):
    """The task ended, but its result was dropped unread."""

    def __str__(self) -> str:
        return (
            f"task {self.task_id} has ended, but its result was dropped unread because the board "
            "had no room: read results sooner, await them with futures, or use a larger board"
        )


class InvalidTask(ShoalError, ValueError):
    """What was submitted cannot be run, and nothing was accepted."""


class Fenced(ShoalError):
    """The key that guards a write no longer has the version that the writer holds."""
