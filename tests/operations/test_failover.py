"""A client with several addresses goes to another when one fails, and gives each result once.

Servers on copies of one folder stand for a cluster's members in reads, and relays to one server in writes.
"""

import random
import shutil
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc
import numpy as np
import pytest

import veildex
from operations.relay import Relay
from operations.tools import Authority, eventually
from support import VEILDEX, Server, external, random_templates
from veildex import remote, wire
from veildex.retries import Attempts
from veildex.v1 import gallery_pb2 as pb

FORMAT = external()
FACES = random_templates(np.random.default_rng(1), 12_000, FORMAT)
SUBJECTS = [str(row) for row in range(len(FACES))]
MANY_FACES = random_templates(np.random.default_rng(2), 200_000, FORMAT)  # more than a socket buffers
MANY_SUBJECTS = [f"many-{row}" for row in range(len(MANY_FACES))]
LONGER_THAN_ANY_TEST_S = 3600
SHORTER_THAN_GENTLE_KEEPALIVE_S = 9
NO_MAJORITY = "this member has no majority"
SHUFFLED = remote._shuffled


@pytest.fixture(autouse=True)
def in_the_given_order(monkeypatch):
    monkeypatch.setattr(remote, "_shuffled", list)


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    folder = tmp_path_factory.mktemp("failover")
    with Server(folder / "a") as first, first.connect() as db:
        db.create_gallery("staff", FORMAT, threshold=40).enrol(SUBJECTS[:1000], FACES[:1000])
    shutil.copytree(folder / "a", folder / "b")
    with Server(folder / "a") as a, Server(folder / "b") as b:
        yield a, b


@pytest.fixture
def a(copies):
    yield copies[0]
    if copies[0].process.poll() is not None:
        copies[0].start()


@pytest.fixture
def b(copies):
    return copies[1]


@pytest.fixture
def dead():
    """Two addresses that refuse connections."""
    with socket.socket() as first, socket.socket() as second:
        for each in (first, second):
            each.bind(("127.0.0.1", 0))
        yield [f"127.0.0.1:{each.getsockname()[1]}" for each in (first, second)]


@contextmanager
def paused(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


class StandIn(grpc.GenericRpcHandler):
    """A member that gives the `answers` listed for a method, and otherwise waits and then refuses."""

    def __init__(self, wait_s=0, **answers):
        self.calls, self.answers, self.wait_s = [], answers, wait_s
        self._stopped = threading.Event()
        self._server = grpc.server(
            ThreadPoolExecutor(8), [self], options=[("grpc.http2.max_ping_strikes", 0)]
        )
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def service(self, details):
        method = details.method.rpartition("/")[2]

        def answer(requests, context):
            self.calls.append((method, next(requests, None)))
            if method in self.answers:
                yield self.answers[method]
                return
            self._stopped.wait(self.wait_s)
            context.set_trailing_metadata([(wire.ERROR_KEY, "UnavailableError")])
            context.abort(grpc.StatusCode.UNAVAILABLE, NO_MAJORITY)

        return grpc.stream_stream_rpc_method_handler(answer)

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *exception):
        self._stopped.set()
        self._server.stop(0).wait()


def staff_info():
    info = {"name": "staff", "formats": [{"format": wire.format_message(FORMAT)}]}
    return pb.GetGalleryResponse(info=info).SerializeToString()


def nearest(results):
    return [result.candidates[0].subject for result in results]


# Addresses


@pytest.mark.parametrize("spelling", ["{0},{1}", " {0} , {1}, ", "{0},{0},,{1}"])
def test_addresses_as_people_type_them(b, dead, spelling):
    with veildex.connect(spelling.format(dead[0], b.address), b.token) as db:
        assert "staff" in db.galleries()


@pytest.mark.parametrize("given", ["", " , ", [], None, [("127.0.0.1", 1)], "127.0.0.1:1,127.0.0.1", b"a:1"])
def test_what_is_not_a_list_of_addresses_is_refused(given):
    with pytest.raises(veildex.InvalidInputError, match="expected an address like"):
        veildex.connect(given)


def test_no_address_gets_the_token_in_clear():
    with pytest.raises(veildex.InvalidInputError, match=r"b\.invalid:1 is not a loopback address"):
        veildex.connect(["127.0.0.1:1", "b.invalid:1"], "vdx_secret")


