"""Telling a source that can no longer be read from one that has a bad input now and then."""

import time
from collections.abc import Callable
from contextlib import suppress

from shoal.errors import BoardFull
from shoald.process.capture_keys import failing_key, missing_key
from shoald.process.context import Context, shortened_alert

# A stack trace is a few dozen bad lines, all at once. A changed format is more, or goes on.
_MANY_INPUTS = 100
_FEW_INPUTS = 5
_MANY_RUNS = 3
_LONG_SECONDS = 60.0


class FailureStreak:
    """The failures since the last success. While they are many, the capture is failing."""

    def __init__(self, context: Context, name: str, alert: Callable[[str, str], None]) -> None:
        self._context, self._name, self._alert = context, name, alert
        self._count = 0
        self._began = 0.0
        self._is_failing = False
        self._is_missing = False

    def add_input(self, why: str) -> None:
        """A line, a row or a message could not be read."""
        self._count += 1
        if self._count == 1:
            self._began = time.monotonic()
        is_long = time.monotonic() - self._began >= _LONG_SECONDS
        if self._count >= (_FEW_INPUTS if is_long else _MANY_INPUTS):
            self._fail(f"none of its last {self._count} inputs could be read: {why}")

    def add_run(self, why: str, period: float) -> None:
        """A poll gave no reading, and the next one is `period` seconds away."""
        self._count += 1
        if self._count >= _MANY_RUNS or self._count * period >= _LONG_SECONDS:
            self._fail(f"it gives no reading: {why}")

    def end(self) -> None:
        self._count = 0
        if self._is_failing:
            with suppress(BoardFull, TimeoutError):
                self._context.board.delete(failing_key(self._name))
                self._is_failing = False

    def missing(self, why: str, is_awaited: bool) -> None:
        """Its source is not there. Only `found` ends that, as a rotation may still give lines."""
        if not self._is_missing:
            self._is_missing = self._show(missing_key(self._name), why, is_awaited=is_awaited)
            self._alert(why, "missing")

    def found(self) -> None:
        if self._is_missing:
            with suppress(BoardFull, TimeoutError):
                self._context.board.delete(missing_key(self._name))
                self._is_missing = False

    def _fail(self, why: str) -> None:
        if not self._is_failing:
            self._is_failing = self._show(failing_key(self._name), why)
            self._alert(why, "failing")

    def _show(self, key: str, why: str, **more: object) -> bool:
        """Returns whether the board took it."""
        record = {"message": shortened_alert(self._context.hide(why)), "time": time.time(), **more}
        with suppress(BoardFull, TimeoutError):
            self._context.board.set(key, record, ephemeral=True)
            return True
        return False
