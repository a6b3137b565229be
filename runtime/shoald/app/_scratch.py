"""The board that an app's functions see in a simulation, and the threads that run its tasks."""

import glob
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import groupby
from operator import attrgetter
from typing import Any

from shoal.board import Blackboard, Board, Entry, decode, encode, matches
from shoal.tasks import TaskBus, Worker
from shoald.backtest.replay import DELETED
from shoald.kinds.action import KeyWrite
from shoald.pipeline import Pipeline

OnBoard = Callable[[Board], AbstractContextManager[None]]  # within it, that is `app.board`
_KEY_HISTORY, _PATTERN_HISTORY, _SMALL_BYTES = 1023, 63, 4096
_MOST_CONTRACTS = 1024


class ScratchBoard:
    """A copy of the simulation's keys. `update` writes to it, and `changes` reads what others have.

    Keys that rules read have a history, so that the rules see every write, as in a daemon.
    """

    def __init__(self, board: Board, pipeline: Pipeline, stack: ExitStack) -> None:
        self.board, self._config, self._stack = board, pipeline.config, stack
        self._copied: dict[str, Any] = {}
        self._versions: dict[str, int] = {}  # up to which the simulation knows each key
        keys = sorted(pipeline.followed.keys)[:_MOST_CONTRACTS]
        self._patterns = dict.fromkeys(pipeline.followed.patterns, _PATTERN_HISTORY)
        self._patterns |= dict.fromkeys(map(glob.escape, keys), _KEY_HISTORY)
        for pattern, history in self._patterns.items():
            board.declare(pattern, history=history)

    @classmethod
    @contextmanager
    def open(cls, pipeline: Pipeline, on_board: OnBoard) -> Iterator["ScratchBoard"]:
        with Blackboard(f"simulation-{uuid.uuid4().hex}") as board, on_board(board):
            Blackboard.remove(board.name)
            with ExitStack() as stack:
                yield cls(board, pipeline, stack)

    def update(self, values: Mapping[str, Any]) -> None:
        for key in self._copied.keys() - values.keys():
            self.board.delete(key)
            del self._versions[key]
        for key, value in values.items():
            if key not in self._copied or self._copied[key] is not value:
                self._fit_history(key, value)
                self._versions[key] = self.board.set(key, value)
        self._copied = dict(values)

    def changes(self) -> list[list[KeyWrite]]:
        """Each commit that others have made since the last call, in order. Deletions come last."""
        board, entries = self.board, list[Entry[Any]]()
        present = {k for k in board.keys() if k in self._versions or not k.startswith("shoal.")}
        for key in present:
            entries += board.history(key, after=self._versions.get(key, 0))
        entries.sort(key=attrgetter("commit"))
        by_commit = groupby(entries, attrgetter("commit"))
        commits = [[self._take(entry) for entry in commit] for _, commit in by_commit]
        for key in sorted(self._versions.keys() - present):
            del self._versions[key], self._copied[key]
            commits.append([KeyWrite(key, DELETED)])
        return commits

    def _take(self, entry: Entry[Any]) -> KeyWrite:
        key, value, ttl = entry.key, decode(encode(entry.value)), self.board.ttl(entry.key)
        self._fit_history(key, value)
        self._versions[key], self._copied[key] = entry.version, value
        if ttl and (version := self.board.set_if_version(key, value, entry.version)):
            self._versions[key] = version  # now it has no ttl, since only virtual time is to end it
        return KeyWrite(key, value, ttl)

    def _fit_history(self, key: str, value: object) -> None:
        history = (self.board.contract(key) or {}).get("history") or 1
        if history > 1 and len(encode(value)) > _SMALL_BYTES:
            for pattern in self._patterns:
                if matches(pattern, key):
                    self.board.declare(pattern, history=1)

    def start_worker(self, name: str) -> None:
        """Run `[worker.NAME]` until the board is closed. Raises what its initializer raises."""
        spec, find, bus = self._config.worker[name], self._config.app.find, TaskBus(self.board)
        worker = Worker(
            bus,
            {kind: find(call) for kind, call in spec.handlers.items()},
            id=name,
            concurrency=spec.concurrency,
            lease=spec.lease,
            resources=spec.resources.given,
            accepts=find(spec.accepts) if spec.accepts else None,
            initializer=find(spec.initializer) if spec.initializer else None,
        )
        ending = self._stack.enter_context(ThreadPoolExecutor(1)).submit(worker.run)
        self._stack.callback(worker.stop)
        while bus._registry.worker(name) is None:
            if wait([ending], 0.005).done:
                return ending.result()
