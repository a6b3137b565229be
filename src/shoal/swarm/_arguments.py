"""Checks of the arguments that a swarm and the search for pairs share."""

import os
from functools import cache

import numpy as np
import psutil
from numpy.typing import ArrayLike, NDArray

from shoal import cgroup
from shoal.errors import Refused
from shoal.swarm._engine import KERNELS
from shoal.swarm._frame import Floats
from shoal.swarm.parameters import LARGEST, MAX_THREADS, whole

_memory_limit = cache(cgroup.usable_memory)  # Reading it takes longer than a small search.


def choose_kernel(kernel: str | None) -> str:
    if kernel is not None and kernel not in KERNELS:
        raise Refused(f"kernel must be one this CPU runs ({', '.join(KERNELS)}), not {kernel!r}")
    return kernel or KERNELS[0]


def choose_threads(threads: int | None) -> int:
    if threads is None:
        threads = len(os.sched_getaffinity(0))
    return whole("threads", threads, 1, MAX_THREADS)


def memory_available() -> int:
    """What the machine has free, and no more than a container's or a service's limit."""
    return min(int(psutil.virtual_memory().available), _memory_limit())


def vectors(
    name: str, values: ArrayLike, count: int | None = None, dimensions: int | None = None
) -> Floats:
    """`values` as a contiguous array of `count` rows and 2 or 3 columns. None allows any."""
    try:
        array = np.asarray(values, np.float64, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise Refused(f"{name} must be an array of numbers: {error}") from None
    widths = (dimensions,) if dimensions else (2, 3)
    if array.shape == (0,):
        array = array.reshape(0, widths[0])
    if array.ndim != 2 or array.shape[1] not in widths or count not in (None, len(array)):
        shapes = " or ".join(f"({'n' if count is None else count}, {width})" for width in widths)
        raise Refused(f"{name} must have shape {shapes}, not {array.shape}")
    return array


def require(
    name: str, rows: Floats, good: NDArray[np.bool_], what: str, noun: str = "agent"
) -> None:
    if not good.all():
        index = int(good.all(axis=1).argmin())
        raise Refused(f"{name} must be {what}, but {noun} {index} has {rows[index].tolist()}")


def require_moderate(name: str, rows: Floats) -> None:
    # Two reductions make no temporary array, and a NaN fails both comparisons.
    if not -LARGEST <= rows.min(initial=0) <= rows.max(initial=0) <= LARGEST:
        require(name, rows, abs(rows) <= LARGEST, "finite and at most 1e9")
