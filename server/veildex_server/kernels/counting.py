"""Count, for 512 rows an instruction, the chosen symbols in which each row differs from a probe.

The counters are sliced like the templates: a vector for each binary digit, and then one for the overflow,
which sticks. They start so high that a row overflows just as it passes the bound. The rows that have not
overflowed in the end are the survivors. A pass adds up to sixteen planes to the counters.
"""

from typing import Any, NamedTuple

import numpy as np

from veildex_server.kernels.jit import Ints, inline, inner, signed
from veildex_server.kernels.machine import (
    PASS_PLANES,
    VECTOR_BYTES,
    VECTOR_LANES,
    add_cached_planes,
    add_planes,
    add_tiled_planes,
    aligned_zeros,
    both,
    either,
    load,
    lowest_bit,
    mark_words_with_zeros,
    pass_at,
    peek,
    prefetch,
    splat,
    store,
    xor,
)
from veildex_server.kernels.nearest import BITS_READ, ProbeSearch, compare_rows, passes_screen, prefetch_row
from veildex_server.kernels.planes import STRIPE_ROWS_MAX
from veildex_server.kernels.records import SCREEN_BITS
from veildex_server.kernels.rows import bit_of

_AHEAD_BYTES = 512  # how far ahead each plane is prefetched; half or double that measured 10% slower
TILE_VECTORS = 4  # in each plane of a tile: at 2,048 bits that is half a megabyte
SURVIVORS_MAX = 256  # held back before they are compared, so that their rows have time to arrive

# The parts of a thread's scratch memory, as offsets in words.
_PLANE_WORDS = STRIPE_ROWS_MAX // 64 + 8
_PLANES = 0  # for each slot of a pass: its plane's address,
_FLIPS = _PLANES + PASS_PLANES  # -1 if that plane is to be inverted,
_AHEAD = _FLIPS + PASS_PLANES  # and the address to prefetch from
_MARKS = _AHEAD + PASS_PLANES  # a bit for each 64 rows, set if one of them survives
SURVIVORS = _MARKS + _PLANE_WORDS // 64
_ZEROS = SURVIVORS + SURVIVORS_MAX + VECTOR_LANES  # a plane for the slots that a pass leaves unused
_MISMATCHES = _ZEROS + _PLANE_WORDS  # for symbols of several bits, a plane for each slot
_COUNTERS = _MISMATCHES + PASS_PLANES * _PLANE_WORDS
_SCRATCH_WORDS = _COUNTERS + 17 * _PLANE_WORDS


def new_scratch() -> Ints:
    """Working memory, for one thread at a time."""
    return aligned_zeros(_SCRATCH_WORDS, np.int64)


class Span(NamedTuple):
    """Some whole vectors of one stripe, and how to count on them."""

    start: int  # the address in the first plane,
    weights: int  # in the first plane of the weights,
    hidden: int  # and in the bitmap of hidden rows, or 0
    length: int  # in bytes of a plane
    plane_bytes: int
    stripe_bytes: int
    scratch: int  # its address
    bound: int  # the largest count that survives
    weight_sign: int  # With 1 a row's half weight is counted too, and with -1 the complement of that.
    weight_digits: int
    digits: int  # of a counter


@inline
def _plane_and_flip(search: ProbeSearch, span: Span, bit: int) -> tuple[int, Any]:
    """A plane's address, and what turns its bits into mismatches."""
    return span.start + bit * span.plane_bytes, splat(-bit_of(search.probe, bit))


@inner
def _mark_mismatches(search: ProbeSearch, span: Span, symbol: int, next_symbol: int, target: int) -> None:
    """Write at `target` a plane that has a 1 where a row's symbol is not the probe's."""
    symbol_bits, plane_bytes, length = search.plan.symbol_bits, span.plane_bytes, span.length
    reach = min(4 * _AHEAD_BYTES, length)
    reach_into_next = reach - length + (next_symbol - symbol) * symbol_bits * plane_bytes
    last = (symbol + 1) * symbol_bits - 1
    for bit in range(symbol * symbol_bits, last + 1, 4):  # four planes at a time; one may come twice
        a, flip_a = _plane_and_flip(search, span, bit)
        b, flip_b = _plane_and_flip(search, span, min(bit + 1, last))
        c, flip_c = _plane_and_flip(search, span, min(bit + 2, last))
        d, flip_d = _plane_and_flip(search, span, min(bit + 3, last))
        so_far = target if bit > symbol * symbol_bits else span.scratch + 8 * _ZEROS
        for offset in range(0, length, VECTOR_BYTES):
            if not search.plan.batched:
                ahead = offset + (reach if offset + reach < length else reach_into_next)
                prefetch(a + ahead)
                prefetch(b + ahead)
                prefetch(c + ahead)
                prefetch(d + ahead)
            differs = either(xor(load(a + offset), flip_a), xor(load(b + offset), flip_b))
            differs = either(either(differs, xor(load(c + offset), flip_c)), xor(load(d + offset), flip_d))
            store(target + offset, either(differs, load(so_far + offset)))


