"""Draw the references and probes of one round."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from veildex_server.engine.comparing import Ints

STRANGERS_MIN = 100  # One of them is a false-positive rate of 1%.
_HELD_OUT_MAX = 1000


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


def draw(people: Sequence[Sequence[int]], random: np.random.Generator, limit: int, images: int = 1) -> Split:
    """Take up to `limit` subjects who have images for two templates, and as many who have them for one.

    `people` has each subject's rows. A template is made of `images` images.
    """
    shuffled = [people[index] for index in random.permutation(len(people))]
    with_two_templates = [rows for rows in shuffled if len(rows) >= 2 * images][:limit]
    with_one_template = [rows for rows in shuffled if images <= len(rows) < 2 * images][:limit]
    pairs = _pick_rows(with_two_templates, 2 * images, random)
    singles = _pick_rows(with_one_template, images, random)
    return Split(
        references=pairs[:, :images],
        probes=np.concatenate((pairs[:, images:], singles)),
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
