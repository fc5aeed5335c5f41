"""The trees keep the promise of recall in each block, and not only on average over all possible trees."""

import numpy as np
import pytest
from scipy.stats import binom

import veildex
from search.parts import DIMENSION, KEY, block_of, collection_of, mates_at, population
from support import external, pack, random_templates, unpack
from veildex_server.index.planner import Question
from veildex_server.index.searcher import Searcher
from veildex_server.storage.rows import to_words

MATES = 1500

# The symbols in which a mate differs, given the block's trees.
ERRORS = {
    "in the first 128": lambda random, trees, count: random.permutation(128)[:count],
    "always the same": lambda random, trees, count: np.arange(count),
    "one in each tree": lambda random, trees, count: trees.T.ravel()[:count],
    "two in each tree": lambda random, trees, count: trees[:, :2].ravel()[:count],
    "three in each tree": lambda random, trees, count: trees[:, :3].ravel()[:count],
    "filling the first trees": lambda random, trees, count: trees.ravel()[:count],
}


def assert_promise_kept(block, probes, threshold):
    collection, words = collection_of(probes.format, block), to_words(probes.bits)
    for recall in (0.9, 0.99):
        answers = Searcher(1).search(collection, Question(5, recall, "tree"), threshold, words, probes.hints)
        found = sum(any(hit.enrolment == row for hit in each.hits) for row, each in enumerate(answers, 1))
        assert found >= binom.ppf(1e-4, len(probes), recall), (block.number, recall, found / len(probes))
        assert {each.strategy for each in answers} == {"tree"}


@pytest.mark.parametrize(
    ("bits", "symbol_bits", "threshold", "errors", "builds"),
    [
        (512, 1, 30, "in the first 128", 25),
        *[(*shape, errors, 2) for shape in [(512, 1, 30), (512, 1, 45), (768, 3, 40)] for errors in ERRORS],
    ],
)
def test_promise_holds_wherever_the_errors_fall(
    tmp_path, random, bits, symbol_bits, threshold, errors, builds
):
    stored = random_templates(random, 40_000, external(bits, symbol_bits))
    for number in range(1, builds + 1):
        block, mates = block_of(tmp_path, stored, number), unpack(stored[:MATES]).copy()
        for mate in mates:
            differing = ERRORS[errors](random, block.block.tree.symbols, threshold)
            mate[differing] ^= random.integers(1, 1 << symbol_bits, threshold, np.uint8)
        assert_promise_kept(block, pack(mates, stored.format), threshold)


@pytest.mark.parametrize(
    "scheme", [{"bits": 2048}, {"scheme": "iom-grp", "m": 256}], ids=["biohash", "iom-grp"]
)
def test_promise_holds_with_hints_when_all_mates_move_one_way(tmp_path, random, scheme):
    """As under another camera, so that some symbols err far more often than others."""
    protector = veildex.Protector(KEY, dimension=DIMENSION, **scheme)
    faces, threshold = population(random, "uniform", 4000), protector.threshold(cosine_similarity=0.75)
    probes = mates_at(random, protector, faces[:MATES], threshold, away=random.standard_normal(DIMENSION))
    stored = protector.protect(faces)
    for number in range(1, 13):
        assert_promise_kept(block_of(tmp_path, stored, number), probes, threshold)
