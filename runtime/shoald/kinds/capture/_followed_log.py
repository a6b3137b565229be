"""One log, followed from file to file through its rotations.

Several files may be open, oldest first. The last is the one being read: the log itself, or a
rotation on the way to it. The others are read already, but a program may still write to them.

When the last file is used up and is not the log, it is looked for among the rotations, by its inode
or by its content, and the next one is opened. An empty file has no content to be known by, so the
one before it stays open, and the rotations that are past are remembered: any others are unread.
"""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Protocol

from shoald.kinds.capture._joining import PlacedRecord
from shoald.kinds.capture._lines import QUIET_SECONDS
from shoald.kinds.capture._logfile import ANCHOR_BYTES, FilePosition, LogFile
from shoald.kinds.capture._rotations import PastRotations, Rotation, beside, rotations
from shoald.kinds.capture._unpacking import PACKED_SUFFIXES

log = logging.getLogger(__name__)

_LINGER_SECONDS = 300.0  # how long a rotated file is followed after its last line
_MAX_LINGERING = 4
_RESCAN_SECONDS = 2.0  # while the log is missing
_REPEATABLE_BYTES = 4096  # so short a text may well be logged again, byte for byte
_CLOCK_REALTIME_COARSE = 5  # the clock that stamps files
# A copy may seem older than its lines: logrotate dates one by when it began, and clocks step back.
_BACKDATED_NS = 2 * 3600 * 10**9
_MAX_BACKDATED = 8


class LogHost(Protocol):
    """What a FollowedLog needs of its capture."""

    def open(self, path: Path) -> LogFile: ...
    def watch(self, log: "FollowedLog", file: LogFile) -> None: ...
    def unwatch(self, file: LogFile) -> None: ...
    def follower_of(self, inode: int) -> "FollowedLog | None": ...
    def publish(
        self, log: "FollowedLog", file: LogFile, records: Iterable[PlacedRecord]
    ) -> None: ...
    def moved(self) -> None: ...
    def alert(self, message: str) -> None: ...


def file_time_now() -> int:
    """A time before that of any write from now on."""
    return time.clock_gettime_ns(_CLOCK_REALTIME_COARSE) - 1


def time_mark(since: int) -> list[int]:
    return list(FilePosition(0, 0, since, 0, 0))