@inline
def _start_counter(span: Span, offset: int, counter: int) -> None:
    """Set a counter, with its row's weight added, to overflow just past the bound; or at once, if hidden."""
    bias, carry = (1 << span.digits) - 1 - span.bound, splat(0)
    if span.weight_digits:
        for level in range(span.digits):
            digit, weight = splat(-(bias >> level & 1)), splat(0)
            if level < span.weight_digits:
                address = span.weights + level * span.plane_bytes + offset
                prefetch(address + _AHEAD_BYTES)
                weight = xor(load(address), splat(span.weight_sign >> 1))
            partial = xor(digit, weight)
            store(counter + level * VECTOR_BYTES, xor(partial, carry))
            carry = either(both(digit, weight), both(partial, carry))
    else:
        for level in range(span.digits):
            store(counter + level * VECTOR_BYTES, splat(-(bias >> level & 1)))
    overflow = either(carry, load(span.hidden + offset)) if span.hidden else carry
    store(counter + span.digits * VECTOR_BYTES, overflow)


@inline
def _carry_on(span: Span, offset: int, counter: int, carry: Any) -> int:
    """Add a carry to a counter's high digits, and mark its words that still have a survivor.

    Returns the next counter.
    """
    end = counter + span.digits * VECTOR_BYTES
    for address in range(counter + 4 * VECTOR_BYTES, end, VECTOR_BYTES):
        digit = load(address)
        store(address, xor(digit, carry))
        carry = both(digit, carry)
    overflow = either(load(end), carry)
    store(end, overflow)
    mark_words_with_zeros(span.scratch + 8 * _MARKS + (offset >> 6), overflow)
    return end + VECTOR_BYTES


@inner
def _add_cached(span: Span, is_first: bool) -> None:
    """A pass over planes that are in the cache."""
    planes, flip = pass_at(span.scratch + 8 * _PLANES), splat(-(span.weight_sign > 0))
    counter = span.scratch + 8 * _COUNTERS
    for offset in range(0, span.length, VECTOR_BYTES):
        if is_first:
            _start_counter(span, offset, counter)
        counter = _carry_on(span, offset, counter, add_cached_planes(planes, flip, offset, counter))


@inner
def _add_streamed(span: Span, is_first: bool, low: int, high: int) -> None:
    """A pass over the bytes from `low` to `high` of planes that come from memory."""
    planes, flips = pass_at(span.scratch + 8 * _PLANES), pass_at(span.scratch + 8 * _FLIPS)
    ahead = pass_at(span.scratch + 8 * _AHEAD)
    counter = span.scratch + 8 * _COUNTERS + low * (span.digits + 1)
    for offset in range(low, high, VECTOR_BYTES):
        if is_first:  # Here rather than in a loop of its own, it is done while the planes arrive.
            _start_counter(span, offset, counter)
        counter = _carry_on(span, offset, counter, add_planes(planes, flips, ahead, offset, counter))


