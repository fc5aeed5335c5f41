"""A roster's tables, in which any row may lack an embedding. `reader` makes batches of their parts."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from veildex.files.cells import NUMERIC, Kind, kind_of
from veildex.files.headings import is_called, means
from veildex.files.layout import Layout
from veildex.files.table import Table

VALUES_MIN = 16  # Fewer numbers in a row are details, such as a badge's and a desk's.


def _named_value_columns(table: Table, layout: Layout) -> list[int]:
    """The first and the last, if a heading or an option shows them."""
    if layout.embedding_columns:
        if not table.find_all([layout.embedding_columns[0].split(":")[0]], "--embedding-columns"):
            return []  # Its key has not appeared yet.
        named = [index for name in layout.embedding_columns for index in table.find_range(name)]
        return [named[0], named[-1]]
    families = defaultdict(list)
    for index, name in enumerate(table.names):
        if numbered := re.fullmatch(r"(.*?)\d+\W?", name):
            families[numbered[1]].append(index)
    columns = max(families.values(), key=len, default=[])
    if len(columns) < VALUES_MIN:
        columns = [index for index, name in enumerate(table.names) if means("embedding", name)]
    return columns[:1] + columns[1:][-1:]


def _is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return len(cell) < 8 and cell.strip() in ("", "[]")
    return not len(cell) if isinstance(cell, list | np.ndarray) else cell is None or cell != cell


def _has_values(table: Table, layout: Layout) -> list[bool]:
    """For each row. Where no heading shows the values, a row that lacks them is left to be refused."""
    if columns := _named_value_columns(table, layout):
        cells = (table.column(index) for index in columns)
        return [not all(map(_is_blank, ends)) for ends in zip(*cells, strict=True)]
    sample = table.sample()
    is_wide = sum(kind_of(cells[0], layout.templates) in NUMERIC for cells in sample) >= VALUES_MIN
    has_lists = is_wide or any(kind_of(cell, layout.templates) is Kind.VECTOR for c in sample for cell in c)
    return [has_lists] * len(table.rows)


def _without_absent_columns(table: Table, layout: Layout) -> Layout:
    """A file of embeddings may lie beside the one that has everybody's details, and lack all its columns."""

    def is_absent(name: str | None) -> bool:
        is_place = re.fullmatch(r"\d+|first|last", str(name))
        return not (name and (is_place or any(is_called(heading, name) for heading in table.names)))

    details = *layout.group_columns, *layout.attribute_columns, layout.expires_column
    if table.may_gain_columns or not all(map(is_absent, details)):
        return layout
    subject_column = None if is_absent(layout.subject_column) and any(details) else layout.subject_column
    return replace(
        layout, group_columns=(), attribute_columns=(), expires_column=None, subject_column=subject_column
    )


def parts(table: Table, layout: Layout) -> Iterator[tuple[Table, Layout]]:
    """The rows that have embeddings and those that have none, each with the layout to read them by."""
    if layout.labels:  # Its lines go by the order of the rows.
        yield table, layout
        return
    has_values = _has_values(table, layout)
    if all(has_values):
        yield table, _without_absent_columns(table, layout)
        return
    if any(has_values):
        yield table.take([row for row, has in enumerate(has_values) if has]), layout
        table = table.take([row for row, has in enumerate(has_values) if not has])
    yield table, replace(layout, details_only=True, embedding_columns=(), templates=None, template_bits=None)
