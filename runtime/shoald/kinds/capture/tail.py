"""`tail`: the lines of a growing file, or of all that match a glob, each once and whole.

The bookmark has a part for each log: a list of `FilePosition`s, or marks, for its open files. The
part of a plain path is called "". With a glob, that part has the time before which no log is new.
A second part for each log, whose name ends in " past", has the times of its `PastRotations`.
"""

import glob
import logging
import os
import re
import resource
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from datetime import tzinfo
from functools import partial
from pathlib import Path
from typing import ClassVar
from urllib.parse import quote, unquote

from shoal.errors import BoardFull, ShoalError
from shoald.kinds.capture._base import CapturedKeys, Sample, Start
from shoald.kinds.capture._bookmark import Bookmark
from shoald.kinds.capture._feed import BEAT_SECONDS, UNWRITABLE, Feed
from shoald.kinds.capture._followed_log import (
    FollowedLog,
    ListingOutdated,
    file_time_now,
    time_mark,
)
from shoald.kinds.capture._inotify import Inotify
from shoald.kinds.capture._joining import PlacedRecord
from shoald.kinds.capture._lines import NOTHING, LineCapture, LineParser
from shoald.kinds.capture._logfile import LogFile
from shoald.kinds.capture._rotations import is_rotation_among
from shoald.kinds.capture._unpacking import PACKED_SUFFIXES
from shoald.needs import Needs

log = logging.getLogger(__name__)

MAX_LOGS = 1000
_MISSING_SECONDS = 60.0  # longer than a rotation leaves a log away
_PAST = " past"  # a log's own part has no space in its name
_WILDCARD = re.compile(r"[*?]|\[.+\]")


class TailCapture(LineCapture, frozen=True, kw_only=True, tag="tail"):
    """The lines of a growing file, or of several.

    - A file that does not exist yet is read from its start when it appears.
    - One that is missing for a minute raises an alert, and shows in `shoal status` and `why`. If it
      has existed, the daemon is `degraded` until it is back. For a log that may well be absent,
      write a glob, such as `app.lo[g]`.
    - A line that arrives in several writes is one event. A last line with no newline is read after
      5 s of quiet, or once the next file has content.
    - If the file is renamed and its writer goes on, both files are followed, the old one until it
      has been quiet for 5 minutes.
    - If it is truncated or rewritten, it is read from its start, after any unread lines in a
      `copytruncate` copy.
    - If it was rotated while Shoal was down or behind, the rest of the old file is read, then each
      rotation since, and then the new file.
    - If a rotation is gone, damaged or unreadable, an alert says that lines are missed, and the
      rest are read.

    Rotations may be:

    - Numbered or dated, as in `app.log.1`, `app.log-20240301`, `app.log.2024-03-01_10`,
      `app-20240301.log` and `app.log.old`.
    - Numbered before the suffix, as in `app.1.log`. Another worker's log may look like that, so
      these count only if one is compressed, or is the file that was being read.
    - Compressed, as `.gz`, `.bz2`, `.xz` or `.lzma`. `.zst`, `.lz4`, `.zip` and `.Z` need the
      program `zstd`, `lz4` or `gzip`.
    - In a directory inside the log's own that has no log of the same name, or in an `olddir` of
      `/etc/logrotate.conf` or `/etc/logrotate.d`.

    A file is known again by the last 512 bytes that were seen in it. An empty one has none, so
    while a log is empty, a rotation that is deleted unread can go unnoticed. `copytruncate` itself
    loses what is written between its copy and its truncation.
    """

    path: Path
    """The file, or a glob.

    In a glob, `**` stands for any depth of directories. A file that appears later is read from its
    start. Rotations and compressed files that match are read once, as part of their own log, and a
    file that is renamed keeps its position. Up to 1,000 logs are followed. One that cannot be read
    raises an alert, and does not stop the others.
    """
    start: Start = "end"
    """Where to begin, at the first start only."""

    key_meanings: ClassVar = {
        "NAME": "Each line.",
        "NAME.path": "With a glob, the log that the line is from.",
    }

    @property
    def glob(self) -> str | None:
        """`path` as a glob, if it is one. The part of it that exists as written is literal."""
        root = next(each for each in (self.path, *self.path.parents) if os.path.lexists(each))
        rest = str(self.path.relative_to(root))
        return os.path.join(glob.escape(str(root)), rest) if _WILDCARD.search(rest) else None

    def matches(self, pattern: str, known: Iterable[Path] = ()) -> list[Path]:
        """The logs that match, without their rotations."""
        names = {*glob.iglob(pattern, recursive=True), str(self.path)}
        paths = {Path(name) for name in names if not name.endswith(PACKED_SUFFIXES)}
        logs = paths.union(known)
        new = paths.difference(known)
        return sorted(
            path for path in new if os.path.isfile(path) and not is_rotation_among(path, logs)
        )

    def keys(self, name: str) -> CapturedKeys:
        written = (name, f"{name}.path") if self.glob else (name,)
        return CapturedKeys(written, only=written, are_events=True, fields=self.groups)

    def needs(self, directory: Path) -> Needs:
        if (pattern := self.glob) is None:
            return Needs(reads=[self.path])
        return Needs(reads=self.matches(pattern), visible=[self.path])

    def warnings(self, directory: Path, zone: tzinfo) -> Iterator[str]:
        if pattern := self.glob:
            if not self.matches(pattern):
                yield f"no file matches {self.path} yet"
        elif not os.path.exists(self.path):
            yield _about_missing(self.path)
        elif not self.path.is_file():
            yield f"{self.path} is not a regular file"

    def replay(
        self, name: str, path: Path, zone: tzinfo, on_bad: Callable[[str], None]
    ) -> Iterator[Sample]:
        source = {f"{name}.path": str(path.absolute())} if self.glob else {}
        for sample in super().replay(name, path, zone, on_bad):
            yield Sample(sample.time, sample.values | source)

    def run(self, feed: Feed) -> None:
        try:
            with (
                Bookmark(feed, f"tail {self.path}") as bookmark,
                closing(_LogFollower(feed, self, bookmark)) as tail,
            ):
                tail.start()
                feed.context.ready()
                while True:
                    tail.step()
        except OSError as error:
            if error.strerror is None:
                raise
            path = error.filename or self.path
            raise ShoalError(f"cannot read {path}: {error.strerror}") from None


