"""The one reader: each format gives tables, and the same code makes batches of them all.

The formats' modules are imported on first use, so that commands which read no file start quickly.
"""

import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import tee
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from veildex.errors import InputFileError
from veildex.files import rosters
from veildex.files.columns import Roles, assign_roles, find_details
from veildex.files.exports import checked
from veildex.files.headings import ONLY_KEY, means
from veildex.files.layout import Batch, FilePath, Layout
from veildex.files.sources import Source, list_files, name_of, opened
from veildex.files.table import Table, record_tables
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
    expires_at: list[datetime | None] | None = None

    @classmethod
    def of(cls, parts: Iterable[Batch], *, allow_templates: bool = False) -> Self:
        batches = list(parts)
        if batches[0].format and not allow_templates:
            raise InputFileError(f"{batches[0].where(0)}: expected embeddings, received protected templates")
        unlabelled = [batch for batch in batches if batch.subjects is None or "" in batch.subjects]
        if unlabelled and any(batch.subjects for batch in batches):
            row = (unlabelled[0].subjects or [""]).index("")
            raise InputFileError(f"{unlabelled[0].where(row)}: expected a subject, as other rows have one")

        def joined(name: str, empty: type) -> list[Any] | None:
            if all(getattr(batch, name) is None for batch in batches):
                return None
            return [
                item for batch in batches for item in getattr(batch, name) or [empty() for _ in batch.values]
            ]

        values = np.concatenate([batch.values for batch in batches])
        return cls(
            values,
            joined("subjects", str),
            joined("groups", list),
            joined("attributes", dict),
            joined("expires_at", type(None)),
        )

    def __len__(self) -> int:
        return len(self.embeddings)

    def __repr__(self) -> str:
        return f"<Embeddings: {len(self)} of {self.embeddings.shape[1]} values>"


def read_embeddings(paths: FilePath | Sequence[FilePath], **options: Any) -> Embeddings:
    """Read files, folders or "-" (standard input) into memory. The options are `Layout`'s fields.

    With `templates=`, `.embeddings` has packed rows for `Templates`.
    """
    layout = Layout(**options)
    return Embeddings.of(read_batches(paths, layout), allow_templates=bool(layout.templates))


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
    in_one_folder = len({Path(path).parent for path in files}) == 1
    first, has_rows, only_keys = None, False, dict[str, FilePath]()
    for path in files:
        for batch in _file_batches(path, layout, may_name_subject=in_one_folder, live=live):
            if layout.roster and not batch.values.shape[1]:
                yield batch
                has_rows = True
                continue
            first = first or (_describe(batch), batch.where(0))
            if _describe(batch) != first[0]:
                raise InputFileError(
                    f"{batch.where(0)}: expected {first[0]} as in {first[1]}, received {_describe(batch)}"
                )
            is_only_key = batch.subjects_source == f"column {ONLY_KEY!r}" and not layout.probes
            if is_only_key and batch.subjects and only_keys.setdefault(batch.subjects[0], path) != path:
                raise InputFileError(
                    f"{batch.where(0)}: several files have just the key {batch.subjects[0]!r}, which may not "
                    "be a subject; give --subjects-from keys or --subjects-from file"
                )
            yield batch
    if first is None and not has_rows:
        raise InputFileError("expected files with at least one row, received none")


def _describe(batch: Batch) -> str:
    if batch.format:
        return f"templates of the format {batch.format.id}"
    return f"templates of {batch.bits} bits" if batch.bits else f"{batch.values.shape[1]} values"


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


