"""Making room on a board that has filled up.

Results that have been read go first, as the board's spare keys. Then the oldest unread ones are
dropped, which is counted and alerted. Those that are held never go. A large result leaves its
record behind, for as long as there is room for that.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import NamedTuple, TypeVar

from shoal.board import Board, Transaction
from shoal.board.spare import free_spare, keeping_unread
from shoal.errors import BoardFull
from shoal.tasks._alerts import alert_hourly
from shoal.tasks._core import WriteMeter, delete_unchanged
from shoal.tasks._dropped import DroppedResults
from shoal.tasks._retention import finished, held_names, is_held
from shoal.tasks.keys import Keys, slug
from shoal.tasks.record import TaskRecord

LOOK_EVERY = 1 / 256  # of the board, written
# Tasks leave this much to leases, heartbeats and the board's other users.
HEADROOM_KEYS, HEADROOM_KEYS_SHARE = 2048, 1 / 8
HEADROOM_BYTES, HEADROOM_BYTES_SHARE = 16 << 20, 1 / 32
RESULTS_SHARE = 1 / 8  # payloads leave this much, up to HEADROOM_BYTES, so that tasks can end
RESERVE_KEYS, RESERVE_KEY_BYTES = 12, 8 << 10
TASK_BYTES = 512
BATCH = 256

T = TypeVar("T")


class ResultsHeld(BoardFull):
    """There will be room once the futures and tasks that await other results have had them."""


class _Candidate(NamedTuple):
    is_stub: bool  # its blob has already gone
    ended: float
    name: str
    size: int  # of its record and blob


class Reserve:
    """A few keys full of nothing, given up when a task could not otherwise end."""

    def __init__(self, board: Board, keys: Keys, max_keys: int, size: int) -> None:
        self._board = board
        self._keys = [f"{keys.reserve_}{n}" for n in range(min(RESERVE_KEYS, max_keys // 8))]
        self._bytes = min(RESERVE_KEY_BYTES, size // 512)

    def fill(self) -> None:
        if self._keys and self._keys[-1] not in self._board:
            with suppress(BoardFull), keeping_unread():
                for key in self._keys:
                    self._board.set_if_version(key, bytes(self._bytes), 0)

    def spend(self, write: Callable[[], T]) -> T:
        """Call `write`, and if it finds no room, once more with the reserve's."""
        with suppress(BoardFull):
            return write()
        for key in reversed(self._keys):
            self._board.delete(key)
        try:
            return write()
        finally:
            self.fill()


