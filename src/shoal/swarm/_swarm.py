"""The swarm: its frames, and where they are kept."""

import threading
import warnings
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shoal.errors import BoardFull, Refused
from shoal.swarm._arguments import (
    choose_kernel,
    choose_threads,
    memory_available,
    require,
    require_moderate,
    vectors,
)
from shoal.swarm._engine import KERNELS, NO_GOAL_MARK, Stepper, frame_words
from shoal.swarm._frame import (
    Floats,
    Frame,
    Words,
    columns_from_arrays,
    frame_of,
    joined,
    random_columns,
    thinned,
    to_ticks,
)
from shoal.swarm._pairs import Pairs, pairs
from shoal.swarm.parameters import (
    DEFAULT_KEY,
    MAX_AGENTS,
    MAX_SEED,
    Boundary,
    Motion,
    MotionKeywords,
    whole,
)

if TYPE_CHECKING:
    from shoal.board import Board

_BYTES_PER_AGENT = {2: 72, 3: 104}  # by dimensions
_PICKLE_FORMAT = 1
_MAX_WORLDS_TO_GOAL = 1e6

_Value = TypeVar("_Value")


class _Parameter(Generic[_Value]):
    """One of a swarm's `motion`, which can be set between steps."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, swarm: "Swarm | None", owner: type) -> _Value:
        return self if swarm is None else getattr(swarm.motion, self._name)  # type: ignore[return-value]

    def __set__(self, swarm: "Swarm", value: _Value) -> None:
        swarm._change(self._name, value)


class Swarm:
    """Agents that flock, each seeing only its neighbours.

    The keywords, and their defaults:

        world              one side, or each; a square of 2000·√(n / 800), a cube of 1000·∛(n / 800)
        dimensions         2 or 3; as many as `world` has sides or the arrays have columns, else 2
        boundary           "wrap", or "bounce"
        radius             what gives an even spread `neighbours` = 8 each; 6 to 12 works well
        separation_radius  0.4 × radius
        separation, alignment, cohesion, goal    the weights: 1.8, 0.9, 0.7 and 1
        v_max, a_max       12, and 3 × v_max; over 4 × v_max gets a warning
        dt, damping        1/60 s, and 0, which is the share of speed lost each second
        threads            the cores that the process may use; a small swarm uses fewer
        kernel             the CPU's best of "avx512", "avx2", "portable" and "scalar"

    All agents move at once. For one of them, d is the shortest offset to a neighbour, which is one
    with |d| < radius. `limit(x, m)` shortens x to length m, and an empty mean is zero. The factors
    before the means turn them into speeds: without them cohesion wins, and the flock collapses.

        separation = v_max · separation_radius · mean(−d / |d|²), for 1e-6 < |d| < separation_radius
        alignment  = mean(their v − v)
        cohesion   = v_max / radius · mean(d)
        goal       = v_max · unit(offset to the goal) − v
        a = limit(Σ weight · limit(term, v_max), a_max) + acceleration
        v = limit((v + a·dt) · (1 − damping)^dt, v_max)
        p = p + v·dt

    Each field of `motion` can be set on the swarm between steps, and setting one changes no other.
    With a new `world` or `boundary`, agents are wrapped, or refused if outside the walls. Each
    `add` or `remove` sorts the swarm afresh, so pass all of a frame's agents in one call. For
    several species, use a swarm for each.

    With a `board`, each frame is made in its memory and published under `key`, and a frame already
    there is resumed if it has the same number of agents, world and boundary. A pickle has all but
    the board. On a CPU that lacks its kernel it goes on with another, and warns.

    There may be 2³⁰ agents, at about 72 bytes each, or 104 in three dimensions. A board needs room
    for two frames of 24 or 32 bytes an agent. The world is at most 10⁷ radii wide and 10⁶ times as
    long as it is wide, and one frame may not cross half of it. A step costs as much as there are
    pairs of neighbours, and is fastest when no side is under six radii.
    """

    # The dictionary then holds only a program's own attributes, which a pickle keeps as they are.
    __slots__ = (
        "__dict__", "__weakref__", "_board", "_built", "_count", "_frames", "_goals", "_kernel",
        "_key", "_lock", "_motion", "_spare", "_stepper", "_threads", "_words",
    )  # fmt: skip

    world = _Parameter[Any]()  # a float for a square, and otherwise a tuple of sides
    boundary = _Parameter[Boundary]()
    radius = _Parameter[float]()
    separation_radius = _Parameter[float]()
    separation = _Parameter[float]()
    alignment = _Parameter[float]()
    cohesion = _Parameter[float]()
    goal = _Parameter[float]()
    v_max = _Parameter[float]()
    a_max = _Parameter[float]()
    dt = _Parameter[float]()
    damping = _Parameter[float]()

    _motion: Motion
    _count: int
    _frames: int
    _stepper: Stepper
    _goals: NDArray[np.int64] | None  # in ticks
    _words: Words  # the latest frame
    _spare: Words  # where the next is made, if there is no board
    _built: Frame | None  # the latest, once it has been looked at

    def __init__(
        self,
        agents: int,
        *,
        seed: int | None = None,
        board: "Board | None" = None,
        key: str = DEFAULT_KEY,
        threads: int | None = None,
        kernel: str | None = None,
        **motion: Unpack[MotionKeywords],
    ) -> None:
        if seed is not None:
            whole("seed", seed, 0, MAX_SEED)
        self._prepare(board, key, threads, kernel)
        rules = self._first_motion(agents, motion)
        if not self._resume(int(agents), rules):
            self._begin(random_columns(int(agents), rules, seed), rules, None)

    @classmethod
    def from_arrays(
        cls,
        positions: ArrayLike,
        velocities: ArrayLike,
        *,
        board: "Board | None" = None,
        key: str = DEFAULT_KEY,
        threads: int | None = None,
        kernel: str | None = None,
        **motion: Unpack[MotionKeywords],
    ) -> Self:
        """Start from these (n, 2) or (n, 3) arrays, whatever frame the board holds."""
        positions = vectors("positions", positions, None, motion.get("dimensions"))
        motion["dimensions"] = positions.shape[1]
        swarm = cls.__new__(cls)
        swarm._prepare(board, key, threads, kernel)
        rules = swarm._first_motion(len(positions), motion)
        swarm._begin(_checked_columns(positions, velocities, rules), rules, None)
        return swarm

    @staticmethod
    def frame(board: "Board", key: str = DEFAULT_KEY) -> Frame | None:
        """The latest frame that any process published, or None. It never changes."""
        words = board.get(key)
        return None if words is None else _open(words, key)

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"<Swarm of {len(self):,} agents at frame {self.frames}, on {self.kernel}>"

    @property
    def motion(self) -> Motion:
        return self._motion

    @property
    def dimensions(self) -> int:
        return self._motion.dimensions

    @property
    def kernel(self) -> str:
        return self._kernel

    @property
    def frames(self) -> int:
        """How many steps have been taken, those before a resumption included."""
        return self._frames

    @property
    def positions(self) -> Floats:
        with self._lock:
            return self._current().positions

    @property
    def velocities(self) -> Floats:
        with self._lock:
            return self._current().velocities

    @property
    def neighbour_counts(self) -> NDArray[np.int32]:
        """As the last step saw them, before it moved anyone; zeros before the first."""
        with self._lock:
            return self._current().neighbour_counts

    def sample(self, limit: int) -> tuple[Floats, Floats]:
        """The positions and velocities of the first `limit` agents, without building the rest."""
        with self._lock:
            return self._current().sample(limit)

    def pairs(self, radius: float | None = None) -> Pairs:
        """Arrays `i` and `j`, with i < j, of the agents now within `radius`, or within sight."""
        with self._lock:
            positions, motion = self._current().positions, self._motion
        return pairs(
            positions,
            motion.radius if radius is None else radius,
            motion.sides if motion.boundary == "wrap" else None,
            threads=self._threads,
            kernel=self._kernel,
        )

    def set_goals(self, points: ArrayLike) -> None:
        """Give each agent a point to swim to, or NaN for none. Goals stay until replaced."""
        with self._lock:
            points = vectors("goals", points, len(self), self.dimensions)
            self._goals = _goals_in_ticks(points, self._motion)
            self._stepper.set_goals(self._goals)

    def add(self, positions: ArrayLike, velocities: ArrayLike | None = None) -> NDArray[np.int64]:
        """Add agents after the others, with no goal and by default at rest. Returns their rows."""
        with self._lock:
            positions = vectors("positions", positions, None, self.dimensions)
            velocities = np.zeros_like(positions) if velocities is None else velocities
            newcomers = _checked_columns(positions, velocities, self._motion)
            before, goals = len(self), self._goals
            self._check_room(whole("agents", before + len(positions), 0, MAX_AGENTS), self._motion)
            if goals is not None:
                goals = np.concatenate([goals, np.full(positions.shape, NO_GOAL_MARK)])
            if len(positions):
                self._begin(joined(self._current()._columns, newcomers), self._motion, goals)
            return np.arange(before, len(self))

    def remove(self, agents: ArrayLike) -> None:
        """Remove agents, by number or by a mask. The rest close up, as with `numpy.delete`."""
        with self._lock:
            kept, index = np.ones(len(self), bool), np.asarray(agents)
            if not index.size:
                return
            try:
                kept[np.atleast_1d(index)] = False
            except IndexError as error:
                raise Refused(f"agents must be numbers of agents, or a mask: {error}") from None
            if not kept.all():
                goals = None if self._goals is None else self._goals[kept]
                self._begin(thinned(self._current()._columns, kept), self._motion, goals)

    def step(self, frames: int = 1, *, acceleration: ArrayLike | None = None) -> None:
        """Move every agent `frames` times. If that fails, the swarm is at its last whole frame.

        `acceleration` has a row for each agent, and is added to its steering in every frame.
        """
        if type(frames) is not int or frames < 0:
            frames = whole("frames", frames, 0, 2**63 - 1)
        given = None
        for _ in range(frames):
            with self._lock:
                # Another thread may have added or removed agents since the last frame.
                if acceleration is not None and (given is None or len(given) != len(self)):
                    given = vectors("acceleration", acceleration, len(self), self.dimensions)
                    require_moderate("acceleration", given)
                try:
                    self._step(given)
                except BaseException:
                    self._stepper.forget_order()
                    raise

    def __getstate__(self) -> dict[str, Any]:
        """All but the board: a copy that published too would overwrite the original's frames."""
        with self._lock:
            return {
                "format": _PICKLE_FORMAT,
                "columns": self._current()._columns.copy(),
                "frames": self._frames,
                "motion": vars(self._motion).copy(),
                "goals": self._goals,
                "kernel": self._kernel,
                "threads": self._threads,
                "attributes": vars(self),
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] != _PICKLE_FORMAT:
            raise Refused(f"this swarm was pickled in format {state['format']}: upgrade Shoal")
        kernel = state["kernel"]
        if kernel not in KERNELS:
            warnings.warn(
                f"this CPU cannot run the {kernel} kernel, so the swarm goes on with {KERNELS[0]}, "
                "which rounds differently",
                stacklevel=2,
            )
            kernel = None
        self._prepare(None, DEFAULT_KEY, state["threads"], kernel)
        self._frames = state["frames"]
        self._begin(state["columns"], Motion(**state["motion"]), state["goals"])
        vars(self).update(state["attributes"])

    def _step(self, acceleration: Floats | None) -> None:
        self._built = None
        if self._board is None:
            self._stepper.step(self._words, self._spare, acceleration)
            self._words, self._spare = self._spare, self._words
        else:
            with self._board.loan(self._key, self._words.shape, "uint32") as words:
                self._stepper.step(self._words, words, acceleration)
            self._words = words
        self._frames += 1

    def _current(self) -> Frame:
        if self._built is None:
            self._built = Frame(self._words)
        return self._built

    def _change(self, name: str, value: Any) -> None:
        with self._lock:
            if value is None:
                raise Refused(f"{name} must be given a value, not None")
            old, goals = self._motion, self._goals
            new = Motion.of(1, **old._keywords() | {name: value})
            if new.ticks != old.ticks or new.boundary != old.boundary:
                frame = self._current()
                if goals is not None:
                    aimless = goals[:, :1] == NO_GOAL_MARK
                    goals = _goals_in_ticks(np.where(aimless, np.nan, goals * old.ticks), new)
                self._begin(_checked_columns(frame.positions, frame.velocities, new), new, goals)
                return
            if not self._stepper.adopt(new):
                self._stepper = self._new_stepper(len(self), new, goals)
            self._motion = new

    def _prepare(
        self, board: "Board | None", key: str, threads: int | None, kernel: str | None
    ) -> None:
        choose_threads(threads)  # Only to check it: a default is worked out where the swarm runs.
        self._board, self._key, self._threads = board, key, threads
        self._kernel = choose_kernel(kernel)
        self._lock = threading.Lock()
        self._built = self._goals = None
        self._frames = 0

    def _first_motion(self, agents: int, keywords: MotionKeywords) -> Motion:
        motion = Motion.of(agents, **keywords)
        self._check_room(int(agents), motion)
        return motion

    def _new_stepper(self, count: int, motion: Motion, goals: NDArray[np.int64] | None) -> Stepper:
        stepper = Stepper(count, motion, self._kernel, choose_threads(self._threads))
        stepper.set_goals(goals)
        return stepper

    def _check_room(self, count: int, motion: Motion) -> None:
        if self._board is not None:
            size = self._board.stats(keys=False)["memory"]["size"]
            if 2 * 4 * frame_words(count, motion.dimensions) > size:
                raise _too_many(count, motion, f"the board's size is {size / 2**20:,.1f} MiB")
            Swarm.frame(self._board, self._key)  # Refuses a key that holds something else.
        needed = count * _BYTES_PER_AGENT[motion.dimensions]
        available = memory_available()
        if needed > available:
            raise Refused(
                f"{count:,} agents need {needed / 2**30:,.1f} GiB of memory, "
                f"and {available / 2**30:,.1f} GiB is available"
            )

    def _resume(self, count: int, motion: Motion) -> bool:
        words = None if self._board is None else self._board.get(self._key)
        if words is None:
            return False
        frame = _open(words, self._key)
        if (len(frame), frame.world, frame.boundary) != (count, motion.world, motion.boundary):
            return False
        if not frame._is_valid():
            raise Refused(f'"{self._key}" holds a damaged frame: delete the key to start afresh')
        self._stepper = self._new_stepper(count, motion, None)
        self._words, self._count, self._motion, self._frames = words, count, motion, frame.number
        return True

    def _begin(self, columns: Words, motion: Motion, goals: NDArray[np.int64] | None) -> None:
        """Go on from these agents. If that fails, the swarm is as it was."""
        words, count = frame_of(columns), columns.shape[1]
        stepper = self._new_stepper(count, motion, goals)
        stepper.stamp(words, self._frames)
        if self._board is None:
            self._spare = np.zeros_like(words)
        else:
            try:
                # Twice, to learn now rather than at the first step whether two frames fit.
                for _ in range(2):
                    with self._board.loan(self._key, words.shape, "uint32") as published:
                        published[:] = words
                    words = published
            except BoardFull as error:
                raise _too_many(count, motion, "the board has less free") from error
        self._words, self._count, self._built = words, count, None
        self._stepper, self._motion, self._goals = stepper, motion, goals


