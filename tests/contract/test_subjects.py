"""Looking after subjects, and enrolling them only if new."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

import veildex
from support import near


def test_details_belong_to_the_subject(gallery, templates):
    first = gallery.enrol("s", templates[0], groups=["day", "lab"], attributes={"name": "Zoë", "": "\0\n"})
    second = gallery.enrol("s", templates[1])
    assert gallery.identify(templates[1], groups="lab").match.attributes == {"name": "Zoë", "": "\0\n"}
    third = gallery.enrol("s", templates[2], groups="night")
    assert gallery.identify(templates[0], groups="night") and not gallery.identify(templates[0], groups="day")
    gallery.update("s", attributes={})
    assert gallery.subject("s") == veildex.Subject("s", first + second + third, ["night"], {}, False)


def test_rows_of_one_subject_cannot_disagree(gallery, templates):
    with pytest.raises(veildex.InvalidInputError, match="'s' has one value of groups"):
        gallery.enrol(["s", "s"], templates[:2], groups=[["a"], ["b"]])
    with pytest.raises(veildex.InvalidInputError, match="ambiguous"):
        gallery.enrol(["s", "t"], templates[:2], groups=["a", "b"])
    gallery.enrol(["s", "s", "t"], templates[:3], groups=[None, ["b"], None])
    assert gallery.subjects(groups="b") == ["s"]


def test_subjects_are_listed_in_pages(gallery, templates):
    everyone = [f"s{row}" for row in range(2500)]
    gallery.enrol(everyone, templates[:2500], groups=[["odd"] if row % 2 else [] for row in range(2500)])
    for row in range(2500, 2520):
        gallery.enrol("s1" if row % 2 else f"é{row}", templates[row])
    gallery.delete(*everyone[100:1500])
    live = sorted([*everyone[:100], *everyone[1500:], *(f"é{row}" for row in range(2500, 2520, 2))])
    assert gallery.subjects() == live
    assert gallery.subjects(after=live[0], limit=5) == live[1:6]
    assert gallery.subjects(after="s1a", limit=1003) == [each for each in live if each > "s1a"][:1003]
    assert gallery.subjects(groups="odd") == [each for each in live if each[-1] in "13579"]


def test_suspended_subject_matches_nobody_but_still_counts(gallery, templates):
    gallery.enrol("s", templates[0])
    gallery.suspend("s")
    gallery.enrol("s", templates[1], replace=True)
    verdict = gallery.verify("s", templates[1])
    assert not gallery.identify(templates[1]) and not verdict and verdict.suspended
    assert [each.subject for each in gallery.enrol_if_new("alias", templates[1]).candidates] == ["s"]
    gallery.resume("s")
    assert gallery.identify(templates[1])


def test_merge_keeps_enrolments_and_a_suspension(gallery, templates):
    ids = gallery.enrol(["a", "b", "b"], templates[:3], groups=[["x"], ["y"], None])
    gallery.suspend("b")
    gallery.merge("b", into="a")
    assert gallery.subject("a") == veildex.Subject("a", ids, ["x", "y"], {}, True, aliases=["b"])
    assert gallery.subjects() == ["a"] and gallery.info().subjects == 1
    with pytest.raises(veildex.SubjectNotFoundError):
        gallery.merge("a", into="b")


def test_two_people_wrongly_grouped_can_be_split(gallery, templates):
    own, stray = gallery.enrol("a", templates[:2], attributes={"name": "A"})
    gallery.move_enrolment(stray, to="b")
    assert gallery.identify(templates[1]).match == ("b", stray, 0, {})
    gallery.move_enrolment(own, to="b")
    assert gallery.subjects() == ["b"] and gallery.info().subjects == 1


def test_one_enrolment_is_deleted(gallery, templates):
    first, second = gallery.enrol("a", templates[:2])
    gallery.delete_enrolment(first)
    assert [bool(result) for result in gallery.identify_many(templates[:2])] == [False, True]
    with pytest.raises(veildex.EnrolmentNotFoundError):
        gallery.delete_enrolment(first)
    gallery.delete_enrolment(second)
    assert gallery.info().subjects == 0


def test_unknown_subject_fails_a_whole_delete(gallery, templates):
    gallery.enrol("a", templates[0])
    with pytest.raises(veildex.SubjectNotFoundError, match="'b'"):
        gallery.delete("a", "b")
    assert gallery.subjects() == ["a"]
    assert gallery.delete("a", "b", missing_ok=True) == 1


def test_stored_enrolment_finds_others_but_not_its_own_subject(gallery, templates, random):
    own, _ = gallery.enrol("a", near(random, templates[[0, 0]], 5))
    assert not gallery.identify(own)
    gallery.enrol("twin", templates[0])
    assert [(each.subject, each.distance) for each in gallery.identify(own).candidates] == [("twin", 5)]
    assert gallery.identify(templates[0]).ambiguous


def test_enrol_if_new_refuses_a_known_face_or_id(gallery, templates, random):
    first = gallery.enrol_if_new("a", templates[:2], groups=["x", "y"])
    assert first and first.enrolments == gallery.subject("a").enrolments
    again = gallery.enrol_if_new(
        "b", veildex.Templates.concatenate([templates[2], near(random, templates[1], 60)])
    )
    assert not again and again.candidates == [("a", first.enrolments[1], 60, {})]
    taken = gallery.enrol_if_new("a", templates[3])
    assert not taken and taken.subject_exists
    assert gallery.info().templates == 2


def test_enrol_if_new_is_safe_to_retry(gallery, templates):
    enrolled, refused = (gallery.enrol_if_new(name, templates[0], request_id=name) for name in "ab")
    assert gallery.enrol_if_new("a", templates[0], request_id="a") == enrolled
    gallery.delete("a")
    assert not refused and not gallery.enrol_if_new("b", templates[0], request_id="b")


def test_enrol_if_new_many_acts_as_if_one_after_another(gallery, templates, random):
    gallery.enrol("old", templates[0])
    rows = [0, *range(1, 450), 1, 449]
    admissions = gallery.enrol_if_new_many(
        [f"s{999 - at}" for at in range(452)], near(random, templates[rows], 10)
    )
    assert [bool(each) for each in admissions] == [False, *[True] * 449, False, False]
    blockers = [admissions[at].candidates[0][:2] for at in (450, 451)]
    assert blockers == [(admissions[at].subject, admissions[at].enrolments[0]) for at in (1, 449)]


def test_sixteen_racing_clients_enrol_one_person_once(gallery, templates, random):
    gallery.enrol([f"s{row}" for row in range(100, 3000)], templates[100:])
    start = Barrier(16)

    def race(name, image):
        start.wait()
        return gallery.enrol_if_new(name, image)

    with ThreadPoolExecutor(16) as pool:
        for person in range(8):
            images = near(random, templates[[person] * 16], 25)
            admissions = list(pool.map(race, [f"{person}-{racer}" for racer in range(16)], images))
            (winner,) = (each.subject for each in admissions if each)
            assert {each.candidates[0].subject for each in admissions if not each} == {winner}


@pytest.mark.parametrize("to", ["new", "other"])
def test_a_suspension_and_groups_follow_a_template_that_is_moved(gallery, templates, to):
    moved, _, _ = gallery.enrol(["a", "a", "other"], templates[:3], groups=[["banned"], None, ["day"]])
    gallery.suspend("a")
    gallery.move_enrolment(moved, to=to)
    assert not gallery.identify(templates[0]) and not gallery.identify(templates[1])
    assert gallery.subject(to).groups == ["banned", "day"][: 1 + (to == "other")]


def test_a_merge_keeps_both_groups_and_the_attributes_that_do_not_clash(gallery, templates):
    gallery.enrol("a", templates[0], groups="day", attributes={"name": "Ann", "desk": "1"})
    gallery.enrol("b", templates[1], groups="banned", attributes={"name": "Anne", "case": "7"})
    gallery.merge("b", into="a")
    merged = gallery.subject("a")
    assert (merged.groups, merged.attributes) == (
        ["banned", "day"],
        {"name": "Ann", "desk": "1", "case": "7"},
    )
    assert gallery.identify(templates[0], groups="banned") and gallery.identify(templates[1], groups="day")


def test_enrolling_an_earlier_export_lifts_no_suspension(gallery, templates):
    gallery.enrol(["a", "b"], templates[:2], groups="day")
    gallery.export_rows((exported := []).append)
    gallery.suspend("a")
    gallery.enrol_batches(exported)
    assert gallery.subject("a").suspended


def test_groups_can_be_added_without_dropping_any(gallery, templates):
    gallery.enrol(["a", "b", "c"], templates[:3], groups=[["banned"], ["day"], ["day"]])
    gallery.enrol(list("abcd"), templates[3:7], groups=[["day"], [], None, ["night"]], keep_groups=True)
    assert [gallery.subject(id).groups for id in "abcd"] == [["banned", "day"], ["day"], ["day"], ["night"]]


@pytest.mark.parametrize("typed", ["London", " london", "lon-don", "londn", "lodnon", "Löndon"])
def test_a_misspelt_group_is_an_error_that_names_the_near_one(gallery, templates, typed):
    gallery.enrol("a", templates[0], groups="london")
    for ask in (lambda **filter: gallery.identify(templates[0], **filter), gallery.subjects):
        with pytest.raises(veildex.InvalidInputError, match="did you mean 'london'"):
            ask(groups=typed)


def test_a_group_that_is_merely_empty_is_no_error(gallery, templates):
    gallery.enrol(["a", "b"], templates[:2], groups=[["floor-1", "site-a", "visitors"], ["Night"]])
    for empty in ("floor-2", "floor-10", "site-b", "paris"):
        assert not gallery.identify(templates[0], groups=empty)
    assert gallery.identify(templates[0], groups=["floor-1", "visitor"])
    assert gallery.identify(templates[1], groups="Night")
    gallery.update("b", groups="night")  # Its old spelling is still on the disk.
    with pytest.raises(veildex.InvalidInputError, match="did you mean 'night'"):
        gallery.identify(templates[1], groups="Night")
    gallery.delete("b")
    assert not gallery.identify(templates[1], groups="Night")


def test_a_filter_may_name_an_empty_group_beside_its_near_one(gallery, templates):
    gallery.enrol("a", templates[0], groups=["london", "day"])
    assert gallery.identify(templates[0], groups=["London", "london"])
    with pytest.raises(veildex.InvalidInputError, match="did you mean 'london'"):
        gallery.identify(templates[0], groups=["London", "day"])


@pytest.mark.parametrize("suspended", ["a", "b"])
def test_a_merge_suspends_both_faces_whichever_was(gallery, templates, suspended):
    gallery.enrol(["a", "b"], templates[:2])
    gallery.suspend(suspended)
    gallery.merge("a", into="b")
    assert not any(gallery.identify_many(templates[:2]))


def test_attributes_follow_only_a_subjects_last_template(gallery, templates):
    first, last = gallery.enrol(["a", "a"], templates[:2], attributes={"name": "Ann"})
    gallery.move_enrolment(first, to="b")
    gallery.move_enrolment(last, to="c")
    assert [gallery.subject(id).attributes for id in "bc"] == [{}, {"name": "Ann"}]


def test_a_merge_needs_two_subjects_who_exist(gallery, templates):
    gallery.enrol("a", templates[0])
    with pytest.raises(veildex.InvalidInputError, match="themselves"):
        gallery.merge("a", into="a")
    with pytest.raises(veildex.SubjectNotFoundError, match="'typo'"):
        gallery.merge("a", into="typo")
    assert gallery.subjects() == ["a"]


def test_no_write_takes_a_subject_past_the_limit_of_templates(embedded_client, templates, monkeypatch):
    monkeypatch.setattr(veildex.limits, "SUBJECT_TEMPLATES_MAX", 3)
    gallery = embedded_client.create_gallery("g", templates.format)
    *_, other = gallery.enrol(list("aaab"), templates[:4])
    for write in (
        lambda: gallery.enrol("a", templates[4]),
        lambda: gallery.merge("b", into="a"),
        lambda: gallery.move_enrolment(other, to="a"),
    ):
        with pytest.raises(veildex.LimitError, match="'a' would have 4"):
            write()


def test_a_suspended_face_is_not_new(gallery, templates, random):
    gallery.enrol("barred", templates[0])
    gallery.suspend("barred")
    assert gallery.enrol_if_new("alias", near(random, templates[0], 20)).candidates[0].subject == "barred"
