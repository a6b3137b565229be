"""How a function's call becomes a task: under what id, and within what bound.

Calls that name the same id share one task. Each holds it before it submits, and a task is given up
only in a transaction that finds no hold. So a call that comes as the last one leaves either keeps
the task alive, or finds it cancelled and runs it afresh.

A call that a running function makes is its child, and has the same id each time that it runs.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from shoal.board import Board, Transaction, encode
from shoal.errors import BusFull
from shoal.tasks import _identity
from shoal.tasks._core import digest
from shoal.tasks._cycles import CycleFinder
from shoal.tasks._future import SharedCall, TaskFuture
from shoal.tasks._submission import TaskSubmitter
from shoal.tasks.keys import slug
from shoal.tasks.record import TaskRecord, is_permanent
from shoal.tasks.store import TRANSIENT_ERRORS
from shoal.tasks.task import Retry, Task, running_task

if TYPE_CHECKING:
    from shoal.tasks.bus import TaskBus

UNBOUNDED = 1 << 62


class _ChildFuture(TaskFuture[Any]):
    """Of a child that did not name its own id."""

    read_ids: set[str]

    def result(self, timeout: float | None = None) -> Any:
        result = super().result(timeout)
        self.read_ids.add(self.id)
        return result


@dataclass(slots=True)
class _Children:
    """The calls that one run of a function has made."""

    parent_id: str
    futures: WeakSet[TaskFuture[Any]] = field(default_factory=WeakSet)
    times_made: Counter[bytes] = field(default_factory=Counter)  # by the hash of each call
    # Of those that did not name their own ids: the bus and the dependencies of each, by its id.
    unnamed: dict[str, tuple["TaskBus", Sequence[str]]] = field(default_factory=dict)
    read_ids: set[str] = field(default_factory=set)

    def forget_read(self) -> None:
        """Have those whose results were read run afresh, and the children that they came after."""
        stale = list(self.read_ids)
        while stale:
            if (child_id := stale.pop()) in self.unnamed:
                bus, after = self.unnamed.pop(child_id)
                stale += after
                bus.forget(child_id)


_children: ContextVar[_Children] = ContextVar("children")


@contextmanager
def tracking_children(task: Task) -> Iterator[None]:
    """Around a task's function. If it raises, its children run on, but its futures hold none."""
    children = _Children(task.id)
    _children.set(children)  # It stays set, for a plain function that returns a coroutine.
    try:
        yield
    except Exception as error:
        with suppress(*TRANSIENT_ERRORS):
            for future in list(children.futures):
                if not future.done():
                    future._let_go(cancels_task=False)
            if isinstance(error, Retry):  # The answers that it has seen will not do.
                children.forget_read()
        raise


