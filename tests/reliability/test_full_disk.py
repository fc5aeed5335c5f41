"""A disk that is full or failing: a clear error, searches and deletes go on, and writes resume."""

import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import veildex
from reliability import harness
from reliability.harness import SEED, amount, assert_no_garbage, failing_at, report, state_of
from reliability.model import Workload, format_of, templates
from support import Server, external, missing, program, random_templates

pytestmark = pytest.mark.usefixtures("small")
FAULTS = {veildex.DiskFullError: harness.no_room, veildex.StorageError: harness.io_error}


@pytest.fixture
def tiny_disk(tmp_path):
    """A real file system of 8 MiB."""
    path = tmp_path / "disk"
    path.mkdir()
    mount, umount = program("mount"), program("umount")
    if subprocess.run([mount, "-t", "tmpfs", "-o", "size=8m", "tmpfs", path], capture_output=True).returncode:
        missing("the right to mount a tmpfs")
    yield path
    subprocess.run([umount, "--lazy", path], check=True)


def fill(path, leaving=0):
    with (path / "filler").open("ab", buffering=0) as file:
        with pytest.raises(OSError, match="No space"):
            while True:
                file.write(bytes(1 << 16))
        file.truncate(max(file.tell() - leaving, 0))


def started(db, *kinds):
    workload = Workload(SEED)
    for kind in ("create", "enrol_many", "enrol", *kinds):
        workload.do(db, workload.plan(kind))
    return workload


def assert_refused(db, workload, step, error):
    with pytest.raises(error, match="disk") as raised:
        step.run(db)
    assert raised.type is error
    workload.verify(db)


@pytest.mark.parametrize("error", FAULTS)
@pytest.mark.parametrize(
    "kind, name",
    [
        ("enrol", "tail.before_sync"),
        ("enrol_many", "staging.before_write"),
        ("enrol_many", "file.before_sync"),
        ("compact", "file.before_write"),
        ("purge", "file.before_sync"),
        ("purge", "catalog.before_fill"),
    ],
)
def test_an_injected_error_is_clear_and_passes(folder, kind, name, error):
    with veildex.open(folder) as db:
        workload = started(db, "delete")
        step = workload.plan(kind)
        with failing_at(name, FAULTS[error]):
            assert_refused(db, workload, step, error)
            assert_no_garbage(db, folder)
            workload.do(db, workload.plan("delete_enrolment"))
        workload.do(db, workload.plan(kind))
        workload.verify(db)


def test_a_backup_that_cannot_be_synced_leaves_the_last_one(tmp_path, folder, monkeypatch):
    (backups := tmp_path / "backups").mkdir()
    (backups / "b").write_bytes(b"the last backup")
    with veildex.open(folder) as db:
        started(db)
        with monkeypatch.context() as patch, pytest.raises(veildex.StorageError, match="cannot write"):
            patch.setattr("os.fsync", lambda descriptor: harness.io_error())
            db.backup(backups / "b", overwrite=True)
    assert [path.read_bytes() for path in backups.iterdir()] == [b"the last backup"]


def test_a_really_full_disk_refuses_what_needs_room_and_nothing_else(tiny_disk, monkeypatch):
    monkeypatch.setattr("veildex_server.storage.store._RESERVE_BYTES", 1 << 20)
    folder = tiny_disk / "data"
    with veildex.open(folder) as db:
        workload = started(db)
        fill(tiny_disk)
        assert_refused(db, workload, workload.plan("enrol_many"), veildex.DiskFullError)
        with pytest.raises(veildex.StorageError, match="No space"):
            db.backup(tiny_disk / "backup")
    with veildex.open(folder) as db:
        assert_refused(db, workload, workload.plan("enrol"), veildex.DiskFullError)
        while step := workload.plan("delete"):
            workload.do(db, step)
        db.purge()
        assert harness.segment_files(folder) == []
        (tiny_disk / "filler").unlink()
        workload.do(db, workload.plan("enrol_many"))
        workload.verify(db)
    assert sorted(path.name for path in tiny_disk.iterdir()) == ["data"]


