"""Files that outlive a reboot: how to open a SQLite database, and how to replace a whole file."""

import errno
import os
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from shoal.errors import ShoalError


class StorageError(ShoalError):
    """A database cannot be used. Unless a subclass says why, it may pass, as a full disk does."""


class DamagedFile(StorageError):
    """The file is corrupt, or is not this kind of database. It is left as it is."""


class NewerFormat(StorageError):
    """A later release wrote the file. It is left as it is."""


class Schema(NamedTuple):
    """One kind of SQLite file. Its format number is the number of its migrations."""

    name: str  # for messages, such as "the journal"
    migrations: tuple[str, ...]  # item N takes format N to N + 1; ";" separates its statements
    pragmas: str = ""  # run on each connection
    application_id: int = 0  # if set, a database that lacks it is refused
    remedy: str = "move it away, and a new one is made"  # for a damaged file


def connect(path: Path, schema: Schema, *, mode: str = "rwc", **options: Any) -> sqlite3.Connection:
    """Open the file and migrate it. `mode` is that of SQLite's URIs; `options` go to sqlite3."""
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    with translate_errors(path, schema):
        db: sqlite3.Connection = sqlite3.connect(uri, uri=True, **options)
        try:
            found = _checked_format(db, path, schema)
            db.executescript(schema.pragmas)
            if found < len(schema.migrations):
                _migrate(db, path, schema)
        except BaseException:
            db.close()
            raise
    return db


def connect_to_read(path: Path) -> sqlite3.Connection:
    """Open the file as it is, whatever its format."""
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)


@contextmanager
def transaction(path: Path, schema: Schema, **options: Any) -> Iterator[sqlite3.Connection]:
    """Connect, commit what the block writes unless it raises, and close."""
    with translate_errors(path, schema), closing(connect(path, schema, **options)) as db, db:
        yield db


@contextmanager
def translate_errors(path: Path, schema: Schema) -> Iterator[None]:
    """Turn SQLite's errors into a StorageError that names the file."""
    try:
        yield
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise DamagedFile(f"{path} is damaged ({error}): {schema.remedy}") from None
        raise StorageError(f"cannot use {schema.name} {path}: {error}") from None


def check(path: Path) -> None:
    """Read every page of a database, if there is one, and raise DamagedFile if it is not sound."""
    if path.exists():
        schema = Schema("the database", ())
        with translate_errors(path, schema), closing(connect_to_read(path)) as db:
            (verdict,) = db.execute("PRAGMA quick_check(1)").fetchone()
        if verdict != "ok":
            raise DamagedFile(f"{path} is damaged ({verdict.splitlines()[-1]}): {schema.remedy}")


def set_aside(path: Path) -> Path:
    """Rename a damaged file to NAME.damaged, or NAME.damaged.2 and so on, and return that.

    The side files of SQLite and of the journal go with it, and so stay with their database.
    """
    names = (f"{path.name}.damaged{f'.{n}' if n > 1 else ''}" for n in count(1))
    aside = next(each for each in map(path.with_name, names) if not each.exists())
    for suffix in "-wal", "-shm", "-journal", "-log", "-read", "":
        with suppress(FileNotFoundError):
            os.rename(f"{path}{suffix}", f"{aside}{suffix}")
    return aside


def _checked_format(db: sqlite3.Connection, path: Path, schema: Schema) -> int:
    if schema.application_id and db.execute("SELECT 1 FROM sqlite_master").fetchone():
        (application_id,) = db.execute("PRAGMA application_id").fetchone()
        if application_id != schema.application_id:
            raise DamagedFile(f"{path} is some other database: give {schema.name} its own file")
    found: int = db.execute("PRAGMA user_version").fetchone()[0]
    if found > len(schema.migrations):
        raise NewerFormat(
            f"{path} was written by a newer Shoal: upgrade to use it "
            f"({path.name} has format {found}, and this Shoal reads up to {len(schema.migrations)})"
        )
    return found


def _migrate(db: sqlite3.Connection, path: Path, schema: Schema) -> None:
    with db:
        db.execute("BEGIN IMMEDIATE")
        # Read again under the write lock, since another process may have migrated meanwhile.
        for migration in schema.migrations[_checked_format(db, path, schema) :]:
            for statement in migration.split(";"):
                db.execute(statement)
        db.execute(f"PRAGMA application_id = {schema.application_id}")
        db.execute(f"PRAGMA user_version = {len(schema.migrations)}")


@contextmanager
def atomic_write(path: Path, *, overwrite: bool = True) -> Iterator[BinaryIO]:
    """A new file, of mode 0600, that takes the name `path` when the block ends without error.

    A reader, even after a power cut, finds the old file or all of the new one. Without
    `overwrite`, an existing file stays and FileExistsError is raised.
    """
    try:
        fd, partial = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    try:
        with open(fd, "wb") as file:
            yield file
            file.flush()
            os.fsync(fd)
        (os.replace if overwrite else os.link)(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
    sync_directory(path.parent)


def sync_directory(path: Path) -> None:
    """Make the names in it outlive a power cut."""
    directory = os.open(path, os.O_RDONLY)
    try:
        os.fsync(directory)
    except OSError as error:
        if error.errno != errno.EINVAL:  # which says that the file system has no such call
            raise
    finally:
        os.close(directory)
