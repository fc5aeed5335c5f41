"""A subject stops matching at their stated moment; and all that is held on a person can be read out."""

import time
from datetime import UTC, datetime, timedelta

import pytest

import veildex
from support import external, near, random_templates


def test_a_visitor_matches_until_their_moment_and_is_then_gone(gallery, templates):
    end = datetime.now(UTC) + timedelta(seconds=1)
    gallery.enrol(["guest", "stayer", "staff"], templates[:3], expires_at=[end, end, None])
    gallery.update("stayer", expires_at="never")
    while True:
        began, match, ended = datetime.now(UTC), gallery.identify(templates[0]), datetime.now(UTC)
        assert began < end if match else ended >= end
        if not match:
            break
        time.sleep(0.02)
    assert gallery.subjects() == ["staff", "stayer"] and gallery.info().subjects == 2
    with pytest.raises(veildex.SubjectNotFoundError):
        gallery.verify("guest", templates[0])


def test_an_expired_subject_is_neither_revived_nor_inherited(gallery, templates):
    gallery.enrol(["a", "b"], templates[:2], groups="guests", expires_at=time.time() - 1)
    with pytest.raises(veildex.SubjectNotFoundError):
        gallery.update("a", expires_at="never")
    gallery.update(gallery.enrol_if_new("b", templates[0]).subject, expires_at=time.time() - 1)
    enrolments = gallery.enrol("b", templates[5])
    assert gallery.subject("b") == veildex.Subject("b", enrolments, [], {}, False)


@pytest.mark.parametrize("moment", [datetime(2020, 1, 1), 1.8e12, float("nan"), -1, 0, "tomorrow", True])
def test_an_expiry_that_cannot_be_meant_is_refused(embedded_client, templates, moment):
    gallery = embedded_client.create_gallery("staff", external())
    gallery.enrol("a", templates[0])
    with pytest.raises(veildex.InvalidInputError):
        gallery.update("a", expires_at=moment)
    with pytest.raises(veildex.InvalidInputError):
        gallery.enrol("b", templates[1], expires_at=moment)
    assert gallery.subjects() == ["a"] and not gallery.subject("a").expires_at


def test_an_export_carries_the_expiry(gallery, templates, tmp_path):
    gallery.enrol(["a", "b"], templates[:2], expires_at=[4e9, None])
    gallery.export(tmp_path / "staff.jsonl")
    [batch] = veildex.files.read_batches(tmp_path / "staff.jsonl")
    assert dict(zip(batch.subjects, batch.expires_at, strict=True)) == {
        "a": datetime.fromtimestamp(4e9, UTC),
        "b": None,
    }


def test_a_persons_record_reaches_back_through_replacements_and_renewals(gallery, templates, random):
    began = datetime.now(UTC).replace(microsecond=0)
    first, _, again = gallery.enrol(["a", "other", "a-again"], templates[:3])
    gallery.suspend("other")
    [second] = gallery.enrol("a", near(random, templates[0], 9), replace=True)
    gallery.merge("a-again", into="a")
    times = gallery.export_subject("a").enrolled_at
    gallery.begin_renewal(new := external(name="new"), threshold=60)
    last = gallery.renew(["a", "a"], random_templates(random, 2, new), from_enrolments=[second, again])
    gallery.suspend("a")

    record = gallery.export_subject("a")
    assert record.subject == gallery.subject("a")
    assert record.enrolled_at == dict(zip(last, (times[second], times[again]), strict=True))
    assert all(began <= each <= datetime.now(UTC) for each in times.values())
    assert record.earlier_enrolments == [first, again, second]
    writes = [event[1:2] + event[4:] for event in record.history if "Export" not in event.method]
    assert writes == [
        ("Enrol", [first, again], []),
        ("Enrol", [first, second], ["succeeded"]),
        ("MergeSubjects", [again, second], []),
        ("Enrol", [again, second, *last], ["succeeded"]),
        ("UpdateSubject", last, ["suspended"]),
    ]

    gallery.move_enrolment(last[1], to="a-again")  # The merge was wrong.
    assert gallery.export_subject("a-again").earlier_enrolments == [again]
    gallery.delete("a")
    enrolments = gallery.enrol("a", random_templates(random, 1, new))  # somebody else, with that id
    assert [event.enrolments for event in gallery.export_subject("a").history] == [enrolments]


def test_a_renewal_from_templates_is_refused_if_its_subject_has_changed(gallery, templates, random):
    a, b, other = gallery.enrol(["a", "a", "b"], templates[:3])
    gallery.begin_renewal(new := external(name="new"), threshold=60)
    renewed = random_templates(random, 3, new)
    for subjects, sources in (("a", [a]), ("aab", [a, other, b]), ("aaa", [a, b, b])):
        with pytest.raises(veildex.EnrolmentNotFoundError):
            gallery.renew(list(subjects), renewed[: len(subjects)], from_enrolments=sources)
    gallery.export_rows((rows := []).append, subjects=["a", "nobody"])
    assert sorted(each for part in rows for each in part.enrolments) == [a, b]
    gallery.renew(list("aab"), renewed, from_enrolments=[b, a, other])
    gallery.finish_renewal()
    gallery.configure(threshold=50)
    assert gallery.info().renewals_from_templates == 1


def test_a_visitor_under_an_employees_id_does_not_erase_them(gallery, templates):
    gallery.enrol(["staff", "guest"], templates[:2], expires_at=[None, 4e9])
    with pytest.raises(veildex.UnsafeChangeError, match="'staff' is enrolled already with no expiry"):
        gallery.enrol(["new", "staff"], templates[2:4], expires_at=4e9)
    assert (gallery.subject("staff").expires_at, gallery.info().templates) == (None, 2)
    gallery.enrol(["new", "guest", "staff"], templates[2:5], expires_at=[4e9, 4e9 + 60, None])
    gallery.enrol("staff", templates[5], expires_at=4e9, force=True)
    assert gallery.subject("staff").expires_at.timestamp() == 4e9
