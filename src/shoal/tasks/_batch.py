"""A worker's batches: collecting the tasks of one, and sharing out how it ended."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from shoal.tasks._claim import Claimer
from shoal.tasks._eviction import ResultsHeld
from shoal.tasks._lease import Lease
from shoal.tasks._sync_async import Waits
from shoal.tasks.function import BatchFunction
from shoal.tasks.running import TOO_LATE, RunningTask, TaskRefused
from shoal.tasks.store import TRANSIENT_ERRORS, TransientErrorLog
from shoal.tasks.task import Task
from shoal.tasks.worker_info import WorkerInfo


class BatchCollector:
    def __init__(
        self,
        claimer: Claimer,
        info: WorkerInfo,
        lease_seconds: float,
        stopping: threading.Event,
        errors: TransientErrorLog,
    ) -> None:
        self._claimer = claimer
        self._info = info
        self._lease_seconds = lease_seconds
        self._stopping = stopping
        self._errors = errors

    def collect(
        self, first: Lease, function: BatchFunction[Any, Any, Any]
    ) -> Waits[list[RunningTask]]:
        """The rest of a batch, which shares its first task's slot. Other slots wait meanwhile.

        This leaves the worker's info with only the batch's kind.
        """
        if _runs_alone(first):
            return []
        deadline = min(time.monotonic() + function.wait, _latest_start(first))
        others: list[RunningTask] = []
        try:
            while len(others) + 1 < function.batch:
                left = max(0.0, deadline - time.monotonic())
                if not (lease := (yield from self._claim(first.task.kind, left))):
                    break
                if _runs_alone(lease) or lease.task.attempt != first.task.attempt:
                    lease._put_back()
                    break
                now = time.monotonic()
                others.append(RunningTask(lease, lease._record, now, now))
                deadline = min(deadline, _latest_start(lease))
        except TRANSIENT_ERRORS as error:
            self._errors.cannot("fill a batch", error)
        except GeneratorExit:  # `serve` was cancelled
            for lease in first, *(each.lease for each in others):
                with suppress(*TRANSIENT_ERRORS):
                    lease.postpone()
            raise
        return others

    def _claim(self, kind: str, timeout: float) -> Waits[Lease | None]:
        self._info.running -= 1  # so that dispatch sees the slot as free
        lease = None
        try:
            lease = yield from self._claimer.claim(
                self._info, [kind], self._lease_seconds, timeout, self._stopping
            )
        finally:
            self._info.running += lease is None
        return lease


def _latest_start(lease: Lease) -> float:
    """Waiting for a batch to fill takes at most half of the time that a task has left."""
    return (time.monotonic() + lease._limit) / 2


def _runs_alone(lease: Lease) -> bool:
    """A task that has used an attempt may be the one that killed or hung its batch.

    More often it is not, so second attempts are batched with each other, unless they are the last.
    """
    attempt = lease.task.attempt
    return attempt > 2 or attempt == 2 == lease._record.attempts


def call_batch(
    function: BatchFunction[Any, Any, Any],
    first: RunningTask,
    accepts: Callable[[Task], bool] | None,
    hide: Callable[[str], str],
) -> Any:
    """A list of a result or an exception for each task; or a coroutine that gives that list."""
    batch = first, *first.others
    tasks = [each.lease.task for each in batch]
    settle = partial(_settle, batch, time.process_time(), hide)
    refused: dict[str, Exception] = {
        task.id: TaskRefused() for task in tasks if accepts and not accepts(task)
    }
    for place in settle({}):  # The next task of its group may have begun.
        refused[tasks[place].id] = TimeoutError(TOO_LATE)
    handle = function._handle_async if function.is_async else function._handle
    return handle(tasks, refused, settle)


def _settle(
    batch: Sequence[RunningTask],
    cpu_at_start: float,
    hide: Callable[[str], str],
    so_far: Mapping[int, Any],
) -> set[int]:
    """Report what is known, so that it does not wait for the search for a bad item.

    Returns the places of the tasks that are overdue or cancelled.
    """
    cpu, held = (time.process_time() - cpu_at_start) / len(batch), [True] * len(batch)
    with suppress(ResultsHeld, *TRANSIENT_ERRORS):  # they are tried again with the rest
        for place, outcome in so_far.items():
            batch[place].record.cpu = cpu
            batch[place].report(outcome, _error_in(outcome), hide)
        leases = [(each.record.id, each.record.revision) for each in batch]
        held = batch[0].lease._transitions.held(leases)
    now = time.monotonic()
    return {place for place, each in enumerate(batch) if now >= each.limit or not held[place]}


def _error_in(outcome: Any) -> BaseException | None:
    return outcome if isinstance(outcome, BaseException) else None


def outcomes(
    first: RunningTask, results: Any, error: BaseException | None
) -> Iterator[tuple[RunningTask, Any, BaseException | None]]:
    """Each task of a batch, with its result and its error. They share the CPU time equally."""
    batch = first, *first.others
    cpu = (first.record.cpu or 0.0) / len(batch)
    if error is not None:
        results = [error] * len(batch)
    for each, outcome in zip(batch, results, strict=True):
        each.record.cpu = cpu
        yield each, outcome, _error_in(outcome)
