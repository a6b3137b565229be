"""Worker: slots, on threads or on an event loop, that claim tasks and run their handlers."""

import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from shoal.errors import BoardClosed
from shoal.tasks import _identity, worker_options
from shoal.tasks._alerts import alert_hourly
from shoal.tasks._batch import BatchCollector, call_batch, outcomes
from shoal.tasks._eviction import ResultsHeld
from shoal.tasks._lease import Encoded, Lease, snapshot
from shoal.tasks._sync_async import Waits, run_async, run_blocking, run_to_the_end
from shoal.tasks._validation import LONGEST_KIND, duration, number, positive, text
from shoal.tasks.bus import TaskBus
from shoal.tasks.dispatch import Dispatch
from shoal.tasks.fleet.heartbeat import WorkerHeartbeat
from shoal.tasks.fleet.offers import claimer_for
from shoal.tasks.fleet.scheduler import FleetScheduler
from shoal.tasks.fleet.stuck import StuckDetector
from shoal.tasks.function import BatchFunction, TaskFunction
from shoal.tasks.running import TOO_LATE, RunningTask, TaskRefused, exit_forked_child, keep_leases
from shoal.tasks.store import RETRY_SECONDS, TRANSIENT_ERRORS, TransientErrorLog
from shoal.tasks.task import Handler, Retry, Task, running_task
from shoal.tasks.worker_info import WorkerInfo

if TYPE_CHECKING:
    from concurrent.futures import Executor

CANCEL_WITHIN_SECONDS = 0.25  # how soon a coroutine whose lease is gone is cancelled
QUICK_SECONDS = 0.01
TRIES_TO_REPORT = 5
ROOM_SECONDS = 0.01, 0.5  # the first pause while a result waits for room, and the longest

_numbers = itertools.count(1)


