"""Notice that a model's embeddings share an offset, as dlib's do. Left in, it wastes most of the bits."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from veildex.files import Batch
from veildex.protection.arithmetic import Rows
from veildex.protection.embeddings import unit_rows
from veildex_tools.cli.output import say
from veildex_tools.cli.reading import located

_SUBJECTS_MIN = 100  # With fewer, the centre would be made of the very people it must tell apart.
_SUBJECTS_ENOUGH = 2000
_SUBJECTS_TO_SUSPECT = 10
_HELD_VALUES_MAX = 1 << 24
# The mean cosine between different people. It is about 0.01 for a model with no offset.
_SHARED_MIN, _SHARED_MAX = 0.1, 0.99


def find(batches: Iterator[Batch]) -> tuple[Rows | None, Iterator[Batch]]:
    """The centre, if the first subjects show one, and all the batches. A pipe cannot be read twice."""
    held, values, firsts = [], 0, dict[str, Rows]()
    for batch in batches:
        held.append(batch)
        with located(batch):
            units = unit_rows(batch.values, None, 0)
        for subject, unit in zip(batch.subjects or (), units, strict=False):
            firsts.setdefault(subject, unit)
        values += units.size
        if len(firsts) >= _SUBJECTS_ENOUGH or values >= _HELD_VALUES_MAX:
            break
    count, everything = len(firsts), chain(held, batches)
    if count < _SUBJECTS_TO_SUSPECT:
        return None, everything
    center = np.asarray(np.mean(list(firsts.values()), axis=0, dtype=np.float64))
    shared = (count * float(center @ center) - 1) / (count - 1)  # leaves out each one's cosine with itself
    if not _SHARED_MIN < shared < _SHARED_MAX:
        return None, everything
    found = f"The embeddings share an offset: different subjects have a cosine similarity of {shared:.2f}."
    if count < _SUBJECTS_MIN:
        say(f"{found} Removing it would improve accuracy, but takes {_SUBJECTS_MIN} subjects.")
        return None, everything
    say(f"{found} They are centred on the mean of {count:,} subjects; cosines still mean the model's own.")
    return center.astype(np.float32), everything
