"""Draw the references and probes of one round."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from veildex_server.kernels.jit import Ints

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
    def strangers(self) -> int:
        return len(self.probes) - self.enrolled


def rows_by_subject(subjects: Sequence[str]) -> list[list[int]]:
    found: dict[str, list[int]] = {}
    for row, subject in enumerate(subjects):
        found.setdefault(subject, []).append(row)
    return list(found.values())


def draw(people: Sequence[Sequence[int]], random: np.random.Generator, limit: int, images: int = 1) -> Split:
    """Take up to `limit` subjects who have images for two templates, and as many who have them for one."""
    shuffled = [people[index] for index in random.permutation(len(people))]

    def pick(able: list[Sequence[int]], count: int) -> Ints:
        chosen = [random.permutation(rows)[:count] for rows in able[:limit]]
        return np.array(chosen, np.int64).reshape(-1, count)

    pairs = pick([rows for rows in shuffled if len(rows) >= 2 * images], 2 * images)
    singles = pick([rows for rows in shuffled if images <= len(rows) < 2 * images], images)
    wanted = min((len(pairs) + len(singles)) // 2, _HELD_OUT_MAX)
    held_out = max(wanted - len(singles), 0) if wanted >= STRANGERS_MIN else 0
    return Split(pairs[:, :images], np.concatenate((pairs[:, images:], singles)), len(pairs) - held_out)
