"""Delimited text and worksheets: rows of cells, below any titles and header."""

import importlib.util
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import chain, islice, pairwise
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
from numpy.typing import NDArray

from veildex.errors import InputFileError, LimitError
from veildex.files.cells import BRACKETED, NUMERIC, Kind, kind_of, lists_in, number_in
from veildex.files.headings import counts_up, is_called, means
from veildex.files.layout import Layout
from veildex.files.rosters import VALUES_MIN
from veildex.files.sources import PAUSE
from veildex.files.table import SAMPLE_ROWS, Table, batch_rows, check_shape, chunks
from veildex.limits import DIMENSION_MAX

Row = tuple[int, str]  # a row's number and its joined cells
_JOIN = "\0"  # between the cells of a row; a list of cells for each row would cost more than parsing them
_TOP_ROWS = 16  # The header and the first row of data are among these.
# "ann:0.1,0.2", "ann: 1 2" or "ann 0.1,0.2", but not "10:00:00.5,0.1" or "Agent 7,0.1"
_NAME_THEN_VALUES = re.compile(r'[^\t,;|:="]+?([:=](?= *[-+\[]*\d*(\.|e-| -?|,-?\d+,-?)\d)| (?=-?\d*\.\S+,))')
_WORD = re.compile(r"(?!(none|null|n/?a|nan)$)[^\W\d].{0,39}", re.I)

# A list in a cell can pass `csv.field_size_limit`. Each instance of the module has its own limit.
_spec: Any = importlib.util.find_spec("_csv")
_csv = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_csv)
_csv.field_size_limit(4 << 20)


@dataclass
class _TextTable(Table):
    joined_rows: Sequence[str] = ()

    def column(self, index: int) -> list[str]:
        from_end = len(self.names) - index  # Splitting from the nearer end leaves the values unsplit.
        if index < from_end:
            return [row.split(_JOIN, index + 1)[index].strip() for row in self.joined_rows]
        return [row.rsplit(_JOIN, from_end)[-from_end].strip() for row in self.joined_rows]

    def sample(self) -> list[Sequence[Any]]:
        return list(zip(*map(_cells, self.joined_rows[:SAMPLE_ROWS]), strict=True))

    def take(self, indices: Sequence[int]) -> Table:
        rows, joined_rows = [self.rows[at] for at in indices], [self.joined_rows[at] for at in indices]
        return _TextTable(self.file, self.names, rows, joined_rows=joined_rows)

    def numbers(self, indices: Sequence[int]) -> NDArray[Any]:
        lines = (row.replace(",", ".").replace("\n", " ") for row in self.joined_rows)
        return np.loadtxt(lines, delimiter=_JOIN, usecols=indices, comments=None, ndmin=2)


def text_tables(file: str, lines: Iterator[str], layout: Layout) -> Iterator[Table]:
    head = _head(lines)
    lines, filled = chain(head, lines), [line.strip() for line in head if line.strip()]
    layout = _for_roster(layout, (row for each in ",\t;|" for row in _top(_rows(iter(head), each))))
    if layout.details_only:  # A plain list has a subject on each line, commas and all.
        tops = {each: _top(_rows(iter(head), each)) for each in ",\t;|"}
        separator = max(tops, key=lambda each: sum(len(cells) > 1 for cells in tops[each]))
        has_header = any(_has_heading(cells, layout) for cells in tops[separator][:8] if len(cells) > 1)
        if not has_header and not file.lower().endswith((".csv", ".tsv")):
            return _tables(file, (row for row in enumerate(lines, 1) if row[1].strip()), layout)
    elif filled and all(kind_of(line, layout.templates) in NUMERIC for line in filled):  # One embedding.
        return iter([Table(file, [""], [1], [[list(islice(filter(str.strip, lines), DIMENSION_MAX + 1))]])])
    elif marks := _marks_after_names(filled):
        separator = marks[0]
    else:  # The one with which `csv` finds the most values: its `Sniffer` is misled by decimal commas.
        text = "\n".join(filled)
        has_quoted_cells = re.search(r'[,\t;|]"\S', text)  # A space would cut into them.
        separators = ",\t;|" if has_quoted_cells else ",\t;| "
        tops = {each: _top(_rows(iter(head), each)) for each in separators if each in text}
        separator = next(iter(tops), ",")
        if len(tops) > 1:
            separator = max(tops, key=lambda each: sum(_values_in(row, layout, each) for row in tops[each]))
    return _tables(file, _rows(lines, separator), layout)


