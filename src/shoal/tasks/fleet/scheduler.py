"""Who gets a task: a dispatch policy, within the bus's rules."""

import math
import time
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from shoal.board import Transaction
from shoal.tasks._fleet_interface import Deferred
from shoal.tasks._lease import Lease
from shoal.tasks.dispatch import Dispatch, Pair
from shoal.tasks.fleet import _rates
from shoal.tasks.fleet._benching import RefusalHistory
from shoal.tasks.fleet._eligibility import FleetRules
from shoal.tasks.fleet.registry import WorkerRegistry
from shoal.tasks.keys import Keys, slug
from shoal.tasks.record import TaskRecord
from shoal.tasks.worker_info import WorkerInfo

OVERLOADED = (
    "the bus is overloaded, with response times over 3 times their norm: core tasks go first"
)


class FleetScheduler:
    """The Scheduler of every bus. It follows the rules and the workers through the view's watch.

    `counts_running` is for a Worker, which calls `WorkerInfo.end` for each task that it started.
    """

    def __init__(
        self, keys: Keys, registry: WorkerRegistry, dispatch: Dispatch, counts_running: bool = False
    ) -> None:
        self.dispatch = dispatch
        self.rules = FleetRules()
        self.unrestricted_from = 0.0
        self._keys = keys
        self._registry = registry
        self.counts_running = counts_running
        self._workers: dict[str, WorkerInfo | dict[str, Any]] = {}  # unpacked when first wanted
        self._rate_limited: dict[str, float] = {}  # until when, by kind
        self._left_to_peer: tuple[TaskRecord | None, float] = None, 0.0  # and since when

    @property
    def workers(self) -> Collection[WorkerInfo]:
        for key, worker in self._workers.items():
            if isinstance(worker, dict):
                self._workers[key] = WorkerInfo.unpack(worker)
        return self._workers.values()  # type: ignore[return-value]

    def reset(self) -> Sequence[str]:
        self._follow(self._registry.rules())
        self._workers.clear()
        return self._keys.worker_ + "*", self._keys.rules

    def changed(self, key: str, value: Any) -> bool:
        if key == self._keys.rules:
            old = self.rules
            self._follow(FleetRules.unpack(value))
            return (old.aliases, old.canaries) != (self.rules.aliases, self.rules.canaries)
        if value is None:
            self._workers.pop(key, None)
        else:
            self._workers[key] = value
        return False

    def route(self, record: TaskRecord) -> None:
        if self.rules.aliases or self.rules.canaries:
            self.rules.route(record)

    def pick(
        self, worker: WorkerInfo, kinds: Sequence[str], ready: int, now: float
    ) -> TaskRecord | None:
        rules = self.rules
        worker.kinds = rules.renamed(kinds) if rules.aliases else kinds
        if not ready:
            return None
        if rules.refusals:
            rules.forgive_if_admitted(worker)
        restricted = rules.canaries or rules.refusals or self._rate_limited or worker.over_quota
        if self.dispatch.consults_peers:
            pair = self._choose_among_peers(worker, ready, now)
        elif restricted or now < rules.overloaded_until:
            pair = self._choose((worker,), now)
        else:
            pair = self.dispatch.choose((worker,), now, WorkerInfo.can)
        return pair[1] if pair else None

    def reserve(self, tx: Transaction, record: TaskRecord, now: float) -> None:
        if rate := self.rules.rates.get(record.kind):
            key = self._keys.rate_ + slug(record.kind)
            booked = tx.get(key, now)
            if (opens := _rates.opens_at(booked, rate, now)) > now:
                self._rate_limited[record.kind] = opens
                raise Deferred
            tx.set(key, _rates.book(booked, rate, now), ttl=1 / rate + 1)

    def started(self, worker: WorkerInfo, lease: Lease) -> None:
        if self.rules.refusals and self.rules.refusals_of(worker.name).streak:
            update = self._registry.update_refusals
            lease._on_ran = partial(update, worker.name, RefusalHistory.worked)
        if self.counts_running:
            worker.begin(lease._record, self._peers(worker) if self.dispatch.consults_peers else ())

    def retry_in(self, ready: int, now: float) -> float:
        seconds = math.inf
        if self._rate_limited:
            self._rate_limited = {kind: at for kind, at in self._rate_limited.items() if at > now}
            seconds = min(self._rate_limited.values(), default=math.inf) - now
        if ready and (patience := self.dispatch.patience) is not None:
            seconds = min(seconds, patience)
        return seconds

    def _follow(self, rules: FleetRules) -> None:
        self.rules = rules
        if rules.rates or rules.aliases or rules.canaries or rules.refusals:
            self.unrestricted_from = math.inf
        else:
            self.unrestricted_from = max([rules.overloaded_until, *self._rate_limited.values()])

    def _peers(self, worker: WorkerInfo) -> list[WorkerInfo]:
        return [peer for peer in self.workers if peer.id != worker.id and not peer.standby]

    def _choose_among_peers(self, worker: WorkerInfo, ready: int, now: float) -> Pair | None:
        peers = [peer for peer in self._peers(worker) if peer.free and not peer.suspect(now)]
        pair = self._choose([worker, *peers], now)
        if not pair or pair[0] is worker:
            return pair
        # A peer's win is left to it only briefly, since it may be paused, or follow another
        # policy. And with work enough for every free slot, waiting for it gains nothing.
        if self._left_to_peer[0] is not pair[1]:
            self._left_to_peer = pair[1], time.monotonic()
        overdue = time.monotonic() - self._left_to_peer[1] >= (self.dispatch.patience or 0.0)
        if not overdue and ready <= sum(peer.free for peer in peers):
            return None
        return self._choose((worker,), now)

    def _choose(self, free: Sequence[WorkerInfo], now: float) -> Pair | None:
        def may(worker: WorkerInfo, record: TaskRecord) -> bool:
            if self._rate_limited.get(record.kind, 0.0) > now:
                return False
            return self.rules.allow(worker, record, self.workers if record.canary else (), now)

        if now < self.rules.overloaded_until and (
            pair := self.dispatch.choose(free, now, lambda w, task: task.core and may(w, task))
        ):
            self._registry.alert("overload", OVERLOADED)
            return pair
        return self.dispatch.choose(free, now, may)
