"""A limit on the time of one call, such as a regular expression that backtracks without end.

Calls pay nothing for it. A timer ticks while the process computes, and its handler looks at the
stack: if tick after tick finds the same call of a `time_limited` function, it raises `TooSlow`
there. A second timer ticks in real time, but only during `call_blocking`. What counts is the time
that the call computes or waits of its own accord, and not time for which the process is paused or
has no core. Python runs signal handlers on the main thread alone, so no other thread is limited.
"""

import resource
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

from shoal.errors import ShoalError

LIMIT_SECONDS = 0.25
_TICK_SECONDS = 0.01
_LEAST_SECONDS = 0.02
_FORGIVEN_SECONDS = 60.0

Function = TypeVar("Function", bound=Callable[..., Any])
_is_limited: dict[CodeType, bool] = {}
_real_time = threading.local()  # has `watchdog` on the thread whose waits are limited


class TooSlow(ShoalError):
    """A `time_limited` call was cut short."""


class _Interrupt(BaseException):
    """Stands for `TooSlow` in a user's code, which may well catch every `Exception` and retry."""


def time_limited(function: Function) -> Function:
    """Within `enforced`, a call that takes too long gets a `TooSlow`, which it may catch.

    Each overrun halves the limit for calls with the same first argument, until a minute passes
    with none, so that a flood of bad input costs little.
    """
    _is_limited[function.__code__] = True
    return function


def uninterrupted(function: Function) -> Function:
    """Exempt a function that a limited one calls, and that must not be left half done."""
    _is_limited[function.__code__] = False
    return function


def call_blocking(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's function, so that its waits count against the `time_limited` caller too.

    Compiled code that ignores signals cannot be cut short, and gets its `TooSlow` as it returns.
    """
    if not (watchdog := getattr(_real_time, "watchdog", None)):
        return function(*arguments)
    try:
        watchdog.usage = _Usage.now()
        signal.setitimer(signal.ITIMER_REAL, _TICK_SECONDS, _TICK_SECONDS)
        return function(*arguments)
    except _Interrupt as interrupt:
        raise TooSlow(*interrupt.args) from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


@contextmanager
def enforced() -> Iterator[None]:
    """Enforce the limit during the block. Put it around a whole loop, and not each call.

    If the program has an alarm of its own running, as a test runner may, waits are not limited.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getitimer(signal.ITIMER_VIRTUAL)[1]:
        yield
        return
    watchdog = _Watchdog()
    # The handler stays afterwards: the default one would end the process on a late tick.
    signal.signal(signal.SIGVTALRM, watchdog.on_tick)
    signal.siginterrupt(signal.SIGVTALRM, False)
    signal.setitimer(signal.ITIMER_VIRTUAL, _TICK_SECONDS, _TICK_SECONDS)
    if is_alarm_free := not signal.getitimer(signal.ITIMER_REAL)[0]:
        _real_time.watchdog, on_alarm = watchdog, signal.signal(signal.SIGALRM, watchdog.on_tick)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        if is_alarm_free:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, on_alarm or signal.SIG_DFL)
            del _real_time.watchdog


class _Usage(NamedTuple):
    """Of this thread so far."""

    idle: float  # seconds off a core, from any origin
    sleeps: int  # times that it gave its core up

    @classmethod
    def now(cls) -> "_Usage":
        sleeps = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        return cls(time.monotonic() - time.thread_time(), sleeps)

    def waited_since(self, earlier: "_Usage") -> float:
        """Each tick wakes a thread that waits, so none of its sleeps is longer than one tick.

        A pause of any length is one sleep, and losing the core to another process is none.
        """
        return min(self.idle - earlier.idle, (self.sleeps - earlier.sleeps) * _TICK_SECONDS)


class _Watchdog:
    def __init__(self) -> None:
        self.usage = _Usage.now()  # at the latest tick in real time, or the start of those
        self._call: FrameType | None = None  # held, so that no later call has its identity
        self._began = self._waited = 0.0
        self._lowered: dict[int, tuple[float, float]] = {}  # by first argument: limit, and its end

    def on_tick(self, number: int, frame: FrameType | None) -> None:
        error: type[BaseException] = TooSlow
        while frame and frame.f_code not in _is_limited:
            if frame.f_code is _Watchdog.on_tick.__code__:  # it is handling the other timer
                return
            if (frame := frame.f_back) and frame.f_code is call_blocking.__code__:
                error = _Interrupt
        if not (frame and _is_limited[frame.f_code]):
            self._call = None
            return
        if frame is not self._call:
            self._call, self._began, self._waited = frame, time.thread_time(), 0.0
        if number == signal.SIGALRM:
            earlier, self.usage = self.usage, _Usage.now()
            self._waited += self.usage.waited_since(earlier)
        self._check(frame, time.thread_time() - self._began + self._waited, error)

    def _check(self, call: FrameType, spent: float, error: type[BaseException]) -> None:
        if spent < _LEAST_SECONDS:
            return
        now = time.monotonic()
        self._lowered = {key: each for key, each in self._lowered.items() if each[1] > now}
        subject = id(call.f_locals.get(next(iter(call.f_code.co_varnames), "")))
        limit, _ = self._lowered.get(subject, (LIMIT_SECONDS, now))
        if spent >= limit:
            self._call = None
            self._lowered[subject] = max(limit / 2, _LEAST_SECONDS), now + _FORGIVEN_SECONDS
            raise error(f"it took over {limit * 1000:.0f} ms on one value, and was skipped there")
