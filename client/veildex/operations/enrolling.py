"""The requests that enrol, renew, sync and delete, cut to the size of a message."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from typing import Any, NamedTuple

from veildex import limits, moments, names, wire
from veildex.errors import InvalidInputError
from veildex.moments import Expiry
from veildex.results import Listed, Rows
from veildex.templates import Templates
from veildex.v1 import gallery_pb2 as pb

Groups = str | Iterable[str] | Sequence[Sequence[str] | None] | None
Attributes = Mapping[str, str] | Sequence[Mapping[str, str] | None] | None
Expiries = Expiry | Sequence[Expiry | None] | None
PROMPT_ROWS_MAX = 10_000  # A larger enrolment or deletion has no deadline.


class Labels:
    """A caller's subjects and details, each given once for all rows or as a value for each."""

    def __init__(
        self,
        subjects: str | Iterable[str],
        groups: Groups = None,
        attributes: Attributes = None,
        expires_at: Expiries = None,
    ) -> None:
        self._subjects = _rereadable(subjects)
        self._groups = _rereadable(groups)
        self._attributes = _rereadable(attributes)
        self._expires_at = _rereadable(expires_at)

    def rows(self, templates: Templates) -> Rows:
        count = len(templates)
        return Rows(
            _subjects_by_row(self._subjects, count),
            templates,
            _groups_by_row(self._groups, count),
            _values_by_row(self._attributes, count),
            expires_at=_values_by_row(self._expires_at, count),
        )

    def listed(self) -> Listed:
        """Without templates."""
        subjects = _subjects_by_row(self._subjects, 1)
        return Listed(
            subjects,
            _groups_by_row(self._groups, len(subjects)),
            _values_by_row(self._attributes, len(subjects)),
            _values_by_row(self._expires_at, len(subjects)),
        )


def _rereadable(value: Any) -> Any:
    """Arrays and generators as lists, which can be read twice. An array of no dimensions is its value."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, Iterator) else value


def _subjects_by_row(subjects: Any, count: int) -> list[str]:
    if isinstance(subjects, str):
        return [subjects] * count
    if not isinstance(subjects, Iterable) or isinstance(subjects, AbstractSet | bytes):
        raise InvalidInputError(
            f"expected a subject id or a list of them, received {type(subjects).__name__}"
        )
    return list(subjects)


def _groups_by_row(groups: Any, count: int) -> list[Any] | None:
    if groups is None:
        return None
    if isinstance(groups, str | AbstractSet):
        return [groups] * count
    if isinstance(groups, Mapping) or not isinstance(groups, Iterable):
        raise InvalidInputError("expected groups as a name, a set of names, or a list of names for each row")
    listed = list(groups)
    if not all(isinstance(name, str) for name in listed):
        return listed
    distinct = list(dict.fromkeys(listed))
    # A name that repeats shows that the list was meant for the rows, even if its length is off.
    if len(distinct) > 1 and (len(listed) == count or len(distinct) < len(listed)):
        raise InvalidInputError(
            f"{len(listed)} groups for {count} templates is ambiguous: pass a set to put everyone "
            "in all of them, or a list for each row"
        )
    return [distinct] * count


def _values_by_row(values: Any, count: int) -> list[Any] | None:
    if values is None:
        return None
    return list(values) if isinstance(values, list | tuple) else [values] * count


class Part(NamedTuple):
    """Some of an enrolment's rows."""

    rows: Rows
    old_templates: Sequence[Templates] = ()  # during a renewal, the same captures in the old format
    from_enrolments: Sequence[int] = ()  # for a renewal from templates, what each row was made from


def enrol_requests(header: pb.EnrolRequest, parts: Iterable[Part]) -> Iterator[pb.EnrolRequest]:
    """The first has the header's fields, and the last has `total_rows`. So each waits for the next's rows."""
    request = pb.EnrolRequest()
    request.CopyFrom(header)
    total_rows = 0
    for rows, old_templates, from_enrolments in parts:
        old_row_bytes = sum(old.format.row_bytes for old in old_templates)
        first = 0
        for message in wire.rows_messages(rows, old_row_bytes):
            if total_rows:
                yield request
                request = pb.EnrolRequest()
            end = first + len(message.subjects)
            request.rows.CopyFrom(message)
            request.old_templates.extend(wire.templates_message(old[first:end]) for old in old_templates)
            if from_enrolments:
                request.MergeFrom(wire.build(pb.EnrolRequest, from_enrolments=from_enrolments[first:end]))
            total_rows += end - first
            first = end
    request.total_rows = total_rows
    yield request


def sync_requests(header: pb.SyncRequest, roster: Iterable[Rows | Listed]) -> Iterator[pb.SyncRequest]:
    yield header
    total_rows = 0
    for batch in roster:
        for message in wire.rows_messages(batch, by_column=True):
            total_rows += len(message.subjects)
            yield pb.SyncRequest(rows=message)
    yield pb.SyncRequest(total_rows=total_rows)


def if_new_requests(
    rows: Rows, old_templates: Sequence[Templates], *, start: int
) -> Iterator[pb.EnrolIfNewRequest]:
    """For the distinct subjects from number `start` on. Each subject's rows travel together."""
    waiting = _row_numbers_by_subject(rows)[start:]
    subjects_per_message = limits.IF_NEW_SUBJECTS_MAX
    while waiting:
        chosen = [row for subject_rows in waiting[:subjects_per_message] for row in subject_rows]
        request = pb.EnrolIfNewRequest(
            rows=wire.rows_message(_select(rows, chosen), 0, len(chosen)),
            old_templates=[wire.templates_message(old[chosen]) for old in old_templates],
        )
        if subjects_per_message > 1 and request.ByteSize() > wire.PAYLOAD_BYTES_MAX:
            subjects_per_message //= 2
        else:
            yield request
            del waiting[:subjects_per_message]


def _row_numbers_by_subject(rows: Rows) -> list[list[int]]:
    """In order of first appearance. It reads every row, so a malformed batch is refused before any commit."""
    subjects: list[str] = []
    for message in wire.rows_messages(rows):
        subjects += message.subjects
        for details in message.details:
            names.groups(details.groups.names)
            names.attributes(details.attributes.values)
            moments.checked(details.expires_at)
    by_subject: dict[str, list[int]] = {}
    for row, subject in enumerate(subjects):
        by_subject.setdefault(names.subject(subject, row), []).append(row)
    return list(by_subject.values())


def _select(rows: Rows, chosen: list[int]) -> Rows:
    return Rows(
        [rows.subjects[row] for row in chosen],
        rows.templates[chosen],
        None if rows.groups is None else [rows.groups[row] for row in chosen],
        None if rows.attributes is None else [rows.attributes[row] for row in chosen],
        expires_at=None if rows.expires_at is None else [rows.expires_at[row] for row in chosen],
    )


def delete_requests(
    header: pb.DeleteSubjectsRequest, subjects: Sequence[str]
) -> list[pb.DeleteSubjectsRequest]:
    longest = max((len(subject) for subject in subjects if isinstance(subject, str)), default=0)
    subject_bytes_max = 4 * longest + 4  # A character takes up to four bytes.
    subjects_per_message = max(wire.PAYLOAD_BYTES_MAX // subject_bytes_max, 1)
    requests = [
        wire.build(pb.DeleteSubjectsRequest, subjects=subjects[first : first + subjects_per_message])
        for first in range(0, len(subjects), subjects_per_message) or [0]
    ]
    requests[0].MergeFrom(header)
    requests[-1].total_rows = len(subjects)
    return requests
