"""Running a config's own `[[test]]` tables."""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from shoal.decide.compiled import compile_rules
from shoal.decide.expression import Expression
from shoal.units import format_duration
from shoald.backtest.replay import Backtest, InputStep
from shoald.config import Config
from shoald.config.rules import Expectation, Input, Test
from shoald.fields import nearest
from shoald.kinds.capture import LineCapture
from shoald.pipeline import Pipeline

Record = dict[str, Any]
_MOST_SHOWN = 20


def keys_read(pipeline: Pipeline) -> set[str]:
    """By the rules or their actions, but for those of `for_each`."""
    return {key for rule in compile_rules(pipeline.rules.policy).values() for key in rule.keys}


def unread_keys(test: Test, pipeline: Pipeline, read: set[str]) -> Iterator[str]:
    """A warning for each key that the test writes in vain, since it may then pass for nothing."""
    patterns = "user.*", *pipeline.followed.patterns
    written = {key: value for step in test.inputs for key, value in step.set.items()}
    for key, value in written.items():
        if key in read or any(fnmatchcase(key, pattern) for pattern in patterns):
            continue
        hint = nearest(key, read)
        if _lacks_quotes(key, value, read):
            hint = ": to set a dotted key, put it in quotes"
        yield f'no rule reads the key "{key}"{hint}'


def _lacks_quotes(key: str, value: object, read: Iterable[str]) -> bool:
    """Whether TOML has made a table of what was meant as a dotted key."""
    return isinstance(value, dict) and any(each.startswith(f"{key}.") for each in read)


def failures(test: Test, pipeline: Pipeline) -> Iterator[str]:
    config = pipeline.config
    start, backtest = test.start_time(config.zone), Backtest(pipeline)
    try:
        steps = [step for given in test.inputs for step in _steps(given, start, config)]
    except ValueError as error:
        yield str(error)
        return
    first_errors: dict[str, str] = {}

    def on_error(rule: str, why: str) -> None:
        first_errors.setdefault(rule, f"{why} (at {format_duration(backtest.now - start)})")

    backtest.failing, backtest.on_error = set(test.fail), on_error
    steps.sort(key=lambda step: step.time)
    records = list(backtest.run(steps, start, None if test.until is None else start + test.until))
    for expected in test.expect:
        found = sum(_matches(record, expected) for record in records)
        if (found == 0) if expected.count is None else (found != expected.count):
            yield from _about_miss(expected, found, records, start)
            yield from () if found else _about_tables(test, expected, config)
    yield from (f"{rule}: {why}" for rule, why in first_errors.items())


def _steps(given: Input, start: float, config: Config) -> Iterator[InputStep]:
    """Text for a capture of lines is read as it would read it, and may be several lines or none."""
    values: dict[str, list[Any]] = {}
    for key, value in given.set.items():
        capture, values[key] = config.capture.get(key), [value]
        if isinstance(capture, LineCapture) and isinstance(value, str):
            try:
                values[key] = capture.values_of(value, config.zone, start)
            except ValueError as error:
                raise ValueError(
                    f"capture {key}, at {format_duration(given.at)}: {error}"
                ) from None
    last = max([1, *map(len, values.values())]) - 1
    for turn in range(given.repeat):
        at = start + given.at + turn * given.every
        for line in range(last + 1):
            written = {key: each[line] for key, each in values.items() if line < len(each)}
            yield InputStep(at, written, *(given.delete, given.ack) if line == last else ((), None))


def _matches(record: Record, expected: Expectation) -> bool:
    if record["outcome"] == "acknowledged" and expected.action and not expected.outcome:
        return False  # its record names the rule's action, which it does not run
    if expected.action and expected.action == record.get("exhausted"):  # which ran in its place
        message = f"{record['reason']}: {record['message']}"
        record = record | {"outcome": "act", "action": expected.action, "message": message}
    return (
        record["rule"] == expected.rule
        and expected.outcome in (None, record["outcome"])
        and expected.action in (None, record["action"])
        and (expected.message or "") in record["message"]
    )


def _about_miss(
    expected: Expectation, found: int, records: list[Record], start: float
) -> Iterator[str]:
    wanted = "at least 1" if expected.count is None else expected.count
    words = expected.outcome, expected.action, expected.message and repr(expected.message)
    what = " ".join(filter(None, words)) or "decisions"
    yield f"{expected.rule}: expected {wanted} {what}, and got {found}"
    own = [record for record in records if record["rule"] == expected.rule]
    for record in own[:_MOST_SHOWN]:
        at = f"{format_duration(record['trace']['decided'] - start)}, {record['time'][11:19]}"
        instead = f", so {record['exhausted']} ran" if "exhausted" in record else ""
        yield f"  at {at}: {record['outcome']}, {record['message']!r} ({record['reason']}{instead})"
    if len(own) > _MOST_SHOWN:
        yield f"  and {len(own) - _MOST_SHOWN:,} more"


def _about_tables(test: Test, expected: Expectation, config: Config) -> Iterator[str]:
    when = next((rule.condition for rule in config.rule if rule.name == expected.rule), "true")
    read = Expression(when).keys
    for key, value in ((k, v) for step in test.inputs for k, v in step.set.items()):
        if _lacks_quotes(key, value, read):
            yield f'  the key "{key}" was set to a table: to set a dotted key, put it in quotes'
            return
