"""Everything that can be set in a simulation, with its range and what it belongs to."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from shoal.errors import ShoalError
from shoal.tasks.fleet.scoring import AFFINITY_REACH_SECONDS

DISPATCHES = ("fifo", "scored", "swarm")
MAX_WORKERS = 10_000
MAX_TASKS = 1_000_000
MAX_SECONDS = 1e9


def _setting(default: Any, least: float, most: float, about: str, of: str) -> Any:
    return field(default=default, metadata={"range": (least, most), "about": about, "of": of})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The defaults are the standard workload."""

    seed: int = _setting(0, 0, 2**63 - 1, "of every random draw", "run")
    within: float = _setting(10.0, 0, MAX_SECONDS, "seconds in which a task is complete", "run")
    tasks: int = _setting(20_000, 1, MAX_TASKS, "how many arrive", "arrivals")
    kinds: int = _setting(5, 1, 1000, "kind k has reward k", "arrivals")
    load: float = _setting(0.7, 0.001, 100, "Poisson arrivals, as a share of capacity", "arrivals")
    mean_duration: float = _setting(2.0, 1e-6, 1e6, "seconds; exponential", "arrivals")
    affinities: int = _setting(0, 0, MAX_TASKS, "how many there are", "arrivals")
    workers: int = _setting(800, 1, MAX_WORKERS, "one slot each, able to do every kind", "workers")
    switch: float = _setting(0.0, 0, 1e6, "seconds to take up another affinity", "workers")
    spread: float = _setting(0.0, 0, 3, "standard deviation of log speed", "workers")
    drift: float = _setting(0.0, 0, 0.95, "share by which speed swings each minute", "workers")
    deaths: float = _setting(0.0, 0, 0.99, "share that die, at random times", "workers")
    affinity_wait: float = _setting(0.0, 0, 1e6, "seconds kept for a warm worker", "scored")
    affinity_reach: float = _setting(
        AFFINITY_REACH_SECONDS, 0, 1e6, "seconds of the queue that a warm task may pass", "scored"
    )
    radius: float = _setting(110.0, 1, 1e4, "of sight; 800 agents share 2000 by 2000", "swarm")
    separation: float = _setting(1.8, 0, 100, "weight in the motion", "swarm")
    alignment: float = _setting(0.9, 0, 100, "weight in the motion", "swarm")
    cohesion: float = _setting(0.7, 0, 100, "weight in the motion", "swarm")
    v_max: float = _setting(12.0, 0.001, 1e4, "top speed", "swarm")
    crowding: float = _setting(0.7, 0, 100, "most members for capacity worth joining", "swarm")
    hysteresis: float = _setting(1.05, 1, 100, "gain in reward worth moving for", "swarm")
    leaders: float = _setting(0.0, 0, 1, "share of agents that lead", "swarm")
    still: bool = _setting(False, 0, 1, "agents stay where they began", "swarm")

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, (least, most) = getattr(self, setting.name), setting.metadata["range"]
            if not least <= value <= most:
                raise ShoalError(f"{setting.name} must be from {least:g} to {most:g}, not {value}")


SCENARIOS: Mapping[str, Mapping[str, Any]] = {
    "standard": {},
    "affinity": {"affinities": 40, "switch": 2.0},
    "drift": {"spread": 0.5, "drift": 0.5},
    "deaths": {"deaths": 0.1},
}


def names_of(part: str) -> list[str]:
    return [setting.name for setting in fields(Settings) if setting.metadata["of"] == part]
