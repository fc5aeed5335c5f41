"""NumPy files, raw bytes and any named arrays, a slice at a time. Mapped pages would count as memory."""

from __future__ import annotations  # Else the nested functions evaluate theirs again for each file.

import io
import math
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from veildex import limits
from veildex.errors import InputFileError
from veildex.files.headings import is_detail, means, names_values, refuse_if_a_name
from veildex.files.layout import Layout
from veildex.files.sources import PICKLE_ADVICE
from veildex.files.table import Table, batch_rows, check_shape, parallel_columns, record_tables

_ITEM_BYTES_MAX = 16 * limits.DIMENSION_MAX
_HEADER_BYTES_MAX = 1 << 20  # room for a named field for each value


@dataclass(frozen=True)
class Stored:
    """An array that is still in its file. Slices are asked for in order."""

    shape: tuple[int, ...]  # with no axis of length 1
    dtype: np.dtype[Any]
    rows: Callable[[slice], Any]
    columns: Callable[[slice], Any]  # the rows of its transpose
    group: str = ""  # in HDF5, where it may be named after the subject

    @classmethod
    def of(cls, shape: tuple[int, ...], dtype: np.dtype[Any], load: Callable[[], NDArray[Any]]) -> Stored:
        whole = cache(lambda: np.atleast_1d(load().squeeze()))
        return cls(squeezed(shape), dtype, lambda part: whole()[part], lambda part: whole().T[part])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, part: slice) -> Any:
        return self.rows(part)

    def transposed(self) -> Stored:
        return Stored(self.shape[::-1], self.dtype, self.columns, self.rows)

    def as_matrix(self) -> Stored:
        if len(self.shape) > 1 or self.dtype.kind not in "biuf":
            return self
        return replace(self, shape=(1, *self.shape), rows=lambda _: self[0 : len(self)][None])


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1) or (1,)


def check_loadable(file: str, size_bytes: int) -> None:
    limits.within(f"{file}: the bytes of an array that is loaded whole", size_bytes, 0, 2 << 30)


def _stored_npy(file: str, stream: IO[bytes]) -> Stored:
    npy = np.lib.format
    version = npy.read_magic(stream)
    read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    declared, fortran, dtype = read_header(stream, max_header_size=_HEADER_BYTES_MAX)
    if dtype.hasobject:
        raise InputFileError(f"{file} {PICKLE_ADVICE}")
    if version == (3, 0) and dtype.names:  # It differs from version 2 only in having UTF-8 for Latin-1.
        dtype.names = tuple(name.encode("latin-1").decode() for name in dtype.names)
    limits.within(f"{file}: the bytes of an item", dtype.itemsize, 1, _ITEM_BYTES_MAX)
    shape = squeezed(declared[::-1] if fortran else declared)
    width = math.prod(shape[1:])

    def read(count: int) -> NDArray[Any]:
        check_loadable(file, count * dtype.itemsize)
        data = np.empty(count * dtype.itemsize, np.uint8)
        if stream.readinto(data) < data.size:  # type: ignore[attr-defined]
            raise InputFileError(f"{file} is cut short: its header declares the shape {declared}")
        return data.view(dtype)

    def rows(part: slice) -> NDArray[Any]:
        values = read((part.stop - part.start) * width).reshape(-1, *shape[1:])
        if part.stop == shape[0] and stream.read(1):
            raise InputFileError(f"{file} goes on after its first array; save one array to a file")
        return values

    whole = cache(lambda: rows(slice(0, shape[0])))
    origin = stream.tell() if stream.seekable() and isinstance(stream, io.BufferedReader) else None

    def columns(part: slice) -> NDArray[Any]:
        if origin is None or len(shape) != 2:
            return whole().T[part]
        pieces = []
        for row in range(shape[0]):
            stream.seek(origin + (row * width + part.start) * dtype.itemsize)
            pieces.append(read(part.stop - part.start))
        return np.array(pieces).T

    stored = Stored(shape, dtype, rows, columns)
    return stored.transposed() if fortran else stored


