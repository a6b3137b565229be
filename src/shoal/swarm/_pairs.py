"""The pairs of points that are within a radius of each other."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shoal.errors import Refused
from shoal.swarm._arguments import choose_kernel, choose_threads, memory_available, require, vectors
from shoal.swarm._engine import find_pairs
from shoal.swarm._frame import Floats
from shoal.swarm.parameters import MAX_AGENTS, World, number, sides_of

Pairs = tuple[NDArray[np.int64], NDArray[np.int64]]

_BYTES_PER_PAIR = 24  # 16 in the answer, and the lists that it is made from
_BLOCK = 256  # points
_ALWAYS_FIT = 2**20  # pairs; so a small search need not ask how much memory there is


def pairs(
    points: ArrayLike,
    radius: float,
    world: World | None = None,
    *,
    threads: int | None = None,
    kernel: str | None = None,
) -> Pairs:
    """Arrays `i` and `j`, with i < j, of the (n, 2) or (n, 3) points at most `radius` apart.

    With a `world`, which is one side or one for each axis, space wraps round. The order of the
    pairs is arbitrary, but the same for the same points, whatever `threads` and `kernel` are.

    Distances are computed in float64, and a pair exactly at the radius counts. Points outside a
    world are wrapped into it. A point that is not finite is refused, and so is an answer too large
    for the available memory, at 24 bytes a pair.
    """
    kernel, threads = choose_kernel(kernel), choose_threads(threads)
    radius = number("radius", radius, 0, math.inf)
    points = vectors("points", points)
    count, dimensions = points.shape
    sides = (0.0,) * dimensions
    if world is not None:
        sides = sides_of(world, dimensions if count else None, 1e-150, 1e150)
    if count > MAX_AGENTS:
        raise Refused(f"there may be at most {MAX_AGENTS:,} points, not {count:,}")
    if not count:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    low, high = _bounds(points)
    if not all(map(math.isfinite, low + high)):
        require("points", points, np.isfinite(points), "finite", "point")
    if world is not None and (min(low) < 0 or np.greater(high, sides).any()):
        points, low, high = points % sides, [0.0] * dimensions, list(sides)
    # No pair is nearer round the seam of an axis that the points span less than half of.
    sides = tuple(side * (2 * (b - a) > side) for side, a, b in zip(sides, low, high, strict=True))
    limit = _ALWAYS_FIT if count**2 <= _ALWAYS_FIT else memory_available() // _BYTES_PER_PAIR
    found = find_pairs(points, radius, low, high, sides, limit, kernel, threads)
    if found is None:
        raise Refused(
            f"these {count:,} points have over {limit:,} pairs within {radius:g}, which is more "
            "than the available memory holds: use a smaller radius, or fewer points at a time"
        )
    return found


def _bounds(points: Floats) -> tuple[list[float], list[float]]:
    """The corners of the box round the points. numpy reduces long rows far faster than short."""
    dimensions, spare = points.shape[1], len(points) % _BLOCK
    blocks = points[spare:].reshape(-1, _BLOCK * dimensions)
    if len(blocks):
        extremes = np.reshape([blocks.min(axis=0), blocks.max(axis=0)], (-1, dimensions))
        points = np.concatenate([points[:spare], extremes])
    return points.min(axis=0).tolist(), points.max(axis=0).tolist()
