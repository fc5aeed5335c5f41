"""Receipts: what each write that had a request id answered, kept for a day so that a repeat changes nothing.

A receipt is committed with its write, in the catalog. Opening, checking and erasing read the whole catalog
while writes wait, so in the background receipts move on to an SQLite file that none of those steps reads.
A receipt names no person, and so needs no erasure.
"""

import contextlib
import os
import sqlite3
import struct
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from veildex.errors import DamageError, DiskFullError, StorageError
from veildex_server.storage import catalog, disk, keys
from veildex_server.storage.damage import naming

FILE_NAME = "requests.sqlite"
LIFE_S = 24 * 3600
_RECENT_MAX = 1024  # With more than so many in the catalog, they are due to move.
_STEP = 4096  # the most records or rows that are handled while a write may be waiting
RECORD_PREFIXES = (keys.RECEIPTS, keys.FORMAT_1_RECEIPT)
_TIME = struct.Struct("<d")
_ENTRY = struct.Struct("<16sI")  # a request's key, and the size of the receipt that follows


def _is_fresh(receipt: bytes) -> bool:
    written: float = _TIME.unpack_from(receipt)[0]
    return written >= time.time() - LIFE_S


def _entries(record_key: bytes, record: bytes) -> Iterator[tuple[bytes, bytes]]:
    if record_key.startswith(keys.FORMAT_1_RECEIPT):
        yield record_key.removeprefix(keys.FORMAT_1_RECEIPT), record
        return
    offset = 0
    while offset < len(record):
        key, size = _ENTRY.unpack_from(record, offset)
        offset += _ENTRY.size + size
        yield key, record[offset - size : offset]


def record(answers: Mapping[bytes, bytes]) -> bytes:
    """The catalog's value for the receipts of one commit."""
    now = _TIME.pack(time.time())
    return b"".join(_ENTRY.pack(key, len(now + answer)) + now + answer for key, answer in answers.items())


class Receipts:
    """Any thread may read or archive. `follow` belongs to the writer."""

    def __init__(self, folder: Path, stored: Iterable[tuple[bytes, bytes]]) -> None:
        """`stored` has the catalog's records of receipts."""
        self._path = folder / FILE_NAME
        self._records: dict[bytes, dict[bytes, bytes]] = {}  # the recent receipts, by their catalog key
        self._recent: dict[bytes, bytes] = {}
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None
        self._has_archive = self._path.exists()
        for record_key, value in stored:
            with contextlib.suppress(DamageError, struct.error):  # `check` names it, and an erasure drops it.
                self._add(record_key, catalog.verified(record_key, value))

    def close(self) -> None:
        if self._database:
            self._database.close()

    def _add(self, record_key: bytes, committed: bytes) -> None:
        self._records[record_key] = dict(_entries(record_key, committed))
        self._recent.update(self._records[record_key])

    def holds(self, record_key: bytes) -> bool:
        """Whether a record of the catalog is sound, and has a receipt that has not expired."""
        return any(map(_is_fresh, self._records.get(record_key, {}).values()))

    def _forget(self, record_key: bytes) -> None:
        for key, receipt in self._records.pop(record_key, {}).items():
            if self._recent.get(key) is receipt:  # An expired request id may have been used again.
                del self._recent[key]

    def follow(self, changes: Mapping[bytes, bytes | None]) -> None:
        """Keep up with a commit. The records that it deletes have been archived."""
        for record_key, value in changes.items():
            if record_key.startswith(RECORD_PREFIXES):
                self._forget(record_key)
                if value:
                    self._add(record_key, value)

    def find(self, wanted: Collection[bytes]) -> dict[bytes, bytes]:
        """The answers to those requests that have one."""
        # The recent ones first: a receipt that leaves them meanwhile is in the archive by then.
        found = {key: receipt for key in wanted if (receipt := self._recent.get(key))}
        if self._has_archive and wanted:
            marks = ",".join("?" * len(wanted))
            with self._archive() as database, naming(f"a request id's record in {FILE_NAME}"):
                rows = database.execute(f"SELECT key, value FROM receipts WHERE key IN ({marks})", [*wanted])
                found = {key: catalog.verified(key, value) for key, value in rows} | found
        return {key: receipt[_TIME.size :] for key, receipt in found.items() if _is_fresh(receipt)}

    @contextlib.contextmanager
    def _archive(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                self._database = self._database or self._connect()
                yield self._database
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
                raise DiskFullError(disk.FULL) from error
            raise StorageError(
                f"{FILE_NAME} cannot be used ({error}); if it is damaged, stop veildex and remove it, "
                "which forgets only request ids"
            ) from error

    def _connect(self) -> sqlite3.Connection:
        os.close(disk.private(str(self._path), os.O_RDWR))
        database = sqlite3.connect(self._path, check_same_thread=False)
        # Unlike a write-ahead log, a rollback journal lets a full disk be read.
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        database.execute("PRAGMA journal_mode = TRUNCATE")
        database.execute("CREATE TABLE IF NOT EXISTS receipts (key BLOB UNIQUE, written REAL, value BLOB)")
        disk.sync(self._path.parent)
        return database

    @property
    def archiving_is_due(self) -> bool:
        return len(self._recent) > _RECENT_MAX

    def archive_oldest(self) -> list[bytes]:
        """Returns the catalog's keys that are then needless."""
        record_keys = list(self._records)[:_STEP]
        self.archive(record_keys)
        return record_keys

    def archive(self, record_keys: Iterable[bytes]) -> None:
        """Copy durably the receipts of some of the catalog's records."""
        records = (self._records.get(record_key, {}) for record_key in record_keys)
        self.keep([(key, catalog.sealed(key, each)) for record in records for key, each in record.items()])

    def keep(self, entries: Sequence[tuple[bytes, bytes]]) -> None:
        """Add to the archive some receipts, each after its key and sealed, and drop some expired ones."""
        if not entries:
            return
        rows = [(key, _TIME.unpack_from(catalog.verified(key, value))[0], value) for key, value in entries]
        with self._archive() as database, database:
            database.executemany("INSERT OR REPLACE INTO receipts VALUES (?, ?, ?)", rows)
            oldest = "SELECT rowid FROM receipts ORDER BY rowid LIMIT ?"
            expiry = f"DELETE FROM receipts WHERE rowid IN ({oldest}) AND written < ?"
            database.execute(expiry, (2 * len(rows), time.time() - LIFE_S))
        self._has_archive = True

    def page(self, after_row: int, since: float = 0.0) -> tuple[int, list[tuple[bytes, bytes]]]:
        """The last of the archive's next rows, or `after_row` at its end; and their entries since a time."""
        if not self._has_archive:
            return after_row, []
        with self._archive() as database:
            query = "SELECT rowid, written, key, value FROM receipts WHERE rowid > ? ORDER BY rowid LIMIT ?"
            rows = database.execute(query, (after_row, _STEP)).fetchall()
        with naming(f"a request id's record in {FILE_NAME}"):
            for _, _, key, value in rows:
                catalog.verified(key, value)
            entries = [(key, value) for _, written, key, value in rows if written >= since]
        return rows[-1][0] if rows else after_row, entries

    def problems(self) -> list[str]:
        """Verify the archive, a step at a time."""
        checked_until = 0
        try:
            while (last_row := self.page(checked_until)[0]) != checked_until:
                checked_until = last_row
        except StorageError as error:
            return [str(error)]
        return []
