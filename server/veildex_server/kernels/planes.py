"""Bit planes: make them from rows, and use them to rule out 512 rows an instruction.

A block's planes come in stripes of `stripe_rows` rows. A stripe has a plane for each bit of the
template, then one for each binary digit of half the row's weight (its number of ones), lowest first.
Row r of a stripe is bit r of the plane, counted from the low end of its first byte. A plane takes
`plane_bytes`: whole vectors, so every load stays inside it, and an odd number, to spread cache sets.

Every filter counts, for each row, the chosen symbols in which it differs from the probe, and compares
in full the rows whose count stays within a bound. Only the symbols and the bound differ.
"""

from typing import Any, NamedTuple

import numpy as np

from veildex_server.kernels.jit import INT, Ints, Words, inline, inner, kernel, signed, writes
from veildex_server.kernels.job import BITS_READ, SCANNED, Probe, compare_rows, is_hidden, prefetch_row
from veildex_server.kernels.machine import (
    PASS_PLANES,
    VECTOR_BYTES,
    VECTOR_LANES,
    add_cached_planes,
    add_planes,
    both,
    either,
    load,
    lowest_bit,
    mark_words_with_zeros,
    pass_at,
    peek,
    popcount,
    prefetch,
    splat,
    store,
    xor,
)
from veildex_server.kernels.rows import ROWS, bit_of

STRIPE_ROWS_MAX = 65_536
_AHEAD_BYTES = 512  # how far ahead each plane is prefetched; half or double that measured 10% slower
_SURVIVORS_MAX = 256  # held back before they are compared, so that their rows have time to arrive
_PLANES_ROWS_MIN = 64  # a shorter range is quicker row by row

# A thread's scratch memory, as offsets in words. It starts zeroed, on a cache line.
_PLANE_WORDS = STRIPE_ROWS_MAX // 64 + 8
_PLANES, _FLIPS, _AHEAD, _MARKS, _SURVIVORS = (part * PASS_PLANES for part in range(5))
_ZEROS = _SURVIVORS + _SURVIVORS_MAX + VECTOR_LANES
_MISMATCHES = _ZEROS + _PLANE_WORDS
_COUNTERS = _MISMATCHES + PASS_PLANES * _PLANE_WORDS
SCRATCH_WORDS = _COUNTERS + 17 * _PLANE_WORDS

# A probe's picks: its weight, then the symbols for the exact filter, then those for the sieve.
WEIGHT, EXACT = range(2)


