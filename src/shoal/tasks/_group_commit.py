"""Letting the submitters of journalled tasks share one sync, across threads and processes.

1. Post   A submitter adds its record to the history of `posted`, whose versions number the posts.
2. Lead   Whoever gets the `leader` key waits for the journal's lock, gives up that key, and only
          then collects the posts since the last receipt. It submits them as one update of the
          store, whose transaction also adds a receipt: the first and last post that it accepted.
3. Wait   The others know that the leader has yet to collect, and sleep until `synced` is written.
          That comes after the lock is given up, or those who wake would preempt its holder.

Left alone, busy submitters would split into two groups that take turns. So a leader first lingers
for those of the last group to post again. A lone submitter never waits.

The store commits a transaction only after its sync, so a receipt means that the tasks are on disk.
A post that the receipts pass over is never accepted later, and its submitter goes on alone.
Nothing rests on there being one leader, since a receipt is written only if no other covers its
posts. The key of a leader that is killed or paused lapses, and another takes over.
"""

import time
from collections.abc import Sequence
from itertools import dropwhile, starmap
from typing import TYPE_CHECKING

from shoal.board import Transaction
from shoal.errors import BoardFull
from shoal.tasks.keys import Keys
from shoal.tasks.record import TaskRecord
from shoal.tasks.store import Store

if TYPE_CHECKING:
    from shoal.tasks._submission import TaskSubmitter

POSTS_HELD = RECEIPTS_HELD = 64
LEAD_SECONDS = LOOK_AGAIN_SECONDS = 0.05
LINGER_SECONDS = 60e-6
STALE_SECONDS = 1.0  # the submitter of an older post may be long dead


class GroupCommit:
    """For a board in shared memory. On Redis, the round trips would cost more than the syncs."""

    def __init__(self, store: Store, submitter: "TaskSubmitter") -> None:
        self._store = store
        self._board = store.board
        self._keys = store.keys
        self._submitter = submitter

    def submit(self, record: TaskRecord, is_named: bool, max_tasks: int) -> bool:
        """False unless it is known to be accepted. Submit it alone then, under the same id."""
        board, keys = self._board, self._keys
        try:
            if not (earlier := board.get(keys.receipts)):
                self._prepare()
            post = board.set(keys.posted, [record.pack(), is_named, max_tasks])
            if earlier and earlier[1] >= post:  # it counts another board's posts, as in a copy
                return False
            first, _ = self._await_receipt(post)
        except BoardFull:
            return False
        if first <= post:
            return True
        return any(first <= post <= last for _, (first, last), _, _ in board.history(keys.receipts))

    def _prepare(self) -> None:
        board, keys = self._board, self._keys
        board.declare(keys.posted, history=POSTS_HELD)
        board.declare(keys.receipts, history=RECEIPTS_HELD)
        board.set_if_version(keys.receipts, [1, 0], 0)

    def _await_receipt(self, post: int) -> Sequence[int]:
        """The first receipt seen that reaches the post."""
        board, keys = self._board, self._keys
        while True:
            rounds = board.version(keys.synced)
            # There is none if the board has been cleared.
            receipt: Sequence[int] = board.get(keys.receipts) or (post + 1, post)
            if receipt[1] >= post:
                return receipt
            if board.set_if_version(keys.leader, None, 0, LEAD_SECONDS):
                self._lead(post)
                board.set(keys.synced, None)
                continue
            try:  # noqa: SIM105  # `suppress` is slow
                board.wait(keys.synced, rounds, LOOK_AGAIN_SECONDS)
            except TimeoutError:
                pass

    def _linger(self) -> None:
        """Give the last group time to post again, for as long as posts keep coming."""
        board, keys = self._board, self._keys
        seen, expected = 0, board.get(keys.expected, 0)
        while seen < (posted := board.version(keys.posted)) < expected:
            seen = posted
            time.sleep(LINGER_SECONDS)

    def _lead(self, own: int) -> None:
        board, keys, submitter = self._board, self._keys, self._submitter
        records: list[TaskRecord] = []
        first, last, limit, has_names = own + 1, own, 0, False

        def collect() -> Sequence[TaskRecord]:
            nonlocal records, first, last, limit, has_names
            self._linger()
            board.delete(keys.leader)
            posts = board.history(keys.posted, board[keys.receipts][1])
            last = posts[-1].version if posts else own
            stale = time.time() - STALE_SECONDS
            if posts := list(dropwhile(lambda each: each.time < stale, posts)):
                packed, named, limits = zip(*[each.value for each in posts], strict=True)
                limit, has_names = min(limits), any(named)
                records = submitter.would_open([*starmap(TaskRecord, packed)], limit)
            first = last + 1 - len(posts)
            return records

        def admit(tx: Transaction) -> Sequence[TaskRecord]:
            if not (_add_receipt(tx, keys, first, last) and records):
                return ()
            if len(records) > 1:
                tx.set(keys.expected, board.version(keys.posted) + len(records), LEAD_SECONDS)
            if has_names:  # a task that is not durable may have taken one, with no lock
                return submitter.open_new(tx, records, limit)
            submitter.open(tx, records, limit)
            return records

        try:
            self._store.commit_journalled(admit, expect=collect)
        except Exception:  # which need not be every task's: one may have had a lower limit
            board.delete(keys.leader)
            board.transact(lambda tx: _add_receipt(tx, keys, last + 1, last))


def _add_receipt(tx: Transaction, keys: Keys, first: int, last: int) -> bool:
    """False if some of those posts have been dealt with. `first` is past `last` to accept none."""
    run_start, run_end = tx.get(keys.receipts, (1, 0))
    if run_end >= min(first, last):
        return False
    # Joined to the last one if it can be, so that a submitter who wakes late still finds its own.
    tx.set(keys.receipts, [run_start if first == run_end + 1 else first, last])
    return True
