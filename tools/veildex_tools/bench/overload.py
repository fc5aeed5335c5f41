"""A server at five times the load that it can serve, and what tokens, audit and metrics add to a call."""

import statistics
import tempfile
import threading
import time
import timeit
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import grpc
import numpy as np

import veildex
from veildex import wire
from veildex.v1 import gallery_pb2 as pb
from veildex_server import app
from veildex_server.rpc.guard import Method
from veildex_server.settings import Settings
from veildex_tools.bench.report import Row, target
from veildex_tools.bench.timing import heap_readings
from veildex_tools.cli.local_server import LocalServer, local_server
from veildex_tools.cli.serve import serve

_FORMAT = veildex.TemplateFormat.external("bench", bits=2048)
_PATH = "/veildex.v1.GalleryService/"
_LOAD_FACTOR = 5
_IDLE_STREAMS = 200
_PEAK_CALLERS = 8
_BATCH_ROWS = 50_000
_SMALL_ROWS = 1000
_DEADLINE_S = 10


def _measured(name: str, value: float | None) -> Row:
    return {"table": "Overload", "name": name, "value": value}


def _fill(client: veildex.Client, name: str, count: int) -> tuple[veildex.Templates, bytes]:
    """Makes a gallery of random templates. Returns one of them, and a request to identify it."""
    gallery, random = client.create_gallery(name, _FORMAT, threshold=700), np.random.default_rng(0)
    for first in range(0, count, _BATCH_ROWS):
        ids = [str(each) for each in range(first, min(first + _BATCH_ROWS, count))]
        templates = veildex.Templates(random.integers(256, size=(len(ids), 256), dtype=np.uint8), _FORMAT)
        gallery.enrol(ids, templates)
    client.compact()
    request = pb.IdentifyRequest(query={"gallery": name, "probes": [wire.templates_message(templates[0])]})
    return templates[0], request.SerializeToString()


def _latencies(call: Callable[[], object], seconds: float, pause_s: float = 0) -> list[float]:
    found, end = list[float](), time.perf_counter() + seconds
    while (began := time.perf_counter()) < end or not found:
        call()
        found.append(time.perf_counter() - began)
        if pause_s:
            time.sleep(pause_s)
    return found


def _offer(start: Callable[[], Any], per_s: float, seconds: float) -> list[tuple[str, float, float]]:
    """Start calls on a schedule, whatever becomes of them. Returns each one's code, start and end."""
    calls, count, began = list[tuple[str, float, float]](), max(int(per_s * seconds), 1), time.perf_counter()

    def note(started: float, call: Any) -> None:
        calls.append((call.code().name, started, time.perf_counter() - began))

    for number in range(count):
        if (early_s := began + number / per_s - time.perf_counter()) > 0:
            time.sleep(early_s)
        start().add_done_callback(partial(note, time.perf_counter() - began))
    while len(calls) < count:
        time.sleep(0.01)
    return calls


