"""Swarm dispatch: each idle slot takes the best task that is open to it. Pure.

A task with no affinity is open to the agents that see its patch. One with an affinity is open to
the slots in that role, and to others once its hold is over.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from shoal.placement._patches import Patch, SwarmMap
from shoal.placement._roles import SHORTEST_HOLD_SECONDS, Roles
from shoal.tasks.dispatch import May, Pair
from shoal.tasks.fleet.scoring import AFFINITY_REACH_SECONDS, AffinityQueues, is_within_reach
from shoal.tasks.queue import ReadyQueue, rank
from shoal.tasks.record import TaskRecord
from shoal.tasks.worker_info import WorkerInfo

_PATIENCE_SECONDS = 0.05
_LOOKS_PER_SWITCH = 30
_REACH_SWITCHES = 30
_MOST_ROLES_WEIGHED = 128  # or a backlog with an affinity for each task would cost its square


class Run(NamedTuple):
    """A task that a slot has done. Format 1 stored only the first three fields."""

    worker: str
    slot: int
    reward: float
    affinity: str | None = None
    seconds: float = 0.0
    cold: bool = False  # the slot's task before had another affinity


class _Slots:
    """Which of one worker's slots runs which task. The worker itself only counts them."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.idle = dict.fromkeys(range(count))  # the longest idle first
        self.last: dict[int, str | None] = {}  # affinities; a slot with none has its worker's
        self._busy: list[tuple[str, int]] = []

    def undo_beyond(self, running: int) -> None:
        """Undo the latest choices, if they lost their races or were only a shadow's advice."""
        while len(self._busy) > running:
            self.idle[self._busy.pop()[1]] = None

    def idle_by_role(self, default: str | None) -> dict[str | None, int]:
        """The slot that has been idle longest in each."""
        return {self.last.get(slot, default): slot for slot in reversed(self.idle)}

    def begin(self, record: TaskRecord, slot: int) -> None:
        del self.idle[slot]
        self._busy.append((record.id, slot))

    def end(self, record: TaskRecord, running: int) -> tuple[int, bool]:
        """The slot that did the task, and whether it was cold.

        A task that another policy placed goes to any slot that is idle.
        """
        slot = next((slot for id, slot in self._busy if id == record.id), None)
        if slot is None:
            self.undo_beyond(min(running, self.count - 1))
            del self.idle[slot := next(iter(self.idle))]
        else:
            self._busy.remove((record.id, slot))
        cold = self.last.get(slot) != record.affinity
        self.idle[slot], self.last[slot] = None, record.affinity
        return slot, cold


