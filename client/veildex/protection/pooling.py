"""One embedding from several frames or photographs of one person."""

import numpy as np
from numpy.typing import ArrayLike

from veildex.errors import DifferentPeopleError, EmbeddingError
from veildex.protection import center as centers
from veildex.protection.arithmetic import Vectors
from veildex.protection.embeddings import as_rows, unit_rows

# With any offset removed, strangers have a cosine of 0 +- 0.1, and one person's photographs of about 0.65.
ONE_PERSON_COSINE_MIN = 0.2


def pool(embeddings: ArrayLike, *, center: ArrayLike | None = None) -> Vectors:
    """The mean direction of one person's embeddings, of length 1.

    Frames that are plainly of different people raise `DifferentPeopleError`. If the model's embeddings share
    an offset, that shows only once it is removed, so give `center=protector.center`.
    """
    try:
        dimension = len(next(iter(embeddings)))  # type: ignore[arg-type]
    except (TypeError, StopIteration):
        raise EmbeddingError("expected at least one frame to pool, as a 2-D array") from None
    rows = as_rows(embeddings, dimension)
    units = unit_rows(rows, None, 0)
    compared = units if center is None else unit_rows(rows, centers.checked(center, dimension), 0)
    if len(rows) > 1:
        cosine, odd_row = _weakest_link(compared)
        if cosine < ONE_PERSON_COSINE_MIN:
            error = DifferentPeopleError(
                f"expected frames of one person, but row {odd_row} is of another (a cosine of {cosine:.2f}, "
                f"where {ONE_PERSON_COSINE_MIN} is needed); pool each person's frames by themselves"
            )
            error.row = odd_row
            raise error
    return mean_direction(units)


def mean_direction(units: Vectors) -> Vectors:
    """Of the rows of a matrix, or of each matrix in a stack. It does not ask whose they are."""
    total = units.sum(axis=-2, dtype=np.float64)
    return np.asarray(total / np.linalg.norm(total, axis=-1, keepdims=True), np.float32)


def _weakest_link(units: Vectors) -> tuple[float, int]:
    """The least mean cosine between two parts of the frames, and the frame that is least like the rest.

    A frame's likeness to the rest would miss two people who have several frames each. So the frames are put
    in order of likeness to the oddest, and each cut of that order is tried.
    """
    total = units.sum(axis=0, dtype=np.float64)
    oddest = int(np.argmin(units @ total))
    before = np.cumsum(units[np.argsort(-(units @ units[oddest]))], axis=0, dtype=np.float64)[:-1]
    sizes = np.arange(1, len(units))
    return float(np.min(np.vecdot(before, total - before) / (sizes * sizes[::-1]))), oddest
