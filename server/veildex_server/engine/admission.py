"""Enrol subjects only if they match nobody, as one atomic step that does not hold up the writer.

The gallery is searched outside the writer. Enrolment ids only grow, so the writer then needs to search
just the rows whose id is newer than that snapshot.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from veildex import limits
from veildex.errors import FormatMismatchError, OverloadedError, StateError
from veildex_server.engine import enrolment, lookup
from veildex_server.engine.engine import Engine
from veildex_server.engine.writer import Request
from veildex_server.index.planner import Question
from veildex_server.index.searcher import Hit
from veildex_server.index.views import Audience
from veildex_server.kernels.jit import Ints
from veildex_server.storage import tails
from veildex_server.storage.draft import Draft
from veildex_server.storage.rows import Rows
from veildex_server.storage.state import Collection, Gallery, State

_CANDIDATES_MAX = 10
_WRITER_COMPARISONS_MAX = 1 << 21  # With more than this to catch up on, we search outside again.
_ATTEMPTS_MAX = 8
_EVERYONE = Audience(suspended_too=True)


class Admission(NamedTuple):
    subject: str
    enrolments: list[int]
    candidates: list[Hit]
    subject_exists: bool


class _StaleError(Exception):
    """The gallery has changed too much since it was searched."""


def _holding(gallery: Gallery, parts: Iterable[tuple[int, Rows]]) -> Gallery:
    """A gallery of the same formats that has these rows alone."""
    collections = [Collection(each.format, each.threshold) for each in gallery.collections]
    for number, (place, rows) in enumerate(parts):
        segment = tails.in_memory(number, 0, rows.detached(), collections[place].format, gallery.pattern_bits)
        collections[place] = collections[place].with_segments([], [segment])
    return replace(gallery, collections=tuple(collections))


class _Attempt:
    def __init__(
        self, engine: Engine, state: State, name: str, rows: Rows, probes: lookup.ByCollection
    ) -> None:
        self._engine, self._rows, self._probes = engine, rows, probes
        self._gallery, self._first_unseen = state.gallery(name), state.next_enrolment
        self._thresholds = lookup.thresholds_for(self._gallery, None)
        self.blockers: list[list[Hit]] = [[] for _ in range(rows.subjects.entries)]
        self.exists: NDArray[np.bool_] | None = None  # A replay never reaches `_admit`, which sets it.

    def _matches(self, gallery: Gallery, keep: int, request: Request) -> list[list[Hit]]:
        """For each subject, whom their templates match."""
        question, hits = Question(keep, audience=_EVERYONE), [list[Hit]() for _ in self.blockers]
        batches = lookup.search_batches(
            self._engine.searcher, gallery, self._probes, question, self._thresholds, request.check
        )
        for owner, answer in zip(
            self._rows.subjects.codes, (a for batch in batches for a in batch), strict=True
        ):
            hits[owner] += answer.hits
        return hits

    def run(self, request: Request) -> Ints:
        self.blockers = in_gallery = self._matches(self._gallery, _CANDIDATES_MAX, request)
        in_batch = [list[Hit]()]
        if len(in_gallery) > 1:
            numbered = replace(self._rows, enrolments=np.arange(len(self._rows)))
            batch = _holding(self._gallery, [(len(self._gallery.collections) - 1, numbered)])
            in_batch = self._matches(batch, limits.IF_NEW_SUBJECTS_MAX, request)
        change = partial(self._admit, request=request, in_gallery=in_gallery, in_batch=in_batch)
        return self._engine.writer.write(change, request)

    def _unseen(self, gallery: Gallery) -> Gallery:
        formats = [[each.format for each in one.collections] for one in (gallery, self._gallery)]
        pairs = zip(lookup.thresholds_for(gallery, None), self._thresholds, strict=False)
        if formats[0] != formats[1] or any((now or 0) > (then or 0) for now, then in pairs):
            raise _StaleError
        lookup.require_probes(gallery, self._probes)
        parts = []
        for place, segment in gallery.segments():
            if segment.last_enrolment >= self._first_unseen:
                newer = np.flatnonzero(segment.rows.enrolments >= self._first_unseen)
                parts.append((place, segment.rows.take(segment.live_among(newer))))
        if sum(len(rows) for _, rows in parts) * max(len(self._rows), 32) > _WRITER_COMPARISONS_MAX:
            raise _StaleError
        return _holding(gallery, [part for part in parts if len(part[1])])

    def _admit(
        self, draft: Draft, request: Request, in_gallery: list[list[Hit]], in_batch: list[list[Hit]]
    ) -> Ints:
        """Returns each row's enrolment id, or 0."""
        gallery, rows = draft.state.gallery(self._gallery.name), self._rows
        unseen = self._unseen(gallery)
        lately = (
            self._matches(unseen, _CANDIDATES_MAX, request) if unseen.templates else [[]] * len(in_gallery)
        )
        self.exists = enrolment.known_among(rows.subjects, gallery.find(rows.subjects))
        self.blockers, admitted = [a + b for a, b in zip(in_gallery, lately, strict=True)], dict[str, int]()
        for owner in dict.fromkeys(rows.subjects.codes.tolist()):
            # Marked by a negative id, which stands for a row of this batch until that has its own.
            self.blockers[owner] += [
                Hit(hit.distance, hit.subject, -1 - hit.enrolment, "")
                for hit in in_batch[owner]
                if hit.subject in admitted
            ]
            if not self.blockers[owner] and not self.exists[owner]:
                admitted[rows.subjects.entry(owner)] = owner
        ids = np.zeros(len(rows), np.int64)
        chosen = np.flatnonzero(np.isin(rows.subjects.codes, [*admitted.values()]))
        if len(chosen):
            format_id = gallery.collections[-1].format.id
            ids[chosen] = enrolment.enrol(
                draft, gallery.name, format_id, rows.take(chosen).detached(), enrolment.Mode.ADD
            )
        return ids


