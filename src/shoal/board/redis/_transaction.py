"""A transaction reads at once, checking its earlier reads as it goes, and writes in one call.

Under `transact`, which can run its function again, the first key that is read may be recalled from
what the handle last saw of it. That saves a round trip, and shows no torn state: one entry was true
at some instant, and every later read, the commit, or else the end checks that it still is.

A function that is marked `may_guess` can bear a torn state. All the keys of its first read are then
recalled, or taken for absent, and checked in the same way.
"""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, overload

from shoal.board._core import add, as_type, decode, encode, entry_as_type
from shoal.board._durations import Seconds
from shoal.board._entries import Entry
from shoal.board.redis._keyspace import Selection, checked, entry_of, ttl_us
from shoal.board.redis._link import Cursor, Link
from shoal.errors import Conflict, ShoalError

FEW_READS = 32  # past this, the feed is a cheaper check than reading each version again
SMALL_BYTES = 2048
MOST_RECALLED = 16_384

Found = Any  # (version, time in microseconds, wire form, commit), or False for an absent key

# What a write takes over from the version before it, if the key is present.
KEEP_DEADLINE, KEEP_OWNER, KEEP_TYPE = 1, 2, 4

# value, wire form, TTL in microseconds, whether ephemeral, what it keeps
Write = tuple[Any, bytes, int, bool, int]
Writes = dict[str, Write | None]  # None deletes


def write_of(value: Any, ttl: Seconds | None, ephemeral: bool, keep_ttl: bool) -> Write:
    keep = KEEP_DEADLINE | KEEP_OWNER if keep_ttl else 0
    return value, encode(value), 0 if ttl is None else ttl_us(ttl), bool(ephemeral), keep


class Recollection:
    """The small entries that a handle has lately seen. Any of them may be out of date."""

    def __init__(self) -> None:
        self.entries: dict[str, Found] = {}

    def note(self, key: str, version: int, time_us: int, wire: bytes | None, commit: int) -> None:
        if not wire or len(wire) > SMALL_BYTES:
            self.entries.pop(key, None)
            return
        if len(self.entries) >= MOST_RECALLED:
            self.entries.clear()
        self.entries[key] = version, time_us, wire, commit


class Outdated(Conflict):
    """`fresh` has the entry that changed, as it was just then, if the server sent it."""

    def __init__(self, message: str, fresh: dict[str, Found] | None = None) -> None:
        super().__init__(message)
        self.fresh = fresh or {}


