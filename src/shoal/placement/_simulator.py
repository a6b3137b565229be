"""The workers' own dispatch policies and the plan runner's own ordering, on a virtual clock.

Deciding and claiming take no time, and where workers would race, the longest idle wins.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from typing import Any

import numpy as np
from msgspec.structs import replace

from shoal.placement._heft import heft, lower_bound
from shoal.placement._simulated_swarm import SimulatedSwarm
from shoal.placement._workload import SimulatedTask, SimulatedWorkers
from shoal.placement.settings import Settings
from shoal.plans import Plan
from shoal.plans.available_workers import AvailableWorkers
from shoal.plans.progress import Progress, choose, remaining_paths
from shoal.swarm import balance, entropy
from shoal.tasks.dispatch import Dispatch
from shoal.tasks.fleet.scoring import POLICIES, Scored
from shoal.tasks.record import TaskRecord
from shoal.tasks.worker_info import WorkerInfo

_RECOVERY_SECONDS = 1.0  # until a dead worker's task is free: the most that the bus takes


@dataclass(frozen=True)
class Outcome:
    """Latency runs from arrival to end. Balance and entropy are of tasks per surviving worker."""

    ran: int
    complete: float
    mean_latency: float
    p99_latency: float
    balance: float
    entropy: float
    switched: float
    makespan: float


def simulate(
    tasks: Sequence[SimulatedTask],
    dispatch: str,
    settings: Settings,
    tick: Callable[[], None] | None = None,
) -> Outcome:
    """Run tasks, given in order of arrival, until all are done. `tick` is called as each ends."""
    kinds = {stage.kind for task in tasks for stage in task.stages()}
    simulation = _Simulation(kinds, dispatch, settings, horizon=tasks[-1].arrival)
    return simulation.run(tasks, lambda _: tick() if tick else None)


def simulate_plan(
    plan: Plan, dispatch: str, settings: Settings, tick: Callable[[], None] | None = None
) -> Outcome:
    """Run the plan's cheapest choice, with each step taking its `seconds`."""
    plan, available = _single_kind(plan, settings.workers)
    progress = Progress(plan)

    def release() -> None:
        for name, mark in progress.advance(available).items():
            if mark.state == "started":
                step = plan.steps[name]
                simulation.submit(
                    name,
                    SimulatedTask(
                        simulation.now, step.kind, available.seconds(step), 1, step.affinity
                    ),
                )

    def on_done(name: str) -> None:
        progress.complete(name, None)
        release()
        if tick:
            tick()

    simulation = _Simulation(
        available.kinds, dispatch, settings, baselines(plan, settings.workers)["lower_bound"]
    )
    release()
    return simulation.run((), on_done)


def baselines(plan: Plan, workers: int) -> dict[str, float]:
    """The makespan under HEFT on workers of speed 1, and the least that any schedule could take."""
    plan, available = _single_kind(plan, workers)
    choice = choose(plan, available)
    path = remaining_paths(plan, choice, available)
    seconds = {name: available.seconds(plan.steps[name]) for name in choice.parts}
    return {
        "heft": heft(choice.parts, seconds, path, workers),
        "lower_bound": lower_bound(seconds, path, workers),
    }


def _single_kind(plan: Plan, workers: int) -> tuple[Plan, AvailableWorkers]:
    """Every worker can do every step, so all are one kind. In WfFormat each task is its own."""
    steps = {name: replace(s, kind="step") if s.kind else s for name, s in plan.steps.items()}
    return Plan(steps), AvailableWorkers.of([(["step"], workers)])


def _policy(name: str, settings: Settings) -> Dispatch:
    if name == "scored":
        return Scored(wait=settings.affinity_wait, reach=settings.affinity_reach)
    return POLICIES[name]()


