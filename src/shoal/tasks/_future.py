"""Futures of tasks, and the thread that gives a process's futures their results."""

import math
import os
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from weakref import WeakSet

from shoal.board import Watch, decode
from shoal.errors import BoardClosed
from shoal.tasks import _identity
from shoal.tasks._core import YieldingLock
from shoal.tasks._gather import ResultOfTask, assemble
from shoal.tasks.keys import slug
from shoal.tasks.record import DEADLINE_PASSED, TaskRecord, is_expired, result_of
from shoal.tasks.store import RETRY_SECONDS, TRANSIENT_ERRORS, TransientErrorLog
from shoal.tasks.task import DeadlinePassed, Status, TaskFailed

if TYPE_CHECKING:
    import asyncio

    from shoal.tasks.bus import TaskBus

REVIEW_SECONDS = 0.25  # a task may have lapsed with no worker near
IDLE_SECONDS = 2.0  # with no future to wait for, before the thread ends

T = TypeVar("T")


class SharedCall(NamedTuple):
    """A call whose task may be another caller's, and so have another deadline."""

    submit: Callable[[], None]
    deadline: float | None

    def outlasts(self, ended: TaskRecord) -> bool:
        """Whether the task ran out of time while this call still has some."""
        own = self.deadline or math.inf
        return is_expired(ended) and own > max(ended.deadline or 0.0, time.time())


class TaskFuture(Future[T], ResultOfTask):
    """A `concurrent.futures.Future` of a task's result, which can also be awaited.

    Until it has that result, the bus never drops it. A task that fails, or that somebody else
    cancels, raises `TaskFailed`. Cancelling the coroutines that await a future cancels the future.
    """

    def __init__(
        self,
        bus: "TaskBus",
        task_id: str,
        convert: Callable[[Any], T] | None = None,
        is_caller: bool = False,
    ) -> None:
        super().__init__()
        self.id = task_id
        self._bus = bus
        self._convert = convert
        self._is_caller = is_caller  # It came from `submit`, and does not merely look on.
        self._shared: SharedCall | None = None
        self._awaiter = ""  # in whose name it holds its task, if it does
        self._coroutines: set[asyncio.Event] = set()  # one for each that awaits it

    def __repr__(self) -> str:
        return f"<TaskFuture of task {self.id}, {'ended' if self.done() else 'unfinished'}>"

    def __await__(self) -> Generator[Any, None, T]:
        if not self.done():
            yield from self._wait().__await__()
        if self.cancelled():  # CancelledError would say that the awaiting coroutine was.
            raise TaskFailed(self.id, "cancelled", "its future was cancelled")
        return self.result()

    def status(self) -> Status:
        return self._bus.status(self.id)

    @property
    def progress(self) -> float | None:
        """What the handler last set `task.progress` to, up to a second ago. 1.0 once it is done."""
        record = self._open_record()
        if record is None:
            ended = self._bus._store.results.find(self.id)
            if ended:
                return 1.0 if ended.state == "done" else None
            return 1.0 if self.done() and not self.cancelled() and not self.exception() else None
        if children := [self._bus._keys.done(child) for child in record.children]:
            return len(self._bus.board.get_many(children)) / len(children)
        worker = record.state == "running" and self._bus._registry.worker(record.worker or "")
        return worker.progress.get(self.id) if worker else None

    def running(self) -> bool:
        record = self._open_record()
        return record is not None and (record.state == "running" or record.gather is not None)

    def cancel(self) -> bool:
        """Stop waiting, and cancel the task unless another future or task waits for it.

        A running task ends at once, and an async function is interrupted. A plain function is not:
        it keeps its slot until it returns, and its result is discarded.

        False if the task has already ended. `bus.cancel` ends a task whoever waits for it.
        """
        return self._give_up(cancels_task=True)

    def children(self, timeout: float | None = None) -> Any:
        """What the task's handler returned, with a future in each child's place.

        It waits until the handler has returned, and works in any process, also after a child has
        failed. Without children it is the same as `result`. These futures only look on: they
        keep no child from being cancelled with its parent.
        """
        bus, key = self._bus, self._bus._keys.open_ + slug(self.id)
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            entry = bus.board.read(key)
            record = TaskRecord(*entry.value) if entry else bus._store.results.find(self.id)
            if record and record.gather:
                return assemble(decode(record.gather[1]), bus._futures.look_on)
            left = max(0.0, deadline - time.monotonic())
            if entry is None or not left:
                return self.result(None if timeout is None else left)
            with suppress(TimeoutError):
                bus.board.wait(key, entry.version, min(left, REVIEW_SECONDS))

    async def _wait(self) -> None:
        import asyncio

        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(ended.set)

        self.add_done_callback(wake)
        self._coroutines.add(ended)
        try:
            await ended.wait()
        except asyncio.CancelledError:
            if self._coroutines == {ended}:
                with suppress(*TRANSIENT_ERRORS):
                    self._give_up(cancels_task=self._is_caller)
            raise
        finally:
            self._coroutines.remove(ended)

    def _give_up(self, cancels_task: bool) -> bool:
        if self._bus._futures.withdraw(self):
            try:
                self._let_go(cancels_task)
            finally:
                super().cancel()
                self.set_running_or_notify_cancel()  # which wakes `wait` and `as_completed`
        return self.cancelled()

    def _hand_over(self) -> None:
        if not self.done():
            self._let_go(self._is_caller)

    def _let_go(self, cancels_task: bool) -> None:
        bus, self._shared = self._bus, None
        if awaiters := bus._futures.take_holds([self]):
            bus._store.results.stop_awaiting(self.id, awaiters)
        if cancels_task:
            bus._transitions.cancel_unwanted([self.id])

    def _location(self) -> tuple[str, str]:
        return self._bus.board.epoch, self._bus.name

    def _open_record(self) -> TaskRecord | None:
        values = None if self.done() else self._bus.board.get(self._bus._keys.open_ + slug(self.id))
        return TaskRecord(*values) if values else None

    def _set_outcome(self, record: TaskRecord) -> None:
        self._shared = None  # This frees the call's arguments.
        try:
            result = result_of(record)
            result = self._convert(result) if self._convert else result
        except Exception as error:
            self.set_exception(error)
        else:
            self.set_result(result)


