"""The [swarm] table."""

from __future__ import annotations

from dataclasses import asdict, fields
from inspect import signature
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta

from shoal.swarm import Behaviour, Motion
from shoal.swarm.parameters import DEFAULT_KEY, MAX_THREADS, BadParameter, MotionKeywords
from shoal.units import Duration
from shoald.fields import ConfigError, ConfigTable, check_key

if TYPE_CHECKING:
    from shoald.config import Config

DEFAULT_AGENTS = 800


class SwarmConfig(ConfigTable, frozen=True, kw_only=True):
    """Runs a swarm at 60 frames a second. `goal`, and the fields from `crowding` on, need a
    `dispatch` or a `shadow` of `"swarm"`.
    """

    agents: int | None = None
    """How many agents there are. Default: 800, or the workers' slots when it places tasks."""
    seed: Annotated[int, Meta(ge=0)] | None = None
    """A seed, for a run that can be repeated. Default: random."""
    key: str = DEFAULT_KEY
    """Where each frame is published."""
    threads: Annotated[int, Meta(ge=1, le=MAX_THREADS)] | None = None
    """How many threads share a step. Default: the usable cores."""
    kernel: Literal["avx512", "avx2", "portable", "scalar"] | None = None
    """The code that computes the forces. Default: the best that the CPU has."""

    # What is left out takes the library's default, which may depend on the number of agents.
    world: float | tuple[float, ...] | None = None
    """The side of a square, or a list of two or three sides. Default: 2000·√(agents/800).

    A swarm that places tasks needs a square.
    """
    radius: float | None = None
    """How far an agent sees. Default: from `neighbours`."""
    neighbours: float | None = None
    """The mean number of agents in sight, if `radius` is not set."""
    separation_radius: float | None = None
    """Within this distance, agents push apart. Default: 0.4 × `radius`."""
    separation: float | None = None
    """The weight of pushing apart."""
    alignment: float | None = None
    """The weight of matching velocities."""
    cohesion: float | None = None
    """The weight of drawing together."""
    goal: float | None = None
    """The weight of steering to the goal."""
    v_max: float | None = None
    """The top speed."""
    a_max: float | None = None
    """The top acceleration. Default: 3 × `v_max`."""
    dt: Duration | None = None
    """The simulated time in a frame."""
    damping: float | None = None
    """The share of speed that is lost each second."""
    boundary: Literal["wrap", "bounce"] | None = None
    """What the edges do."""

    crowding: float | None = None
    """The fullest patch worth joining, as members over capacity."""
    hysteresis: float | None = None
    """How many times its own reward it takes to draw an agent."""
    tries: int | None = None
    """How many random points a preying agent looks at."""
    reward_window: Duration | None = None
    """The time over which reward is measured."""
    ageing: float | None = None
    """How much a waiting task's reward grows each minute."""
    cold_start: Duration | None = None
    """At first, agents move at random for this long."""
    decide_every: Duration | None = None
    """The time between an agent's decisions."""
    leaders: float | None = None
    """The share of agents that lead."""

    @property
    def motion(self) -> dict[str, Any]:
        return self._given(
            [n for n in self.__struct_fields__ if n in MotionKeywords.__annotations__]
        )

    @property
    def behaviour(self) -> dict[str, Any]:
        return self._given([field.name for field in fields(Behaviour)])

    def _given(self, names: list[str]) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}


def library_defaults() -> dict[str, Any]:
    """What the fields that are left out come to, where that is one value."""
    keywords = signature(Motion.of).parameters
    motion = {name: keywords[name].default for name in MotionKeywords.__annotations__}
    return motion | asdict(Behaviour())


def places_tasks(config: Config) -> bool:
    own = (worker.dispatch for worker in config.worker.values())
    return "swarm" in (config.executor.dispatch, config.executor.shadow, *own)


def check(config: Config) -> None:
    swarm = config.swarm
    if swarm is None:
        return
    try:
        motion = Motion.of(DEFAULT_AGENTS if swarm.agents is None else swarm.agents, **swarm.motion)
        Behaviour(**swarm.behaviour)
    except BadParameter as error:
        name, why = error.args
        raise ConfigError(f"swarm.{name}", why) from None
    if places_tasks(config) and isinstance(motion.world, tuple):
        raise ConfigError("swarm.world", "must give a square, when the swarm places tasks")
    check_key("swarm.key", swarm.key)
    if swarm.neighbours is not None and swarm.radius is not None:
        raise ConfigError("swarm.neighbours", "does nothing when swarm.radius is set")
    idle = [*swarm.behaviour, *{"goal"} & swarm.motion.keys()]
    if idle and not places_tasks(config):
        raise ConfigError(
            f"swarm.{idle[0]}", 'does nothing unless some dispatch or shadow is "swarm"'
        )
