"""A fixed threshold is tried on the gallery's own people, and embeddings that need centring get it."""

import numpy as np
import pytest

import veildex
from support import captures_of, faces_like, ids, off_centre, unpack

KEY = veildex.Key(bytes(32))
PLAIN, UNCENTRED = (veildex.Protector(KEY, dimension=dimension) for dimension in (64, 128))


def at(cosine):
    return PLAIN.threshold(cosine_similarity=cosine)


@pytest.fixture
def faces(random):
    return faces_like(random, 150)


@pytest.fixture
def staff(client, faces, random):
    gallery = client.create_gallery("staff", PLAIN.format, threshold=at(0.65))
    gallery.enrol(ids(150) * 2, PLAIN.protect(np.concatenate([faces, captures_of(random, faces)])))
    return gallery


def test_a_new_threshold_is_reported_in_people(client, faces, random):
    gallery = client.create_gallery("g", PLAIN.format, threshold=at(0.65))
    first, second = PLAIN.protect(faces[:60]), PLAIN.protect(captures_of(random, faces[:60]))
    gallery.enrol(ids(60), first)
    gallery.enrol(ids(60), second)
    gallery.enrol("twin", first[0])
    apart = (unpack(first) != unpack(second)).sum(axis=1)
    change = gallery.configure(threshold=at(0.77))
    assert (change.previous_threshold, change.threshold, change.sampled, change.matching) == (
        at(0.65),
        at(0.77),
        61,
        2,
    )
    assert change.mates == (120, 2 * (apart > at(0.65)).sum(), 2 * (apart > at(0.77)).sum())
    assert change.mates.missed > change.mates.missed_before


@pytest.mark.parametrize(("cosine", "harm"), [(0.2, "most strangers would match"), (0.95, "locked out")])
def test_a_harmful_threshold_is_refused_unless_forced(staff, cosine, harm):
    with pytest.raises(veildex.StateError, match=harm):
        staff.configure(threshold=at(cosine))
    assert staff.info().threshold == at(0.65)
    staff.configure(threshold=at(cosine), force=True)
    assert staff.info().threshold == at(cosine)


def test_people_enrolled_twice_do_not_make_a_threshold_look_loose(client, faces, random):
    gallery = client.create_gallery("g", PLAIN.format, threshold=at(0.65))
    gallery.enrol(ids(300), PLAIN.protect(np.concatenate([faces, captures_of(random, faces)])))
    change = gallery.configure(threshold=at(0.66))
    assert change.matching > 0.9 * change.sampled


def test_the_first_people_show_a_threshold_that_admits_strangers(client, faces):
    gallery = client.create_gallery("g", PLAIN.format, threshold=at(0.1))
    for row in range(9):
        gallery.enrol(str(row), PLAIN.protect(faces[row]))
    with pytest.raises(veildex.StateError, match="most strangers would match"):
        gallery.enrol("9", PLAIN.protect(faces[9]))
    assert gallery.info().subjects == 9


