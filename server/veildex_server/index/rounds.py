"""Find most pairs within a radius in less than quadratic time, by rounds of `kernels.buckets`.

Each round draws its key and its sketch afresh and uniformly, so its chance of finding a pair depends on
the pair's distance alone, and rounds miss independently. The costs and the sample of distances only steer
the choice of a plan: a wrong one makes a join slower, and never makes it miss more.
"""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.core.codegen import get_host_cpu_features
from numpy.typing import NDArray

from veildex_server.index.join import Criteria, RowPairs
from veildex_server.index.recall import Floats, promised
from veildex_server.kernels import buckets, planes
from veildex_server.kernels.jit import Codes, Ints, Words
from veildex_server.kernels.machine import aligned_zeros

_ROW_NS, _ROW_WORD_NS = 18.0, 4.0  # to file a row in one round, and more for each word of its sketch
# For each word of two sketches. Few processors count the ones in a whole vector with one instruction.
_PAIR_WORD_NS = 0.03 if "+avx512vpopcntdq" in (numba.config.CPU_FEATURES or get_host_cpu_features()) else 0.16
_FETCH_NS, _COMPARE_WORD_NS = 180.0, 0.5  # to compare two rows in full
_EARLIER_ROUNDS_NS = 100.0  # to see whether an earlier round found a pair
_COPY_NS = 10.0
_ROUND_NS = 1e5  # in Python
_SLICE_WORD_NS = 20.0  # to make a row's planes, once

