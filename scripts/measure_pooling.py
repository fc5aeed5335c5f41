"""Measure what pooling gains, and how well mixed frames are refused, on labelled embeddings.

Usage: python scripts/measure_pooling.py FILE.npz
"""

import sys
from collections.abc import Iterable

import numpy as np

import veildex
from veildex.protection.arithmetic import Vectors
from veildex.protection.embeddings import unit_rows
from veildex.protection.pooling import mean_direction
from veildex_tools.evaluation import rates, splits, trials

ROUNDS = 10
SETS = 5000
OFFSET = 2.2  # gives strangers a cosine of 0.83, as dlib's model does


def missed_mates(faces: Vectors, people: list[list[int]]) -> None:
    """The same subjects for each number of frames: those with six images are enrolled."""
    missed: dict[tuple[int, int], list[float]] = {(1, 1): [], (1, 3): [], (3, 1): [], (3, 3): []}
    for number in range(ROUNDS):
        random = np.random.default_rng(number)
        protector = veildex.Protector(veildex.Key(random.bytes(32)), dimension=faces.shape[1])
        split = splits.draw(people, random, len(people), splits.Images(3, 3))
        for (enrolled, frames), shares in missed.items():
            references = mean_direction(faces[split.references[: split.enrolled, :enrolled]])
            probes = mean_direction(faces[split.probes[:, :frames]])
            answers = trials.open_set(protector.protect(references), protector.protect(probes)).exhaustive
            shares.append(rates.fnir(answers.mates, answers.strangers, 0.01))
    print(f"{split.enrolled} enrolled, {split.strangers} strangers")
    for (enrolled, frames), shares in missed.items():
        print(f"{enrolled} for an enrolment, {frames} for a probe: {np.mean(shares):.1%} missed at FPIR 1%")


def refused(faces: Vectors, sets: Iterable[list[int]], center: Vectors | None) -> str:
    count = 0
    for rows in sets:
        try:
            veildex.pool(faces[rows], center=center)
        except veildex.DifferentPeopleError:
            count += 1
    return f"{count / SETS:.1%}"


def refusals(faces: Vectors, people: list[list[int]], center: Vectors | None) -> None:
    random = np.random.default_rng(0)

    def sets(*sizes: int) -> Iterable[list[int]]:
        """Each has that many frames of as many different people."""
        enough = [rows for rows in people if len(rows) >= max(sizes)]
        for _ in range(SETS):
            owners = zip(random.choice(len(enough), len(sizes), replace=False), sizes, strict=True)
            yield [row for owner, size in owners for row in random.permutation(enough[owner])[:size]]

    for sizes in (2,), (3,), (5,), (10,), (1, 1), (2, 1), (4, 1), (3, 3):
        print(f"  frames {' + '.join(map(str, sizes))}: {refused(faces, sets(*sizes), center)} refused")


def main(path: str) -> None:
    read = veildex.read_embeddings(path, labels_required=True)
    faces, people = unit_rows(read.embeddings, None, 0), splits.rows_by_subject(read.subjects or [])
    missed_mates(faces, people)
    print("As they are:")
    refusals(faces, people, None)
    print("With a common offset, and its centre:")
    direction = unit_rows(np.random.default_rng(1).standard_normal((1, faces.shape[1])), None, 0)
    shifted = unit_rows(faces + OFFSET * direction, None, 0)
    refusals(shifted, people, shifted.mean(axis=0))


if __name__ == "__main__":
    main(sys.argv[1])
