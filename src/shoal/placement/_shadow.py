"""Shadow mode: a second policy is asked at each decision, only for comparison. Pure."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from shoal.tasks.dispatch import Dispatch, May, Pair
from shoal.tasks.record import TaskRecord
from shoal.tasks.worker_info import WorkerInfo

Verdict = Literal["same", "other task", "other worker", "later", "sooner"]


class Comparison(NamedTuple):
    """A task as it was placed, and what the shadow would have done at that moment."""

    verdict: Verdict
    time: float
    task: str
    worker: str
    shadow_task: str | None
    shadow_worker: str | None


class Shadowed:
    """Acts exactly as `live`, and reports a `Comparison` for each attempt that a worker finishes.

    `peers` gives the other free workers, which a live policy that decides alone is not offered.
    """

    def __init__(
        self,
        live: Dispatch,
        shadow: Dispatch,
        peers: Callable[[], Sequence[WorkerInfo]],
        report: Callable[[Comparison], None],
    ) -> None:
        self.consults_peers = live.consults_peers
        self._live = live
        self._shadow = shadow
        self._peers = peers
        self._report = report
        self._passed_over: set[str] = set()  # the shadow would have placed these by now
        self._chosen: dict[str, dict[str, Comparison]] = {}  # worker -> task -> comparison

    @property
    def patience(self) -> float | None:
        return self._live.patience

    def add(self, record: TaskRecord) -> None:
        self._live.add(record)
        self._shadow.add(record)

    def remove(self, record: TaskRecord) -> None:
        self._live.remove(record)
        self._shadow.remove(record)
        self._passed_over.discard(record.id)

    def choose(
        self, free: Sequence[WorkerInfo], now: float, may: May = WorkerInfo.can
    ) -> Pair | None:
        real = self._live.choose(free, now, may)
        advice = self._advice(real, free, now, may)
        if real:
            worker, record = real
            chosen = self._chosen.setdefault(worker.id, {})
            while len(chosen) > worker.running:
                chosen.popitem()  # the last choice lost its race
            instead = (advice[1].id, advice[0].id) if advice else (None, None)
            verdict = self._verdict(record.id, worker.id, *instead)
            chosen[record.id] = Comparison(verdict, now, record.id, worker.id, *instead)
        elif advice:
            self._passed_over.add(advice[1].id)
        return real

    def finished(
        self, worker: WorkerInfo, record: TaskRecord, seconds: float, ok: bool, now: float
    ) -> None:
        self._live.finished(worker, record, seconds, ok, now)
        self._shadow.finished(worker, record, seconds, ok, now)
        if comparison := self._chosen.get(worker.id, {}).pop(record.id, None):
            self._report(comparison)

    def _advice(
        self, real: Pair | None, free: Sequence[WorkerInfo], now: float, may: May
    ) -> Pair | None:
        if self._shadow.consults_peers:
            return self._shadow.choose(self._with_peers(free), now, may)
        if real is None:
            return self._shadow.choose(free, now, may)
        worker, task = real
        if own := self._shadow.choose([worker], now, may):
            return own
        # This worker would have stayed idle. Would the task have waited, or gone to another?
        others = [peer for peer in self._with_peers(free) if peer is not worker]
        return self._shadow.choose(others, now, lambda peer, t: t is task and may(peer, t))

    def _with_peers(self, free: Sequence[WorkerInfo]) -> Sequence[WorkerInfo]:
        if self.consults_peers:
            return free
        known = {worker.id for worker in free}
        return [*free, *(worker for worker in self._peers() if worker.id not in known)]

    def _verdict(
        self, task: str, worker: str, shadow_task: str | None, shadow_worker: str | None
    ) -> Verdict:
        if task in self._passed_over:
            return "sooner"
        if shadow_task is None:
            return "later"
        if shadow_task != task:
            return "other task"
        return "same" if shadow_worker == worker else "other worker"
