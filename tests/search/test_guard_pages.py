"""Vector loads escape Numba's bounds checks, so here a stray one hits a page that cannot be read."""

from dataclasses import replace

import numpy as np
import pytest

from search.parts import block_of, collection_of, guarded
from support import external, random_templates
from veildex_server.index.planner import Question
from veildex_server.index.searcher import Searcher
from veildex_server.storage.rows import to_words


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(
    ("bits", "symbol_bits", "count"), [(33, 1, 513), (512, 1, 1536), (222, 6, 1025), (64, 1, 66000)]
)
def test_kernels_read_only_their_arrays(tmp_path, random, bits, symbol_bits, count, at_end):
    format = external(bits, symbol_bits)
    templates = random_templates(random, count, format)
    words, plain = to_words(templates.bits), block_of(tmp_path, templates).killing(np.array([0, count - 1]))
    fenced = replace(
        plain,
        rows=replace(plain.rows, source=guarded(plain.rows.source, at_end)),
        block=plain.block._replace(planes=guarded(plain.block.planes, at_end)),
        dead=guarded(plain.dead, at_end),
        memo={},
    )
    searcher = Searcher(1)
    for question in (
        Question(5),
        Question(5, 0.9, "sieve"),
        Question(5, 0.9, "tree"),
        Question(5, strategy="bins", pattern_bits=2, max_bins=4),
    ):
        for probes in (words[99:100], words[:9]):
            for threshold in (None, format.symbols // 3):
                a, b = (
                    searcher.search(collection_of(format, each), question, threshold, probes, None)
                    for each in (plain, fenced)
                )
                assert a == b
                assert any(answer.hits for answer in a)
