"""Work out whom some staged rows are of, and the details that each of those subjects will have.

In staged rows a column that is left out, or a row that is `UNSET`, keeps what the subject has. Subjects are
known here by their code in the rows' ranked column, which is called their owner.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from veildex import names
from veildex.errors import InvalidInputError
from veildex_server.engine import editing, identities
from veildex_server.engine.staging import UNSET
from veildex_server.engine.subjects import enrolments_of
from veildex_server.engine.values import Details, Ints
from veildex_server.storage import details
from veildex_server.storage.rows import StoredRows
from veildex_server.storage.state import Gallery, Selection
from veildex_server.storage.texts import Texts

_SPECIAL = Texts.of(["", UNSET])  # These sort before every other detail,
_BLANK, _UNSET = 0, 1  # so these are their codes.

Mask = NDArray[np.bool_]


def _given(rows: StoredRows, row: int) -> Details:
    texts = {name: column[row] for name, column in rows.columns.items()}
    return details.decode({name: text for name, text in texts.items() if text != UNSET})


def _with_texts(column: Texts, texts: Mapping[int, str]) -> Texts:
    """With other texts in some rows."""
    if not texts:
        return column
    rows = np.arange(len(column))
    rows[list(texts)] = len(column) + np.arange(len(texts))
    return Texts.concatenate([column, Texts.of(list(texts.values()))]).take(rows)


def without_aliases(gallery: Gallery, rows: StoredRows, *, is_roster: bool = False) -> StoredRows:
    """Give the rows of a merged id to their subject, and join their details as the merge did.

    They join those of the subject's own rows. Failing that they join the stored ones, except in a roster.
    """
    found = gallery.mentioning("aliases", rows.subjects)
    if not found:
        return rows
    subject_of = dict(editing.holders(gallery, "aliases", rows.subjects))
    aliased = np.flatnonzero(np.isin(rows.subjects.codes, np.concatenate([each.owners for each in found])))
    renamed = {row: subject_of[rows.subjects[row]] for row in aliased.tolist()}
    subjects = _with_texts(rows.subjects, renamed).canonical()
    if not rows.columns:
        return rows.with_subjects(subjects)

    rows_by_subject = defaultdict(list)
    for row in np.flatnonzero(np.isin(subjects.codes, subjects.codes[aliased])).tolist():
        rows_by_subject[subjects[row]].append(row)
    stored = {} if is_roster else editing.people(gallery, rows_by_subject)
    texts: dict[str, dict[int, str]] = {name: {} for name in rows.columns}
    for subject, own_and_aliased in rows_by_subject.items():
        own = [row for row in own_and_aliased if row not in renamed]
        held = stored[subject].details if stored else Details()
        held = reduce(Details.updated, (_given(rows, row) for row in own), held)
        brought = (_given(rows, row) for row in own_and_aliased if row in renamed)
        for name, text in details.encode(reduce(identities.joined, brought, held)).items():
            # Where the subject's own rows disagree, `settle` is left to say so.
            if name in texts and len({rows.columns[name][row] for row in own} - {UNSET}) <= 1:
                texts[name] |= dict.fromkeys(own_and_aliased, text)
    columns = {name: _with_texts(column, texts[name]) for name, column in rows.columns.items()}
    return rows.with_subjects(subjects).with_columns(columns)


class _Detail(NamedTuple):
    """With a row for each owner."""

    before: Texts
    after: Texts

    @property
    def changed(self) -> Mask:
        changed: Mask = self.before.codes != self.after.codes
        return changed


def _settle(name: str, rows: StoredRows, stored: list[Selection]) -> _Detail:
    """As given in any of a subject's rows, or else as stored."""
    owners = rows.subjects.codes
    given = rows.columns[name] if name in rows.columns else Texts.of([UNSET]).take(owners)
    held = [each.segment.rows.column(name).take(each.positions).pruned() for each in stored]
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
            "a subject has only one, so give them the same"
        )
    return _Detail(table.recoded(before), table.recoded(after))


def _with_earlier_groups(groups: _Detail) -> _Detail:
    """Each subject stays in the groups that they were in."""
    pairs = groups.before.codes.astype(np.int64) << 32 | groups.after.codes
    distinct, pair_of_owner = np.unique(pairs, return_inverse=True)
    unions = []
    for pair in distinct.tolist():
        earlier, given = (details.decode_groups(groups.after.entry(code)) for code in divmod(pair, 1 << 32))
        unions.append(details.encode_groups(names.groups([*{*earlier, *given}])))
    table = Texts.concatenate([groups.before, Texts.of(unions).recoded(pair_of_owner)]).canonical()
    return _Detail(*map(table.recoded, np.split(table.codes, 2)))


class Settled:
    """The details of some rows' subjects, before and after. `stored` is what `Gallery.find` has of them."""

    def __init__(self, rows: StoredRows, stored: list[Selection], *, keep_groups: bool = False) -> None:
        self._stored = stored
        in_use = {*rows.columns, *(name for each in stored for name in each.segment.rows.columns)}
        self._details = {n: _settle(n, rows, stored) for n in details.DETAIL_COLUMNS if n in in_use}
        if keep_groups and stored and "groups" in rows.columns:
            self._details["groups"] = _with_earlier_groups(self._details["groups"])
        self.changed: Mask = np.zeros(rows.subjects.entries, bool)  # for each owner
        for detail in self._details.values():
            self.changed |= detail.changed

    def applied_to(self, rows: StoredRows, owners: NDArray[Any]) -> StoredRows:
        return rows.with_columns({name: each.after.take(owners) for name, each in self._details.items()})

    def first_expiring(self) -> Mask:
        """For each owner, whether they gain an expiry where they had none."""
        if not (expiry := self._details.get("expires_at")):
            return np.zeros_like(self.changed)
        gains: Mask = (expiry.before.codes == _BLANK) & expiry.changed
        return gains

    def earlier_enrolments(self, *detail_names: str) -> Ints | None:
        """Of the subjects for whom one of these details changes."""
        masks = [self._details[name].changed for name in detail_names if name in self._details]
        if not masks or not self._stored:
            return None
        changed = np.logical_or.reduce(masks)
        return enrolments_of([each.where(changed[each.owners]) for each in self._stored])


def expiries(rows: StoredRows) -> NDArray[np.float64]:
    """For each staged row. Where it gives none, that is infinite."""
    column = rows.column("expires_at")
    times = [details.decode_time(text) if text not in ("", UNSET) else np.inf for text in column.table()]
    by_row: NDArray[np.float64] = np.array(times)[column.codes]
    return by_row
