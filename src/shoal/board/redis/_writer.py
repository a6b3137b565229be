"""Writes, locks and contracts: the operations that another process's lock or contract can block."""

import os
import secrets
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgpack

from shoal.board import _error_text, _owners
from shoal.board._base import Board
from shoal.board._contracts import Contract, terms_for, with_contract
from shoal.board._core import matches
from shoal.board._values import type_name
from shoal.board.redis._keyspace import ttl_us
from shoal.board.redis._link import Link, Unreachable
from shoal.board.redis._listener import Listener
from shoal.board.redis._session import Session, pid_of
from shoal.board.redis._transaction import (
    KEEP_TYPE,
    SMALL_BYTES,
    Outdated,
    Recollection,
    Write,
    Writes,
)
from shoal.board.spare import make_way
from shoal.errors import BoardClosed, BoardFull, ContractError, Deadlock, ShoalError


class RedisClaim:
    """A request for a lock, and then the lock: a coroutine's, or with `task` 0, this thread's."""

    def __init__(self, writer: "Writer", key: str, mode: str, task: int) -> None:
        self.recovered = False
        self.reply: list[Any] = []
        self._link, self._session = writer._link, writer.session
        self._key, self._mode, self._token = key, mode, secrets.token_hex(8)
        self._owner = task or threading.get_ident()
        self._asked = self._held = False

    def __repr__(self) -> str:
        return f"<{self._mode} lock on {self._key!r}, {'held' if self._held else 'not held'}>"

    def attempt(self) -> bool:
        session, self._asked = self._session, True
        who = session.id, session.lease_us, session.pid, self._owner, threading.get_ident()
        self.reply = self._link.call("lock", self._key, self._token, self._mode, *who)
        session.keep()
        if self.reply[0] == b"deadlock":
            raise Deadlock(_error_text.own_lock(self._key))
        if self.reply[0] == b"ok":
            self._held, self.recovered = True, self.reply[1]
            session.locks.setdefault(self._owner, []).append((self._key, self._token))
        return self._held

    def timed_out(self) -> TimeoutError:
        return TimeoutError(_error_text.in_the_way(self._key, self.reply[2]))

    def release(self, passing: bool) -> None:
        session = self._session
        if session.pid != os.getpid() or not self._asked:
            return
        if self._held:
            session.locks[self._owner].remove((self._key, self._token))
            if not session.locks[self._owner]:
                del session.locks[self._owner]
        self._asked = self._held = False
        request = "unlock", self._key, self._token, session.id, passing
        try:
            self._link.call(*request)
        except (Unreachable, BoardClosed):
            session.owe(*request)


