"""A forest of tries over disjoint symbols, and which of their leaves to visit for a probe.

Tree t splits on the symbols `tree_symbols[t]`, and a row's leaf is those symbols end to end. The
rows of leaf i are `leaves[t, nodes[t, i] : nodes[t, i + 1]]`. A list of leaves has tree << 32 | leaf.

A block's trees are fixed, so the chance in the promise of recall cannot come from them. Without hints it
comes from a draw among the trees, which the probe seeds. With hints it comes from which symbols are
reliable for this probe, and `index.recall.tree_stretch` allows for a block whose trees have unlucky ones.
"""

import heapq
from typing import Any

import numba
import numpy as np

from veildex_server.kernels.jit import INT, Bytes, Codes, Ints, Words, inner, kernel, reads, signed, step
from veildex_server.kernels.machine import array_at, lowest_bit, prefetch
from veildex_server.kernels.nearest import ProbeSearch, compare_rows, is_hidden, prefetch_row
from veildex_server.kernels.rows import TEMPLATES, bit_of, draw

_BATCH_ROWS = 24  # compared at a time, while as many more are on their way from memory
_PROBE, _TREE_SYMBOLS = reads(np.uint64), reads(np.uint32, 2)


@inner
def _leaf_of(row: Words, symbols: Codes, symbol_bits: int) -> int:
    leaf = 0
    for symbol in symbols:
        for bit in range(symbol_bits):
            leaf = leaf << 1 | bit_of(row, symbol * symbol_bits + bit)
    return leaf


@kernel(TEMPLATES, _TREE_SYMBOLS, INT)
def leaves_of(rows: Words, tree_symbols: Codes, symbol_bits: int) -> Codes:
    """Each row's leaf in each tree, of shape (trees, rows)."""
    leaves = np.empty((len(tree_symbols), len(rows)), np.uint32)
    for row in range(len(rows)):
        for tree in range(len(tree_symbols)):
            leaves[tree, row] = _leaf_of(rows[row], tree_symbols[tree], symbol_bits)
    return leaves


@inner
def _trees_to_draw(trees: int, spoiled: int, miss: float) -> int:
    """How many to draw, so that the chance of getting only spoiled ones is at most `miss`."""
    drawn, chance = 0, 1.0
    while chance > miss:
        chance *= (spoiled - drawn) / (trees - drawn)
        drawn += 1
    return drawn


@step
def _cheapest_cover(
    trees: int, depth: int, symbol_bits: int, radius: int, miss: float
) -> tuple[int, int, int]:
    """The errors to tolerate in a tree, the leaves of each tree that this takes, and the trees to draw.

    A mate spoils a tree by having more errors in it than are tolerated. The trees share no symbol, so
    wherever `radius` errors fall, they spoil at most radius // (tolerated + 1).
    """
    best_tolerated, best_leaves, best_drawn = depth, 1 << depth * symbol_bits, 1  # all of one tree
    leaves, farthest_leaves = 0, 1  # within `tolerated` errors of the probe's leaf, and at exactly so many
    for tolerated in range(depth):
        leaves += farthest_leaves
        farthest_leaves = farthest_leaves * (depth - tolerated) * ((1 << symbol_bits) - 1) // (tolerated + 1)
        spoiled = radius // (tolerated + 1)
        if spoiled < trees:
            drawn = _trees_to_draw(trees, spoiled, miss)
            if drawn * leaves < best_drawn * best_leaves:
                best_tolerated, best_leaves, best_drawn = tolerated, leaves, drawn
    return best_tolerated, best_leaves, best_drawn


@step
def _changes(depth: int, symbol_bits: int, tolerated: int, count: int) -> Ints:
    """The `count` masks that change a leaf in at most `tolerated` symbols."""
    masks, errors, listed = np.zeros(count, np.int64), np.zeros(count, np.int64), 1
    for level in range(depth):
        for earlier in range(listed):
            if errors[earlier] < tolerated:
                for value in range(1, 1 << symbol_bits):
                    masks[listed] = masks[earlier] | value << level * symbol_bits
                    errors[listed] = errors[earlier] + 1
                    listed += 1
    return masks


