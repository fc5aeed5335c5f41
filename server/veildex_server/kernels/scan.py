"""Search a range of rows: filter them on their planes, and compare the survivors in full.

A filter counts, for each row, the chosen symbols in which it differs from the probe, and passes the rows
whose count stays within a bound. The exact filter has a bound that no row within the radius can exceed.
The sieve counts only a few symbols, and has a bound that such a row keeps with the promised chance.
With hints, its survivors then face a screen: a bound on the errors in their first cache line.
"""

from typing import Any, NamedTuple

import numpy as np

from veildex_server.kernels.counting import SURVIVORS, SURVIVORS_MAX, Span, compare_survivors, count
from veildex_server.kernels.jit import Bytes, Ints, Words, inline, inner, signed
from veildex_server.kernels.machine import (
    PASS_PLANES,
    VECTOR_BYTES,
    VECTOR_LANES,
    array_at,
    lowest_bit,
    popcount,
)
from veildex_server.kernels.nearest import BITS_READ, FILTERED, SIEVED, ProbeSearch, compare_rows, is_hidden
from veildex_server.kernels.records import FILTER, PlanesRecord, PlanRecord
from veildex_server.kernels.rows import draw

_PLANES_ROWS_MIN = 64  # a shorter range is quicker row by row

# A probe's picks are its weight, then the symbols for the exact filter, then those for the sieve.
_WEIGHT, _SYMBOLS = range(2)


class Filter(NamedTuple):
    first_pick: int
    width: int  # how many symbols it counts
    width_max: int  # The bound holds if it counts more, up to so many.
    bound: int
    weight_sign: int  # see `Span`
    screen: int  # see `records.FILTER`


