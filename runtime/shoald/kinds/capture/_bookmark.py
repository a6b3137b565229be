"""How far a source has been read.

The position is on the board, where it changes in the same transaction as the event, so a restart
neither loses nor repeats one. A reboot empties the board, with the events that the rules had yet to
see. So a position goes to disk only after the rules have passed it and what they decided is in the
task journal: after a reboot some events may repeat, and none is lost.

A position may be a table of parts, such as one for each log. An event then rewrites only its own
part, under a second key, so that it costs the same however many parts there are.
"""

import json
import os
import time
import zlib
from typing import Any, NamedTuple, Self

from shoal.errors import ShoalError
from shoal.storage import atomic_write
from shoald.kinds.capture._feed import ABSENT, Feed
from shoald.process import rule_keys

FORMAT = 2
_SAVE_SECONDS = 2.0
_SETTLE_SECONDS = 2.0


class _Checkpoint(NamedTuple):
    """A position that is waiting to go to disk."""

    record: list[Any]
    events: rule_keys.PendingWrites  # those that it has passed


class Bookmark:
    """The position in `source`. One that was kept for another source is ignored."""

    def __init__(self, feed: Feed, source: str) -> None:
        self.key = f"shoal.capture.{feed.name}.position"
        self.part_key = f"{self.key}.part"  # [name, position], which overrides that part of `key`
        self.event_keys = {feed.name}
        self._feed = feed
        self._board = feed.board
        self._source = zlib.crc32(os.fsencode(source))
        self._path = feed.context.state_dir / "capture" / f"{feed.name}.json"
        self._checkpoint: _Checkpoint | None = None
        self._taken = 0, 0  # the versions of the position that was last made a checkpoint
        self._due = 0.0

    def __enter__(self) -> Self:
        self._feed.on_tick = self._save_when_due
        return self

    def __exit__(self, *_: object) -> None:
        """Captures are stopped before the rules, so wait briefly to save the last position."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        while self._feed.context.stopping.is_set() and time.monotonic() < deadline:
            if self._save():
                break
            time.sleep(0.01)

    def resume(self) -> Any:
        """The last position, or None at the first start."""
        record, place = self._on_board(), self.key
        try:
            if record is None:
                place = str(self._path)
                record = json.loads(self._path.read_bytes())
            if record[0] > FORMAT:
                raise ShoalError(f"{place} is in format {record[0]}, from a newer Shoal")
            _, source, position = record
        except FileNotFoundError:
            return None
        except (ValueError, TypeError, LookupError):
            raise ShoalError(f"{place} is damaged: remove it to start afresh") from None
        return position if source == self._source else None

    def record(self, position: object) -> list[object]:
        """What to write to `key`, in the transaction that writes the event."""
        return [FORMAT, self._source, position]

    def move(self, position: object) -> None:
        """Move the position without writing an event."""
        self._feed.write(self.entries(position))

    def entries(self, position: object) -> dict[str, object]:
        """What to write for a whole position."""
        return {self.key: self.record(position), self.part_key: ABSENT}

    def _on_board(self) -> Any:
        record, part = self._board.get(self.key), self._board.get(self.part_key)
        if record and part and isinstance(record[-1], dict):
            record[-1][part[0]] = part[1]
        return record

    def _save_when_due(self) -> None:
        if time.monotonic() >= self._due:
            self._save()

    def _save(self) -> bool:
        """Take a checkpoint, and write it once that is safe. True if the disk is up to date."""
        if self._checkpoint is None:
            latest = self._board.version(self.key), self._board.version(self.part_key)
            if not latest[0] or latest == self._taken:
                return True
            followed = filter(self._feed.is_followed, self.event_keys)
            events = rule_keys.PendingWrites(self._board, followed)
            self._checkpoint, self._taken = _Checkpoint(self._on_board(), events), latest
        if self._checkpoint.events.are_settled():
            self._write(self._checkpoint.record)
            self._checkpoint, self._due = None, time.monotonic() + _SAVE_SECONDS
        return False

    def _write(self, record: list[Any]) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self._path) as file:
                file.write(json.dumps(record).encode())
        except OSError as error:  # a full disk is just when the log must still be watched
            self._taken = 0, 0
            self._feed.bad(f"cannot save the position in {self._path}: {error.strerror}")