class FollowedLog:
    def __init__(self, path: Path, host: LogHost, since: int) -> None:
        self.path = path
        self.files: list[LogFile] = []
        self.past = PastRotations()
        self._host = host
        # While the file that was read last is not open: the time after which rotations are unread.
        self._since: int | None = since
        self._may_have_gap = False
        self._unreadable: set[tuple[int, int]] = set()
        self._rescan = 0.0
        self._missing_since: float | None = None

    @property
    def marks(self) -> list[list[int]]:
        marks = [file.mark for file in self.files]
        return marks if self._since is None else [*marks, time_mark(self._since)]

    @property
    def seconds_missing(self) -> float:
        return 0.0 if self._missing_since is None else time.monotonic() - self._missing_since

    @property
    def has_existed(self) -> bool:
        return bool(self.files or self._since)

    @property
    def is_over(self) -> bool:
        """Whether the log has gone, and no more is to be expected of its files."""
        return self.seconds_missing > QUIET_SECONDS and all(map(self._is_silent, self.files))

    def begin(self, at_end: bool) -> None:
        """Start on a log that has no bookmark. Its rotations so far are past."""
        file, listed = self._open_log(), self._rotations()
        self._pass(listed, _from(file, listed))
        listed = [each for each in listed if not each.is_doubtful]
        if listed and not (file and file.head) and listed[-1].path.suffix not in PACKED_SUFFIXES:
            with suppress(OSError):
                self._follow(self._host.open(listed[-1].path)).seek_end()
        if file is None:
            self._since = 0
        elif self._follow(file) is file and at_end:
            file.seek_end()

    def resume(self, marks: list[list[int]], past: list[int] | None) -> None:
        """Open what is left of the marked files. `step` goes on from there."""
        if not marks:  # format 1, of a log that did not exist
            return self.begin(at_end=False)
        self.past = PastRotations(past or ())
        if past is None:  # format 1
            until = FilePosition(*marks[-1]).modified_ns
            self.past = PastRotations.of(each for each in self._rotations() if each.age <= until)
        while True:
            with suppress(ListingOutdated):
                return self._reopen([FilePosition(*mark) for mark in marks])
            self.close()

    def _reopen(self, positions: list[FilePosition]) -> None:
        listed, since = self._rotations(), None
        found: list[LogFile] = []
        # Newest first, so that an older mark does not take a newer file for its own copy.
        for mark in reversed(positions):
            is_last = mark is positions[-1]
            file = self._find(mark, listed, is_last)
            if file is not None:
                found.append(self._follow(file))
            elif is_last:
                since = self._since_of(mark)
                if mark.anchor_end or self._was_emptied_unseen(mark, listed):
                    self._alert_lost()
            elif mark.anchor_end and not found:
                self._may_have_gap = True
        self.files, self._since = found[::-1], since

    def step(self) -> bool:
        """Do one piece of work. False if there is none."""
        return any(map(self._advance, list(self.files))) or self._open_next()

    def hand_over(self, inode: int) -> LogFile:
        """Give up a file that has been renamed to another log's name."""
        file = next(file for file in self.files if file.inode == inode)
        self._release(file)
        return file

    def close(self) -> None:
        for file in list(self.files):
            self._release(file).close()

    def _advance(self, file: LogFile) -> bool:
        """Publish from `file`, or deal with its truncation or its end. False if it is idle."""
        block = file.read()
        if block:
            self._host.publish(self, file, file.lines.read(block))
        elif block is None:
            if file.position.anchor_end:
                self._recover(file)
            else:
                self._leave_emptiness(file)
            self._host.moved()
        elif file.unpacker and file.unpacker.damage and self._note_unreadable(file):
            self._host.alert(f"the rest of {file.path} is missed: {file.unpacker.damage}")
        elif self._is_finished(file):
            self._host.publish(self, file, file.lines.finish())
        elif self._is_abandoned(file):
            self._release(file).close()
            self._host.moved()
        else:
            return False
        return True

    def _recover(self, file: LogFile) -> None:
        """Go on in the copy of a file that was truncated, or else from its start."""
        mark, listed = file.position, self._rotations()
        is_intact = file.holds(mark)
        copy = self._copy_holding(mark, listed, may_be_backdated=not is_intact)
        if is_intact and (copy is None or self._is_mere_copy(copy, file)):
            file.mark[2] = file.modified_ns()
            return copy.close() if copy else None
        if copy is None:
            self._host.publish(self, file, file.lines.finish())
        if file is not self.files[-1] and file.path == self.path:
            file.seek(0)  # it has been renamed, and its writer goes on
            return copy.close() if copy else None
        was_last = file is self.files[-1]
        self._release(file).close()
        if copy and was_last:
            self._follow(copy).seek(mark.offset)
        elif copy:
            copy.close()
        elif was_last and not self._has_shorter_copy(file, listed):
            self._may_have_gap = file.is_at_end
            if not file.is_at_end:
                self._alert_lost()
        log.info("%s was truncated: reading it from the start", file.path)

    def _leave_emptiness(self, file: LogFile) -> None:
        """An empty file has changed. What it gained first may be in a copy by now."""
        before = file.position
        file.seek(0)
        if file is not self.files[-1] or self._since is not None:
            return
        try:
            listed = self._rotations()
            later, unread = self._after(0, self.files[:-1], listed), []
            if (index := self._index_of(file, later)) is not None:  # it has been renamed since
                later, unread = later[:index], later[index:]
            elif file.head and self._inode_of_log() != file.inode:
                return
            copy = self._first_unread(later, file)
        except BaseException:
            file.mark[:] = before  # so that the next step looks again
            raise
        if copy:
            copy.close()
            self._release(file).close()
            self._since = 0
        else:
            self._pass(listed, unread)

    @staticmethod
    def _since_of(mark: FilePosition) -> int:
        """The time after which rotations are unread, if the file of `mark` cannot be found.

        An earlier one may be a copy of a part of it, unless it was empty.
        """
        return 0 if mark.inode and not mark.anchor_end else mark.modified_ns

    def _rotations(self, reading: int | None = None) -> list[Rotation]:
        return rotations(self.path, self.past, reading)

    def _pass(self, listed: list[Rotation], unread: list[Rotation]) -> None:
        """Note that nothing is left to read in the others of a listing."""
        left = set(unread)
        self.past = PastRotations.of(each for each in listed if each not in left)

    def _open_next(self) -> bool:
        """Open the file that follows the last, unless the last is the log itself."""
        inode, now = self._inode_of_log(), time.monotonic()
        if inode is not None:
            self._missing_since = None
            if self._since is None and self.files[-1].inode == inode:
                return False
        elif now < self._rescan:
            return False
        else:
            self._rescan, self._missing_since = now + _RESCAN_SECONDS, self._missing_since or now
        # The log is opened first, so that a rotation at this very moment is in the listing.
        newest = self._open_log()
        try:
            listed, later = self._later()
            file = self._first_unread(later, newest)
        except BaseException:
            if newest:
                newest.close()
            raise
        if file and newest:
            newest.close()
        if file and self._may_have_gap:
            self._host.alert(
                f"the rotation of {self.path} that was read last is gone: "
                f"any between it and {file.path} are missed"
            )
        if (file := file or newest) is None:
            return False
        self._pass(listed, _from(file, later))
        self._follow(file)
        self._may_have_gap, self._rescan = False, 0.0
        self._host.moved()
        return True

    def _later(self) -> tuple[list[Rotation], list[Rotation]]:
        """All the rotations, and those that came after the file that was read last."""
        if self._since is not None:
            return (listed := self._rotations()), self._after(self._since, self.files, listed)
        listed = self._rotations((last := self.files[-1]).inode)
        if last.may_be_truncated():  # since its last read, so a copy may be listed before it
            raise ListingOutdated
        if (index := self._index_of(last, listed)) is not None:
            if (inode := listed[index].inode) != last.inode:  # it has been compressed
                listed = self._rotations(inode)
            return listed, self._around(last, inode, listed)
        self._may_have_gap |= bool(last.position.anchor_end) and last.is_deleted()
        return listed, self._after(self._since_of(last.position), self.files, listed)

    def _around(self, file: LogFile, inode: int, listed: list[Rotation]) -> list[Rotation]:
        """The unread rotations, when `file` has been read and is listed with that inode."""
        if inode not in (inodes := [each.inode for each in listed]):
            raise ListingOutdated
        index = inodes.index(inode)
        strays = self.past.strays(listed, index) if file.path != self.path else []
        return [each for each in strays if not self._starts_like(each, file)] + [
            each for each in _trusted(listed, index) if not self.past.has(each, listed[index])
        ]

    def _after(self, since: int, read: list[LogFile], listed: list[Rotation]) -> list[Rotation]:
        """The rotations that are newer than `since`, and come after the past ones and `read`."""
        if not (new := {each for each in self.past.after(listed) if each.age > since}):
            return []
        log_inode, index = self._inode_of_log(), None
        known = [file for file in read if file.position.anchor_end and file.inode != log_inode]
        if known:
            index = self._index_of(known[-1], listed)
            self._may_have_gap |= index is None and known[-1].is_deleted()
        return [each for each in _trusted(listed, index) if each in new]

    def _index_of(self, file: LogFile, listed: list[Rotation]) -> int | None:
        """Where an open file is in a listing, itself or compressed."""
        inodes = [each.inode for each in listed]
        if file.inode in inodes:
            return inodes.index(file.inode)
        if not (file.position.anchor_end and file.is_deleted()):
            return None
        if (copy := self._copy_holding(file.position, listed, may_be_backdated=True)) is None:
            return None
        copy.close()
        return inodes.index(copy.inode)

    def _first_unread(self, later: list[Rotation], newest: LogFile | None) -> LogFile | None:
        for rotation in later:
            identity = rotation.inode, rotation.modified_ns
            if self._host.follower_of(rotation.inode) or identity in self._unreadable:
                continue
            try:
                file = self._open_rotation(rotation)
            except OSError as error:
                self._unreadable.add(identity)
                self._host.alert(f"{rotation.path} is missed: {error.strerror}")
                continue
            if file.unpacker and file.unpacker.damage and not file.head:
                self._unreadable.add(identity)
                self._host.alert(f"{rotation.path} is missed: {file.unpacker.damage}")
            if file.head and not (newest and self._is_mere_copy(file, newest)):
                return file
            file.close()
            if file.head and newest and not newest.head:  # written and copied since it was opened
                raise ListingOutdated
        return None

    def _open_rotation(self, rotation: Rotation) -> LogFile:
        """Raises ListingOutdated if the file has moved on since it was listed."""
        with suppress(FileNotFoundError):
            file = self._host.open(rotation.path)
            if file.inode == rotation.inode:
                return file
            file.close()
        raise ListingOutdated

    def _find(self, mark: FilePosition, listed: list[Rotation], is_last: bool) -> LogFile | None:
        """The file of `mark` under any name, or a copy of it, opened at the mark."""
        own = self._open_log() if is_last and mark.anchor_end else None
        if own and not own.holds(mark):
            own.close()
            own = None
        file = None
        if mark.anchor_end:
            file = self._copy_holding(mark, listed, may_be_backdated=own is None)
            if file and own and self._is_mere_copy(file, own):
                file.close()
                file = None
        if file is None and mark.inode not in (0, self._inode_of_log()):
            file = next(self._renamed(mark, listed, is_last), None)
        if file and own:
            own.close()
        if file := file or own:
            file.seek(mark.offset)
        return file

    def _renamed(
        self, mark: FilePosition, listed: list[Rotation], is_last: bool
    ) -> Iterator[LogFile]:
        for path in beside(self.path, mark.inode):
            with suppress(OSError):
                file = self._host.open(path)
                if mark.anchor_end:
                    is_same = file.holds(mark)
                else:  # The inode may have been reused, so trust the listing first.
                    is_changed = is_last and file.modified_ns() != mark.modified_ns
                    is_listed = is_changed and any(each.path == path for each in listed)
                    is_same = path.name.startswith(self.path.name) and not (
                        is_listed or file.unpacker
                    )
                if is_same and not self._host.follower_of(file.inode):
                    yield file
                else:
                    file.close()

    def _copy_holding(
        self, mark: FilePosition, listed: list[Rotation], may_be_backdated: bool
    ) -> LogFile | None:
        """The rotation that has the content of `mark`. Of several, the first made after it."""
        unread = [each for each in listed if not self._host.follower_of(each.inode)]
        candidates = [each for each in unread if each.modified_ns >= mark.modified_ns]
        if may_be_backdated:
            older = [each for each in reversed(unread) if each.modified_ns < mark.modified_ns]
            near = [each for each in older if mark.modified_ns - each.modified_ns < _BACKDATED_NS]
            new = set(self.past.after(listed)).difference(near[:_MAX_BACKDATED])
            candidates += near[:_MAX_BACKDATED] + [each for each in older if each in new]
        for rotation in candidates:
            with suppress(OSError):
                file = self._open_rotation(rotation)
                if file.holds(mark):
                    return file
                file.close()
        return None

    def _is_mere_copy(self, copy: LogFile, own: LogFile) -> bool:
        """Whether the log still has all of `copy`, as it does just before a truncation."""
        if copy.unpacker or copy.inode == own.inode or own.read_at(0, len(copy.head)) != copy.head:
            return False
        start = max(0, copy.size() - ANCHOR_BYTES)
        ending = copy.read_at(start, ANCHOR_BYTES)
        is_rewritten = start < _REPEATABLE_BYTES and own.modified_ns() > copy.modified_ns()
        return own.read_at(start, len(ending)) == ending and not is_rewritten

    def _has_shorter_copy(self, file: LogFile, listed: list[Rotation]) -> bool:
        """Whether its copy was read whole, and more that came just before the truncation."""
        earlier = [each for each in listed if each.age <= file.position.modified_ns]
        with suppress(ListingOutdated):
            return bool(earlier) and self._starts_like(earlier[-1], file)
        return False

    def _starts_like(self, rotation: Rotation, file: LogFile) -> bool:
        with suppress(OSError), closing(self._open_rotation(rotation)) as copy:
            return bool(copy.head) and copy.head.startswith(file.head[: len(copy.head)])
        return False

    def _was_emptied_unseen(self, mark: FilePosition, listed: list[Rotation]) -> bool:
        """Whether a log that was empty has been written and emptied, with no copy to be found."""
        with suppress(OSError):
            status = self.path.stat()
            if (status.st_ino, status.st_size) == (mark.inode, 0):
                return status.st_mtime_ns != mark.modified_ns and not self.past.after(listed)
        return False

    def _alert_lost(self) -> None:
        self._host.alert(
            f"{self.path} was replaced, and no rotation has what was being read: "
            "any lines that it had gained are missed"
        )

    def _note_unreadable(self, file: LogFile) -> bool:
        is_new = (identity := (file.inode, file.modified_ns())) not in self._unreadable
        self._unreadable.add(identity)
        return is_new

    def _inode_of_log(self) -> int | None:
        try:
            return self.path.stat().st_ino
        except FileNotFoundError:
            return None

    def _open_log(self) -> LogFile | None:
        try:
            return self._host.open(self.path)
        except FileNotFoundError:
            return None

    def _follow(self, file: LogFile) -> LogFile:
        """Make `file` the last. If any log has it open already, reading goes on from there."""
        if other := self._host.follower_of(file.inode):
            file.close()
            file = other.hand_over(file.inode)
        self.files.append(file)
        self._host.watch(self, file)
        self._since = None
        return file

    def _release(self, file: LogFile) -> LogFile:
        if file is self.files[-1] and self._since is None:
            self._since = self._since_of(file.position)
        self.files.remove(file)
        self._host.unwatch(file)
        return file

    def _has_successor(self, file: LogFile) -> bool:
        return any(other.size() for other in self.files[self.files.index(file) + 1 :])

    def _is_finished(self, file: LogFile) -> bool:
        """Whether it holds lines back for a writer that is quiet, or has gone to a newer file."""
        if (patience := file.lines.patience) is None:
            return False
        is_complete = file.unpacker is not None or file.size() == file.read_to
        is_quiet = time.monotonic() - file.last_growth >= patience
        return is_quiet or (is_complete and self._has_successor(file))

    def _is_silent(self, file: LogFile) -> bool:
        patience = QUIET_SECONDS if file.unpacker or file.is_deleted() else _LINGER_SECONDS
        return file.lines.patience is None and time.monotonic() - file.last_growth > patience

    def _is_abandoned(self, file: LogFile) -> bool:
        """Whether a file that has been read to its end was rotated away, and its writer is gone."""
        if file is self.files[-1] or file.lines.patience is not None:
            return False
        is_surplus = len(self.files) - self.files.index(file) > _MAX_LINGERING + 1
        return is_surplus or (self._is_silent(file) and self._has_successor(file))


class ListingOutdated(Exception):
    """A rotation came between a listing and its use. Nothing has changed: take the step again."""


def _from(file: LogFile | None, listed: list[Rotation]) -> list[Rotation]:
    """`file` and those after it, if it is listed."""
    inodes = [each.inode for each in listed]
    return listed[inodes.index(file.inode) :] if file and file.inode in inodes else []


def _trusted(listed: list[Rotation], index: int | None) -> list[Rotation]:
    """Those after `index`. A doubtful name counts if ours has one, or if one is compressed."""
    is_proven = (index is not None and listed[index].is_doubtful) or any(
        each.is_doubtful and each.path.suffix in PACKED_SUFFIXES for each in listed
    )
    later = listed if index is None else listed[index + 1 :]
    return [each for each in later if is_proven or not each.is_doubtful]