def enrol_if_new(
    engine: Engine, state: State, name: str, rows: Rows, probes: lookup.ByCollection, request: Request
) -> list[Admission]:
    """`probes` are the rows' captures in each format that the gallery has in `state`."""
    formats = [each.format for each in state.gallery(name).collections]
    if any(format.per_subject for format in formats):
        raise StateError(
            f"gallery {name!r} has a secret for each subject, so one face enrolled twice looks like "
            "two strangers; enrol_if_new cannot work on it"
        )
    limits.within("the subjects in one request", rows.subjects.entries, 1, limits.IF_NEW_SUBJECTS_MAX)
    for _ in range(_ATTEMPTS_MAX):
        attempt = _Attempt(engine, state, name, rows, probes)
        try:
            ids = attempt.run(request)
            break
        except _StaleError:
            state = engine.store.state
            if [each.format for each in state.gallery(name).collections] != formats:
                raise FormatMismatchError(
                    f"the formats of gallery {name!r} changed during the call"
                ) from None
            lookup.require_probes(state.gallery(name), probes)
    else:
        raise OverloadedError(f"gallery {name!r} grows faster than it can be searched; try again later")

    admissions, taken = [], attempt.exists
    if taken is None:
        taken = enrolment.known_among(rows.subjects, state.gallery(name).find(rows.subjects))
    for owner in dict.fromkeys(rows.subjects.codes.tolist()):
        own, nearest = ids[rows.subjects.codes == owner], dict[str, Hit]()
        for hit in () if own[0] else sorted(attempt.blockers[owner]):
            known = hit if hit.enrolment > 0 else hit._replace(enrolment=int(ids[-1 - hit.enrolment]))
            nearest.setdefault(hit.subject, known)
        candidates, exists = list(nearest.values())[:_CANDIDATES_MAX], bool(taken[owner] and not own[0])
        admissions.append(
            Admission(rows.subjects.entry(owner), own.tolist() if own[0] else [], candidates, exists)
        )
    return admissions
