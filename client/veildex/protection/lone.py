"""`biohash` for a lone embedding, as one Numba kernel. Its bits are exactly those of a batch.

For one row, NumPy's calls cost more than their work, and the product with the matrix of directions takes as
long as reading that from memory. But the directions are the rounded rows of a few rotations, and running
those backwards reads next to nothing. That gives each projection to within a known error, and only the few
whose sign it leaves in doubt are then computed from the matrix.
"""

import math
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from veildex import compiling, hints
from veildex.compiling import inner, reads, unordered, writes
from veildex.protection import arithmetic
from veildex.protection.arithmetic import LENGTH, LENGTH_MAX, Vectors
from veildex.protection.key import Key

Bytes = NDArray[np.uint8]
Shorts = NDArray[np.int16]

_ARITHMETIC_ERROR = 0.25  # in a direction's length; float32's rounding in four rounds is under a tenth of it
_BUCKETS = 1 << 12  # of margins. They are far narrower than the estimates' error.

kernel = compiling.kernels_of([Path(__file__)])


@unordered
def _peak(values: Any) -> Any:
    peak = abs(values[0])
    for index in range(len(values)):
        peak = abs(values[index]) if abs(values[index]) > peak else peak
    return peak


@unordered
def _dot(first: Any, second: Vectors) -> np.float32:
    total = np.float32(0)
    for index in range(len(second)):
        total += np.float32(first[index]) * second[index]
    return total


@unordered
def _squared_length_on_grid(scaled: Vectors) -> float:
    total = 0.0
    for index in range(len(scaled)):
        total += np.float64(np.rint(scaled[index] * np.float32(1 << 19))) ** 2
    return total


@inner
def _normalise(values: Any, out: Vectors) -> bool:
    """As `arithmetic.normalise` does. False for zeros."""
    peak = _peak(values)
    for index in range(len(out)):
        out[index] = values[index] / peak
    scale = np.float32((1 << 19) / math.sqrt(_squared_length_on_grid(out))) if peak else np.float32(0)
    for index in range(len(out)):
        out[index] *= scale
    return bool(peak)


@inner
def _quantise(embedding: NDArray[np.float64], center: Vectors, out: Vectors) -> bool:
    """As `unit_rows` and `arithmetic.quantise` do. False where they would refuse."""
    finite = differing = 0
    for index in range(len(embedding)):
        finite += abs(embedding[index]) < np.inf
        differing += embedding[index] != embedding[0]
    if finite < len(embedding) or not differing or not _normalise(embedding, out):
        return False
    for index in range(len(center)):
        out[index] -= center[index]
    if len(center) and not _normalise(out, out):
        return False
    for index in range(len(out)):
        out[index] = np.rint(out[index] * np.float32(LENGTH))
    return True


@inner
def _butterflies(values: Vectors, sums: Vectors, differences: Vectors) -> None:
    for index in range(len(sums)):
        first, second = values[np.uint64(2 * index)], values[np.uint64(2 * index + 1)]
        sums[index], differences[index] = first + second, first - second


@inner
def _reflect(values: Vectors, mirror: Shorts, weight: np.float32) -> None:
    share = _dot(mirror, values) * weight
    for index in range(len(values)):
        values[index] -= share * np.float32(mirror[index])


@kernel(reads(np.float32), reads(np.int16, 4), reads(np.float32, 2))
def _turned_back(vector: Vectors, rounds: Shorts, weights: Vectors) -> Vectors:
    """Its dot product with each direction of each frame. A round is reflected, transformed and shuffled."""
    dimension, frames = len(vector), weights.shape[1]
    values, spare = np.empty(frames * dimension, np.float32), np.empty(frames * dimension, np.float32)
    scale, half = np.float32(LENGTH / math.pow(dimension, len(rounds) / 2)), len(values) // 2
    for frame in range(frames):
        start = values[frame * dimension : (frame + 1) * dimension]
        for index in range(dimension):
            start[index] = vector[index] * scale
    for number in range(len(rounds)):
        mirrors, sources, signs = rounds[number, 0], rounds[number, 1].ravel(), rounds[number, 2].ravel()
        for frame in range(frames):
            _reflect(
                values[frame * dimension : (frame + 1) * dimension], mirrors[frame], weights[number, frame]
            )
        # These leave each transformed coordinate beside the same one of the other frames.
        for _ in range(int(math.log2(dimension))):
            _butterflies(values, spare[:half], spare[half:])
            values, spare = spare, values
        for index in range(len(values)):
            spare[index] = values[np.uint16(sources[index])] * np.float32(signs[index])
        values, spare = spare, values
    return values


