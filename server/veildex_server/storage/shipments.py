"""A commit as it travels from a cluster's leader to the other members, and what a store asks of a leader."""

import struct
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from veildex_server.storage.draft import Append
from veildex_server.storage.manifest import Changes
from veildex_server.storage.state import Stamp

_ENTRY = struct.Struct("<Hq")  # the size of a key, and of its value or else -1

Fetch = Callable[[str, int, int], Iterable[bytes]]  # the leader's bytes of a file, from one offset to another


class Shipment(NamedTuple):
    """A member fetches whatever else the changes name."""

    changes: bytes  # to the catalog, packed
    appends: Sequence[Append] = ()
    ends_erasure: bool = False


class Proposal(NamedTuple):
    """A commit that the leader's own store has ready, and the steps by which that store takes it."""

    number: int
    shipment: Shipment
    file_bytes: int  # that a member may have to fetch
    erased_since: float | None  # when the oldest of what it erases was deleted
    prepare: Callable[[], None]
    abandon: Callable[[], None]
    apply: Callable[[], None]


class Committer(Protocol):
    def refusal(self) -> str:
        """Why it takes no writes just now, or nothing."""

    def stamp(self) -> Stamp: ...

    def commit(self, proposal: Proposal) -> None:
        """Return once every later call on any member will see it."""

    def share(self, name: str, size_bytes: int) -> None: ...

    def confirm_erasure(self, timeout_s: float) -> None: ...


def pack(changes: Changes) -> bytes:
    return b"".join(
        _ENTRY.pack(len(key), -1 if value is None else len(value)) + key + (value or b"")
        for key, value in changes.items()
    )


def unpack(data: bytes) -> Changes:
    changes: Changes = {}
    end = 0
    while end < len(data):
        key_size, value_size = _ENTRY.unpack_from(data, end)
        key_start = end + _ENTRY.size
        value_start = key_start + key_size
        end = value_start + max(value_size, 0)
        changes[data[key_start:value_start]] = None if value_size < 0 else data[value_start:end]
    return changes
