"""Find, list and change the subjects of a gallery, and their single enrolments."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from veildex.errors import EnrolmentNotFoundError, InvalidInputError
from veildex_server.engine.enrolment import known_among, require_all_known, require_room
from veildex_server.engine.galleries import require_renewal
from veildex_server.kernels.jit import Ints
from veildex_server.storage.draft import Draft
from veildex_server.storage.rows import DETAILS
from veildex_server.storage.segment import Segment
from veildex_server.storage.state import Found, Gallery
from veildex_server.storage.texts import Texts, zero_codes


def rows_of(gallery: Gallery, subject: str) -> list[Found]:
    """A subject's live rows, of which there is at least one."""
    wanted = Texts.of([subject])
    found = gallery.find(wanted)
    if not found:
        require_all_known(gallery, wanted, known_among(wanted, found))
    return found


def details_of(found: Found) -> dict[str, str]:
    return {name: getattr(found.segment.rows, name)[found.at[0]] for name in DETAILS}


def subject_of(found: Found) -> str:
    return found.segment.rows.subjects[found.at[0]]


def row_of(gallery: Gallery, enrolment: int) -> Found:
    for place, segment in gallery.segments():
        if enrolment <= segment.last_enrolment:
            rows = segment.live_among(np.flatnonzero(segment.rows.enrolments == enrolment))
            if len(rows):
                return Found(place, segment, rows, zero_codes(1))
    raise EnrolmentNotFoundError(f"gallery {gallery.name!r} has no enrolment {enrolment}")


def _count(found: Sequence[Found]) -> int:
    return sum(len(each.at) for each in found)


def _page_of(segment: Segment, after: Texts, limit: int, groups: Sequence[str] | None) -> dict[str, None]:
    start, step, page = int(segment.locate(after)[1][0]), limit, dict[str, None]()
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
    collections, start = require_renewal(gallery)[:1] if pending else gallery.collections, Texts.of([after])
    pages = [_page_of(segment, start, limit, groups) for each in collections for segment in each.segments]
    # Code points sort as their UTF-8 bytes do, and runs that are in order sort in one pass.
    return sorted(dict.fromkeys(chain(*pages)))[:limit]


def delete(draft: Draft, name: str, subjects: Texts, missing_ok: bool) -> Ints:
    """Returns how many were deleted. `subjects` is ranked."""
    gallery = draft.state.gallery(name)
    found = gallery.find(subjects)
    known = known_among(subjects, found)
    if not missing_ok:
        require_all_known(gallery, subjects, known)
    draft.mutate(gallery, kill=found, subjects=-int(known.sum()))
    return np.array([known.sum()])


def delete_enrolment(draft: Draft, name: str, enrolment: int) -> None:
    gallery = draft.state.gallery(name)
    row = row_of(gallery, enrolment)
    draft.mutate(gallery, kill=[row], subjects=-(_count(rows_of(gallery, subject_of(row))) == 1))


def _rewrite(
    draft: Draft, gallery: Gallery, found: Sequence[Found], texts: Mapping[str, str], subjects: int
) -> None:
    """Give rows another subject or other details. They keep their enrolment ids."""
    add = []
    for each in found:
        columns = {name: Texts.of([text]).take(each.at) for name, text in texts.items()}
        add.append((each.collection, replace(each.rows, **columns)))  # type: ignore[arg-type]
    draft.mutate(gallery, kill=found, add=add, subjects=subjects)


def update(draft: Draft, name: str, subject: str, details: Mapping[str, str]) -> None:
    gallery = draft.state.gallery(name)
    found = rows_of(gallery, subject)
    if not details.items() <= details_of(found[0]).items():
        _rewrite(draft, gallery, found, details, 0)


def merge(draft: Draft, name: str, subject: str, into: str) -> None:
    if subject == into:
        raise InvalidInputError(f"cannot merge subject {subject!r} into themselves")
    gallery = draft.state.gallery(name)
    source, target = rows_of(gallery, subject), rows_of(gallery, into)
    require_room(into, _count(source) + _count(target))
    details = details_of(target[0])
    _rewrite(draft, gallery, source, {"subjects": into, **details}, -1)
    if details_of(source[0])["suspended"]:  # A merge must not let a barred face in.
        update(draft, name, into, {"suspended": "1"})


def move(draft: Draft, name: str, enrolment: int, to: str) -> None:
    gallery = draft.state.gallery(name)
    row, target = row_of(gallery, enrolment), gallery.find(Texts.of([to]))
    if subject_of(row) != to:
        require_room(to, _count(target) + 1)
        details = details_of(target[0]) if target else dict.fromkeys(DETAILS, "")
        emptied = _count(rows_of(gallery, subject_of(row))) == 1
        _rewrite(draft, gallery, [row], {"subjects": to, **details}, (not target) - emptied)
