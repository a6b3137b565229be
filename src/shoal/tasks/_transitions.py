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
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from typing import Any
from zlib import crc32

from shoal.board import Transaction, decode, encode
from shoal.errors import BoardFull
from shoal.tasks import _identity
from shoal.tasks._core import INLINE_BYTES, FastComplete, SuccessTotals, digest
from shoal.tasks._cycles import CycleFinder
from shoal.tasks._endings import end_attempt, end_if_dependency_failed, end_with_result, own_shard
from shoal.tasks._eviction import ResultsHeld
from shoal.tasks._failure import Failure
from shoal.tasks._fleet_interface import Deferred
from shoal.tasks._gather import KeepingFailures, ResultOfTask, Tree, assemble, tree_of
from shoal.tasks._retention import is_held, pin
from shoal.tasks.keys import slug
from shoal.tasks.record import CANCELLED, DEADLINE_PASSED, TaskRecord, failure_of, keeps_failures
from shoal.tasks.store import Fence, Store, Update, check_fence
from shoal.tasks.task import LeaseLost, Task, TaskFailed, UnknownTask
from shoal.tasks.worker_info import WorkerInfo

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

    def is_cancelled(self, task_id: str) -> bool:
        values = self._store.board.get(self._keys.done_ + slug(task_id))
        return bool(values) and TaskRecord(*values).state == "cancelled"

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
        shard_key = own_shard(keys)

        def finish(tx: Transaction) -> Sequence[TaskRecord]:
            # The open key need not be read: whatever changes it also deletes the lease.
            found = tx.get_many((lease_key, pins_key, awaited_key, shard_key))
            if lease_key not in found or found[lease_key][0] != record.revision:
                return self._check_repeat(tx, record)
            tx.delete(lease_key)
            held = pins_key in found or (awaited_key in found and is_held(tx, keys, name))
            end_with_result(tx, keys, record, held, found.get(shard_key, 0))
            return (record,)

        finish.may_guess = True  # type: ignore[attr-defined]  # spares a round trip on Redis
        self._commit_result(record, result, finish)

    def defer(self, record: TaskRecord, result: Any) -> None:
        """Give up the lease of a task whose `result` has futures in it, and wait for those."""
        keys, name = self._keys, record.name
        if keeps := isinstance(result, KeepingFailures):
            result = result.value

        def defer(tx: Transaction) -> Sequence[TaskRecord]:
            waiting = self._leased(tx, record.id, record.revision)
            children: dict[str, None] = {}

            def leaf(future: ResultOfTask) -> Tree:
                if future._location() != (self._store.board.epoch, self._store.name):
                    raise ValueError(f"it is the future of task {future.id}, on another bus")
                if tx.get_many((keys.open_ + slug(future.id), keys.done(future.id))):
                    children[future.id] = None
                    return ["task", future.id]
                # It was read, and has since been evicted.
                return ["value", _outcome(future) if keeps else future.result(0)]

            tree, before = tree_of(result, leaf), waiting.after or ()
            waiting.state, waiting.cpu = "ready", record.cpu
            gather = len(before), encode(tree)
            waiting.after = [*before, *children]
            waiting.gather = (*gather, True) if keeps else gather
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
            end_attempt(tx, self._keys, record, outcome, error, pause)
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
                record.ready_at = record.submitted  # It stays ready even if the clock is set back.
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
                end_attempt(tx, self._keys, record, "cancelled", Failure(reason), None, "cancelled")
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
                end_attempt(tx, keys, record, outcome, Failure(DEADLINE_PASSED), None)
            elif running and record.timeout and now >= (record.started or 0) + record.timeout:
                outcome, pause = "timeout", backoff(task_id, record.attempt)
                why = f"timed out after {record.timeout:g} s"
                end_attempt(tx, keys, record, outcome, Failure(why), pause)
            elif running:
                outcome = "lapsed"
                why = f"worker {record.worker} {cause or 'died, or did not renew its lease'}"
                end_attempt(tx, keys, record, outcome, Failure(why), 0.0)
            elif end_if_dependency_failed(tx, keys, record):
                outcome = "dropped"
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
            return self._wait_again(record)
        found = self._store.board.get_many([p + n for n in names for p in (keys.done_, keys.blob_)])
        if not all(keys.done_ + each in found for each in names):
            return self._wait_again(record)

        def result_of(child: str) -> Any:
            if not (result := self._result_in(found, slug(child))):
                ended = TaskRecord(*found[keys.done(child)])
                if ended.state != "done" and keeps_failures(record):
                    return failure_of(ended, with_traceback=False)  # Thousands might not fit.
                raise LookupError(f"the result of {child} was dropped or deleted from the board")
            return decode(result, opaque=True)

        def finish(why: Failure | None, tx: Transaction) -> Sequence[TaskRecord]:
            values = tx.get(keys.open_ + name)
            if not values or (stored := TaskRecord(*values)).gather != gather:
                return ()
            if end_if_dependency_failed(tx, keys, stored):
                return (stored,)
            if why:
                end_attempt(tx, keys, stored, "dropped", why, None)
                return (stored,)
            end_with_result(tx, keys, record, is_held(tx, keys, name), tx.get(own_shard(keys), 0))
            return (record,)

        try:
            result = encode(assemble(decode(gather[1], opaque=True), result_of))
            self._commit_result(record, result, partial(finish, None))
        except ResultsHeld:
            raise
        except (BoardFull, LookupError, TypeError, ValueError, OverflowError) as error:
            why = Failure(f"its result cannot be stored: {error}")
            for failed in self._store.commit(partial(finish, why), ending=True):
                self._follow_up(failed, "failed")

    def _wait_again(self, record: TaskRecord) -> None:
        """A failed child may be running afresh, after views have counted it as ended.

        Writing the task as it is has each view work out again what it waits for.
        """
        key = self._keys.open_ + record.name

        def rewrite(tx: Transaction) -> None:
            if (values := tx.get(key)) and keeps_failures(TaskRecord(*values)):
                tx.set(key, values)
                tx.set(self._keys.bell, None)

        if keeps_failures(record):
            self._store.transact(rewrite)

    def _follow_up(self, record: TaskRecord, outcome: str | None) -> None:
        """Tidy up after a step. No task is lost if a kill or a full board cuts this short."""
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

    def _check_repeat(self, tx: Transaction, record: TaskRecord) -> Sequence[TaskRecord]:
        """With no lease: pass if this attempt has already given this result, or else raise."""
        if values := tx.get(self._keys.done(record.id)):
            done = TaskRecord(*values)
            same_attempt = (done.worker, done.started) == (record.worker, record.started)
            if same_attempt and done.digest == record.digest:
                return ()
        raise lease_lost(record.id)


def _outcome(future: ResultOfTask) -> Any:
    """The result of a future that has ended, or its failure."""
    try:
        return future.result(0)
    except TaskFailed as failure:
        return failure
    except CancelledError:
        return TaskFailed(future.id, "cancelled", CANCELLED)


def _has_version(tx: Transaction, key: str, version: int) -> bool:
    if hasattr(tx, "has_version"):  # on Redis, where that need not read the key
        return bool(tx.has_version(key, version))
    entry = tx.read(key)
    return entry is not None and entry.version == version


def lease_lost(task_id: str) -> LeaseLost:
    return LeaseLost(f"the lease on task {task_id} has lapsed, been revoked, or already been used")
