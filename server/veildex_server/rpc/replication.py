"""ReplicationService: the streams that members open to one another. They show no token."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any, NoReturn

import grpc

from veildex import wire
from veildex.errors import AuthenticationError, UnavailableError, VeildexError
from veildex.v1 import replication_pb2 as pb
from veildex.v1.types_pb2 import AuditHistory
from veildex_server.cluster.leader import Leader
from veildex_server.cluster.links import Link
from veildex_server.cluster.member import Member
from veildex_server.cluster.peers import CREDENTIAL_KEY, Peers
from veildex_server.engine.replica import ReplicaEngine
from veildex_server.engine.values import CallerCheck
from veildex_server.rpc import history
from veildex_server.rpc.audit import Audit

_SERVICE = pb.DESCRIPTOR.services_by_name["ReplicationService"]
NAME = _SERVICE.full_name


async def _abort(context: Any, error: VeildexError) -> NoReturn:
    await context.abort(grpc.StatusCode[error.status], str(error))
    raise AssertionError("abort raises")


class Replication:
    def __init__(self, member: Member, engine: ReplicaEngine, peers: Peers, log: Audit) -> None:
        self._member, self._engine, self._peers, self._log = member, engine, peers, log

    def handlers(self) -> dict[str, Any]:
        """All take a stream, so that nothing is read from a caller who is no member."""
        serialise, handler = pb.FollowResponse.SerializeToString, grpc.stream_stream_rpc_method_handler
        return {
            "Follow": handler(self._follow, pb.FollowRequest.FromString, serialise),
            "Fetch": handler(self._fetch, pb.FetchRequest.FromString, pb.FetchResponse.SerializeToString),
            "ReadAudit": handler(
                self._read_audit, pb.ReadAuditRequest.FromString, pb.ReadAuditResponse.SerializeToString
            ),
        }

    async def _first_request(self, requests: AsyncIterator[Any], context: Any) -> Any:
        credential = dict(context.invocation_metadata()).get(CREDENTIAL_KEY, "")
        if not self._peers.is_credential(credential):
            await _abort(context, AuthenticationError("only a member of the cluster may call this"))
        return await anext(requests, None) or await _abort(context, UnavailableError("the stream has ended"))

    async def _follow(self, requests: AsyncIterator[pb.FollowRequest], context: Any) -> None:
        first, leader = await self._first_request(requests, context), self._member.role
        if not isinstance(leader, Leader) or leader.epoch != first.hello.epoch:
            await _abort(context, UnavailableError(f"{self._member.name!r} does not lead just now"))
        orders: asyncio.Queue[pb.FollowResponse | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        link = Link(first, lambda order: loop.call_soon_threadsafe(orders.put_nowait, order))
        hearing = loop.create_task(self._hear(requests, link))
        try:
            leader.admit(link)
            while (order := await orders.get()) and not link.closed_because:
                await context.write(order)
        except grpc.aio.BaseError:  # An order could not be sent, so the member has gone.
            return
        finally:
            link.close("its stream has ended")
            hearing.cancel()
        await _abort(context, UnavailableError(f"the leader let it go, as {link.closed_because}"))

    async def _hear(self, replies: AsyncIterator[pb.FollowRequest], link: Link) -> None:
        try:
            async for reply in replies:
                if reply.suspects_leader:
                    self._engine.suspect_damage()
                link.hear(reply)
        finally:
            link.close("its stream has ended")

    async def _fetch(self, requests: AsyncIterator[pb.FetchRequest], context: Any) -> None:
        request = await self._first_request(requests, context)
        pieces = self._engine.read_file(request.file, request.start, request.end)
        try:
            while data := await asyncio.to_thread(next, pieces, b""):
                await context.write(pb.FetchResponse(data=data))
        except grpc.aio.BaseError:
            return
        except VeildexError as error:
            await _abort(context, error)

    async def _read_audit(self, requests: AsyncIterator[pb.ReadAuditRequest], context: Any) -> None:
        request = await self._first_request(requests, context)
        try:
            own = await asyncio.to_thread(history.read, self._log, request.enrolments, lambda: None)
            for part in history.parts(own):
                await context.write(pb.ReadAuditResponse(history=part))
        except grpc.aio.BaseError:
            return
        except VeildexError as error:
            await _abort(context, error)

    def _history_at(self, address: str | None, enrolments: Sequence[int], _: CallerCheck) -> AuditHistory:
        if address is None:
            raise UnavailableError("it is not running")
        path, whole = wire.path(_SERVICE.methods_by_name["ReadAudit"]), AuditHistory()
        with self._peers.channel(address) as channel:
            call = channel.unary_stream(
                path, pb.ReadAuditRequest.SerializeToString, pb.ReadAuditResponse.FromString
            )
            try:
                for response in call(
                    pb.ReadAuditRequest(enrolments=enrolments), metadata=self._peers.metadata
                ):
                    whole.MergeFrom(response.history)
            except grpc.RpcError:
                raise UnavailableError("it did not answer") from None
        return whole

    def read_history(self, enrolments: Sequence[int], check_caller: CallerCheck) -> AuditHistory:
        """Each member has logged only the calls that it served."""
        view = self._member.view
        assert view.head
        readers: dict[str, history.Reader] = {
            name: partial(self._history_at, view.addresses.get(name)) for name in sorted(view.head.members)
        }
        readers[self._member.name] = partial(history.read, self._log)
        return history.read_all(readers, enrolments, check_caller)
