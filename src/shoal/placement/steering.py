"""The swarm process's side of swarm dispatch. Workers never wait for it."""

import time
from collections import defaultdict

from shoal.board import Board
from shoal.placement._demand import Demand
from shoal.placement._slot_agents import SlotAgents
from shoal.placement._swarm_dispatch import Run
from shoal.placement.live import FORMAT, key
from shoal.swarm import Foraging, Swarm
from shoal.tasks import TaskBus


class Steering:
    def __init__(self, board: Board) -> None:
        self._bus = TaskBus(board)
        earned = board.read(key(self._bus, "earned"))
        self._credited = earned.version if earned else 0
        self._demand = Demand()

    def slots(self) -> int:
        return sum(worker.concurrency for worker in self._bus.cards())

    def steer(self, swarm: Swarm, foraging: Foraging, now: float) -> int:
        """One round of decisions, at `now` on any clock. Returns how many tasks are waiting."""
        bus, workers = self._bus, self._bus.cards()
        agents = SlotAgents(workers, len(swarm))
        for entry in bus.board.history(key(bus, "earned"), after=self._credited):
            run = Run(*entry.value)
            agents.credit(foraging, run.worker, run.slot, run.reward, now)
            self._demand.note(run, entry.time)
            self._credited = entry.version
        waiting = bus.ready()
        swarm_map = agents.steer(swarm, foraging, waiting, now, time.time())
        roles = self._demand.roles(workers, self._running())
        bus.board.set(
            key(bus, "chart"), vars(swarm_map) | {"roles": roles.pack(), "format": FORMAT}
        )
        return len(waiting)

    def _running(self) -> dict[str, list[str | None]]:
        """Affinities by worker. Listing the tasks is spared where none has had one."""
        running = defaultdict(list)
        for task in self._bus.tasks("running") if self._demand else ():
            running[task.worker or ""].append(task.affinity)
        return running
