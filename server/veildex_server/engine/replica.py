"""The engine of a cluster's member: what `cluster` may ask of the data folder, beyond what any client may."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from veildex.errors import DamageError, FolderError, UnavailableError
from veildex_server.engine.engine import Engine
from veildex_server.storage.disk import HUGE_PAGE_BYTES
from veildex_server.storage.draft import Append, Draft
from veildex_server.storage.replica import Identity, ReplicaStore
from veildex_server.storage.shipments import Committer, Fetch, Proposal, Shipment
from veildex_server.storage.state import Stamp
from veildex_server.storage.store import TOKENS_FILE_NAME

__all__ = [
    "TOKENS_FILE_NAME",
    "Append",
    "Identity",
    "Position",
    "Proposal",
    "ReplicaEngine",
    "Shipment",
    "Stamp",
    "detach",
]

T = TypeVar("T")


class Position(NamedTuple):
    """A commit of a cluster's. A folder that has none is at `("", 0)`."""

    term: str
    number: int


class ReplicaEngine(Engine):
    _store_class = ReplicaStore
    _store: ReplicaStore

    @property
    def identity(self) -> Identity | None:
        return self._store.identity

    @property
    def stamp(self) -> Stamp | None:
        return self._store.stamp

    @property
    def last_commit(self) -> int:
        """Its state is visible by the time that this says so."""
        return self._store.last_commit

    @property
    def position(self) -> Position:
        """While a commit is being applied, only its number is sure."""
        return Position(self.stamp.term, self.last_commit) if self.stamp else Position("", 0)

    @property
    def has_data(self) -> bool:
        state = self._store.state
        return bool(state.galleries) or state.next_enrolment > 1

    @property
    def damaged_galleries(self) -> set[str]:
        return {name for name, gallery in self._store.state.galleries.items() if gallery.damage}

    @property
    def writes_stopped(self) -> bool:
        return self._store.writes_stopped

    def _settled_until(self) -> float:
        """This member cannot know what writes the leader has in hand, but they are later than its last."""
        return self.stamp.made_at if self.stamp else 0.0

    def between_commits(self, action: Callable[[], T]) -> T:
        """Run something on the writer's thread."""
        return self._writer.between_commits(action)

    def name_member(self, member: str) -> None:
        self.between_commits(partial(self._store.name_member, member))

    def settle(self, decided: Position) -> Future[None]:
        """Apply the commit that is prepared here, if it is this one."""

        def apply() -> None:
            if self._store.has_prepared(*decided):
                self._store.apply()

        return self._writer.begin_between_commits(apply)

    def has_prepared(self, position: Position) -> bool:
        return self._store.has_prepared(*position)

    # Tokens. To the engine they are only bytes.

    def watch_tokens(self, on_tokens: Callable[[bytes], None]) -> None:
        """Be told of the tokens that there are, and of each change before it is acknowledged."""
        self._store.on_tokens = on_tokens
        if self._store.state.tokens:
            on_tokens(self._store.state.tokens)

    def replace_tokens(self, old: bytes, new: bytes) -> None:
        def change(draft: Draft) -> None:
            if draft.state.tokens != old:
                raise UnavailableError("another leader changed the tokens meanwhile; try again")
            draft.set_tokens(new)

        self._writer.write(change)

    # Leading

    def lead(self, leader: Committer) -> None:
        self._writer.keep_times_after(self._settled_until())
        self.between_commits(partial(self._store.lead, leader))

    def cease_leading(self) -> None:
        """Returns once the commit in hand is over."""
        self.between_commits(partial(setattr, self._store, "leader", None))

    @property
    def latest_write_time(self) -> float:
        return self._writer.latest_time

    def commit_nothing(self, first_tokens: Callable[[], bytes]) -> None:
        """Make a commit that only shows who holds the state. A cluster's first also brings its tokens."""
        self.between_commits(lambda: self._store.commit_tokens(self._store.state.tokens or first_tokens()))

    def records(self) -> bytes:
        """For another member's `install`. Call it between commits."""
        try:
            return self._store.records()
        except DamageError:
            self.suspect_damage()
            raise

    def archived_receipts(self, after_row: int, since: float) -> tuple[int, list[tuple[bytes, bytes]]]:
        return self._store.receipts.page(after_row, since)

    def read_file(self, name: str, start: int, end: int) -> Iterator[bytes]:
        try:
            yield from self._store.read_file(name, start, end, HUGE_PAGE_BYTES)
        except DamageError:
            galleries = self._store.state.galleries.values()
            if not any(file.file_name == name for gallery in galleries for file in gallery.files()):
                raise UnavailableError(f"the leader has replaced {name} meanwhile") from None
            self.suspect_damage()
            raise

    def suspect_damage(self) -> None:
        self._maintenance.suspect_damage()

    # Following

    def prepare(self, shipment: Shipment, fetch: Fetch) -> None:
        self.between_commits(partial(self._store.prepare, shipment, fetch))

    def install(self, records: bytes, fetch: Fetch) -> None:
        self.between_commits(partial(self._store.install, records, fetch))

    def keep_receipts(self, entries: list[tuple[bytes, bytes]]) -> None:
        self._store.receipts.keep(entries)

    def receive(self, name: str, size_bytes: int, fetch: Fetch) -> None:
        self._store.receive(name, size_bytes, fetch)

    def wait_for_readers(self, timeout_s: float) -> bool:
        """Until nobody reads a file that has been erased. False if that took too long."""
        return self._store.leases.wait_for_readers(timeout_s)


def detach(folder: Path, confirm: Callable[[float], None]) -> None:
    """Make a stopped member's folder a single server's. `confirm` gets the time of its last write."""
    with closing(ReplicaStore(folder)) as store:
        if not store.latest_stamp:
            raise FolderError(f"{folder} is not the folder of a cluster's member")
        confirm(store.latest_stamp.made_at)
        store.apply()  # What is prepared may have been acknowledged.
        store.leave_cluster()
