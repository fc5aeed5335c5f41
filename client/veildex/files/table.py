"""The records of any format, held by column so that a matrix of embeddings stays one array."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from veildex import limits
from veildex.errors import InputFileError

T = TypeVar("T")

SAMPLE_ROWS = 64  # a layout is judged on these; every later row is held to it
_BATCH_VALUES = 1 << 20
_BATCH_ROWS_MAX = 8192


@dataclass
class Table:
    """Some records of a file. A name is empty where the file gives none."""

    file: str
    names: Sequence[str]
    rows: Sequence[int]  # their numbers in the file
    columns: Sequence[Any] = ()

    def column(self, index: int) -> Any:
        """A list or array of cells."""
        return self.columns[index]

    def sample(self) -> list[Sequence[Any]]:
        return [column[:SAMPLE_ROWS] for column in self.columns]

    def numbers(self, indices: Sequence[int]) -> NDArray[Any]:
        """The quick way to a matrix. If it fails or is not numeric, cells are converted one by one."""
        return np.array([self.column(index) for index in indices]).T

    def convert(self, index: int, read: Callable[[Any], T]) -> list[T]:
        """Read each cell of a column, and name the first that raises `ValueError`."""
        cells, converted = self.column(index), list[T]()
        if isinstance(cells, np.ndarray) and cells.dtype.kind in "USiu":
            cells = cells.tolist()  # Python's own values are quicker to take one by one.
        try:
            for cell in cells:
                converted.append(read(cell))
        except (ValueError, OverflowError) as error:
            raise InputFileError(f"{self.where(len(converted), index)}: {error}") from None
        return converted

    def title(self, index: int) -> str:
        return repr(self.names[index]) if self.names[index] else str(index + 1)

    def titles(self, indices: Iterable[int]) -> str:
        titles = [self.title(index) for index in indices]
        return ", ".join(titles if len(titles) <= 8 else [*titles[:4], "...", *titles[-3:]])

    def where(self, row: int, column: int | None = None) -> str:
        place = f"{self.file}, row {self.rows[row]}"
        return place if column is None or len(self.names) == 1 else f"{place}, column {self.title(column)}"


def batch_rows(width: int) -> int:
    return min(_BATCH_ROWS_MAX, max(SAMPLE_ROWS, _BATCH_VALUES // max(width, 1)))


def chunks(items: Iterable[T | None], size: int) -> Iterator[list[T]]:
    """Lists of up to `size` items. None, which stands for a pause in live input, ends a list early."""
    chunk: list[T] = []
    for item in items:
        if item is not None:
            chunk.append(item)
        if chunk and (item is None or len(chunk) == size):
            yield chunk
            chunk = []
    if chunk:
        yield chunk


def check_shape(file: str, rows: int, width: int) -> None:
    limits.within(f"{file}: the number of values in a row", width, 0, limits.DIMENSION_MAX)
    limits.within(f"{file}: the number of rows", rows, 0, limits.STAGED_ROWS_MAX)
