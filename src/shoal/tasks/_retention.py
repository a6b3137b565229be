"""How long a finished task stays: for `keep` seconds, and for as long as it is held.

It is held while an unfinished task depends on (pins) it, or a future awaits it. Each future has a
hold of its own, which counts only while its awaiter's ephemeral key is there. A held task has no
TTL, and is never evicted. One that has been read and is not held is spare: any write that needs its
room may delete it.

Changing a blob's TTL copies the blob, which needs room. So the transaction that ends a task never
does it: `retime` follows, one blob at a time. Where that fails or is cut short, the task
stays without a TTL until the evictor wants its room. No unread result is dropped for such a copy.
"""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from shoal.board import Board, Transaction
from shoal.board.spare import keeping_unread, offer
from shoal.errors import BoardFull
from shoal.tasks.keys import Keys, slug
from shoal.tasks.record import TaskRecord
from shoal.tasks.task import InvalidTask

if TYPE_CHECKING:
    from shoal.tasks.store import Store

READ_TOGETHER = 512


def finished(board: Board, keys: Keys) -> Iterator[TaskRecord]:
    """Every finished task, without its blob, in no order."""
    found = board.keys(keys.done_ + "*")
    for start in range(0, len(found), READ_TOGETHER):
        for values in board.get_many(found[start : start + READ_TOGETHER]).values():
            yield TaskRecord(*values)


def is_held(tx: Transaction, keys: Keys, name: str) -> bool:
    """It also clears away the holds of futures whose processes have all died."""
    found = tx.get_many((keys.pins_ + name, keys.awaited_ + name))
    if not found or keys.pins_ + name in found:
        return bool(found)
    if tx.get_many([keys.awaiter_ + each for each in set(found[keys.awaited_ + name])]):
        return True
    tx.delete(keys.awaited_ + name)
    return False


def held_names(board: Board, keys: Keys) -> set[str]:
    """The slugs of all the tasks that are held."""
    held = {key.removeprefix(keys.pins_) for key in board.keys(keys.pins_ + "*")}
    awaited = board.get_many(board.keys(keys.awaited_ + "*"))
    living = board.get_many({keys.awaiter_ + each for row in awaited.values() for each in row})
    for key, awaiters in awaited.items():
        name = key.removeprefix(keys.awaited_)
        if any(keys.awaiter_ + each in living for each in awaiters):
            held.add(name)
        else:
            with suppress(BoardFull):
                board.transact(partial(is_held, keys=keys, name=name))
    return held


def _let_go(tx: Transaction, key: str, awaiters: Sequence[str]) -> None:
    if left := Counter(tx.get(key, ())) - Counter(awaiters):
        tx.set(key, list(left.elements()))
    else:
        tx.delete(key)


def retain(
    tx: Transaction, keys: Keys, record: TaskRecord, held: bool, now: float, read: bool = False
) -> None:
    """Store a finished task, and its blob if the record carries it."""
    name = slug(record.id)
    ttl = None if held else record.expires - now
    if ttl is not None and ttl <= 0:
        for prefix in keys.done_, keys.blob_, keys.read_:
            tx.delete(prefix + name)
        return
    record.held = held
    tx.set(keys.done_ + name, record.pack(), ttl=ttl)
    if record.blob:
        tx.set(keys.blob_ + name, record.blob, ttl=ttl)
    if read or record.disposable:
        _mark_read(tx, keys, name, record, ttl)


def retain_again(tx: Transaction, keys: Keys, record: TaskRecord, held: bool, now: float) -> None:
    """Give a stored task, and its blob, the TTL that it should now have."""
    name = slug(record.id)
    if record.spilled and (held or record.expires > now):
        record.blob = tx.get(keys.blob_ + name)
    retain(tx, keys, record, held, now, keys.read_ + name in tx)


def _mark_read(
    tx: Transaction, keys: Keys, name: str, record: TaskRecord, ttl: float | None
) -> None:
    if ttl is None:
        tx.set(keys.read_ + name, None)
    else:
        spare = [keys.done_ + name, keys.blob_ + name] if record.spilled else [keys.done_ + name]
        offer(tx, keys.read_ + name, spare, ttl)


def pin(tx: Transaction, keys: Keys, task_ids: Iterable[str], now: float) -> None:
    """Count one dependent more for each mention of a task."""
    mentions = Counter(map(slug, task_ids))
    pins = tx.get_many([keys.pins_ + name for name in mentions])
    for name, times in mentions.items():
        tx.set(keys.pins_ + name, pins.get(keys.pins_ + name, 0) + times)
    tx.set(keys.holds, None)
    _hold(tx, keys, [name for name in mentions if keys.pins_ + name not in pins], now)


def unpin(tx: Transaction, keys: Keys, task_ids: Iterable[str]) -> None:
    """The caller then has the tasks retimed."""
    for key, count in tx.get_many([keys.pins_ + slug(each) for each in task_ids]).items():
        if count > 1:
            tx.set(key, count - 1)
        else:
            tx.delete(key)


def _hold(tx: Transaction, keys: Keys, names: list[str], now: float) -> None:
    for values in tx.get_many([keys.done_ + name for name in names]).values():
        if (record := TaskRecord(*values)).held:
            continue
        try:
            with keeping_unread():
                retain_again(tx, keys, record, True, now)
        except BoardFull:  # Its blob keeps its TTL, but nothing evicts it before then.
            record.blob = None
            retain(tx, keys, record, True, now, keys.read_ + slug(record.id) in tx)


