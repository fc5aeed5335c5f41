"""Samples of a collection's templates, and what they show of the distances between people."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from veildex_server.kernels.jit import Ints, Words
from veildex_server.kernels.rows import distances
from veildex_server.storage.rows import StoredRows
from veildex_server.storage.state import Collection, Selection
from veildex_server.storage.texts import Texts

_STEP_ROWS = 1 << 16
_MATE_SUBJECTS_MAX = 2000
_MATE_TEMPLATES_MAX = 8  # of one subject


def some_of(count: int, most: int) -> Ints:
    """Up to `most` of the numbers below `count`, in order. The same each time, so that a check repeats."""
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def some_rows(collection: Collection, most: int) -> list[StoredRows]:
    """About `most` of the live rows."""
    parts = []
    for segment in collection.segments:
        share = -(-most * segment.live_count // max(collection.live_count, 1))
        if share:
            parts.append(
                segment.rows.take(segment.live_rows()[some_of(segment.live_count, share)]).detached()
            )
    return parts


class People(NamedTuple):
    """A template each."""

    subjects: Texts  # ranked, with a row for each entry
    words: Words


def one_each(parts: Sequence[StoredRows]) -> People:
    rows = StoredRows.concatenate(parts)
    subjects = rows.subjects.canonical()
    codes, first_rows = np.unique(subjects.codes, return_index=True)
    return People(subjects.recoded(codes), rows.words(first_rows))


def distance_matrix(rows: Words, columns: Words, symbol_bits: int) -> Ints:
    """Of shape (rows, columns). It takes a call for each column."""
    return np.stack([distances(rows, column[None], symbol_bits) for column in columns], axis=1)


class StrangerDistances(NamedTuple):
    """Of pairs of different people. People enrolled under several ids hardly move these."""

    median: float
    deviation: float

    @classmethod
    def among(cls, people: People, symbol_bits: int) -> "StrangerDistances":
        """Of two people or more."""
        words = people.words[some_of(len(people.words), 128)]
        apart = distance_matrix(words, words, symbol_bits)[np.triu_indices(len(words), 1)]
        lower, median, upper = np.quantile(apart, [0.25, 0.5, 0.75]).tolist()
        return cls(median, max(upper - lower, 1) / 1.349)


class OwnedWords(NamedTuple):
    """Templates in the order of their owners."""

    owners: Ints
    words: Words

    @classmethod
    def of(cls, found: Sequence[Selection], most_each: int) -> "OwnedWords":
        """Of rows of one collection, of which there is at least one."""
        owners = np.concatenate([rows.owners for rows in found])
        order = np.argsort(owners, kind="stable")
        ranks = np.arange(len(order)) - np.searchsorted(owners[order], owners[order])
        chosen = order[ranks < most_each]
        return cls(owners[chosen], np.concatenate([rows.words for rows in found])[chosen])

    def alternatives(self, owners: NDArray[Any]) -> Iterator[tuple[Ints, Ints]]:
        """Go through each given owner's templates. Yields indexes into `owners`, and a template for each."""
        counts = np.bincount(self.owners, minlength=int(owners.max(initial=0)) + 1)
        end = counts.cumsum()[owners]
        first = end - counts[owners]
        for rank in range(int((end - first).max(initial=0))):
            having = np.flatnonzero(first + rank < end)
            yield having, first[having] + rank

    def distances_from(self, owners: NDArray[Any], words: Words, symbol_bits: int) -> Ints:
        """From each of `words` to its owner's nearest template, or -1 if they have none."""
        nearest = np.full(len(words), -1)
        for having, templates in self.alternatives(owners):
            for first in range(0, len(having), _STEP_ROWS):
                rows, theirs = having[first : first + _STEP_ROWS], templates[first : first + _STEP_ROWS]
                apart = distances(words[rows], self.words[theirs], symbol_bits)
                nearest[rows] = np.where(nearest[rows] < 0, apart, np.minimum(nearest[rows], apart))
        return nearest


def mate_distances(collection: Collection) -> Ints:
    """For a sample of the templates whose subject has others, the distance to the nearest of those."""
    if not collection.live_count:
        return np.empty(0, np.int64)
    subjects = one_each(some_rows(collection, _MATE_SUBJECTS_MAX)).subjects
    found = [Selection(0, segment, *segment.find(subjects)) for segment in collection.segments]
    held = OwnedWords.of(found, _MATE_TEMPLATES_MAX)
    none = collection.format.symbols + 1
    nearest = np.full(len(held.owners), none)
    for rows, siblings in held.alternatives(held.owners):
        apart = distances(held.words[rows], held.words[siblings], collection.format.symbol_bits)
        nearest[rows] = np.minimum(nearest[rows], np.where(rows == siblings, none, apart))
    return nearest[nearest < none]
