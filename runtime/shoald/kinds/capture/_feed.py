"""What every capture does alike: write events, report bad ones, and keep pace with the rules."""

import logging
import math
import os
import select
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import tzinfo
from threading import Event, Thread

from shoal.board import MAX_KEY_BYTES, encode
from shoal.errors import BoardFull
from shoal.throttle import LogThrottle
from shoald.kinds.capture._backpressure import CELL_BYTES, Pacer
from shoald.kinds.capture._streak import FailureStreak
from shoald.process.context import Context
from shoald.process.history_room import history_budget

log = logging.getLogger(__name__)

BEAT_SECONDS = 0.5
# Leaves room for the prefix of the keys that Shoal keeps about a key.
MAX_CAPTURED_KEY_BYTES = MAX_KEY_BYTES - 24
UNWRITABLE = (BoardFull, ValueError, TypeError)  # no room, or a value that no board can hold
ABSENT = object()  # in place of a value: there is none now
_REPORTS_A_MINUTE = 100
_LONGEST_PAUSE_SECONDS = 10.0
_OUTAGE_SECONDS = 15.0  # longer than a broker's restart
_ALERT_SECONDS = 600.0
_RETRY_SECONDS = 0.1


class Stopped(Exception):
    """The daemon is stopping. Every wait of a Feed raises this, which unwinds the capture."""


class SlowPattern(ValueError):
    """A regular expression was cut short on a line."""


