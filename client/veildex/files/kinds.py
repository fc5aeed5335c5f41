"""Read one file with the parser for its kind."""

import re
from collections.abc import Iterator

from veildex.errors import InputFileError
from veildex.files import arrays, documents, matlab, parquet, template_lines, text
from veildex.files.columns import assign_roles, find, named_subject_columns
from veildex.files.layout import Batch, FilePath, Layout
from veildex.files.sources import Source, opened
from veildex.files.table import Table, check_shape
from veildex.files.values import convert, subject_of, to_batch

_SUMMARY = re.compile("(grand )?totals?|average", re.I)
_JSON = re.compile(r'\{\s*("|\}|$)|\[\s*([-+\d"\[\]{]|NaN|null|$)')


def file_batches(path: FilePath, layout: Layout) -> Iterator[Batch]:
    with opened(path) as source:
        if layout.templates == "raw" and layout.template_bits:
            tables = arrays.raw_tables(source.file, source.stream, layout.template_bits)
        elif source.kind != "text":
            tables = _binary_tables(source, layout)
        else:
            first, lines = source.lines(layout.encoding)
            if template_lines.FIRST_LINE.match(first):
                yield from template_lines.template_batches(source.file, lines)
                return
            read = documents.json_tables if _JSON.match(first) else text.text_tables
            tables = read(source.file, lines, layout) if first else iter(())
        roles, names = None, None
        for table in tables:
            if roles is None or table.names != names:  # Later JSON records may bring new keys.
                found, names = assign_roles(table, layout), table.names
                if roles and found.values != roles.values:
                    raise InputFileError(f"{table.where(0)}: from about here the values have other keys")
                roles = roles or found
            check_shape(source.file, table.rows[-1], 0)
            batch = to_batch(table, roles, layout)
            yield batch
        if roles is None:
            raise InputFileError(f"{source.file}: expected at least one row, received none")
        if batch.subjects and not layout.subject_column and _SUMMARY.fullmatch(batch.subjects[-1]):
            raise InputFileError(
                f"{batch.where(len(batch) - 1)}: {batch.subjects[-1]!r} looks like a spreadsheet's summary; "
                "remove the row, or give --subject-column if it is a subject"
            )


def _binary_tables(source: Source, layout: Layout) -> Iterator[Table]:
    if source.kind == "parquet":
        return parquet.parquet_tables(source.file, source.stream)
    readers = {
        "npy": arrays.npy_tables,
        "npz": arrays.npz_tables,
        "mat5": matlab.v5_tables,
        "mat73": matlab.v73_tables,
    }
    return readers[source.kind](source.file, source.stream, layout)


def file_subjects(path: FilePath, column: str | None, encoding: str | None) -> list[str]:
    subjects: list[str] = []
    with opened(path) as source:
        for table in _subject_tables(source, encoding):
            every = range(len(table.names))
            found = (
                [find(table, column, "--subject-column")] if column else named_subject_columns(table, every)
            )
            if len(choices := found or every) != 1:
                raise InputFileError(
                    f"{source.file}: expected one column of subjects, received {len(choices)}; "
                    "choose with --subject-column, or put whole lines in a .txt file"
                )
            subjects += convert(table, choices[0], subject_of)
    return subjects


def _subject_tables(source: Source, encoding: str | None) -> Iterator[Table]:
    file = source.file
    if source.kind == "npy":
        stored = arrays.stored_npy(file, source.stream)
        check_shape(file, count := stored.shape[0], 0)
        return iter([Table(file, [""], range(1, count + 1), [stored.rows(0, count)])])
    if source.kind != "text":
        return _binary_tables(source, Layout())
    first, lines = source.lines(encoding)
    if template_lines.FIRST_LINE.match(first):
        raise InputFileError(f"{file}: expected subjects, received a file of templates")
    if not _JSON.match(first):
        return text.subject_tables(file, lines, delimited=file.lower().endswith((".csv", ".tsv")))
    if first.startswith("{"):
        return documents.json_tables(file, lines, Layout())
    items = documents.parse(file, "".join(lines))
    records = (item if isinstance(item, dict) else {0: item} for item in items)
    return documents.record_tables(file, enumerate(records, 1))
