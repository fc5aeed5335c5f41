"""Make a gallery equal a roster. The difference is found outside the writer, and again inside if need be."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from veildex import results
from veildex.errors import UnsafeChangeError
from veildex_server.engine import editing, enrolment, expiry, labels, settling, subjects
from veildex_server.engine.first_people import FORCE
from veildex_server.engine.settling import Mask, Settled
from veildex_server.engine.staging import UNSET, StagedRoster
from veildex_server.engine.values import (
    NO_IDS,
    CallerCheck,
    Details,
    Effect,
    EnrolOptions,
    Mode,
    SyncOptions,
    WriteIdentity,
)
from veildex_server.engine.writer import Writer
from veildex_server.index.join import Criteria, Join
from veildex_server.index.searcher import Searcher
from veildex_server.kernels.rows import first_copies
from veildex_server.storage.details import is_suspended
from veildex_server.storage.draft import Draft
from veildex_server.storage.rows import StoredRows
from veildex_server.storage.state import Gallery, Selection
from veildex_server.storage.store import Store
from veildex_server.storage.texts import Texts, zero_codes

_REMOVED_SHARE_MAX, _REMOVED_ALWAYS_ALLOWED = 0.1, 10
_COMPARED_OWNERS = 1 << 14  # at a time, so that their templates stay in the cache
_RENAME_PAIRS_MAX = 1 << 33  # of a joiner's template and a leaver's: some seconds' work
_RENAME_LEAVERS = 1 << 16  # at a time
_NO_MATCH = 1 << 62
_LISTED_BYTES_MAX = 1 << 19
_LISTED_RENAMES_MAX = 1000


def _ranked_part(rows: StoredRows, chosen: Mask) -> StoredRows:
    part = rows.take(np.flatnonzero(chosen))
    return part.with_subjects(part.subjects.canonical())


def _among(ids: Texts, rows: NDArray[Any]) -> Mask:
    """For each entry, whether one of these rows has it."""
    is_there = np.zeros(ids.entries, bool)
    is_there[ids.codes[rows]] = True
    return is_there


def _unexpired(rows: StoredRows, now: float) -> StoredRows:
    """A roster may go on listing visitors whose time is up."""
    if "expires_at" not in rows.columns:
        return rows
    has_expired = settling.expiries(rows) <= now
    if not has_expired.any():
        return rows
    # Somebody who has come back has a later row. Otherwise a row that gives no expiry shares the others'.
    goes_on = _among(rows.subjects, ~has_expired & ~rows.columns["expires_at"].containing(UNSET))
    is_over = _among(rows.subjects, has_expired) & ~goes_on
    return _ranked_part(rows, ~has_expired & ~is_over[rows.subjects.codes])


def _as_a_spreadsheet_leaves_it(id: str) -> str:
    return id.strip().casefold().removesuffix(".0").lstrip("0")


def _compare_templates(given: StoredRows, stored: Sequence[Selection], newest: int) -> tuple[Mask, Mask]:
    """For each owner: whether a given template is not stored, and whether a stored one is not given."""
    gains, loses = np.zeros((2, given.subjects.entries), bool)
    for each in stored:
        loses[each.owners] |= each.collection != newest
    stored = [each for each in stored if each.collection == newest]
    by_owner = given.subjects.order()
    owners_in_order = given.subjects.codes[by_owner].astype(np.int64)
    for first in range(0, len(gains), _COMPARED_OWNERS):
        bounds = first, first + _COMPARED_OWNERS
        rows = by_owner[slice(*owners_in_order.searchsorted(bounds))]
        if not len(rows):
            continue
        held = [each.where(np.arange(*each.owners.searchsorted(bounds))) for each in stored]
        held_words = np.concatenate([given.source[:0], *(each.words for each in held)])
        owners = np.concatenate([*(each.owners for each in held), given.subjects.codes[rows]])
        copies = first_copies(held_words, given.words(rows), (owners - first).astype(np.uint32))
        is_held, is_given = np.zeros((2, len(copies)), bool)
        is_held[copies[: len(held_words)]] = is_given[copies[len(held_words) :]] = True
        gains[owners[~is_held[copies]]] = loses[owners[~is_given[copies]]] = True
    return gains, loses


def _unlisted(gallery: Gallery, listed: Sequence[Selection]) -> list[Selection]:
    by_segment, others = {each.segment.number: each.positions for each in listed}, []
    for index, segment in gallery.segments():
        is_unlisted = np.ones(len(segment.rows), bool)
        is_unlisted[by_segment.get(segment.number, NO_IDS)] = False
        if len(rows := segment.live_among(np.flatnonzero(is_unlisted))):
            others.append(Selection(index, segment, rows, zero_codes(len(rows))))
    return others


class _Rename(NamedTuple):
    leaver: str
    was_suspended: bool


class _Difference:
    """Between one snapshot of a gallery and a roster. Its masks have a value for each of the listed."""

    def __init__(self, gallery: Gallery, roster: StoredRows, now: float) -> None:
        self.gallery = gallery
        rows = _unexpired(roster, now)
        assert rows.positions is not None
        with_templates = np.flatnonzero(rows.positions != StagedRoster.NO_TEMPLATE)
        id_has_templates = _among(rows.subjects, with_templates)[rows.subjects.codes]
        rows = settling.without_aliases(gallery, rows, is_roster=True)
        self._listed, self._stored = rows.subjects, gallery.find(rows.subjects)
        self._settled = Settled(rows, self._stored)
        given = rows.take(with_templates)
        self._given = self._settled.applied_to(given, given.subjects.codes)

        known, has_templates = (
            subjects.known_among(self._listed, self._stored),
            _among(self._listed, with_templates),
        )
        # Of a merged subject, one id may bring templates while another keeps its own.
        self._keeps_templates = _among(self._listed, ~id_has_templates)
        gains, loses = _compare_templates(given, self._stored, len(gallery.collections) - 1)
        self.added, self.missing = ~known & has_templates, ~known & ~has_templates
        self.replaced = known & (gains | (loses & ~self._keeps_templates))
        self.updated = known & ~self.replaced & self._settled.changed
        self._leaving = _unlisted(gallery, self._stored)
        ids = (each.segment.rows.subjects.take(each.positions).pruned() for each in self._leaving)
        self.leavers = Texts.concatenate([Texts.of([]), *ids]).canonical()

    def rows_of(self, owners: Mask) -> StoredRows:
        return _ranked_part(self._given, owners[self._given.subjects.codes])

    def ids_of(self, owners: Mask) -> Texts:
        return self._listed.recoded(np.flatnonzero(owners)).pruned()

    def require_ids_intact(self) -> None:
        """Whoever is listed by a mangled id and with no template would be deleted for good."""
        if not (self.leavers.entries and self.missing.any()):
            return
        leavers = {_as_a_spreadsheet_leaves_it(id): id for id in self.leavers.table()}
        for id in self.ids_of(self.missing).table():
            if leaver := leavers.get(_as_a_spreadsheet_leaves_it(id)):
                raise UnsafeChangeError(
                    f"the roster lists {id!r}, who is not enrolled, and would remove {leaver!r}; a "
                    f"spreadsheet may have changed the ids. Nothing was changed. {FORCE}"
                )

    def likely_renames(self, check_caller: CallerCheck) -> dict[str, _Rename]:
        """By joiner: the nearest leaver who matches, or a suspended one if any does."""
        newest, threshold = len(self.gallery.collections) - 1, self.gallery.thresholds[-1]
        parts = [each.rows for each in self._leaving if each.collection == newest]
        if not parts or not self.added.any():
            return {}
        joiners, leavers = self.rows_of(self.added), StoredRows.concatenate([p.detached() for p in parts])
        suspended = is_suspended(leavers.column("suspended"))
        compared = np.argsort(~suspended, kind="stable")
        compared = compared[: max(_RENAME_PAIRS_MAX // len(joiners), int(suspended.sum()))]
        format, words = self.gallery.collections[newest].format, joiners.words()
        criteria = Criteria(format.bits, format.symbol_bits, threshold or 0, recall=1.0)
        # One number orders a joiner's matches: suspended or not, then the distance, then the leaver's row.
        best = np.full(joiners.subjects.entries, _NO_MATCH)
        for first in range(0, len(compared), _RENAME_LEAVERS):
            some = compared[first : first + _RENAME_LEAVERS]
            for pairs in Join(leavers.words(some), criteria).pairs(words):
                check_caller()
                rows = some[pairs.rows]
                ranks = (~suspended[rows]).astype(np.int64) << 48 | pairs.distances << 32 | rows
                np.minimum.at(best, joiners.subjects.codes[pairs.probes], ranks)
        renames = {
            joiners.subjects.entry(owner): _Rename(leavers.subjects[rank & 0xFFFFFFFF], not rank >> 48)
            for owner, rank in enumerate(best.tolist())
            if rank != _NO_MATCH
        }
        marked = editing.marked(self.gallery, renames)
        return {joiner: each for joiner, each in renames.items() if each.leaver not in marked[joiner]}

    def apply(self, draft: Draft, renames: dict[str, _Rename], force: bool) -> Effect:
        """The draft has the very gallery that was compared. The answer is the counts."""
        name, settled, format = self.gallery.name, self._settled, self.gallery.collections[-1].format
        updating = [each.where(self.updated[each.owners]) for each in self._stored]
        if self.updated.any():
            rewritten = [(each.collection, settled.applied_to(each.rows, each.owners)) for each in updating]
            draft.mutate(self.gallery, kill=updating, add=rewritten)

        def enrol(owners: Mask, mode: Mode) -> Effect:
            options = EnrolOptions(mode, force=force or mode == Mode.ADD)  # A roster may begin an expiry.
            return (
                enrolment.enrol(draft, name, format, self.rows_of(owners), options)
                if owners.any()
                else Effect()
            )

        enrolling = self.added | self.replaced
        gained = enrol(enrolling & self._keeps_templates, Mode.ADD).answer
        effect = enrol(enrolling & ~self._keeps_templates, Mode.REPLACE)
        deleted = subjects.enrolments_of(self._leaving)
        if len(deleted):
            subjects.delete(draft, name, self.leavers, missing_ok=False)
        # A new id must not end a suspension.
        suspects = editing.people(draft.state.gallery(name), (j for j in renames if renames[j].was_suspended))
        suspension = Details(suspended=True)
        changes = {
            id: editing.Identity(id, each.details.updated(suspension)) for id, each in suspects.items()
        }
        editing.rewrite(draft, name, changes)

        effect.about = np.concatenate((effect.answer, gained, subjects.enrolments_of(updating), deleted))
        effect.deleted = deleted if effect.deleted is None else np.concatenate((effect.deleted, deleted))
        effect.suspended = settled.earlier_enrolments("suspended")
        effect.regrouped = settled.earlier_enrolments("groups", "expires_at")
        effect.answer = np.array([ids.entries for ids in self.by_kind().values()])
        effect.is_counts = True
        return effect

    def by_kind(self) -> dict[str, Texts]:
        """In the order of `results.ROSTER_KINDS`. Each column's entries are the subjects."""
        others = {kind: self.ids_of(getattr(self, kind)) for kind in ("replaced", "updated", "missing")}
        return {"added": self.ids_of(self.added), "removed": self.leavers, **others}


