# The common case of submit, claim and complete, on a board in shared memory.
#
# Each step either commits just what the general step in src/shoal/tasks would, or writes nothing
# and says so. Its caller then takes the general step, which has every retry, repair and error.
cimport cython
from cpython.ref cimport PyTypeObject
from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint64_t

from shoal.board._core cimport (
    decode_value, offer_changes, step_begin, step_commit, step_delete, step_expect, step_key,
    step_read, step_set, step_set_list, step_written, version_of
)

import time

from shoal.board.spare import CHANGED
from shoal.errors import BoardFull
from shoal.tasks.keys import FORMAT, SHARDS, slug
from shoal.tasks.task import Task


cdef extern from "Python.h":
    """
    #define SHOAL_SET_SLOT(slot, owner, value) Py_TYPE(slot)->tp_descr_set(slot, owner, value)
    #define SHOAL_NEW(cls, no_arguments) (cls)->tp_new(cls, no_arguments, NULL)
    """
    object new_object "SHOAL_NEW"(PyTypeObject *cls, tuple no_arguments)
    int set_slot "SHOAL_SET_SLOT"(object slot, object owner, object value) except -1
    object PyType_GenericAlloc(PyTypeObject *, Py_ssize_t)

cdef tuple TASK_SLOTS = tuple([getattr(Task, name) for name in Task.__slots__])


cdef object make_task(tuple fields):
    """`Task(*fields)`, with every field given, and without running Python."""
    task = PyType_GenericAlloc(<PyTypeObject *>Task, 0)
    cdef Py_ssize_t i
    for i in range(len(fields)):
        set_slot(TASK_SLOTS[i], task, fields[i])
    return task


cdef class LeaseFields:
    """What a Lease holds, so that making one runs no Python."""

    cdef public object task, _transitions, _record, _seconds, _limit, _on_ran

    def __init__(self, transitions, record, task, seconds, limit):
        self._transitions, self._record, self.task = transitions, record, task
        self._seconds, self._limit = seconds, limit


cdef inline int set_record(step, int key, TaskRecord record, ttl) except -1:
    return step_set_list(step, key, fields_of(record), packed_length(record), ttl)


cdef inline int set_key(step, str key, value) except -1:
    return step_set(step, step_key(step, key, ""), value, None, False)


cdef class FastStep:
    cdef object board
    cdef list shards
    cdef str head, bell, attempts, holds, open_, lease_, done_, pins_, awaited_, awaiter_, read_

    def __init__(self, store):
        keys, self.board = store.keys, store.board
        self.head, self.bell, self.attempts = keys.head, keys.bell, keys.attempts
        self.open_, self.lease_, self.done_ = keys.open_, keys.lease_, keys.done_
        self.pins_, self.awaited_, self.awaiter_ = keys.pins_, keys.awaited_, keys.awaiter_
        self.holds, self.shards, self.read_ = keys.holds, keys.ended, keys.read_


@cython.final
cdef class FastSubmit(FastStep):
    """Opens a task that has no blob and no dependencies, unless it is to be journalled."""

    cdef object submitter
    cdef WriteMeter meter
    cdef int64_t max_tasks

    def __init__(self, store, submitter, max_tasks):
        FastStep.__init__(self, store)
        self.submitter, self.meter, self.max_tasks = submitter, store.evictor.meter, max_tasks

    cpdef bint submit(self, TaskRecord record) except -1:
        if self.meter.is_due(1):
            return False
        step, named, durable = step_begin(self.board), record.id, record.durable
        cdef int head_key = step_key(step, self.head, "")
        if (head := self.admit(record, step_read(step, head_key))) is None:
            return False
        cdef str name = slug(named) if named else next(identity["task_ids"])
        cdef int key = step_key(step, self.open_, name)
        if named and (step_read(step, key) or step_read(step, step_key(step, self.done_, name))):
            return True
        record.id, record.durable = named or name, False
        step_set(step, head_key, head, None, False)
        set_key(step, self.bell, None)
        set_record(step, key, record, None)
        if step_commit(step):
            self.meter.count(1)
            return True
        record.id, record.durable = named, durable
        return False

    def open(self, tx, TaskRecord record not None):
        """Do it in the caller's transaction, for a task that has an id and is not durable."""
        if (head := self.admit(record, tx.get(self.head))) is None:
            return False
        cdef str name = slug(record.id), key = self.open_ + name
        if not (key in tx or self.done_ + name in tx):
            tx.set(key, record.pack())
            tx.set(self.head, head)
            tx.set(self.bell, None)
        return True

    cdef list admit(self, TaskRecord record, list head):
        """Give the task its serial, and return the next head. None if it needs the general step."""
        if head is None or record.payload is None or record.after is not None:
            return None
        _, journal, count = head
        cdef int64_t opened = count, ended = self.submitter._ended
        if journal is not None and record.durable or not 0 <= opened - ended < self.max_tasks:
            return None
        record.serial = opened + 1
        return [FORMAT, journal, record.serial]


