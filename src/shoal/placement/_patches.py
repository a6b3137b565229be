"""Where tasks lie and where agents are, in a world scaled to the unit square.

A patch is a point at which some of one kind's tasks wait, if they have no affinity. A task's patch
and a patch's place come from hashes, so every process works out the same map without asking.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import blake2b

from shoal.tasks.record import TaskRecord

SIGHT_GROWTH = 4.0  # radii for each second waited
AGENTS_PER_PATCH = 2
_PLASTIC = 1.324717957244746  # the real root of x**3 = x + 1

Point = Sequence[float]
Patch = tuple[str, int]  # a kind, and which of its patches


@dataclass(frozen=True)
class SwarmMap:
    """What the swarm last told the workers. With none, the radius spans the world."""

    agents: Mapping[str, Sequence[Point]] = field(default_factory=dict)  # by worker, then slot
    radius: float = math.sqrt(2)
    wraps: bool = True
    patches_per_kind: int = 1
    ageing: float = 0.08  # growth of a waiting task's reward, each minute

    def places(self, worker: str, slots: int) -> Sequence[Point]:
        """A slot that the swarm has not heard of stands still, at a place of its own."""
        known = self.agents.get(worker, ())
        if len(known) >= slots:
            return known
        return [*known, *(place((worker, ~slot)) for slot in range(len(known), slots))]

    def patch(self, record: TaskRecord) -> Patch:
        return record.kind, _hash(record.id) % self.patches_per_kind

    def sight(self, record: TaskRecord, now: float) -> float:
        """How far off a task is seen. It grows, so no task starves because nobody swam by.

        A negative wait means that the clock was set back, and must not hide the task.
        """
        return self.radius * (1.0 + SIGHT_GROWTH * abs(now - record.ready_at))

    def first_to_see(
        self, patch: Patch, sight: float, agents: Sequence[Point], slots: Iterable[int]
    ) -> int | None:
        """The first of those slots whose agent is within `sight` of the patch."""
        x, y = place(patch)
        around = 1.0 if self.wraps else math.inf
        for slot in slots:
            dx = abs(agents[slot][0] - x)
            if dx <= sight or around - dx <= sight:  # most are ruled out here
                dy = abs(agents[slot][1] - y)
                if math.hypot(min(dx, around - dx), min(dy, around - dy)) <= sight:
                    return slot
        return None


def patches_per_kind(agents: int, kinds: int) -> int:
    return max(1, agents // (AGENTS_PER_PATCH * max(kinds, 1)))


@lru_cache(maxsize=16_384)
def place(patch: Patch) -> tuple[float, float]:
    """A kind's patches cover the world evenly, however many there are: they follow the R2
    sequence from a start of the kind's own. Random places would leave some agents far from any.
    """
    name, index = patch
    x, y = divmod(_hash(name), 1 << 32)
    return (x / 2**32 + index / _PLASTIC) % 1.0, (y / 2**32 + index / _PLASTIC**2) % 1.0


@lru_cache(maxsize=16_384)
def _hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest())
