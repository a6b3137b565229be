"""Maps worker slots to a swarm's agents. Pure: the daemon and the simulator both use it."""

from collections.abc import Iterable, Sequence

import numpy as np

from shoal.placement._patches import SwarmMap, patches_per_kind, place
from shoal.swarm import Foraging, Patches, Swarm
from shoal.tasks.record import TaskRecord
from shoal.tasks.worker_info import WorkerInfo

# Twice the mean, so that at the default crowding of 0.7 an average patch is still worth joining.
PATCH_CAPACITY = 4


class SlotAgents:
    """Slots become agents in order of worker. If there are more slots than agents, they share."""

    def __init__(self, workers: Iterable[WorkerInfo], agents: int) -> None:
        workers = sorted(workers, key=lambda worker: worker.id)
        kinds = sorted({kind for worker in workers for kind in worker.kinds})
        self._kinds = {kind: index for index, kind in enumerate(kinds)}
        self._agents: dict[str, Sequence[int]] = {}
        self._skills = np.zeros((agents, max(len(kinds), 1)), dtype=bool)
        slots = 0
        for worker in workers:
            own = self._agents[worker.id] = [
                (slots + i) % agents for i in range(worker.concurrency)
            ]
            self._skills[np.ix_(own, [self._kinds[kind] for kind in worker.kinds])] = True
            slots += worker.concurrency
        self._per_kind = patches_per_kind(slots, len(kinds))
        self._places = np.array([place((k, i)) for k in kinds for i in range(self._per_kind)])

    def credit(self, foraging: Foraging, worker: str, slot: int, reward: float, now: float) -> None:
        agents = self._agents.get(worker, ())
        if slot < len(agents):
            foraging.credit(agents[slot], reward, now)

    def steer(
        self,
        swarm: Swarm,
        foraging: Foraging,
        waiting: Iterable[TaskRecord],
        now: float,
        wall: float,
    ) -> SwarmMap:
        """Let the agents choose where to swim, and return where they are.

        `now` is on the agents' clock, and `wall` is the same moment on that of the records.
        """
        motion = swarm.motion
        positions = (swarm.positions / motion.side).tolist()
        swarm_map = SwarmMap(
            {worker: [positions[a] for a in agents] for worker, agents in self._agents.items()},
            motion.radius / motion.side,
            motion.boundary == "wrap",
            self._per_kind,
            foraging.behaviour.ageing,
        )
        count = len(self._places)
        reward, waited = [0.0] * count, [0.0] * count
        for record in waiting:
            if record.affinity is None and record.kind in self._kinds:
                index = self._kinds[record.kind] * self._per_kind + swarm_map.patch(record)[1]
                reward[index] += max(record.reward, 0.0)
                waited[index] = max(waited[index], wall - record.ready_at)
        places = self._places.reshape(count, 2) * motion.side
        kinds = np.arange(count) // self._per_kind
        patches = Patches(places, np.full(count, PATCH_CAPACITY), reward, waited, kinds)
        foraging.decide(now, patches, self._skills)
        return swarm_map
