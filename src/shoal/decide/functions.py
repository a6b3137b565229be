"""The functions that rules can call. Each is one row of `FUNCTIONS`, at the end of this file.

The parser, its error messages, the history that keys are given and the inputs that a decision shows
all follow from the row. To add a function, add its row and its code, and run `make docs`.

A function that looks back in time also names a class for its state, a `FunctionState`. For a
sliding window, subclass `Window`, whose docstring says what to override; `_windows.py` has
examples.
"""

import math
import re
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from hashlib import blake2b
from typing import Any

from shoal.decide._anomaly import Detector
from shoal.decide._calendar import Calendar
from shoal.decide._function_state import (
    JUST_AFTER,
    LONG_MEMORY,
    POLL_SECONDS,
    CallSite,
    FunctionState,
    Window,
    number,
)
from shoal.decide._operators import quantifier
from shoal.decide._trends import Increase, Previous, Trend
from shoal.decide._windows import Changes, Greatest, Least, Moments, Ranks, Writes
from shoal.decide.saved_state import VOLATILE, Series
from shoal.decide.scope import UNKNOWN, StatefulCall
from shoal.tables import CellReader

MAX_SHAPES = 100_000
_CHECKPOINT_SAMPLES = 200
_WITH_DIGIT = re.compile(r"(?<!\S)[^\s\d]*+\d\S*")


class Arg(Enum):
    """Kinds of argument. The last three go to the function's state, and the rest to its code."""

    VALUE = auto()  # any expression
    VALUES = auto()  # one list, or several values that make one; it must be the only argument
    ITEMS = auto()  # a list or a loop, whose items may be unknown
    FRACTION = auto()  # a literal from 0 to 1
    REGEX = auto()  # a literal, which the code gets compiled
    HOURS = auto()  # a literal, which the code gets as `WeeklyHours`
    UNIT = auto()  # a literal, such as "ms"; it must be last, and may be left out
    RULE = auto()  # a literal name of a rule, whose changes of state wake this one
    KEY = auto()  # a key, of which only the latest write matters
    SERIES = auto()  # an expression over keys, of which every write matters: they get history
    WINDOW = auto()  # a literal duration


@dataclass(frozen=True)
class Function:
    """Without a `state` it is pure. With one, `code` is a method of that class.

    A call is unknown if an argument of its code is, unless it `takes_unknown`.
    """

    example: str  # begins with its name, and is shown to whoever calls it wrongly
    args: tuple[Arg, ...]
    code: Callable[..., Any]
    state: type[FunctionState] | None = None
    is_condition: bool = False  # it is true or false
    takes_unknown: bool = False
    # In `age(x) > 60`, `code` is also given the 60, so that it can wake the rule just then.
    grows_with_time: bool = False
    gives_seconds: bool = False  # so it may be compared with a duration, such as "4h"
    optional: int = 0  # further values that it may be given, after `args`
    shown_with: str = ""  # a function of the same arguments, which a decision shows beside this one
    doc: str = ""  # what it gives; the first paragraph is its row in the reference


class Age(FunctionState):
    memory = LONG_MEMORY
    _may_be_older = False

    def __init__(self, site: CallSite) -> None:
        self._clock, (self._cached,) = site.clock, site.cached_keys
        self._cache = site.cache
        site.cache.keep_age(self._cached)

    def after_reboot(self) -> FunctionState:
        wary = copy(self)
        wary._may_be_older = self._cache.is_unwritten(self._cached)
        return wary

    def seconds(self, limit: float | None) -> Any:
        clock, written = self._clock, self._cached.time
        seconds = max(0.0, clock.now - written)
        if limit and self.memory <= limit < math.inf:
            self.memory = 2 * limit
        if limit is None:
            clock.wake = min(clock.wake, clock.present + POLL_SECONDS)
        elif seconds <= limit:
            clock.wake = min(clock.wake, max(written + limit, clock.now + JUST_AFTER))
        return UNKNOWN if self._may_be_older and (limit is None or seconds <= limit) else seconds


class OtherRule(FunctionState):
    def __init__(self, site: CallSite) -> None:
        self._is_firing = site.is_firing

    def is_firing(self, name: str) -> bool:
        return self._is_firing(name)


