"""Each strategy saves the work that it is there to save, is named only if it ran, and shows no hidden row."""

import numpy as np
import pytest

import veildex
from search.parts import DIMENSION, KEY, block_of, collection_of, population
from support import external, listed, random_templates
from veildex_server.engine.comparing import most_frequent
from veildex_server.index.planner import Question
from veildex_server.index.searcher import Searcher
from veildex_server.storage.rows import to_words

FORCED = {
    "exact": {},
    "sieve": {"recall": 0.99, "strategy": "sieve"},
    "tree": {"recall": 0.99, "strategy": "tree"},
    "bins": {"strategy": "bins"},
}


def enrolled(client, templates):
    gallery = client.create_gallery("g", templates.format, tree=True)
    gallery.enrol([str(row) for row in range(len(templates))], templates)
    client.compact()
    return gallery


@pytest.mark.parametrize("symbol_bits", [1, 4])
def test_exact_reads_only_part_of_the_planes(embedded_client, random, symbol_bits):
    stored = random_templates(random, 20_000, external(512, symbol_bits))
    gallery, threshold = enrolled(embedded_client, stored), stored.format.symbols // 8
    results = gallery.identify_many(stored[:16], threshold=threshold)
    results.append(gallery.identify(stored[0], threshold=threshold))
    assert max(result.bits_read for result in results) < 0.35


def test_a_search_with_no_threshold_tightens_its_radius(embedded_client, random):
    stored = random_templates(random, 20_000, external(512))
    results = enrolled(embedded_client, stored).search_many(stored[:50], k=1)
    assert np.mean([result.bits_read for result in results]) < 0.5


def test_the_planner_takes_the_cheapest_strategy(embedded_client, random):
    stored = random_templates(random, 200_000, external(512))
    gallery = enrolled(embedded_client, stored)
    for threshold, strategy, bits_read_max in [(10, "tree", 0.001), (100, "sieve", 0.15)]:
        result = gallery.identify(stored[7], threshold=threshold, recall=0.9)
        assert (result.match.subject, result.strategy) == ("7", strategy)
        assert result.bits_read < bits_read_max


def test_hints_lead_the_trees_to_few_rows(embedded_client, random):
    protector = veildex.Protector(KEY, dimension=DIMENSION, bits=512)
    faces = population(random, "uniform", 30_000)
    gallery = enrolled(embedded_client, protector.protect(faces))
    results = gallery.identify_many(protector.probe(faces[:50]), threshold=100, recall=0.9, strategy="tree")
    assert {result.strategy for result in results} == {"tree"}
    assert np.mean([result.penetration for result in results]) < 0.02


@pytest.mark.parametrize("strategy", ["sieve", "tree"])
def test_a_tail_is_searched_exactly_whatever_is_forced(embedded_client, random, strategy):
    stored = random_templates(random, 50, external())
    gallery = embedded_client.create_gallery("g", stored.format, tree=True, threshold=10)
    gallery.enrol([str(row) for row in range(50)], stored)
    result = gallery.identify(stored[0], **FORCED[strategy])
    assert (result.strategy, result.compared) == ("exact", 50)


def test_a_block_too_small_for_trees_is_not_said_to_use_them(embedded_client, random):
    stored = random_templates(random, 900, external())
    result = enrolled(embedded_client, stored).identify(stored[0], threshold=10, **FORCED["tree"])
    assert (result.match.subject, result.strategy) == ("0", "sieve")


def test_trees_that_give_way_are_not_named_even_in_one_batch(embedded_client, random):
    """With no threshold, it turns out only in the kernel whether a probe's radius is small enough."""
    stored = random_templates(random, 40_000, external(512))
    gallery = enrolled(embedded_client, stored)
    probes = veildex.Templates.concatenate([stored[0], random_templates(random, 1, stored.format)])
    mated, stranger = gallery.search_many(probes, k=1, recall=0.9, strategy="tree")
    assert (mated.strategy, listed(mated)[0][0]) == ("tree", "0")
    assert mated.bits_read < 0.3
    assert (stranger.strategy, stranger.penetration) == ("exact", 1)
    assert listed(stranger) == listed(gallery.search(probes[1], k=1))


def test_an_exact_batch_of_wide_symbols_shares_ranges_that_fit_the_cache(tmp_path, random):
    stored = random_templates(random, 40_000, external(512, 2))  # 2.6 MB of planes, in one stripe
    block, ranges = block_of(tmp_path, stored), []
    for count in (1, 16):
        collection = collection_of(stored.format, block)
        Searcher(1).search(collection, Question(1), 100, to_words(stored.bits[:count]), None)
        (plan,) = collection.memo.values()
        ranges.append(plan.record["range_count"][0])
    assert ranges == [1, 5]


@pytest.mark.parametrize("strategy", FORCED)
@pytest.mark.parametrize("hiding", ["deleted", "suspended", "in another group", "all three"])
def test_hidden_subjects_are_never_found(embedded_client, random, strategy, hiding):
    """Copies of one face lie in a block and in the tail. The hidden ones sort first, so they would win."""
    stored = random_templates(random, 5000, external(512))
    face, gallery = stored[0], embedded_client.create_gallery("g", stored.format, tree=True, threshold=20)
    gallery.enrol([f"s{row}" for row in range(1, 5000)], stored[1:], groups=["staff"])
    ways = ["deleted", "suspended", "in another group"] if hiding == "all three" else [hiding]

    def enrol_copies(where):
        gallery.enrol(f"visible {where}", face, groups=["staff"])
        for way in ways:
            gallery.enrol(f"{way} {where}", face, groups=["guests" if way == "in another group" else "staff"])

    enrol_copies("block")
    embedded_client.compact()
    enrol_copies("tail")
    options = FORCED[strategy] | ({"groups": ["staff"]} if "in another group" in ways else {})
    gallery.identify(face, **options)  # What this caches must not outlive the changes.
    for where in ("block", "tail"):
        if "suspended" in ways:
            gallery.suspend(f"suspended {where}")
        if "deleted" in ways:
            gallery.delete(f"deleted {where}")
    for result in (
        gallery.identify(face, k=2, **options),
        *gallery.identify_many(face[[0] * 8], k=2, **options),
    ):
        assert [each.subject for each in result.candidates] == ["visible block", "visible tail"]
        assert (result.strategy, result.truncated) == (strategy, False)


@pytest.mark.parametrize("bits", [32, 63, 64, 65, 200, 1000])
def test_a_rows_bin_is_its_most_frequent_window(random, bits):
    rows = random.random((40, bits)) < random.random((40, 1))
    words = to_words(np.packbits(rows, axis=1))
    for width in (1, 2, 3, 4, 5, 6, 11):
        windows = np.lib.stride_tricks.sliding_window_view(rows, width, axis=1) @ (
            1 << np.arange(width)[::-1]
        )
        assert most_frequent(words, bits, width).tolist() == [np.bincount(each).argmax() for each in windows]
