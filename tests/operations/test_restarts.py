"""Calls ride out a restart or a broken connection, and each write applies once."""

import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import veildex
from operations.relay import Relay
from operations.tools import Authority, eventually
from support import Server, external, random_templates

FORMAT, NEW_FORMAT = external(), external(name="new")
FACES = random_templates(np.random.default_rng(1), 14_000, FORMAT)
SUBJECTS = [str(row) for row in range(len(FACES))]
RENEWED = random_templates(np.random.default_rng(2), 1, NEW_FORMAT)
LONGER_THAN_ANY_TEST_S = 3600


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("restarts") / "data") as server:
        yield server


@pytest.fixture(autouse=True)
def galleries(server):
    with server.connect() as db:
        for name in db.galleries():
            db.drop_gallery(name)
        db.create_gallery("staff", FORMAT, threshold=40).enrol(SUBJECTS[:1000], FACES[:1000])
        renewing = db.create_gallery("renewing", FORMAT, threshold=40)
        renewing.enrol("0", FACES[0])
        renewing.begin_renewal(NEW_FORMAT, threshold=40)


def matches(results):
    return [result.match.subject for result in results]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_calls_ride_out_a_restart(server, form, how, tmp_path):
    with form.connect(server.address, server.token, timeout_s=120) as db:
        staff, renewing = form.run(lambda: db.gallery("staff")), form.run(lambda: db.gallery("renewing"))
        other = form.run(lambda: db.create_gallery("other", FORMAT))
        form.run(lambda: other.enrol(SUBJECTS[:100], FACES[:100]))
        batches, exported = iter([veildex.Rows(["batched"], FACES[1002])]), []
        with form.entered(staff.stream()) as camera, ThreadPoolExecutor(20) as pool:
            calls = {
                "identify": lambda: staff.identify(FACES[1]),
                "stream": lambda: camera.identify(FACES[2]),
                "batch": lambda: staff.identify_many(FACES[100:900]),
                "enrol": lambda: staff.enrol("single", FACES[1000]),
                "bulk": lambda: staff.enrol(SUBJECTS[3000:], FACES[3000:]),
                "if_new": lambda: staff.enrol_if_new("new", FACES[1001]),
                "batches": lambda: staff.enrol_batches(batches),
                "delete": lambda: staff.delete("3"),
                "calibrate": lambda: other.calibrate(FACES[2000:3000], fpir=0.1),
                "renew": lambda: renewing.renew("0", RENEWED),
                "export": lambda: staff.export_rows(exported.append),
                "backup": lambda: db.backup(tmp_path / "backup"),
            }
            assert form.run(calls["stream"])
            server.stop(how)
            pending = {name: pool.submit(form.run, call) for name, call in calls.items()}
            time.sleep(2)
            server.start()
            results = {name: future.result() for name, future in pending.items()}
        assert matches([results["identify"], results["stream"]]) == ["1", "2"]
        assert matches(results["batch"]) == SUBJECTS[100:900]
        assert results["if_new"].enrolled and results["delete"] == 1 and results["calibrate"].probes == 1000
        assert form.run(staff.info).templates == 1000 + 11_000 + 3 - 1
        assert form.run(renewing.pending_renewal) == []
        assert exported and (tmp_path / "backup").exists()


def test_busy_callers_do_not_notice_a_restart(server, form):
    """A stopping server refuses some calls just as an overloaded one does."""
    restarted, enrolled = threading.Event(), []

    def keep_busy(rows):
        for row in rows:
            was_restarted = restarted.is_set()
            assert form.run(lambda row=row: staff.enrol_if_new(SUBJECTS[row], FACES[row]))
            assert matches(form.run(lambda row=row: staff.identify_many(FACES[row]))) == [SUBJECTS[row]]
            enrolled.append(row)
            if was_restarted:
                return

    with form.connect(server.address, server.token, timeout_s=120) as db, ThreadPoolExecutor(16) as pool:
        staff = form.run(lambda: db.gallery("staff"))
        callers = [pool.submit(keep_busy, range(1000 + first, len(FACES), 16)) for first in range(16)]
        eventually(lambda: len(enrolled) > 50)
        server.stop()
        server.start()
        restarted.set()
        for caller in callers:
            caller.result()
        assert form.run(staff.info).templates == 1000 + len(enrolled)


