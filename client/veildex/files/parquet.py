"""Parquet, in bounded memory whatever the size of its row groups."""

from collections import deque
from collections.abc import Iterator
from importlib import import_module
from itertools import islice
from typing import IO, Any

import numpy as np

from veildex.files.table import Table, batch_rows, check_shape, chunks

_OPEN_COLUMNS_MAX = 32  # Arrow holds about 3 MiB of pages and dictionary for each.
_WINDOW_BYTES = 256 << 20


def _from_arrow(column: Any) -> Any:
    """Arrow's own conversion turns whole numbers with gaps into floats, and lists into an array each."""
    kind = str(column.type)
    if column.null_count == 0:
        if kind.startswith(("float", "double", "halffloat", "int", "uint")):
            return column.to_numpy()
        if kind.startswith(("list", "large_list", "fixed_size_list")):
            lengths = column.value_lengths().to_numpy()
            items = _from_arrow(column.flatten()) if lengths[0] and np.ptp(lengths) == 0 else None
            if isinstance(items, np.ndarray):
                return items.reshape(len(column), -1, *items.shape[1:])
    if kind.startswith(("timestamp[ns", "time64[ns", "duration[ns")):  # Python's types hold no nanoseconds.
        return column.cast("string").to_pylist()
    return column.to_pylist()


def parquet_tables(file: str, stream: IO[bytes]) -> Iterator[Table]:
    # Without these two options a whole row group is read at once, and that may be the whole file.
    parquet = import_module("pyarrow.parquet").ParquetFile(stream, pre_buffer=False, buffer_size=1 << 16)
    metadata, widths = parquet.metadata, [1]
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        widths += [group.column(i).num_values // max(group.num_rows, 1) for i in range(group.num_columns)]
    check_shape(file, metadata.num_rows, max(widths))
    # Each column costs a call for each batch, so many columns do not make the batches much smaller.
    rows = batch_rows(max(*widths, metadata.num_columns // 4))
    if metadata.num_columns <= _OPEN_COLUMNS_MAX:
        parts = (batch.columns for batch in parquet.iter_batches(rows, use_threads=False))
    else:
        parts = (part for group in range(metadata.num_row_groups) for part in _windows(parquet, group, rows))
    arrow, all_names, done = import_module("pyarrow"), parquet.schema_arrow.names, 0
    for columns in parts:
        names, first, done = all_names, done + 1, done + len(columns[0])
        while any(isinstance(column, arrow.StructArray) for column in columns):  # Nested as in JSON.
            flat = arrow.table(columns, names).flatten()
            names, columns = flat.column_names, [column.combine_chunks() for column in flat.columns]
        yield Table(file, names, range(first, done + 1), columns, decode=_from_arrow)
    parquet = parts = columns = None  # type: ignore[assignment]
    arrow.default_memory_pool().release_unused()


def _windows(parquet: Any, group: int, rows: int) -> Iterator[list[Any]]:
    """Read a wide row group a few columns at a time, into a window of rows.

    Arrow cannot seek within a row group, so each window decodes again the rows before it.
    """
    metadata, schema = parquet.metadata.row_group(group), parquet.schema_arrow
    unencoded_bytes = sum(8 if kind in ("double", "int64") else 4 for kind in map(str, schema.types))
    row_bytes = max(unencoded_bytes, metadata.total_byte_size // max(metadata.num_rows, 1))
    step = max(1, _WINDOW_BYTES // (row_bytes * rows))
    for start in range(0, -(-metadata.num_rows // rows), step):
        window = [
            deque(islice(parquet.iter_batches(rows, [group], names, use_threads=False), start, start + step))
            for names in chunks(schema.names, _OPEN_COLUMNS_MAX)
        ]
        while window[0]:
            yield [column for batches in window for column in batches.popleft().columns]
