"""Turn matches between templates into pairs of subjects, hubs and groups.

A pair is direct if one of its matches involves no hub, and `groups` says what follows from that.
SQLite does the sorting, in temporary files of its own, so that memory does not grow with the pairs.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from veildex_tools.dedupe.export import Export, pair_numbers
from veildex_tools.dedupe.groups import Groups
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
        max(a NOT IN (SELECT template FROM hubs) AND b NOT IN (SELECT template FROM hubs)) AS direct
    FROM matches GROUP BY subject_a, subject_b ORDER BY nearest, subject_a, subject_b LIMIT ?
"""
_LINKS = "SELECT subject_a, subject_b FROM pairs WHERE direct = ?"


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
        results: Iterable[tuple[int, int, Matches]],
        hub_subjects: int,
        max_pairs: int | None,
    ) -> None:
        """`results` has each task's matches, after the first rows of its two chunks."""
        self._database, self._left, self._right = database, left, right
        self._rows_before = 0 if left is right else len(left)
        self._subjects_before = 0 if left is right else left.subjects.entries
        with database:
            database.execute(_MATCHES)
            for first_a, first_b, matches in results:
                for first in range(0, len(matches), _INSERT_ROWS):
                    self._insert(first_a, first_b, matches[first : first + _INSERT_ROWS])
            database.execute(_HUBS, [hub_subjects])
            database.execute(_PAIRS, [max_pairs or -1])
        self.pair_count: int = database.execute("SELECT count(*) FROM pairs").fetchone()[0]
        self.hub_count: int = database.execute("SELECT count(*) FROM hubs").fetchone()[0]
        subjects = self._subjects_before + right.subjects.entries
        self._groups = Groups(subjects, database.execute(_LINKS, [True]), database.execute(_LINKS, [False]))
        self.group_count = self._groups.count

    def _insert(self, first_a: int, first_b: int, matches: Matches) -> None:
        a, b = matches["a"] + np.int64(first_a), matches["b"] + np.int64(first_b)
        left, right = self._left, self._right
        wanted = (left.enrolments[a] > left.since) | (right.enrolments[b] > right.since)
        if left is right and len(left.marked):
            wanted &= ~np.isin(pair_numbers(left.subjects.codes[a], left.subjects.codes[b]), left.marked)
        a, b, matches = a[wanted], b[wanted], matches[wanted]
        rows = np.stack((a, b + self._rows_before))
        subjects = np.stack(
            (self._left.subjects.codes[a], self._right.subjects.codes[b] + self._subjects_before)
        )
        rows = np.where(subjects[0] < subjects[1], rows, rows[::-1])
        columns = np.vstack((rows, np.sort(subjects, axis=0), matches["distance"])).tolist()
        self._database.executemany("INSERT INTO matches VALUES (?, ?, ?, ?, ?)", zip(*columns, strict=True))

    def pairs(self) -> Iterator[Pair]:
        """By distance, then by the subjects' ids."""
        name_a, name_b = self._left.subjects.entry, self._right.subjects.entry
        for a, b, distance, direct in self._database.execute("SELECT * FROM pairs ORDER BY rowid"):
            yield Pair(
                name_a(a), name_b(b - self._subjects_before), distance, self._groups.of_pair(a, direct)
            )

    def hubs(self) -> Iterator[Hub]:
        """Those that match most come first."""
        for row, subjects in self._database.execute("SELECT * FROM hubs ORDER BY subjects DESC, template"):
            side = self._left
            if row >= self._rows_before:
                side, row = self._right, row - self._rows_before
            yield Hub(side.name, side.subjects[row], int(side.enrolments[row]), subjects)
