"""The parent's side of an executor: its calls, its processes, and the thread that tends both."""

import os
import resource
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool, _RemoteTraceback
from contextlib import suppress
from functools import partial
from itertools import count
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, TypeVar

from shoal.board.unnamed import UnnamedBoard, kept_by_views
from shoal.errors import BoardClosed, BoardFull
from shoal.executor import _calls, _worker
from shoal.executor._calls import OUTCOMES
from shoal.executor._messages import Dumper, Message, cannot_load, discard, load, size_of

# Calls past these limits wait in the parent, unpickled, unless a worker would have nothing to do.
MOST_SENT, MOST_SENT_BYTES = 4096, 64 << 20
MOST_MAPPED_BYTES = 256 << 20  # while results hold more of the board, further ones are copied
MOST_BOARDS_KEPT = 8  # and likewise while they keep so many boards of earlier executors
LOOK_AT_WORKERS_SECONDS = 0.1
NAP_SECONDS = 0.001
COLLECT_SECONDS = 0.005  # how long a caller waits for its own outcome
BULK, BULK_SECONDS = 32, 0.002  # so many calls outstanding are handled in batches for so long
FAILED_STARTS = 3  # in a row, by signals

T = TypeVar("T")


class PoolSettings(NamedTuple):
    max_workers: int
    context: Any
    initializer: Callable[..., object] | None
    initargs: tuple[Any, ...]
    max_tasks_per_child: int | None
    attempts: int


class CallFuture(Future[T]):
    """It stays pending until it ends, so that a running call can be cancelled."""

    number = 0  # once it has been sent
    message: Message = b""
    deaths = 0

    def __init__(self, pool: "ProcessPool", call: object) -> None:
        super().__init__()
        self.call = call  # until it has been sent
        self._pool = pool

    def running(self) -> bool:
        return not self.done() and self._pool.has_started(self)

    def cancel(self) -> bool:
        """Cancel the call. If it is running, its process is killed and replaced."""
        return self._pool.cancel(self, even_running=True)

    def result(self, timeout: float | None = None) -> T:
        try:
            if self.message and (timeout is None or timeout > 10 * COLLECT_SECONDS):
                self._pool.collect_if_alone(self)
            return super().result(timeout)
        finally:
            del self  # or the exception's traceback would keep it in a cycle


