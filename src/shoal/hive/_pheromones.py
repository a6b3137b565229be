"""Pheromones: amounts that add up, and decay exponentially. Pure, and handed the time.

A trail is the pheromone for one kind of task.

    done       laid by a node for each task that it finishes; the strongest trail gets the next
    task       laid by the queen for work that waits; the health report names what no node offers
    heartbeat  laid by a node at each beat; with `done`, it gives the order of succession
"""

from collections.abc import Mapping
from heapq import nlargest
from operator import itemgetter

HALF_LIFE_BEATS = 12
MIN_STRENGTH = 0.01
MAX_TRAILS = 200

Trails = dict[str, float]  # a strength for each kind of task


def decayed(strength: float, age: float, beat: float) -> float:
    return float(strength * 0.5 ** (max(age, 0.0) / (HALF_LIFE_BEATS * beat)))


def updated(
    trails: Mapping[str, float], age: float, beat: float, deposits: Mapping[str, float] = {}
) -> Trails:
    """What is left of the trails after `age` seconds, with any new deposits."""
    if not (trails or deposits):
        return {}
    share = decayed(1.0, age, beat)
    sums = {
        kind: trails.get(kind, 0) * share + deposits.get(kind, 0) for kind in {**trails, **deposits}
    }
    strongest = nlargest(MAX_TRAILS, sums.items(), key=itemgetter(1))
    return {kind: strength for kind, strength in strongest if strength >= MIN_STRENGTH}
