"""Enrol, replace and renew. One subject or ten million, it is the same few operations on columns."""

from dataclasses import replace
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from veildex import limits
from veildex.errors import FormatMismatchError, InvalidInputError, LimitError, SubjectNotFoundError
from veildex.templates import TemplateFormat
from veildex_server.engine.galleries import require_renewal
from veildex_server.engine.staging import UNSET
from veildex_server.kernels.jit import Ints
from veildex_server.kernels.rows import first_copies
from veildex_server.storage.draft import Draft
from veildex_server.storage.rows import DETAILS, Rows
from veildex_server.storage.state import Found, Gallery
from veildex_server.storage.texts import Texts

_SPECIAL = Texts.of(["", UNSET])  # These sort before every other detail,
_BLANK, _UNSET = 0, 1  # so these are their codes.


class Mode(IntEnum):
    ADD = 0
    REPLACE = 1
    RENEW = 2


def require_format(gallery: Gallery, format_id: str | None, mode: Mode) -> TemplateFormat:
    """The format that new templates must have."""
    format = (require_renewal(gallery) if mode == Mode.RENEW else gallery.collections)[-1].format
    if format_id not in (None, format.id):
        renewal = "the new format of " if gallery.in_renewal else "the format of "
        raise FormatMismatchError(f"the templates do not have {renewal}gallery {gallery.name!r}")
    return format


def require_all_known(gallery: Gallery, subjects: Texts, known: NDArray[np.bool_]) -> None:
    if not known.all():
        first = subjects[int(np.flatnonzero(~known[subjects.codes])[0])]
        more = f", nor {(~known).sum() - 1:,} more of those named" if (~known).sum() > 1 else ""
        raise SubjectNotFoundError(
            f"gallery {gallery.name!r} has no subject {first!r}{more}; nothing was changed"
        )


def known_among(subjects: Texts, found: list[Found]) -> NDArray[np.bool_]:
    known = np.zeros(subjects.entries, bool)
    for each in found:
        known[each.owners] = True
    return known


def _settle(name: str, rows: Rows, found: list[Found], changed: NDArray[np.bool_]) -> Texts:
    """One detail of each subject: as given in any of their rows, or else as stored. Marks who has changed."""
    given, owners = getattr(rows, name), rows.subjects.codes
    stored = [getattr(each.segment.rows, name).take(each.at).pruned() for each in found]
    if given.entries == 1 and given.entry(0) == UNSET and all(len(column.data) == 1 for column in stored):
        return Texts.blank(len(changed))
    table = Texts.concatenate([_SPECIAL, given, *stored]).canonical()
    asked, held = np.split(table.codes[len(_SPECIAL) :], [len(rows)])
    before = np.full(len(changed), _BLANK, np.uint32)
    if found:
        before[np.concatenate([each.owners for each in found])] = held
    after, is_set = before.copy(), asked != _UNSET
    after[owners[is_set]] = asked[is_set]
    if (clashes := is_set & (after[owners] != asked)).any():
        row = int(np.flatnonzero(clashes)[0])
        raise InvalidInputError(
            f"subject {rows.subjects[row]!r} has one value of {name} in row {row} and another later; "
            f"{name} belong to the subject, so give them one"
        )
    changed |= after != before
    return table.recoded(after)


def _first_copies(rows: Rows, held: list[Found]) -> Ints:
    """For each new row, the first with its subject and bits, counting the held rows and then the new."""
    if not held and rows.subjects.entries == len(rows):
        return np.arange(len(rows))
    stored = np.concatenate([rows.source[:0], *(each.segment.rows.words(each.at) for each in held)])
    owners = np.concatenate([*(each.owners for each in held), rows.subjects.codes]).astype(np.uint32)
    return first_copies(stored, rows.words(), owners)[len(stored) :]


def enrol(draft: Draft, name: str, format_id: str, rows: Rows, mode: Mode) -> Ints:
    """Returns each row's enrolment id. `rows` are as `Staging` gives them."""
    gallery, subjects = draft.state.gallery(name), rows.subjects
    require_format(gallery, format_id, mode)
    newest, found = len(gallery.collections) - 1, gallery.find(subjects)
    known = known_among(subjects, found)
    if mode == Mode.RENEW:
        require_all_known(gallery, subjects, known)
    changed = np.zeros(subjects.entries, bool)
    details = {detail: _settle(detail, rows, found, changed) for detail in DETAILS}

    def with_details(some: Rows, owners: NDArray[Any]) -> Rows:
        return replace(some, **{detail: column.take(owners) for detail, column in details.items()})  # type: ignore[arg-type]

    held = [each for each in found if each.collection == newest]
    firsts = _first_copies(rows, held)
    ids = np.concatenate([*(each.segment.rows.enrolments[each.at] for each in held), rows.enrolments])
    held_count = len(ids) - len(rows)
    fresh = np.flatnonzero(firsts == np.arange(held_count, len(ids)))
    ids[held_count + fresh] = draft.new_enrolments(len(fresh))
    added = replace(rows, enrolments=ids[held_count:])
    added = added if len(fresh) == len(rows) else added.take(fresh)
    kill, add = [], [(newest, with_details(added, added.subjects.codes))]

    given_again = np.zeros(len(ids), bool)
    given_again[firsts] = True
    counts, at = np.bincount(added.subjects.codes, minlength=subjects.entries), 0
    for each in found:
        stays = np.full(len(each.at), mode == Mode.ADD or (mode == Mode.RENEW and each.collection == newest))
        if each.collection == newest:
            stays |= given_again[at : at + len(stays)]
            at += len(stays)
        np.add.at(counts, each.owners[stays], 1)
        moves = stays & changed[each.owners]
        kill.append(each.where(moves | ~stays))
        if moves.any():
            add.append((each.collection, with_details(each.where(moves).rows, each.owners[moves])))
    require_room(subjects.entry(int(counts.argmax())), int(counts.max()))
    draft.mutate(gallery, kill=kill, add=add, subjects=int((~known).sum()))
    return ids[firsts]


def require_room(subject: str, templates: int) -> None:
    if templates > limits.SUBJECT_TEMPLATES_MAX:
        raise LimitError(
            f"a subject has at most {limits.SUBJECT_TEMPLATES_MAX:,} templates, "
            f"and {subject!r} would have {templates:,}; nothing was changed"
        )
