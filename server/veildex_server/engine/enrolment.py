"""Enrol, replace and renew. One subject or ten million, it is the same few operations on columns.

Subjects are known here by their code in the ranked column of the new rows, which is called their owner.
"""

import time
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from veildex.errors import EnrolmentNotFoundError, FormatMismatchError, UnsafeChangeError
from veildex.templates import TemplateFormat
from veildex_server.engine import expiry, first_people, settling
from veildex_server.engine.galleries import require_renewal
from veildex_server.engine.settling import Mask, Settled
from veildex_server.engine.subjects import enrolments_of, known_among, require_all_known, require_room
from veildex_server.engine.values import Effect, EnrolOptions, Mode
from veildex_server.kernels.jit import Ints
from veildex_server.kernels.rows import first_copies
from veildex_server.storage.details import encode_time
from veildex_server.storage.draft import Draft
from veildex_server.storage.rows import ENROLLED_AT, StoredRows
from veildex_server.storage.state import Gallery, Selection, State
from veildex_server.storage.texts import Texts


def live_formats(gallery: Gallery, mode: Mode) -> list[TemplateFormat]:
    """New templates must have the last."""
    collections = require_renewal(gallery) if mode == Mode.RENEW else gallery.collections
    return [collection.format for collection in collections]


def current(state: State, name: str, format: TemplateFormat, mode: Mode) -> Gallery:
    """The gallery, if it still takes templates of this format."""
    gallery = state.gallery(name)
    if live_formats(gallery, mode)[-1].id != format.id:
        raise FormatMismatchError(f"the formats of gallery {name!r} changed during the call")
    return gallery


@lru_cache(1)
def _time_column(second: int) -> Texts:
    return Texts.of([encode_time(second)])


def _inherited_times(gallery: Gallery, rows: StoredRows, stored: list[Selection]) -> Texts:
    """When the old rows were enrolled that a renewal's rows were made from, and whose ids they have.

    If a subject has changed since they were read, the new rows may be of a deleted or another face.
    """
    old = [each for each in stored if each.collection == 0]
    ids, owners = enrolments_of(old), np.concatenate([rows.enrolments[:0], *(each.owners for each in old)])
    held, given = ids.argsort(), rows.enrolments.argsort()
    if not (
        np.array_equal(ids[held], rows.enrolments[given])
        and np.array_equal(owners[held], rows.subjects.codes[given])
    ):
        raise EnrolmentNotFoundError(
            f"those are not the subjects' enrolments of the old format in gallery {gallery.name!r}; "
            "nothing was changed. Read them again"
        )
    times = Texts.concatenate([each.rows.column(ENROLLED_AT).pruned() for each in old])
    return times.take(held[given.argsort()])


def _count_renewal_from_templates(gallery: Gallery) -> Gallery:
    old, new = gallery.collections
    return gallery.with_collection(1, replace(new, renewals_from_templates=old.renewals_from_templates + 1))


class _Numbered(NamedTuple):
    ids: Ints  # for each row that was given
    fresh: StoredRows  # those that their subject did not have, with their ids


def _number(draft: Draft, rows: StoredRows, held: list[Selection]) -> _Numbered:
    """Give ids. Bits that the subject has already, in `held` or in an earlier row, keep the id they have."""
    if not held and rows.subjects.entries == len(rows):
        ids = draft.new_enrolments(len(rows))
        return _Numbered(ids, replace(rows, enrolments=ids))
    held_words = np.concatenate([rows.source[:0], *(each.words for each in held)])
    owners = np.concatenate([*(each.owners for each in held), rows.subjects.codes]).astype(np.uint32)
    # These count the held rows first, and then the given ones.
    first_copy = first_copies(held_words, rows.words(), owners)[len(held_words) :]
    ids = np.concatenate((enrolments_of(held), rows.enrolments))
    fresh = np.flatnonzero(first_copy == np.arange(len(held_words), len(ids)))
    ids[len(held_words) + fresh] = draft.new_enrolments(len(fresh))
    numbered = replace(rows, enrolments=ids[first_copy])
    return _Numbered(numbered.enrolments, numbered if len(fresh) == len(rows) else numbered.take(fresh))


