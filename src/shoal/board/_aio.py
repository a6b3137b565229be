"""A board's calls that can wait, as coroutines. asyncio is imported on first use: it is slow."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from glob import escape
from types import UnionType
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from shoal.board import _owners
from shoal.board._core import entry_as_type
from shoal.board._durations import Seconds, seconds_in
from shoal.board._entries import Entry
from shoal.board._values import V

if TYPE_CHECKING:
    from shoal.board._base import Board, Lock, Transaction

T = TypeVar("T")


class AsyncBoard:
    """Each is as the board's own call, but lets the loop run while it waits for a lock or a write.

    Reads never wait, so a coroutine makes those on the board itself.

    A lock belongs to the task that took it, and is released if that task is cancelled. A task or
    thread that it starts does not share it; before Python 3.12 that includes `asyncio.wait_for`'s.
    Waiters notice a release in their own loop at once, and any other within 4 ms. A plain write
    would block the loop, so it raises Deadlock if the lock is another task's in the same thread.
    """

    def __init__(self, board: "Board") -> None:
        self._board = board

    def __repr__(self) -> str:
        return f"{self._board!r}.aio"

    async def wait(
        self,
        key: str,
        after: int = 0,
        timeout: Seconds | None = None,
        *,
        type: type[V] | UnionType | None = None,
    ) -> Entry[V]:
        import asyncio

        timeout = seconds_in(timeout)
        if self._board.version(key) > after and (entry := self._board.read(key)):
            return entry_as_type(entry, type)
        with self._board.watch(escape(key), latest=True) as changes, suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not (entry := self._board.read(key)) or entry.version <= after:
                    await changes.anext()
                return entry_as_type(entry, type)
        raise TimeoutError(f"{key!r} did not pass version {after} in {timeout} s")

    def read_lock(
        self, key: str, timeout: Seconds | None = None
    ) -> "AbstractAsyncContextManager[Lock, None]":
        """Keeps other coroutines, threads and processes from writing the key."""
        return self._lock(key, "read", self._patience(timeout))

    def write_lock(
        self, key: str, timeout: Seconds | None = None
    ) -> "AbstractAsyncContextManager[Lock, None]":
        """Keeps other coroutines, threads and processes from writing or locking the key."""
        return self._lock(key, "write", self._patience(timeout))

    async def set(
        self,
        key: str,
        value: Any,
        ttl: Seconds | None = None,
        ephemeral: bool = False,
        keep_ttl: bool = False,
    ) -> int:
        return await self._write(lambda: self._board.set(key, value, ttl, ephemeral, keep_ttl))

    async def set_if_version(
        self,
        key: str,
        value: Any,
        version: int,
        ttl: Seconds | None = None,
        ephemeral: bool = False,
        keep_ttl: bool = False,
    ) -> int:
        return await self._write(
            lambda: self._board.set_if_version(key, value, version, ttl, ephemeral, keep_ttl)
        )

    async def delete(self, key: str) -> bool:
        return await self._write(lambda: self._board.delete(key))

    @overload
    async def incr(self, key: str, by: int = 1, ttl: Seconds | None = None) -> int: ...
    @overload
    async def incr(self, key: str, by: float, ttl: Seconds | None = None) -> float: ...
    async def incr(self, key: str, by: float = 1, ttl: Seconds | None = None) -> float:
        return await self._write(lambda: self._board.incr(key, by, ttl))

    async def expire(self, key: str, seconds: Seconds | None) -> bool:
        return await self._write(lambda: self._board.expire(key, seconds))

    @overload
    async def pop(self, key: str, default: Any = None, *, type: UnionType | None = None) -> Any: ...
    @overload
    async def pop(self, key: str, default: None = None, *, type: type[V]) -> V | None: ...
    @overload
    async def pop(self, key: str, default: T, *, type: type[V]) -> V | T: ...
    async def pop(self, key: str, default: Any = None, *, type: Any = None) -> Any:
        return await self._write(lambda: self._board.pop(key, default, type=type))

    async def setdefault(self, key: str, default: Any = None, ttl: Seconds | None = None) -> Any:
        return await self._write(lambda: self._board.setdefault(key, default, ttl))

    async def transact(self, function: "Callable[[Transaction], T]") -> T:
        """`function` is a plain one, and may be run more than once."""
        return await self._write(lambda: self._board.transact(function))

    def _patience(self, timeout: Seconds | None) -> float:
        seconds = seconds_in(self._board._timeout if timeout is None else timeout)
        if seconds is not None and math.isnan(seconds):
            raise ValueError("a timeout is a number of seconds, not NaN")
        return math.inf if seconds is None else seconds

    def _lock(
        self, key: str, mode: Literal["read", "write"], timeout: float, passing: bool = False
    ) -> "AbstractAsyncContextManager[Lock, None]":
        from shoal.board._async_lock import AsyncLock

        board = self._board
        return AsyncLock(board._claim, (board.name, board.epoch), key, mode, timeout, passing)

    async def _write(self, call: Callable[[], T]) -> T:
        """If a lock is in the way, queue for it like any writer, and make the call inside it."""
        try:
            with _owners.without_blocking():
                return call()
        except _owners.WouldBlock as blocked:
            key = blocked.key
        deadline = time.monotonic() + self._patience(None)
        while (left := deadline - time.monotonic()) > 0:
            try:
                async with self._lock(key, "write", left, passing=True):
                    with _owners.without_blocking():
                        return call()
            except _owners.WouldBlock as blocked:
                key = blocked.key
        raise TimeoutError(f"timed out waiting for the lock on {key!r}")
