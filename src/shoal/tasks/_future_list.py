"""What `map` gives: the futures of several calls, which can be waited for as one."""

from collections.abc import Generator
from concurrent.futures import as_completed
from contextlib import suppress
from typing import Any, TypeVar

from shoal.tasks._future import TaskFuture
from shoal.tasks._gather import ListOfResults
from shoal.tasks.store import TRANSIENT_ERRORS

T = TypeVar("T")


class TaskFutures(ListOfResults[TaskFuture[T]]):
    """A list of futures. `result` and `await` give their results, in order.

    Both raise as soon as one fails or is cancelled, and cancel the others. To keep those, wait for
    each future by itself, as with `as_completed`. Cancelling a coroutine that awaits the list
    cancels them all.
    """

    def result(self, timeout: float | None = None) -> list[T]:
        """A `TimeoutError` leaves the tasks running."""
        for future in as_completed(self, timeout):
            if future.cancelled() or future.exception():
                self._abandon()
                self._raise_failure()
                future.result()
        return [future.result() for future in self]

    def __await__(self) -> Generator[Any, None, list[T]]:
        import asyncio

        try:
            return (yield from asyncio.gather(*self).__await__())
        except (Exception, asyncio.CancelledError) as error:
            self._abandon()
            if isinstance(error, Exception):
                self._raise_failure()
            raise

    def cancel(self) -> bool:
        """Cancel each of them. False if any had already ended."""
        return all([future.cancel() for future in self])  # noqa: C419

    def _raise_failure(self) -> None:
        """That of a task which failed, rather than of one that was cancelled for it."""
        for future in self:
            if future.done() and not future.cancelled() and (error := future.exception()):
                raise error

    def _abandon(self) -> None:
        with suppress(*TRANSIENT_ERRORS):  # Their tasks then run on, which is only wasteful.
            self.cancel()
