"""The steps of a task from ready to its end. Each is one transaction.

    ready   -> running            start
    running -> done               complete
    running -> ready or failed    release; or settle, after a lapsed lease or a timeout
    running -> ready              defer, when the handler returns futures
    ready   -> done               settle, once those have their results
    ready   -> ready              amend
    either  -> cancelled          cancel
    either  -> failed, cancelled  settle, after its deadline or as a dependency ended

A step from running must show the lease's token or find the lease gone, and it deletes the lease.
So each attempt ends once, and a task has one result. No step copies a blob, and each may use the
bus's reserve, so a task can end on a full board.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from zlib import crc32

from shoal.board import Transaction, decode, encode
from shoal.errors import BoardFull
from shoal.tasks import _identity
from shoal.tasks._core import INLINE_BYTES, FastComplete, SuccessTotals, digest
from shoal.tasks._cycles import CycleFinder
from shoal.tasks._eviction import ResultsHeld
from shoal.tasks._failure import Failure
from shoal.tasks._fleet_interface import Deferred
from shoal.tasks._gather import ResultOfTask, Tree, assemble, places, tree_of
from shoal.tasks._retention import is_held, pin, retain, unpin
from shoal.tasks.keys import SHARDS, slug
from shoal.tasks.record import CANCELLED, DEADLINE_PASSED, TaskRecord, attempt_of
from shoal.tasks.store import Fence, Store, Update, check_fence
from shoal.tasks.task import LeaseLost, Task, UnknownTask
from shoal.tasks.worker_info import WorkerInfo, name_of

FIRST_BACKOFF_SECONDS = 0.5
LONGEST_BACKOFF_SECONDS = 60.0

Reserve = Callable[[Transaction, TaskRecord, float], None]


def backoff(task_id: str, attempt: int) -> float:
    """Doubles with each attempt. The id spreads out tasks that failed together."""
    ceiling = min(LONGEST_BACKOFF_SECONDS, FIRST_BACKOFF_SECONDS * 2.0 ** min(attempt - 1, 32))
    return ceiling * (1 - 0.25 * crc32(task_id.encode()) / 2**32)


class Transitions:
    """`observe(record, outcome)` is told of each attempt that ends through this object, except
    those that the compiled step adds to `successes` itself."""

    def __init__(
        self, store: Store, observe: Callable[[TaskRecord, str], None], successes: SuccessTotals
    ) -> None:
        self._store = store
        self._keys = store.keys
        self._observe = observe
        self._fast = FastComplete(store, successes) if store.is_compiled else None

    def start(
        self, record: TaskRecord, worker: WorkerInfo, seconds: float, now: float, reserve: Reserve
    ) -> bool:
        """Lease a task, unless it has changed since `record` was read.

        `record` may be altered either way. If `reserve` raises Deferred, it is still ready.
        """
        keys, revision, attempt = self._keys, record.revision, record.attempt + 1
        key = keys.open_ + record.name

        def claim(tx: Transaction) -> bool:
            if not _has_version(tx, key, revision):
                return False
            reserve(tx, record, now)
            record.state, record.attempt, record.started = "running", attempt, now
            record.worker, record.version, record.pid = worker.id, worker.version, _identity.pid
            tx.set(key, record.pack())
            tx.set(keys.lease_ + record.name, [revision, now + seconds], seconds, True)
            return True

        claim.may_guess = True  # type: ignore[attr-defined]  # spares a round trip on Redis
        try:
            return self._store.transact(claim)
        except Deferred:
            record.state, record.attempt = "ready", attempt - 1  # an earlier try may have set them
            raise

    def renew(self, task_id: str, token: int, seconds: float) -> bool:
        board, key = self._store.board, self._keys.lease_ + slug(task_id)
        while (entry := board.read(key)) and entry.value[0] == token and seconds > 0:
            lease = [token, time.time() + seconds]
            if board.set_if_version(key, lease, entry.version, ttl=seconds, ephemeral=True):
                return True
        return False

    def held(self, leases: Sequence[tuple[str, int]]) -> list[bool]:
        """Whether each lease, given as a task's id and a token, still stands."""
        keys = [self._keys.lease_ + slug(task_id) for task_id, _ in leases]
        found = self._store.board.get_many(keys)
        tokens = (token for _, token in leases)
        return [key in found and found[key][0] == t for key, t in zip(keys, tokens, strict=True)]

    def complete(self, record: TaskRecord, result: bytes) -> None:
        """End a task that `start` leased, unless this lease has already given this result."""
        if not (self._fast and self._fast.complete(record, result)):
            self._complete(record, result)

    def _complete(self, record: TaskRecord, result: bytes) -> None:
        keys, name = self._keys, record.name
        lease_key, pins_key, awaited_key = (
            keys.lease_ + name,
            keys.pins_ + name,
            keys.awaited_ + name,
        )
        shard_key = keys.ended[_identity.pid % SHARDS]

        def finish(tx: Transaction) -> Sequence[TaskRecord]:
            # The open key need not be read: whatever changes it also deletes the lease.
            found = tx.get_many((lease_key, pins_key, awaited_key, shard_key))
            if lease_key not in found or found[lease_key][0] != record.revision:
                return self._check_repeat(tx, record)
            tx.delete(lease_key)
            if record.payload is None:
                tx.delete(keys.blob_ + name)
            held = pins_key in found or (awaited_key in found and is_held(tx, keys, name))
            self._close(tx, record, name, held, shard_key, found.get(shard_key, 0))
            tx.set(keys.attempts, attempt_of(record, "done", record.started, record.ended, None))
            return (record,)

        finish.may_guess = True  # type: ignore[attr-defined]  # spares a round trip on Redis
        self._commit_result(record, result, finish)

    def defer(self, record: TaskRecord, result: Any) -> None:
        """Give up the lease of a task whose `result` has futures in it, and wait for those."""
        keys, name = self._keys, record.name

        def defer(tx: Transaction) -> Sequence[TaskRecord]:
            waiting = self._leased(tx, record.id, record.revision)
            children: dict[str, None] = {}

            def leaf(future: ResultOfTask) -> Tree:
                if future._location() != (self._store.board.epoch, self._store.name):
                    raise ValueError(f"it is the future of task {future.id}, on another bus")
                if tx.get_many((keys.open_ + slug(future.id), keys.done(future.id))):
                    children[future.id] = None
                    return ["task", future.id]
                return ["value", future.result(0)]  # it has been read, and has since given way

            tree, before = tree_of(result, leaf), waiting.after or ()
            waiting.state, waiting.cpu = "ready", record.cpu
            waiting.after, waiting.gather = [*before, *children], (len(before), encode(tree))
            CycleFinder(keys).refuse(tx, {waiting.id: waiting}, [waiting])
            pin(tx, keys, children, time.time())
            tx.delete(keys.lease_ + name)
            tx.set(keys.open_ + name, waiting.pack())
            tx.set(keys.bell, None)
            return (waiting,)

        self._store.commit(defer, ending=True)

    def release(
        self, task_id: str, token: int, outcome: str, error: Failure | None, pause: float | None
    ) -> None:
        """End an attempt without a result. The task goes again after `pause`, or None: never."""

        def release(tx: Transaction) -> Sequence[TaskRecord]:
            record = self._leased(tx, task_id, token)
            self._end_attempt(tx, record, outcome, error, pause)
            return (record,)

        try:
            (record,) = self._store.commit(release, ending=True)
        except BoardFull:
            error = error and error.shortened()
            (record,) = self._store.commit(release, ending=True)
        self._follow_up(record, outcome)

    def amend(self, task_id: str, *, ready: bool) -> None:
        """Make a waiting task durable, if there is a journal. `ready` also ends its pause."""
        keys, name = self._keys, slug(task_id)
        has_journal = self._store.journal_path is not None

        def amend(tx: Transaction) -> Sequence[TaskRecord]:
            values = tx.get(keys.open_ + name)
            if not values or (record := TaskRecord(*values)).state != "ready":
                return ()
            if not (ready or (has_journal and not record.durable)):
                return ()
            if record.spilled and not record.durable:
                record.blob = tx.get(keys.blob_ + name)
            record.durable = has_journal
            if ready:
                record.ready_at = record.submitted  # which no step of the clock can put ahead
            tx.set(keys.open_ + name, record.pack())
            tx.set(keys.bell, None)
            return (record,)

        self._store.commit(amend)

    def cancel(
        self, task_id: str, fence: Fence | None = None, reason: str = CANCELLED
    ) -> TaskRecord | None:
        """None if it had already ended."""
        if record := self._cancel(task_id, fence, reason, if_unwanted=False):
            self._follow_up(record, None)
        return record

    def cancel_unwanted(self, task_ids: Sequence[str]) -> None:
        """Cancel those that no future or task waits for, and so on for their children."""
        left = list(task_ids)
        while left:
            with suppress(UnknownTask):
                if record := self._cancel(left.pop(), None, CANCELLED, if_unwanted=True):
                    self._retime_after(record)
                    left += record.children

    def _cancel(
        self, task_id: str, fence: Fence | None, reason: str, if_unwanted: bool
    ) -> TaskRecord | None:
        name = slug(task_id)

        def cancel(tx: Transaction) -> Sequence[TaskRecord]:
            if if_unwanted and is_held(tx, self._keys, name):
                return ()
            if fence:
                check_fence(tx, fence)
            if values := tx.get(self._keys.open_ + name):
                record = TaskRecord(*values)
                self._end_attempt(tx, record, "cancelled", Failure(reason), None, "cancelled")
                return (record,)
            if self._keys.done_ + name not in tx:
                raise self._store.unknown(task_id)
            return ()

        return next(iter(self._store.commit(cancel, ending=True)), None)

    def settle(self, task_id: str, dead: int | None = None, cause: str | None = None) -> None:
        """End an attempt or a task whose lease has lapsed, deadline passed or dependency failed,
        or a task whose children are all done.

        Anyone who notices may call this. `dead` is the token of a lease whose holder is known to
        have died, and `cause` says how.
        """
        keys, name = self._keys, slug(task_id)
        outcome, now = "", time.time()
        gathering: TaskRecord | None = None

        def settle(tx: Transaction) -> Sequence[TaskRecord]:
            nonlocal outcome, gathering
            found = tx.get_many([keys.open_ + name, keys.lease_ + name])
            lease = found.get(keys.lease_ + name)
            if keys.open_ + name not in found or (lease and lease[0] != dead):
                return ()
            record = TaskRecord(*found[keys.open_ + name])
            running = record.state == "running"
            if record.deadline is not None and now >= record.deadline:
                outcome = "timeout" if running else "dropped"
                self._end_attempt(tx, record, outcome, Failure(DEADLINE_PASSED), None)
            elif running and record.timeout and now >= (record.started or 0) + record.timeout:
                outcome, pause = "timeout", backoff(task_id, record.attempt)
                self._end_attempt(
                    tx, record, outcome, Failure(f"timed out after {record.timeout:g} s"), pause
                )
            elif running:
                outcome = "lapsed"
                why = cause or "died, or did not renew its lease"
                self._end_attempt(
                    tx, record, outcome, Failure(f"worker {record.worker} {why}"), 0.0
                )
            elif parent := self._failed_parent(tx, record):
                outcome = "dropped"
                self._end_attempt(
                    tx, record, outcome, _inherited_failure(record, parent), None, parent.state
                )
            else:
                gathering = record if record.gather else None
                return ()
            return (record,)

        for record in self._store.commit(settle, ending=True):
            return self._follow_up(record, outcome)
        if gathering:
            self._gather(gathering)

    def load_task(self, record: TaskRecord) -> Task | None:
        """What the handler gets, for a task just started. None if its attempt is already over."""
        keys, wire, results = self._keys, record.payload, {}
        if wire is None or record.after:
            parents = {parent: slug(parent) for parent in record.after or ()}
            wanted = [p + name for name in parents.values() for p in (keys.done_, keys.blob_)]
            lease_key, blob_key = keys.lease_ + record.name, keys.blob_ + record.name
            found = self._store.board.get_many([lease_key, blob_key, *wanted])
            if lease_key not in found or found[lease_key][0] != record.revision:
                return None  # without the lease, its payload and inputs may be gone
            wire = wire or found.get(blob_key)
            results = {parent: self._result_in(found, name) for parent, name in parents.items()}
            lost = [f"the result of {parent}" for parent, each in results.items() if not each]
            if lost or not wire:
                why = f"{lost[0] if lost else 'its payload'} was dropped or deleted from the board"
                return self._fail_to_load(record, Failure(why), None)
        try:
            payload, inputs = decode(wire)
            inputs = inputs or {}
            for parent, result in results.items():
                inputs[parent] = decode(result)
        except Exception as error:  # from a serializer, which must not take its worker down
            why = f"its payload or inputs cannot be read: {type(error).__name__}: {error}"
            return self._fail_to_load(record, Failure(why), backoff(record.id, record.attempt))
        return Task(record.id, record.kind, payload, record.attempt, inputs)

    def _fail_to_load(self, record: TaskRecord, why: Failure, pause: float | None) -> Task | None:
        with suppress(LeaseLost):
            self.release(record.id, record.revision, "failed", why, pause)
        return None

    def _result_in(self, found: dict[str, Any], name: str) -> Any:
        """The encoded result of a task, among keys that were read together; or None."""
        values = found.get(self._keys.done_ + name)
        if not values or (record := TaskRecord(*values)).state != "done":
            return None
        return record.result or found.get(self._keys.blob_ + name)

    def _leased(self, tx: Transaction, task_id: str, token: int) -> TaskRecord:
        lease = tx.get(self._keys.lease_ + slug(task_id))
        if lease is None or lease[0] != token:
            raise lease_lost(task_id)
        return TaskRecord(*tx.get(self._keys.open_ + slug(task_id)))

    def _commit_result(self, record: TaskRecord, result: bytes, finish: Update) -> None:
        """Make the record done, find room for its result, and commit the update that stores it."""
        store, evictor = self._store, self._store.evictor
        if len(result) <= INLINE_BYTES:
            record.result, record.blob = result, None
        else:
            record.result, record.blob, record.blob_digest = None, result, digest(result)
        record.state, record.ended = "done", time.time()
        record.error = record.exception = record.traceback = None
        try:
            if evictor.meter.count(1) or record.blob:
                evictor.make_room(0, len(record.blob or b""), new=False)
            if not (
                store.commit(finish, ending=True)
                if record.durable
                else store.transact_ending(finish)
            ):
                return
        except BoardFull as error:
            if evictor.awaited_would_free(len(result), record.after or ()):
                raise ResultsHeld(
                    f"the result of task {record.id} waits for room, which is held by results that "
                    "futures or other tasks await"
                ) from error
            raise
        if not record.blob and not record.disposable:
            evictor.completed_here.append((record.name, 0))
        self._follow_up(record, "done")

    def _gather(self, record: TaskRecord) -> None:
        """If the task's children are all done, end it with the result that is made of theirs.

        Any process may do this, so it passes the values on without running their classes' code.
        """
        assert record.gather
        keys, name = self._keys, slug(record.id)
        record.name, gather, names = name, record.gather, [*map(slug, record.children)]
        if len(self._store.board.get_many([keys.done_ + each for each in names])) < len(names):
            return
        found = self._store.board.get_many([p + n for n in names for p in (keys.done_, keys.blob_)])
        if not all(keys.done_ + each in found for each in names):
            return

        def result_of(child: str) -> Any:
            if not (result := self._result_in(found, slug(child))):
                raise LookupError(f"the result of {child} was dropped or deleted from the board")
            return decode(result, opaque=True)

        def finish(why: Failure | None, tx: Transaction) -> Sequence[TaskRecord]:
            values = tx.get(keys.open_ + name)
            if not values or (stored := TaskRecord(*values)).gather != gather:
                return ()
            if parent := self._failed_parent(tx, stored):
                self._end_attempt(
                    tx, stored, "dropped", _inherited_failure(stored, parent), None, parent.state
                )
            elif why:
                self._end_attempt(tx, stored, "dropped", why, None)
            else:
                tx.delete(keys.blob_ + name)
                shard = keys.ended[_identity.pid % SHARDS]
                self._close(tx, record, name, is_held(tx, keys, name), shard, tx.get(shard, 0))
                tx.set(
                    keys.attempts, attempt_of(record, "done", record.started, record.ended, None)
                )
                return (record,)
            return (stored,)

        try:
            result = encode(assemble(decode(gather[1], opaque=True), result_of))
            self._commit_result(record, result, partial(finish, None))
        except ResultsHeld:
            raise
        except (BoardFull, LookupError, TypeError, ValueError, OverflowError) as error:
            why = Failure(f"its result cannot be stored: {error}")
            for failed in self._store.commit(partial(finish, why), ending=True):
                self._follow_up(failed, "failed")

    def _follow_up(self, record: TaskRecord, outcome: str | None) -> None:
        """What may be left undone, if the process dies or the board is full."""
        if record.ended is not None:
            self._retime_after(record)
        try:
            if outcome:
                self._observe(record, outcome)
            if record.gather and record.state in ("failed", "cancelled"):
                self.cancel_unwanted(record.children)
        except BoardFull:
            pass

    def _retime_after(self, ended: TaskRecord) -> None:
        if ended.after:
            self._store.results.retime(ended.after)
        if ended.payload is None and ended.state != "done":
            self._store.results.retime([ended.id])

    def _failed_parent(self, tx: Transaction, record: TaskRecord) -> TaskRecord | None:
        found = tx.get_many([self._keys.done(parent) for parent in record.after or ()])
        parents = (TaskRecord(*values) for values in found.values())
        return next((parent for parent in parents if parent.state != "done"), None)

    def _check_repeat(self, tx: Transaction, record: TaskRecord) -> Sequence[TaskRecord]:
        """With no lease: pass if this attempt has already given this result, or else raise."""
        if values := tx.get(self._keys.done(record.id)):
            done = TaskRecord(*values)
            same_attempt = (done.worker, done.started) == (record.worker, record.started)
            if same_attempt and done.digest == record.digest:
                return ()
        raise lease_lost(record.id)

    def _end_attempt(
        self,
        tx: Transaction,
        record: TaskRecord,
        outcome: str,
        error: Failure | None,
        pause: float | None,
        ending: str = "failed",
    ) -> None:
        """Make the task ready after `pause`. With no pause or attempt left, end it as `ending`."""
        keys, name, now = self._keys, slug(record.id), time.time()
        started = record.started if record.state == "running" else None
        tx.delete(keys.lease_ + name)
        if error is not None:
            record.error, record.exception, record.traceback = error.storable()
        free = outcome in ("refused", "postponed")
        again = pause is not None and (free or record.attempt < record.attempts)
        if outcome == "refused" and record.only:  # there is nobody to pass it to
            again, record.error = False, f"worker {record.worker} refused it"
        record.state = "ready" if again else ending
        why = None if free else record.error
        attempt = attempt_of(record, outcome, started, now, why)
        tx.set(keys.attempts, attempt)
        if record.state == "failed":
            tx.set(keys.failures, attempt)
        if not again:
            record.ended = now
            shard = keys.ended[_identity.pid % SHARDS]
            # A payload's blob has no TTL, so for now its record must have none either.
            held = record.spilled or is_held(tx, keys, name)
            self._close(tx, record, name, held, shard, tx.get(shard, 0))
            return
        if free:
            record.attempt -= 1
        if outcome == "refused":
            record.refused = (record.refused or {}) | {name_of(record.worker or ""): now}
        if pause or outcome == "postponed":  # otherwise it keeps its place in the queue
            record.ready_at = now + (pause or 0.0)
        tx.set(keys.open_ + name, record.pack())
        tx.set(keys.bell, None)

    def _close(
        self, tx: Transaction, record: TaskRecord, name: str, held: bool, shard: str, ended: int
    ) -> None:
        """Move the task from its open key to its done key, and unpin its dependencies."""
        keys = self._keys
        tx.delete(keys.open_ + name)
        tx.set(shard, ended + 1)
        if record.result and not (held or record.disposable):  # a short cut for most tasks
            record.held = False
            tx.set(keys.done_ + name, record.pack(), record.keep)
        else:
            retain(tx, keys, record, held, record.ended or 0.0)
            if held and keys.pins_ + name in tx:
                tx.set(keys.bell, None)
        if record.after:
            unpin(tx, keys, record.after)


