"""Run a search: `begin` once, `work` on any number of threads, then `finish`.

The work is a list of tasks that the threads claim one at a time. A range of rows is one task for all
the probes, so that they share it while it is in cache. A walk through the bins, or through one block's
trees, is a task for each probe.
"""

from typing import Any

import numpy as np

from veildex_server.kernels import forest
from veildex_server.kernels.jit import INT, Bytes, Ints, Words, inner, kernel, reads, signed, writes
from veildex_server.kernels.job import (
    BITS_READ,
    COMPARED,
    FILTER,
    FOUND,
    KEYS,
    SEGMENT,
    SETTINGS,
    Probe,
    compare_rows,
    enrolment_of,
    is_hidden,
    offer,
    text_of,
    unpack,
)
from veildex_server.kernels.machine import array_at, atomic_add, lowest_bit, popcount
from veildex_server.kernels.patterns import visiting_order
from veildex_server.kernels.planes import EXACT, WEIGHT, scan
from veildex_server.kernels.rows import ROWS, digest, mix

# The words that the threads share: tasks claimed, tasks done, and from the next cache line each radius.
_CLAIMED, _DONE, _RADII = 0, 1, 8
_SPINS_MAX = 50_000  # a few hundred microseconds: the time that another thread's last task should take
_LINGER_SPINS = 25_000  # about 100 microseconds
_ROWS_FOR_A_LEAF = 64  # a tree that needs more leaves than the block's rows over this gives way to a scan
_LEAVES_MIN = 8192

_SETTINGS, _SEGMENTS = reads(SETTINGS), reads(SEGMENT)
_HINTS, _TALLIES = reads(np.uint8, 2), writes(np.int64, 3)


