# Adds up the attempts that succeed, for the statistics of each kind.
cimport cython


@cython.final
cdef class SuccessSums:
    cdef readonly object kind, version
    cdef readonly long done
    cdef readonly double seconds, response


@cython.final
cdef class SuccessTotals:
    """It calls `flush`, which is to `take` the sums, once they are `period` seconds old."""

    cdef object flush
    cdef double period, taken_at
    cdef dict sums  # By kind and worker's version.
    cdef SuccessSums latest

    def __init__(self, flush, double period):
        self.flush, self.period, self.sums = flush, period, {}

    cpdef add(self, TaskRecord record):
        if record.only:
            return
        cdef double ready_at = record.ready_at, started = record.started, ended = record.ended
        cdef SuccessSums sums = self.latest
        if sums is None or sums.kind != record.kind or sums.version != record.version:
            sums = SuccessSums.__new__(SuccessSums)
            sums.kind, sums.version = record.kind, record.version
            sums = self.latest = self.sums.setdefault((sums.kind, sums.version), sums)
        sums.done += 1
        if ready_at <= ended >= started:  # unless the clock was set back
            sums.seconds += ended - started
            sums.response += ended - ready_at
        if not -self.period < ended - self.taken_at < self.period:
            self.flush()

    def take(self):
        self.taken_at = clock["time"]()
        fresh = {}
        taken, self.sums, self.latest = self.sums, fresh, None
        return list(taken.values())
