"""An error, or death, between each two steps of every durable write."""

import shutil
import signal

import pytest

import veildex
from reliability import harness
from reliability.harness import FAILPOINTS, SEED, amount, assert_no_garbage, failing_at, processes, report
from reliability.model import Workload, close_anyway, contents, format_of, templates
from reliability.victims import Run, play_and_die
from veildex_server.storage import disk


def moments(tmp_path, monkeypatch):
    """Seeds and places. The quick form takes each failpoint's first in each kind of write."""
    for seed in range(SEED, SEED + amount(1, 5)):
        run = Run(tmp_path / f"dry{seed}", seed)
        monkeypatch.setattr(disk, "failpoint", run.failpoint)
        run.play()
        monkeypatch.setattr(disk, "failpoint", lambda name: None)
        assert {name for _, name in run.reached} == FAILPOINTS
        for place, moment in enumerate(run.reached):
            if harness.SCALE or run.reached.index(moment) == place:
                yield seed, place


def assert_recovers(folder, workload):
    with veildex.open(folder) as db:
        assert_no_garbage(db, folder)
        workload.verify(db)
        workload.do(db, workload.plan("enrol") or workload.plan("create"))
        db.purge()
        workload.settle(contents(db))
    shutil.rmtree(folder)


def test_an_error_at_any_step_changes_nothing_or_says_that_it_may_have(tmp_path, folder, small, monkeypatch):
    count = 0
    for seed, place in moments(tmp_path, monkeypatch):
        run, count = Run(folder, seed, place, lambda run: harness.io_error()), count + 1
        monkeypatch.setattr(disk, "failpoint", run.failpoint)
        try:
            run.play()  # Some steps only tidy up, and their failure is not the write's.
        except veildex.StorageError as error:
            if "outcome is unknown" in str(error):
                if run.db:
                    with pytest.raises(veildex.StorageError, match="restart"):
                        run.db.create_gallery("late", format_of("key"))
            elif run.db:
                run.workload.pending = None
                run.workload.verify(run.db)
                run.workload.do(run.db, run.workload.plan("enrol") or run.workload.plan("create"))
        if run.db:
            close_anyway(run.db)
        assert_recovers(folder, run.workload)
    report("failpoints", names=len(FAILPOINTS), errors=count)


def test_death_at_any_step_leaves_a_write_whole_or_absent(tmp_path, folder, small, monkeypatch):
    count = 0
    for seed, place in moments(tmp_path, monkeypatch):
        ours, theirs = processes.Pipe()
        child, count = processes.Process(target=play_and_die, args=(folder, seed, place, theirs)), count + 1
        child.start()
        theirs.close()
        workload = ours.recv()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        assert_recovers(folder, workload)
    report("failpoints", names=len(FAILPOINTS), deaths=count)


def test_a_write_of_unknown_outcome_is_settled_by_sending_it_after_a_restart(folder, small):
    db = veildex.open(folder)
    gallery, template = db.create_gallery("g", format_of("key")), templates([bytes(16)], "key")
    with failing_at("commit.after_catalog"), pytest.raises(veildex.StorageError, match="unknown"):
        gallery.enrol("ada", template, request_id="r")
    with pytest.raises(veildex.StorageError, match="restart"):  # Its receipt is there, but may not last.
        gallery.enrol("ada", template, request_id="r")
    db.close()
    with veildex.open(folder) as db:
        gallery = db.gallery("g")
        ids = gallery.subject("ada").enrolments
        gallery.delete("ada")
        assert gallery.enrol("ada", template, request_id="r") == ids
        assert gallery.subjects() == []


@pytest.mark.parametrize("name", ["file.before_sync", "commit.before_folder_sync", "commit.before_catalog"])
def test_a_restore_that_fails_can_be_run_again(tmp_path, folder, small, name):
    workload = Workload(SEED)
    with veildex.open(tmp_path / "source") as db:
        for kind in ("create", "enrol_many", "create", "enrol"):
            workload.do(db, workload.plan(kind))
        db.backup(tmp_path / "backup")
    with failing_at(name), pytest.raises(veildex.StorageError):
        veildex.restore(tmp_path / "backup", folder)
    assert harness.segment_files(folder) == []
    veildex.restore(tmp_path / "backup", folder)
    assert_recovers(folder, workload)
