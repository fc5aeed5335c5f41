"""Changing a gallery's key, scheme or model while it serves."""

import numpy as np
import pytest

import veildex
from support import external, near, random_templates

OLD_KEY, NEW_KEY = veildex.Key(bytes(32)), veildex.Key(bytes([1] * 32))
OLD, NEW = (veildex.Protector(key, dimension=64, bits=256) for key in (OLD_KEY, NEW_KEY))
FACES = np.random.default_rng(0).standard_normal((6, 64))


def both(rows):
    return [OLD.probe(FACES[rows]), NEW.probe(FACES[rows])]


@pytest.fixture
def staff(client):
    gallery = client.create_gallery("staff", OLD.format, threshold=60)
    gallery.enrol(["a", "b", "c"], OLD.protect(FACES[:3]), groups="day", attributes={"x": "y"})
    return gallery


def test_renewal_from_start_to_finish(staff):
    staff.begin_renewal(NEW.format)
    assert staff.formats == [OLD.format, NEW.format] and staff.info().thresholds == [60, 60]
    assert staff.identify(OLD.probe(FACES[0]))  # The new format holds nobody yet.
    staff.renew(["a"], NEW.protect(FACES[0]))
    staff.enrol("d", NEW.protect(FACES[3]))
    assert staff.pending_renewal() == ["b", "c"] and staff.info().pending_renewal == 2
    assert [result.match.subject for result in staff.identify_many(both([0, 1, 2, 3]))] == [
        "a",
        "b",
        "c",
        "d",
    ]
    assert staff.identify(both(0), groups="day").match.attributes == {"x": "y"}
    assert staff.verify("a", both(0)) and staff.verify("b", both(1)) and not staff.verify("a", both(1))
    assert [each.subject for each in staff.enrol_if_new("e", both(1)).candidates] == ["b"]
    assert staff.enrol_if_new("e", both(4)[::-1])
    with pytest.raises(veildex.RenewalError, match="2 subjects"):
        staff.finish_renewal()
    staff.renew(["b", "c"], NEW.protect(FACES[1:3]))
    assert staff.identify(NEW.probe(FACES[1]))
    assert staff.finish_renewal() == 0
    assert staff.formats == [NEW.format] and staff.identify(both(2)).match.subject == "c"
    with pytest.raises(veildex.FormatMismatchError, match=f"expected key '{NEW_KEY.id}'"):
        staff.identify(OLD.probe(FACES[0]))


def test_probe_that_lacks_a_format_is_an_error_not_a_miss(staff):
    staff.begin_renewal(NEW.format)
    staff.renew("a", NEW.protect(FACES[0]))
    for protector, lacking in ((OLD, "new"), (NEW, "old")):
        for ask in (staff.identify, staff.search_many, lambda probe: staff.verify("a", probe)):
            with pytest.raises(veildex.FormatMismatchError, match=f"{lacking} format"):
                ask(protector.probe(FACES[0]))
    with pytest.raises(veildex.FormatMismatchError, match="old format"):
        staff.enrol_if_new("z", NEW.protect(FACES[1]))


def test_refused_steps_change_nothing(staff):
    with pytest.raises(veildex.RenewalError, match="not in renewal"):
        staff.renew("a", NEW.protect(FACES[0]))
    for same_key in (OLD, veildex.Protector(OLD_KEY, dimension=64, bits=512)):
        with pytest.raises(veildex.RenewalError, match="key already"):
            staff.begin_renewal(same_key.format, threshold=9)
    with pytest.raises(veildex.RenewalError, match=r"model.*threshold of its own"):
        staff.begin_renewal(veildex.Protector(NEW_KEY, dimension=64, bits=256, model="v2").format)
    staff.begin_renewal(NEW.format)
    before = staff.info()
    for error, step in [
        (veildex.RenewalError, lambda: staff.begin_renewal(external(), threshold=9)),
        (veildex.SubjectNotFoundError, lambda: staff.renew(["a", "z"], NEW.protect(FACES[:2]))),
        (veildex.FormatMismatchError, lambda: staff.enrol("z", OLD.protect(FACES[4]))),
        (veildex.RenewalError, lambda: staff.identify(both(0), threshold=9)),
        (veildex.RenewalError, lambda: staff.calibrate(fpir=0.1)),
    ]:
        with pytest.raises(error):
            step()
    assert staff.info() == before


