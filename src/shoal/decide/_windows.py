"""Summaries of a sliding window, each kept up to date as samples enter and leave."""

import math
import zlib
from bisect import bisect_left, insort
from collections import deque
from typing import Any

from shoal.decide._function_state import CallSite, Window
from shoal.decide.scope import UNKNOWN, StatefulCall


class Writes(Window):
    """Counts the writes; or for a condition, those that met it."""

    def __init__(self, site: CallSite) -> None:
        super().__init__(site)
        self._is_condition = site.call.is_condition

    @classmethod
    def saved_as(cls, call: StatefulCall) -> str:
        return "Matches" if call.is_condition else "Writes"

    def _measure(self, value: Any) -> float | None:
        is_counted = value if self._is_condition else value is not UNKNOWN
        return 0.0 if is_counted else None


class Moments(Window):
    """Sums are exact integers over a power of two: no spike leaves an error behind when it goes."""

    _scale = 1
    _total = 0
    _squares = 0

    def __init__(self, site: CallSite) -> None:
        super().__init__(site)
        # A sensor that goes quiet has not read 0, but a user who stops has done nothing.
        self._empty_sum = 0.0 if site.is_routed else UNKNOWN

    def _enter(self, value: float) -> None:
        scaled = self._scaled(value)
        self._total += scaled
        self._squares += scaled * scaled

    def _leave(self, value: float) -> None:
        scaled = self._scaled(value)
        self._total -= scaled
        self._squares -= scaled * scaled

    def _scaled(self, value: float) -> int:
        numerator, denominator = value.as_integer_ratio()
        if denominator > self._scale:
            factor, self._scale = denominator // self._scale, denominator
            self._total *= factor
            self._squares *= factor * factor
        return numerator * (self._scale // denominator)

    def sum(self) -> Any:
        return self._total / self._scale if self.count() else self._empty_sum

    def mean(self) -> Any:
        return self._total / (self._scale * count) if (count := self.count()) else UNKNOWN

    def zscore(self) -> Any:
        if not (count := self.count()):
            return UNKNOWN
        offset = count * self._scaled(self._series.newest()[1]) - self._total
        spread = count * self._squares - self._total**2
        return math.sqrt(offset**2 / spread) * (-1 if offset < 0 else 1) if spread else 0.0


class Least(Window):
    """Keeps, in rising order, the samples that may yet become the least."""

    _SIGN = 1.0

    def __init__(self, site: CallSite) -> None:
        self._candidates = deque[float]()
        super().__init__(site)

    def _enter(self, value: float) -> None:
        value *= self._SIGN
        while self._candidates and self._candidates[-1] > value:
            self._candidates.pop()
        self._candidates.append(value)

    def _leave(self, value: float) -> None:
        if self._candidates[0] == value * self._SIGN:
            self._candidates.popleft()

    def extreme(self) -> Any:
        return self._candidates[0] * self._SIGN if self.count() else UNKNOWN


class Greatest(Least):
    _SIGN = -1.0


class Ranks(Window):
    def __init__(self, site: CallSite) -> None:
        self._sorted: list[float] = []
        super().__init__(site)

    def _restore(self) -> None:
        self._sorted = sorted(value for _, value in self._series)

    def _enter(self, value: float) -> None:
        insort(self._sorted, value)

    def _leave(self, value: float) -> None:
        del self._sorted[bisect_left(self._sorted, value)]

    def quantile(self, fraction: float) -> Any:
        if not (count := self.count()):
            return UNKNOWN
        rank = fraction * (count - 1)
        low, high = self._sorted[math.floor(rank)], self._sorted[math.ceil(rank)]
        return low + (high - low) * (rank % 1)


class Changes(Window):
    _changes = 0
    _newest: float | None = None

    def _measure(self, value: Any) -> float | None:
        if value is UNKNOWN:
            return None
        if isinstance(value, int | float) and abs(value) < 2**53:
            return float(value)
        data = value.tobytes() if hasattr(value, "tobytes") else ascii(value).encode()
        return zlib.crc32(data) + 0.1

    def _enter(self, value: float) -> None:
        self._changes += self._newest is not None and self._newest != value
        self._newest = value

    def _leave(self, value: float) -> None:
        if self._series.length:
            self._changes -= self._series.oldest()[1] != value
        else:
            self._newest = None

    def changes(self) -> Any:
        return self._changes if self.count() else UNKNOWN
