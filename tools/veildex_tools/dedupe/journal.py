"""The resume file: the matches of every finished task, in SQLite.

A task is named by a digest of its inputs, and its matches are row numbers and distances. So the file
holds no template and no subject id, and a result is used again only if it would come out the same.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from veildex.errors import StorageError

_SCHEMA = """
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS tasks (digest BLOB PRIMARY KEY, matches BLOB);
    CREATE TABLE IF NOT EXISTS cuts (layout TEXT, enrolment INTEGER, UNIQUE (layout, enrolment));
"""


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database

    def cuts(self, layout: str) -> list[int]:
        return [
            cut for (cut,) in self.database.execute("SELECT enrolment FROM cuts WHERE layout = ?", [layout])
        ]

    def add_cuts(self, layout: str, cuts: Sequence[int]) -> None:
        with self.database:
            self.database.executemany(
                "INSERT OR IGNORE INTO cuts VALUES (?, ?)", ((layout, cut) for cut in cuts)
            )

    def matches(self, digest: bytes) -> bytes | None:
        row = self.database.execute("SELECT matches FROM tasks WHERE digest = ?", [digest]).fetchone()
        return None if row is None else bytes(row[0])

    def add_matches(self, digest: bytes, matches: bytes) -> None:
        with self.database:
            self.database.execute("INSERT OR IGNORE INTO tasks VALUES (?, ?)", [digest, matches])


@contextmanager
def working_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot keep working files in {folder}: {error.strerror}") from None


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    """The file is removed at the end, unless the block fails and there is something to resume."""
    with working_in(path.parent):
        if not path.exists():
            path.touch(0o600)
    spent = False
    try:
        with closing(sqlite3.connect(path, timeout=0)) as database:
            database.executescript(_SCHEMA)
            try:
                yield Journal(database)
                spent = True
            finally:
                spent = spent or not database.execute("SELECT 1 FROM tasks").fetchone()
    except sqlite3.Error as error:
        raise StorageError(
            f"cannot use the resume file {path}: {error}; check that no other run is using it and that "
            "the disk has room, or delete it to start afresh"
        ) from None
    finally:
        if spent:
            path.unlink(missing_ok=True)
