"""Delimited text, and worksheets as text: find the separator and the header, then yield the rows below."""

import importlib.util
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from veildex.errors import InputFileError
from veildex.files.cells import BRACKETED, Kind, kind_of, lists_in, number_in
from veildex.files.headings import counts_up, is_called, means, numbered_runs
from veildex.files.layout import Layout
from veildex.files.sources import PAUSE
from veildex.files.table import SAMPLE_ROWS, Table, batch_rows, check_shape, chunks

_HEAD_LINES, _HEAD_CHARACTERS = 9, 1 << 14  # The separator is judged on at least this much.
_SEPARATORS = ",\t;|"
_WEAK_SEPARATORS = ":= "  # These also occur in names and times.
JOIN = "\0"  # between the cells of a row; a list of cells for each row would cost more than parsing them
Row = tuple[int, str]  # a row's number and its joined cells
TOP_ROWS = 16  # The header and the first row of data are among these.

_WORDS = re.compile(r"(?!(none|null|n/?a|nan)$)[^\W\d].{0,39}", re.I)
_REMARK = re.compile("#|sep=")
_ALWAYS_A_HEADING = re.compile("(subject|name|id|label|identity)s?", re.I)


def _own_csv_module() -> Any:
    """A list in a cell can pass `csv.field_size_limit`. Each instance of the module has its own limit."""
    spec: Any = importlib.util.find_spec("_csv")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(4 << 20)
    return module


_csv = _own_csv_module()


def text_tables(file: str, lines: Iterator[str], layout: Layout) -> Iterator[Table]:
    head = _head(lines)
    filled = [line.strip() for line in head if line.strip()]
    # Hex, or a string of bits, can look like a number.
    if all(number_in(line) is not None and kind_of(line, layout.templates) != Kind.VECTOR for line in filled):
        return _one_embedding(file, chain(head, lines))
    present = [each for each in _SEPARATORS + _WEAK_SEPARATORS if any(each in line for line in filled)]
    separator = (present or ",")[0]
    if len(present) > 1:
        separator = max(present, key=lambda each: _fit(_first_rows(head, each), each, layout))
    return grid_tables(file, _rows(file, chain(head, lines), separator), layout)


def subject_tables(file: str, lines: Iterator[str], layout: Layout) -> Iterator[Table]:
    """A subject on each line, commas and all, unless the file is a `.csv` or `.tsv`, or has a header."""
    head = _head(lines)
    separator = max(_SEPARATORS, key=lambda each: sum(len(row) > 1 for row in _first_rows(head, each)))
    top = _first_rows(head, separator)[:8]
    has_header = any(_is_heading(cell, layout) for cells in top if len(cells) > 1 for cell in cells)
    if has_header or file.lower().endswith((".csv", ".tsv")):
        return grid_tables(file, _rows(file, chain(head, lines), separator), layout)
    return grid_tables(file, (each for each in enumerate(chain(head, lines), 1) if each[1].strip()), layout)


def _head(lines: Iterator[str]) -> list[str]:
    head, size = list[str](), 0
    for line in lines:
        head.append(line)
        size += len(line)
        if line == PAUSE:  # Live input is judged as soon as it has a whole row of values.
            text = "".join(head)
            if text.count('"') % 2 == 0 and re.search(r"\d[.,]\d+\b.*\d[.,]\d", text):
                break
        elif size > _HEAD_CHARACTERS and len(head) >= _HEAD_LINES:
            break
    return head


def _one_embedding(file: str, lines: Iterable[str]) -> Iterator[Table]:
    values = []
    for row, line in enumerate(filter(None, lines), 1):
        if line.strip():
            values.append(number_in(line))
            if values[-1] is None:
                raise InputFileError(f"{file}, row {row}: expected one number a line, as in the rows above")
            check_shape(file, 1, len(values))
    if values:
        yield Table(file, [""], [1], [[values]])


def _rows(file: str, lines: Iterator[str], separator: str) -> Iterator[Row | None]:
    """The rows that hold anything, numbered as a spreadsheet would, and None for each pause."""
    number = 0
    for line in lines:
        if line == PAUSE:
            yield None
            continue
        number += 1
        try:
            joined = _joined(line, lines, separator)
        except _csv.Error as error:
            raise InputFileError(f"{file}, row {number}: {error}; is a closing quote missing?") from None
        if joined.strip(JOIN + " \t\n"):
            yield number, joined.removesuffix("\n")


