"""NumPy, HDF5 and MATLAB files as named arrays, read a slice at a time."""

import io
import math
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from pathlib import PurePosixPath
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
from numpy.typing import NDArray

from veildex import limits
from veildex.errors import InputFileError
from veildex.files.headings import is_field, means
from veildex.files.layout import Layout
from veildex.files.records import find_holders, names_values, only_holder, parallel_columns
from veildex.files.sources import PICKLE_ADVICE, Source
from veildex.files.table import Record, Table, batch_rows, check_shape, record_tables

_MATLAB_OBJECT = "is an object that only MATLAB reads; save cellstr(labels) and a numeric matrix in its place"


class Stored:
    """An array, which may still be in its file, with no axis of length 1. Slices are asked for in order."""

    def __init__(self, data: Any, *, transposed: bool = False) -> None:
        self.data, self.dtype, self.transposed = data, data.dtype, transposed
        axes = [axis for axis, length in enumerate(data.shape) if length != 1] or [0]
        self._axes = axes[::-1] if transposed else axes
        self.shape: tuple[int, ...] = tuple(data.shape[axis] for axis in self._axes)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Any:
        block = self.data[(*[slice(None)] * self._axes[0], rows)]
        return (block.T if self.transposed else block).reshape(-1, *self.shape[1:])


class _NpyStream:
    """An `.npy` array in C order. `numpy.load` would read all of one that is in an archive or a pipe."""

    def __init__(self, file: str, stream: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.file, self.stream, self.shape, self.dtype = file, stream, shape, dtype
        self._origin = stream.tell() if isinstance(stream, io.BufferedReader) and stream.seekable() else None

    def __getitem__(self, index: tuple[slice, ...]) -> NDArray[Any]:
        axis, rows = len(index) - 1, index[-1]
        if math.prod(self.shape[:axis]) == 1:
            shape = (rows.stop - rows.start, *self.shape[axis + 1 :])
            return self._read(shape, is_last=rows.stop == self.shape[axis])
        if self._origin is None or len(self.shape) != 2:
            return self._whole[index]
        pieces = []  # A memory map would be simpler, but its pages count as memory in use.
        for row in range(self.shape[0]):
            self.stream.seek(self._origin + (row * self.shape[1] + rows.start) * self.dtype.itemsize)
            pieces.append(self._read((rows.stop - rows.start,), is_last=False))
        return np.array(pieces)

    @cached_property
    def _whole(self) -> NDArray[Any]:
        return self._read(self.shape, is_last=True)

    def _read(self, shape: tuple[int, ...], is_last: bool) -> NDArray[Any]:
        data = np.empty(_loadable(self.file, math.prod(shape) * self.dtype.itemsize), np.uint8)
        if self.stream.readinto(data) < data.size:
            raise InputFileError(f"{self.file} is cut short: its header declares the shape {self.shape}")
        if is_last and self.stream.read(1):
            raise InputFileError(f"{self.file} goes on after its first array; save one array to a file")
        return data.view(self.dtype).reshape(shape)


def _loadable(file: str, size_bytes: int) -> int:
    limits.within(f"{file}: the bytes of an array that is loaded whole", size_bytes, 0, 2 << 30)
    return size_bytes


def _npy_array(file: str, stream: IO[bytes]) -> Stored:
    npy = np.lib.format
    version = npy.read_magic(stream)
    read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read_header(stream, max_header_size=1 << 20)  # Room for a field for each value.
    if dtype.hasobject:
        raise InputFileError(f"{file} {PICKLE_ADVICE}")
    if version == (3, 0) and dtype.names:  # It differs from version 2 only in having UTF-8 for Latin-1.
        dtype.names = tuple(name.encode("latin-1").decode() for name in dtype.names)
    limits.within(f"{file}: the bytes of an item", dtype.itemsize, 1, 16 * limits.DIMENSION_MAX)
    stored_shape = shape[::-1] if fortran else shape or (1,)
    return Stored(_NpyStream(file, stream, stored_shape, dtype), transposed=fortran)


def _npz_arrays(file: str, archive: ZipFile) -> Iterator[tuple[str, Stored]]:
    for name in archive.namelist():
        if not name.endswith(".npy"):
            advice = "is a zip archive or a document; unpack it, or save its table as CSV"
            raise InputFileError(f"{file} {PICKLE_ADVICE if name.endswith('.pkl') else advice}")
        yield name.removesuffix(".npy"), _npy_array(file, archive.open(name))


def _mat5_arrays(variables: Record, layout: Layout) -> Iterator[tuple[str, Stored]]:
    """The fields of a struct count as variables."""
    for name, value in variables.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):  # An array of structs.
            value = {field: [item[field] for item in value] for field in value[0]}
        if isinstance(value, dict):
            for field, array in _mat5_arrays(value, layout):  # A struct for each subject bears their name.
                yield name if layout.subjects_from == "keys" and names_values(field, layout) else field, array
        elif not name.startswith("__"):
            cells = np.fromiter(value, object) if isinstance(value, list) else np.atleast_1d(value)
            yield name, Stored(np.strings.rstrip(cells, " ") if cells.dtype.kind == "U" else cells)


