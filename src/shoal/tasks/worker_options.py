"""Checks of `Worker`'s arguments. Each returns what the worker uses, or says what is wrong."""

import inspect
from collections.abc import Iterable, Mapping

from shoal.tasks._validation import LONGEST_KIND, amounts, duration, positive, text
from shoal.tasks.bus import TaskBus
from shoal.tasks.dispatch import Dispatch
from shoal.tasks.fleet.quota import Quota
from shoal.tasks.fleet.scoring import POLICIES
from shoal.tasks.function import BoundFunction, wrong_bus
from shoal.tasks.task import Handler
from shoal.tasks.worker_info import machine_resources

RENEWALS_A_LEASE = 3


Handlers = Mapping[str, Handler | BoundFunction] | Iterable[BoundFunction]


def handlers(given: Handlers, bus: TaskBus) -> dict[str, Handler | BoundFunction]:
    """By kind."""
    if isinstance(given, Mapping):
        by_kind = dict(given)
    else:
        by_kind = {}
        for function in given:
            if not isinstance(function, BoundFunction):
                raise TypeError(
                    f"{function!r:.80} has no kind: decorate it with @bus.task, or give a dict of "
                    "handlers by kind"
                )
            if elsewhere := wrong_bus(function, bus.board.name, bus.name):
                raise ValueError(f"{function.kind} {elsewhere}")
            if by_kind.setdefault(function.kind, function) is not function:
                raise ValueError(f"two functions have the kind {function.kind}: give one a kind=")
    if not by_kind:
        raise ValueError("a worker needs at least one handler")
    for kind, handler in by_kind.items():
        text("a kind", kind, LONGEST_KIND)
        if not callable(handler):
            raise TypeError(f"the handler for {kind} is not a function: {handler!r:.80}")
    return by_kind


def is_async(handler: Handler | BoundFunction) -> bool:
    if isinstance(handler, BoundFunction):
        return handler.is_async
    return any(map(inspect.iscoroutinefunction, (handler, type(handler).__call__)))


def renewal_period(lease: float, renew: float | str | None) -> float:
    if renew is None:
        return lease / RENEWALS_A_LEASE
    renew = duration("renew", renew)
    if lease / renew < RENEWALS_A_LEASE - 1e-9:
        raise ValueError(
            f"a lease of {lease:g} s must be renewed every {lease / RENEWALS_A_LEASE:.3g} s or "
            f"sooner, not every {renew:g} s: one late renewal would lose it"
        )
    return renew


def resources(given: Mapping[str, float]) -> dict[str, float]:
    """What is not given is the machine's."""
    checked = amounts("resources", given)
    return {name: most for name, most in machine_resources().items() if name not in given} | checked


def dispatch(given: str | Dispatch) -> Dispatch:
    if not isinstance(given, str):
        return given
    if given == "swarm":
        raise ValueError(
            'outside the daemon, pass dispatch=shoal.placement.live_policy(bus, "swarm")'
        )
    if given not in POLICIES:
        raise ValueError(f'dispatch must be "fifo", "scored" or a policy object, not {given!r}')
    return POLICIES[given]()


def quota(given: str | Mapping[str, float | str] | None) -> Quota | None:
    if given is None:
        return None
    limits = {"cpu": given, "memory": given} if isinstance(given, str) else given
    for name, limit in limits.items():
        if name not in Quota._fields:
            raise ValueError(f"a quota may name cpu and memory, but not {name!r}")
        if limit != "learned":
            positive(f'a {name} quota that is not "learned"', limit)
    return Quota(**limits)
