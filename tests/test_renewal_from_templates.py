"""Renewal with no embeddings, held against the templates that the embeddings would have given."""

import numpy as np
import pytest

import veildex
from support import Server, ids, off_centre, unpack
from veildex import renewal
from veildex.renewal import renew_from_templates
from veildex_tools.evaluation import rates

OLD, NEW, THIRD = (veildex.Key(bytes([byte] * 32)) for byte in range(3))


@pytest.fixture
def faces(random):
    return random.standard_normal((40, 64))


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(renewal, "_PAGE_SUBJECTS", 6)


def enrolled(client, faces, subjects=None, threshold=500, **options):
    protector = veildex.Protector(OLD, dimension=faces.shape[1], **options)
    gallery = client.create_gallery("staff", protector.format, threshold=threshold)
    gallery.enrol(subjects or ids(len(faces)), protector.protect(faces), groups="site", attributes={"a": "b"})
    return gallery


def who(gallery, faces, *keys):
    """Whom each face matches, if as nearly as an estimate should."""
    results = gallery.identify_many(veildex.KeyRing(*keys).probe(faces))
    return [each.match.subject if each and each.match.distance < 70 else None for each in results]


def stop(_):
    raise KeyboardInterrupt


def test_only_the_key_changes(client, faces, small_pages):
    subjects = ids(30) + ids(10)
    gallery = enrolled(client, faces, subjects, model="m")
    gallery.suspend("s3")
    before, forecasts, commits = gallery.info(), [], []
    assert renew_from_templates(gallery, OLD, NEW, confirm=forecasts.append, progress=commits.append) == 30
    after, suspended = gallery.info(), gallery.subject("s3")
    assert after.formats == [veildex.Protector(NEW, dimension=64, model="m").format]
    assert (after.subjects, after.templates, after.threshold) == (30, 40, 500)
    assert (before.renewals_from_templates, after.renewals_from_templates) == (0, 1)
    assert (suspended.groups, suspended.attributes, suspended.suspended) == (["site"], {"a": "b"}, True)
    gallery.resume("s3")
    assert who(gallery, faces, NEW) == subjects
    assert [(each.subjects, each.earlier_renewals) for each in forecasts] == [(30, 0)]
    assert commits == [6] * 5


def test_no_interruption_leaves_less_than_a_page(embedded_client, faces, small_pages):
    commits = []
    renew_from_templates(enrolled(embedded_client, faces[:19]), OLD, NEW, progress=commits.append)
    assert commits == [6, 6, 7]


def test_a_centre_carries_over(embedded_client, random):
    faces = off_centre(random, 100)
    center = faces.mean(axis=0) / 1.4
    gallery = enrolled(embedded_client, faces, center=center, bits=4096)
    renew_from_templates(gallery, OLD, NEW)
    new = veildex.Protector(NEW, dimension=128, center=center, bits=4096)
    assert gallery.formats == [new.format]
    found = gallery.identify_many(new.probe(faces))
    assert [each.match.subject for each in found] == ids(100)
    assert max(each.match.distance for each in found) < 100


def test_it_resumes_after_the_server_is_killed(tmp_path, faces, small_pages):
    with Server(tmp_path / "data") as server:
        with server.connect() as client, pytest.raises(KeyboardInterrupt):
            renew_from_templates(enrolled(client, faces), OLD, NEW, progress=stop)
        server.kill()
        server.start()
        with server.connect() as client:
            gallery, forecasts = client.gallery("staff"), []
            assert who(gallery, faces, OLD, NEW) == ids(40)
            for key, options in ((THIRD, {}), (NEW, {"bits": 512}), (NEW, {"threshold": 400})):
                with pytest.raises(veildex.RenewalError, match=r"already in renewal|running renewal"):
                    renew_from_templates(gallery, OLD, key, **options)
            assert renew_from_templates(gallery, OLD, NEW, confirm=forecasts.append) == 34
            assert (forecasts[0].subjects, forecasts[0].earlier_renewals) == (34, 0)
            assert who(gallery, faces, NEW) == ids(40)
            assert (gallery.info().renewals_from_templates, client.check()) == (1, [])


def test_subjects_who_change_meanwhile_keep_the_change(client, faces, small_pages, monkeypatch):
    subjects = [f"s{row:02}" for row in range(39)]
    gallery, ring = enrolled(client, faces[:39], subjects), veildex.KeyRing(OLD, NEW)
    changes = [  # Each comes between the reading of a page and its commit.
        lambda: gallery.delete("s00"),
        lambda: gallery.enrol("s01", ring.protect(faces[39]), replace=True, force=True),
        lambda: gallery.merge("s30", into="s02"),
        lambda: gallery.move_enrolment(gallery.subject("s03").enrolments[0], to="s31"),
        lambda: None,
        lambda: gallery.merge("s38", into="s04"),  # who has been passed
    ]
    commit = gallery.renew

    def changed_first(*arguments, **options):
        if changes:
            changes.pop(0)()
        return commit(*arguments, **options)

    monkeypatch.setattr(gallery, "renew", changed_first)
    renew_from_templates(gallery, OLD, NEW)
    expected = dict(enumerate(subjects)) | {0: None, 1: None, 39: "s01", 30: "s02", 3: "s31", 38: "s04"}
    assert who(gallery, faces, NEW) == list(expected.values())
    assert gallery.info().templates == 38


