# Transactions: reads go to the board at once, and writes wait here until the commit.
cimport cython
cimport native as c
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport int64_t, uint8_t, uint32_t

import time

from shoal.errors import Conflict, ShoalError


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Op:
    """Owns what a C op points to."""

    cdef c.op op
    cdef readonly object key
    cdef object value  # What is to be written; or, for a read at one instant, the bytes found.
    cdef Wire wire
    cdef Block block
    cdef int64_t unix_ns, deadline_ns, commit
    cdef Op earlier

    def entry(self):
        return make_entry(
            self.key, value_held(self.value), self.op.expected, self.unix_ns, self.commit
        )


@cython.no_gc
cdef class KeySet:
    """One op for each key, in the array that C wants. A few are a chain, and more are a dict."""

    cdef Attachment attachment
    cdef Op latest
    cdef dict by_key
    cdef c.txn txn
    cdef c.op *few[8]
    cdef uint32_t room

    def __cinit__(self):
        self.txn.ops, self.room = self.few, 8

    def __dealloc__(self):
        c.txn_end(&self.txn)
        if self.txn.ops != self.few:
            PyMem_Free(self.txn.ops)

    @cython.final
    cdef int grow(self) except -1:
        cdef bint was_few = self.txn.ops == self.few
        if was_few:
            self.by_key = {op.key: op for op in self.ops()}
        cdef c.op **ops = <c.op **>PyMem_Realloc(
            NULL if was_few else self.txn.ops, 4 * self.room * sizeof(c.op *)
        )
        if ops == NULL:
            raise MemoryError
        if was_few:
            memcpy(ops, self.few, sizeof(self.few))
        self.txn.ops, self.room = ops, 4 * self.room
        return 0

    @cython.final
    cdef list ops(self):
        """In the order of their coming."""
        if self.by_key is not None:
            return list(self.by_key.values())
        cdef list chain = []
        cdef Op op = self.latest
        while op is not None:
            chain.insert(0, op)
            op = op.earlier
        return chain

    @cython.final
    cdef inline Op find(self, key, uint32_t hash):
        if self.by_key is not None:
            return <Op>self.by_key.get(key)
        cdef Op op = self.latest
        while op is not None and not (op.op.key.hash == hash and <str>op.key == <str>key):
            op = op.earlier
        return op

    @cython.final
    cdef Op op_for(self, key):
        cdef c.key text = self.attachment.key_of(key)
        if type(key) is not str:  # A subclass could give two ops for one key.
            return self.op_for(text.text[:text.length].decode())
        cdef Op op = self.find(key, text.hash)
        if op is not None:
            return op
        c.board_prefetch_key(&self.attachment.board, text)
        if self.txn.count == self.room:
            self.grow()
        op = Op.__new__(Op)
        op.key, op.op.key, op.op.expected = key, text, c.ANY_VERSION
        if self.by_key is None:
            op.earlier, self.latest = self.latest, op
        else:
            self.by_key[key] = op
        self.txn.ops[self.txn.count] = &op.op
        self.txn.count += 1
        return op


