"""Enrol subjects only if they match nobody, as one atomic step that does not hold up the writer.

The gallery is searched outside the writer. Enrolment ids only grow, so the writer then needs to search
just the rows whose id is newer than that snapshot.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from veildex import limits
from veildex.errors import OverloadedError, StateError
from veildex.templates import TemplateFormat
from veildex_server.engine import editing, enrolment, expiry, lookup, probes
from veildex_server.engine.staging import StagedRows
from veildex_server.engine.subjects import known_among
from veildex_server.engine.values import Admission, Effect, Packed, WriteIdentity
from veildex_server.engine.writer import Writer
from veildex_server.index.planner import Question
from veildex_server.index.searcher import Hit, Searcher
from veildex_server.kernels.jit import Ints
from veildex_server.storage import tails
from veildex_server.storage.draft import Draft
from veildex_server.storage.rows import StoredRows
from veildex_server.storage.state import Collection, Gallery, State
from veildex_server.storage.store import Store

_CANDIDATES_MAX = 10
_WRITER_COMPARISONS_MAX = 1 << 21  # With more than this to catch up on, we search outside again.
_ATTEMPTS_MAX = 8

HitsBySubject = list[list[Hit]]  # by the subject's code among the new rows


class _StaleError(Exception):
    """The gallery has changed too much since it was searched."""


def _formats(gallery: Gallery) -> list[TemplateFormat]:
    return [collection.format for collection in gallery.collections]


def _holding(gallery: Gallery, parts: Iterable[tuple[int, StoredRows]]) -> Gallery:
    """A gallery of the same formats that has these rows alone."""
    collections = [Collection(each.format, each.threshold) for each in gallery.collections]
    for number, (index, rows) in enumerate(parts):
        segment = tails.in_memory(number, 0, rows.detached(), collections[index].format, gallery.pattern_bits)
        collections[index] = collections[index].with_segments([], [segment])
    return replace(gallery, collections=tuple(collections))


class _Attempt:
    """It searches a snapshot as it is made, and `admit` then runs in the writer."""

    def __init__(
        self,
        searcher: Searcher,
        state: State,
        staged: StagedRows,
        captures: Sequence[Packed],
        request: WriteIdentity,
    ) -> None:
        self._searcher, self._staged, self._check_caller = searcher, staged, request.check
        gallery = expiry.present(enrolment.current(state, staged.gallery, staged.format, staged.options.mode))
        if any(format.per_subject for format in _formats(gallery)):
            raise StateError(
                f"gallery {gallery.name!r} has a secret for each subject, so one face enrolled twice looks "
                "like two strangers; enrol_if_new cannot work on it"
            )
        self._rows = rows = staged.rows()
        limits.within("the subjects in one request", rows.subjects.entries, 1, limits.IF_NEW_SUBJECTS_MAX)
        self._probes = probes.unpack(gallery, captures)
        self._formats, self._first_unseen = _formats(gallery), state.next_enrolment
        self._thresholds = lookup.thresholds_for(gallery, None)

        self._marked = editing.marked(gallery, rows.subjects.table())
        self._in_gallery = self._matches(gallery, _CANDIDATES_MAX)
        self._in_batch: HitsBySubject = [[]]  # A hit's enrolment is here a row of the batch.
        if rows.subjects.entries > 1:
            numbered = replace(rows, columns={}, enrolments=np.arange(len(rows)))
            batch = _holding(gallery, [(len(gallery.collections) - 1, numbered)])
            self._in_batch = self._matches(batch, limits.IF_NEW_SUBJECTS_MAX)
        # `admit` brings these up to date, but a repeated request never gets there.
        self._enrolled_lately: HitsBySubject = [[] for _ in self._in_gallery]
        self._exists = self._taken(gallery)

    def _taken(self, gallery: Gallery) -> NDArray[np.bool_]:
        """For each subject, whether their id is enrolled or an alias."""
        ids = self._rows.subjects
        return known_among(ids, gallery.find(ids) + gallery.mentioning("aliases", ids))

    def _matches(self, gallery: Gallery, keep: int) -> HitsBySubject:
        """Without those who are marked as other people."""
        marked = list(self._marked.values())
        question = Question(keep + max(map(len, marked)), audience=lookup.EVERYONE)
        by_row = lookup.search_all(
            self._searcher, gallery, self._probes, question, self._thresholds, self._check_caller
        )
        matches: HitsBySubject = [[] for _ in range(self._rows.subjects.entries)]
        for owner, hits in zip(self._rows.subjects.codes, by_row, strict=True):
            matches[owner] += [hit for hit in hits if hit.subject not in marked[owner]]
        return matches

    def _owners_in_order(self) -> list[int]:
        return list(dict.fromkeys(self._rows.subjects.codes.tolist()))

    def _unseen(self, gallery: Gallery) -> Gallery:
        """The rows that were enrolled after the search."""
        pairs = zip(lookup.thresholds_for(gallery, None), self._thresholds, strict=False)
        if _formats(gallery) != self._formats or any((now or 0) > (then or 0) for now, then in pairs):
            raise _StaleError
        if editing.marked(gallery, self._marked) != self._marked:
            raise _StaleError
        probes.require_every_format(gallery, self._probes)
        parts = []
        for index, segment in gallery.segments():
            if segment.last_enrolment >= self._first_unseen:
                newer = segment.live_among(np.flatnonzero(segment.rows.enrolments >= self._first_unseen))
                parts += [(index, segment.rows.take(newer))] if len(newer) else []
        if sum(len(rows) for _, rows in parts) * max(len(self._rows), 32) > _WRITER_COMPARISONS_MAX:
            raise _StaleError
        return _holding(gallery, parts)

    def admit(self, draft: Draft) -> Effect:
        """The answer is each row's enrolment id, or 0."""
        gallery, rows = draft.state.gallery(self._staged.gallery), self._rows
        unseen = self._unseen(gallery)
        no_hits: HitsBySubject = [[] for _ in self._in_gallery]
        self._enrolled_lately = self._matches(unseen, _CANDIDATES_MAX) if unseen.templates else no_hits
        self._exists = self._taken(gallery)
        admitted: dict[str, int] = {}
        for owner in self._owners_in_order():
            is_known = self._exists[owner] or self._in_gallery[owner] or self._enrolled_lately[owner]
            if not is_known and not any(hit.subject in admitted for hit in self._in_batch[owner]):
                admitted[rows.subjects.entry(owner)] = owner
        ids = np.zeros(len(rows), np.int64)
        chosen = np.flatnonzero(np.isin(rows.subjects.codes, [*admitted.values()]))
        if len(chosen):
            new, staged = rows.take(chosen).detached(), self._staged
            ids[chosen] = enrolment.enrol(draft, gallery.name, staged.format, new, staged.options).answer
        return Effect(ids, about=ids[chosen])

    def admissions(self, ids: Ints) -> list[Admission]:
        admissions: list[Admission] = []
        admitted: set[str] = set()
        for owner in self._owners_in_order():
            subject, enrolments = self._rows.subjects.entry(owner), ids[self._rows.subjects.codes == owner]
            if enrolments[0]:
                admitted.add(subject)
                admissions.append(Admission(subject, enrolments.tolist(), [], False))
                continue
            blockers = self._in_gallery[owner] + self._enrolled_lately[owner]
            for hit in self._in_batch[owner]:
                if hit.subject in admitted:
                    blockers.append(Hit(hit.distance, hit.subject, int(ids[hit.enrolment]), {}))
            nearest: dict[str, Hit] = {}
            for hit in sorted(blockers, key=lambda hit: (hit.distance, hit.subject, hit.enrolment)):
                nearest.setdefault(hit.subject, hit)
            candidates = list(nearest.values())[:_CANDIDATES_MAX]
            admissions.append(Admission(subject, [], candidates, bool(self._exists[owner])))
        return admissions


def enrol_if_new(
    store: Store,
    searcher: Searcher,
    writer: Writer,
    staged: StagedRows,
    captures: Sequence[Packed],
    request: WriteIdentity,
) -> tuple[list[Admission], Effect]:
    """`captures` are the staged rows in each of the gallery's formats."""
    for _ in range(_ATTEMPTS_MAX):
        with store.snapshot() as state:
            attempt = _Attempt(searcher, state, staged, captures, request)
        try:
            effect = writer.write(attempt.admit, staged.gallery, request)
        except _StaleError:
            continue
        return attempt.admissions(effect.answer), effect
    raise OverloadedError(f"gallery {staged.gallery!r} grows faster than it can be searched; try again later")
