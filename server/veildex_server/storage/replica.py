"""The data folder of a cluster's member, where a commit takes two steps.

It is prepared: its rows are synced, and its changes kept aside in the catalog. Once the cluster has decided
on it, it is applied. So the state is always one that the cluster has had, and a member that is behind needs
only the leader's manifest and the files that it lacks. What is decided, and when, is up to `cluster`.
"""

import itertools
import json
import os
import secrets
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from veildex.errors import DamageError, NotFoundError, UnavailableError
from veildex_server.storage import bundle, catalog, disk, keys, manifest, receipts, shipments, tails
from veildex_server.storage.damage import naming, require
from veildex_server.storage.draft import Append, Draft, merged
from veildex_server.storage.manifest import Changes, NamedFile
from veildex_server.storage.mapping import FileMap
from veildex_server.storage.segment import Segment
from veildex_server.storage.shipments import Committer, Fetch, Proposal, Shipment
from veildex_server.storage.state import Stamp, State
from veildex_server.storage.store import DATA_FILE, Store

# An earlier leader may still be writing files that it will never commit, so the next skips their numbers.
_NUMBERS_SKIPPED = 1 << 20
_LOCAL_KEYS = (keys.MEMBER, keys.PREPARED)


class Identity(NamedTuple):
    member: str
    folder_id: str


@dataclass
class _Prepared:
    changes: Changes
    number: int
    stamp: Stamp
    files: dict[str, int]  # the bytes of each that it names
    state: State | None = None  # that it leads to
    base: State | None = None  # from which that was made

    @classmethod
    def of(cls, changes: Changes) -> "_Prepared":
        meta = manifest.read_meta(catalog.sealed(keys.META, changes[keys.META] or b""))
        files = {file.name: file.size_bytes for file in manifest.named_files(changes)}
        return cls(changes, meta["commit"], meta["stamp"], files)


class _Changed(NamedTuple):
    """The catalog as some changes would leave it."""

    catalog: catalog.Catalog
    changes: Changes

    def get(self, key: bytes) -> bytes | None:
        if key not in self.changes:
            return self.catalog.get(key)
        value = self.changes[key]
        return None if value is None else catalog.sealed(key, value)


