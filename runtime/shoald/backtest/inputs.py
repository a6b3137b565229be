"""A backtest's input files, as one stream of steps in order of time."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from math import inf
from pathlib import Path
from typing import Any

from shoal.errors import ShoalError
from shoal.tables import Table, is_prometheus_answer
from shoald.backtest.replay import InputStep, plain_day
from shoald.config import Config
from shoald.kinds.capture import PACKED_SUFFIXES, LineCapture, Sample

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
_LOG_KINDS = ("tail", "command", "journal", "webhook")
_LINES_TO_FIND_A_TIME = 1000
_UNTIMED_SPACING = 0.001
_LAST_TIME = 250e9  # the calendar ends a little later
_REPORTED = 10


def path_of(argument: str) -> tuple[str | None, Path]:
    """`KEY=FILE` or `FILE`."""
    key, _, name = argument.partition("=")
    if key and name and not Path(argument).exists():
        return key, Path(name)
    return None, Path(argument)


@dataclass
class Inputs:
    config: Config
    table_options: dict[str, Any] = field(default_factory=dict)
    bad: int = 0
    clamped: int = 0
    notes: list[str] = field(default_factory=list)

    def steps(self, arguments: Iterable[str]) -> Iterator[InputStep]:
        """Equal times keep the order of the files, and of the rows in each."""
        streams = [
            self._in_order(path, self._read(key, path)) for key, path in map(path_of, arguments)
        ]
        return heapq.merge(*streams, key=lambda step: step.time)

    def hint(self, arguments: Iterable[str]) -> str:
        """For when no rule reads what the inputs wrote: a log may have been taken for a table."""
        logs = [
            name
            for name, spec in self.config.capture.items()
            if spec.kind in _LOG_KINDS and getattr(spec, "format", "json") == "json"
        ]
        for key, path in map(path_of, arguments):
            if logs and key is None and path.suffix.lower() in (".jsonl", ".ndjson"):
                spelled = " or ".join(f"{name}={path}" for name in logs[:3])
                return f"; {path} was read as a table: if it is a capture's log, give {spelled}"
        return ""

    def recorded_keys(self, arguments: Iterable[str]) -> set[str]:
        """The keys in the recordings among the inputs, if an action might write one too."""
        if not any(each.result or each.kind == "set" for each in self.config.action.values()):
            return set()
        paths = [path for key, path in map(path_of, arguments) if _is_recording(key, path)]
        return {key for path in paths for step in _recording(path) for key in step.values}

    def _on_bad(self, report: str) -> None:
        self.bad += 1
        if self.bad <= _REPORTED:
            self.notes.append(report)

    def _in_order(self, path: Path, steps: Iterable[InputStep]) -> Iterator[InputStep]:
        latest = -inf
        for step in steps:
            if not abs(step.time) < (_LAST_TIME if step.time > 0 else 60e9):
                self._on_bad(f"{path}: the time {step.time} is outside the calendar")
            elif step.time < latest:
                self.clamped += 1
                yield step._replace(time=latest)
            else:
                latest = step.time
                yield step
        if latest == -inf:
            first = next((f" ({note})" for note in self.notes if str(path) in note), "")
            raise ShoalError(f"{path} has no rows or lines that can be used{first}")

    def _read(self, key: str | None, path: Path) -> Iterator[InputStep]:
        spec = self.config.capture.get(key or "")
        if _is_recording(key, path):
            return _recording(path)
        is_packed = path.suffix in PACKED_SUFFIXES
        is_table = Path(path.stem if is_packed else path).suffix.lower() in _TABLE_SUFFIXES
        if key is None and not is_table and ".log" in map(str.lower, path.suffixes):
            raise ShoalError(f"{path} is a log: say which key it feeds, as in KEY={path}")
        is_log = spec.kind in _LOG_KINDS if spec else key is not None and not is_table
        if is_packed and not is_log:
            raise ShoalError(f"{path} is compressed, and is not read as a log: decompress it first")
        if key is None:
            return (InputStep(row.time, row.values) for row in self._table(path).in_order())
        zone = self.config.zone
        samples = spec.replay(key, path, zone, self._on_bad) if spec else None
        if samples is None and (is_packed or not self._is_table(path)):
            samples = LineCapture().replay(key, path, zone, self._on_bad)
        if samples is not None:
            return self._timed(key, path, samples)
        table = self._table(path)
        names = table.keys_under(key)
        if names is None:
            listed = ", ".join(islice(table.outline.keys, 8))
            raise ShoalError(
                f"{key}={path} needs a table with one value column, and this has "
                f"{listed}: leave out {key}= for a key a column"
            )
        if len(names) > 1:
            listed = ", ".join(islice(names.values(), 5)) + ", ..." * (len(names) > 5)
            self.notes.append(f"{path} has {len(names):,} series: {listed}")
        return (
            InputStep(row.time, {names[name]: value})
            for row in table.in_order()
            for name, value in row.values.items()
            if name in names
        )

    def _is_table(self, path: Path) -> bool:
        encoding = self.table_options.get("encoding", "utf-8")
        return path.suffix.lower() in _TABLE_SUFFIXES or is_prometheus_answer(path, encoding)

    def _table(self, path: Path) -> Table:
        return Table(
            path,
            zone=self.config.zone,
            on_bad=self._on_bad,
            on_note=self.notes.append,
            **self.table_options,
        )

    def _timed(self, key: str, path: Path, events: Iterator[Sample]) -> Iterator[InputStep]:
        """A line with no time, such as one of a traceback, has that of the line before."""
        opening = list(islice(events, _LINES_TO_FIND_A_TIME))
        time = next((event.time for event in opening if event.time is not None), None)
        if time is not None:
            for event in chain(opening, events):
                time = time if event.time is None else event.time
                yield InputStep(time, event.values)
            return
        if not opening:
            return
        self.notes.append(
            f"{path}: its lines have no times, so they are put 1ms apart; to read times, give "
            f"[capture.{key}] a `pattern` with a group called time"
        )
        start = plain_day(self.config.zone)
        for index, event in enumerate(chain(opening, events)):
            yield InputStep(start + index * _UNTIMED_SPACING, event.values)


def _is_recording(key: str | None, path: Path) -> bool:
    return key is None and path.suffix.lower() == ".mcap"


def _recording(path: Path) -> Iterator[InputStep]:
    from shoald.recording import read, transactions

    for together in transactions(read(path)):
        changes = list(together.values())
        values = {change.key: change.value for change in changes if change.kind == "set"}
        yield InputStep(changes[0].time, values, tuple(k for k in together if k not in values))
