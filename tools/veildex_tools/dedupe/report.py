"""Turn matches between templates into pairs of subjects, hubs and groups.

SQLite does the sorting, in temporary files of its own, so that memory does not grow with the pairs.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from veildex_tools.dedupe.export import Export
from veildex_tools.dedupe.tasks import Matches

_INSERT_ROWS = 4096
_MATCHES = "CREATE TEMP TABLE matches (a, b, subject_a, subject_b, distance)"
_HUBS = """
    CREATE TEMP TABLE hubs AS
    SELECT template, count(DISTINCT other) AS subjects
    FROM (SELECT a AS template, subject_b AS other FROM matches UNION ALL SELECT b, subject_a FROM matches)
    GROUP BY template HAVING subjects > ?
"""
_PAIRS = """
    CREATE TEMP TABLE pairs AS
    SELECT subject_a, subject_b, min(distance) AS nearest,
        max(a NOT IN (SELECT template FROM hubs) AND b NOT IN (SELECT template FROM hubs)) AS chains
    FROM matches GROUP BY subject_a, subject_b ORDER BY nearest, subject_a, subject_b LIMIT ?
"""


class Pair(NamedTuple):
    subject_a: str
    subject_b: str
    distance: int
    group: int | None  # None if only a hub connects them


class Hub(NamedTuple):
    """A template that matches very many subjects."""

    gallery: str
    subject: str
    enrolment: int
    subjects_matched: int


class Report:
    """Inside, the templates and subjects of a second gallery are numbered after those of the first."""

    def __init__(
        self,
        database: sqlite3.Connection,
        left: Export,
        right: Export,
        found: Iterable[tuple[int, int, Matches]],
        hub_subjects: int,
        max_pairs: int | None,
    ) -> None:
        """`found` has each task's matches, after the first rows of its two chunks."""
        self._database, self._left, self._right = database, left, right
        self._rows_before = 0 if left is right else len(left)
        self._subjects_before = 0 if left is right else left.subjects.entries
        with database:
            database.execute(_MATCHES)
            for first_a, first_b, matches in found:
                for at in range(0, len(matches), _INSERT_ROWS):
                    self._insert(first_a, first_b, matches[at : at + _INSERT_ROWS])
            database.execute(_HUBS, [hub_subjects])
            database.execute(_PAIRS, [max_pairs or -1])
        self.pair_count: int = database.execute("SELECT count(*) FROM pairs").fetchone()[0]
        self.hub_count: int = database.execute("SELECT count(*) FROM hubs").fetchone()[0]
        self._groups = self._number_groups()
        self.group_count = int(np.max(self._groups, initial=0))

    def _insert(self, first_a: int, first_b: int, matches: Matches) -> None:
        a, b = matches["a"] + np.int64(first_a), matches["b"] + np.int64(first_b)
        rows = np.stack((a, b + self._rows_before))
        subjects = np.stack(
            (self._left.subjects.codes[a], self._right.subjects.codes[b] + self._subjects_before)
        )
        rows = np.where(subjects[0] < subjects[1], rows, rows[::-1])
        columns = np.vstack((rows, np.sort(subjects, axis=0), matches["distance"])).tolist()
        self._database.executemany("INSERT INTO matches VALUES (?, ?, ?, ?, ?)", zip(*columns, strict=True))

    def _number_groups(self) -> memoryview:
        """The group of each subject that comes first in a pair, from 1 in the order of the pairs."""
        count = self._subjects_before + self._right.subjects.entries
        parents, groups = np.arange(count).data, np.zeros(count, np.int64).data

        def root(subject: int) -> int:
            while parents[subject] != subject:
                parents[subject] = parents[parents[subject]]
                subject = parents[subject]
            return subject

        links, last = "SELECT subject_a, subject_b FROM pairs WHERE chains ORDER BY rowid", 0
        for a, b in self._database.execute(links):
            parents[root(b)] = root(a)
        for a, _ in self._database.execute(links):
            if not groups[top := root(a)]:
                groups[top] = last = last + 1
            groups[a] = groups[top]
        return groups

    def pairs(self) -> Iterator[Pair]:
        """By distance, then by the subjects' ids."""
        name_a, name_b = self._left.subjects.entry, self._right.subjects.entry
        for a, b, distance, chains in self._database.execute("SELECT * FROM pairs ORDER BY rowid"):
            yield Pair(
                name_a(a), name_b(b - self._subjects_before), distance, self._groups[a] if chains else None
            )

    def hubs(self) -> Iterator[Hub]:
        """Those that match most come first."""
        for row, subjects in self._database.execute("SELECT * FROM hubs ORDER BY subjects DESC, template"):
            side, row = (
                (self._left, row) if row < self._rows_before else (self._right, row - self._rows_before)
            )
            yield Hub(side.name, side.subjects[row], int(side.enrolments[row]), subjects)
