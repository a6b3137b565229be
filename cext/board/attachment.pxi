# One process's place on one segment, which all its handles share, and what is read through it.
cimport cython
cimport native as c
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.list cimport PyList_GET_ITEM
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport INT64_MAX, int64_t, uint8_t, uint32_t, uint64_t

from shoal.board._durations import seconds_in
from shoal.board._values import type_name

cdef enum:
    PATTERN_MAX = 1024
    RECENT_KEYS = 256

cdef int64_t MILLISECOND = 1_000_000
cdef int64_t FOR_EVER = INT64_MAX // 2  # So that a clock reading can be added to it.
cdef int64_t PROBE_NS = 40 * MILLISECOND  # Between looks at whether a process lives.
cdef int64_t SLICE_NS = 250 * MILLISECOND  # The longest sleep, in case a waker was killed.

# Attachments with ephemeral keys or exclusive contracts, which must last as long as the process.
residents = set()


@cython.final
@cython.no_gc
cdef class Attachment:
    cdef c.board board
    cdef bint attached
    cdef readonly str name
    cdef c.contracts contracts
    cdef list declared  # Keeps alive the text of the contracts' patterns.
    cdef bint typed
    cdef dict type_tags
    cdef list recent_keys  # The very objects that were read lately, and below, their entries.
    cdef c.key_ref[RECENT_KEYS] recent_refs
    cdef object __weakref__

    def __init__(self, str name, int fd):
        """Takes over the descriptor, unless it raises."""
        self.name = name
        self.declared = []
        self.type_tags = {}
        self.recent_keys = [object()] * RECENT_KEYS
        succeed(name, c.board_attach(&self.board, fd))
        self.attached = True

    def __dealloc__(self):
        PyMem_Free(self.contracts.items)
        if self.attached:
            c.board_detach(&self.board)

    @property
    def fd(self):
        return self.board.fd

    @property
    def size(self):
        return self.board.header.size

    @property
    def max_keys(self):
        return self.board.header.max_keys

    @property
    def epoch(self):
        return self.board.header.epoch

    def trim(self):
        c.board_trim(&self.board)

    def identity(self):
        succeed(self.name, c.board_join(&self.board))
        return self.board.self

    def pid_if_alive(self, c.participant who):
        return c.participant_pid(who) if c.board_is_alive(&self.board, who) else None

    def read_contracts(self):
        """The declarations and their version, which become the ones that writes go by."""
        cdef c.reading reading
        cdef c.status status = c.board_get(&self.board, c.key(NULL, 0, 0), &reading)
        cdef list declared = self.value_of(&reading) if self.found(status) else []
        cdef c.contract *items = <c.contract *>PyMem_Malloc(sizeof(c.contract) * len(declared))
        if items == NULL:
            raise MemoryError
        for i, (pattern, history, ttl, name, owner) in enumerate(declared):
            items[i].pattern = pattern_of(pattern)
            items[i].terms = c.terms(ttl_ns_of(ttl), self.tag_named(name), owner, history)
        self.typed = any([name for _, _, _, name, _ in declared])
        PyMem_Free(self.contracts.items)
        self.contracts = c.contracts(reading.version, len(declared), items)
        self.declared = declared
        return declared, reading.version

    cdef uint64_t tag_named(self, name) except? 0:
        if name is None:
            return 0
        cdef c.key text = pattern_of(name)
        return <uint64_t>1 << 32 | c.board_key(&self.board, text.text, text.length).hash

    cdef uint64_t tag_of(self, value) except? 0:
        tag = self.type_tags.get(type(value))
        if tag is None:
            name = type_name(value)
            tag = self.tag_named(name)
            if name == type(value).__name__:  # Otherwise the name may depend on more than the type.
                self.type_tags[type(value)] = tag
        return tag

    cdef inline c.key key_of(self, key) except *:
        cdef Py_ssize_t length = 0
        cdef const char *text
        if isinstance(key, str):
            text = utf8_of(key, &length)
            if length <= c.KEY_MAX:
                return c.board_key(&self.board, text, length)
        refuse_key(key, length)

    cdef inline bint found(self, c.status status) except -1:
        if status != c.BOARD_OK and status != c.BOARD_ABSENT and status != c.BOARD_GONE:
            succeed(self.name, status)
        return status == c.BOARD_OK

    cdef inline bint look_up(self, key, c.reading *reading) except -1:
        """Whether the key is present. A key that is read again skips its hash and the index."""
        cdef size_t place = <size_t><void *>key // 16 % RECENT_KEYS
        cdef c.status status = c.BOARD_GONE
        if <void *>PyList_GET_ITEM(self.recent_keys, place) == <void *>key:
            status = c.board_read(&self.board, self.recent_refs[place], NULL, True, reading)
        cdef c.key_ref ref
        while status == c.BOARD_GONE:
            ref = c.board_find(&self.board, self.key_of(key))
            if ref.index == c.NO_ENTRY:
                return False
            self.recent_refs[place], self.recent_keys[place] = ref, key
            status = c.board_read(&self.board, ref, NULL, True, reading)
        return self.found(status)

    cdef int64_t version_of(self, c.key key) except -1:
        cdef c.reading reading
        cdef c.op op
        op.key = key
        c.txn_stamp(&self.board, &op, NULL, False, &reading)
        return op.expected

    cdef Pin keep(self, c.pin *pin, const uint8_t *data, size_t length):
        """Make the pin last as long as an object, if there is room for one more."""
        if not c.view_keep(&self.board):
            return None
        cdef Pin kept = Pin.__new__(Pin)
        kept.attachment, kept.number = self, c.pin_number(&self.board, pin)
        kept.data, kept.length = data, length
        return kept

    cdef object bytes_of(self, c.reading *reading):
        """The encoded value: as a Pin if it is large and can stay where it is, otherwise copied."""
        if reading.pin != NULL:
            kept = self.keep(reading.pin, reading.data, reading.cell.length)
            if kept is not None:
                return kept
        try:
            return PyBytes_FromStringAndSize(<char *>reading.data, reading.cell.length)
        finally:
            if reading.pin != NULL:
                c.pin_drop(reading.pin)

    cdef inline object value_of(self, c.reading *reading):
        if reading.pin == NULL:
            return value_in(reading.data, reading.cell.length, NULL)
        return value_held(self.bytes_of(reading))

    cdef object entry_of(self, key, c.reading *reading):
        cdef int64_t commit = c.reading_commit(reading)
        return make_entry(
            key, self.value_of(reading), reading.version, reading.cell.unix_ns, commit
        )


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Pin:
    """Keeps a block from being reused, and the segment mapped. It is the base of every view."""

    cdef Attachment attachment
    cdef uint32_t number
    cdef const uint8_t *data
    cdef size_t length

    def __getbuffer__(self, Py_buffer *buffer, int flags):
        PyBuffer_FillInfo(buffer, self, <void *>self.data, self.length, True, flags)

    def __dealloc__(self):
        if self.attachment is not None:
            c.view_drop(&self.attachment.board, self.number)


