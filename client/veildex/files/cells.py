"""What one cell holds, and its conversion. A cell that will not convert raises `ValueError`."""

import ast
import re
import struct
from contextlib import suppress
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from veildex import limits

# A column is of the highest kind among its cells, so that a bad value is reported, not passed over.
Kind = IntEnum("Kind", ["EMPTY", "WHOLE", "OTHER", "TEXT", "FRACTION", "VECTOR"])
NUMERIC = (Kind.WHOLE, Kind.FRACTION)
BRACKETED = re.compile(r"(\w+\()?\s*[\[({]")  # also array([...]) and tensor([...])
_NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.I | re.A)
_TEMPLATE_TEXT = {"hex": r"(?i)(0x|\\x)?([0-9a-f]{2} ?){4,}[0-9a-f]?", "bits": r"[01]{32,}"}
_NOT_NUMBERS = {
    r"\s*\.\.\.\s*": "the list was cut short with '...' when printed; save array.tolist() in its place",
    r"(?s)\[?\{['\"].*": "this is a printed dict, such as DeepFace's result; save only its 'embedding'",
    r"[A-Za-z0-9+/]{40,}=*": "the cell holds base64 or hexadecimal text; give --templates hex for templates, "
    "or save the numbers, as from numpy.frombuffer(base64.b64decode(cell), the model's dtype).tolist()",
}


def kind_of(cell: Any, templates: str | None = None) -> Kind:
    if isinstance(cell, float | np.floating):
        return Kind.EMPTY if cell != cell else Kind.WHOLE if cell.is_integer() else Kind.FRACTION
    if isinstance(cell, int | np.integer | np.bool_):
        return Kind.WHOLE
    if isinstance(cell, list | np.ndarray) and len(cell):
        return Kind.OTHER if kind_of(cell[0], templates) in (Kind.TEXT, Kind.OTHER) else Kind.VECTOR
    if isinstance(cell, list | dict | np.ndarray):
        return Kind.OTHER
    if isinstance(cell, bytes):
        return Kind.VECTOR if templates == "packed" else kind_of(cell.decode("latin-1"), templates)
    if cell is None or not (text := str(cell).strip()):
        return Kind.EMPTY
    if templates in _TEMPLATE_TEXT and re.fullmatch(_TEMPLATE_TEXT[templates], text):
        return Kind.VECTOR
    if (value := number_in(text)) is not None:  # 007 is an id, and Nan a name.
        return Kind.TEXT if text == "Nan" or (text.isdecimal() and text[0] == "0" != text) else kind_of(value)
    # With no brackets, it takes more to tell a list from text that starts with a number.
    items = lists_in(text)[0]
    items_min, judged = (2, items[:1]) if BRACKETED.match(text) else (4, items[:1] + items[-1:])
    return Kind.VECTOR if len(items) >= items_min and None not in map(number_in, judged) else Kind.TEXT


def number_in(text: str) -> float | None:
    text = text.strip().replace(",", ".").replace("\N{MINUS SIGN}", "-")
    return float(text) if _NUMBER.fullmatch(text) else None


def lists_in(text: str) -> list[list[str]]:
    """The items of each list, as JSON, Python, NumPy, PyTorch or PostgreSQL prints one or several."""
    lists = [text]
    if BRACKETED.match(text) and not re.match(r"\[?\{['\"]", text):
        text = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", text)
        opening, closing = "[]" if "[" in text else "{}" if "{" in text else "()"
        if text.rfind(closing) > text.rfind(opening):  # Else the last list is cut short.
            lists = [part.partition(closing)[0] for part in text.split(opening) if closing in part]
    return [each.split(_list_separator(each)) for each in lists]


def _list_separator(text: str) -> str | None:
    has_decimal_commas = "." not in text and len(text.split()) > 1 and not re.search(r",\s|\s,", text)
    return ";" if ";" in text else "," if "," in text and not has_decimal_commas else None


def describe(cell: Any) -> str:
    if cell is None or isinstance(cell, str):  # Long text could be an embedding, which no message quotes.
        return "nothing" if not cell else repr(cell) if len(cell) <= 24 else f"{len(cell):,} characters"
    return f"a value of type {type(cell).__name__}"


def to_number(cell: Any) -> float:
    value = number_in(cell) if isinstance(cell, str) else cell
    if isinstance(value, int | float | np.integer | np.floating):
        return float(value)
    advice = (message for pattern, message in _NOT_NUMBERS.items() if re.fullmatch(pattern, str(cell)))
    raise ValueError(next(advice, f"expected a number, received {describe(cell)}"))


def to_vectors(cell: Any, templates: str | None) -> list[NDArray[Any]]:
    """The embeddings or templates in a cell."""
    if isinstance(cell, bytes) and templates == "packed":
        return [np.frombuffer(cell, np.uint8)]
    if isinstance(cell, str | bytes) and (text := to_text(cell)):
        if templates == "hex":
            with suppress(ValueError):
                return [np.frombuffer(bytes.fromhex(re.sub(r"^[0\\][xX]", "", text)), np.uint8)]
            raise ValueError("expected hexadecimal digits, two for each byte")
        if templates == "bits" and not text.strip("01"):
            return [np.frombuffer(text.encode(), np.uint8) - ord("0")]
        cell = lists_in(text)
    if not isinstance(cell, list | np.ndarray) or not len(cell):
        raise ValueError(f"expected a list of numbers, received {describe(cell)}")
    if isinstance(cell[0], list | np.ndarray):
        return [vector for item in cell for vector in to_vectors(item, templates)]
    with suppress(ValueError, TypeError, struct.error):
        if isinstance(cell, list) and isinstance(cell[0], float):  # A third of the time that NumPy takes.
            return [np.frombuffer(struct.pack(f"{len(cell)}d", *cell))]
        if (vector := np.asarray(cell, float if isinstance(cell[0], str) else None)).dtype.kind in "biuf":
            return [vector]
    return [np.array([to_number(item) for item in cell])]


def to_text(cell: Any) -> str:
    if isinstance(cell, str):
        return str(cell) if cell.strip() else ""
    if isinstance(cell, list | dict | np.ndarray):
        raise ValueError(f"expected text, received {describe(cell)}")
    if isinstance(cell, float | np.floating) and cell.is_integer():  # MATLAB and pandas keep ids so.
        return str(int(cell))
    return "" if cell is None or cell != cell else cell.decode() if isinstance(cell, bytes) else str(cell)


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
        cell = list(map(ast.literal_eval, re.findall(r"'(?:[^'\\]|\\.)*'|\"(?:[^\"\\]|\\.)*\"", cell)))
    elif isinstance(cell, str) and separator:
        cell = [name.strip() for name in cell.split(separator)]
    elif isinstance(cell, str) and separator is None and (mark := re.search("[;,|]", cell)):
        # Taken for one name, "banned;vip" would hide the subject from a search of either group.
        raise ValueError(f"give --group-separator {mark[0]!r} if this is several groups, or '' if it is one")
    return [name for name in map(to_text, cell if isinstance(cell, list | np.ndarray) else [cell]) if name]
