"""Run a data folder as a gRPC server with metrics, until a signal stops it."""

import asyncio
import gc
import logging
import resource
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress

import uvloop
from prometheus_client import disable_created_metrics
from pythonjsonlogger.json import JsonFormatter

from veildex.errors import UnavailableError
from veildex.remote import is_loopback
from veildex.v1.types_pb2 import AuditHistory
from veildex_server.engine.engine import Engine
from veildex_server.engine.values import CallerCheck
from veildex_server.rpc import history
from veildex_server.rpc.audit import Audit
from veildex_server.rpc.guard import Guard
from veildex_server.rpc.handlers import Handlers
from veildex_server.rpc.lanes import Lane
from veildex_server.rpc.metrics import Metrics
from veildex_server.rpc.monitor import Monitor
from veildex_server.rpc.policy import Queue
from veildex_server.rpc.searches import SearchQueue
from veildex_server.rpc.server import Server
from veildex_server.rpc.service import NoCluster, Service
from veildex_server.rpc.tls import Certificate
from veildex_server.rpc.tokens import Tokens
from veildex_server.settings import Settings

_log = logging.getLogger(__name__)
_GRACE_S = 5.0
_TICK_S = 0.25
_SILENT_S_MAX = 5.0  # An event loop that has not ticked for so long answers no call, and is not healthy.
_OPEN_FILES = 65_536  # Each connection holds one.
# Writers and admissions mostly wait for a commit, which they then share.
_LANE_THREADS = {Queue.READ: 4, Queue.WRITE: 16, Queue.ADMISSION: 16, Queue.UPKEEP: 4, Queue.TOKENS: 1}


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


def _repeat(chore: Callable[[], None], parts: ExitStack) -> None:
    """Do a chore that may wait on the disk, every tick and on a thread of its own, until `parts` closes."""

    def run() -> None:
        while not stopping.wait(_TICK_S):
            chore()

    stopping, thread = threading.Event(), threading.Thread(target=run, name="chores", daemon=True)
    thread.start()
    parts.callback(thread.join)
    parts.callback(stopping.set)


