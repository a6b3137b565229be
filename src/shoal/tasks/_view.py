"""One process's view of a bus's unfinished tasks, kept current by a watch.

There is no queue on the board: each claimer orders the tasks for itself, and a claim succeeds only
if the task is as it was seen. So a stale view costs a retry and nothing else. Whoever holds a view
also settles tasks whose lease has lapsed, whose deadline has passed or whose dependency has failed.
"""

import heapq
import math
import time
from collections.abc import Iterable
from typing import Any

from shoal.board import Watch
from shoal.errors import BoardClosed
from shoal.tasks._fleet_interface import Scheduler
from shoal.tasks._groups import TaskGroups
from shoal.tasks._transitions import Transitions
from shoal.tasks.keys import slug
from shoal.tasks.record import TaskRecord, keeps_failures
from shoal.tasks.store import RETRY_SECONDS, TRANSIENT_ERRORS, Store, TransientErrorLog

PROBE_SECONDS = 0.25
FIRST_PROBE_SECONDS = 0.02
SOONEST_PROBE_SECONDS = 0.01  # a lease may have been dated by another machine's clock
SLOW_SYNC_SECONDS = 50e-6
SYNCS_APART = 32  # in multiples of what one costs
OLDEST_VIEW_SECONDS = 0.02
BATCH = 1024
CLOCK_STEP_SECONDS = 1.0


