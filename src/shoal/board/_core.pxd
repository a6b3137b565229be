# The board, for other compiled modules: the same operations with no Python call in between.
# cext/board/direct.pxi defines them. `board` is a Blackboard, and `tx` one of its transactions.
from libc.stdint cimport int64_t, uint64_t

cdef bytes encode_value(value)
cdef object decode_value(bytes data)
cdef int64_t version_of(board, str key) except -1
cdef int poll_follower(follower, Py_ssize_t limit) except -1

cdef object tx_begin(board)
cdef object tx_get(tx, str key)
cdef int tx_expect(tx, str key, uint64_t version) except -1
cdef int tx_set(tx, str key, value, ttl, bint ephemeral) except -1
cdef int tx_delete(tx, str key) except -1
cdef int tx_commit(tx) except -1
cdef int64_t tx_written(tx, str key) except -1
