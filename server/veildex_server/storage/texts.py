"""A column of text, held as a table of entries and a code for each row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from veildex_server.kernels import texts as kernels
from veildex_server.kernels.jit import Bytes, Codes, Ints

_BLANK_TABLE = np.array([0, 1], np.int64), np.zeros(1, np.uint8)
_ZERO = bytes(4)


def zero_codes(count: int) -> Codes:
    """The codes of a column with one entry, which take no memory."""
    return np.ndarray(count, np.uint32, _ZERO, strides=(0,))


@dataclass(frozen=True, slots=True)
class Texts:
    codes: Codes
    offsets: Ints
    data: Bytes  # UTF-8, with a NUL after each entry
    ranked: bool = False  # The entries are distinct and sorted, so codes compare as their texts do.

    @classmethod
    def from_bytes(cls, data: bytes | bytearray) -> Self:
        """A row for each NUL-terminated entry."""
        array = np.frombuffer(data, np.uint8)
        offsets = np.concatenate(([0], np.flatnonzero(array == 0) + 1))
        return cls(np.arange(len(offsets) - 1, dtype=np.uint32), offsets, array, len(offsets) == 2)

    @classmethod
    def of(cls, texts: Sequence[str]) -> Self:
        return cls.from_bytes("\0".join([*texts, ""]).encode())

    @classmethod
    def blank(cls, count: int) -> Self:
        return cls(zero_codes(count), *_BLANK_TABLE, True)

    @classmethod
    def concatenate(cls, columns: Sequence["Texts"]) -> "Texts":
        first = columns[0]
        if len(columns) == 1:
            return first
        if first.entries == 1 and all(
            c.data is first.data or c.data.data == first.data.data for c in columns
        ):
            return cls(zero_codes(sum(map(len, columns))), first.offsets, first.data, True)
        codes, offsets, entries, size = [], [first.offsets[:1]], 0, 0
        for column in columns:
            codes.append(column.codes + np.uint32(entries))
            offsets.append(column.offsets[1:] + size)
            entries, size = entries + column.entries, size + len(column.data)
        return cls(np.concatenate(codes), np.concatenate(offsets), np.concatenate([c.data for c in columns]))

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def entries(self) -> int:
        return len(self.offsets) - 1

    @property
    def is_blank(self) -> bool:
        """Every entry is empty."""
        return len(self.data) == self.entries

    def entry(self, code: int) -> str:
        return self.data[self.offsets[code] : self.offsets[code + 1] - 1].tobytes().decode()

    def __getitem__(self, row: int) -> str:
        return self.entry(int(self.codes[row]))

    def tolist(self) -> list[str]:
        _, data = kernels.gather(self.offsets, self.data, np.ascontiguousarray(self.codes))
        return data.tobytes().decode().split("\0")[:-1]

    def table(self) -> list[str]:
        """Every entry, by its code."""
        return self.data.tobytes().decode().split("\0")[:-1]

    def filled_rows(self) -> Ints:
        """Those that are not empty."""
        return np.flatnonzero((np.diff(self.offsets) > 1)[self.codes])

    def recoded(self, codes: NDArray[Any]) -> "Texts":
        """Other rows over the same table."""
        codes = zero_codes(len(codes)) if self.entries == 1 else codes.astype(np.uint32, copy=False)
        return Texts(codes, self.offsets, self.data, self.ranked)

    def take(self, rows: NDArray[Any]) -> "Texts":
        """The given rows. The table still has the others' text: see `pruned`."""
        return self.recoded(rows if self.entries == 1 else self.codes[rows])

    def pruned(self) -> "Texts":
        """Without the entries that no row uses, which may be those of erased subjects."""
        if self.entries == 1 and len(self):
            return self
        used: NDArray[Any]
        codes: NDArray[Any]
        if 16 * len(self) < self.entries:
            used, codes = np.unique(self.codes, return_inverse=True)
        else:
            is_used = np.zeros(self.entries, bool)
            is_used[self.codes] = True
            if is_used.all():
                return self
            used, codes = np.flatnonzero(is_used), (np.cumsum(is_used, dtype=np.uint32) - 1)[self.codes]
        table = kernels.gather(self.offsets, self.data, used.astype(np.uint32))
        return Texts(self.codes, *table, self.ranked).recoded(codes)

    def canonical(self) -> "Texts":
        """Pruned and ranked."""
        column = self.pruned()
        if column.ranked:
            return column
        places, distinct = kernels.rank(column.offsets, column.data)
        table = kernels.gather(column.offsets, column.data, distinct)
        return Texts(column.codes, *table, True).recoded(places[column.codes])

    def order(self) -> Codes:
        """The rows of a ranked column, sorted by their text."""
        return kernels.order_by(np.ascontiguousarray(self.codes))

    def containing(self, needle: str) -> NDArray[np.bool_]:
        found = kernels.containing(self.offsets, self.data, np.frombuffer(needle.encode(), np.uint8))
        return found.view(bool)[self.codes]

    def is_well_formed(self) -> bool:
        """Of a column with rows. Raises ValueError if it is not UTF-8."""
        ends = np.flatnonzero(self.data == 0) + 1
        return bool(
            np.array_equal(self.offsets, np.concatenate(([0], ends)))
            and self.offsets[-1] == len(self.data)
            and self.codes.max() < self.entries
            and (self.data.max() < 0x80 or str(self.data.data, "utf-8"))
        )
