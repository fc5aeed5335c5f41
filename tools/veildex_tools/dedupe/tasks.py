"""A task: the pairs of templates within a radius, between two chunks or inside one.

This is all that a worker runs. It sees templates and where each subject's rows start, and no ids.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from veildex.templates import TemplateFormat
from veildex_server.index.planner import Question, plan
from veildex_server.index.searcher import Searcher
from veildex_server.kernels import job
from veildex_server.kernels.jit import Ints, Words
from veildex_server.kernels.machine import VECTOR_BYTES
from veildex_server.kernels.rows import distances
from veildex_server.storage import blocks
from veildex_server.storage.rows import Rows
from veildex_server.storage.segment import Block, Segment
from veildex_server.storage.state import Collection
from veildex_server.storage.texts import Texts

MATCH = np.dtype([("a", "<u4"), ("b", "<u4"), ("distance", "<u2")])  # a row of each chunk
Matches = NDArray[Any]

_KEEP = 64  # A probe whose list fills is compared row by row, which is several times slower.
_BATCH_PROBES = 1024
_ROW_BY_ROW_MAX = 64
_SEARCHER = Searcher(threads=1)  # It runs on its caller's thread, and any number may call it.


@dataclass(frozen=True, eq=False, repr=False)  # Dask logs the arguments of a task that fails.
class Chunk:
    """The templates of some subjects, each subject's together."""

    words: Words
    starts: Ints  # of each subject's rows, and then the row count

    def __sizeof__(self) -> int:
        return self.words.nbytes + self.starts.nbytes


class Criteria(NamedTuple):
    bits: int
    symbol_bits: int
    radius: int
    recall: float


def _matches(a: Any, b: Any, apart: Any) -> Matches:
    found = np.empty(len(apart), MATCH)
    found["a"], found["b"], found["distance"] = a, b, apart
    return found


def _aligned(words: Words) -> Words:
    """On a cache line, so that no vector straddles two."""
    if words.ctypes.data % VECTOR_BYTES == 0:
        return words
    memory = np.empty(words.size + VECTOR_BYTES // 8, np.uint64)
    copy = memory[-memory.ctypes.data % VECTOR_BYTES // 8 :][: words.size].reshape(words.shape)
    copy[:] = words
    return copy


@lru_cache(4)
def _numerals(digits: int) -> Texts:
    return Texts.of([str(number) for number in range(1 << digits)])


@lru_cache(_ROW_BY_ROW_MAX)
def _triangle(count: int) -> tuple[Ints, ...]:
    return np.triu_indices(count, 1)


class _Join:
    """A chunk as a block in memory, in which each row stands as a subject of its own."""

    def __init__(self, chunk: Chunk, criteria: Criteria) -> None:
        self._words = words = _aligned(chunk.words)
        self._starts, self._criteria, count = chunk.starts, criteria, len(words)
        stripes = blocks.stripes(
            lambda rows: (words[at : at + rows] for at in range(0, count, rows)), count, criteria.bits
        )
        numbers, unused = np.arange(count), np.zeros(1, np.uint32)
        subjects = _numerals(count.bit_length()).take(numbers)
        rows = Rows(words, None, numbers, subjects, *[Texts.blank(count)] * 3)
        block = Block(0, _aligned(np.concatenate(list(stripes))), unused, None, None)
        format = TemplateFormat.external("", bits=criteria.bits, symbol_bits=criteria.symbol_bits)
        collection = Collection(format, None, None, (Segment(0, 0, rows, unused, unused, block),))
        self._plan = plan(collection, Question(_KEEP, criteria.recall), criteria.radius, False, True)

    def across(self, probes: Words, first_probe: int, first: int) -> Iterator[Matches]:
        """The matches of probes, numbered from `first_probe`, among the rows from `first` on."""
        ranges = np.maximum(self._plan.ranges, [0, first, 0])
        within = self._plan._replace(ranges=ranges[ranges[:, 1] < ranges[:, 2]])
        for at in range(0, len(probes), _BATCH_PROBES):
            batch = probes[at : at + _BATCH_PROBES]
            (tallies,) = _SEARCHER.run(within, batch, np.empty((len(batch), 0), np.uint8))[1]
            counts = tallies[:, job.FOUND]
            listed = np.flatnonzero((counts > 0) & (counts < _KEEP))
            keys = tallies[listed, job.KEYS : job.KEYS + _KEEP][np.arange(_KEEP) < counts[listed, None]]
            apart, _, rows = job.unpack.py_func(keys)  # type: ignore[attr-defined]
            yield _matches(first_probe + at + listed.repeat(counts[listed]), rows, apart)
            for full in np.flatnonzero(counts == _KEEP):
                apart = distances(self._words[first:], batch[full : full + 1], self._criteria.symbol_bits)
                rows = np.flatnonzero(apart <= self._criteria.radius)
                yield _matches(first_probe + at + full, first + rows, apart[rows])

    def _row_by_row(self, first: int, end: int) -> Matches:
        words, (a, b) = self._words[first:end], _triangle(end - first)
        apart = distances(words.take(a, axis=0), words.take(b, axis=0), self._criteria.symbol_bits)
        near = np.flatnonzero(apart <= self._criteria.radius)
        a, b = first + a[near], first + b[near]
        different = self._starts.searchsorted(a, "right") != self._starts.searchsorted(b, "right")
        return _matches(a[different], b[different], apart[near[different]])

    def inside(self) -> Iterator[Matches]:
        """The matches between the chunk's subjects: a few at a time, with each other and with all later."""
        starts, low = self._starts, 0
        while low < len(starts) - 1:
            high = max(int(starts.searchsorted(starts[low] + _ROW_BY_ROW_MAX, "right")) - 1, low + 1)
            first, end = int(starts[low]), int(starts[high])
            if high - low > 1:
                yield self._row_by_row(first, end)
            yield from self.across(self._words[first:end], first, end)
            low = high


def compare(a: Chunk, b: Chunk | None, criteria: Criteria) -> bytes:
    """The matches between `a` and `b`, or with no `b` between the subjects of `a`, as packed `MATCH`es."""
    join = _Join(b or a, criteria)
    found = join.across(_aligned(a.words), 0, 0) if b else join.inside()
    return b"".join(matches.tobytes() for matches in found)