def test_a_renewal_to_a_threshold_that_admits_strangers_is_refused(staff, faces):
    other = veildex.Protector(KEY.derive("next"), dimension=64, bits=512)
    staff.begin_renewal(other.format, threshold=at(0.65) // 2)  # which is meant for more bits
    with pytest.raises(veildex.StateError, match="most strangers would match"):
        staff.renew(ids(150), other.protect(faces))


@pytest.mark.parametrize("scheme", ["biohash", "iom-grp"])
def test_off_centre_embeddings_are_refused_under_a_fixed_threshold(client, random, scheme):
    protector, faces = veildex.Protector(KEY, dimension=128, scheme=scheme), off_centre(random, 50)
    threshold = protector.threshold(cosine_similarity=0.93)
    gallery = client.create_gallery("g", protector.format, threshold=threshold)
    for enrol in (gallery.enrol, gallery.enrol_if_new_many):
        with pytest.raises(veildex.StateError, match=r"share an offset.*Protector\.fit"):
            enrol(ids(50), protector.protect(faces))
    later = client.create_gallery("later", protector.format)
    later.enrol(ids(50), protector.protect(faces))
    with pytest.raises(veildex.StateError, match="share an offset"):
        later.configure(threshold=threshold)
    assert len(gallery.enrol(ids(50), protector.protect(faces), force=True)) == 50


@pytest.mark.parametrize("people", [10, 50, 500])
def test_fit_centres_so_that_the_models_own_rate_holds_under_any_key(embedded_client, random, people):
    faces, later, strangers = (off_centre(random, count) for count in (people, 500, 3000))
    everyone = np.concatenate([faces, later])
    mates = everyone + 0.04 * random.standard_normal(everyone.shape)  # at a distance of 0.45
    cosine = np.quantile((strangers @ everyone.T).max(axis=1), 0.99) / 1.4**2
    for name in "abcd":
        protector = veildex.Protector.fit(KEY.derive(name), faces, ids(people))
        threshold = protector.threshold(cosine_similarity=cosine)
        gallery = embedded_client.create_gallery(name, protector.format, threshold=threshold)
        gallery.enrol(ids(len(everyone)), protector.protect(everyone))
        fpir, found = (
            np.mean([*map(bool, gallery.identify_many(protector.probe(x)))]) for x in (strangers, mates)
        )
        assert fpir < 0.015 and found > 0.97


def test_fit_leaves_other_embeddings_alone_and_refuses_too_few(faces, random):
    assert veildex.Protector.fit(KEY, faces, ids(150)).format == PLAIN.format
    one_person = captures_of(random, faces[[0] * 20])
    assert veildex.Protector.fit(KEY, one_person, ["ann"] * 20).center is None
    with pytest.raises(veildex.InvalidInputError, match="takes 10 people or more"):
        veildex.Protector.fit(KEY, off_centre(random, 5), ids(5))


def test_a_cosine_that_strangers_reach_is_refused_and_never_clamped(random):
    faces = off_centre(random, 200)
    centred = veildex.Protector(KEY, dimension=128, center=faces.mean(axis=0) / 1.4)
    for protector, distance in ((centred, 0.6), (centred, 0.2), (UNCENTRED, 1.1)):
        with pytest.raises(veildex.InvalidInputError, match="most would match"):
            protector.threshold(cosine_distance=distance)


def test_a_euclidean_distance_takes_the_embeddings_length():
    a, b = 1.4 * np.array([[1, 0], [np.cos(0.4), np.sin(0.4)]])
    threshold = UNCENTRED.threshold(euclidean_distance=np.linalg.norm(a - b), embedding_length=1.4)
    assert threshold == round(2048 * 0.4 / np.pi)
    with pytest.raises(veildex.InvalidInputError, match="embedding_length="):
        UNCENTRED.threshold(euclidean_distance=0.6)


def test_a_few_mates_do_not_veto_a_threshold(client, faces, random):
    gallery = client.create_gallery("g", PLAIN.format, threshold=at(0.5))
    gallery.enrol(ids(4) * 2, PLAIN.protect(np.concatenate([faces[:4], captures_of(random, faces[:4])])))
    assert gallery.configure(threshold=at(0.98)).mates == (8, 0, 8)


def test_a_threshold_past_the_width_is_named_as_such(staff):
    with pytest.raises(veildex.LimitError, match="from 0 to 2,048"):
        staff.configure(threshold=2049)


def test_first_people_who_are_enrolled_twice_are_not_taken_for_strangers(client, faces, random):
    gallery = client.create_gallery("g", PLAIN.format, threshold=at(0.65))
    twice = np.concatenate([faces[:20], captures_of(random, faces[:20])])
    assert len(gallery.enrol(ids(40), PLAIN.protect(twice))) == 40


def test_a_new_key_has_its_threshold_checked_only_if_that_is_new_too(client, faces):
    renewed = veildex.Protector(KEY.derive("next"), dimension=64)
    gallery = client.create_gallery("g", PLAIN.format, threshold=at(0.1))
    gallery.enrol(ids(150), PLAIN.protect(faces), force=True)
    gallery.begin_renewal(renewed.format, threshold=at(0.11))
    with pytest.raises(veildex.StateError, match="most strangers would match"):
        gallery.renew(ids(150), renewed.protect(faces))
    gallery.cancel_renewal()
    gallery.begin_renewal(renewed.format)
    assert len(gallery.renew(ids(150), renewed.protect(faces))) == 150


def test_a_gallery_that_is_centred_is_not_told_to_centre(client, random):
    faces = off_centre(random, 50)
    protector = veildex.Protector(KEY, dimension=128, center=0.2 * faces.mean(axis=0))
    gallery = client.create_gallery("g", protector.format, threshold=100)
    assert len(gallery.enrol(ids(50), protector.protect(faces))) == 50


@pytest.mark.parametrize(
    ("people", "cosine", "is_centred"),
    [(200, 0.2, True), (50, 0.2, False), (50, 0.5, True), (50, 0.999, False)],
)
def test_a_slight_offset_takes_many_people_to_prove_and_one_face_is_none(random, people, cosine, is_centred):
    faces = np.sqrt(cosine) + np.sqrt(1 - cosine) * random.standard_normal((people, 128))
    assert (veildex.Protector.fit(KEY, faces, ids(people)).center is not None) == is_centred


def test_fit_needs_a_subject_for_each_embedding(faces):
    with pytest.raises(veildex.InvalidInputError, match="150 embeddings, but subjects for 149"):
        veildex.Protector.fit(KEY, faces, ids(149))
