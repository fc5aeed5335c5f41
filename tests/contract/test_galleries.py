"""Galleries, enrolment and decisions. Every test in this folder runs embedded and over gRPC."""

import unicodedata

import numpy as np
import pytest

import veildex
from support import external, listed, near, random_templates


def names(count):
    return [f"s{row}" for row in range(count)]


def test_galleries_are_created_listed_and_dropped(client, templates):
    client.create_gallery("b", templates.format, threshold=0, pattern_bits=7).enrol("s", templates[0])
    client.create_gallery("Büro a", external(64))
    assert client.galleries() == ["Büro a", "b"]
    info = client.gallery("b").info()
    assert (info.subjects, info.templates, info.threshold, info.pattern_bits) == (1, 1, 0, 7)
    assert client.gallery("Bu\u0308ro a").formats == [external(64)]
    with pytest.raises(veildex.AlreadyExistsError):
        client.create_gallery("b", templates.format)
    client.drop_gallery("b")
    with pytest.raises(veildex.GalleryNotFoundError, match="'b'"):
        client.gallery("b")
    assert client.create_gallery("b", templates.format).search(templates[0]).candidates == []


def test_stranger_is_nobody(gallery, templates, random):
    gallery.enrol(names(10), templates[:10])
    stranger, mate = gallery.identify(templates[10]), gallery.identify(near(random, templates[3], 20))
    assert not stranger and stranger.match is None and stranger.candidates == []
    assert mate and (mate.match.subject, mate.match.distance, mate.ambiguous) == ("s3", 20, False)


def test_no_decision_without_a_threshold(client, templates):
    gallery = client.create_gallery("g", templates.format)
    gallery.enrol("s", templates[0])
    for decide in (gallery.identify, gallery.identify_many, lambda probe: gallery.verify("s", probe)):
        with pytest.raises(veildex.NoThresholdError, match=r"protector\.threshold"):
            decide(templates[0])
    assert gallery.identify(templates[0], threshold=0)
    gallery.configure(threshold=0)
    assert gallery.identify(templates[0])


def test_threshold_is_inclusive_and_a_cut_list_says_so(gallery, templates, random):
    gallery.enrol(names(3), near(random, templates[[0, 0, 0]], 60))
    gallery.enrol("too far", near(random, templates[0], 61))
    whole, cut = gallery.identify(templates[0], k=3), gallery.identify(templates[0], k=1)
    assert [each.subject for each in whole.candidates] == names(3) and not whole.truncated
    assert len(cut.candidates) == 1 and cut.truncated


def test_lookalikes_are_ambiguous(gallery, templates, random):
    gallery.enrol(["sister"], near(random, templates[0], 30))
    gallery.enrol(["self"], near(random, templates[0], 10))
    result = gallery.identify(templates[0], k=1)
    assert result.match.subject == "self" and result.ambiguous


def test_one_subject_cannot_fill_the_top_k(gallery, templates, random):
    gallery.enrol("many", near(random, templates[[0] * 50], 9))
    (nearest,) = gallery.enrol("many", near(random, templates[0], 5))
    (other,) = gallery.enrol("other", near(random, templates[0], 40))
    assert listed(gallery.search(templates[0], k=2)) == [("many", nearest, 5), ("other", other, 40)]


def test_ties_go_by_the_ids_bytes_whatever_the_layout(client, gallery, templates):
    gallery.enrol([*names(2500), "\U0001f600", "b"], templates[[*range(1, 2501), 0, 0]])
    for subject in ("\uff5e", "a", "B", "ab"):
        gallery.enrol(subject, templates[0])
    for _ in range(2):
        found = [each.subject for each in gallery.identify(templates[0]).candidates]
        assert found == ["B", "a", "ab", "b", "\uff5e", "\U0001f600"]
        client.compact()


def test_verify_checks_one_named_subject(gallery, templates, random):
    ids = gallery.enrol(["a", "a", "b"], templates[:3], attributes={"door": "4"})
    probe = near(random, templates[1], 60)
    assert gallery.verify("a", probe).match == ("a", ids[1], 60, {"door": "4"})
    assert not gallery.verify("b", probe) and gallery.verify("b", probe).distance > 60
    assert not gallery.verify("a", probe, threshold=59)
    with pytest.raises(veildex.SubjectNotFoundError, match="'c'"):
        gallery.verify("c", probe)


def test_ids_are_normalised_and_otherwise_kept_as_typed(gallery, templates):
    typed = ["007", "7", " a ", "line\nbreak", "=1+1", unicodedata.normalize("NFD", "Zoë"), "Zoë"]
    gallery.enrol(np.array(typed), templates[:7])
    assert [result.match.subject for result in gallery.identify_many(templates[:7])] == [
        *typed[:5],
        "Zoë",
        "Zoë",
    ]
    assert gallery.info().subjects == 6


def test_enrolment_ids_are_never_reused(client, gallery, templates):
    first = gallery.enrol(names(3), templates[:3])
    gallery.delete("s0", "s2")
    client.purge()
    assert gallery.identify(templates[1]).match.enrolment == first[1]
    assert gallery.enrol("s2", templates[2])[0] > max(first)


