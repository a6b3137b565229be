"""One process's, or one thread's, share of a reader's name."""

import os
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self

from shoal.board._core import Consumer, Items
from shoal.board._durations import Seconds, seconds_in
from shoal.board._values import V
from shoal.board.streams._layout import Layout
from shoal.board.streams._roster import revising, sweep
from shoal.board.streams._waiting import PROBE_SECONDS, SLICE_SECONDS, Pause, retry, retry_async
from shoal.errors import ShoalError, StreamEnded

if TYPE_CHECKING:
    from shoal.board._base import Board

_own_members: set[int] = set()
os.register_at_fork(after_in_child=_own_members.clear)


class NoMoreItems(StreamEnded):
    """The end that a loop expects. A removal, which may have cost items, is raised out of it."""


def _vanish(board: "Board", layout: Layout, member: int) -> None:
    """From here on, the others take the member for dead."""
    if member in _own_members:
        _own_members.discard(member)
        with suppress(ShoalError, TimeoutError):
            board.delete(layout.presence(member))


class StreamReader(Generic[V]):
    """An item is finished when the next is asked for, or at a clean close.

    One thread or task reads it at a time. `missed` counts the items that went by while this name,
    being neither declared nor present, had no place in the stream.

    An item that a reader left unfinished goes first to one that starts. One that was running
    gets it at most `depth` items later, and its loop does not end while such an item may come back.
    An item that does not fit `type` raises TypeError, and is then in hand: ask again to pass it.
    """

    def __init__(self, board: "Board", layout: Layout, name: str, annotation: Any) -> None:
        self.name = name
        self._board, self._layout = board, layout
        self._member = member = int.from_bytes(os.urandom(7)) + 1
        self._consumer = Consumer(board, layout, name, member, annotation)
        self._vanish = weakref.finalize(self, _vanish, board, layout, member)
        self._vanish.atexit = False
        _own_members.add(member)
        try:
            board.set(layout.presence(member), os.getpid(), ephemeral=True)
            with revising(board, layout) as roster:
                self.missed = roster.join(name, member)
        except BaseException:
            self._vanish()
            raise
        board._readers.add(self)

    def __repr__(self) -> str:
        return f"<StreamReader {self.name!r} of {self._layout.name!r}>"

    @property
    def aio(self) -> "AsyncStreamReader[V]":
        """`get` and `batch`, for coroutines."""
        return AsyncStreamReader(self)

    def get(self, timeout: Seconds | None = None) -> V:
        """The next item. Raises TimeoutError, or StreamEnded once there will be no more."""
        items = None if isinstance(timeout, str) else self._take(1)  # Text is always checked.
        return items[0] if items else self._only(self.batch(timeout, 1), timeout)

    def batch(self, timeout: Seconds | None = None, limit: int = 1024) -> list[V]:
        """The items that are ready, once there is one; or none, after `timeout`."""
        return retry(self._board, self._step(limit), self._obstacle, timeout)

    def close(self) -> None:
        """Finish the items in hand, and leave."""
        if self._member not in _own_members:
            return
        try:
            with suppress(StreamEnded):
                self._consumer.take(0)
                with revising(self._board, self._layout) as roster:
                    roster.leave(self.name, self._member)
        finally:
            self._vanish()

    def _abandon(self) -> None:
        """Leave as a killed process does: the items in hand go to the name's next reader."""
        if self._member in _own_members:
            self._vanish()
            with suppress(ShoalError, TimeoutError):  # Anybody may sweep later.
                sweep(self._board, self._layout)

    def _take(self, limit: int) -> list[V]:
        if self._member in _own_members:
            return self._consumer.take(limit)
        if self._vanish.alive:
            raise ShoalError("a forked child cannot use its parent's reader: open another")
        raise NoMoreItems(f"the reader {self.name!r} of {self._layout.name!r} was closed")

    def _step(self, limit: int) -> "partial[list[V]]":
        if not (type(limit) is int and limit >= 1):
            raise ValueError(f"limit is a whole number, 1 or more, not {limit!r}")
        return partial(self._take, min(limit, 1 << 32))

    def _obstacle(self) -> Pause | None:
        consumer, layout = self._consumer, self._layout
        holders = (consumer.cursor or [])[1::3]
        if not all(self._board.version(layout.presence(holder)) for holder in holders):
            sweep(self._board, layout)
            return None
        # Another process may yet die with items in hand, so the loop outlasts its work.
        if consumer.ring.settings["ended"] and _own_members.issuperset(holders):
            raise NoMoreItems(f"the stream {layout.name!r} has ended")
        return Pause(
            layout.head, consumer.head_version, PROBE_SECONDS if holders else SLICE_SECONDS
        )

    def _only(self, items: list[V], timeout: Seconds | None) -> V:
        if not items:
            seconds = seconds_in(timeout)
            raise TimeoutError(f"the stream {self._layout.name!r} had no item in {seconds} s")
        return items[0]

    def __iter__(self) -> Iterator[V]:
        return Items(self._consumer, _own_members, self.__next__)

    def __next__(self) -> V:
        try:
            return (self._take(1) or self.batch(None, 1))[0]
        except NoMoreItems:
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> V:
        try:
            return await self.aio.get()
        except NoMoreItems:
            raise StopAsyncIteration from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._abandon()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.__exit__(kind)


class AsyncStreamReader(Generic[V]):
    """Each is as the reader's own call, but lets the loop run while it waits."""

    def __init__(self, reader: StreamReader[V]) -> None:
        self._reader = reader

    def __repr__(self) -> str:
        return f"{self._reader!r}.aio"

    async def get(self, timeout: Seconds | None = None) -> V:
        return self._reader._only(await self.batch(timeout, 1), timeout)

    async def batch(self, timeout: Seconds | None = None, limit: int = 1024) -> list[V]:
        reader = self._reader
        return await retry_async(reader._board, reader._step(limit), reader._obstacle, timeout)
