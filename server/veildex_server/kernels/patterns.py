"""Frequent binary patterns (Osorio-Roig et al.): the bin of a reference, and the bins a probe visits.

A pattern is the value of a window of `pattern_bits` bits, which slides along the template a bit at a time.
"""

import numpy as np

from veildex_server.kernels.jit import INT, Codes, Ints, Words, inline, inner, kernel, reads, signed
from veildex_server.kernels.machine import swap_bytes
from veildex_server.kernels.rows import TEMPLATES

_TABLE_BITS_MAX = 5  # Patterns this short are counted a byte index a time, from a table.
_TABLE_ROWS_MIN = 256  # Fewer rows do not repay making the table.


@inner
def _count(row: Words, first: int, bits: int, pattern_bits: int, counts: Codes, seen: Codes) -> int:
    """Count the windows that end index bit `first` or later. Lists the new patterns, and returns how many."""
    distinct = window = 0
    mask = (1 << pattern_bits) - 1
    for word in range(max(first - pattern_bits, 0) >> 6, len(row)):
        rest = signed(swap_bytes(row[word]))
        for position in range(word * 64, min(word * 64 + 64, bits)):
            window = (window << 1 | (rest < 0)) & mask
            rest <<= 1
            if position >= first:
                seen[distinct] = window
                distinct += counts[window] == 0
                counts[window] += 1
    return distinct


@inner
def _count_bytes(row: Words, whole_bytes: int, pattern_bits: int, table: Words, totals: Words) -> None:
    """Sum, over every byte but the first, the table's counts of the windows that end in that byte."""
    data = row.view(np.uint8)
    mask = len(table) - 1
    for half in range(0, max((1 << pattern_bits) // 4, 1), 4):
        a = b = c = d = np.uint64(0)  # four 16-bit counts each
        for byte in range(1, whole_bytes):
            counts = table[(signed(data[byte - 1]) << 8 | data[byte]) & mask]
            a, b, c, d = a + counts[half], b + counts[half + 1], c + counts[half + 2], d + counts[half + 3]
        totals[half], totals[half + 1], totals[half + 2], totals[half + 3] = a, b, c, d


@inline
def _byte_table(pattern_bits: int) -> Words:
    """For each byte, with the bits before it, the counts of the windows that end in it: four to a word."""
    table = np.zeros((128 << pattern_bits, 4 if pattern_bits < 5 else 8), np.uint64)
    for context in range(len(table)):
        for shift in range(8):
            pattern = context >> shift & (1 << pattern_bits) - 1
            table[context, pattern >> 2] += np.uint64(1 << 16 * (pattern & 3))
    return table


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
    counts, seen = np.zeros(1 << pattern_bits, np.uint32), np.empty(bits + 1, np.uint32)
    if pattern_bits > _TABLE_BITS_MAX or len(rows) < _TABLE_ROWS_MIN:
        for index in range(len(rows)):
            distinct = _count(rows[index], pattern_bits - 1, bits, pattern_bits, counts, seen)
            patterns[index] = _take_commonest(counts, seen, distinct)
        return patterns

    table, totals = _byte_table(pattern_bits), np.zeros(8, np.uint64)
    for index in range(len(rows)):
        row = rows[index]
        _count(row[:1], pattern_bits - 1, 8, pattern_bits, counts, seen)  # the first byte,
        if bits % 8:
            _count(row, bits - bits % 8, bits, pattern_bits, counts, seen)  # a last one that is not whole,
        _count_bytes(row, bits // 8, pattern_bits, table, totals)  # and those between
        for pattern in range(len(counts)):
            counts[pattern] += signed(totals[pattern >> 2]) >> 16 * (pattern & 3) & 0xFFFF
            seen[pattern] = pattern
        patterns[index] = _take_commonest(counts, seen, len(counts))
    return patterns


@kernel(reads(np.uint64), INT, INT)
def visiting_order(probe: Words, bits: int, pattern_bits: int) -> Ints:
    """The patterns that the probe has index least twice, by falling count; ties go to the smallest."""
    counts, seen = np.zeros(1 << pattern_bits, np.uint32), np.empty(bits + 1, np.uint32)
    distinct = _count(probe, pattern_bits - 1, bits, pattern_bits, counts, seen)
    repeated = 0
    for index in range(distinct):
        if counts[seen[index]] > 1:
            seen[repeated] = (bits - counts[seen[index]]) << 16 | seen[index]
            repeated += 1
    keys = seen[:repeated].astype(np.int64)
    keys.sort()
    return keys & 0xFFFF
