"""The unprotected baseline: the signs of the embedding itself."""

import math

from veildex.protection.arithmetic import Vectors
from veildex.protection.key import Key
from veildex.protection.scheme import Scheme, Symbols


class Sign(Scheme):
    name = "sign"
    keyed = False

    def __init__(self, key: Key, dimension: int) -> None:
        super().__init__(dimension, symbols=dimension)

    def encode(self, unit: Vectors) -> Symbols:
        return unit > 0

    def expected_distance(self, similarity: float) -> float:
        return self.symbols * math.acos(similarity) / math.pi
