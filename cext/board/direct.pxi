# What src/shoal/board/_core.pxd offers to other compiled modules. `board` is a Blackboard.
#
# A Step is a small transaction that makes no Python object for a key or a write. It is tried once,
# and never waits or frees room: if it does not commit, its caller uses a Transaction instead. Its
# reads are checked only by the commit, so until then they need not be of one instant.
cimport cython
cimport native as c
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

cdef enum:
    STEP_KEYS = 8
    STEP_BYTES = 240  # Twice this is the most that Python's own allocator gives.


@cython.final
@cython.no_gc
@cython.freelist(2)
cdef class Step:
    cdef Attachment attachment
    cdef Wire wire  # The values, end to end.
    cdef int count
    cdef c.op[STEP_KEYS] ops
    cdef size_t[STEP_KEYS] offsets
    cdef char[STEP_KEYS][c.KEY_MAX] texts

    cdef inline int begin_value(self, int key) except -1:
        c.board_prefetch_key(&self.attachment.board, self.ops[key].key)
        self.wire.extend(-self.wire.used & 15)  # An array in it is aligned from the wire's start.
        self.offsets[key] = self.wire.used
        return 0

    cdef inline int end_value(self, int key, ttl) except -1:
        cdef c.op *op = &self.ops[key]
        op.action, op.ttl_ns = c.ACTION_SET, ttl_ns_of(ttl)
        op.length = self.wire.used - self.offsets[key]
        return 0


cdef inline c.key join_key(Attachment attachment, char *text, str prefix, str name) except *:
    cdef Py_ssize_t first, second
    cdef const char *start = utf8_of(prefix, &first)
    cdef const char *end = utf8_of(name, &second)
    if first + second > c.KEY_MAX:
        refuse_key(prefix + name, first + second)
    memcpy(text, start, first)
    if second:
        memcpy(text + first, end, second)
    return c.board_key(&attachment.board, text, first + second)


cdef int64_t version_of(board, str prefix, str name) except -1:
    cdef Attachment attachment = (<Handle?>board).attached()
    cdef char[c.KEY_MAX] text
    return attachment.version_of(join_key(attachment, text, prefix, name))


cdef bint offer_changes(follower, ChangeTaker taker, context) except -1:
    """Poll, offering each change until one is refused. That and the rest are queued as usual.
    Returns whether the queue is empty. Keys that have ended are forgotten meanwhile, so if one
    comes back, its end is told again first."""
    cdef Follower source = <Follower?>follower
    source.taker, source.taker_context = taker, <void *>context
    try:
        source.read_feed(1)
    finally:
        source.taker = NULL
    return not len(source.changes)


cdef bint delete_at_version(tx, str key, uint64_t version) except -1:
    """Have a transaction delete a key, if that has the version. This is cheaper than reading it,
    unless the transaction goes on to read others."""
    cdef Transaction transaction = <Transaction?>tx
    cdef Op op = transaction.touch(key)
    cdef c.reading reading
    c.txn_stamp(&transaction.attachment.board, &op.op, NULL, False, &reading)
    if op.op.expected != version:
        op.op.expected = c.ANY_VERSION
        return False
    transaction.remove(key)
    return True


cdef object step_begin(board):
    cdef Step step = Step.__new__(Step)
    step.attachment, step.wire = (<Handle?>board).attached(), Wire.__new__(Wire)
    step.wire.grow(STEP_BYTES)
    return step


cdef int step_key(step, str prefix, str name) except -1:
    """Add a key that the step does not have yet. Returns its number, for the calls below."""
    cdef Step self = <Step?>step
    if self.count == STEP_KEYS:
        raise OverflowError(f"a step has {STEP_KEYS} keys at most")
    cdef c.op *op = &self.ops[self.count]
    op.key = join_key(self.attachment, self.texts[self.count], prefix, name)
    op.expected = c.ANY_VERSION
    c.board_prefetch_bucket(&self.attachment.board, op.key)
    self.count += 1
    return self.count - 1


cdef object step_read(step, int key):
    """The value, or None. The step then commits only if the key is still as it was."""
    cdef Step self = <Step>step
    cdef c.reading reading
    cdef c.status status = c.txn_stamp(&self.attachment.board, &self.ops[key], NULL, True, &reading)
    return self.attachment.value_of(&reading) if self.attachment.found(status) else None


cdef int step_expect(step, int key, uint64_t version) except -1:
    (<Step>step).ops[key].expected = version
    return 0


cdef int step_set(step, int key, value, ttl, bint ephemeral) except -1:
    cdef Step self = <Step>step
    self.begin_value(key)
    self.wire.put_value(value, 0)
    if ephemeral:
        self.ops[key].ephemeral = True
        (<set>residents).add(self.attachment)
    return self.end_value(key, ttl)


cdef int step_set_list(step, int key, PyObject **items, Py_ssize_t count, ttl) except -1:
    """Set the key to a list, which need not be made."""
    cdef Step self = <Step>step
    cdef Wire wire = self.wire
    cdef Py_ssize_t i
    self.begin_value(key)
    wire.put_count(0x90, 0xdc, count)
    for i in range(count):
        wire.put_item(<object>items[i], 1)
    return self.end_value(key, ttl)


cdef int step_delete(step, int key) except -1:
    (<Step>step).ops[key].action = c.ACTION_DELETE
    return 0


cdef bint step_commit(step) except -1:
    """Returns whether it did."""
    cdef Step self = <Step>step
    cdef c.board *board = &self.attachment.board
    cdef c.op *ops[STEP_KEYS]
    cdef c.txn txn
    cdef Attempt attempt
    cdef int i
    for i in range(self.count):
        ops[i] = &self.ops[i]
        ops[i].data = self.wire.data + self.offsets[i]
        if ops[i].length > c.BUFFER_MAX or self.wire.gap_bytes:
            return False
    txn.ops, txn.count = ops, <uint32_t>self.count
    begin(&attempt, 0)
    cdef c.status status = c.board_commit(
        board, &txn, &self.attachment.contracts, &attempt.obstacle
    )
    c.board_give_up(board, &attempt.obstacle)
    return status == c.BOARD_OK


cdef int64_t step_written(step, int key) except -1:
    """The version that the commit gave a key."""
    return (<Step>step).ops[key].written
