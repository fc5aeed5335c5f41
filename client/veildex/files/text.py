"""Split delimited text into rows. Which of them is the header is the business of `grid`."""

import importlib.util
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from veildex.errors import InputFileError
from veildex.files.cells import BRACKETED, Kind, kind_of, lists_in, number_in
from veildex.files.grid import (
    JOIN,
    Row,
    cells_of,
    count_values,
    grid_tables,
    has_numbered_headings,
    is_heading,
)
from veildex.files.layout import Layout
from veildex.files.sources import PAUSE
from veildex.files.table import Table, check_shape

_HEAD_LINES, _HEAD_CHARACTERS = 9, 1 << 14  # The separator is judged on at least this much.
_SEPARATORS = ",\t;|"
_WEAK_SEPARATORS = ":= "  # These also occur in names and times.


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
    has_header = any(is_heading(cell, layout) for cells in top if len(cells) > 1 for cell in cells)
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
        values = [(cell, size) for cell in cells if (size := count_values(cell, layout))]
        for cell, size in values:
            if size == 1 or cell.isalnum() or BRACKETED.match(cell):
                count += size
            elif separator not in _WEAK_SEPARATORS:  # A list with no brackets may be a row left unsplit.
                count += size if len(cells) > 1 else 0
            elif len(cells) == 2 or (separator == " " and len(cells) > len(values) == 1):
                # "Ann:0.5,0.1" is a name and a list, but the 7 of "Agent 7,0.1" belongs to the name.
                count += size if "." in lists_in(cell)[0][0] else size - 2
    return any(map(has_numbered_headings, rows)), count
