"""One thread reads the feed for all who sleep on a handle, and wakes those whom it concerns."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import msgpack

from shoal.board.redis._link import Cursor, Link
from shoal.errors import ShoalError

LONGEST_SLEEP_SECONDS = 3600.0
# After many reads in a row that woke nobody, the thread naps, so that others' writes cost little.
EAGER_READS = 16
NAP_SECONDS_A_READ, LONGEST_NAP_SECONDS = 0.0002, 0.01
PAUSE_AFTER_TROUBLE_SECONDS = 0.1
PAGE = 512

Wants = Callable[[bytes], bool]


@dataclass(eq=False, slots=True)
class _Sleeper:
    owner: object
    cursor: Cursor
    wants: Wants
    wake: Callable[[], object]


class Listener:
    """A sleep ends once a wanted key has changed after `cursor`, or sooner."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._lock = threading.Lock()
        self._sleepers: set[_Sleeper] = set()
        self._cursor: Cursor | None = None  # while the thread runs

    def sleep(self, owner: Any, cursor: Cursor, wants: Wants, timeout: float) -> None:
        """`owner` has a flag, `closed`. Whoever sets it then calls `rouse`."""
        woken = threading.Event()
        with self._listening(_Sleeper(owner, cursor, wants, woken.set)):
            if not owner.closed:
                woken.wait(min(timeout, LONGEST_SLEEP_SECONDS))

    async def asleep(self, owner: Any, cursor: Cursor, wants: Wants, timeout: float) -> None:
        import asyncio

        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # Its loop has been closed.
                loop.call_soon_threadsafe(woken.set)

        with self._listening(_Sleeper(owner, cursor, wants, wake)), suppress(TimeoutError):
            if not owner.closed:
                async with asyncio.timeout(min(timeout, LONGEST_SLEEP_SECONDS)):
                    await woken.wait()

    def rouse(self, owner: object = None) -> None:
        """End the sleeps of one owner, or of all."""
        for sleeper in self._sleepers.copy():
            if owner is None or sleeper.owner is owner:
                sleeper.wake()

    @contextmanager
    def _listening(self, sleeper: _Sleeper) -> Iterator[None]:
        with self._lock:
            if self._cursor is None:
                threading.Thread(target=self._run, name="shoal: feed", daemon=True).start()
                self._cursor = sleeper.cursor
            elif self._cursor > sleeper.cursor:  # It may have missed something.
                sleeper.wake()
            self._sleepers.add(sleeper)
        try:
            self._link.ensure_open()
            yield
        finally:
            with self._lock:
                self._sleepers.discard(sleeper)

    def _run(self) -> None:
        link, fruitless = self._link, 0
        while True:
            with self._lock:
                if not self._sleepers or self._cursor is None:
                    self._cursor = None
                    return
                after = "{}-{}".format(*self._cursor)
            try:
                found = link.command(
                    "XREAD", "COUNT", PAGE, "BLOCK", int(link.silence * 500),
                    "STREAMS", f"{link.root}:feed", after,
                )  # fmt: skip
            except ShoalError:  # Each sleeper finds out why for itself, and connects again.
                time.sleep(0 if link.closed else PAUSE_AFTER_TROUBLE_SECONDS)
                with self._lock:
                    self._cursor = None
                    self.rouse()
                return
            if not found or self._wake_for(found[0][1]):
                fruitless = 0
            elif (fruitless := fruitless + 1) > EAGER_READS and len(found[0][1]) < PAGE:
                time.sleep(min((fruitless - EAGER_READS) * NAP_SECONDS_A_READ, LONGEST_NAP_SECONDS))

    def _wake_for(self, entries: list[tuple[bytes, list[bytes]]]) -> bool:
        first, last = ([int(part) for part in entries[i][0].split(b"-")] for i in (0, -1))
        keys = {key for _, (_, entry) in entries for key in msgpack.unpackb(entry, raw=True)[1::3]}
        with self._lock:
            assert self._cursor is not None
            # XREAD does not say when entries have been trimmed.
            gap = first != [self._cursor[0], self._cursor[1] + 1]
            self._cursor = last
            behind = [sleeper for sleeper in self._sleepers if sleeper.cursor < last]
            woken = [sleeper for sleeper in behind if gap or any(map(sleeper.wants, keys))]
            self._sleepers.difference_update(woken)
            for sleeper in self._sleepers:  # These entries do not concern it, so it can skip them.
                sleeper.cursor[:] = max(sleeper.cursor, last)
        for sleeper in woken:
            sleeper.wake()
        return bool(woken)
