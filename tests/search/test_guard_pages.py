"""Vector loads escape Numba's bounds checks, so here a stray one hits a page that cannot be read."""

import ctypes
import mmap
from dataclasses import replace

import numpy as np
import pytest

from support import external, random_templates
from veildex_server.index.planner import Question
from veildex_server.index.searcher import Searcher
from veildex_server.storage import blocks
from veildex_server.storage.rows import Rows, to_words
from veildex_server.storage.state import Collection
from veildex_server.storage.texts import Texts


def guarded(array, at_end):
    """A copy that touches an unreadable page, at its end or at its start."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, mmap.PAGESIZE + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + at_end * (size - array.nbytes)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(
    ("bits", "symbol_bits", "count"), [(33, 1, 513), (512, 1, 1536), (222, 6, 1025), (64, 1, 66000)]
)
def test_kernels_read_only_their_arrays(tmp_path, random, bits, symbol_bits, count, at_end):
    format = external(bits, symbol_bits)
    words = to_words(random_templates(random, count, format).bits)
    subjects, blank = Texts.of([str(row) for row in range(count)]), Texts.blank(count)
    rows = Rows(words, None, np.arange(1, count + 1), subjects, blank, blank, blank)
    plain = blocks.write(tmp_path, 1, [rows], format, 2, True).killing(np.array([0, count - 1]))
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
        Question(5, strategy="bins", pattern_bits=2, max_bins=4),
    ):
        for probes in (words[99:100], words[:9]):
            for threshold in (None, format.symbols // 3):
                a, b = (
                    searcher.search(
                        Collection(format, None, None, (each,)), question, threshold, probes, None
                    )
                    for each in (plain, fenced)
                )
                assert a == b
                assert any(answer.hits for answer in a)