@cython.final
@cython.no_gc
cdef class Transaction(KeySet):
    """Reads see its own writes, and raise Conflict as soon as an earlier read is out of date."""

    cdef Handle handle  # None once it has ended.
    cdef bint writes, large, doomed

    cdef inline Op touch(self, key):
        if self.handle is None:
            raise ShoalError("the transaction has ended: use it only inside its `with`")
        if self.latest is not None and self.latest.key is key:  # As when a key is read and set.
            return self.latest
        return self.op_for(key)

    cdef inline bint look_up(self, Op op, c.reading *reading) except -1:
        """Whether the key is present on the board."""
        cdef c.status status = c.txn_read(&self.attachment.board, &self.txn, &op.op, reading)
        if status == c.BOARD_CONFLICT:
            self.doomed = True
            raise Conflict(f"what the transaction read had changed by the time it read {op.key!r}")
        return self.attachment.found(status)

    cdef object fetch(self, key, default, bint as_entry):
        cdef Op op = self.touch(key)
        cdef c.reading reading
        if op.op.action == c.ACTION_DELETE:
            return default
        if op.op.action == c.ACTION_SET:
            value = self.own_write(op)
            version = 0 if op.op.expected == c.ANY_VERSION else op.op.expected
            return make_entry(key, value, version, time.time_ns(), 0) if as_entry else value
        if not self.look_up(op, &reading):
            return default
        if as_entry:
            return self.attachment.entry_of(key, &reading)
        return self.attachment.value_of(&reading)

    cdef object own_write(self, Op op):
        if op.block is None:
            return value_in(op.op.data, op.op.length, NULL)
        return value_held(PyBytes_FromStringAndSize(
            <char *>c.board_payload(&self.attachment.board, op.block.ref), op.op.length
        ))

    def get(self, key, default=None, *, type=None):
        value = self.fetch(key, self, False)
        return default if value is self else as_type(value, type, key)

    def read(self, key, *, type=None):
        return entry_as_type(self.fetch(key, None, True), type)

    def get_many(self, keys):
        return {
            key: value for key in keys if (value := self.fetch(key, self, False)) is not self
        }

    def has_key(self, key):
        return self.fetch(key, self, False) is not self

    def __contains__(self, key):
        return self.fetch(key, self, False) is not self

    def set(self, key, value, ttl=None, bint ephemeral=False, bint keep_ttl=False):
        self.put(self.touch(key), value, ttl, ephemeral, keep_ttl)

    cdef int put(self, Op op, value, ttl, bint ephemeral, bint keep_ttl) except -1:
        cdef c.action earlier = op.op.action
        cdef int64_t ttl_ns = ttl_ns_of(ttl)
        cdef Wire wire = wire_of(value)
        op.block = self.handle.load(self.attachment, &op.op, wire)
        op.wire, op.value = wire, value
        if keep_ttl and earlier == c.ACTION_SET:
            op.op.ephemeral |= ephemeral
            op.op.keep &= ~c.KEEP_TYPE
        else:
            op.op.ttl_ns, op.op.ephemeral = ttl_ns, ephemeral
            op.op.keep = keep_of(keep_ttl and earlier == c.ACTION_READ)
        self.writes = True
        self.large |= op.block is not None
        if ephemeral:
            (<set>residents).add(self.attachment)
        return 0

    def incr(self, key, by=1, ttl=None):
        total = added(key, self.get(key, 0), by)
        self.put(self.touch(key), total, ttl, False, True)
        return total

    def pop(self, key, default=None):
        value = self.get(key, self)
        if value is self:
            return default
        self.delete(key)
        return value

    def setdefault(self, key, default=None, ttl=None):
        ttl_ns_of(ttl)
        value = self.get(key, self)
        if value is not self:
            return value
        self.put(self.touch(key), default, ttl, False, False)
        return default

    def ttl(self, key):
        cdef Op op = self.touch(key)
        cdef int64_t now = c.monotonic_ns()
        cdef c.reading reading
        if op.op.action == c.ACTION_DELETE:
            return None
        if op.op.action == c.ACTION_READ or op.op.keep & c.KEEP_DEADLINE:
            if self.look_up(op, &reading):
                if reading.pin != NULL:
                    c.pin_drop(reading.pin)
                return seconds_left(reading.cell.deadline_ns, now)
        if op.op.action == c.ACTION_SET:
            return op.op.ttl_ns / 1e9 or (self.handle.contract(key) or {}).get("ttl")

    def expire(self, key, seconds):
        cdef Op op = self.touch(key)
        cdef int64_t ttl_ns = ttl_ns_of(seconds)
        cdef c.reading reading
        if op.op.action == c.ACTION_READ and self.look_up(op, &reading):
            self.write_again(op, self.attachment.bytes_of(&reading))
        if op.op.action != c.ACTION_SET:
            return False
        op.op.ttl_ns = ttl_ns
        op.op.keep &= ~c.KEEP_DEADLINE
        return True

    cdef int write_again(self, Op op, held) except -1:
        """The value is not decoded, so this process need not know its class."""
        cdef bint is_pin = type(held) is Pin
        cdef const uint8_t *wire = (
            (<Pin>held).data if is_pin else <const uint8_t *>PyBytes_AS_STRING(held)
        )
        cdef uint32_t length = (<Pin>held).length if is_pin else len(held)
        if length > c.BUFFER_MAX:
            op.block = self.handle.allocate(self.attachment, op.op.key, length)
            op.op.block, self.large = op.block.ref, True
            memcpy(c.board_payload(&self.attachment.board, op.block.ref), wire, length)
        else:
            op.value, op.op.data = held, wire
        op.op.action, op.op.length = c.ACTION_SET, length
        op.op.keep, self.writes = c.KEEP_OWNER | c.KEEP_TYPE, True
        return 0

    def delete(self, key):
        self.remove(key)

    cdef int remove(self, key) except -1:
        cdef Op op = self.touch(key)
        op.op.action, op.block, op.value = c.ACTION_DELETE, None, None
        self.writes = True
        return 0

    cdef int commit(self) except -1:
        cdef Attachment attachment = self.handle.attached()
        cdef c.status status
        cdef Attempt attempt
        cdef Op op
        if self.doomed:
            raise Conflict("what the transaction read had changed: run it again")
        if not self.writes:  # Its reads were all true at the instant of the last.
            return 0
        if self.large and not all([op.block is None or op.block.is_ours() for op in self.ops()]):
            raise ShoalError("a forked child cannot commit its parent's transaction")
        begin(&attempt, self.handle.timeout_ns)
        while True:
            if attachment.typed:
                for op in self.ops():
                    op.op.type = attachment.tag_of(op.value)
            status = c.board_commit(
                &attachment.board, &self.txn, &attachment.contracts, &attempt.obstacle
            )
            if status == c.BOARD_OK:
                break
            self.handle.overcome(attachment, status, &attempt)
        c.board_give_up(&attachment.board, &attempt.obstacle)
        if self.large:
            for op in self.ops():
                if op.block is not None:
                    op.block.ref = 0
        return 0

    cdef void end(self) noexcept:
        self.txn.count = 0
        self.handle = self.attachment = self.latest = self.by_key = None

    def __repr__(self):
        if self.handle is None:
            return "<Transaction, ended>"
        return f"<Transaction on {self.attachment.name!r}, of {self.txn.count} keys>"

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        try:
            if kind is None and self.handle is not None:
                self.commit()
        finally:
            self.end()


cdef Transaction open_transaction(Handle handle):
    cdef Transaction transaction = Transaction.__new__(Transaction)
    transaction.handle, transaction.attachment = handle, handle.attached()
    return transaction
