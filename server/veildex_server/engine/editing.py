"""Read and rewrite whole subjects by their ids, any number in one step."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from veildex_server.storage import details
from veildex_server.storage.details import DETAIL_COLUMNS, Details
from veildex_server.storage.draft import Draft
from veildex_server.storage.rows import StoredRows
from veildex_server.storage.state import Gallery, Selection
from veildex_server.storage.texts import Texts


class Person(NamedTuple):
    details: Details
    enrolments: list[int]


class Identity(NamedTuple):
    """What each of a subject's rows says about them."""

    subject: str
    details: Details  # with every field


def ranked(ids: Iterable[str]) -> Texts:
    return Texts.of(list(ids)).canonical()


def people(gallery: Gallery, ids: Iterable[str]) -> dict[str, Person]:
    """Those who are enrolled."""
    wanted, found = ranked(ids), dict[str, Person]()
    id_by_code = wanted.table()
    for rows in gallery.find(wanted):
        for row, owner, enrolment in zip(rows.positions, rows.owners, rows.enrolments.tolist(), strict=True):
            id = id_by_code[owner]
            if id not in found:
                found[id] = Person(rows.segment.rows.details_of(row), [])
            found[id].enrolments.append(enrolment)
    return found


def holders(gallery: Gallery, column: str, ids: Texts) -> set[tuple[str, str]]:
    """Each entry of a ranked column that is among somebody's aliases, or marks, and who that is."""
    pairs: set[tuple[str, str]] = set()
    for rows in gallery.mentioning(column, ids):
        holding = rows.segment.rows.subjects.take(rows.positions)
        pairs.update(zip(ids.recoded(rows.owners).tolist(), holding.tolist(), strict=True))
    return pairs


def marked(gallery: Gallery, ids: Iterable[str]) -> dict[str, set[str]]:
    """For each id, enrolled or not, the ids that are marked as other people."""
    others = {id: set[str]() for id in ids}
    if any("distinct_from" in segment.rows.columns for _, segment in gallery.segments()):
        for id, person in people(gallery, others).items():
            others[id].update(person.details.distinct_from or ())
        for id, holder in holders(gallery, "distinct_from", ranked(others)):
            others[id].add(holder)
    return others


def assigned(found: list[Selection], by_owner: list[Identity]) -> list[tuple[int, StoredRows]]:
    """The rows with their owners' new identities, each after its collection. Enrolment ids stay."""
    subjects = Texts.of([each.subject for each in by_owner])
    texts = [details.encode(each.details) for each in by_owner]
    columns = {name: Texts.of([each[name] for each in texts]) for name in DETAIL_COLUMNS}
    added = []
    for each in found:
        rows = each.rows.with_subjects(subjects.take(each.owners))
        changed = (name for name, column in columns.items() if name in rows.columns or not column.is_blank)
        added.append((each.collection, rows.with_columns({n: columns[n].take(each.owners) for n in changed})))
    return added


def rewrite(draft: Draft, name: str, changes: Mapping[str, Identity]) -> None:
    """Give some subjects new identities. Those who get the same id become one."""
    if changes:
        gallery, wanted = draft.state.gallery(name), ranked(changes)
        found, by_owner = gallery.find(wanted), [changes[id] for id in wanted.table()]
        gained = len({each.subject for each in by_owner}) - len(changes)
        draft.mutate(gallery, kill=found, add=assigned(found, by_owner), subjects=gained)


def forget(draft: Draft, name: str, gone: Texts) -> None:
    """Take the entries of a ranked column out of everybody's marks. Every deletion of a subject must."""
    gallery = draft.state.gallery(name)
    if pairs := holders(gallery, "distinct_from", gone):
        changes = {}
        for holder, person in people(gallery, {holder for _, holder in pairs}).items():
            kept = tuple(id for id in person.details.distinct_from or () if (id, holder) not in pairs)
            changes[holder] = Identity(holder, person.details._replace(distinct_from=kept))
        rewrite(draft, name, changes)
