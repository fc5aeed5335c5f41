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
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import lmdb

from veildex.errors import DamageError, DiskFullError, FolderError, StorageError
from veildex_server.storage import catalog, disk, keys, manifest, tails
from veildex_server.storage.draft import Draft
from veildex_server.storage.state import State

_SEGMENT_FILE = re.compile(r"(\d{10})\.(block|tail)")
_RESERVE_BYTES = 1 << 20  # given up when the disk is full, so that deleting still works
_RECEIPT_LIFE_S = 24 * 3600
_RECEIPT_TIME = struct.Struct("<d")


def _unexpired(key: bytes, stored: bytes) -> bytes | None:
    try:
        value = catalog.verified(key, stored)
    except DamageError as error:
        raise DamageError(f"the record of this request id {error}") from None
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
                lock = self._resources.enter_context(open(folder / "lock", "r+b", opener=disk.private))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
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
            catalog.Catalog.create(self.folder, {keys.META: manifest.meta(State(), 0)})
            disk.sync(self.folder.resolve().parent)
        try:
            self._catalog = catalog.Catalog(self.folder)
            self._resources.callback(self._catalog.close)
            meta = manifest.read_meta(self._catalog.get(keys.META))
            stored = self.manifest()
        except (lmdb.Error, DamageError) as error:
            raise DamageError(f"{path} is damaged ({error}); restore a backup") from None
        loaded = [
            manifest.load_gallery(self.folder, key, stored)
            for key in stored
            if key.startswith(keys.GALLERIES)
        ]
        if len(loaded) != meta["galleries"]:
            raise DamageError(f"{path} has lost the record of a gallery; restore a backup")
        self.state = State(
            {each.name: each for each in loaded}, meta["next_enrolment"], meta["unerased_since"]
        )
        self._commits: int = meta["commits"]
        # Keys left by a damaged gallery must not be taken for a new segment's.
        last = max(
            [*files.values(), *(keys.segment_number(k) for k in stored if k.startswith(keys.SEGMENTS)), 0]
        )
        self.next_number = itertools.count(last + 1).__next__
        self._sweep()
        self._trim_tails()
        (self.folder / catalog.FRESH_NAME).unlink(missing_ok=True)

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
                (self.folder / name).unlink()

    def _trim_tails(self) -> None:
        """Cut off rows that were written and never committed."""
        for gallery in self.state.galleries.values():
            for _, tail in gallery.segments():
                path = self.folder / tail.file_name
                if not tail.block and not gallery.damage and path.stat().st_size > tail.size_bytes:
                    os.truncate(path, tail.size_bytes)
                    disk.sync(path)

    def draft(self, state: State) -> Draft:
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
        if self._failure:
            raise StorageError(self._failure)
        adds_rows = any(draft.adds_rows for draft in drafts)
        try:
            self._commit(drafts, adds_rows)
        except DiskFullError:
            if adds_rows or not self._release_reserve():
                raise
            self._commit(drafts, adds_rows)

    def _commit(self, drafts: Sequence[Draft], adds_rows: bool) -> None:
        state, now = drafts[-1].state, _RECEIPT_TIME.pack(time.time())
        changes, retired = manifest.changes(self.state, state)
        changes |= {key: now + value for draft in drafts for key, value in draft.receipts.items()}
        changes |= {key: None for gone in retired for key, _ in self._catalog.scan(keys.segment(gone.number))}
        if len(state.galleries) < len(self.state.galleries):  # By its key as stored, which may be damaged.
            stored = self._catalog.scan(keys.GALLERIES)
            changes |= {key: None for key, _ in stored if keys.gallery_name(key) not in state.galleries}
        changes[keys.META] = manifest.meta(state, self._commits + 1)
        with disk.clear_errors(self.folder):
            try:
                if adds_rows:
                    self._hold_reserve()
                self._write_rows(drafts)
                disk.failpoint("commit.before_catalog")
                self._catalog.commit(changes)
            except (OSError, lmdb.Error):
                self._roll_back()
                raise
        self._commits += 1
        self.state = state
        with contextlib.suppress(OSError):  # The write stands. The next erasure tries these files again.
            self.retired_maps |= {s.block.mapping for s in retired if s.block and s.block.mapping is not None}
            disk.failpoint("commit.before_unlink")
            for segment in retired:
                (self.folder / segment.file_name).unlink(missing_ok=True)
            self.discard(drafts)

    def _write_rows(self, drafts: Sequence[Draft]) -> None:
        pending: dict[str, tuple[int, list[bytes]]] = {}
        for append in (append for draft in drafts for append in draft.appends):
            pending.setdefault(append.file_name, (append.offset, []))[1].append(append.data)
        for name, (offset, records) in pending.items():
            tails.write(self.folder / name, offset, b"".join(records))
        if any(draft.new_files for draft in drafts):
            disk.failpoint("commit.before_folder_sync")
            disk.sync(self.folder)

    def _roll_back(self) -> None:
        # Until the catalog is known not to have taken the commit, no file may go and no write follow.
        self._failure = "the disk failed during a write, whose outcome is unknown; restart veildex"
        self._catalog.reopen()
        if manifest.read_meta(self._catalog.get(keys.META))["commits"] != self._commits:
            raise StorageError(self._failure)
        self._failure = ""
        with contextlib.suppress(OSError):  # The next erasure trims them too.
            self._trim_tails()

    def _hold_reserve(self) -> None:
        if not self._has_reserve:
            with open(self.folder / "reserve", "wb", opener=disk.private) as file:
                file.write(bytes(_RESERVE_BYTES))
            self._has_reserve = True

    def _release_reserve(self) -> bool:
        path, self._has_reserve = self.folder / "reserve", False
        held = path.exists()
        path.unlink(missing_ok=True)
        return held

    def rewrite_catalog(self, unerased_since: float | None) -> None:
        """The last step of an erasure: leave no garbage, old tree node or expired request id.

        No block may be in the making meanwhile.
        """
        if self._failure:
            raise StorageError(self._failure)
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
            disk.sync(self.folder)
            self._catalog.rewrite(keep, {keys.META: manifest.meta(state, self._commits)})
        self.state = state