cdef class SubmitMethod:
    """TaskBus.submit. In Python, passing its options on would take a third of the call."""

    cdef public object keep, disposable, _submitter
    cdef public FastSubmit _fast_submit

    @cython.binding(True)
    def submit(
        self, kind, payload=None, *, id=None, priority=0, reward=1.0, after=(), attempts=3,
        delay=None, timeout=None, deadline=None, needs=None, affinity=None, core=False,
        durable=True, inputs=None, group=None
    ):
        """Accept a task, and return its id. An `id` that is still remembered changes nothing."""
        cdef TaskRecord record = new_record(
            self.keep, kind, payload, id, priority, reward, after, attempts, delay, timeout,
            deadline, needs, affinity, core, durable, inputs, group
        )
        record.disposable = self.disposable
        if self._fast_submit is None or not self._fast_submit.submit(record):
            self._submitter.submit_generally(record)
        return record.id


@cython.final
cdef class FastClaim(FastStep):
    """Call it under the claimer's lock. The scheduler's dispatch is a plain Fifo."""

    cdef object view, scheduler, transitions, started, watch, follower
    cdef type lease_type
    cdef ReadyQueue queue
    cdef dict records, ready, running, dependents, to_settle
    cdef list timers
    cdef double unrestricted_from

    def __init__(self, store, view, scheduler, transitions, lease_type):
        FastStep.__init__(self, store)
        self.view, self.scheduler, self.transitions = view, scheduler, transitions
        self.lease_type, self.queue = lease_type, scheduler.dispatch
        self.started = scheduler.started if scheduler.counts_running else None
        self.records, self.ready, self.running = view.records, view.ready, view.running
        self.dependents, self.to_settle = view._dependents, view._to_settle
        self.timers = view._timers

    def take(self, worker, kinds, seconds):
        """Lease the first task, if it is small, and no rule, need or deadline bears on it."""
        now = self.sync()
        if <double>now < self.unrestricted_from or worker.over_quota:
            return None
        cdef TaskRecord record = self.queue.first_of(kinds)
        if record is None or record.deadline or record.after or record.payload is None:
            return None
        if lane_of(record) is not None:
            return None
        worker.kinds = kinds
        ttl, limit = seconds, INFINITY
        if record.timeout:
            ttl, limit = min(seconds, record.timeout), time.monotonic() + record.timeout
        if not self.start(record, worker, ttl, now):
            return None
        try:
            payload, inputs = decode_value(record.payload)
            task = make_task((record.id, record.kind, payload, record.attempt, inputs or {}, None))
        except Exception:
            if (task := self.transitions.load_task(record)) is None:  # Which fails the attempt.
                return None
        cdef LeaseFields lease = new_object(<PyTypeObject *>self.lease_type, ())
        lease._transitions, lease._record, lease.task = self.transitions, record, task
        lease._seconds, lease._limit = seconds, limit
        if self.started is not None:
            self.started(worker, lease)
        return lease

    cdef bint start(self, TaskRecord record, worker, seconds, now) except -1:
        step = step_begin(self.board)
        cdef int lease_key = step_key(step, self.lease_, record.name)
        cdef int key = step_key(step, self.open_, record.name)
        before = record.attempt, record.started, record.worker, record.version, record.pid
        try:
            record.state, record.attempt, record.started = "running", record.attempt + 1, now
            record.worker, record.version, record.pid = worker.id, worker.version, identity["pid"]
            step_set(step, lease_key, [record.revision, now + seconds], seconds, True)
            step_expect(step, key, record.revision)
            set_record(step, key, record, None)
            if not step_commit(step):
                record.attempt, record.started, record.worker, record.version, record.pid = before
                record.state = "ready"
                return False
        except BaseException:
            self.view.close()  # Its record says "running", and the board may not.
            raise
        del self.ready[self.open_ + <str>record.name]
        self.queue.discard(record)
        return True

    cdef object sync(self):
        """`TaskView.sync`, which is called only if something is left for it to do."""
        self.unrestricted_from = self.scheduler.unrestricted_from
        if not self.dependents and (watch := self.view._watch) is not None:
            if watch is not self.watch:
                self.watch, self.follower = watch, watch._source
            try:
                is_current = offer_changes(self.follower, apply_change, self)
            except BaseException:
                self.view.close()
                raise
            if is_current and not (self.running or self.timers or self.to_settle):
                return clock["time"]()
        now = self.view.sync()
        self.unrestricted_from = self.scheduler.unrestricted_from
        return now

    cdef bint apply(self, str key, list values, uint64_t version) except -1:
        """Apply a change to the view, if it is a plain task's."""
        if not key.startswith(self.open_):
            return False
        cdef TaskRecord record = None if values is None else unpack(values)
        if record is not None and not self.is_plain(record):
            return False
        cdef TaskRecord old = self.records.get(key)
        if old is not None:
            if old.group:
                return False
            del self.records[key]
            if self.running:
                self.running.pop(key, None)
            if self.ready and self.ready.pop(key, None) is not None:
                self.queue.discard(old)
        if record is not None:
            record.name, record.revision = key[len(self.open_):], version
            self.records[key] = self.ready[key] = record
            self.queue.insert(record)
        return True

    cdef bint is_plain(self, TaskRecord record) except -1:
        """Whether it is ready as it stands, and no rule can route it elsewhere."""
        return (
            record.worker is None and record.deadline is None and not (record.after or record.group)
            and record.ready_at == record.submitted and self.unrestricted_from != INFINITY
        )