def test_each_address_is_verified_by_its_own_name(tmp_path, dead):
    authority = Authority(tmp_path, "ca")
    certificate, key = authority.issue("server")  # for 127.0.0.1 and localhost
    tls = veildex.Tls(authority.path)
    with Server(tmp_path / "data", "--tls-certificate", certificate, "--tls-key", key) as server:
        unnamed = server.address.replace("127.0.0.1", "[::ffff:127.0.0.1]")
        with veildex.connect([unnamed, server.address], server.token, tls=tls) as db:
            assert db.galleries() == []
        with (
            veildex.connect([dead[0], unnamed], server.token, tls=tls) as db,
            pytest.raises(veildex.UnavailableError, match=r"(?i)verification|peer name"),
        ):
            db.galleries()


def test_clients_spread_and_each_stays_with_its_member(monkeypatch):
    monkeypatch.setattr(remote, "_shuffled", SHUFFLED)
    state = random.getstate()
    with StandIn(ListGalleries=b"") as first, StandIn(ListGalleries=b"") as second:
        for _ in range(40):
            random.setstate(state)  # as in programs that all set one seed
            with veildex.connect([first.address, second.address]) as db:
                for _ in range(3):
                    db.galleries()
            assert len(first.calls) % 3 == 0
        assert first.calls and second.calls


# Members that are dead or stopping


def test_the_first_call_passes_dead_members(form, b, dead, tmp_path):
    calls = [
        lambda db: db.galleries(),
        lambda db: db.backup(tmp_path / "backup"),
        lambda db: db.create_token("first", "identify"),
        lambda db: db.revoke_token("first"),
    ]
    for call in calls:
        with form.connect([*dead, b.address], b.token) as db:
            form.run(lambda call=call: call(db))


def test_members_that_have_never_answered_are_not_waited_for(form, dead):
    with form.connect(dead, timeout_s=LONGER_THAN_ANY_TEST_S) as db:
        for _ in range(2):
            with pytest.raises(veildex.UnavailableError) as raised:
                form.run(db.galleries)
            assert raised.type is veildex.UnavailableError
            assert all(f"cannot reach a veildex server at {each}" in str(raised.value) for each in dead)


def test_a_rolling_restart_fails_no_call(form, a, b):
    done, rounds = threading.Event(), [0] * 3

    def keep_busy(number, call, expected):
        while not done.is_set():
            results = form.run(call)
            assert nearest(results if isinstance(results, list) else [results]) == expected
            rounds[number] += 1

    def each_caller_goes_on():
        before = list(rounds)
        eventually(lambda: any(each.done() for each in callers) or min(np.subtract(rounds, before)) > 1)

    with form.connect([a.address, b.address], a.token) as db, ThreadPoolExecutor() as pool:
        staff = form.run(lambda: db.gallery("staff"))
        with form.entered(staff.stream()) as camera:
            callers = [
                pool.submit(keep_busy, 0, lambda: staff.identify(FACES[1]), ["1"]),
                pool.submit(keep_busy, 1, lambda: camera.identify(FACES[2]), ["2"]),
                pool.submit(keep_busy, 2, lambda: staff.identify_many(FACES[:500]), SUBJECTS[:500]),
            ]
            try:
                for server, how in ((a, signal.SIGTERM), (b, signal.SIGKILL)):
                    each_caller_goes_on()
                    server.stop(how)
                    try:
                        each_caller_goes_on()
                    finally:
                        server.start()
            finally:
                done.set()
            for caller in callers:
                caller.result()


@pytest.fixture
def relays(b):
    with ExitStack() as stack:
        yield [stack.enter_context(Relay(b.address)) for _ in range(3)]


def test_a_write_whose_member_dies_applies_once(form, b, relays):
    with form.connect([each.address for each in relays], b.token) as db:
        gallery = form.run(lambda: db.create_gallery("written", FORMAT, threshold=40))
        relays[0].cut_answer()
        assert form.run(lambda: gallery.enrol_if_new("new", FACES[0])).enrolled
        relays[1].cut_answer()
        assert len(form.run(lambda: gallery.enrol(SUBJECTS[1:], FACES[1:]))) == len(FACES) - 1
        assert form.run(gallery.info).templates == len(FACES)
        form.run(lambda: db.drop_gallery("written"))
    assert [(each.connections, each.cuts) for each in relays] == [(1, 1), (1, 1), (1, 0)]


