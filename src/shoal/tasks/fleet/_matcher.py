"""The dispatcher's choices: which of the workers that have asked is offered which ready task."""

import heapq
import math
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from shoal.tasks._claim import LONGEST_SLEEP_SECONDS, Claimer
from shoal.tasks._view import PROBE_SECONDS, TaskView
from shoal.tasks.dispatch import Dispatch, Fifo, May, Pair
from shoal.tasks.fleet import _rates
from shoal.tasks.fleet._asks import Ask, Offer, Timing
from shoal.tasks.fleet.scheduler import FleetScheduler
from shoal.tasks.fleet.scoring import POLICIES
from shoal.tasks.fleet.stuck import StuckDetector
from shoal.tasks.keys import slug
from shoal.tasks.record import TaskRecord
from shoal.tasks.worker_info import WorkerInfo

if TYPE_CHECKING:
    from shoal.tasks.bus import TaskBus

ASKS_MISSED = 1.5  # before a worker is forgotten
MOST_LANES_SHOWN = 256

Wrap = Callable[[Dispatch], Dispatch]


@dataclass(slots=True)
class _Asker:
    ask: Ask
    info: WorkerInfo
    until: float  # monotonic: when it is forgotten, or once offered tasks, when they go to others
    offered: Sequence[TaskRecord] = ()


class Matcher:
    """Pairs the ready tasks with the workers that have asked."""

    def __init__(self, bus: "TaskBus", wrap: Wrap | None) -> None:
        self._open = bus._keys.open_
        self._idle: dict[str, _Asker] = {}  # by id, the longest idle first
        self._answered: dict[str, _Asker] = {}
        self._policies = _Policies(wrap, lambda worker: self._idle[worker.id].ask.policy)
        self._scheduler = _PoolScheduler(bus._keys, bus._registry, self._policies)
        claimer = Claimer(bus._store, bus._transitions, self._scheduler)
        self._view = claimer.view = _DispatcherView(bus._store, bus._transitions, self._scheduler)
        self.stuck = StuckDetector(bus._keys, claimer, self._scheduler, bus._registry)
        self._rules, self._rules_stamp = self._scheduler.rules, 0
        # Monotonic times by which to call `offers` again: roughly, and exactly.
        self.look_at = self.due_at = 0.0

    def close(self) -> None:
        self._view.close()

    def waiting(self) -> list[list[Any]]:
        return [record.pack() for record in self._policies.heads()[:MOST_LANES_SHOWN]]

    def offers(self, asks: list[Ask], rang: bool) -> list[tuple[str, Any]]:
        """Take in new asks and the board's changes. Returns each offer with the box for it."""
        view, clock = self._view, time.monotonic()
        has_news = any(view.ready or ask.worker["id"] not in self._idle for ask in asks)
        ended = [each for ask in asks if (each := self._take_ask(ask, clock))]
        is_due = clock >= min(self.look_at, self.due_at)
        if not (rang or is_due or (has_news and view.records)):
            return []
        now = view.sync()  # After the asks were read, so it shows what their senders had claimed.
        for worker_id, asker in list(self._answered.items()):
            asker.offered = self._unclaimed(asker)
            if clock >= asker.until:
                ended.append(self._answered.pop(worker_id))
        if returned := [record for asker in ended for record in self._unclaimed(asker)]:
            view.set_aside(returned, 0.0)
            now = view.sync()
        offers = self._match(now, clock) if view.ready else []
        expiries = (asker.until for asker in self._answered.values() if asker.offered)
        self.look_at = min([clock + min(view.valid_for(now), LONGEST_SLEEP_SECONDS), *expiries])
        self.due_at = clock + min(view.next_timer(now), self._scheduler.retry_in(1, now))
        return offers

    def _take_ask(self, ask: Ask, clock: float) -> _Asker | None:
        """Returns the earlier ask whose offer this one ends."""
        info = WorkerInfo.unpack(ask.worker)
        last = self._answered.get(info.id)
        if last and last.ask.number == ask.number and ask.wanted and clock < last.until:
            return None  # It crossed with the offer.
        if ask.wanted:
            until = clock + ASKS_MISSED * Timing.of(info.beat_every).ask
            self._idle[info.id] = _Asker(ask, info, until)
        else:
            self._idle.pop(info.id, None)
        return self._answered.pop(info.id, None)

    def _unclaimed(self, asker: _Asker) -> list[TaskRecord]:
        records = self._view.records
        return [each for each in asker.offered if records.get(self._open + each.name) is each]

    def _match(self, now: float, clock: float) -> list[tuple[str, Any]]:
        scheduler, view = self._scheduler, self._view
        if scheduler.rules is not self._rules:
            self._rules, self._rules_stamp = scheduler.rules, secrets.randbits(48)
            for asker in self._idle.values():
                asker.info.kinds = asker.ask.worker["kinds"]  # as before any alias
        self._idle = {id: asker for id, asker in self._idle.items() if clock < asker.until}
        free = scheduler.prepared([asker.info for asker in self._idle.values()])
        share = len(view.ready) // max(1, scheduler.worker_count, len(free))
        offers: list[tuple[str, Any]] = []
        while free and (pair := scheduler.next_pair(free, now)):
            worker = pair[0]
            asker, records = self._idle[worker.id], list[TaskRecord]()
            while pair:
                records.append(pair[1])
                view.withdraw(pair[1])
                scheduler.book(pair[1], now)
                wants_more = len(records) < min(asker.ask.wanted, share)
                pair = scheduler.next_pair([worker], now) if wants_more else None
            free.remove(worker)
            asker.offered, asker.until = records, clock + Timing.of(worker.beat_every).offer
            self._answered[worker.id] = self._idle.pop(worker.id)
            turn = max([worker.turn, *(peer.turn - 1 / peer.weight for peer in free)])
            tasks = [(record.name, record.revision, record.pack()) for record in records]
            offers.append((slug(worker.id), list(Offer(tasks, self._rules_stamp, turn))))
        return offers