def stripe_shape(count: int, bits: int) -> tuple[int, int, int]:
    """For a block of `count` rows: the rows in a stripe, its planes, and the bytes in a plane."""
    stripes = -(-count // STRIPE_ROWS_MAX)
    vectors = -(-count // (stripes * VECTOR_LANES))
    return vectors * VECTOR_LANES, bits + (bits // 2).bit_length(), (vectors | 1) * VECTOR_BYTES


@inner
def _bit_length(number: int) -> int:
    length = 0
    while number >> length:
        length += 1
    return length


@inner
def _transpose(square: Words) -> None:
    """Transpose eight 64 x 64 bit matrices, word i of matrix m being `square[8 * i + m]`."""
    step, mask = 32, np.uint64(0xFFFFFFFF)
    while step:
        for group in range(0, 512, 16 * step):
            low, high = square[group : group + 8 * step], square[group + 8 * step : group + 16 * step]
            for at in range(8 * step):
                swapped = (low[at] >> np.uint64(step) ^ high[at]) & mask
                low[at] ^= swapped << np.uint64(step)
                high[at] ^= swapped
        step >>= 1
        mask ^= mask << np.uint64(step)


@kernel(ROWS, INT, writes(np.uint64, 2))
def slice_stripe(rows: Words, bits: int, planes: Words) -> None:
    """Fill a zeroed stripe, of shape (planes, words in a plane), from its rows."""
    square, weights = np.empty(512, np.uint64), np.empty(VECTOR_LANES, np.uint64)
    for first in range(0, len(rows), VECTOR_LANES):
        weights[:] = 0
        for word in range(rows.shape[1] + 1):
            square[:] = 0
            for lane in range(min(VECTOR_LANES, len(rows) - first)):
                if word < rows.shape[1]:
                    value = rows[first + lane, word]
                    weights[lane] += np.uint64(popcount(value))
                else:
                    value = weights[lane] >> np.uint64(1)
                square[(lane & 63) * 8 + (lane >> 6)] = value
            _transpose(square)
            for bit in range(64):
                plane, end = (
                    (word * 64 + (bit ^ 7), bits) if word < rows.shape[1] else (bits + bit, len(planes))
                )
                if plane < end:
                    for part in range(8):
                        planes[plane, (first >> 6) + part] = square[bit * 8 + part]


class _Range(NamedTuple):
    """Some whole vectors of one stripe, and how to count on them."""

    start: int  # the address in the first plane,
    weights: int  # in the first plane of the weights,
    hidden: int  # and in the bitmap of hidden rows, or 0
    length: int  # in bytes of a plane
    plane_bytes: int
    stripe_bytes: int
    memory: int  # the scratch's address
    bound: int
    weight_sign: int
    weight_digits: int
    depth: int  # A counter has so many digits, and then its overflow, which sticks.


@inner
def _mark_mismatches(probe: Probe, span: _Range, symbol: int, after: int, to: int) -> None:
    """Write a plane that has a 1 where a row's symbol is not the probe's; `after` is the next symbol."""
    symbol_bits, plane_bytes, length = probe.settings.symbol_bits, span.plane_bytes, span.length
    first = span.start + symbol * symbol_bits * plane_bytes
    value = 0
    for bit in range(symbol_bits):
        value |= bit_of(probe.words, symbol * symbol_bits + bit) << bit
    reach = min(4 * _AHEAD_BYTES, length)
    for offset in range(0, length, VECTOR_BYTES):
        ahead = (
            reach
            if offset + reach < length
            else reach - length + (after - symbol) * symbol_bits * plane_bytes
        )
        differs = splat(0)
        for bit in range(symbol_bits):
            at = first + bit * plane_bytes + offset
            prefetch(at + ahead)
            differs = either(differs, xor(load(at), splat(-(value >> bit & 1))))
        store(to + offset, differs)


@inline
def _start_counter(span: _Range, offset: int, counter: int) -> None:
    """Set a counter, with its row's weight added, to overflow just past the bound."""
    bias, carry = (1 << span.depth) - 1 - span.bound, splat(0)
    if span.weight_digits:
        for level in range(span.depth):
            digit, weight = splat(-(bias >> level & 1)), splat(0)
            if level < span.weight_digits:
                at = span.weights + level * span.plane_bytes + offset
                prefetch(at + _AHEAD_BYTES)
                weight = xor(load(at), splat(span.weight_sign >> 1))
            partial = xor(digit, weight)
            store(counter + level * VECTOR_BYTES, xor(partial, carry))
            carry = either(both(digit, weight), both(partial, carry))
    else:
        for level in range(span.depth):
            store(counter + level * VECTOR_BYTES, splat(-(bias >> level & 1)))
    store(
        counter + span.depth * VECTOR_BYTES,
        either(carry, load(span.hidden + offset)) if span.hidden else carry,
    )


@inline
def _carry_on(span: _Range, offset: int, counter: int, carry: Any) -> int:
    """Add a carry to a counter's high digits, and mark its words that still have a survivor.

    Returns the next counter.
    """
    end = counter + span.depth * VECTOR_BYTES
    for at in range(counter + 4 * VECTOR_BYTES, end, VECTOR_BYTES):
        digit = load(at)
        store(at, xor(digit, carry))
        carry = both(digit, carry)
    overflow = either(load(end), carry)
    store(end, overflow)
    mark_words_with_zeros(span.memory + 8 * _MARKS + (offset >> 6), overflow)
    return end + VECTOR_BYTES


@inner
def _add_cached(span: _Range, starts: bool) -> None:
    planes, flip = pass_at(span.memory + 8 * _PLANES), splat(-(span.weight_sign > 0))
    counter = span.memory + 8 * _COUNTERS
    for offset in range(0, span.length, VECTOR_BYTES):
        if starts:
            _start_counter(span, offset, counter)
        counter = _carry_on(span, offset, counter, add_cached_planes(planes, flip, offset, counter))


@inner
def _add_streamed(span: _Range, starts: bool, low: int, high: int) -> None:
    planes, flips = pass_at(span.memory + 8 * _PLANES), pass_at(span.memory + 8 * _FLIPS)
    ahead, counter = pass_at(span.memory + 8 * _AHEAD), span.memory + 8 * _COUNTERS + low * (span.depth + 1)
    for offset in range(low, high, VECTOR_BYTES):
        if starts:  # Here rather than in a loop of its own, it is done while the planes arrive.
            _start_counter(span, offset, counter)
        counter = _carry_on(span, offset, counter, add_planes(planes, flips, ahead, offset, counter))


@inner
def _count(probe: Probe, span: _Range, symbols: Any, passes: int, cached: bool, scratch: Ints) -> None:
    """Add each row's mismatches in `symbols` to its counter. Unused slots of a pass take a plane of zeros."""
    memory, width = span.memory, len(symbols)
    step = max((width + passes - 1) // passes, 1)  # Even passes keep the memory evenly busy.
    reach = min(_AHEAD_BYTES * PASS_PLANES // step & -VECTOR_BYTES, span.length)
    for first in range(0, passes * step, step):
        used = min(step, width - first)
        for slot in range(PASS_PLANES):
            plane, own_flip = memory + 8 * _ZEROS, 0
            if slot < used and probe.settings.symbol_bits == 1:
                plane = span.start + symbols[first + slot] * span.plane_bytes
                own_flip = 0 if cached else -bit_of(probe.words, symbols[first + slot])
            elif slot < used:
                plane = memory + 8 * (_MISMATCHES + slot * _PLANE_WORDS)
                _mark_mismatches(
                    probe, span, symbols[first + slot], symbols[min(first + slot + 1, width - 1)], plane
                )
            scratch[_PLANES + slot], scratch[_FLIPS + slot] = plane, own_flip
            scratch[_AHEAD + slot] = plane + reach
        if cached:
            _add_cached(span, first == 0)
            continue
        turn, last = span.length - reach, first + step >= width
        _add_streamed(span, first == 0, signed(0), turn)
        for slot in range(min(step, width)):  # Near the end, prefetch the next pass or stripe.
            symbol = symbols[slot if last else min(first + step + slot, width - 1)]
            scratch[_AHEAD + slot] = span.start + last * span.stripe_bytes + symbol * span.plane_bytes - turn
        _add_streamed(span, first == 0, turn, span.length)


@inner
def _compare_survivors(probe: Probe, index: int, span: _Range, first: int, end: int, scratch: Ints) -> None:
    segment, step, words = probe.segments[index], (span.depth + 1) * VECTOR_BYTES, len(probe.words)
    overflows, vectors, held = (
        span.memory + 8 * _COUNTERS + step - VECTOR_BYTES,
        span.length // VECTOR_BYTES,
        0,
    )
    for group in range(0, vectors, 8):
        open_words = scratch[_MARKS + (group >> 3)]
        if vectors - group < 8:
            open_words &= (1 << 8 * (vectors - group)) - 1
        while open_words:
            word = 8 * group + lowest_bit(open_words)
            open_words &= open_words - 1
            lanes = ~peek(overflows + (word >> 3) * step + 8 * (word & 7))
            while lanes:
                row = (first & -VECTOR_LANES) + 64 * word + lowest_bit(lanes)
                lanes &= lanes - 1
                prefetch_row(segment, row, words)
                scratch[_SURVIVORS + held] = row
                held += first <= row < end
            if held >= _SURVIVORS_MAX:
                compare_rows(probe, index, scratch[_SURVIVORS : _SURVIVORS + held])
                held = 0
    compare_rows(probe, index, scratch[_SURVIVORS : _SURVIVORS + held])


@inner
def _filter(
    probe: Probe, index: int, first: int, end: int, symbols: Any, bound: int, weight_sign: int, scratch: Ints
) -> None:
    """Compare the rows of a range, within one stripe, that differ in at most `bound` of `symbols`.

    With `weight_sign` 1 a row's half weight counts towards the bound too, and with -1 its complement.
    """
    segment, bits, symbol_bits = probe.segments[index], probe.settings.bits, probe.settings.symbol_bits
    weight_digits, base_row = _bit_length(bits >> 1), first & -VECTOR_LANES
    stripe, stripe_bytes = base_row // segment.stripe_rows, (bits + weight_digits) * segment.plane_bytes
    start = segment.planes + stripe * stripe_bytes + (base_row - stripe * segment.stripe_rows) // 8
    length = (end - base_row + VECTOR_LANES - 1) // VECTOR_LANES * VECTOR_BYTES
    weight_digits *= abs(weight_sign)
    passes = max((len(symbols) + PASS_PLANES - 1) // PASS_PLANES, 1)
    # Planes of mismatches are in the cache, and so is a range that a batch shares.
    cached = symbol_bits > 1 or (weight_sign != 0 and probe.settings.batched != 0)
    if cached and weight_sign > 0:
        bound += passes * PASS_PLANES - len(symbols)  # The unused slots are inverted too, and count.
    span = _Range(
        start,
        start + bits * segment.plane_bytes,
        segment.hidden and segment.hidden + base_row // 8,
        length,
        segment.plane_bytes,
        stripe_bytes,
        signed(scratch.ctypes.data),
        bound,
        weight_sign,
        weight_digits,
        max(4, weight_digits, _bit_length(bound)),
    )
    _count(probe, span, symbols, passes, cached, scratch)
    _compare_survivors(probe, index, span, first, end, scratch)
    probe.tally[BITS_READ] += (end - first) * (len(symbols) * symbol_bits + weight_digits)


@inner
def scan_rows(probe: Probe, index: int, first: int, end: int, scratch: Ints) -> None:
    """Compare every visible row of a range in full."""
    for low in range(first, end, _SURVIVORS_MAX):
        visible = _SURVIVORS
        for row in range(low, min(low + _SURVIVORS_MAX, end)):
            scratch[visible] = row
            visible += not is_hidden(probe.segments[index], row)
        compare_rows(probe, index, scratch[_SURVIVORS:visible])


@inner
def scan(probe: Probe, index: int, first: int, end: int, filters: Any, picks: Any, scratch: Ints) -> None:
    """Search a range of a segment's rows with the filter that suits the radius as it tightens."""
    segment, bits, symbol_bits = probe.segments[index], probe.settings.bits, probe.settings.symbol_bits
    if not segment.planes or end - first < _PLANES_ROWS_MIN:
        scan_rows(probe, index, first, end, scratch)
        return
    symbols, weight = bits // symbol_bits, signed(picks[WEIGHT])
    while first < end:
        radius = probe.radius[0]
        chosen = filters[radius]
        stop = min(end, (first // segment.stripe_rows + 1) * segment.stripe_rows)
        if probe.settings.radius == symbols:  # With no threshold, short ranges find a radius first.
            stop = min(stop, first - first % VECTOR_LANES + VECTOR_LANES * (1 + probe.tally[SCANNED] // 192))
        if chosen.width:
            at, width, bound, sign = EXACT + symbols, chosen.width, chosen.allowed, 0
        elif symbol_bits > 1:
            at, width, bound, sign = EXACT, symbols - chosen.skipped, radius, 0
        else:
            # distance = 2 x (mismatches under the probe's ones) + row's weight - probe's weight, and the
            # same holds for zeros with the weights swapped. So the rarer half of the planes decides, and
            # a part of that half gives a lower bound.
            rarer = min(weight, bits - weight)
            at, width = EXACT, max(rarer - chosen.skipped, 0)
            if rarer == weight:
                bound, sign = (radius + weight) >> 1, 1
            else:
                bound, sign = ((radius - weight + 1) >> 1) + (1 << _bit_length(bits >> 1)) - 1, -1
        if bound >= 0:
            _filter(probe, index, first, stop, picks[at : at + width], bound, sign, scratch)
        probe.tally[SCANNED] += stop - first
        first = stop
