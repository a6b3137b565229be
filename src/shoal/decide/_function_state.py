"""The base class for a rule function that remembers things, and for one with a sliding window."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from shoal.decide._clock import Clock
from shoal.decide._key_cache import CachedKey, KeyCache
from shoal.decide.saved_state import VOLATILE, SavedState, Series
from shoal.decide.scope import UNKNOWN, StatefulCall, Thunk
from shoal.time_limit import uninterrupted

MAX_SAMPLES = 1_000_000
JUST_AFTER = 0.001
POLL_SECONDS = 1.0  # for what moves with time, in a way that cannot be solved for
LONG_MEMORY = 7 * 86400.0


def number(value: Any) -> float | None:
    """The value as a sample, or None if it is no reading."""
    if value is UNKNOWN or value is None:
        return None
    if not isinstance(value, int | float):
        raise TypeError(f"{value!r:.40} is not a number")
    return float(value) if math.isfinite(value) else None


class CallSite(NamedTuple):
    """One call in one rule instance."""

    call: StatefulCall
    name: str  # for its entries in `saved`
    source: Thunk  # the argument that it follows
    cached_keys: set[CachedKey]  # what that argument reads
    clock: Clock
    saved: SavedState
    cache: KeyCache
    is_firing: Callable[[str], bool]  # whether the rule of that name is, for this instance
    is_routed: bool  # it sees only the writes that had one value of `by`


class FunctionState:
    """What a function keeps for one rule instance. Calls with one class and arguments share one.

    A subclass that defines `sample(self)` has it called at each write of the keys that it follows,
    before any rule is evaluated. If its value can change with no write, it lowers `clock.wake`.
    """

    # These three matter only to a rule with `by`.
    memory = 0.0  # seconds after a value's last write for which this state keeps its instance
    outlives_reboot = False
    is_shared = False  # one state serves all the values

    def __init__(self, site: CallSite) -> None:
        """Load what an earlier process saved under `site.name`."""

    @classmethod
    def saved_as(cls, call: StatefulCall) -> str:
        """The first word of `site.name`. It is stored, so override this if you rename a class."""
        return cls.__name__

    def seed(self) -> None:
        """A key that it follows has a value that came by no write, as at a start."""

    def after_reboot(self) -> "FunctionState | None":
        """The state by which a firing from before a reboot may clear. None if that is too soon."""
        return self

    def forget(self) -> None:
        """Delete what was saved, since the instance is gone."""


class Window(FunctionState):
    """The samples of (now - span, now].

    A subclass keeps a summary of them up to date in `_enter` and `_leave`, so that its cost does
    not grow with the window. Its result must call `count` first, which drops the expired samples.
    """

    def __init__(self, site: CallSite) -> None:
        self._clock, self._source, self._span = site.clock, site.source, site.call.span
        self._series = Series(site.saved, VOLATILE + site.name)
        self.memory = self._span
        self._restore()

    def _restore(self) -> None:
        for _, value in self._series:
            self._enter(value)

    def sample(self) -> None:
        if (value := self._measure(self._source())) is None:
            return
        self._expire()
        series = self._series
        series.append(self._clock.now, value)
        self._enter(value)
        if series.length > MAX_SAMPLES or series.length > series.room:
            self._leave(series.pop())
            why = "" if series.length == MAX_SAMPLES else ": the board has no room for more"
            raise OverflowError(f"a window holds only its newest {series.length:,} writes{why}")

    def after_reboot(self) -> FunctionState | None:
        clock = self._clock
        if clock.now >= (refilled := clock.booted + self._span):
            return self
        clock.wake = min(clock.wake, refilled)
        return None

    def forget(self) -> None:
        self._series.clear()

    def _measure(self, value: Any) -> float | None:
        return number(value)

    def _enter(self, value: float) -> None:
        pass

    def _leave(self, value: float) -> None:
        pass

    @uninterrupted
    def _expire(self) -> float:
        """Drop what has left the window, and return when the next sample will."""
        series = self._series
        while series.length:
            leaves = series.oldest()[0] + self._span
            if leaves > self._clock.now and series.length <= MAX_SAMPLES:
                return leaves
            self._leave(series.pop())
        return math.inf

    def count(self) -> int:
        if (leaves := self._expire()) < self._clock.wake:
            self._clock.wake = leaves
        return self._series.length

    def rate(self) -> Any:
        if self.count() < 2:
            return UNKNOWN
        (start, first), (end, last) = self._series.oldest(), self._series.newest()
        return (last - first) / (end - start) if end > start else UNKNOWN