class _Policies:
    """Every built-in policy, as one. Each chooses among the workers that have named it."""

    consults_peers = False

    def __init__(self, wrap: Wrap | None, name_for: Callable[[WorkerInfo], str]) -> None:
        plain = {name: policy() for name, policy in POLICIES.items()}
        self.heads = cast(Fifo, plain["fifo"]).heads
        self._by_name = {name: wrap(each) if wrap else each for name, each in plain.items()}
        self._name_for = name_for

    @property
    def patience(self) -> float | None:
        """Only a wrapper's counts: that of "scored" is for peers that may not come."""
        return self._by_name["fifo"].patience

    def add(self, record: TaskRecord) -> None:
        for policy in self._by_name.values():
            policy.add(record)

    def remove(self, record: TaskRecord) -> None:
        for policy in self._by_name.values():
            policy.remove(record)

    def choose(
        self, free: Sequence[WorkerInfo], now: float, may: May = WorkerInfo.can
    ) -> Pair | None:
        groups: dict[str, list[WorkerInfo]] = {}
        for worker in free:
            groups.setdefault(self._name_for(worker), []).append(worker)
        pairs = (self._by_name[name].choose(group, now, may) for name, group in groups.items())
        return next(filter(None, pairs), None)

    def finished(
        self, worker: WorkerInfo, record: TaskRecord, seconds: float, ok: bool, now: float
    ) -> None:
        pass


class _PoolScheduler(FleetScheduler):
    """Chooses for many workers at once, within the bus's rules."""

    @property
    def worker_count(self) -> int:
        return len(self._workers)

    def prepared(self, workers: list[WorkerInfo]) -> list[WorkerInfo]:
        for worker in workers if self.rules.aliases or self.rules.refusals else ():
            worker.kinds = self.rules.renamed(worker.kinds)
            self.rules.forgive_if_admitted(worker)
        return workers

    def next_pair(self, free: Sequence[WorkerInfo], now: float) -> Pair | None:
        return self._choose(free, now)

    def book(self, record: TaskRecord, now: float) -> None:
        """Space the offers of a limited kind. It is the claim that enforces the limit."""
        if rate := self.rules.rates.get(record.kind):
            booked = self._rate_limited.get(record.kind, now)
            self._rate_limited[record.kind] = _rates.book(booked, rate, now)


class _DispatcherView(TaskView):
    """It reads the leases every PROBE_SECONDS, and not also whenever a task starts."""

    _probed_at = -math.inf

    def next_timer(self, now: float) -> float:
        while self._timers and not self._timer_record(self._timers[0]):
            heapq.heappop(self._timers)
        return self._timers[0][0] - now if self._timers else math.inf

    def _probe(self, now: float) -> None:
        if time.monotonic() >= self._probed_at + PROBE_SECONDS:
            super()._probe(now)
            self._probed_at = time.monotonic()
        self._probe_at = self._probed_at + PROBE_SECONDS
