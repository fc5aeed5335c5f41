"""The cheapest filter that keeps the promise, for each radius, and what a walk through a tree costs.

A wider filter reads more planes and lets fewer strangers through. The costs only steer that trade:
a wrong one makes a search slower, and never makes it miss more.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from veildex import hints
from veildex_server.index.recall import ErrorModel, Floats, normal_cdf
from veildex_server.kernels import forest
from veildex_server.kernels.job import FILTER
from veildex_server.kernels.machine import PASS_PLANES

_PLANE_NS = 0.003  # for each row, streamed from memory
_CACHED_PLANE_NS = 0.0016  # for each row, when a batch shares the planes
_ROW_NS, _LINE_NS, _SYMBOL_WORD_NS = 4.0, 5.5, 0.4  # to fetch and compare one survivor
_LEAF_NS = 70.0
_LEAF_CROWDING = 1.5  # Faces are not uniform, so the likely leaves are fuller than the average.
_LEAVES_MAX = 1 << 17
_RADII = 257  # Tables are worked out at so many radii; each other takes the next larger one's filter.


class Spread(NamedTuple):
    """Of the distance between strangers, as a share of the symbols."""

    mean: float
    deviation: float


class Need(NamedTuple):
    model: ErrorModel
    symbol_bits: int
    spread: Spread
    radius: int
    recall: float  # 1 for an exact answer
    batched: bool

    @property
    def row_ns(self) -> float:
        bits = self.model.symbols * self.symbol_bits
        return (
            _ROW_NS
            + bits / 512 * _LINE_NS
            + (self.symbol_bits > 1) * self.symbol_bits * bits / 64 * _SYMBOL_WORD_NS
        )

    def planes_ns(self, planes: Any) -> Any:
        """A pass costs the processor the same however few planes it has."""
        return np.maximum(
            -(-planes // PASS_PLANES) * PASS_PLANES * _CACHED_PLANE_NS,
            0 if self.batched else planes * _PLANE_NS,
        )


class Filters(NamedTuple):
    table: NDArray[Any]  # of `kernels.job.FILTER`
    row_ns: Floats  # the cost for each row of a block, by radius
    widest: int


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


@lru_cache(256)
def choose(need: Need, force_sieve: bool) -> Filters:
    radii = np.unique(np.linspace(0, need.radius, _RADII).round().astype(int))
    table = np.zeros(len(radii), FILTER)
    table["skipped"], costs = _exact(need, radii)
    if need.recall < 1:
        flips = need.model.band_flips(radii)
        table["flips"][:, : flips.shape[1]] = flips
        costs = np.full(len(radii), np.inf) if force_sieve and need.model.widths() else costs
        z = np.linspace(-6, 3, 37)
        strangers = ((need.spread.mean + z * need.spread.deviation).clip(0, 1) * need.model.symbols).round()
        weights = np.exp(-z * z / 2) / np.exp(-z * z / 2).sum()
        for width in need.model.widths():
            chances = need.model.errors_cdf(width, np.concatenate((radii, strangers.astype(int))))
            allowed = np.maximum.accumulate((chances[: len(radii), :-1] < need.recall).sum(axis=1))
            survivors = (weights @ chances[len(radii) :])[allowed]
            cost = need.planes_ns(width * need.symbol_bits) + survivors * need.row_ns
            cheaper = cost < costs
            table["width"][cheaper], table["allowed"][cheaper] = width, allowed[cheaper]
            costs[cheaper] = cost[cheaper]
    places = np.searchsorted(radii, np.arange(need.radius + 1))
    return Filters(table[places], costs[places], int(table["width"].max()))


@lru_cache(256)
def without_sieve(need: Need) -> NDArray[Any]:
    table = choose(need, False).table.copy()
    table["width"] = 0
    return table


@lru_cache(1024)
def _leaves_visited(need: Need, trees: int, depth: int) -> float:
    """By a typical probe, whose reliable symbols lie anywhere."""
    symbols, random = need.model.symbols, np.random.default_rng(0)
    probe = np.zeros(-(-symbols * need.symbol_bits // 64), np.uint64)
    tree_symbols = np.arange(trees * depth, dtype=np.uint32).reshape(trees, depth)
    flips, visited = need.model.band_flips(np.array([need.radius]))[0], 0
    for bands in hints.from_margins(random.random((8, symbols))):
        own = bands if need.model.choices else bands[:0]
        leaves = forest.likely_leaves(
            probe, own, flips, tree_symbols, need.symbol_bits, 1 - need.recall, _LEAVES_MAX
        )
        if not len(leaves):
            return np.inf
        visited += len(leaves)
    return visited / 8


def tree_ns(need: Need, count: int, trees: int, depth: int) -> float:
    """The cost of searching a block of `count` rows by its trees."""
    leaf_rows = _LEAF_CROWDING * count / (1 << depth * need.symbol_bits)
    return _leaves_visited(need, trees, depth) * (_LEAF_NS + leaf_rows * need.row_ns)
