"""Futures of tasks, and the thread that gives a process's futures their results."""

import os
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakSet

from shoal.board import Watch
from shoal.errors import BoardClosed
from shoal.tasks import _identity
from shoal.tasks._gather import ResultOfTask
from shoal.tasks.keys import slug
from shoal.tasks.record import TaskRecord, result_of
from shoal.tasks.store import RETRY_SECONDS, TRANSIENT_ERRORS, TransientErrorLog
from shoal.tasks.task import Status, UnknownTask

if TYPE_CHECKING:
    from shoal.tasks.bus import TaskBus

REVIEW_SECONDS = 0.25  # a task may have lapsed with no worker near
IDLE_SECONDS = 2.0  # with no future to wait for, before the thread ends

T = TypeVar("T")


class TaskFuture(Future[T], ResultOfTask):
    """A `concurrent.futures.Future` of a task's result, which can also be awaited.

    Until it has that result, the bus never drops it. A task that fails raises `TaskFailed`.
    """

    def __init__(self, bus: "TaskBus", task_id: str, convert: Callable[[Any], T] | None) -> None:
        super().__init__()
        self.id = task_id
        self._bus = bus
        self._convert = convert
        self._awaiter = ""  # in whose name it holds its task

    def __repr__(self) -> str:
        return f"<TaskFuture of task {self.id}, {'ended' if self.done() else 'unfinished'}>"

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        return asyncio.wrap_future(self).__await__()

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
        """Cancel the task, even if it is running. False if it has ended in another way."""
        if not self.done():
            with suppress(UnknownTask):
                if self._bus.cancel(self.id):
                    self._set_cancelled()
        return self.cancelled()

    def _location(self) -> tuple[str, str]:
        return self._bus.board.epoch, self._bus.name

    def _open_record(self) -> TaskRecord | None:
        values = None if self.done() else self._bus.board.get(self._bus._keys.open_ + slug(self.id))
        return TaskRecord(*values) if values else None

    def _set_cancelled(self) -> None:
        """Both `cancel` and the collector may call this."""
        if super().cancel():
            with self._condition:
                if self._state == "CANCELLED":
                    self.set_running_or_notify_cancel()  # which wakes `wait` and `as_completed`

    def _set_outcome(self, record: TaskRecord) -> None:
        if record.state == "cancelled" or self.cancelled():
            return self._set_cancelled()
        try:
            result = result_of(record)
            result = self._convert(result) if self._convert else result
        except Exception as error:
            self.set_exception(error)
        else:
            self.set_result(result)


class FutureCollector:
    """The unfinished futures of one handle. While there are any, a thread follows the bus."""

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
        self._on_their_way = 0  # futures that may hold their tasks, and are not yet pending

    def future(
        self,
        task_id: str,
        submit: Callable[[], object],
        convert: Callable[[Any], T] | None = None,
    ) -> TaskFuture[T]:
        """The task is held before `submit` is called, so however soon it ends its result stays."""
        bus = self._bus
        key, future = bus._keys.done(task_id), TaskFuture(bus, task_id, convert)
        with self._lock:
            future._awaiter = self._awaiter = self._awaiter or self._start_following()
            self._on_their_way += 1
        try:
            self._results.await_(task_id, future._awaiter)
            try:
                submit()
            except BaseException:
                with suppress(*TRANSIENT_ERRORS):
                    self._results.stop_awaiting(task_id, [future._awaiter])
                raise
            with self._lock:
                self._pending.setdefault(key, []).append(future)
        finally:
            with self._lock:
                self._on_their_way -= 1
        with suppress(*TRANSIENT_ERRORS):  # the next review tries again
            if key in bus.board:
                self._collect(key)
        return future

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
                    if self._pending or self._on_their_way:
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
            if bus.board.get_many([key, keys.open_ + names[key]]):
                self._collect(key)
                continue
            if not (waiting := self._pending.get(key)):
                continue
            task_id = waiting[0].id
            self._results.stop_awaiting(task_id, [future._awaiter for future in waiting])
            error = bus._store.unknown(task_id)
            for future in self._take(key):  # last, since the steps above may raise
                if not future.done():
                    future.set_exception(error)

    def _collect(self, key: str) -> None:
        if not (waiting := self._pending.get(key)):
            return
        record = self._results.find(waiting[0].id)
        if record and (futures := self._take(key)):
            try:
                self._results.mark_read(record, [future._awaiter for future in futures])
            finally:
                for future in futures:
                    future._set_outcome(record)

    def _take(self, key: str) -> list[TaskFuture[Any]]:
        with self._lock:
            return self._pending.pop(key, [])

    def _fail_all(self, error: Exception) -> None:
        with self._lock:
            pending, self._pending, self._awaiter = self._pending, {}, None
        for futures in pending.values():
            for future in futures:
                if not future.done():
                    future.set_exception(error)


_collectors: WeakSet[FutureCollector] = WeakSet()


def _after_fork() -> None:
    """The child has neither its parent's threads nor its futures."""
    for collector in _collectors:
        collector._reset()


os.register_at_fork(after_in_child=_after_fork)
