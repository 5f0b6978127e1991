"""The SQLite database of replies: its file, its format and its transactions."""

import fcntl
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from mlxglm.errors import DamageError, DownloadError, MlxglmError, StoreError
from mlxglm.system.files import opened, require_volume

FORMAT = 1
BUSY_SECONDS = 5  # to wait for another process's write

# Large columns come last, so that reading the others does not walk through them.
_SCHEMA = f"""
BEGIN;
CREATE TABLE conversations (
    id TEXT PRIMARY KEY,
    user TEXT NOT NULL,
    revision INTEGER NOT NULL,
    updated_at REAL NOT NULL,
    title TEXT NOT NULL,
    turns INTEGER NOT NULL,
    is_unread INTEGER NOT NULL,
    document TEXT NOT NULL
);
-- It has all that a list needs, since the table's rows lie a document apart.
CREATE INDEX conversations_by_age ON conversations (updated_at, user, id, title, turns, is_unread);
CREATE TABLE generations (
    key INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    conversation TEXT REFERENCES conversations ON DELETE CASCADE DEFERRABLE INITIALLY DEFERRED,
    process TEXT NOT NULL,
    fingerprint TEXT NOT NULL,
    background INTEGER NOT NULL,
    attempts INTEGER NOT NULL,
    prompt_tokens INTEGER NOT NULL,
    progress TEXT,
    ending TEXT
);
CREATE INDEX generations_by_conversation ON generations (conversation);
CREATE INDEX generations_unfinished ON generations (key) WHERE ending IS NULL;
CREATE TABLE requests (generation INTEGER PRIMARY KEY REFERENCES generations ON DELETE CASCADE, request TEXT NOT NULL);
CREATE TABLE steps (
    generation INTEGER NOT NULL REFERENCES generations ON DELETE CASCADE,
    position INTEGER NOT NULL,
    step TEXT NOT NULL,
    PRIMARY KEY (generation, position)
) WITHOUT ROWID;
CREATE TABLE responses (
    id TEXT PRIMARY KEY REFERENCES generations (id) ON DELETE CASCADE DEFERRABLE INITIALLY DEFERRED,
    previous_id TEXT,
    created_at INTEGER NOT NULL,
    nbytes INTEGER NOT NULL,
    head TEXT NOT NULL
);
CREATE INDEX responses_by_previous ON responses (previous_id);
CREATE INDEX responses_by_age ON responses (created_at, nbytes);
CREATE TABLE items (
    response TEXT NOT NULL REFERENCES responses ON DELETE CASCADE,
    is_output INTEGER NOT NULL,
    position INTEGER NOT NULL,
    id TEXT UNIQUE,
    item TEXT NOT NULL,
    PRIMARY KEY (response, is_output, position)
);
CREATE TABLE notes (name TEXT PRIMARY KEY, value TEXT NOT NULL);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_PRAGMAS = """
PRAGMA foreign_keys = ON;
PRAGMA secure_delete = ON;
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
PRAGMA journal_size_limit = 4194304;
"""
_NEEDS_VACUUM = "needs vacuum"


def database_path(data_folder: Path) -> Path:
    return data_folder / "replies" / "replies.sqlite"


class Database:
    """Thread-safe. The file is made at the first write, and until then it reads as empty.

    A file that cannot be used raises `StoreError` at each try. One that is moved or deleted meanwhile is let go of.
    """

    def __init__(self, path: Path | None, *, is_shared: bool = True) -> None:
        """None keeps it in memory. A shared file has a folder to itself, and other processes may use it too."""
        self.path = path
        self.folder = path.parent if path and is_shared else None
        self.lock = threading.RLock()  # held during a transaction
        self._memory = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self._memory.executescript(f"PRAGMA temp_store = MEMORY; PRAGMA auto_vacuum = FULL; {_PRAGMAS} {_SCHEMA}")
        self._file: sqlite3.Connection | None = None
        self._inode: int | None = None

    def reading(self) -> AbstractContextManager[sqlite3.Connection]:
        return self._transaction("DEFERRED", create=False)

    def writing(self, *, create: bool = True) -> AbstractContextManager[sqlite3.Connection]:
        """Inside another `writing`, it joins that transaction. Without `create`, only change rows that exist."""
        return self._transaction("IMMEDIATE", create=create)

    def note(self, name: str) -> str | None:
        with self.reading() as sql:
            row = sql.execute("SELECT value FROM notes WHERE name = ?", [name]).fetchone()
        return row and str(row[0])

    def set_note(self, name: str, value: str = "") -> None:
        with self.writing() as sql:
            sql.execute("INSERT OR REPLACE INTO notes VALUES (?, ?)", [name, value])

    def is_first_import(self, name: str) -> bool:
        """Notes that something from an earlier release is being imported. Call it in the transaction that does so."""
        with self.writing() as sql:
            return sql.execute("INSERT OR IGNORE INTO notes VALUES (?, '')", [f"imported {name}"]).rowcount > 0

    def note_deletion(self) -> None:
        """Call it in the transaction that deletes text at a user's wish."""
        self.set_note(_NEEDS_VACUUM)

    def delete(self, statement: str, *values: str) -> int:
        """Runs a DELETE that a user asked for, erases the text, and returns the number of rows."""
        with self.writing(create=False) as sql:
            if count := sql.execute(statement, values).rowcount:
                self.note_deletion()
        self.erase_deleted()
        return count

    def erase_deleted(self) -> bool:
        """Removes the copies of deleted text from the write-ahead log. Returns False if a reader still needs them."""
        with self._connected(create=False) as sql:
            ((is_busy, _, _),) = sql.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        return not is_busy

    def vacuum(self) -> bool:
        """Rewrites the file if text has been deleted. Returns False if it has to be tried again.

        Deleting zeroes a row, but not a copy that was left behind when SQLite moved the row to another page.
        """
        with self._connected(create=False) as sql:
            if self.note(_NEEDS_VACUUM) is not None:
                sql.execute("VACUUM")
                if not self.erase_deleted():
                    return False
                sql.execute("DELETE FROM notes WHERE name = ?", [_NEEDS_VACUUM])
                self.erase_deleted()
        return True

    def close(self) -> None:
        with self.lock:
            file, self._file = self._file, None
            if file:
                file.close()

    @contextmanager
    def _transaction(self, kind: str, *, create: bool) -> Iterator[sqlite3.Connection]:
        with self._connected(create=create) as sql:
            if sql.in_transaction:
                yield sql
                return
            sql.execute(f"BEGIN {kind}")
            with sql:  # It commits, or rolls back.
                yield sql

    @contextmanager
    def _connected(self, *, create: bool) -> Iterator[sqlite3.Connection]:
        with self.lock, explaining(self.path, self.folder):
            if self.path and not (self._file or self._memory).in_transaction:
                if (inode := _inode_of(self.path)) != self._inode:
                    self.close()
                if self._file is None and (create or inode is not None):
                    self._file = self._open(self.path)
                    self._inode = _inode_of(self.path)
            yield self._file or self._memory

    def _open(self, path: Path) -> sqlite3.Connection:
        with ExitStack() as setting_up, ExitStack() as on_error:
            if self.folder:
                make_private(self.folder)
                fcntl.flock(
                    setting_up.enter_context(opened(self.folder)), fcntl.LOCK_EX
                )  # One process sets up at a time.
            # Closing any descriptor of the file would drop SQLite's locks on it, so an existing one is not opened.
            with suppress(FileExistsError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
            sql = connect(path)
            on_error.callback(sql.close)
            sql.text_factory = lambda data: data.decode(errors="replace")  # A damaged byte must not fail a whole query.
            if (version := sql.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
                raise StoreError(
                    f"{path} has format {version}, from a newer mlxglm. It is left as it is. Upgrade mlxglm."
                )
            sql.executescript(_PRAGMAS)
            if not version:
                if sql.execute("SELECT 1 FROM sqlite_master").fetchall():
                    raise ValueError("it is another program's database")
                mode = "WAL" if self.folder else "DELETE"  # A batch may be on a network volume, where WAL fails.
                sql.executescript(f"PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = {mode}; {_SCHEMA}")
            on_error.pop_all()
        return sql


def connect(path: Path) -> sqlite3.Connection:
    """Opens a file that exists."""
    uri = f"{path.absolute().as_uri()}?mode=rw"
    return sqlite3.connect(uri, BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True)


def make_private(folder: Path) -> None:
    """Creates the folder if need be, and closes it to other users, to whom a copy may have opened it."""
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    if (mode := folder.stat().st_mode) & 0o077:
        folder.chmod(mode & 0o700)


@contextmanager
def explaining(path: Path | None, folder: Path | None) -> Iterator[None]:
    """Turns the faults of the disk and of SQLite, and a row that does not parse, into a `StoreError`."""
    try:
        yield
    except DownloadError as error:  # from `require_volume`
        raise StoreError(str(error)) from None
    except MlxglmError:
        raise
    except (sqlite3.Error, OSError, ValueError, LookupError) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        fault = f"Cannot use {path or 'the replies in memory'}: {cause}."
        if getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
            raise StoreError(f"{fault} Another program is writing to it. Wait for that, or stop it.") from None
        if isinstance(error, OSError | sqlite3.OperationalError):
            raise StoreError(f"{fault} Check that its folder is writable and has space.") from None
        cure = f"Restore it, or move {folder or path} away to start afresh."
        raise DamageError(f"{fault} It is damaged, and is left as it is. {cure}") from None


def _inode_of(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except (FileNotFoundError, NotADirectoryError):
        require_volume(path)
        return None
