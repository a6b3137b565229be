"""What a transaction writes when an attempt or a task ends. Transitions decides when one does."""

import time

from shoal.board import Transaction, decode
from shoal.tasks import _identity
from shoal.tasks._failure import Failure
from shoal.tasks._gather import places
from shoal.tasks._retention import is_held, retain, unpin
from shoal.tasks.keys import SHARDS, Keys, slug
from shoal.tasks.record import (
    CANCELLED,
    DEADLINE_PASSED,
    EVERY_WORKER,
    TaskRecord,
    attempt_of,
    is_permanent,
    keeps_failures,
)
from shoal.tasks.worker_info import name_of

KEEP_PLACE = -1.0  # in place of a pause, for a task that was claimed by mistake


def own_shard(keys: Keys) -> str:
    """The key in which this process counts the tasks that it ends."""
    return keys.ended[_identity.pid % SHARDS]


def end_with_result(
    tx: Transaction, keys: Keys, record: TaskRecord, held: bool, ended: int
) -> None:
    """Store a record that is done. `ended` is the count in `own_shard`."""
    if record.payload is None:
        tx.delete(keys.blob_ + record.name)
    _close(tx, keys, record, record.name, held, ended)
    tx.set(keys.attempts, attempt_of(record, "done", record.started, record.ended, None))


def end_if_dependency_failed(tx: Transaction, keys: Keys, record: TaskRecord) -> bool:
    """End the task as a dependency did, if one has failed or was cancelled."""
    if keeps_failures(record):  # It has run, so the dependencies of its own are done.
        return False
    for values in tx.get_many([keys.done(parent) for parent in record.after or ()]).values():
        if (parent := TaskRecord(*values)).state != "done":
            why = _failure_from(record, parent)
            end_attempt(tx, keys, record, "dropped", why, None, parent.state)
            return True
    return False


def end_attempt(
    tx: Transaction,
    keys: Keys,
    record: TaskRecord,
    outcome: str,
    error: Failure | None,
    pause: float | None,
    ending: str = "failed",
) -> None:
    """Make the task ready after `pause`. With no pause or attempt left, end it as `ending`."""
    name, now = slug(record.id), time.time()
    started = record.started if record.state == "running" else None
    tx.delete(keys.lease_ + name)
    if error is not None:
        record.error, record.exception, record.traceback, _ = error.storable()
    is_uncounted = outcome in ("refused", "postponed")
    again = pause is not None and (is_uncounted or record.attempt < record.attempts)
    if outcome == "refused" and record.only:  # there is nobody to pass it to
        again, record.error = False, f"worker {record.worker} refused it"
    record.state = "ready" if again else ending
    why = None if is_uncounted else record.error
    attempt = attempt_of(record, outcome, started, now, why)
    tx.set(keys.attempts, attempt)
    if record.state == "failed":
        tx.set(keys.failures, attempt)
    if not again:
        record.ended = now
        if error and error.permanent:
            record.refused = {EVERY_WORKER: now}
        # A payload's blob has no TTL, so for now its record must have none either.
        held = record.spilled or is_held(tx, keys, name)
        _close(tx, keys, record, name, held, tx.get(own_shard(keys), 0))
        return
    if is_uncounted:
        record.attempt -= 1
    if outcome == "refused":
        record.refused = (record.refused or {}) | {name_of(record.worker or ""): now}
    # Otherwise it keeps its place in the queue.
    if (pause or outcome == "postponed") and pause != KEEP_PLACE:
        record.ready_at = now + (pause or 0.0)
    tx.set(keys.open_ + name, record.pack())
    tx.set(keys.bell, None)


def _close(
    tx: Transaction, keys: Keys, record: TaskRecord, name: str, held: bool, ended: int
) -> None:
    """Move the task from its open key to its done key, and unpin its dependencies."""
    tx.delete(keys.open_ + name)
    tx.set(own_shard(keys), ended + 1)
    if record.result and not (held or record.disposable):  # a short cut for most tasks
        record.held = False
        tx.set(keys.done_ + name, record.pack(), record.keep)
    else:
        retain(tx, keys, record, held, record.ended or 0.0)
        if held and keys.pins_ + name in tx:
            tx.set(keys.bell, None)
    if record.after:
        unpin(tx, keys, record.after)


def _failure_from(record: TaskRecord, parent: TaskRecord) -> Failure:
    if record.gather and parent.id in record.children:
        tree = decode(record.gather[1], opaque=True)
        place = next(place for child, place in places(tree) if child == parent.id)
        ended = "was cancelled" if parent.state == "cancelled" else f"failed: {parent.error}"
        reason = f"its child{place} ({parent.kind}, task {parent.id}) {ended}"
        return Failure(reason, parent.exception, parent.traceback, is_permanent(parent))
    return Failure(_inherited_reason(parent), parent.exception, parent.traceback)


def _inherited_reason(parent: TaskRecord) -> str:
    """The reason that passes down a chain names the task where the trouble began."""
    if parent.attempt == 0 and parent.error not in (CANCELLED, DEADLINE_PASSED):
        return parent.error or ""
    if parent.state == "cancelled":
        return f"its dependency {parent.id} was cancelled"
    return f"its dependency {parent.id} failed: {parent.error}"
