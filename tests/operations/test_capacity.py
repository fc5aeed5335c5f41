"""Rate limits, and bounded queues and streams."""

import itertools
import time

import numpy as np
import pytest

import veildex
from operations.tools import audited, bare, ending, eventually, metric, query
from support import Server, external
from veildex import wire
from veildex.v1 import gallery_pb2 as pb
from veildex_server.rpc import capacity

WIDE = external(16_384)
FACES = veildex.Templates(np.random.default_rng(5).integers(256, size=(12_000, 2048), dtype=np.uint8), WIDE)
NO_WINDOW_GROWTH = ("grpc.http2.bdp_probe", 0)


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    flags = "--threads 1 --search-queue 1 --streams-max 20 --idle-timeout-s 2 --stall-timeout-s 0.5"
    with Server(tmp_path_factory.mktemp("tight") / "data", *flags.split()) as server:
        with server.connect() as client:
            client.create_gallery("wide", WIDE, threshold=100).enrol(map(str, range(len(FACES))), FACES)
        yield server


@pytest.fixture(autouse=True)
def every_place_is_given_back(request):
    yield
    if "tight" in request.fixturenames:
        eventually(lambda: metric(request.getfixturevalue("tight"), "veildex_open_streams") == 0)


def test_a_rate_counts_probes_and_slows_batches(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(capacity, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    rate = capacity.Rate(10)
    assert [rate.spend(4), rate.spend(26)] == [0, 2]
    for probes in (1, 81):
        with pytest.raises(veildex.RateLimitError):
            rate.spend(probes)
    now[0] = 3600
    assert rate.spend(20) == 1  # An idle hour earns one second's worth.


def test_each_kind_of_probe_counts_against_the_rate(site):
    many = site.faces[[0] * 50]
    for role in ("search", "enrol"):
        with site.server.connect(
            token=site.admin.create_token(f"slow-{role}", role, probes_per_s=1)
        ) as client:
            gallery = client.gallery("café")
            with pytest.raises(veildex.RateLimitError, match="smaller batches"):
                gallery.search_many(many) if role == "search" else gallery.enrol_if_new("x", many)
            if role == "search":
                with pytest.raises(veildex.RateLimitError, match="1 probes a second"):
                    for _ in range(50):
                        gallery.verify("alice", site.faces[0])
    eventually(
        lambda: len(audited(site.server, token="slow-search", code="RESOURCE_EXHAUSTED")) == 2
    )  # no retry


def test_searches_beyond_the_queue_are_refused_while_health_is_answered(tight):
    with bare(tight) as start:
        calls = [start("SearchStream", [query("wide", FACES[:200])], tight.token) for _ in range(8)]
        assert next(start("/grpc.health.v1.Health/Check", [b""], None)) == b"\x08\x01"  # SERVING
        codes = [ending(call) for call in calls]
    assert set(codes) == {"OK", "RESOURCE_EXHAUSTED"}
    assert metric(tight, "veildex_refused_calls_total", reason="overload") >= codes.count(
        "RESOURCE_EXHAUSTED"
    )


def test_an_abandoned_batch_stops(tight):
    count = "veildex_search_penetration_ratio_count"
    before = metric(tight, count)
    with bare(tight) as start:
        call = start("SearchStream", [query("wide", FACES[:2000], k=1000)], tight.token)
        next(call)
        call.cancel()
        eventually(lambda: audited(tight, method="SearchStream", code="CANCELLED", probes=2000))
    assert metric(tight, count) - before < 1000


def test_idle_streams_are_bounded_for_each_token_and_then_ended(tight):
    request = query("wide", FACES[0])
    with bare(tight) as start, tight.connect() as client, client.gallery("wide").stream() as camera:
        other = client.create_token("other", "search")
        assert camera.identify(FACES[3]).match.subject == "3"
        idle = [start("IdentifyStream", [], tight.token, hold=True) for _ in range(9)]
        eventually(lambda: metric(tight, "veildex_open_streams") == 10)
        assert ending(start("IdentifyStream", [request], tight.token)) == "RESOURCE_EXHAUSTED"
        assert ending(start("IdentifyStream", [request], other)) == "OK"
        assert ending(start("Identify", [request], tight.token)) == "OK"
        assert {ending(call) for call in idle} == {"CANCELLED"}
        assert camera.identify(FACES[4]).match.subject == "4"


def test_a_call_that_withholds_or_trickles_its_messages_is_ended(tight):
    def trickle():
        for _ in itertools.count():
            yield pb.EnrolRequest(gallery="wide")
            time.sleep(0.2)

    with bare(tight) as start:
        calls = start("Identify", [], tight.token, hold=True), start("Enrol", trickle(), tight.token)
        assert [ending(call) for call in calls] == ["CANCELLED"] * 2


@pytest.mark.parametrize("method", ["Backup", "Export"])
def test_a_reader_that_stops_does_not_hold_up_purge(tight, method):
    with bare(tight, NO_WINDOW_GROWTH) as start, tight.connect() as client:
        call = start(method, [pb.ExportRequest(gallery="wide")], tight.token)
        next(call)
        client.gallery("wide").delete(str(100 + len(method) + ord(method[0])))
        client.purge()
        assert ending(call) == "CANCELLED"


def test_streams_that_wait_for_their_client_hold_no_snapshot(site):
    gallery = site.admin.create_gallery("waiting", site.format, threshold=9)
    gallery.enrol(["a", "b", "c"], site.faces)
    site.admin.compact()
    firsts = {
        "Enrol": pb.EnrolRequest(gallery="waiting"),
        "DeleteSubjects": pb.DeleteSubjectsRequest(gallery="waiting", subjects=["b"]),
        "Calibrate": pb.CalibrateRequest(gallery="waiting", strangers=wire.templates_message(site.faces)),
        "SearchStream": query("waiting", site.faces),
    }
    with bare(site.server) as start:
        calls = [start(name, [first], site.server.token, hold=True) for name, first in firsts.items()]
        next(calls[-1])
        gallery.delete("a")
        site.admin.purge()
        assert all(call.is_active() for call in calls)
    site.admin.drop_gallery("waiting")


def test_only_so_many_large_enrolments_are_staged_at_once(site):
    site.admin.create_gallery("bulk", WIDE)
    rows = wire.rows_message(veildex.Rows(["s"] * 1100, FACES[:1100]), 0, 1100)
    with bare(site.server) as start:
        parts = [pb.EnrolRequest(gallery="bulk", rows=rows)] * 2
        calls = [start("Enrol", parts, site.server.token, hold=True) for _ in range(5)]
        refused = eventually(lambda: [call for call in calls if call.done()])
        assert [call.details() for call in refused] == [
            "this token has 4 large writes open already; try again later"
        ]
        assert site.admin.gallery("bulk").enrol("small", FACES[0])
    assert site.admin.gallery("bulk").info().templates == 1
    site.admin.drop_gallery("bulk")


def test_calls_with_no_token_cannot_shut_out_health_checks(site):
    with bare(site.server) as start:
        watchers = [start("/grpc.health.v1.Health/Watch", [b""], None) for _ in range(128)]
        assert {next(each) for each in watchers} == {b"\x08\x01"}
        assert ending(start("/grpc.health.v1.Health/Check", [b""], None)) == "OK"
        assert len(eventually(lambda: [each for each in watchers if each.done()])) == 1
