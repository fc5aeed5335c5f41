"""A batch is scanned in tiles, and gets what each of its probes would get from the same filter alone."""

from dataclasses import replace

import numpy as np
import pytest

from search.parts import block_of, collection_of, guarded
from support import brute_force, external, near, pack, random_templates, unpack
from veildex_server.index import planner
from veildex_server.index.searcher import Searcher
from veildex_server.kernels.records import PlanRecord
from veildex_server.storage.rows import to_words


@pytest.fixture(autouse=True)
def small_blocks_are_tiled(monkeypatch):
    monkeypatch.setattr(planner, "_TILED_ROWS_MIN", 1)


@pytest.mark.parametrize("density", [0.03, 0.5, 0.9])
@pytest.mark.parametrize(("bits", "count"), [(33, 513), (100, 70_000), (512, 2049), (2048, 7000)])
def test_an_exact_batch_in_tiles_equals_brute_force(tmp_path, random, bits, count, density):
    symbols = (random.random((count, bits)) < density).astype(np.uint8)
    stored, dead = pack(symbols, external(bits)), random.permutation(count)[: count // 10]
    probes = near(random, stored[[0, count - 1, *dead[:2], *random.integers(count, size=8)]], bits // 8)
    block = block_of(tmp_path, stored)
    block = block.killing(np.flatnonzero(np.isin(block.rows.enrolments, dead + 1)))
    live = np.setdiff1d(np.arange(count), dead)
    subjects, collection = [str(row + 1) for row in live], collection_of(stored.format, block)
    for threads, threshold in (1, None), (2, None), (1, bits // 8), (2, bits // 2), (1, 0):
        searcher, question = Searcher(threads), planner.Question(7)
        assert planner.plan_for(collection, question, threshold, False, len(probes)).record["tiled"]
        answers = searcher.search(collection, question, threshold, to_words(probes.bits), None)
        searcher.close()
        for answer, probe in zip(answers, unpack(probes), strict=True):
            expected = brute_force(subjects, live + 1, symbols[live], probe, 7, threshold)
            assert [(hit.subject, hit.enrolment, hit.distance) for hit in answer.hits] == expected


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("bits", "count"), [(333, 513), (512, 2049), (2048, 5000), (200, 70_000)])
def test_tiles_pass_the_rows_that_a_scan_passes(tmp_path, random, monkeypatch, bits, count, threads):
    stored, threshold = random_templates(random, count, external(bits)), bits // 10
    rows = np.append(random.integers(count, size=350), [0, 1, 511, 512, count - 2, count - 1])
    probes, dead = near(random, stored[rows], threshold), np.unique(rows[:20])
    block = block_of(tmp_path, stored)
    block = block.killing(np.flatnonzero(np.isin(block.rows.enrolments, dead + 1)))
    block = replace(  # A read beyond either end of the planes or of the dead rows ends the process.
        block,
        block=block.block._replace(planes=guarded(block.block.planes, threads == 1)),
        dead=guarded(block.dead, threads == 1),
    )
    question, searcher = planner.Question(5, 0.9, "sieve"), Searcher(threads)

    def search():
        collection = collection_of(stored.format, block)
        is_tiled = planner.plan_for(collection, question, threshold, False, len(probes)).record["tiled"]
        return is_tiled, searcher.search(collection, question, threshold, to_words(probes.bits), None)

    is_tiled, in_tiles = search()
    monkeypatch.setattr(planner, "PlanRecord", lambda **fields: PlanRecord(**fields | {"tiled": False}))
    assert is_tiled and search() == (False, in_tiles)
    searcher.close()
    found = [(row, answer.hits) for row, answer in zip(rows, in_tiles, strict=True) if answer.hits]
    assert len(found) > 0.8 * (len(rows) - 20)
    for row, hits in found:
        assert [hit[:2] for hit in hits] == [(threshold, str(row + 1))] and row not in dead