class ReplicaStore(Store):
    _is_replica = True

    def __init__(self, folder: Path) -> None:
        self.leader: Committer | None = None  # while this member leads
        self.on_tokens: Callable[[bytes], None] = lambda tokens: None
        self.identity: Identity | None = None
        self._prepared: _Prepared | None = None
        super().__init__(folder)

    def _recover_membership(self) -> None:
        def record(key: bytes) -> bytes:
            stored = self._catalog.get(key)
            return catalog.verified(key, stored) if stored else b""

        try:
            identity, tokens, prepared = map(record, (keys.MEMBER, keys.TOKENS, keys.PREPARED))
        except DamageError:
            raise DamageError(
                f"{self.folder / catalog.FILE_NAME} is damaged; start this member from an empty folder"
            ) from None
        self.identity = Identity(**json.loads(identity)) if identity else None
        self.state = replace(self.state, tokens=tokens if self.stamp else b"")
        self._prepared = _Prepared.of(shipments.unpack(prepared)) if prepared else None

    def name_member(self, member: str) -> None:
        identity = Identity(member, secrets.token_hex(8))
        with disk.clear_errors(self.folder):
            self._catalog.commit({keys.MEMBER: json.dumps(identity._asdict()).encode()})
        self.identity = identity

    @property
    def latest_stamp(self) -> Stamp | None:
        """That which it would have after `apply`."""
        return self._prepared.stamp if self._prepared else self.stamp

    def _named_files(self) -> dict[str, int]:
        return super()._named_files() | (self._prepared.files if self._prepared else {})

    # The two steps

    def has_prepared(self, term: str, number: int) -> bool:
        prepared = self._prepared
        return prepared is not None and (prepared.stamp.term, prepared.number) == (term, number)

    def _record(self, prepared: _Prepared, packed: bytes, appends: Sequence[Append], adds_rows: bool) -> None:
        """The files that are new must be there already."""

        def write() -> None:
            with self._all_or_nothing():
                self._write_rows(appends, not prepared.files.keys() <= self._named_files().keys())
                if prepared.state is None:
                    prepared.base, prepared.state = self.state, self._loaded_whole(prepared.changes)
                self._write_catalog({keys.PREPARED: packed})

        self._minding_reserve(write, adds_rows)
        self._prepared = prepared

    def apply(self) -> None:
        """The cluster has decided on the commit that is prepared, if there is one."""
        prepared = self._prepared
        if not prepared:
            return
        with disk.clear_errors(self.folder):
            is_current = prepared.state and prepared.base is self.state  # Damage may have been found since.
            self._take(prepared, prepared.state if is_current else None)

    def _take(self, commit: _Prepared, state: State | None) -> None:
        def write() -> None:
            with self._all_or_nothing():
                self._write_catalog(commit.changes | {keys.PREPARED: None})

        self._require_sound()
        state = state or self._loaded(commit.changes)
        self._minding_reserve(write, adds_rows=False)
        if state.tokens != self.state.tokens:
            self.on_tokens(state.tokens)
        self._publish(state, commit.number, commit.stamp, commit.changes)
        self._prepared = None

    def _abandon(self) -> None:
        """The commit that is prepared, if any, can no longer be decided on, or has been overtaken."""
        prepared = self._prepared
        if not prepared:
            return
        with disk.clear_errors(self.folder):
            self._minding_reserve(partial(self._catalog.commit, {keys.PREPARED: None}), adds_rows=False)
            self._prepared = None
            if self._is_whole():
                self.discard_files(dict.fromkeys(prepared.files))
            self._trim_tails()

    def _loaded(self, changes: Changes) -> State:
        """The state that the changes lead to, read from the files as far as it is not in memory."""
        stored, galleries = _Changed(self._catalog, changes), dict(self.state.galleries)
        records = {key: value for key, value in changes.items() if key.startswith(keys.GALLERIES)}
        for key in sorted(records, key=lambda key: records[key] is not None):  # the deleted ones first
            name = keys.gallery_name(key)
            known = galleries.pop(name, None)
            if records[key] is not None:
                galleries[name] = manifest.load_gallery(self.folder, key, stored, known)
        meta = manifest.read_meta(stored.get(keys.META))
        tokens = changes.get(keys.TOKENS) or self.state.tokens
        return State(galleries, meta["next_enrolment"], meta["unerased_since"], tokens)

    def _loaded_whole(self, changes: Changes) -> State:
        state = self._loaded(changes)
        for name, gallery in state.galleries.items():
            if gallery.damage and keys.gallery(name) in changes:
                self._sweep()  # so that the files are fetched again
                raise DamageError(f"gallery {name!r} arrived damaged: {gallery.damage}")
        return state

    # Leading

    def lead(self, leader: Committer) -> None:
        self._abandon()
        first_number = max(self.next_number(), self.last_commit) + _NUMBERS_SKIPPED
        self.next_number = itertools.count(first_number).__next__
        self.leader = leader

    @property
    def takes_no_writes(self) -> bool:
        leader = self.leader
        return leader is None or bool(leader.refusal())

    def _leading(self) -> Committer:
        if leader := self.leader:
            return leader
        raise UnavailableError("this member has ceased to lead the cluster; try again")

    def require_writable(self) -> None:
        self._require_sound()
        if refusal := self._leading().refusal():
            raise UnavailableError(refusal)

    def commit(self, drafts: Sequence[Draft]) -> None:
        self._require_sound()
        leader, number, state = self._leading(), self.next_number(), drafts[-1].state
        changes = self._changes(drafts, number, leader.stamp())
        prepared, packed = _Prepared.of(changes), shipments.pack(changes)
        prepared.base, prepared.state = self.state, state
        appends = merged(
            each for draft in drafts for each in draft.appends if each.file_name in prepared.files
        )
        ends_erasure = drafts[-1].ends_erasure
        proposal = Proposal(
            number,
            Shipment(packed, appends, ends_erasure),
            file_bytes=sum(prepared.files.get(name, 0) for draft in drafts for name in draft.new_files),
            erased_since=self.state.unerased_since if ends_erasure else None,
            prepare=partial(self._record, prepared, packed, appends, any(each.adds_rows for each in drafts)),
            abandon=self._abandon,
            apply=self.apply,
        )
        leader.commit(proposal)
        with suppress(OSError):  # The write stands. The next erasure tries these files again.
            self.discard(drafts)

    def commit_tokens(self, tokens: bytes) -> None:
        """With the tokens that it has, this is a commit that only shows who holds the state."""
        self.commit([Draft(replace(self.state, tokens=tokens), self.folder, self.next_number)])

    def rewrite_catalog(self, unerased_since: float | None) -> None:
        self.require_writable()
        self._clean()
        if self._is_whole():
            draft = self.draft(replace(self.state, unerased_since=unerased_since))
            draft.ends_erasure = True
            self.commit([draft])

    def _clean(self) -> None:
        super().rewrite_catalog(self.state.unerased_since)

    def share(self, segment: Segment) -> None:
        if segment.block:
            self._leading().share(segment.file_name, segment.size_bytes)

    def confirm_erasure(self, timeout_s: float) -> None:
        self._leading().confirm_erasure(timeout_s)
        super().confirm_erasure(timeout_s)

    def records(self) -> bytes:
        """All that a member needs in order to `install` this state, but for the files."""
        records: Changes = {}
        for key, stored in self._catalog.scan(b""):
            is_lost_receipt = key.startswith(receipts.RECORD_PREFIXES) and not self.receipts.holds(key)
            if key not in _LOCAL_KEYS and not is_lost_receipt:
                with naming(f"{catalog.FILE_NAME} has a record that"):
                    records[key] = catalog.verified(key, stored)
        return shipments.pack(records)

    def read_file(self, name: str, start: int, end: int, piece_bytes: int) -> Iterator[bytes]:
        """Any thread may call this."""
        if not DATA_FILE.fullmatch(name):
            raise NotFoundError("only files of rows are given out")
        with naming(name), open(self.folder / name, "rb", buffering=0) as file:
            for offset in range(start, end, piece_bytes):
                yield os.pread(file.fileno(), min(piece_bytes, end - offset), offset)

    # Following

    def prepare(self, shipment: Shipment, fetch: Fetch) -> None:
        """The leader has built it on the state that is here."""
        self._require_sound()
        self._abandon()
        if shipment.ends_erasure:
            require(self._is_whole(), "erasure cannot finish while a gallery is damaged")
            self._clean()
        prepared = _Prepared.of(shipments.unpack(shipment.changes))
        with disk.clear_errors(self.folder):
            self._fetch_lacking(prepared.changes, fetch, but={each.file_name for each in shipment.appends})
            self._archive_departing(prepared.changes)
        self._record(prepared, shipment.changes, shipment.appends, bool(shipment.appends))

    def install(self, records: bytes, fetch: Fetch) -> None:
        """Go to a state that the leader has, in one commit, and erase what that state lacks."""
        self._require_sound()
        self._abandon()
        held = {key: stored for key, stored in self._catalog.scan(b"") if key not in _LOCAL_KEYS}
        wanted = shipments.unpack(records)
        changes: Changes = dict.fromkeys(held.keys() - wanted.keys())
        for key, value in wanted.items():
            # Every gallery is loaded, since a damaged one may have a sound record.
            if key.startswith((keys.META, keys.GALLERIES)) or held.get(key) != catalog.sealed(
                key, value or b""
            ):
                changes[key] = value
        with disk.clear_errors(self.folder):
            self._fetch_lacking(changes, fetch)
            self._archive_departing(changes)
            disk.sync(self.folder)
            self._take(_Prepared.of(changes), self._loaded_whole(changes))
        self._clean()

    def _archive_departing(self, changes: Changes) -> None:
        self.receipts.archive([key for key, value in changes.items() if value is None])

    def _fetch_lacking(self, changes: Changes, fetch: Fetch, but: Container[str] = ()) -> None:
        """The smallest first, since under a stream of writes the leader soon replaces those."""
        held = self._named_files()
        for file in sorted(manifest.named_files(changes), key=lambda file: file.size_bytes):
            start = held.get(file.name, 0)
            if start == file.size_bytes or file.name in but or self._has_arrived(file):
                continue
            if start:
                tails.write(
                    self.folder / file.name, start, b"".join(fetch(file.name, start, file.size_bytes))
                )
            else:
                self.receive(file.name, file.size_bytes, fetch)

    def _has_arrived(self, file: NamedFile) -> bool:
        """Whether it was shared ahead of its commit, or is a sound part of a damaged gallery.

        A tail that the state does not name may end in rows that were never committed, so it never counts.
        """
        path = self.folder / file.name
        if file.checksum is None or not path.exists() or path.stat().st_size != file.size_bytes:
            return False
        mapping = FileMap(path)
        try:
            with naming(file.name):
                if self._is_whole():  # Loading it verifies the rest.
                    return bundle.read_header(mapping.data)[2] == file.checksum
                return bundle.read(mapping.data).checksum == file.checksum
        except DamageError:
            return False
        finally:
            mapping.release()

    def receive(self, name: str, size_bytes: int, fetch: Fetch) -> None:
        """Fetch a file, and sync it but not its folder. Any thread may call this."""
        require(DATA_FILE.fullmatch(name))
        partial_path = self.folder / f"{name}.partial"  # A search may still have a damaged one mapped.
        with disk.clear_errors(self.folder):
            disk.require_room(self.folder, size_bytes)
            partial_path.unlink(missing_ok=True)
            with disk.new_file(partial_path) as file:
                file.writelines(fetch(name, 0, size_bytes))
            os.replace(partial_path, self.folder / name)
