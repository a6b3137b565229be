"""Dropping unread results for a write, by any process, that finds no key or no memory free.

shoal.board.spare calls this as its last resort. A share of each is left to the newest results, so
that a program that writes without end cannot take them all.
"""

import re
import time
from collections import Counter
from contextlib import suppress
from weakref import WeakKeyDictionary, proxy

from shoal.board import Board
from shoal.errors import BoardFull
from shoal.tasks._eviction import HEADROOM_BYTES, HEADROOM_BYTES_SHARE, LOOK_EVERY, Evictor
from shoal.tasks.keys import LONGEST_NAME, Keys

KEPT_KEYS_SHARE = 1 / 8
FEWEST_KEYS = 16  # that are freed at once, so that the alert has some too
PIECES_SHARE = 1 / 16
RESCAN_SECONDS = 1.0

_DONE_KEY = re.compile(rf"shoal\.tasks\.([\w-]{{1,{LONGEST_NAME}}})\.done\.", re.ASCII)

# Evictors that have listed what may go, since one scan serves many writes.
_for_keys: WeakKeyDictionary[Board, Evictor] = WeakKeyDictionary()
_for_memory: WeakKeyDictionary[Board, tuple[float, list[Evictor]]] = WeakKeyDictionary()


def give_up_keys(board: Board) -> bool:
    """False if no result may go."""
    with suppress(BoardFull):
        max_keys = board.stats(keys=False)["max_keys"]
        count = max(int(max_keys * LOOK_EVERY), FEWEST_KEYS)
        if (evictor := _for_keys.get(board)) and evictor.drop_listed(count, 0):
            return True
        finished = _finished_by_bus(board)
        excess = finished.total() - int(max_keys * KEPT_KEYS_SHARE)
        for bus, _ in finished.most_common() if excess > 0 else ():
            evictor = _for_keys[board] = Evictor(proxy(board), Keys(bus))
            evictor.list_oldest(excess)
            if evictor.drop_listed(count, 0):
                return True
    return False


def give_up_memory(board: Board, size: int, can_grow: bool) -> bool:
    """Drop some results for a write of `size` bytes. False if all that may go would be too few.

    A board that cannot grow, as /dev/shm is full, has only the pages that it has already taken.
    """
    memory = board.stats(keys=False)["memory"]
    free = memory["free"] - (0 if can_grow else memory["size"] - memory["reserved"])
    if free > 2 * size + memory["size"] * PIECES_SHARE:
        return False  # Other keys cut it into pieces, so dropping more is unlikely to help.
    overdrawn = max(memory["used"] - memory["size"], 0)  # as a Redis server can be
    missing = max(size - max(free, 0) + overdrawn, 1)
    step = max(missing, int(memory["size"] * LOOK_EVERY))

    def drop(evictors: list[Evictor]) -> bool:
        if sum(each.listed_bytes for each in evictors) < missing:
            return False
        largest_first = sorted(evictors, key=lambda each: -each.listed_bytes)
        return any(each.drop_listed(0, step) for each in largest_first)

    with suppress(BoardFull):
        scanned_at, evictors = _for_memory.get(board, (0.0, []))
        if time.monotonic() < scanned_at + RESCAN_SECONDS and drop(evictors):
            return True
        evictors = [Evictor(proxy(board), Keys(bus)) for bus in _finished_by_bus(board)]
        kept = min(HEADROOM_BYTES, int(memory["size"] * HEADROOM_BYTES_SHARE))
        for evictor in evictors:
            evictor.list_all_but_newest(kept // len(evictors))
        _for_memory[board] = time.monotonic(), evictors
        return drop(evictors)
    return False


def _finished_by_bus(board: Board) -> Counter[str]:
    matches = map(_DONE_KEY.match, board.keys("shoal.tasks.*.done.*"))
    return Counter(match[1] for match in matches if match)
