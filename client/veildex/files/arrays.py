"""NumPy files and raw bytes, a slice at a time. Nothing is mapped: mapped pages count as memory."""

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
from veildex.files.documents import names_values, parallel, record_tables
from veildex.files.layout import PICKLE_ADVICE, Layout
from veildex.files.table import SUBJECT_NAME, Table, batch_rows, check_shape, is_named

_ITEM_BYTES_MAX = 16 * limits.DIMENSION_MAX


@dataclass(frozen=True)
class Stored:
    """An array that is still in its file. Slices are asked for in order."""

    shape: tuple[int, ...]  # with no axis of length 1
    dtype: np.dtype[Any]
    rows: Callable[[int, int], Any]
    columns: Callable[[int, int], Any]  # the rows of its transpose

    @classmethod
    def of(cls, shape: tuple[int, ...], dtype: np.dtype[Any], load: Callable[[], NDArray[Any]]) -> "Stored":
        whole = cache(lambda: np.atleast_1d(load().squeeze()))
        return cls(squeezed(shape), dtype, lambda a, b: whole()[a:b], lambda a, b: whole().T[a:b])

    @property
    def numeric(self) -> bool:
        return self.dtype.kind in "biuf"

    def transposed(self) -> "Stored":
        return Stored(self.shape[::-1], self.dtype, self.columns, self.rows)

    def as_matrix(self) -> "Stored":
        if len(self.shape) > 1:
            return self
        return replace(self, shape=(1, *self.shape), rows=lambda *_: self.rows(0, self.shape[0])[None])


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1) or (1,)


def check_loadable(file: str, size_bytes: int) -> None:
    limits.within(f"{file}: the bytes of an array that is loaded whole", size_bytes, 0, 2 << 30)


def stored_npy(file: str, stream: IO[bytes]) -> Stored:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    declared, fortran, dtype = read_header(stream)
    if dtype.hasobject:
        raise InputFileError(f"{file} {PICKLE_ADVICE}")
    limits.within(f"{file}: the bytes of an item", dtype.itemsize, 1, _ITEM_BYTES_MAX)
    shape = squeezed(declared[::-1] if fortran else declared)
    width = math.prod(shape[1:])

    def read(count: int) -> NDArray[Any]:
        check_loadable(file, count * dtype.itemsize)
        data = np.empty(count * dtype.itemsize, np.uint8)
        if stream.readinto(data) < data.size:  # type: ignore[attr-defined]
            raise InputFileError(f"{file} is cut short: its header declares the shape {declared}")
        return data.view(dtype)

    def rows(start: int, stop: int) -> NDArray[Any]:
        values = read((stop - start) * width).reshape(-1, *shape[1:])
        if stop == shape[0] and stream.read(1):
            raise InputFileError(f"{file} goes on after its first array; save one array to a file")
        return values

    whole = cache(lambda: rows(0, shape[0]))
    origin = stream.tell() if stream.seekable() and isinstance(stream, io.BufferedReader) else None

    def columns(start: int, stop: int) -> NDArray[Any]:
        if origin is None or len(shape) != 2:
            return whole().T[start:stop]
        parts = []
        for row in range(shape[0]):
            stream.seek(origin + (row * width + start) * dtype.itemsize)
            parts.append(read(stop - start))
        return np.array(parts).T

    stored = Stored(shape, dtype, rows, columns)
    return stored.transposed() if fortran else stored


def npy_tables(file: str, stream: IO[bytes], layout: Layout) -> Iterator[Table]:
    stored = stored_npy(file, stream)
    if not (fields := stored.dtype.names):
        yield from member_tables(file, {"": stored}, layout)
        return
    for start, stop in _slices(file, stored.shape[0], stored.dtype.itemsize // 16):
        records = stored.rows(start, stop)
        yield Table(file, fields, range(start + 1, stop + 1), [records[name] for name in fields])


def npz_tables(file: str, stream: IO[bytes], layout: Layout) -> Iterator[Table]:
    with zipfile.ZipFile(stream) as archive:
        names = archive.namelist()
        if any(name.endswith(".pkl") for name in names):
            raise InputFileError(f"{file} {PICKLE_ADVICE}")
        if not all(name.endswith(".npy") for name in names):
            raise InputFileError(f"{file} is a workbook or an archive; save it as CSV, or unpack it")
        members = {name.removesuffix(".npy"): stored_npy(file, archive.open(name)) for name in names}
        yield from member_tables(file, members, layout)


def member_tables(
    file: str, members: dict[str, Stored], layout: Layout, *, matlab: bool = False
) -> Iterator[Table]:
    """Named arrays: a matrix with columns beside it, or an embedding under each subject's name."""
    arrays = {name: each for name, each in members.items() if each.numeric and each.shape != (1,)}
    named = [name for name in members if names_values(name, layout)]
    vectors = all(len(each.shape) == 1 and not is_named(SUBJECT_NAME, name) for name, each in arrays.items())
    by_name = len(arrays) == len(members) > 1 and vectors and not named and "arr_0" not in members
    if by_name or layout.subjects_from == "keys":
        yield from record_tables(file, enumerate(_keyed_records(file, members), 1))
        return
    choices = named or [name for name, each in arrays.items() if len(each.shape) > 1] or list(arrays)
    choices = choices or list(members)
    if len(choices) != 1:
        raise InputFileError(
            f"{file}: expected one array of embeddings among {list(members)[:8]}; name it with "
            "--embedding-columns, or give --subjects-from keys if the arrays are named after subjects"
        )
    main = choices[0]
    matrix = _oriented(file, members, main, layout, matlab)
    if len(matrix.shape) > 2:
        raise InputFileError(f"{file}: expected an embedding in each row, received the shape {matrix.shape}")
    members = members | {main: matrix}
    names = parallel(file, {name: each.shape[0] for name, each in members.items()}, main)
    names = [name for name in names if name == main or len(members[name].shape) == 1]
    headings = ["" if name.startswith("arr_") and not named else name for name in names]
    for start, stop in _slices(file, matrix.shape[0], math.prod(matrix.shape[1:])):
        columns = [members[name].rows(start, stop) for name in names]
        yield Table(file, headings, range(start + 1, stop + 1), columns)


def _keyed_records(file: str, members: dict[str, Stored]) -> Iterator[dict[str, Any]]:
    for name, member in members.items():
        matrix = member.as_matrix()
        for start, stop in _slices(file, matrix.shape[0], math.prod(matrix.shape[1:])):
            yield from ({"key": name, "embedding": row} for row in matrix.rows(start, stop))


def _oriented(file: str, members: dict[str, Stored], main: str, layout: Layout, matlab: bool) -> Stored:
    matrix = members[main]
    if len(matrix.shape) == 1:
        return matrix.as_matrix() if matrix.numeric else matrix
    across = layout.embeddings_in == "columns"
    if matlab and not layout.embeddings_in:  # Both ways are usual there, so the labels' count decides.
        if matrix.shape[0] == matrix.shape[1]:
            raise InputFileError(f"{file}: {main!r} is square; give --embeddings-in rows or columns")
        counts = {each.shape[0] for name, each in members.items() if is_named(SUBJECT_NAME, name)}
        across = counts == {matrix.shape[1]}
    return matrix.transposed() if across else matrix


def _slices(file: str, rows: int, width: int) -> Iterator[tuple[int, int]]:
    check_shape(file, rows, width)
    step = batch_rows(width)
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


def raw_tables(file: str, stream: IO[bytes], bits: int) -> Iterator[Table]:
    width, done = (bits + 7) // 8, 0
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
