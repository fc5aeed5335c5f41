"""A renewal or a replacement whose labels are out of step is refused, and one that is right is not."""

from contextlib import nullcontext

import numpy as np
import pytest

import veildex
from support import captures_of, faces_like, ids

OLD_KEY, NEW_KEY = veildex.Key(bytes(32)), veildex.Key(bytes([1] * 32))
OLD, NEW = (veildex.Protector(key, dimension=64) for key in (OLD_KEY, NEW_KEY))
RING = veildex.KeyRing(OLD_KEY, NEW_KEY)
THRESHOLD = OLD.threshold(cosine_similarity=0.65)


@pytest.fixture
def faces(random):
    return faces_like(random, 200)


@pytest.fixture
def staff(client, faces):
    gallery = client.create_gallery("staff", OLD.format, threshold=THRESHOLD)
    gallery.enrol(ids(200), OLD.protect(faces))
    return gallery


def swapped(faces, *rows):
    faces = faces.copy()
    faces[list(rows)] = faces[np.roll(rows, 1)]
    return faces


def assert_everyone_is_themselves(gallery, faces):
    assert [result.match.subject for result in gallery.identify_many(RING.probe(faces))] == ids(len(faces))


@pytest.mark.parametrize("protector", [NEW, RING], ids=["new key alone", "both keys"])
def test_a_renewal_from_shifted_labels_is_refused(staff, faces, random, protector):
    staff.begin_renewal(NEW.format)
    for wrong in (faces, captures_of(random, faces)):
        with pytest.raises(veildex.StateError, match=r"labels do not agree.*'s\d+'"):
            staff.renew(ids(200), protector.protect(np.roll(wrong, 1, axis=0)))
    assert staff.info().pending_renewal == 200
    assert_everyone_is_themselves(staff, faces)


@pytest.mark.parametrize("protector", [NEW, RING], ids=["new key alone", "both keys"])
def test_two_swapped_rows_are_named(staff, faces, protector):
    staff.begin_renewal(NEW.format)
    with pytest.raises(veildex.StateError, match="labelled 's7' looks like 's150'"):
        staff.renew(ids(200), protector.protect(swapped(faces, 7, 150)))


def test_with_both_keys_a_single_wrong_row_is_refused(staff, faces, random):
    staff.begin_renewal(NEW.format)
    with pytest.raises(veildex.StateError, match="labelled 's0' looks like 's1'"):
        staff.renew("s0", RING.protect(captures_of(random, faces[1:2])))


@pytest.mark.parametrize("protector", [NEW, RING], ids=["new key alone", "both keys"])
def test_new_captures_pass_even_with_a_few_that_failed(staff, faces, random, protector):
    captures = captures_of(random, faces)
    captures[:4] = faces_like(random, 4)
    staff.begin_renewal(NEW.format)
    assert staff.renew(ids(200), protector.protect(captures), dry_run=True) == []
    assert staff.info().pending_renewal == 200
    staff.renew(ids(200), protector.protect(captures))
    assert staff.finish_renewal() == 0


def test_another_model_passes_unless_its_labels_are_shifted(staff, faces, random):
    other = veildex.Protector(NEW_KEY, dimension=48, model="other")
    embeddings = captures_of(random, faces) @ random.standard_normal((64, 48))
    staff.begin_renewal(other.format, threshold=other.threshold(cosine_similarity=0.85))
    with pytest.raises(veildex.StateError, match="labels do not agree"):
        staff.renew(ids(200), RING.protect(np.roll(embeddings, 1, axis=0)))
    staff.renew(ids(200), RING.protect(embeddings))
    assert staff.finish_renewal() == 0


def test_a_shift_among_several_rows_a_subject_is_refused(client, faces, random):
    images, owners = captures_of(random, faces.repeat(3, axis=0)), np.repeat(ids(200), 3)
    gallery = client.create_gallery("g", OLD.format, threshold=THRESHOLD)
    gallery.enrol(owners, OLD.protect(images))
    gallery.begin_renewal(NEW.format)
    for shift in (1, -1):
        with pytest.raises(veildex.StateError, match="labels do not agree"):
            gallery.renew(owners, NEW.protect(np.roll(images, shift, axis=0)))
    gallery.renew(owners[::-1], NEW.protect(images[::-1]))


