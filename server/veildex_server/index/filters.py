"""The cheapest filter that keeps the promise, for each radius, and what a walk through the trees costs.

A wider filter reads more planes and lets fewer strangers through. The costs only steer that trade:
a wrong one makes a search slower, and never makes it miss more. `kernels.scan` applies the filters.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from veildex import hints
from veildex_server.index.recall import ErrorModel, Floats, bands_of, normal_cdf, tree_stretch
from veildex_server.kernels import forest
from veildex_server.kernels.jit import Words
from veildex_server.kernels.machine import PASS_PLANES
from veildex_server.kernels.records import FILTER, SCREEN_BITS
from veildex_server.kernels.rows import distances

_PLANE_NS = 0.003  # for each row, streamed from memory
_CACHED_PLANE_NS = 0.0016  # for each row, when a batch shares the planes
_TILED_PLANE_NS = 0.0008
_ROW_NS, _LINE_NS, _SYMBOL_WORD_NS = 4.0, 5.5, 0.4  # to fetch and compare one survivor
_SCREEN_NS = 9.0  # to fetch and compare its first cache line
_SCREEN_SHARE = 0.02  # of the misses that the promise allows
_LEAF_NS = 70.0
_LEAF_CROWDING = 1.5  # Faces are not uniform, so the likely leaves are fuller than the average.
_LEAVES_MAX = 1 << 17
_TYPICAL_PROBES = 8
_SAMPLE_PAIRS = 2048
_RADII = 257  # Filters are chosen at so many radii; each other takes the next larger one's.


class Spread(NamedTuple):
    """Of the distance between strangers, as a share of the symbols."""

    mean: float = 0.5
    deviation: float = 0.0

    @classmethod
    def of(cls, rows: Words, bits: int, symbol_bits: int) -> Self:
        """Measured on random pairs of rows, and rounded so that similar blocks share their filters."""
        a, b = np.random.default_rng(0).integers(len(rows), size=(2, _SAMPLE_PAIRS))
        shares = distances(rows.take(a, axis=0), rows.take(b, axis=0), symbol_bits) / (bits // symbol_bits)
        low, middle = np.quantile(shares, [0.0228, 0.5])  # Only the lower tail gets through a filter.
        return cls(round(float(middle), 2), round(float(middle - low) / 2, 3))


class Need(NamedTuple):
    """All that the choice of filters depends on."""

    model: ErrorModel
    symbol_bits: int
    spread: Spread
    radius: int  # the largest distance of interest
    recall: float  # 1 for an exact answer
    batched: bool
    tiled: bool = False  # see `kernels.tiles`

    @property
    def row_ns(self) -> float:
        """The cost of comparing one row in full."""
        bits = self.model.symbols * self.symbol_bits
        folding_ns = self.symbol_bits * bits / 64 * _SYMBOL_WORD_NS if self.symbol_bits > 1 else 0
        return _ROW_NS + bits / 512 * _LINE_NS + folding_ns

    def planes_ns(self, planes: int) -> float:
        """For each row. A pass costs the processor the same however few planes it has."""
        passes = -(-planes // PASS_PLANES)
        if self.tiled:
            return passes * PASS_PLANES * _TILED_PLANE_NS
        return max(passes * PASS_PLANES * _CACHED_PLANE_NS, 0 if self.batched else planes * _PLANE_NS)


class Filters(NamedTuple):
    table: NDArray[Any]  # a `kernels.records.FILTER` for each radius
    row_ns: Floats  # for each radius, the cost for each row of a block
    sieve_width: int  # the widest in the table; 0 if every filter is exact


def _exact(need: Need, radii: NDArray[Any]) -> tuple[NDArray[Any], Floats]:
    """How many symbols the exact filter should leave unread, and its cost."""
    symbols, (mean, deviation) = need.model.symbols, need.spread
    readable = symbols if need.symbol_bits > 1 else symbols // 2
    skipped = np.unique(np.linspace(0, readable - 1, 129).astype(int))
    read = 1 - skipped / readable
    if need.symbol_bits > 1:
        noise = symbols * read * (1 - read) * mean * (1 - mean)
    else:  # The weights tell of the unread planes too, but with noise.
        noise = symbols * (1 - read) * ((1 - read) / 4 + read / 2)
    spread = np.sqrt((read * symbols * deviation) ** 2 + noise + 1)
    survivors = normal_cdf((radii[:, None] + 1 - read * symbols * mean) / spread)
    planes = (readable - skipped) * need.symbol_bits
    costs = planes * (_CACHED_PLANE_NS if need.batched else _PLANE_NS) + survivors * need.row_ns
    return skipped[costs.argmin(axis=1)], costs.min(axis=1)


def _screen(need: Need, radii: NDArray[Any]) -> tuple[NDArray[Any], float]:
    """How many errors the screen must allow, and the chance that it stops a mate. Zeros if there is none.

    Only a random key makes a row's start a fair sample of it. The bound on the sample is Serfling's.
    """
    symbols = need.model.symbols
    if not need.model.hinted or need.symbol_bits > 1 or symbols < 2 * SCREEN_BITS or need.recall == 1:
        return np.zeros_like(radii), 0.0
    miss = (1 - need.recall) * _SCREEN_SHARE
    excess = math.sqrt(-math.log(miss) * SCREEN_BITS * (1 - (SCREEN_BITS - 1) / symbols) / 2)
    return np.ceil(radii * SCREEN_BITS / symbols + excess).astype(int), miss


def _sieve(need: Need, radii: NDArray[Any], width: int) -> tuple[NDArray[Any], Floats]:
    """How many errors a sieve of that width must allow, and its cost."""
    z = np.linspace(-6, 3, 37)
    shares = (need.spread.mean + z * need.spread.deviation).clip(0, 1)
    weights = np.exp(-z * z / 2) / np.exp(-z * z / 2).sum()
    strangers = (shares * need.model.symbols).round().astype(int)
    chances = need.model.errors_cdf(width, np.concatenate((radii, strangers)))
    of_mates, of_strangers = chances[: len(radii)], chances[len(radii) :]
    screen, screen_miss = _screen(need, radii)
    allowed = np.maximum.accumulate((of_mates[:, :-1] < need.recall + screen_miss).sum(axis=1))
    survivor_ns: Any = need.row_ns
    if screen_miss:
        passing = normal_cdf((screen[:, None] - shares * SCREEN_BITS) / math.sqrt(SCREEN_BITS / 4))
        survivor_ns = _SCREEN_NS + passing * need.row_ns
    survivors_ns = (of_strangers[:, allowed].T * survivor_ns) @ weights
    return allowed, need.planes_ns(width * need.symbol_bits) + survivors_ns


@lru_cache(256)
def _cheapest(need: Need, force_sieve: bool) -> Filters:
    radii = np.unique(np.linspace(0, need.radius, _RADII).round().astype(int))
    table = np.zeros(len(radii), FILTER)
    table["skipped"], costs = _exact(need, radii)
    table["screen"] = _screen(need, radii)[0]
    widths = need.model.widths() if need.recall < 1 else []
    if force_sieve and widths:
        costs[:] = np.inf
    for width in widths:
        allowed, cost = _sieve(need, radii, width)
        cheaper = cost < costs
        table["width"][cheaper], table["allowed"][cheaper] = width, allowed[cheaper]
        costs[cheaper] = cost[cheaper]
    next_larger = np.searchsorted(radii, np.arange(need.radius + 1))
    return Filters(table[next_larger], costs[next_larger], int(table["width"].max()))


@lru_cache(256)
def choose(need: Need, likely_radius: int, force_sieve: bool = False) -> Filters:
    """Where the sieve does not pay at the radius that a search is likely to end at, it is not used at all."""
    filters = _cheapest(need, force_sieve)
    if not filters.sieve_width or filters.table[likely_radius]["width"]:
        return filters
    table = filters.table.copy()
    table["width"] = 0
    return Filters(table, filters.row_ns, 0)


@lru_cache(1024)
def _leaves_visited(need: Need, trees: int, depth: int) -> float:
    """By a typical probe, whose reliable symbols lie anywhere. Infinite if the trees would give way."""
    symbols, symbol_bits, miss = need.model.symbols, need.symbol_bits, 1 - need.recall
    probe = np.zeros(-(-symbols * symbol_bits // 64), np.uint64)
    tree_symbols = np.arange(trees * depth, dtype=np.uint32).reshape(trees, depth)
    if need.model.hinted:
        stretched = round(need.radius * tree_stretch(need.model, trees * depth))
        flips = bands_of(need.model).flips[min(stretched, symbols)]
        counts = [
            len(forest.likely_leaves(probe, bands, flips, tree_symbols, symbol_bits, miss, _LEAVES_MAX))
            for bands in hints.from_margins(np.random.default_rng(0).random((_TYPICAL_PROBES, symbols)))
        ]
    else:
        counts = [len(forest.nearby_leaves(probe, need.radius, tree_symbols, symbol_bits, miss, _LEAVES_MAX))]
    return sum(counts) / len(counts) if all(counts) else np.inf


def trees_ns(need: Need, count: int, trees: int, depth: int) -> float:
    """The cost of searching a block of `count` rows by its trees."""
    leaf_rows = _LEAF_CROWDING * count / (1 << depth * need.symbol_bits)
    return _leaves_visited(need, trees, depth) * (_LEAF_NS + leaf_rows * need.row_ns)
