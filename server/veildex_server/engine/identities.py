"""Change who is who: rename, merge, move a template, and mark two as different people.

A merged id stays as an alias. A mark may name an applicant, who was refused and so is not enrolled.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from veildex import limits, names
from veildex.errors import AlreadyExistsError, InvalidInputError, StateError, SubjectNotFoundError
from veildex_server.engine import editing, subjects
from veildex_server.engine.editing import Identity
from veildex_server.engine.values import Details, Effect, Pair
from veildex_server.storage.details import NEVER, NO_DETAILS
from veildex_server.storage.draft import Draft
from veildex_server.storage.state import Gallery


def _union(first: Iterable[str] | None, second: Iterable[str] | None) -> tuple[str, ...]:
    return tuple(sorted({*(first or ()), *(second or ())}))


def joined(held: Details, brought: Details) -> Details:
    """Of two records of one person. A field that neither has stays None."""
    expiries = [each for each in (held.expires_at, brought.expires_at) if each is not None]
    both = Details(
        names.groups(_union(held.groups, brought.groups)),
        names.attributes({**(brought.attributes or {}), **(held.attributes or {})}),
        bool(held.suspended or brought.suspended),
        NEVER if NEVER in expiries else max(expiries, default=NEVER),
        _union(held.aliases, brought.aliases),
        _union(held.distinct_from, brought.distinct_from),
    )
    return Details._make(
        None if ours is None and theirs is None else value
        for value, ours, theirs in zip(both, held, brought, strict=True)
    )


class Verdicts(NamedTuple):
    """What some verdicts change."""

    changes: dict[str, Identity]
    effect: Effect  # Its answer is how many pairs were merged, and how many marked.
    applicants: list[str]


class _Edit:
    """Some subjects, with all who have their ids as aliases or marks, as changes are made in memory."""

    def __init__(self, gallery: Gallery, ids: Iterable[str]) -> None:
        self._gallery, self._named = gallery, set(ids)
        self.alias_of = dict(editing.holders(gallery, "aliases", editing.ranked(self._named)))
        concerned = self._named | set(self.alias_of.values())
        markers = {
            holder for _, holder in editing.holders(gallery, "distinct_from", editing.ranked(concerned))
        }
        self.before = editing.people(gallery, concerned | markers)
        self.details = {id: person.details for id, person in self.before.items()}  # by the ids that remain
        self._went_to: dict[str, str] = {}
        self._overruled: set[frozenset[str]] = set()

    def now(self, id: str) -> str:
        """The id that stands for one by now."""
        id = self.alias_of.get(id, id)
        while id in self._went_to:
            id = self._went_to[id]
        return id

    def require_enrolled(self, id: str) -> None:
        if id not in self.details:
            raise SubjectNotFoundError(
                f"gallery {self._gallery.name!r} has no subject {id!r}; nothing was changed"
            )

    def free(self, id: str, for_subject: str) -> None:
        """Make an id available to a subject. If it was their alias, it is so no longer."""
        holder = self.alias_of.pop(id, None)
        if holder == for_subject:
            others = tuple(alias for alias in self.details[holder].aliases or () if alias != id)
            self.details[holder] = self.details[holder]._replace(aliases=others)
        elif holder is not None:
            raise AlreadyExistsError(f"{id!r} was merged into {holder!r}, and is their alias")

    def overrule_mark(self, first: str, second: str) -> None:
        self._overruled.add(frozenset(self.alias_of.get(id, id) for id in (first, second)))

    def fold(self, gone: str, into: str, *, as_alias: bool) -> None:
        """Either may be an id that is not enrolled."""
        brought = self.details.pop(gone, Details())
        if as_alias:
            brought = brought._replace(aliases=_union(brought.aliases, [gone]))
        self.details[into] = joined(self.details.get(into, Details()), brought)
        self._went_to[gone] = into
        self._require_room(into)

    def _require_room(self, id: str) -> None:
        aliases = self.details[id].aliases or ()
        limits.within(f"the aliases of {id!r}", len(aliases), 0, limits.SUBJECT_ALIASES_MAX)
        limits.within(f"the marks on {id!r}", len(self._marks_of(id)), 0, limits.SUBJECT_MARKS_MAX)

    def _marks_of(self, id: str) -> Sequence[str]:
        return self.details[id].distinct_from or () if id in self.details else ()

    def carry_marks_over(self) -> None:
        """Once all the folding is done."""
        for id, person in self.before.items():
            for other in person.details.distinct_from or ():
                if self.now(id) == self.now(other) and frozenset((id, other)) not in self._overruled:
                    raise StateError(
                        f"that would make one person of {id!r} and {other!r}, who are marked as different; "
                        "nothing was changed. If they are the same, merge those two"
                    )
        for id, details in self.details.items():
            others = {self.now(other) for other in self._marks_of(id)} - {id}
            self.details[id] = details._replace(distinct_from=tuple(sorted(others)))

    def mark(self, first: str, second: str) -> bool:
        """Whether the mark is new."""
        holder, other = self.now(first), self.now(second)
        if holder == other:
            raise StateError(
                f"{first!r} and {second!r} cannot be different people, since both are {holder!r}; "
                "nothing was changed. To undo a merge, move their enrolments apart"
            )
        if other in self.details and holder not in self.details:
            holder, other = other, holder
        self.require_enrolled(holder)
        if other in self._marks_of(holder) or holder in self._marks_of(other):
            return False
        marks = _union(self._marks_of(holder), [other])
        self.details[holder] = self.details[holder]._replace(distinct_from=marks)
        self._require_room(holder)
        return True

    def _enrolments_by_subject(self) -> dict[str, list[int]]:
        by_subject: dict[str, list[int]] = {}
        for id, person in self.before.items():
            by_subject.setdefault(self.now(id), []).extend(person.enrolments)
        return by_subject

    def changes(self) -> dict[str, Identity]:
        for id, enrolments in self._enrolments_by_subject().items():
            subjects.require_room(id, len(enrolments))
        after = {id: Identity(self.now(id), self.details[self.now(id)]) for id in self.before}
        grown = set(self._went_to.values())
        return {id: new for id, new in after.items() if new != (id, self.before[id].details) or id in grown}

    def effect(self) -> Effect:
        named, grown = set(map(self.now, self._named)), set(map(self.now, self._went_to))
        about, suspended, regrouped = list[int](), list[int](), list[int]()
        for id, (before, enrolments) in self.before.items():
            after = self.details[self.now(id)]
            about += enrolments if self.now(id) in named else []
            suspended += enrolments if self.now(id) in grown and after.suspended else []
            regrouped += enrolments if after.groups != before.groups else []
        return Effect(
            about=np.array(about, np.int64),
            suspended=np.array(suspended, np.int64),
            regrouped=np.array(regrouped, np.int64),
        )


def weigh(gallery: Gallery, same: Sequence[Pair], different: Sequence[Pair]) -> Verdicts:
    """The second of each pair in `same` is merged into the first. Verdicts that hold already do nothing."""
    named = {id for pair in (*same, *different) for id in pair}
    edit, merged = _Edit(gallery, named), 0
    applicants = sorted(named - edit.before.keys() - edit.alias_of.keys())
    for first, second in same:
        if first == second:
            raise InvalidInputError(f"cannot merge subject {first!r} into themselves")
        into, gone = edit.now(first), edit.now(second)
        edit.require_enrolled(into)
        edit.overrule_mark(first, second)
        if into == first and gone != second:  # Whoever has outlasted one merge outlasts the next.
            into, gone = gone, into
        if into != gone:
            edit.fold(gone, into, as_alias=True)
            merged += 1
    edit.carry_marks_over()
    marked = sum(edit.mark(*pair) for pair in different)
    effect = edit.effect()
    effect.answer, effect.is_counts = np.array([merged, marked]), True
    return Verdicts(edit.changes(), effect, applicants)


def merge(draft: Draft, name: str, subject: str, into: str) -> Effect:
    gallery = draft.state.gallery(name)
    if subject != into:  # `weigh` refuses that.
        subjects.rows_of(gallery, subject)
        subjects.rows_of(gallery, into)
    verdicts = weigh(gallery, [(into, subject)], [])
    editing.rewrite(draft, name, verdicts.changes)
    return verdicts.effect


def _hand_over(draft: Draft, gallery: Gallery, subject: str, to: str) -> Effect:
    """All that a subject has goes to another id, and their own is forgotten."""
    edit = _Edit(gallery, (subject, to))
    edit.free(to, subject)
    edit.overrule_mark(subject, to)
    edit.fold(subject, to, as_alias=False)
    edit.carry_marks_over()
    editing.rewrite(draft, gallery.name, edit.changes())
    return edit.effect()


def rename(draft: Draft, name: str, subject: str, to: str) -> Effect:
    gallery = draft.state.gallery(name)
    subjects.rows_of(gallery, subject)
    if gallery.find(editing.ranked([to])):
        raise AlreadyExistsError(
            f"gallery {name!r} has a subject {to!r} already; if they are one person, merge them"
        )
    return _hand_over(draft, gallery, subject, to)


def move(draft: Draft, name: str, enrolment: int, to: str) -> Effect:
    """Groups and suspension follow the face. The rest follows only the last of a person's templates."""
    gallery = draft.state.gallery(name)
    row = subjects.row_of(gallery, enrolment)
    source = subjects.subject_of(row)
    if source == to:
        return Effect(about=row.enrolments)
    edit = _Edit(gallery, (source, to))
    if len(edit.before[source].enrolments) == 1:
        return _hand_over(draft, gallery, source, to)

    edit.free(to, source)
    brought = edit.details[source]
    held, staying = edit.before.get(to, (NO_DETAILS._replace(expires_at=brought.expires_at), []))
    subjects.require_room(to, len(staying) + 1)
    details = joined(held, Details(brought.groups, suspended=brought.suspended))
    if staying:
        edit.details[to] = details
    editing.rewrite(draft, name, edit.changes())
    gallery = draft.state.gallery(name)
    moving = [subjects.row_of(gallery, enrolment)]
    moved = editing.assigned(moving, [Identity(to, details)])
    draft.mutate(gallery, kill=moving, add=moved, subjects=0 if staying else 1)
    both = np.array([enrolment, *staying])
    return Effect(
        about=both,
        suspended=both if details.suspended else None,
        regrouped=both if not details.groups == held.groups == brought.groups else None,
    )
