"""The board that an app's functions see in a simulation, and the threads that run its tasks."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from shoal.board import Blackboard, Board, decode, encode
from shoal.tasks import TaskBus, Worker
from shoald.backtest.replay import DELETED
from shoald.config import Config
from shoald.kinds.action import KeyWrite

OnBoard = Callable[[Board], AbstractContextManager[None]]  # within it, that is `app.board`
_STALE = object()


class ScratchBoard:
    """A copy of the simulation's keys, which `update` brings up to date."""

    def __init__(self, board: Board, config: Config, stack: ExitStack) -> None:
        self.board, self._config, self._stack = board, config, stack
        self._copied: dict[str, Any] = {}

    @classmethod
    @contextmanager
    def open(cls, config: Config, on_board: OnBoard) -> Iterator["ScratchBoard"]:
        with Blackboard(f"simulation-{uuid.uuid4().hex}") as board, on_board(board):
            Blackboard.remove(board.name)
            with ExitStack() as stack:
                yield cls(board, config, stack)

    def mark_stale(self, keys: Iterable[str]) -> None:
        """Have `update` write or delete these, whatever it last did to them."""
        self._copied |= dict.fromkeys(keys, _STALE)

    def update(self, values: Mapping[str, Any]) -> None:
        for key in self._copied.keys() - values.keys():
            self.board.delete(key)
        for key, value in values.items():
            if key not in self._copied or self._copied[key] is not value:
                self.board.set(key, value)
        self._copied = dict(values)

    def versions(self) -> dict[str, int]:
        keys = (key for key in self.board.keys() if not key.startswith("shoal."))
        return {key: self.board.version(key) for key in keys}

    def changes(self, before: Mapping[str, int]) -> Iterator[KeyWrite]:
        """The writes that have taken the board from those versions to what it holds now."""
        board, after = self.board, self.versions()
        changed = sorted(key for key in {*before, *after} if after.get(key) != before.get(key))
        self.mark_stale(changed)
        for key in changed:
            if key not in after:
                yield KeyWrite(key, DELETED)
            else:
                yield KeyWrite(key, decode(encode(board.get(key))), board.ttl(key))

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