class Worker:
    """Runs `handlers[kind](task)`, up to `concurrency` at a time, until `stop` is called.

    `handlers` may also be a list of `@bus.task` functions, each of which is given its arguments.
    Plain handlers run on threads, and async ones on an event loop. `accepts(task)` may refuse a
    task. `quota` is "learned", or `{"cpu": seconds a day, "memory": bytes}`. An `on_demand` worker
    stops by itself after `idle` seconds without work. `initializer()`, plain or async, is called
    before the worker shows itself or takes a task: it is the place to load a model.

    `id` is by default the host and pid. Ids that are equal up to a "/" share refusals, quota and
    profiles. `shoal help worker` describes the other arguments.
    """

    def __init__(
        self,
        bus: TaskBus,
        handlers: worker_options.Handlers,
        *,
        id: str | None = None,
        concurrency: int = 2,
        version: str = "1",
        resources: Mapping[str, float] | None = None,
        weight: float = 1.0,
        dispatch: str | Dispatch = "fifo",
        accepts: Callable[[Task], bool] | None = None,
        lease: float | str = 30.0,
        renew: float | str | None = None,
        beat: float | str = 5.0,
        quota: str | Mapping[str, float | str] | None = None,
        on_demand: bool = False,
        idle: float | str = 30.0,
        initializer: Callable[[], object] | None = None,
    ) -> None:
        self._bus = bus
        self._initializer = initializer
        handlers = worker_options.handlers(handlers, bus)
        self._handlers: dict[str, Any] = {
            kind: each._handle if isinstance(each, TaskFunction) else each
            for kind, each in handlers.items()
        }
        self._batched = {k: each for k, each in handlers.items() if isinstance(each, BatchFunction)}
        self.id = f"{os.uname().nodename}-{os.getpid()}-{next(_numbers)}" if id is None else id
        self._info = info = WorkerInfo(
            text("id", self.id, LONGEST_KIND),
            list(handlers),
            int(number("concurrency", concurrency, 1)),
            text("version", version, LONGEST_KIND),
            worker_options.resources(resources or {}),
            positive("weight", weight),
            beat_every=duration("beat", beat),
        )
        self._kinds = list(handlers)
        self._lease = duration("lease", lease)
        self._renew = worker_options.renewal_period(self._lease, renew)
        for kind, function in self._batched.items():
            if function.wait > self._renew:  # nothing renews a lease while its batch is collected
                raise ValueError(f"{kind} waits {function.wait:g} s for a batch: lengthen `lease`")
        self._idle = duration("idle", idle) if on_demand else None
        self._accepts = accepts
        self._dispatch = worker_options.dispatch(dispatch)
        store, registry = bus._store, bus._registry
        self._scheduler = FleetScheduler(store.keys, registry, self._dispatch, counts_running=True)
        batch = max((function.batch for function in self._batched.values()), default=1)
        self._claimer = claimer_for(bus, self._scheduler, info, batch)
        self._stuck = StuckDetector(store.keys, self._claimer, self._scheduler, registry)
        self._heartbeat = WorkerHeartbeat(
            store, registry, bus._stats, self._claimer, info, worker_options.quota(quota)
        )
        self._on_wake: Callable[[], None] | None = None  # may block, so `serve` does not call it
        self._async_kinds = {kind for kind in handlers if worker_options.is_async(handlers[kind])}
        self._hide: Callable[[str], str] = str
        self._errors = TransientErrorLog(agent_id=self.id)
        self._running: set[RunningTask] = set()
        self._busy_at = 0.0  # monotonic
        self._stopping = threading.Event()
        self._waiting = threading.Lock()  # one free slot waits on the board, the rest on this
        self._batches = BatchCollector(
            self._claimer, info, self._lease, self._stopping, self._errors
        )

    def run(self) -> None:
        """Work until `stop` or Ctrl-C. Running plain handlers are always waited for."""
        if self._async_kinds:
            import asyncio

            return asyncio.run(self.serve())
        self._initialize()
        with self._in_service():
            slots = [
                threading.Thread(target=self._work, name=f"{self.id} slot", daemon=True)
                for _ in range(self._info.concurrency)
            ]
            try:
                for slot in slots:
                    slot.start()
                self._stopping.wait()
            finally:
                self.stop()
                for slot in filter(threading.Thread.is_alive, slots):
                    slot.join()

    async def serve(self) -> None:
        """`run`, on the caller's event loop. If it is cancelled, its tasks go back unharmed."""
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        if self._initializer and isinstance(started := self._initializer(), CoroutineType):
            await started
        slots = asyncio.Semaphore(self._info.concurrency)
        coroutines: dict[asyncio.Task[None], RunningTask] = {}
        threads = ThreadPoolExecutor(self._info.concurrency, f"{self.id} slot")
        # The journal takes one writer at a time, and malloc keeps spare memory for each thread.
        writer = ThreadPoolExecutor(1, f"{self.id} journal")

        def ended(work: "asyncio.Task[None]") -> None:
            running = coroutines.pop(work)
            slots.release()
            for each in running, *running.others:
                if each in self._running:  # it was cancelled, perhaps before its first step
                    self._report(each, None, Retry(0), each is not running)

        with self._in_service():
            try:
                while await slots.acquire() and (running := await self._wait_for_task_async()):
                    work = asyncio.create_task(self._run_handler_async(running, threads, writer))
                    coroutines[work] = running
                    work.add_done_callback(ended)
                if coroutines:
                    await asyncio.wait(coroutines)
            finally:
                for work in coroutines:
                    work.cancel()
                if coroutines:
                    await asyncio.wait(coroutines)
                threads.shutdown(wait=False)
                writer.shutdown(wait=False)

    def stop(self) -> None:
        """Take no more tasks. `run` and `serve` return once the running ones have ended."""
        self._stopping.set()
        with suppress(*TRANSIENT_ERRORS):
            self._claimer.wake_all()

    def _initialize(self) -> None:
        if self._initializer and isinstance(started := self._initializer(), CoroutineType):
            import asyncio

            asyncio.run(started)

    @contextmanager
    def _in_service(self) -> Iterator[None]:
        self._busy_at = time.monotonic()
        self._heartbeat.start()
        finished = threading.Event()
        # Renewals have their own thread, since housekeeping may wait for the journal.
        leases = self._renew / 4
        if self._async_kinds:
            leases = min(leases, CANCEL_WITHIN_SECONDS)
        housekeeping = min(1.0, self._info.beat_every, self._idle or 1.0)
        threads = [
            threading.Thread(target=self._repeat, args=(action, period, finished), daemon=True)
            for action, period in ((self._keep_leases, leases), (self._housekeeping, housekeeping))
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            finished.set()
            for thread in threads:
                thread.join()
            with suppress(*TRANSIENT_ERRORS):
                self._heartbeat.stop()
            self._claimer.close()

    def _work(self) -> None:
        """Be one slot, until the worker stops."""
        running = None
        try:
            while not self._stopping.is_set():
                try:
                    running = (running and self._claim_at_once(running)) or self._wait_for_task()
                except TRANSIENT_ERRORS as error:
                    running = None
                    self._stopping.wait(self._pause_after("claim a task", error))
                if running:
                    self._run_handler(running)
        finally:
            self.stop()

    def _claim_at_once(self, last: RunningTask) -> RunningTask | None:
        """Claim for a slot that has just finished, without waking another slot to do it.

        If another is claiming, this one waits with the idle, so only as many threads run as needed.
        """
        claimer = self._claimer
        if self._batched or not claimer.lock.acquire(blocking=False):
            return None
        try:
            is_quick = self._busy_at - last.started < QUICK_SECONDS
            hurried = is_quick and last.record.state == "done"
            lease = claimer.take(self._info, self._kinds, self._lease, hurried)
            return self._begin(lease) if lease else None
        finally:
            claimer.lock.release()

    def _claim(self) -> Waits[RunningTask | None]:
        claim = self._claimer.claim(self._info, self._kinds, self._lease, stopping=self._stopping)
        if not (lease := (yield from claim)):
            return None
        if not (self._batched and (function := self._batch_function(lease.task.kind))):
            return self._begin(lease)
        try:
            others = yield from self._batches.collect(lease, function)
        finally:
            self._info.kinds = self._scheduler.rules.renamed(self._kinds)
        self._running.update(others)
        try:
            return self._begin(lease, others)
        except BaseException:
            self._running.difference_update(others)
            raise

    def _wait_for_task(self) -> RunningTask | None:
        with self._waiting:
            return run_blocking(self._bus.board, self._claim(), self._on_wake)

    async def _wait_for_task_async(self) -> RunningTask | None:
        import asyncio

        while True:
            try:
                return await run_async(self._bus.board, self._claim())
            except TRANSIENT_ERRORS as error:
                await asyncio.sleep(self._pause_after("claim a task", error))

    def _begin(self, lease: Lease, others: Sequence[RunningTask] = ()) -> RunningTask:
        """If this raises, nobody renews the lease."""
        now = time.monotonic()
        running = RunningTask(lease, lease._record, now, now, None, None, others)
        try:
            self._handler_starts(running)
        except TRANSIENT_ERRORS:
            self._end(running, 0.0, None)
            raise
        self._running.add(running)
        if self._dispatch.consults_peers:
            self._tell_peers()
        return running

    def _run_handler(self, running: RunningTask) -> None:
        task, cpu = running.lease.task, time.thread_time()
        result, error = None, None
        context = running_task.set(task)
        try:
            result = self._call(running)
            if type(result) is CoroutineType:
                import asyncio

                result = asyncio.run(result)
        except BaseException as raised:
            error = raised
        running_task.reset(context)
        running.record.cpu = time.thread_time() - cpu
        self._report_all(running, result, error)

    async def _run_handler_async(
        self, running: RunningTask, threads: "Executor", writer: "Executor"
    ) -> None:
        import asyncio

        loop, task = asyncio.get_running_loop(), running.lease.task
        if self._own_kind(task.kind) not in self._async_kinds:
            # A thread cannot be cancelled, so its slot is taken until it returns.
            return await run_to_the_end(threads, partial(self._run_handler, running))
        work = asyncio.current_task()
        assert work is not None
        running.cancel = lambda: loop.call_soon_threadsafe(work.cancel)
        running_task.set(task)
        cpu, result = time.process_time(), None
        error: BaseException | None = None
        try:
            result = await self._call(running)
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except asyncio.CancelledError as raised:
            if work.cancelling():
                raise
            error = RuntimeError("something that the handler awaited was cancelled")
            error.__cause__ = raised
        except BaseException as raised:
            error = raised
        running.cancel, running.returned = None, time.monotonic()
        running.record.cpu = (time.process_time() - cpu) / max(1, self._info.running)
        if running.record.pid != _identity.pid:
            exit_forked_child(error)
        if not (self._batched and self._batch_function(running.record.kind)):
            result = snapshot(result) if error is None else None
            # The loop must not wait for the disk, nor the writer for room or a fault to pass.
            try_once = partial(self._report, running, result, error, may_wait=False)
            if not running.record.durable:
                try_once()
            elif type(result) is Encoded:
                with suppress(*TRANSIENT_ERRORS):  # Waiting for the writer is not hanging.
                    self._handler_returned(running)
                await run_to_the_end(writer, try_once)
        if running in self._running:
            await run_to_the_end(threads, partial(self._report_all, running, result, error))

    def _own_kind(self, kind: str) -> str | None:
        """This worker's name for a kind, which may be an old one."""
        if kind in self._handlers:
            return kind
        aliases = self._scheduler.rules.aliases
        return next((old for old in self._kinds if aliases.get(old) == kind), None)

    def _batch_function(self, kind: str) -> BatchFunction[Any, Any, Any] | None:
        return self._batched.get(self._own_kind(kind) or "")

    def _call(self, running: RunningTask) -> Any:
        task = running.lease.task
        kind = task.kind if task.kind in self._handlers else self._own_kind(task.kind)
        if kind in self._batched:
            return call_batch(self._batched[kind], running, self._accepts, self._hide)
        if kind is None or (self._accepts and not self._accepts(task)):
            raise TaskRefused
        if time.monotonic() >= running.limit:  # The next task of its group may have begun.
            raise TimeoutError(TOO_LATE)
        handler: Handler = self._handlers[kind]
        return handler(task)

    def _report_all(self, running: RunningTask, result: Any, error: BaseException | None) -> None:
        if not (self._batched and self._batch_function(running.record.kind)):
            return self._report(running, result, error)
        for each, outcome, failure in outcomes(running, result, error):
            self._report(each, outcome, failure, shares_slot=each is not running)

    def _report(
        self,
        running: RunningTask,
        result: Any,
        error: BaseException | None,
        shares_slot: bool = False,
        may_wait: bool = True,
    ) -> None:
        """Tell the bus how the handler ended. If that cannot be done, the lease will lapse.

        It waits for room that others hold, or for a fault to pass. Unless it `may_wait`, it then
        leaves the task running instead.
        """
        if running.record.pid != _identity.pid:
            exit_forked_child(error)
        seconds, ok, ended = (running.returned or time.monotonic()) - running.started, False, True
        tries, pause = TRIES_TO_REPORT, ROOM_SECONDS[0]
        try:
            while tries:
                try:
                    self._handler_returned(running)
                    ok = running.report(result, error, self._hide)
                    break
                except TRANSIENT_ERRORS as failure:
                    if not (ended := may_wait):
                        break
                    if isinstance(failure, ResultsHeld):
                        pause = min(2 * pause, ROOM_SECONDS[1])
                        if not self._wait_for_room(running, failure, pause, shares_slot):
                            error = Retry(ROOM_SECONDS[1])
                        continue
                    tries -= 1
                    if self._stopping.wait(self._pause_after("report on a task", failure)):
                        break
        finally:
            if ended:
                self._info.running += shares_slot
                self._end(running, seconds, None if isinstance(error, Retry | TaskRefused) else ok)

    def _wait_for_room(
        self, running: RunningTask, held: ResultsHeld, pause: float, shares_slot: bool
    ) -> bool:
        """False if the lease is lost, the worker is stopping, or another task would free room."""
        with suppress(*TRANSIENT_ERRORS):
            if not self._bus._transitions.held([(running.record.id, running.record.revision)])[0]:
                return False
            if pause == ROOM_SECONDS[1]:
                alert_hourly(self._bus.board, self._bus._keys, "room", str(held))
            with self._claimer.lock:
                self._claimer.view.sync()
                ready = self._claimer.view.ready.values()
                free = self._info.free - shares_slot  # its batch's first task has been counted out
                if free <= 0 and any(t.after and self._info.can(t) for t in ready):
                    return False
        return not self._stopping.wait(pause)

    def _end(self, running: RunningTask, seconds: float, ok: bool | None) -> None:
        record = running.record
        with self._claimer.lock:
            self._running.discard(running)
            self._busy_at = time.monotonic()
            if ok is None:  # it was not tried, which says nothing of how well it would have gone
                self._info.running -= 1
            else:
                self._info.end(record, seconds, ok)
            self._dispatch.finished(self._info, record, seconds, bool(ok), time.time())
        if self._dispatch.consults_peers:
            self._tell_peers()

    def _tell_peers(self) -> None:
        with suppress(*TRANSIENT_ERRORS):
            self._heartbeat.publish()
            self._claimer.wake_all()

    def _handler_starts(self, running: RunningTask) -> None:
        """For a subclass whose handlers are watched from outside."""

    def _handler_returned(self, running: RunningTask) -> None:
        """For such a subclass, before the result is reported."""

    def _keep_leases(self) -> None:
        if running_tasks := list(self._running):
            keep_leases(self._bus._transitions, running_tasks, self._renew)

    def _housekeeping(self) -> None:
        if self._idle and not self._running and time.monotonic() - self._busy_at >= self._idle:
            self.stop()
        tasks = [running.lease.task for running in list(self._running)]
        if self._heartbeat.tick(tasks, self._busy_at) and self._claimer.follows_tasks:
            self._look_for_stuck_tasks()

    def _look_for_stuck_tasks(self) -> None:
        self._stuck.review()

    def _repeat(self, action: Callable[[], None], period: float, finished: threading.Event) -> None:
        while not finished.wait(period):
            try:
                action()
            except TRANSIENT_ERRORS as error:
                self._pause_after("keep up its leases and heartbeat", error)

    def _pause_after(self, doing: str, error: Exception) -> float:
        """Log what went wrong, and return how long to pause. A closed board ends the worker."""
        self._errors.cannot(doing, error)
        if isinstance(error, BoardClosed):
            self._stopping.set()
            return 0.0
        return RETRY_SECONDS