def test_a_long_batch_outlasts_failures_that_are_far_apart(form, b, relays, monkeypatch):
    read_result = wire.search_result_from

    def slowly(result):
        if relays[1].connections and not relays[2].connections and not has_slept.is_set():
            has_slept.set()
            time.sleep(3)  # longer than the client waits for one outage
        return read_result(result)

    has_slept = threading.Event()
    monkeypatch.setattr(wire, "search_result_from", slowly)
    probes = veildex.Templates(np.tile(FACES[:1000].bits, (12, 1)), FORMAT)
    with form.connect([each.address for each in relays], b.token, timeout_s=2.5) as db:
        staff = form.run(lambda: db.gallery("staff"))
        relays[0].cut_answer()
        relays[1].cut_answer(after_bytes=2_000_000)
        results = form.run(lambda: staff.search_many(probes, k=20))
    assert has_slept.is_set() and relays[1].cuts == 1
    assert nearest(results) == SUBJECTS[:1000] * 12


def test_a_token_change_that_may_have_arrived_is_not_repeated(form, b):
    with StandIn(ListGalleries=b"") as member, form.connect([member.address, b.address], b.token) as db:
        with pytest.raises(veildex.UnavailableError, match=NO_MAJORITY):
            form.run(lambda: db.create_token("refused", "identify"))
        assert "refused" not in [token.name for token in form.run(db.tokens)]


def test_a_token_change_whose_answer_is_lost_is_not_repeated(form, b, relays):
    with b.connect() as db:
        listing = pb.ListGalleriesResponse(names=db.galleries())  # The client asks for this first.
    with form.connect([each.address for each in relays], b.token) as db:
        relays[0].cut_answer(after_bytes=listing.ByteSize() + 10)
        with pytest.raises(veildex.UnavailableError):
            form.run(lambda: db.create_token("lost", "identify"))
        form.run(lambda: db.revoke_token("lost"))


def test_a_token_change_that_was_never_sent_is_repeated(form, b, dead, monkeypatch):
    monkeypatch.setattr(Attempts, "trial_call", lambda self: None)  # as if the member died just after it
    with form.connect([*dead, b.address], b.token) as db:
        assert form.run(lambda: db.create_token("late", "identify"))
        form.run(lambda: db.revoke_token("late"))


@pytest.mark.parametrize("method", ["Export", "Backup"])
def test_a_download_that_is_cut_off_fails_and_leaves_no_file(form, b, relays, tmp_path, method):
    with form.connect([each.address for each in relays], b.token) as db:
        gallery = form.run(lambda: db.create_gallery("large", FORMAT))
        form.run(lambda: gallery.enrol(MANY_SUBJECTS, MANY_FACES))
        download = gallery.export if method == "Export" else db.backup
        relays[0].cut_answer(after_bytes=3_000_000)
        with pytest.raises(veildex.UnavailableError):
            form.run(lambda: download(tmp_path / "file"))
        form.run(lambda: db.drop_gallery("large"))
    assert list(tmp_path.iterdir()) == []


def test_an_upload_of_batches_that_is_cut_off_fails_and_enrols_nobody(form, a, b):
    def batches():
        yield veildex.Rows(["early"], FACES[0])
        a.stop(signal.SIGKILL)
        yield veildex.Rows(["late"], FACES[1])

    with form.connect([a.address, b.address], a.token) as db:
        staff = form.run(lambda: db.gallery("staff"))
        with pytest.raises(veildex.UnavailableError):
            form.run(lambda: staff.enrol_batches(batches()))
        assert form.run(staff.info).templates == 1000


# Members that hang


def test_a_member_that_hangs_at_connect_is_left(form, a, b):
    with (
        paused(a),
        form.connect([a.address, b.address], a.token, timeout_s=SHORTER_THAN_GENTLE_KEEPALIVE_S) as db,
    ):
        assert "staff" in form.run(db.galleries)


def test_a_member_that_hangs_during_calls_is_left(form, a, b):
    with form.connect([a.address, b.address], a.token, timeout_s=SHORTER_THAN_GENTLE_KEEPALIVE_S) as db:
        staff, exported = form.run(lambda: db.gallery("staff")), []
        with form.entered(staff.stream()) as camera, ThreadPoolExecutor(5) as pool:
            calls = [
                lambda: camera.identify(FACES[1]),
                lambda: staff.identify(FACES[2]),
                lambda: staff.identify_many(FACES[:500]),
                lambda: staff.export_rows(lambda rows: exported.extend(rows.subjects)),
                lambda: db.create_token("paused", "identify"),
            ]
            form.run(calls[0])
            with paused(a):
                streamed, single, batch, *_ = pool.map(form.run, calls)
        form.run(lambda: db.revoke_token("paused"))
    assert nearest([streamed, single, *batch]) == ["1", "2", *SUBJECTS[:500]]
    assert sorted(exported) == sorted(SUBJECTS[:1000])