def _hdf5_arrays(file: str, root: Any, layout: Layout, matlab: bool) -> Iterator[tuple[str, Stored]]:
    """Each array by its own name or, where there is a group for each subject, by its group's."""
    paths = list[str]()
    root.visit(paths.append)
    if any("pandas_type" in root[path].attrs for path in paths):
        raise InputFileError(f"{file} is a pandas store; use pandas.read_hdf, then to_parquet")
    arrays = [PurePosixPath(path) for path in paths if hasattr(root[path], "shape") and path[0] != "#"]
    groups = sorted({path.parent.name for path in arrays} - {""})
    named = [path for path in arrays if names_values(path.name, layout)]
    by_group = layout.subjects_from == "keys" and (len(groups) > 1 or bool(named))
    if len(groups) > 1 and len(named) != 1 and not by_group:
        raise InputFileError(f"{file} has the groups {groups[:8]}; for subjects, give --subjects-from keys")
    for path in arrays:
        yield (by_group and path.parent.name) or path.name, _hdf5_array(file, root[str(path)], matlab)


def _hdf5_array(file: str, data: Any, matlab: bool) -> Stored:
    """MATLAB v7.3 is HDF5 with every array transposed, text as UTF-16 units and cells as references."""
    if data.external or data.is_virtual:
        raise InputFileError(f"{file}: {data.name!r} is kept in another file; save it again in one")
    if "MATLAB_object_decode" in data.attrs:
        raise InputFileError(f"{file}: {data.name!r} {_MATLAB_OBJECT}")
    if data.attrs.get("MATLAB_empty"):
        return Stored(np.array([None]))
    is_text = data.attrs.get("MATLAB_class") in (b"char", "char")
    if not is_text and not (matlab and data.dtype == object):
        return Stored(data if data.shape else np.atleast_1d(data[()]), transposed=matlab)
    _loadable(file, data.nbytes)
    if is_text:
        rows = [row.astype("<u2").tobytes().decode("utf-16-le").rstrip(" ") for row in data[()].T]
        return Stored(np.array(rows))
    cells = (_hdf5_array(file, data.file[reference], matlab=True) for reference in data[()].flat)
    contents = (cell[0 : len(cell)][0 if cell.shape == (1,) else ...] for cell in cells)
    return Stored(np.fromiter(contents, object))


def array_tables(source: Source, layout: Layout) -> Iterator[Table]:
    file, stream, matlab = source.file, source.stream, source.format.startswith("mat")
    if source.format == "npy":
        yield from _tables(file, [("", _npy_array(file, stream))], layout, matlab)
    elif source.format == "zip":
        yield from _tables(file, list(_npz_arrays(file, ZipFile(stream))), layout, matlab)
    elif source.format == "mat5":
        for name, shape, kind in import_module("scipy.io").whosmat(stream):
            if kind == "opaque":
                raise InputFileError(f"{file}: {name!r} {_MATLAB_OBJECT}")
            _loadable(file, 4 * math.prod(shape))
        variables = import_module("scipy.io").loadmat(stream, simplify_cells=True)
        yield from _tables(file, list(_mat5_arrays(variables, layout)), layout, matlab)
    else:
        with import_module("h5py").File(stream) as root:
            yield from _tables(file, list(_hdf5_arrays(file, root, layout, matlab)), layout, matlab)


