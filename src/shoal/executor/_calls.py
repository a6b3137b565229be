"""The calls of one executor, on its board. Each step but `send` is one transaction.

    call.N      a call's message, from when it is sent until it ends or is withdrawn
    next        the number of the next call to be taken
    withdrawn   the highest number that was withdrawn, so that workers pass over the gaps
    worker.K    the number of the call that worker K is running, or IDLE or DOOMED; absent until
                the worker has been initialized
    bulk        there for a moment after a call was sent with many others outstanding
    idle        the workers that sleep, of which the last is woken first
    wake.K      written to wake worker K
    outcomes    a history of [N, message], and of None, which only wakes the parent
    stop        there once workers should exit

Only the parent submits, reads outcomes and sees workers die. So, unlike a bus, this needs no
leases, records or views. A worker is killed only after its key has been made DOOMED, and gives an
outcome only if it is not. So a call that has ended is never cancelled, and the next is never killed
in its place.
"""

from shoal.board import Board, Transaction
from shoal.executor._messages import Message

IDLE, DOOMED = 0, -1
OUTCOMES = "outcomes"


def send(board: Board, number: int, message: Message) -> None:
    board.set(f"call.{number}", message)
    # A worker becomes idle only while the next call is absent, so one of the two sees the other.
    if board.get("idle"):
        board.transact(_wake_one)


def send_again(number: int, message: Message, tx: Transaction) -> None:
    """Finish a `send` that may have been cut short at any point."""
    if number >= tx.get("next", 1):
        tx.set(f"call.{number}", message)
        _wake_one(tx)


def _wake_one(tx: Transaction) -> None:
    if idle := tx.get("idle"):
        tx.set(f"wake.{idle.pop()}", None)
        tx.set("idle", idle)


def finish(worker: int, number: int, outcome: Message, tx: Transaction) -> bool:
    """False if the worker is doomed."""
    if tx.get(f"worker.{worker}") != number:
        return False
    tx.set(f"worker.{worker}", IDLE)
    tx.delete(f"call.{number}")
    tx.set(OUTCOMES, (number, outcome))
    return True


def take(worker: int, tx: Transaction) -> tuple[int, Message | None] | None:
    """The next call, whose message is None if it was withdrawn. With none, the worker is idle."""
    number = tx.get("next", 1)
    message = tx.get(f"call.{number}")
    if message is None and number > tx.get("withdrawn", 0):
        if worker not in (idle := tx.get("idle", [])):
            tx.set("idle", [*idle, worker])
        return None
    tx.set("next", number + 1)
    if message is not None:
        tx.set(f"worker.{worker}", number)
    return number, message


def withdraw(number: int, workers: list[int], tx: Transaction) -> tuple[bool, int | None]:
    """Whether the call was withdrawn, and which of `workers` was running it and is now doomed."""
    if f"call.{number}" not in tx:
        return False, None
    runner = None
    if number < tx.get("next", 1):
        runner = next((each for each in workers if tx.get(f"worker.{each}") == number), None)
        if runner is None:
            return False, None
        tx.set(f"worker.{runner}", DOOMED)
    tx.delete(f"call.{number}")
    tx.set("withdrawn", max(number, tx.get("withdrawn", 0)))
    return True, runner


def retire(worker: int, tx: Transaction) -> None:
    tx.set(f"worker.{worker}", DOOMED)
    tx.set(OUTCOMES, None)


def remove_worker(worker: int, tx: Transaction) -> int | None:
    """Forget a dead worker, and return its key's value. A wake-up that it took is passed on."""
    running: int | None = tx.get(f"worker.{worker}")
    wake_all(tx)
    tx.delete(f"worker.{worker}")
    tx.delete(f"wake.{worker}")
    if running and running != DOOMED:
        tx.delete(f"call.{running}")
    return running


def wake_all(tx: Transaction) -> None:
    for worker in tx.get("idle", ()):
        tx.set(f"wake.{worker}", None)
    tx.set("idle", [])


def stop(tx: Transaction) -> None:
    tx.set("stop", None)
    wake_all(tx)
