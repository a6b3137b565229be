"""Committing an update to the board, and first to the journal if it touches a durable task.

An update is a function of a transaction that returns the records that it wrote. It commits only if
the journal already holds the new states of the durable ones. Otherwise it is abandoned, and under
the journal's lock those records are journalled and it is run again, until the two agree. So the
board never shows an ending that a power cut could take back. A process killed in between leaves
the journal ahead: a task that was never acknowledged is then run after all, and an ending that
nobody saw is replaced by the next.
"""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from shoal.board import Blackboard, Board, Transaction
from shoal.errors import BoardFull, BusFull, ShoalError
from shoal.storage import DamagedFile
from shoal.tasks._eviction import Evictor
from shoal.tasks._journal import Journal
from shoal.tasks._retention import FinishedTasks
from shoal.tasks.keys import ALERTS_HELD, ATTEMPTS_HELD, FORMAT, Keys
from shoal.tasks.record import TaskRecord
from shoal.tasks.task import Fenced, UnknownTask
from shoal.throttle import LogThrottle

# What a long-lived process outlasts: a full board or disk, a paused peer, a server that is away.
TRANSIENT_ERRORS = ShoalError, OSError
RETRY_SECONDS = 1.0  # after one of those
LOG_AGAIN_SECONDS = 60.0
PRUNE_EVERY_SECONDS = 60.0
BOARD_BYTES_AN_ATTEMPT = 16 << 10  # so that on a small board their history leaves room to finish

T = TypeVar("T")
Update = Callable[[Transaction], Sequence[TaskRecord]]
Fence = tuple[str, int] | dict[str, int]  # a key and its version, or several

log = logging.getLogger("shoal.tasks")


class TransientErrorLog:
    """Logs an error that keeps coming back only once a minute."""

    def __init__(self, **extra: str) -> None:
        self._extra = extra
        self._throttle = LogThrottle(LOG_AGAIN_SECONDS)

    def cannot(self, doing: str, error: Exception) -> None:
        if self._throttle.allows(time.monotonic(), (doing, type(error).__name__)):
            log.error("cannot %s: %s", doing, error, extra=self._extra)


def has_compiled_path(board: Board) -> bool:
    """Whether to try the steps of cext/tasks first, which would bypass a subclass's methods."""
    return type(board) is Blackboard


def check_fence(tx: Transaction, fence: Fence) -> None:
    for key, version in fence.items() if isinstance(fence, dict) else [fence]:
        entry = tx.read(key)
        if entry is None or entry.version != version:
            raise Fenced(f'"{key}" is no longer at version {version}, so its holder may not write')


class _NotJournalled(Exception):
    def __init__(self, records: list[TaskRecord]) -> None:
        self.records = records


def _states(records: Sequence[TaskRecord]) -> list[tuple[str, str]]:
    return [(record.id, record.state) for record in records]


def _if_journalled(
    update: Update, journalled: list[tuple[str, str]], tx: Transaction
) -> Sequence[TaskRecord]:
    records = update(tx)
    durable = [record for record in records if record.durable]
    if _states(durable) != journalled:
        raise _NotJournalled(durable)
    return records


