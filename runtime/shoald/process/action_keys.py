"""What the board says of actions: their options, and those that have failed for good."""

import time
from collections.abc import Mapping
from typing import Any

from shoal.board import Board, to_json
from shoal.decide.arguments import Schema, check_arguments
from shoal.errors import ShoalError
from shoal.tasks import TaskBus
from shoald.process import keys

OPTIONS = "shoal.actions"  # by name: the keywords of `TaskBus.submit` that each action settles
PARAMETERS = "shoal.actions.parameters"  # by name, of those that have any: its schema
FAILED = "shoal.failures"  # a history of [decision id, error], and None once a retry succeeds
FAILING = "shoal.failing."  # + action: its last failure; "failing" is true until it next succeeds
RETRYING = "shoal.retrying"  # by action: a message, a time, and the error of each stalled task
OUTPUT = "shoal.output."  # + task: what its failed attempt printed, until `result` has it
EVIDENCE = "evidence-"  # begins the id of a task whose result is for the model
UNHEALTHY_SECONDS = 24 * 3600.0
ON_FAILURE = "/on_failure"  # after an action's name, the rule that its `on_failure` stands for
SUPERSEDED = "it was not delivered in time, and a newer notice took its place"  # as an error

Record = dict[str, Any]


def occasion(action: str, rule: str, message: str) -> str:
    """What a run was for, to follow the news that it failed. It says no name twice."""
    return "" if message == rule == action else f" (for {under_name(rule, message)})"


def under_name(rule: str, message: str) -> str:
    """A message after its rule's name, unless it begins with that, as by default it does."""
    return message if message.partition(":")[0] == rule else f"{rule}: {message}"


def failing_actions(board: Board) -> dict[str, Record]:
    """Those that have failed within a day and not succeeded since, or are `retrying`."""
    has_none = keys.DAEMON in board and keys.PROCESS + "executor" not in board
    names = {} if has_none else board.get(OPTIONS, {})
    retrying = {
        name: last | {"task": next(iter(last["tasks"])), "retrying": True}
        for name, last in board.get(RETRYING, {}).items()
        if name in names
    }
    return retrying | {
        key.removeprefix(FAILING): {name: last[name] for name in last if name != "event"}
        | {"retrying": False}
        for key, last in board.get_many([FAILING + name for name in names]).items()
        if last["failing"] and time.time() - last["time"] < UNHEALTHY_SECONDS
    }


def clear_failing(board: Board, action: str) -> None:
    if (last := board.read(FAILING + action)) and last.value["failing"]:
        board.set_if_version(last.key, last.value | {"failing": False}, last.version)


def failed_decisions(board: Board) -> dict[str, str | None]:
    """The error of each recent decision whose action failed, by its id. None once it is mended."""
    return dict(entry.value for entry in board.history(FAILED))


def with_retries(board: Board, records: list[Record]) -> list[Record]:
    """The decisions, with the outcome "retrying" for those whose tasks are stalled."""
    errors = {id: e for last in board.get(RETRYING, {}).values() for id, e in last["tasks"].items()}
    return [
        each | {"outcome": "retrying", "error": errors[each["task"]]}
        if each.get("task") in errors
        else each
        for each in records
    ]


def with_failure(record: Record, errors: Mapping[str, str | None]) -> Record:
    """A decision as it is shown: with an `error` and another outcome, if its action failed.

    `decided` then keeps the outcome that it had, which comes back if a retry succeeds.
    """
    if (id := record.get("task") or "") not in errors:
        return record
    decided = record.get("decided", record["outcome"])
    if (error := errors[id]) is None:
        rest = {name: value for name, value in record.items() if name not in ("decided", "error")}
        return rest | {"outcome": decided}
    outcome = "superseded" if error == SUPERSEDED else "failed"
    return record | {"outcome": outcome, "error": error, "decided": decided}


def checked_arguments(action: str, schema: Schema, event: str | None, payload: Any) -> Record:
    """The values in a task's payload, which may have a "message" besides.

    Only the action's own process can tell whether an object is of the event's class.
    """
    values = {} if payload is None else payload
    fields = schema["properties"]
    if isinstance(values, dict):
        values = {k: v for k, v in values.items() if k != "message" or k in fields}
    try:
        opened = schema | {"properties": fields | ({event: {}} if event else {})}
        check_arguments(action, opened, to_json(values))
    except ValueError as error:
        raise ShoalError(str(error)) from None
    return dict(values)


def check_payload(bus: TaskBus, kind: str, payload: Any) -> None:
    """Refuse JSON data that the action `kind` would, while its sender can still be told."""
    actions = bus.board.get(PARAMETERS, {}) if bus.name == "tasks" else {}
    if found := actions.get(bus.aliases().get(kind, kind)):
        checked_arguments(kind, found, None, payload)


def submit_options(bus: TaskBus, kind: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were given, over those of the action `kind`. None counts as not given."""
    actions = bus.board.get(OPTIONS, {}) if bus.name == "tasks" else {}
    own: dict[str, Any] = actions.get(bus.aliases().get(kind, kind), {})
    return own | {name: value for name, value in given.items() if value is not None}
