"""The one reader: files in, batches out, with subjects from wherever the layout says."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from veildex.errors import InputFileError
from veildex.files import arrays, documents, matlab, parquet, template_lines, text
from veildex.files.columns import assign_roles, find, named_subject_columns
from veildex.files.layout import Batch, FilePath, Layout
from veildex.files.sources import PIPE, Source, list_files, name_of, opened
from veildex.files.table import EMBEDDING_NAME, Table, check_shape, is_named
from veildex.files.values import convert, subject_of, to_batch

_SUMMARY = re.compile("(grand )?totals?|average", re.I)
_JSON = re.compile(r'\{\s*("|\}|$)|\[\s*([-+\d"\[\]{]|NaN|null|$)')


@dataclass(frozen=True, eq=False, repr=False)
class Embeddings:
    """All the rows of some files. The lists have an item for each row."""

    embeddings: NDArray[Any]
    subjects: list[str] | None
    groups: list[list[str]] | None
    attributes: list[dict[str, str]] | None

    def __len__(self) -> int:
        return len(self.embeddings)

    def __repr__(self) -> str:
        return f"<Embeddings: {len(self)} of {self.embeddings.shape[1]} values>"


def read_embeddings(paths: FilePath | Sequence[FilePath], **options: Any) -> Embeddings:
    """Read files, folders or "-" (standard input) into memory. The options are `Layout`'s fields.

    With `templates=`, `.embeddings` has packed rows for `Templates`.
    """
    layout = Layout(**options)
    batches = list(read_batches(paths, layout))
    if batches[0].format and not layout.templates:
        raise InputFileError(f"{batches[0].where(0)}: expected embeddings, received protected templates")
    unlabelled = [batch for batch in batches if batch.subjects is None or "" in batch.subjects]
    if unlabelled and any(batch.subjects for batch in batches):
        row = (unlabelled[0].subjects or [""]).index("")
        raise InputFileError(f"{unlabelled[0].where(row)}: expected a subject, as other rows have one")

    def joined(name: str, empty: type) -> list[Any] | None:
        if all(getattr(batch, name) is None for batch in batches):
            return None
        return [item for batch in batches for item in getattr(batch, name) or [empty() for _ in batch.values]]

    values = np.concatenate([batch.values for batch in batches])
    return Embeddings(values, joined("subjects", str), joined("groups", list), joined("attributes", dict))


def read_batches(paths: FilePath | Sequence[FilePath], layout: Layout | None = None) -> Iterator[Batch]:
    """Yield at least one batch, none empty and all of one width and format.

    Some faults show only at the end, so commit nothing until the iterator is exhausted.
    """
    layout = layout or Layout()
    files = list_files([paths] if isinstance(paths, str | PathLike) else paths, layout.labels)
    labels = None
    if layout.labels:
        labels = read_subjects(layout.labels, column=layout.subject_column, encoding=layout.encoding)
    one_folder = len({Path(path).parent for path in files}) == 1
    first, count = None, 0
    for path in files:
        for index, batch in enumerate(_file_batches(path, layout)):
            first = first or (_describe(batch), batch.where(0))
            if _describe(batch) != first[0]:
                raise InputFileError(
                    f"{batch.where(0)}: expected {first[0]} as in {first[1]}, received {_describe(batch)}"
                )
            count += len(batch)
            if labels is None:
                yield _labelled(batch, path, layout, alone=index == 0 and len(batch) == 1, flat=one_folder)
            elif count <= len(labels):
                yield replace(batch, subjects=labels[count - len(batch) : count])
    if not count:
        raise InputFileError("expected files with at least one row, received none")
    if layout.labels and labels is not None and count != len(labels):
        raise InputFileError(
            f"{name_of(layout.labels)} has {len(labels):,} labels for {count:,} rows; --labels needs one for "
            "each (for a matrix with an embedding in each column, give --embeddings-in columns)"
        )


def _describe(batch: Batch) -> str:
    if batch.format:
        return f"templates of the format {batch.format.id}"
    return f"templates of {batch.bits} bits" if batch.bits else f"{batch.values.shape[1]} values"


def _labelled(batch: Batch, path: FilePath, layout: Layout, *, alone: bool, flat: bool) -> Batch:
    source, file = layout.subjects_from, Path(path).absolute()
    # In alice/1.npy and bob/1.npy, the files' names would make one subject of two people.
    if batch.subjects is None and alone and flat and path != PIPE and not is_named(EMBEDDING_NAME, file.stem):
        source = source or ("file" if file.is_file() else None)
    if source in ("file", "folder") and path != PIPE:
        return replace(batch, subjects=[file.stem if source == "file" else file.parent.name] * len(batch))
    if layout.labels_required and batch.subjects is None:
        raise InputFileError(
            f"{batch.where(0)}: expected a subject, received only values; give --labels FILE, "
            "--subject-column, or --subjects-from file, folder or keys"
        )
    if layout.labels_required and batch.subjects and "" in batch.subjects:
        raise InputFileError(f"{batch.where(batch.subjects.index(''))}: expected a subject, received nothing")
    return batch


def _file_batches(path: FilePath, layout: Layout) -> Iterator[Batch]:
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


def read_subjects(path: FilePath, *, column: str | None = None, encoding: str | None = None) -> list[str]:
    """Read subjects in order: one a line, a JSON list, a NumPy array, or a column of a table."""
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
