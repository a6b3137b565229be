"""Calls that wait are written once, as generators, and run either on a thread or on an event loop.

The generator yields `(key, version, seconds)`, to sleep until that key is past that version. It is
sent the new version, or None if the time ran out. Nothing is awaited after its last step, so a
cancelled claim takes no task. It may instead yield a function that blocks for a short while, and is
then sent None.
"""

from collections.abc import Callable, Generator
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar, cast

from shoal.board import Board

if TYPE_CHECKING:
    from concurrent.futures import Executor

T = TypeVar("T")
Waits = Generator[tuple[str, int, float] | Callable[[], None], int | None, T]


def run_blocking(board: Board, waits: Waits[T], on_wake: Callable[[], None] | None = None) -> T:
    version = None
    while True:
        try:
            wait, version = waits.send(version), None
        except StopIteration as stop:
            return cast(T, stop.value)
        if callable(wait):
            wait()
            continue
        try:
            version = board.wait(*wait).version
            if on_wake:
                on_wake()
        except TimeoutError:
            version = None


async def run_async(board: Board, waits: Waits[T]) -> T:
    version = None
    while True:
        try:
            wait, version = waits.send(version), None
        except StopIteration as stop:
            return cast(T, stop.value)
        if callable(wait):
            await _on_a_thread(wait)
            continue
        key, after, seconds = wait
        try:
            version = (await board.aio.wait(key, after=after, timeout=seconds)).version
        except TimeoutError:
            version = None


async def run_to_the_end(threads: "Executor", call: Callable[[], None]) -> None:
    """Make the call on one of the threads, and wait for it even if cancelled meanwhile."""
    import asyncio

    ended = asyncio.wrap_future(threads.submit(call))
    while not ended.done():
        with suppress(asyncio.CancelledError):
            await asyncio.shield(ended)


async def _on_a_thread(call: Callable[[], None]) -> None:
    """Not one of the loop's own, which handlers may have used up."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    thread = ThreadPoolExecutor(1)
    ended = asyncio.wrap_future(thread.submit(call))
    thread.shutdown(wait=False)
    await ended
