"""Reading the board's two logs: decisions, and attempts at tasks.

Each consumer has readers of its own, so one that stalls holds back no other.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from shoal.board import Board, to_json
from shoal.errors import BoardClosed
from shoal.tasks.keys import Keys
from shoal.tasks.record import Attempt
from shoald.process import action_keys, approval_keys
from shoald.process.context import Context
from shoald.process.rule_keys import DECISIONS, INBOX

ATTEMPTS = Keys("tasks").attempts
GATHER_SECONDS = 0.1

Record = TypeVar("Record")


class RecordReader(Generic[Record]):
    """The writes to one key after `cursor`, as far back as its history goes."""

    def __init__(self, board: Board, key: str, parse: Callable[[Any], Record], cursor: int) -> None:
        self.cursor = cursor
        self._board = board
        self._key = key
        self._parse = parse

    def take(self) -> tuple[list[Record], int]:
        """The new records, and how many before them had already left the history."""
        entries = self._board.history(self._key, after=self.cursor)
        if not entries:
            return [], 0
        missed = entries[0].version - self.cursor - 1 if self.cursor else 0
        if missed and self._board.history(self._key)[0].version <= self.cursor:
            missed = 0  # nothing has left: the versions leapt, as they do when Redis fails over
        self.cursor = entries[-1].version
        # A bus begins its log with None, which is no record.
        return [self._parse(entry.value) for entry in entries if entry.value], missed

    def rewind(self, count: int) -> "RecordReader[Record]":
        """Move the cursor so that `take` returns the newest `count` records."""
        self.cursor = max(0, self._board.version(self._key) - count)
        return self


class RecordWatch:
    """Waits until a log grows, and then sleeps GATHER_SECONDS more to gather a batch.

    Writers then wake the observer only a few times a second. Waking it for each record would take
    the core that an action is about to need.
    """

    def __init__(self, context: Context) -> None:
        self._stopping = context.stopping
        self._watch = context.board.watch(
            DECISIONS, ATTEMPTS, action_keys.FAILED, approval_keys.LOG, INBOX, latest=True
        )
        context.on_stop(self._watch.close)

    def wait(self, timeout: float | None) -> None:
        """Returns at once when the process is stopping."""
        with suppress(BoardClosed):
            if self._watch.batch(timeout):
                self._stopping.wait(GATHER_SECONDS)


def decisions(board: Board, cursor: int = 0) -> RecordReader[dict[str, Any]]:
    return RecordReader(board, DECISIONS, dict, cursor)


def recent_decisions(board: Board, count: int | None = None) -> list[dict[str, Any]]:
    """The newest `count`, oldest first, as they are shown: see `action_keys.with_failure`."""
    reader = decisions(board) if count is None else decisions(board).rewind(count)
    errors = action_keys.failed_decisions(board)
    records = [action_keys.with_failure(record, errors) for record in reader.take()[0]]
    approvals = approval_keys.approvals(board)
    return [approval_keys.with_approval(record, approvals) for record in records]


def feedback(board: Board) -> RecordReader[tuple[str, str] | None]:
    """A decision's id and the kind for each feedback to the rules, and None for other commands."""

    def parse(command: object) -> tuple[str, str] | None:
        match command:
            case ["feedback", {"id": str(id)}, str(kind)]:
                return id, kind
        return None

    return RecordReader(board, INBOX, parse, 0)


AttemptReader = RecordReader[Attempt]


def attempts(board: Board, cursor: int = 0, key: str = ATTEMPTS) -> AttemptReader:
    return RecordReader(board, key, Attempt._make, cursor)


def redacted(context: Context, record: dict[str, Any]) -> dict[str, Any]:
    """Make a decision or a task's record fit to leave the daemon: JSON-able, secrets hidden."""
    for field in (
        "inputs",
        "arguments",
        "message",
        "reason",
        "error",
        "topic",
        "wording",
        "traceback",
    ):
        if record.get(field):
            record[field] = without_secrets(context, to_json(record[field]))
    return record


def without_secrets(context: Context, data: Any) -> Any:
    """JSON-able data, with the config's secrets taken out of its text."""
    if isinstance(data, str):
        return context.hide(data)
    if isinstance(data, list):
        return [without_secrets(context, item) for item in data]
    if isinstance(data, dict):
        return {name: without_secrets(context, item) for name, item in data.items()}
    return data