class FinishedTasks:
    """The steps of a finished task. Those that only tidy give up if the board has no room."""

    def __init__(self, store: "Store") -> None:
        self._store = store
        self._board = store.board
        self._keys = store.keys

    def find(self, task_id: str) -> TaskRecord | None:
        """A finished task, with its blob unless that has been dropped."""
        done_key, blob_key = self._keys.done(task_id), self._keys.blob_ + slug(task_id)
        found = self._board.get_many([done_key, blob_key])
        if done_key not in found:
            return None
        record = TaskRecord(*found[done_key])
        record.blob = found.get(blob_key)
        return record

    def mark_read(self, record: TaskRecord, awaiters: Sequence[str] = ()) -> None:
        """`awaiters` are those of the futures that read it, and no longer hold it."""
        keys, name = self._keys, slug(record.id)
        wanted = [p + name for p in (keys.done_, keys.read_, keys.pins_)]
        if awaiters:
            wanted.append(keys.awaited_ + name)

        def mark(tx: Transaction) -> bool:
            """Returns whether its blob has yet to be retimed."""
            found = tx.get_many(wanted)
            if awaiters:
                _let_go(tx, keys.awaited_ + name, awaiters)
            if keys.done_ + name not in found:
                return False
            stored, now = TaskRecord(*found[keys.done_ + name]), time.time()
            stored.held |= keys.pins_ + name in found  # which format 1 did not record
            if stored.ended != record.ended:  # it has been retried since
                return stored.held
            if stored.held and not stored.spilled:
                retain(tx, keys, stored, is_held(tx, keys, name), now, read=True)
            elif keys.read_ + name not in found:
                ttl = None if stored.held else max(stored.expires - now, 1e-6)
                _mark_read(tx, keys, name, stored, ttl)
            return stored.held and stored.spilled

        if record.durable and keys.read_ + name not in self._board:
            self._store.journal_read(record)
        try:
            if self._store.evictor.reserve.spend(partial(self._board.transact, mark)):
                self.retime([record.id])
        except BoardFull:
            if awaiters:
                self.stop_awaiting(record.id, awaiters)

    def await_(self, task_id: str, awaiter: str) -> None:
        """Hold a task for one future, until `mark_read` or `retire`. It need not exist yet."""
        keys, name = self._keys, slug(task_id)
        awaited_key, awaiter_key = keys.awaited_ + name, keys.awaiter_ + awaiter

        def hold(tx: Transaction) -> None:
            found = tx.get_many((awaited_key, awaiter_key, keys.done_ + name))
            if awaiter_key not in found:
                tx.set(awaiter_key, None, ephemeral=True)
            tx.set(awaited_key, [*found.get(awaited_key, ()), awaiter])
            tx.set(keys.holds, None)
            _hold(tx, keys, [name], time.time())

        self._store.transact(hold)

    def stop_awaiting(self, task_id: str, awaiters: Sequence[str]) -> None:
        key = self._keys.awaited_ + slug(task_id)
        with suppress(BoardFull):
            self._board.transact(partial(_let_go, key=key, awaiters=awaiters))
        self.retime([task_id])

    def retire(self, awaiter: str) -> None:
        """End an awaiter, and with it any hold that it has failed to let go."""
        self._board.delete(self._keys.awaiter_ + awaiter)

    def hold_blobs(self, task_ids: Iterable[str]) -> list[str]:
        """Before many tasks are pinned at once, take the TTLs off their blobs one at a time."""
        keys = self._keys
        found = self._board.get_many([keys.done(each) for each in task_ids])
        records = (TaskRecord(*values) for values in found.values())
        large = [record.id for record in records if record.spilled and not record.held]
        for task_id in large:
            self._store.transact(partial(_hold, keys=keys, names=[slug(task_id)], now=time.time()))
        return large

    def retime(self, task_ids: Iterable[str]) -> None:
        """Give their TTLs to those finished tasks that nothing holds any more."""
        for key in self._board.get_many([self._keys.done(each) for each in task_ids]):
            try:
                with keeping_unread():
                    self._board.transact(partial(self._retime, key, True))
            except BoardFull:
                with suppress(BoardFull):
                    self._board.transact(partial(self._retime, key, False))

    def _retime(self, key: str, with_blob: bool, tx: Transaction) -> None:
        keys, name = self._keys, key.removeprefix(self._keys.done_)
        if not (values := tx.get(key)) or is_held(tx, keys, name):
            return
        record = TaskRecord(*values)
        if with_blob:
            retain_again(tx, keys, record, False, time.time())
        elif keys.read_ + name in tx:  # it stays without a TTL, but gives way
            record.held = False
            tx.set(key, record.pack())
            offer(tx, keys.read_ + name, [key, keys.blob_ + name], None)

    def forget(self, task_id: str) -> bool:
        keys, name = self._keys, slug(task_id)

        def forget(tx: Transaction) -> list[TaskRecord]:
            if keys.open_ + name in tx:
                raise InvalidTask(f"task {task_id} has not ended: cancel it, and then forget it")
            if not (values := tx.get(keys.done_ + name)):
                return []
            record = TaskRecord(*values)
            record.keep = 0.0
            retain(tx, keys, record, is_held(tx, keys, name), max(time.time(), record.expires))
            return [record]

        return bool(self._store.commit(forget, ending=True))
