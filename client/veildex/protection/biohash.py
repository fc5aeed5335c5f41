"""BioHashing: the signs of projections on keyed orthonormal frames."""

import math

import numpy as np

from veildex import limits
from veildex.protection.arithmetic import Rows, chunks, quantise, rotate
from veildex.protection.key import Key
from veildex.protection.scheme import Scheme, Symbols


class BioHash(Scheme):
    name = "biohash"

    def __init__(self, key: Key, dimension: int, *, bits: int = 2048) -> None:
        limits.within("bits", bits, limits.TEMPLATE_BITS_MIN, limits.TEMPLATE_BITS_MAX)
        super().__init__(dimension, symbols=bits)
        self._directions = np.empty((bits, dimension), np.float32)
        for chunk in chunks(bits, dimension):
            frames, axes = np.divmod(np.arange(chunk.start, chunk.stop), dimension)
            basis = (axes[:, None] == np.arange(dimension)).astype(np.float32)
            self._directions[chunk] = quantise(rotate(basis, key, "frame", frames.tolist()))

    def encode(self, unit: Rows) -> Symbols:
        return self._project(unit) > 0

    def encode_with_margins(self, unit: Rows) -> tuple[Symbols, Rows]:
        projections = self._project(unit)
        return projections > 0, np.abs(projections)

    def expected_distance(self, similarity: float) -> float:
        return self.symbols * math.acos(similarity) / math.pi

    def _project(self, unit: Rows) -> Rows:
        return quantise(unit) @ self._directions.T
