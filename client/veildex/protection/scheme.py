"""The interface that every protection scheme implements, ours and a researcher's alike."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from veildex import limits
from veildex.protection.arithmetic import Vectors, chunks, normals
from veildex.protection.key import Key

Symbols = NDArray[np.integer[Any] | np.bool_]

BATCH_VALUES = 1 << 22  # in the widest array of one call to `encode`
_SIMULATED_PAIRS = 1024
# Every scheme of this process, by name. A gallery's format can choose among these, and import no other.
DEFINED: dict[str, type["Scheme"]] = {}


class Scheme(ABC):
    """A keyed map from embeddings to symbols. `Protector` checks, centres, rotates and packs around it.

    A subclass is built as `Class(key, dimension, **parameters)`. Its parameters are the keyword-only
    arguments of its `__init__`, all integers. It draws every random choice from `key.stream`.
    """

    name: ClassVar[str]
    keyed: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        if isinstance(name := vars(cls).get("name"), str):
            DEFINED[name] = cls

    def __init__(self, dimension: int, *, symbols: int, symbol_bits: int = 1, row_values: int = 0) -> None:
        """`row_values` is the most numbers that `encode` holds for one row. It sizes the batches."""
        self.dimension = dimension
        self.symbols = symbols
        self.symbol_bits = symbol_bits
        self.row_values = max(row_values, dimension, symbols)

    @abstractmethod
    def encode(self, unit: Vectors) -> Symbols:
        """Map (rows, dimension) embeddings of length 1 to (rows, symbols) integers of `symbol_bits` bits."""

    def expected_distance(self, similarity: float) -> float:
        """The mean number of symbols that differ at a cosine similarity, here over simulated pairs."""
        first, across = (
            normals(Key(bytes(32)), label, _SIMULATED_PAIRS, self.dimension).astype(np.float64)
            for label in (0, 1)
        )
        first /= np.linalg.norm(first, axis=1, keepdims=True)
        across -= first * np.vecdot(first, across)[:, None]
        across /= np.linalg.norm(across, axis=1, keepdims=True)
        pairs = np.array([first, similarity * first + math.sqrt(1 - similarity**2) * across], np.float32)
        differing = sum(
            int(np.count_nonzero(self.encode(pairs[0, chunk]) != self.encode(pairs[1, chunk])))
            for chunk in chunks(_SIMULATED_PAIRS, self.row_values, BATCH_VALUES)
        )
        return differing / _SIMULATED_PAIRS


def symbol_bits_for(m: int, name: str, choices: int) -> int:
    """The width of a symbol that names one of `choices`, once m of them are known to make a template."""
    symbol_bits = (limits.within(name, choices, 2, 1 << limits.SYMBOL_BITS_MAX) - 1).bit_length()
    fewest = math.ceil(limits.TEMPLATE_BITS_MIN / symbol_bits)
    limits.within(f"m, with {name}={choices},", m, fewest, limits.TEMPLATE_BITS_MAX // symbol_bits)
    return symbol_bits


def pack(symbols: Symbols, symbol_bits: int) -> NDArray[np.uint8]:
    """Write each row's symbols most significant bit first, and pad its last byte with zeros."""
    if symbol_bits > 1:
        bits_of = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)[:, -symbol_bits:]
        symbols = bits_of.take(symbols, axis=0).reshape(len(symbols), -1)
    return np.packbits(symbols, axis=1)
