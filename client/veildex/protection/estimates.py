"""A quick way to `biohash`'s projections of a lone embedding, with a known bound on its error.

For one row, the product with the matrix of directions takes as long as reading that matrix from memory. But
the directions are the rounded rows of a few rotations, and running those backwards reads next to nothing.
"""

import math

import numpy as np
from numpy.typing import NDArray

from veildex.protection import arithmetic
from veildex.protection.arithmetic import LENGTH, LENGTH_MAX, Vectors
from veildex.protection.key import Key

_MATRIX_VALUES_MIN = 1 << 19  # A smaller matrix is read as quickly.
_DIMENSIONS = (256, 512, 1024)  # For others a round has two transforms, or setting up takes too long.
_COLUMNS = 32
_ARITHMETIC_ERROR = 0.25  # in a direction's length; float32's rounding in four rounds is under a tenth of it


def is_worthwhile(directions: Vectors) -> bool:
    return directions.shape[1] in _DIMENSIONS and directions.size >= _MATRIX_VALUES_MIN


class Estimator:
    """A round of a rotation, backwards, is a reflection, a Walsh-Hadamard transform and a signed shuffle.

    The reflections are left out of the rounds, and made up for by one correction at the end.
    """

    def __init__(self, key: Key, directions: Vectors) -> None:
        self._bits, dimension = directions.shape
        frames, lines = math.ceil(self._bits / dimension), dimension // _COLUMNS
        rounds = arithmetic.round_words(key, "frame", range(frames), dimension)[::-1]
        # The transform is a product on each side of a vector that is cut into lines. It is made with both
        # signs, so that the shuffle can pick one, and scaled so that the rounds come to a direction's length.
        down = arithmetic.hadamard(lines) / math.sqrt(dimension) * LENGTH ** (1 / len(rounds))
        self._down = np.concatenate((down, -down)).astype(np.float32)
        self._across = arithmetic.hadamard(_COLUMNS).astype(np.float32)
        self._shape = -1, lines, _COLUMNS
        self._shuffles = [_shuffle(words) for words in rounds]

        # Follow every axis through the rounds, to learn how much of each mirror a vector loses.
        axes = np.tile(np.eye(dimension, dtype=np.float32), frames).reshape(dimension, frames, -1)
        shares, corrections = [], np.empty((0, frames, dimension), np.float32)
        for words, shuffle in zip(rounds, self._shuffles, strict=True):
            mirrors = arithmetic.mirrors(words).astype(np.float32)
            shares.append(2 * np.vecdot(axes, mirrors) / np.vecdot(mirrors, mirrors))
            axes = self._round_of_each(axes - shares[-1][..., None] * mirrors, shuffle)
            corrections = self._round_of_each(np.concatenate((corrections, [mirrors])), shuffle)
        self._shuffles[0] %= 2 * dimension  # A lone vector is the same in every frame until it is shuffled.
        self._shares = np.array(shares).transpose(2, 0, 1).reshape(-1, dimension)  # by frame and round
        self._corrections = corrections.swapaxes(0, 1).copy()

        rounding = np.linalg.norm(axes.reshape(dimension, -1)[:, : self._bits].T - directions, axis=1).max()
        self.error_max = float(rounding + _ARITHMETIC_ERROR) * LENGTH_MAX

    def _transformed(self, values: Vectors) -> Vectors:
        transformed: Vectors = self._down @ np.dot(values.reshape(-1, _COLUMNS), self._across).reshape(
            self._shape
        )
        return transformed

    def _round_of_each(self, vectors: Vectors, shuffle: NDArray[np.intp]) -> Vectors:
        return (
            self._transformed(vectors).reshape(len(vectors), -1).take(shuffle, axis=1).reshape(vectors.shape)
        )

    def estimate(self, quantised: Vectors) -> Vectors:
        """A vector's dot product with each direction, to within `error_max`."""
        values = quantised
        for shuffle in self._shuffles:
            values = self._transformed(values).take(shuffle, mode="wrap")
        shares = np.dot(self._shares, quantised).reshape(len(self._corrections), 1, -1)
        values -= (shares @ self._corrections).ravel()
        estimates: Vectors = values[: self._bits]
        return estimates


def _shuffle(words: NDArray[np.uint32]) -> NDArray[np.intp]:
    """Where each coordinate of each frame comes from, among the transformed ones and their negatives."""
    frames, dimension = words.shape
    sources = np.arange(dimension) + dimension * (2 * np.arange(frames)[:, None] + (words & 1))
    return np.take_along_axis(sources, arithmetic.permutations(words).argsort(), axis=1).ravel()
