# Turns the feed into the changes of the keys that match some patterns.
#
# Each feed item means that its key may owe the follower one more version. A key leaves the backlog
# when it has paid, or when its latch was seen free and it had no more: the write was never made.
# Expiry is a write like any other, which the follower makes itself when it falls due.
cimport cython
cimport native as c
from cpython.bytes cimport PyBytes_AS_STRING
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t

import time
from array import array
from collections import deque
from heapq import heapify, heappop, heappush

from shoal.errors import BoardClosed


@cython.final
@cython.no_gc
cdef class Track:
    """What the follower knows of one key."""

    cdef str key
    cdef c.key_ref ref
    cdef uint64_t seen, owed  # The last version delivered or skipped, and the last announced.
    cdef bint present, in_backlog
    cdef int64_t deadline_ns, timer_ns
    cdef c.participant owner  # If it is ephemeral.


@cython.final
cdef class Follower:
    cdef Handle handle
    cdef Attachment attachment
    cdef frozenset spelled
    cdef tuple globs
    cdef bytes channels  # As uint16_t; and below, as a bit set.
    cdef uint8_t[c.CHANNEL_SET_BYTES] heard
    cdef bint latest, closed
    cdef uint64_t cursor
    cdef dict tracks  # By entry.
    cdef object backlog, changes
    cdef list timers  # A heap of (time, entry).
    cdef dict mortals  # The ephemeral tracks, by owner.
    cdef int64_t probe_ns
    cdef int bell
    cdef ChangeTaker taker  # Only during `offer_changes`.
    cdef void *taker_context
    cdef readonly uint64_t overruns

    def __init__(self, Handle handle not None, patterns, changes, bint current, bint latest,
                 dict after not None):
        """Changes will be appended to `changes`."""
        self.handle, self.attachment, self.latest = handle, handle.attached(), latest
        self.spelled = frozenset(patterns)
        self.globs = tuple([p for p in self.spelled if not c.pattern_is_exact(pattern_of(p))])
        cdef set channels = {c.pattern_channel(pattern_of(p)) for p in self.spelled}
        self.channels = array("H", channels).tobytes()
        cdef uint16_t channel
        for channel in channels:
            self.heard[channel // 8] |= 1 << channel % 8
        self.tracks, self.mortals, self.timers = {}, {}, []
        self.backlog, self.changes, self.bell = deque(), changes, -1
        self.cursor = c.feed_end(&self.attachment.board)
        for track in self.scan():
            self.start(track, current, after.get((<Track>track).key))

    cdef int start(self, Track track, bint current, cursor) except -1:
        cdef c.reading reading
        cdef c.board *board = &self.attachment.board
        cdef c.status status = c.board_read(board, track.ref, NULL, False, &reading)
        if status == c.BOARD_GONE:
            return 0
        track.present = status == c.BOARD_OK
        if cursor is None:
            track.seen = reading.version - (current and track.present)
        else:
            track.seen = max(track.seen, min(max(cursor, 0), reading.version))
            track.present |= track.seen < reading.version
        if track.present and track.seen == reading.version:
            self.note_lifetime(track, &reading.cell)
        return self.catch_up(track)

    cdef int catch_up(self, Track track) except -1:
        """Expect all that the key has now, and a write in progress."""
        cdef bint latched = c.board_is_latched(&self.attachment.board, track.ref.index)
        track.owed = c.board_version(&self.attachment.board, track.ref.index) + latched
        return self.postpone(track) if track.owed > track.seen else 0

    cdef int postpone(self, Track track) except -1:
        if not track.in_backlog:
            track.in_backlog = True
            self.backlog.append(track)
        return 0

    cdef list scan(self):
        """The tracks of all matching entries, whether their keys are present or not."""
        cdef c.board *board = &self.attachment.board
        cdef c.listing listing
        cdef list found = []
        indexes = range(board.header.entries_used) if self.globs else [
            c.board_find(board, self.attachment.key_of(key)).index for key in self.spelled
        ]
        cdef uint32_t index
        for index in indexes:
            if index != c.NO_ENTRY and c.board_list(board, index, &listing):
                if (track := self.track_of(&listing)) is not None:
                    found.append(track)
        return found

    cdef Track track_of(self, c.listing *listing):
        cdef Track track = <Track>self.tracks.get(listing.ref.index)
        if track is not None:
            if track.ref.incarnation == listing.ref.incarnation:
                return track
            self.bury(track)
        cdef bint wanted = matches_any(self.globs, listing)
        if not wanted and len(self.globs) == len(self.spelled):
            return None
        cdef str key = listing.text[:listing.length].decode()
        if not wanted and key not in self.spelled:
            return None
        track = self.tracks[listing.ref.index] = Track.__new__(Track)
        track.key, track.ref, track.seen = key, listing.ref, listing.base_version
        return track

    cdef int emit(self, Track track, value, uint64_t version, int64_t unix_ns, int64_t commit,
                  str kind) except -1:
        cdef uint64_t missed = version - 1 - track.seen
        track.seen = version
        if self.taker != NULL and not len(self.changes):
            if self.taker(<object>self.taker_context, track.key, value, version):
                return 0
        fields = track.key, value, version, unix_ns / 1e9, kind, missed
        self.changes.append(named_tuple(change_type, fields, commit))
        return 0

    cdef int bury(self, Track track) except -1:
        """The key's entry has been given to another, and with it all word of how the key ended."""
        if track.present:
            expired = track.owner or 0 < track.deadline_ns <= c.monotonic_ns()
            self.end_life(track, track.seen + 1, time.time_ns(), 0, expired)
        track.present, track.owed = False, 0
        self.note_lifetime(track, NULL)
        if self.tracks.get(track.ref.index) is track:
            del self.tracks[track.ref.index]
        return 0

    cdef int end_life(self, Track track, uint64_t version, int64_t unix_ns, int64_t commit,
                      bint expired) except -1:
        if track.present or version > track.seen + 1:
            self.emit(track, None, version, unix_ns, commit, "expire" if expired else "delete")
        track.seen, track.present = version, False
        return 0

    cdef int deliver(self, Track track, c.reading *reading) except -1:
        cdef c.cell *cell = &reading.cell
        cdef int64_t commit = c.reading_commit(reading)
        if cell.born > track.seen + 1:
            self.end_life(track, cell.born - 1, cell.unix_ns, 0, cell.flags & c.CELL_AFTER_EXPIRY)
        self.note_lifetime(track, cell)
        if cell.kind != c.CELL_SET:
            return self.end_life(
                track, reading.version, cell.unix_ns, commit, cell.kind == c.CELL_EXPIRED
            )
        track.present = True
        try:
            value = self.attachment.value_of(reading)
        except BaseException:  # A serializer's error is raised once, and the watch can go on.
            track.seen = reading.version
            self.postpone(track)
            raise
        return self.emit(track, value, reading.version, cell.unix_ns, commit, "set")

    cdef int serve(self, Track track, Py_ssize_t limit) except -1:
        cdef Attachment attachment = self.attachment
        cdef c.board *board = &attachment.board
        cdef bint latched = c.board_is_latched(board, track.ref.index)
        cdef uint64_t newest = c.board_version(board, track.ref.index), version = track.seen, first
        cdef c.reading reading
        cdef c.status status
        while track.seen < min(track.owed, newest):
            if len(self.changes) >= limit:
                return self.postpone(track)
            first = newest if self.latest else c.board_oldest(board, track.ref.index)
            version = max(version + 1, first)
            status = c.board_read_version(board, track.ref, version, &reading)
            if status == c.BOARD_GONE:
                return self.bury(track)
            if attachment.found(status):
                self.deliver(track, &reading)
        if track.seen < track.owed and latched:
            return self.postpone(track)
        track.owed = 0
        return 0

    cdef int rescan(self) except -1:
        cdef c.listing listing
        cdef Track track
        self.overruns += 1
        self.cursor = c.feed_end(&self.attachment.board)
        for track in list(self.tracks.values()):
            c.board_list(&self.attachment.board, track.ref.index, &listing)
            if listing.ref.incarnation != track.ref.incarnation:
                self.bury(track)
        for track in self.scan():
            self.catch_up(track)
        return 0

    cdef int serve_backlog(self, Py_ssize_t limit) except -1:
        cdef Track track
        for _ in range(len(self.backlog)):
            if len(self.changes) >= limit:
                break
            track = self.backlog.popleft()
            track.in_backlog = False
            self.serve(track, limit)
        return 0

    def poll(self, Py_ssize_t limit):
        """Append what is ready, until there are about `limit` changes."""
        self.read_feed(limit)

    cdef int read_feed(self, Py_ssize_t limit) except -1:
        cdef Attachment attachment = self.attached()
        cdef c.listing listing
        cdef c.status status
        cdef Track track
        if self.timers or self.mortals or self.backlog:
            self.settle_due()
            self.serve_backlog(limit)
        cdef uint64_t end = c.feed_end(&attachment.board)
        while len(self.changes) < limit:
            status = c.feed_seek(&attachment.board, &self.cursor, end, self.heard, &listing)
            if status == c.BOARD_ABSENT:
                break
            if status == c.BOARD_GONE:
                self.rescan()
                return self.serve_backlog(limit)
            self.cursor += 1
            if (track := self.track_of(&listing)) is not None:
                track.owed = max(track.owed, track.seen) + 1
                self.serve(track, limit)
                if self.taker != NULL and not (track.present or track.in_backlog):
                    if attachment.board.entries[track.ref.index].announced < self.cursor:
                        self.bury(track)
        return 0

    cdef int note_lifetime(self, Track track, c.cell *cell) except -1:
        cdef c.participant owner = cell.writer if cell and cell.flags & c.CELL_EPHEMERAL else 0
        if owner != track.owner:
            if track.owner:
                self.mortals[track.owner].remove(track)
                if not self.mortals[track.owner]:
                    del self.mortals[track.owner]
            if owner:
                self.mortals.setdefault(owner, set()).add(track)
            track.owner = owner
        track.deadline_ns = cell.deadline_ns if cell else 0
        if track.deadline_ns and not 0 < track.timer_ns <= track.deadline_ns:
            self.set_timer(track, track.deadline_ns)
        return 0

    cdef int set_timer(self, Track track, int64_t when) except -1:
        cdef Track kept
        track.timer_ns = when
        heappush(self.timers, (when, track.ref.index))
        if len(self.timers) > 2 * len(self.tracks) + 64:  # Most are of keys that have gone.
            self.timers = [(kept.timer_ns, i) for i, kept in self.tracks.items() if kept.timer_ns]
            heapify(self.timers)
        return 0

    cdef int settle_due(self) except -1:
        cdef c.board *board = &self.attachment.board
        cdef int64_t now = c.monotonic_ns()
        cdef Track track
        while self.timers and self.timers[0][0] <= now:
            when, index = heappop(self.timers)
            if (track := self.tracks.get(index)) is None or track.timer_ns != when:
                continue
            track.timer_ns = 0
            if track.deadline_ns > now:
                self.set_timer(track, track.deadline_ns)
            elif track.deadline_ns:
                c.board_settle(board, track.ref)
                self.set_timer(track, now + PROBE_NS)  # In case its latch was held.
        if now < self.probe_ns:
            return 0
        self.probe_ns = now + PROBE_NS
        for owner, tracks in self.mortals.items():
            if not c.board_is_alive(board, owner):
                for track in tracks:
                    c.board_settle(board, track.ref)
        for track in self.backlog:  # Repairs after a writer who died.
            if c.board_is_latched(board, track.ref.index):
                c.board_settle(board, track.ref)
        return 0

    cdef int64_t patience_ns(self) except -1:
        """How long there will be nothing to poll, unless a write rings the bell."""
        cdef c.listing listing
        cdef Track track
        if self.closed or self.handle.attachment is None:
            return 0
        cdef c.board *board = &self.attachment.board
        cdef uint64_t end = c.feed_end(board)
        if c.feed_seek(board, &self.cursor, end, self.heard, &listing) != c.BOARD_ABSENT:
            return 0
        for track in self.backlog:
            if c.board_version(board, track.ref.index) > track.seen:
                return 0
        cdef int64_t now = c.monotonic_ns(), due = now + SLICE_NS
        if self.mortals or self.backlog:
            due = min(due, self.probe_ns)
        if self.timers:
            due = min(due, <int64_t>self.timers[0][0])
        return max(0, due - now)

    cdef uint32_t arm(self, uint32_t bell) noexcept:
        self.bell = bell
        return c.bell_arm(
            &self.attachment.board, bell, <uint16_t *>PyBytes_AS_STRING(self.channels),
            len(self.channels) // 2
        )

    def sleep(self, timeout):
        """Return when there may be something to poll, and at the latest after `timeout`."""
        cdef Attachment attachment = self.attached()
        cdef uint32_t bell = c.bell_of_thread(&attachment.board), ticket = self.arm(bell)
        try:
            self.handle.sleep(
                attachment, bell, ticket, min(self.patience_ns(), timeout_ns_of(timeout))
            )
        finally:
            self.bell = -1

    def asleep(self, timeout):
        return self.handle._asleep(self, timeout)

    cdef Attachment attached(self):
        if self.closed:
            raise BoardClosed("the watch was closed")
        return self.handle.attached()

    def close(self):
        self.closed = True
        if self.bell >= 0:
            c.bell_ring(&self.attachment.board, self.bell)


@cython.final
cdef class Bell:
    """Lets one thread sleep for many followers, and for keys to leave their versions."""

    cdef Handle handle
    cdef Attachment attachment
    cdef uint32_t number, ticket

    def __init__(self, Handle handle not None):
        self.handle, self.attachment = handle, handle.attached()
        self.number = c.bell_of_thread(&self.attachment.board) ^ c.BELLS // 2

    def reset(self):
        """A ring from here on will end the next sleep."""
        self.ticket = c.bell_arm(&self.attachment.board, self.number, NULL, 0)

    def listen(self, awaited):
        """Arm the bell, and return the seconds until what is awaited needs a look anyway."""
        cdef uint16_t channel
        if isinstance(awaited, Follower):
            (<Follower>awaited).arm(self.number)
            return (<Follower>awaited).patience_ns() / 1e9
        channel = c.key_channel(self.attachment.key_of(awaited.key))
        c.bell_arm(&self.attachment.board, self.number, &channel, 1)
        try:
            return 0 if self.handle.version(awaited.key) != awaited.version else SLICE_NS / 1e9
        except BoardClosed:
            return 0

    def sleep(self, timeout):
        self.handle.sleep(self.attachment, self.number, self.ticket, timeout_ns_of(timeout))

    def ring(self):
        c.bell_ring(&self.attachment.board, self.number)
