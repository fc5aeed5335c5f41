"""Find, list, update and delete the subjects of a gallery. `identities` changes who is who."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from veildex import limits, moments, results
from veildex.errors import EnrolmentNotFoundError, LimitError, SubjectNotFoundError
from veildex_server.engine import editing
from veildex_server.engine.galleries import require_renewal
from veildex_server.engine.values import NO_IDS, Details, Effect
from veildex_server.kernels.jit import Ints
from veildex_server.storage.details import decode_time
from veildex_server.storage.draft import Draft
from veildex_server.storage.rows import ENROLLED_AT
from veildex_server.storage.segment import Segment
from veildex_server.storage.state import Gallery, Selection
from veildex_server.storage.texts import Texts, zero_codes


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
        for _, holder in editing.holders(gallery, "aliases", Texts.of([first])):
            more = f" (who was merged into {holder!r}){more}"
        raise SubjectNotFoundError(
            f"gallery {gallery.name!r} has no subject {first!r}{more}; nothing was changed"
        )


def require_room(subject: str, templates: int) -> None:
    if templates > limits.SUBJECT_TEMPLATES_MAX:
        raise LimitError(
            f"a subject has at most {limits.SUBJECT_TEMPLATES_MAX:,} templates, "
            f"and {subject!r} would have {templates:,}; nothing was changed"
        )


def rows_of(gallery: Gallery, subject: str, groups: Sequence[str] | None = None) -> list[Selection]:
    """A subject's live rows, of which there is at least one. With `groups`, they must be in one of them."""
    wanted = Texts.of([subject])
    found = gallery.find(wanted)
    if groups is not None and not (found and found[0].segment.in_groups(groups, found[0].positions)[0]):
        raise SubjectNotFoundError(f"gallery {gallery.name!r} has no subject {subject!r} in those groups")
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


def describe(gallery: Gallery, subject: str, groups: Sequence[str] | None = None) -> results.Subject:
    """With `groups` it shows no marks, which may name people outside them."""
    found = rows_of(gallery, subject, groups)
    details = details_of(found)
    return results.Subject(
        subject,
        sorted(enrolments_of(found).tolist()),
        list(details.groups or ()),
        details.attributes or {},
        bool(details.suspended),
        moments.from_seconds(details.expires_at),
        list(details.aliases or ()),
        sorted(editing.marked(gallery, [subject])[subject]) if groups is None else [],
    )


def enrolment_times(gallery: Gallery, subject: str) -> list[float]:
    """In the order of the enrolment ids. Release 0.1.0 kept none, which shows as 0."""
    times: dict[int, float] = {}
    for rows in rows_of(gallery, subject):
        texts = rows.rows.column(ENROLLED_AT).tolist()
        times.update(zip(rows.enrolments.tolist(), map(decode_time, texts), strict=True))
    return [times[enrolment] for enrolment in sorted(times)]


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
    accounted_for = known | missing_ok
    for rows in gallery.mentioning("aliases", subjects):  # Passing over one would leave its face enrolled.
        accounted_for[rows.owners] = np.isin(rows.enrolments, enrolments_of(found))
    require_all_known(gallery, subjects, accounted_for)
    draft.mutate(gallery, kill=found, subjects=-int(known.sum()))
    editing.forget(draft, name, subjects)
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
    else:
        editing.forget(draft, name, Texts.of([subject_of(row)]))
    return effect


def update(draft: Draft, name: str, subject: str, asked: Details) -> Effect:
    found = rows_of(draft.state.gallery(name), subject)
    before = details_of(found)
    after = before.updated(asked)
    if after != before:
        editing.rewrite(draft, name, {subject: editing.Identity(subject, after)})
    enrolments = enrolments_of(found)
    is_regrouped = (after.groups, after.expires_at) != (before.groups, before.expires_at)
    return Effect(
        about=enrolments,
        suspended=enrolments if asked.suspended else None,
        resumed=enrolments if asked.suspended is False else None,
        regrouped=enrolments if is_regrouped else None,
    )
