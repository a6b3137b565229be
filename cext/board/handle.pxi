# The operations on one key, with no Python frame between the caller and C.
cimport cython
cimport native as c
from cpython.exc cimport PyErr_CheckSignals
from cpython.ref cimport PyObject, PyTypeObject
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t

import random
import time
from numbers import Real

from shoal.board import _owners
from shoal.board.spare import make_way
from shoal.errors import BoardClosed, Conflict


cdef extern from "Python.h":
    """
    #define SHOAL_METHOD_OF(descriptor) (((PyMethodDescrObject *)(descriptor))->d_method)
    """
    enum:
        METH_FASTCALL, METH_KEYWORDS
    ctypedef PyObject *(*PyCFunction)(PyObject *, PyObject *) noexcept
    ctypedef struct PyMethodDef:
        PyCFunction ml_meth
        int ml_flags
    object PyDescr_NewMethod(PyTypeObject *, PyMethodDef *)
    PyMethodDef *method_of "SHOAL_METHOD_OF"(object)


cdef struct Attempt:
    c.obstacle obstacle
    int64_t timeout_ns
    int64_t deadline_ns  # 0 until the first wait, so that an open road never reads the clock.


cdef dict lock_owning_tasks = _owners.by_task


cdef inline int begin(Attempt *attempt, int64_t timeout_ns) except -1:
    attempt.obstacle.task = _owners.current() if lock_owning_tasks else 0
    attempt.obstacle.word = attempt.obstacle.queued = NULL
    attempt.obstacle.key.text = NULL
    attempt.timeout_ns, attempt.deadline_ns = timeout_ns, 0
    return 0


cdef inline uint8_t keep_of(bint keep_ttl) noexcept:
    return c.KEEP_DEADLINE | c.KEEP_OWNER if keep_ttl else 0


cdef inline object added(key, value, by):
    if (type(value) is int or type(value) is float) and (type(by) is int or type(by) is float):
        return value + by
    return add(key, value, by)


def add(key, value, by):
    """What `incr` writes."""
    for number, role in (value, "holds"), (by, "cannot be increased by"):
        if isinstance(number, bool) or not isinstance(number, Real):
            raise TypeError(f"{key!r} {role} a {type(number).__name__}: incr needs a number")
    return value + by


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Block:
    """Memory for a large value. It goes back to the heap unless a write takes it over."""

    cdef Attachment attachment
    cdef c.participant holder
    cdef c.heap_ref ref

    cdef bint is_ours(self) noexcept:
        """False in a forked child, for whom it is still the parent's."""
        return self.attachment.board.self == self.holder

    def __dealloc__(self):
        if self.ref and self.is_ours():
            c.heap_retire(&self.attachment.board, self.ref)


