"""What a worker on Redis and its bus's dispatcher say to each other. dispatcher.py has the why."""

from typing import Any, NamedTuple, Self

from shoal.tasks.dispatch import Dispatch
from shoal.tasks.fleet.scoring import POLICIES, Scored

SHORTEST_BEAT_SECONDS, LONGEST_BEAT_SECONDS = 2.5, 30.0


class Ask(NamedTuple):
    """A worker wants tasks. It gives back whatever it was offered for a lower `number`."""

    number: int
    wanted: int  # the most tasks to offer it; 0 withdraws it
    policy: str
    worker: dict[str, Any]  # its WorkerInfo
    attempts: list[Any]  # those that it has ended since it last asked, for the statistics


class Offer(NamedTuple):
    """Tasks that no other worker is told of for a while. None in its place says: ask again."""

    tasks: list[tuple[str, int, list[Any]]]  # the name, revision and record of each
    rules: int  # changes when the bus's rules do
    turn: float  # the worker's place in the round robin


class Timing(NamedTuple):
    """In seconds. They follow the beat, so that a slow link needs only that setting."""

    offer: float  # for a worker to claim what it was offered
    ask: float  # between an idle worker's asks, and its looks for a dispatcher
    lease: float  # of the dispatcher

    @classmethod
    def of(cls, beat: float) -> Self:
        beat = min(max(beat, SHORTEST_BEAT_SECONDS), LONGEST_BEAT_SECONDS)
        return cls(0.1 * beat, 0.4 * beat, 0.3 * beat)


def policy_name(policy: Dispatch) -> str | None:
    """Which built-in policy it is, or passes every choice to as its `wrapped`.

    A dispatcher has them only with their default settings.
    """
    policy = getattr(policy, "wrapped", policy)
    if isinstance(policy, Scored) and not policy.has_defaults:
        return None
    kind = type(policy)
    return next((name for name, built_in in POLICIES.items() if kind is built_in), None)
