"""Read one file: its format's library gives tables, and the same code makes batches of them all."""

import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO

from veildex.errors import InputFileError
from veildex.files import arrays, documents, matlab, parquet, template_lines, text, workbook
from veildex.files.cells import to_subject
from veildex.files.columns import Roles, assign_roles
from veildex.files.headings import means
from veildex.files.layout import Batch, FilePath, Layout
from veildex.files.sources import PIPE, Source, opened
from veildex.files.table import Table, check_shape
from veildex.files.values import to_batch

_SUMMARY = re.compile("(grand )?totals?|average", re.I)
_JSON = re.compile(r'\{\s*("|\}|$)|\[\s*([-+\d"\[\]{]|NaN|null|$)')
_COMMENT = ("//", "#", "```")


def _zip_tables(file: str, stream: IO[bytes], layout: Layout) -> Iterator[Table]:
    with zipfile.ZipFile(stream) as archive:
        if "xl/workbook.xml" in archive.namelist():
            workbook.check_size(file, archive)
            yield from workbook.workbook_tables(file, stream, layout)
        else:
            yield from arrays.npz_tables(file, archive, layout)


_BINARY_READERS: dict[str, Callable[[str, IO[bytes], Layout], Iterator[Table]]] = {
    "raw": arrays.raw_tables,
    "npy": arrays.npy_tables,
    "zip": _zip_tables,
    "parquet": parquet.parquet_tables,
    "mat5": matlab.v5_tables,
    "mat73": partial(matlab.hdf5_tables, matlab=True),
    "hdf5": matlab.hdf5_tables,
}


def _contents(
    source: Source, layout: Layout, read_text: Callable[[str, Iterator[str], Layout], Iterator[Table]]
) -> Iterator[Table | Batch]:
    """Tables, or the finished batches of one of our own files."""
    if source.format != "text":
        return _BINARY_READERS[source.format](source.file, source.stream, layout)
    lines, top = source.lines(layout.encoding), []
    for line in lines:
        top.append(line)
        if line.strip() and not line.startswith(_COMMENT):
            break
    first, lines = "".join(top[-1:]).strip(), chain(top, lines)
    if template_lines.FIRST_LINE.match(first):
        return template_lines.template_batches(source.file, lines)
    return (documents.json_tables if _JSON.match(first) else read_text)(source.file, lines, layout)


def file_batches(path: FilePath, layout: Layout, *, named_files: bool, live: bool) -> Iterator[Batch]:
    """With `named_files`, a file of one embedding and no possible subject is named after its subject."""
    table, roles, names, batch = None, None, None, None
    with opened(path, raw=layout.templates == "raw", live=live) as source:
        for table in _contents(source, layout, text.text_tables):
            if isinstance(table, Batch):
                yield table
                continue
            is_first = roles is None
            if roles is None or table.names != names:  # Later JSON records may bring new keys.
                roles, names = _roles(table, layout, roles), table.names
            check_shape(source.file, table.rows[-1], 0)
            batch = to_batch(table, roles, layout)
            if (
                named_files
                and is_first
                and len(batch) == 1
                and not (batch.subjects or roles.possible_subjects)
            ):
                batch = _named_after_file(batch, path)
            yield batch
    if table is None and source.format != "parquet":  # A dataset's folder often has an empty part.
        raise InputFileError(f"{source.file}: expected at least one row of data, but it has no rows")
    if batch and batch.subjects and not layout.subject_column and _SUMMARY.fullmatch(batch.subjects[-1]):
        raise InputFileError(
            f"{batch.where(len(batch) - 1)}: {batch.subjects[-1]!r} looks like a spreadsheet's summary; "
            "remove the row, or give --subject-column if it is a subject"
        )


def _roles(table: Table, layout: Layout, earlier: Roles | None) -> Roles:
    roles = assign_roles(table, layout)
    if earlier and roles.values != earlier.values:
        raise InputFileError(f"{table.where(0)}: from about here the values have other keys")
    if earlier and earlier.subject not in (None, roles.subject) and not layout.probes:
        raise InputFileError(f"{table.where(0)}: the subject has another key here; give --subject-column")
    return roles


def _named_after_file(batch: Batch, path: FilePath) -> Batch:
    if path == PIPE or not Path(path).is_file() or means("embedding", Path(path).stem):
        return batch
    return replace(batch, subjects=[Path(path).stem], subjects_source="the files' names")


def file_subjects(path: FilePath, layout: Layout) -> list[str]:
    subjects, column = list[str](), None
    with opened(path) as source:
        for table in _contents(source, layout, text.subject_tables):
            if isinstance(table, Batch):
                raise InputFileError(f"{source.file}: expected subjects, received a file of templates")
            if column is None:
                is_list = len(table.names) == 1 and not layout.subject_column
                column = 0 if is_list else assign_roles(table, layout).subject
            if column is None:
                raise InputFileError(f"{source.file}: expected a column of subjects; give --subject-column")
            check_shape(source.file, table.rows[-1], 0)
            subjects += table.convert(column, to_subject)
    return subjects
