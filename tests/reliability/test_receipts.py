"""Request ids leave the catalog for an archive, and are known all the same until they expire."""

import sqlite3
import time
from contextlib import closing

import pytest

import veildex
from operations.tools import eventually
from reliability.model import format_of, templates
from veildex_server.storage import receipts

COUNT = 60


def enrol(gallery, number):
    return gallery.enrol(f"s{number}", templates([number.to_bytes(16)], "key"), request_id=f"r{number}")


@pytest.fixture
def first_answers(folder, monkeypatch):
    """Of enrolments whose subjects have all been deleted since."""
    monkeypatch.setattr(receipts, "_RECENT_MAX", 4)
    with veildex.open(folder) as db:
        gallery = db.create_gallery("g", format_of("key"))
        answers = [enrol(gallery, number) for number in range(COUNT)]
        gallery.delete(*gallery.subjects())
        eventually(lambda: not db._transport.engine._store.receipts.archiving_is_due)
        assert [enrol(gallery, number) for number in range(COUNT)] == answers
    return answers


def test_archived_request_ids_outlast_a_restart_and_leave_the_catalog(folder, first_answers):
    with veildex.open(folder) as db:
        assert len(list(db._transport.engine._store._receipt_records())) <= 4
        gallery = db.gallery("g")
        assert [enrol(gallery, number) for number in range(COUNT)] == first_answers
        assert gallery.subjects() == [] and db.check() == []


def test_they_expire_after_a_day_and_make_room(folder, first_answers, monkeypatch):
    tomorrow = time.time() + 24 * 3600 + 60
    monkeypatch.setattr(receipts, "time", type("Clock", (), {"time": lambda: tomorrow}))
    with veildex.open(folder) as db:
        gallery = db.gallery("g")
        assert enrol(gallery, 0) != first_answers[0]
        for number in range(COUNT, 2 * COUNT):
            enrol(gallery, number)
        eventually(lambda: not db._transport.engine._store.receipts.archiving_is_due)
    with closing(sqlite3.connect(folder / "requests.sqlite")) as archive:
        assert archive.execute("SELECT count(*) FROM receipts WHERE written < ?", [tomorrow]).fetchone() == (
            0,
        )


def test_a_damaged_archive_is_named_and_can_be_removed(folder, first_answers):
    (folder / "requests.sqlite").write_bytes(b"rot" * 5000)
    with veildex.open(folder) as db:
        assert "requests.sqlite" in db.check()[0]
        with pytest.raises(veildex.StorageError, match="remove it"):
            enrol(db.gallery("g"), 0)
    (folder / "requests.sqlite").unlink()
    with veildex.open(folder) as db:
        assert enrol(db.gallery("g"), 0) and db.check() == []


def test_the_scheduled_check_drops_expired_receipts_from_the_catalog(folder, no_background, monkeypatch):
    with veildex.open(folder) as db:
        engine = db._transport.engine
        enrol(db.create_gallery("g", format_of("key")), 0)
        monkeypatch.setattr(engine._maintenance, "_scrub_interval_s", -1)
        engine._maintenance._scrub_if_due()
        assert list(engine._store._receipt_records())
        monkeypatch.setattr(receipts, "LIFE_S", -1)
        engine._maintenance._scrub_if_due()
        assert not list(engine._store._receipt_records())
