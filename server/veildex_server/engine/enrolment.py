"""Enrol, replace and renew. One subject or ten million, it is the same few operations on columns.

Subjects are known here by their code in the ranked column of the new rows, which is called their owner.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from veildex import names
from veildex.errors import FormatMismatchError, InvalidInputError
from veildex.templates import TemplateFormat
from veildex_server.engine import first_people
from veildex_server.engine.galleries import require_renewal
from veildex_server.engine.staging import UNSET
from veildex_server.engine.subjects import enrolments_of, known_among, require_all_known, require_room
from veildex_server.engine.values import Effect, EnrolOptions, Mode
from veildex_server.kernels.jit import Ints
from veildex_server.kernels.rows import first_copies
from veildex_server.storage import details
from veildex_server.storage.draft import Draft
from veildex_server.storage.rows import StoredRows
from veildex_server.storage.state import Gallery, Selection, State
from veildex_server.storage.texts import Texts

_SPECIAL = Texts.of(["", UNSET])  # These sort before every other detail,
_BLANK, _UNSET = 0, 1  # so these are their codes.

Mask = NDArray[np.bool_]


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


class _Settled(NamedTuple):
    """One detail, with a row for each owner."""

    before: Texts
    after: Texts

    @property
    def changed(self) -> Mask:
        changed: Mask = self.before.codes != self.after.codes
        return changed


def _settle(name: str, rows: StoredRows, stored: list[Selection]) -> _Settled | None:
    """One detail of each subject: as given in any of their rows, or else as stored. None if all are blank."""
    given: Texts = getattr(rows, name)
    owners = rows.subjects.codes
    held = [getattr(each.segment.rows, name).take(each.positions).pruned() for each in stored]
    if given.entries == 1 and given.entry(0) == UNSET and all(column.is_blank for column in held):
        return None
    table = Texts.concatenate([_SPECIAL, given, *held]).canonical()
    given_codes, held_codes = np.split(table.codes[len(_SPECIAL) :], [len(rows)])
    before = np.full(rows.subjects.entries, _BLANK, np.uint32)
    if stored:
        before[np.concatenate([each.owners for each in stored])] = held_codes
    after, is_set = before.copy(), given_codes != _UNSET
    after[owners[is_set]] = given_codes[is_set]
    if (clashes := is_set & (after[owners] != given_codes)).any():
        row = int(np.flatnonzero(clashes)[0])
        raise InvalidInputError(
            f"subject {rows.subjects[row]!r} has one value of {name} in row {row} and another later; "
            f"{name} belong to the subject, so give them one"
        )
    return _Settled(table.recoded(before), table.recoded(after))


def _with_earlier_groups(groups: _Settled) -> _Settled:
    """Each subject stays in the groups that they were in."""
    pairs = groups.before.codes.astype(np.int64) << 32 | groups.after.codes
    distinct, pair_of_owner = np.unique(pairs, return_inverse=True)
    unions = []
    for pair in distinct.tolist():
        earlier, given = (details.decode_groups(groups.after.entry(code)) for code in divmod(pair, 1 << 32))
        unions.append(details.encode_groups(names.groups([*{*earlier, *given}])))
    table = Texts.concatenate([groups.before, Texts.of(unions).recoded(pair_of_owner)]).canonical()
    return _Settled(*map(table.recoded, np.split(table.codes, 2)))


def _with_details(rows: StoredRows, owners: NDArray[Any], settled: Mapping[str, _Settled]) -> StoredRows:
    columns = dict.fromkeys(details.DETAIL_COLUMNS, Texts.blank(len(rows)))
    return rows.with_columns(columns | {name: each.after.take(owners) for name, each in settled.items()})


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


def _effect(
    rows: StoredRows,
    ids: Ints,
    stored: list[Selection],
    going: list[Selection],
    settled: Mapping[str, _Settled],
) -> Effect:
    def earlier_enrolments(detail: str) -> Ints | None:
        if detail not in settled:
            return None
        changed = settled[detail].changed
        return enrolments_of([each.where(changed[each.owners]) for each in stored])

    effect = Effect(ids, about=ids)
    if stored:
        effect.suspended, effect.regrouped = earlier_enrolments("suspended"), earlier_enrolments("groups")
    if going:
        successor = np.empty(rows.subjects.entries, np.int64)
        successor[rows.subjects.codes] = ids
        effect.succeeded = enrolments_of(going)
        effect.successors = successor[np.concatenate([each.owners for each in going])]
    return effect


def enrol(draft: Draft, name: str, format: TemplateFormat, rows: StoredRows, options: EnrolOptions) -> Effect:
    """The answer is each row's enrolment id. `rows` are as `StagedRows` gives them."""
    gallery, subjects = current(draft.state, name, format, options.mode), rows.subjects
    newest, stored = len(gallery.collections) - 1, gallery.find(subjects)
    known = known_among(subjects, stored)
    if options.mode == Mode.RENEW:
        require_all_known(gallery, subjects, known)
    if not options.force:
        first_people.check(gallery, rows)

    settled = {column: found for column in details.DETAIL_COLUMNS if (found := _settle(column, rows, stored))}
    if options.keep_groups and stored and "groups" in settled:
        settled["groups"] = _with_earlier_groups(settled["groups"])
    has_new_details = np.zeros(subjects.entries, bool)
    for detail in settled.values():
        has_new_details |= detail.changed

    ids, fresh = _number(draft, rows, [each for each in stored if each.collection == newest])
    add = [(newest, _with_details(fresh, fresh.subjects.codes, settled))]
    kill, going = [], []
    templates_by_owner = np.bincount(fresh.subjects.codes, minlength=subjects.entries)
    for each in stored:
        stays = _staying(each, each.collection == newest, options.mode, ids)
        np.add.at(templates_by_owner, each.owners[stays], 1)
        is_rewritten = stays & has_new_details[each.owners]
        kill.append(each.where(is_rewritten | ~stays))
        if not stays.all():
            going.append(each.where(~stays))
        if is_rewritten.any():
            rewritten = each.where(is_rewritten)
            add.append((each.collection, _with_details(rewritten.rows, rewritten.owners, settled)))
    fullest = int(templates_by_owner.argmax())
    require_room(subjects.entry(fullest), int(templates_by_owner[fullest]))
    draft.mutate(gallery, kill=kill, add=add, subjects=subjects.entries - int(np.count_nonzero(known)))

    effect = _effect(rows, ids, stored, going, settled)
    effect.renewing = options.mode == Mode.RENEW
    if options.mode == Mode.REPLACE and format.per_subject:  # That is how a subject's secret is revoked.
        effect.deleted = effect.succeeded
    return effect
