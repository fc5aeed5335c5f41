"""`sync` makes a gallery equal a roster."""

import time

import pytest

import veildex
from support import external, ids, near, random_templates

join = veildex.Templates.concatenate


@pytest.fixture
def staff(gallery, templates):
    gallery.enrol(ids(40), templates[:40], groups="day", attributes={"desk": "1"})
    return gallery


def test_each_kind_of_change_is_made_and_a_second_run_makes_none(staff, templates, random):
    staff.suspend("s1")
    staff.suspend("s4")
    untouched, photograph = staff.subject("s9"), near(random, templates[1], 20)
    roster = [
        veildex.Rows(["joiner", "s1", "s9"], join([templates[50], photograph, templates[9]])),
        veildex.Listed(
            ["s2", "s3", "no-photograph"], groups=[["night"], None, None], attributes=[None, {}, None]
        ),
        veildex.Listed(ids(40)[4:]),
    ]
    foreseen = staff.sync_batches(roster, dry_run=True)
    assert staff.subjects() == sorted(ids(40))
    changes = staff.sync_batches(roster)
    assert changes == foreseen
    assert (changes.added, changes.removed, changes.replaced) == (["joiner"], ["s0"], ["s1"])
    assert (changes.updated, changes.missing, changes.likely_renames) == (["s2", "s3"], ["no-photograph"], [])

    assert staff.subjects() == sorted(["joiner", *ids(40)[1:]])
    assert staff.subject("s9") == untouched
    assert (staff.subject("s2").groups, staff.subject("s2").attributes) == (["night"], {"desk": "1"})
    assert (staff.subject("s3").groups, staff.subject("s3").attributes) == (["day"], {})
    assert staff.subject("s1").suspended and staff.subject("s4").suspended
    assert staff.verify("s1", photograph).distance == 0 < staff.verify("s1", templates[1]).distance

    before = staff.info()
    assert not staff.sync_batches(roster)
    assert staff.info().last_enrolment == before.last_enrolment


def test_a_subject_ends_with_just_the_templates_that_are_listed(staff, templates, random):
    second = near(random, templates[:2], 10)
    staff.enrol(["s0", "s1"], second)
    first_ids = staff.subject("s0").enrolments
    changes = staff.sync([*ids(40), "s1", "s1"], join([templates[:40], second[1], second[1]]))
    assert changes.replaced == ["s0"] and staff.subject("s0").enrolments == first_ids[:1]


def test_too_many_removals_are_refused_and_a_dry_run_shows_them(gallery, templates):
    gallery.enrol(ids(200), templates[:200])
    with pytest.raises(veildex.UnsafeChangeError, match=r"remove 21 of the 200 .* limit is 20"):
        gallery.sync(["joiner", *ids(179)], join([templates[200], templates[:179]]))
    assert gallery.subjects() == sorted(ids(200))
    foreseen = gallery.sync([], dry_run=True)
    assert (foreseen.counts["removed"], foreseen.max_removed) == (200, 20)
    assert gallery.sync(ids(180)).counts["removed"] == 20
    assert gallery.sync(ids(11), max_removed=169).counts["removed"] == 169
    assert gallery.sync(ids(1)).counts["removed"] == 10
    with pytest.raises(veildex.UnsafeChangeError):
        gallery.sync([], max_removed=0)


def test_a_leavers_face_under_a_new_id_is_reported_and_keeps_its_suspension(staff, templates, random):
    staff.suspend("s1")
    joiners = join([near(random, templates[:2], 60), near(random, templates[2], 61), templates[5]])
    changes = staff.sync([*"abcd", *ids(40)[3:]], join([joiners, templates[3:40]]))
    assert changes.likely_renames == [("s0", "a"), ("s1", "b")]
    assert [staff.subject(id).suspended for id in "abcd"] == [False, True, False, False]


def test_swapped_templates_are_refused(staff, templates):
    swapped = templates[[1, 0, *range(2, 40)]]
    with pytest.raises(veildex.UnsafeChangeError, match="labelled 's0' looks like 's1'"):
        staff.sync(ids(40), swapped)
    assert staff.sync(ids(40), swapped, force=True).replaced == ["s0", "s1"]


def test_a_failure_late_in_the_commit_changes_nothing(staff, random):
    roster = [veildex.Rows(["s1"] * 10_001, random_templates(random, 10_001, external()))]
    with pytest.raises(veildex.LimitError, match="10,000 templates"):
        staff.sync_batches([*roster, veildex.Listed(ids(40)[2:], groups=[["night"]] * 38)], force=True)
    assert staff.subjects(groups="day") == sorted(ids(40))


