"""`shoal backtest`."""

import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime, tzinfo
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from shoal.errors import ShoalError
from shoal.units import format_duration
from shoald.cli._options import config_argument, load_to_evaluate, print_json, printable

if TYPE_CHECKING:
    from shoald.backtest.incidents import Score
    from shoald.backtest.inputs import Inputs
    from shoald.backtest.replay import Backtest, InputStep
    from shoald.config import Config
    from shoald.pipeline import Pipeline

_FILE = click.Path(path_type=Path, dir_okay=False)


@click.command()
@config_argument
@click.argument("arguments", metavar="INPUT...", nargs=-1, required=True)
@click.option("--json", "as_json", is_flag=True, help="Print each decision's record, one a line.")
@click.option("--plot", type=_FILE, help="Draw the values and the decisions in this file.")
@click.option("--windows", type=_FILE, help="Score the actions against these known incidents.")
@click.option("--llm", "calls_model", is_flag=True, help="Call the model. Default: use fallbacks.")
@click.option("--time-column", metavar="NAME", help="A table's time column, if it is not found.")
@click.option("--time-format", metavar="FORMAT", help='How a table spells times: "%d/%m/%Y %H:%M".')
@click.option("--key-column", metavar="NAME", help="The column that names each row's sensor.")
@click.option("--value-column", metavar="NAME", help="The column that holds that sensor's value.")
@click.option("--decimal", type=click.Choice([".", ","]), help="A table's decimal mark.")
@click.option("--encoding", default="utf-8", help="A table's encoding.")
def backtest(
    config_path: Path,
    arguments: tuple[str, ...],
    as_json: bool,
    plot: Path | None,
    windows: Path | None,
    calls_model: bool,
    **table_options: str | None,
) -> None:
    """Run the rules over past data, on a virtual clock. No action runs.

    Each INPUT is one of these:

    FILE.csv, FILE.tsv or FILE.jsonl is a table, with a time column and a key for each other column
    or sensor. Its rows may come in any order. An empty cell writes nothing, and NaN or
    "unavailable" makes its key unknown. `shoal help capture.table` says more.

    FILE.json is what Prometheus answered to query or query_range, with a key for each series.

    FILE.mcap is a recording from `shoal record`, with its deletions and expiries. A key that it has
    is taken from it alone, and no action writes that key.

    KEY=TABLE puts the table's only value column or series under KEY, or several series under
    KEY.SERIES. If KEY is a `table` capture, the file is read as that capture would read it.

    KEY=LOG is read as the capture KEY would read it, and may be compressed. For a `journal`
    capture, give the output of `journalctl --output=json`; for a `webhook`, one body on each line;
    and for `http`, Prometheus text with timestamps, or a table whose columns are its keys. A line's
    time is at its start, or in a field or group called `time`. Lines with no time are put 1 ms
    apart, and a step backward is clamped and counted.

    Inputs are merged by time, and equal times keep their order. A time with no zone is in the
    config's. Bad rows are counted, and the first ten are named.

    The rules start with no state, no learned cases and no mutes, and feedback comes only from the
    key `user.feedback`. Each action is taken to succeed at once: a `set` action's key is written
    with its `ttl`, and so are the keys of a `result`, with an empty output. A rule whose action
    writes 1,000 times at one instant is reported as a loop, and its later writes are left out.

    Without --llm, calls of the model are only counted, so a rule has no answers to learn from. With
    it, the model answers in no virtual time, so fewer questions share a call. It is told that
    `evidence` was not run.

    The incidents for --windows are a CSV file with the columns start and end, a JSON list of
    [start, end], or a JSON object of such lists under the input files' names. --time-format settles
    their times too. An incident with an `act` inside it is a hit, and an `act` outside them all is
    a false alarm.

    --plot draws a .png, .svg or .pdf file, and needs the extra `plot`. With --json, the summary
    goes to stderr.
    """
    from shoald.backtest.incidents import Score, alarm_filter, read_windows
    from shoald.backtest.inputs import Inputs, path_of
    from shoald.backtest.replay import Backtest
    from shoald.pipeline import Pipeline

    config = load_to_evaluate(config_path)
    pipeline = Pipeline.compile(config)
    if not config.rule:
        raise ShoalError(f"{config_path} has no [[rule]] to test")
    if calls_model and not config.llm:
        raise ShoalError(f"--llm: {config_path} has no [llm]")
    paths = [path_of(argument)[1] for argument in arguments]
    form = table_options["time_format"]
    score = Score(read_windows(windows, paths, config.zone, form)) if windows else None
    inputs, run = Inputs(config, table_options), Backtest(pipeline, calls_model, _announce_call)
    run.recorded = inputs.recorded_keys(arguments)
    steps, chart = inputs.steps(arguments), None
    if plot:
        from shoald.backtest.chart import Chart

        chart = Chart(plot, cache(pipeline.followed.includes))
        steps = chart.follow(steps)
    outcomes = {rule.name: Counter[str]() for rule in config.rule}
    is_alarm = alarm_filter(config.rule)
    lists = {rule.name for rule in config.rule if len(rule.action_names) > 1}
    for record in run.run(_with_progress(steps, config.zone) if sys.stderr.isatty() else steps):
        outcomes.setdefault(record["rule"], Counter())[record["outcome"]] += 1
        if score and record["outcome"] == "act" and is_alarm(record):
            score.add(record["rule"], record["trace"]["decided"])
        if chart:
            chart.add(record)
        print_json(record) if as_json else click.echo(_line(record, record["rule"] in lists))
    if chart:
        chart.save(score.windows if score else [], config.zone)
    for warning in _warnings(pipeline, inputs, run, arguments):
        click.echo(printable(config.hide(warning)), err=True)
    summary = list(_summary(config, run, outcomes, calls_model))
    if score:
        summary += _scored(score, config.zone)
    click.echo("\n".join(["", *summary][as_json:]), err=as_json)


