"""How tasks come onto the board: submitted, or retried by hand."""

import time
from collections.abc import Sequence

from shoal.board import Blackboard, Board, Transaction
from shoal.errors import BusFull
from shoal.tasks import _identity
from shoal.tasks._core import FastSubmit
from shoal.tasks._cycles import CycleFinder
from shoal.tasks._group_commit import GroupCommit
from shoal.tasks._retention import pin
from shoal.tasks.keys import FORMAT, Keys, slug
from shoal.tasks.record import TaskRecord
from shoal.tasks.store import Fence, Store, check_fence
from shoal.tasks.task import InvalidTask

MOST_AT_ONCE = 10_000
LONG_BATCH = 64  # tasks and dependencies


class TaskSubmitter:
    """Opens tasks. The bus's head counts all that were ever opened, and gives each its serial.

    The unfinished are that count less the count of ended tasks. The latter is only read when
    `max_tasks` seems to be reached, so submitters seldom conflict with workers.
    """

    def __init__(self, store: Store, max_tasks: int) -> None:
        self._store = store
        self._keys = store.keys
        self._meter = store.evictor.meter
        self._max_tasks = max_tasks
        self._cycles = CycleFinder(store.keys)
        self.fast = FastSubmit(store, self, max_tasks) if store.is_compiled else None
        is_local = isinstance(store.board, Blackboard)
        self._group = GroupCommit(store, self) if is_local else None
        self._ended = 0  # at least this many tasks have ended

    def submit_one(self, record: TaskRecord) -> None:
        """`submit`, by a shorter way for a small task with no dependencies and no journal."""
        if not (self.fast and self.fast.submit(record)):
            self.submit_generally(record)

    def submit_generally(self, record: TaskRecord) -> None:
        """`submit_one`, without trying the compiled step."""
        if record.after or record.blob or self._meter.count(1):
            self.submit([record])
        else:
            self._submit_small(record)

    def _submit_small(self, record: TaskRecord) -> None:
        keys, named = self._keys, record.id
        if named:
            name = slug(named)
        else:
            name = record.id = next(_identity.task_ids)
            if self._group and record.durable and self._store.head()[1]:
                is_accepted = self._group.submit(record, False, self._max_tasks)
                return None if is_accepted else self.submit([record])
        key = keys.open_ + name

        def admit(tx: Transaction) -> bool:
            _, journal, opened = tx.get(keys.head) or self._store.head()
            if (journal and record.durable) or not 0 <= opened - self._ended < self._max_tasks:
                return False
            if not (named and tx.get_many((key, keys.done_ + name))):
                record.serial, record.durable = opened + 1, False
                tx.set(key, record.pack())
                tx.set(keys.head, [FORMAT, journal, opened + 1])
                tx.set(keys.bell, None)
            return True

        if not self._store.transact(admit):
            self.submit([record])

    def submit(self, records: list[TaskRecord], fence: Fence | None = None) -> None:
        """Accept all of the records or none. Those whose ids are remembered are passed over."""
        named = {record.id for record in records if record.id}
        for record in records:
            record.id = record.id or next(_identity.task_ids)
        store, parents = self._store, {each for record in records for each in record.after or ()}

        def admit(tx: Transaction) -> Sequence[TaskRecord]:
            if fence:
                check_fence(tx, fence)
            new = unseen(tx, self._keys, records) if named else records
            if awaited := [record for record in new if record.after and record.id in named]:
                self._cycles.refuse(tx, {record.id: record for record in new}, awaited)
            if new:
                self.open(tx, new, self._max_tasks)
            return new

        held: list[str] = []
        try:
            size = sum(len(record.blob or b"") for record in records)
            if not named or unseen(store.board, self._keys, records):  # a repeat needs no room
                store.evictor.make_room(len(records), size, new=True)
                is_small = len(records) == 1 and not (fence or parents or size)
                if is_small and self._group and records[0].durable and store.head()[1]:
                    if self._group.submit(records[0], bool(named), self._max_tasks):
                        return
                    named.add(records[0].id)
            if len(parents) > 1:
                held = store.results.hold_blobs(parents)
            store.commit(admit, long=len(records) + len(parents) > LONG_BATCH)
        finally:
            if held:
                store.results.retime(held)

    def would_open(self, records: list[TaskRecord], max_tasks: int) -> list[TaskRecord]:
        """What `open_new` would return or raise, as the board stands."""
        if new := unseen(self._store.board, self._keys, records):
            self._check_limit(self._store.head()[2], len(new), max_tasks)
        return new

    def open_one(self, tx: Transaction, record: TaskRecord) -> None:
        """`open_new`, for one task that has an id and is not durable."""
        if not (self.fast and self.fast.open(tx, record)):
            self.open_new(tx, [record], self._max_tasks)

    def open_new(
        self, tx: Transaction, records: list[TaskRecord], max_tasks: int
    ) -> list[TaskRecord]:
        """`open` those whose ids are not remembered, and return them."""
        if new := unseen(tx, self._keys, records):
            self.open(tx, new, max_tasks)
        return new

    def retry(self, task_id: str) -> bool:
        """Open a failed or cancelled task again, or forget who refused an unfinished one."""
        keys, name = self._keys, slug(task_id)

        def reopen(tx: Transaction) -> Sequence[TaskRecord]:
            values = tx.get(keys.open_ + name) or tx.get(keys.done_ + name)
            if values is None:
                raise self._store.unknown(task_id)
            record = TaskRecord(*values)
            if record.state == "ready" and record.refused:
                record.refused = None
                tx.set(keys.open_ + name, record.pack())
                tx.set(keys.bell, None)
                return [record]
            if record.state not in ("failed", "cancelled"):
                return []
            record.state, record.attempt, record.ready_at = "ready", 0, time.time()
            record.refused = record.started = record.ended = record.error = None
            record.exception = record.traceback = None
            record.discard_gather()
            if record.deadline is not None and record.deadline <= record.ready_at:
                record.deadline = None
            if record.spilled:
                record.blob = tx.get(keys.blob_ + name)
                if record.blob is None:
                    raise InvalidTask(
                        f"the payload of task {task_id} was dropped because the board had no room: "
                        "forget the task, and submit it again"
                    )
            tx.delete(keys.done_ + name)
            tx.delete(keys.read_ + name)
            self._cycles.refuse(tx, {record.id: record}, [record])
            self.open(tx, [record], self._max_tasks)
            return [record]

        return bool(self._store.commit(reopen))

    def open(self, tx: Transaction, records: Sequence[TaskRecord], limit: int | None) -> None:
        """Write new tasks and pin their dependencies, unless over `limit` would be unfinished."""
        keys = self._keys
        _, journal, opened = tx.get(keys.head) or self._store.head()
        total = opened + len(records)
        if limit is not None:
            self._check_limit(opened, len(records), limit)
        for record in records:
            opened += 1
            record.serial = opened
            if journal is None:
                record.durable = False
            name = slug(record.id)
            tx.set(keys.open_ + name, record.pack())
            if record.blob:
                tx.set(keys.blob_ + name, record.blob)
        if parents := [parent for record in records for parent in record.after or ()]:
            pin(tx, keys, parents, time.time())
        tx.set(keys.head, [FORMAT, journal, total])
        tx.set(keys.bell, None)

    def _check_limit(self, opened: int, more: int, limit: int) -> None:
        if opened + more - self._ended > limit or opened < self._ended:
            # Read outside the transaction: the count only rises, and so cannot make this wrong.
            self._ended = sum(self._store.board.get_many(self._keys.ended).values())
            if opened + more - self._ended > limit:
                raise BusFull(
                    f'the bus "{self._store.name}" has {opened - self._ended:,} unfinished tasks, '
                    f"and no room for {more:,} more: let some finish, or raise max_tasks "
                    f"from {limit:,}. It counts every kind; @bus.task(max_tasks=...) counts one"
                )


def unseen(reader: Board | Transaction, keys: Keys, records: list[TaskRecord]) -> list[TaskRecord]:
    """The first record of each id that the board does not have."""
    open_, done_ = keys.open_, keys.done_
    new: dict[str, TaskRecord] = {}
    for record in records:
        new.setdefault(slug(record.id), record)
    found = reader.get_many([prefix + name for name in new for prefix in (open_, done_)])
    return [
        record
        for name, record in new.items()
        if open_ + name not in found and done_ + name not in found
    ]
