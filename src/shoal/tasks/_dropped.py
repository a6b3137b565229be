"""Remembering which results were dropped unread, in bounded room.

The bus's `dropped` key counts them. The nth has the 8-byte hash of its slug in page n // PAGE_NAMES
of a ring of keys, which holds about twice as many as the board has keys.
"""

from shoal.board import Board, Transaction
from shoal.tasks._core import fingerprints
from shoal.tasks.keys import Keys, slug
from shoal.tasks.task import ResultDropped, UnknownTask

NAME_BYTES = 8
PAGE_NAMES = 512
FEWEST_PAGES, MOST_PAGES = 2, 256

Latest = tuple[int, bytes | None]  # the count, and the hashes so far in its page


class DroppedResults:
    def __init__(self, board: Board, keys: Keys, max_keys: int) -> None:
        self._board = board
        self._keys = keys
        self._pages = min(max(2 * max_keys // PAGE_NAMES, FEWEST_PAGES), MOST_PAGES)

    def latest(self, tx: Transaction, count_only: bool) -> Latest:
        """What `add` needs to have read. To only count results takes no room."""
        count: int = tx.get(self._keys.dropped, 0)
        if count_only:
            return count, None
        page, filled = divmod(count, PAGE_NAMES)
        return count, tx.get(self._page_key(page), b"")[: filled * NAME_BYTES] if filled else b""

    def add(self, tx: Transaction, latest: Latest, names: list[str]) -> int:
        """Returns how many were ever dropped."""
        count, hashes = latest
        total = count + len(names)
        tx.set(self._keys.dropped, total)
        while names and hashes is not None:
            page, filled = divmod(count, PAGE_NAMES)
            room = PAGE_NAMES - filled
            tx.set(self._page_key(page), hashes + fingerprints(names[:room]))
            names, count, hashes = names[room:], count + room, b""
        return total

    def error_for(self, task_id: str) -> UnknownTask:
        """Why the board does not have a task, as far as that is known."""
        if count := self._board.get(self._keys.dropped, 0):
            pages = map(self._page_key, range(min(count // PAGE_NAMES + 1, self._pages)))
            wanted = fingerprints([slug(task_id)])
            if any(wanted in page for page in self._board.get_many(list(pages)).values()):
                return ResultDropped(task_id)
        return UnknownTask(task_id, count)

    def _page_key(self, page: int) -> str:
        return f"{self._keys.dropped}.{page % self._pages}"
