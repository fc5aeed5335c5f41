"""Excel workbooks. A sheet is read as the rows of text that it would be saved as."""

import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from veildex.errors import InputFileError, LimitError
from veildex.files.layout import Layout
from veildex.files.sources import library
from veildex.files.table import Table
from veildex.files.text import JOIN, TOP_ROWS, Row, cells_of, grid_tables, values_in_row

_EXACT_MAX = 1e15  # A spreadsheet keeps 15 digits.
_UNPACKED_MIB_MAX = 256


def workbook_tables(file: str, stream: IO[bytes], layout: Layout) -> Iterator[Table]:
    # A workbook is loaded whole. Its pictures are not, so they do not count.
    parts = zipfile.ZipFile(stream).infolist()
    size_mib = sum(part.file_size for part in parts if part.filename.endswith(".xml")) / 2**20
    if size_mib > _UNPACKED_MIB_MAX:
        raise LimitError(
            f"{file}: expected a workbook of at most {_UNPACKED_MIB_MAX} MiB unpacked, received "
            f"{size_mib:,.1f}; save its table as CSV"
        )
    stream.seek(0)
    workbook = library("python_calamine", file).load_workbook(stream)
    names = [name for name in workbook.sheet_names if layout.sheet in (None, name)]
    sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names]
    sheets = [sheet for sheet in sheets if sheet.height]
    if len(sheets) > 1 and not layout.details_only:
        sheets = [sheet for sheet in sheets if _has_values(sheet, layout)] or sheets
    if len(sheets) != 1:
        raise InputFileError(
            f"{file}: expected one sheet with a table among {workbook.sheet_names[:8]}, received "
            f"{len(sheets)}; choose with --sheet, or save that sheet by itself"
        )
    return grid_tables(file, _rows(sheets[0]), layout)


def _has_values(sheet: Any, layout: Layout) -> bool:
    return any(values_in_row(cells_of(joined), layout) > 2 for _, joined in islice(_rows(sheet), TOP_ROWS))


def _rows(sheet: Any) -> Iterator[Row]:
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if (joined := JOIN.join(map(_as_text, cells))).strip(JOIN + " "):
            yield number, joined


def _as_text(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell)) if abs(cell) < _EXACT_MAX else f"{cell:.14E}"
    return str(cell).replace(JOIN, "")
