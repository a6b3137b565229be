"""Where in each key a new rule loop begins, and what the key held there."""

from collections.abc import Collection, Iterable
from math import inf

from shoal.board import Board, Change, Entry
from shoal.decide.engine import Write
from shoal.decide.saved_state import CLOCK
from shoald.process import rule_keys
from shoald.process.steady_clock import SteadyClock


class StartingPoint:
    """A key with a stored cursor goes on from it. Any other was absent, or is new to the rules.

    Writes from before any rule read a key are not events. Nor is a value that had been deleted or
    had expired by then a state, though the key's history still holds it.
    """

    def __init__(
        self,
        board: Board,
        clock: SteadyClock,
        captures: Collection[str],
        stopped_at: float | None,
        keys: Iterable[str],
    ) -> None:
        self._board, self._clock, self._captures = board, clock, captures
        self._stopped_at = stopped_at
        self._ended_in: int = board.get(rule_keys.READ, 0)
        last = board.read(rule_keys.state_key(CLOCK))  # which each commit of the rules writes
        self._last_commit = last.commit if last else 0
        self._restored: dict[str, list[float]] = board.get(rule_keys.RESTORED, {})
        self.cursors: dict[str, int] = {}  # the version to read on from
        self.values: list[Write] = []  # at the cursors
        self.overwritten: set[str] = set()  # the keys whose value at the cursor is no longer kept
        self.restored: set[str] = set()  # those whose value is from before a reboot
        self.writes: dict[str, int | None] = {}  # of cursors, for the first commit
        self._may_have_ended: set[str] = set()
        for key in keys:
            self._add(key)
        kept = set(map(rule_keys.cursor_key, self.cursors))
        self.writes |= {key: None for key in board.keys(rule_keys.CURSOR + "*") if key not in kept}

    def _add(self, key: str) -> None:
        cursor: int | None = self._board.get(rule_keys.cursor_key(key))
        if cursor is None and key != rule_keys.INBOX:
            return self._add_without_cursor(key)
        self.cursors[key] = cursor = cursor or 0
        entries = self._board.history(key, after=max(0, cursor - 1))
        if entries and entries[0].version == cursor:
            self._add_value(entries[0])
        elif cursor:
            self.overwritten.add(key)

    def _add_without_cursor(self, key: str) -> None:
        history = self._board.history(key)  # of its present life
        if old := [entry for entry in history if self._is_old(entry)]:
            self.cursors[key] = self.writes[rule_keys.cursor_key(key)] = old[-1].version
            return self._add_value(old[-1])
        self.cursors[key] = 0
        self._may_have_ended.add(key)

    def past_writes(self, key: str) -> list[tuple[float, object]]:
        """The time and value of each write up to the cursor that the key's history still has."""
        past = (each for each in self._board.history(key) if each.version <= self.cursors[key])
        return [(self._clock.of(self._restored_time(e) or e.time), e.value) for e in past]

    def unread(self, backlog: list[Change]) -> list[Change]:
        """What a watch from the cursors gave, less the lives of keys that were over before."""
        seen = {
            change.key: change.version
            for change in backlog
            if change.key in self._may_have_ended and self._is_old(change)
        }
        unread = [change for change in backlog if change.version > seen.get(change.key, 0)]
        for key in self._may_have_ended.intersection(change.key for change in unread):
            # Even 0 is kept, since the next start would take this one's time for the stop.
            self.writes[rule_keys.cursor_key(key)] = seen.get(key, 0)
        return unread

    def _is_old(self, entry: Entry | Change) -> bool:
        if self._restored_time(entry) is not None:
            return True
        if 0 < self._last_commit < entry.commit:  # whatever the clock has done since
            return False
        if self._stopped_at is None:
            since = -inf if entry.key.partition(".")[0] in self._captures else inf
        else:
            since = self._stopped_at
        return 0 < entry.commit <= self._ended_in or self._clock.of(entry.time) < since

    def _restored_time(self, entry: Entry | Change) -> float | None:
        version, time = self._restored.get(entry.key, (None, None))
        return time if version == entry.version else None

    def _add_value(self, entry: Entry) -> None:
        if (time := self._restored_time(entry)) is not None:
            self.restored.add(entry.key)
        written = self._clock.of(entry.time if time is None else time)
        self.values.append((entry.key, entry.value, entry.version, written, "restore", 0))