class Writer:
    """One process's side of a handle. A forked child makes its own."""

    def __init__(self, board: Board, link: Link, lease: float, timeout: float) -> None:
        self._board = weakref.ref(board)
        self.session = Session.of(link, lease)
        self.listener = Listener(link)
        self.recollection = Recollection()
        self._link = link
        self._timeout = timeout
        self._terms: tuple[int, list[Contract]] = 0, []  # as last read, with their version

    def commit(self, checks: dict[str, int], writes: Writes) -> int:
        """Returns the version of the last write, which is 0 if that deleted an absent key."""
        session, thread = self.session, threading.get_ident()
        task = _owners.current()
        held = session.locks.get(task) or session.locks.get(thread)
        who = session.id, session.lease_us, session.pid, thread, held[0] if held else False, task
        deadline = None
        while True:
            version, contracts = self._terms
            bulk: list[bytes] = []
            try:
                rows = [self._row(key, write, contracts, bulk) for key, write in writes.items()]
            except ContractError:
                if self.contracts()[0] == version:
                    raise
                continue
            reply = self._link.commit(bulk, checks, rows, version, *who)
            if reply[0] == b"ok":
                break
            if reply[0] == b"terms":
                self.contracts()
            elif not self._make_way(reply[0]):
                deadline = deadline or time.monotonic() + self._timeout
                self._overcome(reply, deadline)
        _, time_us, commit, *versions = reply
        for row, written in zip(rows, versions, strict=True):
            # What is the writer's own, or was read and then written, is likely to be read again.
            is_wanted = type(row[1]) is bytes and (row[3] or row[0] in checks)
            self.recollection.note(row[0], written, time_us, row[1] if is_wanted else None, commit)
            if row[3]:
                session.keep()
        return reply[-1]  # type: ignore[no-any-return]

    @contextmanager
    def lock(self, key: str, mode: str, timeout: float) -> Iterator[RedisClaim]:
        claim = RedisClaim(self, key, mode, _owners.current())
        deadline = time.monotonic() + timeout
        try:
            while not claim.attempt():
                self._overcome(claim.reply, deadline)
            yield claim
        finally:
            claim.release(False)

    def contracts(self) -> tuple[int, list[Contract], list[int]]:
        """Their version, the contracts, and those of their owners who live."""
        _, version, packed, living = self._link.call("contracts")
        rows = msgpack.unpackb(packed)
        contracts = [Contract(p, h, ttl or None, cls or None, who) for p, h, ttl, cls, who in rows]
        self._terms = version, contracts
        return version, contracts, living

    def declare(self, contract: Contract, exclusive: bool) -> None:
        me = self.session.id
        if exclusive:
            contract = contract._replace(owner=me)
        while True:
            version, old, living = self.contracts()
            pids = {owner: pid_of(owner) for owner in living}
            new = with_contract(old, contract, me, pids.get)
            if new == old and (not exclusive or me in living):
                return
            rows = [[False if term is None else term for term in each] for each in new]
            request = version, msgpack.packb(rows), exclusive and me, self.session.lease_us
            if self._link.call("declare", *request)[0] == b"ok" and exclusive:
                self.session.keep()

    def _make_way(self, refusal: bytes) -> bool:
        if refusal not in (b"memory", b"full") or (board := self._board()) is None:
            return False
        return make_way(board, "keys" if refusal == b"full" else "memory")

    def _row(
        self, key: str, write: Write | None, contracts: list[Contract], bulk: list[bytes]
    ) -> tuple[Any, ...]:
        wire: bytes | int
        value, wire, ttl, ephemeral, keep = write or (None, False, 0, False, 0)
        if write and len(write[1]) > SMALL_BYTES:
            bulk.append(write[1])
            wire = len(bulk)
        binding = contracts and [each for each in contracts if matches(each.pattern, key)]
        if not binding:
            return (
                (key, wire, ttl, ephemeral, 0, (), keep) if keep else (key, wire, ttl, ephemeral, 0)
            )
        owners = [each.owner for each in binding if each.owner not in (0, self.session.id)]
        terms = terms_for(binding, key)
        assert terms is not None
        if write and not keep & KEEP_TYPE and terms["type"] and terms["type"] != type_name(value):
            raise ContractError(_error_text.wrong_type(key, [terms["type"]]))
        ttl = ttl or ttl_us(terms["ttl"])
        return key, wire, ttl, ephemeral, terms["history"] or 0, owners, keep

    def _overcome(self, reply: list[Any], deadline: float) -> None:
        """Wait for a lock that is in the way, or raise what the refusal means."""
        status, key = reply[0], reply[1].decode()
        if status == b"conflict":
            self.recollection.entries.pop(key, None)
            fresh = {key: reply[2]} if len(reply) > 2 else None
            raise Outdated(f"{key!r} changed after the transaction read it: run it again", fresh)
        if status == b"memory":
            raise self._link.full()
        if status == b"owned":
            raise ContractError(_error_text.not_owner(key, pid_of(reply[2])))
        if status == b"full":
            raise BoardFull(_error_text.no_keys(key, reply[2]))
        if status == b"deadlock":
            raise Deadlock(_error_text.own_lock(key))
        if status == b"lapsed":
            raise ShoalError(
                f"this thread's lock on {key!r} lapsed with its lease, so it may not write: "
                "take the lock again"
            )
        _, name, pid, cursor, due_us, holder = reply
        _owners.before_blocking(key, holder)
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError(_error_text.in_the_way(key, pid))
        self.listener.sleep(self._link, cursor, name.__eq__, min(left, due_us / 1e6))
