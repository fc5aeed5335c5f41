"""Frequent binary patterns (Osorio-Roig et al.): the bin of a reference, and the bins a probe visits.

A pattern is the value of a window of `pattern_bits` bits, which slides along the template a bit at a time.
"""

import numpy as np

from veildex_server.kernels.jit import INT, Codes, Ints, Words, inline, inner, kernel, reads, signed
from veildex_server.kernels.machine import popcount, swap_bytes
from veildex_server.kernels.rows import TEMPLATES

_SHORT_BITS_MAX = 5  # Patterns this short are each counted in all of a word's 64 windows at once.


@inner
def _count(row: Words, bits: int, pattern_bits: int, counts: Codes, seen: Codes) -> int:
    """Count the windows one by one. Lists the patterns in `seen`, and returns how many there are."""
    distinct = window = 0
    mask = (1 << pattern_bits) - 1
    for word in range(len(row)):
        rest = signed(swap_bytes(row[word]))
        for position in range(word * 64, min(word * 64 + 64, bits)):
            window = (window << 1 | (rest < 0)) & mask
            rest <<= 1
            if position >= pattern_bits - 1:
                seen[distinct] = window
                distinct += counts[window] == 0
                counts[window] += 1
    return distinct


@inner
def _commonest_short(row: Words, pattern_bits: int, ends: Words, earlier: Words) -> int:
    """`ends` has a 1 where a window ends. Row j of `earlier` gets the bits that lie j places before."""
    for word in range(len(row)):
        earlier[0, word] = swap_bytes(row[word])
    for places in range(1, pattern_bits):
        down, up = np.uint64(places), np.uint64(64 - places)
        earlier[places, 0] = earlier[0, 0] >> down
        for word in range(len(row) - 1):
            earlier[places, word + 1] = earlier[0, word + 1] >> down | earlier[0, word] << up
    best = most = 0
    for pattern in range(1 << pattern_bits):
        count = 0
        for word in range(len(row)):
            matching = ends[word]
            for places in range(_SHORT_BITS_MAX):  # The rows that a shorter pattern leaves at 0 always match.
                matching &= earlier[places, word] ^ np.uint64((pattern >> places & 1) - 1)
            count += popcount(matching)
        if count > most:
            best, most = pattern, count
    return best


@inline
def _take_commonest(counts: Codes, seen: Codes, distinct: int) -> int:
    """The most frequent of the patterns seen. Leaves the counts at zero for the next row."""
    best = 0  # the count, above the pattern's complement
    for index in range(distinct):
        best = max(best, signed(counts[seen[index]]) << 16 | 0xFFFF - seen[index])
        counts[seen[index]] = 0
    return 0xFFFF - (best & 0xFFFF)


@kernel(TEMPLATES, INT, INT)
def most_frequent(rows: Words, bits: int, pattern_bits: int) -> Codes:
    """Each row's most frequent pattern; ties go to the smallest."""
    patterns = np.empty(len(rows), np.uint32)
    if pattern_bits > _SHORT_BITS_MAX:
        counts, seen = np.zeros(1 << pattern_bits, np.uint32), np.empty(bits + 1, np.uint32)
        for index in range(len(rows)):
            patterns[index] = _take_commonest(
                counts, seen, _count(rows[index], bits, pattern_bits, counts, seen)
            )
        return patterns

    ends, earlier = np.zeros(rows.shape[1], np.uint64), np.zeros((_SHORT_BITS_MAX, rows.shape[1]), np.uint64)
    for position in range(pattern_bits - 1, bits):
        ends[position >> 6] |= np.uint64(1) << np.uint64(63 - (position & 63))
    for index in range(len(rows)):
        patterns[index] = _commonest_short(rows[index], pattern_bits, ends, earlier)
    return patterns


@kernel(reads(np.uint64), INT, INT)
def visiting_order(probe: Words, bits: int, pattern_bits: int) -> Ints:
    """The patterns that the probe has at least twice, by falling count; ties go to the smallest."""
    counts, seen = np.zeros(1 << pattern_bits, np.uint32), np.empty(bits + 1, np.uint32)
    distinct = _count(probe, bits, pattern_bits, counts, seen)
    repeated = 0
    for index in range(distinct):
        if counts[seen[index]] > 1:
            seen[repeated] = (bits - counts[seen[index]]) << 16 | seen[index]
            repeated += 1
    keys = seen[:repeated].astype(np.int64)
    keys.sort()
    return keys & 0xFFFF
