"""A request id belongs to one gallery's lifetime and to what the write holds, and every write takes one."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import veildex
from support import external, ids, near


def test_a_gallery_made_again_has_forgotten_its_request_ids(client, gallery, templates):
    gallery.enrol(ids(3), templates[:3], request_id="import-1")
    client.drop_gallery("staff")
    again = client.create_gallery("staff", external(), threshold=60)
    again.enrol(ids(3), templates[:3], request_id="import-1")
    assert again.subjects() == ids(3)


def test_two_galleries_may_use_one_request_id(client, gallery, templates):
    other = client.create_gallery("other", external())
    gallery.enrol("a", templates[0], request_id="import-1")
    other.enrol("b", templates[1], request_id="import-1")
    assert (gallery.subjects(), other.subjects()) == (["a"], ["b"])


def test_the_same_rows_in_other_batches_are_the_same_write(gallery, templates):
    groups = [None, None, *([f"site {row % 3}"] for row in range(8))]

    def enrol(cuts, groups=groups):
        parts = (slice(*ends) for ends in zip((0, *cuts), (*cuts, 10), strict=True))
        batches = (veildex.Rows(ids(10)[part], templates[:10][part], groups[part]) for part in parts)
        return gallery.enrol_batches(batches, request_id="import-1")

    first = enrol([5])
    gallery.delete("s4")
    assert enrol([]) == enrol([2, 3, 9]) == first and "s4" not in gallery.subjects()
    with pytest.raises(veildex.InvalidInputError, match="different write"):
        enrol([5], groups[::-1])


def test_every_write_takes_one_and_a_repeat_undoes_nothing_later(client, templates):
    def twice(write, *arguments, between, **options):
        request_id = write.__name__
        answer = write(*arguments, **options, request_id=request_id)
        between()
        before = state()
        write(*arguments, **options, request_id=request_id)
        assert state() == before
        return answer

    def state():
        return gallery.info(), [gallery.subject(id) for id in gallery.subjects(limit=5)]

    gallery = client.create_gallery("g", external(), threshold=60, request_id="create")
    a, b, *_ = gallery.enrol(["a", "b", *ids(300)], templates[:302])
    assert client.create_gallery("g", external(), threshold=60, request_id="create").info().subjects == 302
    twice(gallery.suspend, "a", between=lambda: gallery.resume("a"))
    twice(gallery.resume, "a", between=lambda: gallery.suspend("a"))
    twice(gallery.update, "a", groups="x", between=lambda: gallery.update("a", groups="y"))
    twice(gallery.configure, threshold=50, between=lambda: gallery.configure(threshold=55))
    twice(gallery.calibrate, templates[1000:], fpir=0.01, between=lambda: gallery.configure(threshold=55))
    twice(gallery.merge, "b", into="a", between=lambda: gallery.enrol("b", templates[500]))
    twice(gallery.move_enrolment, b, to="c", between=lambda: gallery.move_enrolment(b, to="d"))
    twice(gallery.delete_enrolment, a, between=lambda: None)
    twice(gallery.delete, "d", between=lambda: gallery.enrol("d", templates[501]))
    new = external(name="new")
    twice(gallery.begin_renewal, new, threshold=9, between=gallery.cancel_renewal)
    gallery.begin_renewal(new, threshold=9)
    twice(gallery.cancel_renewal, between=lambda: gallery.begin_renewal(new, threshold=9))
    twice(
        gallery.finish_renewal,
        drop_pending=True,
        between=lambda: gallery.begin_renewal(external(), threshold=9),
    )
    twice(client.drop_gallery, "g", between=lambda: client.create_gallery("g", external()))


def test_other_strangers_are_another_calibration(gallery, templates):
    gallery.enrol(ids(100), templates[:100])
    gallery.calibrate(templates[1000:2000], fpir=0.01, request_id="once")
    with pytest.raises(veildex.InvalidInputError, match="different write"):
        gallery.calibrate(templates[2000:], fpir=0.01, request_id="once")


def test_concurrent_enrolments_each_get_their_own_answer(gallery, templates):
    """They share appends, so the faulty, the repeated and those of one subject must be kept apart."""

    def enrol(row):
        subject = "shared" if row % 7 == 0 else f"s{row // 2}"
        groups = [["a"], ["b"]] if row % 11 == 0 else None  # which clash
        try:
            return gallery.enrol(
                [subject] * 2,
                templates[[row // 2, 1000 + row // 2]],
                groups=groups,
                request_id=f"{subject}{row // 2}{groups}",
            )
        except veildex.InvalidInputError:
            return None

    with ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(enrol, range(400)))
    assert [answer is None for answer in answers] == [row % 11 == 0 for row in range(400)]
    for row, answer in enumerate(answers):
        if answer:
            subject = "shared" if row % 7 == 0 else f"s{row // 2}"
            found = gallery.identify_many(templates[[row // 2, 1000 + row // 2]])
            assert [
                next(c.enrolment for c in each.candidates if c.subject == subject) for each in found
            ] == answer


def test_any_difference_in_the_rows_makes_another_write(gallery, templates):
    first = {"subjects": ["a", "b"], "templates": templates[:2], "groups": "day", "attributes": {"desk": "1"}}

    def enrol(subjects, templates, **details):
        return gallery.enrol(subjects, templates, **details, request_id="import-1")

    enrolments = enrol(**first)
    for difference in (
        {"subjects": ["a", "c"]},
        {"templates": templates[1:3]},
        {"groups": "night"},
        {"attributes": {"desk": "2"}},
    ):
        with pytest.raises(veildex.InvalidInputError, match="different write"):
            enrol(**first | difference)
    assert enrol(**first) == enrolments


def test_the_request_id_of_a_drop_is_free_in_the_next_gallery(client, gallery, templates):
    client.drop_gallery("staff", request_id="step-1")
    again = client.create_gallery("staff", external())
    again.enrol("a", templates[0], request_id="step-1")
    assert again.subjects() == ["a"]


def test_a_repeated_threshold_is_not_judged_again(gallery, templates, random):
    gallery.enrol(ids(200), templates[:200])
    gallery.configure(threshold=30, request_id="tighten")
    gallery.configure(threshold=60)
    gallery.enrol(ids(200), near(random, templates[:200], 45))
    with pytest.raises(veildex.StateError, match="locked out"):
        gallery.configure(threshold=30)
    gallery.configure(threshold=30, request_id="tighten")
    assert gallery.info().threshold == 60


def test_a_repeated_calibration_is_not_judged_again(gallery, templates, random):
    gallery.enrol(ids(200), templates[:200])
    first = gallery.calibrate(templates[1000:], fpir=0.01, request_id="once")
    gallery.enrol(ids(50, "joiner"), near(random, templates[1000:1050], 20))
    with pytest.raises(veildex.CalibrationError, match="somebody enrolled"):
        gallery.calibrate(templates[1000:], fpir=0.01)
    assert gallery.calibrate(templates[1000:], fpir=0.01, request_id="once").threshold == first.threshold
