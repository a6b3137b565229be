"""Putting tasks back on the board from the journal, as after a reboot."""

import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import starmap
from pathlib import Path

from shoal import storage
from shoal.board import Transaction
from shoal.errors import ShoalError
from shoal.tasks._alerts import alert
from shoal.tasks._journal import Journal
from shoal.tasks._retention import is_held, retain
from shoal.tasks._submission import TaskSubmitter, unseen
from shoal.tasks.keys import FORMAT, slug
from shoal.tasks.record import TaskRecord
from shoal.tasks.store import Store

RESTORED_TOGETHER = 64


def restore(store: Store, submitter: TaskSubmitter, path: Path) -> None:
    """Make `path` the bus's journal, and put on the board whatever only the journal has.

    The board names its journal only once the finished tasks are back. So if this is cut short,
    the next call does it again, and no id is taken for new in the meantime.
    """
    board, keys = store.board, store.keys
    present = store.journal_path
    if present not in (None, path) and present.exists() and board.keys(keys.open_ + "*"):
        raise ShoalError(
            f'the bus "{store.name}" has unfinished tasks in the journal {present}: '
            f"let them finish before changing to {path}"
        )

    def reopen(records: list[TaskRecord], tx: Transaction) -> None:
        submitter.open(tx, unseen(tx, keys, records), None)

    path.parent.mkdir(parents=True, exist_ok=True)
    journal = Journal(path, store.name)
    try:
        with journal.locked():
            if present == path and journal.owner() is None:  # removed, or not fully replaced
                _refill(store, journal)
            unfinished = journal.unfinished()
            for record in unfinished:
                if record.gather and not _children_survive(store, journal, record):
                    record.discard_gather()
            if present != path or journal.owner() != board.epoch:
                _adopt(store, journal, unfinished)
            for records in _missing(store, journal, unfinished):
                store.transact(partial(reopen, records))
    finally:
        journal.close()


def replace_journal(store: Store, path: Path) -> Path:
    """Set a damaged journal aside, and start a new one with the board's unfinished tasks.

    Returns the old file's new name. Other processes notice the new file when they next lock it.
    """
    with closing(Journal(path, store.name)) as journal, journal.locked():
        aside = storage.set_aside(path)
        store.board.delete(store.keys.damaged)
        _refill(store, journal)
    return aside


def _refill(store: Store, journal: Journal) -> None:
    """Write the board's unfinished tasks to a journal that has taken the place of their own."""
    board, keys = store.board, store.keys
    unfinished = board.get_many(board.keys(keys.open_ + "*")).values()
    journal.write(
        replace(record, blob=board.get(keys.blob_ + slug(record.id)))
        for record in sorted(starmap(TaskRecord, unfinished), key=lambda t: t.serial)
        if record.durable
    )


def _adopt(store: Store, journal: Journal, unfinished: list[TaskRecord]) -> None:
    """Make the journal this board's, and restore its memos and finished tasks."""
    board, keys = store.board, store.keys
    if getattr(board, "removed", False):
        raise ShoalError(f'board "{board.name}" has been removed: open it again')
    journal.set_owner(board.epoch)
    for key, value in journal.memos().items():
        board.set_if_version(key, value, 0)
    now = time.time()
    needed = {parent for record in unfinished for parent in record.after or ()}

    def put_back(records: list[TaskRecord], is_read: bool, tx: Transaction) -> None:
        for record in unseen(tx, keys, records):
            held = record.id in needed or is_held(tx, keys, slug(record.id))
            retain(tx, keys, record, held, now, is_read)

    def put_back_newest(records: list[TaskRecord], is_read: bool) -> int:
        """Returns how many did not fit. One that has been read takes a second key."""
        left_out = 0
        for some in _missing(store, journal, records):
            size = sum(len(t.blob or b"") + len(t.result or b"") for t in some)
            if store.evictor.has_room(len(some) * (1 + is_read), size):
                store.transact(partial(put_back, some, is_read))
            else:
                left_out += len(some)
        return left_out

    for is_read in False, True:
        ended = (t for parent in needed for t in journal.find(parent) if t.ended is not None)
        parents = [t for t in ended if journal.is_read(t.id) == is_read]
        for records in _missing(store, journal, parents):
            store.transact(partial(put_back, records, is_read))
    max_keys = board.stats(keys=False)["max_keys"]
    unread = journal.finished(now, False, max_keys)
    left_out = journal.count_unread(now) - len(unread) + put_back_newest(unread, False)
    put_back_newest(journal.finished(now, True, (max_keys - len(unread)) // 2), True)
    if left_out:
        message = f"{left_out:,} unread results in {journal.path} do not fit on the board"
        alert(board, keys, "dropped", message)

    def name_journal(tx: Transaction) -> None:
        tx.set(keys.head, [FORMAT, str(journal.path), tx.get(keys.head)[2]])

    store.transact(name_journal)


def _children_survive(store: Store, journal: Journal, record: TaskRecord) -> bool:
    """A reboot takes those that were not durable."""
    others = [TaskRecord(child, "") for child in record.children if not journal.find(child)]
    return not unseen(store.board, store.keys, others)


def _missing(
    store: Store, journal: Journal, records: list[TaskRecord]
) -> Iterator[list[TaskRecord]]:
    """The records that the board lacks, with their blobs, a few at a time."""
    for start in range(0, len(records), RESTORED_TOGETHER):
        missing = unseen(store.board, store.keys, records[start : start + RESTORED_TOGETHER])
        if small := [record for record in missing if not record.spilled]:
            yield small
        for record in missing:
            if record.spilled:
                yield [replace(record, blob=journal.blob(record.id))]