def _overload(server: LocalServer, request: bytes, seconds: float) -> Iterator[Row]:
    metadata, finished = (("authorization", f"Bearer {server.token}"),), threading.Event()

    def one_then_silence() -> Iterator[bytes]:
        yield request  # Its fields are those of a stream's request too.
        finished.wait()

    with ExitStack() as parts:
        # Bare channels, so that no retry hides a refusal. Each has a connection of its own.
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        load, cameras, probe = (
            parts.enter_context(grpc.insecure_channel(server.address, options)) for _ in range(3)
        )
        pool = parts.enter_context(ThreadPoolExecutor(_PEAK_CALLERS))
        parts.callback(finished.set)
        identify: Any = load.unary_unary(f"{_PATH}Identify")
        call, began = partial(identify, request, _DEADLINE_S, metadata), time.perf_counter()
        peak = sum(map(len, pool.map(_latencies, [call] * _PEAK_CALLERS, [seconds] * _PEAK_CALLERS)))
        peak_per_s = peak / (time.perf_counter() - began)

        streams: list[Any] = []
        open_stream: Any = cameras.stream_stream(f"{_PATH}IdentifyStream")
        for _ in range(_IDLE_STREAMS):
            streams.append(open_stream(one_then_silence(), None, metadata))
            next(streams[-1])
        check: Any = probe.unary_unary("/grpc.health.v1.Health/Check")
        health = pool.submit(_latencies, partial(check, b"", _DEADLINE_S), seconds, 0.05)
        with heap_readings(server.process.pid) as heap:
            start = partial(identify.future, request, _DEADLINE_S, metadata)
            calls = _offer(start, _LOAD_FACTOR * peak_per_s, seconds)
        still_open, health_s = sum(stream.is_active() for stream in streams), health.result()

    # Only answers that came while the load was on count: the queue then drains at full speed.
    offered_s = max(seconds, *(started for _, started, _ in calls))
    served_per_s = sum(code == "OK" and ended <= offered_s for code, _, ended in calls) / offered_s
    yield _measured("peak, calls/s", peak_per_s)
    yield _measured("offered, calls/s", len(calls) / offered_s)
    yield _measured("served, calls/s", served_per_s)
    yield _measured("idle streams open at the end", still_open)
    for kind, count in Counter(code for code, _, _ in calls).items():
        yield _measured(f"{kind}, calls", count)
        waits = (ended - started for code, started, ended in calls if code == kind)
        yield _measured(f"{kind}, median ms", 1000 * statistics.median(waits))
    yield _measured("health check, median ms", 1000 * statistics.median(health_s))
    yield _measured("health check, longest ms", 1000 * max(health_s))
    quarters = [heap[(len(heap) - 1) * part // 4] for part in range(5)]
    for part, heap_mb in enumerate(quarters):
        yield _measured(f"heap at {25 * part}% of the overload, MB", heap_mb)
    yield target("share of the peak kept in overload", served_per_s / peak_per_s, least=0.8)
    if quarters[2]:
        yield target("heap at the end of overload over half way", quarters[4] / quarters[2], most=1.05)


def _guard_s(folder: Path, secret: str, request: bytes, seconds: float) -> float:
    """The CPU time that `rpc.guard` and the metrics add to an Identify, timed in a real call's context."""
    with ExitStack() as parts:
        values = serve.make_context("serve", ["--data", str(folder)]).params
        service, guard = app.assemble(Settings(**values), parts)
        observed: list[Any] = []
        service.on_answers = lambda *arguments: observed.extend(arguments)
        answer = service.Identify(pb.IdentifyRequest.FromString(request), lambda: None).SerializeToString()

        def recorded(request: Any, check: Any) -> Any:
            guard.metrics.observe_answers(*observed)
            return pb.IdentifyResponse.FromString(answer)

        def bare() -> None:
            pb.IdentifyRequest.FromString(request)
            pb.IdentifyResponse.FromString(answer).SerializeToString()

        def measure(_: bytes, context: Any) -> bytes:
            def cpu_s(call: Callable[[], object]) -> float:
                def lap() -> None:
                    for _ in range(200):
                        call()
                    guard.audit.flush()

                laps = timeit.repeat(lap, timer=time.thread_time, number=1, repeat=max(int(50 * seconds), 3))
                return statistics.median(laps) / 200

            return str(cpu_s(lambda: guarded(iter((request,)), context)) - cpu_s(bare)).encode()

        guarded = (
            Method(wire.METHODS["Identify"], SimpleNamespace(Identify=recorded), guard).handler().stream_unary
        )
        server = grpc.server(parts.enter_context(ThreadPoolExecutor(1)))
        server.add_registered_method_handlers("bench", {"Time": grpc.unary_unary_rpc_method_handler(measure)})
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        parts.callback(server.stop, None)
        channel = parts.enter_context(grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]))
        timed: Any = channel.unary_unary("/bench/Time")
        return float(timed(b"", metadata=(("authorization", f"Bearer {secret}"),)))


def run(seconds: float, templates: int = 1_000_000) -> list[Row]:
    """Each phase takes about `seconds`. With fewer `templates`, making the load starves a small server."""
    with tempfile.TemporaryDirectory(prefix="veildex-bench-") as name:
        folder = Path(name)
        with local_server(folder) as server, veildex.connect(server.address, server.token) as client:
            probe, small = _fill(client, "small", _SMALL_ROWS)
            # The role that costs most: its requests are vetted, its answers stripped and its probes counted.
            secret = client.create_token("door", "identify", galleries="small", probes_per_s=10**9)
            with veildex.connect(server.address, secret) as door:
                call_s = statistics.median(
                    _latencies(partial(door.gallery("small").identify, probe), seconds)
                )
            rows = [_measured("templates", templates)]
            rows += _overload(server, _fill(client, "large", templates)[1], seconds)
        guard_s = _guard_s(folder, secret, small, seconds)
    return [
        *rows,
        _measured(f"a single call among {_SMALL_ROWS:,} templates, ms", 1000 * call_s),
        _measured("tokens, audit and metrics, ms", 1000 * guard_s),
        target("tokens, audit and metrics over a single call", guard_s / call_s, most=0.1),
    ]
