"""What the board says of captures that run, and yet get nothing that can be read."""

from typing import Any

from shoal.board import Board

_FAILING = "shoal.capture.{}.failing"  # ephemeral: a message, and the time at which it began
# The same, of a file, broker or camera that is not there.
# `is_awaited` says that it is a file, and has never been.
_MISSING = "shoal.capture.{}.missing"


def failing_key(capture: str) -> str:
    return _FAILING.format(capture)


def missing_key(capture: str) -> str:
    return _MISSING.format(capture)


def failing_captures(board: Board) -> dict[str, dict[str, Any]]:
    """By name, those whose latest runs or lines have all failed, or whose source is missing."""
    records = board.get_many([*board.keys(failing_key("*")), *board.keys(missing_key("*"))])
    return {key.split(".")[2]: records[key] for key in sorted(records)}
