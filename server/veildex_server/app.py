"""Run a data folder as a gRPC server with metrics, until a signal stops it."""

import logging
import resource
import select
import signal
import socket
from contextlib import ExitStack, closing

from prometheus_client import disable_created_metrics
from pythonjsonlogger.json import JsonFormatter

from veildex.remote import is_loopback
from veildex_server.engine.engine import Engine
from veildex_server.rpc.audit import Audit
from veildex_server.rpc.guard import Guard
from veildex_server.rpc.metrics import Metrics
from veildex_server.rpc.monitor import Monitor
from veildex_server.rpc.server import Server
from veildex_server.rpc.service import Service
from veildex_server.rpc.tls import Certificate
from veildex_server.rpc.tokens import Tokens
from veildex_server.settings import Settings

_log = logging.getLogger(__name__)
_GRACE_S = 5.0
_TICK_S = 0.25
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}
_OPEN_FILES = 65_536  # Each mapped block holds one.


def _prepare_process(log_level: str) -> None:
    handler = logging.StreamHandler()
    renamed = {"levelname": "level", "name": "logger"}
    handler.setFormatter(
        JsonFormatter(["levelname", "name", "message"], rename_fields=renamed, timestamp="time")
    )
    logging.basicConfig(level=log_level.upper(), handlers=[handler])
    logging.captureWarnings(True)
    disable_created_metrics()  # type: ignore[no-untyped-call]
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < _OPEN_FILES:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (min(hard, _OPEN_FILES) if hard > 0 else _OPEN_FILES, hard)
        )


def assemble(settings: Settings, parts: ExitStack) -> tuple[Service, Guard]:
    """All of a server but its ports. `parts` closes it."""
    timing = {
        "erasure_deadline_s": settings.erasure_deadline_s,
        "scrub_interval_s": settings.scrub_interval_s,
    }
    engine = parts.enter_context(closing(Engine(settings.data, threads=settings.threads, **timing)))
    for gallery in engine.store.state.galleries.values():
        if gallery.damage:
            _log.error("gallery %r is refused: %s", gallery.name, gallery.damage)
    audit = parts.enter_context(closing(Audit(settings.audit_folder or settings.data)))
    service, metrics = Service(engine), Metrics(engine)
    guard = Guard(settings, engine, Tokens(settings.data), audit, metrics)
    service.on_answers, service.on_decision = metrics.observe_answers, metrics.observe_decision
    engine.writer.on_commit, engine.maintenance.on_job = metrics.observe_commit, metrics.observe_job
    metrics.watch("search_queue_depth", "Searches waiting for a core.", lambda: guard.searches.waiting)
    metrics.watch("open_streams", "Streaming calls that are open.", lambda: len(guard.streams.holders()))
    metrics.watch("open_streams_limit", "The most that may be.", lambda: settings.streams_max)
    metrics.watch("audit_failures_total", "Failed attempts to write the audit log.", lambda: audit.failures)
    metrics.watch("erasure_deadline_seconds", "The age allowed.", lambda: settings.erasure_deadline_s)
    return service, guard


def serve(settings: Settings) -> None:
    """Prints `ready on HOST:PORT, metrics on HOST:PORT` once calls are answered."""
    _prepare_process(settings.log_level)
    certificate = None
    if settings.tls_certificate and settings.tls_key:
        certificate = Certificate(settings.tls_certificate, settings.tls_key, settings.tls_client_ca)
    stop, stopping = socket.socketpair()
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    stop.setblocking(False)
    signal.set_wakeup_fd(stop.fileno())  # Whichever thread gets the signal, this one wakes.
    with stop, stopping, ExitStack() as parts:
        service, guard = assemble(settings, parts)
        metrics, serving = guard.metrics, False
        if held := certificate:
            metrics.watch(
                "certificate_expiry_timestamp_seconds", "Of the one in use.", lambda: held.expires_at
            )
            metrics.watch("certificate_stale", "1 if its replacement cannot be used.", lambda: held.stale)
        for_metrics = None if is_loopback(settings.metrics_listen) else certificate
        monitor = Monitor(settings.metrics_listen, for_metrics, metrics.registry, lambda: serving)
        parts.callback(monitor.close)
        services = {"GalleryService": service, "TokenService": guard.tokens}
        server = Server(settings.listen, certificate, services, guard)
        parts.callback(server.stop, _GRACE_S)
        serving = True
        _log.info(
            "ready", extra={"listen": server.address, "metrics": monitor.address, "tls": bool(certificate)}
        )
        print(f"ready on {server.address}, metrics on {monitor.address}", flush=True)
        while not select.select([stopping], [], [], _TICK_S)[0]:
            guard.end_stalled()
            guard.audit.sync()
            metrics.forget_dropped()
            if certificate:
                certificate.refresh()
        serving = False
        _log.info("stopping")