def _about_missing(path: Path) -> str:
    return f"{path} does not exist" + ", nor does its directory" * (not os.path.isdir(path.parent))


class _LogFollower:
    """Finds the logs, wakes those that have changed, and commits their lines."""

    def __init__(self, feed: Feed, spec: TailCapture, bookmark: Bookmark) -> None:
        self._feed = feed
        self._spec = spec
        self._glob = spec.glob
        self._bookmark = bookmark
        self._parser = LineParser(spec, feed.zone, self._on_flaw)
        self._pacer = feed.pacer(feed.name)
        self._inotify = Inotify()
        self._logs: dict[Path, FollowedLog] = {}
        self._by_inode: dict[int, FollowedLog] = {}
        self._by_watch: dict[int, FollowedLog] = {}
        self._awake: list[FollowedLog] = []
        self._failing: set[Path] = set()
        self._next_sweep = 0.0
        self._new_since = file_time_now()
        self._part_owner: FollowedLog | None = None  # the log whose marks the part key may hold
        self._reading: LogFile | None = None

    def start(self) -> None:
        parts = self._bookmark.resume()
        if isinstance(parts, list):  # format 1
            parts = {"": parts}
        if self._glob:
            _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        if parts is None:
            for path in (
                self._spec.matches(self._glob)[:MAX_LOGS] if self._glob else [self._spec.path]
            ):
                self._guarded(self._add(path), lambda log: log.begin(self._spec.start == "end"))
        else:
            if self._glob:
                self._new_since = next((mark[2] for mark in parts.pop("", ())), self._new_since)
            for name in [name for name in parts if not name.endswith(_PAST)]:
                path = Path(unquote(name, errors="surrogateescape")) if name else self._spec.path
                marks, past = parts[name], parts.get(name + _PAST)
                self._guarded(self._add(path), partial(FollowedLog.resume, marks=marks, past=past))
        if not any(os.path.exists(path) for path in self._logs):
            log.warning("%s does not exist: waiting for it", self._spec.path)
        self.moved()

    def step(self) -> None:
        """Reading comes first, since a line is what has most likely ended the last wait."""
        self._awake = [log for log in self._awake if self._guarded(log, FollowedLog.step)]
        self._feed.tick()
        patience = 0.0 if self._awake else self._next_sweep - time.monotonic()
        if self._feed.wait_readable(self._inotify.fd, patience):
            watches = self._inotify.take()
            woken = [self._by_watch[watch] for watch in watches if watch in self._by_watch]
            self._awake = list(dict.fromkeys([*self._awake, *woken]))
            if len(woken) < len(watches):  # a file has arrived in a directory
                self._next_sweep = min(self._next_sweep, time.monotonic() + len(self._logs) / 1e4)
        if time.monotonic() >= self._next_sweep:
            self._sweep()

    def close(self) -> None:
        for followed in self._logs.values():
            followed.close()
        self._inotify.close()

    def _sweep(self) -> None:
        """Look at every log, since not every change makes an inotify event."""
        if self._glob:
            for over in [each for each in self._logs.values() if each.is_over]:
                self._logs.pop(over.path).close()
                self._new_since = file_time_now()
                self.moved()
            for path in self._spec.matches(self._glob, self._logs.keys()):
                if len(self._logs) >= MAX_LOGS:
                    self._feed.alert(f"over {MAX_LOGS:,} logs match, so {path} is not read", "many")
                    break
                self._add(path)
        elif followed := self._logs.get(self._spec.path):
            self._report_absence(followed)
        for directory in {path.parent for path in (self._spec.path, *self._logs)}:
            self._inotify.watch_arrivals(directory)
        self._awake = list(self._logs.values())
        self._next_sweep = time.monotonic() + BEAT_SECONDS * (1 + len(self._logs) / 100)

    def _report_absence(self, followed: FollowedLog) -> None:
        if followed.seconds_missing <= _MISSING_SECONDS:
            self._feed.failures.found()
        elif followed.has_existed:
            self._feed.failures.missing(f"{followed.path} has gone", is_awaited=False)
        else:
            self._feed.failures.missing(_about_missing(followed.path), is_awaited=True)

    def _add(self, path: Path) -> FollowedLog:
        self._logs[path] = FollowedLog(path, self, self._new_since)
        return self._logs[path]

    def _guarded(self, followed: FollowedLog, work: Callable[[FollowedLog], bool | None]) -> bool:
        """Whether there may be more to do. One log of a glob that fails does not stop the rest."""
        try:
            is_busy = bool(work(followed))
        except ListingOutdated:
            return True
        except OSError as error:
            if not self._glob:
                raise
            if followed.path not in self._failing:
                self._failing.add(followed.path)
                self.alert(f"cannot read {followed.path}: {error.strerror}")
            return False
        self._failing.discard(followed.path)
        return is_busy

    def open(self, path: Path) -> LogFile:
        return LogFile(path, self._spec, self._feed.tick)

    def watch(self, log: FollowedLog, file: LogFile) -> None:
        file.watch = self._inotify.watch_writes(file.fd)
        self._by_inode[file.inode] = self._by_watch[file.watch] = log

    def unwatch(self, file: LogFile) -> None:
        self._inotify.forget(file.watch)
        self._by_watch.pop(file.watch, None)
        del self._by_inode[file.inode]

    def follower_of(self, inode: int) -> FollowedLog | None:
        return self._by_inode.get(inode)

    def alert(self, message: str) -> None:
        self._feed.alert(message)

    def moved(self) -> None:
        """Commit the marks of every log."""
        parts: dict[str, object] = {}
        for each in self._logs.values():
            name = self._part_name(each)
            parts[name], parts[name + _PAST] = each.marks, each.past.times
        if self._glob:
            parts[""] = [time_mark(self._new_since)]
        self._feed.insist(self._pacer, self._bookmark.entries(parts))
        self._part_owner = None

    def publish(self, log: FollowedLog, file: LogFile, records: Iterable[PlacedRecord]) -> None:
        """Commit each event with the position after it."""
        if self._part_owner not in (None, log):
            self.moved()
        self._part_owner, self._reading = log, file
        feed, pacer, parse, mark = self._feed, self._pacer, self._parser.parse, file.mark
        key, transaction, make_room = feed.name, feed.board.transaction, pacer.make_room
        part_key, part = self._bookmark.part_key, [self._part_name(log), log.marks]
        source = {f"{key}.path": unquote(self._part_name(log))} if self._glob else {}
        committed, size, written, counted = mark[0], 0, 0, 0
        try:
            for end, record in records:
                start, mark[0] = mark[0], end
                try:
                    value = parse(record)
                    if value is NOTHING:
                        continue
                    make_room()
                    try:
                        with transaction() as tx:
                            tx.set(key, value)
                            tx.set(part_key, part)
                            for name in source:
                                tx.set(name, source[name])
                    except BoardFull:
                        feed.insist(pacer, {key: value, part_key: part, **source})
                    committed, size, written = end, size + end - start, written + 1
                except UNWRITABLE as error:  # the parser's, or the board's
                    feed.wrote(written - counted)  # first, so that only bad lines in a row add up
                    counted = written
                    feed.refused(file.place(end), error)
                    feed.tick()
            mark[0] = file.lines.settled
            if mark[0] != committed or not written:
                feed.insist(pacer, {part_key: part})
        finally:
            feed.wrote(written - counted)
        pacer.weigh(size, written)

    def _part_name(self, followed: FollowedLog) -> str:
        return quote(bytes(followed.path)) if self._glob else ""  # a name need not be UTF-8

    def _on_flaw(self, why: str) -> None:
        assert self._reading is not None
        self._feed.bad(f"{self._reading.place(self._reading.mark[0])}: {why}")
