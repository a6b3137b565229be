"""What every board offers, and the part of it that is built from the rest."""

import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from glob import escape
from itertools import count
from types import UnionType
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self, TypeVar, overload, runtime_checkable
from weakref import WeakSet

from shoal.board._aio import AsyncBoard
from shoal.board._contracts import Contract, make_contract, terms_for
from shoal.board._core import as_type
from shoal.board._durations import Seconds, seconds_in
from shoal.board._entries import Change, Entry
from shoal.board._owners import Claim
from shoal.board._subscription import Subscription
from shoal.board._thinning import ChangePacer
from shoal.board._values import V
from shoal.board._watch import Source, Watch
from shoal.board.streams import Stream, StreamReader

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

T = TypeVar("T")
_tokens = count(1)


@runtime_checkable
class Transaction(Protocol):
    """Reads see its own writes, and raise Conflict as soon as an earlier read is out of date."""

    @overload
    def get(self, key: str, default: Any = None, *, type: UnionType | None = None) -> Any: ...
    @overload
    def get(self, key: str, default: None = None, *, type: type[V]) -> V | None: ...
    @overload
    def get(self, key: str, default: T, *, type: type[V]) -> V | T: ...
    def get(self, key: str, default: Any = None, *, type: Any = None) -> Any: ...
    def get_many(self, keys: Iterable[str]) -> dict[str, Any]: ...
    def read(self, key: str, *, type: type[V] | UnionType | None = None) -> Entry[V] | None: ...
    def has_key(self, key: str) -> bool: ...
    def __contains__(self, key: str) -> bool: ...
    def set(
        self,
        key: str,
        value: Any,
        ttl: Seconds | None = None,
        ephemeral: bool = False,
        keep_ttl: bool = False,
    ) -> None: ...
    def delete(self, key: str) -> None: ...
    @overload
    def incr(self, key: str, by: int = 1, ttl: Seconds | None = None) -> int: ...
    @overload
    def incr(self, key: str, by: float, ttl: Seconds | None = None) -> float: ...
    def incr(self, key: str, by: float = 1, ttl: Seconds | None = None) -> float: ...
    def ttl(self, key: str) -> float | None: ...
    def expire(self, key: str, seconds: Seconds | None) -> bool: ...
    def pop(self, key: str, default: Any = None) -> Any: ...
    def setdefault(self, key: str, default: Any = None, ttl: Seconds | None = None) -> Any: ...


class Lock(Protocol):
    """A lock that is held. `recovered` says that its last write holder died holding it."""

    @property
    def recovered(self) -> bool: ...


