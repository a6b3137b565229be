"""`python`: what a generator yields, or a function returns in each period; plain or async."""

import asyncio
import inspect
import logging
import math
import time
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import nullcontext, suppress
from pathlib import Path
from threading import Lock, Thread
from typing import Any, ClassVar

from shoal.errors import BoardFull, ShoalError
from shoald.fields import ConfigError, Period, check_call
from shoald.kinds.capture._base import Capture, CapturedKeys, History
from shoald.kinds.capture._feed import BEAT_SECONDS, UNWRITABLE, Feed, Stopped
from shoald.kinds.capture._seen_ids import SeenIds, digest_of
from shoald.needs import Needs
from shoald.process.user_code import resolve

log = logging.getLogger(__name__)

_DEFAULT_TIMEOUT_SECONDS = 60.0
_WEIGH_EVERY = 16
_CLOSING_SECONDS = 2.0


class PythonCapture(Capture, frozen=True, kw_only=True, tag="python"):
    """What a generator yields, or what a function returns in each period.

    The generator, plain or async, may block for as long as it likes. If it raises, the capture is
    restarted; if it ends, the capture idles. When `yield` returns, the value is on the board, so
    that is the time to acknowledge it to its source. After a restart the generator begins again:
    set `unique` if it may then yield an event for a second time.

    With `every`, it is a function, plain or async, and `None` writes nothing. If it raises, that is
    counted and raises an alert, the key keeps its value, and the next call is made on time.

    Several functions may feed one capture. Each has a thread, and they share the ids of `unique`.
    `every` applies to those that are not generators. If one generator raises, all are restarted.
    """

    history: History = 256
    call: str | tuple[str, ...]
    """A `"module:function"`, or several, sought first beside the config."""
    every: Period | None = None
    """Call it this often, and write what it returns. Default: it is a generator."""
    timeout: Period | None = None
    """With `every`, the capture is restarted if a call takes longer than this. Default: a
    minute.
    """
    unique: str | None = None
    """The field that identifies an event, such as `"id"`. Repeats are left out.

    The last 10,000 ids are remembered, across kills and restarts. After a reboot those of the last
    few seconds may be forgotten. On a full board, such an event waits and is not dropped.

    An event whose id is missing or empty raises an alert, and is known by its whole value instead.
    """

    key_meanings: ClassVar = {"NAME": "Each value."}

    @property
    def calls(self) -> tuple[str, ...]:
        return (self.call,) if isinstance(self.call, str) else self.call

    def id_of(self, value: object) -> str | None:
        return digest_of(value, self.unique) if self.unique else None

    def check(self) -> None:
        if not self.calls:
            raise ConfigError("call", "names no function")
        for call in self.calls:
            check_call("call", call)
        if self.timeout and self.every is None:
            raise ConfigError("timeout", "needs `every`: a generator may block for ever")

    def keys(self, name: str) -> CapturedKeys:
        return CapturedKeys((name,), are_events=bool(self.unique), leaves=(name,))

    def needs(self, directory: Path) -> Needs:
        return Needs(calls=self.calls, sees_processes=True)

    def run(self, feed: Feed) -> None:
        """Each function has a thread of its own, since it may block for hours."""
        functions = {call: resolve(call, feed.context.directory) for call in self.calls}
        seen = SeenIds(feed, self.unique) if self.unique else None
        feed.context.ready()
        writer = _Writer(feed, seen)
        pollers = {
            call: _Poller(feed, self, call, function)
            for call, function in functions.items()
            if self.every and not _is_generator(function)
        }
        outcomes = {call: Future[None]() for call in functions}

        def work(call: str) -> None:
            try:
                writer.drain(call, pollers[call].values if call in pollers else functions[call])
                outcomes[call].set_result(None)
            except BaseException as error:
                outcomes[call].set_exception(error)

        with seen or nullcontext():
            for call in functions:
                Thread(target=work, args=[call], name=call, daemon=True).start()
            running = set(outcomes.values())
            try:
                while running:
                    done, running = wait(running, BEAT_SECONDS, FIRST_EXCEPTION)
                    for outcome in done:
                        outcome.result()
                    feed.tick()
                    for poller in pollers.values():
                        poller.check_timeout()
            finally:
                wait(running, _CLOSING_SECONDS)
            feed.idle()  # here, so that the last ids still go to disk


