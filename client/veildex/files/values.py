"""Convert a table into a batch, with a row for each embedding."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from veildex.errors import InputFileError
from veildex.files import cells
from veildex.files.columns import Roles
from veildex.files.headings import OUTER
from veildex.files.layout import Batch, Layout, check_template_bits
from veildex.files.moments import to_moment
from veildex.files.table import Table, check_shape


def to_batch(table: Table, roles: Roles, layout: Layout) -> Batch:
    values, records = _matrix(table, roles.values, layout)
    check_shape(table.file, table.rows[-1], values.shape[1])

    def for_each_embedding(items: Any) -> Any:
        return items if records is None else [items[record] for record in records]

    places = Table(table.file, table.names, for_each_embedding(table.rows))  # Keeps no cells alive.
    _check_values(values, places, roles.values, layout)
    values, bits = _pack(values, places, layout) if layout.templates else (values, None)
    subjects = groups = attributes = expires_at = source = None
    if roles.subject is not None:
        read = cells.to_subject if layout.labels_required else cells.to_text
        subjects = for_each_embedding(table.convert(roles.subject, read))
        source = f"column {table.title(roles.subject)}"
    if layout.group_columns:
        groups = for_each_embedding(_groups(table, roles.groups, layout.group_separator))
    if layout.attribute_columns:
        attributes = for_each_embedding(_attributes(table, roles.attributes))
    if roles.expiry is not None:
        expires_at = for_each_embedding(table.convert(roles.expiry, to_moment))
    elif layout.expires_column:  # Its key has not appeared yet.
        expires_at = [None] * len(values)
    return Batch(
        values,
        subjects,
        groups,
        attributes,
        bits,
        where=places.where,
        subjects_source=source,
        expires_at=expires_at,
    )


def _matrix(table: Table, indices: Sequence[int], layout: Layout) -> tuple[NDArray[Any], list[int] | None]:
    """The embeddings and, if a record holds several, the index of each one's record."""
    if not indices:
        return np.empty((len(table.rows), 0)), None
    if len(indices) > 1:
        with suppress(ValueError):
            if (matrix := table.numbers(indices)).dtype.kind in "biuf" and matrix.ndim == 2:
                return matrix, None
        return np.array([table.convert(index, cells.to_number) for index in indices]).T, None
    column = table.column(indices[0])
    if isinstance(column, np.ndarray) and column.ndim == 2 and column.dtype.kind in "biuf":
        return column, None
    by_record = table.convert(indices[0], lambda cell: cells.to_vectors(cell, layout.templates))
    vectors = [vector for found in by_record for vector in found]
    records = [record for record, found in enumerate(by_record) for _ in found]
    for record, vector in zip(records, vectors, strict=True):
        if len(vector) != len(vectors[0]):
            raise InputFileError(
                f"{table.where(record, indices[0])}: expected {len(vectors[0])} values as in row "
                f"{table.rows[0]}, received {len(vector)}"
            )
    return np.array(vectors), records if len(records) > len(by_record) else None


def _check_values(values: NDArray[Any], places: Table, indices: Sequence[int], layout: Layout) -> None:
    if layout.templates == "bits":
        good, expected = (values == 0) | (values == 1), "0 or 1"
    elif layout.templates and values.dtype != np.uint8:  # Java's bytes are signed.
        good, expected = np.isin(values, np.arange(-128, 256)), "a byte"
    elif values.dtype.kind == "f":
        good, expected = np.isfinite(values), "a finite number"
    else:
        return
    if not good.all():
        row, position = np.argwhere(~good)[0]
        place = places.where(row, indices[position % len(indices)])
        place += f", value {position + 1}" if len(indices) == 1 else ""
        raise InputFileError(f"{place}: expected {expected}, received {values[row, position]}")


def _pack(values: NDArray[Any], places: Table, layout: Layout) -> tuple[NDArray[np.uint8], int]:
    if layout.templates == "bits":
        packed, held, padding = np.packbits(values != 0, axis=1), values.shape[1], 0
    else:
        packed = values if values.dtype == np.uint8 else values.astype(np.int16).astype(np.uint8)
        held, padding = 8 * values.shape[1], 7
        if layout.bit_order == "lsb":
            packed = np.packbits(np.unpackbits(packed, axis=1, bitorder="little"), axis=1)
    bits = layout.template_bits or held
    check_template_bits(f"{places.file}: the bits of a template", bits)
    if not 0 <= held - bits <= padding:
        raise InputFileError(f"{places.where(0)}: expected {bits} bits (--template-bits), received {held}")
    if (spare := np.flatnonzero(packed[:, -1] & ((1 << -bits % 8) - 1))).size:
        raise InputFileError(f"{places.where(spare[0])}: bits are set past bit {bits}; check --bit-order")
    return packed, bits


def _groups(table: Table, indices: Sequence[int], separator: str | None) -> list[list[str]]:
    columns = [table.convert(index, lambda cell: cells.to_groups(cell, separator)) for index in indices]
    return [list(dict.fromkeys(chain(*row))) for _, *row in zip(table.rows, *columns, strict=True)]


def _attributes(table: Table, indices: Sequence[int]) -> list[dict[str, str]]:
    names = [table.names[index].removeprefix(OUTER) or str(index + 1) for index in indices]
    rows = zip(table.rows, *(table.convert(index, cells.to_text) for index in indices), strict=True)
    return [{name: text for name, text in zip(names, row, strict=True) if text} for _, *row in rows]
