"""The form that every file takes on its way to a batch, and the vocabulary of its cells."""

import importlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from veildex import limits
from veildex.errors import InputFileError
from veildex.files.layout import Layout

T = TypeVar("T")

SAMPLE_ROWS = 64  # a layout is judged on these; every later row is held to it
_BATCH_VALUES = 1 << 20
_BATCH_ROWS_MAX = 8192

EMBEDDING_NAME = re.compile(
    r"(face)?(embedding|emb|encoding|vector|vec|feature|feat|descriptor|representation|rep|template)s?", re.I
)
SUBJECT_NAME = re.compile(r"(subject|label|identity|person|user|name|class)s?(id|name)?|ids?|key", re.I)
_NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.I | re.A)
BRACKETED = re.compile(r"(\w+\()?\s*[\[({]")  # also array([...]) and tensor([...])
_HEX = re.compile(r"(0x|\\x)?([0-9a-f]{2} ?){4,}[0-9a-f]?", re.I)
_BITS = re.compile(r"[01]{32,}")


@dataclass
class Table:
    """Some rows of a file, by column. A name is empty where the file gives none."""

    file: str
    names: Sequence[str]
    rows: Sequence[int]  # their numbers in the file
    columns: Sequence[Any] = ()

    def column(self, index: int) -> Any:
        """A list or array of cells."""
        return self.columns[index]

    def sample(self) -> list[Sequence[Any]]:
        return [column[:SAMPLE_ROWS] for column in self.columns]

    def numbers(self, indices: Sequence[int]) -> NDArray[Any]:
        """The quick way to a matrix. If it fails or is not numeric, cells are converted one by one."""
        return np.array([self.column(index) for index in indices]).T

    def title(self, index: int) -> str:
        return repr(self.names[index]) if self.names[index] else str(index + 1)

    def where(self, row: int, column: int | None = None) -> str:
        place = f"{self.file}, row {self.rows[row]}"
        return place if column is None or len(self.names) == 1 else f"{place}, column {self.title(column)}"


class Kind(Enum):
    EMPTY = auto()
    WHOLE = auto()
    FRACTION = auto()
    VECTOR = auto()  # a whole embedding or template
    TEXT = auto()
    OTHER = auto()


def kind_of(cell: Any, layout: Layout) -> Kind:
    if is_empty(cell):
        return Kind.EMPTY
    if isinstance(cell, bytes):
        return Kind.VECTOR if layout.templates == "packed" else kind_of(cell.decode("latin-1"), layout)
    if isinstance(cell, str):
        pattern = {"hex": _HEX, "bits": _BITS}.get(layout.templates or "")
        if pattern and pattern.fullmatch(cell):
            return Kind.VECTOR
        if (value := number(cell)) is None:
            items = split_list(cell)
            is_list = (
                len(items) > 1 if BRACKETED.match(cell) else len(items) > 3 and number(items[-1]) is not None
            )
            return Kind.VECTOR if is_list and number(items[0]) is not None else Kind.TEXT
        if re.fullmatch(r"0\d+", cell):
            return Kind.TEXT
        cell = value
    if isinstance(cell, int | float | np.number | np.bool_):
        return Kind.WHOLE if isinstance(cell, int) or float(cell).is_integer() else Kind.FRACTION
    if isinstance(cell, list | np.ndarray) and len(cell):
        return Kind.OTHER if kind_of(cell[0], layout) in (Kind.TEXT, Kind.OTHER) else Kind.VECTOR
    return Kind.OTHER


def is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float | np.floating) and bool(np.isnan(cell)))


def is_named(pattern: re.Pattern[str], name: str) -> bool:
    return bool(pattern.fullmatch(re.sub(r"[\s_-]", "", name)))


def number(text: str) -> float | None:
    text = text.strip().replace(",", ".").replace("\N{MINUS SIGN}", "-")
    return float(text) if _NUMBER.fullmatch(text) else None


def split_list(text: str) -> list[str]:
    """The items of a list as JSON, Python, NumPy, PyTorch or PostgreSQL prints it."""
    if BRACKETED.match(text):
        text = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", text)
        if inner := re.fullmatch(r"(?:\w+\()?[\s\[({]+([^\[\](){}]*)[\])}][\s\])}]*(,\s*\w+=.*)?", text):
            text = inner[1]
    if ";" in text:
        return text.split(";")
    spaced = text.split()
    if "," not in text or (len(spaced) > 1 and not re.search(r"\.|,\s|\s,", text)):  # Decimal commas.
        return spaced
    return text.split(",")


def batch_rows(width: int) -> int:
    return min(_BATCH_ROWS_MAX, max(SAMPLE_ROWS, _BATCH_VALUES // max(width, 1)))


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while chunk := list(islice(rest, size)):
        yield chunk


def check_shape(file: str, rows: int, width: int) -> None:
    limits.within(f"{file}: the number of values in a row", width, 0, limits.DIMENSION_MAX)
    limits.within(f"{file}: the number of rows", rows, 0, limits.STAGED_ROWS_MAX)


def library(name: str, file: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputFileError(
            f'{file}: reading this needs {name.partition(".")[0]}; run: pip install "veildex[files]"'
        ) from None