@inner
def count(search: ProbeSearch, span: Span, symbols: Any, passes: int, cached: bool, scratch: Ints) -> None:
    """Add each row's mismatches in `symbols` to its counter."""
    width = len(symbols)
    per_pass = max((width + passes - 1) // passes, 1)  # Even passes keep the memory evenly busy.
    reach = min(_AHEAD_BYTES * PASS_PLANES // per_pass & -VECTOR_BYTES, span.length)
    for first in range(0, passes * per_pass, per_pass):
        used = min(per_pass, width - first)
        for slot in range(PASS_PLANES):
            plane, flip = span.scratch + 8 * _ZEROS, 0
            if slot < used and search.plan.symbol_bits == 1:
                plane = span.start + symbols[first + slot] * span.plane_bytes
                flip = 0 if cached else -bit_of(search.probe, symbols[first + slot])
            elif slot < used:
                plane = span.scratch + 8 * (_MISMATCHES + slot * _PLANE_WORDS)
                next_symbol = symbols[min(first + slot + 1, width - 1)]
                _mark_mismatches(search, span, symbols[first + slot], next_symbol, plane)
            scratch[_PLANES + slot], scratch[_FLIPS + slot] = plane, flip
            scratch[_AHEAD + slot] = plane + reach
        if cached:
            _add_cached(span, first == 0)
            continue
        # From `turn` on, the prefetching has reached the planes' end, and goes to the next pass or stripe.
        turn, is_last = span.length - reach, first + per_pass >= width
        _add_streamed(span, first == 0, signed(0), turn)
        next_start = span.start + is_last * span.stripe_bytes
        for slot in range(min(per_pass, width)):
            symbol = symbols[slot if is_last else min(first + per_pass + slot, width - 1)]
            scratch[_AHEAD + slot] = next_start + symbol * span.plane_bytes - turn
        _add_streamed(span, first == 0, turn, span.length)


@inline
def count_in_tile(span: Span, slots: int, passes: int) -> int:
    """Count the planes of a tile that are listed at `slots`. Returns the marks of the survivors."""
    for vector in range(TILE_VECTORS):
        counter = span.scratch + 8 * _COUNTERS + vector * (span.digits + 1) * VECTOR_BYTES
        _start_counter(span, vector * VECTOR_BYTES, counter)
    counter_bytes = (span.digits + 1) * VECTOR_BYTES
    for number in range(passes):
        counter = span.scratch + 8 * _COUNTERS
        for offset in range(0, TILE_VECTORS * VECTOR_BYTES, 2 * VECTOR_BYTES):
            in_pass = slots + 8 * PASS_PLANES * number
            first, second = add_tiled_planes(in_pass, span.start + offset, counter, counter + counter_bytes)
            counter = _carry_on(span, offset, counter, first)
            counter = _carry_on(span, offset + VECTOR_BYTES, counter, second)
    return signed(peek(span.scratch + 8 * _MARKS)) & (1 << 8 * TILE_VECTORS) - 1


@inline
def survivors_in(span: Span, word: int) -> int:
    """A bit for each of 64 rows."""
    counter = span.scratch + 8 * _COUNTERS + (word >> 3) * (span.digits + 1) * VECTOR_BYTES
    return ~signed(peek(counter + span.digits * VECTOR_BYTES + 8 * (word & 7)))


@inner
def _compare_screened(search: ProbeSearch, index: int, rows: Ints, screen: int) -> None:
    passed = len(rows)
    if screen:
        search.tally[BITS_READ] += len(rows) * SCREEN_BITS
        passed = 0
        for row in rows:
            rows[passed] = row
            passed += passes_screen(search.segments[index], row, search.probe, screen)
    compare_rows(search, index, rows[:passed])


@inner
def compare_survivors(
    search: ProbeSearch, index: int, span: Span, first: int, end: int, screen: int, scratch: Ints
) -> None:
    """Compare in full the survivors from row `first` up to `end` that pass the screen, if there is one."""
    segment = search.segments[index]
    vectors, held = span.length // VECTOR_BYTES, 0
    for group in range(0, vectors, 8):
        marks = scratch[_MARKS + (group >> 3)]
        if vectors - group < 8:
            marks &= (1 << 8 * (vectors - group)) - 1
        while marks:
            word = 8 * group + lowest_bit(marks)
            marks &= marks - 1
            lanes = survivors_in(span, word)
            while lanes:
                row = (first & -VECTOR_LANES) + 64 * word + lowest_bit(lanes)
                lanes &= lanes - 1
                prefetch_row(segment, row, len(search.probe), screen)
                scratch[SURVIVORS + held] = row
                held += first <= row < end
            if held >= SURVIVORS_MAX:
                _compare_screened(search, index, scratch[SURVIVORS : SURVIVORS + held], screen)
                held = 0
    _compare_screened(search, index, scratch[SURVIVORS : SURVIVORS + held], screen)
