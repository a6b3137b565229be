"""Workers whose leases the executor renews, and whose handlers it can kill.

The worker claims for itself, so that nothing stands between a task and its handler. While a
handler runs, a slot key names its task, or each task of its batch, and the executor's
WorkerMonitor renews their leases.

When every lease is gone and the slot still names the tasks, the monitor clears the slot, if its
version is unchanged, and only then kills. The worker clears it in the same way when the handler
returns, so exactly one of them succeeds: a handler that has returned is never killed, and neither
is the next one. Slot keys are on this machine's board, wherever the bus is, and outlast their
worker, to tell what it was running when it died.
"""

import math
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

from shoal.board import Board
from shoal.tasks.bus import TaskBus
from shoal.tasks.fleet.monitor import BusMonitor
from shoal.tasks.function import BoundFunction
from shoal.tasks.keys import Keys, slug
from shoal.tasks.running import RunningTask
from shoal.tasks.task import Handler
from shoal.tasks.worker import Worker
from shoal.tasks.worker_info import SUSPECT_AFTER_BEATS

HEAD_START_SECONDS = 0.004
SAME_TIME_SECONDS = 0.1  # a handler starts a little after the claim from which its timeout counts
CANCEL_GRACE_SECONDS = 5.0  # for a cancelled coroutine to end, before its process is killed


def _slot_keys(keys: Keys, worker_id: str, slots: int) -> list[str]:
    return [f"{keys.slot_}{slug(worker_id)}.{slot}" for slot in range(slots)]


class MonitoredWorker(Worker):
    """With one slot, `run` calls handlers on the calling thread.

    `started(slots)` is called once its info is published, and `hide` takes secrets out of errors.
    One with plain handlers gives the worker named `yields_to` a head start, unless that has been
    busy with one task for longer: two that race for each task only take each other's core.
    """

    def __init__(
        self,
        bus: TaskBus,
        handlers: Mapping[str, Handler],
        *,
        slot_board: Board,
        yields_to: str | None,
        started: Callable[[int], None],
        hide: Callable[[str], str],
        **fields: Any,
    ) -> None:
        super().__init__(bus, handlers, **fields)
        self._slot_board, self._started, self._hide = slot_board, started, hide
        keys = Keys(bus.name)
        if yields_to and not self._dispatch.consults_peers:
            self._on_wake = partial(self._yield_to, _slot_keys(keys, yields_to, 1)[0])
        self._free_slots = _slot_keys(keys, self.id, self._info.concurrency)
        self._all_async = len(self._async_kinds) == len(handlers)
        self._functions = {k for k, each in handlers.items() if isinstance(each, BoundFunction)}

    def run(self) -> None:
        if self._all_async:
            return super().run()
        self._initialize()
        with self._in_service():
            self._work()

    @contextmanager
    def _in_service(self) -> Iterator[None]:
        with super()._in_service():
            self._started(self._info.concurrency)
            yield

    def _yield_to(self, slot_key: str) -> None:
        running = self._slot_board.get(slot_key)
        busy_for = time.monotonic() - RunningHandler(*running).started if running else 0.0
        time.sleep(max(0.0, HEAD_START_SECONDS - busy_for))

    def _handler_starts(self, running: RunningTask) -> None:
        key, handler = self._free_slots.pop(), self._describe(running)
        if self._functions and self._own_kind(running.record.kind) in self._functions:
            # Callers give up all the time, and a new process might have to load a model again.
            handler += (
                self._lease,
                [[*self._describe(each), self._lease] for each in running.others],
            )
        try:
            running.slot = key, self._slot_board.set(key, handler)
        except BaseException:
            self._free_slots.append(key)
            raise

    def _describe(self, running: RunningTask) -> list[Any]:
        """The first fields of a RunningHandler."""
        t, limit = running.record, running.lease._limit
        return [t.id, t.revision, t.kind, running.started, limit, self._all_async, t.timeout]

    def _handler_returned(self, running: RunningTask) -> None:
        if running.slot:
            key, version = running.slot
            while not self._slot_board.set_if_version(key, None, version):
                signal.pause()  # the executor has decided to kill this process
            running.slot = None  # so it renews for itself while the result is on its way
            self._free_slots.append(key)

    def _look_for_stuck_tasks(self) -> None:
        """The executor looks for stuck tasks."""