class FutureCollector:
    """The unfinished futures of one handle. While there are any, a thread follows the bus.

    Whoever takes a future out of `_pending` ends it, or puts it back.
    """

    def __init__(self, bus: "TaskBus") -> None:
        self._bus = bus
        self._results = bus._store.results
        self._errors = TransientErrorLog()
        self._reset()
        _collectors.add(self)

    def _reset(self) -> None:
        self._pending: dict[str, list[TaskFuture[Any]]] = {}  # by the task's done key
        self._lock = threading.Lock()
        self._awaiter: str | None = None  # a new one each time that the thread starts
        self._submitting = 0  # futures that may hold their tasks, and are not yet pending

    def follow(
        self, future: TaskFuture[T], submit: Callable[[], object] | None = None
    ) -> TaskFuture[T]:
        """The task is held before `submit` is called, so however soon it ends its result stays.

        With no `submit`, it is not held.
        """
        self.follow_all([future], submit)
        return future

    def follow_all(
        self, futures: Sequence[TaskFuture[T]], submit: Callable[[], object] | None
    ) -> None:
        """As `follow`, where one `submit` opens the tasks of all."""
        bus = self._bus
        keys = [bus._keys.done(future.id) for future in futures]
        with self._lock:
            awaiter = self._awaiter = self._awaiter or self._start_following()
            self._submitting += 1
        try:
            if submit:
                self._submit_held(futures, awaiter, submit)
            with self._lock:
                for key, future in zip(keys, futures, strict=True):
                    self._pending.setdefault(key, []).append(future)
        finally:
            with self._lock:
                self._submitting -= 1
        try:
            for key in keys:
                if key in bus.board:
                    self._collect(key)
        except BoardClosed as error:  # The thread may have ended already.
            self._fail_all(error)
        except TRANSIENT_ERRORS:  # The next review tries again.
            pass

    def _submit_held(
        self, futures: Sequence[TaskFuture[T]], awaiter: str, submit: Callable[[], object]
    ) -> None:
        try:
            for future in futures:
                future._awaiter = awaiter
                self._results.await_(future.id, awaiter)
            submit()
        except BaseException:
            for future in futures:
                with suppress(*TRANSIENT_ERRORS):
                    future._let_go(cancels_task=False)
            raise

    def look_on(self, task_id: str) -> TaskFuture[Any]:
        return self.follow(TaskFuture(self._bus, task_id))

    def withdraw(self, future: TaskFuture[Any]) -> bool:
        """Stop following it. False if it is too late, since its task has ended."""
        key = self._bus._keys.done(future.id)
        with suppress(*TRANSIENT_ERRORS):
            self._collect(key)
        return bool(self._take(key, [future]))

    def take_holds(self, futures: list[TaskFuture[Any]]) -> list[str]:
        """The awaiters of those that still hold their task. The caller ends those holds."""
        with self._lock:
            awaiters = [future._awaiter for future in futures if future._awaiter]
            for future in futures:
                future._awaiter = ""
        return awaiters

    def _start_following(self) -> str:
        bus, awaiter = self._bus, next(_identity.task_ids)
        watch = bus.board.watch(bus._keys.done_ + "*", latest=True)
        name = f"shoal: futures of {bus.name}"
        threading.Thread(target=self._follow, args=(watch, awaiter), name=name, daemon=True).start()
        return awaiter

    def _follow(self, watch: Watch, awaiter: str) -> None:
        busy_at = reviewed_at = time.monotonic()
        with watch:
            while True:
                try:
                    for change in watch.batch(REVIEW_SECONDS):
                        self._collect(change.key)
                    if self._pending and time.monotonic() >= reviewed_at + REVIEW_SECONDS:
                        self._review()
                        reviewed_at = time.monotonic()
                except BoardClosed as error:
                    return self._fail_all(error)
                except Exception as error:  # the futures would otherwise wait for ever
                    self._errors.cannot("collect the results of futures", error)
                    time.sleep(RETRY_SECONDS)
                with self._lock:
                    if self._pending or self._submitting:
                        busy_at = time.monotonic()
                    elif time.monotonic() >= busy_at + IDLE_SECONDS:
                        self._awaiter = None
                        break
        with suppress(*TRANSIENT_ERRORS):
            self._results.retire(awaiter)

    def _review(self) -> None:
        """Settle what has lapsed, and find the tasks that have gone without the watch telling."""
        bus, keys = self._bus, self._bus._keys
        names = {key: key.removeprefix(keys.done_) for key in list(self._pending)}
        with bus._claimer.lock:
            bus._claimer.view.sync()
            unfinished = bus._claimer.view.records
            gone = [key for key, name in names.items() if keys.open_ + name not in unfinished]
        for key in gone:
            waiting = list(self._pending.get(key, ()))
            if bus.board.get_many([key, keys.open_ + names[key]]):
                self._collect(key)
            elif waiting:
                task_id = waiting[0].id
                self._results.stop_awaiting(task_id, self.take_holds(waiting))
                error = bus._store.unknown(task_id)
                for future in self._take(key, waiting):  # last, since the steps above may raise
                    future.set_exception(error)
        now = time.time()
        for future in [each for key in names for each in self._pending.get(key, ())]:
            if (shared := future._shared) and (shared.deadline or math.inf) <= now:
                self._expire(future)

    def _expire(self, future: TaskFuture[Any]) -> None:
        """Its own deadline has passed, though that of a task which it shares may not have."""
        self._bus._transitions.settle(future.id)
        if self.withdraw(future):
            try:
                future._let_go(cancels_task=True)
            finally:
                future.set_exception(DeadlinePassed(future.id, "failed", DEADLINE_PASSED))

    def _collect(self, key: str) -> None:
        # Listed first, since one that comes later may have run the task afresh.
        if not (waiting := list(self._pending.get(key, ()))):
            return
        record = self._results.find(waiting[0].id)
        if not (record and (futures := self._take(key, waiting))):
            return
        again = {f: call for f in futures if (call := f._shared) and call.outlasts(record)}
        ended = [future for future in futures if future not in again]
        try:
            self._results.mark_read(record, self.take_holds(futures))
        finally:
            for future, call in again.items():
                try:
                    self.follow(future, call.submit)
                except Exception as error:
                    future.set_exception(error)
            for future in ended:
                future._set_outcome(record)

    def _take(self, key: str, futures: list[TaskFuture[Any]]) -> list[TaskFuture[Any]]:
        """Those of them that are still pending."""
        wanted = set(futures)
        with self._lock:
            pending = self._pending.pop(key, [])
            if left := [future for future in pending if future not in wanted]:
                self._pending[key] = left
        return [future for future in pending if future in wanted]

    def _fail_all(self, error: Exception) -> None:
        with self._lock:
            pending, self._pending, self._awaiter = self._pending, {}, None
        for futures in pending.values():
            for future in futures:
                future.set_exception(error)


_collectors: WeakSet[FutureCollector] = WeakSet()
_locked_for_fork: dict[int, list[YieldingLock]] = {}  # by the thread that is forking


def _before_fork() -> None:
    """Wait for reviews to end, or the child's view of the tasks would stay locked for ever."""
    locked = _locked_for_fork[threading.get_ident()] = []
    for collector in sorted(_collectors, key=id):
        if collector._awaiter and (lock := collector._bus._claimer.lock).acquire():
            locked.append(lock)


def _unlock_after_fork() -> None:
    for lock in _locked_for_fork.pop(threading.get_ident(), ()):
        lock.release()


def _after_fork_in_child() -> None:
    """The child has neither its parent's threads nor its futures."""
    _unlock_after_fork()
    for collector in _collectors:
        collector._reset()


os.register_at_fork(
    before=_before_fork, after_in_parent=_unlock_after_fork, after_in_child=_after_fork_in_child
)
