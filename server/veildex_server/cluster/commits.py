"""How the leader changes the head: a commit in its three steps, or an amendment to the members.

All of it runs on the writer's thread, so there is one change at a time.
"""

import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from importlib.metadata import version
from secrets import token_hex

import tenacity

from veildex.errors import UnavailableError
from veildex.v1 import replication_pb2 as pb
from veildex_server.cluster.lease import LAPSE_S
from veildex_server.cluster.links import Link
from veildex_server.cluster.registry import ClusterView, Head, Names, Registry
from veildex_server.engine.replica import Proposal

_STRAGGLER_S_MIN = 1.0  # how long a commit that has its majority waits for the rest
_STUCK_S = 30.0  # A step that takes so long is waiting for a disk that has hung.
_BYTES_PER_S_MIN = 1 << 20
_ETCD_PATIENCE_S = 5.0
_RELEASE = version("veildex")


def patience_s(size_bytes: int) -> float:
    return _STUCK_S + size_bytes / _BYTES_PER_S_MIN


class Commits:
    def __init__(
        self, name: str, registry: Registry, elected: ClusterView, resign: Callable[[str], None]
    ) -> None:
        assert elected.head
        self.head, self.term = elected.head, token_hex(8)
        self._name, self._registry, self._resign = name, registry, resign
        self._epoch, self._head_revision = elected.epoch, elected.head_revision
        self._stuck_at = math.inf
        self._leased = self.head.holders | self.head.lapsing  # all who may have a read lease

    def no_majority(self, names: Names) -> str:
        """Why a commit that only these hold is not enough, or nothing."""
        if self.head.is_majority(names):
            return ""
        away = ", ".join(sorted(self.head.members.keys() - self.head.joining - names))
        return f"a write needs a majority of the cluster's members, and these are away: {away}"

    def commit(self, proposal: Proposal, links: Iterable[Link]) -> None:
        holding = self._prepare(proposal, links)
        holders = self._names(holding)
        head = replace(self.head, term=self.term, number=proposal.number, holders=holders)
        missed = {} if proposal.erased_since is None else dict.fromkeys(head.members, proposal.erased_since)
        # A member erases as it catches up, so a holder owes nothing.
        unerased = {name: since for name, since in (missed | head.unerased).items() if name not in holders}
        stopped = self._advance(replace(head, joining=head.joining - holders, unerased=unerased))

        lapsed_at, order = (
            time.monotonic() + LAPSE_S,
            pb.FollowResponse.Apply(term=self.term, number=head.number),
        )
        applying = {link.order(apply=order): link for link in holding}
        try:
            self._on_own_disk(proposal.apply)
        except Exception as error:
            self._resign(f"it cannot apply a commit: {error}")
            raise UnavailableError("the leader's disk failed during a write, which stands") from None
        wait(applying, lapsed_at - time.monotonic())
        self._outwait(self._names(_succeeded(applying)) | stopped, lapsed_at)

    def amend(self, head: Head) -> None:
        """Change who the members are. etcd alone decides that, so it needs no majority of them."""
        stopped = self._advance(head)
        self._outwait(head.holders | stopped, time.monotonic() + LAPSE_S)

    def _on_own_disk(self, step: Callable[[], None]) -> None:
        self._stuck_at = time.monotonic() + _STUCK_S
        try:
            step()
        finally:
            self._stuck_at = math.inf

    @property
    def is_stuck(self) -> bool:
        """Any thread may ask."""
        return time.monotonic() > self._stuck_at

    def _names(self, links: Iterable[Link]) -> Names:
        return Names([self._name, *(link.member for link in links)])

    def _prepare(self, proposal: Proposal, links: Iterable[Link]) -> list[Link]:
        """Returns those that have it on their disks, who with us are a majority."""
        shipment, began = proposal.shipment, time.monotonic()
        order = pb.FollowResponse.Prepare(changes=shipment.changes, ends_erasure=shipment.ends_erasure)
        for append in shipment.appends:
            order.appends.add(file=append.file_name, offset=append.offset, data=append.data)
        preparing = {link.order(prepare=order): link for link in links}
        self._on_own_disk(proposal.prepare)

        give_up_at, waiting = began + patience_s(proposal.file_bytes), set(preparing)
        while waiting and (now := time.monotonic()) < give_up_at:
            holding = [link for reply, link in preparing.items() if reply not in waiting and reply.result()]
            if not self.no_majority(self._names(holding)):
                give_up_at = min(give_up_at, now + max(_STRAGGLER_S_MIN, now - began))
            waiting = wait(waiting, give_up_at - now, FIRST_COMPLETED).not_done
        holding = _succeeded(preparing)
        if refusal := self.no_majority(self._names(holding)):
            proposal.abandon()
            raise UnavailableError(refusal)
        return holding

    def _advance(self, head: Head) -> Names:
        """Returns the members that had stopped by then. If it fails we resign, and the head will tell."""
        head = replace(head, lapsing=self._leased - head.holders, release=_RELEASE)
        attempts = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(UnavailableError),
            stop=tenacity.stop_after_delay(_ETCD_PATIENCE_S),
            wait=tenacity.wait_fixed(0.05),
            reraise=True,
        )
        try:
            view = attempts(self._registry.advance, self._epoch, self._head_revision, self.head, head)
            if view.head != head:
                raise UnavailableError("etcd has another leader, or none")
        except Exception as error:
            self._resign(str(error))
            raise UnavailableError(
                f"the leader lost its place during a write, which may stand: {error}"
            ) from None
        self.head, self._head_revision = head, view.head_revision
        return view.stopped

    def _outwait(self, current: Names, lapsed_at: float) -> None:
        """Return once none but the `current` can serve a read."""
        if self._leased - current:
            time.sleep(max(lapsed_at - time.monotonic(), 0))
        self._leased = self.head.holders


def _succeeded(replies: dict[Future[bool], Link]) -> list[Link]:
    """The rest have fallen behind, and must catch up."""
    for reply, link in replies.items():
        if not reply.done():
            link.close("it is too slow")
    return [link for reply, link in replies.items() if reply.result()]
