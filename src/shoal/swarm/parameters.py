"""The parameters of motion and behaviour, with their defaults and limits. It needs no numpy."""

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar

from shoal.errors import Refused

if TYPE_CHECKING:
    from shoal.swarm._frame import Floats

# Within these, no square or product in a float32 kernel overflows.
SMALLEST, LARGEST = 1e-9, 1e9
MAX_AGENTS = 2**30
MAX_THREADS = 1024
MAX_SEED = 2**64 - 1
DEFAULT_KEY = "swarm.frame"
# Positions have 32 bits, so a radius spans at least 200 distinct ones.
MAX_RADII_ACROSS = 1e7
MAX_ASPECT = 1e6  # the longest side over the shortest

World = float | Sequence[float]
Boundary = Literal["wrap", "bounce"]
_Amount = TypeVar("_Amount", float, "Floats")


class MotionKeywords(TypedDict, total=False):
    world: World | None
    dimensions: int | None
    radius: float | None
    neighbours: float
    separation_radius: float | None
    separation: float
    alignment: float
    cohesion: float
    goal: float
    v_max: float
    a_max: float | None
    dt: float
    damping: float
    boundary: Boundary


class BadParameter(Refused):
    """Its arguments are the keyword at fault, and the rest of the sentence."""

    def __str__(self) -> str:
        return " ".join(self.args)


def number(name: str, value: object, low: float = 0.0, high: float = LARGEST) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= value <= high:  # type: ignore[operator]
        raise BadParameter(name, f"must be a number from {low:g} to {high:g}, not {value!r}")
    return float(value)


