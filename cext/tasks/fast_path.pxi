# The common case of submit, claim and complete, on a board in shared memory.
#
# Each step either commits just what the general step in src/shoal/tasks would, or writes nothing
# and says so. Its caller then takes the general step, which has every retry, repair and error.
cimport cython
from libc.math cimport INFINITY

from shoal.board._core cimport (
    decode_value, poll_follower, tx_begin, tx_commit, tx_delete, tx_expect, tx_get, tx_set,
    tx_written, version_of
)

import time

from shoal.board.spare import CHANGED
from shoal.errors import BoardFull, Conflict
from shoal.tasks import _identity
from shoal.tasks.keys import FORMAT, SHARDS, slug
from shoal.tasks.task import Task

cdef enum:
    CHANGES_AT_ONCE = 1024


cdef class LeaseFields:
    """What a Lease holds, so that making one runs no Python."""

    cdef public object task, _transitions, _record, _seconds, _limit, _on_ran

    def __init__(self, transitions, record, task, seconds, limit):
        self._transitions, self._record, self.task = transitions, record, task
        self._seconds, self._limit = seconds, limit


cdef class FastStep:
    cdef object board
    cdef list shards
    cdef str head, bell, attempts, holds, open_, lease_, done_, pins_, awaited_, read_

    def __init__(self, store):
        keys, self.board = store.keys, store.board
        self.head, self.bell, self.attempts = keys.head, keys.bell, keys.attempts
        self.open_, self.lease_, self.done_ = keys.open_, keys.lease_, keys.done_
        self.pins_, self.awaited_, self.read_ = keys.pins_, keys.awaited_, keys.read_
        self.holds, self.shards = keys.holds, keys.ended


@cython.final
cdef class FastSubmit(FastStep):
    def submit(self, TaskRecord record not None, long long ended, long long max_tasks):
        """`open`, in a transaction of its own."""
        named, durable = record.id, record.durable
        try:
            tx = tx_begin(self.board)
            if not self.open(tx, record, ended, max_tasks):
                return False
            tx_commit(tx)
        except (Conflict, BoardFull):
            record.id, record.durable = named, durable
            return False
        return True

    cpdef bint open(self, tx, TaskRecord record, long long ended, long long max_tasks) except -1:
        """Open a task that has no blob and no dependencies, unless it is to be journalled."""
        if record.payload is None or record.after is not None:
            return False
        if (head := tx_get(tx, self.head)) is None:
            return False
        _, journal, count = head
        cdef long long opened = count
        if (journal is not None and record.durable) or not 0 <= opened - ended < max_tasks:
            return False
        cdef str key
        if record.id:
            name = slug(record.id)
            key = self.open_ + <str>name
            if tx_get(tx, key) is not None or tx_get(tx, self.done_ + <str>name) is not None:
                return True
        else:
            record.id = next(_identity.task_ids)
            key = self.open_ + <str>record.id
        record.serial, record.durable = opened + 1, False
        tx_set(tx, key, record.pack(), None, False)
        tx_set(tx, self.head, [FORMAT, journal, record.serial], None, False)
        tx_set(tx, self.bell, None, None, False)
        return True


