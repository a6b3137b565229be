"""What a process of an executor does: take a call, run it, and give its outcome."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import wait
from traceback import format_exception
from typing import Any

from shoal.board.unnamed import UnnamedBoard
from shoal.executor import _calls
from shoal.executor._messages import Dumper, Message, cannot_load, load

# A wait first spins for about as long as a wake-up takes, unless there is only one core.
SPIN_SECONDS = 100e-6 if len(os.sched_getaffinity(0)) > 1 else 0.0
BULK_NAP_SECONDS = 0.0005
SPARE_MAPPINGS = 4
PARENT_KEY = "parent"  # ephemeral
LOOK_FOR_PARENT_SECONDS = 1.0

log = logging.getLogger("concurrent.futures")  # where ProcessPoolExecutor's users look


def work(
    board: UnnamedBoard,
    me: int,
    initializer: Callable[..., object] | None,
    initargs: tuple[Any, ...],
    most_calls: int | None,
) -> None:
    threading.Thread(target=_end_with_parent, args=(board,), daemon=True).start()
    if initializer is not None:
        try:
            initializer(*initargs)
        except BaseException:
            log.critical("Exception in initializer:", exc_info=True)
            return
    board.set(f"worker.{me}", _calls.IDLE)
    with suppress(KeyboardInterrupt):  # the parent has had it too
        _serve(board, me, most_calls)


def _serve(board: UnnamedBoard, me: int, most_calls: int | None) -> None:
    dumper = Dumper(board, str(me))
    spares: deque[Any] = deque(maxlen=SPARE_MAPPINGS)
    take, wake_key, done = partial(_calls.take, me), f"wake.{me}", 0
    while done != most_calls:
        if "bulk" in board and f"call.{board.get('next', 1)}" not in board:
            time.sleep(BULK_NAP_SECONDS)  # being woken for each call would slow their sender
            continue
        woken = board.version(wake_key)
        if not (call := board.transact(take)):
            if "stop" in board:
                return
            board.wait(wake_key, woken, None, SPIN_SECONDS)
        elif call[1] is not None:
            _run(board, me, call[0], call[1], dumper, spares)
            done += 1
    board.transact(partial(_calls.retire, me))


def _run(
    board: UnnamedBoard, me: int, number: int, call: Message, dumper: Dumper, spares: deque[Any]
) -> None:
    """The outcome is (result, None), or (exception, the text of its traceback).

    It is given before the arguments are dropped, since unmapping large ones takes a while.
    """
    loaded = False
    try:
        function, args, kwargs = load(board, call, True, spares)
        loaded = True
        outcome = dumper.dump((function(*args, **kwargs), None))
    except BaseException as error:
        traceback = "".join(format_exception(error))
        try:
            raised = error if loaded else cannot_load("the call", error)
            outcome = dumper.dump((raised, traceback))
        except Exception as why:
            outcome = dumper.dump((why, "".join(format_exception(why))))
    if not board.transact(partial(_calls.finish, me, number, outcome)):
        signal.raise_signal(signal.SIGKILL)


def _end_with_parent(board: UnnamedBoard) -> None:
    """The pipe tells at once, unless another of the parent's children has inherited its end."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    while not wait([parent.sentinel], LOOK_FOR_PARENT_SECONDS) and PARENT_KEY in board:
        pass
    os._exit(1)
