"""Look at the first embeddings of some files: how long they are, and whether they share an offset.

dlib's do, and left in it wastes most of the bits.
"""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from veildex.files import Batch
from veildex.protection import center as centers
from veildex.protection.arithmetic import Vectors
from veildex.protection.embeddings import unit_rows
from veildex_tools.cli.output import say
from veildex_tools.cli.reading import located

_HELD_VALUES_MAX = 1 << 24


class Sample(NamedTuple):
    offset: centers.Offset
    length: float  # of an embedding, on average

    @property
    def has_offset(self) -> bool:
        return self.offset.center is not None

    def announced_center(self) -> Vectors | None:
        people, shared, center = self.offset
        if center is not None:
            say(
                "The embeddings share an offset: different subjects have a cosine similarity of "
                f"{shared:.2f}. They are centred on the mean of {people:,} subjects; cosines still mean the "
                "model's own."
            )
        return center


def sample(batches: Iterator[Batch]) -> tuple[Sample, Iterator[Batch]]:
    """Also returns all the batches, since a pipe cannot be read twice."""
    held, lengths, values = [], [], 0
    firsts: dict[str, Vectors] = {}
    for batch in batches:
        held.append(batch)
        with located(batch):
            units = unit_rows(batch.values, None, 0)
        lengths.append(np.vecdot(units, batch.values))
        for subject, unit in zip(batch.subjects or (), units, strict=False):
            firsts.setdefault(subject, unit)
        values += units.size
        if len(firsts) >= centers.PEOPLE_ENOUGH or values >= _HELD_VALUES_MAX:
            break
    return Sample(centers.measure(firsts.values()), float(np.concatenate(lengths).mean())), chain(
        held, batches
    )


def find(batches: Iterator[Batch]) -> tuple[Vectors | None, Iterator[Batch]]:
    """The centre, if the first subjects show one, and all the batches."""
    found, batches = sample(batches)
    return found.announced_center(), batches
