# The record of a task, and how one is made from the arguments of `submit`.
cimport cython
from cpython.list cimport PyList_GET_ITEM, PyList_New, PyList_SET_ITEM
from cpython.ref cimport Py_INCREF, Py_XDECREF, Py_XINCREF, PyObject

from shoal.board._core cimport encode_value

import time
from hashlib import blake2b

from shoal.tasks import _identity
from shoal.tasks._validation import (
    LARGEST, LONGEST_ID, LONGEST_KIND, amounts, duration, number, text
)
from shoal.tasks.task import InvalidTask

cdef enum:
    MOST_INLINE = 1024  # the largest payload or result that is kept in the record
    STORED_FIELDS = 37
    FIELDS = 41

INLINE_BYTES = MOST_INLINE
MOST_DEPENDENCIES = 10_000

# A module's dict is quicker than its attributes, and still shows a new pid or a virtual clock.
cdef dict identity = vars(_identity), clock = vars(time)


def digest(result):
    return blake2b(result, digest_size=16).digest()


@cython.final
@cython.no_gc
@cython.freelist(16)
@cython.dataclasses.dataclass(eq=False)
cdef class TaskRecord:
    """All that is known of one task. Times are Unix times, and _core.pyi has the types.

    It is stored as a list in this order, so a change of fields is a new format, both
    of the bus and of the journal. Every field is an object, so that they can be taken as an array.
    """

    id: object
    kind: object
    priority: object = 0.0
    reward: object = 1.0
    affinity: object = None
    needs: object = None
    core: object = False
    ready_at: object = 0.0
    deadline: object = None
    timeout: object = None
    attempts: object = 3
    after: object = None
    durable: object = False
    keep: object = 3600.0
    submitted: object = 0.0
    submitter: object = 0
    payload: object = None  # encoded [payload, inputs]; None when too large to be inline
    only: object = None  # the one worker that may take it, in a trial
    serial: object = 0  # its place in the order of submission
    state: object = "ready"  # "ready" (which may yet have to wait), "running", or one of ENDINGS
    attempt: object = 0
    refused: object = None  # when, by worker name; a permanent failure is refused by EVERY_WORKER
    worker: object = None
    version: object = None
    pid: object = None
    started: object = None
    ended: object = None
    cpu: object = None
    error: object = None
    result: object = None  # encoded; None when too large to be inline
    blob_digest: object = None  # of a result that is not inline
    held: object = False  # it has ended, and was stored with no TTL
    disposable: object = False  # nobody is going to read its result
    exception: object = None  # the type of what its last attempt raised
    traceback: object = None
    # Once its handler has returned futures: how many of `after` it was submitted with, the
    # encoded tree of its result, and a third item if its children's failures count as results.
    # The rest of `after` are the tasks in that tree.
    gather: object = None
    group: object = None  # it starts only once the earlier tasks of this group have ended

    # These are not stored.
    name: object = ""  # the slug of its id, where it has been worked out
    revision: object = 0  # the version of the board key that this was read from
    canary: object = False  # it was drawn for its kind's canary
    blob: object = None  # the large payload or result, on its way to a key of its own

    cpdef list pack(self):
        """The stored fields, less those at the end that have been left at their defaults."""
        cdef PyObject **fields = fields_of(self)
        cdef Py_ssize_t i, count = packed_length(self)
        values = PyList_New(count)
        for i in range(count):
            Py_INCREF(<object>fields[i])
            PyList_SET_ITEM(values, i, <object>fields[i])
        return values

    @property
    def expires(self):
        """When a finished task's `keep` ends."""
        return (self.ended or 0.0) + self.keep

    @property
    def children(self):
        """The tasks whose futures its handler returned."""
        return self.after[self.gather[0]:] if self.gather and self.after else ()

    def discard_gather(self):
        """Have its handler run again."""
        if self.gather:
            self.after, self.gather = (self.after or ())[:self.gather[0]] or None, None

    @property
    def digest(self):
        """The hash of its result."""
        return self.blob_digest if self.result is None else digest(self.result)

    @property
    def lapsed(self):
        """For a ready task: whether its last attempt ended because its worker lost the lease.

        Apart from a refusal, only a lapse puts a task back without moving `ready_at` forward.
        """
        if self.worker is None or self.refused:
            return False
        return self.ready_at <= max(self.started or 0.0, self.submitted)

    @property
    def spilled(self):
        """Whether a blob goes with it: the result once it is done, and until then the payload."""
        return (self.result if self.state == "done" else self.payload) is None