def test_it_gives_up_on_a_page_that_keeps_changing(embedded_client, faces, monkeypatch):
    gallery = enrolled(embedded_client, faces)
    commit = gallery.renew

    def changed_first(subjects, *arguments, **options):
        gallery.delete(subjects[0])
        return commit(subjects, *arguments, **options)

    monkeypatch.setattr(gallery, "renew", changed_first)
    with pytest.raises(veildex.RenewalError, match="keep changing"):
        renew_from_templates(gallery, OLD, NEW)


def test_it_completes_a_renewal_from_embeddings(embedded_client, faces):
    gallery, new = enrolled(embedded_client, faces), veildex.Protector(NEW, dimension=64)
    gallery.begin_renewal(new.format)
    gallery.renew(ids(30), veildex.KeyRing(OLD, NEW).protect(faces[:30]))
    forecasts = []
    assert renew_from_templates(gallery, OLD, NEW, confirm=forecasts.append) == 10
    assert (forecasts[0].subjects, forecasts[0].earlier_renewals) == (10, 0)
    distances = [each.match.distance for each in gallery.identify_many(new.probe(faces))]
    assert set(distances[:30]) == {0} and who(gallery, faces, NEW) == ids(40)


def test_an_empty_gallery_takes_the_new_key(embedded_client):
    gallery = embedded_client.create_gallery("staff", veildex.Protector(OLD, dimension=64).format)
    assert renew_from_templates(gallery, OLD, NEW) == 0
    assert [each.key_id for each in gallery.formats] == [NEW.id]


def test_narrow_templates_are_refused_unless_forced(embedded_client, faces):
    gallery = enrolled(embedded_client, faces, threshold=32, bits=128)
    # A cosine of 0.707 at the threshold then takes 0.707 / 0.89, which is a distance of 27.
    with pytest.raises(veildex.UnsafeChangeError, match=r"cosine of 0\.89.* about 27 to the threshold of 32"):
        renew_from_templates(gallery, OLD, NEW)
    assert [each.key_id for each in gallery.formats] == [OLD.id]
    assert renew_from_templates(gallery, OLD, NEW, force=True) == 40


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"scheme": "iom-grp"}, "'iom-grp'"),
        ({"scheme": "iom-urp"}, "'iom-urp'"),
        ({"per_subject": True}, "per-subject"),
        ({"bits": 32}, "cosine of only 0.56"),
    ],
)
def test_what_cannot_be_estimated_is_refused_by_name(embedded_client, options, named):
    gallery = embedded_client.create_gallery("staff", veildex.Protector(OLD, dimension=64, **options).format)
    with pytest.raises(veildex.RenewalError, match=named):
        renew_from_templates(gallery, OLD, NEW, force=True)


def test_mistakes_and_a_refusal_to_confirm_change_nothing(embedded_client, faces):
    gallery = enrolled(embedded_client, faces)
    for keys, options, error, words in (
        ((THIRD, NEW), {}, veildex.FormatMismatchError, "wrong key"),
        ((OLD, OLD), {}, veildex.RenewalError, "this key already"),
        ((OLD, "new.key"), {}, veildex.InvalidInputError, "as a Key"),
        ((OLD, NEW), {"bits": 1024, "confirm": stop}, veildex.RenewalError, "threshold of its own"),
        ((OLD, NEW), {"confirm": stop}, KeyboardInterrupt, None),
    ):
        with pytest.raises(error, match=words):
            renew_from_templates(gallery, *keys, **options)
    assert [each.key_id for each in gallery.formats] == [OLD.id]


def test_real_faces_lose_little_and_cannot_be_linked(embedded_client, lfw):
    embeddings, subjects = lfw
    _, first, counts = np.unique(subjects, return_index=True, return_counts=True)
    references, singles = first[counts > 1][:1000], first[counts == 1][:2000]
    gallery = enrolled(embedded_client, embeddings[references], [f"{row:04}" for row in range(1000)])

    def stored():
        batches = []
        gallery.export_rows(batches.append)
        order = np.argsort([subject for rows in batches for subject in rows.subjects])
        return veildex.Templates.concatenate([rows.templates for rows in batches])[order]

    def distances(first, second):
        a, b = (unpack(each).astype(np.float32) for each in (first, second))
        return a @ (1 - b.T) + (1 - a) @ b.T

    for old_key, key, distance_max in ((OLD, NEW, 100), (NEW, THIRD, 135)):
        before = stored()
        renew_from_templates(gallery, old_key, key)
        after, protector = stored(), veildex.Protector(key, dimension=512)
        ideal = protector.protect(embeddings[references])
        assert distances(ideal, after).diagonal().mean() < distance_max  # With no prior it is 187, then 263.
        across = distances(before, after)
        assert rates.linkability(across.diagonal(), across[~np.eye(1000, dtype=bool)]) < 0.1
    mates, strangers = (protector.protect(embeddings[rows]) for rows in (references + 1, singles))
    ideal_missed, missed = (
        rates.fnir(distances(mates, each).diagonal(), distances(strangers, each).min(axis=1), 0.01)
        for each in (ideal, after)
    )
    assert missed <= ideal_missed + 0.02


def test_a_retired_key_never_returns(embedded_client, faces, tmp_path):
    gallery = enrolled(embedded_client, faces)
    renew_from_templates(gallery, OLD, NEW)
    renew_from_templates(gallery, NEW, THIRD)
    embedded_client.backup(tmp_path / "backup")
    veildex.restore(tmp_path / "backup", tmp_path / "restored")
    with veildex.open(tmp_path / "restored") as restored:
        for each in (gallery, restored.gallery("staff")):
            for retired in (OLD, NEW):
                with pytest.raises(veildex.RenewalError, match="renewed away from this key"):
                    renew_from_templates(each, THIRD, retired)
            assert who(each, faces, THIRD) == ids(40)
