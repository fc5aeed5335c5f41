"""Find, list and change the subjects of a gallery, and their single enrolments."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from veildex import limits, names, results
from veildex.errors import EnrolmentNotFoundError, InvalidInputError, LimitError, SubjectNotFoundError
from veildex_server.engine.galleries import require_renewal
from veildex_server.engine.values import NO_IDS, Details, Effect
from veildex_server.kernels.jit import Ints
from veildex_server.storage.draft import Draft
from veildex_server.storage.segment import Segment
from veildex_server.storage.state import Gallery, Selection
from veildex_server.storage.texts import Texts, zero_codes

_NO_DETAILS = Details((), {}, False)


def known_among(subjects: Texts, found: Sequence[Selection]) -> NDArray[np.bool_]:
    """For each entry of a ranked column, whether `Gallery.find` found it."""
    known = np.zeros(subjects.entries, bool)
    for rows in found:
        known[rows.owners] = True
    return known


def require_all_known(gallery: Gallery, subjects: Texts, known: NDArray[np.bool_]) -> None:
    if not known.all():
        first = subjects[int(np.flatnonzero(~known[subjects.codes])[0])]
        others = int((~known).sum()) - 1
        more = f", nor {others:,} more of those named" if others else ""
        raise SubjectNotFoundError(
            f"gallery {gallery.name!r} has no subject {first!r}{more}; nothing was changed"
        )


def require_room(subject: str, templates: int) -> None:
    if templates > limits.SUBJECT_TEMPLATES_MAX:
        raise LimitError(
            f"a subject has at most {limits.SUBJECT_TEMPLATES_MAX:,} templates, "
            f"and {subject!r} would have {templates:,}; nothing was changed"
        )


def rows_of(gallery: Gallery, subject: str) -> list[Selection]:
    """A subject's live rows, of which there is at least one."""
    wanted = Texts.of([subject])
    found = gallery.find(wanted)
    if not found:
        require_all_known(gallery, wanted, known_among(wanted, found))
    return found


def row_of(gallery: Gallery, enrolment: int) -> Selection:
    for index, segment in gallery.segments():
        if enrolment <= segment.last_enrolment:
            rows = segment.live_among(np.flatnonzero(segment.rows.enrolments == enrolment))
            if len(rows):
                return Selection(index, segment, rows, zero_codes(1))
    raise EnrolmentNotFoundError(f"gallery {gallery.name!r} has no enrolment {enrolment}")


def details_of(found: Sequence[Selection]) -> Details:
    return found[0].segment.rows.details_of(found[0].positions[0])


def subject_of(row: Selection) -> str:
    return row.segment.rows.subjects[row.positions[0]]


def enrolments_of(found: Sequence[Selection]) -> Ints:
    return np.concatenate([NO_IDS, *(rows.enrolments for rows in found)])


def describe(gallery: Gallery, subject: str) -> results.Subject:
    found = rows_of(gallery, subject)
    groups, attributes, suspended = details_of(found)
    enrolments = sorted(enrolments_of(found).tolist())
    return results.Subject(subject, enrolments, list(groups or ()), attributes or {}, bool(suspended))


def _page_of(segment: Segment, after: Texts, limit: int, groups: Sequence[str] | None) -> dict[str, None]:
    page: dict[str, None] = {}
    start, step = int(segment.locate(after)[1][0]), limit
    while len(page) < limit and start < len(segment.rows):
        rows = segment.live_among(segment.by_subject[start : start + step])
        rows = rows if groups is None else rows[segment.in_groups(groups, rows)]
        codes = segment.rows.subjects.codes[rows].astype(np.int64)
        codes = codes[np.diff(codes, prepend=-1) != 0]
        # In a tail a subject may have several entries, so there the first `limit` are not enough.
        ids = segment.rows.subjects.recoded(codes[:limit] if segment.block else codes).tolist()
        page |= dict.fromkeys(ids)
        start, step = start + step, 2 * step
    return page


def page(gallery: Gallery, after: str, limit: int, groups: Sequence[str] | None, pending: bool) -> list[str]:
    collections = require_renewal(gallery)[:1] if pending else gallery.collections
    start = Texts.of([after])
    pages = [_page_of(segment, start, limit, groups) for each in collections for segment in each.segments]
    # Code points sort as their UTF-8 bytes do, and runs that are in order sort in one pass.
    return sorted(dict.fromkeys(chain(*pages)))[:limit]


