"""BioHashing: the signs of projections on keyed orthonormal frames."""

import itertools
import math
from functools import cached_property

import numpy as np

from veildex import limits
from veildex.protection import estimates
from veildex.protection.arithmetic import LENGTH, Vectors, chunks, quantise, rotate
from veildex.protection.key import Key
from veildex.protection.scheme import Scheme, Symbols

_LONE_ROWS_MIN = (
    16  # Setting the estimator up takes 30 ms, which a command with one probe would never regain.
)


class BioHash(Scheme):
    name = "biohash"

    def __init__(self, key: Key, dimension: int, *, bits: int = 2048) -> None:
        limits.within("bits", bits, limits.TEMPLATE_BITS_MIN, limits.TEMPLATE_BITS_MAX)
        super().__init__(dimension, symbols=bits)
        self._key, self._lone_rows = key, itertools.count()
        self._directions = np.empty((bits, dimension), np.float32)
        for chunk in chunks(bits, dimension):
            frames, axes = np.divmod(np.arange(chunk.start, chunk.stop), dimension)
            basis = (axes[:, None] == np.arange(dimension)).astype(np.float32)
            self._directions[chunk] = quantise(rotate(basis, key, "frame", frames.tolist()))

    def encode(self, unit: Vectors) -> Symbols:
        return self._project(unit) > 0

    def encode_with_margins(self, unit: Vectors) -> tuple[Symbols, Vectors]:
        projections = self._project(unit)
        return projections > 0, np.abs(projections)

    def expected_distance(self, similarity: float) -> float:
        return self.symbols * math.acos(similarity) / math.pi

    def unit_directions(self) -> Vectors:
        """A row for each bit, which is set if a vector points that row's way."""
        return self._directions / np.float32(LENGTH)

    def _project(self, unit: Vectors) -> Vectors:
        """The signs are exact. For a lone row, the sizes may be estimates."""
        quantised = quantise(unit)
        if len(unit) > 1 or next(self._lone_rows) < _LONE_ROWS_MIN or not self._estimator:
            return quantised @ self._directions.T
        projections = self._estimator.estimate(quantised[0])
        (doubtful,) = (np.abs(projections) <= self._estimator.error_max).nonzero()
        projections[doubtful] = np.dot(self._directions.take(doubtful, axis=0), quantised[0])
        return projections[None]

    @cached_property
    def _estimator(self) -> estimates.Estimator | None:
        return (
            estimates.Estimator(self._key, self._directions)
            if estimates.is_worthwhile(self._directions)
            else None
        )
