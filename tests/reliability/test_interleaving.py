"""A write that lands between another call's check and its commit does not get past the check.

Each test puts the second write at that very moment, so none depends on the threads' timing.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import veildex
from operations.tools import eventually
from support import external, ids, near, random_templates
from veildex_server.engine import admission, calibration, labels, recalibration

OLD, NEW = external(name="old"), external(name="new")


@pytest.fixture
def db(folder, no_background, monkeypatch):
    monkeypatch.setattr(recalibration.Recalibration, "_run", lambda self: None)
    monkeypatch.setattr("veildex_server.engine.writer._GROUP_S_MAX", 3600)  # All who wait share a commit.
    with veildex.open(folder) as db:
        yield db


@pytest.fixture
def faces(random):
    return random_templates(random, 1500, OLD)


@pytest.fixture
def gallery(db, faces):
    gallery = db.create_gallery("g", OLD, threshold=30)
    gallery.enrol(ids(100), faces[:100])
    return gallery


@pytest.fixture
def after(monkeypatch):
    """Makes a write once, when a function of the engine has returned."""
    waiting = []

    def after(owner, name, write):
        real = getattr(owner, name)

        def followed_by_write(*arguments):
            answer = real(*arguments)
            if waiting:
                waiting.pop()()
            return answer

        waiting.append(write)
        monkeypatch.setattr(owner, name, followed_by_write)

    yield after
    assert not waiting


def test_enrol_if_new_sees_a_face_that_was_enrolled_after_its_search(gallery, faces, after):
    after(admission._Attempt, "__init__", lambda: gallery.enrol("first", faces[100]))
    assert gallery.enrol_if_new("second", faces[100]).candidates[0].subject == "first"


def test_enrol_if_new_sees_an_id_that_was_taken_after_its_search(gallery, faces, after):
    after(admission._Attempt, "__init__", lambda: gallery.enrol("ann", faces[100]))
    assert gallery.enrol_if_new("ann", faces[101]).subject_exists
    assert len(gallery.subject("ann").enrolments) == 1


def test_enrol_if_new_searches_again_under_a_looser_threshold(gallery, faces, random, after):
    after(admission._Attempt, "__init__", lambda: gallery.configure(threshold=60))
    assert gallery.enrol_if_new("alias", near(random, faces[7], 45)).candidates[0].subject == "s7"


def test_enrol_if_new_does_not_pass_over_a_format_that_was_filled_meanwhile(db, faces, random, after):
    def restart_renewal_with_somebody():
        gallery.cancel_renewal()
        gallery.enrol("first", faces[0])
        gallery.begin_renewal(NEW, threshold=30)

    gallery = db.create_gallery("g", OLD, threshold=30)
    gallery.begin_renewal(NEW, threshold=30)
    after(admission._Attempt, "__init__", restart_renewal_with_somebody)
    with pytest.raises(veildex.FormatMismatchError, match="old format too"):
        gallery.enrol_if_new("second", random_templates(random, 1, NEW))


def test_templates_are_not_stored_under_a_format_that_came_during_the_call(gallery, faces, after):
    after(labels, "check", lambda: gallery.begin_renewal(NEW, threshold=30))
    with pytest.raises(veildex.FormatMismatchError, match="changed during the call"):
        gallery.enrol("s0", faces[0], replace=True)


def test_a_calibration_is_not_applied_to_a_gallery_of_another_format(db, gallery, faces, random, after):
    def make_again():
        db.drop_gallery("g")
        db.create_gallery("g", NEW, threshold=30).enrol("a", random_templates(random, 1, NEW))

    after(calibration, "fit", make_again)
    with pytest.raises(veildex.CalibrationError, match="changed meanwhile"):
        gallery.calibrate(faces[500:], fpir=0.01)
    assert db.gallery("g").info().threshold == 30


def test_measuring_again_does_not_undo_a_threshold_that_was_set_meanwhile(db, gallery, faces, after):
    gallery.calibrate(faces[500:], fpir=0.01, keep_strangers=True)
    gallery.enrol(ids(100, "more"), faces[100:200])
    after(calibration, "fit", lambda: gallery.configure(threshold=40))
    db.compact()
    assert (gallery.info().threshold, gallery.info().fpir) == (40, None)


def test_measuring_again_waits_for_a_renewal_to_end(db, gallery, faces):
    gallery.calibrate(faces[500:], fpir=0.01, keep_strangers=True)
    gallery.enrol(ids(100, "more"), faces[100:200])
    gallery.begin_renewal(NEW, threshold=30)
    before = gallery.info().thresholds
    db.compact()
    assert gallery.info().thresholds == before


def test_a_measurement_that_fails_logs_no_subject(db, gallery, faces, caplog):
    gallery.calibrate(faces[500:], fpir=0.01, keep_strangers=True)
    gallery.enrol(ids(100, "joiner"), faces[500:600])
    db.compact()
    assert "could not be calibrated again" in caplog.text and "joiner" not in caplog.text


def in_one_commit(db, *writes):
    """The writes' answers, after they have all waited for the writer together, in this order."""
    writer, is_held, release = db._transport.engine._writer, threading.Event(), threading.Event()
    with ThreadPoolExecutor(len(writes) + 1) as pool:
        pool.submit(writer.between_commits, lambda: (is_held.set(), release.wait()))
        is_held.wait()
        try:
            answers = []
            for write in writes:
                answers.append(pool.submit(write))
                eventually(lambda: writer.waiting == len(answers))
        finally:
            release.set()
        return [answer.result() for answer in answers]


def test_a_repeat_that_shares_a_commit_with_its_first_try_changes_nothing(db, gallery, faces):
    def enrol():
        return gallery.enrol("ann", faces[100], request_id="once")

    first, _, repeat = in_one_commit(db, enrol, lambda: gallery.delete("ann"), enrol)
    assert repeat == first and "ann" not in gallery.subjects()


def test_enrolments_that_wait_together_keep_their_own_gallery_and_options(db, gallery, faces):
    other = db.create_gallery("other", OLD)
    gallery.update("s0", groups=["banned", "day"])
    in_one_commit(
        db,
        lambda: other.enrol("a", faces[100]),
        lambda: gallery.enrol("b", faces[101]),
        lambda: gallery.enrol("s0", faces[102], groups="day", keep_groups=True),
    )
    assert other.subjects() == ["a"] and gallery.subject("s0").groups == ["banned", "day"]


def test_a_block_that_is_dropped_in_the_commit_that_adds_it_is_removed(db, folder, random):
    gallery, faces = db.create_gallery("g", OLD), random_templates(random, 3000, OLD)
    in_one_commit(db, lambda: gallery.enrol(ids(3000), faces), lambda: db.drop_gallery("g"))
    assert not list(folder.glob("*.block"))
