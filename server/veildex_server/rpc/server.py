"""The gRPC listener, with health checks and reflection. What happens to each call is in `guard`."""

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from veildex import limits, wire
from veildex.errors import UnavailableError
from veildex.remote import KEEPALIVE_MS
from veildex_server.rpc.guard import CALLS_MAX, Guard, Method
from veildex_server.rpc.tls import Certificate

_PUBLIC_CALLS_MAX = 128
_SPARE_THREADS = 128  # to refuse with, when every place is taken
_OPTIONS = {
    "grpc.so_reuseport": 0,
    "grpc.max_receive_message_length": limits.MESSAGE_BYTES_MAX,
    "grpc.http2.min_ping_interval_without_data_ms": KEEPALIVE_MS // 2,
    "grpc.keepalive_time_ms": 60_000,
    "grpc.http2.max_pings_without_data": 0,
    # gRPC's own queue, in front of ours. It cancels calls past these, which would otherwise wait a second.
    "grpc.server.max_pending_requests": 128,
    "grpc.server.max_pending_requests_hard_limit": 384,
    "grpc.server_handshake_timeout_ms": 10_000,
    # New calls then need a new handshake, which looks at the certificates again. Open calls run on.
    "grpc.max_connection_age_ms": 3_600_000,
}


class _Public:
    """Health checks and reflection need no token. So that they cannot be hoarded, the oldest gives way."""

    def __init__(self) -> None:
        self._open: dict[Any, None] = {}
        self._lock = threading.Lock()

    def handler(self, kind: Any, answer: Callable[[Iterator[Any], Any], Iterator[Any]]) -> Any:
        def serve(incoming: Iterator[bytes], context: Any) -> Iterator[bytes]:
            with self._lock:
                self._open[context] = None
                if len(self._open) > _PUBLIC_CALLS_MAX:
                    self._open.pop(oldest := next(iter(self._open)))
                    oldest.cancel()
            try:
                for response in answer(map(kind.FromString, incoming), context):
                    yield response.SerializeToString()
            except DecodeError:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the message is malformed")
            finally:
                with self._lock:
                    self._open.pop(context, None)

        return grpc.stream_stream_rpc_method_handler(serve)


class Server:
    def __init__(
        self, address: str, certificate: Certificate | None, services: Mapping[str, object], guard: Guard
    ) -> None:
        """`services` are by their names in the protos."""
        self._guard, self._health = guard, health.HealthServicer()
        threads = CALLS_MAX + guard.settings.streams_max + _PUBLIC_CALLS_MAX + _SPARE_THREADS
        self._workers = ThreadPoolExecutor(threads, "rpc")  # An open call holds one, busy or not.
        self._grpc = grpc.server(self._workers, options=[*_OPTIONS.items()], maximum_concurrent_rpcs=threads)
        handlers = self._public_handlers()
        for each in wire.SERVICES:
            self._health.set(each.full_name, health_pb2.HealthCheckResponse.SERVING)
            handlers[each.full_name] = {
                method.name: Method(method, services[each.name], guard).handler() for method in each.methods
            }
        for name, own in handlers.items():
            # A registered method has its own queue in gRPC, so a health check waits behind no search.
            self._grpc.add_registered_method_handlers(name, own)
        try:
            if certificate:
                port = self._grpc.add_secure_port(address, certificate.credentials())
            else:
                port = self._grpc.add_insecure_port(address)
        except RuntimeError:
            raise UnavailableError(f"cannot listen on {address}; is another server there?") from None
        self.address = f"{address.rpartition(':')[0]}:{port}"
        self._grpc.start()

    def _public_handlers(self) -> dict[str, dict[str, Any]]:
        def check(requests: Iterator[Any], context: Any) -> Iterator[Any]:
            with suppress(StopIteration):
                yield self._health.Check(next(requests), context)

        def watch(requests: Iterator[Any], context: Any) -> Iterator[Any]:
            with suppress(StopIteration):
                yield from self._health.Watch(next(requests), context)

        names = [*(each.full_name for each in wire.SERVICES), health.SERVICE_NAME, reflection.SERVICE_NAME]
        public, describe = _Public(), reflection.ReflectionServicer(names).ServerReflectionInfo
        return {
            health.SERVICE_NAME: {
                "Check": public.handler(health_pb2.HealthCheckRequest, check),
                "Watch": public.handler(health_pb2.HealthCheckRequest, watch),
            },
            reflection.SERVICE_NAME: {
                "ServerReflectionInfo": public.handler(reflection_pb2.ServerReflectionRequest, describe)
            },
        }

    def stop(self, grace_s: float) -> None:
        """Take no more calls, and give those in hand so long to finish."""
        self._health.enter_graceful_shutdown()
        stopped = self._grpc.stop(grace_s)
        while not stopped.wait(0.05):
            self._guard.end_stalled(stopping=True)
        self._workers.shutdown()
