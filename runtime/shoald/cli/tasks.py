"""`shoal submit` and `shoal tasks`."""

import inspect
import json
import sys
import time
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

import click
from click.core import ParameterSource

from shoal.board import encode, to_json
from shoal.errors import ShoalError
from shoal.tasks import TaskBus, TaskFailed
from shoal.tasks.options import OPTIONS, Duration, UnixTime
from shoal.tasks.queries import describe_task
from shoal.tasks.task import STATE_FILTERS
from shoal.units import format_duration, parse_size
from shoald.cli._options import (
    DURATION,
    board_option,
    json_option,
    open_board,
    print_json,
    print_table,
    printable,
)

LONGEST_JSON = 16 << 20

bus_option = click.option("--bus", "bus_name", metavar="NAME", help='The bus. Default: "tasks".')


def bus_options(command: Callable[..., None]) -> Callable[..., None]:
    """The options whose values `open_bus` takes."""
    hive = click.option("--hive", is_flag=True, help="Use the hive's bus, not this machine's.")
    return board_option(bus_option(hive(command)))


def open_bus(board_name: str | None, bus_name: str | None = None, hive: bool = False) -> TaskBus:
    """A subcommand's --board, --bus and --hive may also be given to its group."""

    context = click.get_current_context(silent=True)
    if context and context.parent:
        given = context.parent.params
        from_environment = ParameterSource.ENVIRONMENT
        if board_name is None or context.get_parameter_source("board_name") is from_environment:
            board_name = given.get("board_name") or board_name
        bus_name = bus_name or given.get("bus_name")
        hive = hive or given.get("hive", False)
    if hive:
        from shoald.hive_client import hive_bus

        return hive_bus(open_board(board_name), bus_name)
    try:
        return TaskBus(open_board(board_name), name=bus_name or "tasks")
    except ValueError as error:
        raise ShoalError(str(error)) from None


def parse_json(text: str, what: str = "the payload") -> Any:
    """A value that a board can hold."""

    source = sys.stdin.buffer.read(LONGEST_JSON + 1) if text == "-" else text
    if len(source) > LONGEST_JSON:
        raise ShoalError(f"{what} is over {LONGEST_JSON >> 20} MiB: pass a path to it instead")
    try:
        value = json.loads(source)
    except RecursionError:
        raise ShoalError(f"{what} is nested too deeply") from None
    except ValueError as error:
        hint = """write it like '{"path": "a.png"}', or '"text"'"""
        raise ShoalError(f"{what} is not JSON ({error}): {hint}") from None
    try:
        encode([value])
    except (ValueError, TypeError, OverflowError) as error:
        raise ShoalError(f"{what} cannot be stored: {error}") from None
    return value


def _parse_needs(needs: Sequence[str]) -> dict[str, float]:
    amounts = {}
    for need in needs:
        name, _, amount = need.partition("=")
        try:
            amounts[name] = parse_size(amount) if name == "memory" else float(amount)
        except ValueError:
            raise ShoalError(f'--needs takes gpu=1 or memory=2GiB, not "{need}"') from None
    return amounts


def _parse_inputs(text: str) -> dict[str, Any]:
    inputs = parse_json(text, "--inputs")
    if not isinstance(inputs, dict):
        raise ShoalError("""--inputs takes a JSON object, like '{"size": 64}'""")
    return inputs


# By the type of a task's option: how click takes it, if not as that type, and what is done next.
_SPELLINGS: dict[Any, dict[str, Any]] = {
    bool: {"is_flag": True},
    Duration: {"type": DURATION},
    UnixTime: {"type": DURATION},
    list[str]: {"multiple": True, "metavar": "ID"},
    dict[str, float]: {"multiple": True, "metavar": "NAME=AMOUNT"},
    dict[str, Any]: {"metavar": "JSON"},
}
_CONVERTERS: dict[Any, Callable[[Any], Any]] = {
    UnixTime: lambda seconds: time.time() + seconds,
    dict[str, float]: _parse_needs,
    dict[str, Any]: _parse_inputs,
}


def _task_options(command: Callable[..., None]) -> Callable[..., None]:
    """A flag for each option of a task, with the library's default."""
    parameters = inspect.signature(TaskBus.submit).parameters
    for name, option in reversed(OPTIONS.items()):
        default = parameters[name].default
        flag = f"--{name}/--no-{name}" if default is True else f"--{name}"
        settings = _SPELLINGS.get(option.type, {"type": option.type})
        command = click.option(
            flag, default=default, show_default=bool(default), help=option.help, **settings
        )(command)
    return command


