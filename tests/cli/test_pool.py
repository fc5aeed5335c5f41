import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import veildex
from support import captures_of, faces_like, ids, off_centre


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def is_refused(frames, **options):
    try:
        veildex.pool(frames, **options)
    except veildex.DifferentPeopleError:
        return True
    return False


def test_a_pool_is_the_mean_direction(random):
    frames = captures_of(random, faces_like(random, 1).repeat(3, axis=0))
    assert np.allclose(veildex.pool(frames * [[1], [50], [0.1]]), unit(unit(frames).sum(axis=0)), atol=1e-6)
    assert np.allclose(veildex.pool(frames[:1].tolist()), unit(frames[0]), atol=1e-6)
    for bad in ([], frames[0], frames[:0], [frames[0], frames[1, :9]], frames * [[1], [np.nan], [1]], None):
        with pytest.raises(veildex.EmbeddingError):
            veildex.pool(bad)


@pytest.mark.parametrize("owners", [[0, 1], [0, 0, 1, 0], [0, 1] * 5, [0, 1, 2] * 3])
def test_different_people_are_refused(random, owners):
    assert is_refused(captures_of(random, faces_like(random, 3, 512)[owners]))


@pytest.mark.parametrize("offset", [0, 2.2])
def test_real_sets_pass_and_mixed_ones_do_not(lfw, random, offset):
    embeddings, subjects = lfw
    faces = unit(unit(embeddings) + offset * unit(random.standard_normal(512)))
    center = faces.mean(axis=0) if offset else None
    _, starts, counts = np.unique(subjects, return_index=True, return_counts=True)
    sets = [faces[start : start + 3] for start in starts[counts >= 3]]
    assert np.mean([is_refused(each, center=center) for each in sets]) < 0.02
    mixed = [[*own[:2], other[0]] for own, other in pairwise(sets)]
    assert np.mean([is_refused(each, center=center) for each in mixed]) > 0.95


def test_frames_get_one_decision(run, staff, matches, random):
    faces = np.load("faces.npz")["embeddings"]
    frames = faces[[0] * 8] + 1.5 * random.standard_normal((8, 64))
    np.save("frames.npy", frames)
    assert matches(probes="frames.npy").count(None) > 4
    assert matches("--key a.key --pool", "frames.npy") == ["007"]
    for number, frame in enumerate(frames):
        np.save(f"f{number}.npy", frame)
    run(f"verify staff 007 {' '.join(f'f{number}.npy' for number in range(8))} --key a.key --pool")

    np.savez("visits.npz", embeddings=[faces[1], faces[2], faces[1], -faces[2]], subjects=list("abab"))
    result = run("identify staff visits.npz --key a.key --pool --json", 2)
    assert [(each["probe"], each["match"]) for each in result.records] == [("a", "s01")]
    assert "plainly not the same person as the other frames of 'b'" in result.stderr


def test_a_subjects_rows_and_details_are_joined_across_files(run, random):
    ann, bob = faces_like(random, 2)

    def write(name, *rows):
        keys = ("subject", "site", "until", "embedding")
        Path(name).write_text(
            json.dumps([dict(zip(keys, (*row[:3], list(row[3])), strict=True)) for row in rows])
        )

    write("1.json", ("Zo\u00eb", "north", "", ann), ("bob", "", "", bob))
    write("2.json", ("Zoe\u0308", "south", "2099-01-01T00:00Z", ann + 0.1))
    line = "protect 1.json 2.json --key a.key --pool --group-column site --expires-column until"
    _, zoe, other, _ = map(json.loads, run(line).stdout.splitlines())
    assert (zoe["groups"], zoe["expires_at"]) == (["north", "south"], "2099-01-01T00:00:00+00:00")
    assert other.keys() == {"subject", "format_id", "template"}
    write("1.json", ("Zo\u00eb", "", "2098-01-01", ann))
    assert "differ in their expiry" in run(line, 2).stderr


def test_an_offset_does_not_hide_a_mixed_pool(run, matches, random):
    faces = off_centre(random, 30)
    frames = np.vstack([faces, faces + 0.02 * random.standard_normal(faces.shape)])
    enrol = "enrol staff off.npz --key a.key --create --euclidean-distance 0.6 --pool"
    np.savez("off.npz", embeddings=frames, subjects=ids(30) + ids(30)[::-1])
    assert "pools cannot be used" in run(enrol, 2).stderr
    np.savez("off.npz", embeddings=frames, subjects=ids(30) * 2)
    run(enrol)
    run(enrol.replace("staff", "unpooled").removesuffix("--pool"))
    pooled, unpooled = run("info --json").records
    assert pooled["templates"] == 30
    assert pooled["threshold"] == pytest.approx(unpooled["threshold"], rel=0.03)
    np.save("two.npy", faces[:2])
    run("identify staff two.npy --key a.key --pool", 2)


def test_calibrate_measures_pooled_strangers(run, staff, random):
    frames = captures_of(random, faces_like(random, 300).repeat(3, axis=0))
    np.savez("frames.npz", embeddings=frames, subjects=np.repeat(ids(300), 3))
    np.save("pools.npy", unit(frames).reshape(300, 3, 64).mean(axis=1))
    calibrate = "calibrate staff --key a.key --fpir 0.1 --dry-run --json"
    assert run(f"{calibrate} frames.npz --pool").records == run(f"{calibrate} pools.npy").records
    assert "expected a subject" in run(f"{calibrate} pools.npy --pool", 2).stderr


def test_evaluate_pools(run, random):
    faces = faces_like(random, 40).repeat(6, axis=0)
    np.savez("noisy.npz", embeddings=faces + 1.5 * faces_like(random, 240), subjects=np.repeat(ids(40), 6))

    def rank_1(options):
        table = run(f"evaluate noisy.npz --out out --overwrite --rounds 1 --scheme sign {options}").stdout
        return float(next(line for line in table.splitlines() if line.startswith("cosine")).split()[2])

    assert rank_1("--pool --enrolled-frames 3") > 85  # Single images reach about 55.
    assert "with 7 embeddings" in run("evaluate noisy.npz --out other --pool --frames 6", 2).stderr