_SKETCH_WORDS = (1, 2, 3, 4, 6, 8, 12)
_SKETCH_RECALLS = (0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_KEY_BITS_MAX = 64
_ROUNDS_MAX = 1 << 14
_MISS_MARGIN = 0.9  # Aim a little above the promise, so that a count of found pairs seldom falls short.
_DISTANCE_GROUPS = 128
_STRIPE_ROWS = 3584  # an odd number of vectors, to spread cache sets
_FOUND_ROOM = 1 << 16  # A round that finds more is compared again.


class Rounds(NamedTuple):
    """A plan."""

    rounds: int
    key_symbols: int
    sketch_checks: int
    allowed: int  # the most checks in which two sketches may differ


class JoinSize(NamedTuple):
    """What a plan's cost depends on."""

    joins: int  # The rows may be cut into chunks, with a join for each two.
    rows: int  # of all the joins
    pairs: Floats  # how many pairs of rows are expected at each distance from 0 up


def _key_chance(symbols: int, distances: Ints, key_symbols: int) -> Floats:
    """The chance that rows at each distance share a key."""
    left = symbols - np.arange(key_symbols)
    return np.asarray((np.maximum(left - distances[:, None], 0) / left).prod(axis=1))


def _check_count(criteria: Criteria, key_symbols: int) -> int:
    """Outside a key. A symbol has a check for each subset of its bits but the empty one."""
    return (criteria.bits // criteria.symbol_bits - key_symbols) * ((1 << criteria.symbol_bits) - 1)


def _sketch_chances(criteria: Criteria, distances: Ints, key_symbols: int, checks: int) -> Floats:
    """For rows at each distance that share a key, the chance of at most 0, 1, ... `checks` differing checks.

    That is hypergeometric, because any two values of a symbol differ in the parity of half the subsets.
    """

    def log_ways(among: Ints) -> Floats:
        taken = np.arange(checks)
        with np.errstate(divide="ignore"):
            steps = np.log(np.maximum(among[:, None] - taken, 0) / (taken + 1))
        return np.hstack((np.zeros((len(among), 1)), steps.cumsum(axis=1)))

    total = _check_count(criteria, key_symbols)
    differing = np.minimum(distances << criteria.symbol_bits - 1, total)
    ways = log_ways(differing) + log_ways(total - differing)[:, ::-1]
    return np.asarray(np.exp(ways - log_ways(np.array([total]))[0, -1]).cumsum(axis=1))


def _survivor_ns(criteria: Criteria, distances: Ints) -> Floats:
    """The cost of a pair at each distance whose sketches are near."""
    other_ns = np.where(distances <= criteria.radius, _FETCH_NS + _EARLIER_ROUNDS_NS, _FETCH_NS)
    # Near copies matter only in crowds, which stay in the cache, and the first round is sure to have them.
    other_ns[distances <= criteria.radius // 8] = _COPY_NS
    return other_ns + criteria.bits / 64 * criteria.symbol_bits * _COMPARE_WORD_NS


def _plans(criteria: Criteria, size: JoinSize) -> Iterator[tuple[float, Rounds]]:
    """Plans that keep the promise, each after its cost in nanoseconds."""
    symbols, row_words = criteria.bits // criteria.symbol_bits, -(-criteria.bits // 64)
    group_starts = np.arange(0, symbols + 1, -(-symbols // _DISTANCE_GROUPS))
    pairs = np.add.reduceat(size.pairs, group_starts)
    distance_sums = np.add.reduceat(size.pairs * np.arange(symbols + 1), group_starts)
    pairs, distances = (
        pairs[pairs > 0],
        (distance_sums[pairs > 0] / pairs[pairs > 0]).round().astype(np.int64),
    )
    distances = np.append(criteria.radius, distances)
    log_miss = math.log(_MISS_MARGIN * (1 - promised(criteria.recall)))
    survivor_ns = _survivor_ns(criteria, distances[1:])
    slicing_ns = size.rows * row_words * _SLICE_WORD_NS

    key_sizes = range(1, min(_KEY_BITS_MAX // criteria.symbol_bits, symbols - criteria.radius - 1) + 1)
    for key_symbols, words in itertools.product(key_sizes, _SKETCH_WORDS):
        share_key = _key_chance(symbols, distances, key_symbols)
        if share_key[0] * _ROUNDS_MAX < -log_miss:
            return
        checks = min(64 * words, _check_count(criteria, key_symbols))
        near = _sketch_chances(criteria, distances, key_symbols, checks)
        compared = pairs * share_key[1:]
        filing_ns = size.joins * _ROUND_NS + size.rows * (_ROW_NS + words * _ROW_WORD_NS)
        sketches_ns = compared.sum() * words * _PAIR_WORD_NS
        for allowed in np.unique(near[0].searchsorted(_SKETCH_RECALLS)).tolist():
            found = share_key[0] * near[0, allowed]  # by one round, of the pairs at the radius
            rounds = math.ceil(log_miss / math.log1p(-found)) if found < 1 else 1
            round_ns = filing_ns + sketches_ns + compared * near[1:, allowed] @ survivor_ns
            yield slicing_ns + rounds * round_ns, Rounds(rounds, key_symbols, checks, allowed)


def plan_rounds(criteria: Criteria, size: JoinSize, budget_ns: float) -> Rounds | None:
    """The cheapest plan, if there is one within the budget."""
    if criteria.recall == 1:
        return None
    return min((each for each in _plans(criteria, size) if each[0] < budget_ns), default=(0, None))[1]


def stripes_of(rows: Words, bits: int) -> Iterator[Words]:
    """The rows' planes, a stripe at a time. Stacked, they are what `join_in_rounds` reads."""
    _, plane_count, _ = planes.stripe_shape(_STRIPE_ROWS, bits)
    for first in range(0, len(rows), _STRIPE_ROWS):
        stripe = np.zeros((plane_count, _STRIPE_ROWS // 64), np.uint64)
        planes.slice_stripe(rows[first : first + _STRIPE_ROWS], bits, stripe)
        yield stripe


@lru_cache(4)
def _checks(criteria: Criteria, plan: Rounds, seed: bytes) -> tuple[Codes, Codes]:
    """Each round's key and sketch. NumPy's generators could give another machine other ones."""
    bits, symbol_bits = criteria.bits, criteria.symbol_bits
    keys = np.empty((plan.rounds, plan.key_symbols * symbol_bits), np.uint32)
    sketches = np.empty((plan.rounds, plan.sketch_checks), np.uint32)
    buckets.draw_rounds(np.frombuffer(seed, np.uint64), bits // symbol_bits, symbol_bits, keys, sketches)
    return keys, sketches


class Side(NamedTuple):
    rows: Words
    planes: Words  # see `stripes_of`
    first_partners: Ints  # for each row, the first that it may pair with: a later one, in rising order


def join_in_rounds(
    sides: list[Side], criteria: Criteria, plan: Rounds, seed: bytes, numbers: range
) -> Iterator[RowPairs]:
    """The pairs that each of these rounds is the first to find. `seed` is whole words of random bytes.

    There are one or two sides, and the rows of the second are numbered after those of the first.
    """
    keys, sketches = _checks(criteria, plan, seed)
    count, record_words = sum(len(side.rows) for side in sides), -(-plan.sketch_checks // 64) + 1
    bucket_bits = min(keys.shape[1] + 2, count.bit_length())
    records = aligned_zeros(count * record_words, np.uint64).reshape(count, record_words)
    bucket_of, filed = np.empty(count, np.uint32), np.empty(count, np.uint32)
    spans = slice(len(sides[0].rows)), slice(len(sides[0].rows), count)
    for side, span in zip(sides, spans, strict=False):
        records[span, -1] = side.first_partners
    found = np.empty((_FOUND_ROOM, 3), np.uint32)

    for number in numbers:
        for side, span in zip(sides, spans, strict=False):
            buckets.sketch_rows(
                side.planes, keys[number], sketches[number], bucket_bits, bucket_of[span], records[span]
            )
        ends = buckets.file_rows(bucket_of, bucket_bits, filed)
        column_vectors = (int(np.diff(ends, prepend=0).max()) + buckets.STEP_ROWS) // 8 + 1
        columns = aligned_zeros(record_words * column_vectors * 8, np.uint64).reshape(record_words, -1)
        round = buckets.Round(
            left=_read_only(sides[0].rows),
            right=_read_only(sides[-1].rows),
            key=_read_only(keys[number]),
            earlier_keys=_read_only(keys[:number]),
            earlier_sketches=_read_only(sketches[:number]),
            symbol_bits=criteria.symbol_bits,
            radius=criteria.radius,
            allowed=plan.allowed,
        )
        while (pairs := buckets.compare_buckets(round, records, filed, ends, columns, found)) > len(found):
            found = np.empty((pairs, 3), np.uint32)
        for first in range(0, pairs, _FOUND_ROOM):
            yield RowPairs(*found[first : min(first + _FOUND_ROOM, pairs)].T.astype(np.int64))


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    """Numba does not convert the members of a named tuple."""
    view = array.view()
    view.flags.writeable = False
    return view