def test_cancel_works_until_the_new_format_holds_anyone(staff):
    staff.begin_renewal(NEW.format)
    staff.cancel_renewal()
    assert staff.formats == [OLD.format]
    staff.begin_renewal(NEW.format)
    staff.renew("a", NEW.protect(FACES[0]))
    with pytest.raises(veildex.RenewalError, match="holds 1"):
        staff.cancel_renewal()


def test_pending_subjects_are_dropped_only_when_told(staff):
    staff.begin_renewal(NEW.format)
    staff.enrol("a", NEW.protect(FACES[0]))  # in both formats now
    assert [each.subject for each in staff.identify(both(0)).candidates] == ["a"]
    assert staff.finish_renewal(drop_pending=True) == 2
    assert staff.subjects() == ["a"] and staff.info().subjects == 1


def test_formats_rank_by_their_share_of_the_threshold(gallery, templates, random):
    wide = random_templates(random, 1, external(1024, name="wide"))
    gallery.enrol(
        ["half", "third"], veildex.Templates.concatenate([near(random, templates[0], d) for d in (30, 20)])
    )
    gallery.begin_renewal(wide.format, threshold=300)
    gallery.enrol(
        ["two fifths", "beyond"], veildex.Templates.concatenate([near(random, wide, d) for d in (120, 301)])
    )
    found = [(each.subject, each.distance) for each in gallery.identify([wide, templates[0]]).candidates]
    assert found == [("third", 20), ("two fifths", 120), ("half", 30)]


def test_key_ring_follows_the_gallery(client, staff):
    ring, door = veildex.KeyRing(OLD_KEY, NEW_KEY), client.gallery("staff")
    steps = [
        lambda: staff.begin_renewal(NEW.format),
        lambda: client.gallery("staff").renew("a", ring.protect(FACES[0])),
        lambda: staff.renew(["b", "c"], NEW.protect(FACES[1:3])),
        staff.finish_renewal,
    ]
    late = client.gallery("staff")
    with door.stream() as camera:
        for step in steps:
            step()
            assert [result.match.subject for result in door.identify_many(ring.probe(FACES[:3]))] == [
                "a",
                "b",
                "c",
            ]
            assert camera.identify(ring.probe(FACES[1]), recall=0.9).match.subject == "b"
    assert late.enrol_if_new("d", ring.protect(FACES[3]))
    with pytest.raises(veildex.FormatMismatchError, match=NEW_KEY.id):
        door.identify(veildex.KeyRing(OLD_KEY).probe(FACES[0]))


def test_new_secret_revokes_one_subject_alone(client):
    protector = veildex.Protector(OLD_KEY, dimension=64, bits=256, per_subject=True)
    gallery = client.create_gallery("g", protector.format, threshold=60)
    gallery.enrol(["a", "b"], protector.protect(FACES[:2], secret=["first", "b's"]))
    gallery.enrol("a", protector.protect(FACES[0], secret="second"), replace=True)
    results = gallery.identify_many(
        protector.probe(FACES[[0, 0, 1, 1]], secret=["first", "second", "b's", "second"])
    )
    assert [result.match and result.match.subject for result in results] == [None, "a", "b", None]
    for refused in (
        lambda: gallery.enrol_if_new("c", protector.protect(FACES[2], secret="c")),
        lambda: gallery.calibrate(fpir=0.1),
    ):
        with pytest.raises(veildex.StateError, match="secret for each subject"):
            refused()


@pytest.mark.parametrize(
    "how",
    [{}, {"recall": 0.999, "strategy": "sieve"}, {"recall": 0.999, "strategy": "tree"}, {"strategy": "bins"}],
)
def test_fused_templates_are_searched_together(client, random, how):
    iris = veildex.Protector(OLD_KEY.derive("iris"), dimension=64, scheme="iom-grp", m=33)
    faces, irises = random.standard_normal((2, 2100, 64))
    stored = veildex.fuse(OLD.protect(faces), iris.protect(irises))
    gallery = client.create_gallery("g", stored.format, threshold=45, tree=True, pattern_bits=2)
    gallery.enrol([str(row) for row in range(2100)], stored)
    client.compact()
    assert gallery.formats[0].parts == (OLD.format, iris.format)
    match = gallery.identify(
        veildex.fuse(near(random, OLD.protect(faces[5]), 9), near(random, iris.protect(irises[5]), 4)), **how
    ).match
    assert (match.subject, match.distance) == ("5", 13)
