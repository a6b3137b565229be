"""The files that carry tasks over a reboot.

    PATH        a SQLite database
    PATH-log    the writes that the database does not have yet: see `_redo_log`
    PATH-read   a line for each result that has been read since; never synced, and never locked
    PATH.lock   locked for every other use; it holds the log's salt, and where its frames end

A checkpoint moves the log and the lines into the database, in one transaction that also changes the
salt. There is one before any query of tasks, when the log is full, and on connecting. The lock file
is blanked while the log is being changed, so a process that is killed then causes one too. Even
with nothing to move it commits a new salt, since a killed process may have left the last unsynced.

The lock keeps the journal and the board in one order. SQLite needs it as well, since before 3.51.3
it can corrupt a WAL under concurrent writes and checkpoints.
"""

import fcntl
import json
import os
import sqlite3
import struct
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from shoal import storage
from shoal.board import decode, encode
from shoal.tasks._redo_log import FULL_SIZE, LARGEST_DATA, RedoLog, frames_in
from shoal.tasks.record import TaskRecord

_TABLES = """
CREATE TABLE owners (bus TEXT PRIMARY KEY, epoch TEXT NOT NULL);
CREATE TABLE memos (bus TEXT, key TEXT, value BLOB NOT NULL, PRIMARY KEY (bus, key));
CREATE TABLE tasks (
    bus TEXT, id TEXT, expires REAL, ticket BLOB NOT NULL, blob BLOB, PRIMARY KEY (bus, id));
CREATE INDEX tasks_by_expiry ON tasks (bus, expires) WHERE expires IS NOT NULL
"""  # The column `ticket` holds an encoded TaskRecord.
_LONGER_RECORDS = "SELECT 1"  # The shorter ones are read as they are.
_LOG_AND_READS = """
CREATE TABLE log (id INTEGER PRIMARY KEY, salt BLOB NOT NULL);
ALTER TABLE tasks ADD COLUMN is_read INTEGER NOT NULL DEFAULT 0
"""
_SCHEMA = storage.Schema(
    "the journal",
    migrations=(_TABLES, _LONGER_RECORDS, _LOG_AND_READS),
    pragmas="PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;",
    application_id=int.from_bytes(b"ShoJ"),
)
# It takes a row, and then whether to keep the blob that is stored if the row has none.
_PUT = """INSERT INTO tasks VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT (bus, id) DO UPDATE SET
    expires = ?3, ticket = ?4, blob = coalesce(?5, CASE WHEN ?7 THEN blob END), is_read = ?6"""
_GET = "SELECT *, 0 FROM tasks WHERE bus = ? AND id = ?"
_DELETE = "DELETE FROM tasks WHERE bus = ? AND id = ?"
_MARK_READ = "UPDATE tasks SET is_read = 1 WHERE bus = ? AND id = ? AND expires = ?"

_POSITION = struct.Struct("<8sQ")
_BLANK = bytes(_POSITION.size)

Undo = Callable[[], None]