def test_deleted_then_enrolled_again_is_found(gallery, templates):
    gallery.enrol(names(2500), templates[:2500])
    assert gallery.delete("s7", "s7") == 1
    assert not gallery.identify(templates[7])
    gallery.enrol("s7", templates[7])
    assert gallery.identify(templates[7]).match.subject == "s7"
    assert gallery.info().subjects == 2500


def test_repeated_request_id_changes_nothing_even_after_a_delete(gallery, templates):
    first = gallery.enrol(["a", "b", "a"], templates[[0, 1, 0]], request_id="once")
    gallery.delete("a")
    assert gallery.enrol(["a", "b", "a"], templates[[0, 1, 0]], request_id="once") == first
    assert gallery.subjects() == ["b"]
    with pytest.raises(veildex.InvalidInputError, match="different write"):
        gallery.enrol("c", templates[2], request_id="once")


def test_same_bits_keep_their_enrolment(gallery, templates):
    a, b, again, other = gallery.enrol(["s", "s", "s", "t"], templates[[0, 1, 0, 0]])
    assert a == again and len({a, b, other}) == 3
    assert gallery.enrol("s", templates[[1, 0]]) == [b, a]
    assert gallery.info().templates == 3


def test_replace_swaps_templates_and_keeps_details(gallery, templates):
    old = gallery.enrol(["s", "s", "t"], templates[:3], groups="day")
    new = gallery.enrol("s", templates[[1, 3]], replace=True)
    assert new[0] == old[1] and gallery.subject("s").enrolments == new
    assert [bool(result) for result in gallery.identify_many(templates[:4], groups="day")] == [
        False,
        True,
        True,
        True,
    ]


def test_any_batch_size_works_both_ways(client, random):
    templates = veildex.Templates(random.integers(256, size=(9000, 2048), dtype=np.uint8), external(16384))
    gallery = client.create_gallery("wide", templates.format, threshold=0)
    subjects = [f"{row:0256}" for row in range(9000)]
    attributes = [{"note": f"{row:01000}"} for row in range(9000)]
    assert len(set(gallery.enrol(subjects, templates, attributes=attributes))) == 9000  # 30 MB
    assert [result.match.subject for result in gallery.identify_many(templates[:2100])] == subjects[:2100]
    assert [len(result.candidates) for result in gallery.search_many(templates[:5], k=1000)] == [1000] * 5
    assert gallery.delete(*subjects) == 9000


def test_empty_batches_and_galleries(gallery, templates):
    assert gallery.enrol([], templates[:0]) == gallery.identify_many(templates[:0]) == []
    assert gallery.delete() == 0
    for how in ({}, {"recall": 0.9}, {"strategy": "bins"}):
        assert (
            not gallery.identify(templates[0], **how) and gallery.search(templates[0], **how).penetration == 0
        )


def test_failing_source_enrols_nothing(gallery, templates):
    def batches():
        yield veildex.Rows(names(3000), templates)
        yield veildex.Rows(names(3000), templates)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        gallery.enrol_batches(batches())
    assert gallery.info().templates == 0


@pytest.mark.parametrize(
    "how",
    [{}, {"recall": 0.99, "strategy": "sieve"}, {"recall": 0.99, "strategy": "tree"}, {"strategy": "bins"}],
)
def test_filters_apply_before_the_top_k(client, random, templates, how):
    gallery = client.create_gallery("g", templates.format, threshold=30, tree=True, pattern_bits=1)
    crowd = near(random, templates[[0] * 2500], 1)
    gallery.enrol(names(2500), crowd, groups={"crowd"})
    gallery.enrol(
        ["watched", "barred"], near(random, templates[[0, 0]], 3), groups=[["watch", "site"], ["watch"]]
    )
    gallery.suspend("barred")
    for _ in range(2):
        for find in (gallery.identify, gallery.search):
            assert [
                each.subject for each in find(templates[0], k=1, groups=["watch", "x"], **how).candidates
            ] == ["watched"]
            assert find(templates[0], groups="wat", **how).candidates == []
        client.compact()


def test_tree_is_switched_on_and_off_while_live(client, gallery, templates):
    gallery.enrol(names(2500), templates[:2500])
    plain = gallery.info().disk_bytes
    with pytest.raises(veildex.InvalidInputError, match="no tree"):
        gallery.identify(templates[0], recall=0.9, strategy="tree")
    gallery.configure(tree=True)
    client.compact()
    gallery.enrol("late", templates[2500])
    results = gallery.identify_many(templates[[5, 2500]], threshold=10, recall=0.9, strategy="tree")
    assert [result.match.subject for result in results] == ["s5", "late"] and results[0].penetration < 0.2
    assert gallery.info().disk_bytes > 1.5 * plain
    gallery.configure(tree=False)
    client.compact()
    assert gallery.info().disk_bytes < 1.1 * plain


def test_stream_answers_like_single_calls_and_outlives_an_error(gallery, templates):
    gallery.enrol(names(5), templates[:5])
    with gallery.stream() as camera:
        assert [camera.identify(probe) for probe in templates[3:7]] == [
            gallery.identify(p) for p in templates[3:7]
        ]
        with pytest.raises(veildex.FormatMismatchError):
            camera.identify(random_templates(np.random.default_rng(0), 1, external(64)))
        camera.enrol("new", templates[9])
        assert camera.identify(templates[9]).match.subject == "new"
        assert camera.search(templates[9], k=2) == gallery.search(templates[9], k=2)
