"""The "scored" dispatch policy, which weighs every free worker against the first ready tasks."""

import math
from collections.abc import Callable, Sequence

from shoal.tasks.dispatch import Dispatch, Fifo, May, Pair
from shoal.tasks.queue import AGEING_SECONDS, ReadyQueue, rank
from shoal.tasks.record import TaskRecord
from shoal.tasks.worker_info import WorkerInfo

NEAR_TIE = 0.05
# A backlog is worked off in runs of one affinity as long as the reach, so a short one thrashes.
AFFINITY_REACH_SECONDS = 60.0
REACH_PAST_PRIORITY_SECONDS = 5.0
NEGLIGIBLE_SECONDS = 0.01


class AffinityQueues(dict[str | None, ReadyQueue]):
    """The ready tasks of each affinity that has any. None is never a key."""

    def add(self, record: TaskRecord) -> None:
        if record.affinity is not None:
            if record.affinity not in self:
                self[record.affinity] = ReadyQueue()
            self[record.affinity].add(record)

    def remove(self, record: TaskRecord) -> None:
        if record.affinity in self:
            self[record.affinity].remove(record)
            if not self[record.affinity]:
                del self[record.affinity]


def is_within_reach(record: TaskRecord, first: float, top_priority: float, reach: float) -> bool:
    """Whether a task may go before the one of rank `first`.

    Tasks that come later are further behind, so only so many can pass it.
    """
    if record.priority < top_priority:
        reach = min(reach, REACH_PAST_PRIORITY_SECONDS)
    return rank(record) - first <= reach


class Scored:
    """The best pair by `score`, after those whose affinities match.

    A worker takes a task of its last affinity from up to `reach` seconds behind the head of the
    queue. It gives that affinity up only for a task that has waited `wait` seconds, or has a
    deadline.
    """

    consults_peers = True
    patience: float | None = 0.05

    def __init__(self, *, wait: float = 0.0, reach: float = AFFINITY_REACH_SECONDS) -> None:
        for name, seconds in (("wait", wait), ("reach", reach)):
            if not 0 <= seconds < math.inf:
                raise ValueError(f"{name} must be a finite number of seconds, not {seconds!r}")
        self._wait, self._reach = wait, reach
        self._queue = ReadyQueue()
        self._by_affinity = AffinityQueues()

    @property
    def has_defaults(self) -> bool:
        return (self._wait, self._reach) == (0.0, AFFINITY_REACH_SECONDS)

    def add(self, record: TaskRecord) -> None:
        self._queue.add(record)
        self._by_affinity.add(record)

    def remove(self, record: TaskRecord) -> None:
        self._queue.remove(record)
        self._by_affinity.remove(record)

    def choose(
        self, free: Sequence[WorkerInfo], now: float, may: May = WorkerInfo.can
    ) -> Pair | None:
        heads = [head for head in self._queue.heads() if any(may(w, head) for w in free)]
        if not heads:
            return None
        first, top = rank(heads[0]), max(head.priority for head in heads)
        warm = {
            affinity: [
                record
                for record in self._by_affinity[affinity].heads()
                if is_within_reach(record, first, top, self._reach)
            ]
            for affinity in ({worker.affinity for worker in free} if self._by_affinity else ())
            if affinity in self._by_affinity
        }
        pairs = [
            (worker, record)
            for worker in (free if warm else ())
            if worker.affinity in warm
            for record in warm[worker.affinity]
            if may(worker, record)
        ] or [
            (worker, head)
            for head in heads
            for worker in self._open_to(head, free, now)
            if may(worker, head)
        ]
        return _best(pairs, first, now) if pairs else None

    def finished(
        self, worker: WorkerInfo, record: TaskRecord, seconds: float, ok: bool, now: float
    ) -> None:
        pass

    def _open_to(
        self, record: TaskRecord, free: Sequence[WorkerInfo], now: float
    ) -> Sequence[WorkerInfo]:
        can_wait = record.affinity is not None and record.deadline is None
        if can_wait and 0 <= now - record.ready_at < self._wait:
            return [worker for worker in free if worker.affinity is None]
        return free


def _best(pairs: list[Pair], first: float, now: float) -> Pair:
    """Of the pairs that nearly tie for the top score: the first task, and whose turn it is."""
    if len(pairs) == 1:
        return pairs[0]
    fastest: dict[str, float] = {}
    for worker, record in pairs:
        profile = worker.profiles.get(record.kind)
        if profile and (seconds := profile.known_seconds) is not None:
            fastest[record.kind] = min(seconds, fastest.get(record.kind, seconds))
    urgencies = {record: urgency(record, first, now) for record in {record for _, record in pairs}}
    scores = [
        score(worker, record, urgencies[record], fastest.get(record.kind, 0.0))
        for worker, record in pairs
    ]
    enough = max(scores) - NEAR_TIE
    return min(
        (pair for pair, points in zip(pairs, scores, strict=True) if points >= enough),
        key=lambda pair: (-urgencies[pair[1]], pair[0].turn, pair[0].id, pair[1].serial),
    )


def urgency(record: TaskRecord, first: float, now: float) -> float:
    """1 for the task of rank `first` or at its deadline; 0 a step of priority or a minute away.

    It is relative, so that a task that has waited long enough outweighs every other term.
    """
    behind = rank(record) - first
    if record.deadline is not None:
        behind = min(behind, record.deadline - now)
    return min(1.0, max(0.0, 1 - behind / AGEING_SECONDS))


def score(worker: WorkerInfo, record: TaskRecord, urgency: float, fastest: float) -> float:
    """`fastest` is the least time that any of the workers in question takes for the kind."""
    success = fit = 1.0
    if profile := worker.profiles.get(record.kind):
        success = profile.success * profile.quality
        if (seconds := profile.known_seconds) is not None:
            fit = (fastest + NEGLIGIBLE_SECONDS) / (seconds + NEGLIGIBLE_SECONDS)
    if record.needs:  # a snug fit leaves larger workers free for larger tasks
        fit *= max(need / worker.resources[name] for name, need in record.needs.items())
    return (
        0.4 * urgency + 0.3 * success + 0.2 * (1 - worker.running / worker.concurrency) + 0.1 * fit
    )


POLICIES: dict[str, Callable[[], Dispatch]] = {"fifo": Fifo, "scored": Scored}
