"""What each role asks of the workers, and what a switch costs, learned from the tasks they do.

Pure: the daemon and the simulator both use it. It forgets by tasks done and not by the clock, so
what it knows outlasts a quiet night.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from shoal.placement._roles import Role, Roles
from shoal.placement._swarm_dispatch import Run
from shoal.tasks.worker_info import WorkerInfo

MOST_ROLES = 20_000  # past it, the one that has gone longest unused is forgotten

_RATE_RUNS_PER_SLOT = 3  # how far back rates look
_DURATION_RUNS = 8  # of a role
_OVERALL_RUNS = 100
_SWITCH_RUNS = 10_000
_COHORT_RUNS = 8
_COHORTS_KEPT = 32  # for each role
_LEAST_EVIDENCE = 2.0  # about this many warm runs and cold runs of one role
_LONGEST_GAP_RUNS = 20  # a longer quiet counts as the time of this many tasks
_LEAST_WARM_SHARE = 0.1  # of a role's mean time, however costly a switch seems
_LEAST_SECONDS = 1e-6
_SOON_SWITCHES = 0.45
_RETURNING_SHARE = 0.7  # of busy slots that come free, the share that is counted on


@dataclass(slots=True)
class _Average:
    """Of some recent runs."""

    runs: int = 0
    seconds: float = 0.0
    cold: float = 0.0

    def add(self, run: Run, memory: int) -> None:
        self.runs = min(self.runs + 1, memory)
        self.seconds += (run.seconds - self.seconds) / self.runs
        self.cold += (run.cold - self.cold) / self.runs

    def warm_seconds(self, switch: float) -> float:
        least = max(_LEAST_WARM_SHARE * self.seconds, _LEAST_SECONDS)
        return max(self.seconds - switch * self.cold, least)


@dataclass(slots=True)
class _History(_Average):
    count: float = 0.0  # of its tasks, faded as of the run numbered `counted_at`
    counted_at: int = 0
    # Its runs, in groups that began at about the same time, each with the time that it opened.
    cohorts: list[tuple[float, _Average]] = field(default_factory=list)

    def cohort(self, began: float, now: float) -> _Average:
        cohorts = self.cohorts
        if not cohorts:
            cohorts.append((-math.inf, _Average()))
        elif cohorts[-1][1].runs >= _COHORT_RUNS and now - cohorts[-1][0] >= self.seconds:
            cohorts.append((now, _Average()))
            del cohorts[:-_COHORTS_KEPT]
        return next((each for opened, each in reversed(cohorts) if opened <= began), _Average())


class _SwitchCost:
    """A regression of a run's time on whether it was cold.

    Runs are compared only within a cohort. Slots switch most to a role that is rare, or has just
    become slow, and its longer tasks would otherwise pass for a cost of switching.
    """

    def __init__(self) -> None:
        self._runs = self._xx = self._xy = self._yy = 0.0

    def add(self, run: Run, cohort: _Average) -> None:
        if cohort.runs:
            x, y = run.cold - cohort.cold, run.seconds - cohort.seconds
            weight, kept = cohort.runs / (cohort.runs + 1), 1 - 1 / _SWITCH_RUNS
            self._runs = kept * self._runs + 1
            self._xx = kept * self._xx + weight * x * x
            self._xy = kept * self._xy + weight * x * y
            self._yy = kept * self._yy + weight * y * y
        cohort.add(run, cohort.runs + 1)

    def seconds(self) -> float:
        """A standard error under the estimate, so that noise alone holds few tasks back."""
        if self._xx < _LEAST_EVIDENCE:
            return 0.0
        slope = self._xy / self._xx
        variance = max(self._yy - slope * self._xy, 0.0) / self._runs
        return max(slope - math.sqrt(variance / self._xx), 0.0)


class Demand:
    def __init__(self) -> None:
        self._roles: dict[str, _History] = {}  # the longest unused first
        self._overall = _Average()
        self._switch = _SwitchCost()
        self._last: dict[str, dict[int, str | None]] = {}  # affinities, by worker and slot
        self._runs = 0
        self._fading = 1.0  # with each run
        self._span = 0.0  # the seconds in which the faded counts were made
        self._noted_at = -math.inf

    def __bool__(self) -> bool:
        """Whether any task has had an affinity."""
        return bool(self._roles)

    def note(self, run: Run, now: float) -> None:
        self._last.setdefault(run.worker, {})[run.slot] = run.affinity
        if run.affinity is None:
            return
        self._overall.add(run, _OVERALL_RUNS)
        gap = max(now - self._noted_at, 0.0) if self._runs else run.seconds
        longest = _LONGEST_GAP_RUNS * self._overall.seconds
        self._span = self._fading * self._span + min(gap, longest)
        self._runs, self._noted_at = self._runs + 1, now

        role = self._roles.pop(run.affinity) if run.affinity in self._roles else _History()
        self._roles[run.affinity] = role
        self._switch.add(run, role.cohort(now - run.seconds, now))
        role.add(run, _DURATION_RUNS)
        role.count, role.counted_at = self._count(role) + 1, self._runs
        if len(self._roles) > MOST_ROLES:
            del self._roles[next(iter(self._roles))]

    def roles(
        self, workers: Iterable[WorkerInfo], running: Mapping[str, Sequence[str | None]]
    ) -> Roles:
        """`running` has the affinities of the tasks that each worker is now doing."""
        counts: dict[str | None, list[int]] = {}  # busy and idle slots
        last, self._last, slots = self._last, {}, 0
        for worker in workers:
            slots += worker.concurrency
            own = self._last[worker.id] = last.get(worker.id, {})
            busy = running.get(worker.id, ())
            for affinity in busy:
                counts.setdefault(affinity, [0, 0])[0] += 1
            if len(busy) < worker.concurrency:
                for affinity in _idle_roles(worker, own, busy):
                    counts.setdefault(affinity, [0, 0])[1] += 1
        self._fading = 1 - 1 / (1 + _RATE_RUNS_PER_SLOT * max(slots, 1))
        if slots < 2:  # there is no other slot to hold a task for
            return Roles()
        switch = self._switch.seconds()
        by_affinity = {
            affinity: self._role(affinity, busy, idle, switch)
            for affinity, (busy, idle) in counts.items()
            if affinity is not None
        }
        return Roles(switch, self._overall.warm_seconds(switch), by_affinity)

    def _role(self, affinity: str, busy: int, idle: int, switch: float) -> Role:
        history = self._roles.get(affinity)
        seconds = (history or self._overall).warm_seconds(switch)
        rate = self._count(history) / max(self._span, _LEAST_SECONDS) if history else 0.0
        # An idle slot is wanted if a task comes soon, and before a busy slot comes free.
        soon = _SOON_SWITCHES * switch
        arriving, returning = rate * soon, _RETURNING_SHARE * busy / seconds * soon
        need = (arriving / (1 + arriving + returning)) ** max(idle, 1)
        return Role(busy + idle, seconds, rate, need)

    def _count(self, role: _History) -> float:
        return role.count * self._fading ** (self._runs - role.counted_at)


def _idle_roles(
    worker: WorkerInfo, last: Mapping[int, str | None], busy: Sequence[str | None]
) -> list[str | None]:
    """The bus does not say which slot has a task: a warm one is assumed, where there was one."""
    roles = [last.get(slot, worker.affinity) for slot in range(worker.concurrency)]
    for affinity in busy:
        if affinity in roles:
            roles.remove(affinity)
    return roles[: worker.concurrency - len(busy)]
