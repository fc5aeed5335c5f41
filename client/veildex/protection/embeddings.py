"""Check the embeddings that a caller brings, and scale them to length 1."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from veildex.errors import EmbeddingError
from veildex.protection.arithmetic import Vectors, chunks, normalise


def as_rows(embeddings: ArrayLike, dimension: int) -> NDArray[Any]:
    """One embedding or many, as a 2-D array of real numbers. An array is not copied."""
    try:
        rows = np.asarray(embeddings)
        if rows.dtype == object and rows.ndim == 1:  # such as a pandas Series of arrays
            rows = np.asarray(rows.tolist())
    except ValueError:  # rows of unequal length
        shapes = (np.asarray(each, object).shape for each in np.asarray(embeddings, object))
        row = next((row for row, shape in enumerate(shapes) if shape != (dimension,)), 0)
        raise _error(row, f"expected {dimension} numbers in each embedding, but row {row} differs") from None
    if rows.dtype.kind not in "fiu":
        raise _error(None, f"expected embeddings of real numbers, received values of type {rows.dtype}")
    if rows.ndim not in (1, 2):
        raise _error(None, f"expected one embedding or a 2-D array of them, received shape {rows.shape}")
    if rows.shape == (0,):
        return rows.reshape(0, dimension)
    if rows.shape[-1] != dimension:
        raise _error(
            0,
            f"expected embeddings of {dimension} dimensions, but row 0 has {rows.shape[-1]}; "
            "use the model that this format was made for",
        )
    return rows.reshape(-1, dimension)


def unit_rows(rows: NDArray[Any], center: Vectors | None, first_row: int) -> Vectors:
    """Normalise; with a centre, subtract it and normalise again. Errors count rows from `first_row`."""
    unit = np.empty(rows.shape, np.float32)
    # Both give the same result.
    precision: type[np.floating] = np.float32 if rows.dtype == np.float32 else np.float64
    for chunk in chunks(*rows.shape):
        values, out = np.ascontiguousarray(rows[chunk], precision), unit[chunk]
        lowest, highest = values.min(axis=1), values.max(axis=1)
        peaks = np.maximum(highest, -lowest)
        usable = (lowest < highest) & (peaks < np.inf)
        if not usable.all():
            bad = int(usable.argmin())
            raise _unusable(first_row + chunk.start + bad, peaks[bad])
        normalise(values, peaks, out)
        if center is not None:
            out -= center
            normalise(out, np.abs(out).max(axis=1), out)
    return unit


def _unusable(row: int, peak: float) -> EmbeddingError:
    if np.isfinite(peak):
        fault = "is constant" if peak else "is all zeros"
    else:
        fault = "has a NaN" if np.isnan(peak) else "has an infinite value"
    return _error(
        row, f"expected finite embeddings whose values vary, but row {row} {fault}; drop or recapture it"
    )


def _error(row: int | None, message: str) -> EmbeddingError:
    error = EmbeddingError(message)
    error.row = row
    return error