def test_the_source_of_a_merged_pair_does_not_part_them(gallery, templates):
    groups = [["day"], ["night"], []]
    gallery.sync(
        ["a", "b", "c"], templates[:3], groups=groups, attributes=[{"x": "a"}, {"x": "b", "y": "b"}, {}]
    )
    gallery.merge("b", into="a")
    merged = gallery.subject("a")
    assert not gallery.sync(
        list("abc"), templates[:3], groups=groups, attributes=[{"x": "a"}, {"x": "b", "y": "b"}, {}]
    )
    assert gallery.subject("a") == merged
    assert gallery.sync(["b", "c"], groups=groups[1:]).updated == ["a"]  # Listed by the alias alone.
    assert gallery.subject("a").groups == ["night"]


def test_a_listed_visitor_whose_time_is_up_counts_as_absent(staff, templates):
    past, future = time.time() - 86400, time.time() + 86400
    roster = ["gone", "guest", *ids(40)], join([templates[50:52], templates[:40]])
    expiries = [past, future, past, future, *["never"] * 38]
    changes = staff.sync(*roster, expires_at=expiries)
    assert (changes.added, changes.removed, changes.updated) == (["guest"], ["s0"], ["s1"])
    assert not staff.sync(*roster, expires_at=expiries)
    assert staff.sync(["guest", *ids(40)[1:]], expires_at="never").updated == ["guest", "s1"]


def test_a_repeated_request_changes_nothing_and_gets_its_counts(staff, templates):
    first = staff.sync(ids(39), request_id="monday")
    staff.enrol("s39", templates[39])
    again = staff.sync(ids(39), request_id="monday")
    assert (again.counts, again.removed) == (first.counts, []) and staff.subject("s39")
    with pytest.raises(veildex.InvalidInputError, match="different write"):
        staff.sync(ids(38), request_id="monday")


def test_a_roster_still_works_during_a_renewal(staff, templates, random):
    staff.begin_renewal(new := external(name="new"), threshold=60)
    roster = [
        veildex.Rows(["joiner", "s1"], random_templates(random, 2, new)),
        veildex.Listed(ids(40)[2:], [[]] * 38),
    ]
    assert staff.sync_batches(roster).counts == {
        "added": 1,
        "removed": 1,
        "replaced": 1,
        "updated": 38,
        "missing": 0,
    }
    assert staff.pending_renewal() == sorted(ids(40)[2:])


@pytest.mark.parametrize("odd", [{"é\n": 'a"\\\0', "b": "2"}, {"b": ""}, {}, None], ids=str)
def test_attributes_come_out_as_an_enrolment_stores_them(gallery, templates, odd):
    attributes = [{"b": "1", "a": "名"}, odd, {"c": "3"}]
    gallery.enrol(ids(3), templates[:3], attributes=attributes)
    assert not gallery.sync(ids(3), attributes=attributes)
    gallery.sync(ids(3), attributes=attributes[::-1])
    assert [gallery.subject(id).attributes for id in ids(3)] == [each or {} for each in attributes[::-1]]
    for bad in ({"a": "é" * 512}, {"a": 1}, {"a": b"1"}):
        with pytest.raises(veildex.InvalidInputError, match="attributes"):
            gallery.sync(ids(3), attributes=[odd, bad, odd])


def test_an_id_that_a_spreadsheet_has_changed_removes_nobody(staff, templates):
    staff.enrol("007", templates[50])
    with pytest.raises(veildex.UnsafeChangeError, match=r"lists '7'.* remove '007'"):
        staff.sync(["7", *ids(40)])
    assert staff.sync(["7", *ids(40)], force=True).removed == ["007"]


def test_an_ended_contract_beside_a_new_one_removes_nobody(staff):
    past = time.time() - 86400
    changes = staff.sync(["s0", "s1", *ids(40)], expires_at=[past, past, "never", *[None] * 39])
    assert changes.removed == ["s1"]


@pytest.mark.parametrize("bringing, keeping", [(0, 1), (1, 0)])
def test_one_id_of_a_merged_pair_does_not_replace_the_others_templates(
    staff, templates, random, bringing, keeping
):
    staff.merge("s1", into="s0")
    others = veildex.Listed([f"s{keeping}", *ids(40)[2:]])
    assert not staff.sync_batches([veildex.Rows([f"s{bringing}"], templates[bringing]), others])
    roster = [veildex.Rows([f"s{bringing}"], near(random, templates[bringing], 5)), others]
    assert staff.sync_batches(roster).replaced == ["s0"] and not staff.sync_batches(roster)
    assert staff.verify("s0", templates[keeping]).distance == 0


def test_a_leavers_twin_who_is_marked_inherits_no_suspension(staff, templates):
    staff.suspend("s0")
    staff.mark_distinct("s0", "twin")
    assert not staff.sync(["twin", *ids(40)[1:]], templates[:40]).likely_renames
    assert not staff.subject("twin").suspended