def _for_roster(layout: Layout, top_rows: Iterable[list[str]]) -> Layout:
    """If a roster starts without embeddings, its separator and header are found as for a list of subjects."""
    if layout.roster and not any(_has_embedding(row, layout) for row in top_rows):
        return replace(layout, details_only=True)
    return layout


def _has_embedding(cells: list[str], layout: Layout) -> bool:
    has_list = any(kind_of(cell, layout.templates) is Kind.VECTOR for cell in cells)
    return has_list or _values_in(cells, layout) >= VALUES_MIN


def _marks_after_names(lines: list[str]) -> list[str]:
    """The colons of lines such as "ann:0.1,0.2", if most rows of values are written so."""
    rows = [line for line in lines if len(line) > max(map(len, lines)) / 2]
    marks = [mark[1] for mark in map(_NAME_THEN_VALUES.match, rows) if mark]
    return marks if len(marks) > len(rows) / 2 else []


def _head(lines: Iterator[str]) -> list[str]:
    """Enough lines to judge by, which in live input is a whole row of values."""
    head, size = list[str](), 0
    for line in lines:
        if line != PAUSE:
            head.append(line)
        elif (text := "".join(head)).count('"') % 2 == 0 and re.search(r"\d[.,]\d+\b.*\d[.,]\d", text):
            return [*head, PAUSE]
        if (size := size + len(line)) > 1 << 14 and len(head) > 8:
            break
    return head


def _rows(lines: Iterator[str], separator: str) -> Iterator[Row | None]:
    """The rows that hold anything, numbered as a spreadsheet would, and None for each pause."""
    number = 0
    for line in lines:
        number += line != PAUSE
        if line == PAUSE:
            yield None
        elif (joined := _joined(line, lines, separator)).strip(_JOIN + " \t\n"):
            yield number, joined.removesuffix("\n")


def _joined(line: str, further_lines: Iterator[str], separator: str) -> str:
    """Give `csv` only the cells from the first quote to the last: it is as slow as parsing the numbers."""
    if '"' not in line:
        return _JOIN.join(line.split()) if separator == " " else line.replace(separator, _JOIN)
    start, end = line.rfind(separator, 0, line.index('"')) + 1, line.rindex('"') + 1
    is_whole = line[start] == '"' and line.count('"') % 2 == 0 and line[end : end + 1] in separator + "\n"
    if separator == " " or not is_whole:
        start, end = 0, len(line)
    quoted = chain([line[start:end].lstrip(" ")], further_lines)
    cells = next(_csv.reader(quoted, delimiter=separator, skipinitialspace=True))
    return line[:start].replace(separator, _JOIN) + _JOIN.join(cells) + line[end:].replace(separator, _JOIN)


