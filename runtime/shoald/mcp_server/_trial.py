"""Trying an agent's rule in a backtest, on rows that it gives or on the history of keys.

It opens no file, calls no model and none of an app's own functions, and reads no variable.
"""

import heapq
import json
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime, tzinfo
from itertools import groupby
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from shoal.board import Entry
from shoal.errors import ShoalError
from shoald.backtest.replay import Backtest, InputStep
from shoald.config import Config, rule_of, rules
from shoald.config.declaration import Declaration
from shoald.config.mcp import McpConfig
from shoald.kinds import Action
from shoald.kinds.action.log import LogAction
from shoald.mcp_server._access import without_secrets
from shoald.pipeline import Pipeline

Record = dict[str, Any]

MAX_ROWS = 100_000
MAX_DAYS = 366
MAX_SECONDS = 10.0
_DECISIONS_SHOWN = 200
_FIELDS_SHOWN = "time", "outcome", "reason", "message", "key", "action", "inputs", "approval"
_NO_ACTION = "none"
_LAST_TIME = 7e9  # in the 22nd century, so that milliseconds are not taken for seconds


def compile_trial(config: Config, fields: Record) -> Pipeline:
    """The config with that rule alone, and actions that keep their limits and do nothing."""
    if "${" in json.dumps(fields):
        raise ShoalError("a rule that is tried here cannot use ${VARIABLE}")
    rule = rule_of({"name": "trial", "action": _NO_ACTION} | fields, config.directory)
    actions = {name: _stand_in(action) for name, action in config.action.items()}
    trial = replace(
        config,
        rule=(rule,),
        action={_NO_ACTION: LogAction()} | actions,
        governor=replace(config.governor, digest=None),
        mcp=McpConfig(),
        test=(),
        app=Declaration(config.directory),
    )
    rules.check(trial)
    return Pipeline.compile(trial)


def _stand_in(action: Action) -> Action:
    kept = "disturbs", "recipient", "rationed", "limit", "exhausted", "approve"
    return LogAction(**{name: getattr(action, name) for name in kept})


def steps_of_rows(rows: list[Record], zone: tzinfo) -> list[InputStep]:
    if len(rows) > MAX_ROWS:
        raise ShoalError(f"a backtest takes {MAX_ROWS:,} rows at most")
    steps = []
    for index, row in enumerate(rows):
        values = {key: value for key, value in row.items() if key != "time" and value is not None}
        try:
            steps.append(InputStep(_seconds(row.get("time"), zone), values))
        except ValueError:
            why = 'needs a "time": Unix seconds, or text such as "2026-07-01T12:00:00"'
            raise ShoalError(f"rows[{index}] {why}") from None
    return sorted(steps, key=attrgetter("time"))


def _seconds(moment: object, zone: tzinfo) -> float:
    if isinstance(moment, str):
        parsed = datetime.fromisoformat(moment)
        moment = parsed.replace(tzinfo=parsed.tzinfo or zone).timestamp()
    if not (isinstance(moment, int | float) and 0 <= moment < _LAST_TIME):
        raise ValueError(moment)
    return float(moment)


def steps_of_history(config: Config, entries: Iterable[Entry]) -> list[InputStep]:
    """Secrets are hidden first, since a rule could spell one out in pieces."""
    ordered = sorted(entries, key=attrgetter("time", "commit"))[-MAX_ROWS:]
    return [
        InputStep(at, {entry.key: _hidden(config, entry.value) for entry in together})
        for (at, _), together in groupby(ordered, attrgetter("time", "commit"))
    ]


def _hidden(config: Config, value: Any) -> Any:
    return value if isinstance(value, int | float) else without_secrets(config, value)


def run_trial(pipeline: Pipeline, steps: list[InputStep]) -> Record:
    if steps[-1].time - steps[0].time > MAX_DAYS * 86400:
        raise ShoalError(f"a backtest's rows may span {MAX_DAYS} days at most")
    run, deadline = Backtest(pipeline), time.monotonic() + MAX_SECONDS
    outcomes, shown = Counter[str](), list[Record]()

    def in_time(items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            if time.monotonic() > deadline:
                raise ShoalError(
                    f"the backtest takes over {MAX_SECONDS:g} s: give it fewer rows, or days"
                )
            yield item

    # Empty steps, so that the time is looked at even while timers run and nothing is decided.
    hours = range(int(steps[0].time) + 3600, int(steps[-1].time), 3600)
    paced = heapq.merge(steps, (InputStep(at, {}) for at in hours), key=attrgetter("time"))
    for record in in_time(run.run(in_time(paced))):
        outcomes[record["outcome"]] += 1
        if len(shown) < _DECISIONS_SHOWN:
            shown.append({name: record[name] for name in _FIELDS_SHOWN if name in record})
    absent = sorted(pipeline.followed.keys - run.written)
    warnings = [f'the rule reads "{key}", which no row has' for key in absent]
    warnings += run.first_errors.values()
    return {"rows": len(steps), "outcomes": outcomes, "decisions": shown, "warnings": warnings}
