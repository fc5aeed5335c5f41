"""The records of any format, held by column so that a matrix of embeddings stays one array."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from veildex import limits
from veildex.errors import InputFileError
from veildex.files.headings import means
from veildex.files.layout import Layout

T = TypeVar("T")
Record = dict[Any, Any]  # A key is a name or, for a cell that has none, a position.

SAMPLE_ROWS = 64  # a layout is judged on these; every later row is held to it
_BATCH_VALUES = 1 << 20
_BATCH_ROWS_MAX = 8192
_BATCH_RECORDS = 512  # As Python objects, numbers take four times the room.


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


def record_tables(file: str, records: Iterable[tuple[int, Record] | None]) -> Iterator[Table]:
    keys: dict[str | int, None] = {}  # They only grow, so a column keeps its index from table to table.
    for chunk in chunks(records, _BATCH_RECORDS):
        keys |= dict.fromkeys(chain.from_iterable(record for _, record in chunk))
        names = [key if isinstance(key, str) else "" for key in keys]
        columns = [[record.get(key) for _, record in chunk] for key in keys]
        yield Table(file, names, [row for row, _ in chunk], columns)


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


def parallel_columns(file: str, members: dict[str, Any], main: str, layout: Layout) -> dict[str, Any]:
    """The members that have an item for each row of `main`. Labels must."""
    if not (layout.subject_column or layout.labels):
        members = _with_class_names(file, members)
    rows = len(members[main])
    for name, member in members.items():
        if len(member) != rows and means("subject", name) and not (layout.subject_column or layout.labels):
            raise InputFileError(f"{file}: {main!r} has {rows:,} rows, but {name!r} has {len(member):,}")
    return {name: member for name, member in members.items() if len(member) == rows}


def _with_class_names(file: str, members: dict[str, Any]) -> dict[str, Any]:
    """Replace labels that index a list of names, as scikit-learn and PyTorch keep them, with the names."""
    name_lists = [name for name in members if means("class names", name)]
    label_lists = [name for name in members if means("class numbers", name)]
    if len(name_lists) != 1 or len(label_lists) != 1:
        return members
    names, labels = (np.asarray(members[name][0 : len(members[name])]) for name in name_lists + label_lists)
    others = {name: member for name, member in members.items() if name not in name_lists + label_lists}
    if labels.dtype.kind not in "iuf" or not labels.size:
        return others | {label_lists[0]: labels}
    # Python counts from 0 and MATLAB from 1. Only a label at the very end of the range shows which it is.
    start = 0 if labels.min() == 0 else 1 if labels.max() == len(names) else None
    if start is None or not np.isin(labels, np.arange(len(names)) + start).all():
        raise InputFileError(
            f"{file}: cannot tell how {label_lists[0]!r} indexes {name_lists[0]!r}; give --labels with a "
            f"name for each row, or --subject-column {label_lists[0]} to take the numbers as the subjects"
        )
    heading = label_lists[0] if means("subject", label_lists[0]) else "label"
    return others | {heading: names[labels.astype(int) - start]}
