# Ready tasks, in the order in which they should go.
#
# A place in a heap is the tuple (rank, serial, arrival, record).
cimport cython

from heapq import heapify, heappop, heappush

AGEING_SECONDS = 60.0


cpdef rank(TaskRecord record):
    """The lowest goes first. A minute's wait is worth one step of priority.

    Since all tasks age at one rate, their order never changes, and a heap can hold it.
    """
    return record.ready_at - record.priority * AGEING_SECONDS


cpdef lane_of(TaskRecord record):
    """Tasks of a kind share a lane if the same workers may take them. None: any worker may."""
    if record.needs or record.refused or record.core or record.only or record.canary:
        needs = tuple(sorted((record.needs or {}).items()))
        return needs, frozenset(record.refused or ()), record.core, record.only, record.canary
    return None


@cython.final
cdef class QueueLane:
    """A heap whose top is always live. Removed places lower down are dropped later."""

    cdef object key
    cdef list heap
    cdef Py_ssize_t size

    def __init__(self, key):
        self.key, self.heap = key, []


cdef class ReadyQueue:
    """A worker looks only at the head of each lane, however many tasks it cannot take."""

    cdef dict lanes  # By kind, and then by `lane_of`.
    cdef dict places  # The lane and the place of each task, by its id.
    cdef Py_ssize_t arrivals
    cdef TaskRecord single  # A queue of one, which is the usual, needs no lanes.

    def __cinit__(self):
        self.lanes, self.places = {}, {}

    def __len__(self):
        return len(self.places) if self.single is None else 1

    def add(self, TaskRecord record not None):
        self.insert(record)

    def remove(self, TaskRecord record not None):
        """Take the record out, if it is here."""
        self.discard(record)

    def heads(self, kinds=None):
        """The first record of each lane of those kinds, or of all kinds, best first."""
        return self.heads_of(kinds)

    @cython.final
    cdef int insert(self, TaskRecord record) except -1:
        if self.single is not None:
            self.place(self.single)
            self.single = None
        if self.places:
            return self.place(record)
        self.single = record
        return 0

    @cython.final
    cdef int place(self, TaskRecord record) except -1:
        cdef dict lanes = self.lanes.get(record.kind)
        if lanes is None:
            lanes = self.lanes[record.kind] = {}
        key = lane_of(record)
        cdef QueueLane lane = lanes.get(key)
        if lane is None:
            lane = lanes[key] = QueueLane(key)
        self.arrivals += 1
        place = rank(record), record.serial, self.arrivals, record
        heappush(lane.heap, place)
        lane.size += 1
        self.places[record.id] = lane, place
        return 0

    @cython.final
    cdef int discard(self, TaskRecord record) except -1:
        cdef QueueLane lane
        if self.single is not None and self.single.id == record.id:
            self.single = None
            return 0
        if (found := self.places.pop(record.id, None)) is None:
            return 0
        lane, place = found
        lane.size -= 1
        if not lane.size:
            lanes = self.lanes[record.kind]
            del lanes[lane.key]
            if not lanes:
                del self.lanes[record.kind]
        elif len(lane.heap) > 2 * lane.size + 64:
            lane.heap = [each for each in lane.heap if self.is_live(each)]
            heapify(lane.heap)
        elif lane.heap[0] is place:
            heappop(lane.heap)
            while len(lane.heap) > lane.size and not self.is_live(lane.heap[0]):
                heappop(lane.heap)
        return 0

    @cython.final
    cdef TaskRecord first_of(self, kinds):
        if self.single is not None:
            return self.single if self.single.kind in kinds else None
        heads = self.heads_of(kinds)
        return heads[0] if heads else None

    @cython.final
    cdef list heads_of(self, kinds):
        cdef list places = []
        if self.single is not None:
            return [self.single] if kinds is None or self.single.kind in kinds else []
        for kind in self.lanes if kinds is None else kinds:
            if (lanes := self.lanes.get(kind)) is not None:
                for lane in (<dict>lanes).values():
                    places.append((<QueueLane>lane).heap[0])
        places.sort()
        return [(<tuple>place)[3] for place in places]

    @cython.final
    cdef bint is_live(self, tuple place) except -1:
        found = self.places.get((<TaskRecord>place[3]).id)
        return found is not None and (<tuple>found)[1] is place
