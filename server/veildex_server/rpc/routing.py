"""Calls to a cluster's member: a read needs the lease, and a write needs the leader."""

import asyncio
import time
from typing import Any, NamedTuple

import grpc

from veildex.errors import DamageError, UnavailableError
from veildex_server.cluster.leader import Leader
from veildex_server.cluster.lease import clock
from veildex_server.cluster.member import Member
from veildex_server.cluster.peers import CREDENTIAL_KEY, Peers
from veildex_server.rpc.forwarding import Forwarder, NotSentError
from veildex_server.rpc.guard import ServerCall
from veildex_server.rpc.handlers import Handlers, Serve, Shape
from veildex_server.rpc.policy import Queue

_POLL_S = (0.005, 0.1)  # with one call waiting, and at most
_LEASE_WAIT_S = 2.0  # from its lapse. etcd elects a leader of its own in less.
_LEADER_WAIT_S = 6.0  # A leader that has died is replaced in less.
_PEER_KEY, _EPOCH_KEY = "veildex-peer", "veildex-epoch"  # in the metadata of a forwarded call


class _OtherLeader(NamedTuple):
    """Another member that leads."""

    epoch: int
    channel: grpc.Channel


class Router:
    """Says whether and where a call can be answered. Only `may_read` is for other threads than the loop."""

    def __init__(self, member: Member, peers: Peers, stale_reads_s: float) -> None:
        self.member, self.peers, self._stale_reads_s = member, peers, stale_reads_s
        self._waiting = 0
        self._remote: _OtherLeader | None = None

    def may_read(self) -> bool:
        return clock() < self.member.lease.until + self._stale_reads_s

    async def _pause(self) -> None:
        """The more that wait, the less often each looks."""
        self._waiting += 1
        try:
            await asyncio.sleep(min(_POLL_S[0] * (1 + self._waiting / 16), _POLL_S[1]))
        finally:
            self._waiting -= 1

    async def wait_for_lease(self) -> None:
        member = self.member
        while not self.may_read():
            if clock() > member.lease.until + _LEASE_WAIT_S:
                raise UnavailableError(f"the member {member.name!r} cannot serve: {member.why_not_serving()}")
            await self._pause()

    async def leader(self, needs_majority: bool, later_than: int) -> Leader | _OtherLeader:
        give_up_at = time.monotonic() + _LEADER_WAIT_S
        while True:
            try:
                return self._leader_now(needs_majority, later_than)
            except UnavailableError:
                if time.monotonic() > give_up_at:
                    raise
            await self._pause()

    def _leader_now(self, needs_majority: bool, later_than: int) -> Leader | _OtherLeader:
        member, view = self.member, self.member.view
        if isinstance(leader := member.role, Leader):
            if leader.is_handing_over or leader.ended_because:
                raise UnavailableError("the leader is stepping down; try again")
            if needs_majority and (refusal := leader.refusal()):
                raise UnavailableError(refusal)
            if not member.lease.is_held():
                raise UnavailableError(f"the leader cannot serve: {member.why_not_serving()}")
            return leader
        # A call moves only to a later leader than its sender knew of, so it cannot go round in circles.
        if view.leader == member.name or view.leader not in view.addresses or view.epoch <= later_than:
            raise UnavailableError(member.trouble or "no leader can be reached just now; try again")
        if not self._remote or self._remote.epoch != view.epoch:  # The old channel goes with its last call.
            self._remote = _OtherLeader(view.epoch, self.peers.channel(view.addresses[view.leader]))
        return self._remote


class MemberHandlers(Handlers):
    def __init__(self, router: Router, *parts: Any) -> None:
        super().__init__(*parts)
        self._router, self._forwarder = router, Forwarder()

    async def _run(self, call: ServerCall, shape: Shape, serve: Serve) -> bytes | None:
        if not self._router.may_read():  # Without the lease, not even the tokens are known to be current.
            await self._router.wait_for_lease()
        if call.method.policy.writes:
            return await self._write(call, shape, serve)
        self._guard.admit(call)
        return await self._answer_here(call, shape, serve)

    async def _answer_here(self, call: ServerCall, shape: Shape, serve: Serve) -> bytes | None:
        try:
            return await shape(call, serve)
        except DamageError as error:
            member = self._router.member
            if member.view.running_holders <= {member.name}:
                raise
            raise UnavailableError(f"on {member.name!r}, which will try to fetch it again, {error}") from None

    async def _write(self, call: ServerCall, shape: Shape, serve: Serve) -> bytes | None:
        metadata, policy, later_than = dict(call.context.invocation_metadata()), call.method.policy, 0
        if self._router.peers.is_credential(metadata.get(CREDENTIAL_KEY, "")):
            call.peer, later_than = metadata[_PEER_KEY], int(metadata[_EPOCH_KEY])
        self._guard.admit(call)
        while isinstance(
            leader := await self._router.leader(policy.needs_majority, later_than), _OtherLeader
        ):
            passed_on = (
                *self._router.peers.metadata,
                ("authorization", metadata["authorization"]),
                (_PEER_KEY, call.peer),
                (_EPOCH_KEY, str(leader.epoch)),
            )
            try:
                return await self._forwarder.forward(call, leader.channel, passed_on)
            except NotSentError:
                later_than = leader.epoch
        is_brief = policy.queue is not Queue.UPKEEP
        leader.writes_in_hand += is_brief
        try:
            return await self._answer_here(call, shape, serve)
        finally:
            leader.writes_in_hand -= is_brief

    async def _read(self, call: ServerCall) -> bytes | None:
        data = call.unread.pop(0) if call.unread else await super()._read(call)
        if data is not None and not self._router.may_read():  # It may have come long after its call began.
            await self._router.wait_for_lease()
        return data
