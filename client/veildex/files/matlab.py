"""MATLAB's two formats, as named arrays. The fields of a struct count as variables."""

import math
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from veildex.errors import InputFileError
from veildex.files.arrays import Stored, check_loadable, member_tables, squeezed
from veildex.files.layout import Layout
from veildex.files.table import Table, check_shape, library

_TEXT = np.dtype(object)


def v5_tables(file: str, stream: IO[bytes], layout: Layout) -> Iterator[Table]:
    matlab = library("scipy.io", file)
    for name, shape, kind in matlab.whosmat(stream):
        _check_kind(file, name, kind)
        check_shape(file, max(shape), math.prod(shape) // max(*shape, 1))
        check_loadable(file, 4 * math.prod(shape))
    variables = matlab.loadmat(stream, simplify_cells=True)
    members = dict(_v5_members({name: value for name, value in variables.items() if name[:2] != "__"}))
    yield from member_tables(file, members, layout, matlab=True)


def _v5_members(variables: dict[str, Any]) -> Iterator[tuple[str, Stored]]:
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


def v73_tables(file: str, stream: IO[bytes], layout: Layout) -> Iterator[Table]:
    with library("h5py", file).File(stream, "r") as root:
        members: dict[str, Stored] = {}

        def visit(path: str, node: Any) -> None:
            if not path.startswith("#") and hasattr(node, "shape"):
                members[path.rpartition("/")[2]] = _v73_member(file, path, node)

        root.visititems(visit)
        yield from member_tables(file, members, layout, matlab=True)


def _v73_member(file: str, name: str, data: Any) -> Stored:
    """HDF5 holds every MATLAB array transposed, text as UTF-16 units and cells as references."""
    kind = np.asarray(data.attrs.get("MATLAB_class", "")).astype(str).item()
    _check_kind(file, name, "opaque" if "MATLAB_object_decode" in data.attrs else kind)
    if data.external or data.is_virtual:
        raise InputFileError(f"{file}: {name!r} is kept in another file; save it again from MATLAB")
    if kind != "char" and data.dtype != _TEXT and len(squeezed(data.shape)) == data.ndim == 2:
        return Stored(data.shape[::-1], data.dtype, lambda a, b: data[:, a:b].T, lambda a, b: data[a:b])

    def load() -> NDArray[Any]:
        check_loadable(file, data.nbytes)
        if data.attrs.get("MATLAB_empty"):
            return _cells([None])
        if kind == "char":
            return _cells([row.astype("<u2").tobytes().decode("utf-16-le").rstrip(" ") for row in data[()].T])
        if data.dtype != _TEXT:
            return np.asarray(data[()]).T
        items = (_v73_member(file, name, data.file[reference]) for reference in data[()].flat)
        return _cells([each.rows(0, each.shape[0])[0 if each.shape == (1,) else ...] for each in items])

    if kind == "char":
        return Stored.of(data.shape[1:], _TEXT, load)
    return Stored.of(data.shape[::-1], data.dtype, load)


def _check_kind(file: str, name: str, kind: str) -> None:
    if kind == "opaque":
        raise InputFileError(
            f"{file}: {name!r} is a MATLAB object, such as a string or a table, which only MATLAB reads; "
            "save cellstr(labels) and a numeric matrix in its place"
        )