def _too_many(count: int, motion: Motion, why: str) -> BoardFull:
    return BoardFull(
        f"{count:,} agents need room for two frames of "
        f"{4 * frame_words(count, motion.dimensions) / 2**20:,.1f} MiB, but {why}: "
        "use fewer agents or a larger board"
    )


def _open(words: Words, key: str) -> Frame:
    try:
        return Frame(words)
    except ValueError as error:
        raise Refused(f'"{key}" holds {error}: delete it, or use another key') from None


def _checked_columns(positions: Floats, velocities: ArrayLike, motion: Motion) -> Words:
    velocities = vectors("velocities", velocities, *positions.shape)
    require("positions", positions, np.isfinite(positions), "finite")
    require_moderate("velocities", velocities)
    if motion.boundary == "bounce":
        inside = (positions >= 0) & (positions <= motion.sides)
        require("positions", positions, inside, f"within the walls, 0 to {motion.world}")
    return columns_from_arrays(positions, velocities, motion)


def _goals_in_ticks(points: Floats, motion: Motion) -> NDArray[np.int64] | None:
    farthest = np.multiply(motion.sides, _MAX_WORLDS_TO_GOAL)
    require("goals", points, ~(abs(points) > farthest), "NaN or within a million worlds of 0")
    aimless = np.isnan(sum(points.T))
    goals = to_ticks(np.nan_to_num(points), motion)
    goals[aimless, 0] = NO_GOAL_MARK
    return None if aimless.all() else goals