@cython.final
cdef class FastClaim(FastStep):
    """Call it under the claimer's lock. The scheduler's dispatch is a plain Fifo."""

    cdef object view, scheduler, transitions, lease_type
    cdef ReadyQueue queue
    cdef dict records, ready, running

    def __init__(self, store, view, scheduler, transitions, lease_type):
        FastStep.__init__(self, store)
        self.view, self.scheduler, self.transitions = view, scheduler, transitions
        self.lease_type, self.queue = lease_type, scheduler.dispatch
        self.records, self.ready, self.running = view.records, view.ready, view.running

    def take(self, worker, kinds, seconds):
        """Lease the first task, if it is small, and no rule, need or deadline bears on it."""
        now = self.sync()
        if now < self.scheduler.unrestricted_from or worker.over_quota:
            return None
        cdef list heads = self.queue.heads_of(kinds)
        if not heads:
            return None
        cdef TaskRecord record = heads[0]
        if record.deadline or record.after or record.payload is None or lane_of(record) is not None:
            return None
        worker.kinds = kinds
        ttl, limit = seconds, INFINITY
        if record.timeout:
            ttl, limit = min(seconds, record.timeout), time.monotonic() + record.timeout
        if not self.start(record, worker, ttl, now):
            return None
        try:
            payload, inputs = decode_value(record.payload)
            task = Task(record.id, record.kind, payload, record.attempt, inputs or {})
        except Exception:
            if (task := self.transitions.load_task(record)) is None:  # Which fails the attempt.
                return None
        lease = self.lease_type(self.transitions, record, task, seconds, limit)
        self.scheduler.started(worker, lease)
        return lease

    cdef bint start(self, TaskRecord record, worker, seconds, now) except -1:
        key = self.open_ + <str>record.name
        if version_of(self.board, key) != record.revision:
            return False
        before = record.attempt, record.started, record.worker, record.version, record.pid
        try:
            record.state, record.attempt, record.started = "running", record.attempt + 1, now
            record.worker, record.version, record.pid = worker.id, worker.version, _identity.pid
            tx, lease = tx_begin(self.board), [record.revision, now + seconds]
            tx_set(tx, self.lease_ + <str>record.name, lease, seconds, True)
            tx_set(tx, key, record.pack(), None, False)
            tx_expect(tx, key, record.revision)
            tx_commit(tx)
        except (Conflict, BoardFull):
            record.attempt, record.started, record.worker, record.version, record.pid = before
            record.state = "ready"
            return False
        except BaseException:
            self.view.close()  # Its record says "running", and the board may not.
            raise
        del self.ready[key]
        self.queue.discard(record)
        return True

    cdef object sync(self):
        """`TaskView.sync`, which is called only if something is left for it to do."""
        view = self.view
        if view._dependents or view._closed or (watch := view._watch) is None:
            return view.sync()
        try:
            is_current = self.apply_changes(watch)
        except BaseException:
            view.close()
            raise
        if not is_current or self.running or view._timers or view._to_settle:
            return view.sync()
        now = view._synced_at = time.time()
        return now

    cdef bint apply_changes(self, watch) except -1:
        """Apply changes up to the first that is not a plain task's. True if none is left."""
        cdef TaskRecord record, old
        cdef tuple change
        changes = watch._changes
        poll_follower(watch._source, CHANGES_AT_ONCE)
        cdef Py_ssize_t count = len(changes)
        for _ in range(count):
            change = <tuple>changes[0]
            key, values = change[0], change[1]
            if not (<str>key).startswith(self.open_):
                return False
            record = None if values is None else unpack(values)
            if record is not None and not self.is_plain(record):
                return False
            if (old := <TaskRecord>self.records.get(key)) is not None and old.group:
                return False
            changes.popleft()
            if old is not None:
                del self.records[key]
                self.running.pop(key, None)
                if self.ready.pop(key, None) is not None:
                    self.queue.discard(old)
            if record is not None:
                record.name, record.revision = (<str>key)[len(self.open_):], change[2]
                self.records[key] = self.ready[key] = record
                self.queue.insert(record)
        return count < CHANGES_AT_ONCE

    cdef bint is_plain(self, TaskRecord record) except -1:
        """Whether it is ready as it stands, and no rule can route it elsewhere."""
        return (
            record.worker is None and record.deadline is None and not (record.after or record.group)
            and record.ready_at == record.submitted and self.scheduler.unrestricted_from != INFINITY
        )


@cython.final
cdef class FastComplete(FastStep):
    cdef object close, observe, is_held, keys, completed_here
    cdef WriteMeter meter

    def __init__(self, store, close, observe, is_held):
        FastStep.__init__(self, store)
        self.close, self.observe, self.is_held, self.keys = close, observe, is_held, store.keys
        self.meter, self.completed_here = store.evictor.meter, store.evictor.completed_here

    def complete(self, TaskRecord record not None, bytes result not None):
        """End a small task that is not journalled and has no dependencies, if its lease stands."""
        if record.durable or record.after or record.payload is None or len(result) > MOST_INLINE:
            return False
        if self.meter.count(1):
            return False
        record.result, record.blob, record.state, record.ended = result, None, "done", time.time()
        record.error = record.exception = record.traceback = None
        try:
            if not self.finish(record):
                return False
        except (Conflict, BoardFull):
            return False
        try:
            self.observe(record, "done")
        except BoardFull:
            pass
        return True

    cdef bint finish(self, TaskRecord record) except -1:
        cdef str name = record.name, done_key = self.done_ + name, lease_key = self.lease_ + name
        tx, shard = tx_begin(self.board), self.shards[_identity.pid % SHARDS]
        ended = tx_get(tx, shard) or 0
        if (lease := tx_get(tx, lease_key)) is None or lease[0] != record.revision:
            return False
        tx_delete(tx, lease_key)
        # To commit a read of an absent key, the board must make an entry for it. So pins and
        # futures are looked for outside the transaction, and `holds` guards against new ones.
        cdef long long holds = version_of(self.board, self.holds)
        if holds and (
            version_of(self.board, self.awaited_ + name)
            or version_of(self.board, self.pins_ + name)
        ):
            self.close(tx, record, name, self.is_held(tx, self.keys, name), shard, ended)
        else:
            record.held = False
            tx_set(tx, done_key, record.pack(), record.keep, False)
            tx_delete(tx, self.open_ + name)
            tx_set(tx, shard, ended + 1, None, False)
            if record.disposable:  # As `spare.offer` does.
                tx_set(tx, self.read_ + name, [done_key], record.keep, False)
                tx_set(tx, CHANGED, None, None, False)
            tx_expect(tx, self.holds, holds)
        attempt = attempt_of(record, "done", record.started, record.ended, None)
        tx_set(tx, self.attempts, attempt, None, False)
        tx_commit(tx)
        if not record.disposable:
            self.completed_here.append((name, 0 if record.held else tx_written(tx, done_key)))
        return True