cdef object value_held(held):
    if type(held) is Pin:
        return value_in((<Pin>held).data, (<Pin>held).length, <void *>held)
    return value_in(<uint8_t *>PyBytes_AS_STRING(held), len(<bytes>held), <void *>held)


cdef int refuse_key(key, Py_ssize_t length) except -1:
    if not isinstance(key, str):
        raise TypeError(f"a key is a str, not {type(key).__name__}")
    raise ValueError(f"the key {key[:40]!r}... is {length} bytes long; the limit is {c.KEY_MAX}")


cdef c.key pattern_of(pattern) except *:
    cdef Py_ssize_t length
    if not isinstance(pattern, str):
        raise TypeError(f"a pattern is a str, not {type(pattern).__name__}")
    cdef const char *text = PyUnicode_AsUTF8AndSize(pattern, &length)
    if length > PATTERN_MAX:
        raise ValueError(f"a pattern is at most {PATTERN_MAX} bytes long, not {length}")
    return c.key(text, length, 0)


def matches(pattern, key):
    """Whether the key matches the glob, as the board judges it."""
    return c.pattern_matches(pattern_of(pattern), pattern_of(key))


cdef int64_t timeout_ns_of(seconds) except -1:
    if seconds is None:
        return FOR_EVER
    if isinstance(seconds, str):
        seconds = seconds_in(seconds)
    cdef double nanoseconds = <double>seconds * 1e9
    if nanoseconds != nanoseconds:
        raise ValueError("a timeout is a number of seconds, not NaN")
    return <int64_t>max(0.0, min(nanoseconds, <double>FOR_EVER - 1024))


cdef inline int64_t ttl_ns_of(ttl) except -1:
    if ttl is None:
        return 0
    if not <double>(seconds_in(ttl) if isinstance(ttl, str) else ttl) > 0:
        raise ValueError(f"ttl is a positive number of seconds, not {ttl!r}")
    return max(1, timeout_ns_of(ttl))


def format_segment(str name, int fd, uint64_t size, uint32_t max_keys, uint64_t epoch):
    """Make an empty board of a new file. False if the size leaves no room for values."""
    cdef c.status status = c.board_format(fd, size, max_keys, epoch)
    if status != c.BOARD_NO_MEMORY:
        succeed(name, status)
    return status == c.BOARD_OK