class ProcessPool:
    """Whoever takes a future out of `_sent`, or takes its `call`, ends it, and without the lock."""

    def __init__(self, settings: PoolSettings) -> None:
        self.pid = os.getpid()
        self.processes: dict[int, BaseProcess] = {}
        self._settings = settings
        self._board = UnnamedBoard.create(_board_size())
        self._board.declare(OUTCOMES, history=2 * MOST_SENT)
        self._board.set(_worker.PARENT_KEY, None, ephemeral=True)
        self._lock = threading.RLock()
        self._backlog: deque[CallFuture[Any]] = deque()
        self._sent: dict[int, CallFuture[Any]] = {}
        self._sent_bytes = 0
        self._last = 0  # the number of the last call sent
        self._seen = 0  # the version of the last outcome that anyone has read
        self._tended = 0  # and of the last that the thread has
        self._dumper, self._worker_numbers = Dumper(self._board, "parent"), count(1)
        self._failed_starts = 0
        self._stopping = False
        self._broken: str | None = None
        self._thread: threading.Thread | None = None

    def submit(self, call: object) -> CallFuture[Any]:
        future: CallFuture[Any] = CallFuture(self, call)
        with self._lock:
            if self._broken:
                raise BrokenProcessPool(self._broken)
            if self._stopping:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if len(self.processes) < self._settings.max_workers:
                self._start_workers(len(self._sent) + len(self._backlog) + 1)
            self._backlog.append(future)
            failed = self._send_backlog()
        for each, error in failed:
            each.set_exception(error)
        return future

    def has_started(self, future: CallFuture[Any]) -> bool:
        with suppress(BoardClosed):
            return bool(0 < future.number < self._board.get("next", 1))
        return False

    def cancel(self, future: CallFuture[Any], even_running: bool) -> bool:
        with self._lock:
            if future.call is not None:
                future.call = None
            elif self._sent.get(future.number) is future and not self._broken:
                workers = list(self.processes) if even_running else []
                withdraw = partial(_calls.withdraw, future.number, workers)
                withdrawn, runner = self._board.transact(withdraw)
                if not withdrawn:
                    return False
                self._take(future.number)
                if runner is not None:
                    self.processes[runner].kill()
                    self._board.set(OUTCOMES, None)
            else:
                return future.cancelled()
        Future.cancel(future)
        future.set_running_or_notify_cancel()  # which wakes `wait` and `as_completed`
        return True

    def collect_if_alone(self, future: CallFuture[Any]) -> None:
        """Wait a moment for the only call there is, which spares a hand-over between threads."""
        if len(self._sent) != 1 or future.number not in self._sent or future._done_callbacks:  # type: ignore[attr-defined]
            return
        try:
            _, outcome, version, _ = self._board.wait(
                OUTCOMES, self._seen, COLLECT_SECONDS, _worker.SPIN_SECONDS
            )
        except (TimeoutError, BoardClosed):
            return
        if outcome and outcome[0] == future.number and isinstance(outcome[1], bytes):
            self._seen = version
            self._end(*outcome)

    def shut_down(self, wait: bool = False, cancel_futures: bool = False) -> None:
        if self.pid != os.getpid():  # a forked child has only a copy
            return
        with self._lock:
            first, self._stopping = not self._stopping, True
            unfinished = [*self._backlog, *reversed(self._sent.values())] if cancel_futures else []
        for future in unfinished:
            self.cancel(future, even_running=False)
        if self._thread is None:
            return self._board.close()
        if first:
            with suppress(BoardClosed):
                self._board.set(OUTCOMES, None)
        if wait and self._thread is not threading.current_thread():
            self._thread.join()

    def abort(self, number: signal.Signals) -> None:
        """Send every worker that signal, and fail the calls that have not ended."""
        with self._lock:
            self._broken = self._broken or f"the executor's workers were sent {number.name}"
            for process in self.processes.values():
                process.kill() if number == signal.SIGKILL else process.terminate()
        self.shut_down()

    def _start_workers(self, calls: int) -> None:
        """Forks are all made at once, before there is a thread. Others are made as needed."""
        settings = self._settings
        forks = settings.context.get_start_method(allow_none=False) == "fork"
        while len(self.processes) < min(
            settings.max_workers, settings.max_workers if forks else calls
        ):
            number = next(self._worker_numbers)
            arguments = settings.initializer, settings.initargs, settings.max_tasks_per_child
            process = settings.context.Process(
                target=_worker.work, args=(self._board, number, *arguments)
            )
            try:
                process.start()
            except OSError:
                if not self.processes:
                    raise
                break  # go on with fewer
            self.processes[number] = process
        if self._thread is None:
            self._thread = threading.Thread(target=self._tend, name="shoal: executor")
            self._thread.start()

    def _send_backlog(self) -> list[tuple[CallFuture[Any], Exception]]:
        """Returns the calls that cannot be sent, and why."""
        backlog, sent, failed = self._backlog, self._sent, []
        while backlog and len(sent) < MOST_SENT:
            if self._sent_bytes > MOST_SENT_BYTES and len(sent) > self._settings.max_workers:
                break
            future = backlog.popleft()
            if future.call is None:  # it was cancelled
                continue
            try:
                future.message = self._dumper.dump(future.call)
            except Exception as error:
                if isinstance(error, BoardFull) and sent:  # those will make room
                    backlog.appendleft(future)
                    break
                failed.append((future, error))
                future.call = None
            else:
                future.call = None
                self._sent_bytes += size_of(future.message)
                self._send(future)
        return failed

    def _send(self, future: CallFuture[Any]) -> None:
        future.number = self._last = self._last + 1
        call = future.number, future.message  # which another thread clears once it has ended
        try:
            self._sent[future.number] = future
            if future.number % BULK == 0 and len(self._sent) > BULK:
                self._board.set("bulk", None, ttl=BULK_SECONDS)
            _calls.send(self._board, *call)
        except BoardFull as error:  # workers take calls in order, and would wait for this one
            self._broken = self._broken or f"a call could not be sent: {error}"
        except BaseException:  # Ctrl-C: `shutdown` would wait for ever for a call that nobody has
            self._board.transact(partial(_calls.send_again, *call))
            raise

    def _take(self, number: int) -> CallFuture[Any] | None:
        """A small call needs no lock, for which this thread and a submitter would take turns."""
        if future := self._sent.pop(number, None):
            message, future.message = future.message, b""
            if size := size_of(message):
                with self._lock:
                    self._sent_bytes -= size
                    discard(self._board, message)
        return future

    def _end(self, number: int, outcome: Message) -> bool:
        """False if another thread has done it."""
        if not (future := self._take(number)):
            return False
        size = size_of(outcome)
        try:
            value, traceback = load(self._board, outcome, size > 0 and self._may_share())
            if traceback is not None:  # as `raise ... from` does, which a frozen class allows
                cause = _RemoteTraceback(f'\n"""\n{traceback}"""')  # type: ignore[arg-type]
                BaseException.__setattr__(value, "__cause__", cause)
        except BaseException as error:
            broken = cannot_load("the call's outcome", error)
            broken.__cause__ = error
            future.set_exception(broken)
        else:
            if traceback is None:
                future.set_result(value)
            else:
                future.set_exception(value)
        if size:
            discard(self._board, outcome)
        return True

    def _may_share(self) -> bool:
        """Results that are still mapped at shutdown are freed together, so they are bounded."""
        mapped: int = self._board.stats(keys=False)["memory"]["pinned"]
        has_room = mapped - self._sent_bytes <= MOST_MAPPED_BYTES
        return has_room and len(kept_by_views) < MOST_BOARDS_KEPT

    def _tend(self) -> None:
        try:
            self._tend_until_finished()
        except BaseException as error:
            self._broken = f"the executor has failed: {type(error).__name__}: {error}"
        with self._lock:
            self._stopping = True
            unfinished = [future for future in self._backlog if future.call is not None]
            unfinished += filter(None, map(self._take, list(self._sent)))
            for future in unfinished:
                future.call = None
            self._backlog.clear()
        for future in unfinished:
            future.set_exception(BrokenProcessPool(self._broken))
        with suppress(BoardFull):  # which has broken the pool, so its workers are terminated
            self._board.transact(_calls.stop)
        for process in self.processes.values():
            if self._broken:
                process.terminate()
            process.join()
        self._board.delete(_worker.PARENT_KEY)
        self._board.trim()
        self._board.close()

    def _tend_until_finished(self) -> None:
        look_at = 0.0
        while not self._broken and not (self._stopping and self._is_finished()):
            with suppress(TimeoutError):
                self._board.wait(OUTCOMES, self._tended, LOOK_AT_WORKERS_SECONDS)
            ended, others = self._collect()
            if others or time.monotonic() >= look_at:
                look_at = time.monotonic() + LOOK_AT_WORKERS_SECONDS
                self._replace_dead_workers()
            if self._backlog:
                with self._lock:
                    failed = self._send_backlog()
                while failed:
                    CallFuture.set_exception(*failed.pop())
            # Callers are collecting for themselves, or outcomes are better taken in bulk.
            if len(self._sent) > BULK or not (ended or self._stopping):
                time.sleep(NAP_SECONDS)

    def _is_finished(self) -> bool:
        with self._lock:
            return not self._sent and not self._backlog

    def _collect(self) -> tuple[int, int]:
        """How many calls it ended, and how often it was woken for something else."""
        entries = self._board.history(OUTCOMES, self._tended)
        if entries:
            self._seen = self._tended = entries[-1].version
        outcomes = [entry.value for entry in entries if entry.value]
        return sum([self._end(*each) for each in outcomes]), len(entries) - len(outcomes)

    def _replace_dead_workers(self) -> None:
        with self._lock:
            processes = list(self.processes.items())
        for worker, process in processes:
            if self._board.get(f"worker.{worker}") == _calls.DOOMED:  # it is about to end
                process.join(LOOK_AT_WORKERS_SECONDS)
            if (code := process.exitcode) is not None:
                self._collect()  # its last outcome may have parts
                self._reap(worker, code)
        with self._lock:
            if not self._broken and (calls := len(self._sent) + len(self._backlog)):
                self._start_workers(calls)

    def _reap(self, worker: int, code: int) -> None:
        how = f"was killed by {signal.strsignal(-code)!r}" if code < 0 else f"exited with {code}"
        with self._lock:
            del self.processes[worker]
            running = self._board.transact(partial(_calls.remove_worker, worker))
            for key in self._board.keys(f"part.{worker}.*"):
                self._board.delete(key)
            self._failed_starts = self._failed_starts + 1 if running is None else 0
            most = FAILED_STARTS * self._settings.max_workers
            if running is None and (code >= 0 or self._failed_starts >= most):
                self._broken = self._broken or (
                    f"a worker {how} before it could take a call: its initializer, or the import "
                    "of the main module, has failed"
                )
            if self._broken or not (future := self._sent.get(running or 0)):
                return
            future.deaths += 1
            if future.deaths < self._settings.attempts:
                del self._sent[future.number]
                return self._send(future)
            self._take(future.number)
        future.set_exception(
            BrokenProcessPool(
                f"the call ended its worker on each of {future.deaths} attempts, and the last "
                f"{how}; the executor goes on with other calls"
            )
        )


def _board_size() -> int:
    """All of the machine's memory, of which only what is used is taken."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    return memory if address_space == resource.RLIM_INFINITY else min(memory, address_space // 8)
