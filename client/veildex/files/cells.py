"""What one cell holds, and its conversion. A cell that will not convert raises `ValueError`."""

import ast
import re
import struct
from contextlib import suppress
from enum import IntEnum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from veildex import limits

BRACKETED = re.compile(r"(\w+\()?\s*[\[({]")  # also array([...]) and tensor([...])
_NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.I | re.A)
_TEMPLATE_TEXT = {"hex": r"(?i)(0x|\\x)?([0-9a-f]{2} ?){4,}[0-9a-f]?", "bits": r"[01]{32,}"}


class Kind(IntEnum):
    """A column is of the highest kind among its cells, so that a bad value is reported, not passed over."""

    EMPTY = auto()
    WHOLE = auto()
    OTHER = auto()
    TEXT = auto()
    FRACTION = auto()
    VECTOR = auto()  # one or more whole embeddings or templates


def kind_of(cell: Any, templates: str | None = None) -> Kind:
    if type(cell) is float and 0 < cell % 1 < 1:  # By far the commonest.
        return Kind.FRACTION
    if is_empty(cell):
        return Kind.EMPTY
    if isinstance(cell, bytes):
        return Kind.VECTOR if templates == "packed" else kind_of(cell.decode("latin-1"), templates)
    if isinstance(cell, str):
        if templates in _TEMPLATE_TEXT and re.fullmatch(_TEMPLATE_TEXT[templates], cell):
            return Kind.VECTOR
        if (value := number_in(cell)) is None:
            items = lists_in(cell)[0]
            # With no brackets, it takes more to tell a list from text that starts with a number.
            items_min, judged = (2, items[:1]) if BRACKETED.match(cell) else (4, items[:1] + items[-1:])
            is_list = len(items) >= items_min and None not in map(number_in, judged)
            return Kind.VECTOR if is_list else Kind.TEXT
        if re.fullmatch(r"0\d+|Nan", cell):  # 007 is an id, and Nan a name.
            return Kind.TEXT
        cell = value
    if isinstance(cell, int | float | np.number | np.bool_):
        return Kind.WHOLE if isinstance(cell, int) or float(cell).is_integer() else Kind.FRACTION
    if isinstance(cell, list | np.ndarray) and len(cell):
        return Kind.OTHER if kind_of(cell[0], templates) in (Kind.TEXT, Kind.OTHER) else Kind.VECTOR
    return Kind.OTHER if isinstance(cell, list | dict | np.ndarray) else kind_of(str(cell))


def is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float | np.floating) and bool(cell != cell))  # NaN


def number_in(text: str) -> float | None:
    text = text.strip().replace(",", ".").replace("\N{MINUS SIGN}", "-")
    return float(text) if _NUMBER.fullmatch(text) else None


def lists_in(text: str) -> list[list[str]]:
    """The items of each list, as JSON, Python, NumPy, PyTorch or PostgreSQL prints one or several."""
    lists = [text]
    if BRACKETED.match(text):
        text = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", text)
        opening, closing = "[]" if "[" in text else "{}" if "{" in text else "()"
        is_dict = ":" in text and re.search("['\"]:", text)
        if text.rfind(closing) > text.rfind(opening) and not is_dict:  # Else the last list is cut short.
            parts = (part.partition(closing) for part in text.split(opening))
            lists = [inside for inside, closed, _ in parts if closed] or lists
    return [_split(each) for each in lists]


def _split(text: str) -> list[str]:
    if ";" in text:
        return text.split(";")
    decimal_commas = "." not in text and len(text.split()) > 1 and not re.search(r",\s|\s,", text)
    return text.split() if decimal_commas or "," not in text else text.split(",")


def _describe(cell: Any) -> str:
    if is_empty(cell):
        return "nothing"
    if isinstance(cell, str):  # Long text could be an embedding, which no message quotes.
        return repr(cell) if len(cell) <= 24 else f"{len(cell):,} characters of text"
    return f"a value of type {type(cell).__name__}"


