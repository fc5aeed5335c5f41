"""A data folder: open and recover it, commit drafts to it, and erase from it.

Bytes first, then the commit: rows are synced to their files, and one LMDB commit makes them real.
A file that the catalog does not name is garbage. The methods that write belong to one thread. Any thread
may read settings and counts from `state`; to read templates it holds a lease, by `with store.snapshot()`.
"""

import contextlib
import fcntl
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import lmdb

from veildex.errors import DamageError, DeadlineError, DiskFullError, FolderError, StorageError
from veildex.output import private_file
from veildex_server.storage import catalog, disk, keys, manifest, receipts, tails
from veildex_server.storage.damage import naming, require
from veildex_server.storage.draft import Append, Draft, merged
from veildex_server.storage.leases import Leases
from veildex_server.storage.manifest import Changes
from veildex_server.storage.mapping import FileMap
from veildex_server.storage.segment import Segment
from veildex_server.storage.state import Gallery, Stamp, State

DATA_FILE = re.compile(r"(\d{10,})\.(block|tail|strangers)(\.partial)?")
TOKENS_FILE_NAME = "tokens.json"
_RESERVE_BYTES = 1 << 20  # given up when the disk is full, so that deleting still works
_WITNESS = b"lock"  # LMDB falls back in silence on its last commit but one, so the lock file notes the last.
_UNKNOWN = "the disk failed during a write, whose outcome is unknown; restart veildex"


class _Lease:
    """A lease as a context manager. It is a class because every search takes one."""

    __slots__ = ("_era", "_store")

    def __init__(self, store: "Store") -> None:
        self._store = store

    def __enter__(self) -> State:
        self._era = self._store.leases.take()
        return self._store.state

    def __exit__(self, *exception: object) -> None:
        self._store.leases.give_back(self._era)