@click.command()
@click.argument("kind")
@click.argument("payload", metavar="[JSON]", default="null")
@click.option(
    "--wait", is_flag=True, help="Wait, up to any --deadline, and print the result as JSON."
)
@_task_options
@bus_options
@json_option
def submit(
    kind: str,
    payload: str,
    wait: bool,
    board_name: str | None,
    bus_name: str | None,
    hive: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Submit a task, and print its id. A JSON of - is read from standard input.

    An action's task has that action's attempts, timeout and durable, unless others are given.
    If the action is a function with parameters, the JSON is an object that gives them by name.
    With --wait, the exit status is 1 if the task fails or is cancelled.
    """
    from shoald.process import approval_keys, rule_keys
    from shoald.process.action_keys import check_payload, submit_options
    from shoald.queries.tasks import unoffered

    value = parse_json(payload)
    bus = open_bus(board_name, bus_name, hive)
    check_payload(bus, kind, value)
    source, default = click.get_current_context().get_parameter_source, ParameterSource.DEFAULT
    options = {name: given for name, given in options.items() if source(name) is not default}
    for name, value_given in options.items():
        if value_given is not None and (convert := _CONVERTERS.get(OPTIONS[name].type)):
            options[name] = convert(value_given)
    try:
        task_id = bus.submit(kind, value, **submit_options(bus, kind, options))
    except TypeError:  # the board takes no lone surrogate
        raise ShoalError("the kind, an id or the affinity is not valid UTF-8") from None
    if warning := unoffered(bus, kind):
        click.echo(f"shoal: {printable(warning)}", err=True)
    if bus.name == "tasks" and kind + approval_keys.RULE in rule_keys.rule_names(bus.board):
        waits = "waits for `shoal approve`, unless its `approve.when` is false"
        click.echo(f"shoal: {printable(kind)} {waits}", err=True)
    if not wait:
        print_json({"id": task_id}) if as_json else click.echo(printable(task_id))
        return
    try:
        print_json(to_json(bus.result(task_id)))
    except TaskFailed as failure:
        # Shoal's own errors, as of a command that exits with 1, say all in their message.
        is_own = (failure.exception or "").startswith("shoal.")
        for line in [] if is_own else (failure.traceback or "").splitlines():
            click.echo(printable(line), err=True)
        click.echo(f"shoal: {printable(str(failure))}", err=True)
        raise click.exceptions.Exit(1) from None


@click.group(invoke_without_command=True)
@click.option("--state", type=click.Choice(STATE_FILTERS), help="Only tasks in this state.")
@click.option("--kind", help="Only tasks of this kind.")
@click.option("--limit", type=click.IntRange(0), help="Default: 50, or with --json all. 0: all.")
@bus_options
@json_option
@click.pass_context
def tasks(
    context: click.Context,
    /,
    state: str | None,
    kind: str | None,
    limit: int | None,
    as_json: bool,
    **where: Any,
) -> None:
    """List tasks, the unfinished first; or show, retry or cancel one."""
    if context.invoked_subcommand:
        return
    bus = open_bus(**where)
    most = (None if as_json else 50) if limit is None else limit or None
    found = bus.tasks(state, kind, most and most + 1)
    if as_json:
        return print_json([status.as_dict() for status in found[:most]])
    if not found:
        return click.echo("no tasks")
    now = time.time()
    print_table(
        ("ID", "KIND", "STATE", "ATTEMPT", "AGE", "RAN", "WORKER", "NOTE"),
        [
            (
                _clipped(s.id, 72),
                s.kind,
                f"{s.state} (slow)" if s.slow else s.state,
                f"{s.attempt}/{s.attempts}",
                format_duration(now - s.submitted),
                duration((s.ended or now) - s.started)
                if s.started and s.state in ("running", "done")
                else None,
                s.worker,
                _clipped(s.error or "", 80),
            )
            for s in found[:most]
        ],
    )
    if most and len(found) > most:
        click.echo(f"These are the first {most}: --limit 0 lists all.", err=True)


@tasks.command()
@click.argument("task_id", metavar="ID")
@bus_options
@json_option
def show(task_id: str, as_json: bool, **where: Any) -> None:
    """Show all that is known of a task. ID may be the start of one."""
    from shoald.queries.tasks import full_id

    bus = open_bus(**where)
    facts = describe_task(bus, full_id(bus, task_id))
    if as_json:
        return print_json(facts)
    for name, value in facts.items():
        if name in ("payload", "result"):
            value = json.dumps(value, ensure_ascii=False)
        elif value is None or value is False or value == ():
            continue
        elif name in ("submitted", "ready_at", "started", "ended"):
            value = _moment(value)
        elif name == "cpu":
            value = format_duration(value)
        elif name == "traceback":
            click.echo("\n".join([name, *(f"  {printable(line)}" for line in value.splitlines())]))
            continue
        elif name == "after":
            value = ", ".join(value)
        click.echo(f"{name:<10} {printable(str(value))}")


@tasks.command()
@click.argument("task_ids", metavar="ID...", nargs=-1, required=True)
@bus_options
def retry(task_ids: Sequence[str], **where: Any) -> None:
    """Run failed or cancelled tasks again, or offer refused ones afresh."""
    bus = open_bus(**where)
    for task_id in task_ids:
        if not bus.retry(task_id):
            state = bus.status(task_id).state
            raise ShoalError(f"task {task_id} is {state}, so there is nothing to retry")
        click.echo(f"retrying {printable(task_id)}")


@tasks.command()
@click.argument("task_ids", metavar="ID...", nargs=-1, required=True)
@bus_options
def cancel(task_ids: Sequence[str], **where: Any) -> None:
    """Cancel tasks, and those that depend on them."""
    bus = open_bus(**where)
    for task_id in task_ids:
        said = "cancelled" if bus.cancel(task_id) else f"already {bus.status(task_id).state}:"
        click.echo(f"{said} {printable(task_id)}")


def duration(seconds: float | None) -> str | None:
    return None if seconds is None else format_duration(seconds)


def _moment(unix: float) -> str:
    try:
        return datetime.fromtimestamp(unix).astimezone().isoformat(" ", "milliseconds")
    except (ValueError, OverflowError):  # a delay of many thousand years
        return f"{unix:g}"


def _clipped(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."
