"""A private copy of a gallery, ordered by subject and cut into chunks.

The templates lie in files that have no name, so that nothing is left however the process ends.
The subject ids stay in memory.
"""

import hashlib
import itertools
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from veildex import Gallery, results
from veildex.errors import StateError
from veildex.templates import TemplateFormat
from veildex_server.engine.comparing import Ints, Texts, Words, stripes_of, to_words
from veildex_tools.dedupe.tasks import Chunk

_COPY_ROWS = 1 << 14
_OLD = 1 << 62  # Added to an enrolment id, it sorts a subject after all the new ones.


class Piece(NamedTuple):
    """A chunk, and where it comes from."""

    first: int  # row of the export
    chunk: Chunk
    digest: bytes  # of all that a task sees of it
    is_new: bool  # Two pieces that an earlier run has compared are not compared again.


def pair_numbers(a: NDArray[Any], b: NDArray[Any]) -> Ints:
    """One number for each two subjects' codes, whichever comes first."""
    numbers: Ints = np.minimum(a, b).astype(np.int64) << 32 | np.maximum(a, b)
    return numbers


def _mapped(file: IO[bytes], count: int, format: TemplateFormat) -> Words:
    file.flush()
    shape = count, -(-format.bits // 64)
    return np.asarray(np.memmap(file, np.uint64, "r", shape=shape)) if count else np.empty(shape, np.uint64)


def _download(
    gallery: Gallery, format: TemplateFormat, file: IO[bytes], advance: Callable[[int], object]
) -> tuple[Texts, Ints, set[tuple[str, str]]]:
    """Write the gallery's templates to the file. Returns their subjects, their ids, and the marked pairs."""
    subjects, enrolments, marked = bytearray(), bytearray(), set[tuple[str, str]]()

    def receive(rows: results.Rows) -> None:
        file.write(to_words(rows.templates.bits).tobytes())
        subjects.extend("\0".join([*rows.subjects, ""]).encode())
        enrolments.extend(np.array(rows.enrolments, np.int64).tobytes())
        for subject, others in zip(rows.subjects, rows.distinct_from or (), strict=False):
            marked.update((subject, other) for other in others)
        advance(len(rows.subjects))

    if gallery.export_rows(receive) != format:
        raise StateError(f"the format of gallery {gallery.name!r} has just changed; try again")
    return Texts.from_bytes(subjects).canonical(), np.frombuffer(enrolments, np.int64), marked


def _reordered(words: Words, order: Ints, format: TemplateFormat, folder: Path) -> Words:
    with tempfile.TemporaryFile(dir=folder) as file:
        for first in range(0, len(order), _COPY_ROWS):
            file.write(words.take(order[first : first + _COPY_ROWS], axis=0).tobytes())
        return _mapped(file, len(order), format)


def with_planes(piece: Piece, format: TemplateFormat, folder: Path) -> Piece:
    with tempfile.TemporaryFile(dir=folder) as file:
        for stripe in stripes_of(piece.chunk.words, format.bits):
            file.write(stripe.data)
        file.flush()
        planes = np.asarray(np.memmap(file, np.uint64, "r")).reshape(-1, *stripe.shape)
    return piece._replace(chunk=replace(piece.chunk, planes=planes))


class Export:
    """Subjects come in the order of their first enrolment, so a growing gallery changes only at the end.

    Those who have been enrolled, or have gained a template, after the enrolment id `since` come first.
    """

    def __init__(
        self,
        gallery: Gallery,
        format: TemplateFormat,
        folder: Path,
        since: int,
        advance: Callable[[int], object],
    ) -> None:
        with tempfile.TemporaryFile(dir=folder) as file:
            subjects, enrolments, marked = _download(gallery, format, file, advance)
            earliest = np.full(subjects.entries, np.iinfo(np.int64).max)
            np.minimum.at(earliest, subjects.codes, enrolments)
            is_old = np.ones(subjects.entries, bool)
            is_old[subjects.codes[enrolments > since]] = False
            earliest[is_old] += _OLD
            order = np.lexsort((enrolments, earliest[subjects.codes]))
            self.words = _reordered(_mapped(file, len(order), format), order, format, folder)
        self.name = gallery.name
        self.subjects = subjects.take(order)  # Codes compare as the ids do.
        self.enrolments = enrolments[order]
        self._earliest: Ints = earliest[self.subjects.codes]  # for each row, its subject's first enrolment
        self.since, self.new_rows = since, int(self._earliest.searchsorted(_OLD))
        self.marked = self._pair_numbers(marked)

    def _pair_numbers(self, pairs: set[tuple[str, str]]) -> Ints:
        code_of = {id: code for code, id in enumerate(self.subjects.table())} if pairs else {}
        codes = np.array([(code_of[a], code_of[b]) for a, b in pairs if b in code_of], np.int64)
        return pair_numbers(*codes.reshape(-1, 2).T)

    def __len__(self) -> int:
        return len(self.words)

    def cuts(self, known: Sequence[int], chunk_rows: int) -> list[int]:
        """The enrolment ids at which chunks start. Keeping those `known` confines a change to its chunk."""
        last = self._earliest.searchsorted(max(known, default=0))
        return sorted({*known, *self._earliest[last::chunk_rows].tolist()})

    def pieces(self, cuts: Sequence[int]) -> list[Piece]:
        pieces = []
        for first, end in itertools.pairwise(
            sorted({0, self.new_rows, *self._earliest.searchsorted(cuts), len(self)})
        ):
            starts = np.flatnonzero(np.diff(self._earliest[first:end], prepend=-1, append=-1))
            digest = hashlib.sha256(self.words[first:end].data)
            digest.update(starts.data)
            pieces.append(
                Piece(
                    int(first), Chunk(self.words[first:end], starts), digest.digest(), first < self.new_rows
                )
            )
        return pieces
