"""What the caller says about a file, and what it gets back."""

import codecs
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from os import PathLike
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from veildex import limits
from veildex.errors import InvalidInputError
from veildex.templates import TemplateFormat

FilePath = str | PathLike[str]

CHOICES = {
    "subjects_from": ("file", "folder", "keys"),
    "embeddings_in": ("rows", "columns"),
    "templates": ("packed", "raw", "hex", "bits"),
    "bit_order": ("msb", "lsb"),
}


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Options that settle what a file leaves open. Messages name each by its command-line flag.

    A column is given by its name, its number from 1, `first` or `last`.
    """

    labels: FilePath | None = None  # a subject for each row, across all the files
    labels_required: bool = False
    probes: bool = False  # Their subjects only label the answers, so a doubtful one is left out.
    details_only: bool = False  # Look for no embeddings: each row has 0 values.
    roster: bool = (
        False  # A row may lack an embedding. Such rows come in batches of their own, with 0 values.
    )
    skip_export_checks: bool = False
    subject_column: str | None = None  # of the labels file, if there is one
    subjects_from: Literal["file", "folder", "keys"] | None = None
    embedding_columns: Sequence[str] = ()  # each a column, or a range such as "e1:e512"
    embeddings_in: Literal["rows", "columns"] | None = None  # of a matrix
    group_columns: Sequence[str] = ()
    group_separator: str | None = None  # between several groups in one cell
    attribute_columns: Sequence[str] = ()
    expires_column: str | None = None
    encoding: str | None = None
    sheet: str | None = None  # of a workbook
    templates: Literal["packed", "raw", "hex", "bits"] | None = None  # made elsewhere
    template_bits: int | None = None
    bit_order: Literal["msb", "lsb"] = "msb"

    def __post_init__(self) -> None:
        for name in ("embedding_columns", "group_columns", "attribute_columns"):
            value = getattr(self, name)
            object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(value))
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                flag = name.replace("_", "-")
                raise InvalidInputError(f"--{flag} must be one of {', '.join(choices)}, received {value!r}")
        if self.subjects_from and (self.labels or self.subject_column):
            raise InvalidInputError("--subjects-from cannot go with --labels or --subject-column")
        if self.template_bits is not None:
            check_template_bits("--template-bits", self.template_bits)
        elif self.templates == "raw":
            raise InvalidInputError("--templates raw needs --template-bits, to know where a row ends")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise InvalidInputError(f"--encoding {self.encoding!r} is unknown; try cp1252") from None


def check_template_bits(name: str, bits: int) -> None:
    limits.within(name, bits, limits.TEMPLATE_BITS_MIN, limits.TEMPLATE_BITS_MAX)


@dataclass(frozen=True, eq=False, repr=False)
class Batch:
    """Some rows of one file: embeddings or, if `bits` is set, templates packed as by `numpy.packbits`."""

    values: NDArray[Any]
    subjects: list[str] | None = None
    groups: list[list[str]] | None = None
    attributes: list[dict[str, str]] | None = None
    bits: int | None = None
    format: TemplateFormat | None = None  # this and the next two come from our own files only
    hints: NDArray[np.uint8] | None = None
    suspended: list[bool] | None = None
    where: Callable[[int], str] = field(default=lambda row: f"row {row + 1}")  # from an index in `values`
    subjects_source: str | None = None  # in words, such as "column 'name'"
    expires_at: list[datetime | None] | None = None  # None for a row whose cell is empty
    model: str | None = None  # the id of the face model, if the rows come from photographs

    def __len__(self) -> int:
        return len(self.values)