def _has_version(tx: Transaction, key: str, version: int) -> bool:
    if hasattr(tx, "has_version"):  # on Redis, where that need not read the key
        return bool(tx.has_version(key, version))
    entry = tx.read(key)
    return entry is not None and entry.version == version


def _inherited_failure(record: TaskRecord, parent: TaskRecord) -> Failure:
    if record.gather and parent.id in record.children:
        tree = decode(record.gather[1], opaque=True)
        place = next(place for child, place in places(tree) if child == parent.id)
        ended = "was cancelled" if parent.state == "cancelled" else f"failed: {parent.error}"
        reason = f"its child{place} ({parent.kind}, task {parent.id}) {ended}"
    else:
        reason = _inherited_reason(parent)
    return Failure(reason, parent.exception, parent.traceback)


def _inherited_reason(parent: TaskRecord) -> str:
    """The reason that passes down a chain names the task where the trouble began."""
    if parent.attempt == 0 and parent.error not in (CANCELLED, DEADLINE_PASSED):
        return parent.error or ""
    if parent.state == "cancelled":
        return f"its dependency {parent.id} was cancelled"
    return f"its dependency {parent.id} failed: {parent.error}"


def lease_lost(task_id: str) -> LeaseLost:
    return LeaseLost(f"the lease on task {task_id} has lapsed, been revoked, or already been used")
