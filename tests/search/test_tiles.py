"""A large batch is sieved in tiles, and gets what each of its probes would get from the same sieve alone."""

from dataclasses import replace

import numpy as np
import pytest

from search.parts import block_of, collection_of, guarded
from support import external, near, random_templates
from veildex_server.index import planner
from veildex_server.index.searcher import Searcher
from veildex_server.storage.rows import to_words


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("bits", "count"), [(333, 513), (512, 2049), (2048, 5000), (200, 70_000)])
def test_tiles_pass_the_rows_that_a_scan_passes(tmp_path, random, monkeypatch, bits, count, threads):
    stored, threshold = random_templates(random, count, external(bits)), bits // 10
    rows = np.append(random.integers(count, size=200), [0, 1, 511, 512, count - 2, count - 1])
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
    monkeypatch.setattr(planner.tiles, "ALLOWED_MAX", -1)
    assert is_tiled and search() == (False, in_tiles)
    searcher.close()
    found = [(row, answer.hits) for row, answer in zip(rows, in_tiles, strict=True) if answer.hits]
    assert len(found) > 0.8 * (len(rows) - 20)
    for row, hits in found:
        assert [hit[:2] for hit in hits] == [(threshold, str(row + 1))] and row not in dead
