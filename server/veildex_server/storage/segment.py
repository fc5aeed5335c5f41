"""A segment: the rows of one file, and which of them are dead. It never changes; a write makes another.

`blocks` and `tails` make the two kinds. Searching them is the business of `index`.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from veildex_server.kernels import texts as kernels
from veildex_server.kernels.jit import Bytes, Codes, Ints, Words
from veildex_server.kernels.machine import VECTOR_BYTES, VECTOR_LANES
from veildex_server.storage import bundle, details
from veildex_server.storage.damage import naming, require
from veildex_server.storage.mapping import FileMap
from veildex_server.storage.rows import StoredRows
from veildex_server.storage.texts import Texts

_EXPIRY_STEP_ROWS = 4096  # The first live row is nearly always among the first.


class Tree(NamedTuple):
    """See `kernels.forest`."""

    symbols: Codes
    nodes: Codes
    leaves: Codes


class Block(NamedTuple):
    """What a block has and a tail lacks."""

    checksum: int
    planes: Words
    bin_starts: Codes  # the first row of each of the segment's patterns, and the row count
    tree: Tree | None
    mapping: FileMap | None  # None if the block is small enough to be in memory


class _Mentions(NamedTuple):
    """The ids in a column of lists, with a row for each time that one is named."""

    ids: Texts
    order: Codes  # by id
    rows: Ints  # of the segment


def _locate(held: Texts, order: Codes, wanted: Texts) -> tuple[Ints, Ints]:
    codes = np.ascontiguousarray(held.codes)
    return kernels.locate(held.offsets, held.data, codes, order, wanted.offsets, wanted.data)


def _find(held: Texts, order: Codes, wanted: Texts) -> tuple[NDArray[Any], NDArray[Any]]:
    """The rows of `held` that have an entry of `wanted`, and which entry each has."""
    starts, ends = _locate(held, order, wanted)
    counts = ends - starts
    owners = np.arange(len(counts)).repeat(counts)
    if not len(owners):
        return owners, owners
    return order[np.arange(len(owners)) + (ends - counts.cumsum())[owners]], owners


def bitmap(count: int, start: Bytes | None = None) -> Bytes:
    """A bit for each row, lowest bit first, padded with zeros to whole vectors."""
    bits = np.zeros(-(-count // VECTOR_LANES) * VECTOR_BYTES, np.uint8)
    if start is not None:
        bits[: len(start)] = start
    return bits


@dataclass(frozen=True, eq=False)
class Segment:
    number: int  # names the file
    size_bytes: int
    rows: StoredRows
    by_subject: Codes  # the rows in the order of their subjects' ids
    patterns: Codes  # of each bin in a block, whose rows are sorted by bin; of each row in a tail
    block: Block | None = None
    appendable: bool = False
    bundles: int = 1  # in the file: a tail has one for each write
    dead: Bytes | None = None  # a `bitmap`
    dead_count: int = 0
    memo: dict[Any, Any] = field(default_factory=dict)  # what was derived from the rows, dead or not

    @property
    def file_name(self) -> str:
        return file_name(self.number, is_block=self.block is not None)

    @property
    def mapping(self) -> FileMap | None:
        return self.block.mapping if self.block else None

    @property
    def live_count(self) -> int:
        return len(self.rows) - self.dead_count

    @cached_property
    def last_enrolment(self) -> int:
        if "last_enrolment" not in self.memo:
            self.memo["last_enrolment"] = int(self.rows.enrolments.max())
        return int(self.memo["last_enrolment"])

    def is_live(self, rows: NDArray[Any]) -> NDArray[np.bool_]:
        if self.dead is None:
            return np.ones(len(rows), bool)
        live: NDArray[np.bool_] = self.dead[rows >> 3] >> (rows & 7) & 1 == 0
        return live

    def live_among(self, rows: NDArray[Any]) -> NDArray[Any]:
        return rows if self.dead is None else rows[self.is_live(rows)]

    def live_rows(self) -> Ints:
        if self.dead is None:
            return np.arange(len(self.rows))
        return np.flatnonzero(np.unpackbits(~self.dead, count=len(self.rows), bitorder="little"))

    def dead_rows(self) -> Ints:
        if self.dead is None:
            return np.arange(0)
        return np.flatnonzero(np.unpackbits(self.dead, count=len(self.rows), bitorder="little"))

    def pieces(self, rows: NDArray[Any], count: int) -> Iterator[StoredRows]:
        """Some rows, detached, up to `count` at a time. They are sound only if this ends unraised."""
        with copying([self] if len(rows) else []):
            for first in range(0, len(rows), count):
                yield self.rows.take(rows[first : first + count]).detached()

    def in_groups(self, groups: Iterable[str], rows: NDArray[Any] | None = None) -> NDArray[np.bool_]:
        column = self.rows.column("groups")
        column = column if rows is None else column.take(rows)
        found: NDArray[np.bool_] = np.logical_or.reduce([details.in_group(column, name) for name in groups])
        return found

    def killing(self, rows: NDArray[Any]) -> "Segment":
        """With the given distinct, live rows dead."""
        dead = bitmap(len(self.rows), self.dead)
        np.bitwise_or.at(dead, rows >> 3, (1 << (rows & 7)).astype(np.uint8))
        return replace(self, dead=dead, dead_count=self.dead_count + len(rows))

    def locate(self, subjects: Texts) -> tuple[Ints, Ints]:
        """For each entry of a ranked column, the range of `by_subject` that has it."""
        return _locate(self.rows.subjects, self.by_subject, subjects)

    def find(self, subjects: Texts) -> tuple[NDArray[Any], NDArray[Any]]:
        """The live rows of the entries of a ranked column, and the entry that each belongs to."""
        rows, owners = _find(self.rows.subjects, self.by_subject, subjects)
        if self.dead is None or not len(rows):
            return rows, owners
        live = self.is_live(rows)
        return rows[live], owners[live]

    def mentioning(self, name: str, subjects: Texts) -> tuple[NDArray[Any], NDArray[Any]]:
        """`find`, but among the ids in a column of lists. A row comes once for each id that it has."""
        if name not in self.memo:
            column = self.rows.columns[name]
            rows = column.filled_rows()
            lists = list(map(details.decode_ids, column.take(rows).tolist()))
            counts = np.array([len(each) for each in lists], np.int64)
            ids = Texts.of([id for each in lists for id in each]).canonical()
            self.memo[name] = _Mentions(ids, ids.order(), rows.repeat(counts))
        mentions: _Mentions = self.memo[name]
        found, owners = _find(mentions.ids, mentions.order, subjects)
        live = self.is_live(mentions.rows[found])
        return mentions.rows[found][live], owners[live]

    def _expiring(self) -> tuple[NDArray[np.float64], Ints]:
        """The times of expiry in order, and their rows, dead or not."""
        if "expiring" not in self.memo:
            column = self.rows.column("expires_at")
            rows = column.filled_rows()
            times = np.array([details.decode_time(text) for text in column.table()])[column.codes[rows]]
            order = times.argsort()
            self.memo["expiring"] = times[order], rows[order]
        expiring: tuple[NDArray[np.float64], Ints] = self.memo["expiring"]
        return expiring

    @cached_property
    def next_expiry(self) -> float:
        if "expires_at" in self.rows.columns:
            times, rows = self._expiring()
            for first in range(0, len(rows), _EXPIRY_STEP_ROWS):
                live = np.flatnonzero(self.is_live(rows[first : first + _EXPIRY_STEP_ROWS]))
                if len(live):
                    return float(times[first + live[0]])
        return math.inf

    def expired_rows(self, now: float) -> NDArray[Any]:
        """Those that are still live."""
        times, rows = self._expiring()
        return self.live_among(rows[: times.searchsorted(now, "right")])


@contextmanager
def copying(segments: Iterable[Segment]) -> Iterator[None]:
    """Raise if a mapped file has rotted by the end of a copy, which would give its rows a fresh checksum."""
    maps = [(each, each.mapping) for each in segments if each.mapping]
    for segment, mapping in maps:
        with naming(segment.file_name):
            require(not mapping.is_cut_short(), "is cut short")
    yield
    for segment, mapping in maps:
        with naming(segment.file_name):
            found = bundle.read(mapping.data).checksum
            require(segment.block and found == segment.block.checksum, "has been overwritten")


def file_name(number: int, *, is_block: bool) -> str:
    return f"{number:010d}.{'block' if is_block else 'tail'}"
