"""Run a data folder as a gRPC server with metrics, until a signal stops it."""

import asyncio
import gc
import logging
import resource
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

import uvloop
from prometheus_client import disable_created_metrics
from pythonjsonlogger.json import JsonFormatter

from veildex.errors import UnavailableError
from veildex.remote import is_loopback
from veildex_server.engine.engine import Engine
from veildex_server.rpc.audit import Audit
from veildex_server.rpc.guard import Guard
from veildex_server.rpc.handlers import Handlers
from veildex_server.rpc.lanes import Lane
from veildex_server.rpc.metrics import Metrics
from veildex_server.rpc.monitor import Monitor
from veildex_server.rpc.policy import Queue
from veildex_server.rpc.searches import SearchQueue
from veildex_server.rpc.server import Server
from veildex_server.rpc.service import Service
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


class _Application:
    """A server's parts, put together. `parts` closes them."""

    def __init__(self, settings: Settings, certificate: Certificate | None, parts: ExitStack) -> None:
        self._settings, self._certificate = settings, certificate
        self._ticked_at: float | None = None  # while calls are being answered
        self._loop_cpu_s = 0.0
        engine = Engine(
            settings.data,
            threads=settings.threads,
            erasure_deadline_s=settings.erasure_deadline_s,
            scrub_interval_s=settings.scrub_interval_s,
        )
        parts.callback(engine.close)
        for gallery in engine.figures().galleries:
            if gallery.damaged:
                _log.error("gallery %r is refused: %s", gallery.name, engine.describe(gallery.name).damage)
        self._audit = parts.enter_context(closing(Audit(settings.audit_folder or settings.data)))
        self._audit.open()
        self._metrics = metrics = Metrics(engine)
        service, tokens = Service(engine), Tokens(settings.data)
        service.on_answers, service.on_decision = metrics.observe_answers, metrics.observe_decision
        self._services = {"GalleryService": service, "TokenService": tokens}
        self._guard = Guard(settings, engine, tokens, self._audit, metrics)
        # One thread more than the cores, so that a search's Python part overlaps the others' kernels.
        searches = SearchQueue(service.answer_probes, engine.search_threads + 1, settings.search_queue)
        self._searches = parts.enter_context(closing(searches))
        lanes = {
            queue: parts.enter_context(closing(Lane(queue.name.lower(), threads)))
            for queue, threads in _LANE_THREADS.items()
        }
        self._handlers = Handlers(settings, engine, self._guard, metrics, searches, lanes)
        self._watch()
        _repeat(self._do_chores, parts)
        for_metrics = None if is_loopback(settings.metrics_listen) else certificate
        self._monitor = Monitor(settings.metrics_listen, for_metrics, metrics.registry, self._is_healthy)
        parts.callback(self._monitor.close)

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
        self._metrics.forget_dropped()
        if self._certificate:
            self._certificate.refresh()

    def _is_healthy(self) -> bool:
        return self._ticked_at is not None and time.monotonic() - self._ticked_at < _SILENT_S_MAX

    async def run(self) -> None:
        signalled = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, signalled.set)
        server = Server(self._settings.listen, self._certificate, self._services, self._guard, self._handlers)
        await server.start()
        gc.freeze()  # Or each full collection would walk Numba's objects while every call waited.
        self._ticked_at = time.monotonic()
        where = {"listen": server.address, "metrics": self._monitor.address}
        _log.info("ready", extra=where | {"tls": bool(self._certificate)})
        print(f"ready on {server.address}, metrics on {self._monitor.address}", flush=True)
        ended = asyncio.ensure_future(server.wait_for_termination())
        while not signalled.is_set() and not ended.done():
            self._ticked_at, self._loop_cpu_s = time.monotonic(), time.thread_time()
            self._guard.end_stalled()
            with suppress(TimeoutError):
                await asyncio.wait_for(signalled.wait(), _TICK_S)
        self._ticked_at = None
        _log.info("stopping")
        await server.stop(_GRACE_S)
        if not signalled.is_set():
            raise UnavailableError("gRPC stopped taking calls; the log has more")


def serve(settings: Settings) -> None:
    """Prints `ready on HOST:PORT, metrics on HOST:PORT` once calls are answered."""
    _prepare_process(settings.log_level)
    certificate = None
    if settings.tls_certificate and settings.tls_key:
        certificate = Certificate(settings.tls_certificate, settings.tls_key, settings.tls_client_ca)
    with ExitStack() as parts:
        try:
            application = _Application(settings, certificate, parts)
        except RuntimeError as error:  # as when a thread cannot be started
            raise UnavailableError(
                f"cannot start: {error}; allow the server 100 threads and two a core"
            ) from None
        uvloop.run(application.run())