cdef bint apply_change(claim, str key, value, uint64_t version) except -1:
    return (value is None or type(value) is list) and (<FastClaim>claim).apply(key, value, version)


@cython.final
cdef class FastComplete(FastStep):
    cdef object make_room, note_completed
    cdef WriteMeter meter
    cdef SuccessTotals successes

    def __init__(self, store, successes):
        FastStep.__init__(self, store)
        self.meter, self.make_room = store.evictor.meter, store.evictor.make_room
        self.note_completed, self.successes = store.evictor.completed_here.append, successes

    def complete(self, TaskRecord record not None, bytes result not None):
        """End a small task that is not journalled and has no dependencies, if its lease stands."""
        if record.durable or record.after or record.payload is None or len(result) > MOST_INLINE:
            return False
        record.result, record.blob, record.state = result, None, "done"
        record.error = record.exception = record.traceback = None
        record.ended = clock["time"]()
        if self.meter.count(1):
            try:
                self.make_room(0, 0, False)
            except BoardFull:
                return False
        if not self.finish(record):
            return False
        try:
            self.successes.add(record)
        except BoardFull:
            pass
        return True

    cdef bint finish(self, TaskRecord record) except -1:
        cdef str name = record.name
        step = step_begin(self.board)
        cdef int done_key = step_key(step, self.done_, name)
        cdef int lease_key = step_key(step, self.lease_, name)
        if (lease := step_read(step, lease_key)) is None or lease[0] != record.revision:
            return False
        if (held := self.is_held(step, name)) is None:
            return False
        record.held, ttl = held, None if held else record.keep
        step_delete(step, lease_key)
        step_delete(step, step_key(step, self.open_, name))
        set_record(step, done_key, record, ttl)
        if record.disposable:  # As `retain` marks it read.
            spare = None if held else [self.done_ + name]
            step_set(step, step_key(step, self.read_, name), spare, ttl, False)
            if not held:
                set_key(step, CHANGED, None)
        set_key(step, self.attempts, attempt_of(record, "done", record.started, record.ended, None))
        cdef int shard = step_key(step, self.shards[<long>identity["pid"] % <long>SHARDS], "")
        step_set(step, shard, (step_read(step, shard) or 0) + 1, None, False)
        if not step_commit(step):
            return False
        if not record.disposable:
            self.note_completed((name, 0 if held else step_written(step, done_key)))
        return True

    cdef object is_held(self, step, str name):
        """None if that takes the general step to say. If a dependent holds it, ring the bell.

        To commit a read of an absent key, the board must make an entry for it. So pins and futures
        are first looked for outside the step, and `holds` guards against new ones.
        """
        cdef int64_t holds = version_of(self.board, self.holds, "")
        if not holds or not (
            version_of(self.board, self.awaited_, name) or version_of(self.board, self.pins_, name)
        ):
            step_expect(step, step_key(step, self.holds, ""), holds)
            return False
        if step_read(step, step_key(step, self.pins_, name)) is not None:
            set_key(step, self.bell, None)
            return True
        for awaiter in step_read(step, step_key(step, self.awaited_, name)) or ():
            if version_of(self.board, self.awaiter_, awaiter):
                return True
        return None
