"""The swarm process, as the simulator plays it: agent i is worker i."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from shoal.placement._demand import Demand
from shoal.placement._patches import Patch, place
from shoal.placement._slot_agents import SlotAgents
from shoal.placement._swarm_dispatch import Run, SwarmDispatch
from shoal.placement.settings import Settings
from shoal.swarm import Behaviour, Foraging, Swarm
from shoal.tasks.record import TaskRecord
from shoal.tasks.worker_info import WorkerInfo

# Of a longer time in which no task arrives or ends, only this much motion is simulated. It is twice
# the reward window, so by then the agents have forgotten everything.
_LONGEST_CATCH_UP_SECONDS = 60.0
# A run must cost by its tasks, however long its calendar. So the agents have an allowance of rounds
# of motion, each task that ends adds to it, and they stand still while it is spent.
_ROUNDS_AT_START = 8_000
_ROUNDS_PER_TASK = 0.1
_WAITING_PER_ROUND = 100  # looking over this many waiting tasks costs as much as a round


class SimulatedSwarm:
    def __init__(self, workers: Sequence[WorkerInfo], settings: Settings) -> None:
        self._swarm = Swarm(
            len(workers),
            seed=settings.seed,
            threads=1,
            radius=settings.radius,
            separation=settings.separation,
            alignment=settings.alignment,
            cohesion=settings.cohesion,
            v_max=settings.v_max,
        )
        behaviour = Behaviour(
            crowding=settings.crowding, hysteresis=settings.hysteresis, leaders=settings.leaders
        )
        self._foraging = Foraging(self._swarm, behaviour, now=0.0, seed=settings.seed)
        self._agents = SlotAgents(workers, len(workers))
        self._workers = workers
        self._living = list(workers)
        self._period = behaviour.decide_every
        self._frames = 0 if settings.still else round(self._period / self._swarm.motion.dt)
        self._now = 0.0
        self._round_due = 0.0
        self._allowance = float(_ROUNDS_AT_START)
        self._positions = self._swarm.positions
        self._distances: dict[Patch, NDArray[np.float64]] = {}
        self._swims = False
        self._demand = Demand()
        self._count_due = 0.0  # when the roles are next counted, if a task has begun or ended
        self.dispatch = SwarmDispatch(self._note)

    def advance(self, now: float, waiting: Collection[TaskRecord]) -> None:
        """Do what the swarm process would have done since the last event."""
        self._now = now
        if now >= self._count_due:
            running = {worker.id: (worker.affinity,) for worker in self._living if worker.running}
            self.dispatch.roles = self._demand.roles(self._living, running)
            self._count_due = math.inf
        if self._swims:
            self._swim(now, waiting)

    def on_offer(self, record: TaskRecord) -> None:
        """Places matter only to tasks with no affinity, so nothing moves before the first."""
        if record.affinity is None and not self._swims:
            self._swims = True
            self._swim(self._now, ())

    def on_change(self) -> None:
        """A task has begun or ended."""
        if self._demand:
            self._count_due = (self._now // self._period + 1) * self._period

    def on_death(self, worker: int) -> None:
        self._living.remove(self._workers[worker])
        self.on_change()

    def interested(self, idle: Mapping[int, float], record: TaskRecord | None) -> list[int]:
        """The idle workers that may want a task that has just come, or any, longest idle first.

        Only a short cut: it spares asking hundreds of workers to which nothing is open.
        """
        dispatch, found = self.dispatch, set[int]()
        swarm_map, held = dispatch.swarm_map, []
        own = (self._workers[i].affinity for i in idle)
        for head in [record] if record and record.affinity is None else dispatch.heads(own):
            if head.affinity is not None:
                held.append(head)
            elif len(found) < len(self._workers):
                sight = swarm_map.sight(head, self._now) + 1e-9
                seen = self._distances_to(swarm_map.patch(head)) <= sight
                found.update(seen.nonzero()[0].tolist())
        if held and idle:
            wanted = {head.affinity for head in held}
            for role in sorted(self._roles_of(idle), key=dispatch.roles.need):
                need = dispatch.roles.need(role)
                if all(dispatch.held_for(head, need, self._now) for head in held):
                    break
                wanted.add(role)
            found.update(i for i in idle if self._workers[i].affinity in wanted)
        return sorted(idle.keys() & found, key=idle.__getitem__)

    def next_look(self, idle: Iterable[int]) -> float:
        """Idle workers look at their pace. This is the seconds to the first look that may pay."""
        dispatch, pace = self.dispatch, self.dispatch.patience
        need = min(map(dispatch.roles.need, self._roles_of(idle)))
        seconds = self._count_due - self._now
        for head in dispatch.heads():
            seconds = min(seconds, dispatch.held_for(head, need, self._now))
            if seconds <= pace:
                return pace
        return pace * math.ceil(seconds / pace)

    def _roles_of(self, workers: Iterable[int]) -> set[str | None]:
        return {self._workers[i].affinity for i in workers}

    def _swim(self, now: float, waiting: Collection[TaskRecord]) -> None:
        """Run the rounds of decisions that are due, and move the agents between them."""
        if now < self._round_due:
            return
        cost = 1 + len(waiting) / _WAITING_PER_ROUND
        if self._allowance < cost:
            return
        affordable = (self._allowance // cost - 1) * self._period
        self._round_due = max(self._round_due, now - min(affordable, _LONGEST_CATCH_UP_SECONDS))
        while self._round_due <= now:
            self._allowance -= cost
            due = self._round_due
            swarm_map = self._agents.steer(self._swarm, self._foraging, waiting, due, due)
            if self._frames:
                self._swarm.step(self._frames)
            self._round_due += self._period
        self.dispatch.set_map(swarm_map)
        self._positions = np.array([swarm_map.places(worker.id, 1)[0] for worker in self._workers])
        self._distances.clear()

    def _distances_to(self, patch: Patch) -> NDArray[np.float64]:
        if patch not in self._distances:
            offset = np.abs(self._positions - place(patch))
            offset = np.minimum(offset, 1.0 - offset)
            self._distances[patch] = np.sqrt(offset[:, 0] ** 2 + offset[:, 1] ** 2)
        return self._distances[patch]

    def _note(self, run: Run) -> None:
        self._demand.note(run, self._now)
        if self._swims:
            self._allowance += _ROUNDS_PER_TASK
            self._agents.credit(self._foraging, run.worker, run.slot, run.reward, self._now)
