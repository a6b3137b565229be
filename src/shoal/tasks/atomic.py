"""Submitting a task in one transaction with the caller's own writes."""

from collections.abc import Callable, Mapping
from typing import Any

from shoal.board import Transaction
from shoal.tasks.bus import TaskBus
from shoal.tasks.options import new_record


def submit_with(
    bus: TaskBus, task: Mapping[str, Any], write: Callable[[Transaction], None]
) -> None:
    """Commit both or neither. `task` is `submit`'s keywords, with an id, and is never journalled.

    `write` may be called more than once. If the id is remembered, its writes are committed alone.
    """
    record = new_record(bus.keep, **task)
    record.durable, record.disposable = False, bus.disposable

    def commit(tx: Transaction) -> None:
        write(tx)
        bus._submitter.open_one(tx, record)

    bus._store.evictor.make_room(1, len(record.blob or b""), new=True)
    bus._store.transact(commit)