class Store:
    def __init__(self, board: Board, name: str) -> None:
        self.board = board
        self.name = name
        self.keys = Keys(name)
        self.evictor = Evictor(board, self.keys)
        self.results = FinishedTasks(self)
        self.is_compiled = has_compiled_path(board)
        self._journal: Journal | None = None
        self._prune_at = 0.0
        if (found := self.head()[0]) == 1:
            board.transact(self._upgrade)
        elif found != FORMAT:
            raise ShoalError(
                f'the bus "{name}" on board "{board.name}" has format {found}, and this Shoal '
                f"reads {FORMAT}: use the Shoal that made it"
            )

    def head(self) -> list[Any]:
        """[format, journal path, tasks ever opened]. A new or emptied board gets a new head."""
        board, keys = self.board, self.keys
        while (head := board.get(keys.head)) is None:
            held = min(ATTEMPTS_HELD, self.evictor.size // BOARD_BYTES_AN_ATTEMPT + 1)
            board.declare(keys.attempts, history=held)
            board.declare(keys.alerts, history=ALERTS_HELD)
            # A history takes its room at its first write, which must not be a task's ending.
            board.set_if_version(keys.attempts, None, 0)
            board.set_if_version(keys.head, [FORMAT, None, 0], 0)
        return head  # type: ignore[no-any-return]

    @property
    def journal_path(self) -> Path | None:
        path = self.head()[1]
        return None if path is None else Path(path)

    def unknown(self, task_id: str) -> UnknownTask:
        return self.evictor.dropped.error_for(task_id)

    def transact(self, function: Callable[[Transaction], T]) -> T:
        """`board.transact`, dropping unread results for as long as that may make room."""
        while True:
            try:
                return self.board.transact(function)
            except BoardFull as error:
                if isinstance(error, BusFull) or not self.evictor.evict_some():
                    raise

    def transact_ending(self, function: Callable[[Transaction], T]) -> T:
        """`transact`, for a step that ends a task or an attempt, and so may use the reserve."""
        try:
            return self.board.transact(function)
        except BoardFull:
            return self.evictor.reserve.spend(partial(self.transact, function))

    def commit(
        self, update: Update, *, long: bool = False, ending: bool = False
    ) -> Sequence[TaskRecord]:
        """A `long` update locks other submitters out, or it would conflict with them every time."""
        transact = self.transact_ending if ending else self.transact
        if long:
            transact = self._transact_exclusively
        with suppress(_NotJournalled):
            return transact(partial(_if_journalled, update, []))
        return self.commit_journalled(update, transact)

    def commit_journalled(
        self,
        update: Update,
        transact: Callable[[Update], Sequence[TaskRecord]] | None = None,
        expect: Callable[[], Sequence[TaskRecord]] = tuple,
    ) -> Sequence[TaskRecord]:
        """`commit`, for an update that is known to need the journal.

        `expect` is called under the lock. If it foretells the durable records, that saves a run.
        """
        transact = transact or self.transact
        with self.journal() as journal:
            self._prune(journal)
            records = expect()
            while True:
                undo = journal.write(records) if records else lambda: None
                try:
                    return transact(partial(_if_journalled, update, _states(records)))
                except _NotJournalled as attempt:
                    undo()
                    records = attempt.records
                except Exception:  # but not Ctrl-C, which may have come after the commit
                    undo()
                    raise

    def journal_read(self, record: TaskRecord) -> None:
        """Have a durable task's result count as read after a reboot too."""
        if self.head()[1] is not None:
            self._named_journal().mark_read(record)

    def remember(self, key: str) -> None:
        """Have a key's present value outlive a reboot, if there is a journal."""
        if self.journal_path is not None:
            with self.journal() as journal:
                journal.remember(key, self.board.get(key))

    @contextmanager
    def journal(self) -> Iterator[Journal]:
        """The bus's journal, locked."""
        journal = self._named_journal()
        try:
            with journal.locked():
                if journal.owner() not in (None, self.board.epoch):
                    raise ShoalError(
                        f'the journal {journal.path} has passed from board "{self.board.name}" to '
                        "a newer board: open the board again, or give each board its own journal"
                    )
                yield journal
        except DamagedFile as error:
            with suppress(BoardFull, TimeoutError):
                self.board.set(self.keys.damaged, str(error))  # for a daemon, which replaces it
            raise

    def _upgrade(self, tx: Transaction) -> None:
        tx.set(self.keys.head, [FORMAT, *tx.get(self.keys.head)[1:]])
        tx.set(self.keys.holds, None)  # it may have pins

    def _named_journal(self) -> Journal:
        path = self.head()[1]
        assert path is not None, "only a bus with a journal has durable tasks"
        if self._journal is None or str(self._journal.path) != path:
            self._journal = Journal(Path(path), self.name)
        return self._journal

    def _transact_exclusively(self, function: Callable[[Transaction], T]) -> T:
        with self.board.write_lock(self.keys.head):
            return self.transact(function)

    def _prune(self, journal: Journal) -> None:
        if time.monotonic() >= self._prune_at:
            self._prune_at = time.monotonic() + PRUNE_EVERY_SECONDS
            expired = journal.expired(time.time())
            journal.forget(each for each in expired if self.keys.done(each) not in self.board)
