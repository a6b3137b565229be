"""The board on a Redis or Valkey server. Each operation is one call of one function."""

import math
import os
import random
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from shoal.board import _base
from shoal.board._contracts import Contract
from shoal.board._core import as_type, decode, entry_as_type
from shoal.board._durations import Seconds, seconds_in
from shoal.board._entries import Change, Entry
from shoal.board._watch import Source, Watch
from shoal.board.redis._connect import Address
from shoal.board.redis._follower import RedisFollower, UserKeyFollower
from shoal.board.redis._keyspace import Selection, checked, entry_of, seconds_of, ttl_us
from shoal.board.redis._link import Link
from shoal.board.redis._listener import Listener
from shoal.board.redis._mail import Mail
from shoal.board.redis._session import pid_of
from shoal.board.redis._transaction import RedisTransaction, write_of
from shoal.board.redis._writer import RedisClaim, Writer
from shoal.errors import Conflict, Refused

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

DEFAULT_KEYS = 65_536
MOST_KEYS = 2**24

T = TypeVar("T")


class RedisBoard(_base.Board):
    """Opens the board of that name on the server, or creates it.

    `timeout` bounds waits for a lock, and for a server that does not answer. What this process
    owns lapses `lease` seconds after the server last heard from it. A thread whose lock has lapsed
    is refused its next write. To remove a board, delete the server's keys `shoal:{NAME}*`.

    The server is given by `url`, or by `host` and `port`. A URL's options are redis-py's, and any
    `@`, `/`, `?` or `#` in its password is percent-encoded. Over TLS the certificate must name the
    host, which behind Sentinel or in a Cluster is the address that the servers announce;
    `ssl_check_hostname=false` waives that.

    It differs from shared memory in these ways:

    - Arrays are copied both ways. A loan is a private array that is sent when it ends.
    - Setting the server's clock moves the TTLs.
    - `incr`, `expire`, `pop` and `setdefault` are transactions, which are tried again after a race.
    - `board.aio` lets the loop run while it waits, but not during a round trip.
    - A write whose reply is lost is sent again, and applied once. If the timeout runs out first,
      the call raises a ShoalError that is also a ConnectionError, and it was made once or never.
    - After a lost connection, watches resume from the last 16,384 commits. Past that they look at
      every key again, and count an overrun.
    - A full server raises BoardFull. Reads go on, and so do deletions, with up to 8 KiB of writes
      in the same transaction.
    - A restart or failover is known by the replication id in `INFO`, or else by its `run_id`. On a
      managed server that shows neither, it goes unnoticed.
    - One process offers each task to one `Worker`. If that process dies, new tasks wait up to 3.5 s
      for another. `bus.claim`, and a worker with a policy of your own, follow every task themselves
      and race for it, which costs the server more with each one that you add.
    """

    def __init__(
        self,
        name: str,
        *,
        url: str | None = None,
        host: str | None = None,
        port: int | None = None,
        max_keys: int | None = None,
        create: bool = True,
        timeout: Seconds | None = 10.0,
        lease: Seconds = 15.0,
    ) -> None:
        super().__init__()
        if not isinstance(name, str) or not re.fullmatch(r"[\w.-]{1,200}", name):
            raise Refused(f"{name!r} is no name for a board: use letters, digits and '_.-'")
        if url is not None and (host is not None or port is not None):
            raise Refused("give the Redis board a url, or a host and port, but not both")
        lease = seconds_in(lease)
        if not 0.1 <= lease <= 86_400:
            raise Refused(f"lease is from 0.1 s to a day, not {lease!r}")
        if max_keys is not None and not (type(max_keys) is int and 1 <= max_keys <= MOST_KEYS):
            raise Refused(f"max_keys is a whole number from 1 to {MOST_KEYS}, not {max_keys!r}")
        if url is None:
            host = f"[{host}]" if host and ":" in host else host
            url = f"redis://{host or 'localhost'}:{port or 6379}"
        self.name = name
        self._lease = lease
        self._timeout: float = seconds_of(timeout)
        self._link = link = Link(
            Address(url), name, self._timeout, create, max_keys or DEFAULT_KEYS
        )
        link.open()
        self.created = link.created
        if max_keys is not None and max_keys > link.max_keys:
            link.close()
            raise Refused(f'board "{name}" holds {link.max_keys} keys, and cannot take {max_keys}')
        self._own_writer = Writer(self, link, lease, self._timeout)

    @property
    def epoch(self) -> str:  # type: ignore[override]
        """New only if the server has lost the whole board."""
        return self._link.epoch

    @property
    def _writer(self) -> Writer:
        if self._own_writer.session.pid != os.getpid():
            self._own_writer = Writer(self, self._link, self._lease, self._timeout)
        return self._own_writer

    def _listener(self) -> Listener:
        return self._writer.listener

    def get(self, key: str, default: Any = None, *, type: Any = None) -> Any:
        wire = self._link.call("get", checked(key))[1]
        return as_type(decode(wire), type, key) if wire else default

    def read(self, key: str, *, type: Any = None) -> Entry | None:
        return entry_as_type(self.read_many((key,)).get(key), type)

    def version(self, key: str) -> int:
        return int(self._link.call("read", (), (checked(key),), False)[3][0])

    def read_many(self, keys: Iterable[str]) -> dict[str, Entry]:
        if isinstance(keys, str):
            raise TypeError("give a list of keys, not one str")
        if not (keys := list(map(checked, keys))):
            self._link.ensure_open()
            return {}
        pairs = zip(keys, self._link.call("read", keys, (), False)[2], strict=True)
        return {key: entry_of(key, found) for key, found in pairs if found}

    def set(
        self,
        key: str,
        value: Any,
        ttl: Seconds | None = None,
        ephemeral: bool = False,
        keep_ttl: bool = False,
    ) -> int:
        return self._writer.commit({}, {checked(key): write_of(value, ttl, ephemeral, keep_ttl)})

    def set_if_version(
        self,
        key: str,
        value: Any,
        version: int,
        ttl: Seconds | None = None,
        ephemeral: bool = False,
        keep_ttl: bool = False,
    ) -> int:
        if version < 0:
            raise ValueError(f"a version is 0 or more, not {version}")
        key = checked(key)
        try:
            return self._writer.commit(
                {key: int(version)}, {key: write_of(value, ttl, ephemeral, keep_ttl)}
            )
        except Conflict:
            return 0

    def delete(self, key: str) -> bool:
        return self._writer.commit({}, {checked(key): None}) != 0

    def ttl(self, key: str) -> float | None:
        head = Selection.head_of(self._link, key)
        return head.ttl if head else None

    def _declared_ttl(self, key: str) -> float | None:
        return (self.contract(key) or {}).get("ttl")

    def nearest(self, key: str, time: float, *, type: Any = None) -> Entry | None:
        if not math.isfinite(time):
            raise ValueError(f"time is a Unix time in seconds, not {time}")
        found = self._link.call("nearest", checked(key), float(time))[1]
        return entry_as_type(entry_of(key, found), type) if found else None

    def keys(self, pattern: str = "*") -> list[str]:
        selection = Selection([pattern])
        found = self._link.call("keys", selection.spans[0])[1]
        return [key for name in found if selection.has(key := name.decode())]

    def history(self, key: str, after: int = 0, *, type: Any = None) -> list[Entry]:
        found = self._link.call("history", checked(key), max(int(after), 0))[1]
        return [entry_as_type(entry_of(key, each), type) for each in found]

    def transaction(self) -> RedisTransaction:
        self._link.ensure_open()
        return RedisTransaction(self._link, self._writer.commit, self._declared_ttl)

    def transact(self, function: Callable[[_base.Transaction], T]) -> T:
        self._link.ensure_open()
        writer, deadline, pause = self._writer, math.inf, 0.0
        known, fresh = writer.recollection.entries, False
        may_guess = hasattr(function, "may_guess")
        while True:
            began = time.monotonic()
            try:
                with RedisTransaction(
                    self._link, writer.commit, self._declared_ttl, known, fresh, may_guess
                ) as tx:
                    return function(tx)
            except Conflict as conflict:
                now = time.monotonic()
                if now > deadline:
                    raise TimeoutError(f"the transaction kept conflicting: {conflict}") from None
                deadline = min(deadline, now + self._timeout)
                known, fresh, may_guess = getattr(conflict, "fresh", {}), True, False
            if pause:
                time.sleep(pause * random.random())
            pause = min(2 * pause + now - began, 0.05)

    def read_lock(
        self, key: str, timeout: Seconds | None = None
    ) -> AbstractContextManager[_base.Lock, None]:
        return self._lock(key, "read", timeout)

    def write_lock(
        self, key: str, timeout: Seconds | None = None
    ) -> AbstractContextManager[_base.Lock, None]:
        return self._lock(key, "write", timeout)

    def _claim(self, key: str, mode: str, task: int) -> RedisClaim:
        return RedisClaim(self._writer, checked(key), mode, task)

    def _lock(
        self, key: str, mode: str, timeout: Seconds | None
    ) -> AbstractContextManager[_base.Lock, None]:
        seconds = self._timeout if timeout is None else seconds_of(timeout)
        return self._writer.lock(checked(key), mode, seconds)  # type: ignore[return-value]

    def loan(
        self,
        key: str,
        shape: int | Sequence[int],
        dtype: "DTypeLike" = "float64",
        ttl: Seconds | None = None,
        ephemeral: bool = False,
        *,
        wrap: "Callable[[NDArray[Any]], object] | None" = None,
    ) -> "AbstractContextManager[NDArray[Any], None]":
        ttl_us(ttl)
        publish = partial(self.set, key, ttl=ttl, ephemeral=ephemeral)
        return self._lend(key, shape, dtype, wrap, publish)  # type: ignore[return-value]

    @contextmanager
    def _lend(  # type: ignore[override]
        self,
        key: str,
        shape: int | Sequence[int],
        dtype: "DTypeLike",
        wrap: "Callable[[NDArray[Any]], object] | None",
        deliver: Callable[[object], object],
    ) -> "Iterator[NDArray[Any]]":
        import numpy

        checked(key)
        array = numpy.zeros(shape, dtype)
        try:
            yield array
        finally:
            array.flags.writeable = False
        deliver(array if wrap is None else wrap(array))

    def wait(
        self,
        key: str,
        after: int = 0,
        timeout: Seconds | None = None,
        spin: Seconds = 0.0,
        *,
        type: Any = None,
    ) -> Entry:
        began, name = time.monotonic(), checked(key).encode()
        while True:
            _, cursor, (found,), _, _ = self._link.call("read", (name,), (), False)
            if found and found[0] > after:
                return entry_as_type(entry_of(key, found), type)
            waited = time.monotonic() - began
            if (left := seconds_of(timeout) - waited) <= 0:
                raise TimeoutError(
                    f"{key!r} did not pass version {after} in {seconds_in(timeout)} s"
                )
            if waited >= seconds_in(spin):
                self._listener().sleep(self._link, cursor, name.__eq__, left)

    def stats(self, keys: bool | Iterable[str] = True) -> dict[str, Any]:
        _, count, max_keys, sessions = self._link.call("stats", keys is True)
        memory = self._link.info("memory")
        used = int(memory.get("used_memory", 0))
        size = int(memory.get("maxmemory", 0)) or int(memory.get("total_system_memory", 2**40))
        stats = {
            "name": self.name,
            "epoch": self.epoch,
            "memory": {
                "size": size,
                "reserved": used,
                "used": used,
                "free": max(0, size - used),
                "pinned": 0,
            },
            "key_count": count,
            "max_keys": max_keys,
            "participants": [_participant(*session) for session in sessions],
        }
        if keys is not False:
            chosen = Selection("*") if keys is True else Selection(map(checked, keys), literal=True)
            stats["keys"] = {
                key: {
                    "size": head.size,
                    "version": head.version,
                    "time": head.time_us / 1e6,
                    "ttl": head.ttl,
                    "writes": head.writes,
                    "writer": head.pid,
                }
                for key, head in chosen.scan(self._link, False)[1].items()
            }
        return stats

    def check(self) -> list[str]:
        return [fault.decode() for fault in self._link.call("check")[1]]

    def time(self) -> float:
        """The server's Unix time, which is that of every entry and TTL."""
        return float(self._link.call("time")[1] / 1e6)

    def mail(self, name: str) -> Mail:
        return Mail(self._link, name)

    def watch_user_keys(self, patterns: Sequence[str], after: dict[str, int]) -> Watch:
        """`watch(current=True)`, but it may miss the keys under "shoal.", and does not pay for
        their writes. It also misses what the first release writes."""
        self._link.call("keep_user_feed")
        changes = deque[Change]()
        follower = UserKeyFollower(
            self._link, lambda: self._writer, patterns, changes, True, False, after
        )
        return Watch(follower, changes, None, patterns)

    def close(self) -> None:
        super().close()
        self._link.close()
        self._listener().rouse()

    def __reduce__(self) -> tuple[Callable[[str], "RedisBoard"], tuple[str]]:
        url, timeout = self._link.address.url, self._timeout
        again = partial(RedisBoard, url=url, create=False, timeout=timeout, lease=self._lease)
        return again, (self.name,)

    def __repr__(self) -> str:
        return f"<RedisBoard {self.name!r} at {self._link.address}>"

    def _follow(
        self,
        patterns: Sequence[str],
        changes: deque[Change],
        current: bool,
        latest: bool,
        after: dict[str, int],
    ) -> Source:
        return RedisFollower(
            self._link, lambda: self._writer, patterns, changes, current, bool(latest), after
        )

    def _contracts(self) -> list[Contract]:
        return self._writer.contracts()[1]

    def _declare(self, contract: Contract, exclusive: bool) -> None:
        self._writer.declare(contract, bool(exclusive))

    def _dump(self, patterns: Sequence[str]) -> list[tuple[str, memoryview, float | None]]:
        heads = Selection(patterns).scan(self._link, True)[1]
        return [(key, memoryview(h.wire), h.ttl) for key, h in heads.items() if not h.ephemeral]


def examine(url: str, name: str, timeout: float) -> tuple[str, dict[str, str]]:
    """The server of a board, without secrets, and its INFO, with `appendfsync` if it will tell.

    The board is neither opened nor created.
    """
    with closing(Link(Address(url), name, timeout)) as link:
        facts = link.info()
        with suppress(Refused, IndexError):
            facts["appendfsync"] = link.command("CONFIG", "GET", "appendfsync")[1].decode()
        return str(link.address), facts


def _participant(session: int, holds: list[list[bytes]]) -> dict[str, Any]:
    locks = [{"key": key.decode(), "mode": mode.decode()} for key, mode in holds]
    return {"pid": pid_of(session), "views": 0, "pinned": 0, "locks": locks}