def workbook_tables(file: str, stream: IO[bytes], layout: Layout) -> Iterator[Table]:
    """A sheet is loaded whole, and read as the rows of text that it would be saved as."""
    if sum(part.file_size for part in ZipFile(stream).infolist() if ".xml" in part.filename) > 256 << 20:
        raise LimitError(f"{file}: the workbook unpacks to more than 256 MiB; save its table as CSV")
    stream.seek(0)
    workbook = import_module("python_calamine").load_workbook(stream)
    names = [name for name in workbook.sheet_names if layout.sheet in (None, name)]
    sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names]
    layout = _for_roster(layout, (row for each in sheets for row in _top(_sheet_rows(each))))
    tables = [each for each in sheets if any(_values_in(row, layout) > 2 for row in _top(_sheet_rows(each)))]
    sheets = tables if tables and not layout.details_only else [each for each in sheets if each.height]
    if len(sheets) != 1:
        raise InputFileError(
            f"{file}: expected one sheet with a table among {workbook.sheet_names[:8]}, received "
            f"{len(sheets)}; choose with --sheet, or save that sheet by itself"
        )
    return _tables(file, _sheet_rows(sheets[0]), layout)


def _sheet_rows(sheet: Any) -> Iterator[Row]:
    def as_text(cell: Any) -> str:
        if isinstance(cell, float) and cell.is_integer():  # A spreadsheet keeps 15 digits.
            return str(int(cell)) if abs(cell) < 1e15 else f"{cell:.14E}"
        return str(cell).replace(_JOIN, "")

    rows = enumerate((_JOIN.join(map(as_text, cells)) for cells in sheet.iter_rows()), 1)
    return (row for row in rows if row[1].strip(_JOIN + " "))


def _cells(joined: str) -> list[str]:
    return [cell.strip() for cell in joined.split(_JOIN)]


def _top(rows: Iterator[Row | None]) -> list[list[str]]:
    return [_cells(row[1]) for row in islice(rows, _TOP_ROWS) if row]


def _values_in(cells: list[str], layout: Layout, separator: str = ",") -> int:
    count = 0
    for cell in cells:
        kind = kind_of(cell, layout.templates)
        if kind is not Kind.VECTOR or cell.isalnum():
            count += len(cell) if kind is Kind.VECTOR else kind in NUMERIC
        elif BRACKETED.match(cell) or (len(cells) > 1 and separator != " "):  # Else a row left unsplit.
            count += sum(map(len, lists_in(cell)))
    return count


def _numbering(cells: list[str]) -> list[str] | None:
    """The names in a header 0, 1, 2... as pandas gives, even if a spreadsheet has made them 0.0, 1.0..."""
    names = [cell if (number := number_in(cell)) is None else f"{number:g}" for cell in cells]
    numbers = [name for name in names if number_in(name) is not None]
    return names if len(numbers) > 3 and counts_up(numbers) else None


def _has_heading(cells: list[str], layout: Layout) -> bool:
    """Whether a cell is named by an option, or is a word that we know. Key is also a surname."""
    options = [layout.subject_column, layout.expires_column, *layout.group_columns, *layout.attribute_columns]
    if any(is_called(cell, name) for name in options if name and not str(name).isdecimal() for cell in cells):
        return True
    meanings = ["subject"] if layout.details_only else ["subject", "embedding"]
    return any(means(each, cell, whole=True) for each in meanings for cell in cells if cell.lower() != "key")