@kernel(_PROBE, INT, _TREE_SYMBOLS, INT, numba.float64, INT)
def nearby_leaves(
    probe: Words, radius: int, tree_symbols: Codes, symbol_bits: int, miss: float, budget: int
) -> Ints:
    """Without hints: leaves that hold a mate but for the chance `miss`, whichever symbols it differs in.

    None, if that takes more than `budget` of them, or more than half as many as a tree has.
    """
    trees, depth = tree_symbols.shape
    tolerated, per_tree, drawn = _cheapest_cover(trees, depth, symbol_bits, radius, miss)
    if drawn * per_tree > min(budget, (1 << depth * symbol_bits) // 2):
        return np.empty(0, np.int64)
    order, chosen = np.empty(trees, np.int64), np.empty(drawn * per_tree, np.int64)
    draw(probe, drawn, order)
    masks = _changes(depth, symbol_bits, tolerated, per_tree)
    for turn in range(drawn):
        home = order[turn] << 32 | _leaf_of(probe, tree_symbols[order[turn]], symbol_bits)
        for index in range(per_tree):
            chosen[turn * per_tree + index] = home ^ masks[index]
    return chosen


@inner
def _rank_levels(symbols: Codes, hints: Bytes, flips: Any, symbol_bits: int, odds: Any, shifts: Ints) -> Any:
    """Sort one tree's symbols, likeliest to differ first. Returns the chance that none differs.

    Each gets the odds of one other value against the probe's, and its shift within a leaf's number.
    """
    chance = 1.0
    for level in range(len(symbols)):
        flip = flips[hints[symbols[level]]]
        chance *= 1 - flip
        gap, ratio = level, flip / (1 - flip) / ((1 << symbol_bits) - 1)
        while gap and odds[gap - 1] < ratio:
            odds[gap], shifts[gap] = odds[gap - 1], shifts[gap - 1]
            gap -= 1
        odds[gap], shifts[gap] = ratio, (len(symbols) - 1 - level) * symbol_bits
    return chance


@kernel(_PROBE, reads(np.uint8), reads(np.float64), _TREE_SYMBOLS, INT, numba.float64, INT)
def likely_leaves(
    probe: Words, hints: Bytes, flips: Any, tree_symbols: Codes, symbol_bits: int, miss: float, budget: int
) -> Ints:
    """With hints: the likeliest leaves, until they hold a mate but for the chance `miss`.

    None, if that takes more than `budget`. A mate differs in symbol s with the chance `flips[hints[s]]`.
    Which other value it takes is unknown, so all are visited.
    """
    trees, depth = tree_symbols.shape
    others = (1 << symbol_bits) - 1
    odds, shifts = np.empty((trees, depth)), np.empty((trees, depth), np.int64)
    homes, missed_by_tree = np.empty(trees, np.int64), np.ones(trees)
    # An entry is a set of symbols that differ: minus the chance of each of its leaves, and tree << 32 | set.
    heap = [(0.0, 0)][:0]
    for tree in range(trees):
        chance = _rank_levels(tree_symbols[tree], hints, flips, symbol_bits, odds[tree], shifts[tree])
        homes[tree] = tree << 32 | _leaf_of(probe, tree_symbols[tree], symbol_bits)
        heapq.heappush(heap, (-chance, tree << 32))

    chosen, count, missed = np.empty(budget, np.int64), 0, 1.0
    while missed > miss and heap:
        minus_chance, entry = heapq.heappop(heap)
        tree, differing, first, last = entry >> 32, entry & 0xFFFFFFFF, count, -1
        if count == budget:
            return chosen[:0]

        # List the set's leaves: each of its symbols multiplies them by the other values.
        chosen[count] = homes[tree]
        count += 1
        while differing:
            last = lowest_bit(differing)
            differing &= differing - 1
            listed = count - first
            if first + listed * others > budget:
                return chosen[:0]
            for value in range(others, 0, -1):
                for index in range(first, first + listed):
                    chosen[index + (value - 1) * listed] = chosen[index] ^ value << shifts[tree, last]
            count = first + listed * others

        still_missed = max(missed_by_tree[tree] + minus_chance * (count - first), 0.0)
        missed *= still_missed / missed_by_tree[tree]
        missed_by_tree[tree] = still_missed

        # Queue the set with the next symbol too, and with it in place of the last. Both are less likely.
        if last + 1 < depth:
            minus_chance, entry = minus_chance * odds[tree, last + 1], entry | 1 << last + 1
            heapq.heappush(heap, (minus_chance, entry))
            if last >= 0:
                heapq.heappush(heap, (minus_chance / odds[tree, last], entry ^ 1 << last))
    return chosen[:count]


@inner
def visit(search: ProbeSearch, index: int, chosen: Ints, batch: Ints) -> None:
    """Compare the rows of the chosen leaves. Nodes, leaves and rows are each fetched well before use."""
    segment = search.segments[index]
    forest, row_count = segment.forest, segment.row_count
    node_count = (1 << forest.depth * search.plan.symbol_bits) + 1
    nodes = array_at(forest.nodes, (forest.trees, node_count), np.uint32)
    leaves = array_at(forest.leaves, (forest.trees, row_count), np.uint32)
    held, last = 0, len(chosen) - 1
    for turn in range(-16, len(chosen)):
        later, soon = chosen[min(turn + 16, last)], chosen[min(max(turn + 8, 0), last)]
        prefetch(forest.nodes + 4 * ((later >> 32) * node_count + (later & 0xFFFFFFFF)))
        members = forest.leaves + 4 * ((soon >> 32) * row_count + nodes[soon >> 32, soon & 0xFFFFFFFF])
        prefetch(members)
        prefetch(members + 64)
        if turn < 0:
            continue
        tree, leaf = chosen[turn] >> 32, chosen[turn] & 0xFFFFFFFF
        for member in leaves[tree, nodes[tree, leaf] : nodes[tree, leaf + 1]]:
            row = min(signed(member), row_count - 1)  # The leaves are mapped, and so could rot.
            if is_hidden(segment, row):
                continue
            prefetch_row(segment, row, len(search.probe), 0)
            batch[held] = row
            held += 1
            if held == 2 * _BATCH_ROWS:
                compare_rows(search, index, batch[:_BATCH_ROWS])
                for slot in range(_BATCH_ROWS):
                    batch[slot] = batch[_BATCH_ROWS + slot]
                held = _BATCH_ROWS
    compare_rows(search, index, batch[:held])
