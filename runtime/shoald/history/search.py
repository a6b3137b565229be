"""Searches of a daemon's own history. Each opens the file, so any thread or process may ask."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from shoal.errors import ShoalError
from shoald.history.store import FILE, IS_UNUSUAL, History, Record

SHORTEST_PREFIX = 4  # of a decision's id
# The fields in which a search looks.
DECISION_TEXTS = (
    "id",
    "rule",
    "key",
    "topic",
    "action",
    "message",
    "reason",
    "error",
    "inputs",
    "arguments",
)
TASK_TEXTS = "id", "kind", "worker", "error"

_IS_LAST = """NOT EXISTS (
    SELECT 1 FROM attempts AS later WHERE later.id = attempts.id AND later.time > attempts.time
)"""
_STATE = "json_extract(record, '$.state')"
_INTERVALS = """
SELECT id, kind, outcome, json_extract(record, '$.worker'), json_extract(record, '$.started'), time,
       json_extract(record, '$.slow')
FROM attempts WHERE time > ? ORDER BY time DESC LIMIT ?
"""


class Interval(NamedTuple):
    """An attempt, as a timeline needs it."""

    id: str
    kind: str
    outcome: str
    worker: str | None
    started: float | None
    finished: float
    slow: bool


def only_id(prefix: str, ids: Iterable[str], what: str) -> str:
    """The one id that was found by a prefix. If there are several, a ShoalError lists some."""
    first, *others = sorted(set(ids))
    if others:
        listed = ", ".join([first, *others[:3]]) + ", ..." * (len(others) > 3)
        raise ShoalError(f'several {what} have ids that begin with "{prefix}": {listed}')
    return first


def _text_test(fields: Sequence[str], text: str) -> dict[str, Sequence[object]]:
    """For ASCII, LIKE passes over most rows at a tenth of the cost of looking in their fields."""
    values = ", ".join(f"json_extract(record, '$.{field}')" for field in fields)
    exact: dict[str, Sequence[object]] = {f"has_text(?, {values})": [text]}
    if text.isascii() and text.isprintable() and not {'"', "\\"} & set(text):
        return {"record LIKE ?": [f"%{text}%"], **exact}
    return exact


def _find(
    state_dir: Path,
    table: str,
    limit: int,
    before: float | None = None,
    where: Mapping[str, Sequence[object]] | None = None,
    **wanted: str | None,
) -> list[Record]:
    if not (state_dir / FILE).exists():
        return []
    with closing(History.in_file(state_dir)) as history:
        return history.newest(table, limit, before, where, **wanted)


def _select(state_dir: Path, query: str, *values: object) -> list[Any]:
    if not (state_dir / FILE).exists():
        return []
    with closing(History.in_file(state_dir)) as history:
        return history.select(query, *values)


def find_decisions(
    state_dir: Path,
    *,
    rule: str | None = None,
    outcome: str | None = None,
    text: str | None = None,
    before: float | None = None,
    after: float | None = None,
    limit: int = 100,
) -> list[Record]:
    """Recorded decisions, newest first."""
    where = _text_test(DECISION_TEXTS, text) if text else {}
    if after is not None:
        where["time >= ?"] = [after]
    return _find(state_dir, "decisions", limit, before, where, rule=rule, outcome=outcome)


def find_decision(state_dir: Path, id: str) -> Record | None:
    return next(iter(_find(state_dir, "decisions", 1, id=id)), None)


def find_decision_ids(state_dir: Path, prefix: str) -> list[str]:
    """A few of those that begin so."""
    query = "SELECT DISTINCT id FROM decisions WHERE id >= ? AND id < ? LIMIT 5"
    return [id for (id,) in _select(state_dir, query, prefix, prefix + "\U0010ffff")]


def find_attempts(state_dir: Path, id: str, limit: int = 100) -> list[Record]:
    """The recorded attempts at one task, newest first."""
    return _find(state_dir, "attempts", limit, id=id)


def find_endings(
    state_dir: Path, state: str | None, text: str | None, before: float | None, limit: int
) -> list[Record]:
    """The attempt that ended each task, newest first. The state "trouble" is failed or slow."""
    where: dict[str, Sequence[object]] = {} if state in (None, "done") else {IS_UNUSUAL: []}
    where |= _text_test(TASK_TEXTS, text) if text else {}
    if state == "trouble":
        where[f"({_STATE} = 'failed' OR outcome = 'done')"] = []
    elif state:
        where[f"{_STATE} = ?"] = [state]
    else:
        where[f"{_STATE} IN ('done', 'failed', 'cancelled')"] = []
    return _find(state_dir, "attempts", limit, before, where | {_IS_LAST: []})


def find_intervals(
    state_dir: Path, after: float, limit: int
) -> tuple[list[Interval], float | None]:
    """The attempts that ended after a time, newest first, and since when none is left out."""
    found = [Interval(*row) for row in _select(state_dir, _INTERVALS, after, limit)]
    if len(found) == limit:
        return found, found[-1].finished
    oldest = _select(state_dir, "SELECT min(time) FROM attempts")
    return found, oldest[0][0] if oldest else None
