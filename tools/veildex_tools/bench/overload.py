"""The front door: a call's cost in CPU, many callers, idle streams, and five times the peak load."""

import itertools
import multiprocessing
import os
import resource
import statistics
import time
import urllib.request
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

import veildex
from veildex import wire
from veildex.v1 import gallery_pb2 as pb
from veildex_tools.bench.load import Callers, Outcome
from veildex_tools.bench.report import Row, target
from veildex_tools.bench.timing import heap_readings
from veildex_tools.cli.local_server import LocalServer, local_server

SERVICE = "/veildex.v1.GalleryService/"
_FORMAT = veildex.TemplateFormat.external("bench", bits=2048)
_THRESHOLD = 700
_CALLERS = 32
_ROUNDS = 5  # Things that are compared take turns, so that a machine's drift falls on them alike.
_GATEWAYS = 100  # connections that carry many cameras' streams each
_LOAD_FACTOR = 5
_BATCH_ROWS = 50_000
_SMALL_ROWS = 1000
_PROBES = 1000


def _measured(name: str, value: float | None) -> Row:
    return {"table": "Overload", "name": name, "value": value}


def _random_templates(count: int, seed: int) -> veildex.Templates:
    bits = np.random.default_rng(seed).integers(256, size=(count, _FORMAT.row_bytes), dtype=np.uint8)
    return veildex.Templates(bits, _FORMAT)


def enrolments(gallery: str, templates: veildex.Templates, batch: int = 1) -> Iterator[bytes]:
    """Requests as the client makes them, each with new subjects and a request id. Templates go round."""
    firsts, prefix = range(0, len(templates) - batch + 1, batch), uuid.uuid4().hex[:4]
    rows = veildex.Rows([""] * len(templates), templates)
    requests = [
        pb.EnrolRequest(gallery=gallery, rows=wire.rows_message(rows, first, first + batch), total_rows=batch)
        for first in firsts
    ]
    for number, request in enumerate(itertools.cycle(requests)):
        request.rows.subjects[:] = [f"{prefix}-{number * batch + row}" for row in range(batch)]
        request.request_id = os.urandom(16).hex()
        yield request.SerializeToString()


def _fill(client: veildex.Client, name: str, count: int) -> Iterator[bytes]:
    """Makes a gallery of random templates. Returns endless requests to identify some of them."""
    gallery = client.create_gallery(name, _FORMAT, threshold=_THRESHOLD)
    for first in range(0, count, _BATCH_ROWS):
        ids = [str(each) for each in range(first, min(first + _BATCH_ROWS, count))]
        gallery.enrol(ids, templates := _random_templates(len(ids), first))
    client.compact()
    probes = (wire.templates_message(templates[row]) for row in range(min(len(templates), _PROBES)))
    requests = (pb.IdentifyRequest(query={"gallery": name, "probes": [probe]}) for probe in probes)
    return itertools.cycle([request.SerializeToString() for request in requests])


def _serve_nothing(pipe: Connection) -> None:
    server = grpc.server(ThreadPoolExecutor(_CALLERS))
    empty: Any = grpc.unary_unary_rpc_method_handler(lambda request, context: b"")
    server.add_registered_method_handlers("bench", {"Empty": empty})
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    pipe.send(port)
    server.wait_for_termination()