class _Simulation:
    """A discrete-event loop. A worker is known by its index."""

    def __init__(
        self, kinds: Iterable[str], dispatch: str, settings: Settings, horizon: float
    ) -> None:
        names = tuple(sorted(kinds))
        self.now = 0.0
        self._settings = settings
        self._worker_model = SimulatedWorkers(settings, horizon)
        self._workers = [
            WorkerInfo(f"{i:05}", names, concurrency=1) for i in range(settings.workers)
        ]
        self._swarm = SimulatedSwarm(self._workers, settings) if dispatch == "swarm" else None
        self._policy: Dispatch = (
            self._swarm.dispatch if self._swarm else _policy(dispatch, settings)
        )
        self._order = count()
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._idle: dict[int, float] = {i: next(self._order) for i in range(settings.workers)}
        self._running: dict[int, TaskRecord] = {}
        self._waiting: dict[str, TaskRecord] = {}
        self._tasks: dict[str, SimulatedTask] = {}
        self._asking_at = math.inf
        self._on_done: Callable[[str], None] = lambda _: None
        self._latencies: list[float] = []
        self._done = dict.fromkeys(self._idle, 0)
        self._switches = 0
        self._last_end = 0.0

    def run(self, tasks: Iterable[SimulatedTask], on_done: Callable[[str], None]) -> Outcome:
        self._on_done = on_done
        for worker, when in self._worker_model.deaths.items():
            self._at(when, self._die, worker)
        for number, task in enumerate(tasks):
            self._run_until(task.arrival)
            self._set_clock(task.arrival)
            self.submit(str(number), task)
        self._run_until(float("inf"))
        latencies, done = np.array(self._latencies), np.array(list(self._done.values()))
        return Outcome(
            ran=len(latencies),
            complete=float(np.mean(latencies <= self._settings.within)),
            mean_latency=float(latencies.mean()),
            p99_latency=float(np.quantile(latencies, 0.99)),
            balance=float(balance(done)),
            entropy=float(entropy(done)),
            switched=self._switches / len(latencies),
            makespan=self._last_end,
        )

    def submit(self, id: str, task: SimulatedTask) -> None:
        self._tasks[id] = task
        record = TaskRecord(
            id, task.kind, reward=task.reward, affinity=task.affinity, ready_at=self.now
        )
        record.serial = next(self._order)
        self._at(self.now, self._offer, record)

    def _at(self, when: float, action: Callable[..., None], *arguments: object) -> None:
        heappush(self._events, (when, next(self._order), action, arguments))

    def _run_until(self, limit: float) -> None:
        while self._events and self._events[0][0] <= limit:
            when, _, action, arguments = heappop(self._events)
            self._set_clock(when)
            action(*arguments)

    def _set_clock(self, now: float) -> None:
        self.now = now
        if self._swarm:
            self._swarm.advance(now, self._waiting.values())

    def _offer(self, record: TaskRecord) -> None:
        self._waiting[record.id] = record
        self._policy.add(record)
        if self._swarm:
            self._swarm.on_offer(record)
        self._place(self._swarm.interested(self._idle, record) if self._swarm else None)

    def _ask_again(self) -> None:
        if self.now == self._asking_at:  # or else an earlier time took its place
            self._asking_at = math.inf
            self._place(self._swarm.interested(self._idle, None) if self._swarm else None)

    def _place(self, asked: list[int] | None) -> None:
        """Ask those idle workers, or all, until none takes a task."""
        if not self._waiting:
            return
        free = [self._workers[number] for number in (self._idle if asked is None else asked)]
        while free and self._waiting and (pair := self._policy.choose(free, self.now)):
            self._begin(*pair, peers=free if self._policy.consults_peers else ())
            if self._waiting:
                free = [worker for worker in free if worker is not pair[0]]
                if self._swarm and free and pair[1].affinity is not None:
                    still_interested = set(self._swarm.interested(self._idle, None))
                    free = [worker for worker in free if int(worker.id) in still_interested]
        if self._waiting and self._idle and (patience := self._policy.patience) is not None:
            when = self.now + (self._swarm.next_look(self._idle) if self._swarm else patience)
            if when < self._asking_at:
                self._asking_at = when
                self._at(when, self._ask_again)

    def _begin(self, worker: WorkerInfo, record: TaskRecord, peers: Sequence[WorkerInfo]) -> None:
        number = int(worker.id)
        seconds = self._tasks[record.id].duration / self._worker_model.speed(number, self.now)
        if record.affinity is not None and record.affinity != worker.affinity:
            seconds += self._settings.switch
            self._switches += 1
        del self._idle[number], self._waiting[record.id]
        self._running[number] = record
        self._policy.remove(record)
        worker.begin(record, peers)
        if self._swarm:
            self._swarm.on_change()
        self._at(self.now + seconds, self._end, number, seconds)

    def _end(self, number: int, seconds: float) -> None:
        record = self._running.pop(number, None)
        if record is None:  # the worker died first
            return
        worker = self._workers[number]
        worker.end(record, seconds, True)
        self._policy.finished(worker, record, seconds, True, self.now)
        task = self._tasks.pop(record.id)
        self._latencies.append(self.now - task.arrival)
        if task.then:
            self.submit(f"{record.id}+", task.then._replace(arrival=self.now))
        self._done[number] += 1
        self._last_end = self.now
        self._idle[number] = next(self._order)
        self._on_done(record.id)
        if self._swarm:
            self._swarm.on_change()
        self._place([number] if self._swarm else None)

    def _die(self, worker: int) -> None:
        del self._done[worker]
        self._idle.pop(worker, None)
        if self._swarm:
            self._swarm.on_death(worker)
        if record := self._running.pop(worker, None):
            self._at(self.now + _RECOVERY_SECONDS, self._offer, record)