class Feed:
    """What a capture uses to write events, to wait, and to report bad input.

    A capture has a minute to call `context.ready()`, which says that it has started. After that, it
    is taken for hung if it calls none of `tick`, `sleep` and `next_period` for 15 s. Each of those
    raises when the daemon stops.
    """

    def __init__(
        self,
        context: Context,
        name: str,
        history: int,
        zone: tzinfo,
        is_followed: Callable[[str], bool],
        is_status_read: bool = False,
    ) -> None:
        """`is_followed` says whether the rules read a key, whose writer then waits for them."""
        self.context = context
        self.board = context.board
        self.name = name
        self.zone = zone
        self.is_followed = is_followed
        self.is_status_read = is_status_read  # by a rule, for which a failure is thus a reading
        self.failures = FailureStreak(context, name, self.alert)
        self._history = history
        self.on_tick: Callable[[], None] = lambda: None
        self._reports = LogThrottle(60.0, burst=_REPORTS_A_MINUTE)
        self._alerts = LogThrottle(_ALERT_SECONDS)
        self._connected: bool | None = None
        self._outage: tuple[float, str] | None = None  # when it began, and the latest reason
        self._pause = 0.0  # before the latest attempt to reconnect
        self._stop_signal = open(os.eventfd(0), "wb", buffering=0)  # noqa: SIM115
        context.on_stop(lambda: os.eventfd_write(self._stop_signal.fileno(), 1))

    def tick(self) -> None:
        """Send a heartbeat, and raise Stopped on a stop. Call it at least twice a second."""
        self.context.beat()
        self.on_tick()
        if self._outage and time.monotonic() - self._outage[0] >= _OUTAGE_SECONDS:
            self.failures.missing(self._outage[1], is_awaited=False)
        if unreported := self._reports.take_suppressed(time.monotonic()):
            log.warning("%d more bad inputs in that minute were only counted", unreported)
        if self.context.stopping.is_set():
            raise Stopped

    def sleep(self, seconds: float) -> None:
        self.sleep_until(time.monotonic() + seconds)

    def idle(self) -> None:
        """Sleep until the daemon stops. A finished source that exited would be restarted."""
        self.sleep_until(math.inf)

    def sleep_until(self, due: float) -> None:
        self.tick()
        while (left := due - time.monotonic()) > 0:
            self.context.stopping.wait(min(left, BEAT_SECONDS))
            self.tick()

    @contextmanager
    def long_steps(self) -> Iterator[None]:
        """Send heartbeats from another thread, during work that cannot call `tick` often."""
        done = Event()

        def beat() -> None:
            while not done.wait(BEAT_SECONDS):
                self.context.beat()

        Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def wait_readable(self, fd: int, seconds: float = BEAT_SECONDS) -> bool:
        """Wait half a second at most for input, or until a stop, and say whether there is any."""
        poll = select.poll()
        poll.register(self._stop_signal, select.POLLIN)
        if fd >= 0:
            poll.register(fd, select.POLLIN)
        return fd in dict(poll.poll(1000 * max(0.0, min(seconds, BEAT_SECONDS))))

    def next_period(self, due: float, period: float) -> float:
        """Sleep until a period after `due`, and return that time. Missed periods are skipped."""
        due += period * max(1, math.ceil((time.monotonic() - due) / period))
        self.sleep_until(due)
        return due

    def bad(self, report: str) -> None:
        """Count an input that cannot be used, and say where and why, up to a rate."""
        self.context.metrics.count("capture_errors", capture=self.name)
        if self._reports.allows(time.monotonic()):
            log.warning("%s", report)

    def alert(self, message: str, lasting: str | None = None) -> None:
        """Say that input is lost or held up. A trouble named by `lasting` is repeated rarely."""
        if lasting is None or self._alerts.allows(time.monotonic(), lasting):
            self.context.alert(f"capture.{self.name}", f"capture {self.name}: {message}")

    def wrote(self, events: int = 1) -> None:
        self.context.metrics.count("events", events, capture=self.name)
        if events:
            self.failures.end()

    def dropped(self, report: str) -> None:
        self.context.metrics.count("drops", where=self.name)
        self.bad(report)

    def refused(self, place: str, error: Exception) -> None:
        """Count an event that raised an UNWRITABLE error: as a drop if the board was full."""
        (self.dropped if isinstance(error, BoardFull) else self.bad)(f"{place}: {error}")
        if isinstance(error, BoardFull | SlowPattern):
            self.alert(f"{place}: {error}", lasting=type(error).__name__)
        else:
            self.failures.add_input(f"{place}: {error}")

    def write(self, values: Mapping[str, object]) -> None:
        """Write them in one transaction. The value ABSENT deletes its key."""
        with self.board.transaction() as tx:
            for key, value in values.items():
                if value is ABSENT:
                    tx.delete(key)
                else:
                    tx.set(key, value)

    def offer(self, place: str, values: Mapping[str, object], is_reading: bool = True) -> bool:
        """Write one event that cannot be read again. On a full board, it is a counted drop.

        One that only tells of a failure is no reading, and so does not end a run of `failures`.

        The values are written in one transaction, and `place` names the event if it is dropped.
        """
        try:
            self.write(values)
        except UNWRITABLE as error:
            self.refused(place, error)
            return False
        self.context.metrics.count("events", capture=self.name)
        if is_reading:
            self.failures.end()
        return True

    def insist(self, pacer: Pacer, values: Mapping[str, object]) -> None:
        """Write one event of a source that can wait. On a full board, wait for room.

        Raises BoardFull only for an event that is too large for this board.
        """
        while True:
            try:
                return self.write(values)
            except BoardFull as error:
                if pacer.give_back():
                    continue
                size = sum(len(encode(each)) for each in values.values() if each is not ABSENT)
                if size > self.board.stats(keys=False)["memory"]["size"] // 4:
                    raise
                self.alert(f"waiting for room on the board: {error}", lasting="waiting")
                self.sleep(_RETRY_SECONDS)

    def share_history(self, pattern: str, keys: int) -> None:
        """Fit the history of a pattern to the number of keys that match it, or soon will."""
        history = (self.board.contract(pattern) or {}).get("history") or self._history
        each = keys * CELL_BYTES
        fitting = min(self._history, history_budget(self.board, history * each) // max(each, 1))
        if fitting < history or fitting >= min(4 * history, self._history) > history:
            fitting = fitting if fitting == self._history else max(1, fitting // 2)
            self.board.declare(pattern, history=fitting)

    def connected(self, state: bool, news: str) -> None:
        """Publish whether the source is connected, and log each change once."""
        if state:
            self._pause, self._outage = 0.0, None
            self.failures.found()
        else:
            self._outage = self._outage[0] if self._outage else time.monotonic(), news
        if state != self._connected:
            self._connected = state
            self.board.set(f"shoal.capture.{self.name}.connected", state, ephemeral=True)
            log.log(logging.INFO if state else logging.WARNING, "%s", news)

    def wait_to_reconnect(self, why: str, first_pause: float) -> None:
        """Report a failed connection, and sleep. The pause doubles until one succeeds."""
        self.connected(False, f"{why}; trying again")
        self.context.ready()
        self._pause = min(2 * self._pause or first_pause, _LONGEST_PAUSE_SECONDS)
        self.sleep(self._pause)

    def pacer(self, key: str) -> Pacer:
        """Call its `make_room()` before each write of `key`, to wait until the rules can take it.

        Without that, a rule that falls `history` writes behind misses some, and counts them.
        """
        tick = self.tick if self.is_followed(key) else None
        return Pacer(self.board, key, self._history, tick)
