"""The board that an app's functions see in a simulation, and the threads that run its tasks."""

import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from threading import Thread
from typing import Any

from shoal.board import Blackboard, Board, decode, encode
from shoal.tasks import TaskBus, Worker
from shoald.backtest.replay import DELETED
from shoald.config import Config
from shoald.kinds.action import KeyWrite

OnBoard = Callable[[Board], AbstractContextManager[None]]  # within it, that is `app.board`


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
        for key in sorted({*before, *after}):
            if key not in after:
                yield KeyWrite(key, DELETED)
            elif after[key] != before.get(key):
                yield KeyWrite(key, decode(encode(board.get(key))), board.ttl(key))

    def start_workers(self) -> None:
        """One for each `[worker.NAME]`, until the board is closed."""
        find = self._config.app.find
        for name, spec in self._config.worker.items():
            handlers = {kind: find(call) for kind, call in spec.handlers.items()}
            initializer = find(spec.initializer) if spec.initializer else None
            worker = Worker(TaskBus(self.board), handlers, id=name, initializer=initializer)
            thread = Thread(target=worker.run, daemon=True)
            thread.start()
            self._stack.callback(thread.join)
            self._stack.callback(worker.stop)
