"""Many callers at once: each gets its own answer, they share work, and none can shut out an administrator."""

import asyncio
import signal
import sys
import threading
import urllib.error
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

import veildex
from operations.tools import bare, ending, eventually, metric, query
from support import Server, brute_force, external, ids, near, random_templates, unpack
from veildex import wire
from veildex.v1 import gallery_pb2 as pb

FORMAT = external(2048)
FACES = random_templates(np.random.default_rng(1), 20_000, FORMAT)
SIZES = {"small": 300, "large": len(FACES)}  # One is searched on the event loop, and one on a thread.


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("crowds") / "data") as server:
        with server.connect() as client:
            for name, size in SIZES.items():
                client.create_gallery(name, FORMAT, threshold=500).enrol(ids(size), FACES[:size])
        yield server


def patched(*lines):
    """The command line, after some Python."""
    return (
        sys.executable,
        "-c",
        "\n".join([*lines, "import runpy", "runpy.run_module('veildex', run_name='__main__')"]),
    )


@pytest.mark.parametrize("gallery", SIZES)
def test_probes_that_arrive_together_each_get_their_own_answer(server, gallery):
    random, size = np.random.default_rng(2), SIZES[gallery]
    probes = near(random, FACES[random.integers(size, size=90)], 450)
    thresholds = [None, 449, 450] * 30
    requests = [query(gallery, probes[row], threshold=each) for row, each in enumerate(thresholds)]
    for malformed in requests[30::30]:
        malformed.query.probes[0].hints = b"\x01"
    with bare(server) as start:
        server.process.send_signal(signal.SIGSTOP)  # so that they pile up
        try:
            calls = [start("Identify", [request], server.token) for request in requests]
        finally:
            server.process.send_signal(signal.SIGCONT)
        stored = unpack(FACES[:size])
        for row, (call, threshold) in enumerate(zip(calls, thresholds, strict=True)):
            if row in (30, 60):
                assert ending(call) == "INVALID_ARGUMENT"
                continue
            found = pb.IdentifyResponse.FromString(next(call)).result.candidates
            probe = unpack(probes[row])[0]
            expected = brute_force(ids(size), range(1, size + 1), stored, probe, 10, threshold or 500)
            assert [(each.subject, each.distance) for each in found] == [each[::2] for each in expected]
            assert len(found) == (threshold != 449)


def test_waiting_probes_share_a_pass_and_a_lone_one_starts_at_once(monkeypatch):
    from veildex_server.engine.values import Answers, Query
    from veildex_server.rpc.searches import SearchQueue

    monkeypatch.setattr("veildex_server.rpc.searches._CROWD_S", 60)
    passes, may_end = [], threading.Event()

    def answer_probes(query, templates, count):
        passes.append((query.gallery, templates[0].bits))
        may_end.wait()
        if b"!" in templates[0].bits:
            raise veildex.InvalidInputError("malformed")
        return Answers(list(templates[0].bits), 1, 0, 0)

    async def crowd():
        def ask(gallery, bits, how=queue.answer):
            return how(Query(gallery, True), [SimpleNamespace(format_id="f", bits=bits, hints=b"")])

        asked = [ask("a", b"1")]
        await asyncio.to_thread(eventually, lambda: passes)
        asked += [ask("a", b"2"), ask("b", b"3"), ask("a", b"4"), ask("b", b"!")]
        with pytest.raises(veildex.OverloadedError):
            ask("a", b"5")
        may_end.set()
        await asyncio.wait(asked)
        for bits, peer, waits in (
            (b"5", "x", 0),
            (b"6", "y", 0),
            (b"7", "x", 1),
            (b"8", "y", 0),
            (b"9", "x", 1),
        ):
            asked.append(ask("c", bits, partial(queue.answer_briefly, peer=peer)))
            assert asked[-1].done() != waits
        return await asyncio.gather(*asked, return_exceptions=True)

    queue = SearchQueue(answer_probes, threads=1, waiting_max=4)
    outcomes = asyncio.run(crowd())
    queue.close()
    assert isinstance(outcomes.pop(4), veildex.InvalidInputError)
    assert bytes(answer for answer, _ in outcomes) == b"123456789"
    assert [bits for _, bits in passes] == [b"1", b"24", b"3!", b"3", b"!", b"5", b"6", b"78", b"9"]


def test_enrolments_that_arrive_together_share_commits_and_keep_their_own_fates(server):
    subjects = [*ids(200), "s7", "s8"]  # The last two are second templates.
    with server.connect() as client, bare(server) as start:
        gallery, commits = client.create_gallery("new", FORMAT), "veildex_commit_duration_seconds_count"
        requests = []
        for row, subject in enumerate(subjects):
            rows = wire.rows_message(veildex.Rows([subject], FACES[row]), 0, 1)
            requests.append(pb.EnrolRequest(gallery="new", rows=rows, total_rows=1, request_id=f"r{row}"))
        requests[50].rows.templates.format_id = external(2048, name="other").id
        before = metric(server, commits)
        server.process.send_signal(signal.SIGSTOP)
        try:
            calls = [start("Enrol", [request], server.token) for request in [*requests, requests[3]]]
        finally:
            server.process.send_signal(signal.SIGCONT)
        assert ending(calls.pop(50)) == "FAILED_PRECONDITION"
        given = [pb.EnrolResponse.FromString(next(call)).enrolments[0] for call in calls]
        assert metric(server, commits) - before < 100
        assert given.pop() == given[3]  # It was sent twice.
        rows = [row for row in range(len(subjects)) if row != 50]
        found = [each.candidates[0][:3] for each in gallery.search_many(FACES[rows], k=1)]
        assert found == [(subjects[row], id, 0) for row, id in zip(rows, given, strict=True)]
        assert gallery.info().templates == len(set(given)) == 201


