"""Every key that a cluster has in etcd, and the transactions on them. No key or value is about a subject.

Under /veildex/CLUSTER/:

    now/head            JSON: the last commit, the members, and which of them hold that commit
    now/leader          the leader's name, on its etcd lease. The revision that created it is the epoch.
    now/present/NAME    JSON: a running member's address, on its etcd lease
    now/stopped/NAME    says that the member stopped in good order, and so has no read lease
    terms/TERM          the last commit of an earlier leader

An etcd lease only says when to try another leader. Nothing is safe by it: each commit is fenced.
"""

import json
import secrets
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from veildex.errors import StateError
from veildex_server.cluster import etcd
from veildex_server.cluster.peers import Peers
from veildex_server.engine.replica import Position

# Raise it with any change to these keys, to the replication protos, or to the format of the data folder.
PROTOCOL = 1
PRESENCE_S = 2  # the shortest lease that etcd grants by default

Names = frozenset[str]


@dataclass(frozen=True)
class Head:
    cluster: str  # a random id
    secret_proof: str
    release: str  # of its last writer
    members: dict[str, str]  # the id of each one's folder
    holders: Names  # These have the commit on their disks. Only they may lead, or take a read lease.
    joining: Names = frozenset()  # These have yet to hold a commit, and do not count towards a majority.
    lapsing: Names = frozenset()  # No holders, but they may still have a read lease from an earlier head.
    unerased: dict[str, float] = field(
        default_factory=dict
    )  # who has missed an erasure, of how old a deletion
    term: str = ""
    number: int = 0

    @property
    def position(self) -> Position:
        return Position(self.term, self.number)

    def is_majority(self, names: Names) -> bool:
        """One that is joining counts from the first commit that it holds."""
        return 2 * len(names) > len(self.members.keys() - self.joining | names)

    def without(self, name: str) -> "Head":
        return replace(
            self,
            members={other: folder for other, folder in self.members.items() if other != name},
            holders=self.holders - {name},
            joining=self.joining - {name},
            unerased={other: since for other, since in self.unerased.items() if other != name},
        )

    def to_json(self) -> str:
        return json.dumps({"protocol": PROTOCOL, **vars(self)}, default=sorted)

    @classmethod
    def from_json(cls, text: str) -> "Head":
        values = json.loads(text)
        if (protocol := values.pop("protocol")) != PROTOCOL:
            raise StateError(
                f"the cluster runs veildex {values['release']} with protocol {protocol}, and this one has "
                f"protocol {PROTOCOL}; run the same release as the other members"
            )
        return cls(**values | {key: Names(values[key]) for key in ("holders", "joining", "lapsing")})


class ClusterView(NamedTuple):
    """The keys under now/, at one moment."""

    head: Head | None = None
    head_revision: int = 0
    leader: str = ""
    epoch: int = 0
    addresses: dict[str, str] = {}  # noqa: RUF012 (of the members that are running)
    stopped: Names = Names()
    has_us: bool = False  # It is this very process that is present under our name.

    @property
    def running_holders(self) -> Names:
        return self.head.holders.intersection(self.addresses) if self.head else Names()


class Registry:
    """As one member uses it. Every method raises `UnavailableError` if etcd does not answer."""

    def __init__(self, client: etcd.Etcd, cluster: str, member: str, address: str, peers: Peers) -> None:
        self._etcd, self._member, self._peers = client, member, peers
        self._now, self._terms = f"/veildex/{cluster}/now/", f"/veildex/{cluster}/terms/"
        self._head, self._leader = f"{self._now}head", f"{self._now}leader"
        self._present, self._stopped = f"{self._now}present/", f"{self._now}stopped/"
        presence = {
            "address": address,
            "proof": peers.address_proof(address),
            "process": secrets.token_hex(8),
        }
        self._presence = json.dumps(presence)
        self._lease = 0

    def _transact(self, when: list[etcd.Clause], then: list[etcd.Clause]) -> ClusterView:
        """Returns the keys as it left them, whether or not its conditions held."""
        read = etcd.get_under(self._now)
        entries = self._etcd.transact(when, [*then, read], [read]).entries
        head, leader = entries.get(self._head), entries.get(self._leader)
        present = _under(self._present, entries)
        try:
            return ClusterView(
                Head.from_json(head.value) if head else None,
                head.modified if head else 0,
                leader.value if leader else "",
                leader.created if leader else 0,
                self._proven_addresses(present),
                Names(_under(self._stopped, entries)),
                present.get(self._member) == self._presence,
            )
        except (ValueError, KeyError, TypeError, AttributeError):
            raise StateError(f"etcd has keys under {self._now} that veildex did not write") from None

    def _proven_addresses(self, present: dict[str, str]) -> dict[str, str]:
        """Tokens and templates go to these, so it is not enough to be able to write to etcd."""
        records = {name: json.loads(text) for name, text in present.items()}
        return {
            name: record["address"]
            for name, record in records.items()
            if record["proof"] == self._peers.address_proof(record["address"])
        }

    def read(self) -> ClusterView:
        return self._transact([], [])

    def found(self, head: Head, replacing: ClusterView) -> ClusterView:
        return self._transact(
            [etcd.modified_at(self._head, replacing.head_revision)], [etcd.put(self._head, head.to_json())]
        )

    def last_of_term(self, term: str) -> int:
        """The number of its last commit, or 0 if etcd knows of none."""
        key = self._terms + term
        entry = self._etcd.transact([], [etcd.get_under(key)], []).entries.get(key)
        return int(entry.value) if entry else 0

    # Presence

    def enter(self) -> ClusterView:
        """Be present under our name, unless another process is."""
        if not self.keep_alive():
            self._lease = self._etcd.grant_lease(PRESENCE_S)
        key = self._present + self._member
        return self._transact(
            [etcd.created_at(key, 0)],
            [etcd.put(key, self._presence, self._lease), etcd.delete(self._stopped + self._member)],
        )

    def keep_alive(self) -> bool:
        return bool(self._lease) and self._etcd.keep_alive(self._lease)

    def leave(self) -> None:
        """Only once our read lease has ended for good."""
        key = self._present + self._member
        self._transact(
            [etcd.has_value(key, self._presence)],
            [etcd.delete(key), etcd.put(self._stopped + self._member, "")],
        )

    # Leading

    def claim(self, view: ClusterView) -> ClusterView:
        """Become the leader, if there is none and the head is still that of the view."""
        return self._transact(
            [etcd.created_at(self._leader, 0), etcd.modified_at(self._head, view.head_revision)],
            [etcd.put(self._leader, self._member, self._lease)],
        )

    def release(self, epoch: int) -> None:
        self._transact([etcd.created_at(self._leader, epoch)], [etcd.delete(self._leader)])

    def fence(self, epoch: int, head_revision: int) -> list[etcd.Clause]:
        """The conditions that a deposed leader cannot meet."""
        return [etcd.created_at(self._leader, epoch), etcd.modified_at(self._head, head_revision)]

    def advance(self, epoch: int, head_revision: int, old: Head, new: Head) -> ClusterView:
        """Replace the head. This is the commit, and to send it twice does no harm."""
        writes = [etcd.put(self._head, new.to_json())]
        if old.term and new.term != old.term:
            writes.append(etcd.put(self._terms + old.term, str(old.number)))
        return self._transact(self.fence(epoch, head_revision), writes)


def _under(prefix: str, entries: dict[str, etcd.Entry]) -> dict[str, str]:
    return {key.removeprefix(prefix): entry.value for key, entry in entries.items() if key.startswith(prefix)}
