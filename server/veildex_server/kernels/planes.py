"""Bit planes: their layout, and how to make them from rows. `scan` searches them.

A plane is one bit of many templates, side by side, so that one instruction works on 512 of them.
A block's planes come in stripes, each of `stripe_rows` consecutive rows. A stripe has a plane for each bit
of the template, then one for each binary digit of half the row's weight (its number of ones), lowest first.
Row r of a stripe is bit r of the plane, counted from the low end of its first byte. A plane takes
`plane_bytes`: whole vectors, so every load stays inside it, and an odd number, to spread cache sets.
"""

import numpy as np

from veildex_server.kernels.jit import INT, Words, inner, kernel, writes
from veildex_server.kernels.machine import VECTOR_BYTES, VECTOR_LANES, popcount
from veildex_server.kernels.records import PlanesRecord, address_of
from veildex_server.kernels.rows import TEMPLATES

STRIPE_ROWS_MAX = 65_536


def stripe_shape(count: int, bits: int) -> tuple[int, int, int]:
    """For a block of `count` rows: the rows in a stripe, its planes, and the bytes in a plane."""
    stripes = -(-count // STRIPE_ROWS_MAX)
    vectors = -(-count // (stripes * VECTOR_LANES))
    return vectors * VECTOR_LANES, bits + (bits // 2).bit_length(), (vectors | 1) * VECTOR_BYTES


def record(planes: Words, count: int, bits: int) -> PlanesRecord:
    """Describe to the kernels the stripes, end to end, of `count` rows."""
    stripe_rows, _, plane_bytes = stripe_shape(count, bits)
    return PlanesRecord(address=address_of(planes), stripe_rows=stripe_rows, plane_bytes=plane_bytes)


@inner
def transpose(square: Words) -> None:
    """Transpose eight 64 x 64 bit matrices, word i of matrix m being `square[8 * i + m]`."""
    step, mask = 32, np.uint64(0xFFFFFFFF)
    while step:
        for group in range(0, 512, 16 * step):
            low, high = square[group : group + 8 * step], square[group + 8 * step : group + 16 * step]
            for word in range(8 * step):
                swapped = (low[word] >> np.uint64(step) ^ high[word]) & mask
                low[word] ^= swapped << np.uint64(step)
                high[word] ^= swapped
        step >>= 1
        mask ^= mask << np.uint64(step)


@kernel(TEMPLATES, INT, writes(np.uint64, 2))
def slice_stripe(rows: Words, bits: int, planes: Words) -> None:
    """Fill a zeroed stripe, of shape (planes, words in a plane), from its rows."""
    square, weights = np.empty(512, np.uint64), np.empty(VECTOR_LANES, np.uint64)
    for first in range(0, len(rows), VECTOR_LANES):
        weights[:] = 0
        for word in range(rows.shape[1] + 1):  # The half weight is sliced as if it were one more word.
            is_weight = word == rows.shape[1]
            square[:] = 0
            for lane in range(min(VECTOR_LANES, len(rows) - first)):
                if is_weight:
                    value = weights[lane] >> np.uint64(1)
                else:
                    value = rows[first + lane, word]
                    weights[lane] += np.uint64(popcount(value))
                square[(lane & 63) * 8 + (lane >> 6)] = value
            transpose(square)
            for bit in range(64):
                plane, end = (bits + bit, len(planes)) if is_weight else (word * 64 + (bit ^ 7), bits)
                if plane < end:
                    for part in range(8):
                        planes[plane, (first >> 6) + part] = square[bit * 8 + part]
