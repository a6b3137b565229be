"""Dropping unread results for a write, by any process, that finds no key free.

shoal.board.spare calls this as its last resort. An eighth of the board's keys are left to the
newest results, so that a program that makes keys without end cannot take them all.
"""

import re
from collections import Counter
from contextlib import suppress
from weakref import WeakKeyDictionary, proxy

from shoal.board import Board
from shoal.errors import BoardFull
from shoal.tasks._eviction import Evictor
from shoal.tasks.keys import LONGEST_NAME, Keys

KEPT_SHARE = 1 / 8

_DONE_KEY = re.compile(rf"shoal\.tasks\.([\w-]{{1,{LONGEST_NAME}}})\.done\.", re.ASCII)
_evictors: WeakKeyDictionary[Board, Evictor] = WeakKeyDictionary()  # one scan serves many writes


def give_up_keys(board: Board) -> bool:
    """False if no result may go."""
    with suppress(BoardFull):
        if (evictor := _evictors.get(board)) and evictor.drop_listed():
            return True
        matches = map(_DONE_KEY.match, board.keys("shoal.tasks.*.done.*"))
        finished = Counter(match[1] for match in matches if match)
        excess = finished.total() - int(board.stats(keys=False)["max_keys"] * KEPT_SHARE)
        for bus, _ in finished.most_common() if excess > 0 else ():
            evictor = _evictors[board] = Evictor(proxy(board), Keys(bus))
            evictor.list_oldest(excess)
            if evictor.drop_listed():
                return True
    return False
