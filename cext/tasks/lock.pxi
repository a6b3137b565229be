# The claimer's lock, which a worker takes several times for each task.
cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.pythread cimport (
    NOWAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_free_lock,
    PyThread_get_thread_ident, PyThread_release_lock, PyThread_type_lock
)

import time


cdef extern from "Python.h":
    enum:
        PY_LOCK_ACQUIRED
    int PyThread_acquire_lock_timed(PyThread_type_lock, long long microseconds, int signals) nogil

cdef enum:
    YIELDS = 16


@cython.final
cdef class YieldingLock:
    """A re-entrant lock that keeps threads from switching at every use.

    A thread that sleeps on a plain lock is given it while it still lacks the GIL, so the running
    thread blocks in turn, and from then on they switch at every use. Yielding the GIL a few times
    before sleeping lets the holder finish.
    """

    cdef PyThread_type_lock lock
    cdef unsigned long owner, depth

    def __cinit__(self):
        self.lock = PyThread_allocate_lock()
        if self.lock == NULL:
            raise MemoryError

    def __dealloc__(self):
        if self.lock != NULL:
            PyThread_free_lock(self.lock)

    cpdef bint acquire(self, bint blocking=True) except -1:
        cdef unsigned long me = PyThread_get_thread_ident()
        if not (self.depth and self.owner == me or PyThread_acquire_lock(self.lock, NOWAIT_LOCK)):
            if not blocking:
                return False
            self.wait()
        self.owner, self.depth = me, self.depth + 1
        return True

    cdef int wait(self) except -1:
        cdef int status
        for _ in range(YIELDS):
            time.sleep(0)
            if PyThread_acquire_lock(self.lock, NOWAIT_LOCK):
                return 0
        while True:
            with nogil:
                status = PyThread_acquire_lock_timed(self.lock, -1, True)
            if status == PY_LOCK_ACQUIRED:
                return 0
            PyErr_CheckSignals()

    cpdef release(self):
        if not self.depth or self.owner != <unsigned long>PyThread_get_thread_ident():
            raise RuntimeError("this thread does not hold the lock")
        self.depth -= 1
        if not self.depth:
            PyThread_release_lock(self.lock)

    def __enter__(self):
        self.acquire()

    def __exit__(self, kind, error, trace):
        self.release()