def read_number(value: object, unit: str | None = None) -> Any:
    """A word is no reading. Digits that cannot be read are an error, since a number was meant."""
    if (found := CellReader(unit).number(value)) is not None:
        return value if isinstance(value, float) else found
    if isinstance(value, list | dict) or (isinstance(value, str) and re.search(r"\d", value)):
        raise ValueError(f"{value!r:.40} cannot be read as a number")
    return UNKNOWN


def shape(value: object) -> int:
    """48 bits that stand for the text, whatever its spacing and its tokens that hold digits."""
    masked = " ".join(_WITH_DIGIT.sub("0", str(value)).split())
    return int.from_bytes(blake2b(masked.encode(errors="replace"), digest_size=6).digest())


class Novelty(FunctionState):
    """Only what is asked about is learned, so `is_error and novel(text)` learns errors alone."""

    memory, outlives_reboot = LONG_MEMORY, True

    def __init__(self, site: CallSite) -> None:
        self._source, self._cached_keys = site.source, site.cached_keys
        self._cache = site.cache
        # Versions begin again on each board, so each boot has its own range of stamps.
        self._first_stamp = site.clock.reboots % 4096 << 40
        self._series = Series(site.saved, site.name)
        self._seen = {int(seen) for _, seen in self._series}

    @classmethod
    def saved_as(cls, call: StatefulCall) -> str:
        return "novel"

    def is_novel(self) -> Any:
        if (value := self._source()) is UNKNOWN:
            return UNKNOWN
        # This identifies the write, which stays novel however often it is read.
        write = self._first_stamp + sum(cached.version for cached in self._cached_keys)
        if (seen := shape(value)) in self._seen:
            return self._series.newest() == (write, seen)
        self._seen.add(seen)
        self._series.append(write, seen)
        while self._series.length > MAX_SHAPES:
            self._seen.discard(int(self._series.pop()))
        return True

    def after_reboot(self) -> FunctionState | None:
        return None if all(map(self._cache.is_unwritten, self._cached_keys)) else self

    def forget(self) -> None:
        self._series.clear()


class Anomaly(FunctionState):
    """A detector is too large to save at each write: a checkpoint and the samples since are."""

    memory, outlives_reboot = LONG_MEMORY, True

    def __init__(self, site: CallSite) -> None:
        self._clock, self._source = site.clock, site.source
        self._saved, self._name = site.saved, site.name
        self._cache, self._cached_keys = site.cache, site.cached_keys
        checkpoint = site.saved.load(site.name)
        self._detector = Detector.restore(checkpoint) if checkpoint else Detector()
        self._since = Series(site.saved, VOLATILE + site.name)
        for time, value in self._since:
            self._detector.update(time, value)

    @classmethod
    def saved_as(cls, call: StatefulCall) -> str:
        return "anomaly"

    def sample(self) -> None:
        if (value := number(self._source())) is None:
            return
        time = self._clock.now + self._clock.skew  # it learns what is usual at each time of day
        self._detector.update(time, value)
        self._since.append(time, value)
        if self._since.length == _CHECKPOINT_SAMPLES:
            state = self._detector.state()
            self._saved.put(self._name, lambda: state)
            self._since.clear()

    def score(self) -> Any:
        return UNKNOWN if self._source() is UNKNOWN else self._detector.score

    def expected(self) -> Any:
        expected = self._detector.expected
        return UNKNOWN if expected is None or self._source() is UNKNOWN else expected

    def after_reboot(self) -> FunctionState | None:
        return None if all(map(self._cache.is_unwritten, self._cached_keys)) else self

    def forget(self) -> None:
        self._since.clear()
        self._saved.delete(self._name)


