"""Known incidents, and how a backtest's actions compare with them."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from shoal.decide.rule import Rule
from shoal.errors import ShoalError
from shoal.tables import Table, parse_time

_Pairs = list[tuple[str | float, str | float]]


@dataclass
class Score:
    windows: list[tuple[float, float]]
    found: dict[int, float] = field(default_factory=dict)  # the first action in each window hit
    false_alarms: Counter[str] = field(default_factory=Counter)  # by rule

    def add(self, rule: str, time: float) -> None:
        hits = [i for i, (start, end) in enumerate(self.windows) if start <= time <= end]
        if not hits:
            self.false_alarms[rule] += 1
        for index in hits:
            self.found.setdefault(index, time)


def alarm_filter(rules: Iterable[Rule]) -> Callable[[dict[str, Any]], bool]:
    """Which actions count as alarms: one for each notice, and no escalation or digest."""
    counted = {rule.name: {rule.action_names[0], *rule.actions} for rule in rules}
    return lambda record: (
        record["action"] in counted.get(record["rule"], ()) and not (record.get("escalation"))
    )


def read_windows(
    path: Path, inputs: list[Path], zone: tzinfo, time_format: str | None = None
) -> list[tuple[float, float]]:
    """`time_format` is the inputs', so it applies only to times that cannot be read without."""
    read = _from_table if path.suffix.lower() in (".csv", ".tsv") else partial(_from_json, inputs)
    try:
        windows = sorted(set(read(path, zone, None)))
    except ShoalError:
        if time_format is None:
            raise
        windows = sorted(set(read(path, zone, time_format)))
    for start, end in windows:
        if start >= end:
            raise ShoalError(
                f"{path}: the incident at {datetime.fromtimestamp(start, zone):%F %T} "
                + ("ends before it starts" if start > end else "has no length: give its end a time")
            )
    return windows


def _from_table(path: Path, zone: tzinfo, form: str | None) -> Iterable[tuple[float, float]]:
    """The columns `start` and `end`."""

    def refuse(report: str) -> None:
        raise ShoalError(report)

    starts, ends = (
        [
            row.time
            for row in Table(
                path, zone=zone, on_bad=refuse, time_column=name, time_format=form, readings=False
            )
        ]
        for name in ("start", "end")
    )
    if len(starts) != len(ends):
        raise ShoalError(f"{path}: an incident lacks its start or its end")
    return zip(starts, ends, strict=True)


def _from_json(
    inputs: list[Path], path: Path, zone: tzinfo, form: str | None
) -> list[tuple[float, float]]:
    """A list of [start, end], or an object of such lists under the input files' names."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        data: _Pairs | dict[str, _Pairs] = msgspec.json.decode(
            text, type=_Pairs | dict[str, _Pairs]
        )
        if isinstance(data, dict):
            names = {each.name for each in inputs}
            chosen = [pairs for name, pairs in data.items() if Path(name).name in names]
            if not chosen:
                raise ShoalError(f"{path} lists no incidents for {', '.join(sorted(names))}")
            data = [pair for pairs in chosen for pair in pairs]
        return [(parse_time(start, zone, form), parse_time(end, zone, form)) for start, end in data]
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ShoalError(f'{path} is not JSON like [["START", "END"], ...]: {error}') from None
    except ValueError as error:
        raise ShoalError(f"{path}: {error}") from None