cdef Py_ssize_t FIELDS_AT = TaskRecord.__basicsize__ - FIELDS * sizeof(PyObject *)
cdef TaskRecord DEFAULTS = TaskRecord("", "")


cdef inline PyObject **fields_of(TaskRecord record) noexcept:
    return <PyObject **>(<char *><void *>record + FIELDS_AT)


cdef inline Py_ssize_t packed_length(TaskRecord record) noexcept:
    cdef PyObject **fields = fields_of(record)
    cdef PyObject **defaults = fields_of(DEFAULTS)
    cdef Py_ssize_t count = STORED_FIELDS
    while count > 2 and fields[count - 1] == defaults[count - 1]:
        count -= 1
    return count


cdef TaskRecord unpack(list values):
    """`TaskRecord(*values)`, without the cost of passing so many arguments."""
    cdef TaskRecord record = TaskRecord.__new__(TaskRecord)
    cdef PyObject **fields = fields_of(record)
    cdef PyObject **defaults = fields_of(DEFAULTS)
    cdef PyObject *value
    cdef Py_ssize_t i, given = len(values)
    for i in range(FIELDS):
        value = PyList_GET_ITEM(values, i) if i < given else defaults[i]
        if value != fields[i]:
            Py_XINCREF(value)
            Py_XDECREF(fields[i])
            fields[i] = value
    return record


cpdef list attempt_of(TaskRecord t, outcome, started, finished, error):
    """An Attempt, as it is stored."""
    worker, pid = (t.worker, t.pid) if started else (None, None)
    return [
        t.id, t.kind, t.attempt, outcome, t.state, worker, pid, t.submitted, started, finished,
        error, t.reward,
    ]


@cython.binding(True)
cpdef TaskRecord new_record(
    keep, kind, payload=None, id=None, priority=0, reward=1.0, after=(), attempts=3, delay=None,
    timeout=None, deadline=None, needs=None, affinity=None, core=False, durable=True, inputs=None,
    group=None
):
    """Check the arguments of `submit`. A task with no id gets "" here, and an id when submitted."""
    if type(attempts) is not int or not 1 <= attempts < LARGEST:
        raise InvalidTask(f"attempts must be a whole number, 1 or more, not {attempts!r}")
    cdef bytes encoded = encode_value([payload, dict(inputs) if inputs else None])
    now = clock["time"]()
    if id is not None and not (type(id) is str and 0 < len(id) < 64):  # the usual id needs no call
        id = text("id", id, LONGEST_ID)
    if not (type(kind) is str and 0 < len(kind) < 64):
        kind = text("kind", kind, LONGEST_KIND)
    cdef TaskRecord record = unpack([id or "", kind])
    if priority != 0:
        record.priority = number("priority", priority, -LARGEST)
    if reward != 1:
        record.reward = number("reward", reward)
    if affinity is not None:
        record.affinity = text("affinity", affinity, LONGEST_ID)
    if needs:
        record.needs = amounts("needs", needs)
    record.ready_at = now if delay is None else now + duration("delay", delay, number)
    if deadline is not None:
        record.deadline = number("deadline", deadline)
    if timeout is not None:
        record.timeout = duration("timeout", timeout)
    if after:
        record.after = dependencies(after)
    if group is not None:
        record.group = text("group", group, LONGEST_ID)
    record.core, record.durable, record.attempts = bool(core), bool(durable), attempts
    record.keep, record.submitted, record.submitter = keep, now, identity["pid"]
    if len(encoded) <= MOST_INLINE:
        record.payload = encoded
    else:
        record.blob = encoded
    return record


cdef list dependencies(after):
    ids = [after] if isinstance(after, str) else after
    unique = list(dict.fromkeys([text("each id in after", each, LONGEST_ID) for each in ids]))
    if len(unique) > MOST_DEPENDENCIES:
        raise InvalidTask(f"a task may come after {MOST_DEPENDENCIES:,} others at most")
    return unique or None