def test_idle_streams_keep_out_neither_an_administrator_nor_a_search(server, tmp_path):
    with server.connect() as admin, bare(server) as start:
        doors = [admin.create_token(f"door-{number}", "identify") for number in range(2)]
        streams = [start("IdentifyStream", [], door, hold=True) for door in doors for _ in range(256)]
        eventually(lambda: metric(server, "veildex_open_streams") >= 512)
        gallery = admin.gallery("small")
        gallery.enrol("visitor", FACES[400])
        assert gallery.identify(FACES[400]).match.subject == "visitor"
        gallery.delete("visitor")
        admin.backup(tmp_path / "backup")
        assert all(stream.is_active() for stream in streams)


def test_every_refusal_of_a_crowd_is_an_overload_and_is_counted(tmp_path):
    with Server(tmp_path / "data", "--search-queue", "20") as server, server.connect() as client:
        client.create_gallery("large", FORMAT, threshold=500).enrol(ids(len(FACES)), FACES)
        request = query("large", FACES[0]).SerializeToString()

        async def crowd():
            async with grpc.aio.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
                await channel.channel_ready()
                identify = channel.unary_unary("/veildex.v1.GalleryService/Identify")
                metadata = [("authorization", f"Bearer {server.token}")]
                server.process.send_signal(signal.SIGSTOP)
                try:
                    calls = [identify(request, metadata=metadata) for _ in range(1500)]
                    await asyncio.sleep(0.5)
                finally:
                    server.process.send_signal(signal.SIGCONT)
                return Counter([(await call.code()).name for call in calls])

        codes = Counter()
        for _ in range(5):  # On a busy machine a crowd can arrive so thinly that all of it is served.
            codes += asyncio.run(crowd())
            if set(codes) != {"OK"}:
                break
        assert set(codes) == {"OK", "RESOURCE_EXHAUSTED"}
        assert metric(server, "veildex_refused_calls_total", reason="overload") == codes["RESOURCE_EXHAUSTED"]


THREAD_LIMIT = """
import threading
start = threading.Thread.start
def limited(thread):
    if threading.active_count() >= 100:
        raise RuntimeError("can't start new thread")
    start(thread)
threading.Thread.start = limited
"""


def test_a_server_with_a_hundred_threads_serves_more_streams_than_that(tmp_path):
    server = Server(tmp_path / "data", "--threads", "2", command=patched(THREAD_LIMIT))
    try:
        with server.connect() as client, bare(server) as start:
            gallery = client.create_gallery("small", FORMAT, threshold=500)
            gallery.enrol("a", FACES[0])
            request = query("small", FACES[0])
            streams = [start("IdentifyStream", [request], server.token, True, 20) for _ in range(120)]
            assert len({next(stream) for stream in streams}) == 1
        assert server.stop() == 0
    finally:
        server.kill()


def test_a_server_whose_calls_are_stuck_is_not_healthy(tmp_path):
    def health():
        try:
            return direct.open(f"http://{server.metrics_address}/healthz").status
        except urllib.error.HTTPError as error:
            with error:
                return error.code

    flag, direct = tmp_path / "stuck", urllib.request.build_opener(urllib.request.ProxyHandler({}))
    stalling = patched(
        "import os, time, veildex_server.app as app",
        "app._SILENT_S_MAX, tick = 1, app.Guard.end_stalled",
        "def stall(*given, **named):",
        f"    while os.path.exists({str(flag)!r}): time.sleep(0.02)",
        "    tick(*given, **named)",
        "app.Guard.end_stalled = stall",
    )
    with Server(tmp_path / "data", command=stalling) as server:
        eventually(lambda: health() == 200)
        flag.touch()
        try:
            eventually(lambda: health() == 503)
        finally:
            flag.unlink()
        eventually(lambda: health() == 200)


def test_a_full_queue_of_enrolments_does_not_refuse_a_suspension(tmp_path):
    with veildex.open(tmp_path / "data") as db, ThreadPoolExecutor(260) as pool:
        gallery, writer = db.create_gallery("g", FORMAT), db._transport.engine._writer
        gallery.enrol("barred", FACES[0])
        is_held, may_go_on = threading.Event(), threading.Event()
        pool.submit(writer.between_commits, lambda: (is_held.set(), may_go_on.wait()))
        try:
            is_held.wait()
            enrolments = [pool.submit(gallery.enrol, str(row), FACES[row]) for row in range(256)]
            eventually(lambda: writer.waiting == 256)
            with pytest.raises(veildex.OverloadedError):
                gallery.enrol("one too many", FACES[300])
            suspension = pool.submit(gallery.suspend, "barred")
            eventually(lambda: writer.waiting == 257 or suspension.done())
        finally:
            may_go_on.set()
        suspension.result()
        assert gallery.subject("barred").suspended and all(each.result() for each in enrolments)