def delete(draft: Draft, name: str, subjects: Texts, missing_ok: bool) -> Effect:
    """The answer is how many were deleted. `subjects` is ranked."""
    gallery = draft.state.gallery(name)
    found = gallery.find(subjects)
    known = known_among(subjects, found)
    if not missing_ok:
        require_all_known(gallery, subjects, known)
    draft.mutate(gallery, kill=found, subjects=-int(known.sum()))
    deleted = enrolments_of(found)
    return Effect(np.array([known.sum()]), about=deleted, deleted=deleted)


def delete_enrolment(draft: Draft, name: str, enrolment: int) -> Effect:
    gallery = draft.state.gallery(name)
    row = row_of(gallery, enrolment)
    siblings = np.setdiff1d(enrolments_of(rows_of(gallery, subject_of(row))), [enrolment])
    draft.mutate(gallery, kill=[row], subjects=0 if len(siblings) else -1)
    effect = Effect(about=row.enrolments, deleted=row.enrolments)
    if len(siblings):
        effect.succeeded, effect.successors = row.enrolments, siblings[:1]
    return effect


def _assign(
    draft: Draft, gallery: Gallery, found: Sequence[Selection], subject: str, details: Details, gained: int
) -> None:
    """Give rows a subject and details. They keep their enrolment ids."""
    add = [(rows.collection, rows.rows.assigned(subject, details)) for rows in found]
    draft.mutate(gallery, kill=found, add=add, subjects=gained)


def update(draft: Draft, name: str, subject: str, asked: Details) -> Effect:
    gallery = draft.state.gallery(name)
    found = rows_of(gallery, subject)
    before = details_of(found)
    after = before._replace(**{field: new for field, new in asked._asdict().items() if new is not None})
    if after != before:
        _assign(draft, gallery, found, subject, after, 0)
    enrolments = enrolments_of(found)
    return Effect(
        about=enrolments,
        suspended=enrolments if asked.suspended else None,
        resumed=enrolments if asked.suspended is False else None,
        regrouped=enrolments if after.groups != before.groups else None,
    )


def _hand_over(draft: Draft, gallery: Gallery, moving: Sequence[Selection], to: str) -> Effect:
    """Give some of one subject's rows to another. Suspension and groups follow the face.

    Attributes describe the person, so they follow only the last of that person's rows.
    """
    source, target = rows_of(gallery, subject_of(moving[0])), gallery.find(Texts.of([to]))
    moved, staying = enrolments_of(moving), enrolments_of(target)
    require_room(to, len(moved) + len(staying))
    source_is_emptied = len(moved) == len(enrolments_of(source))
    brought, held = details_of(source), details_of(target) if target else _NO_DETAILS
    attributes = dict(brought.attributes or {}) if source_is_emptied else {}
    joined = Details(
        names.groups([*{*(brought.groups or ()), *(held.groups or ())}]),
        names.attributes(attributes | dict(held.attributes or {})),
        bool(brought.suspended or held.suspended),
    )
    _assign(draft, gallery, moving, to, joined, (0 if target else 1) - source_is_emptied)
    update(draft, gallery.name, to, joined)
    both = np.concatenate((moved, staying))
    return Effect(
        about=both,
        suspended=both if joined.suspended else None,
        regrouped=both if not joined.groups == held.groups == brought.groups else None,
    )


def merge(draft: Draft, name: str, subject: str, into: str) -> Effect:
    if subject == into:
        raise InvalidInputError(f"cannot merge subject {subject!r} into themselves")
    gallery = draft.state.gallery(name)
    source = rows_of(gallery, subject)
    rows_of(gallery, into)  # Unlike a move, a merge makes no new subject.
    return _hand_over(draft, gallery, source, into)


def move(draft: Draft, name: str, enrolment: int, to: str) -> Effect:
    gallery = draft.state.gallery(name)
    row = row_of(gallery, enrolment)
    return Effect(about=row.enrolments) if subject_of(row) == to else _hand_over(draft, gallery, [row], to)
