"""The one reader: each format gives tables, and the same code makes batches of them all.

The formats' modules are imported on first use, so that commands which read no file start quickly.
"""

import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from veildex.errors import InputFileError
from veildex.files.cells import to_subject
from veildex.files.columns import Roles, assign_roles
from veildex.files.exports import checked
from veildex.files.headings import ONLY_KEY, means
from veildex.files.layout import Batch, FilePath, Layout
from veildex.files.sources import PIPE, Source, list_files, name_of, opened
from veildex.files.table import Table, check_shape, record_tables
from veildex.files.values import to_batch

_SUMMARY = re.compile("(grand )?totals?|average", re.I)
_JSON = re.compile(r'\{\s*("|\}|$)|\[\s*([-+\d"\[\]{]|NaN|null|$)')
_COMMENT = ("//", "#", "```")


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


def read_batches(
    paths: FilePath | Sequence[FilePath], layout: Layout | None = None, *, live: bool = False
) -> Iterator[Batch]:
    """Yield at least one batch, none empty and all of one width and format.

    Some faults show only at the end, so commit nothing until the iterator is exhausted.
    With `live`, a batch ends when a pipe has no further line ready.
    """
    layout = layout or Layout()
    files = list_files([paths] if isinstance(paths, str | PathLike) else paths, layout.labels)
    batches = _matching_batches(files, layout, live)
    if layout.labels:
        batches = _with_labels(batches, layout.labels, layout)
    return batches if layout.probes or layout.skip_export_checks else checked(batches)


def _matching_batches(files: list[FilePath], layout: Layout, live: bool) -> Iterator[Batch]:
    # In alice/1.npy and bob/1.npy, the files' names would make one subject of two people.
    named_files = len({Path(path).parent for path in files}) == 1
    first, only_keys = None, dict[str, FilePath]()
    for path in files:
        for batch in _file_batches(path, layout, named_files=named_files, live=live):
            first = first or (_describe(batch), batch.where(0))
            if _describe(batch) != first[0]:
                raise InputFileError(
                    f"{batch.where(0)}: expected {first[0]} as in {first[1]}, received {_describe(batch)}"
                )
            if batch.subjects and batch.subjects_source == f"column {ONLY_KEY!r}" and not layout.probes:
                key = batch.subjects[0]
                if only_keys.setdefault(key, path) != path:
                    raise InputFileError(
                        f"{batch.where(0)}: several files have just the key {key!r}, which may not be a "
                        "subject; give --subjects-from keys or --subjects-from file"
                    )
            yield batch if layout.labels else _with_subjects(batch, path, layout)
    if first is None:
        raise InputFileError("expected files with at least one row, received none")


def _with_labels(batches: Iterator[Batch], file: FilePath, layout: Layout) -> Iterator[Batch]:
    labels, count = read_subjects(file, column=layout.subject_column, encoding=layout.encoding), 0
    for batch in batches:
        count += len(batch)
        if count <= len(labels):
            yield replace(batch, subjects=labels[count - len(batch) : count], subjects_source=name_of(file))
    if count != len(labels):
        raise InputFileError(
            f"{name_of(file)} has {len(labels):,} labels for {count:,} rows; --labels needs one for "
            "each (for a matrix with an embedding in each column, give --embeddings-in columns)"
        )


def _describe(batch: Batch) -> str:
    if batch.format:
        return f"templates of the format {batch.format.id}"
    return f"templates of {batch.bits} bits" if batch.bits else f"{batch.values.shape[1]} values"


def _with_subjects(batch: Batch, path: FilePath, layout: Layout) -> Batch:
    if layout.subjects_from in ("file", "folder") and path != PIPE:
        name = Path(path).stem if layout.subjects_from == "file" else Path(path).absolute().parent.name
        return replace(
            batch, subjects=[name] * len(batch), subjects_source=f"the {layout.subjects_from}s' names"
        )
    if layout.labels_required and batch.subjects is None:
        raise InputFileError(
            f"{batch.where(0)}: expected a subject, received only values; give --labels FILE, "
            "--subject-column, or --subjects-from file, folder or keys"
        )
    if layout.labels_required and batch.subjects and "" in batch.subjects:
        raise InputFileError(f"{batch.where(batch.subjects.index(''))}: expected a subject, received nothing")
    return batch


def _contents(source: Source, layout: Layout, *, subject_list: bool = False) -> Iterator[Table | Batch]:
    """Tables, or the finished batches of one of our own files."""
    from veildex.files import arrays, documents, matlab, parquet, template_lines, text, workbook

    file, stream = source.file, source.stream
    match source.format:
        case "raw":
            return arrays.raw_tables(file, stream, layout)
        case "npy":
            return arrays.npy_tables(file, stream, layout)
        case "parquet":
            return parquet.parquet_tables(file, stream, layout)
        case "mat5":
            return matlab.v5_tables(file, stream, layout)
        case "mat73" | "hdf5":
            return matlab.hdf5_tables(file, stream, layout, matlab=source.format == "mat73")
        case "zip":
            archive = zipfile.ZipFile(stream)
            if "xl/workbook.xml" in archive.namelist():
                return workbook.workbook_tables(file, stream, layout)
            return arrays.npz_tables(file, archive, layout)
    lines, top = source.lines(layout.encoding), []
    for line in lines:
        top.append(line)
        if line.strip() and not line.startswith(_COMMENT):
            break
    first, lines = "".join(top[-1:]).lstrip(), chain(top, lines)
    if template_lines.FIRST_LINE.match(first):
        return template_lines.template_batches(file, lines)
    if _JSON.match(first):
        return record_tables(file, documents.json_records(file, lines, layout))
    return (text.subject_tables if subject_list else text.text_tables)(file, lines, layout)


def _file_batches(path: FilePath, layout: Layout, *, named_files: bool, live: bool) -> Iterator[Batch]:
    """With `named_files`, a file of one embedding and no possible subject is named after its subject."""
    table, roles, names, batch = None, None, None, None
    with opened(path, raw=layout.templates == "raw", live=live) as source:
        for index, table in enumerate(_contents(source, layout)):
            if isinstance(table, Batch):
                yield table
                continue
            if roles is None or table.names != names:  # Later JSON records may bring new keys.
                roles, names = _roles(table, layout, roles), table.names
            batch = to_batch(table, roles, layout)
            is_lone = index == 0 and len(batch) == 1 and not (batch.subjects or roles.may_have_subject)
            if named_files and is_lone:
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
    stem = Path(path).stem
    if path == PIPE or not os.path.isfile(path) or means("embedding", stem, whole=True):
        return batch
    return replace(batch, subjects=[stem], subjects_source="the files' names")


def read_subjects(path: FilePath, *, column: str | None = None, encoding: str | None = None) -> list[str]:
    """Read subjects in order: one a line, a JSON list, a NumPy array, or a column of a table."""
    layout = Layout(details_only=True, labels_required=True, subject_column=column, encoding=encoding)
    subjects, index = list[str](), None
    with opened(path) as source:
        for table in _contents(source, layout, subject_list=True):
            if isinstance(table, Batch):
                raise InputFileError(f"{source.file}: expected subjects, received a file of templates")
            if index is None:
                index = 0 if len(table.names) == 1 and not column else assign_roles(table, layout).subject
            if index is None:
                raise InputFileError(f"{source.file}: expected a column of subjects; give --subject-column")
            check_shape(source.file, table.rows[-1], 0)
            subjects += table.convert(index, to_subject)
    return subjects