@dataclass(slots=True)
class RunningHandler:
    """A running handler, as its monitor knows it. Times are monotonic."""

    task_id: str
    token: int
    kind: str
    started: float
    limit: float  # of its timeout or deadline
    cancellable: bool
    timeout: float | None = None
    grace: float = 0.0  # how long it may run on after a cancel or its deadline
    others: Sequence[list[Any]] = ()  # the same fields, for the rest of its batch
    renewed: float = -math.inf
    lost_at: float = math.inf

    @property
    def reason(self) -> str:
        if self.lost_at < self.limit:
            return "was cancelled, or lost its lease"
        if self.timeout and self.limit > self.started + self.timeout - SAME_TIME_SECONDS:
            return f"timed out after {self.timeout:g} s"
        return "passed its deadline"

    @property
    def kill_at(self) -> float:
        unwanted_at = min(self.lost_at, self.limit)
        if self.cancellable:
            return unwanted_at + CANCEL_GRACE_SECONDS
        return min(unwanted_at + self.grace, self.started + (self.timeout or math.inf))


class WorkerMonitor:
    """The executor's side of one MonitoredWorker: `poll` while it lives, and `reap` once dead."""

    def __init__(
        self,
        bus_monitor: BusMonitor,
        slot_board: Board,
        worker_id: str,
        slots: int,
        lease: float,
        renew: float,
    ) -> None:
        self._registry = bus_monitor.registry
        self._transitions = bus_monitor.transitions
        self._board = slot_board
        self._id = worker_id
        self._keys = _slot_keys(bus_monitor.keys, worker_id, slots)
        self._lease = lease
        self._renew = renew
        self._slots: dict[tuple[str, int], list[RunningHandler]] = {}  # by key and version
        self._handlers: list[RunningHandler] = []  # those of all slots
        # Renewing a lease makes it this process's, so that it no longer dies with the worker.
        self._leases: set[tuple[str, int]] = set()
        self._checked_at, self._silent_checks = time.monotonic(), 0
        self._last_beat: float | None = None
        self._release_tasks("died with its executor")

    @property
    def busy(self) -> bool:
        """Whether a handler was running at the last `poll`."""
        return bool(self._handlers)

    @property
    def kinds(self) -> set[str]:
        """Of the tasks that were running at the last `poll`."""
        return {handler.kind for handler in self._handlers}

    def poll(self) -> RunningHandler | None:
        """Renew what is due. Returns a handler that runs on without its lease, if there is one;
        the caller must then kill the worker."""
        self._read_slots()
        if not self._leases:
            return None
        if handler := self._take_overdue():  # which works even if the bus cannot be reached
            return handler
        self._keep_leases()
        # A handler that holds the GIL also keeps its worker from beating.
        info = self._registry.worker(self._id)
        if info and time.time() - info.beat > 2 * info.beat_every:
            self._registry.publish(info)
        return self._take_overdue()

    def is_hung(self, beat: float) -> bool:
        """Whether the worker has long run no task and sent no heartbeat. It checks once a beat."""
        now = time.monotonic()
        if now >= self._checked_at + beat:
            info = self._registry.worker(self._id)
            is_silent = not self._handlers and (info is None or info.beat == self._last_beat)
            self._silent_checks = self._silent_checks + 1 if is_silent else 0
            self._checked_at, self._last_beat = now, info.beat if info else None
        return self._silent_checks > SUSPECT_AFTER_BEATS

    def reap(self, cause: str) -> None:
        """The worker is dead: free its tasks."""
        self._release_tasks(cause)
        self._registry.withdraw(self._id)

    def _read_slots(self) -> None:
        self._slots = {
            (key, entry.version): self._slots.get((key, entry.version)) or _batch_in(entry.value)
            for key, entry in self._board.read_many(self._keys).items()
            if entry.value
        }
        self._handlers = [handler for batch in self._slots.values() for handler in batch]
        self._leases |= {(handler.task_id, handler.token) for handler in self._handlers}

    def _release_tasks(self, cause: str) -> None:
        self._read_slots()
        for key in self._keys:
            self._board.delete(key)
        for task_id, token in self._leases:
            self._transitions.settle(task_id, token, cause)

    def _keep_leases(self) -> None:
        transitions, leases = self._transitions, list(self._leases)
        self._leases = set(compress(leases, transitions.held(leases)))
        for handler in self._handlers:
            now = time.monotonic()
            if (handler.task_id, handler.token) not in self._leases:
                handler.lost_at = min(handler.lost_at, now)
            elif now - max(handler.started, handler.renewed) >= self._renew:
                transitions.renew(
                    handler.task_id, handler.token, min(self._lease, handler.limit - now)
                )
                handler.renewed = now

    def _take_overdue(self) -> RunningHandler | None:
        now = time.monotonic()
        for (key, version), batch in self._slots.items():
            last = max(batch, key=lambda handler: handler.kill_at)
            if now >= last.kill_at and self._board.set_if_version(key, None, version):
                # The others of a batch may have ended, or been cancelled, before it ran over.
                return next((each for each in batch if each.lost_at >= each.limit), last)
        return None


def _batch_in(slot: list[Any]) -> list[RunningHandler]:
    first = RunningHandler(*slot)
    return [first, *(RunningHandler(*fields) for fields in first.others)]
