"""Mates planted right at the threshold are found as often as `recall` promises."""

import numpy as np
import pytest
from scipy.stats import binom

import veildex
from search.parts import DIMENSION, KEY, mates_at, population
from support import external, near, pack, random_templates, unpack

MATES, DISTRACTORS = 1500, 3000
SCHEMES = {
    "biohash-512": {"bits": 512},
    "biohash-2048": {},
    "iom-grp": {"scheme": "iom-grp", "m": 256},
    "iom-urp": {"scheme": "iom-urp", "m": 128, "k": 32},
    "sign": {"scheme": "sign"},
}


def assert_promise_kept(gallery, stored, probes, threshold, *, trees_may_give_way=False):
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
            # It must also be approximate, or the promise is idle.
            if strategy == "sieve" or (strategy == "tree" and not trees_may_give_way):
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
    # Without hints, so many errors could spoil every tree.
    unhinted = veildex.Templates(probes.bits, probes.format)
    assert_promise_kept(gallery, stored, unhinted, threshold, trees_may_give_way=True)
    assert (probes.hints is not None) == scheme.startswith(("biohash", "iom-grp"))
    if probes.hints is not None:
        assert_promise_kept(gallery, stored, probes, threshold)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_promise_holds_without_hints_where_the_trees_can_keep_it(embedded_client, random, scheme):
    protector = veildex.Protector(None if scheme == "sign" else KEY, dimension=DIMENSION, **SCHEMES[scheme])
    faces, threshold = population(random, "off-centre", MATES + DISTRACTORS), 14
    stored, probes = protector.protect(faces), mates_at(random, protector, faces[:MATES], threshold)
    unhinted = veildex.Templates(probes.bits, probes.format)
    assert_promise_kept(enrolled(embedded_client, stored), stored, unhinted, threshold)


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


@pytest.mark.parametrize("count", [1, 400], ids=["alone", "in tiles"])
def test_the_screen_stops_only_a_row_whose_start_is_far(embedded_client, random, count):
    """Errors all in the first 512 bits cannot come from a random key, so only hints allow the screen."""
    protector = veildex.Protector(KEY, dimension=DIMENSION)
    faces = population(random, "uniform", 10_000)
    probe, stored = protector.probe(faces[0]), unpack(protector.protect(faces))
    unreliable = np.flatnonzero(probe.hints[0] >= 6)  # The sieve reads none of them.
    stored[1], stored[2] = stored[0], stored[0]
    stored[1, unreliable[:300]] ^= 1
    stored[2, unreliable[-300:]] ^= 1
    gallery = embedded_client.create_gallery("g", protector.format, threshold=500)
    gallery.enrol([str(row) for row in range(len(faces))], pack(stored, protector.format))
    embedded_client.compact()

    def found(probe):
        results = gallery.identify_many(probe[[0] * count], recall=0.9999, strategy="sieve")
        return {candidate.subject for candidate in results[-1].candidates}

    assert found(probe) == {"0", "2"}
    assert found(veildex.Templates(probe.bits, probe.format)) == {"0", "1", "2"}
