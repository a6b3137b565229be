"""What a handler process does: import its handlers, and work until it is told to stop."""

import _thread
import logging
import signal
from collections.abc import Callable
from functools import partial

from shoal.tasks.dispatch import Fifo
from shoal.tasks.record import TaskRecord
from shoal.tasks.task import Handler, Task
from shoal.tasks.worker_options import is_async
from shoald.config.executor import ACTIONS_POOL, QuotaConfig, WorkerConfig
from shoald.executor._bus_provider import BusProvider
from shoald.executor._descendants import TaskMarks
from shoald.executor._gate import perform_if_approved
from shoald.executor._lease_monitor import MonitoredWorker
from shoald.pipeline.settings import Delivery
from shoald.process.context import Context
from shoald.process.user_code import resolve, resolve_handler

_SAME_FIELDS = "version", "weight", "lease", "renew", "beat", "on_demand", "idle"

log = logging.getLogger(__name__)


def is_urgent(task: TaskRecord) -> bool:
    return task.priority > 0


class _UrgentOnly(Fifo):
    def add(self, record: TaskRecord) -> None:
        if is_urgent(record):
            super().add(record)


def work(
    provider: BusProvider,
    name: str,
    number: int,
    spec: WorkerConfig,
    only_urgent: bool,
    started: Callable[[int], None],
) -> None:
    """One process offers all of a pool's slots if its handlers are all async, and otherwise one:
    a plain handler is stopped by killing its process, which must kill no other handler."""
    context, bus = provider.context, provider.bus()
    handlers = _handlers(provider, name, spec)
    worker = MonitoredWorker(
        bus,
        handlers,
        slot_board=context.board,
        yields_to=f"{provider.prefix}{name}/{number - 1}" if number else None,
        started=started,
        hide=context.hide,
        id=f"{provider.prefix}{name}/{number}",
        concurrency=spec.concurrency if all(map(is_async, handlers.values())) else 1,
        dispatch=_UrgentOnly() if only_urgent else provider.dispatch(bus, spec),
        accepts=resolve(spec.accepts, context.directory) if spec.accepts else None,
        initializer=resolve(spec.initializer, context.directory) if spec.initializer else None,
        quota=spec.quota.limits if isinstance(spec.quota, QuotaConfig) else spec.quota,
        resources=spec.resources.given,
        **{field: getattr(spec, field) for field in _SAME_FIELDS},
    )
    for stop in signal.SIGTERM, signal.SIGINT:
        # On a thread, since the signal may have interrupted the holder of a lock that `stop` takes.
        signal.signal(stop, lambda *_: _thread.start_new_thread(worker.stop, ()))
    worker.run()


def _handlers(provider: BusProvider, name: str, spec: WorkerConfig) -> dict[str, Handler]:
    context = provider.context
    if name == ACTIONS_POOL:
        deliveries, marks = provider.settings.deliveries, TaskMarks()
        return {kind: _action_handler(context, deliveries[kind], marks) for kind in spec.handlers}
    in_hive = provider.settings.in_hive
    return {
        kind: resolve_handler(call, context.directory, context.board.name, in_hive)
        for kind, call in spec.handlers.items()
    }


def _action_handler(context: Context, delivery: Delivery, marks: TaskMarks) -> Handler:
    runs_programs = delivery.action.needs(context.directory).sees_processes
    perform = (
        partial(perform_if_approved, context, delivery)
        if delivery.action.approve
        else partial(delivery.perform, context)
    )

    def handle(task: Task) -> object:
        try:
            return perform(task)
        finally:
            if left := marks.end_task(runs_programs):
                log.warning(
                    "%s left %s running, until the executor next stops or reloads. "
                    "A command that means to should have detach = true",
                    delivery.name,
                    ", ".join(left[:10]),
                    extra={"task_id": task.id},
                )

    return handle
