"""A forest of tries over disjoint symbols, searched most likely leaf first.

Tree t splits on the symbols `tree_symbols[t]`, and a row's leaf is those symbols end to end. The
rows of leaf i are `leaves[t, nodes[t, i] : nodes[t, i + 1]]`.
"""

import heapq
from typing import Any

import numba
import numpy as np

from veildex_server.kernels.jit import INT, Bytes, Codes, Ints, Words, inner, kernel, reads, signed
from veildex_server.kernels.job import Probe, compare_rows, is_hidden, prefetch_row
from veildex_server.kernels.machine import array_at, lowest_bit, prefetch
from veildex_server.kernels.rows import ROWS, bit_of

BATCH_ROWS = 24


@inner
def _leaf_of(row: Words, symbols: Codes, symbol_bits: int) -> int:
    leaf = 0
    for symbol in symbols:
        for bit in range(symbol_bits):
            leaf = leaf << 1 | bit_of(row, symbol * symbol_bits + bit)
    return leaf


@kernel(ROWS, reads(np.uint32, 2), INT)
def leaves_of(rows: Words, tree_symbols: Codes, symbol_bits: int) -> Codes:
    """Each row's leaf in each tree, of shape (trees, rows)."""
    found = np.empty((len(tree_symbols), len(rows)), np.uint32)
    for row in range(len(rows)):
        for tree in range(len(tree_symbols)):
            found[tree, row] = _leaf_of(rows[row], tree_symbols[tree], symbol_bits)
    return found


@kernel(reads(np.uint64), reads(np.uint8), reads(np.float64), reads(np.uint32, 2), INT, numba.float64, INT)
def likely_leaves(
    probe: Words, hints: Bytes, flips: Any, tree_symbols: Codes, symbol_bits: int, miss: float, budget: int
) -> Ints:
    """Leaves that hold a mate but for the chance `miss`, as tree << 32 | leaf; none if over `budget`.

    A mate differs in symbol s with the chance `flips[hints[s]]`, or `flips[0]` without hints. Which other
    value it takes is unknown, so all are visited. Each heap entry is a set of symbols that differ.
    """
    trees, depth = tree_symbols.shape
    others = (1 << symbol_bits) - 1
    odds, shifts = np.empty((trees, depth)), np.empty((trees, depth), np.int64)
    homes, missed = np.empty(trees, np.int64), np.ones(trees)
    heap = [(0.0, 0)][:0]  # minus the chance for each leaf, and tree << 32 | set
    for tree in range(trees):
        chance = 1.0
        for level in range(depth):  # Sort by falling odds, so that a set's children are less likely.
            flip = flips[hints[tree_symbols[tree, level]] if len(hints) else 0]
            chance *= 1 - flip
            at, ratio = level, flip / (1 - flip) / others
            while at and odds[tree, at - 1] < ratio:
                odds[tree, at], shifts[tree, at] = odds[tree, at - 1], shifts[tree, at - 1]
                at -= 1
            odds[tree, at], shifts[tree, at] = ratio, (depth - 1 - level) * symbol_bits
        homes[tree] = tree << 32 | _leaf_of(probe, tree_symbols[tree], symbol_bits)
        heapq.heappush(heap, (-chance, tree << 32))

    found, count, left = np.empty(budget, np.int64), 0, 1.0
    while left > miss and heap:
        minus_chance, entry = heapq.heappop(heap)
        tree, differing, first, last = entry >> 32, entry & 0xFFFFFFFF, count, -1
        if count == budget:
            return found[:0]
        found[count] = homes[tree]
        count += 1
        while differing:
            last = lowest_bit(differing)
            differing &= differing - 1
            made = count - first
            if first + made * others > budget:
                return found[:0]
            for value in range(others, 0, -1):
                for at in range(first, first + made):
                    found[at + (value - 1) * made] = found[at] ^ value << shifts[tree, last]
            count = first + made * others
        still_missed = max(missed[tree] + minus_chance * (count - first), 0.0)
        left *= still_missed / missed[tree]
        missed[tree] = still_missed
        if last + 1 < depth:  # The set with the next symbol too, and with it in place of the last.
            minus_chance, entry = minus_chance * odds[tree, last + 1], entry | 1 << last + 1
            heapq.heappush(heap, (minus_chance, entry))
            if last >= 0:
                heapq.heappush(heap, (minus_chance / odds[tree, last], entry ^ 1 << last))
    return found[:count]


@inner
def visit(probe: Probe, index: int, chosen: Ints, batch: Ints) -> None:
    """Compare the rows of the chosen leaves. Nodes, leaves and rows are each fetched well before use."""
    segment = probe.segments[index]
    node_count = (1 << segment.tree_depth * probe.settings.symbol_bits) + 1
    nodes = array_at(segment.nodes, (segment.trees, node_count), np.uint32)
    leaves = array_at(segment.leaves, (segment.trees, segment.count), np.uint32)
    held = 0
    for at in range(-16, len(chosen)):
        far, near = chosen[min(at + 16, len(chosen) - 1)], chosen[min(max(at + 8, 0), len(chosen) - 1)]
        prefetch(segment.nodes + 4 * ((far >> 32) * node_count + (far & 0xFFFFFFFF)))
        members = segment.leaves + 4 * ((near >> 32) * segment.count + nodes[near >> 32, near & 0xFFFFFFFF])
        prefetch(members)
        prefetch(members + 64)
        if at < 0:
            continue
        tree, leaf = chosen[at] >> 32, chosen[at] & 0xFFFFFFFF
        for member in leaves[tree, nodes[tree, leaf] : nodes[tree, leaf + 1]]:
            row = min(signed(member), segment.count - 1)
            if is_hidden(segment, row):
                continue
            prefetch_row(segment, row, len(probe.words))
            batch[held] = row
            held += 1
            if held == 2 * BATCH_ROWS:
                compare_rows(probe, index, batch[:BATCH_ROWS])
                for slot in range(BATCH_ROWS):
                    batch[slot] = batch[BATCH_ROWS + slot]
                held = BATCH_ROWS
    compare_rows(probe, index, batch[:held])