class Board(ABC):
    """A blackboard, whatever its backend. docs/board.md gives the promises."""

    name: str
    epoch: str
    _timeout: float | None

    def __init__(self) -> None:
        self._subscriptions: dict[int, Subscription] = {}
        self._readers: WeakSet[StreamReader] = WeakSet()

    @overload
    @abstractmethod
    def get(self, key: str, default: Any = None, *, type: UnionType | None = None) -> Any: ...
    @overload
    @abstractmethod
    def get(self, key: str, default: None = None, *, type: type[V]) -> V | None: ...
    @overload
    @abstractmethod
    def get(self, key: str, default: T, *, type: type[V]) -> V | T: ...
    @abstractmethod
    def get(self, key: str, default: Any = None, *, type: Any = None) -> Any: ...
    @abstractmethod
    def read(self, key: str, *, type: type[V] | UnionType | None = None) -> Entry[V] | None: ...
    @abstractmethod
    def version(self, key: str) -> int: ...
    @abstractmethod
    def set(
        self,
        key: str,
        value: Any,
        ttl: Seconds | None = None,
        ephemeral: bool = False,
        keep_ttl: bool = False,
    ) -> int: ...
    @abstractmethod
    def set_if_version(
        self,
        key: str,
        value: Any,
        version: int,
        ttl: Seconds | None = None,
        ephemeral: bool = False,
        keep_ttl: bool = False,
    ) -> int: ...
    @abstractmethod
    def delete(self, key: str) -> bool: ...
    @abstractmethod
    def ttl(self, key: str) -> float | None: ...
    @abstractmethod
    def nearest(
        self, key: str, time: float, *, type: type[V] | UnionType | None = None
    ) -> Entry[V] | None: ...
    @abstractmethod
    def keys(self, pattern: str = "*") -> list[str]: ...
    @abstractmethod
    def history(
        self, key: str, after: int = 0, *, type: type[V] | UnionType | None = None
    ) -> list[Entry[V]]: ...
    @abstractmethod
    def read_many(self, keys: Iterable[str]) -> dict[str, Entry]: ...
    @abstractmethod
    def transaction(self) -> AbstractContextManager[Transaction, None]: ...
    @abstractmethod
    def transact(self, function: Callable[[Transaction], T]) -> T: ...
    @abstractmethod
    def read_lock(
        self, key: str, timeout: Seconds | None = None
    ) -> AbstractContextManager[Lock, None]: ...
    @abstractmethod
    def write_lock(
        self, key: str, timeout: Seconds | None = None
    ) -> AbstractContextManager[Lock, None]: ...
    @abstractmethod
    def loan(
        self,
        key: str,
        shape: int | Sequence[int],
        dtype: "DTypeLike" = "float64",
        ttl: Seconds | None = None,
        ephemeral: bool = False,
        *,
        wrap: "Callable[[NDArray[Any]], object] | None" = None,
    ) -> "AbstractContextManager[NDArray[Any], None]": ...
    @abstractmethod
    def wait(
        self,
        key: str,
        after: int = 0,
        timeout: Seconds | None = None,
        spin: Seconds = 0.0,
        *,
        type: type[V] | UnionType | None = None,
    ) -> Entry[V]: ...
    @abstractmethod
    def stats(self, keys: bool | Iterable[str] = True) -> dict[str, Any]: ...
    @abstractmethod
    def check(self) -> list[str]: ...

    @abstractmethod
    def _follow(
        self,
        patterns: Sequence[str],
        changes: deque[Change],
        current: bool,
        latest: bool,
        after: dict[str, int],
    ) -> Source: ...
    @abstractmethod
    def _lend(
        self,
        key: str,
        shape: int | Sequence[int],
        dtype: "DTypeLike",
        wrap: "Callable[[NDArray[Any]], object] | None",
        deliver: Callable[[object], object],
    ) -> "AbstractContextManager[NDArray[Any], None]":
        """A loan that writes no key, and ends by delivering an item that a stream can put."""

    @abstractmethod
    def _claim(self, key: str, mode: Literal["read", "write"], task: int) -> Claim: ...
    @abstractmethod
    def _contracts(self) -> list[Contract]: ...
    @abstractmethod
    def _declare(self, contract: Contract, exclusive: bool) -> None: ...
    @abstractmethod
    def _dump(self, patterns: Sequence[str]) -> list[tuple[str, memoryview, float | None]]:
        """Key, wire form and seconds to live of each lasting key that matches, at one instant."""

    async def _await_write(self, key: str, version: int, timeout: float) -> None:
        """Return once the key has passed that version, or sooner, and at most after `timeout`."""
        with suppress(TimeoutError):
            await self.aio.wait(key, version, timeout)

    def has_key(self, key: str) -> bool:
        return self.version(key) != 0

    def __contains__(self, key: str) -> bool:
        return self.version(key) != 0

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key, self)) is self:
            raise KeyError(key)
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        self.set(key, value)

    def __delitem__(self, key: str) -> None:
        if not self.delete(key):
            raise KeyError(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

    def __bool__(self) -> bool:
        """An empty board is still a board."""
        return True

    def items(
        self, pattern: str = "*", *, type: type[V] | UnionType | None = None
    ) -> list[tuple[str, V]]:
        """The keys that match a glob, sorted, with their values as of one instant."""
        return list(self.get_many(self.keys(pattern), type=type).items())

    @overload
    def incr(self, key: str, by: int = 1, ttl: Seconds | None = None) -> int: ...
    @overload
    def incr(self, key: str, by: float, ttl: Seconds | None = None) -> float: ...
    def incr(self, key: str, by: float = 1, ttl: Seconds | None = None) -> float:
        """Add to the key's number, atomically, and return the sum. An absent key counts as 0, and
        gets `ttl`. One that is present keeps its own."""
        return self.transact(lambda tx: tx.incr(key, by, ttl))

    def expire(self, key: str, seconds: Seconds | None) -> bool:
        """Write the key's value again with a new TTL, or none. Returns whether it was there.

        Watchers and history see a new version. As with `incr`, an ephemeral key stays its owner's.
        """
        return self.transact(lambda tx: tx.expire(key, seconds))

    @overload
    def pop(self, key: str, default: Any = None, *, type: UnionType | None = None) -> Any: ...
    @overload
    def pop(self, key: str, default: None = None, *, type: type[V]) -> V | None: ...
    @overload
    def pop(self, key: str, default: T, *, type: type[V]) -> V | T: ...
    def pop(self, key: str, default: Any = None, *, type: Any = None) -> Any:
        """Remove the key and return its value, or `default`. Only one caller gets each value.
        One that is not of `type` stays."""

        def pop(tx: Transaction) -> Any:
            if (value := tx.pop(key, self)) is self:
                return default
            return value if type is None else as_type(value, type, key)

        return self.transact(pop)

    def setdefault(self, key: str, default: Any = None, ttl: Seconds | None = None) -> Any:
        """The key's value. If it is absent, `default` is written with `ttl`, and returned."""
        return self.transact(lambda tx: tx.setdefault(key, default, ttl))

    def get_many(
        self, keys: Iterable[str], *, type: type[V] | UnionType | None = None
    ) -> dict[str, V]:
        """The values of those keys that are present, as of one instant."""
        entries = self.read_many(keys).items()
        if type is None:
            return {key: entry.value for key, entry in entries}
        return {key: as_type(entry.value, type, key) for key, entry in entries}

    def declare(
        self,
        pattern: str,
        *,
        history: int | None = None,
        ttl: Seconds | None = None,
        type: type | None = None,
        exclusive: bool = False,
    ) -> None:
        """Bind every process's later writes to the matching keys.

        Where several contracts match a key, each term comes from the most specific that has it.
        `ttl` applies to a write that gives none, even after `expire(key, None)`.
        """
        self._declare(make_contract(pattern, history, seconds_in(ttl), type), exclusive)

    def contract(self, key: str) -> dict[str, Any] | None:
        """The history, ttl and type name declared for the key; None if no contract matches it."""
        return terms_for(self._contracts(), key)

    def watch(
        self,
        *patterns: str,
        current: bool = False,
        latest: bool = False,
        throttle: Seconds | None = None,
        debounce: Seconds | None = None,
        every: int | None = None,
        after: Mapping[str, int] | None = None,
    ) -> Watch:
        """Follow the keys that match. Those in `after` resume from that version, out of history.

        These options also apply to `subscribe`:

            current   begin with the present values
            latest    skip history, and go to the newest value
            throttle  at most one change of a key in so many seconds: the first, then the latest
            debounce  only a value that has stood for so many seconds
            every     only each so many sets
        """
        pacer = ChangePacer.of(seconds_in(throttle), seconds_in(debounce), every)
        changes: deque[Change] = deque()
        source = self._follow(patterns or ("*",), changes, current, latest, dict(after or {}))
        return Watch(source, changes, pacer, patterns or ("*",))

    def subscribe(
        self,
        key: str,
        callback: Callable[[Any], object],
        *,
        current: bool = False,
        latest: bool = False,
        throttle: Seconds | None = None,
        debounce: Seconds | None = None,
        every: int | None = None,
    ) -> int:
        """Call `callback(value)` for each set of the key, one call at a time. Returns a token.

        A plain function runs on a thread, and an async one on the caller's event loop, if any.
        An exception is logged, and the calls go on.
        """
        self.version(key)  # Refuses what is no key.
        changes = self.watch(
            escape(key),
            current=current,
            latest=latest,
            throttle=throttle,
            debounce=debounce,
            every=every,
        )
        token = next(_tokens)
        self._subscriptions[token] = Subscription(key, changes, callback)
        return token

    def unsubscribe(self, token: int) -> None:
        """End a subscription, and wait for a call in progress unless it needs this thread."""
        if subscription := self._subscriptions.pop(token, None):
            subscription.end()

    def stream(self, name: str, *, depth: int | None = None, readers: Iterable[str] = ()) -> Stream:
        """Open a lossless stream, or create it. Producers wait while a reader is `depth` behind,
        and the names in `readers` count even while they are absent."""
        return Stream(self, name, depth, readers)

    @property
    def aio(self) -> AsyncBoard:
        """The calls that can wait, as coroutines."""
        return AsyncBoard(self)

    def snapshot(self, path: str | os.PathLike[str], patterns: Sequence[str] = ("*",)) -> int:
        """Save the matching keys as of one instant, and return how many they are."""
        from shoal.board.snapshot import save

        return save(self, path, patterns)

    def restore(
        self, path: str | os.PathLike[str], patterns: Sequence[str] = ("*",), overwrite: bool = True
    ) -> int:
        """Write a snapshot's matching keys, all or none, and return how many were written."""
        from shoal.board.snapshot import restore

        return restore(self, path, patterns, overwrite)

    def close(self) -> None:
        for token in list(self._subscriptions):
            self.unsubscribe(token)
        for reader in list(self._readers):
            reader._abandon()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
