"""The one reader: files in, batches out, with subjects from wherever the layout says.

The parsers are imported on first use, so that commands which read no file start quickly.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from veildex.errors import InputFileError
from veildex.files.layout import Batch, FilePath, Layout
from veildex.files.sources import PIPE, list_files, name_of
from veildex.files.table import EMBEDDING_NAME, is_named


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
    from veildex.files.kinds import file_batches

    layout = layout or Layout()
    files = list_files([paths] if isinstance(paths, str | PathLike) else paths, layout.labels)
    labels = None
    if layout.labels:
        labels = read_subjects(layout.labels, column=layout.subject_column, encoding=layout.encoding)
    one_folder = len({Path(path).parent for path in files}) == 1
    first, count = None, 0
    for path in files:
        for index, batch in enumerate(file_batches(path, layout)):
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


def read_subjects(path: FilePath, *, column: str | None = None, encoding: str | None = None) -> list[str]:
    """Read subjects in order: one a line, a JSON list, a NumPy array, or a column of a table."""
    from veildex.files.kinds import file_subjects

    return file_subjects(path, column, encoding)
