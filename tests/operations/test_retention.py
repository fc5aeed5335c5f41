"""The audit log's retention, and what the log has of subjects who expire."""

import json
import time
from types import SimpleNamespace

import pytest

import veildex
from operations.tools import eventually
from reliability.test_erasure import found
from support import Server, external, random_templates
from veildex_server.engine import expiry
from veildex_server.rpc import audit

DAY_S = 86400


def test_old_days_are_removed_and_expired_subjects_erased_with_no_call(tmp_path, random):
    data, now = tmp_path / "data", time.time()
    with veildex.open(data) as db:
        gallery = db.create_gallery("staff", external())
        gallery.enrol(["host", "guest-5c1e"], random_templates(random, 2, external()))
        db.backup(tmp_path / "backup")
    old = {days: data / audit.file_name(audit.day_of(now - days * DAY_S)) for days in (400, 32, 29)}
    for path in old.values():
        path.touch()
    flags = "--audit-retention-days", "30", "--erasure-deadline-s", "0.5"
    with Server(data, *flags) as server, server.connect() as db:
        eventually(lambda: not old[400].exists() and not old[32].exists())
        assert old[29].exists()
        gallery = db.gallery("staff")
        assert gallery.export_subject("host").history_removed_before == audit.day_of(now - 30 * DAY_S)
        enrolments = gallery.subject("guest-5c1e").enrolments
        gallery.update("guest-5c1e", expires_at=time.time() + 0.5)

        def is_erased():
            try:
                return not found(data, {"id": [b"guest-5c1e"]})
            except FileNotFoundError:  # The erasure is under way.
                return False

        eventually(is_erased)
    lines = [json.loads(line) for path in audit.files_in(data) for line in path.read_text().splitlines()]
    assert [line["enrolments"] for line in lines if line["method"] == "Expire"] == [enrolments]
    [restored] = veildex.restore(tmp_path / "backup", tmp_path / "restored", audit_folder=data).galleries
    assert restored.deleted == ["guest-5c1e"]


def test_a_restore_refuses_a_log_that_no_longer_reaches_its_backup(tmp_path, monkeypatch):
    with veildex.open(tmp_path / "data") as db:
        db.create_gallery("staff", external())
        db.backup(tmp_path / "backup")
    later = time.time() + 10 * DAY_S
    with monkeypatch.context() as patch:
        patch.setattr(audit.time, "time", lambda: later)
        log = audit.Audit(tmp_path / "data", retention_days=7)
        log.open()
        log.apply_retention()
        log.close()
    with pytest.raises(veildex.InputFileError, match="has been removed up to"):
        veildex.restore(tmp_path / "backup", tmp_path / "restored", audit_folder=tmp_path / "data")


def test_a_restore_erases_nobody_whose_expiry_was_put_off_after_the_backup(tmp_path, random, monkeypatch):
    with veildex.open(tmp_path / "data") as db:
        gallery = db.create_gallery("staff", external())
        gallery.enrol(
            ["guest", "hired"], random_templates(random, 2, external()), expires_at=time.time() + 60
        )
        db.backup(tmp_path / "backup")
        gallery.update("hired", expires_at="never")
    monkeypatch.setattr(expiry, "time", SimpleNamespace(time=lambda: time.time() + 100))
    [done] = veildex.restore(tmp_path / "backup", tmp_path / "new", audit_folder=tmp_path / "data").galleries
    assert (done.subjects, done.deleted, done.suspended) == (1, ["guest"], ["hired"])
    assert not found(tmp_path / "new", {"id": [b"guest"]})
    with veildex.open(tmp_path / "new") as db:
        assert db.gallery("staff").subjects() == ["hired"]


def test_the_repeat_of_a_merge_stands_in_for_its_audit_line(tmp_path, random):
    with veildex.open(tmp_path) as db:
        gallery = db.create_gallery("staff", external())
        enrolments = gallery.enrol(["a", "b"], random_templates(random, 2, external()))
        for _ in range(2):
            gallery.merge("b", into="a", request_id="once")
    line = json.loads(audit.files_in(tmp_path)[-1].read_text().splitlines()[-1])
    assert line["repeated"] and sorted(line["enrolments"]) == enrolments
