"""`folder`: the JSON files that are dropped into a directory."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from shoal.errors import BoardFull
from shoald.kinds.capture._base import Capture, CapturedKeys, History
from shoald.kinds.capture._bookmark import Bookmark
from shoald.kinds.capture._feed import BEAT_SECONDS, Feed
from shoald.needs import Needs
from shoald.process import rule_keys

MAX_BYTES = 4 << 20
_PATTERN = "*.json"
_BATCH = 100  # files that are written before they are set aside
_QUIET_SECONDS = 5.0  # for which a file that cannot be read may be one that is being written
_SETTLE_SECONDS = 0.05


class FolderCapture(Capture, frozen=True, kw_only=True, tag="folder"):
    """Each `*.json` file in a directory, as one event.

    The directory is looked at twice a second, and a file is read once two looks find it the same,
    the oldest first. It holds one JSON object or array, of up to 4 MiB. Hidden files are left be.

    Once the rules have seen its event, `a.json` is renamed `a.json.done`, which replaces any file
    of that name. Nothing deletes those. A dry run renames nothing.

    A file that cannot be read stays where it is, and holds up no other. It is read again when it
    changes, so it may be written in place, however slowly. After 5 s with no change it is logged,
    and raises an alert, at most one in ten minutes.
    """

    history: History = 256
    path: Path
    """The directory."""

    key_meanings: ClassVar = {"NAME": "Each file's value."}

    def keys(self, name: str) -> CapturedKeys:
        return CapturedKeys((name,), are_events=True, leaves=(name,))

    def needs(self, directory: Path) -> Needs:
        return Needs(writes=[self.path / _PATTERN])

    def run(self, feed: Feed) -> None:
        folder = _Folder(feed, self.path)
        feed.context.ready()
        while True:
            feed.sleep(0 if folder.take_batch() else BEAT_SECONDS)


def _stamp(path: Path) -> str | None:
    """It differs once the file is written or replaced. None if it is gone, or is no file."""
    with suppress(FileNotFoundError):
        if path.is_file():
            status = path.stat()
            return f"{status.st_mtime_ns:020} {status.st_ino} {status.st_size} {path.name!a}"
    return None


class _Folder:
    """A file's stamp is committed with its event, so a kill before the renaming repeats nothing.

    The stamps never go to disk: after a reboot, a file that is still there is read again.
    """

    def __init__(self, feed: Feed, path: Path) -> None:
        self._feed, self._path = feed, path
        self._pacer = feed.pacer(feed.name)
        self._bookmark = Bookmark(feed, f"folder {path}")
        self._taken: list[str] = self._bookmark.resume() or []
        self._listed: set[str] = set()
        self._locked: set[str] = set()  # bad for their mode or owner, which no stamp shows
        self._bad: dict[str, tuple[float, str | None]] = {}  # when to report each stamp, and what

    def take_batch(self) -> bool:
        """Returns whether more files may be waiting."""
        files = self._list()
        self._taken = [stamp for stamp in self._taken if stamp in files]
        self._bad = {stamp: each for stamp, each in self._bad.items() if stamp in files}
        # A writer may yet add a newline or set the time, which would make it a second event.
        steady, self._listed = self._listed.intersection(files), set(files)
        new = sorted(steady.difference(self._taken, self._bad))
        for stamp in [
            each for each in self._locked if each not in files or os.access(files[each], os.R_OK)
        ]:
            self._locked.remove(stamp)
            self._bad.pop(stamp, None)
        for stamp in new[:_BATCH]:
            self._feed.tick()
            self._take(files[stamp], stamp)
        self._set_aside({stamp: files[stamp] for stamp in self._taken})
        for stamp, (due, why) in self._bad.items():
            if why and due <= time.monotonic():
                self._bad[stamp] = due, None
                self._feed.bad(why)
                self._feed.alert(why, lasting="bad file")
        return len(new) > _BATCH

    def _list(self) -> dict[str, Path]:
        try:
            paths = [self._path / name for name in os.listdir(self._path) if name[0] != "."]
        except FileNotFoundError:
            self._feed.alert(f"there is no directory {self._path} yet", lasting="absent")
            return {}
        return {stamp: path for path in paths if path.match(_PATTERN) and (stamp := _stamp(path))}

    def _take(self, path: Path, stamp: str) -> None:
        feed, taken = self._feed, [*self._taken, stamp]
        self._pacer.make_room()
        try:
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
            if _stamp(path) != stamp:  # it is being written, so it will be listed as another
                return
            if len(data) > MAX_BYTES:
                raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
            if not isinstance(value := json.loads(data), dict | list):  # "12" may be half of "1234"
                raise ValueError("it holds no JSON object or array")
            feed.insist(self._pacer, {feed.name: value} | self._bookmark.entries(taken))
        except (OSError, ValueError, RecursionError, BoardFull) as error:
            why = f"{path} is passed over until it changes: {error}"
            self._bad[stamp] = time.monotonic() + _QUIET_SECONDS, why
            if not os.access(path, os.R_OK):
                self._locked.add(stamp)
            return
        self._taken = taken
        self._pacer.weigh(len(data))
        feed.wrote()

    def _set_aside(self, files: dict[str, Path]) -> None:
        """Only once what the rules decided is on disk, or a power cut could lose the events."""
        feed = self._feed
        if not files or feed.context.dry_run:
            return
        events = rule_keys.PendingWrites(feed.board, filter(feed.is_followed, [feed.name]))
        while not events.are_settled():
            feed.sleep(_SETTLE_SECONDS)
        for stamp, path in files.items():
            try:
                if _stamp(path) == stamp:
                    path.rename(f"{path}.done")
            except OSError as error:
                why = f"cannot rename {path}, so a reboot would read it again: {error.strerror}"
                feed.alert(why, lasting="rename")
