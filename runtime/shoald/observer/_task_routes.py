"""The routes about tasks and plans: this machine's, and on a node those of its hive."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from shoal.board import to_json
from shoal.errors import Conflict, ShoalError
from shoal.plans.reports import reports
from shoal.tasks import TaskBus
from shoal.tasks.options import OPTIONS
from shoal.tasks.queries import describe_task
from shoal.tasks.task import STATE_FILTERS, STATES, UnknownTask
from shoald.config.hive import HiveConfig
from shoald.history import Record, board_logs
from shoald.history.board_logs import redacted, without_secrets
from shoald.hive_client import open_hive, status_of
from shoald.observer._routes import Fields, Limit, Natural, NotFound, Offset, Route, Text
from shoald.process import action_keys
from shoald.process.context import Context
from shoald.queries.tasks import TROUBLE, TaskSearch, unoffered

IDLE_SECONDS = 30.0
FEW_WAITING = 3
_URGENCY = "stuck", "running", "ready", "waiting"
_SEARCHED = TROUBLE, *STATES


class Where(Fields):
    hive: bool = False


class TasksQuery(Where):
    state: Literal[STATE_FILTERS] | None = None  # type: ignore[valid-type]
    kind: str | None = None
    limit: Limit = 100


class TaskSearchQuery(Fields):
    state: Literal[_SEARCHED] | None = None  # type: ignore[valid-type]
    text: Text | None = None
    before: float | None = None
    offset: Offset = 0
    limit: Limit = 100


class TimelineQuery(Fields):
    span: Annotated[float, Meta(ge=1, le=86400)] = 60.0
    before: float | None = None


class AttemptsQuery(Fields):
    after: Natural = 0


# The arguments of `TaskBus.submit`. What is left out, or null, is the action's or the bus's own.
Submission: Any = msgspec.defstruct(
    "Submission",
    [
        ("kind", str),
        ("payload", Any, None),
        *((name, option.type | None, None) for name, option in OPTIONS.items()),
    ],
    bases=(Fields,),
)


class _Buses:
    """This machine's bus and its hive's, for one request. A hive that fails is asked no more."""

    def __init__(self, local: TaskSearch, hive: Callable[[], TaskSearch] | None) -> None:
        self._local, self._hive = local, hive
        self.hive_error: Exception | None = None

    def rows(self, ask: Callable[[TaskSearch], list[Record]]) -> list[Record]:
        rows = [row | {"hive": False} for row in ask(self._local)]
        if self._hive and not self.hive_error:
            try:
                rows += [row | {"hive": True} for row in ask(self._hive())]
            except (OSError, ShoalError) as error:
                self.hive_error = error
        return rows


class TaskRoutes:
    def __init__(self, context: Context, bus: TaskBus, hive: HiveConfig | None) -> None:
        self._context, self._hive = context, hive
        self._local = TaskSearch(bus, context.state_dir)
        self._remote: TaskSearch | None = None  # open only while it is being asked for
        self._asked_at = 0.0
        self._lock = threading.Lock()

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/api/tasks", self.tasks, TasksQuery, is_slow=True),
            Route("POST", "/api/tasks", self.submit, Submission),
            Route("GET", "/api/tasks/{id:.+}", self.task, Where, is_slow=True),
            Route("POST", "/api/tasks/{id:.+}/retry", self.retry, Where),
            Route("POST", "/api/tasks/{id:.+}/cancel", self.cancel, Where),
            Route("GET", "/api/task-search", self.search, TaskSearchQuery, is_slow=True),
            Route("GET", "/api/attempts", self.attempts, AttemptsQuery),
            Route("GET", "/api/timeline", self.timeline, TimelineQuery, is_slow=True),
            Route("GET", "/api/plans", self.plans, is_slow=True),
            Route("GET", "/api/plans/{id:[^/]+}", self.plan, is_slow=True),
        ]

    def close_if_idle(self) -> None:
        """An open bus follows every change to the hive's tasks, which costs the hive."""
        if time.monotonic() - self._asked_at > IDLE_SECONDS:
            self.close()

    def close(self) -> None:
        with self._lock:
            remote, self._remote = self._remote, None
        if remote:
            remote.bus.board.close()

    def tasks(self, query: TasksQuery) -> object:
        """The `tasks` that a bus remembers, the unfinished first."""
        found = self._source(query.hive).bus.tasks(query.state, query.kind, query.limit)
        return {"tasks": [redacted(self._context, status.as_dict()) for status in found]}

    def submit(self, given: Fields) -> object:
        """Submit a task, and get its `id`."""
        bus, fields = self._local.bus, msgspec.structs.asdict(given)
        action_keys.check_payload(bus, fields["kind"], fields["payload"])
        answer = {"id": bus.submit(**action_keys.submit_options(bus, fields["kind"], fields))}
        warning = unoffered(bus, fields["kind"])
        return {**answer, "warnings": [warning]} if warning else answer

    def task(self, id: str, where: Where) -> object:
        """A task's status and its `payload` or `result`, while the bus remembers it, and the
        `history` of its attempts."""
        source = self._source(where.hive)
        found: Record = {}
        with suppress(UnknownTask):
            facts = describe_task(source.bus, id)
            payload = facts.pop("payload")
            if "result" in facts:
                found = {"result": facts.pop("result")}
            else:
                found = {"payload": without_secrets(self._context, payload)}
            found = redacted(self._context, facts) | found
        past = [redacted(self._context, attempt) for attempt in source.attempts_of(id)]
        if not found and not past:
            raise NotFound(f'there is no task "{id}"')
        return {"id": id, **found, "history": past}

    def retry(self, id: str, where: Where) -> object:
        """Run a failed or cancelled task again, or offer a refused one afresh."""
        return self._change(id, where, TaskBus.retry, "there is nothing to retry")

    def cancel(self, id: str, where: Where) -> object:
        """Cancel a task, and those that depend on it."""
        return self._change(id, where, TaskBus.cancel, "there is nothing to cancel")

    def search(self, query: TaskSearchQuery) -> object:
        """`tasks` of this machine and its hive, from the history too: the unfinished, and then
        the latest to end. With `before`, only those that ended before that time. A list with no
        filter has only the first few that wait, but the `counts` are of all the unfinished."""
        state, text, end = query.state, query.text, query.offset + query.limit
        buses = self._buses()
        every = buses.rows(lambda source: source.unfinished(None, None))
        going = [] if query.before else buses.rows(lambda source: source.unfinished(state, text))
        going.sort(key=lambda row: row["submitted"])
        rows: list[Record] = []
        for each in _URGENCY:
            most = None if state or text or each == "running" else FEW_WAITING
            rows += [row for row in going if row["state"] == each][:most]
        if len(rows) < end:
            ended = buses.rows(lambda source: source.ended(state, text, query.before, end))
            rows += sorted(ended, key=lambda row: -row["ended"])
        return self._finish(buses) | {
            "counts": {each: sum(row["state"] == each for row in every) for each in _URGENCY},
            "tasks": [redacted(self._context, row) for row in rows[query.offset : end]],
        }

    def attempts(self, query: AttemptsQuery) -> object:
        """The `attempts` ended since an earlier answer's `cursor`, 4,096 at most."""
        log = board_logs.attempts(self._context.board, query.after)
        found = [redacted(self._context, attempt._asdict()) for attempt in log.take()[0]]
        return {"attempts": found, "cursor": log.cursor}

    def timeline(self, query: TimelineQuery) -> object:
        """`bars` for the attempts of the last `span` seconds, where `count` short ones may share
        a bar; the tasks that are `running`; the `workers`; and `since` when all is known."""
        end = query.before or time.time()
        known_since: list[float] = []

        def bars(source: TaskSearch) -> list[Record]:
            found, since = source.timeline(end - query.span, end)
            known_since.extend([since] if since else [])
            return found

        def workers(source: TaskSearch) -> list[Record]:
            return [{"id": w["id"], "state": to_json(w["state"])} for w in source.bus.workers()]

        buses = self._buses()
        found, at_work = buses.rows(bars), buses.rows(workers)
        running = buses.rows(lambda source: source.unfinished("running", None))
        return self._finish(buses) | {
            "end": end,
            "since": max(known_since, default=None),
            "bars": found,
            "running": [redacted(self._context, row) for row in running],
            "workers": at_work,
        }

    def plans(self) -> object:
        """The `plans` that are being run, and the last 20 that ended."""
        buses = self._buses()
        found = buses.rows(lambda source: reports(source.bus))
        found.sort(key=lambda run: (run["ended"] is not None, -run["started"]))
        brief = [{k: v for k, v in run.items() if k not in ("steps", "result")} for run in found]
        return self._finish(buses) | {"plans": brief}

    def plan(self, id: str) -> object:
        """One run of a plan: its `steps`, each with its state and task, and its `result`."""
        buses = self._buses()
        runs = buses.rows(lambda source: reports(source.bus))
        self._finish(buses)
        for run in runs:
            if run["id"] == id:
                return run | {"steps": [redacted(self._context, step) for step in run["steps"]]}
        raise buses.hive_error or NotFound(f'there is no run "{id}"')

    def _change(
        self, id: str, where: Where, change: Callable[[TaskBus, str], bool], refusal: str
    ) -> object:
        source = self._source(where.hive)
        try:
            is_changed, state = change(source.bus, id), source.bus.status(id).state
        except UnknownTask:
            raise NotFound(f'the bus has no task "{id}"') from None
        if not is_changed:
            raise Conflict(f"task {id} is {state}, so {refusal}")
        source.forget()
        return {"id": id, "state": state}

    def _source(self, hive: bool) -> TaskSearch:
        if not hive:
            return self._local
        if not self._hive:
            raise NotFound("this daemon is not a node of a hive")
        if not (status_of(self._context.board) or {}).get("connected"):
            self.close()
            raise ConnectionError("this node is cut off from the hive")
        with self._lock:
            self._asked_at = time.monotonic()
            if not self._remote:
                bus = TaskBus(open_hive(self._hive), name=self._hive.domain)
                self._remote = TaskSearch(bus, None)
            return self._remote

    def _buses(self) -> _Buses:
        return _Buses(self._local, partial(self._source, hive=True) if self._hive else None)

    def _finish(self, buses: _Buses) -> Record:
        """If the hive failed, close its connection and return the answer's `warnings`."""
        if not buses.hive_error:
            return {}
        self.close()
        return {"warnings": [self._context.hide(f"the hive's are left out: {buses.hive_error}")]}
