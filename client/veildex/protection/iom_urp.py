"""Index-of-max hashing by uniformly random permutation.

Each of m symbols multiplies p permutations of the embedding, and names the largest of the first k products.
"""

import numpy as np

from veildex import limits
from veildex.protection.arithmetic import MATRIX_VALUES_MAX, Vectors, chunks, permutations, quantise
from veildex.protection.key import Key
from veildex.protection.scheme import Scheme, Symbols, symbol_bits_for

_FACTORS_MAX = 16  # A factor is 0 or from 2**-5 to 2**7 in size, so no product leaves float32's range.


class IomUrp(Scheme):
    name = "iom-urp"

    def __init__(self, key: Key, dimension: int, *, m: int = 512, p: int = 2, k: int = 50) -> None:
        super().__init__(dimension, symbols=m, symbol_bits=symbol_bits_for(m, "k", k))
        limits.within("k, which cannot exceed the dimension,", k, 2, dimension)
        limits.within("p", p, 1, _FACTORS_MAX)
        limits.within("dimension x m x p", dimension * m * p, 1, MATRIX_VALUES_MAX)
        self._coordinates = np.empty((p, m, k), np.intp)
        for symbol in range(m):
            words = np.frombuffer(key.stream(4 * p * dimension, "permutation", symbol), "<u4")
            self._coordinates[:, symbol] = permutations(words.reshape(p, dimension))[:, :k]

    def encode(self, unit: Vectors) -> Symbols:
        symbols = np.empty((len(unit), self.symbols), np.uint8)
        for rows in chunks(*unit.shape):
            # Transposed, so that picking a coordinate copies it for many embeddings at once.
            factors = np.ascontiguousarray(quantise(unit[rows]).T) / np.float32(32)
            for group in chunks(self.symbols, self._coordinates.shape[2] * factors.shape[1]):
                first, *others = self._coordinates[:, group]
                products = factors.take(first, axis=0)
                for coordinates in others:
                    products *= factors.take(coordinates, axis=0)
                symbols[rows, group] = products.argmax(axis=1).T
        return symbols
