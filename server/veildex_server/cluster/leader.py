"""One member's time as the leader: it admits followers, commits through them, and knows when to give way."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from functools import partial

from veildex.errors import DeadlineError, NotFoundError, StateError, UnavailableError, VeildexError
from veildex.v1 import replication_pb2 as pb
from veildex_server.cluster.catching_up import CatchUp
from veildex_server.cluster.commits import Commits, patience_s
from veildex_server.cluster.links import Link, for_log
from veildex_server.cluster.registry import ClusterView, Names, Registry
from veildex_server.engine.replica import Proposal, ReplicaEngine, Stamp

_log = logging.getLogger(__name__)
_TICK_S = 0.1
_GATHER_S = 0.5  # A holder that is left out of the first commit costs it a whole lease.
_MINORITY_S_MAX = 3.0  # After so long without a majority, another holder may have better luck.
_RETRY_S = 1.0
_DRAIN_S = 0.5
_MEMBERS_MAX = 9


class Leader:
    def __init__(self, name: str, engine: ReplicaEngine, registry: Registry, elected: ClusterView) -> None:
        self.epoch, self.ended_because = elected.epoch, ""
        self.is_handing_over = False
        self.writes_in_hand = 0  # The event loop counts them, but for those that may take minutes.
        self._name, self._engine, self._view = name, engine, elected
        self._commits = Commits(name, registry, elected, self.resign)
        self._links: dict[str, Link] = {}  # Both are replaced whole, so that any thread may read them.
        self._enlisted: dict[str, Link] = {}  # those that have caught up, and take part in commits
        self._is_established = False
        self._changed = threading.Event()

    def _followers(self) -> list[Link]:
        return [link for link in self._enlisted.values() if not link.closed_because]

    def _in_step(self) -> Names:
        return Names([self._name, *(link.member for link in self._followers())])

    def _catching_up(self) -> Names:
        return Names(name for name, link in self._links.items() if not link.closed_because) - self._in_step()

    def successors(self) -> list[Link]:
        return [link for link in self._followers() if link.member in self._commits.head.holders]

    def _require_office(self) -> None:
        if self.ended_because:
            raise UnavailableError(self.refusal())

    # The term

    def run(self, first_tokens: Callable[[], bytes]) -> None:
        """Lead until that is over."""
        began = had_majority_at = time.monotonic()
        while not self.ended_because:
            self._changed.clear()
            now, in_step = time.monotonic(), self._in_step()
            if self._commits.no_majority(in_step):
                if now - had_majority_at > _MINORITY_S_MAX and self._view.running_holders - in_step:
                    self.resign("it cannot reach a majority")
            else:
                had_majority_at = now
                is_gathering = now - began < _GATHER_S and self._view.running_holders - in_step
                if not is_gathering and self._is_head_outdated(in_step):
                    self._commit_nothing(first_tokens)
            self._give_way_if_unfit()
            self._changed.wait(_TICK_S)

    def _is_head_outdated(self, in_step: Names) -> bool:
        head, stamp = self._commits.head, self._engine.stamp
        is_stamped = stamp is not None and stamp.members == sorted(head.members)
        return not self._is_established or not is_stamped or head.holders != in_step

    def _commit_nothing(self, first_tokens: Callable[[], bytes]) -> None:
        try:
            self._engine.commit_nothing(first_tokens)
        except UnavailableError:  # We have resigned, or lost the majority.
            return
        except VeildexError as error:
            _log.error("the leader cannot commit: %s", error)
            if self._view.running_holders - {self._name}:
                self.resign("it cannot commit")
            time.sleep(_RETRY_S)

    def _give_way_if_unfit(self) -> None:
        """As a follower, a damaged member fetches its files again."""
        is_unfit = self._engine.damaged_galleries or self._engine.writes_stopped
        if is_unfit and any(not link.is_damaged for link in self.successors()):
            self.hand_over("its folder is damaged")

    def observe(self, view: ClusterView) -> None:
        """Take note of what etcd says. It never blocks."""
        self._view = view
        if view.epoch != self.epoch:
            self.resign("its lease in etcd ran out")
        if self._commits.is_stuck and self._view.running_holders - {self._name}:
            self.resign("its disk does not answer")
        for link in self._links.values():
            link.close_if_silent()
        for link in self._followers():
            if link.is_damaged and not self._engine.damaged_galleries:
                link.close("it has a damaged gallery to fetch again")

    def hand_over(self, because: str, drain_s: float = _DRAIN_S) -> None:
        """Resign, after the writes in hand. Those that come meanwhile wait for the next leader."""
        self.is_handing_over, give_up_at = True, time.monotonic() + drain_s
        while self.writes_in_hand and time.monotonic() < give_up_at:
            time.sleep(0.002)
        self._engine.between_commits(partial(self.resign, because))

    def resign(self, because: str) -> None:
        self.ended_because = self.ended_because or because
        for link in self._links.values():
            link.close("the leader has resigned")
        self._changed.set()

    # What the store asks of a leader

    def refusal(self) -> str:
        if self.ended_because:
            return f"{self._name!r} has ceased to lead, as {self.ended_because}; try again"
        # Until its first commit, a member may still be serving what an earlier leader's last one deleted.
        waiting = "" if self._is_established else "a new leader is taking office; try again"
        return self._commits.no_majority(self._in_step()) or waiting

    def stamp(self) -> Stamp:
        head = self._commits.head
        return Stamp(head.cluster, self._commits.term, sorted(head.members), self._engine.latest_write_time)

    def commit(self, proposal: Proposal) -> None:
        self._require_office()
        self._commits.commit(proposal, self._followers())
        self._is_established = True

    def share(self, name: str, size_bytes: int) -> None:
        order = pb.FollowResponse.Share(file=name, size_bytes=size_bytes)
        for link, reply in [(link, link.order(share=order)) for link in self._followers()]:
            with suppress(UnavailableError):  # It will fetch the file as it catches up.
                link.require(reply, patience_s(size_bytes))

    def confirm_erasure(self, timeout_s: float) -> None:
        give_up_at = time.monotonic() + timeout_s
        while missing := self._commits.head.unerased.keys() | self._catching_up():
            self._require_office()
            if not missing <= self._catching_up() or time.monotonic() > give_up_at:
                raise StateError(
                    f"erased everywhere but on {', '.join(sorted(missing))}; a member erases on its return, "
                    "so purge again then, or else remove it from the cluster and destroy its disk"
                )
            time.sleep(_TICK_S)
        replies = {link.member: link.order(await_readers=True) for link in self._followers()}
        wait(replies.values(), timeout_s)
        self._require_office()
        running = self._commits.head.members.keys() & self._view.addresses.keys() - {self._name}
        if reading := running - {name for name, reply in replies.items() if reply.done() and reply.result()}:
            raise DeadlineError(
                f"the files are removed, but a backup or export on {', '.join(sorted(reading))} "
                "may still read them; purge again later"
            )

    # Members

    def admit(self, link: Link) -> None:
        """Take a member that has said hello. It never blocks, and calls do not overlap."""
        if earlier := self._links.get(link.member):
            earlier.close("it has connected again")
        self._links = self._links | {link.member: link}
        if self.ended_because:
            return link.close("the leader has resigned")
        threading.Thread(target=self._bring_in, args=[link], name="catch-up", daemon=True).start()

    def _bring_in(self, link: Link) -> None:
        try:
            if not self._engine.between_commits(partial(self._register, link)):
                CatchUp(self._engine, link, self._require_office).run(partial(self._enlist, link))
        except Exception as error:
            link.close(for_log(error))

    def _register(self, link: Link) -> bool:
        """List the member before it gets any data, so that an erasure knows of it. True if it has all."""
        self._require_office()
        head, name, folder_id = self._commits.head, link.member, link.hello.folder_id
        is_listed, damaged = head.members.get(name) == folder_id, self._engine.damaged_galleries
        is_current = is_listed and name in head.holders and link.position == head.position
        if is_current and (damaged or not link.is_damaged):
            self._enlist(link)
            return True
        if damaged:
            raise StateError(
                f"the leader's gallery {min(damaged)!r} is damaged, so it cannot be copied; drop it"
            )
        if not head.number:
            raise UnavailableError("the cluster is being founded")
        if not is_listed:
            if link.position.number:
                raise StateError(f"the member {name!r} has been removed")
            members = head.members | {name: folder_id}
            if len(members) > _MEMBERS_MAX:
                raise StateError(f"a cluster has at most {_MEMBERS_MAX} members")
            # An empty folder under a member's name replaces a lost one, and the majority stays as it was.
            is_new = name not in head.members
            joining = head.joining | {name} if is_new else head.joining
            self._commits.amend(replace(head.without(name), members=members, joining=joining))
            _log.info("the member %r %s", name, "is joining" if is_new else "has a new folder")
        return False

    def _enlist(self, link: Link) -> None:
        if not link.closed_because:
            self._enlisted = self._enlisted | {link.member: link}
            self._changed.set()

    def remove(self, name: str) -> None:
        """Any member but ourselves."""

        def amend() -> None:
            self._require_office()
            if name not in self._commits.head.members:
                raise NotFoundError(f"the cluster has no member {name!r}")
            if link := self._links.get(name):
                link.close("it has been removed")
            self._commits.amend(self._commits.head.without(name))

        self._engine.between_commits(amend)
        _log.info("the member %r has been removed", name)
        with suppress(UnavailableError):  # So that a member left alone may at once be a single server again.
            self._engine.commit_nothing(bytes)