@contextmanager
def _stock_server() -> Iterator[tuple[int, Callers]]:
    """A threaded grpcio server whose one method does nothing. Yields its process id, and callers of it."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve_nothing, args=[theirs])
    process.start()
    theirs.close()
    try:
        with Callers(f"127.0.0.1:{ours.recv()}", "none", "/bench/Empty", _CALLERS) as callers:
            assert process.pid
            yield process.pid, callers
    finally:
        process.kill()
        process.join()


def _cpu_s(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _resident_mb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def _all_answered(outcomes: list[Outcome]) -> list[Outcome]:
    if failed := sum(not each.is_answered for each in outcomes):
        raise veildex.UnavailableError(f"the server refused {failed:,} of {len(outcomes):,} calls")
    return outcomes


def _per_s(outcomes: Sequence[Outcome]) -> float:
    return len(outcomes) / (outcomes[-1].ended - outcomes[0].began)


def _median_ms(outcomes: Sequence[Outcome]) -> float:
    return 1000 * statistics.median(each.ended - each.began for each in outcomes)


def _cpu_costs(server: LocalServer, door: str, probes: Iterator[bytes], seconds: float) -> Iterator[Row]:
    new_people = enrolments("growing", _random_templates(_PROBES, 1))
    with (
        _stock_server() as stock,
        Callers(server.address, door, f"{SERVICE}Identify", _CALLERS) as searchers,
        Callers(server.address, server.token, f"{SERVICE}Enrol", _CALLERS) as enrollers,
    ):
        kinds = {
            "an empty call": (*stock, itertools.repeat(b"")),
            f"an Identify among {_SMALL_ROWS:,}": (server.process.pid, searchers, probes),
            "a durable enrolment": (server.process.pid, enrollers, new_people),
        }
        cpu_s, calls = dict.fromkeys(kinds, 0.0), dict.fromkeys(kinds, 0)
        for _, callers, requests in kinds.values():
            callers.flat_out(requests, seconds / _ROUNDS)  # to warm up
        for _ in range(_ROUNDS):
            for name, (pid, callers, requests) in kinds.items():
                before_s = _cpu_s(pid)
                calls[name] += len(_all_answered(callers.flat_out(requests, seconds / _ROUNDS)))
                cpu_s[name] += _cpu_s(pid) - before_s
    for name in kinds:
        yield _measured(f"{name}, calls/s", calls[name] / seconds)
        yield _measured(f"{name}, µs of the server's CPU", 1e6 * cpu_s[name] / calls[name])
    empty, identify, enrol = (cpu_s[name] / calls[name] for name in kinds)
    yield target("CPU for an Identify over an empty call", identify / empty, most=1.3)
    yield target("CPU for a durable enrolment over an empty call", enrol / empty, most=2)


def _idle_streams(
    server: LocalServer, door: str, probes: Iterator[bytes], count: int, connections: int, seconds: float
) -> Iterator[Row]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2 * count)), hard))
    without, beside, resident_mb = list[Outcome](), list[Outcome](), 0.0
    with Callers(server.address, door, f"{SERVICE}Identify", 1) as caller:
        for _ in range(_ROUNDS):
            without += caller.flat_out(probes, seconds / _ROUNDS)
            with Callers(server.address, door, f"{SERVICE}IdentifyStream", connections) as cameras:
                cameras.open_streams(next(probes), count)  # A stream's request has the same fields.
                beside += caller.flat_out(probes, seconds / _ROUNDS)
                still_open = cameras.streams_open()
                resident_mb = max(resident_mb, _resident_mb(server.process.pid))
            while _metric(server, "veildex_open_streams"):
                time.sleep(0.1)
    alone_ms, beside_ms = _median_ms(_all_answered(without)), _median_ms(_all_answered(beside))
    streams = f"{count:,} idle streams on {connections:,} connections"
    yield target(f"{streams}: share still open", still_open / count, least=1, most=1)
    yield target(f"{streams}: a lone caller's median over its usual", beside_ms / alone_ms, most=1.1)
    yield target(f"{streams}: the server's resident MB", resident_mb, most=500)


def _metric(server: LocalServer, name: str, **labels: str) -> float:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{server.metrics_address}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    samples = (sample for family in families for sample in family.samples)
    return next(each.value for each in samples if (each.name, each.labels) == (name, labels))


def _overload(server: LocalServer, probes: Iterator[bytes], seconds: float) -> Iterator[Row]:
    with (
        Callers(server.address, server.token, f"{SERVICE}Identify", _CALLERS) as callers,
        Callers(server.address, "none", "/grpc.health.v1.Health/Check", 1) as monitor,
        ThreadPoolExecutor(1) as beside,
    ):
        callers.flat_out(probes, seconds / _ROUNDS)
        peak_per_s = _per_s(_all_answered(callers.flat_out(probes, seconds)))
        health = beside.submit(monitor.steadily, itertools.repeat(b""), 20, seconds)
        with heap_readings(server.process.pid) as heap:
            calls = callers.steadily(probes, _LOAD_FACTOR * peak_per_s, seconds)
        checks = _all_answered(health.result())

    # Only answers that came while the load was on count: the queue then drains at full speed.
    end = min(call.began for call in calls) + seconds
    answered, refused = ([call for call in calls if call.is_answered is it] for it in (True, False))
    served_per_s = sum(call.ended <= end for call in answered) / seconds
    yield _measured(f"exact Identify, {_CALLERS} callers, calls/s", peak_per_s)
    yield _measured("offered in overload, calls/s", len(calls) / seconds)
    yield _measured("served in overload, calls/s", served_per_s)
    yield _measured("an answer in overload, median ms", _median_ms(answered))
    yield _measured("a health check in overload, median ms", _median_ms(checks))
    yield target("share of the peak kept in overload", served_per_s / peak_per_s, least=0.9)
    if refused:
        counted = _metric(server, "veildex_refused_calls_total", reason="overload")
        yield _measured("a refusal, median ms", _median_ms(refused))
        yield target("share of refusals counted as overload", counted / len(refused), least=1, most=1)
    if half_way := heap[len(heap) // 2]:
        yield target("heap at the end of overload over half way", heap[-1] / half_way, most=1.05)


def run(seconds: float, templates: int = 1_000_000, idle_streams: int = 10_000) -> Iterator[Row]:
    """Each phase takes about `seconds`. With few `templates`, making the load starves a small server."""
    with local_server() as server, veildex.connect(server.address, server.token) as client:
        probes = _fill(client, "small", _SMALL_ROWS)
        client.create_gallery("growing", _FORMAT, threshold=_THRESHOLD)
        # The role that costs most: its requests are vetted, its answers stripped and its probes counted.
        door = client.create_token("door", "identify", galleries="small", probes_per_s=10**9)
        for connections in _GATEWAYS, idle_streams:
            yield from _idle_streams(server, door, probes, idle_streams, connections, seconds)
        yield from _cpu_costs(server, door, probes, seconds)
    with local_server() as server, veildex.connect(server.address, server.token) as client:
        yield _measured("templates", templates)
        yield from _overload(server, _fill(client, "large", templates), seconds)
