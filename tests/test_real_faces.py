"""The whole product on Labeled Faces in the Wild, with a real server that is killed."""

import threading

import numpy as np
import pytest

import veildex
from support import Server, brute_force, listed, unpack

OLD_KEY, NEW_KEY = veildex.Key(bytes(32)), veildex.Key(bytes([1] * 32))


@pytest.fixture(scope="module")
def rows(lfw):
    """A first image of each subject with several, all their other images, and the single images."""
    _, first, counts = np.unique(lfw[1], return_index=True, return_counts=True)
    return first[counts > 1], np.setdiff1d(np.arange(len(lfw[1])), first), first[counts == 1]


def test_search_after_a_kill_equals_brute_force(tmp_path, lfw, rows):
    (embeddings, subjects), (references, others, _) = lfw, rows
    protector = veildex.Protector(OLD_KEY, dimension=512, bits=512)
    stored, probes = protector.protect(embeddings[references]), protector.probe(embeddings[others])
    with Server(tmp_path / "data") as server:
        with server.connect() as client:
            ids = client.create_gallery("lfw", protector.format).enrol(subjects[references], stored)
        server.kill()
        server.start()
        with server.connect() as client:
            results = client.gallery("lfw").search_many(probes)
    assert len(ids) == 1680
    names, symbols = subjects[references].tolist(), unpack(stored)
    assert [listed(result) for result in results] == [
        brute_force(names, ids, symbols, p, 10) for p in unpack(probes)
    ]


def test_renewal_under_constant_search_survives_a_kill(tmp_path, lfw):
    embeddings, subjects = lfw
    old, new = (veildex.Protector(key, dimension=512, bits=512) for key in (OLD_KEY, NEW_KEY))
    stored, ring, done, seen = (
        old.protect(embeddings),
        veildex.KeyRing(OLD_KEY, NEW_KEY),
        threading.Event(),
        [],
    )

    def search(gallery):
        random = np.random.default_rng(0)
        while not done.is_set():
            chosen = random.integers(len(subjects), size=100)
            try:
                results = gallery.identify_many(ring.probe(embeddings[chosen]), k=100)
                listing = gallery.subjects(after="s2", limit=1000)
            except veildex.UnavailableError:
                done.wait(0.05)
                continue
            counts = [
                [each.subject for each in r.candidates].count(subjects[row])
                for row, r in zip(chosen, results, strict=True)
            ]
            seen.append(set(counts) == {1} and listing == [f"s{number}" for number in range(2000, 3000)])

    def renew(gallery, names):
        for part in np.array_split(names, 15):
            chosen = np.isin(subjects, part)
            gallery.renew(subjects[chosen], new.protect(embeddings[chosen]))
            searches = len(seen)
            while len(seen) == searches and searcher.is_alive():
                done.wait(0.002)

    def on_disk():
        data = b"".join(path.read_bytes() for path in server.data.iterdir())
        return sum(row.tobytes() in data for row in stored.bits[::50])

    with Server(tmp_path / "data") as server, server.connect() as client:
        gallery = client.create_gallery("lfw", old.format, threshold=140)
        gallery.enrol(subjects, stored)
        searcher = threading.Thread(target=search, args=[client.gallery("lfw")])
        searcher.start()
        try:
            gallery.begin_renewal(new.format)
            renew(gallery, gallery.pending_renewal()[::2])
            server.kill()
            assert on_disk() > 100
            server.start()
            with server.connect() as again:
                gallery = again.gallery("lfw")
                assert len(gallery.pending_renewal()) == 5749 // 2
                renew(gallery, gallery.pending_renewal())
                gallery.finish_renewal()
                assert (gallery.info().subjects, again.check(), on_disk()) == (5749, [], 0)
                with pytest.raises(veildex.FormatMismatchError):
                    gallery.identify(old.probe(embeddings[0]))
            assert searcher.is_alive()
        finally:
            done.set()
            searcher.join()
    assert len(seen) >= 30 and all(seen)


def test_calibration_holds_after_hundredfold_growth(embedded_client, lfw, rows, random):
    (embeddings, subjects), (references, others, singles) = lfw, rows
    protector = veildex.Protector(OLD_KEY, dimension=512)
    gallery = embedded_client.create_gallery("lfw", protector.format)
    gallery.enrol(subjects[references], protector.protect(embeddings[references]))
    shown, unseen = np.array_split(random.permutation(singles), 2)
    calibrated = gallery.calibrate(protector.protect(embeddings[shown]), fpir=0.01).threshold

    crowd = made_up_crowd(random, embeddings[np.concatenate([references, shown])], 99 * 1680)
    gallery.enrol([f"made-up {row}" for row in range(len(crowd))], protector.protect(crowd))

    strangers = protector.probe(embeddings[unseen])
    fpir, untightened = (
        np.mean([*map(bool, gallery.identify_many(strangers, threshold=t))]) for t in (None, calibrated)
    )
    found = np.mean([*map(bool, gallery.identify_many(protector.probe(embeddings[others[::5]])))])
    assert fpir <= 0.015 and fpir < untightened and found > 0.3