def _is_generator(function: Callable[..., Any]) -> bool:
    inner = inspect.unwrap(function)
    return inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner)


class _Poller:
    """Makes a generator of a function. A call that raises is reported, and the next is made."""

    def __init__(
        self, feed: Feed, spec: PythonCapture, name: str, function: Callable[[], Any]
    ) -> None:
        self._name = name
        self._feed = feed
        self._spec = spec
        self._function = function
        self._timeout = spec.timeout or _DEFAULT_TIMEOUT_SECONDS
        self._deadline = math.inf
        self._is_failing = False

    def check_timeout(self) -> None:
        """A thread cannot be stopped, so this ends the process, which is started again."""
        if time.monotonic() > self._deadline:
            why = f"did not return within its timeout of {self._timeout:g} s"
            raise ShoalError(f'"{self._name}" {why}')

    def values(self) -> Iterator[object]:
        period, due = self._spec.every, time.monotonic()
        assert period
        with asyncio.Runner() as runner:  # one loop for all calls, so that they can share a client
            while not self._feed.context.stopping.wait(max(0.0, due - time.monotonic())):
                if (value := self._call(runner)) is not None:
                    yield value
                due += period * max(1, math.ceil((time.monotonic() - due) / period))

    def _call(self, runner: asyncio.Runner) -> object:
        self._deadline = time.monotonic() + self._timeout
        try:
            value = self._function()
            value = runner.run(value) if inspect.iscoroutine(value) else value
        except Exception as error:
            why = f"{self._name} raised {type(error).__name__}: {error}"
            if not self._is_failing:
                log.exception("%s failed", self._name)
            self._is_failing = True
            self._feed.bad(why)
            self._feed.alert(why, lasting="raised")
            return None
        finally:
            self._deadline = math.inf
        self._is_failing = False
        return value


class _Writer:
    """The threads of a capture take turns at it."""

    def __init__(self, feed: Feed, seen: SeenIds | None) -> None:
        self._feed = feed
        self._seen = seen
        self._lock = Lock()
        self._pacer = feed.pacer(feed.name)
        self._count = 0

    def drain(self, call: str, function: Callable[[], Any]) -> None:
        values = function()
        with suppress(Stopped):
            with self._lock:
                self._pacer.make_room()
            if isinstance(values, AsyncIterable):
                asyncio.run(self._drain_async(call, values))
            elif isinstance(values, Iterable) and not isinstance(values, str | bytes | dict):
                for value in values:
                    with self._lock:
                        self._write(call, value)
            else:
                kind = type(values).__name__
                why = f"must yield its values, but it returned a {kind}; or give it an `every`"
                raise ShoalError(f'"{call}" {why}')

    async def _drain_async(self, call: str, values: AsyncIterable[object]) -> None:
        async for value in values:
            with self._lock:
                self._write(call, value)

    def _write(self, call: str, value: object) -> None:
        feed = self._feed
        self._count += 1
        try:
            if self._seen is None:
                feed.board.set(feed.name, value)
                feed.wrote()
            elif self._seen.write_if_new(self._pacer, value):
                feed.wrote()
        except UNWRITABLE as error:
            feed.refused(f"{call}, value {self._count}", error)
            if isinstance(error, BoardFull):
                self._pacer.give_back()
        if self._count % _WEIGH_EVERY == 1:  # only the board knows a value's size, and asking costs
            for stored in feed.board.stats(keys=[feed.name])["keys"].values():
                self._pacer.weigh(_WEIGH_EVERY * stored["size"], _WEIGH_EVERY)
        if feed.context.stopping.is_set():
            raise Stopped
        self._pacer.make_room()  # now, so that the next value is written without delay
