"""Score `anomaly(x) > 0.5` against labelled incidents, beside a five-sigma rule.

    python -m bench.anomaly FOLDER [--cross-validate]

FOLDER holds CSV series, labelled in one of two ways:

- As in the Numenta Anomaly Benchmark, windows.json maps each file to its [start, end] pairs.
- As in Microsoft's cloud monitoring dataset, each file has the columns TimeStamp, Value and Label.
  Labelled rows within 24 of each other are one incident, which reaches 3 rows further each way.

Each series goes through `shoal backtest`. A firing of the rule finds the incident in which it
starts, or else is a false alarm. The first 15% of a series, up to 750 rows, is not scored.

With --cross-validate, each family of series is scored with the best of 24 settings of four
constants, chosen on the other families. That checks those constants, and not the design.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from bench import page
from shoal.decide import _anomaly
from shoal.tables import Table, parse_time

TARGET_F1 = 0.60  # for labelled rows
TARGET_FOUND, TARGET_FALSE = 14, 25  # for Numenta's windows
JOIN_ROWS, NEAR_ROWS = 24, 3
SIGMAS, SIGMA_ROWS = 5, 336
GRID = {
    "_MARGIN": (0.15, 0.2, 0.3),
    "_FALL_WEIGHT": (0.5, 1.0),
    "_YOUNG_VALUES": (192, 384),
    "_WARINESS": (0.25, 0.5),
}
CONFIG = """
name = "anomaly"
timezone = "UTC"
[[rule]]
name = "odd"
when = "anomaly(x) > 0.5"
action = "note"
[action.note]
kind = "log"
"""


class Score(NamedTuple):
    incidents: int
    found: int
    false: int

    @property
    def f1(self) -> float:
        return 2 * self.found / max(1, self.incidents + self.found + self.false)


def total(scores: Iterable[Score]) -> Score:
    return Score(*map(sum, zip(*scores, strict=True)))


@dataclass
class Labelled:
    name: str
    times: list[float]
    values: list[float]  # NaN for an empty cell
    incidents: list[tuple[float, float]]

    @property
    def family(self) -> str:
        return self.name.rpartition("-")[0] or self.name

    def score(self, firings: list[float]) -> Score:
        scored_from = self.times[unscored_rows(len(self.times))]
        firings = [at for at in firings if at >= scored_from]
        found = sum(any(start <= at <= end for at in firings) for start, end in self.incidents)
        false = sum(not any(start <= at <= end for start, end in self.incidents) for at in firings)
        return Score(len(self.incidents), found, false)

    def onsets(self, is_firing: Iterable[bool]) -> list[float]:
        pairs = zip(self.times, pairwise([False, *is_firing]), strict=True)
        return [at for at, (before, now) in pairs if now and not before]


def unscored_rows(rows: int) -> int:
    return min(750, int(0.15 * rows))


def incidents_of(times: list[float], labelled_rows: list[int]) -> list[tuple[float, float]]:
    runs: list[list[int]] = []
    for row in labelled_rows:
        if runs and row - runs[-1][1] <= JOIN_ROWS:
            runs[-1][1] = row
        else:
            runs.append([row, row])
    return [
        (times[max(0, first - NEAR_ROWS)], times[min(len(times) - 1, last + NEAR_ROWS)])
        for first, last in runs
        if last >= unscored_rows(len(times))
    ]


def read(path: Path, windows: dict[str, list[list[str]]]) -> Labelled:
    rows = list(Table(path))
    times = [row.time for row in rows]
    if windows:
        incidents = [(parse_time(start), parse_time(end)) for start, end in windows[path.name]]
    else:
        incidents = incidents_of(times, [at for at, row in enumerate(rows) if row.values["Label"]])
    values = [row.values.get("value" if windows else "Value", math.nan) for row in rows]
    return Labelled(path.stem, times, values, incidents)


def backtest(series: Labelled) -> Score:
    """The rule is given the values alone, without their labels."""
    rows = zip(series.times, series.values, strict=True)
    lines = (f"{at},{value}\n" for at, value in rows if not math.isnan(value))
    with tempfile.TemporaryDirectory() as scratch:
        config, table = Path(scratch, "anomaly.toml"), Path(scratch, "x.csv")
        config.write_text(CONFIG)
        table.write_text("time,x\n" + "".join(lines))
        argv = [sys.executable, "-m", "shoald", "backtest", str(config), str(table), "--json"]
        run = subprocess.run(argv, capture_output=True, text=True)
    if run.returncode:
        sys.exit(run.stderr)
    records = map(json.loads, run.stdout.splitlines())
    return series.score([parse_time(each["time"]) for each in records if each["outcome"] == "act"])


def detect(series: Labelled) -> Score:
    """As `backtest`, without the rule engine around the detector."""
    scores = map(_anomaly.Detector().update, series.times, series.values)
    return series.score(series.onsets(score > 0.5 for score in scores))


def five_sigma(series: Labelled) -> Score:
    values = np.array(series.values)
    is_known = ~np.isnan(values)
    known, is_far = values[is_known], np.zeros(len(values), bool)
    pasts = (known[max(0, at - SIGMA_ROWS) : at] for at in range(len(known)))
    is_far[is_known] = [
        len(past) > 1 and abs(value - past.mean()) > SIGMAS * past.std()
        for value, past in zip(known, pasts, strict=True)
    ]
    return series.score(series.onsets(is_far))


def cross_validate(all_series: list[Labelled]) -> None:
    """Score each family with the setting from `GRID` that does best on all the others."""
    families: dict[str, list[Labelled]] = {}
    for series in all_series:
        families.setdefault(series.family, []).append(series)
    settings = []
    for constants in product(*GRID.values()):
        with patch.multiple(_anomaly, **dict(zip(GRID, constants, strict=True))):
            settings.append({name: total(map(detect, its)) for name, its in families.items()})

    def held_out(name: str) -> Score:
        others = [other for other in families if other != name]
        return max(settings, key=lambda scores: total(scores[each] for each in others).f1)[name]

    result = total(map(held_out, families))
    f1s = [total(scores.values()).f1 for scores in settings]
    page.say(
        f"""Leaving out each of {len(families)} families in turn: {result.found} found, with
        {result.false} false alarms, F1 {result.f1:.2f}. The {len(f1s)} settings score from
        {min(f1s):.2f} to {max(f1s):.2f}, with a median of {median(f1s):.2f}."""
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cross-validate", action="store_true", help="a file is FAMILY-NUMBER.csv")
    options = parser.parse_args()
    labels = options.folder / "windows.json"
    windows = json.loads(labels.read_text()) if labels.exists() else {}
    windows = {Path(name).name: pairs for name, pairs in windows.items()}
    all_series = [read(path, windows) for path in sorted(options.folder.glob("*.csv"))]
    if not all_series:
        parser.error(f"{options.folder} holds no CSV files")

    scores = {series.name: backtest(series) for series in all_series}
    columns = "Incidents", "Found", "False alarms"
    page.table(("Series", *columns), ((name, *score) for name, score in scores.items()))
    ours = total(scores.values())
    totals = {"`anomaly`": ours, "five sigma": total(map(five_sigma, all_series))}
    rows = ((name, *score, f"{score.f1:.2f}") for name, score in totals.items())
    page.table(("Detector", *columns, "F1"), rows)
    if windows:
        target = f"At least {TARGET_FOUND} found, with at most {TARGET_FALSE} false alarms"
        is_met = ours.found >= TARGET_FOUND and ours.false <= TARGET_FALSE
    else:
        target, is_met = f"F1 of at least {TARGET_F1:.2f}", ours.f1 >= TARGET_F1
    page.say(f"{target}: {'met' if is_met else '**missed**'}.")

    start = time.process_time()
    for series in all_series:
        detect(series)
    each = (time.process_time() - start) / sum(len(series.values) for series in all_series)
    page.say(f"The detector takes {page.duration(each)} of CPU time for each value.")
    if options.cross_validate:
        cross_validate(all_series)


if __name__ == "__main__":
    main()