def test_a_replacement_by_other_people_is_refused(staff, faces, random):
    with pytest.raises(veildex.StateError, match="labelled 's1' looks like 's0'"):
        staff.enrol(ids(200), OLD.protect(np.roll(captures_of(random, faces), 1, axis=0)), replace=True)
    with pytest.raises(veildex.StateError, match="labelled 's7' looks like 's150'"):
        staff.enrol(ids(200), OLD.protect(swapped(faces, 7, 150)), replace=True)
    with pytest.raises(veildex.StateError, match="no more like their subject than a stranger"):
        staff.enrol_batches([veildex.Rows(ids(200), OLD.protect(faces_like(random, 200)))], replace=True)
    assert_everyone_is_themselves(staff, faces)


def test_a_right_replacement_passes_and_so_does_a_correction(staff, faces, random):
    staff.enrol([*ids(200), "new"], OLD.protect(captures_of(random, faces[[*range(200), 0]])), replace=True)
    staff.enrol("s5", OLD.protect(somebody := faces_like(random, 1)), replace=True)
    assert staff.identify(OLD.probe(somebody)).match.subject == "s5"


def test_a_gallery_with_no_threshold_is_guarded_too(client, faces):
    gallery = client.create_gallery("g", OLD.format)
    gallery.enrol(ids(200), OLD.protect(faces))
    with pytest.raises(veildex.StateError, match="looks like"):
        gallery.enrol(ids(200), OLD.protect(swapped(faces, 7, 150)), replace=True)


def test_force_overrides_and_a_repeat_is_not_judged_again(staff, faces):
    right = staff.enrol(ids(200), OLD.protect(faces), replace=True, request_id="first")
    staff.enrol(ids(200), OLD.protect(swapped(faces, 7, 150)), replace=True, force=True)
    assert staff.identify(OLD.probe(faces[7])).match.subject == "s150"
    assert staff.enrol(ids(200), OLD.protect(faces), replace=True, request_id="first") == right


def test_a_row_that_looks_like_a_suspended_subject_is_refused(staff, faces):
    staff.suspend("s1")
    with pytest.raises(veildex.StateError, match="labelled 's0' looks like 's1'"):
        staff.enrol("s0", OLD.protect(faces[1]), replace=True)


@pytest.mark.parametrize(("wrong_rows", "is_refused"), [(3, False), (8, True)])
def test_captures_of_other_subjects_pass_up_to_a_fiftieth(staff, faces, random, wrong_rows, is_refused):
    captures = OLD.protect(captures_of(random, swapped(faces, *range(wrong_rows))))
    with pytest.raises(veildex.StateError, match="match another subject") if is_refused else nullcontext():
        staff.enrol(ids(200), captures, replace=True)


@pytest.mark.parametrize(("failed_rows", "is_refused"), [(40, False), (60, True)])
def test_failed_captures_pass_up_to_a_quarter(staff, faces, random, failed_rows, is_refused):
    captures = OLD.protect(np.concatenate([faces_like(random, failed_rows), faces[failed_rows:]]))
    with pytest.raises(veildex.StateError, match="no more like") if is_refused else nullcontext():
        staff.enrol(ids(200), captures, replace=True)


def test_everyone_may_get_a_new_secret_at_once(client, faces):
    protector = veildex.Protector(OLD_KEY, dimension=64, per_subject=True)
    gallery = client.create_gallery("g", protector.format, threshold=THRESHOLD)
    gallery.enrol(ids(200), protector.protect(faces, secret=ids(200, "first")))
    gallery.enrol(ids(200), protector.protect(faces, secret=ids(200, "second")), replace=True)
    assert gallery.identify(protector.probe(faces[7], secret="second7")).match.subject == "s7"


def test_a_renewal_adds_to_the_new_templates_without_comparing_with_them(staff, faces):
    staff.begin_renewal(NEW.format)
    staff.renew(ids(200), NEW.protect(faces))
    staff.renew("s0", NEW.protect(faces[1]))
    assert len(staff.subject("s0").enrolments) == 2


def test_a_tenth_swapped_is_refused_though_no_one_new_capture_proves_it(staff, faces, random):
    staff.begin_renewal(NEW.format)
    with pytest.raises(veildex.StateError, match="as somebody else did"):
        staff.renew(ids(200), NEW.protect(captures_of(random, swapped(faces, *range(20)))))
