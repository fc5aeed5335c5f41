"""Convert a table's cells into a batch, and name the first cell that will not convert."""

import ast
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from veildex import limits
from veildex.errors import InputFileError
from veildex.files.columns import Roles
from veildex.files.layout import Batch, Layout, check_template_bits
from veildex.files.table import Table, check_shape, is_empty, number, split_list

T = TypeVar("T")


def to_batch(table: Table, roles: Roles, layout: Layout) -> Batch:
    values, bits = _matrix(table, roles.values, layout), None
    check_shape(table.file, 0, values.shape[1])

    def require(good: NDArray[np.bool_], expected: str) -> None:
        if not good.all():
            row, at = np.argwhere(~good)[0]
            place = table.where(row, roles.values[at % len(roles.values)])
            place += f", value {at + 1}" if len(roles.values) == 1 else ""
            raise InputFileError(f"{place}: expected {expected}, received {values[row, at]}")

    if layout.templates:
        values, bits = _pack(values, table, layout, require)
    else:
        require(np.isfinite(values), "a finite number")

    subjects = groups = attributes = None
    if roles.subject is not None:
        subjects = convert(table, roles.subject, subject_of if layout.labels_required else _text)
    if roles.groups:
        lists = [convert(table, i, lambda cell: _groups(cell, layout.group_separator)) for i in roles.groups]
        groups = [
            list(dict.fromkeys(name for cell in row for name in cell)) for row in zip(*lists, strict=True)
        ]
    if roles.attributes:
        names = [table.names[index] or str(index + 1) for index in roles.attributes]
        rows = zip(*(convert(table, index, _text) for index in roles.attributes), strict=True)
        attributes = [{name: text for name, text in zip(names, row, strict=True) if text} for row in rows]
    where = Table(table.file, (), table.rows).where  # Keeps no cells alive.
    return Batch(values, subjects, groups, attributes, bits, where=where)


def convert(table: Table, index: int, read: Callable[[Any], T]) -> list[T]:
    cells, done = table.column(index), list[T]()
    try:
        for cell in cells.tolist() if getattr(cells, "dtype", np.dtype(int)).kind in "US" else cells:
            done.append(read(cell))
    except (ValueError, OverflowError) as error:
        raise InputFileError(f"{table.where(len(done), index)}: {error}") from None
    return done


def _matrix(table: Table, indices: Sequence[int], layout: Layout) -> NDArray[Any]:
    if len(indices) > 1:
        with suppress(ValueError):
            if (quick := table.numbers(indices)).dtype.kind in "biuf" and quick.ndim == 2:
                return quick
        return np.array([convert(table, index, _number) for index in indices]).T
    cells = table.column(indices[0])
    if isinstance(cells, np.ndarray) and cells.ndim == 2 and cells.dtype.kind in "biuf":
        return cells
    vectors = convert(table, indices[0], lambda cell: _vector(cell, layout))
    for row, vector in enumerate(vectors):
        if len(vector) != len(vectors[0]):
            raise InputFileError(
                f"{table.where(row, indices[0])}: expected {len(vectors[0])} values as in row "
                f"{table.rows[0]}, received {len(vector)}"
            )
    return np.array(vectors)


def _describe(cell: Any) -> str:
    if is_empty(cell):
        return "nothing"
    if isinstance(cell, str):  # Long text could be an embedding, which no message quotes.
        return repr(cell) if len(cell) <= 24 else f"{len(cell):,} characters of text"
    return f"a value of type {type(cell).__name__}"


def _number(cell: Any) -> float:
    value = number(cell) if isinstance(cell, str) else cell
    if isinstance(value, int | float | np.integer | np.floating):
        return float(value)
    if isinstance(cell, str) and cell.strip() == "...":
        raise ValueError("the list was cut short with '...' when printed; save array.tolist() in its place")
    raise ValueError(f"expected a number, received {_describe(cell)}")


def _vector(cell: Any, layout: Layout) -> NDArray[Any]:
    if isinstance(cell, bytes):
        if layout.templates == "packed":
            return np.frombuffer(cell, np.uint8)
        cell = cell.decode("latin-1")
    if isinstance(cell, str) and cell.strip():
        if layout.templates == "hex":
            try:
                return np.frombuffer(bytes.fromhex(re.sub(r"^[0\\][xX]", "", cell)), np.uint8)
            except ValueError:
                raise ValueError("expected hexadecimal digits, two for each byte") from None
        if layout.templates == "bits" and not cell.strip("01"):
            return np.frombuffer(cell.encode(), np.uint8) - ord("0")
        cell = split_list(cell)
        with suppress(ValueError):
            cell = np.array(cell, float)
    if not isinstance(cell, list | np.ndarray) or not len(cell):
        raise ValueError(f"expected a list of numbers, received {_describe(cell)}")
    if len(cell) == 1 and isinstance(cell[0], list | np.ndarray):
        return _vector(cell[0], layout)
    with suppress(ValueError):
        if (quick := np.asarray(cell)).ndim == 1 and quick.dtype.kind in "biuf":
            return quick
    return np.array([_number(item) for item in cell])


def _pack(
    values: NDArray[Any], table: Table, layout: Layout, require: Callable[[NDArray[np.bool_], str], None]
) -> tuple[NDArray[np.uint8], int]:
    if layout.templates == "bits":
        require((values == 0) | (values == 1), "0 or 1")
        packed, held, padding = np.packbits(values != 0, axis=1), values.shape[1], 0
    else:
        if values.dtype != np.uint8:  # Java's bytes are signed.
            require(np.isin(values, np.arange(-128, 256)), "a byte")
            values = values.astype(np.int16).astype(np.uint8)
        packed, held, padding = values, 8 * values.shape[1], 7
        if layout.bit_order == "lsb":
            packed = np.packbits(np.unpackbits(packed, axis=1, bitorder="little"), axis=1)
    bits = layout.template_bits or held
    check_template_bits(f"{table.file}: the bits of a template", bits)
    if not 0 <= held - bits <= padding:
        raise InputFileError(f"{table.where(0)}: expected {bits} bits (--template-bits), received {held}")
    if (spare := np.flatnonzero(packed[:, -1] & ((1 << -bits % 8) - 1))).size:
        raise InputFileError(f"{table.where(spare[0])}: bits are set past bit {bits}; check --bit-order")
    return packed, bits


def _text(cell: Any) -> str:
    if is_empty(cell):
        return ""
    if isinstance(cell, float | np.floating) and cell.is_integer():  # MATLAB and pandas keep ids so.
        return str(int(cell))
    if isinstance(cell, list | dict | np.ndarray):
        raise ValueError(f"expected text, received {_describe(cell)}")
    return cell.decode() if isinstance(cell, bytes) else str(cell)


def subject_of(cell: Any) -> str:
    if not (text := _text(cell)):
        raise ValueError("expected a subject, received nothing")
    if not isinstance(cell, str):
        exact = not isinstance(cell, float | np.floating) or (
            cell.is_integer() and abs(np.spacing(cell)) <= 1
        )
        if not exact or isinstance(cell, bool | np.bool_):
            raise ValueError(f"expected a subject as text or an exact whole number, received {cell}")
    if (size := len(text.encode())) > limits.SUBJECT_BYTES_MAX:
        raise ValueError(f"expected a subject of at most {limits.SUBJECT_BYTES_MAX} bytes, received {size:,}")
    return text


def _groups(cell: Any, separator: str | None) -> list[str]:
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
    return [name for name in map(_text, cell if isinstance(cell, list | np.ndarray) else [cell]) if name]
