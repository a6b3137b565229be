"""Calls that other threads have the main thread make, since only there is `time_limit` enforced."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

PATIENCE_SECONDS = 20.0

Result = TypeVar("Result")


class MainThread:
    def __init__(self) -> None:
        self._calls = SimpleQueue[tuple[Callable[[], Any], Future[Any]]]()

    def call(self, function: Callable[[], Result]) -> Result:
        future = Future[Result]()
        self._calls.put((function, future))
        if not wait([future], PATIENCE_SECONDS).done:
            future.cancel()  # or calls that nobody awaits would make every later one late too
            raise TimeoutError("the observer is too busy to answer: try again shortly")
        return future.result()

    def wake(self) -> None:
        self._calls.put((lambda: None, Future()))

    def serve(self, timeout: float) -> None:
        """Make one call, if one comes in time."""
        with suppress(Empty):
            function, future = self._calls.get(timeout=timeout)
            if not future.set_running_or_notify_cancel():
                return
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)