@inner
def _pick_exact(probe: Words, bits: int, symbol_bits: int, picks: Any) -> None:
    """List the positions of the probe's rarer bit value, or for wide symbols every symbol."""
    weight = 0
    for word in probe:
        weight += popcount(word)
    picks[WEIGHT], at = weight, EXACT
    if symbol_bits > 1:
        for symbol in range(bits // symbol_bits):
            picks[EXACT + symbol] = symbol
        return
    for index in range(len(probe)):
        rest = signed(probe[index]) ^ -(2 * weight > bits)
        while rest:
            position = index * 64 + (lowest_bit(rest) ^ 7)
            rest &= rest - 1
            if position < bits:
                picks[at] = position
                at += 1


@inner
def _pick_at_random(probe: Words, width: int, picks: Any) -> None:
    """Begin a shuffle of all the symbols, seeded by the probe."""
    for symbol in range(len(picks)):
        picks[symbol] = symbol
    seed = digest(probe, 0)
    for at in range(width):
        other = at + ((mix(seed + at) & 0xFFFFFFFF) * (len(picks) - at) >> 32)
        picks[at], picks[other] = picks[other], picks[at]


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


@kernel(_SETTINGS, ROWS, _HINTS, reads(np.int64), INT, nogil=False)
def begin(
    settings: Any, probes: Words, hints: Bytes, band_ends: Ints, threads: int
) -> tuple[int, Any, Ints, Ints]:
    """Returns the first probe with malformed hints or -1, and the picks, shared words and tallies.

    `hints` has a row for each probe, with a column for each symbol or with none.
    """
    job = settings[0]
    symbols = job.bits // job.symbol_bits
    picks = np.empty((len(probes), EXACT + 2 * symbols), np.int16)
    shared = np.full(_RADII + len(probes), job.radius, np.int64)
    shared[_CLAIMED] = shared[_DONE] = 0
    tallies = np.empty((threads, len(probes), KEYS + 2 * job.keep), np.int64)
    cursors = np.empty(len(band_ends), np.int64)
    for number in range(len(probes)):
        for thread in range(threads):
            for field in range(KEYS):
                tallies[thread, number, field] = 0
        _pick_exact(probes[number], job.bits, job.symbol_bits, picks[number])
        if hints.shape[1]:
            if not _pick_by_band(hints[number], band_ends, cursors, picks[number, EXACT + symbols :]):
                return number, picks, shared, tallies
        elif job.sieve_width:
            _pick_at_random(probes[number], job.sieve_width, picks[number, EXACT + symbols :])
    return -1, picks, shared, tallies


@inner
def _count_visible(segment: Any, first: int, end: int) -> int:
    visible = end - first
    if segment.hidden and visible:
        hidden = array_at(segment.hidden, (segment.count + 63) >> 6, np.int64)
        for word in range(first >> 6, (end + 63) >> 6):
            lanes = hidden[word] & -1 << max(first - 64 * word, 0)
            visible -= popcount(np.uint64(lanes << max(64 * word + 64 - end, 0)))
    return visible


@inner
def _walk_bins(probe: Probe, order: Ints, filters: Any, picks: Any, scratch: Ints, one: Ints) -> None:
    """Visit each bin in every segment before deciding whether to go on."""
    in_bins = 0
    for pattern in order:
        for index in range(len(probe.segments)):
            segment = probe.segments[index]
            if segment.planes:
                patterns = array_at(segment.patterns, segment.bins, np.uint32)
                starts = array_at(segment.bin_starts, segment.bins + 1, np.uint32)
                low, high = 0, segment.bins - 1
                while low < high:
                    middle = (low + high) >> 1
                    low, high = (middle + 1, high) if patterns[middle] < pattern else (low, middle)
                if patterns[low] == pattern:
                    first, end = signed(starts[low]), signed(starts[low + 1])
                    scan(probe, index, first, end, filters, picks, scratch)
                    in_bins += _count_visible(segment, first, end)
                continue
            for row, own in enumerate(array_at(segment.patterns, segment.count, np.uint32)):
                if own == pattern and not is_hidden(segment, row):
                    one[0] = row
                    compare_rows(probe, index, one)
                    in_bins += 1
        if probe.settings.stop_at_match and probe.tally[FOUND]:
            break
    probe.tally[COMPARED] = in_bins  # The paper's workload, though the planes spare most of these rows.


@kernel(
    *(_SETTINGS, _SEGMENTS, reads(FILTER), reads(np.int64, 2), reads(np.int64), ROWS, _HINTS),
    *(writes(np.int16, 2), writes(np.int64), _TALLIES, writes(np.int64), writes(np.int64), INT),
)
def work(
    settings: Any,
    segments: Any,
    filters: Any,
    ranges: Ints,
    forests: Ints,
    probes: Words,
    hints: Bytes,
    picks: Any,
    shared: Ints,
    tallies: Ints,
    bell: Ints,
    scratch: Ints,
    thread: int,
) -> bool:
    """Do tasks until none is left, and return whether all are done. It waits briefly for that.

    `ranges` has rows of (segment, first row, end row); `forests` lists the segments to search by tree.
    Thread 0 rings `bell` as it starts. A helper that is done listens for it for a moment, since being
    woken from sleep would cost it, and the next caller, a tenth of a search.
    """
    job, counters = settings[0], signed(shared.ctypes.data)
    rung = atomic_add(signed(bell.ctypes.data), thread == 0)
    walks = len(probes) * (1 if job.max_bins else len(forests))
    batch = np.empty(2 * forest.BATCH_ROWS, np.int64)
    task = atomic_add(counters + 8 * _CLAIMED, 1)
    while task < walks + len(ranges):
        low, high = (task % len(probes), task % len(probes) + 1) if task < walks else (0, len(probes))
        for number in range(low, high):
            radius = shared[_RADII + number : _RADII + number + 1]
            probe = Probe(job, segments, probes[number], radius, tallies[thread, number])
            if task >= walks:
                index, first, end = ranges[task - walks, 0], ranges[task - walks, 1], ranges[task - walks, 2]
                scan(probe, index, first, end, filters, picks[number], scratch)
            elif job.max_bins:
                order = visiting_order(probe.words, job.bits, job.pattern_bits)[: job.max_bins]
                _walk_bins(probe, order, filters, picks[number], scratch, batch[:1])
            else:
                index = forests[task // len(probes)]
                segment = segments[index]
                symbols = array_at(segment.tree_symbols, (segment.trees, segment.tree_depth), np.uint32)
                budget = max(segment.count // _ROWS_FOR_A_LEAF, _LEAVES_MIN)
                # With no threshold, a cheap pass at a small radius finds a real one first.
                for seeding in range(job.radius * job.symbol_bits == job.bits, -1, -1):
                    flips = filters[radius[0] // 8 if seeding else radius[0]].flips
                    leaves = forest.likely_leaves(
                        probe.words, hints[number], flips, symbols, job.symbol_bits, job.miss, budget
                    )
                    if len(leaves):
                        forest.visit(probe, index, leaves, batch)
                    elif not seeding:
                        scan(probe, index, signed(0), segment.count, filters, picks[number], scratch)
        atomic_add(counters + 8 * _DONE, 1)
        task = atomic_add(counters + 8 * _CLAIMED, 1)
    for _ in range(_SPINS_MAX):
        if atomic_add(counters + 8 * _DONE, 0) == walks + len(ranges):
            for _ in range(_LINGER_SPINS if thread else 0):
                if atomic_add(signed(bell.ctypes.data), 0) != rung:
                    break
            return True
    return False


@kernel(_SETTINGS, _SEGMENTS, ROWS, writes(np.int64), _TALLIES, nogil=False)
def finish(settings: Any, segments: Any, probes: Words, shared: Ints, tallies: Ints) -> tuple[Ints, Bytes]:
    """Merge the threads' lists.

    The numbers are, for each probe: subjects found, rows compared, bits read, and each subject's
    enrolment and distance. The text has each subject's id and attributes, with a NUL after each.
    """
    found = text_bytes = 0
    for number in range(len(probes)):
        tally = tallies[0, number]
        probe = Probe(
            settings[0], segments, probes[number], shared[_RADII + number : _RADII + number + 1], tally
        )
        for thread in range(1, len(tallies)):
            other = tallies[thread, number]
            tally[COMPARED] += other[COMPARED]
            tally[BITS_READ] += other[BITS_READ]
            for at in range(other[FOUND]):
                offer(probe, other[KEYS + at])
        found += tally[FOUND]
        for at in range(tally[FOUND]):
            _, index, row = unpack(tally[KEYS + at])
            for texts in (segments[index].subjects, segments[index].attributes):
                text_bytes += len(text_of(texts, segments[index].count, row))

    numbers, text = np.empty(3 * len(probes) + 2 * found, np.int64), np.empty(text_bytes, np.uint8)
    written = text_bytes = 0
    for tally in tallies[0]:
        numbers[written], numbers[written + 1] = tally[FOUND], tally[COMPARED]
        numbers[written + 2] = tally[BITS_READ]
        written += 3
        for key in tally[KEYS : KEYS + tally[FOUND]]:
            apart, index, row = unpack(key)
            numbers[written], numbers[written + 1] = enrolment_of(segments, key), apart
            written += 2
            for texts in (segments[index].subjects, segments[index].attributes):
                for byte in text_of(texts, segments[index].count, row):
                    text[text_bytes] = byte
                    text_bytes += 1
    return numbers, text
