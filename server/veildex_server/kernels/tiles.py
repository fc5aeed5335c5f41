"""Sieve a large batch of probes, a tile of rows at a time.

One probe's sieve reads so few planes that `scan` takes them straight from memory. But hundreds of probes
want every plane several times over, so all the planes of a few rows are copied to a tile that stays in the
core's cache, and each probe counts there.
"""

from typing import Any, NamedTuple

import numpy as np

from veildex_server.kernels.jit import Ints, Words, inline, inner, signed
from veildex_server.kernels.machine import (
    PASS_PLANES,
    VECTOR_BYTES,
    VECTOR_LANES,
    add_tiled_planes,
    array_at,
    either,
    load,
    lowest_bit,
    mark_words_with_zeros,
    narrow_pass_at,
    peek,
    prefetch,
    splat,
    store,
)
from veildex_server.kernels.nearest import (
    BITS_READ,
    FILTERED,
    SIEVED,
    ProbeSearch,
    compare_rows,
    prefetch_row,
)
from veildex_server.kernels.records import FILTER, SEGMENT, PlanRecord, SegmentRecord
from veildex_server.kernels.rows import bit_of
from veildex_server.kernels.scan import address_in_planes, sieve_picks

ALLOWED_MAX = 15  # errors, which four binary digits can count
_VECTORS = 4  # in each plane of a tile: at 2,048 bits that is half a megabyte
_PLANE_BYTES, _ROWS = _VECTORS * VECTOR_BYTES, _VECTORS * VECTOR_LANES
_AHEAD_PLANES = 24
_COUNTER_BYTES = 5 * VECTOR_BYTES  # four digits and the overflow, as in `counting`
_HELD_MAX = 32  # survivors, whose rows are meanwhile on their way from memory


class ProbeBatch(NamedTuple):
    """One thread's part in the search for every probe."""

    probes: Words
    radii: Ints
    tallies: Ints
    picks: Any


@inner
def _copy_tile(segment: SegmentRecord, bits: int, first: int, length: int, tile: int) -> None:
    source, plane_bytes = address_in_planes(segment.planes, bits, first), segment.planes.plane_bytes
    for plane in range(bits):
        for offset in range(0, length, VECTOR_BYTES):
            prefetch(source + (plane + _AHEAD_PLANES) * plane_bytes + offset)
            store(tile + plane * _PLANE_BYTES + offset, load(source + plane * plane_bytes + offset))


@inline
def _count(slots: int, passes: int, allowed: int, hidden: int, tile: int, counters: int) -> int:
    """Returns a bit for each 64 rows, set if one of them survives. `hidden` has the rows that may not."""
    for vector in range(_VECTORS):
        counter = counters + vector * _COUNTER_BYTES
        for level in range(4):
            store(counter + level * VECTOR_BYTES, splat(-((ALLOWED_MAX - allowed) >> level & 1)))
        store(counter + 4 * VECTOR_BYTES, load(hidden + vector * VECTOR_BYTES))
    marks = counters + _VECTORS * _COUNTER_BYTES
    for number in range(passes):
        planes = narrow_pass_at(slots + 4 * PASS_PLANES * number)
        for vector in range(_VECTORS):
            counter = counters + vector * _COUNTER_BYTES
            carry = add_tiled_planes(planes, tile + vector * VECTOR_BYTES, counter)
            overflow = either(load(counter + 4 * VECTOR_BYTES), carry)
            store(counter + 4 * VECTOR_BYTES, overflow)
            mark_words_with_zeros(marks + vector, overflow)
    return signed(peek(marks)) & (1 << 8 * _VECTORS) - 1


@inline
def _compare(plan: PlanRecord, batch: ProbeBatch, index: int, numbers: Ints, rows: Ints) -> None:
    segments = array_at(plan.segments, plan.segment_count, SEGMENT)
    for at, number in enumerate(numbers):
        radius = batch.radii[number : number + 1]
        search = ProbeSearch(plan, segments, batch.probes[number], radius, batch.tallies[number])
        compare_rows(search, index, rows[at : at + 1])


@inline
def _slots(plan: PlanRecord, batch: ProbeBatch, width: int, passes: int) -> Any:
    """For each probe, its planes' offsets in a tile, plus 1 if inverted. The rest get a plane of zeros."""
    slots = np.empty((len(batch.probes), passes * PASS_PLANES), np.int32)
    for number, probe in enumerate(batch.probes):
        symbols = sieve_picks(plan, batch.picks[number])
        for slot in range(width):
            slots[number, slot] = symbols[slot] * _PLANE_BYTES + bit_of(probe, symbols[slot])
        for slot in range(width, passes * PASS_PLANES):
            slots[number, slot] = plan.bits * _PLANE_BYTES
    return slots


@inline
def _hide(segment: SegmentRecord, first: int, length: int, hidden: int) -> None:
    """Write the tile's hidden rows. The vectors past its `length` count as hidden."""
    for offset in range(0, _PLANE_BYTES, VECTOR_BYTES):
        if offset >= length:
            store(hidden + offset, splat(-1))
        else:
            store(hidden + offset, load(segment.hidden + first // 8 + offset) if segment.hidden else splat(0))


@inline
def sieve(plan: PlanRecord, batch: ProbeBatch, index: int, first: int, end: int) -> None:
    """Search one stripe of a block, with the filter for the plan's own radius."""
    segment = array_at(plan.segments, plan.segment_count, SEGMENT)[index]
    chosen = array_at(plan.filters, plan.radius + 1, FILTER)[plan.radius]
    passes = (chosen.width + PASS_PLANES - 1) // PASS_PLANES
    slots = _slots(plan, batch, chosen.width, passes)
    memory = np.zeros((plan.bits + 3) * _PLANE_BYTES + _VECTORS * _COUNTER_BYTES, np.uint8)
    tile = (signed(memory.ctypes.data) + VECTOR_BYTES - 1) & -VECTOR_BYTES
    hidden = tile + (plan.bits + 1) * _PLANE_BYTES
    counters = hidden + _PLANE_BYTES
    numbers, rows, held = np.empty(_HELD_MAX, np.int64), np.empty(_HELD_MAX, np.int64), 0

    for low in range(first, end, _ROWS):
        length = min((end - low + VECTOR_LANES - 1) // VECTOR_LANES * VECTOR_BYTES, _PLANE_BYTES)
        _copy_tile(segment, plan.bits, low, length, tile)
        _hide(segment, low, length, hidden)
        for number in range(len(slots)):
            own_slots = signed(slots.ctypes.data) + number * slots.strides[0]
            marks = _count(own_slots, passes, chosen.allowed, hidden, tile, counters)
            while marks:
                word = lowest_bit(marks)
                marks &= marks - 1
                lanes = ~peek(counters + (word >> 3) * _COUNTER_BYTES + 4 * VECTOR_BYTES + 8 * (word & 7))
                while lanes:
                    row = low + 64 * word + lowest_bit(lanes)
                    lanes &= lanes - 1
                    prefetch_row(segment, row, batch.probes.shape[1])
                    numbers[held], rows[held] = number, row
                    held += row < end
                    if held == _HELD_MAX:
                        _compare(plan, batch, index, numbers, rows)
                        held = 0
    _compare(plan, batch, index, numbers[:held], rows)
    for tally in batch.tallies:
        tally[FILTERED] += end - first
        tally[SIEVED] += end - first
        tally[BITS_READ] += (end - first) * chosen.width
    memory[0] = slots[0, 0] = 0  # Numba frees an array at its last use, and these are read by address.
