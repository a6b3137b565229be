# The board, for other compiled modules. cext/board/direct.pxi defines and explains these.
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t, uint64_t

# Is offered a change of a key, whose value is None if it has ended. Returns whether it took it.
ctypedef bint (*ChangeTaker)(object context, str key, object value, uint64_t version) except -1

cdef bytes encode_value(value)
cdef object decode_value(bytes data)
cdef int64_t version_of(board, str prefix, str name) except -1
cdef bint offer_changes(follower, ChangeTaker taker, context) except -1
cdef bint delete_at_version(tx, str key, uint64_t version) except -1

cdef object step_begin(board)
cdef int step_key(step, str prefix, str name) except -1
cdef object step_read(step, int key)
cdef int step_expect(step, int key, uint64_t version) except -1
cdef int step_set(step, int key, value, ttl, bint ephemeral) except -1
cdef int step_set_list(step, int key, PyObject **items, Py_ssize_t count, ttl) except -1
cdef int step_delete(step, int key) except -1
cdef bint step_commit(step) except -1
cdef int64_t step_written(step, int key) except -1
