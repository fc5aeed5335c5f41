"""HDF5 and MATLAB's two formats, the later of which is HDF5, as named arrays."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from veildex.errors import InputFileError
from veildex.files.arrays import Stored, array_tables, check_loadable, squeezed
from veildex.files.headings import means
from veildex.files.layout import Layout
from veildex.files.sources import library
from veildex.files.table import Table, check_shape

_TEXT = np.dtype(object)


def v5_tables(file: str, stream: IO[bytes], layout: Layout) -> Iterator[Table]:
    matlab = library("scipy.io", file)
    for name, shape, kind in matlab.whosmat(stream):
        _check_kind(file, name, kind)
        check_shape(file, max(shape), math.prod(shape) // max(*shape, 1))
        check_loadable(file, 4 * math.prod(shape))
    variables = matlab.loadmat(stream, simplify_cells=True)
    members = dict(_v5_members({name: value for name, value in variables.items() if name[:2] != "__"}))
    yield from array_tables(file, members, layout, matlab=True)


def _v5_members(variables: dict[str, Any]) -> Iterator[tuple[str, Stored]]:
    """The fields of a struct count as variables."""
    for name, value in variables.items():
        if isinstance(value, dict):
            yield from _v5_members(value)
        elif isinstance(value, list) and value and isinstance(value[0], dict):  # An array of structs.
            yield from _v5_members({field: [item[field] for item in value] for field in value[0]})
        else:
            array = _cells(value) if isinstance(value, list) else np.asarray(value)
            if array.dtype.kind == "U":  # MATLAB pads the rows of a char matrix.
                array = np.strings.rstrip(array, " ")
            yield name, Stored.of(array.shape, array.dtype, array.view)


def _cells(items: list[Any]) -> NDArray[Any]:
    return np.fromiter(items, _TEXT, len(items))


def hdf5_tables(file: str, stream: IO[bytes], layout: Layout, *, matlab: bool = False) -> Iterator[Table]:
    with library("h5py", file).File(stream, "r") as root:
        arrays: dict[str, Stored] = {}

        def visit(path: str, node: Any) -> None:
            if "pandas_type" in node.attrs:
                raise InputFileError(f"{file} is a pandas store; use pandas.read_hdf, then to_parquet")
            if path.startswith("#") or not hasattr(node, "shape"):
                return
            *groups, name = path.split("/")
            array = _v73_member(file, path, node) if matlab else _hdf5_member(file, node)
            people = [group for group in groups if not (means("wrapper", group) or means("embedding", group))]
            if name in arrays or (people and not matlab):
                arrays[f"/{path}"] = replace(array, group=(people or [name])[0])
            else:
                arrays[name] = array

        root.visititems(visit)
        yield from array_tables(file, arrays, layout, matlab=matlab)


def _hdf5_member(file: str, data: Any) -> Stored:
    if data.external or data.is_virtual:
        raise InputFileError(f"{file}: {data.name!r} is kept in another file; save it again in one")
    shape = squeezed(data.shape)
    if data.shape[:1] != shape[:1]:  # A scalar, or one row.
        check_loadable(file, data.nbytes)
        return Stored.of(shape, data.dtype, lambda: np.asarray(data[()]))
    return Stored(
        shape,
        data.dtype,
        lambda part: data[part].reshape(-1, *shape[1:]),
        lambda part: data[..., part].reshape(shape[0], -1).T,
    )


def _v73_member(file: str, name: str, data: Any) -> Stored:
    """HDF5 holds every MATLAB array transposed, text as UTF-16 units and cells as references."""
    kind = np.asarray(data.attrs.get("MATLAB_class", "")).astype(str).item()
    _check_kind(file, name, "opaque" if "MATLAB_object_decode" in data.attrs else kind)
    plain = _hdf5_member(file, data)
    if kind != "char" and data.dtype != _TEXT and len(plain.shape) == data.ndim == 2:
        return plain.transposed()

    def load() -> NDArray[Any]:
        check_loadable(file, data.nbytes)
        if data.attrs.get("MATLAB_empty"):
            return _cells([None])
        if kind == "char":
            return _cells([row.astype("<u2").tobytes().decode("utf-16-le").rstrip(" ") for row in data[()].T])
        if data.dtype != _TEXT:
            return np.asarray(data[()]).T
        items = (_v73_member(file, name, data.file[reference]) for reference in data[()].flat)
        return _cells([each[0 : len(each)][0 if each.shape == (1,) else ...] for each in items])

    if kind == "char":
        return Stored.of(data.shape[1:], _TEXT, load)
    return Stored.of(data.shape[::-1], data.dtype, load)


def _check_kind(file: str, name: str, kind: str) -> None:
    if kind == "opaque":
        raise InputFileError(
            f"{file}: {name!r} is a MATLAB object, such as a string or a table, which only MATLAB reads; "
            "save cellstr(labels) and a numeric matrix in its place"
        )