class Application:
    """A server's parts, put together. `parts` closes them."""

    _engine_class = Engine

    def __init__(self, settings: Settings, certificate: Certificate | None, parts: ExitStack) -> None:
        self._settings, self._certificate = settings, certificate
        self._ticked_at: float | None = None  # while calls are being answered
        self._loop_cpu_s = 0.0
        log = Audit(settings.audit_folder or settings.data, settings.audit_retention_days)
        self._audit = parts.enter_context(
            closing(log)
        )  # It outlasts the engine, whose last act may be logged.
        self._engine = engine = self._engine_class(
            settings.data,
            threads=settings.threads,
            erasure_deadline_s=settings.erasure_deadline_s,
            scrub_interval_s=settings.scrub_interval_s,
            on_expiry=log.record_expiry,
        )
        parts.callback(engine.close)
        for gallery in engine.figures().galleries:
            if gallery.damaged:
                _log.error("gallery %r is refused: %s", gallery.name, engine.describe(gallery.name).damage)
        self._audit.open()
        self._metrics = metrics = Metrics(engine)
        service, tokens = Service(engine, self._read_history), self._open_tokens()
        service.on_answers, service.on_decision = metrics.observe_answers, metrics.observe_decision
        self._services = {"GalleryService": service, "TokenService": tokens, "ClusterService": NoCluster()}
        self._guard = Guard(settings, engine, tokens, self._audit, metrics)
        # One thread more than the cores, so that a search's Python part overlaps the others' kernels.
        searches = SearchQueue(service.answer_probes, engine.search_threads + 1, settings.search_queue)
        self._searches = parts.enter_context(closing(searches))
        self._lanes = {
            queue: parts.enter_context(closing(Lane(queue.name.lower(), threads)))
            for queue, threads in _LANE_THREADS.items()
        }
        self._watch()
        _repeat(self._do_chores, parts)
        for_metrics = None if is_loopback(settings.metrics_listen) else certificate
        checks = {"/healthz": self._is_healthy, "/readyz": lambda: self._is_healthy() and self._is_serving()}
        self._monitor = Monitor(settings.metrics_listen, for_metrics, metrics.registry, checks)
        parts.callback(self._monitor.close)

    def _open_tokens(self) -> Tokens:
        return Tokens(self._settings.data)

    def _read_history(self, enrolments: Sequence[int], check_caller: CallerCheck) -> AuditHistory:
        return history.read(self._audit, enrolments, check_caller)

    def _make_server(self) -> Server:
        settings, guard = self._settings, self._guard
        handlers = Handlers(settings, self._engine, guard, self._metrics, self._searches, self._lanes)
        return Server(settings.listen, self._certificate, self._services, guard, handlers)

    def _is_serving(self) -> bool:
        return True

    def _has_started(self) -> bool:
        """Asked at each tick. It raises if the server cannot go on."""
        return True

    async def _join(self, server: Server) -> None:
        """What a cluster's member does once it listens."""

    async def _retire(self) -> None:
        """And what it does before it stops."""

    def _watch(self) -> None:
        watch, settings = self._metrics.watch, self._settings
        watch("search_queue_depth", "Searches waiting for a core.", lambda: self._searches.waiting)
        watch("open_streams", "Search streams that are open.", lambda: self._guard.streams.taken)
        watch("open_streams_limit", "The most that may be.", lambda: settings.streams_max)
        watch(
            "event_loop_cpu_seconds_total",
            "Of the one thread that takes every call.",
            lambda: self._loop_cpu_s,
        )
        watch("audit_failures_total", "Failed attempts to write the audit log.", lambda: self._audit.failures)
        watch("erasure_deadline_seconds", "The age allowed.", lambda: settings.erasure_deadline_s)
        if certificate := self._certificate:
            watch(
                "certificate_expiry_timestamp_seconds", "Of the one in use.", lambda: certificate.expires_at
            )
            watch("certificate_stale", "1 if its replacement cannot be used.", lambda: certificate.stale)

    def _do_chores(self) -> None:
        self._audit.sync()
        self._audit.apply_retention()
        self._metrics.forget_dropped()
        if self._certificate:
            self._certificate.refresh()

    def _is_healthy(self) -> bool:
        return self._ticked_at is not None and time.monotonic() - self._ticked_at < _SILENT_S_MAX

    async def run(self) -> None:
        signalled = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, signalled.set)
        server = self._make_server()
        await server.start()
        try:
            await self._join(server)
            await self._tick_until(signalled, server)
            _log.info("stopping")
        finally:
            self._ticked_at = None
            await server.report(False)
            await self._retire()
            await server.stop(_GRACE_S)

    async def _tick_until(self, signalled: asyncio.Event, server: Server) -> None:
        ended = asyncio.ensure_future(server.wait_for_termination())
        was_serving = is_announced = False
        while not signalled.is_set():
            if ended.done():
                raise UnavailableError("gRPC stopped taking calls; the log has more")
            self._ticked_at, self._loop_cpu_s = time.monotonic(), time.thread_time()
            self._guard.end_stalled()
            has_started = self._has_started()
            if self._is_serving() != was_serving:
                await server.report(was_serving := not was_serving)
            if has_started and not is_announced:
                is_announced, where = True, {"listen": server.address, "metrics": self._monitor.address}
                _log.info("ready", extra=where | {"tls": bool(self._certificate)})
                print(f"ready on {server.address}, metrics on {self._monitor.address}", flush=True)
            with suppress(TimeoutError):
                await asyncio.wait_for(signalled.wait(), _TICK_S)


def serve(settings: Settings, kind: type[Application] = Application) -> None:
    """Prints `ready on HOST:PORT, metrics on HOST:PORT` once calls are answered."""
    gc.freeze()  # Or each full collection would walk Numba's objects while every call waited.
    gc.enable()
    _prepare_process(settings.log_level)
    certificate = None
    if settings.tls_certificate and settings.tls_key:
        certificate = Certificate(settings.tls_certificate, settings.tls_key, settings.tls_client_ca)
    with ExitStack() as parts:
        try:
            application = kind(settings, certificate, parts)
        except RuntimeError as error:  # as when a thread cannot be started
            raise UnavailableError(
                f"cannot start: {error}; allow the server 100 threads and two a core"
            ) from None
        uvloop.run(application.run())
