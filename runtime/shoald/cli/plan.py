"""`shoal plan`: running graphs of tasks."""

import json
import os
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stdout
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from shoal.errors import ShoalError
from shoal.units import format_duration
from shoald.cli._options import (
    DURATION,
    board_option,
    json_option,
    open_board,
    print_json,
    print_table,
    printable,
)
from shoald.cli.tasks import bus_option, open_bus
from shoald.process import keys

if TYPE_CHECKING:
    from shoal.board import Board
    from shoal.hive.remote_run import HiveRun
    from shoal.plans import Plan, PlanRun
    from shoal.plans.llm_planner import Model
    from shoal.plans.progress import Mark
    from shoal.tasks import TaskBus
    from shoald.config import Config

_file_argument = click.argument("path", metavar="FILE", type=click.Path(path_type=Path))
_timeout_option = click.option(
    "--timeout", type=DURATION, help="Stop waiting after this long. The run can be resumed."
)


def _bus_options(command: Callable[..., None]) -> Callable[..., None]:
    local = click.option("--local", is_flag=True, help="In a hive, use this machine's own bus.")
    return board_option(bus_option(local(command)))


class _Target:
    """The bus that the options name. On a node of a hive that is the hive's, where a queen runs."""

    def __init__(self, board_name: str | None, bus_name: str | None, local: bool) -> None:
        from shoal.plans import PlanRun
        from shoald.hive_client import hive_bus, in_hive

        self.board = open_board(board_name)
        self.run: Callable[..., PlanRun | HiveRun] = PlanRun
        self.in_hive = not local and in_hive(self.board)
        if not self.in_hive:
            self.bus = open_bus(self.board.name, bus_name)
        else:
            from shoal.hive import remote_run

            self.bus, self.run = hive_bus(self.board, bus_name), remote_run.HiveRun


@click.group()
def plan() -> None:
    """Run a graph of tasks, with alternatives, to one result."""


@plan.command()
@_file_argument
@_bus_options
@_timeout_option
def run(path: Path, timeout: float | None, **where: Any) -> None:
    """Run a plan, or resume its unfinished run, and print the result as JSON.

    FILE is TOML, or JSON of the same shape, and an edited file is another plan. Progress goes to
    stderr. The exit status is 1 if the plan failed, and 2 if it was refused or timed out. A run is
    forgotten once its result or failure has been printed.
    """
    from shoal.plans import load

    loaded, target = load(path), _Target(**where)
    _drive(target.run(target.bus, loaded), timeout)


@plan.command()
@_file_argument
@_bus_options
@json_option
def check(path: Path, as_json: bool, **where: Any) -> None:
    """Show what `run` would do with the workers that are present."""
    from shoal.plans import load

    _show(load(path), _Target(**where).bus, as_json)


@plan.command()
@click.argument("request")
@_bus_options
@click.option(
    "--config",
    "config_path",
    type=click.Path(path_type=Path),
    help="The file whose [llm] to use. Default: the daemon's.",
)
@click.option("--save", type=click.Path(path_type=Path), help="Write the draft to a new JSON file.")
@click.option("--yes", is_flag=True, help="Run the draft without asking.")
@_timeout_option
def ask(
    request: str,
    config_path: Path | None,
    save: Path | None,
    yes: bool,
    timeout: float | None,
    **where: Any,
) -> None:
    """Have the LLM draft a plan from what workers can do, and show it before it runs.

    The model knows only the names of the kinds, and their handlers' docstrings if there is a
    config, so say what the payloads should hold. It drafts up to 30 steps. A faulty draft goes back
    to it, for at most three calls in all, which do not count against max_calls_per_day.
    """
    from shoal.plans.llm_planner import draft_plan
    from shoald.config import load

    if save and (save.exists() or save.suffix.lower() != ".json" or not save.parent.is_dir()):
        raise ShoalError(f"--save {save}: name a new .json file in a folder that exists")
    target = _Target(**where)
    path = config_path or _daemons_config(target.board)
    config = load(path)
    drafted = draft_plan(request, _capabilities(target.bus, config), _model(config, path))
    with redirect_stdout(sys.stderr):  # stdout is for the result
        _show(drafted, target.bus, as_json=False)
    if save:
        text = json.dumps(drafted.document(), indent=2, ensure_ascii=False)
        save.write_text(text + "\n", encoding="utf-8")
    if yes or (sys.stdin.isatty() and click.confirm("Run it?", err=True)):
        _drive(target.run(target.bus, drafted), timeout)
    elif save:
        _say(f"not run: `shoal plan run {save}` runs it")
    else:
        _say("not run: --save keeps a draft, and --yes runs one")


@plan.command("list")
@_bus_options
@json_option
def list_runs(as_json: bool, **where: Any) -> None:
    """List the unfinished runs."""
    from shoal.plans import unfinished

    target = _Target(**where)
    runs = unfinished(target.bus)
    if as_json:
        return print_json(runs)
    print_table(
        ["run", "started", "runner", "done", "in hand", "failed"],
        [
            (
                run["run"],
                f"{datetime.fromtimestamp(run['started']):%F %T}",
                "none" if not run["pid"] else "queen" if target.in_hive else f"pid {run['pid']}",
                *(states[state] for state in ("done", "started", "failed")),
            )
            for run in runs
            for states in [Counter(run["steps"].values())]
        ],
    )


