"""Put the gateway's parts together, and serve them until a signal comes."""

import asyncio
import gc
import logging
import socket
import ssl
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import uvicorn
import uvloop
from prometheus_client import CollectorRegistry, Gauge, ProcessCollector, disable_created_metrics

from veildex import Key, KeyRing, Tls
from veildex.errors import UnavailableError
from veildex.remote import AsyncRemoteTransport, split_address
from veildex_server.rpc.tls import Certificate
from veildex_tools.gateway.callers import Callers
from veildex_tools.gateway.connections import Connection
from veildex_tools.gateway.faces import FaceModels, FaceReader
from veildex_tools.gateway.routes import Parts, application

_HEAD_BYTES_MAX = 64 << 10
_IDLE_S = 75  # longer than most clients and load balancers keep a connection, so that they close it first
_GRACE_S = 10
_CERTIFICATE_CHECK_S = 1


@dataclass(frozen=True)
class GatewaySettings:
    """The `gateway` command gathers these, and has their defaults and meanings."""

    keys: Sequence[Key]
    server: str
    server_tls: Tls | None
    timeout_s: float
    listen: str
    tls_certificate: Path | None
    tls_key: Path | None
    face_models: Sequence[str]
    threads: int
    photographs_max: int


def _listener(address: str) -> socket.socket:
    host, port = split_address(address)
    both_families = host == "::" and socket.has_dualstack_ipv6()
    if host == "::" and not both_families:
        host = "0.0.0.0"  # as the server does on a host without IPv6
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=both_families)
    except OSError as error:
        raise UnavailableError(f"cannot listen on {address}: {error.strerror}") from None


def _following(certificate: Certificate) -> ssl.SSLContext:
    """A context that gives each new connection the certificate that is then in use."""

    def choose(connection: Any, *_: object) -> None:
        connection.context = certificate.context

    context = certificate.context
    context.sni_callback = choose
    return context


async def _keep_fresh(certificate: Certificate) -> NoReturn:
    while True:
        await asyncio.sleep(_CERTIFICATE_CHECK_S)
        await asyncio.to_thread(certificate.refresh)


def _registry(faces: FaceReader, certificate: Certificate | None) -> CollectorRegistry:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    in_hand = Gauge("veildex_gateway_photographs", "Being read, waiting or embedded.", registry=registry)
    in_hand.set_function(lambda: faces.slots.taken)
    if certificate:
        name = "veildex_gateway_certificate_expiry_timestamp_seconds"
        Gauge(name, "Of the one in use.", registry=registry).set_function(lambda: certificate.expires_at)
    return registry


async def _serve(settings: GatewaySettings, faces: FaceReader, certificate: Certificate | None) -> None:
    shared = AsyncRemoteTransport(settings.server, None, settings.server_tls)
    callers = Callers(shared, settings.timeout_s)
    config = uvicorn.Config(
        application(Parts(callers, faces, _registry(faces, certificate), settings.timeout_s)),
        http=Connection,  # on h11, since httptools would take headers of any length.
        h11_max_incomplete_event_size=_HEAD_BYTES_MAX,
        ws="none",
        lifespan="off",
        access_log=False,  # URLs hold subject ids.
        log_config=None,
        log_level="error",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_IDLE_S,
        timeout_graceful_shutdown=_GRACE_S,
    )
    config.load()
    config.ssl = _following(certificate) if certificate else None
    listener = _listener(settings.listen)
    refreshing = asyncio.create_task(_keep_fresh(certificate)) if certificate else None
    gc.freeze()  # Or each full collection would walk the libraries' objects while every call waited.
    host, port = settings.listen.rpartition(":")[0], listener.getsockname()[1]
    print(f"ready on {'https' if certificate else 'http'}://{host}:{port}", flush=True)
    try:
        await uvicorn.Server(config).serve([listener])
    finally:
        if refreshing:
            refreshing.cancel()
        await shared.close()


def run(settings: GatewaySettings) -> None:
    """Prints `ready on URL` once connections are taken."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    certificate = None
    if settings.tls_certificate and settings.tls_key:
        certificate = Certificate(settings.tls_certificate, settings.tls_key, None)
    with ThreadPoolExecutor(settings.threads, "photographs") as pool:
        models = FaceModels(settings.face_models)
        faces = FaceReader(KeyRing(*settings.keys), models, pool, settings.photographs_max)
        uvloop.run(_serve(settings, faces, certificate))