cdef class Handle:
    cdef Attachment attachment  # None once closed. Each call keeps a reference of its own.
    cdef int64_t timeout_ns
    cdef uint64_t bells  # Those that its threads have slept on.

    def __init__(self, Attachment attachment not None, timeout):
        self.timeout_ns = timeout_ns_of(timeout)
        self.attachment = attachment

    @cython.final
    cdef inline Attachment attached(self):
        if self.attachment is None:
            raise BoardClosed("the board was closed: open it again with Blackboard(name)")
        return self.attachment

    @property
    def _attachment(self):
        return self.attached()

    def _detach(self):
        cdef Attachment attachment = self.attachment
        cdef int bell
        self.attachment = None
        for bell in range(c.BELLS):
            if attachment is not None and self.bells >> bell & 1:
                c.bell_ring(&attachment.board, bell)

    @cython.final
    cdef int overcome(self, Attachment attachment, c.status status, Attempt *attempt) except -1:
        """Do what lets a failed call be tried again, or raise."""
        cdef int64_t now = c.monotonic_ns()
        if attempt.deadline_ns == 0:
            attempt.deadline_ns = now + attempt.timeout_ns
        try:
            if status == c.BOARD_STALE:
                attachment.read_contracts()
                return 0
            if status == c.BOARD_BUSY and (owner := c.obstacle_owner(&attempt.obstacle)):
                is_ours = attempt.obstacle.holder == attachment.board.self
                _owners.before_blocking(blocked_key(&attempt.obstacle), owner if is_ours else 0)
            if status == c.BOARD_NO_KEYS and make_way(self, "keys"):
                return 0
            if status == c.BOARD_NO_MEMORY or status == c.BOARD_NO_TMPFS:
                lacking = "memory" if status == c.BOARD_NO_MEMORY else "tmpfs"
                size = attempt.obstacle.needed
                if size < attachment.size and make_way(self, lacking, size):
                    return 0
            if status != c.BOARD_BUSY or now >= attempt.deadline_ns:
                fail(attachment, status, &attempt.obstacle)
            with nogil:
                c.board_await(
                    &attachment.board, &attempt.obstacle, min(attempt.deadline_ns - now, PROBE_NS)
                )
            PyErr_CheckSignals()
            self.attached()
        except BaseException:
            c.board_give_up(&attachment.board, &attempt.obstacle)
            raise
        return 0

    @cython.final
    cdef int sleep(self, Attachment attachment, uint32_t bell, uint32_t ticket,
                   int64_t timeout_ns) except -1:
        self.bells |= <uint64_t>1 << bell
        with nogil:
            c.bell_sleep(&attachment.board, bell, ticket, timeout_ns)
        return PyErr_CheckSignals()

    @cython.final
    cdef Block allocate(self, Attachment attachment, c.key key, uint32_t length):
        cdef Block block = Block.__new__(Block)
        cdef c.heap_ref ref = 0
        cdef c.status status
        cdef Attempt attempt
        begin(&attempt, self.timeout_ns)
        attempt.obstacle.key = key
        while status := c.board_allocate(&attachment.board, length, &ref, &attempt.obstacle):
            self.overcome(attachment, status, &attempt)
        block.attachment, block.holder, block.ref = attachment, attachment.board.self, ref
        return block

    @cython.final
    cdef inline Block load(self, Attachment attachment, c.op *op, Wire wire):
        """Point the op at the value. A large one is copied in now, before any latch is taken."""
        cdef Block block = None
        if wire.length() > c.BUFFER_MAX:
            block = self.allocate(attachment, op.key, wire.length())
            wire.copy_to(c.board_payload(&attachment.board, block.ref))
        op.action, op.data, op.length = c.ACTION_SET, wire.data, wire.length()
        op.block = 0 if block is None else block.ref
        return block

    @cython.final
    cdef inline int64_t apply(self, Attachment attachment, c.op *op, value, Block block) except -1:
        """Returns the version written, or 0 if the expected one was not there."""
        cdef c.status status
        cdef Attempt attempt
        begin(&attempt, self.timeout_ns)
        if op.ephemeral:
            residents.add(attachment)
        op.type = 0
        while True:
            if attachment.typed and op.type == 0:
                op.type = attachment.tag_of(value)
            status = c.board_write(&attachment.board, op, &attachment.contracts, &attempt.obstacle)
            if status == c.BOARD_OK or status == c.BOARD_CONFLICT:
                break
            self.overcome(attachment, status, &attempt)
        if attempt.obstacle.queued != NULL:
            c.board_give_up(&attachment.board, &attempt.obstacle)
        if op.written and block is not None:
            block.ref = 0
        return op.written

    @cython.final
    cdef inline int64_t write(self, Attachment attachment, c.key key, value, uint64_t expected, ttl,
                              bint ephemeral, bint keep_ttl) except -1:
        cdef c.op op
        op.keep = keep_of(keep_ttl)
        op.key, op.expected, op.ttl_ns, op.ephemeral = key, expected, ttl_ns_of(ttl), ephemeral
        cdef Wire wire = wire_of(value)
        return self.apply(attachment, &op, value, self.load(attachment, &op, wire))

    def get(self, key, default=None, *, type=None):
        """The key's value, or `default`. It never waits, and an array is a read-only view."""
        cdef Attachment attachment = self.attached()
        cdef c.reading reading
        if attachment.look_up(key, &reading):
            value = attachment.value_of(&reading)
            return value if type is None else as_type(value, type, key)
        return default

    def read(self, key, *, type=None):
        """The key's Entry, or None."""
        cdef Attachment attachment = self.attached()
        cdef c.reading reading
        if attachment.look_up(key, &reading):
            return entry_as_type(attachment.entry_of(key, &reading), type)

    def version(self, key):
        """The key's version, or 0 if it is absent."""
        cdef Attachment attachment = self.attached()
        return attachment.version_of(attachment.key_of(key))

    def set(self, key, value, ttl=None, bint ephemeral=False, bint keep_ttl=False):
        """Write the key, and return its new version. With `keep_ttl`, a key that is present ends
        when it would have, and `ttl` is for one that is not."""
        cdef Attachment attachment = self.attached()
        return self.write(
            attachment, attachment.key_of(key), value, c.ANY_VERSION, ttl, ephemeral, keep_ttl
        )

    def set_if_version(self, key, value, int64_t version, ttl=None, bint ephemeral=False,
                       bint keep_ttl=False):
        """Write the key if it has that version (0: is absent). Returns the new version, or 0."""
        cdef Attachment attachment = self.attached()
        if version < 0:
            raise ValueError(f"a version is 0 or more, not {version}")
        return self.write(
            attachment, attachment.key_of(key), value, version, ttl, ephemeral, keep_ttl
        )

    def incr(self, key, by=1, ttl=None):
        """Add to the key's number, atomically, and return the sum. An absent key counts as 0, and
        gets `ttl`. One that is present keeps its own."""
        cdef Attachment attachment = self.attached()
        cdef c.key text = attachment.key_of(key)
        cdef c.reading reading
        cdef uint64_t version
        while True:
            if attachment.look_up(key, &reading):
                version, total = reading.version, added(key, attachment.value_of(&reading), by)
            else:
                version, total = 0, added(key, 0, by)
            if self.write(attachment, text, total, version, ttl, False, True):
                return total

    def ttl(self, key):
        """The seconds that the key has left; None if it does not expire, or is absent."""
        cdef Attachment attachment = self.attached()
        cdef int64_t now = c.monotonic_ns()
        cdef c.reading reading
        cdef c.op op
        op.key = attachment.key_of(key)
        if attachment.found(c.txn_stamp(&attachment.board, &op, NULL, False, &reading)):
            return seconds_left(reading.cell.deadline_ns, now)

    def _write_contracts(self, declared, uint64_t version):
        return self.write(self.attached(), c.key(NULL, 0, 0), declared, version, None, False, False)

    def delete(self, key):
        """Remove the key, and return whether it was there."""
        cdef Attachment attachment = self.attached()
        cdef c.op op
        op.key, op.action, op.expected = attachment.key_of(key), c.ACTION_DELETE, c.ANY_VERSION
        op.ephemeral, op.keep = False, 0
        return self.apply(attachment, &op, None, None) != 0

    def wait(self, key, int64_t after=0, timeout=None, spin=0.0, *, type=None):
        """The key's Entry, once its version is above `after`. It spins for `spin` seconds first."""
        cdef Attachment attachment = self.attached()
        cdef c.board *board = &attachment.board
        cdef c.key wanted = attachment.key_of(key)
        cdef uint16_t channel = c.key_channel(wanted)
        cdef uint32_t bell = c.bell_of_thread(board), ticket = 0
        cdef int64_t now = c.monotonic_ns(), deadline = now + timeout_ns_of(timeout)
        cdef int64_t spin_until = min(deadline, now + timeout_ns_of(spin))
        cdef uint64_t seen = max(after, 0)
        cdef bint armed = False
        cdef c.reading reading
        cdef c.key_ref ref
        while True:
            ref = c.board_find(board, wanted)
            if ref.index != c.NO_ENTRY and c.board_version(board, ref.index) > seen:
                status = c.board_read(board, ref, NULL, True, &reading)
                if attachment.found(status):
                    return entry_as_type(attachment.entry_of(key, &reading), type)
                if status == c.BOARD_ABSENT:
                    seen = max(seen, reading.version)  # A tombstone is no reason to stop spinning.
            if now >= deadline:
                timeout = seconds_in(timeout)
                raise TimeoutError(f"{key!r} did not pass version {after} in {timeout} s")
            if now < spin_until:
                with nogil:
                    armed = c.board_spin(board, wanted, seen, min(spin_until - now, MILLISECOND))
                if armed:
                    armed = False
                    continue
                PyErr_CheckSignals()
            elif armed:
                self.sleep(attachment, bell, ticket, min(deadline - now, SLICE_NS))
                armed = False
            else:
                ticket, armed = c.bell_arm(board, bell, &channel, 1), True
                continue
            self.attached()
            now = c.monotonic_ns()

    def history(self, key, int64_t after=0, *, type=None):
        """The Entries still held of this life of the key, above version `after`, oldest first."""
        cdef Attachment attachment = self.attached()
        cdef c.board *board = &attachment.board
        cdef c.reading reading
        cdef c.op op
        cdef list entries = []
        cdef uint64_t version, oldest
        op.key = attachment.key_of(key)
        while not entries and c.txn_stamp(board, &op, NULL, False, &reading) == c.BOARD_OK:
            oldest = max(reading.cell.born, <uint64_t>max(after, 0) + 1)
            if op.expected < oldest:
                break
            # Newest first, so that a writer can only shorten the list and never leave a gap in it.
            for version in range(op.expected, oldest - 1, -1):
                if not attachment.found(c.board_read_version(board, op.ref, version, &reading)):
                    break
                entries.append(entry_as_type(attachment.entry_of(key, &reading), type))
        return entries[::-1]

    def nearest(self, key, double time, *, type=None):
        """The Entry in the key's history that is closest to a Unix time; None if it is absent."""
        return entry_as_type(nearest_entry(self.attached(), key, time), type)

    def keys(self, pattern="*"):
        """The present keys that match a glob, sorted."""
        return sorted(keys_matching(self.attached(), (pattern,), True))

    def read_many(self, keys):
        """The Entries of those keys that are present, as of one instant."""
        return {op.key: op.entry() for op in read_at_once(self, keys)}

    def _dump(self, patterns):
        return dump(self, tuple(patterns))

    def transaction(self):
        """A context in which reads and writes are one atomic step, or raise Conflict."""
        return open_transaction(self)

    def transact(self, function):
        """Run function(tx) in a transaction until it does not conflict, and return its result."""
        cdef Transaction transaction
        cdef int64_t deadline = 0
        cdef double pause = 1e-6
        while True:
            transaction = open_transaction(self)
            try:
                result = function(transaction)
                transaction.commit()
                return result
            except Conflict as conflict:
                deadline = deadline or c.monotonic_ns() + self.timeout_ns
                if c.monotonic_ns() > deadline:
                    raise TimeoutError(f"the transaction kept conflicting: {conflict}") from None
            finally:
                transaction.end()
            pause = min(2 * pause, 1e-3)
            if pause > 1e-5:
                time.sleep(pause * random.random())

    def read_lock(self, key, timeout=None):
        """A context that keeps other threads from writing the key."""
        return make_lock(self, key, c.HOLD_READ, timeout)

    def write_lock(self, key, timeout=None):
        """A context that keeps other threads from writing or locking the key."""
        return make_lock(self, key, c.HOLD_WRITE, timeout)

    def _claim(self, key, mode, uint32_t task):
        return make_claim(self, key, c.HOLD_READ if mode == "read" else c.HOLD_WRITE, task)

    def loan(self, key, shape, dtype="float64", ttl=None, bint ephemeral=False, *, wrap=None):
        """A context that lends an array in the board's memory, and publishes it on a clean exit.

        With `wrap`, it publishes what wrap(array) then returns: the array with its metadata."""
        return make_loan(self, key, shape, dtype, ttl, ephemeral, wrap)

    def _lend(self, key, shape, dtype, wrap, deliver):
        cdef Loan loan = make_loan(self, key, shape, dtype, None, False, wrap)
        loan.deliver = deliver
        return loan

    def stats(self, keys=True):
        """Memory, participants, and the figures of all keys (a scan), of none, or of some."""
        return stats_of(self.attached(), keys)

    def check(self):
        """The board's structural faults and leaks: an empty list when it is sound."""
        return find_faults(self)


