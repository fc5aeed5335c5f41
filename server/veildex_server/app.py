"""Run a data folder as a gRPC server with metrics, until a signal stops it."""

import logging
import resource
import signal
import socket
from contextlib import ExitStack, closing
from pathlib import Path

from prometheus_client import start_http_server

from veildex.errors import UnavailableError
from veildex.remote import split_address
from veildex_server.engine.engine import ERASURE_DEADLINE_S, Engine
from veildex_server.rpc.access import Access
from veildex_server.rpc.metrics import Metrics
from veildex_server.rpc.server import Server
from veildex_server.rpc.service import Service

_log = logging.getLogger(__name__)
_GRACE_S = 5.0
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}
_OPEN_FILES = 65_536  # Each mapped block holds one.


def _serve_metrics(parts: ExitStack, address: str, metrics: Metrics) -> str:
    host, port = split_address(address)
    try:
        server, _ = start_http_server(port, host, metrics.registry)
    except OSError as error:
        raise UnavailableError(f"cannot serve metrics on {address}: {error.strerror}") from None
    parts.callback(server.server_close)
    parts.callback(server.shutdown)
    return f"{address.rpartition(':')[0]}:{server.server_port}"


def serve(
    data: Path,
    listen: str,
    metrics_listen: str,
    threads: int | None = None,
    erasure_deadline_s: float = ERASURE_DEADLINE_S,
) -> None:
    """Prints `ready on HOST:PORT, metrics on HOST:PORT` once calls are answered."""
    stop, stopping = socket.socketpair()
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    stop.setblocking(False)
    signal.set_wakeup_fd(stop.fileno())  # Whichever thread gets the signal, this one wakes.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < _OPEN_FILES:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (min(hard, _OPEN_FILES) if hard > 0 else _OPEN_FILES, hard)
        )
    with stop, stopping, ExitStack() as parts:
        engine = parts.enter_context(
            closing(Engine(data, threads=threads, erasure_deadline_s=erasure_deadline_s))
        )
        for gallery in engine.store.state.galleries.values():
            if gallery.damage:
                _log.error("gallery %r is refused: %s", gallery.name, gallery.damage)
        service, metrics = Service(engine), Metrics(engine)
        service.on_answers, service.on_decision = metrics.observe_answers, metrics.observe_decision
        metrics_address = _serve_metrics(parts, metrics_listen, metrics)
        server = Server(listen, service, Access(data), metrics)
        parts.callback(server.stop, _GRACE_S)
        print(f"ready on {server.address}, metrics on {metrics_address}", flush=True)
        stopping.recv(1)