def _first_ids(ids: Texts) -> list[str]:
    # A message spends up to three bytes on an id besides its text, and the column one.
    sizes = ids.offsets[1:] + 2 * np.arange(1, ids.entries + 1)
    return ids.recoded(np.arange(sizes.searchsorted(_LISTED_BYTES_MAX, "right"))).tolist()


class Sync:
    """One call's work."""

    def __init__(self, staged: StagedRoster, options: SyncOptions) -> None:
        self._staged, self._options, self._rows = staged, options, staged.rows()
        self._difference: _Difference | None = None
        self._renames: dict[str, _Rename] = {}

    def _max_removed(self, gallery: Gallery) -> int:
        by_default = max(int(_REMOVED_SHARE_MAX * gallery.subjects), _REMOVED_ALWAYS_ALLOWED)
        return by_default if self._options.max_removed is None else self._options.max_removed

    def _compare(self, gallery: Gallery, check_caller: CallerCheck) -> _Difference:
        self._difference = difference = _Difference(gallery, self._rows, time.time())
        removed, allowed = difference.leavers.entries, self._max_removed(gallery)
        if removed > allowed and not self._options.dry_run:
            raise UnsafeChangeError(
                f"the roster would remove {removed:,} of the {gallery.subjects:,} subjects of gallery "
                f"{gallery.name!r}, such as {difference.leavers.entry(0)!r}, and the limit is {allowed:,}; "
                f"nothing was changed. If the roster is whole, give max_removed or --max-removed {removed}"
            )
        if not self._options.force:
            difference.require_ids_intact()
        self._renames = difference.likely_renames(check_caller)
        return difference

    def _apply(self, draft: Draft) -> Effect:
        gallery = enrolment.current(draft.state, self._staged.gallery, self._staged.format, Mode.REPLACE)
        difference = self._difference
        if difference is None or difference.gallery is not gallery:
            difference = self._compare(gallery, lambda: None)
        return difference.apply(draft, self._renames, self._options.force)

    def run(
        self, store: Store, searcher: Searcher, writer: Writer, request: WriteIdentity
    ) -> tuple[results.RosterChanges, Effect]:
        name, options = self._staged.gallery, self._options
        with store.snapshot() as state:
            gallery = expiry.present(enrolment.current(state, name, self._staged.format, Mode.REPLACE))
            if options.dry_run or not writer.has_seen(name, request):
                difference = self._compare(gallery, request.check)
                if not options.force and difference.replaced.any():
                    rows = difference.rows_of(difference.replaced)
                    labels.check(searcher, gallery, rows, None, Mode.REPLACE, request.check)
            effect = Effect() if options.dry_run else writer.write(self._apply, name, request)

        if effect.repeated or self._difference is None:  # A receipt names nobody.
            counts, listed = effect.answer.tolist(), [list[str]() for _ in results.ROSTER_KINDS]
        else:
            by_kind = self._difference.by_kind().values()
            counts, listed = [ids.entries for ids in by_kind], list(map(_first_ids, by_kind))
        renames = [results.LikelyRename(each.leaver, joiner) for joiner, each in self._renames.items()]
        changes = results.RosterChanges(
            **dict(zip(results.ROSTER_KINDS, listed, strict=True)),
            counts=dict(zip(results.ROSTER_KINDS, counts, strict=True)),
            likely_renames=renames[:_LISTED_RENAMES_MAX],
            max_removed=self._max_removed(gallery),
        )
        return changes, effect
