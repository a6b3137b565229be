"""A worker's side of the dispatcher: asking for tasks, and claiming those that it is offered."""

import math
import secrets
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from shoal.tasks._claim import Claimer, lease_terms
from shoal.tasks._fleet_interface import Deferred
from shoal.tasks._lease import Lease
from shoal.tasks._sync_async import Waits
from shoal.tasks.fleet._asks import Ask, Offer, Timing, policy_name
from shoal.tasks.fleet.dispatcher import Dispatcher
from shoal.tasks.fleet.scheduler import FleetScheduler
from shoal.tasks.keys import slug
from shoal.tasks.record import TaskRecord
from shoal.tasks.store import TRANSIENT_ERRORS
from shoal.tasks.worker_info import WorkerInfo

if TYPE_CHECKING:
    from shoal.board.redis import RedisBoard
    from shoal.tasks.bus import TaskBus

HURRIED_TASKS = 64  # what a worker of quick tasks asks for at once


def claimer_for(bus: "TaskBus", scheduler: FleetScheduler, info: WorkerInfo, batch: int) -> Claimer:
    """A policy of the user's own must be told of every task, so its worker keeps a view."""
    if hasattr(bus.board, "mail") and (policy := policy_name(scheduler.dispatch)):
        return OfferClaimer(bus, scheduler, info, policy, batch)
    return Claimer(bus._store, bus._transitions, scheduler)


class OfferClaimer(Claimer):
    """For one Worker, of which one slot waits at a time. It leaves its `view` unread."""

    follows_tasks = False

    def __init__(
        self, bus: "TaskBus", scheduler: FleetScheduler, info: WorkerInfo, policy: str, batch: int
    ) -> None:
        super().__init__(bus._store, bus._transitions, scheduler)
        self._fleet, self._info, self._policy, self._batch = scheduler, info, policy, batch
        self._rules_key, self._stats = bus._keys.rules, bus._stats
        self._mail, self._box = cast("RedisBoard", bus.board).mail(bus.name), slug(info.id)
        self._timing = Timing.of(info.beat_every)
        self._number = secrets.randbits(48)  # apart from those of an earlier worker of this id
        self._offered: list[TaskRecord] = []
        self._offered_until = 0.0  # monotonic
        self._rules_stamp: int | None = None
        self._hurried = self._is_answered = False
        self._dispatcher = Dispatcher(bus, info.beat_every)
        self._dispatching: threading.Thread | None = None
        self._closing = threading.Event()

    def take(
        self, worker: WorkerInfo, kinds: Sequence[str], seconds: float, hurried: bool = False
    ) -> Lease | None:
        with self.lock:
            self._hurried |= hurried
            worker.kinds = self._fleet.rules.renamed(kinds)
            for record in list(self._offered):
                if time.monotonic() >= self._offered_until:
                    break
                if record.kind in worker.kinds and (record.core or not worker.over_quota):
                    try:
                        lease = self._start(record, worker, seconds)
                    except Deferred:
                        continue
                    except BaseException:
                        self._offered = []
                        raise
                    self._offered.remove(record)
                    if lease:
                        self._hurried = False
                        return lease
            return None

    def claim(
        self,
        worker: WorkerInfo,
        kinds: Sequence[str],
        seconds: float,
        timeout: float = math.inf,
        stopping: threading.Event | None = None,
    ) -> Waits[Lease | None]:
        deadline, has_asked = time.monotonic() + timeout, False
        while not (stopping and stopping.is_set()):
            if lease := self.take(worker, kinds, seconds):
                return lease
            if (left := deadline - time.monotonic()) <= 0:
                break
            with self.lock:
                opens_in = self._fleet.retry_in(0, time.time())  # of a limited kind
                if self._offered and opens_in < self._offered_until - time.monotonic():
                    wait = partial(time.sleep, min(opens_in, left))
                else:
                    wanted = max(worker.free * self._batch, HURRIED_TASKS * self._hurried, 1)
                    ask, has_asked = self._ask(wanted, kinds), True
                    wait = partial(self._await_offer, ask, min(left, self._timing.ask))
            yield wait
        if has_asked:
            self._withdraw()
        return None

    def wake_all(self) -> None:
        self._mail.send([(self._box, None)])

    def close(self) -> None:
        super().close()
        self._closing.set()
        self._withdraw()
        with suppress(*TRANSIENT_ERRORS):
            self.wake_all()  # A cancelled `serve` leaves a thread waiting.
            if self._dispatching:
                self._dispatcher.wake()
        if self._dispatching:
            self._dispatching.join(self._timing.lease)
        self._stats.is_relayed = False
        self._dispatching, self._closing, self._is_answered = None, threading.Event(), False

    def _start(self, record: TaskRecord, worker: WorkerInfo, seconds: float) -> Lease | None:
        transitions, now = self._transitions, time.time()
        ttl, limit = lease_terms(record, seconds, now)
        is_started = ttl > 0 and transitions.start(record, worker, ttl, now, self._fleet.reserve)
        if not (is_started and (task := transitions.load_task(record))):
            return None
        lease = Lease(transitions, record, task, seconds, limit)
        self._fleet.started(worker, lease)
        return lease

    def _ask(self, wanted: int, kinds: Sequence[str] = ()) -> list[Any]:
        with self.lock:
            self._offered, self._hurried = [], False
            attempts = self._stats.relay() if wanted else []
            info = self._info.pack() | {"kinds": list(kinds), "progress": {}}
            return list(Ask(self._number, wanted, self._policy, info, attempts))

    def _withdraw(self) -> None:
        with suppress(*TRANSIENT_ERRORS):  # Otherwise its ask and any offer run out.
            self._mail.post(self._ask(0))
        self._number += 1

    def _await_offer(self, ask: list[Any], seconds: float) -> None:
        if not self._is_answered:
            self._dispatch_if_nobody_does()
        self._is_answered = False
        letters = self._mail.post_and_wait(ask, self._box, seconds)
        offers = [Offer(*letter) for letter in letters if letter]
        if not offers:
            return
        latest, self._is_answered = offers[-1], True
        with self.lock:
            self._number += 1
            if latest.rules != self._rules_stamp:
                self._fleet.changed(self._rules_key, self._board.get(self._rules_key))
                self._rules_stamp = latest.rules
            self._info.turn = latest.turn
            self._offered_until = time.monotonic() + self._timing.offer
            for name, revision, values in (task for offer in offers for task in offer.tasks):
                record = TaskRecord(*values)
                record.name, record.revision = name, revision
                self._offered.append(record)

    def _dispatch_if_nobody_does(self) -> None:
        is_serving = self._dispatching and self._dispatching.is_alive()
        if not is_serving and self._dispatcher.stand():
            serve = partial(self._dispatcher.serve, self._closing)
            self._dispatching = threading.Thread(target=serve, name="shoal: dispatch", daemon=True)
            self._dispatching.start()
