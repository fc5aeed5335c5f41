"""The records of any format, held by column so that a matrix of embeddings stays one array."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from veildex import limits
from veildex.errors import InputFileError
from veildex.files.headings import is_called

T = TypeVar("T")
Record = dict[Any, Any]  # A key is a name or, for a cell that has none, a position.

SAMPLE_ROWS = 64  # a layout is judged on these; every later row is held to it


@dataclass
class Table:
    """Some records of a file. A name is empty where the file gives none."""

    file: str
    names: Sequence[str]
    rows: Sequence[int]  # their numbers in the file
    columns: Sequence[Any] = ()
    may_gain_columns: bool = False  # A key may first appear in any later record.
    decode: Callable[[Any], Any] = lambda cells: cells  # So that only the columns in use are converted.

    def column(self, index: int) -> Any:
        """A list or array of cells."""
        return self.decode(self.columns[index])

    def sample(self) -> list[Sequence[Any]]:
        return [self.decode(column[:SAMPLE_ROWS]) for column in self.columns]

    def take(self, indices: Sequence[int]) -> "Table":
        """Some of the records."""
        cells = map(self.column, range(len(self.names)))
        columns = [[column[index] for index in indices] for column in cells]
        return Table(self.file, self.names, [self.rows[at] for at in indices], columns, self.may_gain_columns)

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

    def find(self, name: str, flag: str) -> int:
        """The column that an option gives by its name, its number from 1, `first` or `last`."""
        name, count = str(name), len(self.names)
        found = [index for index, heading in enumerate(self.names) if heading == name]
        found = found or [index for index, heading in enumerate(self.names) if is_called(heading, name)]
        number = int(name) if name.isdecimal() else {"first": 1, "last": count}.get(name, 0)
        if len(found) > 1 or not (found or 1 <= number <= count):
            known = self.titles(found or range(count))
            raise InputFileError(
                f"{self.file}: {flag} names {name!r}, but must name or number one of {known}"
            )
        return found[0] if found else number - 1

    def find_all(self, names: Sequence[str], flag: str) -> list[int]:
        """Passes over a name that may yet appear."""
        present = [name for name in names if any(is_called(heading, str(name)) for heading in self.names)]
        late = {name for name in names if not re.fullmatch(r"\d+|first|last", str(name))} - set(present)
        return [self.find(name, flag) for name in names if not (self.may_gain_columns and name in late)]

    def find_range(self, name: str) -> range:
        ends = [name] if name in self.names else str(name).split(":", 1)
        first, last = (self.find(end, "--embedding-columns") for end in (ends[0], ends[-1]))
        if last < first:
            raise InputFileError(f"{self.file}: --embedding-columns {name!r} ends before it starts")
        return range(first, last + 1)

    def title(self, index: int) -> str:
        return repr(self.names[index]) if self.names[index] else str(index + 1)

    def titles(self, indices: Iterable[int]) -> str:
        titles = [self.title(index) for index in indices]
        return ", ".join(titles if len(titles) <= 8 else [*titles[:4], "...", *titles[-3:]])

    def where(self, row: int, column: int | None = None) -> str:
        place = f"{self.file}, row {self.rows[row]}"
        return place if column is None or len(self.names) == 1 else f"{place}, column {self.title(column)}"


def record_tables(
    file: str, records: Iterable[tuple[int, Record] | None], size: int = 512
) -> Iterator[Table]:
    """The default `size` is small because numbers take four times the room as Python objects."""
    keys: dict[str | int, None] = {}  # They only grow, so a column keeps its index from table to table.
    for chunk in chunks(records, size):
        keys |= dict.fromkeys(chain.from_iterable(record for _, record in chunk))
        names = [key if isinstance(key, str) else "" for key in keys]
        columns = [[record.get(key) for _, record in chunk] for key in keys]
        yield Table(file, names, [row for row, _ in chunk], columns, may_gain_columns=True)


def batch_rows(width: int, most: int = 8192) -> int:
    """Enough for about a million values."""
    return min(most, max(SAMPLE_ROWS, (1 << 20) // max(width, 1)))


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