class RedisTransaction:
    """`known` are the entries that its first read may use: `fresh` if they were read since the
    call of `transact` began, so that a transaction that reads no more needs no check."""

    def __init__(
        self,
        link: Link,
        commit: Callable[[dict[str, int], Writes], object],
        declared_ttl: Callable[[str], float | None],
        known: Mapping[str, Found] = {},
        fresh: bool = False,
        may_guess: bool = False,
    ) -> None:
        self._may_guess = may_guess
        self._link = link
        self._commit = commit
        self._declared_ttl = declared_ttl
        self._known = known
        self._fresh = fresh
        self._found: dict[str, Found] = {}
        self._versions: dict[str, int] = {}
        self._writes: Writes = {}
        self._cursor: Cursor | None = None
        self._doomed = self._ended = self._unchecked = False

    def get(self, key: str, default: Any = None, *, type: Any = None) -> Any:
        (found,) = self._look((key,))
        return as_type(decode(found[2]), type, key) if found else default

    def get_many(self, keys: Iterable[str]) -> dict[str, Any]:
        keys = list(keys)
        pairs = zip(keys, self._look(keys), strict=True)
        return {key: decode(found[2]) for key, found in pairs if found}

    def read(self, key: str, *, type: Any = None) -> Entry | None:
        (found,) = self._look((key,))
        return entry_as_type(entry_of(key, found), type) if found else None

    def has_key(self, key: str) -> bool:
        return bool(self._look((key,))[0])

    def has_version(self, key: str, version: int) -> bool:
        """A transaction that may guess takes it to be so, until it next asks the server."""
        if self._may_guess and not self._versions:
            self._versions[checked(key)], self._unchecked = version, True
            return True
        (found,) = self._look((key,))
        return bool(found) and found[0] == version

    def __contains__(self, key: str) -> bool:
        return self.has_key(key)

    def set(
        self,
        key: str,
        value: Any,
        ttl: Seconds | None = None,
        ephemeral: bool = False,
        keep_ttl: bool = False,
    ) -> None:
        self._ensure_going()
        key = checked(key)
        write = write_of(value, ttl, ephemeral, keep_ttl and key not in self._writes)
        if keep_ttl and (earlier := self._writes.get(key)):
            write = value, write[1], earlier[2], earlier[3] or write[3], earlier[4] & ~KEEP_TYPE
        self._writes[key] = write

    @overload
    def incr(self, key: str, by: int = 1, ttl: Seconds | None = None) -> int: ...
    @overload
    def incr(self, key: str, by: float, ttl: Seconds | None = None) -> float: ...
    def incr(self, key: str, by: float = 1, ttl: Seconds | None = None) -> float:
        total: float = add(key, self.get(key, 0), by)
        self.set(key, total, ttl, keep_ttl=True)
        return total

    def pop(self, key: str, default: Any = None) -> Any:
        if (value := self.get(key, self)) is self:
            return default
        self.delete(key)
        return value

    def setdefault(self, key: str, default: Any = None, ttl: Seconds | None = None) -> Any:
        ttl_us(ttl)
        if (value := self.get(key, self)) is not self:
            return value
        self.set(key, default, ttl)
        return default

    def ttl(self, key: str) -> float | None:
        if not self.has_key(key):
            return None
        write = self._writes.get(key)
        if write is None or write[4] & KEEP_DEADLINE:
            if key not in self._versions:
                self._fetch([key])
            head = Selection.head_of(self._link, key)
            if (head.version if head else 0) != self._versions[key]:
                self._doomed = True
                raise Outdated(f"{key!r} changed after the transaction read it: run it again")
            if head:
                return head.ttl
        return write[2] / 1e6 if write and write[2] else self._declared_ttl(key)

    def expire(self, key: str, seconds: Seconds | None) -> bool:
        microseconds = ttl_us(seconds)
        (found,) = self._look((key,))
        if found:
            same = None, found[2], 0, False, KEEP_OWNER | KEEP_TYPE
            value, wire, _, ephemeral, keep = self._writes.get(key) or same
            self._writes[key] = value, wire, microseconds, ephemeral, keep & ~KEEP_DEADLINE
        return bool(found)

    def delete(self, key: str) -> None:
        self._ensure_going()
        self._writes[checked(key)] = None

    def __repr__(self) -> str:
        if self._ended:
            return "<Transaction, ended>"
        return f"<Transaction on {self._link.name!r}, of {len(self._found | self._writes)} keys>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        ended, self._ended = self._ended, True
        if ended or (kind and not (self._unchecked and issubclass(kind, Exception))):
            return
        if self._doomed:
            raise Outdated("what the transaction read had changed: run it again")
        if self._writes and not kind:
            self._commit(self._versions, self._writes)
        elif self._unchecked:  # Otherwise its reads were all true at the instant of the last.
            self._fetch([])

    def _ensure_going(self) -> None:
        if self._ended:
            raise ShoalError("the transaction has ended: use it only inside its `with`")

    def _look(self, keys: Iterable[str]) -> list[Any]:
        self._ensure_going()
        found, writes = self._found, self._writes
        if new := [key for key in map(checked, keys) if key not in found and key not in writes]:
            if not found and (self._may_guess or (len(new) == 1 and new[0] in self._known)):
                for key in new:
                    found[key] = known = self._known.get(key, False)
                    self._versions[key] = known[0] if known else 0
                self._unchecked = not self._fresh
            else:
                self._fetch(new)
        return [self._own(key) if key in writes else found[key] for key in keys]

    def _own(self, key: str) -> Any:
        write = self._writes[key]
        return write and (self._versions.get(key, 0), time.time() * 1e6, write[1], 0)

    def _fetch(self, keys: list[str]) -> None:
        versions = self._versions
        touched = None
        if len(versions) > FEW_READS:
            _, cursor, entries, _, touched = self._link.call("read", keys, (), self._cursor)
        if isinstance(touched, list):
            stale = any(key.decode() in versions for key in touched)
        else:
            _, cursor, entries, present, _ = self._link.call("read", keys, list(versions), False)
            stale = present != list(versions.values())
        if stale:
            self._doomed = True
            raise Outdated("what the transaction read had changed by its next read: run it again")
        self._cursor, self._unchecked = cursor, False
        for key, found in zip(keys, entries, strict=True):
            self._found[key], versions[key] = found, found[0] if found else 0
