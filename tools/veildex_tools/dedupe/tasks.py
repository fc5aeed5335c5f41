"""A task: the pairs of templates within a radius, between two chunks or inside one.

It goes through all the pairs, or through some rounds of a join by buckets.

This is all that a worker runs. It sees templates and where each subject's rows start, and no ids.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from veildex_server.engine.comparing import (
    Criteria,
    Ints,
    Join,
    Rounds,
    Side,
    Words,
    distances,
    join_in_rounds,
)

MATCH = np.dtype([("a", "<u4"), ("b", "<u4"), ("distance", "<u2")])  # a row of each chunk
Matches = NDArray[Any]

_RUN_ROWS_MAX = 64  # Inside a chunk, subjects are taken in runs of about so many rows.


@dataclass(frozen=True, eq=False, repr=False)  # Dask logs the arguments of a task that fails.
class Chunk:
    """The templates of some subjects, each subject's together."""

    words: Words
    starts: Ints  # of each subject's rows, and then the row count
    planes: Words = field(default_factory=lambda: np.empty(0, np.uint64))  # Only rounds need them.

    def __sizeof__(self) -> int:
        return self.words.nbytes + self.starts.nbytes + self.planes.nbytes


class SomeRounds(NamedTuple):
    plan: Rounds
    seed: bytes
    numbers: range


def _matches(a: Ints, b: Ints, apart: Ints) -> Matches:
    matches = np.empty(len(apart), MATCH)
    matches["a"], matches["b"], matches["distance"] = a, b, apart
    return matches


@lru_cache(_RUN_ROWS_MAX)
def _triangle(count: int) -> tuple[Ints, ...]:
    return np.triu_indices(count, 1)


def _within_run(chunk: Chunk, first: int, end: int, criteria: Criteria) -> Matches:
    """The matches between the different subjects of a few rows, pair by pair."""
    words, (a, b) = chunk.words[first:end], _triangle(end - first)
    apart = distances(words.take(a, axis=0), words.take(b, axis=0), criteria.symbol_bits)
    near = np.flatnonzero(apart <= criteria.radius)
    a, b = first + a[near], first + b[near]
    different = chunk.starts.searchsorted(a, "right") != chunk.starts.searchsorted(b, "right")
    return _matches(a[different], b[different], apart[near[different]])


def _inside(chunk: Chunk, criteria: Criteria) -> Iterator[Matches]:
    """A run of subjects at a time: with each other, and with all later rows."""
    join, starts, subject = Join(chunk.words, criteria), chunk.starts, 0
    while subject < len(starts) - 1:
        fitting = int(starts.searchsorted(starts[subject] + _RUN_ROWS_MAX, "right")) - 1
        next_subject = max(fitting, subject + 1)
        first, end = int(starts[subject]), int(starts[next_subject])
        if next_subject - subject > 1:
            yield _within_run(chunk, first, end, criteria)
        for pairs in join.pairs(chunk.words[first:end], first_row=end):
            yield _matches(first + pairs.probes, pairs.rows, pairs.distances)
        subject = next_subject


def _between(a: Chunk, b: Chunk, criteria: Criteria) -> Iterator[Matches]:
    for pairs in Join(b.words, criteria).pairs(a.words):
        yield _matches(pairs.probes, pairs.rows, pairs.distances)


def _in_rounds(a: Chunk, b: Chunk | None, criteria: Criteria, rounds: SomeRounds) -> Iterator[Matches]:
    if b:
        first_b, end = len(a.words), len(a.words) + len(b.words)
        sides = [
            Side(a.words, a.planes, first_partners=np.full(len(a.words), first_b)),
            Side(b.words, b.planes, first_partners=np.full(len(b.words), end)),
        ]
    else:
        first_b, next_subjects = 0, a.starts[1:].repeat(np.diff(a.starts))
        sides = [Side(a.words, a.planes, first_partners=next_subjects)]
    for pairs in join_in_rounds(sides, criteria, rounds.plan, rounds.seed, rounds.numbers):
        yield _matches(pairs.probes, pairs.rows - first_b, pairs.distances)


def compare(a: Chunk, b: Chunk | None, criteria: Criteria, rounds: SomeRounds | None = None) -> bytes:
    """The matches between `a` and `b`, or with no `b` between the subjects of `a`, as packed `MATCH`es."""
    if rounds:
        parts = _in_rounds(a, b, criteria, rounds)
    else:
        parts = _between(a, b, criteria) if b else _inside(a, criteria)
    return b"".join(matches.tobytes() for matches in parts)
