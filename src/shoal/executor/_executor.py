"""The arguments and calls of ProcessPoolExecutor, over a ProcessPool."""

import concurrent.futures
import multiprocessing
import os
import signal
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import Any, ParamSpec, TypeVar

from shoal.executor._pool import CallFuture, PoolSettings, ProcessPool

P = ParamSpec("P")
T = TypeVar("T")

MOST_WORKERS = 500  # a board takes 512 processes

_pools: weakref.WeakSet[ProcessPool] = weakref.WeakSet()
_exiting = False


class Executor(concurrent.futures.Executor):
    """Runs calls in other processes. It takes whatever `ProcessPoolExecutor` takes.

    A call whose worker dies is run again, up to `attempts` times in all, and the other calls go on.
    A running call can be cancelled, which kills its worker, though not programs that it started.
    Leaving `map` early and `shutdown(cancel_futures=True)` cancel only calls that have not started.
    An initializer that raises breaks the pool. On every version of Python it has
    `map(buffersize=)`, `terminate_workers` and `kill_workers`.

    Calls cross a private board that is not in /dev/shm, and that the kernel frees when the last
    process ends. It can grow to the machine's memory, and keeps its largest size until shutdown. Up
    to 4,096 calls or 64 MiB are on it at a time, but always one more call than there are workers,
    of which there are at most 500.

    A contiguous array of 64 KiB or more, or any such buffer of pickle's protocol 5, is mapped
    copy-on-write by the other side, and outlives the executor. Results that are still mapped at
    shutdown are freed together, so while you hold over 256 MiB of them, or some from each of eight
    earlier executors, further ones are copied.

    Under `fork`, a replacement worker is forked from a process that has threads. If yours hold
    locks that calls need, use `forkserver`.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: BaseContext | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
        attempts: int = 3,
    ) -> None:
        if max_workers is None:
            max_workers = len(os.sched_getaffinity(0))
        if max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        _check_count("attempts", attempts)
        context = mp_context or multiprocessing.get_context(
            "spawn" if max_tasks_per_child else None
        )
        if max_tasks_per_child is not None:
            _check_count("max_tasks_per_child", max_tasks_per_child)
            if context.get_start_method(allow_none=False) == "fork":
                raise ValueError(
                    "max_tasks_per_child is incompatible with the 'fork' start method: "
                    "give an mp_context of 'spawn' or 'forkserver'"
                )
        self._max_workers = max_workers  # dask and others read this
        self._pool = ProcessPool(
            PoolSettings(
                min(max_workers, MOST_WORKERS),
                context,
                initializer,
                tuple(initargs),
                max_tasks_per_child,
                attempts,
            )
        )
        _pools.add(self._pool)
        weakref.finalize(self, self._pool.shut_down).atexit = False

    @property
    def _processes(self) -> dict[int | None, BaseProcess]:
        """By pid. Programs use this part of ProcessPoolExecutor to signal its workers."""
        return {process.pid: process for process in list(self._pool.processes.values())}

    def __repr__(self) -> str:
        return f"<shoal.Executor of {self._max_workers} workers>"

    def submit(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[T]:
        if _exiting:
            raise RuntimeError("cannot schedule new futures after interpreter shutdown")
        return self._pool.submit((fn, args, kwargs))

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """The results, in order. With `buffersize`, only so many chunks are submitted ahead.

        If the iterator is left early, the calls that have not started are cancelled.
        """
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        if buffersize is not None:
            _check_count("buffersize", buffersize)
        deadline = None if timeout is None else time.monotonic() + timeout
        arguments = zip(*iterables, strict=False)
        calls: Iterator[Any]
        if chunksize == 1:
            calls = (self.submit(fn, *each) for each in arguments)
        else:
            chunks = iter(lambda: tuple(islice(arguments, chunksize)), ())
            calls = (self.submit(_call_each, fn, chunk) for chunk in chunks)
        futures = deque(islice(calls, buffersize))
        return _results(self._pool, futures, calls, deadline, chunksize > 1)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. `cancel_futures` cancels those that have not started."""
        self._pool.shut_down(wait, cancel_futures)

    def terminate_workers(self) -> None:
        """Shut down at once, with SIGTERM. Unfinished calls raise BrokenProcessPool."""
        self._pool.abort(signal.SIGTERM)

    def kill_workers(self) -> None:
        """`terminate_workers`, with SIGKILL."""
        self._pool.abort(signal.SIGKILL)


def _check_count(name: str, value: object) -> None:
    if not isinstance(value, int):
        raise TypeError(f"{name} must be an integer")
    if value < 1:
        raise ValueError(f"{name} must be >= 1")


def _call_each(function: Callable[..., T], chunk: Iterable[tuple[Any, ...]]) -> list[T]:
    return [function(*arguments) for arguments in chunk]


def _results(
    pool: ProcessPool,
    futures: deque[CallFuture[Any]],
    more: Iterator[CallFuture[Any]],
    deadline: float | None,
    chunked: bool,
) -> Iterator[Any]:
    """It keeps no reference to a result that it has given."""
    try:
        while futures:
            results = futures[0].result(deadline and deadline - time.monotonic())
            results = results[::-1] if chunked else [results]
            futures.popleft()
            futures.extend(islice(more, 1))
            while results:
                yield results.pop()
    finally:
        while futures:
            pool.cancel(futures.pop(), even_running=False)


def _finish_calls() -> None:
    global _exiting
    _exiting = True
    for pool in list(_pools):
        pool.shut_down(wait=True)


def _after_fork() -> None:
    global _exiting
    _exiting = False


os.register_at_fork(after_in_child=_after_fork)
# As in concurrent.futures: `atexit` comes only after the threads have been joined.
threading._register_atexit(_finish_calls)  # type: ignore[attr-defined]
