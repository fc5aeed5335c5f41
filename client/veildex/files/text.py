"""Delimited text: find the separator and the header, then yield the rows as tables."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from veildex.errors import InputFileError
from veildex.files.layout import Layout
from veildex.files.table import (
    BRACKETED,
    EMBEDDING_NAME,
    SAMPLE_ROWS,
    SUBJECT_NAME,
    Kind,
    Table,
    batch_rows,
    check_shape,
    chunks,
    is_named,
    kind_of,
    number,
    split_list,
)

_CELL_CHARACTERS_MAX = 4 << 20
_HEAD_CHARACTERS = 1 << 16
_SEPARATORS = ",\t;| "
_JOIN = "\0"  # between the cells of a record; a list of cells for each row would cost more than parsing
_REMARK = re.compile("#|sep=")
_HEADING = re.compile(r"(?!(none|null|n/?a|nan)$)[^\W\d].{0,39}", re.I)

Record = tuple[int, str]  # a row's number and its joined cells


@dataclass
class _TextTable(Table):
    records: Sequence[str] = ()

    def column(self, index: int) -> list[str]:
        after = len(self.names) - index
        if index < after:
            return [record.split(_JOIN, index + 1)[index].strip() for record in self.records]
        return [record.rsplit(_JOIN, after)[-after].strip() for record in self.records]

    def sample(self) -> list[Sequence[Any]]:
        return list(zip(*map(_cells, self.records[:SAMPLE_ROWS]), strict=True))

    def numbers(self, indices: Sequence[int]) -> NDArray[Any]:
        lines = (record.replace(",", ".").replace("\n", " ") for record in self.records)
        return np.loadtxt(lines, delimiter=_JOIN, usecols=indices, comments=None, ndmin=2)


def text_tables(file: str, lines: Iterator[str], layout: Layout) -> Iterator[Table]:
    head = _head(lines)
    if all(number(line) is not None for line in head if line.strip()) and not _are_templates(head, layout):
        rest = enumerate(chain(head, lines), 1)
        yield _one_embedding(file, ((row, line) for row, line in rest if line.strip()))
        return
    separator = _separator(file, head, lambda cells, each: _count_values(cells, layout, each))
    records = _records(file, chain(head, lines), separator)
    top = list(islice(records, SAMPLE_ROWS))
    rows = [_cells(record) for _, record in top]
    if not any(_count_values(cells, layout) for cells in rows):
        raise InputFileError(
            f"{file}: expected rows of numbers, received only text; "
            "give --templates if it holds templates made elsewhere"
        )
    names, start = _header(rows, layout)
    yield from _tables(file, names, chain(top[start:], records))


def subject_tables(file: str, lines: Iterator[str], *, delimited: bool) -> Iterator[Table]:
    """A subject a line, commas and all, unless the file is known to be `delimited` or has a header."""
    head = _head(lines)
    separator = _separator(file, head, lambda cells, _: len(cells) > 1, _SEPARATORS[:-1])
    top = [_cells(record) for _, record in islice(_records(file, iter(head), separator, strict=False), 8)]
    if not top:
        return
    start = next((at for at, cells in enumerate(top) if any(cells[1:])), 0)  # Past any titles.
    start = 0 if _names_subject(top[0]) else start
    names, start = (top[start], start + 1) if _names_subject(top[start]) else ([""] * len(top[0]), 0)
    if delimited or (start and len(names) > 1):
        records = _records(file, chain(head, lines), separator)
    else:
        names = names[:1]
        records = ((row, line) for row, line in enumerate(chain(head, lines), 1) if line.strip())
    yield from _tables(file, names, islice(records, start, None))


def _names_subject(cells: list[str]) -> bool:
    return any(is_named(SUBJECT_NAME, cell) for cell in cells)


def _head(lines: Iterator[str]) -> list[str]:
    head, size = [], 0
    for line in lines:
        head.append(line)
        size += len(line)
        if size > _HEAD_CHARACTERS and len(head) > 8:
            break
    return head


def _are_templates(head: list[str], layout: Layout) -> bool:
    """Hex, or a string of bits, can look like a number."""
    return layout.templates is not None and any(kind_of(line.strip(), layout) is Kind.VECTOR for line in head)


def _one_embedding(file: str, lines: Iterable[Record]) -> Table:
    values = []
    for row, line in lines:
        values.append(number(line))
        if values[-1] is None:
            raise InputFileError(f"{file}, row {row}: expected one number a line, as in the rows above")
        check_shape(file, 1, len(values))
    return Table(file, [""], [1] if values else [], [[values]])


def _cells(record: str) -> list[str]:
    return [cell.strip() for cell in record.split(_JOIN)]


def _with_simple_quotes(line: str, separator: str) -> str | None:
    """Give `csv` only the cells from the first quote to the last: it is as slow as parsing the numbers."""
    start = line.rfind(separator, 0, line.index('"')) + 1
    end = line.rindex('"') + 1
    if line[end : end + 1] not in (separator, "\n", ""):
        return None
    try:
        cells = next(csv.reader([line[start:end]], delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return None
    return line[:start].replace(separator, _JOIN) + _JOIN.join(cells) + line[end:].replace(separator, _JOIN)


def _records(file: str, lines: Iterator[str], separator: str, *, strict: bool = True) -> Iterator[Record]:
    """The rows that hold anything, numbered as a spreadsheet would."""
    csv.field_size_limit(max(csv.field_size_limit(), _CELL_CHARACTERS_MAX))
    for row, line in enumerate(lines, 1):
        if '"' in line and separator != " " and (joined := _with_simple_quotes(line, separator)):
            record = joined
        elif '"' in line:  # A quoted cell may take further lines.
            source = chain([line.lstrip(" ") if separator == " " else line], lines)
            try:
                reader = csv.reader(source, delimiter=separator, skipinitialspace=True)
                record = _JOIN.join(next(reader))
            except csv.Error as error:
                if not strict:
                    return
                raise InputFileError(f"{file}, row {row}: {error}; is a closing quote missing?") from None
        else:
            record = _JOIN.join(line.split()) if separator == " " else line.replace(separator, _JOIN)
        if record.strip(_JOIN + " \t\n"):
            yield row, record.removesuffix("\n")


def _separator(
    file: str, head: list[str], score: Callable[[list[str], str], int], among: str = _SEPARATORS
) -> str:
    """The separator that brings out the most. `csv.Sniffer` is misled by titles and decimal commas."""

    def total(separator: str) -> int:
        records = islice(_records(file, iter(head), separator, strict=False), 16)
        return sum(score(_cells(record), separator) for _, record in records)

    present = [separator for separator in among if any(separator in line for line in head)]
    return max(present, key=total) if len(present) > 1 else (present or among)[0]


def _count_values(cells: list[str], layout: Layout, separator: str = ",") -> int:
    # A list with no brackets is what a wrong separator leaves: "Agent 7,0.1,0.2" split at its space.
    bare_lists = len(cells) > 1 and separator != " "
    count = 0
    for cell in cells:
        if (kind := kind_of(cell, layout)) is not Kind.VECTOR:
            count += kind in (Kind.WHOLE, Kind.FRACTION)
        elif layout.templates and cell.isalnum():
            count += len(cell)
        elif bare_lists or BRACKETED.match(cell):
            count += len(split_list(cell))
    return count


def _header(rows: list[list[str]], layout: Layout) -> tuple[list[str], int]:
    """The columns' names, and the index of the first row of data."""
    counts = [0 if _counts_up(cells) else _count_values(cells, layout) for cells in rows[:16]]
    first = next((at for at, count in enumerate(counts) if count > max(counts) / 2), 0)
    numeric = (Kind.WHOLE, Kind.FRACTION, Kind.VECTOR)
    values = [at for at, cell in enumerate(rows[first]) if kind_of(cell, layout) in numeric]
    values = [at for at in values if kind_of(rows[first][at], layout) is Kind.VECTOR] or values
    for at in reversed(range(first)):
        cells = [re.sub(r"^#\s*", "", cell) for cell in rows[at]]
        if len(cells) == len(rows[first]) + 1 and rows[at][0] == "#":  # numpy.savetxt, with spaces
            del cells[0]
        if len(cells) == 1 and not is_named(EMBEDDING_NAME, cells[0]):
            continue
        headings = sum(bool(_HEADING.fullmatch(cells[index])) for index in values if index < len(cells))
        if _counts_up(cells) or (headings > len(values) / 2 and len(cells) > len(rows[first]) / 2):
            return cells, at + 1
    # With no header, a row that could be a subject whose values are missing is kept, and so reported.
    width = len(rows[first])
    damaged = (at for at in range(first) if len(rows[at]) >= min(width, 2) and not _REMARK.match(rows[at][0]))
    return [""] * width, next(damaged, first)


def _counts_up(cells: list[str]) -> bool:
    """Whether this is the header that pandas gives to unnamed columns."""
    numbers = [cell for cell in cells if number(cell) is not None]
    with suppress(ValueError):
        start = int(numbers[0]) if len(numbers) > 3 else -1
        return start in (0, 1) and numbers == [str(start + step) for step in range(len(numbers))]
    return False


def _tables(file: str, names: list[str], records: Iterator[Record]) -> Iterator[Table]:
    for chunk in chunks(records, min(batch_rows(len(names)), 2048)):
        whole = []
        for row, record in chunk:
            surplus = record.count(_JOIN) + 1 - len(names)
            if surplus > 0 and not any(_cells(record)[len(names) :]):
                record = record.rsplit(_JOIN, surplus)[0]
            elif surplus < 0 and any(names) and not any(names[surplus:]):
                record += _JOIN * -surplus
            elif surplus:
                raise InputFileError(
                    f"{file}, row {row}: expected {len(names)} columns, received {len(names) + surplus}; "
                    "look for a missing value, or a separator in text that is not in quotes"
                )
            whole.append(record)
        yield _TextTable(file, names, [row for row, _ in chunk], records=whole)
