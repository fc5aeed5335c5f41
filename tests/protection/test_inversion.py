"""Estimates of embeddings from templates, held against the embeddings themselves."""

import numpy as np
import pytest

import veildex
from support import off_centre
from veildex.protection import center
from veildex.protection.inversion import Inverter

KEY = veildex.Key(bytes(32))


def unit(rows):
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)


def few_dimensions(random, count):
    """128 values that span 32 dimensions."""
    return unit(random.standard_normal((count, 32)) @ np.random.default_rng(32).standard_normal((32, 128)))


def estimates(faces, sample, bits, key=KEY):
    """And the similarity that was foretold."""
    protector = veildex.Protector(key, dimension=faces.shape[1], bits=bits)
    inverter = Inverter(protector.scheme.unit_directions(), protector.protect(sample).bits)
    return inverter.estimate(protector.protect(faces).bits), inverter.similarity


def similarity(faces, sample, bits):
    return np.vecdot(estimates(faces, sample, bits)[0], faces).mean()


@pytest.mark.parametrize(
    ("dimension", "bits"), [(2, 32), (3, 4096), (64, 64), (100, 251), (128, 512), (130, 2048)]
)
def test_estimates_beat_the_sum_of_the_directions_and_are_as_good_as_foretold(random, dimension, bits):
    faces = unit(random.standard_normal((200, dimension)))
    directions = veildex.Protector(KEY, dimension=dimension, bits=bits).scheme.unit_directions()
    summed = np.vecdot(unit(np.sign(faces @ directions.T) @ directions), faces).mean()
    found, foretold = estimates(faces, faces, bits)
    reached = np.vecdot(found, faces).mean()
    assert reached == pytest.approx(foretold, abs=0.015)
    # With one frame, the sum is the best there is.
    assert reached > (summed if bits > dimension else summed - 0.005)


def test_a_model_that_uses_few_dimensions_is_estimated_better(random):
    faces = few_dimensions(random, 600)
    assert similarity(faces, faces[:1], 512) < 0.965
    assert similarity(faces[500:], faces[:500], 512) > 0.99


@pytest.mark.parametrize("people", [3, 20, 64, 150, 1000])
def test_a_model_that_uses_all_dimensions_is_not_harmed(random, people):
    faces = unit(random.standard_normal((people + 100, 128)))
    for rows in (faces[:people], faces[people:]):
        assert similarity(rows, faces[:people], 512) > similarity(rows, faces[:1], 512) - 0.001


@pytest.mark.parametrize("bits", [256, 512])
def test_people_unlike_the_sample_are_not_harmed(random, bits):
    unlike = unit(random.standard_normal((50, 128)))
    assert (
        similarity(unlike, few_dimensions(random, 500), bits) > similarity(unlike, unlike[:1], bits) - 0.001
    )


@pytest.mark.parametrize("people", [70, 400])
def test_a_gallery_that_was_renewed_before_is_not_harmed(random, people):
    for faces in (unit(random.standard_normal((people, 128))), few_dimensions(random, people)):
        fitted = plain = faces
        for renewal in range(5):
            key = KEY.derive(str(renewal))
            fitted, plain = estimates(fitted, fitted, 512, key)[0], estimates(plain, plain[:1], 512, key)[0]
        assert np.vecdot(fitted, faces).mean() > np.vecdot(plain, faces).mean() - 0.01


def test_an_offset_that_was_left_in_brings_no_stranger_nearer(random):
    faces, strangers = unit(off_centre(random, 500)), unit(off_centre(random, 500))
    found, foretold = estimates(faces, faces, 2048)
    assert (found @ strangers.T).mean() <= (faces @ strangers.T).mean()
    # The offset is most of each vector, and is no merit of the estimate.
    mean = faces.mean(axis=0)
    assert foretold == pytest.approx(np.vecdot(unit(found - mean), unit(faces - mean)).mean(), abs=0.005)


def test_restoring_undoes_centring(random):
    faces = unit(off_centre(random, 50))
    mean = faces.mean(axis=0)
    assert np.allclose(center.restore(unit(faces - mean), mean), faces, atol=1e-5)