def _staying(stored: Selection, is_newest: bool, mode: Mode, given_ids: Ints) -> Mask:
    """Which of a subject's stored rows outlast the enrolment."""
    if mode == Mode.REPLACE and is_newest:
        return np.isin(stored.enrolments, given_ids)
    return np.full(len(stored.positions), mode == Mode.ADD or (mode == Mode.RENEW and is_newest))


def _effect(rows: StoredRows, ids: Ints, going: list[Selection], settled: Settled) -> Effect:
    effect = Effect(ids, about=ids)
    effect.suspended = settled.earlier_enrolments("suspended")
    effect.regrouped = settled.earlier_enrolments("groups", "expires_at")
    if going:
        successor = np.empty(rows.subjects.entries, np.int64)
        successor[rows.subjects.codes] = ids
        effect.succeeded = enrolments_of(going)
        effect.successors = successor[np.concatenate([each.owners for each in going])]
    return effect


def _require_nobody_begins_to_expire(subjects: Texts, is_concerned: Mask) -> None:
    """A visitor who was given an employee's id would have the employee erased."""
    if is_concerned.any():
        first, count = subjects.entry(int(is_concerned.argmax())), np.count_nonzero(is_concerned)
        raise UnsafeChangeError(
            f"{first!r} is enrolled already with no expiry, and would be erased at this one ({count:,} such "
            f"in all); nothing was changed. Give a visitor an id of their own. {first_people.FORCE}"
        )


def enrol(draft: Draft, name: str, format: TemplateFormat, rows: StoredRows, options: EnrolOptions) -> Effect:
    """The answer is each row's enrolment id. `rows` are as `StagedRows` gives them."""
    gallery = current(draft.state, name, format, options.mode)
    if "expires_at" in rows.columns:
        expiries = settling.expiries(rows)
        expiry.require_not_past(expiries.min(), rows.subjects[int(expiries.argmin())])
    rows = settling.without_aliases(gallery, rows)
    subjects, newest = rows.subjects, len(gallery.collections) - 1
    stored = gallery.find(subjects)
    known = known_among(subjects, stored)
    if options.from_templates:
        times = _inherited_times(gallery, rows, stored)
        gallery = _count_renewal_from_templates(gallery)
    else:
        times = _time_column(int(time.time())).take(subjects.codes)
    if options.mode == Mode.RENEW:
        require_all_known(gallery, subjects, known)
    if not options.force:
        first_people.check(gallery, rows)
    settled = Settled(rows, stored, keep_groups=options.keep_groups)
    if stored and options.mode == Mode.ADD and not options.force:
        _require_nobody_begins_to_expire(subjects, known & settled.first_expiring())

    timed = rows.with_columns({ENROLLED_AT: times})
    ids, fresh = _number(draft, timed, [each for each in stored if each.collection == newest])
    add = [(newest, settled.applied_to(fresh, fresh.subjects.codes))]
    kill, going = [], []
    templates_by_owner = np.bincount(fresh.subjects.codes, minlength=subjects.entries)
    for each in stored:
        stays = _staying(each, each.collection == newest, options.mode, ids)
        np.add.at(templates_by_owner, each.owners[stays], 1)
        is_rewritten = stays & settled.changed[each.owners]
        kill.append(each.where(is_rewritten | ~stays))
        if not stays.all():
            going.append(each.where(~stays))
        if is_rewritten.any():
            rewritten = each.where(is_rewritten)
            add.append((each.collection, settled.applied_to(rewritten.rows, rewritten.owners)))
    fullest = int(templates_by_owner.argmax())
    require_room(subjects.entry(fullest), int(templates_by_owner[fullest]))
    draft.mutate(gallery, kill=kill, add=add, subjects=subjects.entries - int(np.count_nonzero(known)))

    effect = _effect(rows, ids, going, settled)
    if options.from_templates:  # It is known which succeeds which.
        effect.succeeded, effect.successors = rows.enrolments, ids
    effect.renewing = options.mode == Mode.RENEW
    if options.mode == Mode.REPLACE and format.per_subject:  # That is how a subject's secret is revoked.
        effect.deleted = effect.succeeded
    return effect