class TaskView:
    """Every unfinished task is in `records`, by its open key. It is also in `running`, `blocked` or
    `ready`, unless it waits for a timer or its turn in a group. Not for two threads at once.

    FastClaim, in cext/tasks, does the work of `_add` and `_drop` for tasks that are simply ready.
    It keeps references to the dicts and to `_timers`, so those are changed only in place.
    """

    def __init__(self, store: Store, transitions: Transitions, scheduler: Scheduler) -> None:
        self._board = store.board
        self._keys = store.keys
        self._transitions = transitions
        self._scheduler = scheduler
        self._dispatch = scheduler.dispatch
        self.records: dict[str, TaskRecord] = {}
        self.ready: dict[str, TaskRecord] = {}
        self.running: dict[str, TaskRecord] = {}
        self.blocked: dict[str, set[str]] = {}  # the ids that each still waits for
        self._dependents: dict[str, set[str]] = {}  # by the id waited for
        self._closed: set[str] = set()  # ids waited for, and just found not to be open
        self._unknown: set[str] = set()  # those that had not ended either
        self._groups = TaskGroups()
        self._timers: list[tuple[float, str, int]] = []
        self._to_settle: dict[str, str] = {}  # the id of each, by its open key
        self._probe_at = self._search_at = self._settle_at = self.good_until = 0.0  # monotonic
        self._synced_at = 0.0
        self._errors = TransientErrorLog()
        self._watch: Watch | None = None

    def close(self) -> None:
        if self._watch is not None:
            self._watch.close()
            self._watch = None
        for key in list(self.records):
            self._drop(key)

    def sync(self) -> float:
        """Catch up with the board. Returns the time at which the view is true."""
        while True:
            try:
                self._read_changes()
            except BaseException:
                self.close()  # changes were taken and not applied, so begin again next time
                raise
            before, now = self._synced_at, time.time()
            self._synced_at = now
            if self._timers and now < before - CLOCK_STEP_SECONDS:
                self._timers.clear()  # the clock has stepped back: work them out again
                self.close()
                continue
            if self._timers and self._timers[0][0] <= now:
                self._fire_timers(now)
            if self.running and time.monotonic() >= self._probe_at:
                self._probe(now)
            if self._unknown and time.monotonic() >= self._search_at:
                # A task may come and go between two looks, and leave the watch nothing to tell.
                self._search_at = time.monotonic() + PROBE_SECONDS
                self._closed |= self._unknown
            if self._closed:
                self._look_for_parents()
            if self._groups.changed:
                self._take_turns()
            if not self._to_settle or time.monotonic() < self._settle_at:
                return now
            self._settle()

    def sync_unless_recent(self) -> float:
        """`sync`, unless that is slow, as over a network, and was done a moment ago."""
        began, now = time.monotonic(), time.time()
        if began < self.good_until and not (self._timers and self._timers[0][0] <= now):
            return now
        now = self.sync()
        if (cost := time.monotonic() - began) > SLOW_SYNC_SECONDS:
            self.good_until = began + min(SYNCS_APART * cost, OLDEST_VIEW_SECONDS)
        return now

    def set_aside(self, records: Iterable[TaskRecord], until: float) -> None:
        """Make withdrawn tasks ready again then, if they are still there."""
        for record in records:
            self._set_timer(until, self._keys.open_ + record.name, record)

    def valid_for(self, now: float) -> float:
        """How long the view stays true if nobody rings the bell."""
        seconds = self._timers[0][0] - now if self._timers else math.inf
        if self.running:
            return min(seconds, self._probe_at - time.monotonic())
        return min(seconds, PROBE_SECONDS) if self.records else seconds

    def withdraw(self, record: TaskRecord) -> None:
        """The task is no longer ready, as when it has been claimed, here or elsewhere."""
        if self.ready.pop(self._keys.open_ + record.name, None):
            self._dispatch.remove(record)

    def unknown_parents(self, key: str) -> list[str]:
        parents = self.blocked.get(key, ())
        return sorted(p for p in parents if self._keys.open_ + slug(p) not in self.records)

    def awaiting_unknown(self) -> list[TaskRecord]:
        """For each id that is waited for and unknown, the oldest task that waits for it."""
        waiting = {min(self._dependents[parent], key=self._submitted) for parent in self._unknown}
        return [self.records[key] for key in waiting]

    def _settle(self) -> None:
        """A task that cannot be settled yet, as on a full disk, must hold up no other."""
        for key, task_id in list(self._to_settle.items()):
            try:
                self._transitions.settle(task_id)
                del self._to_settle[key]
            except BoardClosed:
                raise
            except TRANSIENT_ERRORS as error:
                self._errors.cannot("settle a task", error)
                self._settle_at = time.monotonic() + RETRY_SECONDS
                if isinstance(error, TimeoutError | ConnectionError):
                    # The others would wait as long. Stop, and put this one last for the next try.
                    self._to_settle[key] = self._to_settle.pop(key)
                    return

    def _submitted(self, key: str) -> float:
        return self.records[key].submitted

    def _read_changes(self) -> None:
        open_, records = self._keys.open_, self.records
        if self._watch is None:
            patterns = open_ + "*", *self._scheduler.reset()
            self._watch = self._board.watch(*patterns, current=True, latest=True)
        while True:
            changes = self._watch.batch(0, BATCH)
            for key, value, version, written, _, _ in changes:
                if key in records:
                    self._drop(key)
                elif not key.startswith(open_):
                    if self._scheduler.changed(key, value):
                        self.close()
                        return self._read_changes()
                    continue
                if value is not None:
                    self._add(key, value, version, written)
            if len(changes) < BATCH:
                return

    def _add(self, key: str, values: list[Any], version: int, written: float) -> None:
        record = self.records[key] = TaskRecord(*values)
        record.name, record.revision = key.removeprefix(self._keys.open_), version
        if record.group:
            self._groups.add(record.group, key, record.serial)
        if record.state == "running":
            self.running[key] = record
            # A lease may be shorter than the time between probes.
            self._probe_at = min(self._probe_at, time.monotonic() + FIRST_PROBE_SECONDS)
            return
        if record.started:
            _allow_for_step_back(record, record.started, written)
        self._scheduler.route(record)
        if record.deadline is not None:
            self._set_timer(record.deadline, key, record)
        is_alone = not (record.after or record.gather or record.group)
        if is_alone and record.ready_at == record.submitted:  # usually
            self.ready[key] = record
            self._dispatch.add(record)
        elif record.after:
            self.blocked[key] = set(record.after)
            for parent in record.after:
                self._dependents.setdefault(parent, set()).add(key)
                if self._keys.open_ + slug(parent) not in self.records:
                    self._closed.add(parent)
        else:
            self._make_ready(key, record)

    def _make_ready(self, key: str, record: TaskRecord) -> None:
        if key in self._to_settle and (record.deadline or math.inf) <= time.time():
            return
        if record.gather:
            self._to_settle[key] = record.id
        elif record.ready_at != record.submitted and record.ready_at > time.time():
            self._set_timer(record.ready_at, key, record)
        elif record.group:
            self._groups.await_turn(record.group, key)
        else:
            self.ready[key] = record
            self._dispatch.add(record)

    def _take_turns(self) -> None:
        for key in self._groups.take_turns():
            if (self.records[key].deadline or math.inf) > time.time():
                self.ready[key] = self.records[key]
                self._dispatch.add(self.records[key])

    def _drop(self, key: str) -> None:
        record = self.records.pop(key)
        if self.ready.pop(key, None):
            self._dispatch.remove(record)
        self.running.pop(key, None)
        if record.group:
            self._groups.remove(record.group, key)
        if self._dependents:
            for parent in self.blocked.pop(key, ()):
                self._dependents[parent].discard(key)
                if not self._dependents[parent]:
                    del self._dependents[parent]
                    self._unknown.discard(parent)
            if record.id in self._dependents:
                self._closed.add(record.id)

    def _look_for_parents(self) -> None:
        """Unblock the dependents of tasks that are done, and settle those of tasks that failed."""
        keys = self._keys
        waited_for = (parent for parent in self._closed if parent in self._dependents)
        closed = {parent for parent in waited_for if keys.open_ + slug(parent) not in self.records}
        found = self._board.get_many([keys.done(parent) for parent in closed])
        self._unknown -= self._closed
        self._unknown |= closed
        self._closed = set()
        for values in found.values():
            parent = TaskRecord(*values)
            dependents = self._dependents[parent.id]
            if parent.state == "done":
                unblocked = dependents
            else:
                unblocked = {key for key in dependents if keeps_failures(self.records[key])}
                dependents -= unblocked
                self._to_settle |= {key: self.records[key].id for key in dependents}
            if parent.state == "done" or not dependents:
                self._unknown.remove(parent.id)
                del self._dependents[parent.id]
            for key in unblocked:
                record = self.records[key]
                record.ready_at = max(record.ready_at, min(parent.ended or 0.0, time.time()))
                self.blocked[key].remove(parent.id)
                if not self.blocked[key]:
                    del self.blocked[key]
                    self._make_ready(key, record)

    def _set_timer(self, when: float, key: str, record: TaskRecord) -> None:
        if len(self._timers) > 4 * len(self.records) + 1024:
            self._timers[:] = sorted(timer for timer in self._timers if self._timer_record(timer))
        heapq.heappush(self._timers, (when, key, record.revision))

    def _timer_record(self, timer: tuple[float, str, int]) -> TaskRecord | None:
        record = self.records.get(timer[1])
        return record if record and record.revision == timer[2] else None

    def _fire_timers(self, now: float) -> None:
        while self._timers and self._timers[0][0] <= now:
            timer = heapq.heappop(self._timers)
            if record := self._timer_record(timer):
                key = timer[1]
                if record.deadline is not None and record.deadline <= now:
                    self.withdraw(record)
                    self._to_settle[key] = record.id
                elif key not in self.ready and key not in self.blocked:
                    self._make_ready(key, record)

    def _probe(self, now: float) -> None:
        """Look at the leases of running tasks: cheaper than watching each come and go."""
        lease_keys = {self._keys.lease_ + t.name: key for key, t in self.running.items()}
        leases = self._board.get_many(list(lease_keys))
        soonest = min((until for _, until in leases.values()), default=math.inf)
        self._probe_at = time.monotonic() + min(
            PROBE_SECONDS, max(soonest - now, SOONEST_PROBE_SECONDS)
        )
        for lease_key, key in lease_keys.items():
            if lease_key not in leases:
                self._to_settle[key] = self.running[key].id


def _allow_for_step_back(record: TaskRecord, started: float, written: float) -> None:
    """A step back of the clock must not lengthen the pause before a task's next attempt.

    The pause began when the record was written. After a reboot, only the attempt's start is known.
    """
    if record.ready_at <= started:  # no pause follows a lapse
        began = record.ready_at
    else:
        began = max(at for at in (started, written) if at <= record.ready_at)
    if (now := time.time()) + CLOCK_STEP_SECONDS < began and record.ready_at != record.submitted:
        record.ready_at -= began - now
