"""Simulations as rows of settings and results, and the CSV file that collects them."""

import csv
import io
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from shoal.errors import ShoalError
from shoal.placement._simulator import Outcome, baselines, simulate, simulate_plan
from shoal.placement._workload import SimulatedTask, poisson_tasks
from shoal.placement.settings import DISPATCHES, MAX_WORKERS, Settings, names_of
from shoal.plans import Plan
from shoal.storage import atomic_write

FORMAT = 2
SETTINGS = ("format", "input", "dispatch", *(setting.name for setting in fields(Settings)))
RESULTS = (*(result.name for result in fields(Outcome)), "heft", "lower_bound")

Row = dict[str, Any]


@dataclass(frozen=True)
class Experiment:
    """`work` is a trace's tasks, a plan, or None for arrivals drawn from the settings."""

    name: str = "poisson"
    work: Sequence[SimulatedTask] | Plan | None = None

    def settings(self, given: Mapping[str, Any]) -> Settings:
        if self.work is None:
            return Settings(**given)
        for name in given.keys() & names_of("arrivals"):
            raise ShoalError(f"{name} shapes drawn arrivals, so it cannot be used with a file")
        if isinstance(self.work, Plan):
            return Settings(**{"workers": 4, **given})
        # As many workers as the standard load needs, on average.
        busy = sum(task.duration for task in self.work) / (self.work[-1].arrival or math.inf)
        workers = math.ceil(min(busy / Settings.load, MAX_WORKERS, len(self.work))) or 4
        return Settings(**{"workers": workers, **given})

    def size(self, settings: Settings) -> int:
        """At most this many tasks run."""
        if isinstance(self.work, Plan):
            return len(self.work.steps)
        return len(self.work) if self.work else settings.tasks

    def describe(self, dispatch: str, settings: Settings) -> Row:
        """Every setting, with None for those that have no effect on this run."""
        unused = names_of("arrivals") if self.work else []
        unused += [name for other in DISPATCHES if other != dispatch for name in names_of(other)]
        row = {"format": FORMAT, "input": self.name, "dispatch": dispatch} | asdict(settings)
        return row | dict.fromkeys(unused)

    def run(self, dispatch: str, settings: Settings, tick: Callable[[], None] | None = None) -> Row:
        row = self.describe(dispatch, settings) | dict.fromkeys(RESULTS)
        if isinstance(self.work, Plan):
            outcome = simulate_plan(self.work, dispatch, settings, tick)
            return row | asdict(outcome) | baselines(self.work, settings.workers)
        return row | asdict(
            simulate(self.work or poisson_tasks(settings), dispatch, settings, tick)
        )


class ResultsCsv:
    """A CSV file that gains a line as each run ends, so that an interrupted sweep loses one."""

    _COLUMNS = (*SETTINGS, *RESULTS)
    _FORMAT_1_COLUMNS = tuple(name for name in _COLUMNS if not name.startswith("affinity_"))

    def __init__(self, path: Path) -> None:
        self._path = path
        self._results: dict[tuple[str, ...], Row] = {}
        with path.open("a+", encoding="utf-8", errors="surrogateescape", newline="") as file:
            file.seek(0)
            text = file.read().removeprefix("\ufeff")
            if not text.strip():
                csv.writer(file).writerow(self._COLUMNS)
                return
            try:
                header, *lines = filter(any, csv.reader(text.strip().splitlines(keepends=True)))
                self._read(header, lines)
            except (csv.Error, ValueError) as error:
                raise ShoalError(f"{path}: {error}; name a new file") from None
            if not text.endswith(("\n", "\r")):
                file.write("\r\n")
        if tuple(header) == self._FORMAT_1_COLUMNS:
            self._widen(header, lines)

    def find(self, described: Row) -> Row | None:
        """The latest run with just these settings."""
        results = self._results.get(self._key(described))
        return described | results if results else None

    def append(self, row: Row) -> None:
        with self._path.open("a", encoding="utf-8", errors="replace", newline="") as file:
            csv.writer(file).writerow(_cell(row[column]) for column in self._COLUMNS)
        self._results[self._key(row)] = {name: row[name] for name in RESULTS}

    def _read(self, header: list[str], lines: list[list[str]]) -> None:
        if tuple(header) == self._FORMAT_1_COLUMNS:
            return  # its runs were of other policies, and are not taken up
        if tuple(header) != self._COLUMNS:
            raise ValueError("its columns are not those that this Shoal's sweep writes")
        for line in lines:
            if len(line) == len(header):  # one cut short by a crash is no result
                row = dict(zip(header, line, strict=True))
                if float(row["format"]) > FORMAT:
                    raise ValueError("it was written by a newer Shoal")
                results = {name: float(row[name]) if row[name] else None for name in RESULTS}
                self._results[self._key(row)] = results

    def _widen(self, header: list[str], lines: list[list[str]]) -> None:
        """Give a file of format 1 the columns that it lacks."""
        text, mode = io.StringIO(), self._path.stat().st_mode
        writer = csv.DictWriter(text, self._COLUMNS)
        writer.writeheader()
        writer.writerows(dict(zip(header, line, strict=False)) for line in lines)
        with atomic_write(self._path.resolve()) as file:
            os.fchmod(file.fileno(), mode)
            file.write(text.getvalue().encode(errors="surrogateescape"))

    @staticmethod
    def _key(row: Row) -> tuple[str, ...]:
        return tuple(_cell(row[name]) for name in SETTINGS)


def _cell(value: object) -> str:
    """As a spreadsheet would save it again, and never a formula."""
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        value = int(value)
    text = "" if value is None else str(value)
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
