"""Index-of-max hashing by Gaussian random projection: which of q projections is the largest, m times."""

import math

import numpy as np

from veildex import limits
from veildex.protection.arithmetic import LENGTH, MATRIX_VALUES_MAX, Vectors, normals, quantise
from veildex.protection.key import Key
from veildex.protection.scheme import Scheme, Symbols, symbol_bits_for


class IomGrp(Scheme):
    name = "iom-grp"

    def __init__(self, key: Key, dimension: int, *, m: int = 512, q: int = 16) -> None:
        super().__init__(dimension, symbols=m, symbol_bits=symbol_bits_for(m, "q", q), row_values=m * q)
        limits.within("dimension x m x q", dimension * m * q, 1, MATRIX_VALUES_MAX)
        directions = np.empty((m, q, dimension), np.float32)
        longest = 0.0
        for symbol in range(m):
            directions[symbol] = draws = normals(key, symbol, q, dimension)
            longest = max(longest, math.sqrt(np.square(draws, dtype=np.float64).sum(axis=1).max()))
        directions *= np.float32(LENGTH / longest)  # One factor for all keeps the entries independent.
        self._directions = np.rint(directions, out=directions).reshape(m * q, dimension)

    def encode(self, unit: Vectors) -> Symbols:
        symbols: Symbols = self._project(unit).argmax(axis=2)
        return symbols

    def encode_with_margins(self, unit: Vectors) -> tuple[Symbols, Vectors]:
        projections = self._project(unit)
        symbols = projections.argmax(axis=2)
        return symbols, np.take_along_axis(projections, symbols[..., None], axis=2)[..., 0]

    def _project(self, unit: Vectors) -> Vectors:
        return (quantise(unit) @ self._directions.T).reshape(len(unit), self.symbols, -1)