@inner
def _rank(margins: Vectors, band_by_rank: Bytes, cursors: Any, out: Bytes) -> None:
    """Give each symbol its band, by a counting sort."""
    scale = np.float32(_BUCKETS - 1) / max(_peak(margins), np.float32(1))
    for index in range(len(out)):
        cursors[np.uint16(abs(margins[index]) * scale)] += 1
    below = 0
    for index in range(len(cursors)):
        cursors[index], below = below, below + cursors[index]
    for index in range(len(out)):
        bucket = np.uint16(abs(margins[index]) * scale)
        out[index] = band_by_rank[cursors[bucket]]
        cursors[bucket] += 1


@kernel(
    reads(np.float64, 2),
    reads(np.float32),
    reads(np.int16, 4),
    reads(np.float32, 2),
    reads(np.int16, 2),
    numba.float32,
    reads(np.uint8),
    writes(np.uint8, 2),
    writes(np.uint8, 2),
    nogil=False,
)
def _protect(
    embedding: NDArray[np.float64],
    center: Vectors,
    rounds: Shorts,
    weights: Vectors,
    directions: Shorts,
    error_max: float,
    band_by_rank: Bytes,
    packed: Bytes,
    bands: Bytes,
) -> bool:
    quantised = np.empty(embedding.shape[1], np.float32)
    if not _quantise(embedding[0], center, quantised):
        return False
    projections = _turned_back(quantised, rounds, weights)
    # Listed first, so that their rows are fetched without a branch between them.
    doubtful, count = np.empty(len(directions) + 1, np.uint16), 0
    for bit in range(len(directions)):
        doubtful[count] = bit
        count += abs(projections[bit]) <= error_max
    for bit in doubtful[:count]:
        projections[bit] = _dot(directions[bit], quantised)
    projections[len(directions) :] = 0  # A frame is whole bytes, so this is also the padding.
    for byte in range(packed.shape[1]):
        value = 0
        for bit in range(8):
            value |= (projections[np.uint64(8 * byte + bit)] > 0) << (7 - bit)
        packed[0, byte] = value
    if len(bands):
        _rank(projections[: len(directions)], band_by_rank, np.zeros(_BUCKETS + 1, np.uint16), bands[0])
    return True


def _backwards(words: NDArray[np.uint32]) -> Shorts:
    """A round's mirrors; and for each coordinate, where it lies after the transform, and its sign."""
    frames = len(words)
    undoing = arithmetic.permutations(words).argsort()
    signs = 1 - 2 * np.take_along_axis(words & 1, undoing, axis=1).astype(np.int16)
    return np.array(
        [arithmetic.mirrors(words), undoing * frames + np.arange(frames)[:, None], signs], np.int16
    )


class LoneRows:
    def __init__(self, key: Key, directions: Vectors, center: Vectors | None) -> None:
        """The dimension is a power of two."""
        self._bits, dimension = directions.shape
        frames = range(math.ceil(self._bits / dimension))
        rounds = np.array(
            list(map(_backwards, arithmetic.round_words(key, "frame", frames, dimension)[::-1]))
        )
        weights = (2 / np.square(rounds[:, 0], dtype=np.float64).sum(axis=2)).astype(np.float32)
        axes = np.array([_turned_back(axis, rounds, weights) for axis in np.eye(dimension, dtype=np.float32)])
        rounding = np.linalg.norm(axes[:, : self._bits].T - directions, axis=1).max()
        self.error_max = float(rounding + _ARITHMETIC_ERROR) * LENGTH_MAX
        center = np.empty(0, np.float32) if center is None else center
        by_rank = hints.band_by_rank(self._bits)
        self._tables = center, rounds, weights, directions.astype(np.int16), self.error_max, by_rank

    def protect(self, row: NDArray[Any], hinted: bool) -> tuple[Bytes, Bytes] | None:
        """The packed bits, and the bands if `hinted`. None if the row is unusable."""
        packed, bands = (
            np.empty((1, (self._bits + 7) >> 3), np.uint8),
            np.empty((+hinted, self._bits), np.uint8),
        )
        is_usable = _protect(row.astype(np.float64, order="C"), *self._tables, packed, bands)
        return (packed, bands) if is_usable else None
