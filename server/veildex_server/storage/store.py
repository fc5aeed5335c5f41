"""A data folder: open and recover it, commit drafts to it, and erase from it.

Bytes first, then the commit: rows are synced to their files, and one LMDB commit makes them real.
A file that the catalog does not name is garbage. `state` may be read by any thread; the methods that
write belong to one.
"""

import contextlib
import fcntl
import itertools
import mmap
import os
import re
import struct
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import lmdb

from veildex.errors import DamageError, DiskFullError, FolderError, StorageError
from veildex_server.storage import catalog, disk, keys, manifest, tails
from veildex_server.storage.damage import naming, require
from veildex_server.storage.draft import Draft
from veildex_server.storage.state import Gallery, State

_SEGMENT_FILE = re.compile(r"(\d{10,})\.(block|tail)")
_RESERVE_BYTES = 1 << 20  # given up when the disk is full, so that deleting still works
_RECEIPT_LIFE_S = 24 * 3600
_RECEIPT_TIME = struct.Struct("<d")
_WITNESS = b"lock"  # LMDB falls back in silence on its last commit but one, so the lock file notes the last.
_UNKNOWN = "the disk failed during a write, whose outcome is unknown; restart veildex"


def _unexpired(key: bytes, stored: bytes) -> bytes | None:
    with naming("the record of this request id"):
        value = catalog.verified(key, stored)
    expired = _RECEIPT_TIME.unpack_from(value)[0] < time.time() - _RECEIPT_LIFE_S
    return None if expired else value[_RECEIPT_TIME.size :]


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.retired_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()  # unlinked, but in old snapshots
        self._has_reserve = False
        self._failure = ""
        with contextlib.ExitStack() as resources:
            self._resources = resources
            try:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
                resources.callback(os.close, self._lock)
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FolderError(f"{folder} is open already; if a server has it, connect to that") from None
            except OSError as error:
                raise FolderError(f"cannot use {folder} as a data folder: {error.strerror}") from None
            with disk.clear_errors(folder):
                self._recover()
            self._resources = resources.pop_all()

    def close(self) -> None:
        self.state = State()
        self._resources.close()

    def _recover(self) -> None:
        files, path = self._files(), self.folder / catalog.FILE_NAME
        if not path.exists() or not path.stat().st_size:
            if files:
                raise FolderError(f"{self.folder} has templates but no {catalog.FILE_NAME}; restore a backup")
            os.truncate(self._lock, 0)
            disk.sync_parents(self.folder)
            catalog.Catalog.create(self.folder, {keys.META: manifest.meta(State(), 0)})
        try:
            with naming(str(path)):
                self._catalog = catalog.Catalog(self.folder)
                self._resources.callback(self._catalog.close)
                meta, stored = manifest.read_meta(self._catalog.get(keys.META)), self.manifest()
                names = [key for key in stored if key.startswith(keys.GALLERIES)]
                require(len(names) == meta["galleries"], "has lost the record of a gallery")
                require(meta["commit"] >= self._witnessed(), "is older than the last write")
        except (lmdb.CorruptedError, lmdb.InvalidError, lmdb.IncompatibleError, lmdb.BadTxnError):
            raise DamageError(f"{path} has a damaged page; restore a backup") from None
        except DamageError as error:
            raise DamageError(f"{error}; restore a backup") from None
        loaded = {keys.gallery_name(key): manifest.load_gallery(self.folder, key, stored) for key in names}
        self.state = State(loaded, meta["next_enrolment"], meta["unerased_since"])
        # Commits and segments share one count, so that the number of a file that is lost is never reused.
        self._last_commit: int = meta["commit"]
        self.next_number = itertools.count(max([self._last_commit, *files.values()]) + 1).__next__
        disk.failpoint("open.before_sync")
        disk.sync(path)  # The last process may have died short of these syncs, and we build on what we see.
        disk.sync(self.folder)
        self._sweep()
        self._trim_tails()
        (self.folder / catalog.FRESH_NAME).unlink(missing_ok=True)

    def _witnessed(self) -> int:
        with contextlib.suppress(DamageError):  # It is never synced, so it may be old or torn.
            return int.from_bytes(catalog.verified(_WITNESS, os.pread(self._lock, 16, 0)))
        return 0

    def check_catalog(self) -> list[str]:
        """Problems outside any gallery's records. A damaged page stops all writes, which could spread it."""
        try:
            with naming(catalog.FILE_NAME):
                catalog.verify_pages(self.folder)
        except DamageError as error:
            self._failure = f"{error}, so writes have stopped; take a backup now, and restore it"
            raise DamageError(self._failure) from None
        try:
            with naming(f"{catalog.FILE_NAME} has a record of the folder, or of a request id, that"):
                catalog.verified(keys.META, self._catalog.get(keys.META))
                for key, stored in self._catalog.scan(keys.REQUESTS):
                    catalog.verified(key, stored)
        except DamageError as error:
            return [f"{error}; purge to write it afresh"]
        return []

    def mark_damaged(self, gallery: Gallery, damage: str) -> None:
        """Refuse a gallery until it is next opened, unless its files went because they were dropped."""
        current = self.state.galleries.get(gallery.name)
        if current and {s.number for _, s in gallery.segments()} <= {s.number for _, s in current.segments()}:
            self.state = self.state.with_gallery(replace(current, collections=(), subjects=0, damage=damage))

    def manifest(self) -> dict[bytes, bytes]:
        """The catalog's records of galleries and segments, as stored."""
        return dict(itertools.chain(self._catalog.scan(keys.GALLERIES), self._catalog.scan(keys.SEGMENTS)))

    def _files(self) -> dict[str, int]:
        return {
            name: int(match[1])
            for name in os.listdir(self.folder)
            if (match := _SEGMENT_FILE.fullmatch(name))
        }

    def _named_files(self) -> set[str]:
        return {segment.file_name for each in self.state.galleries.values() for _, segment in each.segments()}

    def _is_whole(self) -> bool:
        return not any(gallery.damage for gallery in self.state.galleries.values())

    def _sweep(self) -> None:
        """Remove garbage, unless it may be all that is left of a damaged gallery."""
        if self._is_whole():
            for name in self._files().keys() - self._named_files():
                disk.failpoint("sweep.before_unlink")
                (self.folder / name).unlink()

    def _trim_tails(self) -> None:
        """Cut off rows that were written and never committed."""
        for gallery in self.state.galleries.values():
            for _, tail in gallery.segments():
                path = self.folder / tail.file_name
                if not tail.block and not gallery.damage and path.stat().st_size > tail.size_bytes:
                    disk.failpoint("tail.before_trim")
                    os.truncate(path, tail.size_bytes)
                    disk.sync(path)

    def require_writable(self) -> None:
        if self._failure:
            raise StorageError(self._failure)

    def draft(self, state: State) -> Draft:
        self.require_writable()
        return Draft(state, self.folder, self.next_number)

    def discard(self, drafts: Sequence[Draft]) -> None:
        """Remove what drafts have written that the committed state does not name."""
        if not self._failure:
            names = {name for draft in drafts for name in draft.new_files}
            for name in names and names - self._named_files():
                (self.folder / name).unlink(missing_ok=True)

    def receipt(self, key: bytes) -> bytes | None:
        """What was recorded for a request id, if that has not expired."""
        stored = self._catalog.get(key)
        return stored and _unexpired(key, stored)

    def commit(self, drafts: Sequence[Draft]) -> None:
        """Make a run of drafts, each built on the one before, durable and visible; or change nothing."""
        self.require_writable()
        if any(draft.adds_rows for draft in drafts):
            with disk.clear_errors(self.folder):
                self._hold_reserve()
                self._commit(drafts)
        else:
            self._drawing_on_reserve(lambda: self._commit(drafts))

    def _commit(self, drafts: Sequence[Draft]) -> None:
        state, now, number = drafts[-1].state, _RECEIPT_TIME.pack(time.time()), self.next_number()
        changes, retired = manifest.changes(self.state, state)
        changes |= {key: now + value for draft in drafts for key, value in draft.receipts.items()}
        changes |= {key: None for gone in retired for key, _ in self._catalog.scan(keys.segment(gone.number))}
        if not self._is_whole():  # A gallery that is dropped may have a damaged key.
            stored = (key for key, _ in self._catalog.scan(keys.GALLERIES))
            changed = [key for key in stored if keys.gallery(keys.gallery_name(key)) in changes]
            changes = dict.fromkeys(changed) | changes
        changes[keys.META] = manifest.meta(state, number)
        try:
            self._write_rows(drafts)
            disk.failpoint("commit.before_catalog")
            self._catalog.commit(changes)
            disk.failpoint("commit.after_catalog")
        except (OSError, lmdb.Error):
            self._roll_back()
            raise
        self._last_commit, self.state = number, state
        with contextlib.suppress(OSError):  # The write stands. The next erasure tries these files again.
            self.retired_maps |= {s.block.mapping for s in retired if s.block and s.block.mapping is not None}
            disk.failpoint("commit.before_unlink")
            for segment in retired:
                (self.folder / segment.file_name).unlink(missing_ok=True)
            self.discard(drafts)
            os.pwrite(self._lock, catalog.sealed(_WITNESS, number.to_bytes(8)), 0)

    def _write_rows(self, drafts: Sequence[Draft]) -> None:
        pending: dict[str, tuple[int, list[bytes]]] = {}
        for append in (append for draft in drafts for append in draft.appends):
            pending.setdefault(append.file_name, (append.offset, []))[1].append(append.data)
        for name, (offset, records) in pending.items():
            tails.write(self.folder / name, offset, b"".join(records))
        if any(draft.new_files for draft in drafts):
            disk.failpoint("commit.before_folder_sync")
            disk.sync(self.folder)

    @contextlib.contextmanager
    def _uncertain(self) -> Iterator[None]:
        """If this fails we cannot tell what the disk holds, so we write no more."""
        try:
            yield
        except Exception:
            self._failure = _UNKNOWN
            raise StorageError(_UNKNOWN) from None

    def _roll_back(self) -> None:
        # Until the catalog is known not to have taken the commit, no file may go and no write follow.
        with self._uncertain():
            self._catalog.reopen()
            require(manifest.read_meta(self._catalog.get(keys.META))["commit"] == self._last_commit)
            disk.sync(self.folder / catalog.FILE_NAME)  # LMDB undoes a failed commit without a sync.
        with contextlib.suppress(OSError):  # The next erasure trims them too.
            self._trim_tails()

    def _hold_reserve(self) -> None:
        if not self._has_reserve:
            with open(self.folder / "reserve", "wb", opener=disk.private) as file:
                disk.failpoint("reserve.before_write")
                file.write(bytes(_RESERVE_BYTES))
            self._has_reserve = True

    def _drawing_on_reserve(self, write: Callable[[], None]) -> None:
        with contextlib.suppress(DiskFullError), disk.clear_errors(self.folder):
            return write()
        with disk.clear_errors(self.folder):
            self._has_reserve = False
            (self.folder / "reserve").unlink(missing_ok=True)
            write()

    def rewrite_catalog(self, unerased_since: float | None) -> None:
        """The last step of an erasure: leave no garbage, old tree node or expired request id.

        No block may be in the making meanwhile.
        """
        self.require_writable()
        state = replace(self.state, unerased_since=unerased_since)
        numbers = {
            segment.number for gallery in state.galleries.values() for _, segment in gallery.segments()
        }
        whole = self._is_whole()

        def keep(key: bytes, stored: bytes) -> bool:
            if key.startswith(keys.SEGMENTS):
                return not whole or keys.segment_number(key) in numbers
            with contextlib.suppress(DamageError):
                return not key.startswith(keys.REQUESTS) or _unexpired(key, stored) is not None
            return False

        with disk.clear_errors(self.folder):
            self._sweep()
            self._trim_tails()
        meta = manifest.meta(state, self._last_commit)
        self._drawing_on_reserve(lambda: self._catalog.rewrite(keep, {keys.META: meta}))
        with self._uncertain():  # A commit to the new file would be lost if its name were.
            self._catalog.reopen()
            disk.failpoint("catalog.before_folder_sync")
            disk.sync(self.folder)
        self.state = state
