"""The behaviour layer: agents choose where to swim by what they and their neighbours earn."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shoal.errors import Refused
from shoal.swarm._behaviours import Round
from shoal.swarm._frame import Floats
from shoal.swarm._swarm import Swarm
from shoal.swarm.parameters import SMALLEST, Behaviour

CHOICES = ("swarm", "follow", "prey", "random")
_ROUNDS_PER_LEADER_DECISION = 5
_WINDOW_SLICES = 30


class Patches(NamedTuple):
    """Where tasks lie. A place belongs to the nearest patch within the swarm's radius, if any."""

    positions: ArrayLike  # (m, 2)
    capacity: ArrayLike  # agents that each has room for
    reward: ArrayLike  # of all the tasks waiting in each, before ageing
    waited: ArrayLike  # seconds
    kind: ArrayLike | None = None  # each one's column in `skills`


class Foraging:
    """Sets a swarm's goals. It reads no clock: every `now` is seconds on the caller's.

    The swarm needs a square world, and a fixed number of agents.
    """

    def __init__(
        self,
        swarm: Swarm,
        behaviour: Behaviour | None = None,
        *,
        now: float = 0.0,
        seed: int | None = None,
    ) -> None:
        self._side = swarm.motion.side
        self.behaviour = behaviour or Behaviour()
        self.leaders = math.ceil(round(self.behaviour.leaders * len(swarm), 6))
        self.completed = np.zeros(len(swarm), np.int64)
        self.choices = np.full(len(swarm), CHOICES.index("random"), np.uint8)
        self.goals = np.full((len(swarm), 2), np.nan)
        self._swarm = swarm
        # A stream of its own, so that the seed that placed the agents can be given here too.
        self._random = np.random.default_rng(seed).spawn(1)[0]
        self._started = self._due = now
        self._rounds = 0
        self._earned = np.zeros((_WINDOW_SLICES + 1, len(swarm)))  # a ring of slices of time
        self._slice = 0

    def credit(self, agent: int, reward: float, now: float) -> None:
        """Note that an agent completed a task."""
        if not math.isfinite(reward):
            raise Refused(f"reward must be finite, not {reward!r}")
        self._advance(now)
        self._earned[self._slice % len(self._earned), agent] += reward
        self.completed[agent] += 1

    def rewards(self, now: float) -> Floats:
        """What each agent earned per second, over the window."""
        gone = self._advance(now)
        oldest = self._earned[(self._slice + 1) % len(self._earned)]
        earned: Floats = self._earned.sum(axis=0) - gone * oldest
        return earned / self.behaviour.reward_window

    def due(self, now: float) -> bool:
        return now >= self._due

    def decide(self, now: float, patches: Patches, skills: ArrayLike | None = None) -> None:
        """One round of decisions. `skills[agent, kind]` says who can do what; all, by default."""
        motion, behaviour = self._swarm.motion, self.behaviour
        if (len(self._swarm), motion.world) != (len(self.goals), self._side):
            raise Refused(
                f"the swarm has changed to {len(self._swarm):,} agents in a world of "
                f"{motion.world}: make a new Foraging for it"
            )
        places = np.asarray(patches.positions, np.float64).reshape(-1, 2)
        if not np.all((places >= 0) & (places <= self._side)):
            raise Refused(f"patch positions must be in the world, 0 to {self._side:g}")
        count = len(places)
        kind, table = _skills(patches.kind, skills, count, len(self._swarm))
        Round(
            motion,
            behaviour,
            positions=self._swarm.positions,
            rewards=self.rewards(now),
            leaders=self.leaders,
            patches=np.ascontiguousarray(places),
            capacity=_per_patch("capacity", patches.capacity, count, least=SMALLEST),
            food=behaviour.aged(
                _per_patch("reward", patches.reward, count),
                _per_patch("waited", patches.waited, count).clip(min=0),
            ),
            kind=kind,
            skills=table,
            seed=int(self._random.integers(2**63)),
        ).decide(
            self.leaders if self._rounds % _ROUNDS_PER_LEADER_DECISION else 0,
            now - self._started < behaviour.cold_start,
            self.goals,
            self.choices,
        )
        self._swarm.set_goals(self.goals)
        self._rounds += 1
        # Slightly early, or a clock that adds up frames would miss its turn by a rounding error.
        self._due = now + behaviour.decide_every * (1 - 1e-6)

    def _advance(self, now: float) -> float:
        """Clear the slices that have left the window. Returns the share of the oldest that has."""
        elapsed = (now - self._started) * _WINDOW_SLICES / self.behaviour.reward_window
        latest = int(elapsed)
        if latest > self._slice:
            for stale in range(max(self._slice, latest - len(self._earned)), latest):
                self._earned[(stale + 1) % len(self._earned)] = 0
            self._slice = latest
        return max(elapsed - self._slice, 0.0)


def _per_patch(name: str, values: ArrayLike, count: int, least: float = -math.inf) -> Floats:
    array = np.ascontiguousarray(values, np.float64)
    if array.shape != (count,) or not np.all(np.isfinite(array) & (array >= least)):
        kind = "positive" if least > 0 else "finite"
        raise Refused(f"{name} must be one {kind} number for each of the {count} patches")
    return array


def _skills(
    kind: ArrayLike | None, skills: ArrayLike | None, patches: int, agents: int
) -> tuple[NDArray[np.int64] | None, NDArray[np.uint8] | None]:
    if skills is None:
        return None, None
    table = np.ascontiguousarray(skills, bool)
    if table.ndim != 2 or len(table) != agents:
        raise Refused(f"skills must have shape ({agents}, kinds), not {table.shape}")
    kinds = np.ascontiguousarray(() if kind is None else kind, np.int64)
    if kinds.shape != (patches,) or not np.all((kinds >= 0) & (kinds < table.shape[1])):
        raise Refused(f"kind must be a column of skills for each of the {patches} patches")
    return kinds, table.view(np.uint8)