@plan.command()
@click.argument("name", metavar="RUN")
@_bus_options
@_timeout_option
def resume(name: str, timeout: float | None, **where: Any) -> None:
    """Go on with an unfinished run. Its file is not needed."""
    target = _Target(**where)
    _drive(target.run(target.bus, name=name), timeout)


@plan.command()
@click.argument("name", metavar="RUN")
@_bus_options
def cancel(name: str, **where: Any) -> None:
    """Cancel a run's tasks and forget it, so that the plan can start afresh."""
    target = _Target(**where)
    with target.run(target.bus, name=name, take_over=True) as running:
        running.forget()
    _say(f"cancelled {name}")


def _daemons_config(board: "Board") -> Path:
    if (name := board.get(keys.PATHS, {}).get("config")) is None:
        raise ShoalError("no daemon's file is known for this board: name one with --config")
    path = Path(name)
    if path.stat().st_uid not in (0, os.geteuid()):  # It could send our secrets to any server.
        raise ShoalError(f"{path} is another user's: if you trust it, name it with --config")
    return path


def _capabilities(bus: "TaskBus", config: "Config") -> dict[str, str]:
    """The kinds that workers can do, with the docstrings of the handlers that the config names."""
    from shoal.plans.llm_planner import handler_summary

    calls = {kind: call for spec in config.worker.values() for kind, call in spec.handlers.items()}
    return {
        kind: handler_summary(calls[kind], config.directory) if kind in calls else ""
        for kind in {kind for card in bus.cards() for kind in card.kinds}
    }


def _model(config: "Config", path: Path) -> "Model":
    from shoald import llm

    if (settings := config.llm) is None:
        raise ShoalError(f"{path} has no [llm] table, so there is no model to ask")

    def model(prompt: str, question: str, schema: dict[str, Any]) -> str:
        _say(config.hide(f"asking {settings.model}"))
        try:
            return llm.ask(settings, prompt, question, schema)
        except llm.LlmError as error:
            raise ShoalError(config.hide(str(error))) from None

    return model


def _drive(running: "PlanRun | HiveRun", timeout: float | None) -> None:
    from shoal.board import to_json
    from shoal.plans import PlanFailed

    def report(name: str, mark: "Mark") -> None:
        step = running.plan.steps[name]
        if step.kind:
            why = f": {mark.value}" if mark.state == "failed" else ""
            _say(f"{mark.state:8}{name}{why}  ({running.steps_left} to go)")

    advice = f"`shoal plan resume {running.name}` goes on with it"
    with running:
        _say(f"{'resuming' if running.resumed else 'running'} {running.name}")
        try:
            print_json(to_json(running.drive(report, timeout)))
        except PlanFailed as failure:
            _say(f"shoal: {failure}")
            running.forget()
            raise click.exceptions.Exit(1) from None
        except TimeoutError as error:
            raise ShoalError(f"{error}: {advice}") from None
        except KeyboardInterrupt:
            _say(f"interrupted: {advice}")
            raise
        running.forget()


def _show(plan: "Plan", bus: "TaskBus", as_json: bool) -> None:
    from shoal.board import to_json
    from shoal.plans.progress import choose, remaining_paths
    from shoal.plans.runner import available_workers, check_tasks

    check_tasks(plan)
    available = available_workers(bus)
    choice, kinds = choose(plan, available), available.kinds
    path = remaining_paths(plan, choice, available)
    rows = [
        {
            "step": name,
            "use": "chosen" if name in path else "no worker" if lacking else "reserve",
            "does": step.kind or f"{'all' if step.all else 'any'} of {', '.join(step.parts)}",
            "after": list(step.after),
            "cost": available.cost(step),
            "best worker": getattr(available.estimates.get(step.kind), "worker", None),
            "payload": step.payload,
        }
        for name in plan.order
        for step in [plan.steps[name]]
        for lacking in [step.kind and step.kind not in kinds]
    ]
    seconds = max(path.values())
    if as_json:
        summary = {"cost": choice.cost, "cheapest": choice.exact, "longest_path": seconds}
        return print_json(summary | {"steps": to_json(rows)})
    for row in rows:
        # In full: this is what a person approves.
        payload = "" if row["payload"] is None else _text(row["payload"])
        row.update(after=", ".join(row["after"]), cost=f"{row['cost']:.3g}", payload=payload)
    print_table(list(rows[0]), [list(row.values()) for row in rows])
    doubt = "" if choice.exact else " (the least found: too many choices to try them all)"
    click.echo(f"cost {choice.cost:.3g}{doubt}; longest path about {format_duration(seconds)}")


def _text(payload: Any) -> str:
    return json.dumps(payload, default=str, ensure_ascii=False)


def _say(line: str) -> None:
    click.echo(printable(line), err=True)
