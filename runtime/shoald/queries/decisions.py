"""Decisions from the history and from the board, which has the newest first."""

import re
from contextlib import suppress
from pathlib import Path

from shoal.board import Board, to_json
from shoal.errors import ShoalError
from shoald import history
from shoald.history import Record, board_logs
from shoald.history.search import DECISION_TEXTS
from shoald.process import action_keys, approval_keys

_CANDIDATES = 2000  # the newest that have a text anywhere, among which whole words are sought
RECENT = 200  # that are read from the board, since the history may not have them yet


def search(
    board: Board,
    state_dir: Path,
    *,
    rule: str | None = None,
    outcome: str | None = None,
    text: str | None = None,
    before: float | None = None,
    after: float | None = None,
    offset: int = 0,
    limit: int = 100,
) -> list[Record]:
    """Newest first. `text` may be anywhere in the id, names, message, reason, error or inputs."""
    stored: list[Record] = []
    limit += offset
    with suppress(ShoalError):  # the recorder has raised an alert
        stored = history.find_decisions(
            state_dir,
            rule=rule,
            outcome=outcome,
            text=text,
            before=before,
            after=after,
            limit=limit,
        )
    stored = [old for old in _with_endings(board, stored) if outcome in (None, old["outcome"])]
    recent = [
        new
        for new in reversed(board_logs.recent_decisions(board, max(RECENT, limit)))
        if rule in (None, new["rule"])
        and outcome in (None, new["outcome"])
        and (before is None or history.decision_time(new) < before)
        and (after is None or history.decision_time(new) >= after)
        and (not text or mentions(new, DECISION_TEXTS, text))
    ]
    # Those of one instant stay in the order in which they were made, so that pages fit together.
    once = {(each["id"], each["time"], each["outcome"]): each for each in recent + stored}
    merged = sorted(once.values(), key=history.decision_time, reverse=True)
    return _with_news(board, merged[offset:limit])


def search_words(board: Board, state_dir: Path, text: str, limit: int) -> list[Record]:
    """Those that have the text as whole words, or if none does, those that have it anywhere."""
    found = search(board, state_dir, text=text, limit=_CANDIDATES)
    whole = re.compile(rf"(?<![^\W_]){re.escape(text)}(?![^\W_])", re.IGNORECASE)
    exact = [
        each for each in found if any(whole.search(str(each.get(f) or "")) for f in DECISION_TEXTS)
    ]
    return (exact or found)[:limit]


def mentions(record: Record, fields: tuple[str, ...], text: str) -> bool:
    return history.has_text(text, *(to_json(record.get(field)) for field in fields))


def up_to_date(board: Board, records: list[Record]) -> list[Record]:
    """With all that the board knows of them, and the history may not."""
    return _with_news(board, _with_endings(board, records))


def _with_endings(board: Board, records: list[Record]) -> list[Record]:
    errors, approvals = action_keys.failed_decisions(board), approval_keys.approvals(board)
    records = [action_keys.with_failure(record, errors) for record in records]
    return [approval_keys.with_approval(record, approvals) for record in records]


def _with_news(board: Board, records: list[Record]) -> list[Record]:
    """Feedback, and actions that are being retried."""
    records = action_keys.with_retries(board, records)
    given = dict(filter(None, board_logs.feedback(board).take()[0]))
    return [r | {"feedback": given[r["id"]]} if r["id"] in given else r for r in records]