class Journal:
    """One bus's part of a journal. Call its methods inside `with journal.locked()`."""

    def __init__(self, path: Path, bus: str) -> None:
        self.path = path
        self._bus = bus
        self._lock_path, self._paths = f"{path}.lock", (str(path), f"{path}-log")
        self._lock = -1
        self._position = _BLANK  # what the lock file holds
        self._files: tuple[sqlite3.Connection, RedoLog] | None = None
        self._inodes: list[int] | None = None  # of those
        self._owner: tuple[bytes, str | None] = b"", None  # and the salt that it was read under

    @contextmanager
    def locked(self) -> Iterator[None]:
        with _no_fork:  # a child that shared the lock would keep it if this process were killed
            self._lock = lock = os.open(self._lock_path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
                position = os.read(lock, _POSITION.size)
                self._position = position if len(position) == _POSITION.size else _BLANK
                if self._inodes != self._find_inodes():  # it was set aside, or removed
                    self.close()
                yield
            except sqlite3.Error:
                with storage.translate_errors(self.path, _SCHEMA):
                    raise
            except OSError as error:
                if error.errno is None:  # such as the board's TimeoutError
                    raise
                raise storage.StorageError(f"cannot use the journal {self.path}: {error}") from None
            finally:
                os.close(lock)

    def close(self) -> None:
        with _no_fork:
            files, self._files = self._files, None
            for file in files or ():
                file.close()

    def owner(self) -> str | None:
        """The epoch of the board that the journal was last reconciled with."""
        db, _, salt, _ = self._open()
        if self._owner[0] != salt:
            row = db.execute("SELECT epoch FROM owners WHERE bus = ?", (self._bus,)).fetchone()
            self._owner = salt, row[0] if row else None
        return self._owner[1]

    def set_owner(self, epoch: str) -> None:
        db, log, _, _ = self._open()
        self._checkpoint(db, log, (self._bus, epoch))

    def write(self, records: Iterable[TaskRecord]) -> Undo:
        """Store the tasks with one sync. Only the last write can be undone, under the same lock."""
        rows = [
            (
                self._bus,
                t.id,
                None if t.ended is None else t.ended + t.keep,
                encode(t.pack()),
                t.blob,
                t.disposable,
                t.spilled,
            )
            for t in records
        ]
        if sum([len(row[4]) for row in rows if row[4]]) > LARGEST_DATA:
            return self._write_through(rows)
        if len(data := encode(rows)) > LARGEST_DATA:
            return self._write_through(rows)
        db, log, salt, start = self._open()
        if start >= FULL_SIZE:
            salt, start = self._checkpoint(db, log), 0
        self._publish(_BLANK)
        end = log.write(salt, start, data)
        self._publish(_POSITION.pack(salt, end))
        return partial(self._erase, log, salt, start)

    def mark_read(self, record: TaskRecord) -> None:
        """This needs no lock, and may be lost: the result then comes back as unread."""
        line = json.dumps([self._bus, record.id, record.expires])
        with suppress(OSError), open(f"{self.path}-read", "ab", buffering=0) as file:
            file.write(f"\n{line}".encode())

    def unfinished(self) -> list[TaskRecord]:
        """In the order of submission, which no clock tells, nor a serial from an earlier boot."""
        return self._records("expires IS NULL ORDER BY rowid")

    def finished(self, now: float, is_read: bool, limit: int) -> list[TaskRecord]:
        """The newest first."""
        where = "expires > ? AND is_read = ? ORDER BY expires DESC LIMIT ?"
        return self._records(where, now, is_read, limit)

    def count_unread(self, now: float) -> int:
        return int(self._select("count(*)", "expires > ? AND NOT is_read", now)[0])

    def is_read(self, task_id: str) -> bool:
        return any(self._select("is_read", "id = ?", task_id))

    def find(self, task_id: str) -> list[TaskRecord]:
        return self._records("id = ?", task_id)

    def blob(self, task_id: str) -> bytes | None:
        blob: bytes | None = self._select("blob", "id = ?", task_id)[0]
        return blob

    def expired(self, now: float) -> list[str]:
        return self._select("id", "expires <= ?", now)

    def forget(self, task_ids: Iterable[str]) -> None:
        with self._caught_up() as db:
            db.executemany(_DELETE, ((self._bus, task_id) for task_id in task_ids))

    def memos(self) -> dict[str, Any]:
        rows = self._open()[0].execute("SELECT key, value FROM memos WHERE bus = ?", (self._bus,))
        return {key: decode(value) for key, value in rows}

    def remember(self, key: str, value: object) -> None:
        row = self._bus, key, encode(value)
        with self._open()[0] as db:
            db.execute("INSERT OR REPLACE INTO memos VALUES (?, ?, ?)", row)

    def _records(self, where: str, *values: object) -> list[TaskRecord]:
        return [TaskRecord(*decode(each)) for each in self._select("ticket", where, *values)]

    def _select(self, column: str, where: str, *values: object) -> list[Any]:
        query = f"SELECT {column} FROM tasks WHERE bus = ? AND {where}"
        return [value for (value,) in self._caught_up().execute(query, (self._bus, *values))]

    def _write_through(self, rows: list[Any]) -> Undo:
        """What is too large for the log goes straight to the database."""
        with self._caught_up() as db:
            before = {row[:2]: db.execute(_GET, row[:2]).fetchone() for row in rows}
            db.executemany(_PUT, rows)

        def undo() -> None:
            with db:
                for key, row in before.items():
                    db.execute(_PUT if row else _DELETE, row or key)

        return undo

    def _erase(self, log: RedoLog, salt: bytes, start: int) -> None:
        self._publish(_BLANK)
        log.erase(start)
        self._publish(_POSITION.pack(salt, start))

    def _caught_up(self) -> sqlite3.Connection:
        db, log, _, end = self._open()
        if end:
            self._checkpoint(db, log)
        return db

    def _open(self) -> tuple[sqlite3.Connection, RedoLog, bytes, int]:
        """The database, the log, its salt, and where its frames end."""
        if self._files is None:
            self._position = _BLANK  # the lock file is not synced, so a reboot may have set it back
            self._files = self._connect()
            self._inodes = self._find_inodes()
            _connected.add(self)
        if self._position == _BLANK:
            self._checkpoint(*self._files)
        salt, end = _POSITION.unpack(self._position)
        return *self._files, salt, end

    def _connect(self) -> tuple[sqlite3.Connection, RedoLog]:
        db = storage.connect(self.path, _SCHEMA, check_same_thread=False)
        try:
            if not _salt_of(db):
                _make_side_files(self.path)
            return db, RedoLog(_log_of(self.path))
        except BaseException:
            db.close()
            raise

    def _checkpoint(
        self, db: sqlite3.Connection, log: RedoLog, owner: tuple[str, str] | None = None
    ) -> bytes:
        """Returns the new salt. A new owner goes with one, so that every process notices."""
        _, end = _POSITION.unpack(self._position)
        frames = log.read(_salt_of(db), end)
        self._publish(_BLANK)
        with db:
            for frame in frames:
                db.executemany(_PUT, decode(frame))
            db.executemany(_MARK_READ, self._take_read_marks())
            if owner:
                db.execute("INSERT OR REPLACE INTO owners VALUES (?, ?)", owner)
            db.execute("INSERT OR REPLACE INTO log VALUES (1, randomblob(8))")
        self._publish(_POSITION.pack(salt := _salt_of(db), 0))
        return salt

    def _take_read_marks(self) -> list[tuple[str, str, float]]:
        marks = []
        with suppress(OSError), open(f"{self.path}-read", "r+b", buffering=0) as file:
            if lines := file.read():
                file.truncate(0)
            for line in lines.split(b"\n"):
                with suppress(ValueError, TypeError):  # a power cut may have torn it
                    bus, task_id, expires = json.loads(line)
                    marks.append((str(bus), str(task_id), float(expires)))
        return marks

    def _publish(self, position: bytes) -> None:
        self._position = _BLANK
        os.pwrite(self._lock, position, 0)
        self._position = position

    def _find_inodes(self) -> list[int] | None:
        try:
            return [os.stat(path).st_ino for path in self._paths]
        except FileNotFoundError:
            return None


def check_journal(path: Path) -> None:
    """Read the whole journal, if there is one, and raise DamagedFile if it is not sound.

    It needs no lock, and changes nothing.
    """
    storage.check(path)
    if not path.exists():
        return
    for tries_left in 2, 1, 0:  # a log that is being written may seem to have a gap
        try:
            return _check_log(path)
        except storage.DamagedFile:
            if not tries_left:
                raise


def _check_log(path: Path) -> None:
    with storage.translate_errors(path, _SCHEMA), closing(storage.connect_to_read(path)) as db:
        query = "SELECT * FROM pragma_application_id, pragma_user_version"
        has_log = db.execute(query).fetchone() == (_SCHEMA.application_id, len(_SCHEMA.migrations))
        salt = _salt_of(db) if has_log else b""
    if salt:
        log = _log_of(path)
        frames_in(log.read_bytes(), log, salt, 0)


def _log_of(path: Path) -> Path:
    log = Path(f"{path}-log")
    if not log.exists():
        raise storage.DamagedFile(
            f"{log} is missing: put it back, or make an empty one to go on without the journal's "
            "latest tasks and results"
        )
    return log


def _make_side_files(path: Path) -> None:
    """They take the database's mode and owner, as SQLite's own do, whoever comes first."""
    database = path.stat()
    for suffix in "-log", "-read", ".lock":
        side = os.open(f"{path}{suffix}", os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        with suppress(OSError):
            os.fchmod(side, database.st_mode & 0o777)
            os.fchown(side, database.st_uid, database.st_gid)
        os.close(side)
    storage.sync_directory(path.parent)
    for folder in path.parent.parents:  # any of which may be new too
        with suppress(OSError):
            storage.sync_directory(folder)


def _salt_of(db: sqlite3.Connection) -> bytes:
    """Empty, which matches no frame, until the first checkpoint."""
    row = db.execute("SELECT salt FROM log").fetchone()
    return bytes(row[0]) if row else b""


# A connection must not cross a fork: the child would believe that it held the parent's file locks.
_no_fork = threading.RLock()
_connected: weakref.WeakSet[Journal] = weakref.WeakSet()


def _before_fork() -> None:
    _no_fork.acquire()
    for journal in _connected:
        journal.close()


os.register_at_fork(
    before=_before_fork, after_in_parent=_no_fork.release, after_in_child=_no_fork.release
)
