"""Rows of text or of a worksheet: find the header, then yield the rows below it as tables."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from veildex.errors import InputFileError
from veildex.files.cells import Kind, kind_of, lists_in, number_in
from veildex.files.headings import counts_up, is_called, means, numbered_runs
from veildex.files.layout import Layout
from veildex.files.table import SAMPLE_ROWS, Table, batch_rows, check_shape, chunks

JOIN = "\0"  # between the cells of a row; a list of cells for each row would cost more than parsing them
Row = tuple[int, str]  # a row's number and its joined cells
TOP_ROWS = 16  # The header and the first row of data are among these.

_WORDS = re.compile(r"(?!(none|null|n/?a|nan)$)[^\W\d].{0,39}", re.I)
_REMARK = re.compile("#|sep=")
_ALWAYS_A_HEADING = re.compile("(subject|name|id|label|identity)s?", re.I)


@dataclass
class _GridTable(Table):
    joined_rows: Sequence[str] = ()

    def column(self, index: int) -> list[str]:
        from_end = len(self.names) - index  # Splitting from the nearer end leaves the values unsplit.
        if index < from_end:
            return [row.split(JOIN, index + 1)[index].strip() for row in self.joined_rows]
        return [row.rsplit(JOIN, from_end)[-from_end].strip() for row in self.joined_rows]

    def sample(self) -> list[Sequence[Any]]:
        return list(zip(*map(cells_of, self.joined_rows[:SAMPLE_ROWS]), strict=True))

    def numbers(self, indices: Sequence[int]) -> NDArray[Any]:
        lines = (row.replace(",", ".").replace("\n", " ") for row in self.joined_rows)
        return np.loadtxt(lines, delimiter=JOIN, usecols=indices, comments=None, ndmin=2)


def cells_of(joined: str) -> list[str]:
    return [cell.strip() for cell in joined.split(JOIN)]


def count_values(cell: str, layout: Layout) -> int:
    if (kind := kind_of(cell, layout.templates)) is not Kind.VECTOR:
        return int(kind in (Kind.WHOLE, Kind.FRACTION))
    return len(cell) if cell.isalnum() else sum(map(len, lists_in(cell)))


def values_in_row(cells: list[str], layout: Layout) -> int:
    """None in the header 0, 1, 2... that pandas gives to unnamed columns."""
    counts = [count_values(cell, layout) for cell in cells]
    numbers = [cell for cell, count in zip(cells, counts, strict=True) if count]
    return 0 if len(numbers) > 3 and counts_up(numbers) else sum(counts)


def has_numbered_headings(cells: list[str]) -> bool:
    return bool(numbered_runs({index: cell for index, cell in enumerate(cells) if cell[:1].isalpha()}))


def is_heading(cell: str, layout: Layout) -> bool:
    """Whether an option names it, or it is a word that we know. Key is also a surname."""
    options = [layout.subject_column, *layout.group_columns, *layout.attribute_columns]
    if any(name and number_in(str(name)) is None and is_called(cell, name) for name in options):
        return True
    names_values = means("embedding", cell) and not layout.details_only
    return names_values or (means("subject", cell) and cell.lower() != "key")


def grid_tables(file: str, rows: Iterator[Row | None], layout: Layout) -> Iterator[Table]:
    """None among the rows is a pause in live input."""
    top, counts = list[Row](), list[int]()
    pause: list[None] = []
    for row in rows:
        if row:
            top.append(row)
            counts.append(values_in_row(cells_of(row[1]), layout))
        elif max(counts, default=0) > 2:
            pause = [None]
        if pause or len(top) == TOP_ROWS:
            break
    if not top:
        return
    if layout.details_only or not any(counts):
        names, start = _header_of_details(file, top, layout)
    else:
        first = next(index for index, count in enumerate(counts) if count > max(counts) / 2)
        names, start = _header_above(top, first, layout)
    check_shape(file, 0, len(names) // 2)  # Leaves room for the details beside the values.
    for chunk in chunks(chain(top[start:], pause, rows), min(batch_rows(len(names)), 2048)):
        joined_rows = [_with_width(file, row, names) for row in chunk]
        yield _GridTable(file, names, [number for number, _ in chunk], joined_rows=joined_rows)


def _header_above(top: list[Row], first: int, layout: Layout) -> tuple[list[str], int]:
    """The columns' names and the index of the first row of data, given the first row that has values."""
    data = cells_of(top[first][1])
    above = [(_as_header(top[index][1], data, layout), index + 1) for index in range(first)]
    headers = [(names, start) for names, start in above if names]
    # Below "name,embedding", a row "Ann,failed" is somebody's, though it could pass for a header.
    known = [header for header in headers if any(is_heading(name, layout) for name in header[0])]
    if headers:
        return (known or headers)[-1]
    # A title stands alone or apart. Any other row may be a subject with no values: it is kept, and reported.
    spacing = top[first + 1][0] - top[first][0] if first + 1 < len(top) else 1
    start = first
    while start and top[start][0] - top[start - 1][0] <= spacing:
        joined = top[start - 1][1]
        if (JOIN not in joined and len(data) > 1) or _REMARK.match(joined):
            break
        start -= 1
    return [""] * len(data), start