def whole(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise BadParameter(name, f"must be a whole number from {low} to {high:,}, not {value!r}")
    return int(value)


def sides_of(
    world: object, dimensions: int | None, low: float = SMALLEST, high: float = LARGEST
) -> tuple[float, ...]:
    """One length for each axis, from that or from one length for all."""
    if isinstance(world, str) or not isinstance(world, Iterable):
        return (number("world", world, low, high),) * (dimensions or 2)
    sides = tuple(number("world", side, low, high) for side in world)
    if len(sides) not in ((dimensions,) if dimensions else (2, 3)):
        raise BadParameter("world", f"must have {dimensions or '2 or 3'} sides, not {len(sides)}")
    return sides


def world_of(sides: tuple[float, ...]) -> float | tuple[float, ...]:
    """A square is one number, and any other world is its sides."""
    return sides[0] if sides == (sides[0], sides[0]) else sides


def ball(radius: float, dimensions: int) -> float:
    """The area or the volume within a radius."""
    return math.pi * radius**2 * (1 if dimensions == 2 else 4 * radius / 3)


@dataclass(frozen=True, kw_only=True)
class Motion:
    """How a swarm moves: its keywords, with every default worked out."""

    world: float | tuple[float, ...]  # the side of a square; otherwise each side
    radius: float
    separation_radius: float
    separation: float
    alignment: float
    cohesion: float
    goal: float
    v_max: float
    a_max: float
    dt: float
    damping: float
    boundary: Boundary

    @classmethod
    def of(
        cls,
        agents: int,
        *,
        world: World | None = None,
        dimensions: int | None = None,
        radius: float | None = None,
        neighbours: float = 8.0,
        separation_radius: float | None = None,
        separation: float = 1.8,
        alignment: float = 0.9,
        cohesion: float = 0.7,
        goal: float = 1.0,
        v_max: float = 12.0,
        a_max: float | None = None,
        dt: float = 1 / 60,
        damping: float = 0.0,
        boundary: Boundary = "wrap",
    ) -> "Motion":
        """Raises ValueError, which names the keyword at fault."""
        agents = whole("agents", agents, 1, MAX_AGENTS)
        neighbours = number("neighbours", neighbours, SMALLEST)
        v_max = number("v_max", v_max, SMALLEST)
        if dimensions is not None:
            dimensions = whole("dimensions", dimensions, 2, 3)
        if world is None:
            world = (
                1000 * math.cbrt(agents / 800)
                if dimensions == 3
                else 2000 * math.sqrt(agents / 800)
            )
        sides = sides_of(world, dimensions)
        if radius is None:
            radius = _radius_for(neighbours, agents, sides)
        radius = number("radius", radius, SMALLEST)
        if separation_radius is None:
            separation_radius = 0.4 * radius
        if boundary not in ("wrap", "bounce"):
            raise BadParameter("boundary", f'must be "wrap" or "bounce", not {boundary!r}')
        motion = cls(
            world=world_of(sides),
            radius=radius,
            separation_radius=number("separation_radius", separation_radius),
            separation=number("separation", separation),
            alignment=number("alignment", alignment),
            cohesion=number("cohesion", cohesion),
            goal=number("goal", goal),
            v_max=v_max,
            a_max=3 * v_max if a_max is None else number("a_max", a_max),
            dt=number("dt", dt, SMALLEST),
            damping=number("damping", damping, 0, 1),
            boundary=boundary,
        )
        motion._check_proportions()
        return motion

    @property
    def sides(self) -> tuple[float, ...]:
        return self.world if isinstance(self.world, tuple) else (self.world, self.world)

    @property
    def side(self) -> float:
        """For what works only in a square, such as foraging."""
        if isinstance(self.world, tuple):
            raise BadParameter("world", f"must be a square to forage in, not {self.world}")
        return self.world

    @property
    def dimensions(self) -> int:
        return len(self.sides)

    @property
    def ticks(self) -> tuple[float, ...]:
        """The distance between two adjacent positions, along each axis."""
        return ticks(self.sides, self.boundary)

    @property
    def tick(self) -> float:
        """That along the first axis."""
        return self.ticks[0]

    def _keywords(self) -> dict[str, Any]:
        """What `of` takes to make this again."""
        return {**vars(self), "dimensions": self.dimensions}

    def _check_proportions(self) -> None:
        shortest, longest = min(self.sides), max(self.sides)
        if longest > shortest * MAX_ASPECT:
            raise BadParameter(
                "world", f"must be at most {MAX_ASPECT:g} times as long as it is wide"
            )
        if longest > self.radius * MAX_RADII_ACROSS:
            least = longest / MAX_RADII_ACROSS
            raise BadParameter("radius", f"must be at least {least:g} in a world of {longest:g}")
        for name in ("radius", "separation_radius"):
            if getattr(self, name) > shortest * MAX_RADII_ACROSS:
                raise BadParameter(name, f"must be at most {MAX_RADII_ACROSS:g} times the world")
        if self.v_max * self.dt > 0.49 * shortest:
            raise BadParameter(
                "v_max",
                f"* dt is {self.v_max * self.dt:g}, so one frame could cross half the world "
                f"({shortest:g}): lower v_max or dt",
            )
        if self.a_max > 4 * self.v_max:
            warnings.warn(
                f"a_max ({self.a_max:g}) is over 4 times v_max ({self.v_max:g}): agents may jitter",
                stacklevel=5,
            )


def _radius_for(neighbours: float, agents: int, sides: tuple[float, ...]) -> float:
    """The radius that holds that many, when agents are evenly spread."""
    if len(sides) == 3:
        return math.cbrt(math.prod(sides) * neighbours / (ball(1, 3) * agents))
    return sides[0] * math.sqrt(sides[1] / sides[0] * neighbours / (math.pi * agents))


def ticks(sides: tuple[float, ...], boundary: Boundary) -> tuple[float, ...]:
    return tuple(side / (2**32 if boundary == "wrap" else 2**31) for side in sides)


@dataclass(frozen=True, kw_only=True)
class Behaviour:
    """How agents decide. Times are in seconds.

    An agent's reward is what it earned a second over `reward_window`. It takes the first that fits:

        swarm   to its neighbours' centre, if they earn `hysteresis` times its reward and the patch
                there is at most `crowding` full
        follow  the neighbour that earns most, on the same conditions
        prey    on the best of `tries` points in view, if its share of the work is larger there
        random  otherwise, and always during `cold_start`

    Leaders see, and are seen from, three times as far, and decide a fifth as often.
    """

    crowding: float = 0.7  # the fullest patch worth joining others in: members / capacity
    hysteresis: float = 1.05  # how many times its own reward it takes to draw an agent
    tries: int = 5  # random points that a preying agent looks at
    reward_window: float = 30.0
    ageing: float = 0.08  # growth of a waiting task's reward, each minute
    cold_start: float = 5.0
    decide_every: float = 0.5
    leaders: float = 0.0  # the share of agents that lead

    def __post_init__(self) -> None:
        number("crowding", self.crowding)
        number("hysteresis", self.hysteresis, 1)
        whole("tries", self.tries, 1, 1000)
        number("reward_window", self.reward_window, SMALLEST)
        number("ageing", self.ageing)
        number("cold_start", self.cold_start)
        number("decide_every", self.decide_every, SMALLEST)
        number("leaders", self.leaders, 0, 1)

    def aged(self, reward: _Amount, waited: _Amount) -> _Amount:
        """What a task is worth after waiting. Growth is linear, so no wait overflows it."""
        return reward * (1 + self.ageing * waited / 60)
