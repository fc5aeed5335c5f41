"""Draw the references and probes of one round."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from veildex_server.engine.comparing import Ints

STRANGERS_MIN = 100  # One of them is a false-positive rate of 1%.
_HELD_OUT_MAX = 1000


class Images(NamedTuple):
    """How many go into one template."""

    reference: int
    probe: int


SINGLE = Images(1, 1)
FUSED = Images(2, 2)


@dataclass(frozen=True)
class Split:
    """Row numbers, with a column for each image that goes into one template.

    Probe i is the mate of reference i, and no two probes share a subject. The closed set has every
    reference. The open set has the first `enrolled`, so that all the later probes are strangers.
    """

    references: Ints
    probes: Ints
    enrolled: int

    @property
    def images(self) -> Images:
        return Images(self.references.shape[1], self.probes.shape[1])

    @property
    def mated(self) -> int:
        return len(self.references)

    @property
    def mates_as_strangers(self) -> bool:
        """With few strangers, each mate also searches the gallery without their own reference."""
        return len(self.probes) - self.enrolled < STRANGERS_MIN

    @property
    def strangers(self) -> int:
        return len(self.probes) if self.mates_as_strangers else len(self.probes) - self.enrolled


def rows_by_subject(subjects: Sequence[str]) -> list[list[int]]:
    rows: dict[str, list[int]] = {}
    for row, subject in enumerate(subjects):
        rows.setdefault(subject, []).append(row)
    return list(rows.values())


def draw(
    people: Sequence[Sequence[int]], random: np.random.Generator, limit: int, images: Images = SINGLE
) -> Split:
    """Take up to `limit` subjects who have images for two templates, and as many with only a probe's.

    `people` has each subject's rows.
    """
    shuffled = [people[index] for index in random.permutation(len(people))]
    with_two_templates = [rows for rows in shuffled if len(rows) >= sum(images)][:limit]
    with_one_template = [rows for rows in shuffled if images.probe <= len(rows) < sum(images)][:limit]
    pairs = _pick_rows(with_two_templates, sum(images), random)
    singles = _pick_rows(with_one_template, images.probe, random)
    return Split(
        references=pairs[:, : images.reference],
        probes=np.concatenate((pairs[:, images.reference :], singles)),
        enrolled=len(pairs) - _count_held_out(len(pairs), len(singles)),
    )


def _pick_rows(people: Sequence[Sequence[int]], count: int, random: np.random.Generator) -> Ints:
    picked = [random.permutation(rows)[:count] for rows in people]
    return np.array(picked, np.int64).reshape(-1, count)


def _count_held_out(pairs: int, singles: int) -> int:
    """How many subjects with a mate are not enrolled, so that there are enough strangers."""
    strangers_wanted = min((pairs + singles) // 2, _HELD_OUT_MAX)
    if strangers_wanted < STRANGERS_MIN:
        return 0
    return max(strangers_wanted - singles, 0)
