"""Shoal: processes that sense, decide and act, sharing a kill-safe blackboard."""

from importlib import import_module
from typing import TYPE_CHECKING

from shoal.errors import (
    BoardClosed,
    BoardFull,
    BoardNotFound,
    BusFull,
    Conflict,
    ContractError,
    Deadlock,
    Refused,
    ShoalError,
    StreamEnded,
)

if TYPE_CHECKING:
    from shoal.board import (
        AsyncBoard,
        AsyncStream,
        AsyncStreamReader,
        Blackboard,
        Board,
        Change,
        Entry,
        Lock,
        Opaque,
        Stream,
        StreamReader,
        Transaction,
        Watch,
        register_serializer,
    )
    from shoal.executor import Executor
    from shoal.swarm import Swarm
    from shoal.tasks import (
        BatchFunction,
        DeadlinePassed,
        Lease,
        LeaseLost,
        Permanent,
        ResultDropped,
        Retry,
        Task,
        TaskBus,
        TaskFailed,
        TaskFunction,
        TaskFuture,
        TaskFutures,
        Worker,
        current_task,
    )
    from shoal.tasks.bus import AsyncBus
    from shoal.tasks.task import Fenced, InvalidTask, Status, UnknownTask

__all__ = [
    "AsyncBoard",
    "AsyncBus",
    "AsyncStream",
    "AsyncStreamReader",
    "BatchFunction",
    "Blackboard",
    "Board",
    "BoardClosed",
    "BoardFull",
    "BoardNotFound",
    "BusFull",
    "Change",
    "Conflict",
    "ContractError",
    "DeadlinePassed",
    "Deadlock",
    "Entry",
    "Executor",
    "Fenced",
    "InvalidTask",
    "Lease",
    "LeaseLost",
    "Lock",
    "Opaque",
    "Permanent",
    "Refused",
    "ResultDropped",
    "Retry",
    "ShoalError",
    "Status",
    "Stream",
    "StreamEnded",
    "StreamReader",
    "Swarm",
    "Task",
    "TaskBus",
    "TaskFailed",
    "TaskFunction",
    "TaskFuture",
    "TaskFutures",
    "Transaction",
    "UnknownTask",
    "Watch",
    "Worker",
    "current_task",
    "register_serializer",
]

if not TYPE_CHECKING:  # A type checker that saw this would accept any name.

    def __getattr__(name):
        """Load each part on first use: a process that only shares scalars never pays for numpy."""
        if name in __all__:
            for part in ("board", "tasks", "tasks.task", "tasks.bus", "executor", "swarm"):
                module = import_module(f"shoal.{part}")
                if hasattr(module, name):
                    globals()[name] = getattr(module, name)
                    return globals()[name]
        raise AttributeError(f"module 'shoal' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
