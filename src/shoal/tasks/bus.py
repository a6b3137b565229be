"""TaskBus: leased tasks on a board, with no server or daemon."""

import math
import os
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Unpack, overload

from shoal.board import Board, decode
from shoal.tasks import _recovery
from shoal.tasks._calls import CallSubmitter
from shoal.tasks._claim import Claimer
from shoal.tasks._core import SubmitMethod
from shoal.tasks._future import FutureCollector, TaskFuture
from shoal.tasks._lease import Lease
from shoal.tasks._submission import MOST_AT_ONCE, TaskSubmitter
from shoal.tasks._sync_async import Waits, run_async, run_blocking
from shoal.tasks._transitions import Transitions
from shoal.tasks._validation import LARGEST, duration, number
from shoal.tasks.decorators import BatchDecorator, Key, ReturnExceptionsDecorator, TaskDecorator
from shoal.tasks.dispatch import Fifo
from shoal.tasks.fleet.collector import StatsCollector
from shoal.tasks.fleet.controls import FleetControls
from shoal.tasks.fleet.heartbeat import CallerHeartbeat
from shoal.tasks.fleet.registry import WorkerRegistry
from shoal.tasks.fleet.scheduler import FleetScheduler
from shoal.tasks.fleet.stuck import StuckDetector
from shoal.tasks.function import BatchFunction, FunctionOptions, P, R, TaskFunction
from shoal.tasks.keys import slug
from shoal.tasks.options import new_record
from shoal.tasks.queries import TaskQueries
from shoal.tasks.record import TaskRecord, result_of
from shoal.tasks.store import Fence, Store

LOOK_AGAIN_SECONDS = 0.25  # while waiting for a result: the task may have lapsed with nobody near