def _as_header(joined: str, data: list[str], layout: Layout) -> list[str] | None:
    names = cells_of(re.sub("^# *", "", joined))  # as numpy.savetxt writes a header
    if joined.startswith("#" + JOIN) and len(names) > len(data):
        del names[0]
    if counts_up([name for name in names if number_in(name) is not None]):
        return names
    filled, width = _without_empty_end(names), len(_without_empty_end(data))
    counts = {index: count for index, cell in enumerate(data) if (count := count_values(cell, layout))}
    values = [index for index, count in counts.items() if count > 1] or list(counts)
    embedding = next((index for index, name in enumerate(filled) if means("embedding", name)), None)
    if embedding is not None and width - len(filled) > 1 and len(values) > 1:
        # "name,encoding" above a column for each value.
        spread = [f"{filled[embedding]} {number + 1}" for number in range(width - len(filled) + 1)]
        return [*filled[:embedding], *spread, *filled[embedding + 1 :]]
    worded = sum(bool(_WORDS.fullmatch(names[index])) for index in values if index < len(names))
    wide_enough = len(names) > max(1, len(data) / 2) or embedding is not None
    return names if wide_enough and worded > len(values) / 2 else None


def _without_empty_end(cells: list[str]) -> list[str]:
    return JOIN.join(cells).rstrip(JOIN).split(JOIN)


def _header_of_details(file: str, top: list[Row], layout: Layout) -> tuple[list[str], int]:
    """With no values to go by, the header is the first row below any titles, if it has a known heading."""
    rows = [_without_empty_end(cells_of(joined)) for _, joined in top]
    first = next(index for index, cells in enumerate(rows) if len(cells) > max(map(len, rows)) / 2)
    cells = rows[first]
    could_be_surname = cells[0].lower() == "key" or (
        len(cells) == 1 and re.fullmatch("[A-Z][a-z]+", cells[0])
    )
    if could_be_surname and means("subject", cells[0]) and not _ALWAYS_A_HEADING.fullmatch(cells[0]):
        if not layout.subject_column:
            raise InputFileError(
                f"{file}, row {top[first][0]}: {cells[0]!r} could be a heading or a subject; give "
                f"--subject-column {cells[0]} if it is a heading, or --subject-column 1 if it is a subject"
            )
        if layout.subject_column in ("1", "first"):
            return [""] * len(cells), 0
    if any(is_heading(cell, layout) for cell in cells):
        return cells_of(top[first][1]), first + 1
    return [""] * len(cells_of(top[0][1])), 0


def _with_width(file: str, row: Row, names: list[str]) -> str:
    """Empty cells at the end of a row, or of the header, do not count."""
    number, joined = row
    surplus = joined.count(JOIN) + 1 - len(names)
    if surplus > 0 and not any(cells_of(joined)[len(names) :]):
        return joined.rsplit(JOIN, surplus)[0]
    if surplus < 0 and any(names) and not any(names[surplus:]):
        return joined + JOIN * -surplus
    if surplus:
        raise InputFileError(
            f"{file}, row {number}: expected {len(names)} columns, received {len(names) + surplus}; "
            "look for a missing value, or a separator in text that is not in quotes"
        )
    return joined