def _with_progress(steps: Iterable["InputStep"], zone: tzinfo) -> Iterator["InputStep"]:
    due = time.monotonic() + 1
    for count, step in enumerate(steps):
        if time.monotonic() >= due:
            due += 0.25
            click.echo(f"{count:,} rows, at {_shown(step.time, zone)}\033[K\r", nl=False, err=True)
        yield step
    click.echo("\033[K", nl=False, err=True)


def _announce_call(number: int) -> None:
    click.echo(f"asking the model, call {number:,}", err=True)


def _shown(moment: float, zone: tzinfo) -> str:
    return f"{datetime.fromtimestamp(moment, zone):%F %T}"


def _line(record: dict[str, Any], names_action: bool) -> str:
    is_plain = record["reason"].startswith("the rule ")
    text = record["message"] if is_plain else f"{record['message']}  [{record['reason']}]"
    text += f"  [so {record['exhausted']} runs]" if "exhausted" in record else ""
    text += "  [it would wait for approval]" * ("approval" in record)
    when = record["time"][:19].replace("T", " ")
    rule = f"{record['rule']} -> {record['action']}" if names_action else record["rule"]
    return printable(f"{when}  {record['outcome']:<8}  {rule}  {text}")


def _warnings(
    pipeline: "Pipeline", inputs: "Inputs", run: "Backtest", arguments: Iterable[str]
) -> Iterator[str]:
    from shoal.decide.expression import Expression
    from shoal.decide.scope import IT, IT_KEY, TIME_OF_DAY
    from shoald.fields import nearest

    yield from inputs.notes
    if run.left_out:
        keys = ", ".join(sorted(run.left_out)[:10])
        yield f"keys that are taken from the recording, and not from the actions: {keys}"
    if inputs.bad:
        yield f"bad rows or lines: {inputs.bad:,}"
    if inputs.clamped:
        yield f"times that stepped backward, and were clamped: {inputs.clamped:,}"
    rules = pipeline.config.rule
    texts = [text for rule in rules for text in (rule.when, rule.by) if text]
    needed = {key for text in texts for key in Expression(text).keys}
    needed.update(key for rule in rules for key in rule.triggers)
    unread = sorted(run.written - needed)
    for key in sorted(needed - run.written - {IT, IT_KEY, TIME_OF_DAY})[:10]:
        hint = nearest(key, unread)
        if not hint and len(run.written) == len(unread) == 1:
            hint = f': to read "{unread[0]}" under that key, give {key}=FILE'
        yield f'a rule reads "{key}", which no input has{hint}'
    if unread and not any(map(pipeline.followed.includes, run.written)):
        yield f"no rule reads any key of the inputs{inputs.hint(arguments)}"
    for rule, reasons in pipeline.silent_rules.items():
        yield from (f"rule {rule}: {why}" for why in reasons)
    for rule, count in run.errors.items():
        yield f"errors in {rule}: {count:,}; the first: {run.first_errors[rule]}"
    yield from run.alerts[:10]


def _summary(
    config: "Config", run: "Backtest", outcomes: dict[str, Counter[str]], calls_model: bool
) -> Iterator[str]:
    decisions = sum(counts.total() for counts in outcomes.values())
    counted = {"write": run.writes, "decision": decisions}
    yield ", ".join(f"{count:,} {what}{'s' * (count != 1)}" for what, count in counted.items())
    for rule, counts in outcomes.items():
        listed = ", ".join(f"{count:,} {outcome}" for outcome, count in sorted(counts.items()))
        yield f"  {rule}: {listed or 'never fired'}"
    if config.llm:
        failed = f" ({run.failed_calls:,} failed)" * bool(run.failed_calls)
        yield f"LLM calls: {run.calls:,}" + (
            failed if calls_model else " (not made, without --llm)"
        )


def _scored(score: "Score", zone: tzinfo) -> Iterator[str]:
    hits = len(score.found)
    false = score.false_alarms
    each = f" ({', '.join(f'{rule}: {n}' for rule, n in false.items())})" * (len(false) > 1)
    yield f"hits: {hits}, misses: {len(score.windows) - hits}, false alarms: {false.total()}{each}"
    for index, (start, end) in enumerate(score.windows):
        found = score.found.get(index)
        result = "missed" if found is None else f"hit after {format_duration(found - start)}"
        yield f"  {_shown(start, zone)} to {_shown(end, zone)}: {result}"
