"""A rule's `schedule`: when it next runs, and what becomes of a run that was missed."""

from collections.abc import Callable
from datetime import UTC, datetime, tzinfo
from math import inf

from cronsim import CronSim, CronSimError

from shoal.decide._clock import Clock, Timer
from shoal.decide.rule import Rule
from shoal.decide.saved_state import SavedState
from shoal.units import HOUR, format_duration

_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_ON_TIME_SECONDS = 10.0  # a run that is no later than this was not missed
_KEYS_SECONDS = 60  # after a start, for the keys in `when` to come back
_CORRECTION_SECONDS = 3 * HOUR  # a clock that goes back further was wrong before


def next_run(schedule: str, after: float, zone: tzinfo) -> float:
    """The first Unix time of the schedule that is later than `after`, or else infinity."""
    runs = CronSim(_ALIASES.get(schedule, schedule), datetime.fromtimestamp(after, zone))
    return next((run.timestamp() for run in runs if run.timestamp() > after), inf)


def check_schedule(schedule: str) -> None:
    """Raises ValueError, with the reason."""
    form = 'write minute, hour, day, month and weekday, as in "30 2 * * *"'
    try:
        first = next_run(schedule, 0.0, UTC)
    except CronSimError as error:
        raise ValueError(f"{str(error).lower()}: {form}") from None
    if first == inf:
        raise ValueError("there is no such date")
    fields = schedule.split()
    if len(fields) == 6 and "*" not in (fields[1][0], fields[2][0]):
        # cronsim would skip or repeat such a run when the clocks change.
        raise ValueError(f"a fixed time of day takes no field for seconds: {form}")


class ScheduleTimer:
    """It stores the Unix time up to which every run has been made or given up."""

    def __init__(
        self,
        rule: Rule,
        rank: int,
        clock: Clock,
        saved: SavedState,
        run: Callable[[], None],
        lacks_keys: Callable[[], bool],
        on_error: Callable[[str, str], None],
    ) -> None:
        assert rule.schedule
        self._rule, self._schedule, self._clock, self._saved = rule, rule.schedule, clock, saved
        self._run, self._lacks_keys, self._on_error = run, lacks_keys, on_error
        self._name, self._started = f"schedule {rule.name}", clock.present
        self._timer = Timer((rank, ""), self._on_timer)
        self._identity = f"{rule.schedule} {clock.zone}"
        self._done = 0.0
        self._done_before = 0.0  # `_done` before the clock went far back, in case it returns
        if (entry := saved.load(self._name)) and entry[0] == self._identity:
            _, self._done, self._done_before = entry
        else:  # a new schedule has missed nothing
            self._mark_done(clock.present + clock.skew)
        self.plan()

    @property
    def due(self) -> float:
        return self._timer.due

    def plan(self) -> None:
        """Set the timer. Call this again when the wall clock steps."""
        wall = self._clock.present + self._clock.skew
        if self._done > wall + _CORRECTION_SECONDS:
            self._done_before = self._done
            self._mark_done(wall)
        elif self._done < self._done_before <= wall + _CORRECTION_SECONDS:
            self._mark_done(self._done_before)
        self._set_timer()

    def _set_timer(self) -> None:
        clock = self._clock
        self.next = next_run(self._schedule, self._done, clock.zone)  # a Unix time
        self._timer.due = inf
        clock.set(self._timer, max(self.next - clock.skew, clock.present))

    def _mark_done(self, wall: float) -> None:
        self._done = wall
        self._saved.put(self._name, lambda: [self._identity, wall, self._done_before])

    def _on_timer(self) -> None:
        clock, catch_up = self._clock, self._rule.catch_up_seconds
        wall = max(clock.present + clock.skew, self.next)
        is_starting = clock.present < self._started + _KEYS_SECONDS
        is_from_before = self.next < self._started + clock.skew
        if is_starting and is_from_before and self._lacks_keys():
            return clock.set(self._timer, clock.present + 1)
        oldest = max(self._done, wall - max(catch_up, _ON_TIME_SECONDS))
        if next_run(self._schedule, oldest, clock.zone) <= wall:
            self._run()
        else:
            self._on_error(
                self._rule.name,
                f"its run of {datetime.fromtimestamp(self.next, clock.zone):%F %R} was missed, and "
                f"is not made up, since catch_up is {format_duration(catch_up)}",
            )
        self._mark_done(wall)
        self._set_timer()