def test_a_compaction_that_cannot_fit_does_not_fill_the_disk_to_find_out(tiny_disk, monkeypatch, random):
    with veildex.open(tiny_disk / "data") as db:
        gallery = db.create_gallery("g", external(2048))
        gallery.enrol(map(str, range(1000)), random_templates(random, 1000, external(2048)))
        gallery.delete("0")
        fill(tiny_disk, leaving=200_000)
        monkeypatch.setattr(harness.disk, "failpoint", (reached := []).append)
        with pytest.raises(veildex.DiskFullError):
            db.purge()
        assert "file.before_write" not in reached
        (tiny_disk / "filler").unlink()
        db.purge()
        assert "file.before_write" in reached


def test_room_may_run_out_at_any_page(tiny_disk):
    folder, workload, refusals = tiny_disk / "data", Workload(SEED), 0
    db = veildex.open(folder)
    for _ in range(writes := amount(150, 5000)):
        step = workload.plan()
        fill(tiny_disk, leaving=4096 * workload.random.randrange(12))
        try:
            workload.do(db, step)
        except veildex.DiskFullError:
            workload.pending, refusals = None, refusals + 1
            workload.verify(db)
        with (tiny_disk / "filler").open("r+b") as file:
            file.truncate(max(file.seek(0, 2) - (1 << 20), 0))
        if workload.random.random() < 0.1:
            db.purge()
    db.close()
    with veildex.open(folder) as db:
        workload.verify(db)
        assert_no_garbage(db, folder)
    report("full disk", writes=writes, refused=refusals)
    assert 0 < refusals < writes


def test_one_write_that_fails_does_not_decide_the_others_of_its_group(folder):
    with veildex.open(folder) as db, ThreadPoolExecutor(3) as pool:
        gallery, writer = db.create_gallery("g", format_of("key")), db._transport.engine._writer
        gallery.enrol("ada", templates([bytes(16)], "key"))
        calls = [
            lambda: gallery.delete("ada"),
            lambda: gallery.enrol("bob", templates([b"b" * 16], "key"), request_id="r"),
            lambda: gallery.enrol("eve", templates([b"e" * 16], "key"), request_id="r"),
        ]

        def queue():
            for count, call in enumerate(calls, 1):
                yield pool.submit(call)
                while writer.waiting < count:
                    time.sleep(0.001)

        with failing_at("tail.before_sync", harness.no_room):
            delete, *enrolments = writer.between_commits(lambda: list(queue()))
            assert delete.result() == 1
            # The last is not told that its request id has been used, since that never came true.
            assert [type(each.exception()) for each in enrolments] == [veildex.DiskFullError] * 2
        assert gallery.subjects() == []


def test_closing_says_that_erasure_failed_and_lets_go_of_the_folder(folder):
    threads, db = set(threading.enumerate()), veildex.open(folder)
    workload = started(db, "delete")
    with (
        failing_at("catalog.before_fill", harness.no_room),
        pytest.raises(veildex.DiskFullError, match="closed, but deleted templates are still to be erased"),
    ):
        db.close()
    assert set(threading.enumerate()) <= threads
    with veildex.open(folder) as db:
        workload.verify(db)
        assert state_of(db).unerased_since is not None


def test_a_server_that_cannot_erase_stops_with_an_error(folder, random):
    server = Server(folder)
    with server.connect() as db:
        gallery = db.create_gallery("g", external())
        gallery.enrol(["ada", "bob"], random_templates(random, 2, external()))
        gallery.delete("ada")
    (folder / "catalog.fresh").mkdir()
    assert server.stop() == 1
    assert "still to be erased" in server.log.read_text()
    assert "Traceback" not in server.log.read_text()
    (folder / "catalog.fresh").rmdir()
    with veildex.open(folder) as db:
        assert db.gallery("g").subjects() == ["bob"]
