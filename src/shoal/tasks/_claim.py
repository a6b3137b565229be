"""Claiming a task: bring the view up to date, pick one, and lease it if it has not changed."""

import math
import random
import threading
import time
from collections.abc import Sequence

from shoal.tasks._core import FastClaim, YieldingLock
from shoal.tasks._fleet_interface import Deferred, Scheduler
from shoal.tasks._lease import Lease
from shoal.tasks._sync_async import Waits
from shoal.tasks._transitions import Transitions
from shoal.tasks._view import TaskView
from shoal.tasks.dispatch import Fifo
from shoal.tasks.record import TaskRecord
from shoal.tasks.store import Store
from shoal.tasks.worker_info import WorkerInfo

LONGEST_SLEEP_SECONDS = 2.0
SKIPPED_AFTER_A_RACE = 16, 64  # the fewest and the most tasks
SKIP_SECONDS = 0.25


class Claimer:
    """Safe for any number of threads. Hold `lock` to use `view`, or to change a WorkerInfo."""

    follows_tasks = True  # It keeps `view` current.

    def __init__(self, store: Store, transitions: Transitions, scheduler: Scheduler) -> None:
        self.view = TaskView(store, transitions, scheduler)
        self.lock = YieldingLock()
        self._board = store.board
        self._bell = store.keys.bell
        self._transitions = transitions
        self._scheduler = scheduler
        self._fast = None
        if store.is_compiled and type(scheduler.dispatch) is Fifo:
            self._fast = FastClaim(store, self.view, scheduler, transitions, Lease)
        self._bell_version = 0  # no newer than the view
        self._retry_in = 0.0  # how long the last `take` that found nothing stays true

    def take(
        self, worker: WorkerInfo, kinds: Sequence[str], seconds: float, hurried: bool = False
    ) -> Lease | None:
        """Lease the worker's next task of those kinds for `seconds`, without waiting.

        A `hurried` worker is going through quick tasks, where claiming is most of the cost. It
        gives up a little of their order to spare round trips and races.
        """
        self.lock.acquire()
        try:
            fast = None if hurried and time.monotonic() < self.view.good_until else self._fast
            if fast is not None and (lease := fast.take(worker, kinds, seconds)) is not None:
                return lease
            view, scheduler = self.view, self._scheduler
            while True:
                now = view.sync_unless_recent() if hurried else view.sync()
                record = scheduler.pick(worker, kinds, len(view.ready), now)
                if record is None:
                    soonest = min(view.valid_for(now), scheduler.retry_in(len(view.ready), now))
                    self._retry_in = max(0.0, min(soonest, LONGEST_SLEEP_SECONDS))
                    return None
                ttl, limit = lease_terms(record, seconds, now)
                try:
                    started = self._transitions.start(record, worker, ttl, now, scheduler.reserve)
                except Deferred:
                    continue
                except BaseException:
                    view.close()  # its record says "running", and the board may not
                    raise
                view.withdraw(record)
                if started and (task := self._transitions.load_task(record)):
                    lease = Lease(self._transitions, record, task, seconds, limit)
                    scheduler.started(worker, lease)
                    return lease
                if hurried and not started:
                    self._skip_ahead(worker, kinds, record.priority)
        finally:
            self.lock.release()

    def claim(
        self,
        worker: WorkerInfo,
        kinds: Sequence[str],
        seconds: float,
        timeout: float = math.inf,
        stopping: threading.Event | None = None,
    ) -> Waits[Lease | None]:
        """`take`, waiting for a task. Whoever sets `stopping` calls `wake_all` afterwards."""
        deadline = time.monotonic() + timeout
        while not (stopping and stopping.is_set()):
            seen = self._bell_version
            if lease := self.take(worker, kinds, seconds):
                return lease
            if (left := deadline - time.monotonic()) <= 0:
                break
            if version := (yield self._bell, seen, min(left, self._retry_in)):
                self._bell_version = version
        return None

    def wake_all(self) -> None:
        """Have every waiting claim, in any process, look again."""
        self._board.set(self._bell, None)

    def close(self) -> None:
        with self.lock:
            self.view.close()

    def _skip_ahead(self, worker: WorkerInfo, kinds: Sequence[str], priority: float) -> None:
        """Leave the next few tasks to whoever won the last, or the two would race for each."""
        view, pick = self.view, self._scheduler.pick
        if len(view.ready) < SKIPPED_AFTER_A_RACE[0]:  # so leave all of them, for a moment
            time.sleep(max(0.0, view.good_until - time.monotonic()))
        now = view.sync()
        skipped: list[TaskRecord] = []
        wanted = min(random.randint(*SKIPPED_AFTER_A_RACE), len(view.ready) // 2)
        until = 0.0  # they come back at once if only tasks of lower priority are left
        try:
            while record := pick(worker, kinds, len(view.ready), now):
                if record.priority != priority:
                    break
                if len(skipped) == wanted:
                    until = now + SKIP_SECONDS
                    break
                view.withdraw(record)
                skipped.append(record)
        finally:
            view.set_aside(skipped, until)


def lease_terms(record: TaskRecord, seconds: float, now: float) -> tuple[float, float]:
    """The TTL of a task's first lease, and the monotonic time of its timeout or deadline."""
    if not (record.timeout or record.deadline):
        return seconds, math.inf
    allowed = min(record.timeout or math.inf, (record.deadline or math.inf) - now)
    return min(seconds, allowed), time.monotonic() + allowed