def _tables(file: str, named: list[tuple[str, Stored]], layout: Layout, matlab: bool) -> Iterator[Table]:
    """A matrix with columns beside it, or embeddings under each subject's name."""
    arrays = dict(named)
    holders = find_holders(arrays, layout) or list(arrays)
    # Matrices alone could as well be `train` and `test`.
    has_vectors = 1 < len(holders) == len(named) and any(len(each.shape) == 1 for each in arrays.values())
    if layout.subjects_from == "keys" or (has_vectors and not any(map(is_field, arrays))):
        matrices = ((key, _as_rows(array)) for key, array in named)
        blocks = ((key, matrix[rows]) for key, matrix in matrices for rows in _slices(file, matrix))
        records = ({"key": key, "embedding": row} for key, block in blocks for row in block)
        yield from record_tables(file, enumerate(records, 1))
        return
    if len(arrays) < len(named):
        raise InputFileError(f"{file} has two arrays of one name; for subjects, give --subjects-from keys")
    subjects = [name for name in arrays if means("subject", name)]
    main = only_holder(file, subjects[:1] if subjects and layout.details_only else holders)
    matrix = arrays[main] if layout.details_only else _oriented(file, arrays, main, layout, matlab)
    beside = {name: array for name, array in arrays.items() if len(array.shape) == 1}
    columns = parallel_columns(file, beside | {main: matrix}, main, len(matrix), layout)
    for rows in _slices(file, matrix):
        cells = {name: column[rows] for name, column in columns.items()}
        if fields := matrix.dtype.names:
            block = cells.pop(main)
            cells |= {field: block[field] for field in fields}
        names = ["" if name.startswith("arr_") and not layout.embedding_columns else name for name in cells]
        yield Table(file, names, range(rows.start + 1, rows.stop + 1), list(cells.values()))


def _oriented(file: str, arrays: dict[str, Stored], main: str, layout: Layout, matlab: bool) -> Any:
    matrix, is_across = arrays[main], layout.embeddings_in == "columns"
    if len(matrix.shape) > (3 if names_values(main, layout) else 2):
        raise InputFileError(f"{file}: expected an embedding in each row, received the shape {matrix.shape}")
    if matlab and not layout.embeddings_in and len(matrix.shape) == 2:  # Both ways are usual there.
        if matrix.shape[0] == matrix.shape[1]:
            raise InputFileError(f"{file}: {main!r} is square; give --embeddings-in rows or columns")
        is_across = {len(arrays[name]) for name in arrays if means("subject", name)} == {matrix.shape[1]}
    return _as_rows(Stored(matrix.data, transposed=matrix.transposed != is_across))


def _as_rows(array: Stored) -> Any:
    is_one_embedding = len(array.shape) == 1 and array.dtype.kind in "biuf"
    return array[0 : len(array)][None] if is_one_embedding else array


def _slices(file: str, matrix: Any) -> Iterator[slice]:
    width = math.prod(matrix.shape[1:])
    check_shape(file, len(matrix), width)
    step = batch_rows(max(width, matrix.dtype.itemsize // 8))
    return (slice(start, min(start + step, len(matrix))) for start in range(0, len(matrix), step))


def raw_tables(file: str, stream: IO[bytes], layout: Layout) -> Iterator[Table]:
    width, done = ((layout.template_bits or 0) + 7) // 8, 0
    while data := stream.read(width * batch_rows(width)):
        first, done = done + 1, done + len(data) // width
        if spare := len(data) % width:
            raise InputFileError(
                f"{file}, row {done + 1}: expected {width} bytes, received {spare}; check --template-bits"
            )
        yield Table(file, [""], range(first, done + 1), [np.frombuffer(data, np.uint8).reshape(-1, width)])