class CallSubmitter:
    def __init__(self, bus: "TaskBus") -> None:
        self._bus = bus
        self._store = bus._store
        self._keys = bus._keys

    def submit(
        self, record: TaskRecord, max_tasks: int | None, convert: Callable[[Any], Any]
    ) -> TaskFuture[Any]:
        """`max_tasks` bounds the unfinished tasks of the record's kind."""
        bus, children = self._bus, _children.get(None)
        child_id = self._child_id(children, record) if children else None
        submitter = self._of_children if child_id else bus._submitter
        future: TaskFuture[Any]
        if record.id:
            future = TaskFuture(bus, record.id, convert, is_caller=True)
            share = partial(self._share, submitter, record, max_tasks, reruns_failed=False)
        elif children and child_id:
            record.id, children.unnamed[child_id] = child_id, (bus, record.after or ())
            future = _ChildFuture(bus, child_id, convert, is_caller=True)
            future.read_ids = children.read_ids
            share = partial(self._share, submitter, record, max_tasks, reruns_failed=True)
        else:
            record.id = next(_identity.task_ids)
            future = TaskFuture(bus, record.id, convert, is_caller=True)
            return bus._futures.follow(future, partial(self._open, submitter, record, max_tasks))
        future._shared = SharedCall(share, record.deadline)
        if children and child_id:
            children.futures.add(future)
        return bus._futures.follow(future, share)

    def submit_all(
        self, records: list[TaskRecord], max_tasks: int | None, convert: Callable[[Any], Any]
    ) -> list[TaskFuture[Any]]:
        """Accept all or none. They are of one kind, and have no ids."""
        if not records:
            return []
        if (children := _children.get(None)) and self._parent(children):
            return self._submit_children(children, records, max_tasks, convert)
        for record in records:
            record.id = next(_identity.task_ids)

        def open_all() -> None:
            with self._room_for(records, max_tasks):
                self._bus._submitter.submit(records)

        futures = [TaskFuture(self._bus, each.id, convert, is_caller=True) for each in records]
        self._bus._futures.follow_all(futures, open_all)
        return futures

    def _submit_children(
        self,
        children: _Children,
        records: list[TaskRecord],
        max_tasks: int | None,
        convert: Callable[[Any], Any],
    ) -> list[TaskFuture[Any]]:
        """One by one, since an earlier attempt of their parent may have opened some."""
        rehearsal = replace(children, times_made=children.times_made.copy())
        named = (replace(each, id=self._child_id(rehearsal, each) or "") for each in records)
        to_run = [each for each in named if not self._is_done(each.id)] if max_tasks else []
        with self._room_for(to_run, max_tasks if to_run else None):
            return [self.submit(record, None, convert) for record in records]

    def _is_done(self, task_id: str) -> bool:
        ended = self._store.results.find(task_id)
        return ended is not None and ended.state == "done"

    @cached_property
    def _of_children(self) -> TaskSubmitter:
        """A job that the bus has accepted is not refused halfway through its fan-out."""
        return TaskSubmitter(self._store, UNBOUNDED)

    def _parent(self, children: _Children) -> TaskRecord | None:
        """None unless a task of this bus is calling."""
        task = running_task.get(None)
        if not (task and task.id == children.parent_id):
            return None
        values = self._bus.board.get(self._keys.open_ + slug(task.id))
        return TaskRecord(*values) if values else None

    def _child_id(self, children: _Children, record: TaskRecord) -> str | None:
        """The same on each attempt of the parent."""
        if not (parent := self._parent(children)):
            return None
        run = parent.id, parent.submitted  # an id may be used again
        call = digest(
            encode([*run, record.kind, record.after]) + (record.payload or record.blob or b"")
        )
        children.times_made[call] += 1
        return f"{call.hex()}-{children.times_made[call]}"

    def _open(self, submitter: TaskSubmitter, record: TaskRecord, max_tasks: int | None) -> None:
        with self._room_for([record], max_tasks):
            submitter.submit_one(record)

    def _share(
        self, submitter: TaskSubmitter, call: TaskRecord, max_tasks: int | None, reruns_failed: bool
    ) -> None:
        """Open the task, or join the one that has its id, or replace that if it is of no use."""
        keys, name, record = self._keys, slug(call.id), replace(call)

        def must_rerun(values: list[Any], reader: Board | Transaction) -> bool:
            old = TaskRecord(*values)
            if old.state == "done":
                return old.spilled and keys.blob_ + name not in reader  # Its result was dropped.
            return reruns_failed or not is_permanent(old)

        def open_afresh(tx: Transaction) -> Sequence[TaskRecord]:
            old = tx.get(keys.done_ + name)
            if keys.open_ + name in tx or (old and not must_rerun(old, tx)):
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
        elif must_rerun(found[keys.done_ + name], self._bus.board):
            with self._room_for([record], max_tasks):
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
    def _room_for(self, records: Sequence[TaskRecord], max_tasks: int | None) -> Iterator[None]:
        """Raises BusFull at the bound. Bounded calls of a kind take turns, so it is exact."""
        if max_tasks is None:
            yield
            return
        bus, kind = self._bus, records[0].kind
        with bus.board.write_lock(self._keys.bound_ + slug(kind)):
            with bus._claimer.lock:
                bus._claimer.view.sync()
                names = kind, bus._scheduler.rules.aliases.get(kind)
                unfinished = bus._claimer.view.records
                count = sum(task.kind in names for task in unfinished.values())
                new = sum(self._keys.open_ + slug(each.id) not in unfinished for each in records)
            if new and count + new > max_tasks:
                why = f"{kind} has {count:,} unfinished tasks, and its max_tasks is {max_tasks:,}"
                raise BusFull(why + f", so {new:,} more do not fit" * (new > 1))
            yield
