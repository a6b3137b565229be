"""A stream, as its producers and its keeper use it."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from types import UnionType
from typing import TYPE_CHECKING, Any

from shoal.board._core import Producer, StreamBase, first_unfinished
from shoal.board._durations import Seconds, seconds_in
from shoal.board._values import V
from shoal.board.streams._layout import Layout, StreamSettings, checked_name
from shoal.board.streams._reader import StreamReader
from shoal.board.streams._roster import revising, settings_of, sweep
from shoal.board.streams._waiting import PROBE_SECONDS, SLICE_SECONDS, Pause, retry, retry_async
from shoal.errors import Refused

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

    from shoal.board._base import Board

DEPTH_MAX = 16_384


def _check_depth(board: "Board", depth: int) -> None:
    most = min(DEPTH_MAX, board.stats(keys=False)["max_keys"] // 2)  # Each item takes a key.
    if not (type(depth) is int and 1 <= depth <= most):
        raise Refused(f"on this board, depth is a whole number from 1 to {most}, not {depth!r}")


class Stream(StreamBase):
    """Items that each reader's name gets in order, with none lost. Threads may share one.

    It pickles as its name, and a snapshot includes it. A producer that is killed has added its item
    whole, or not at all. A loan waits for room before it lends, and may wait again at its end.

    `depth` is 64 for a new stream, and can be changed only while no item is unfinished. It may be
    16,384, or half of the board's `max_keys` if that is less, since each item takes a key. The
    board needs room for so many items, or `put` raises BoardFull. A stream has up to 64 names and
    256 open readers, and a name is up to 48 bytes of letters, digits and `_.:-`.

    A name that is not declared keeps its place after a kill or an exception, until a producer needs
    the room. A dead reader is noticed within 40 ms, or on Redis after the `lease`. A paused one
    keeps what it has in hand. Opening or closing a reader holds the producers back for a moment.

    It is made of keys under `shoal.stream.`, which a watch or a recording sees only in part. Do not
    write them, or declare a `ttl`, `type` or `exclusive` on a pattern that matches them.
    """

    def __init__(
        self, board: "Board", name: str, depth: int | None = None, readers: Iterable[str] = ()
    ) -> None:
        if isinstance(readers, str):
            raise TypeError("give a list of readers' names, not one str")
        self.name = name
        self._board, self._layout = board, Layout(name)
        self._producer = Producer(board, self._layout)
        readers = [checked_name(reader, "reader") for reader in readers]
        if depth is not None:
            _check_depth(board, depth)
        found = settings_of(board, self._layout)
        if not (found and depth in (None, found["depth"]) and {*readers} <= {*found["declared"]}):
            with revising(board, self._layout, create=True) as roster:
                if depth is not None:
                    roster.resize(depth)
                roster.declare(readers)

    def __repr__(self) -> str:
        return f"<Stream {self.name!r} on {self._board.name!r}>"

    def __reduce__(self) -> tuple[type["Stream"], tuple["Board", str]]:
        return Stream, (self._board, self.name)

    @property
    def depth(self) -> int:
        """How many items a reader may be behind before the producers wait."""
        return self._settings()["depth"]

    @property
    def aio(self) -> "AsyncStream":
        """`put` and `loan`, for coroutines."""
        return AsyncStream(self)

    @contextmanager
    def loan(
        self,
        shape: int | Sequence[int],
        dtype: "DTypeLike" = "float64",
        timeout: Seconds | None = None,
        *,
        wrap: "Callable[[NDArray[Any]], object] | None" = None,
    ) -> "Iterator[NDArray[Any]]":
        """Wait for room, lend an array, and put it, or wrap(array), on a clean exit."""
        self._when_room(self._producer.has_room, timeout)
        filled: list[object] = []
        with self._board._lend(self._layout.head, shape, dtype, wrap, filled.append) as array:
            yield array
        self.put(filled.pop(), timeout)

    def reader(self, name: str, *, type: type[V] | UnionType | None = None) -> StreamReader[V]:
        """Read under a name, from where that name left off. `type` is as on `get`."""
        return StreamReader(self._board, self._layout, checked_name(name, "reader"), type)

    def backlog(self) -> dict[str, int]:
        """For each name that is owed items, how far behind it is: 0 once it has finished all."""
        keys = {name: self._layout.cursor(name) for name in self._settings()["names"]}
        found = self._board.get_many([self._layout.head, *keys.values()])
        return {
            name: found[self._layout.head] - first_unfinished(found[key])
            for name, key in keys.items()
            if key in found
        }

    def forget(self, name: str) -> None:
        """Undo a name's declaration. If nobody reads under it, its items are let go at once."""
        with revising(self._board, self._layout) as roster:
            roster.forget(name)

    def end(self) -> None:
        """Take no more items. Each reader's loop ends when its name has finished the rest."""
        with revising(self._board, self._layout) as roster:
            roster.end()

    def remove(self) -> None:
        """Delete the stream, and any items that it holds. Its users get StreamEnded."""
        with self._board.write_lock(self._layout.head), self._board.transaction() as tx:
            for key in self._board.keys(f"{self._layout.prefix}*"):
                tx.delete(key)

    def _settings(self) -> StreamSettings:
        if (settings := settings_of(self._board, self._layout)) is None:
            raise self._layout.removed()
        return settings

    def _put_when_room(self, item: Any, timeout: Seconds | None) -> None:
        self._when_room(partial(self._producer.put, item), timeout)

    def _when_room(self, step: Callable[[], bool], timeout: Seconds | None) -> None:
        if not retry(self._board, step, self._obstacle, timeout):
            raise self._timed_out(timeout)

    def _obstacle(self) -> Pause | None:
        name, version = self._producer.slowest
        settings, cursor = self._producer.ring.settings, self._layout.cursor(name)
        if name in settings["declared"]:
            return Pause(cursor, version, SLICE_SECONDS)
        members = settings["names"].get(name, ())
        if any(self._board.version(self._layout.presence(member)) for member in members):
            return Pause(cursor, version, PROBE_SECONDS)
        sweep(self._board, self._layout)
        return None

    def _timed_out(self, timeout: Seconds | None) -> TimeoutError:
        return TimeoutError(
            f"the stream {self.name!r} had no room in {seconds_in(timeout)} s: its reader "
            f"{self._producer.slowest[0]!r} is {self._producer.ring.settings['depth']} items behind"
        )


class AsyncStream:
    """Each is as the stream's own call, but lets the loop run while it waits."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __repr__(self) -> str:
        return f"{self._stream!r}.aio"

    async def put(self, item: Any, timeout: Seconds | None = None) -> None:
        await self._when_room(partial(self._stream._producer.put, item), timeout)

    @asynccontextmanager
    async def loan(
        self,
        shape: int | Sequence[int],
        dtype: "DTypeLike" = "float64",
        timeout: Seconds | None = None,
        *,
        wrap: "Callable[[NDArray[Any]], object] | None" = None,
    ) -> "AsyncIterator[NDArray[Any]]":
        stream = self._stream
        await self._when_room(stream._producer.has_room, timeout)
        filled: list[object] = []
        with stream._board._lend(stream._layout.head, shape, dtype, wrap, filled.append) as array:
            yield array
        await self.put(filled.pop(), timeout)

    async def _when_room(self, step: Callable[[], bool], timeout: Seconds | None) -> None:
        if not await retry_async(self._stream._board, step, self._stream._obstacle, timeout):
            raise self._stream._timed_out(timeout)
