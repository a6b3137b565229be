# What the evictor does for each task: counting it, and deleting it once it is old.
cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport uint8_t, uint64_t

from shoal.board._core cimport delete_at_version


@cython.final
cdef class WriteMeter:
    """How much has been written, as a fraction of the board."""

    cdef double task_share, written, look_at

    def __init__(self, double task_share):
        self.task_share = task_share

    cpdef bint count(self, double tasks, double more=0.0) noexcept:
        """Whether it is time to look at the board's usage."""
        self.written += tasks * self.task_share + more
        return self.written >= self.look_at

    cdef inline bint is_due(self, double tasks) noexcept:
        """What `count` would return."""
        return self.written + tasks * self.task_share >= self.look_at

    def look_after(self, double more):
        self.look_at = self.written + more


def delete_unchanged(tx, str prefix, list tasks):
    """Of (name, version) pairs, delete the keys that still have that version, which is not 0.
    Returns the names of those, and of the others."""
    cdef list deleted = [], others = []
    for name, version in tasks:
        is_same = version and delete_at_version(tx, prefix + <str>name, version)
        (deleted if is_same else others).append(name)
    return deleted, others


def fingerprints(list names):
    """The 64-bit FNV-1a hash of each name, little-endian, end to end."""
    packed = PyBytes_FromStringAndSize(NULL, 8 * len(names))
    cdef uint8_t *at = <uint8_t *>PyBytes_AS_STRING(packed)
    cdef const char *text
    cdef Py_ssize_t length, i
    cdef uint64_t mixed
    for name in names:
        text, mixed = PyUnicode_AsUTF8AndSize(name, &length), 0xcbf29ce484222325ULL
        for i in range(length):
            mixed = (mixed ^ <uint8_t>text[i]) * 0x100000001b3ULL
        for i in range(8):
            at[i] = <uint8_t>(mixed >> 8 * i)
        at += 8
    return packed
