"""The two searches that follow one probe's own path: through the bins, and through a block's trees."""

from typing import Any

import numpy as np

from veildex_server.kernels import forest
from veildex_server.kernels.counting import SURVIVORS, SURVIVORS_MAX
from veildex_server.kernels.jit import Bytes, Ints, inner, signed, step
from veildex_server.kernels.machine import array_at, popcount
from veildex_server.kernels.nearest import COMPARED, HITS, IN_TREES, ProbeSearch, compare_rows, is_hidden
from veildex_server.kernels.patterns import visiting_order
from veildex_server.kernels.records import BinsRecord, SegmentRecord
from veildex_server.kernels.scan import scan

_ROWS_FOR_A_LEAF = 64  # Trees that need more leaves than the block's rows over this give way to a scan.
_LEAVES_MIN = 8192


@inner
def _count_visible(segment: SegmentRecord, first: int, end: int) -> int:
    visible = end - first
    if segment.hidden and visible:
        hidden = array_at(segment.hidden, (segment.row_count + 63) >> 6, np.int64)
        for word in range(first >> 6, (end + 63) >> 6):
            lanes = hidden[word] & -1 << max(first - 64 * word, 0)
            visible -= popcount(np.uint64(lanes << max(64 * word + 64 - end, 0)))
    return visible


@inner
def _rows_of_bin(bins: BinsRecord, pattern: int) -> tuple[int, int]:
    """In a block: the bin's first row and its end."""
    patterns = array_at(bins.patterns, bins.bin_count, np.uint32)
    starts = array_at(bins.starts, bins.bin_count + 1, np.uint32)
    low, high = 0, bins.bin_count - 1
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if patterns[middle] < pattern else (low, middle)
    return signed(starts[low]), signed(starts[low + 1] if patterns[low] == pattern else starts[low])


@inner
def _compare_bin_of_tail(search: ProbeSearch, index: int, pattern: int, scratch: Ints) -> int:
    """Returns how many rows that was."""
    segment, compared = search.segments[index], 0
    for row, row_pattern in enumerate(array_at(segment.bins.patterns, segment.row_count, np.uint32)):
        if row_pattern == pattern and not is_hidden(segment, row):
            scratch[SURVIVORS] = row
            compare_rows(search, index, scratch[SURVIVORS : SURVIVORS + 1])
            compared += 1
    return compared


@step
def walk_bins(search: ProbeSearch, picks: Any, scratch: Ints) -> None:
    """Visit each bin in every segment before deciding whether to go on."""
    plan, rows_in_bins = search.plan, 0
    for pattern in visiting_order(search.probe, plan.bits, plan.pattern_bits)[: plan.max_bins]:
        for index in range(len(search.segments)):
            segment = search.segments[index]
            if segment.planes.address:
                first, end = _rows_of_bin(segment.bins, pattern)
                scan(search, index, first, end, picks, scratch)
                rows_in_bins += _count_visible(segment, first, end)
            else:
                rows_in_bins += _compare_bin_of_tail(search, index, pattern, scratch)
        if plan.stop_at_match and search.tally[HITS]:
            break
    search.tally[COMPARED] = rows_in_bins  # The paper's workload, though the planes spare most of these.


@step
def _visit_leaves(search: ProbeSearch, index: int, radius: int, hints: Bytes, scratch: Ints) -> bool:
    """Those that hold a mate within `radius`, as surely as promised. False if they are too many."""
    plan, segment = search.plan, search.segments[index]
    symbols = array_at(segment.forest.symbols, (segment.forest.trees, segment.forest.depth), np.uint32)
    budget = max(segment.row_count // _ROWS_FOR_A_LEAF, _LEAVES_MIN)
    if len(hints):
        band_flips = array_at(plan.band_flips, (len(hints) + 1, plan.band_count), np.float64)
        flips = band_flips[min(round(radius * segment.forest.stretch), len(hints))]
        leaves = forest.likely_leaves(
            search.probe, hints, flips, symbols, plan.symbol_bits, plan.miss, budget
        )
    else:
        leaves = forest.nearby_leaves(search.probe, radius, symbols, plan.symbol_bits, plan.miss, budget)
    if len(leaves):
        forest.visit(search, index, leaves, scratch[SURVIVORS : SURVIVORS + SURVIVORS_MAX])
    return len(leaves) > 0


@step
def walk_trees(search: ProbeSearch, index: int, hints: Bytes, picks: Any, scratch: Ints) -> None:
    """Search a block by its trees, or scan it if they cannot keep the promise cheaply."""
    row_count = search.segments[index].row_count
    if search.plan.radius * search.plan.symbol_bits == search.plan.bits:
        # With no threshold, a cheap pass at a small radius finds a real one first.
        _visit_leaves(search, index, search.radius[0] // 8, hints, scratch)
    if _visit_leaves(search, index, search.radius[0], hints, scratch):
        search.tally[IN_TREES] += row_count
    else:
        scan(search, index, signed(0), row_count, picks, scratch)
