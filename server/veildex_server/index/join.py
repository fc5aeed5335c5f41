"""Find every pair within a radius between arrays of templates in memory, by the scan that searches blocks.

There are no subjects here, and no limit on how many rows a probe may match. `rounds` finds most of the
pairs without looking at all.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from veildex_server.index import filters
from veildex_server.index.planner import ranges_of
from veildex_server.index.recall import ErrorModel, promised
from veildex_server.kernels import planes
from veildex_server.kernels import search as kernels
from veildex_server.kernels.counting import new_scratch
from veildex_server.kernels.jit import Ints, Words
from veildex_server.kernels.machine import VECTOR_BYTES, aligned_zeros
from veildex_server.kernels.records import PLAN, SEGMENT, PlanRecord, SegmentRecord, address_of
from veildex_server.storage import blocks

_BATCH_PROBES = 1024
_HITS_ROOM = 64  # for each probe of a batch; one that has more is run again alone


class Criteria(NamedTuple):
    """What makes two templates a pair."""

    bits: int
    symbol_bits: int
    radius: int  # the largest distance
    recall: float  # the chance of finding a pair that is right at the radius; 1 finds all


class RowPairs(NamedTuple):
    """Columns of equal length."""

    probes: Ints
    rows: Ints
    distances: Ints


def _aligned(words: Words) -> Words:
    if words.ctypes.data % VECTOR_BYTES == 0:
        return words
    copy = aligned_zeros(words.size, np.uint64).reshape(words.shape)
    copy[:] = words
    return copy


def _planes_of(rows: Words, bits: int) -> Words:
    def pieces(count: int) -> Iterator[Words]:
        return (rows[first : first + count] for first in range(0, len(rows), count))

    return _aligned(np.concatenate(list(blocks.stripes(pieces, len(rows), bits))))


def _filters_for(rows: Words, criteria: Criteria) -> filters.Filters:
    bits, symbol_bits, radius, recall = criteria
    need = filters.Need(
        model=ErrorModel(bits // symbol_bits),
        symbol_bits=symbol_bits,
        spread=filters.Spread.of(rows, bits, symbol_bits),
        radius=radius,
        recall=promised(recall),
        batched=True,
    )
    return filters.choose(need, radius)


def pair_ns(rows: Words, criteria: Criteria) -> float:
    """What a `Join` of such rows costs for each probe and row."""
    return float(_filters_for(rows, criteria).row_ns[criteria.radius])


class Join:
    """One or more templates, sliced into planes once, for any number of probes. One thread may use it."""

    def __init__(self, rows: Words, criteria: Criteria) -> None:
        self._criteria, bits = criteria, criteria.bits
        self._rows, self._planes = _aligned(rows), _planes_of(rows, bits)
        segment = SegmentRecord(
            row_count=len(rows),
            rows=address_of(self._rows),
            planes=planes.record(self._planes, len(rows), bits),
        )
        self._segments = np.array([segment], SEGMENT)
        self._filters = _filters_for(rows, criteria)
        self._ranges = ranges_of(0, len(rows), bits, not self._filters.sieve_width)
        self._bell, self._scratch = np.zeros(1, np.int64), new_scratch()

    def pairs(self, probes: Words, first_row: int = 0) -> Iterator[RowPairs]:
        """The pairs of a probe and a row from `first_row` on, some at a time and in no order."""
        probes, ranges = _aligned(probes), self._ranges[self._ranges["end"] > first_row]
        ranges["first"] = np.maximum(ranges["first"], first_row)
        for first in range(0, len(probes), _BATCH_PROBES):
            counts, hits = self._scan(probes[first : first + _BATCH_PROBES], ranges, _HITS_ROOM)
            yield RowPairs(first + hits[:, 0], hits[:, 1], hits[:, 2])
            for number in first + np.flatnonzero(counts > _HITS_ROOM):
                _, hits = self._scan(probes[number : number + 1], ranges, int(counts[number - first]))
                yield RowPairs(number + hits[:, 0], hits[:, 1], hits[:, 2])

    def _scan(self, probes: Words, ranges: NDArray[Any], room: int) -> tuple[Ints, Ints]:
        record = PlanRecord(
            bits=self._criteria.bits,
            symbol_bits=self._criteria.symbol_bits,
            radius=self._criteria.radius,
            keep=room,
            by_subject=False,
            batched=True,
            filters=address_of(self._filters.table),
            sieve_width=self._filters.sieve_width,
            segments=address_of(self._segments),
            segment_count=1,
            ranges=address_of(ranges),
            range_count=len(ranges),
        )
        plan, no_hints = np.array([record], PLAN), np.empty((len(probes), 0), np.uint8)
        workspace = kernels.begin(plan, probes, no_hints, threads=1)
        kernels.work(plan, probes, no_hints, workspace, self._bell, self._scratch, thread=0)
        return kernels.rows_within(plan, probes, workspace)