class SwarmDispatch:
    """A worker decides alone, from the tasks, its own agents' places and the roles' sizes.

    `report` is told of each task that is done.
    """

    consults_peers = False

    def __init__(self, report: Callable[[Run], None]) -> None:
        self.swarm_map = SwarmMap()
        self.roles = Roles()
        self._report = report
        self._in_patches: dict[str, tuple[TaskRecord, Patch]] = {}
        self._patches: dict[Patch, ReadyQueue] = defaultdict(ReadyQueue)
        self._heads: dict[Patch, list[TaskRecord]] = {}
        self._affinities = AffinityQueues()
        self._in_roles = ReadyQueue()  # the same tasks, as one queue
        self._slots: dict[str, _Slots] = {}  # by worker

    @property
    def patience(self) -> float:
        if not self._affinities:
            return _PATIENCE_SECONDS
        seconds = (self.roles.switch or 0.0) / _LOOKS_PER_SWITCH
        return min(max(seconds, SHORTEST_HOLD_SECONDS), _PATIENCE_SECONDS)

    def set_map(self, swarm_map: SwarmMap) -> None:
        redrawn = swarm_map.patches_per_kind != self.swarm_map.patches_per_kind
        self.swarm_map = swarm_map
        for record, _ in list(self._in_patches.values()) if redrawn else ():
            self.add(record)

    def add(self, record: TaskRecord) -> None:
        self.remove(record)
        if record.affinity is not None:
            self._affinities.add(record)
            self._in_roles.add(record)
            return
        patch = self.swarm_map.patch(record)
        self._in_patches[record.id] = record, patch
        self._patches[patch].add(record)
        self._heads[patch] = self._patches[patch].heads()

    def remove(self, record: TaskRecord) -> None:
        self._affinities.remove(record)
        self._in_roles.remove(record)
        if record.id not in self._in_patches:
            return
        record, patch = self._in_patches.pop(record.id)
        self._patches[patch].remove(record)
        if self._patches[patch]:
            self._heads[patch] = self._patches[patch].heads()
        else:
            del self._patches[patch], self._heads[patch]

    def heads(self, own: Iterable[str | None] = ()) -> Iterator[TaskRecord]:
        """The tasks that are next in their patches and their roles. Some may come twice.

        Of very many roles it has those longest in the queue, those at its head, and one's `own`.
        """
        for records in self._heads.values():
            yield from records
        for queue in islice(self._affinities.values(), _MOST_ROLES_WEIGHED):
            yield from queue.heads()
        if len(self._affinities) > _MOST_ROLES_WEIGHED:
            yield from self._in_roles.heads()
            for affinity in own:
                if affinity in self._affinities:
                    yield from self._affinities[affinity].heads()

    def held_for(self, record: TaskRecord, need: float, now: float) -> float:
        """How much longer a waiting task is kept from a slot of that `need` in another role."""
        waited = now - record.ready_at  # negative if the clock was set back
        if record.affinity is None or record.deadline is not None or waited < 0:
            return 0.0
        waiting = len(self._affinities[record.affinity])
        return max(self.roles.hold(record.affinity, waiting, need) - waited, 0.0)

    def choose(
        self, free: Sequence[WorkerInfo], now: float, may: May = WorkerInfo.can
    ) -> Pair | None:
        for worker in free if self._in_patches or self._affinities else ():
            slots = self._slots_of(worker)
            slots.undo_beyond(worker.running)
            if slots.idle and (found := self._best(worker, slots, now, may)):
                record, slot = found
                slots.begin(record, slot)
                return worker, record
        return None

    def finished(
        self, worker: WorkerInfo, record: TaskRecord, seconds: float, ok: bool, now: float
    ) -> None:
        slot, cold = self._slots_of(worker).end(record, worker.running)
        if ok:
            self._report(Run(worker.id, slot, record.reward, record.affinity, seconds, cold))

    def _slots_of(self, worker: WorkerInfo) -> _Slots:
        slots = self._slots.get(worker.id)
        if slots is None or slots.count != worker.concurrency:
            slots = self._slots[worker.id] = _Slots(worker.concurrency)
        return slots

    def _best(
        self, worker: WorkerInfo, slots: _Slots, now: float, may: May
    ) -> tuple[TaskRecord, int] | None:
        """The best task that is open to an idle slot, and that slot."""
        warm = slots.idle_by_role(worker.affinity) if self._affinities else {}
        offers = [record for record in self.heads(warm) if may(worker, record)]
        if not offers:
            return None
        swarm_map, roles = self.swarm_map, self.roles
        spare = None if None in warm else min(warm, key=roles.need, default=None)
        lowest = min(record.priority for record in offers)
        for record in self._in_order(offers, warm, now):
            if record.affinity is None:
                agents = swarm_map.places(worker.id, worker.concurrency)
                patch, sight = self._in_patches[record.id][1], swarm_map.sight(record, now)
                if (slot := swarm_map.first_to_see(patch, sight, agents, slots.idle)) is not None:
                    return record, slot
            elif record.affinity in warm:
                return record, warm[record.affinity]
            # To hold an urgent task would let a lesser one take the slot.
            elif record.priority > lowest or not self.held_for(record, roles.need(spare), now):
                return record, warm[spare]
        return None

    def _in_order(
        self, offers: list[TaskRecord], warm: Container[str | None], now: float
    ) -> list[TaskRecord]:
        """Those within reach of the first, warm and then by worth; then the rest, as queued."""
        if len(offers) == 1:
            return offers
        roles, ageing = self.roles, self.swarm_map.ageing
        first, top = min(map(rank, offers)), max(record.priority for record in offers)
        role_reach = max(AFFINITY_REACH_SECONDS, _REACH_SWITCHES * (roles.switch or 0.0))

        def merit(record: TaskRecord) -> tuple[float, ...]:
            affinity = record.affinity
            reach = AFFINITY_REACH_SECONDS if affinity is None else role_reach
            if not is_within_reach(record, first, top, reach):
                return False, -rank(record)
            waited = max(now - record.ready_at, 0.0)
            worth = record.reward * (1.0 + ageing * waited / 60.0)
            if affinity is not None:
                worth *= roles.share(affinity, len(self._affinities[affinity]))
            return True, affinity is not None and affinity in warm, worth, waited

        return sorted(offers, key=merit, reverse=True)