def _file_batches(path: FilePath, layout: Layout, *, may_name_subject: bool, live: bool) -> Iterator[Batch]:
    batch, stem = None, Path(path).stem
    may_name_subject = may_name_subject and not means("embedding", stem, whole=True)
    with opened(path, layout, live=live) as source:
        for index, (batch, may_have_subject) in enumerate(_batches(source, layout)):
            is_lone = index == 0 and len(batch) == 1 and not (batch.subjects or may_have_subject)
            named_after = layout.subjects_from or ("file" if is_lone and may_name_subject else None)
            if named_after in ("file", "folder") and os.path.isfile(path):
                name = stem if named_after == "file" else Path(path).absolute().parent.name
                origin = f"the {named_after}s' names"
                batch = replace(batch, subjects=[name] * len(batch), subjects_source=origin)
            if layout.labels_required and not layout.labels and "" in (subjects := batch.subjects or [""]):
                raise InputFileError(
                    f"{batch.where(subjects.index(''))}: expected a subject, received only values; give "
                    "--labels FILE, --subject-column, or --subjects-from file, folder or keys"
                )
            yield batch
    if batch is None and source.format != "parquet":  # A dataset's folder often has an empty part.
        raise InputFileError(f"{source.file}: expected at least one row of data, but it has no rows")
    if batch and batch.subjects and not layout.subject_column and _SUMMARY.fullmatch(batch.subjects[-1]):
        raise InputFileError(
            f"{batch.where(len(batch) - 1)}: {batch.subjects[-1]!r} looks like a spreadsheet's summary; "
            "remove the row, or give --subject-column if it is a subject"
        )


def _batches(source: Source, layout: Layout) -> Iterator[tuple[Batch, bool]]:
    """Each batch, and whether any of its columns could be the subject."""
    table = None
    known: dict[bool, tuple[Sequence[str], Roles]] = {}  # for a roster's rows with embeddings, and without
    for table in contents(source, layout):
        if isinstance(table, Batch):
            yield table, True
            continue
        for part, own in rosters.parts(table, layout) if layout.roster else [(table, layout)]:
            names, roles = known.get(own.details_only, (None, None))
            if roles is None or part.names != names:  # Later JSON records may bring new keys.
                later = assign_roles(part, own)
                subjects = {each.subject for _, each in known.values()} - {None, later.subject}
                if (roles and roles.values != later.values) or (subjects and not layout.probes):
                    raise InputFileError(
                        f"{part.where(0)}: from about here the values or the subject have other keys; "
                        "give --embedding-columns and --subject-column"
                    )
                known[own.details_only] = part.names, (roles := later)
            yield to_batch(part, roles, own), roles.may_have_subject
    if isinstance(table, Table) and table.may_gain_columns:
        find_details(replace(table, may_gain_columns=False), layout)  # Refuses a key that never came.


def contents(source: Source, layout: Layout) -> Iterator[Table | Batch]:
    """Tables, or the finished batches of one of our own files."""
    from veildex.files import arrays, parquet, records, template_lines, text

    file, stream = source.file, source.stream
    if source.format == "raw":
        return arrays.raw_tables(file, stream, layout)
    if source.format == "parquet":
        return parquet.parquet_tables(file, stream)
    if source.format == "zip" and "xl/workbook.xml" in zipfile.ZipFile(stream).namelist():
        return text.workbook_tables(file, stream, layout)
    if source.format != "text":
        return arrays.array_tables(source, layout)
    lines, ahead = tee(source.lines)
    first = next((line.lstrip() for line in ahead if line.strip() and not line.startswith(_COMMENT)), "")
    if template_lines.FIRST_LINE.match(first):
        return template_lines.template_batches(file, lines)
    if _JSON.match(first):
        return record_tables(file, records.json_records(file, lines, layout))
    return text.text_tables(file, lines, layout)


def read_subjects(path: FilePath, *, column: str | None = None, encoding: str | None = None) -> list[str]:
    """Read subjects in order: one a line, a JSON list, a NumPy array, or a column of a table."""
    layout = Layout(details_only=True, labels_required=True, subject_column=column, encoding=encoding)
    subjects = list[str]()
    with opened(path, layout) as source:
        for batch, _ in _batches(source, layout):
            if batch.format:
                raise InputFileError(f"{source.file}: expected subjects, received a file of templates")
            if batch.subjects is None:
                raise InputFileError(f"{source.file}: expected a column of subjects; give --subject-column")
            subjects += batch.subjects
    return subjects