class TaskBus(SubmitMethod, TaskQueries, FleetControls):
    """A handle on the tasks called `name` on a board. It is safe to share between threads.

    `journal` is a SQLite file that carries tasks over a reboot; once one handle has named it,
    all use it. This handle's `submit` refuses at `max_tasks` unfinished tasks, and its tasks are
    remembered for `keep` seconds after they end. `disposable` says that nobody is going to read
    their results, which then count as read from the start. The daemon's bus is called "tasks".

    Dependencies may be submitted in any order, and a cycle is refused. A task whose dependency
    failed or was cancelled ends the same way. A lease ends with the process that holds it, and a
    lapse uses an attempt. Leases and timeouts follow the monotonic clock. Delays, backoffs and
    deadlines follow the wall clock, so that they hold across a reboot.

    Limits. An id, a kind and a bus's name have up to 1,000, 200 and 24 characters. One `after`,
    `submit_many` or batch has up to 10,000 tasks. A task takes a key of the board, another for a
    payload or result over 1 KiB, and another once it is read: for 100,000 waiting tasks, make the
    board with max_keys=262_144.

    Room. Tasks leave the board's other users 1/32 of its memory (up to 16 MiB) and 1/8 of its keys
    (up to 2,048), and waiting payloads leave 1/8 of its memory (up to 16 MiB) for results. A bus
    keeps back 12 keys and 96 KiB, so that a task can always end. Any write that finds the board
    full drops unread results, except the newest, which keep 1/8 of its keys and 1/32 of its memory
    (up to 16 MiB). A very large value may still find no room in one piece. A worker whose result
    waits for room raises an alert after half a second, and puts its task back if that frees a slot
    that would make room. The ids of about twice as many dropped results as the board has keys are
    remembered (512 to 131,072), and an older one gives `UnknownTask`.

    The journal also keeps benched workers, rolled-back canaries, profiles and use of quotas. It
    serves one board at a time. A result that was read just before a power cut may come back unread,
    and a durable task that depends on one that is not is stuck after a reboot. In shared memory,
    those who submit at once share a sync, unless a task has dependencies or a payload over 1 KiB. A
    process that is paused while it writes the journal holds up durable tasks until it goes on.
    """

    # `submit` is compiled, in cext/tasks/fast_path.pxi.

    def __init__(
        self,
        board: Board,
        *,
        name: str = "tasks",
        journal: str | os.PathLike[str] | None = None,
        max_tasks: int = 10_000,
        keep: float | str = 3600.0,
        disposable: bool = False,
    ) -> None:
        self.board = board
        self.name = name
        self.max_tasks = int(number("max_tasks", max_tasks, 1))
        self.keep = duration("keep", keep)
        self.disposable = disposable
        self._store = store = Store(board, name)
        self._keys = store.keys
        self._registry = WorkerRegistry(store)
        self._stats = StatsCollector(store, self._registry)
        self._callers = CallerHeartbeat(self._registry)
        self._scheduler = FleetScheduler(store.keys, self._registry, Fifo())
        self._submitter = TaskSubmitter(store, self.max_tasks)
        self._fast_submit = self._submitter.fast
        self._transitions = Transitions(store, self._stats.observe, self._stats.successes)
        self._claimer = Claimer(store, self._transitions, self._scheduler)
        self._stuck = StuckDetector(store.keys, self._claimer, self._scheduler, self._registry)
        self._futures = FutureCollector(self)
        self._calls = CallSubmitter(self)
        if journal is not None:
            _recovery.restore(store, self._submitter, Path(journal).expanduser().resolve())

    def __reduce__(self) -> tuple[Any, ...]:
        again = partial(
            TaskBus,
            name=self.name,
            max_tasks=self.max_tasks,
            keep=self.keep,
            disposable=self.disposable,
        )
        return again, (self.board,)

    @property
    def journal(self) -> Path | None:
        return self._store.journal_path

    @property
    def aio(self) -> "AsyncBus":
        return AsyncBus(self)

    def submit_many(
        self, tasks: Iterable[Mapping[str, Any] | tuple[str, Any]], *, fence: Fence | None = None
    ) -> list[str]:
        """Accept all of the tasks or none. Each is `submit`'s keywords, or `(kind, payload)`.

        With `fence=(key, version)`, raise `Fenced` unless that key has that version.
        """
        records: list[TaskRecord] = []
        for task in tasks:
            if len(records) == MOST_AT_ONCE:
                raise ValueError(f"submit_many takes {MOST_AT_ONCE:,} tasks at most: split them")
            if isinstance(task, Mapping):
                records.append(new_record(self.keep, **task))
            elif isinstance(task, tuple | list) and len(task) == 2:
                records.append(new_record(self.keep, *task))
            else:
                raise TypeError(f"a task is a dict or (kind, payload), not {task!r:.80}")
            records[-1].disposable = self.disposable
        self._submitter.submit(records, fence)
        return [record.id for record in records]

    @overload
    def task(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> TaskFunction[P, R, Coroutine[Any, Any, R]]: ...
    @overload
    def task(
        self, function: Callable[P, TaskFuture[R]], /
    ) -> TaskFunction[P, R, TaskFuture[R]]: ...
    @overload
    def task(
        self, function: Callable[P, list[TaskFuture[R]]], /
    ) -> TaskFunction[P, list[R], list[TaskFuture[R]]]: ...
    @overload
    def task(
        self, function: Callable[P, dict[Key, TaskFuture[R]]], /
    ) -> TaskFunction[P, dict[Key, R], dict[Key, TaskFuture[R]]]: ...
    @overload
    def task(self, function: Callable[P, R], /) -> TaskFunction[P, R, R]: ...
    @overload
    def task(self, /, **options: Unpack[FunctionOptions]) -> TaskDecorator: ...
    @overload
    def task(
        self, /, *, return_exceptions: bool, **options: Unpack[FunctionOptions]
    ) -> ReturnExceptionsDecorator: ...
    @overload
    def task(
        self,
        /,
        *,
        batch: int,
        wait: float | str = 0.0,
        return_exceptions: bool = False,
        **options: Unpack[FunctionOptions],
    ) -> BatchDecorator: ...
    def task(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        batch: int | None = None,
        wait: float | str = 0.0,
        return_exceptions: bool = False,
        **options: Unpack[FunctionOptions],
    ) -> Any:
        """Decorate a function, so that it has `submit` and a `Worker` can run it.

        `kind` is by default its name, and `options` are those of `submit`. With `batch`, it takes a
        list of up to that many items, which a worker spends at most `wait` seconds collecting, and
        at most half of the time that any of them has left.

        `permanent` names classes of exceptions that fail a task at once, as `Permanent` does.

        `max_tasks` has `submit` raise `BusFull` while that many tasks of this kind are unfinished.
        Give some calls a higher one, with `options`, to keep room for them. `deadline` may be text
        such as "5s", which counts from each `submit`.

        Calls with the same `id` share one task, which has the first one's arguments and the highest
        priority. Each keeps its own deadline. A result is remembered for `keep`, and so is a
        `Permanent` failure or a bad argument. After any other ending, or if the result was dropped,
        the next call runs the task afresh.

        The calls that a function submits while it runs are its children, which the bus's own
        `max_tasks` never refuses. If it runs again, a call with the same arguments is the same
        child, and runs again only if it failed or was cancelled. But `Retry` forgets the children
        whose results the function has read, and those that they came after, so it can poll.

        If it returns futures and one fails, its task fails and the others are cancelled. With
        `return_exceptions` it waits for them all, and a `TaskFailed` takes the place of each that
        failed or was cancelled. JSON shows that as {"type": "shoal.TaskFailed", "data": {"reason":
        ...}}. The traceback stays with the child: see `status(failure.task_id)`.
        """
        if wait and batch is None:
            raise TypeError("wait= is how long to collect a batch, so it needs batch=")

        def decorate(function: Callable[..., Any]) -> Any:
            if not callable(function):
                raise TypeError(f"@bus.task takes a function, or keywords: not {function!r:.80}")
            if batch is None:
                return TaskFunction(self, function, options, return_exceptions)
            return BatchFunction(self, function, options, return_exceptions, batch, wait)

        return decorate if function is None else decorate(function)

    def future(self, task_id: str) -> TaskFuture[Any]:
        """A future of a task that has already been submitted, by any process.

        It only looks on: cancelling a coroutine that awaits it never cancels the task.
        """
        return self._futures.follow(TaskFuture(self, task_id), partial(self._must_know, task_id))

    def claim(
        self,
        worker: str,
        kinds: Iterable[str],
        lease: float | str = 30.0,
        timeout: float | str | None = 0.0,
    ) -> Lease | None:
        """Lease the first task of those kinds, waiting up to `timeout` (None: for ever) for one.

        The caller renews the lease.
        """
        kinds = [kinds] if isinstance(kinds, str) else [*kinds]
        if isinstance(lease, str) or not 0 < lease < LARGEST:
            lease = duration("lease", lease)
        granted = self._claimer.take(self._callers.info(worker, kinds), kinds, lease)
        if granted or timeout == 0:
            return granted
        return run_blocking(self.board, self._wait_for_task(worker, kinds, lease, timeout))

    def result(self, task_id: str, timeout: float | str | None = None) -> Any:
        """Wait for the task to end. Raises `TaskFailed` unless it is done, or `TimeoutError`."""
        record = self._store.results.find(task_id)
        return self._read(record or run_blocking(self.board, self._wait_for_end(task_id, timeout)))

    def payload(self, task_id: str) -> Any:
        """What was submitted. A large payload is dropped once its task is done, and reads None."""
        keys, name = self._keys, slug(task_id)
        found = self.board.get_many([keys.open_ + name, keys.done_ + name, keys.blob_ + name])
        values = found.get(keys.open_ + name) or found.get(keys.done_ + name)
        if values is None:
            raise self._store.unknown(task_id)
        record = TaskRecord(*values)
        encoded = record.payload or (record.state != "done" and found.get(keys.blob_ + name))
        return decode(encoded)[0] if encoded else None

    def cancel(self, task_id: str, *, fence: Fence | None = None) -> bool:
        """End the task and those that depend on it, revoking its lease. False if it had ended.

        Its children are cancelled too, unless another task or a future waits for them.
        """
        if not self._transitions.cancel(task_id, fence):
            return False
        if self._keys.pins_ + slug(task_id) in self.board:
            self._settle_tasks()
        return True

    def forget(self, task_id: str) -> bool:
        """Delete a task that has ended, with its result. False if there is no such task.

        If other tasks or a future await it, it goes once they have had it.
        """
        return self._store.results.forget(task_id)

    def retry(self, task_id: str) -> bool:
        """Give a failed or cancelled task all its attempts again, or offer a refused one afresh.

        False if there was nothing to do. Tasks that ended because of it need retrying too.
        """
        return self._submitter.retry(task_id)

    def _must_know(self, task_id: str) -> None:
        if not self.board.get_many([self._keys.open_ + slug(task_id), self._keys.done(task_id)]):
            raise self._store.unknown(task_id)

    def _settle_tasks(self) -> None:
        with self._claimer.lock:
            self._claimer.view.sync()

    def _read(self, record: TaskRecord) -> Any:
        if record.state != "done" or record.result or record.blob:
            self._store.results.mark_read(record)
        return result_of(record)

    def _wait_for_task(
        self, worker: str, kinds: list[str], lease: float, timeout: float | str | None
    ) -> Waits[Lease | None]:
        for seconds in _slices(_seconds(timeout), self._callers.last.beat_every):
            info = self._callers.info(worker, kinds)  # which is its heartbeat
            if granted := (yield from self._claimer.claim(info, kinds, lease, seconds)):
                return granted
        return None

    def _wait_for_end(self, task_id: str, timeout: float | str | None) -> Waits[TaskRecord]:
        timeout = _seconds(timeout)
        for seconds in _slices(timeout, LOOK_AGAIN_SECONDS):
            # `status` settles a task that has lapsed. It needs a view, so a fresh task skips it.
            if self._is_fresh(task_id) or self.status(task_id).ended is None:
                yield self._keys.done(task_id), 0, seconds
            if record := self._store.results.find(task_id):
                return record
        while (status := self.status(task_id)).ended is not None:
            if record := self._store.results.find(task_id):  # unless just retried or evicted
                return record
        why = f": {status.error}" if status.error else ""
        raise TimeoutError(f"task {task_id} is still {status.state} after {timeout:g} s{why}")

    def _is_fresh(self, task_id: str) -> bool:
        values = self.board.get(self._keys.open_ + slug(task_id))
        return (
            values is not None and time.time() - TaskRecord(*values).submitted < LOOK_AGAIN_SECONDS
        )


class AsyncBus:
    """The calls of a TaskBus that wait, as coroutines. Waiting takes no thread."""

    def __init__(self, bus: TaskBus) -> None:
        self._bus = bus

    async def submit(self, kind: str, payload: Any = None, **options: Any) -> str:
        return (await self.submit_many([{"kind": kind, "payload": payload, **options}]))[0]

    async def submit_many(
        self, tasks: Iterable[Mapping[str, Any] | tuple[str, Any]], *, fence: Fence | None = None
    ) -> list[str]:
        """With a journal, the sync is left to a thread."""
        import asyncio

        if self._bus.journal is None:
            return self._bus.submit_many(tasks, fence=fence)
        return await asyncio.to_thread(self._bus.submit_many, list(tasks), fence=fence)

    async def claim(
        self,
        worker: str,
        kinds: Iterable[str],
        lease: float | str = 30.0,
        timeout: float | str | None = 0.0,
    ) -> Lease | None:
        bus = self._bus
        kinds = [kinds] if isinstance(kinds, str) else list(kinds)
        waits = bus._wait_for_task(worker, kinds, duration("lease", lease), timeout)
        return bus.claim(worker, kinds, lease) or await run_async(bus.board, waits)

    async def result(self, task_id: str, timeout: float | str | None = None) -> Any:
        bus = self._bus
        record = bus._store.results.find(task_id)
        return bus._read(record or await run_async(bus.board, bus._wait_for_end(task_id, timeout)))


def _seconds(timeout: float | str | None) -> float | None:
    return duration("timeout", timeout, number) if isinstance(timeout, str) else timeout


def _slices(timeout: float | None, longest: float) -> Iterator[float]:
    """The waits that make up a timeout."""
    if timeout is not None and math.isnan(timeout):
        raise ValueError("timeout must be a number of seconds or None, not nan")
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while (left := deadline - time.monotonic()) > 0:
        yield min(left, longest)