def _joined(line: str, further_lines: Iterator[str], separator: str) -> str:
    """Give `csv` only the cells from the first quote to the last: it is as slow as parsing the numbers."""
    if '"' not in line:
        return JOIN.join(line.split()) if separator == " " else line.replace(separator, JOIN)
    start, end = line.rfind(separator, 0, line.index('"')) + 1, line.rindex('"') + 1
    is_whole_cells = (
        line[start] == '"' and line.count('"') % 2 == 0 and line[end : end + 1] in separator + "\n"
    )
    if separator == " " or not is_whole_cells:
        start, end = 0, len(line)
    quoted = chain([line[start:end].lstrip(" ")], further_lines)
    cells = next(_csv.reader(quoted, delimiter=separator, skipinitialspace=True))
    return line[:start].replace(separator, JOIN) + JOIN.join(cells) + line[end:].replace(separator, JOIN)


def _first_rows(head: list[str], separator: str) -> list[list[str]]:
    with suppress(InputFileError):  # With the wrong separator, quotes need not pair up.
        return [cells_of(joined) for _, joined in islice(filter(None, _rows("", iter(head), separator)), 16)]
    return []


def _fit(rows: list[list[str]], separator: str, layout: Layout) -> tuple[bool, int]:
    """How well a separator brings out values. `csv.Sniffer` is misled by titles and decimal commas."""
    count = 0
    for cells in rows:
        if separator in _WEAK_SEPARATORS and any(re.search('[,;|\t]"', cell) for cell in cells):
            continue  # It has cut into a quoted cell.
        values = [(cell, size) for cell in cells if (size := _count_values(cell, layout))]
        for cell, size in values:
            if size == 1 or cell.isalnum() or BRACKETED.match(cell):
                count += size
            elif separator not in _WEAK_SEPARATORS:  # A list with no brackets may be a row left unsplit.
                count += size if len(cells) > 1 else 0
            elif len(cells) == 2 or (separator == " " and len(cells) > len(values) == 1):
                # "Ann:0.5,0.1" is a name and a list, but the 7 of "Agent 7,0.1" belongs to the name.
                count += size if "." in lists_in(cell)[0][0] else size - 2
    return any(map(_has_numbered_headings, rows)), count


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


def _count_values(cell: str, layout: Layout) -> int:
    if (kind := kind_of(cell, layout.templates)) is not Kind.VECTOR:
        return int(kind in (Kind.WHOLE, Kind.FRACTION))
    return len(cell) if cell.isalnum() else sum(map(len, lists_in(cell)))


def values_in_row(cells: list[str], layout: Layout) -> int:
    """None in the header 0, 1, 2... that pandas gives to unnamed columns."""
    counts = [_count_values(cell, layout) for cell in cells]
    numbers = [cell for cell, count in zip(cells, counts, strict=True) if count]
    return 0 if len(numbers) > 3 and counts_up(numbers) else sum(counts)


def _has_numbered_headings(cells: list[str]) -> bool:
    return bool(numbered_runs({index: cell for index, cell in enumerate(cells) if cell[:1].isalpha()}))


def _is_heading(cell: str, layout: Layout) -> bool:
    """Whether an option names it, or it is a word that we know. Key is also a surname."""
    options = [layout.subject_column, *layout.group_columns, *layout.attribute_columns]
    if any(name and number_in(str(name)) is None and is_called(cell, name) for name in options):
        return True
    names_values = means("embedding", cell, whole=True) and not layout.details_only
    return names_values or (means("subject", cell, whole=True) and cell.lower() != "key")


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
    header = None
    if layout.details_only or not any(counts):
        names, start = _header_of_details(file, top, layout)
    else:
        first = next(index for index, count in enumerate(counts) if count > max(counts) / 2)
        names, start = _header_above(top, first, layout)
        header = top[start - 1][1] if any(names) else None
    check_shape(file, 0, len(names) // 2)  # Leaves room for the details beside the values.
    # Appending to a file repeats its header, and 0, 1, 2... would pass for values.
    below = (row for row in chain(top[start:], pause, rows) if row is None or row[1] != header)
    for chunk in chunks(below, min(batch_rows(len(names)), 2048)):
        joined_rows = [_with_width(file, row, names) for row in chunk]
        yield _GridTable(file, names, [number for number, _ in chunk], joined_rows=joined_rows)


def _header_above(top: list[Row], first: int, layout: Layout) -> tuple[list[str], int]:
    """The columns' names and the index of the first row of data, given the first row that has values."""
    data = cells_of(top[first][1])
    above = [(_as_header(top[index][1], data, layout), index + 1) for index in range(first)]
    headers = [(names, start) for names, start in above if names]
    # Below "name,embedding", a row "Ann,failed" is somebody's, though it could pass for a header.
    known = [header for header in headers if any(_is_heading(name, layout) for name in header[0])]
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
    counts = {index: count for index, cell in enumerate(data) if (count := _count_values(cell, layout))}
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
    if any(_is_heading(cell, layout) for cell in cells):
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
