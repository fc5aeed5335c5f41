"""Vector arithmetic whose results are the same on every machine. Changing any of it changes templates.

BLAS adds in an order of its own, so every sum here is over whole numbers that its floats hold exactly.
Everything else is a single IEEE 754 operation on each element.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from veildex.protection.key import Key

Vectors = NDArray[np.float32]
Label = Key | bytes | str | int

LENGTH = 4000
LENGTH_MAX = 4064  # Rounding adds at most 64. Its square is below 2**24, where float32 stops being exact.
CACHED_VALUES = 1 << 16  # Arrays of this size stay in a core's cache from one pass to the next.
MATRIX_VALUES_MAX = 1 << 28
_INDEX_MASK = np.uint32((1 << 14) - 1)  # holds any coordinate's index


def chunks(rows: int, row_values: int, values_max: int = CACHED_VALUES) -> Iterator[slice]:
    """Cut `rows` rows into runs of about `values_max` values."""
    step = max(1, values_max // row_values)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def normalise(rows: NDArray[np.floating], peaks: NDArray[np.floating], out: Vectors) -> None:
    """Scale rows to length 1. `peaks` has each row's largest magnitude, which is finite and not 0."""
    np.divide(rows, peaks[:, None], out=out)
    grid = out * np.float32(1 << 19)
    whole = np.rint(grid, out=grid).astype(np.float64)
    out *= ((1 << 19) / np.sqrt(np.vecdot(whole, whole))).astype(np.float32)[:, None]


def quantise(unit: Vectors) -> Vectors:
    """Whole-numbered rows, whose dot products with one another are exact in float32."""
    scaled = unit * np.float32(LENGTH)
    np.rint(scaled, out=scaled)
    return scaled


def permutations(words: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Order each row's indices by the top 18 bits of its words, and then by index."""
    tagged: NDArray[np.uint32] = words & ~_INDEX_MASK | np.arange(words.shape[-1], dtype=np.uint32)
    return np.sort(tagged) & _INDEX_MASK


def normals(key: Key, label: int, rows: int, dimension: int) -> Vectors:
    """Independent normal draws, as whole numbers with a standard deviation of 4,096."""
    draws = np.frombuffer(key.stream(2 * rows * dimension, "normal", label), "<u2")
    return _normal_quantiles().take(draws).reshape(rows, dimension)


@cache
def _normal_quantiles() -> Vectors:
    from statistics import NormalDist  # slow to import, and only this scheme needs it

    quantile = NormalDist(sigma=4096).inv_cdf
    return np.array([round(quantile((draw + 0.5) / 65536)) for draw in range(65536)], np.float32)


def round_words(key: Key, purpose: str, labels: Iterable[Label], dimension: int) -> NDArray[np.uint32]:
    """What a rotation draws on, by round, label and coordinate."""
    rounds = 4 if dimension >= 64 else 16  # A round mixes less in few dimensions.
    stream = b"".join(key.stream(4 * rounds * dimension, purpose, label) for label in labels)
    return np.frombuffer(stream, "<u4").reshape(-1, rounds, dimension).swapaxes(0, 1)


def mirrors(words: NDArray[np.uint32]) -> NDArray[np.float64]:
    """The vector along which a round reflects."""
    return 2.0 * ((words & _INDEX_MASK) >> 2) - 4095


def rotate(unit: Vectors, key: Key, purpose: str, labels: Sequence[Label]) -> Vectors:
    """Turn each unit row by the pseudorandom orthogonal map that the key gives for its label."""
    dimension = unit.shape[1]
    rotated = np.empty_like(unit)
    for chunk in chunks(len(unit), dimension, CACHED_VALUES // 2):
        distinct: dict[Label, int] = {}
        choices = [distinct.setdefault(label, len(distinct)) for label in labels[chunk]]
        rows = np.rint(unit[chunk] * np.float64(1 << 24))
        for words in round_words(key, purpose, distinct, dimension):
            rows = _mix(rows, words, choices if len(distinct) > 1 else [0])
        rotated[chunk] = rows / (1 << 24)
    return rotated


def _mix(rows: NDArray[np.float64], words: NDArray[np.uint32], choices: list[int]) -> NDArray[np.float64]:
    """One round: permute, flip signs and spread, then reflect. Row i draws on words[choices[i]]."""
    count, dimension = rows.shape
    mixed: NDArray[np.float64] = rows.take(
        permutations(words)[choices] + np.arange(count)[:, None] * dimension
    )
    low_bits = (words & _INDEX_MASK).astype(np.int16)[choices]
    # Two overlapping transforms cover a dimension that is not a power of two.
    size = 1 << (dimension.bit_length() - 1)
    for bit, start in enumerate(sorted({0, dimension - size})):
        span = np.s_[:, start : start + size]
        mixed[span] = _walsh_hadamard(mixed[span] * (1 - 2 * (low_bits[span] >> bit & 1)))
    # Without the reflection, a small dimension would have only a handful of rotations.
    mirror = mirrors(words)[choices]
    mixed -= (2 * np.vecdot(mixed, mirror) / np.vecdot(mirror, mirror))[:, None] * mirror
    np.rint(mixed, out=mixed)
    return mixed


def _walsh_hadamard(rows: NDArray[np.float64]) -> NDArray[np.float64]:
    """The orthonormal transform, rounded. It is the Kronecker product of two small ones, which BLAS runs."""
    size = rows.shape[1]
    inner = 1 << (size.bit_length() // 2)
    halfway = (rows.reshape(-1, inner) @ hadamard(inner)).reshape(len(rows), -1, inner)
    spread = (hadamard(size // inner) @ halfway).reshape(rows.shape)
    spread /= math.sqrt(size)
    np.rint(spread, out=spread)
    return spread


@cache
def hadamard(size: int) -> NDArray[np.float64]:
    index = np.arange(size)
    return np.where(np.bitwise_count(index[:, None] & index) % 2, -1.0, 1.0)