def npy_tables(file: str, stream: IO[bytes], layout: Layout) -> Iterator[Table]:
    stored = _stored_npy(file, stream)
    if not (fields := stored.dtype.names):
        yield from array_tables(file, {"": stored}, layout)
        return
    for part in _slices(file, len(stored), stored.dtype.itemsize // 16):
        records = stored[part]
        yield Table(file, fields, range(part.start + 1, part.stop + 1), [records[name] for name in fields])


def npz_tables(file: str, archive: zipfile.ZipFile, layout: Layout) -> Iterator[Table]:
    names = archive.namelist()
    if any(name.endswith(".pkl") for name in names):
        raise InputFileError(f"{file} {PICKLE_ADVICE}")
    if not all(name.endswith(".npy") for name in names):
        raise InputFileError(f"{file} is a zip archive or a document; unpack it, or save its table as CSV")
    arrays = {name.removesuffix(".npy"): _stored_npy(file, archive.open(name)) for name in names}
    return array_tables(file, arrays, layout)


def array_tables(
    file: str, arrays: dict[str, Stored], layout: Layout, *, matlab: bool = False
) -> Iterator[Table]:
    """A matrix with columns beside it, or embeddings under each subject's name."""
    if layout.subjects_from == "keys" or _are_named_after_subjects(arrays, layout):
        yield from record_tables(file, enumerate(_keyed_records(file, arrays), 1))
        return
    main = _main_array(file, arrays, layout)
    matrix = arrays[main] if layout.details_only else _oriented(file, arrays, main, layout, matlab)
    if len(matrix.shape) > (3 if names_values(main, layout.embedding_columns) else 2):
        raise InputFileError(f"{file}: expected an embedding in each row, received the shape {matrix.shape}")
    check_shape(file, len(matrix), matrix.shape[-1] if len(matrix.shape) > 1 else 0)
    beside = {name: array for name, array in arrays.items() if len(array.shape) == 1}
    columns = parallel_columns(file, beside | {main: matrix}, main, layout)
    names = ["" if name.startswith("arr_") and not layout.embedding_columns else name for name in columns]
    for part in _slices(file, len(matrix), math.prod(matrix.shape[1:])):
        yield Table(
            file, names, range(part.start + 1, part.stop + 1), [each[part] for each in columns.values()]
        )


def _are_named_after_subjects(arrays: dict[str, Stored], layout: Layout) -> bool:
    """Matrices alone could as well be `train` and `test`."""
    for name, array in arrays.items():
        is_field = names_values(name, layout.embedding_columns) or name in ("arr_0", "X", "mean")
        if is_field or means("subject", name, whole=True) or array.group or array.dtype.kind not in "biuf":
            return False
    vectors = [array for array in arrays.values() if len(array.shape) == 1]
    is_uniform = len({(array.shape[-1], array.dtype.kind) for array in arrays.values()}) == 1
    return len(arrays) > 1 and bool(vectors) and (is_uniform or len(vectors) == len(arrays))


def _main_array(file: str, arrays: dict[str, Stored], layout: Layout) -> str:
    if layout.details_only:
        return max(arrays, key=lambda name: (means("subject", name), len(arrays[name])))
    choices = [name for name in arrays if names_values(name, layout.embedding_columns)]
    if not choices:
        numeric = {
            name: each for name, each in arrays.items() if each.dtype.kind in "biuf" and each.shape != (1,)
        }
        matrices = [name for name in numeric if len(numeric[name].shape) > 1 and not means("geometry", name)]
        # An array as wide as the matrix may be one more person's, which must not be dropped.
        row_types = {(numeric[name].shape[-1], numeric[name].dtype) for name in matrices}
        alike = [name for name, each in numeric.items() if (each.shape[-1], each.dtype) in row_types]
        choices = [name for name in alike if len(numeric[name].shape) > 1 or not is_detail(name)]
        choices = choices or list(numeric) or list(arrays)
    if len(choices) != 1:
        raise InputFileError(
            f"{file}: expected one array of embeddings among {list(arrays)[:8]}; name it with "
            "--embedding-columns, or give --subjects-from keys if the arrays are named after subjects"
        )
    [main] = choices
    if main.istitle() and len(arrays[main].shape) == 1 and not layout.embedding_columns:
        refuse_if_a_name(file, main, (name for name in arrays if arrays[name].shape == arrays[main].shape))
    return main


def _keyed_records(file: str, arrays: dict[str, Stored]) -> Iterator[dict[str, Any]]:
    for name, array in arrays.items():
        matrix = array.as_matrix()
        for part in _slices(file, len(matrix), math.prod(matrix.shape[1:])):
            yield from ({"key": array.group or name, "embedding": row} for row in matrix[part])


def _oriented(file: str, arrays: dict[str, Stored], main: str, layout: Layout, matlab: bool) -> Stored:
    matrix = arrays[main]
    if len(matrix.shape) == 1:
        return matrix.as_matrix()
    across = layout.embeddings_in == "columns"
    if matlab and not layout.embeddings_in:  # Both ways are usual there, so the labels' count decides.
        if matrix.shape[0] == matrix.shape[1]:
            raise InputFileError(f"{file}: {main!r} is square; give --embeddings-in rows or columns")
        across = {len(each) for name, each in arrays.items() if means("subject", name)} == {matrix.shape[1]}
    return matrix.transposed() if across else matrix


def _slices(file: str, rows: int, width: int) -> Iterator[slice]:
    check_shape(file, rows, width)
    step = batch_rows(width)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def raw_tables(file: str, stream: IO[bytes], layout: Layout) -> Iterator[Table]:
    width, done = ((layout.template_bits or 0) + 7) // 8, 0
    while data := stream.read(width * batch_rows(width)):
        count, spare = divmod(len(data), width)
        if spare:
            raise InputFileError(
                f"{file}, row {done + count + 1}: expected {width} bytes, received {spare}; "
                "check --template-bits"
            )
        rows = np.frombuffer(data, np.uint8).reshape(count, width)
        yield Table(file, [""], range(done + 1, done + count + 1), [rows])
        done += count