def test_a_member_that_hangs_during_an_upload_is_left(form, a, b):
    with form.connect([a.address, b.address], a.token) as db:
        for member in (a, b):
            with member.connect() as direct:
                direct.create_gallery("uploaded", FORMAT)
        gallery = form.run(lambda: db.gallery("uploaded"))
        form.run(lambda: gallery.enrol(MANY_SUBJECTS, MANY_FACES))  # This opens gRPC's windows wide.
        with paused(a):
            started = time.monotonic()
            enrolments = form.run(lambda: gallery.enrol(MANY_SUBJECTS, MANY_FACES))
            assert time.monotonic() - started < SHORTER_THAN_GENTLE_KEEPALIVE_S
        assert len(set(enrolments)) == form.run(gallery.info).templates == len(MANY_FACES)
    for member in (a, b):
        with member.connect() as direct:
            direct.drop_gallery("uploaded")


def test_a_long_silent_call_on_a_healthy_member_runs_on(b, relays):
    def batches():
        time.sleep(7)  # A server that forbids our pings hangs up at the fourth.
        yield veildex.Rows(["slow"], FACES[0])

    with veildex.connect([each.address for each in relays], b.token) as db:
        db.create_gallery("slow", FORMAT).enrol_batches(batches())
        db.drop_gallery("slow")
    assert relays[0].goodbyes == [] and [each.connections for each in relays] == [1, 0, 0]


@pytest.mark.parametrize("streams", [False, True])
def test_a_member_that_answers_only_pings_is_left_after_a_deadline(form, b, streams):
    with (
        StandIn(LONGER_THAN_ANY_TEST_S, GetGallery=staff_info()) as stuck,
        form.connect([stuck.address, b.address], b.token, timeout_s=2) as db,
    ):
        staff = form.run(lambda: db.gallery("staff"))
        with form.entered(staff.stream()) as camera:
            gallery = camera if streams else staff
            with pytest.raises(veildex.DeadlineError):
                form.run(lambda: gallery.identify(FACES[1]))
            assert form.run(lambda: gallery.identify(FACES[1])).match.subject == "1"


# Members that refuse


def test_a_refused_call_goes_to_the_next_member(form, b):
    calls = [
        lambda staff: staff.identify(FACES[1]),
        lambda staff: staff.identify_many(FACES[:500]),
        lambda staff: staff.enrol(SUBJECTS[1000:], FACES[1000:]),
        lambda staff: staff.delete(*SUBJECTS[1000:]),
        lambda staff: staff.export_rows(id),
    ]
    with StandIn(GetGallery=staff_info()) as member:
        for call in calls:
            with form.connect([member.address, b.address], b.token) as db:
                staff = form.run(lambda: db.gallery("staff"))
                assert form.run(lambda call=call, staff=staff: call(staff))
        assert len(member.calls) == 2 * len(calls)


def test_members_that_all_refuse_are_asked_again_with_the_same_request(form):
    with (
        StandIn() as first,
        StandIn() as second,
        form.connect([first.address, second.address]) as db,
        ThreadPoolExecutor() as pool,
    ):
        pending = pool.submit(form.run, lambda: db.drop_gallery("staff"))
        eventually(lambda: pending.done() or len(second.calls) > 2)
        first.answers["DropGallery"] = b""
        pending.result()
        assert len({*first.calls, *second.calls}) == 1


def test_a_single_address_that_refuses_is_asked_again(form):
    with StandIn() as server, form.connect(server.address, timeout_s=2) as db:
        with pytest.raises(veildex.UnavailableError, match=NO_MAJORITY):
            form.run(db.galleries)
        assert len(server.calls) > 1


@pytest.mark.parametrize("wait_s", [0, 1.2])  # With a wait, the deadline falls inside an attempt.
def test_the_last_error_keeps_the_members_reason(form, dead, wait_s):
    with StandIn(wait_s) as member, form.connect([member.address, *dead], timeout_s=2) as db:
        with pytest.raises(veildex.UnavailableError, match=NO_MAJORITY) as raised:
            form.run(db.galleries)
        assert raised.type is veildex.UnavailableError and len(member.calls) > 1


# The command line


def test_commands_take_a_list(b, dead):
    def run(servers):
        line = [*VEILDEX, "token", "list", "--server", servers, "--token-file", b.data / "admin.token"]
        return subprocess.run(line, capture_output=True, text=True, timeout=60)

    with StandIn() as member:
        assert "admin" in run(f"{dead[0]}, {member.address}, {b.address},").stdout
    failed = run(", ".join(dead))
    assert failed.returncode == 5
    assert all(each in failed.stderr for each in (*dead, "give --tls-ca"))