ctypedef object (*FastMethod)(Handle, PyObject **, Py_ssize_t, PyObject *)
cdef FastMethod get_with_options


cdef object get_first(Handle handle, PyObject **arguments, Py_ssize_t count, PyObject *keywords):
    """Stands before Handle.get, since unpacking its arguments takes a tenth of a plain call."""
    if count != 1 or keywords != NULL:
        return get_with_options(handle, arguments, count, keywords)
    cdef Attachment attachment = handle.attached()
    cdef c.reading reading
    if attachment.look_up(<object>arguments[0], &reading):
        return attachment.value_of(&reading)


cdef PyMethodDef *get_method = method_of(vars(Handle)["get"])
if get_method.ml_flags == METH_FASTCALL | METH_KEYWORDS:
    get_with_options = <FastMethod><void *>get_method.ml_meth
    get_method.ml_meth = <PyCFunction><void *>get_first


def adopt_methods(cls):
    """Make Handle's methods a subclass's own. The interpreter calls a C method directly only on an
    object of exactly the method's class."""
    if not issubclass(cls, Handle):
        raise TypeError(f"{cls} is no Handle")
    for name, method in vars(Handle).items():
        if type(method) is type(dict.get) and getattr(cls, name) is method:
            setattr(cls, name, PyDescr_NewMethod(<PyTypeObject *>cls, method_of(method)))
    return cls
