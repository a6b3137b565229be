"""Keys that give way to any write that finds the board full.

`shoal.spare.NAME` holds a list of keys that their owner can do without, such as a task's result
once it has been read. A write that has no room, in whichever process, deletes the oldest of these
lists with their keys and tries again. An owner takes its keys back by overwriting the list with
None. `shoal.spare` is written with each list, so that they need not be searched for every time.

When no spare key is left, the last resort is to drop results that nobody has read: see `make_way`.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Literal
from weakref import WeakKeyDictionary

from shoal.errors import BoardFull

if TYPE_CHECKING:
    from shoal.board._base import Board, Transaction

SPARE_ = "shoal.spare."
CHANGED = "shoal.spare"
MOST_AT_ONCE = 256
READ_TOGETHER = 512

Lacking = Literal["keys", "memory", "tmpfs"]


@dataclass(slots=True)
class _Listing:
    version: int = 0  # of CHANGED, when the lists were last searched for
    lists: list[str] = field(default_factory=list)  # the oldest is last


class _ThisThread(threading.local):
    is_freeing = False  # It is deleting spare keys.
    keeps_unread = False


_listings: "WeakKeyDictionary[Board, _Listing]" = WeakKeyDictionary()
_this_thread = _ThisThread()


def offer(tx: "Transaction", list_key: str, keys: Sequence[str], ttl: float | None) -> None:
    """Let `keys` be deleted when room is needed. `list_key` begins with SPARE_."""
    tx.set(list_key, keys, ttl)
    tx.set(CHANGED, None)


def make_way(board: "Board", lacking: Lacking, size: int = 0) -> bool:
    """Free some room for a write of `size` bytes that found none. False if nothing gives way."""
    if free_spare(board):
        return True
    if _this_thread.is_freeing or _this_thread.keeps_unread:
        return False
    if not board.keys("shoal.tasks.*.head"):
        return False
    # Unread results must give way even to a process that has never imported the task bus.
    from shoal.tasks import shortage

    with keeping_unread():
        if lacking == "keys":
            return shortage.give_up_keys(board)
        return shortage.give_up_memory(board, size, can_grow=lacking == "memory")


@contextmanager
def keeping_unread() -> Iterator[None]:
    """This thread's writes raise BoardFull rather than drop an unread result."""
    before, _this_thread.keeps_unread = _this_thread.keeps_unread, True
    try:
        yield
    finally:
        _this_thread.keeps_unread = before


def free_spare(board: "Board") -> bool:
    """Delete some spare keys. False if there are none."""
    if _this_thread.is_freeing:  # the deletion itself has found no room
        return False
    listing = _listings.setdefault(board, _Listing())
    if not listing.lists and (version := board.version(CHANGED)) != listing.version:
        listing.lists, listing.version = _search(board), version
    if not (lists := listing.lists):
        return False
    batch = lists[-min(MOST_AT_ONCE, len(lists) // 8 + 1) :]
    _this_thread.is_freeing = True
    try:
        # A transaction that reads an absent key may need room for it.
        board.transact(partial(_delete, list(board.get_many(batch))))
    except BoardFull:
        return False
    finally:
        _this_thread.is_freeing = False
    if lists[-len(batch) :] == batch:  # unless another thread has done the same
        del lists[-len(batch) :]
    return True


def _search(board: "Board") -> list[str]:
    keys, found = board.keys(SPARE_ + "*"), []
    for start in range(0, len(keys), READ_TOGETHER):
        entries = board.read_many(keys[start : start + READ_TOGETHER])
        found += [(entry.time, key) for key, entry in entries.items() if entry.value]
    return [key for _, key in sorted(found, reverse=True)]


def _delete(list_keys: list[str], tx: "Transaction") -> None:
    for list_key, keys in tx.get_many(list_keys).items():
        if keys:
            for key in (list_key, *keys):
                tx.delete(key)
