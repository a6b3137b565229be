"""How a function's call becomes a task: under what id, and within what bound.

Calls that name the same id share one task. Each holds it before it submits, and a task is given up
only in a transaction that finds no hold. So a call that comes as the last one leaves either keeps
the task alive, or finds it cancelled and runs it afresh.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from shoal.board import Transaction, encode
from shoal.errors import BusFull
from shoal.tasks import _identity
from shoal.tasks._core import digest
from shoal.tasks._cycles import CycleFinder
from shoal.tasks._future import SharedCall, TaskFuture
from shoal.tasks._submission import TaskSubmitter
from shoal.tasks.keys import slug
from shoal.tasks.record import TaskRecord, is_expired
from shoal.tasks.task import Task, running_task

if TYPE_CHECKING:
    from shoal.tasks.bus import TaskBus

UNBOUNDED = 1 << 62

# The id of the running function's task, and how often this attempt has made each call.
_calls_made: ContextVar[tuple[str, Counter[bytes]]] = ContextVar("calls_made")


def begin_attempt(task: Task) -> None:
    """The calls that are submitted from this context, while `task` runs, are its children."""
    _calls_made.set((task.id, Counter()))


class CallSubmitter:
    def __init__(self, bus: "TaskBus") -> None:
        self._bus = bus
        self._store = bus._store
        self._keys = bus._keys

    def submit(
        self, record: TaskRecord, max_tasks: int | None, convert: Callable[[Any], Any]
    ) -> TaskFuture[Any]:
        """`max_tasks` bounds the unfinished tasks of the record's kind."""
        bus, is_named = self._bus, bool(record.id)
        child_id = self._child_id(record)
        submitter = self._of_children if child_id else bus._submitter
        record.id = record.id or child_id or next(_identity.task_ids)
        future = TaskFuture(bus, record.id, convert, is_caller=True)
        if is_named or child_id:
            share = partial(self._share, submitter, record, max_tasks, reruns_failed=not is_named)
            future._shared = SharedCall(share, record.deadline)
            return bus._futures.follow(future, share)
        return bus._futures.follow(future, partial(self._open, submitter, record, max_tasks))

    @cached_property
    def _of_children(self) -> TaskSubmitter:
        """A job that the bus has accepted is not refused halfway through its fan-out."""
        return TaskSubmitter(self._store, UNBOUNDED)

    def _child_id(self, record: TaskRecord) -> str | None:
        """The same on each attempt of the parent. None unless a task of this bus is calling."""
        made, parent = _calls_made.get(None), running_task.get(None)
        if not (made and parent and made[0] == parent.id):
            return None
        if not (values := self._bus.board.get(self._keys.open_ + slug(parent.id))):
            return None
        run = parent.id, TaskRecord(*values).submitted  # an id may be used again
        call = digest(
            encode([*run, record.kind, record.after]) + (record.payload or record.blob or b"")
        )
        made[1][call] += 1
        return f"{call.hex()}-{made[1][call]}"

    def _open(self, submitter: TaskSubmitter, record: TaskRecord, max_tasks: int | None) -> None:
        with self._room_for(record.kind, max_tasks):
            submitter.submit_one(record)

    def _share(
        self, submitter: TaskSubmitter, call: TaskRecord, max_tasks: int | None, reruns_failed: bool
    ) -> None:
        """Open the task, or join the one that has its id, or replace that if it was given up."""
        keys, name, record = self._keys, slug(call.id), replace(call)

        def is_spent(values: list[Any]) -> bool:
            old = TaskRecord(*values)
            return old.state != "done" and (
                reruns_failed or old.state == "cancelled" or is_expired(old)
            )

        def open_afresh(tx: Transaction) -> Sequence[TaskRecord]:
            old = tx.get(keys.done_ + name)
            if keys.open_ + name in tx or (old and not is_spent(old)):
                return ()
            for prefix in keys.done_, keys.read_, keys.blob_:
                tx.delete(prefix + name)
            if record.after:
                CycleFinder(keys).refuse(tx, {record.id: record}, [record])
            submitter.open(tx, [record], submitter._max_tasks)
            return (record,)

        found = self._bus.board.get_many([keys.open_ + name, keys.done_ + name])
        if not found:
            self._open(submitter, record, max_tasks)
        elif keys.open_ + name in found:
            if TaskRecord(*found[keys.open_ + name]).priority < record.priority:
                self._store.commit(partial(self._raise_priority, name, record.priority))
        elif is_spent(found[keys.done_ + name]):
            with self._room_for(record.kind, max_tasks):
                self._store.evictor.make_room(1, len(record.blob or b""), new=True)
                self._store.commit(open_afresh)

    def _raise_priority(self, name: str, priority: float, tx: Transaction) -> Sequence[TaskRecord]:
        values = tx.get(self._keys.open_ + name)
        if (
            not values
            or (task := TaskRecord(*values)).state != "ready"
            or task.priority >= priority
        ):
            return ()
        task.priority = priority
        tx.set(self._keys.open_ + name, task.pack())
        tx.set(self._keys.bell, None)
        return (task,)

    @contextmanager
    def _room_for(self, kind: str, max_tasks: int | None) -> Iterator[None]:
        """Raises BusFull at the bound. Bounded calls of a kind take turns, so it is exact."""
        if max_tasks is None:
            yield
            return
        bus = self._bus
        with bus.board.write_lock(self._keys.bound_ + slug(kind)):
            with bus._claimer.lock:
                bus._claimer.view.sync()
                names = kind, bus._scheduler.rules.aliases.get(kind)
                count = sum(task.kind in names for task in bus._claimer.view.records.values())
            if count >= max_tasks:
                raise BusFull(
                    f"{kind} has {count:,} unfinished tasks, and its max_tasks is {max_tasks:,}"
                )
            yield