_WINDOWED = Arg.SERIES, Arg.WINDOW
_ROWS = (
    Function("len(x)", (Arg.VALUE,), len, doc="The length, as in Python."),
    Function("abs(x)", (Arg.VALUE,), abs, doc="The absolute value."),
    Function(
        "min(x)",
        (Arg.VALUES,),
        partial(min, default=UNKNOWN),
        doc="The least of a list, or of several values.",
    ),
    Function(
        "max(x)",
        (Arg.VALUES,),
        partial(max, default=UNKNOWN),
        doc="The greatest of a list, or of several values.",
    ),
    Function(
        "any(x)",
        (Arg.ITEMS,),
        partial(quantifier, True),
        is_condition=True,
        doc="Whether any item is true.",
    ),
    Function(
        "all(x)",
        (Arg.ITEMS,),
        partial(quantifier, False),
        is_condition=True,
        doc="Whether every item is true.",
    ),
    Function(
        "exists(cpu)",
        (Arg.VALUE,),
        lambda value: value is not UNKNOWN,
        is_condition=True,
        takes_unknown=True,
        doc="Whether it is known.",
    ),
    Function(
        'matches(line, "(?i)error")',
        (Arg.VALUE, Arg.REGEX),
        lambda text, regex: text is not None and regex.search(text) is not None,
        is_condition=True,
        doc="Whether Python's `re.search` finds the regular expression.",
    ),
    Function(
        "age(cpu)",
        (Arg.KEY,),
        Age.seconds,
        Age,
        grows_with_time=True,
        gives_seconds=True,
        doc="""The seconds since the key's last write, or for which one has been awaited.

        It may be compared with a duration, as in `age(door) > "5m"`. A reboot starts the age of a
        key again unless it is in `[board] persist`, or has had no value since the rules started.
        """,
    ),
    Function(
        'avg_over(cpu, "5m")',
        _WINDOWED,
        Moments.mean,
        Moments,
        doc="""The mean of the writes in the window.

        A window includes the newest write and excludes its far edge, and weighs each write alike.
        The mean of a condition is the share of the writes that met it.
        """,
    ),
    Function(
        'sum_over(cpu, "5m")',
        _WINDOWED,
        Moments.sum,
        Moments,
        doc="""The sum of the writes in the window.

        With none it is unknown, so a firing goes on until the next write. For a value of `by` it is
        then 0.
        """,
    ),
    Function(
        'zscore(cpu, "5m")',
        _WINDOWED,
        Moments.zscore,
        Moments,
        doc="How many standard deviations the newest write lies from the window's mean.",
    ),
    Function(
        'min_over(cpu, "5m")', _WINDOWED, Least.extreme, Least, doc="The least write in the window."
    ),
    Function(
        'max_over(cpu, "5m")',
        _WINDOWED,
        Greatest.extreme,
        Greatest,
        doc="The greatest write in the window.",
    ),
    Function(
        'count_over(cpu, "5m")',
        _WINDOWED,
        Writes.count,
        Writes,
        doc="""The number of writes in the window; of a condition, the number that met it.

        It is 0 for an empty window, so it is always known. Prometheus gives no value there.
        """,
    ),
    Function(
        'changes(cpu, "5m")',
        _WINDOWED,
        Changes.changes,
        Changes,
        doc="How often in the window the value differed from the one before.",
    ),
    Function(
        'rate(cpu, "5m")',
        _WINDOWED,
        Window.rate,
        Window,
        doc="""The change a second, from the window's first write to its last.

        It is a gauge's slope, so unlike Prometheus's `rate` it is negative if a counter was reset.
        For a counter, divide `increase` by the seconds.
        """,
    ),
    Function(
        'quantile_over(cpu, "5m", 0.95)',
        (*_WINDOWED, Arg.FRACTION),
        Ranks.quantile,
        Ranks,
        doc="That quantile of the window, interpolated.",
    ),
    Function(
        "novel(line)",
        (Arg.SERIES,),
        Novelty.is_novel,
        Novelty,
        is_condition=True,
        doc="""Whether this is the first time that a line's shape is seen.

        Words that hold a digit are all alike. It learns only what it is asked about, so
        `"ERROR" in log and novel(log)` learns errors alone. It remembers 100,000 shapes, and then
        forgets the oldest.
        """,
    ),
    Function(
        "anomaly(cpu)",
        (Arg.SERIES,),
        Anomaly.score,
        Anomaly,
        shown_with="expected",
        doc="""A learned score from 0 to 1, where over 0.5 deserves an alarm.

        It is 0 for the first 48 values. A young series needs more of a surprise: twice as much at
        384 values, and a tenth more at 3,840. A fall needs twice as much as a rise, and a count
        must pass its habit by more than one step, unless the change lasts. The rhythm of a day is
        used from the third day, and that of a week from the third week, so a nightly or weekly job
        can alarm on its first four runs. It knows nothing of holidays or summer time.

        An alarm stays up for 24 values after its cause, and raises the bar for the next by half,
        which fades over about 1,000 values. A lasting change becomes normal within a few hundred.
        An episode is forgotten after 21 days and 1,024 values. The first change in a constant
        series is always an alarm, so use a plain rule for a key that is only ever 0 or 1. Each key
        has about 10 KiB of state.
        """,
    ),
    Function(
        "expected(cpu)",
        (Arg.SERIES,),
        Anomaly.expected,
        Anomaly,
        doc="""What `anomaly` expected the latest value to be.

        It is the best of a flat, a daily and a weekly forecast, made before the value was seen, and
        is unknown for the first 15 values. It lags a series that only grows. An alarm for roughness
        or for a slow shift may come with a value that is close to it.
        """,
    ),
    Function(
        "number(x)",
        (Arg.VALUE, Arg.UNIT),
        read_number,
        doc="""Text such as `"1.2 s"` as a number; `number(x, "ms")` gives it in that unit.

        A word is unknown, and digits that cannot be read, such as `"1,5"`, are an error.
        """,
    ),
    Function(
        "prev(door)",
        (Arg.SERIES,),
        Previous.value,
        Previous,
        doc="Its known value before the latest write, of 64 KiB at most.",
    ),
    Function(
        'increase(errors, "5m")',
        _WINDOWED,
        Increase.sum,
        Increase,
        doc="""How much a counter rose in the window, allowing for resets.

        It adds up the step that each write in the window made. A fall is a reset, after which the
        counter is taken to have begun at zero. A step over a gap longer than the window counts only
        in proportion.

        The step into the window counts too. Prometheus extrapolates from the steps within the
        window instead, and the two agree on a steady counter.
        """,
    ),
    Function(
        'time_until(free, 0, "1h")',
        (Arg.SERIES, Arg.VALUE, Arg.WINDOW),
        Trend.time_until,
        Trend,
        gives_seconds=True,
        doc="""The seconds until it reaches the target, by its trend over the window.

        The trend is the median of slopes across the window, so a spike is no trend. It is unknown
        until there are three writes that span half the window. It counts from the newest write. It
        is 0 if the value passed the target within the window, and infinite if the value is level or
        moves away. It may be compared with a duration, such as `"4h"`.
        """,
    ),
    Function(
        'firing("rule")',
        (Arg.RULE,),
        OtherRule.is_firing,
        OtherRule,
        is_condition=True,
        doc="""Whether that rule is firing.

        Rules that depend on each other in a circle are refused.
        """,
    ),
    Function(
        "now()",
        (),
        Calendar.now,
        Calendar,
        gives_seconds=True,
        doc="""The Unix time in seconds.

        It is the time of the write in hand. A difference from it may be compared with a duration,
        as in `now() - job.started > "2h"`.
        """,
    ),
    Function(
        "hour()", (), Calendar.hour, Calendar, doc="The hour in the config's zone, from 0 to 23."
    ),
    Function(
        "weekday()",
        (),
        Calendar.weekday,
        Calendar,
        doc="The day, from 0 for Monday to 6 for Sunday.",
    ),
    Function(
        'during("mon-fri 08:00-18:00")',
        (Arg.HOURS,),
        Calendar.during,
        Calendar,
        is_condition=True,
        doc="""Whether the time is within those days and hours.

        It takes days, hours or both: `"sat,sun"`, `"22:00-06:00"`,
        `"mon-fri 08:00-12:00 13:00-18:00"`. The end of a range of hours is left out. Hours that
        pass midnight belong to the day on which they begin, so `"fri 22:00-06:00"` includes early
        Saturday.
        """,
    ),
)
FUNCTIONS = {row.example.partition("(")[0]: row for row in _ROWS}