@inner
def picks_length(plan: PlanRecord) -> int:
    return _SYMBOLS + 2 * (plan.bits // plan.symbol_bits)


@inner
def _pick_exact(probe: Words, bits: int, symbol_bits: int, picks: Any) -> None:
    """List the positions of the probe's rarer bit value, or for wide symbols every symbol."""
    weight = 0
    for word in probe:
        weight += popcount(word)
    picks[_WEIGHT] = weight
    if symbol_bits > 1:
        for symbol in range(bits // symbol_bits):
            picks[_SYMBOLS + symbol] = symbol
        return
    cursor = _SYMBOLS
    for index in range(len(probe)):
        rest = signed(probe[index]) ^ -(2 * weight > bits)
        while rest:
            position = index * 64 + (lowest_bit(rest) ^ 7)
            rest &= rest - 1
            if position < bits:
                picks[cursor] = position
                cursor += 1


@inner
def _pick_by_band(hints: Bytes, band_ends: Ints, cursors: Ints, picks: Any) -> bool:
    """Sort the symbols by band. False unless each band has its proper size."""
    for band in range(len(band_ends)):
        cursors[band] = band_ends[band]
    for symbol in range(len(hints)):
        band = hints[symbol]
        if band >= len(band_ends) or cursors[band] == (band_ends[band - 1] if band else 0):
            return False
        cursors[band] -= 1
        picks[cursors[band]] = symbol
    return True


@inline
def pick_symbols(plan: PlanRecord, probe: Words, hints: Bytes, cursors: Ints, picks: Any) -> bool:
    """Fill in a probe's picks; false if its hints are malformed. `cursors` has room for each band."""
    _pick_exact(probe, plan.bits, plan.symbol_bits, picks)
    for_sieve = picks[_SYMBOLS + plan.bits // plan.symbol_bits :]
    if len(hints):
        return _pick_by_band(hints, array_at(plan.band_ends, plan.band_count, np.int64), cursors, for_sieve)
    if plan.sieve_width:
        draw(probe, plan.sieve_width, for_sieve)
    return True


@inner
def bit_length(number: int) -> int:
    length = 0
    while number >> length:
        length += 1
    return length


@inner
def _stripe_bytes(planes: PlanesRecord, bits: int) -> int:
    return (bits + bit_length(bits >> 1)) * planes.plane_bytes


@inner
def address_in_planes(planes: PlanesRecord, bits: int, row: int) -> int:
    """Of the first plane's vector that starts at this row."""
    stripe = row // planes.stripe_rows
    return planes.address + stripe * _stripe_bytes(planes, bits) + (row - stripe * planes.stripe_rows) // 8


@inline
def _exact_filter(plan: PlanRecord, radius: int, weight: int, skipped: int) -> Filter:
    """For a probe of that weight, leaving so many symbols unread."""
    if plan.symbol_bits > 1:
        symbols = plan.bits // plan.symbol_bits
        return Filter(signed(_SYMBOLS), symbols - skipped, symbols, radius, signed(0), signed(0))
    # distance = 2 x (mismatches under the probe's ones) + row's weight - probe's weight, and the same
    # holds for zeros with the weights swapped. So the rarer half of the planes decides, and a part of
    # that half gives a lower bound.
    rarer = min(weight, plan.bits - weight)
    width = max(rarer - skipped, 0)
    if rarer == weight:
        return Filter(signed(_SYMBOLS), width, rarer, (radius + weight) >> 1, signed(1), signed(0))
    all_ones = (1 << bit_length(plan.bits >> 1)) - 1  # what a half weight and its complement add up to
    return Filter(
        signed(_SYMBOLS), width, rarer, ((radius - weight + 1) >> 1) + all_ones, signed(-1), signed(0)
    )


@inline
def filter_for(plan: PlanRecord, radius: int, picks: Any) -> Filter:
    chosen = array_at(plan.filters, plan.radius + 1, FILTER)[radius]
    if not chosen.width:
        return _exact_filter(plan, radius, signed(picks[_WEIGHT]), chosen.skipped)
    first_pick = _SYMBOLS + plan.bits // plan.symbol_bits
    return Filter(first_pick, chosen.width, chosen.width, chosen.allowed, signed(0), chosen.screen)


@inner
def _apply(
    search: ProbeSearch, index: int, first: int, end: int, filter: Filter, picks: Any, scratch: Ints
) -> None:
    """Compare the rows of a range, within one stripe, that pass the filter."""
    segment, bits, symbol_bits = search.segments[index], search.plan.bits, search.plan.symbol_bits
    planes, base_row = segment.planes, first & -VECTOR_LANES
    start = address_in_planes(planes, bits, base_row)

    weight_digits = bit_length(bits >> 1) if filter.weight_sign else 0
    passes, bound = max((filter.width + PASS_PLANES - 1) // PASS_PLANES, 1), filter.bound
    # Planes of mismatches are in the cache, and so is a range that a batch shares.
    cached = symbol_bits > 1 or (filter.weight_sign != 0 and search.plan.batched != 0)
    if cached and filter.weight_sign > 0:
        bound += passes * PASS_PLANES - filter.width  # The unused slots are inverted too, and count.
    span = Span(
        start=start,
        weights=start + bits * planes.plane_bytes,
        hidden=segment.hidden and segment.hidden + base_row // 8,
        length=(end - base_row + VECTOR_LANES - 1) // VECTOR_LANES * VECTOR_BYTES,
        plane_bytes=planes.plane_bytes,
        stripe_bytes=_stripe_bytes(planes, bits),
        scratch=signed(scratch.ctypes.data),
        bound=bound,
        weight_sign=filter.weight_sign,
        weight_digits=weight_digits,
        digits=max(4, weight_digits, bit_length(bound)),
    )
    count(search, span, picks[filter.first_pick : filter.first_pick + filter.width], passes, cached, scratch)
    compare_survivors(search, index, span, first, end, filter.screen, scratch)
    search.tally[BITS_READ] += (end - first) * (filter.width * symbol_bits + weight_digits)


@inner
def _scan_rows(search: ProbeSearch, index: int, first: int, end: int, scratch: Ints) -> None:
    """Compare every visible row of a range in full."""
    for low in range(first, end, SURVIVORS_MAX):
        cursor = SURVIVORS
        for row in range(low, min(low + SURVIVORS_MAX, end)):
            scratch[cursor] = row
            cursor += not is_hidden(search.segments[index], row)
        compare_rows(search, index, scratch[SURVIVORS:cursor])


@inner
def scan(search: ProbeSearch, index: int, first: int, end: int, picks: Any, scratch: Ints) -> None:
    """Search a range of a segment's rows with the filter that suits the radius as it tightens."""
    plan, planes = search.plan, search.segments[index].planes
    if not planes.address or end - first < _PLANES_ROWS_MIN:
        _scan_rows(search, index, first, end, scratch)
        return
    symbols = plan.bits // plan.symbol_bits
    while first < end:
        stop = min(end, (first // planes.stripe_rows + 1) * planes.stripe_rows)
        if plan.radius == symbols:  # With no threshold, short ranges find a radius first.
            vectors = 1 + search.tally[FILTERED] // 192
            stop = min(stop, first - first % VECTOR_LANES + VECTOR_LANES * vectors)
        filter = filter_for(plan, search.radius[0], picks)
        if filter.first_pick != _SYMBOLS:
            search.tally[SIEVED] += stop - first
        if filter.bound >= 0:
            _apply(search, index, first, stop, filter, picks, scratch)
        search.tally[FILTERED] += stop - first
        first = stop
