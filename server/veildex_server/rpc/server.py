"""The gRPC listener. What happens to each call is in `handlers`, or for those without a token in `public`."""

import asyncio
from collections.abc import Mapping
from typing import Any

import grpc

from veildex import limits, wire
from veildex.errors import UnavailableError
from veildex.remote import FAILOVER_KEEPALIVE_MS
from veildex_server.rpc.guard import Guard, Method
from veildex_server.rpc.handlers import Handlers
from veildex_server.rpc.policy import POLICIES
from veildex_server.rpc.public import Public
from veildex_server.rpc.tls import Certificate

_UNACCEPTED_CALLS_MAX = 16_384
_SEARCHES = {name for name, policy in POLICIES.items() if policy.probes and not policy.writes}
_OPTIONS = {
    "grpc.so_reuseport": 0,
    "grpc.max_receive_message_length": limits.MESSAGE_BYTES_MAX,
    # A client may ping, with or without an open call, and we ping one that has been silent for a minute.
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": FAILOVER_KEEPALIVE_MS // 2,
    "grpc.keepalive_time_ms": 60_000,
    "grpc.http2.max_pings_without_data": 0,
    # gRPC's own queue, in front of ours. What it refuses no metric sees, so it takes any burst of callers.
    "grpc.server.max_pending_requests": _UNACCEPTED_CALLS_MAX,
    "grpc.server.max_pending_requests_hard_limit": _UNACCEPTED_CALLS_MAX,
    "grpc.server_handshake_timeout_ms": 10_000,
    # New calls then need a new handshake, which looks at the certificates again. Open calls run on.
    "grpc.max_connection_age_ms": 3_600_000,
}


class Server:
    """Make it inside the event loop that will run it."""

    def __init__(
        self,
        address: str,
        certificate: Certificate | None,
        services: Mapping[str, object],
        guard: Guard,
        handlers: Handlers,
    ) -> None:
        """`services` are by their names in the protos."""
        self._guard, self._public = guard, Public()
        self._grpc = grpc.aio.server(options=[*_OPTIONS.items()])
        by_service = self._public.handlers()
        for service in wire.SERVICES:
            by_service[service.full_name] = {
                method.name: handlers.handler(Method(method), getattr(services[service.name], method.name))
                for method in service.methods
            }
        for name, by_method in by_service.items():
            self.add_service(name, by_method)
        # A registered method has its own queue in gRPC, so nothing else waits behind a flood of searches.
        # No others are registered, since grpc.aio goes through all of them for each call that it accepts.
        for name, by_method in by_service.items():
            searches = {method: each for method, each in by_method.items() if method in _SEARCHES}
            self._grpc.add_registered_method_handlers(name, searches)
        try:
            if certificate:
                port = self._grpc.add_secure_port(address, certificate.credentials())
            else:
                port = self._grpc.add_insecure_port(address)
        except RuntimeError:
            raise UnavailableError(f"cannot listen on {address}; is another server there?") from None
        self.address = f"{address.rpartition(':')[0]}:{port}"

    async def start(self) -> None:
        await self.report(False)
        await self._grpc.start()

    async def report(self, is_serving: bool) -> None:
        """For gRPC's health checks."""
        await self._public.report(is_serving)

    def add_service(self, name: str, by_method: dict[str, Any]) -> None:
        """Before starting."""
        self._grpc.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, by_method)])

    async def wait_for_termination(self) -> None:
        await self._grpc.wait_for_termination()

    async def stop(self, grace_s: float) -> None:
        """Take no more calls, and give those in hand so long to finish."""
        await self._public.report_stopping()
        stopping = asyncio.ensure_future(self._grpc.stop(grace_s))
        while not stopping.done():
            self._guard.end_stalled(stopping=True)
            await asyncio.wait([stopping], timeout=0.05)
        await self._guard.drained()