class Evictor:
    """Writers report what they are about to write. Reading the board's usage is slow, so it is done
    only each time that they have written LOOK_EVERY of the board.
    """

    def __init__(self, board: Board, keys: Keys) -> None:
        self._board = board
        self._keys = keys
        stats = board.stats(keys=False)
        self._max_keys: int = stats["max_keys"]
        self.size: int = stats["memory"]["size"]
        self.reserve = Reserve(board, keys, self._max_keys, self.size)
        self._keys_headroom = min(HEADROOM_KEYS, int(self._max_keys * HEADROOM_KEYS_SHARE))
        self._bytes_headroom = min(HEADROOM_BYTES, int(self.size * HEADROOM_BYTES_SHARE))
        self.dropped = DroppedResults(board, keys, self._max_keys)
        self.meter = WriteMeter(max(1 / self._max_keys, TASK_BYTES / self.size))
        self._oldest: list[_Candidate] = []  # the oldest is last
        self.listed_bytes = 0  # of those
        self._lock = threading.RLock()
        # The slugs of small tasks that were done here, oldest first. Evicting them takes no scan.
        # Each has the version of its done key, if the compiled step stored it unheld, or else 0.
        self.completed_here: deque[tuple[str, int]] = deque(maxlen=self._max_keys)

    def has_room(self, tasks: int, size: int) -> bool:
        return max(self._shortage(tasks, size)) <= 0

    def make_room(self, tasks: int, size: int, new: bool) -> None:
        """Make room for tasks with blobs of `size` bytes. `new` ones may not use the headroom.

        If dropping every unread result would not be enough, it drops none and raises BoardFull.
        """
        if not self.meter.count(tasks, size / self.size):
            return
        with self._lock:
            if new:
                self.reserve.fill()
                self._board.set_if_version(self._keys.dropped, 0, 0)
                if size:
                    self._leave_room_for_results(tasks, size)
            while max(shortage := self._shortage(tasks, size)) > 0:
                if free_spare(self._board):
                    continue
                keys, memory = shortage
                if size and not self._can_free(memory if new else memory - self._bytes_headroom):
                    raise self._refusal(keys, memory, size, new)
                if not self._drop(keys, memory):
                    if new:
                        raise self._refusal(keys, memory, size, new)
                    break
            self.meter.look_after(LOOK_EVERY)

    def evict_some(self) -> bool:
        """Drop an unread result or a few, when a write found no room. False if there are none."""
        with self._lock:
            return self._drop(1, 16 * TASK_BYTES)

    def list_oldest(self, most: int) -> None:
        """Choose the results that `drop_listed` may drop."""
        with self._lock:
            self._scan()
            self._list(self._oldest[-most:])

    def list_all_but_newest(self, kept_bytes: int) -> None:
        """The same, by their size."""
        with self._lock:
            self._scan()
            newest_first = sorted(self._oldest, key=lambda each: -each.ended)
            sizes = accumulate(each.size for each in newest_first)
            self._list(newest_first[sum(total <= kept_bytes for total in sizes) :])

    def drop_listed(self, keys: int, memory: int) -> bool:
        """Drop up to that many keys and bytes of them, or one batch. False if none is left."""
        done_ = self._keys.done_
        with self._lock:
            while names := self._pop_oldest(keys, memory):
                if found := self._board.get_many([done_ + name for name in names]):
                    # Records that outlived their blobs would keep the freed memory in pieces.
                    self._evict([(key.removeprefix(done_), 0) for key in found], whole=True)
                    return True
        return False

    def awaited_would_free(self, size: int, own: Collection[str]) -> bool:
        """Whether `size` bytes would fit once the held results had gone, but for those in `own`."""
        keys = self._keys
        held = held_names(self._board, keys) - set(map(slug, own))
        done = self._board.get_many([keys.done_ + name for name in held])
        names = [key.removeprefix(keys.done_) for key in done]
        sizes = self._sizes([p + name for name in names for p in (keys.done_, keys.blob_)])
        missing = self._shortage(0, size)[1] - self._bytes_headroom
        return sum(sizes.values()) >= (missing if missing > 0 else size)

    def _shortage(self, tasks: int, size: int) -> tuple[int, int]:
        """How many keys, and how many bytes, the tasks would take from the headroom."""
        stats = self._board.stats(keys=False)
        return (
            stats["key_count"] + tasks + self._keys_headroom - self._max_keys,
            size + self._bytes_headroom - stats["memory"]["free"],
        )

    def _refusal(self, keys: int, memory: int, size: int, new: bool) -> BoardFull:
        if keys <= 0:
            free = size + self._bytes_headroom - memory
            why = f"{size:,} bytes are needed, and {free:,} of the board's {self.size:,} are free"
        else:
            why = f"nearly all of the board's {self._max_keys:,} keys are in use"
        what = "more tasks" if new else "the result"
        return BoardFull(f"no room for {what}: {why}. Let some finish, or use a larger board")

    def _leave_room_for_results(self, tasks: int, size: int) -> None:
        keys, memory = self._shortage(tasks, size)
        more = min(HEADROOM_BYTES, int(self.size * RESULTS_SHARE)) - self._bytes_headroom
        if not self._can_free(memory + more):
            raise self._refusal(keys, memory, size, new=True)

    def _can_free(self, memory: int) -> bool:
        if memory > self.listed_bytes:
            self._scan()
        return memory <= self.listed_bytes

    def _drop(self, keys: int, memory: int) -> bool:
        """Drop the oldest unread results, up to that many keys and bytes or one batch."""
        if memory <= 0 and (old := len(self.completed_here) - self._max_keys // 2) > 0:
            self._evict([self.completed_here.popleft() for _ in range(min(keys, old, BATCH))])
            return True
        if not self._oldest:
            self._scan()
        if names := self._pop_oldest(keys, memory):
            self._evict([(name, 0) for name in names])
        return bool(names)

    def _pop_oldest(self, keys: int, memory: int) -> list[str]:
        names: list[str] = []
        while self._oldest and len(names) < BATCH and (len(names) < keys or memory > 0):
            candidate = self._oldest.pop()
            names.append(candidate.name)
            self.listed_bytes -= candidate.size
            memory -= candidate.size
        return names

    def _evict(self, tasks: list[tuple[str, int]], whole: bool = False) -> None:
        """Delete tasks, given as in `completed_here`, and record those that were unread.

        Unless `whole`, one that has a blob loses only that.
        """

        def evict(count_only: bool, tx: Transaction) -> int:
            latest = self.dropped.latest(tx, count_only)
            unread, others = delete_unchanged(tx, self._keys.done_, tasks)
            unread += self._delete(others, whole, tx)
            return self.dropped.add(tx, latest, unread) if unread else 0

        with keeping_unread():
            try:
                total = self.reserve.spend(partial(self._board.transact, partial(evict, False)))
            except BoardFull:
                total = self.reserve.spend(partial(self._board.transact, partial(evict, True)))
        if total:
            with suppress(BoardFull):
                alert_hourly(self._board, self._keys, "dropped", _dropped_alert(self._board, total))

    def _scan(self) -> None:
        """List the finished tasks that nothing holds. One scan serves many evictions."""
        keys, held = self._keys, held_names(self._board, self._keys)
        found = [  # Not the records, which together take many times the memory.
            _Candidate(record.spilled, record.ended or 0.0, name, _size_without_blob(record))
            for record in finished(self._board, keys)
            if (name := slug(record.id)) not in held
        ]
        sizes = self._sizes([keys.blob_ + each.name for each in found if each.is_stub])
        for place, each in enumerate(found):  # Each large one was a stub until its blob is found.
            if blob := sizes.get(keys.blob_ + each.name):
                found[place] = each._replace(is_stub=False, size=blob)
        self._list(sorted(found, reverse=True))

    def _list(self, candidates: list[_Candidate]) -> None:
        self._oldest, self.listed_bytes = candidates, sum(each.size for each in candidates)

    def _sizes(self, keys: list[str]) -> dict[str, int]:
        figures = self._board.stats(keys=keys)["keys"] if keys else {}
        return {key: each["size"] for key, each in figures.items()}

    def _delete(self, names: list[str], whole: bool, tx: Transaction) -> list[str]:
        """Returns the names of those that were unread results."""
        keys, now, unread = self._keys, time.time(), []
        for key, values in tx.get_many([keys.done_ + name for name in names]).items():
            record, name = TaskRecord(*values), key.removeprefix(keys.done_)
            if record.held and is_held(tx, keys, name):
                continue
            has_blob = record.spilled and keys.blob_ + name in tx
            if has_blob:
                tx.delete(keys.blob_ + name)
            if whole or not has_blob:
                tx.delete(key)
            # A failed task's blob is only its payload.
            is_large = record.spilled and record.state == "done"
            is_result = has_blob if is_large else whole or not has_blob
            if record.held and keys.read_ + name in tx:
                tx.delete(keys.read_ + name)
            elif is_result and record.expires > now:
                unread.append(name)
        return unread


def _size_without_blob(record: TaskRecord) -> int:
    return TASK_BYTES // 2 + len(record.result or b"") + len(record.payload or b"")


def _dropped_alert(board: Board, total: int) -> str:
    return (
        f'board "{board.name}" is full, so results that nobody has read are being dropped, oldest '
        f"first ({total:,} so far): read or forget them, lower `keep`, or use a larger board"
    )
