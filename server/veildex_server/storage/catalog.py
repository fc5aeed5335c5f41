"""The LMDB file that is the folder's only manifest, as checksummed keys and values.

Only one thread uses it at a time. What the values mean is the business of `manifest`.
"""

import os
import resource
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import lmdb
import lmdb.verify
import xxhash

from veildex.errors import DamageError
from veildex_server.storage import disk
from veildex_server.storage.damage import require

FILE_NAME = "catalog.lmdb"
FRESH_NAME = "catalog.fresh"
_MAP_BYTES = 64 << 30  # Never resized, and small enough for a 39-bit address space.
_CHECKSUM_BYTES = 8


def _open(path: Path) -> lmdb.Environment:
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    # Under a limit, an erasure's two catalogs must leave room for the blocks.
    map_bytes = _MAP_BYTES if address_space == resource.RLIM_INFINITY else min(_MAP_BYTES, address_space // 8)
    # The folder's own lock keeps other processes out, so LMDB needs no lock file and no reader table.
    return lmdb.open(str(path), map_size=map_bytes, subdir=False, lock=False, mode=0o600, lib_version=0)


def _checksum(key: bytes, value: bytes) -> bytes:
    return xxhash.xxh3_64_digest(value, seed=xxhash.xxh3_64_intdigest(key))


def sealed(key: bytes, value: bytes) -> bytes:
    return _checksum(key, value) + value


def verified(key: bytes, stored: bytes | None) -> bytes:
    """A value as it was written."""
    if stored is None:
        raise DamageError("is missing from the catalog")
    if _checksum(key, stored[_CHECKSUM_BYTES:]) != stored[:_CHECKSUM_BYTES]:
        raise DamageError("fails its checksum in the catalog")
    return stored[_CHECKSUM_BYTES:]


def verify_pages(folder: Path) -> None:
    """LMDB trusts its own pages, and a bad one can crash it. This reads them without LMDB."""
    try:
        problems = lmdb.verify.verify(folder / FILE_NAME, subdir=False)  # type: ignore[no-untyped-call]
    except lmdb.verify.VerifyError:
        problems = True
    require(not problems, "has a damaged page, or is cut short")


class Catalog:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        verify_pages(folder)
        self._lmdb = _open(folder / FILE_NAME)

    @staticmethod
    def create(folder: Path, values: Mapping[bytes, bytes]) -> None:
        """Put a first catalog in place, whole or not at all. The folder is still to be synced."""
        _install(folder, iter(()), values)

    def close(self) -> None:
        self._lmdb.close()

    def reopen(self) -> None:
        """Take up a new file, or forget a failed commit, after which LMDB may refuse all work."""
        self.close()
        self._lmdb = _open(self._folder / FILE_NAME)

    def get(self, key: bytes) -> bytes | None:
        """A value as stored, for `verified`."""
        with self._lmdb.begin() as transaction:
            return transaction.get(key)

    def is_damaged(self, key: bytes) -> bool:
        stored = self.get(key)
        return stored is not None and sealed(key, stored[_CHECKSUM_BYTES:]) != stored

    def scan(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Keys, and their values as stored."""
        with self._lmdb.begin() as transaction:
            cursor = transaction.cursor()
            for key, stored in cursor if cursor.set_range(prefix) else ():
                if not key.startswith(prefix):
                    return
                yield key, stored

    def commit(self, changes: Mapping[bytes, bytes | None]) -> None:
        """Put the values and delete the keys that have None, durably and all at once."""
        with self._lmdb.begin(write=True) as transaction:
            for key, value in changes.items():
                if value is None:
                    transaction.delete(key)
                else:
                    transaction.put(key, sealed(key, value))

    def rewrite(self, keep: Callable[[bytes, bytes], bool], changes: Mapping[bytes, bytes]) -> None:
        """Put a new file in place, for `reopen`. Nothing else removes what LMDB's free pages still hold."""
        _install(self._folder, (item for item in self.scan(b"") if keep(*item)), changes)


def _install(folder: Path, stored: Iterator[tuple[bytes, bytes]], values: Mapping[bytes, bytes]) -> None:
    path = folder / FRESH_NAME
    path.unlink(missing_ok=True)
    try:
        with _open(path) as fresh, fresh.begin(write=True) as transaction:
            disk.failpoint("catalog.before_fill")
            for key, value in stored:
                transaction.put(key, value)
            for key, value in values.items():
                transaction.put(key, sealed(key, value))
        disk.failpoint("catalog.before_rename")
        os.replace(path, folder / FILE_NAME)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
