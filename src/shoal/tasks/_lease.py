"""The right to run one task, for a while."""

import time
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

from shoal.board import encode
from shoal.tasks._core import LeaseFields
from shoal.tasks._endings import KEEP_PLACE
from shoal.tasks._failure import Failure
from shoal.tasks._gather import ResultOfTask, futures_in, is_gathered
from shoal.tasks._transitions import backoff, lease_lost
from shoal.tasks._validation import duration, number
from shoal.tasks.store import TRANSIENT_ERRORS
from shoal.tasks.task import LeaseLost


class Encoded(NamedTuple):
    data: bytes


def snapshot(result: Any) -> Any:
    """A result that is to be reported later, by when its handler may have reused the object.

    One with futures in it is copied around them. Any other that cannot be encoded is left as it
    is, for `complete` to refuse.
    """
    with suppress(Exception):
        return Encoded(encode(result))
    with suppress(Exception):
        if is_gathered(result):
            return deepcopy(result, {id(future): future for future in futures_in(result)})
    return result


class Lease(LeaseFields):
    """Every method raises `LeaseLost` once the lease has lapsed or been revoked."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"<Lease on task {self.task.id}, attempt {self.task.attempt}>"

    def renew(self) -> None:
        """Start the lease's time again. It never reaches past the task's timeout or deadline."""
        seconds = min(self._seconds, self._limit - time.monotonic())
        if not self._transitions.renew(self._record.id, self._record.revision, seconds):
            raise lease_lost(self._record.id)

    def complete(self, result: Any = None) -> None:
        """Give the task its one result. Giving the same result again does nothing.

        If it is a future, or lists, tuples and dicts with futures in them, the lease is given up
        and the task ends when those do.
        """
        try:
            encoded = result.data if type(result) is Encoded else encode(result)
        except TypeError:
            if not is_gathered(result):
                raise
            self._defer(result, list(futures_in(result)))
        else:
            self._transitions.complete(self._record, encoded)
        if self._on_ran:
            self._on_ran()

    def fail(self, error: object = "no reason was given", *, permanent: bool = False) -> None:
        """Use up an attempt. If the task has more, it goes again after a backoff.

        If `error` is an exception, its type and traceback are kept too.
        """
        pause = None if permanent else backoff(self._record.id, self._record.attempt)
        if not isinstance(error, Failure):
            error = Failure.of(error)._replace(permanent=permanent)
        self._release("failed", error, pause)
        if self._on_ran:
            self._on_ran()

    def reject(self) -> None:
        """Pass the task to another worker. This uses no attempt, but counts against this one."""
        self._release("refused", None, 0.0)

    def postpone(self, seconds: float | str = 0.0) -> None:
        """Put the task back for later, using no attempt."""
        self._release("postponed", None, duration("seconds", seconds, number))

    def _defer(self, result: Any, futures: list[ResultOfTask]) -> None:
        try:
            self._transitions.defer(self._record, result)
        except LeaseLost:
            _hand_over(futures)
            raise
        _hand_over(futures)

    def _put_back(self) -> None:
        """`postpone`, to the place in the queue that it had."""
        self._release("postponed", None, KEEP_PLACE)

    def _release(self, outcome: str, error: Failure | None, pause: float | None) -> None:
        self._transitions.release(self._record.id, self._record.revision, outcome, error, pause)


def _hand_over(futures: list[ResultOfTask]) -> None:
    with suppress(*TRANSIENT_ERRORS):  # Their tasks then run on, which is only wasteful.
        for future in reversed(futures):  # A later one may depend on an earlier.
            future._hand_over()