def _tables(file: str, rows: Iterator[Row | None], layout: Layout) -> Iterator[Table]:
    if top := next(chunks(rows, _TOP_ROWS), []):
        names, start = _header(file, top, layout)
        check_shape(file, 0, len(names) // 2)  # Leaves room for the details beside the values.
        header = top[start - 1][1] if any(names) else None  # Appending to a file repeats it.
        pause = [None] if len(top) < _TOP_ROWS else []  # `chunks` took the one that ended `top`.
        below = (row for row in chain(top[start:], pause, rows) if row is None or row[1] != header)
        for chunk in chunks(below, batch_rows(len(names), 2048)):
            joined_rows = [_with_width(file, row, names) for row in chunk]
            yield _TextTable(file, names, [number for number, _ in chunk], joined_rows=joined_rows)


def _header(file: str, top: list[Row], layout: Layout) -> tuple[list[str], int]:
    """The columns' names, and the index of the first row of data."""
    rows = [_cells(joined.rstrip(_JOIN)) for _, joined in top]
    counts = [0 if layout.details_only or _numbering(row) else _values_in(row, layout) for row in rows]
    sizes = counts if any(counts) else [len(cells) for cells in rows]
    first = next(index for index, size in enumerate(sizes) if size > max(sizes) / 2)
    unnamed = [""] * (top[first][1].count(_JOIN) + 1)
    if not any(counts):  # With no values to go by, only a known heading shows a header.
        is_header = not _is_surname(file, rows[first], layout) and _has_heading(rows[first], layout)
        return (_cells(top[first][1]), first + 1) if is_header else (unnamed, 0)
    above = [(_as_header(top[index][1], rows[first], layout), index + 1) for index in range(first)]
    # The first wins: below "name,embedding", a row "Ann,failed" is somebody's.
    if headers := [(names, start) for names, start in above if names]:
        return max(headers, key=lambda header: _has_heading(header[0], layout))
    # A title stands alone or apart. Any other row may be a subject with no values: it is kept, and reported.
    gaps = [lower[0] - upper[0] for upper, lower in pairwise(top)] + [1]
    for index, (_, joined) in reversed(list(enumerate(top[:first]))):
        if gaps[index] > gaps[first] or re.match("#|sep=", joined) or (_JOIN not in joined and unnamed[1:]):
            return unnamed, index + 1
    return unnamed, 0


def _as_header(joined: str, data: list[str], layout: Layout) -> list[str] | None:
    """A header has words, or 0, 1, 2..., above the values."""
    names = _cells(re.sub("^# *", "", joined))  # as numpy.savetxt writes it
    names = names[1:] if joined.startswith("#" + _JOIN) and len(names) > len(data) else names
    kinds = [kind_of(cell, layout.templates) for cell in data]
    values = [index for index, kind in enumerate(kinds) if kind is Kind.VECTOR]
    values = values or [index for index, kind in enumerate(kinds) if kind in NUMERIC]
    named = next((index for index, name in enumerate(names) if means("embedding", name)), None)
    missing = len(data) - len(_cells(joined.rstrip(_JOIN)))
    if named is not None and missing > 1 and len(values) > 1:  # "name,encoding" above a column for each value
        names[named : named + 1] = [f"{names[named]} {number}" for number in range(1, missing + 2)]
    words = sum(bool(_WORD.fullmatch(names[index])) for index in values if index < len(names))
    is_worded = words > len(values) / 2 and (len(names) > 1 or named is not None)
    is_numbered = counts_up([name for name in names if name.isdecimal()])
    return _numbering(names) or (names if is_worded or is_numbered else None)


def _is_surname(file: str, cells: list[str], layout: Layout) -> bool:
    """Whether a first cell such as Key, which is also a heading that we know, is a subject."""
    word = cells[0] if len(cells) == 1 or cells[0].lower() == "key" else ""
    if not (re.fullmatch("(?!Subject|Name|Id|Label)[A-Z][a-z]+|key|KEY", word) and means("subject", word)):
        return False
    if not layout.subject_column:
        raise InputFileError(
            f"{file}: {word!r} could be a heading or a subject; give --subject-column {word} if it is a "
            "heading, or --subject-column 1 if it is a subject"
        )
    return layout.subject_column in ("1", "first")


def _with_width(file: str, row: Row, names: list[str]) -> str:
    """Empty cells at the end of a row, or of the header, do not count."""
    number, joined = row
    surplus = joined.count(_JOIN) + 1 - len(names)
    if surplus > 0 and not any(_cells(joined)[len(names) :]):
        return joined.rsplit(_JOIN, surplus)[0]
    if surplus > 0 or (surplus < 0 and (any(names[surplus:]) or not any(names))):
        raise InputFileError(
            f"{file}, row {number}: expected {len(names)} columns, received {len(names) + surplus}; "
            "look for a missing value or quote, or a separator in text that is not in quotes"
        )
    return joined + _JOIN * -surplus