def to_number(cell: Any) -> float:
    value = number_in(cell) if isinstance(cell, str) else cell
    if isinstance(value, int | float | np.integer | np.floating):
        return float(value)
    if isinstance(cell, str) and cell.strip() == "...":
        raise ValueError("the list was cut short with '...' when printed; save array.tolist() in its place")
    if isinstance(cell, str) and re.match(r"\[?\{['\"]", cell):
        raise ValueError("this is a printed dict, such as DeepFace's result; save only its 'embedding'")
    if isinstance(cell, str) and re.fullmatch(r"[A-Za-z0-9+/]{40,}=*", cell):
        raise ValueError(
            "the cell holds base64 or hexadecimal text; give --templates hex for templates, or save the "
            "numbers, as from numpy.frombuffer(base64.b64decode(cell), the model's dtype).tolist()"
        )
    raise ValueError(f"expected a number, received {_describe(cell)}")


def to_vectors(cell: Any, templates: str | None) -> list[NDArray[Any]]:
    """The embeddings or templates in a cell."""
    if isinstance(cell, bytes):
        if templates == "packed":
            return [np.frombuffer(cell, np.uint8)]
        cell = cell.decode("latin-1")
    if isinstance(cell, str) and cell.strip():
        if templates == "hex":
            try:
                return [np.frombuffer(bytes.fromhex(re.sub(r"^[0\\][xX]", "", cell)), np.uint8)]
            except ValueError:
                raise ValueError("expected hexadecimal digits, two for each byte") from None
        if templates == "bits" and not cell.strip("01"):
            return [np.frombuffer(cell.encode(), np.uint8) - ord("0")]
        cell = lists_in(cell)
        with suppress(ValueError):
            cell = np.array(cell, float)
    if not isinstance(cell, list | np.ndarray) or not len(cell):
        raise ValueError(f"expected a list of numbers, received {_describe(cell)}")
    if isinstance(cell[0], list | np.ndarray):
        return [vector for item in cell for vector in to_vectors(item, templates)]
    with suppress(ValueError, struct.error):
        if isinstance(cell, list) and isinstance(cell[0], float):  # A third of the time that NumPy takes.
            return [np.frombuffer(struct.pack(f"{len(cell)}d", *cell))]
        if (vector := np.asarray(cell)).dtype.kind in "biuf":
            return [vector]
    return [np.array([to_number(item) for item in cell])]


def to_text(cell: Any) -> str:
    if isinstance(cell, str):
        return str(cell) if cell.strip() else ""
    if isinstance(cell, list | dict | np.ndarray):
        raise ValueError(f"expected text, received {_describe(cell)}")
    if isinstance(cell, float | np.floating) and cell.is_integer():  # MATLAB and pandas keep ids so.
        return str(int(cell))
    return "" if is_empty(cell) else cell.decode() if isinstance(cell, bytes) else str(cell)


def to_subject(cell: Any) -> str:
    if not (text := to_text(cell)):
        raise ValueError("expected a subject, received nothing")
    if not isinstance(cell, str):
        inexact = isinstance(cell, float | np.floating) and (cell % 1 != 0 or abs(np.spacing(cell)) > 1)
        if inexact or isinstance(cell, bool | np.bool_):
            raise ValueError(f"expected a subject as text or an exact whole number, received {cell}")
    if (size := len(text.encode())) > limits.SUBJECT_BYTES_MAX:
        raise ValueError(f"expected a subject of at most {limits.SUBJECT_BYTES_MAX} bytes, received {size:,}")
    return text


def to_groups(cell: Any, separator: str | None) -> list[str]:
    if isinstance(cell, str) and re.fullmatch(r"\[(['\"].*)?\]", cell, re.S):  # As pandas writes a list.
        quoted = re.findall(r"'(?:[^'\\]|\\.)*'|\"(?:[^\"\\]|\\.)*\"", cell)
        cell = [ast.literal_eval(item) for item in quoted]
    elif isinstance(cell, str) and separator:
        cell = [name.strip() for name in cell.split(separator)]
    elif isinstance(cell, str) and separator is None and (mark := re.search("[;,|]", cell)):
        # Taken for one name, "banned;vip" would hide the subject from a search of either group.
        raise ValueError(
            f"expected one group, received text with {mark[0]!r}; "
            f"give --group-separator {mark[0]!r} if it is several, or --group-separator '' if it is one"
        )
    return [name for name in map(to_text, cell if isinstance(cell, list | np.ndarray) else [cell]) if name]
