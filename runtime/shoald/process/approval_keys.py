"""What the board says of the runs that need a person's approval.

A request is made by the action's handler, answered by `approval_client`, and closed by the
executor. Each of those is one transaction on REQUESTS, so of an approval, a denial and the time
limit exactly one takes effect. The bus's journal keeps that key over a reboot.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct, convert, to_builtins

from shoal.board import Board, Transaction
from shoal.tasks import TaskBus
from shoal.tasks.fleet.monitor import BusMonitor
from shoal.tasks.store import TRANSIENT_ERRORS
from shoal.units import format_duration

REQUESTS = "shoal.approvals"  # the open requests, by task
LOG = "shoal.approvals.log"  # a history of [task, the `approval` of its decision]
ASK = "shoal.approvals.ask."  # + action: each write is a request that its rule sends through `via`
RULE = "/approve"  # after an action's name, that rule
ENDED = "shoal.approvals.ended."  # + action: each write is a run that was denied, or has lapsed
UNAPPROVED = "/unapproved"  # after an action's name, the rule that sends those to its `on_failure`
SUBMITTED = "(submitted)"  # stands for the rule in the record of a task that no rule submitted

Record = dict[str, Any]
State = Literal["waiting", "approved", "denied", "lapsed", "cancelled"]


class ApprovalRequest(Struct, kw_only=True):
    id: str
    task: str
    action: str
    via: str
    would: str  # what would be done, in words
    message: str
    decision: Record | None  # what the rules need to know of it, if a rule submitted the task
    settings: str  # a digest of what the config says that the action does
    payload: str  # a digest too
    asked: float
    expires: float
    state: State = "waiting"
    by: str | None = None
    answered: float | None = None
    next_attempt: int = 1  # an earlier one is of a new run, as after `shoal tasks retry`
    logged: State | None = None  # the state that LOG has
    sent_on: str | None = None  # the epoch of the board whose ASK key has had it
    notice: str | None = None  # what the rules did with it: "sent", or why they held it
    ended_on: str | None = None  # the epoch of the board on which its ending has been told

    @property
    def rule(self) -> str:
        return str(self.decision["rule"]) if self.decision else SUBMITTED

    def approval(self) -> Record:
        """What a decision's record says of it."""
        names = "id", "state", "via", "expires", "by", "answered"
        return {name: getattr(self, name) for name in names}


def read(source: Board | Transaction) -> dict[str, ApprovalRequest]:
    return convert(source.get(REQUESTS) or {}, dict[str, ApprovalRequest])


def write(tx: Transaction, requests: Mapping[str, ApprovalRequest]) -> None:
    tx.set(REQUESTS, to_builtins(requests))


def sync(board: Board) -> None:
    """Put the requests on disk now. If that cannot be done, the executor keeps trying."""
    with suppress(*TRANSIENT_ERRORS):
        BusMonitor(TaskBus(board)).remember(REQUESTS)


def how_to_answer(id: str, board: str) -> str:
    return f"`shoal approve {id} --board {board}` or `shoal deny {id} --board {board}`"


def notice(id: str, action: str, board: str, seconds: float, would: str, cause: str) -> Record:
    """What is written to the action's ASK key."""
    left = format_duration(max(0, math.ceil(seconds)))
    first = f"Approve {action}? Within {left}, run {how_to_answer(id, board)}"
    return {"id": id, "message": f"{first}\nIt would {would}\n{cause}"}


def approvals(board: Board) -> dict[str, Record]:
    """The `approval` of each recent decision that has one, by its task."""
    logged = dict(entry.value for entry in board.history(LOG))
    return logged | {task: request.approval() for task, request in read(board).items()}


def tasks_by_request(board: Board) -> dict[str, str]:
    """The task of each recent request, by the request's id."""
    logged = {entry.value[1]["id"]: entry.value[0] for entry in board.history(LOG)}
    return logged | {request.id: task for task, request in read(board).items()}


def with_approval(record: Record, by_task: Mapping[str, Record]) -> Record:
    """A decision as it is shown: until it is approved, its outcome is its request's state."""
    if not (approval := by_task.get(record.get("task") or "")):
        return record
    shown = record | {"approval": approval}
    if approval["state"] != "approved":
        shown.pop("error", None)  # of an earlier run
        decided = record.get("decided", record["outcome"])
        return shown | {"outcome": approval["state"], "decided": decided}
    if "decided" in shown and "error" not in shown:
        shown["outcome"] = shown.pop("decided")
    return shown