def test_calibration_holds_as_real_people_are_added(embedded_client, lfw, rows, random):
    protector = veildex.Protector(OLD_KEY, dimension=512)
    people = random.permutation(np.concatenate([rows[0], rows[2]]))
    first, later, shown, unseen = (
        protector.protect(lfw[0][part]) for part in np.split(people, [30, 3000, 4400])
    )
    gallery = embedded_client.create_gallery("lfw", protector.format)
    gallery.enrol([f"first {row}" for row in range(30)], first)
    calibrated = gallery.calibrate(shown, fpir=0.01).threshold
    gallery.enrol([f"later {row}" for row in range(2970)], later)
    fpir, untightened = (
        np.mean([*map(bool, gallery.identify_many(unseen, threshold=t))]) for t in (None, calibrated)
    )
    print(fpir, untightened, calibrated, gallery.info().threshold)
    assert fpir <= 0.015 < untightened


def made_up_crowd(random, faces, count):
    """People with the covariance of some real ones."""
    faces = faces / np.linalg.norm(faces, axis=1, keepdims=True)
    _, scales, axes = np.linalg.svd(faces - faces.mean(axis=0), full_matrices=False)
    factor = (scales[:, None] * axes / len(faces) ** 0.5).astype(np.float32)
    return random.standard_normal((count, 512), dtype=np.float32) @ factor + faces.mean(axis=0)


def test_kept_strangers_find_as_many_mates_as_a_fresh_calibration(embedded_client, lfw, rows, random):
    (embeddings, subjects), (references, others, singles) = lfw, rows
    protector = veildex.Protector(OLD_KEY, dimension=512)
    gallery = embedded_client.create_gallery("lfw", protector.format)
    gallery.enrol(subjects[references], protector.protect(embeddings[references]))
    shown, unseen = np.array_split(random.permutation(singles), 2)
    strangers, mates = protector.protect(embeddings[shown]), others[::5]
    gallery.calibrate(strangers, fpir=0.01, keep_strangers=True)

    def found(**options):
        results = gallery.identify_many(protector.probe(embeddings[mates]), **options)
        return np.mean(
            [bool(r) and r.match.subject == own for r, own in zip(results, subjects[mates], strict=True)]
        )

    crowd = protector.protect(
        made_up_crowd(random, embeddings[np.concatenate([references, shown])], 99 * 1680)
    )
    # The last step is too small to be measured again, which is the worst case.
    for part in np.split(np.arange(len(crowd)), [4 * 1680, 90 * 1680]):
        gallery.enrol([f"made-up {row}" for row in part], crowd[part])
        embedded_client.compact()
        fresh = gallery.calibrate(strangers, fpir=0.01, dry_run=True).threshold
        fpir = np.mean([*map(bool, gallery.identify_many(protector.probe(embeddings[unseen])))])
        print(gallery.info().subjects, gallery.info().threshold, fresh, found(), found(threshold=fresh), fpir)
        assert found() >= found(threshold=fresh) - 0.03
    assert fpir <= 0.01


@pytest.mark.parametrize("size", [100, 500])
def test_right_renewals_pass_and_a_tenth_swapped_does_not(embedded_client, lfw, rows, size):
    (embeddings, subjects), references = lfw, rows[0]
    for seed in range(20):
        random = np.random.default_rng(seed)
        old, new = (veildex.Protector(veildex.Key(random.bytes(32)), dimension=512) for _ in range(2))
        people = random.permutation(references)[:size]
        gallery = embedded_client.create_gallery(str(seed), old.format, threshold=644)
        gallery.enrol(subjects[people], old.protect(embeddings[people]))
        gallery.begin_renewal(new.format)
        wrong, moved = people.copy(), random.permutation(size)[: size // 10]
        wrong[moved] = wrong[np.roll(moved, 1)]
        for ring in (veildex.KeyRing(new), veildex.KeyRing(old, new)):
            with pytest.raises(veildex.StateError, match="looks like"):
                gallery.renew(subjects[people], ring.protect(embeddings[wrong]))
            for right in (people, people + 1):  # the same embeddings, and each person's next image
                gallery.renew(subjects[people], ring.protect(embeddings[right]), dry_run=True)


def test_one_look_alike_does_not_decide_the_threshold(embedded_client, lfw, rows):
    (embeddings, subjects), (references, _, singles) = lfw, rows
    protector = veildex.Protector(OLD_KEY, dimension=512)
    gallery = embedded_client.create_gallery("lfw", protector.format, threshold=644)
    gallery.enrol(subjects[references[:500]], protector.protect(embeddings[references[:500]]))
    twin = subjects[singles].tolist().index("s0793")
    with pytest.raises(veildex.CalibrationError, match=rf"row {twin} is \d+ from 's1487'"):
        gallery.calibrate(protector.protect(embeddings[singles[:2000]]), fpir=0.001)
    others = np.delete(singles[:2000], twin)
    assert gallery.calibrate(protector.protect(embeddings[others]), fpir=0.001).threshold > 600
