"""Renaming, aliases and marks: what an operator has decided about who is who stays decided."""

import time

import pytest

import veildex
from support import near


def test_a_rename_keeps_everything_but_the_id(gallery, templates):
    gallery.enrol(list("aabcd"), templates[:5], groups="day", attributes={"desk": "1"}, expires_at=4e9)
    gallery.merge("d", into="a")
    gallery.adjudicate(different=[("a", "b"), ("c", "a")])
    gallery.suspend("a")
    before = gallery.export_subject("a")
    gallery.rename("a", to="é")
    after = gallery.export_subject("e\u0301")
    assert vars(after.subject) == vars(before.subject) | {"id": "é"}
    assert after.enrolled_at == before.enrolled_at
    assert gallery.subjects() == ["b", "c", "é"]
    assert gallery.subject("b").distinct_from == gallery.subject("c").distinct_from == ["é"]
    gallery.enrol("a", templates[9])
    assert gallery.subject("a") == veildex.Subject("a", gallery.subject("a").enrolments, [], {}, False)


def test_a_rename_takes_no_id_that_is_somebody_elses(gallery, templates):
    gallery.enrol(list("abc"), templates[:3])
    gallery.merge("c", into="b")
    for to, cause in (("b", "already"), ("c", "their alias")):
        with pytest.raises(veildex.AlreadyExistsError, match=cause):
            gallery.rename("a", to=to)
    with pytest.raises(veildex.SubjectNotFoundError):
        gallery.rename("nobody", to="d")
    gallery.rename("b", to="c")
    assert gallery.subjects() == ["a", "c"] and not gallery.subject("c").aliases


def test_importing_the_source_again_does_not_undo_a_merge(gallery, templates):
    details = {"groups": [["day"], ["night"]], "attributes": [{"x": "a"}, {"x": "b", "y": "b"}]}
    first = gallery.enrol(["a", "b"], templates[:2], **details)
    gallery.merge("b", into="a")
    merged = gallery.subject("a")
    assert gallery.enrol(["a", "b"], templates[:2], **details) == first
    assert gallery.enrol(["a", "b"], templates[:2], replace=True, **details) == first
    assert gallery.enrol("b", templates[1], groups="night", attributes={"x": "b"}) == first[1:]
    assert gallery.subjects() == ["a"] and gallery.subject("a") == merged
    assert gallery.enrol_if_new("b", templates[5]).subject_exists
    for missing_ok in (False, True):
        with pytest.raises(veildex.SubjectNotFoundError, match="merged into 'a'"):
            gallery.delete("b", missing_ok=missing_ok)

    gallery.move_enrolment(first[1], to="b")  # which undoes it
    assert gallery.subjects() == ["a", "b"] and not gallery.subject("a").aliases
    gallery.merge("b", into="a")
    assert gallery.delete("a", "b") == 1


def test_a_merged_subject_expires_at_the_later_of_the_two_times(gallery, templates):
    soon, later = time.time() + 100, 4e9
    gallery.enrol(list("abcd"), templates[:4], expires_at=[soon, later, soon, None])
    gallery.adjudicate(same=[("a", "b"), ("c", "d")])
    assert gallery.subject("a").expires_at.timestamp() == later and gallery.subject("c").expires_at is None


def test_a_refused_applicant_is_admitted_once_marked_but_only_past_that_subject(gallery, templates, random):
    twins = near(random, templates[[0] * 12], 5)
    gallery.enrol([f"twin{number:02}" for number in range(12)], twins)
    refused = gallery.enrol_if_new("applicant", templates[0])
    assert len(refused.candidates) == 10
    outcome = gallery.adjudicate(different=[(each.subject, "applicant") for each in refused.candidates])
    assert outcome == (0, 10, ["applicant"])
    again = gallery.enrol_if_new("applicant", templates[0])
    assert [each.subject for each in again.candidates] == ["twin10", "twin11"]
    gallery.mark_distinct("applicant", "twin10")
    gallery.mark_distinct("twin11", "applicant")
    assert not gallery.enrol_if_new("somebody else", templates[0])
    assert gallery.enrol_if_new("applicant", templates[0])
    assert len(gallery.subject("applicant").distinct_from) == 12

    gallery.delete("applicant")  # The id may be given to another.
    assert not gallery.enrol_if_new("applicant", templates[0])


def test_verdicts_chain_and_hold_however_often_they_are_given(gallery, templates):
    gallery.enrol(list("abcdef"), templates[:6])
    verdicts = {"same": [("a", "c"), ("b", "c"), ("c", "d"), ("e", "applicant")], "different": [("d", "e")]}
    assert gallery.adjudicate(**verdicts, dry_run=True) == (4, 1, ["applicant"])
    assert gallery.subjects() == list("abcdef")
    assert gallery.adjudicate(**verdicts) == (4, 1, ["applicant"])
    assert gallery.adjudicate(**verdicts) == (0, 0, [])
    assert gallery.subjects() == list("aef")
    assert (gallery.subject("a").aliases, gallery.subject("a").distinct_from) == (list("bcd"), ["e"])
    assert gallery.subject("e").aliases == ["applicant"]


def test_verdicts_that_contradict_each_other_change_nothing(gallery, templates):
    gallery.enrol(list("abcd"), templates[:4])
    gallery.mark_distinct("a", "b")
    for verdicts, error, cause in [
        ({"same": [("c", "d")], "different": [("d", "c")]}, veildex.StateError, "both are 'c'"),
        ({"same": [("a", "c"), ("b", "c")]}, veildex.StateError, "marked as different"),
        ({"same": [("c", "d"), ("nobody", "a")]}, veildex.SubjectNotFoundError, "nobody"),
        ({"different": [("x", "y")]}, veildex.SubjectNotFoundError, "'x'"),
        ({"same": ["cd"]}, veildex.InvalidInputError, "pairs"),
    ]:
        with pytest.raises(error, match=cause):
            gallery.adjudicate(**verdicts)
    assert gallery.subjects() == list("abcd")
    gallery.merge("b", into="a")  # Naming the very pair overrules its mark.
    assert not gallery.subject("a").distinct_from
