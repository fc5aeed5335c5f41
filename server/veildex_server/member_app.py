"""Run a data folder as a member of a cluster. A single server imports nothing of this."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing

from veildex.v1.types_pb2 import AuditHistory
from veildex_server.app import Application
from veildex_server.cluster.follower import Follower
from veildex_server.cluster.member import Member
from veildex_server.cluster.peers import Peers
from veildex_server.engine.replica import TOKENS_FILE_NAME, ReplicaEngine
from veildex_server.engine.values import CallerCheck
from veildex_server.rpc import membership, replication, tokens
from veildex_server.rpc.routing import MemberHandlers, Router
from veildex_server.rpc.server import Server
from veildex_server.rpc.tls import Certificate
from veildex_server.settings import Settings

_START_S = 5.0  # A member that cannot serve by then says "ready" all the same, unless it is catching up.


class MemberApplication(Application):
    _engine_class = ReplicaEngine
    _engine: ReplicaEngine

    def __init__(self, settings: Settings, certificate: Certificate | None, parts: ExitStack) -> None:
        assert settings.cluster
        self._cluster, self._peers = settings.cluster, Peers(settings, settings.cluster)
        self._joined_at = 0.0
        super().__init__(settings, certificate, parts)
        member = Member(self._cluster, self._engine, self._peers, self._tokens.of_founder)
        self._member = parts.enter_context(closing(member))
        self._replication = replication.Replication(member, self._engine, self._peers, self._audit)
        self._router = Router(member, self._peers, self._cluster.stale_reads_s)
        self._services["ClusterService"] = membership.ClusterService(member)
        membership.watch(member, self._metrics)

    def _open_tokens(self) -> tokens.Tokens:
        self._tokens = tokens.ReplicatedTokens(self._engine)
        return self._tokens

    def _read_history(self, enrolments: Sequence[int], check_caller: CallerCheck) -> AuditHistory:
        return self._replication.read_history(enrolments, check_caller)

    def _make_server(self) -> Server:
        settings, guard, engine = self._settings, self._guard, self._engine
        handlers = MemberHandlers(
            self._router, settings, engine, guard, self._metrics, self._searches, self._lanes
        )
        server = Server(settings.listen, self._certificate, self._services, guard, handlers)
        server.add_service(replication.NAME, self._replication.handlers())
        return server

    def _is_serving(self) -> bool:
        return self._router.may_read()

    def _has_started(self) -> bool:
        if self._member.fatal:
            raise self._member.fatal
        role = self._member.role
        is_catching_up = isinstance(role, Follower) and role.has_installed
        return self._is_serving() or (time.monotonic() - self._joined_at > _START_S and not is_catching_up)

    async def _join(self, server: Server) -> None:
        has_tokens = (self._settings.data / TOKENS_FILE_NAME).exists()
        await asyncio.to_thread(self._member.join, self._cluster.advertise or server.address, has_tokens)
        self._joined_at = time.monotonic()

    async def _retire(self) -> None:
        await asyncio.to_thread(self._member.retire)