class Store:
    state: State
    _is_replica = False

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.leases = Leases()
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
        files = [file for gallery in self.state.galleries.values() for file in gallery.files()]
        self.state = State()
        self._retire(files)
        self._resources.close()

    def snapshot(self) -> _Lease:
        """The current state, whose files stay readable until the `with` block ends."""
        return _Lease(self)

    def _retire(self, files: Iterable[manifest.File]) -> None:
        self.leases.retire(file.mapping for file in files if isinstance(file, Segment) and file.mapping)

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
        self.receipts = receipts.Receipts(self.folder, self._receipt_records())
        self._resources.callback(self.receipts.close)
        # Commits and segments share one count, so that the number of a file that is lost is never reused.
        self.last_commit: int = meta["commit"]
        self.stamp: Stamp | None = meta["stamp"]  # of the last commit, if a cluster made it
        self.next_number = itertools.count(max([self.last_commit, *files.values()]) + 1).__next__
        self._recover_membership()
        disk.failpoint("open.before_sync")
        disk.sync(path)  # The last process may have died short of these syncs, and we build on what we see.
        disk.sync(self.folder)
        self._sweep()
        self._trim_tails()
        (self.folder / catalog.FRESH_NAME).unlink(missing_ok=True)
        if self.stamp and not self._is_replica:
            self.leave_cluster()

    def leave_cluster(self) -> None:
        """By a commit that has no stamp, so that no cluster takes what follows for its own state."""
        with private_file(self.folder / TOKENS_FILE_NAME, overwrite=True) as file:  # Its copy may be old.
            file.write(catalog.verified(keys.TOKENS, self._catalog.get(keys.TOKENS)))
        nothing = Draft(self.state, self.folder, self.next_number)
        self._minding_reserve(lambda: self._commit([nothing]), adds_rows=False)

    def _recover_membership(self) -> None:
        """A cluster's only member may go on alone. Any other could match someone who has been deleted."""
        if (self.stamp and len(self.stamp.members) > 1) or self._catalog.get(keys.PREPARED):
            raise FolderError(
                f"{self.folder} belongs to a member of a cluster; serve it with --etcd, "
                "or if the cluster is gone for good, run `veildex cluster detach` on it"
            )

    def _receipt_records(self) -> Iterator[tuple[bytes, bytes]]:
        return itertools.chain(self._catalog.scan(keys.FORMAT_1_RECEIPT), self._catalog.scan(keys.RECEIPTS))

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
                for key, stored in self._receipt_records():
                    catalog.verified(key, stored)
        except DamageError as error:
            return [f"{error}; purge to write it afresh"]
        return []

    def mark_damaged(self, gallery: Gallery, damage: str) -> None:
        """Refuse a gallery until it is next opened, unless the damage is to a file that it has since lost."""
        current = self.state.galleries.get(gallery.name)
        if not current or current.id != gallery.id or current.damage:
            return
        retired = {file.file_name for file in gallery.files()} - {file.file_name for file in current.files()}
        if not any(name in damage for name in retired):
            self.state = self.state.with_gallery(replace(current, collections=(), subjects=0, damage=damage))
            self._retire(current.files())

    def manifest(self) -> dict[bytes, bytes]:
        """The catalog's records of galleries and segments, as stored."""
        return dict(itertools.chain(self._catalog.scan(keys.GALLERIES), self._catalog.scan(keys.SEGMENTS)))

    def records_of(self, name: str) -> dict[bytes, bytes]:
        """Those of one gallery and its segments."""
        gallery, key = self.state.galleries.get(name), keys.gallery(name)
        prefixes = [keys.segment(segment.number) for _, segment in gallery.segments()] if gallery else []
        records = dict(itertools.chain.from_iterable(map(self._catalog.scan, prefixes)))
        return records | {key: self._catalog.get(key) or b""}

    def _files(self) -> dict[str, int]:
        matches = map(DATA_FILE.fullmatch, os.listdir(self.folder))
        return {match[0]: int(match[1]) for match in matches if match}

    def _named_files(self) -> dict[str, int]:
        """The bytes of each that count."""
        files = (file for gallery in self.state.galleries.values() for file in gallery.files())
        return {file.file_name: file.size_bytes for file in files}

    def _is_whole(self) -> bool:
        return not any(gallery.damage for gallery in self.state.galleries.values())

    def _sweep(self) -> None:
        """Remove garbage, unless it may be all that is left of a damaged gallery."""
        if self._is_whole():
            for name in self._files().keys() - self._named_files().keys():
                disk.failpoint("sweep.before_unlink")
                (self.folder / name).unlink()

    def _trim_tails(self) -> None:
        """Cut off rows that were written and never committed."""
        for name, size_bytes in self._named_files().items():
            path = self.folder / name
            if path.suffix == ".tail" and path.exists() and path.stat().st_size > size_bytes:
                disk.failpoint("tail.before_trim")
                os.truncate(path, size_bytes)
                disk.sync(path)

    @property
    def writes_stopped(self) -> bool:
        return bool(self._failure)

    @property
    def takes_no_writes(self) -> bool:
        """As a cluster's member that does not lead a majority. It leaves upkeep to the one that does."""
        return False

    def _require_sound(self) -> None:
        if self._failure:
            raise StorageError(self._failure)

    def require_writable(self) -> None:
        self._require_sound()

    def share(self, segment: Segment) -> None:
        """Get a new file to a cluster's other members before its commit, so that it holds up no write."""

    def confirm_erasure(self, timeout_s: float) -> None:
        """Wait until no search or backup still reads an erased file."""
        if not self.leases.wait_for_readers(timeout_s):
            raise DeadlineError(
                "the files are removed, but a backup or export still reads them; purge again later"
            )

    def draft(self, state: State) -> Draft:
        self.require_writable()
        return Draft(state, self.folder, self.next_number)

    def discard(self, drafts: Sequence[Draft]) -> None:
        """Remove what drafts have written that the committed state does not name."""
        self.discard_files({name: mapping for draft in drafts for name, mapping in draft.new_files.items()})

    def discard_files(self, written: Mapping[str, FileMap | None]) -> None:
        if self._failure or not written:
            return
        for name in written.keys() - self._named_files().keys():
            (self.folder / name).unlink(missing_ok=True)
            if mapping := written[name]:
                mapping.release()

    def commit(self, drafts: Sequence[Draft]) -> None:
        """Make a run of drafts, each built on the one before, durable and visible; or change nothing."""
        self.require_writable()
        self._minding_reserve(lambda: self._commit(drafts), any(draft.adds_rows for draft in drafts))

    def _commit(self, drafts: Sequence[Draft]) -> None:
        number = self.next_number()
        changes = self._changes(drafts, number, None)
        appends = merged(append for draft in drafts for append in draft.appends)
        with self._all_or_nothing():
            self._write_rows(appends, any(draft.new_files for draft in drafts))
            self._write_catalog(changes)
        self._publish(drafts[-1].state, number, None, changes)
        with contextlib.suppress(OSError):  # The write stands. The next erasure tries these files again.
            self.discard(drafts)

    def _changes(self, drafts: Sequence[Draft], number: int, stamp: Stamp | None) -> Changes:
        state = drafts[-1].state
        changes = manifest.changes(self.state, state)
        for file in manifest.retired(self.state, state):
            changes |= {key: None for key, _ in self._catalog.scan(keys.segment(file.number))}
        if not self._is_whole():  # A gallery that is dropped may have a damaged key.
            stored = (key for key, _ in self._catalog.scan(keys.GALLERIES))
            changed = [key for key in stored if keys.gallery(keys.gallery_name(key)) in changes]
            changes = dict.fromkeys(changed) | changes
        changes |= dict.fromkeys(key for draft in drafts for key in draft.archived_receipts)
        if answers := {key: answer for draft in drafts for key, answer in draft.receipts.items()}:
            changes[keys.receipts(number)] = receipts.record(answers)
        changes[keys.META] = manifest.meta(state, number, stamp)
        return changes

    def _write_rows(self, appends: Sequence[Append], has_new_files: bool) -> None:
        for append in appends:
            tails.write(self.folder / append.file_name, append.offset, append.data)
        if has_new_files:
            disk.failpoint("commit.before_folder_sync")
            disk.sync(self.folder)

    def _write_catalog(self, changes: Changes) -> None:
        # LMDB takes a record out by the sizes in its header. If those have rotted, it cuts into the next.
        if not self._is_whole() and any(map(self._catalog.is_damaged, changes)):
            self._catalog.rewrite(lambda key, stored: True, {})
            self._use_fresh_catalog()
        disk.failpoint("commit.before_catalog")
        self._catalog.commit(changes)
        disk.failpoint("commit.after_catalog")

    def _publish(self, state: State, number: int, stamp: Stamp | None, changes: Changes) -> None:
        """Make visible what the catalog has taken."""
        retired = manifest.retired(self.state, state)
        self.state, self.stamp, self.last_commit = state, stamp, number
        self.receipts.follow(changes)
        with contextlib.suppress(OSError):  # The write stands. The next erasure tries these files again.
            if retired:
                self._retire(retired)
            disk.failpoint("commit.before_unlink")
            for file in retired:
                (self.folder / file.file_name).unlink(missing_ok=True)
            os.pwrite(self._lock, catalog.sealed(_WITNESS, number.to_bytes(8)), 0)

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, lmdb.Error):
            self._roll_back()
            raise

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
            require(manifest.read_meta(self._catalog.get(keys.META))["commit"] == self.last_commit)
            disk.sync(self.folder / catalog.FILE_NAME)  # LMDB undoes a failed commit without a sync.
        with contextlib.suppress(OSError):  # The next erasure trims them too.
            self._trim_tails()

    def _hold_reserve(self) -> None:
        if not self._has_reserve:
            with open(self.folder / "reserve", "wb", opener=disk.private) as file:
                disk.failpoint("reserve.before_write")
                file.write(bytes(_RESERVE_BYTES))
            self._has_reserve = True

    def _minding_reserve(self, write: Callable[[], None], adds_rows: bool) -> None:
        """Only a write that adds no rows may use up the reserve."""
        if adds_rows:
            with disk.clear_errors(self.folder):
                self._hold_reserve()
                return write()
        with contextlib.suppress(DiskFullError), disk.clear_errors(self.folder):
            return write()
        with disk.clear_errors(self.folder):
            self._has_reserve = False
            (self.folder / "reserve").unlink(missing_ok=True)
            write()

    def rewrite_catalog(self, unerased_since: float | None) -> None:
        """The last step of an erasure: leave no garbage, old tree node or damaged receipt.

        No block may be in the making meanwhile.
        """
        self._require_sound()
        state = replace(self.state, unerased_since=unerased_since)
        numbers = {
            segment.number for gallery in state.galleries.values() for _, segment in gallery.segments()
        }
        whole = self._is_whole()

        def keep(key: bytes, stored: bytes) -> bool:
            if key.startswith(keys.SEGMENTS):
                return not whole or keys.segment_number(key) in numbers
            if key.startswith(receipts.RECORD_PREFIXES):
                return self.receipts.holds(key)
            return True

        with disk.clear_errors(self.folder):
            self._sweep()
            self._trim_tails()
        meta = manifest.meta(state, self.last_commit, self.stamp)
        self._minding_reserve(lambda: self._catalog.rewrite(keep, {keys.META: meta}), adds_rows=False)
        self._use_fresh_catalog()
        self.state = state

    def _use_fresh_catalog(self) -> None:
        with self._uncertain():  # A commit to the new file would be lost if its name were.
            self._catalog.reopen()
            disk.failpoint("catalog.before_folder_sync")
            disk.sync(self.folder)
