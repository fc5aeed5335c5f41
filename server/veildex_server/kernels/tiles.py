"""Scan a range for a batch of probes, a tile of rows at a time.

A batch wants every plane several times over. So all the planes of a few rows are copied to a tile that stays
in the core's cache, and each probe counts there, with the filters and counters that `scan` has for one.
"""

from typing import Any, NamedTuple

import numpy as np

from veildex_server.kernels import counting
from veildex_server.kernels.jit import Ints, Words, inline, inner, signed
from veildex_server.kernels.machine import (
    PASS_PLANES,
    VECTOR_BYTES,
    VECTOR_LANES,
    array_at,
    load,
    lowest_bit,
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
    passes_screen,
    prefetch_row,
)
from veildex_server.kernels.records import SCREEN_BITS, SEGMENT, PlanRecord, SegmentRecord
from veildex_server.kernels.rows import bit_of
from veildex_server.kernels.scan import Filter, address_in_planes, bit_length, filter_for

_PLANE_BYTES = counting.TILE_VECTORS * VECTOR_BYTES
ROWS = counting.TILE_VECTORS * VECTOR_LANES
_AHEAD_PLANES = 12
_HELD_MAX = 128  # survivors, whose rows are meanwhile on their way from memory


class ProbeBatch(NamedTuple):
    """One thread's part in the search for every probe."""

    probes: Words
    radii: Ints
    tallies: Ints
    picks: Any


@inner
def _copy_tile(segment: SegmentRecord, bits: int, planes: int, first: int, end: int, tile: int) -> None:
    """After the planes comes one of the rows that are hidden, or lie in a vector past the end."""
    source, plane_bytes = address_in_planes(segment.planes, bits, first), segment.planes.plane_bytes
    length = min((end - first + VECTOR_LANES - 1) // VECTOR_LANES * VECTOR_BYTES, _PLANE_BYTES)
    for plane in range(planes):
        for offset in range(0, length, VECTOR_BYTES):
            prefetch(source + (plane + _AHEAD_PLANES) * plane_bytes + offset)
            store(tile + plane * _PLANE_BYTES + offset, load(source + plane * plane_bytes + offset))
    for offset in range(0, _PLANE_BYTES, VECTOR_BYTES):
        hidden = splat(-(offset >= length))
        if segment.hidden and offset < length:
            hidden = load(segment.hidden + first // 8 + offset)
        store(tile + planes * _PLANE_BYTES + offset, hidden)


@inline
def _filter_of(plan: PlanRecord, batch: ProbeBatch, number: int) -> Filter:
    """A sieve keeps to the plan's radius, since its planes are listed once. An exact filter tightens."""
    radius = plan.radius if plan.sieve_width else batch.radii[number]
    return filter_for(plan, radius, batch.picks[number])


@inline
def _list_planes(plan: PlanRecord, batch: ProbeBatch, zeros: int) -> Any:
    """For each probe, its planes as `add_tiled_planes` takes them, and then `zeros` to fill a pass."""
    widest = plan.sieve_width or plan.bits // 2
    slots = np.empty((len(batch.probes), widest + PASS_PLANES, 2), np.int32)
    for number, probe in enumerate(batch.probes):
        filter = _filter_of(plan, batch, number)
        for slot in range(filter.width_max, filter.width_max + PASS_PLANES):
            slots[number, slot, 0], slots[number, slot, 1] = zeros, 0
        for slot in range(filter.width_max):
            symbol = batch.picks[number, filter.first_pick + slot]
            slots[number, slot, 0], slots[number, slot, 1] = symbol * _PLANE_BYTES, -bit_of(probe, symbol)
    return slots


@inline
def _compare(plan: PlanRecord, batch: ProbeBatch, index: int, held: Ints) -> None:
    """`held` has a probe's number and a row for each survivor."""
    segments, passed = array_at(plan.segments, plan.segment_count, SEGMENT), len(held)
    screen = _filter_of(plan, batch, signed(0)).screen  # The probes share it.
    if screen:
        passed = 0
        for at in range(len(held)):
            number, row = held[at, 0], held[at, 1]
            batch.tallies[number, BITS_READ] += SCREEN_BITS
            held[passed, 0], held[passed, 1] = number, row
            passed += passes_screen(segments[index], row, batch.probes[number], screen)
    for at in range(passed):
        number = held[at, 0]
        radius = batch.radii[number : number + 1]
        search = ProbeSearch(plan, segments, batch.probes[number], radius, batch.tallies[number])
        compare_rows(search, index, held[at, 1:])


@inline
def _span(plan: PlanRecord, filter: Filter, tile: int, weight_digits: int, scratch: Ints) -> counting.Span:
    return counting.Span(
        start=tile,
        weights=tile + plan.bits * _PLANE_BYTES,
        hidden=tile + (plan.bits + weight_digits) * _PLANE_BYTES,
        length=_PLANE_BYTES,
        plane_bytes=_PLANE_BYTES,
        stripe_bytes=0,
        scratch=signed(scratch.ctypes.data),
        bound=filter.bound,
        weight_sign=filter.weight_sign,
        weight_digits=weight_digits,
        digits=max(4, weight_digits, bit_length(filter.bound)),
    )


@inline
def scan(plan: PlanRecord, batch: ProbeBatch, index: int, first: int, end: int, scratch: Ints) -> None:
    """Search one stripe of a block."""
    segment = array_at(plan.segments, plan.segment_count, SEGMENT)[index]
    weight_digits = 0 if plan.sieve_width else bit_length(plan.bits >> 1)
    planes = plan.bits + weight_digits
    slots = _list_planes(plan, batch, (planes + 1) * _PLANE_BYTES)
    memory = np.zeros((planes + 3) * _PLANE_BYTES, np.uint8)
    tile = (signed(memory.ctypes.data) + VECTOR_BYTES - 1) & -VECTOR_BYTES
    held, held_count = np.empty((_HELD_MAX, 2), np.int64), 0
    bits_read = np.zeros(len(slots), np.int64)
    filter = _filter_of(plan, batch, signed(0))
    span = _span(plan, filter, tile, weight_digits, scratch)

    for low in range(first, end, ROWS):
        _copy_tile(segment, plan.bits, planes, low, end, tile)
        for number in range(len(slots)):
            if not plan.sieve_width:
                filter = _filter_of(plan, batch, number)
                span = _span(plan, filter, tile, weight_digits, scratch)
            if filter.bound < 0:
                continue
            passes = max((filter.width + PASS_PLANES - 1) // PASS_PLANES, 1)
            marks = counting.count_in_tile(
                span, signed(slots.ctypes.data) + number * slots.strides[0], passes
            )
            width = min(passes * PASS_PLANES, filter.width_max)
            bits_read[number] += min(end - low, ROWS) * (width + weight_digits)
            while marks:
                word = lowest_bit(marks)
                marks &= marks - 1
                lanes = counting.survivors_in(span, word)
                while lanes:
                    row = low + 64 * word + lowest_bit(lanes)
                    lanes &= lanes - 1
                    prefetch_row(segment, row, batch.probes.shape[1], filter.screen)
                    held[held_count, 0], held[held_count, 1] = number, row
                    held_count += row < end
                    if held_count == _HELD_MAX:
                        _compare(plan, batch, index, held)
                        held_count = 0
    _compare(plan, batch, index, held[:held_count])
    for number, tally in enumerate(batch.tallies):
        tally[BITS_READ] += bits_read[number]
        tally[FILTERED] += end - first
        tally[SIEVED] += end - first if plan.sieve_width else 0
    memory[0] = slots[0, 0, 0] = 0  # Numba frees an array at its last use, and these are read by address.
