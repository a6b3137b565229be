"""The listener's routes. Those about the daemon as a whole are answered here."""

import time

from shoal.tasks import TaskBus
from shoald.config.hive import HiveConfig
from shoald.observer import _openapi, _prometheus, overview
from shoald.observer._key_routes import KeyRoutes
from shoald.observer._main_thread import MainThread
from shoald.observer._routes import NotFound, Reply, Route
from shoald.observer._rule_routes import RuleRoutes
from shoald.observer._task_routes import TaskRoutes
from shoald.observer._trends import Trends
from shoald.process import keys
from shoald.process.context import Context
from shoald.process.telemetry import Readings


class Api:
    def __init__(self, context: Context, hive: HiveConfig | None, main: MainThread) -> None:
        self._board = context.board
        self._bus = TaskBus(context.board)
        self._keys = KeyRoutes(context.board)
        self._rules = RuleRoutes(context, self._bus, main)
        self._tasks = TaskRoutes(context, self._bus, hive)
        self._trends = Trends()
        self.sample()

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/healthz", self.health, content_type="text/plain"),
            Route("GET", "/metrics", self.metrics, content_type="text/plain"),
            Route("GET", "/api/openapi.json", self.openapi),
            Route("GET", "/api/status", self.status),
            Route("GET", "/api/trends", self._trends.report),
            Route("GET", "/api/processes/{name:.+}", self.process),
            Route("POST", "/api/token", self.check_token),
            *self._keys.routes(),
            *self._rules.routes(),
            *self._tasks.routes(),
        ]

    def sample(self) -> None:
        ready = overview.unfinished(self._bus.counts())["ready"]
        used = self._board.stats(keys=False)["memory"]["used"]
        self._trends.add(time.monotonic(), Readings.of(self._board), ready, used)
        self._keys.sample()
        self._rules.sample()
        self._tasks.close_if_idle()

    def close(self) -> None:
        self._tasks.close()

    def health(self) -> Reply:
        """One word: `healthy`, or with status 503 `starting`, `stopping` or `degraded`."""
        word = overview.health(self._board, overview.processes(self._board))
        return Reply(f"{word}\n".encode(), "text/plain", 200 if word == "healthy" else 503)

    def metrics(self) -> Reply:
        """The metrics, as Prometheus scrapes them."""
        readings = Readings.of(self._board)
        text = _prometheus.exposition(readings, overview.overview(self._board, self._bus, readings))
        return Reply(text, _prometheus.CONTENT_TYPE)

    def openapi(self) -> object:
        """This document."""
        return _openapi.document(self.routes())

    def check_token(self) -> object:
        """Nothing but status 200 for the right token, and 401 for a wrong one."""
        return {}

    def status(self) -> object:
        """What `shoal status --json` prints. `shoal status --help` lists its fields."""
        return overview.overview(self._board, self._bus)

    def process(self, name: str) -> object:
        """A child's state, and its last `crash`: the `pid`, the `time` and the last `output`."""
        if (child := self._board.get(keys.PROCESS + name)) is None:
            raise NotFound(f'there is no process "{name}"')
        return {"name": name, **child, "crash": self._board.get(keys.CRASH + name)}
