"""Counting how attempts end, for each kind's statistics, the overload breaker and the canaries."""

import threading
import time
from collections import defaultdict, deque
from typing import Any

from shoal.board import Transaction
from shoal.errors import BoardFull
from shoal.tasks._core import SuccessTotals
from shoal.tasks.fleet._benching import RefusalHistory
from shoal.tasks.fleet._canary import Arm, Canary
from shoal.tasks.fleet._eligibility import FleetRules
from shoal.tasks.fleet.registry import WorkerRegistry, trim
from shoal.tasks.fleet.stats import AttemptTotals, KindStats, breaker
from shoal.tasks.record import TaskRecord
from shoal.tasks.store import Store
from shoal.tasks.worker_info import name_of

FLUSH_SECONDS = 0.25
MOST_KINDS = 1000

TotalsByVersion = dict[tuple[str, str | None], AttemptTotals]  # by kind and worker's version
Alert = tuple[str, str]


class StatsCollector:
    def __init__(self, store: Store, registry: WorkerRegistry) -> None:
        self._store = store
        self._keys = store.keys
        self._registry = registry
        self._observed: deque[tuple[Any, ...]] = deque()
        self.successes = SuccessTotals(self.flush, FLUSH_SECONDS)
        self._lock = threading.Lock()
        self.is_relayed = False  # Its worker passes successes on to the dispatcher.

    def by_kind(self) -> dict[str, KindStats]:
        self.flush()
        by_kind, _ = self._store.board.get(self._keys.stats, ({}, {}))
        return {kind: KindStats(*values) for kind, values in by_kind.items()}

    def arms(self, kind: str, canary: Canary) -> tuple[Arm, Arm]:
        """The canary's record, and the stable versions'."""
        return _arms(self._store.board.get(self._keys.stats, ({}, {}))[1], kind, canary)

    def observe(self, record: TaskRecord, outcome: str) -> None:
        """Count an attempt. Counts reach the board a few times a second, and failures at once."""
        if outcome == "done" and not self.is_relayed:
            self.successes.add(record)
        elif not record.only and outcome != "postponed" and outcome != "dropped":
            r = record
            self._observed.append((outcome, r.kind, r.version, r.ready_at, r.started, r.ended))
            if outcome == "refused":
                self._registry.update_refusals(name_of(record.worker or ""), RefusalHistory.refused)
            if outcome != "done":
                self.flush()

    def relay(self) -> list[tuple[Any, ...]]:
        """Take the attempts that have not been counted yet, for another process to `merge`."""
        self.is_relayed = True
        return self._take()

    def flush(self) -> None:
        self.merge(self._take())

    def _take(self) -> list[tuple[Any, ...]]:
        with self._lock:
            return [self._observed.popleft() for _ in range(len(self._observed))]

    def merge(self, observed: list[tuple[Any, ...]]) -> None:
        """Count those attempts, and this process's own successes."""
        batches: TotalsByVersion = defaultdict(AttemptTotals)
        for sums in self.successes.take():
            totals = batches[sums.kind, sums.version]
            totals.done, totals.seconds, totals.response = sums.done, sums.seconds, sums.response
        for outcome, kind, version, ready_at, started, ended in observed:
            totals = batches[kind, version]
            if outcome == "refused":
                totals.refusals += 1
            elif outcome != "done":
                totals.failures += 1
            else:
                totals.done += 1
                if ready_at <= ended >= started:  # unless the clock was set back
                    totals.seconds += ended - started
                    totals.response += ended - ready_at
        if batches:
            try:
                alerts = self._store.board.transact(
                    lambda tx: self._merge(tx, batches, time.time())
                )
            except BoardFull:  # statistics are not worth an unread result
                return
            for topic, message in alerts:
                self._registry.raise_alert(topic, message)
            if alerts:
                self._store.remember(self._keys.rules)

    def _merge(self, tx: Transaction, batches: TotalsByVersion, now: float) -> list[Alert]:
        """Add the totals to the bus's, and let the breaker and the canaries judge the sums."""
        keys = self._keys
        by_kind, arms = tx.get(keys.stats, ({}, {}))
        rules = FleetRules.unpack(tx.get(keys.rules))
        arms = {kind: record for kind, record in arms.items() if kind in rules.canaries}
        before, alerts = rules.overloaded_until, []
        for (kind, version), totals in batches.items():
            stats = KindStats(*by_kind.pop(kind, ())).plus(totals)
            by_kind[kind] = list(stats)
            if totals.done:
                rules.overloaded_until = breaker(rules.overloaded_until, stats, now)
            if (canary := rules.canaries.get(kind)) and not canary.rolled_back:
                own, stable = _arms(arms, kind, canary)
                if version == canary.version:
                    own = own.plus(totals)
                else:
                    stable = stable.plus(totals)
                arms[kind] = [canary.version, list(own), list(stable)]
                if canary.fails(own, stable):
                    rules.canaries[kind] = canary._replace(rolled_back=True)
                    alerts.append(_rollback_alert(kind, canary, own, stable))
        trim(by_kind, MOST_KINDS)
        tx.set(keys.stats, [by_kind, arms])
        if alerts or rules.overloaded_until != before:
            tx.set(keys.rules, rules.pack())
            tx.set(keys.bell, None)
        return alerts


def _arms(arms: dict[str, Any], kind: str, canary: Canary) -> tuple[Arm, Arm]:
    version, own, stable = arms.get(kind, (None, (), ()))
    return (Arm(*own), Arm(*stable)) if version == canary.version else (Arm(), Arm())


def _rollback_alert(kind: str, canary: Canary, own: Arm, stable: Arm) -> Alert:
    return f"canary:{kind}", (
        f"the canary for {kind}, version {canary.version}, is rolled back: {own.error_rate:.1%} "
        f"of its {own.runs} tasks failed, against {stable.error_rate:.1%} for the stable version"
    )
