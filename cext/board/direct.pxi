# What src/shoal/board/_core.pxd offers to other compiled modules.
cimport native as c
from libc.stdint cimport int64_t, uint64_t


cdef int64_t version_of(board, str key) except -1:
    return (<Handle?>board).attached().version_of(key)


cdef int poll_follower(follower, Py_ssize_t limit) except -1:
    return (<Follower?>follower).read_feed(limit)


cdef object tx_begin(board):
    """A transaction that is dropped without a commit has done nothing."""
    return open_transaction(<Handle?>board)


cdef object tx_get(tx, str key):
    return (<Transaction?>tx).fetch(key, None, False)


cdef int tx_expect(tx, str key, uint64_t version) except -1:
    """Have the commit conflict unless the key has that version. The transaction must read no key
    afterwards, as that would check this one as if it had been read."""
    (<Transaction?>tx).touch(key).op.expected = version
    return 0


cdef int tx_set(tx, str key, value, ttl, bint ephemeral) except -1:
    cdef Transaction transaction = <Transaction?>tx
    return transaction.put(transaction.touch(key), value, ttl, ephemeral, False)


cdef int tx_delete(tx, str key) except -1:
    return (<Transaction?>tx).remove(key)


cdef int tx_commit(tx) except -1:
    return (<Transaction?>tx).commit()


cdef int64_t tx_written(tx, str key) except -1:
    """The version that the commit gave a key."""
    return (<Transaction?>tx).touch(key).op.written
