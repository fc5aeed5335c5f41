"""Mates planted right at the threshold are found as often as `recall` promises."""

import numpy as np
import pytest
from scipy.stats import binom

import veildex
from support import external, near, random_templates, unpack

MATES, DISTRACTORS, DIMENSION = 1500, 3000, 96
KEY = veildex.Key(bytes(range(32)))
SCHEMES = {
    "biohash-512": {"bits": 512},
    "biohash-2048": {},
    "iom-grp": {"scheme": "iom-grp", "m": 256},
    "iom-urp": {"scheme": "iom-urp", "m": 128, "k": 32},
    "sign": {"scheme": "sign"},
}


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def population(random, kind, count):
    faces = unit(random.standard_normal((count, DIMENSION)))
    if kind == "off-centre":
        faces += 0.8 * unit(np.ones((1, DIMENSION)))
    elif kind == "clustered":
        faces += unit(np.random.default_rng(1).standard_normal((6, DIMENSION)))[
            random.integers(6, size=count)
        ]
    return unit(faces)


def mates_at(random, protector, faces, threshold):
    """For each face, the probe that has turned as far from it as the threshold allows."""
    away = random.standard_normal(faces.shape)
    away = unit(away - faces * (away * faces).sum(axis=1, keepdims=True))
    references, low, high = (
        unpack(protector.protect(faces)),
        np.zeros((len(faces), 1)),
        np.full((len(faces), 1), 2.0),
    )
    for _ in range(11):
        angle = (low + high) / 2
        distances = (
            unpack(protector.protect(faces * np.cos(angle) + away * np.sin(angle))) != references
        ).sum(axis=1)
        within = distances[:, None] <= threshold
        low, high = np.where(within, angle, low), np.where(within, high, angle)
    return protector.probe(faces * np.cos(low) + away * np.sin(low))


def assert_promise_kept(gallery, stored, probes, threshold):
    distances = (unpack(stored[: len(probes)]) != unpack(probes)).sum(axis=1)
    assert distances.max() == threshold and distances.mean() > threshold - 0.5
    symbols, probe_symbols = unpack(stored), unpack(probes)
    for strategy in ("sieve", "tree", None):
        for recall in (0.9, 0.99):
            results = gallery.identify_many(
                probes, k=50, threshold=threshold, recall=recall, strategy=strategy
            )
            found = sum(
                any(each.subject == str(row) for each in r.candidates) for row, r in enumerate(results)
            )
            # One-sided: a strategy that just kept its promise would fail this once in 10,000.
            assert found >= binom.ppf(1e-4, len(probes), recall), (strategy, recall, found / len(probes))
            if strategy:  # It must also be approximate, or the promise is idle.
                assert {result.strategy for result in results} == {strategy}
                assert strategy == "tree" or np.mean([result.penetration for result in results]) < 0.3
            for row in range(0, len(probes), 10):
                for each in results[row].candidates:
                    assert (
                        each.distance == (symbols[int(each.subject)] != probe_symbols[row]).sum() <= threshold
                    )


def enrolled(client, templates):
    gallery = client.create_gallery("g", templates.format, tree=True)
    gallery.enrol([str(row) for row in range(len(templates))], templates)
    client.compact()
    return gallery


@pytest.mark.parametrize("kind", ["uniform", "off-centre", "clustered"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_promise_holds_for_every_scheme(embedded_client, random, scheme, kind):
    protector = veildex.Protector(None if scheme == "sign" else KEY, dimension=DIMENSION, **SCHEMES[scheme])
    faces, threshold = (
        population(random, kind, MATES + DISTRACTORS),
        protector.threshold(cosine_similarity=0.75),
    )
    stored, probes = protector.protect(faces), mates_at(random, protector, faces[:MATES], threshold)
    gallery = enrolled(embedded_client, stored)
    assert_promise_kept(gallery, stored, veildex.Templates(probes.bits, probes.format), threshold)
    assert (probes.hints is not None) == scheme.startswith(("biohash", "iom-grp"))
    if probes.hints is not None:
        assert_promise_kept(gallery, stored, probes, threshold)


@pytest.mark.parametrize(("bits", "symbol_bits"), [(100, 1), (600, 3), (800, 8)])
def test_promise_holds_for_external_templates(embedded_client, random, bits, symbol_bits):
    stored = random_templates(random, MATES + DISTRACTORS, external(bits, symbol_bits))
    threshold = stored.format.symbols // 5
    assert_promise_kept(
        enrolled(embedded_client, stored), stored, near(random, stored[:MATES], threshold), threshold
    )


@pytest.mark.parametrize("strategy", ["sieve", "tree"])
def test_search_finds_the_nearest_as_often_as_promised(embedded_client, random, strategy):
    protector = veildex.Protector(KEY, dimension=DIMENSION, bits=512)
    faces = population(random, "uniform", 30_000)
    gallery = enrolled(embedded_client, protector.protect(faces))
    probes = mates_at(random, protector, faces[:500], 140)
    exact, quick = (
        gallery.search_many(probes, k=1, **how) for how in ({}, {"recall": 0.9, "strategy": strategy})
    )
    assert sum(a.candidates == b.candidates for a, b in zip(exact, quick, strict=True)) >= binom.ppf(
        1e-4, 500, 0.9
    )
    assert np.mean([result.penetration for result in quick]) < 0.5


def test_hints_cut_the_work(embedded_client, random):
    protector = veildex.Protector(KEY, dimension=DIMENSION, bits=512)
    faces = population(random, "uniform", 30_000)
    gallery, probes = enrolled(embedded_client, protector.protect(faces)), protector.probe(faces[:50])
    exact, plain, hinted = (
        np.mean([result.bits_read for result in gallery.identify_many(each, threshold=150, recall=recall)])
        for each, recall in [(probes, None), (protector.protect(faces[:50]), 0.9), (probes, 0.9)]
    )
    assert hinted < plain / 2 < exact / 2 < 0.25
