"""Watching a swarm at little cost, and naming what is wrong with it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shoal.swarm._engine import Census
from shoal.swarm._swarm import Swarm
from shoal.swarm.parameters import ball

_CENSUS_FRAMES = 5
_REVIEW_FRAMES = 60
_STALL_SECONDS = 10.0
_EDGE_WIDTH = 0.025  # of the world, at each wall
# With fewer tasks for each agent than this, chance alone gives a balance near 0.5 or worse.
_TASKS_TO_JUDGE = 8


def balance(counts: ArrayLike) -> float:
    """The coefficient of variation of tasks per agent: 0 when all did the same."""
    tasks = np.asarray(counts, np.float64)
    total = float(tasks.sum())
    if not total:
        return 0.0
    spread = tasks - total / tasks.size
    return math.sqrt(float((spread * spread).sum()) * tasks.size) / total


def entropy(counts: ArrayLike) -> float:
    """The entropy of who got the tasks, from 0 (one agent got all) to 1 (all got the same)."""
    tasks = np.asarray(counts, np.float64)
    total = float(tasks.sum())
    if tasks.size < 2 or not total:
        return 1.0
    shares = tasks[tasks > 0] / total
    return abs(float((shares * np.log(shares)).sum())) / math.log(tasks.size)


class Observation:
    """Three tiers: what the step itself found, a census every 5 frames, and a review every 60.

    The census has the histogram of neighbours, and mean speed and polarisation from 256 agents. The
    review has balance, entropy and these diagnoses, each with its remedy:

        oscillation   agents undo over 70% of the distance that they swim
        clumping      five times the neighbours of an even spread; or, after 8 tasks an agent,
                      entropy under 0.3, or balance over 0.5 while tasks wait
        edge pile-up  three times as dense by the walls
        stall         mean speed under 2% of v_max, or tasks wait and none has ended for 10 s
    """

    def __init__(self, swarm: Swarm) -> None:
        self._swarm = swarm
        self._census = Census(_EDGE_WIDTH)
        self._census_due = self._progress_frame = swarm.frames
        self._review_due = swarm.frames + _REVIEW_FRAMES
        self._completions: int | None = None
        self._balance: float | None = None
        self._entropy: float | None = None
        self._diagnoses: list[dict[str, str]] = []
        self.update()

    def update(self, completed: ArrayLike | None = None, waiting: int = 0) -> None:
        """Call after each step, with each agent's total of tasks and the number now waiting."""
        swarm = self._swarm
        frame = swarm._frames
        if frame < self._census_due:
            return
        self._census_due = frame - frame % _CENSUS_FRAMES + _CENSUS_FRAMES
        with swarm._lock:
            self._census.take(swarm._words, len(swarm), swarm.dimensions)
        if completed is not None:
            completions = int(np.add.reduce(completed))
            if completions != self._completions or not waiting:
                self._progress_frame = frame
            self._completions = completions
        if frame >= self._review_due:
            self._review_due = frame + _REVIEW_FRAMES
            if completed is not None:
                self._balance, self._entropy = balance(completed), entropy(completed)
            found = [*self._motion_faults(), *self._task_faults(waiting)]
            self._diagnoses = [
                {"name": name, "evidence": evidence, "remedy": remedy}
                for name, evidence, remedy in found
            ]

    def report(self) -> dict[str, Any]:
        """The latest of each tier, ready for JSON. Task figures are None without tasks."""
        with self._swarm._lock:
            frame = self._swarm._current()
        return {
            "frame": frame.number,
            "agents": len(frame),
            "top_speed": frame.top_speed,
            "mean_speed": self._census.mean_speed,
            "polarisation": self._census.polarisation,
            "mean_neighbours": self._census.mean_neighbours,
            "histogram": self._census.histogram,
            "completions": self._completions,
            "balance": self._balance,
            "entropy": self._entropy,
            "diagnoses": list(self._diagnoses),
        }

    def _motion_faults(self) -> Iterator[tuple[str, str, str]]:
        census, motion, agents = self._census, self._swarm.motion, len(self._swarm)
        undone = 1 - census.close_paths()
        if not agents:
            return
        if census.mean_speed < 0.02 * motion.v_max:
            evidence = f"mean speed is {census.mean_speed / motion.v_max:.1%} of v_max"
            yield "stall", evidence, "lower damping" if motion.damping else "raise separation"
        elif undone > 0.7:
            evidence = f"agents undo {undone:.0%} of the distance they swim"
            yield "oscillation", evidence, "lower a_max or dt"
        even = ball(motion.radius, motion.dimensions) / math.prod(motion.sides) * agents
        if census.mean_neighbours > 5 * max(even, 4):
            evidence = f"{census.mean_neighbours:.0f} neighbours each, against {even:.0f} if spread"
            yield "clumping", evidence, "raise separation or lower cohesion"
        at_edge, edge = census.at_edge / agents, 1 - (1 - 2 * _EDGE_WIDTH) ** motion.dimensions
        if motion.boundary == "bounce" and at_edge > 3 * edge and census.at_edge >= 10:
            evidence = f"{at_edge:.0%} of agents are in the {edge:.0%} of the world by a wall"
            yield "edge pile-up", evidence, 'lower goal, or set boundary to "wrap"'

    def _task_faults(self, waiting: int) -> Iterator[tuple[str, str, str]]:
        if self._completions is None or self._balance is None or self._entropy is None:
            return
        if self._completions >= _TASKS_TO_JUDGE * len(self._swarm):
            remedy = "lower crowding or raise separation"
            if self._entropy < 0.3:
                yield "clumping", f"assignment entropy is {self._entropy:.2f}", remedy
            elif self._balance > 0.5 and waiting:
                evidence = f"balance is {self._balance:.2f} while {waiting} tasks wait"
                yield "clumping", evidence, remedy
        idle = (self._swarm.frames - self._progress_frame) * self._swarm.motion.dt
        if waiting and idle >= _STALL_SECONDS:
            evidence = f"{waiting} tasks wait, and none has been completed for {idle:.0f} s"
            yield "stall", evidence, "raise radius, or add workers that can do them"
