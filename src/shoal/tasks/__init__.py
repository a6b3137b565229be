"""Leased tasks, and the workers that run them, built from a board's public operations alone.

`bus` and `worker` are the ways in. A task is a `record` under the `keys` of its bus. `submission`
opens it, `claim` leases it from a `view` of the open tasks, `transitions` moves it to its end, and
`retention` keeps the result until `eviction` needs its room. Each step is one transaction of the
`store`, which writes the `journal` first. A `function` goes through the same steps, and gives a
`future`. Whatever a plain queue does not need is in `fleet`, behind `scheduler`. The common
case of each step is compiled: see cext/tasks/README.md.

There is no queue on the board. Every process that claims watches the unfinished tasks and orders
them for itself, and its claim succeeds only if the task is still as it saw it. Whoever holds such a
view also notices lapsed leases, passed deadlines and failed dependencies, so there is no collector.
"""

from shoal.tasks._future import TaskFuture
from shoal.tasks._future_list import TaskFutures
from shoal.tasks._lease import Lease
from shoal.tasks.bus import TaskBus
from shoal.tasks.function import BatchFunction, TaskFunction
from shoal.tasks.task import (
    DeadlinePassed,
    LeaseLost,
    Permanent,
    ResultDropped,
    Retry,
    Task,
    TaskFailed,
    current_task,
)
from shoal.tasks.worker import Worker

__all__ = [
    "BatchFunction",
    "DeadlinePassed",
    "Lease",
    "LeaseLost",
    "Permanent",
    "ResultDropped",
    "Retry",
    "Task",
    "TaskBus",
    "TaskFailed",
    "TaskFunction",
    "TaskFuture",
    "TaskFutures",
    "Worker",
    "current_task",
]
