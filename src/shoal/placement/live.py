"""Swarm dispatch and shadow mode as a worker runs them, over the board.

Keys, under shoal.placement.BUS:
    chart        the SwarmMap and the Roles; it outlives the swarm process
    earned       a Run for each task done, with history, for the swarm to learn from
    shadow       how often the shadow policy agreed and differed
    differences  the latest of the differences, with history
"""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, get_args

from shoal.board import Transaction
from shoal.errors import BoardFull, ShoalError
from shoal.placement._patches import SwarmMap
from shoal.placement._roles import Roles
from shoal.placement._shadow import Comparison, Shadowed, Verdict
from shoal.placement._swarm_dispatch import Run, SwarmDispatch
from shoal.tasks import TaskBus
from shoal.tasks.dispatch import Dispatch, May, Pair
from shoal.tasks.fleet.scoring import POLICIES, Scored
from shoal.tasks.worker_info import WorkerInfo

FORMAT = 2

_EARNINGS_KEPT = 4096
_DIFFERENCES_KEPT = 256
_PEERS_SECONDS = 0.5  # workers publish their info once a second

log = logging.getLogger(__name__)


def key(bus: TaskBus, name: str) -> str:
    return f"shoal.placement.{bus.name}.{name}"


def live_policy(
    bus: TaskBus,
    dispatch: str,
    shadow: str | None = None,
    *,
    scored: Callable[[], Scored] = Scored,
) -> Dispatch:
    """What to give one `Worker` as its `dispatch`, with `shadow` deciding beside it.

    `scored` makes the policy of that name, where its settings are not the defaults.
    """
    live = _policy(bus, dispatch, scored)
    if shadow is None:
        return live
    bus.board.declare(key(bus, "differences"), history=_DIFFERENCES_KEPT)
    return Shadowed(
        live,
        _policy(bus, shadow, scored),
        peers=_FreePeers(bus),
        report=lambda comparison: _count_comparison(bus, dispatch, shadow, comparison),
    )


def shadow_report(bus: TaskBus) -> dict[str, Any] | None:
    """The tally since this pair of policies began, and the latest differences, oldest first."""
    tally = _read(bus.board.get(key(bus, "shadow")))
    if tally is None:
        return None
    kept = (Comparison(*entry.value) for entry in bus.board.history(key(bus, "differences")))
    return tally | {"differences": [c._asdict() for c in kept if c.time >= tally["since"]]}


def _policy(bus: TaskBus, name: str, scored: Callable[[], Scored]) -> Dispatch:
    if name == "swarm":
        return _BoardSwarmDispatch(bus)
    if name not in POLICIES:
        raise ValueError(f"no dispatch policy is called {name!r}: use fifo, scored or swarm")
    return scored() if name == "scored" else POLICIES[name]()


class _FreePeers:
    """Reading hundreds of workers for each decision would hold up the live policy."""

    def __init__(self, bus: TaskBus) -> None:
        self._bus = bus
        self._workers: list[WorkerInfo] = []
        self._stale_at = 0.0

    def __call__(self) -> list[WorkerInfo]:
        if time.monotonic() >= self._stale_at:
            self._workers = [
                worker for worker in self._bus.cards() if worker.free and not worker.standby
            ]
            self._stale_at = time.monotonic() + _PEERS_SECONDS
        return self._workers


class _BoardSwarmDispatch(SwarmDispatch):
    def __init__(self, bus: TaskBus) -> None:
        super().__init__(self._publish_run)
        self._board = bus.board
        self._map_key = key(bus, "chart")
        self._earned_key = key(bus, "earned")
        self._version = 0
        self._board.declare(self._earned_key, history=_EARNINGS_KEPT)

    def choose(
        self, free: Sequence[WorkerInfo], now: float, may: May = WorkerInfo.can
    ) -> Pair | None:
        if (version := self._board.version(self._map_key)) != self._version:
            chart = _read(self._board.get(self._map_key)) or {}
            self.roles = Roles.unpack(chart.pop("roles")) if "roles" in chart else Roles()
            self.set_map(SwarmMap(**chart))
            self._version = version
        return super().choose(free, now, may)

    def _publish_run(self, run: Run) -> None:
        with _best_effort("a reward"):
            self._board.set(self._earned_key, list(run))


def _count_comparison(bus: TaskBus, live: str, shadow: str, comparison: Comparison) -> None:
    def count(tx: Transaction) -> None:
        tally = _read(tx.get(key(bus, "shadow")))
        if tally is None or (tally["live"], tally["shadow"]) != (live, shadow):
            verdicts = dict.fromkeys(get_args(Verdict), 0)
            tally = {"live": live, "shadow": shadow, "since": comparison.time, "verdicts": verdicts}
        tally["since"] = min(tally["since"], comparison.time)
        tally["verdicts"][comparison.verdict] += 1
        tx.set(key(bus, "shadow"), tally | {"format": FORMAT})
        if comparison.verdict != "same":
            tx.set(key(bus, "differences"), list(comparison))

    with _best_effort("a shadow comparison"):
        bus.board.transact(count)


def _read(record: dict[str, Any] | None) -> dict[str, Any] | None:
    if record is not None and record.pop("format") > FORMAT:
        raise ShoalError("a newer Shoal is placing tasks on this board: upgrade this one")
    return record


@contextmanager
def _best_effort(what: str) -> Iterator[None]:
    """Bookkeeping must never cost a worker its task."""
    try:
        yield
    except (BoardFull, TimeoutError) as error:
        log.warning("%s was not recorded: %s", what, error)
