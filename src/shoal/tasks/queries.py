"""Reading a bus's tasks and attempts. The library, the CLI and HTTP all ask here."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from heapq import nlargest
from typing import TYPE_CHECKING, Any, Self

from shoal.board import Board, decode, to_json
from shoal.errors import BoardClosed, BoardFull
from shoal.tasks._claim import Claimer
from shoal.tasks._retention import finished
from shoal.tasks._transitions import Transitions
from shoal.tasks.fleet.collector import StatsCollector
from shoal.tasks.fleet.registry import WorkerRegistry
from shoal.tasks.fleet.stats import KindStats
from shoal.tasks.fleet.stuck import StuckDetector
from shoal.tasks.keys import slug
from shoal.tasks.queue import rank
from shoal.tasks.record import ENDINGS, Attempt, TaskRecord
from shoal.tasks.store import Store
from shoal.tasks.task import STATE_FILTERS, STATES, ResultDropped, Status

if TYPE_CHECKING:
    from shoal.tasks.bus import TaskBus


class TaskQueries:
    """The calls of TaskBus that read tasks."""

    board: Board
    _store: Store
    _transitions: Transitions
    _registry: WorkerRegistry
    _stats: StatsCollector
    _stuck: StuckDetector
    _claimer: Claimer

    def status(self, task_id: str) -> Status:
        keys, name = self._store.keys, slug(task_id)
        view = self._claimer.view
        while True:
            found = self.board.get_many([keys.open_ + name, keys.done_ + name])
            if not found:
                raise self._store.unknown(task_id)
            if keys.done_ + name in found:
                record = TaskRecord(*found[keys.done_ + name])
                return _status(record, record.state, None, self._stats.by_kind(), time.time())
            with suppress(BoardFull):  # its result waits for room
                self._transitions.settle(task_id)
            by_kind = self._stats.by_kind()
            with self._claimer.lock:
                now = view.sync()
                if (key := keys.open_ + name) in view.records:
                    record = view.records[key]
                    state, why = self._state(key, record, now)
                    if why:
                        self._registry.alert(*self._stuck.alert_for(record, why))
                    return _status(record, state, why, by_kind, now)

    def tasks(
        self, state: str | None = None, kind: str | None = None, limit: int | None = None
    ) -> list[Status]:
        """The unfinished tasks and then the finished, newest first. "unfinished" is a state too."""
        if state not in (None, *STATE_FILTERS):
            raise ValueError(f"{state!r} is not a state: they are {', '.join(STATES)}")
        by_kind, now = self._stats.by_kind(), time.time()
        rows = [] if state in ENDINGS else sorted(self._unfinished(), key=lambda r: -r[0].serial)

        def is_wanted(record: TaskRecord, its_state: str) -> bool:
            return kind in (None, record.kind) and state in (None, "unfinished", its_state)

        wanted = [row for row in rows if is_wanted(*row[:2])]
        room = sys.maxsize if limit is None or limit < 0 else limit - len(wanted)
        if state in (None, *ENDINGS) and room > 0:
            listed = {record.id for record, _, _ in rows}
            done = finished(self.board, self._store.keys)
            done = (t for t in done if t.id not in listed and is_wanted(t, t.state))
            wanted += [(t, t.state, None) for t in nlargest(room, done, lambda t: t.ended or 0.0)]
        return [_status(*row, by_kind, now) for row in wanted[:limit]]

    def counts(self) -> dict[str, dict[str, int]]:
        """How many unfinished tasks there are, by kind and state."""
        counts: dict[str, dict[str, int]] = {}
        for (kind, state), n in Counter((t.kind, s) for t, s, _ in self._unfinished()).items():
            counts.setdefault(kind, {})[state] = n
        return counts

    def dropped(self) -> int:
        """How many results have been dropped unread, because the board had no room."""
        return int(self.board.get(self._store.keys.dropped, 0))

    def ready(self, limit: int | None = None) -> list[TaskRecord]:
        """The tasks that wait only for a worker, in the order in which they should go."""
        with self._claimer.lock:
            self._claimer.view.sync()
            return sorted(self._claimer.view.ready.values(), key=rank)[:limit]

    def attempts(self, after: int | None = None) -> "AttemptFeed":
        """Follow the ends of attempts: from now on, or `after` an earlier feed's `cursor`."""
        return AttemptFeed(self.board, self._store.keys.attempts, after)

    def _unfinished(self) -> Iterator[tuple[TaskRecord, str, str | None]]:
        view = self._claimer.view
        with self._claimer.lock:
            now = view.sync()
            any_stuck = any(self._stuck.reason(record, now) for record in self._stuck.candidates())
            for key, record in view.records.items():
                yield record, *self._state(key, record, now, any_stuck)

    def _state(
        self, key: str, record: TaskRecord, now: float, maybe_stuck: bool = True
    ) -> tuple[str, str | None]:
        if record.state == "running":
            return "running", None
        if maybe_stuck and (why := self._stuck.reason(record, now)):
            return "stuck", why
        return "ready" if key in self._claimer.view.ready else "waiting", None


def describe_task(bus: "TaskBus", task_id: str) -> dict[str, Any]:
    """A task's status, its payload and, once it is done, its result, all fit for JSON."""
    status = bus.status(task_id)
    facts = status.as_dict() | {"payload": to_json(bus.payload(task_id))}
    if status.state == "done":
        record = bus._store.results.find(task_id)  # which, unlike `result`, leaves it unread
        if record and (result := record.result or record.blob):
            facts["result"] = to_json(decode(result))
        else:
            facts["error"] = str(ResultDropped(task_id))
    return facts


def slowness(bus: "TaskBus") -> Callable[[str, float], bool]:
    """A test of whether so many seconds is slow for a kind, by what is usual at present."""
    by_kind = bus._stats.by_kind()
    return lambda kind, seconds: kind in by_kind and by_kind[kind].is_slow(seconds)


class AttemptFeed:
    """A feed of the attempts that end. `missed` counts those that it fell too far behind for."""

    def __init__(self, board: Board, key: str, after: int | None) -> None:
        if after is None:
            entry = board.read(key)
            after = entry.version if entry else 0
        self.cursor = after
        self.missed = 0
        self._watch = board.watch(key, after={key: after})

    def batch(self, timeout: float | None = None) -> list[Attempt]:
        """What has ended since the last call; empty if the time runs out, or once it is closed."""
        try:
            changes = self._watch.batch(timeout)
        except BoardClosed:
            return []
        if changes:
            self.cursor = changes[-1].version
            self.missed += sum(change.missed for change in changes)
        return [Attempt(*change.value) for change in changes if change.value]

    def close(self) -> None:
        self._watch.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _status(
    t: TaskRecord, state: str, why: str | None, by_kind: dict[str, KindStats], now: float
) -> Status:
    timed = t.started is not None and state in ("running", "done")
    slow = timed and by_kind.get(t.kind, KindStats()).is_slow((t.ended or now) - (t.started or 0.0))
    same = "attempt attempts priority reward affinity core durable worker version pid submitter "
    same += "submitted ready_at started ended cpu exception traceback"
    copied = {name: getattr(t, name) for name in same.split()}
    return Status(t.id, t.kind, state, why or t.error, slow, after=tuple(t.after or ()), **copied)