@pytest.fixture
def relayed(server, form):
    """A relay, and a client and a gallery behind it."""
    with Relay(server.address) as relay, form.connect(relay.address, server.token) as db:
        yield relay, db, form.run(lambda: db.gallery("staff"))


def test_a_write_whose_answer_is_lost_applies_once(relayed, form):
    relay, _, staff = relayed

    def with_lost_answer(call):
        relay.cut_answer()
        return form.run(call)

    # Made anew, the second attempts would find the subject enrolled already, or gone.
    assert with_lost_answer(lambda: staff.enrol_if_new("new", FACES[1000])).enrolled
    assert len(with_lost_answer(lambda: staff.enrol(SUBJECTS[3000:], FACES[3000:]))) == 11_000
    assert with_lost_answer(lambda: staff.delete(*SUBJECTS[3000:])) == 11_000
    assert with_lost_answer(lambda: staff.delete("0")) == 1
    assert relay.cuts == 4 and form.run(staff.info).templates == 1000


def test_a_batch_search_goes_on_from_its_last_answer(relayed, form):
    relay, _, staff = relayed
    relay.cut_answer(after_bytes=100_000)
    results = form.run(lambda: staff.search_many(FACES[:1000], k=20))
    assert relay.cuts == 1
    assert [result.candidates[0].subject for result in results] == SUBJECTS[:1000]


def test_what_cannot_be_repeated_fails_once_it_has_begun(relayed, form, tmp_path):
    relay, db, staff = relayed

    def batches():
        relay.cut_answer()
        yield veildex.Rows(["batched"], FACES[1000])

    with pytest.raises(veildex.UnavailableError) as raised:
        form.run(lambda: staff.enrol_batches(batches(), request_id="import"))
    assert raised.type is veildex.UnavailableError
    form.run(lambda: staff.enrol_batches([veildex.Rows(["batched"], FACES[1000])], request_id="import"))
    assert form.run(staff.info).templates == 1001

    relay.cut_answer()
    with pytest.raises(veildex.UnavailableError):
        form.run(lambda: db.create_token("camera", "identify"))
    assert "camera" in [token.name for token in form.run(db.tokens)]
    form.run(lambda: db.revoke_token("camera"))

    wide = random_templates(np.random.default_rng(3), 3000, external(16_384))
    gallery = form.run(lambda: db.create_gallery("wide", wide.format))
    form.run(lambda: gallery.enrol(SUBJECTS[:3000], wide))
    for download in (lambda: db.backup(tmp_path / "file"), lambda: gallery.export(tmp_path / "file")):
        relay.cut_answer(after_bytes=5_000_000)
        with pytest.raises(veildex.UnavailableError):
            form.run(download)
        assert list(tmp_path.iterdir()) == []


def test_the_wait_for_a_server_ends_with_the_timeout(server, form):
    with Relay(server.address) as relay, form.connect(relay.address, server.token, timeout_s=2) as db:
        form.run(db.galleries)
        relay.__exit__()
        with pytest.raises((veildex.UnavailableError, veildex.DeadlineError)):
            form.run(db.galleries)
        with pytest.raises(veildex.UnavailableError, match="cannot reach"):
            form.run(db.purge)  # which has no deadline


def test_a_server_that_has_never_answered_is_not_waited_for(server, form, tmp_path):
    tls = veildex.Tls(Authority(tmp_path, "ca").path)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for address, options in (
            (f"127.0.0.1:{unused.getsockname()[1]}", {}),
            (server.address, {"tls": tls}),
        ):
            with (
                form.connect(address, server.token, timeout_s=LONGER_THAN_ANY_TEST_S, **options) as db,
                pytest.raises(veildex.UnavailableError, match=f"cannot reach a veildex server at {address}"),
            ):
                form.run(db.galleries)
