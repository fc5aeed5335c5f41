"""BioHashing: the signs of projections on keyed orthonormal frames."""

import math
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from veildex import limits
from veildex.protection.arithmetic import LENGTH, Vectors, chunks, quantise, rotate
from veildex.protection.key import Key
from veildex.protection.scheme import Scheme, Symbols

if TYPE_CHECKING:
    from veildex.protection.lone import LoneRows

_LONE_DIMENSIONS = (64, 128, 256, 512, 1024)  # For others a round has two transforms, or setting up is slow.


class BioHash(Scheme):
    name = "biohash"

    def __init__(self, key: Key, dimension: int, *, bits: int = 2048) -> None:
        limits.within("bits", bits, limits.TEMPLATE_BITS_MIN, limits.TEMPLATE_BITS_MAX)
        super().__init__(dimension, symbols=bits)
        self._key = key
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
        return quantise(unit) @ self._directions.T

    def lone_rows(self, center: Vectors | None) -> "LoneRows | None":
        """A quicker way for one embedding at a time, where Numba is installed."""
        if self.dimension not in _LONE_DIMENSIONS or not find_spec("numba"):
            return None
        from veildex.protection.lone import LoneRows

        return LoneRows(self._key, self._directions, center)
