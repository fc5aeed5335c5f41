"""Enrol, renew and delete."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from itertools import chain
from typing import Any, NamedTuple

from veildex import limits, names, wire
from veildex.calls import Call, Operation, new_request_id
from veildex.errors import FormatMismatchError, InvalidInputError
from veildex.operations.handle import (
    GalleryHandle,
    Probe,
    explained,
    formats_of_newest_model,
    live_formats,
    newest_format,
    with_templates,
)
from veildex.results import Admission, Rows
from veildex.templates import TemplateFormat, Templates
from veildex.v1 import gallery_pb2 as pb

Groups = str | Iterable[str] | Sequence[Sequence[str] | None] | None
Attributes = Mapping[str, str] | Sequence[Mapping[str, str] | None] | None
_PROMPT_ROWS_MAX = 10_000  # A larger enrolment has no deadline.


def _plain(value: Any) -> Any:
    """Arrays and generators as lists, which can be read twice. An array of no dimensions is its value."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, Iterator) else value


def _rows(subjects: str | Iterable[str], templates: Templates, groups: Any, attributes: Any) -> Rows:
    """Spread what is given once over all the rows."""
    count = len(templates)
    if isinstance(subjects, str):
        subjects = [subjects] * count
    elif not isinstance(subjects, Iterable) or isinstance(subjects, AbstractSet | bytes):
        raise InvalidInputError(
            f"expected a subject id or a list of them, received {type(subjects).__name__}"
        )
    if isinstance(groups, str | AbstractSet):
        groups = [groups] * count
    elif groups is not None:
        if isinstance(groups, Mapping) or not isinstance(groups, Iterable):
            raise InvalidInputError(
                "expected groups as a name, a set of names, or a list of names for each row"
            )
        groups = list(groups)
        if all(isinstance(name, str) for name in groups):
            # A name that repeats shows that the list was meant for the rows, even if its length is off.
            distinct = len(set(groups))
            if distinct > 1 and (len(groups) == count or distinct < len(groups)):
                raise InvalidInputError(
                    f"{len(groups)} groups for {count} templates is ambiguous: pass a set to put everyone "
                    "in all of them, or a list for each row"
                )
            groups = [list(dict.fromkeys(groups))] * count
    if attributes is not None:
        attributes = list(attributes) if isinstance(attributes, list | tuple) else [attributes] * count
    return Rows(list(subjects), templates, groups, attributes)


class _Part(NamedTuple):
    rows: Rows
    old_templates: Sequence[Templates] = ()  # during a renewal, the same captures in the old format


def _header(self: GalleryHandle, mode: Any, request_id: str | None, **options: bool) -> pb.EnrolRequest:
    request_id = request_id or new_request_id()
    return wire.build(pb.EnrolRequest, gallery=self.name, mode=mode, request_id=request_id, **options)


def _requests(header: pb.EnrolRequest, parts: Iterable[_Part]) -> Iterator[pb.EnrolRequest]:
    request, total = pb.EnrolRequest(), 0
    request.CopyFrom(header)
    for rows, old_templates in parts:
        first = 0
        for message in wire.rows_messages(rows, sum(each.format.row_bytes for each in old_templates)):
            if total:
                yield request
                request = pb.EnrolRequest()
            end = first + len(message.subjects)
            request.rows.CopyFrom(message)
            request.old_templates.extend(wire.templates_message(each[first:end]) for each in old_templates)
            total, first = total + end - first, end
    request.total_rows = total
    yield request


def _send(header: pb.EnrolRequest, parts: Iterable[_Part], bulk: bool) -> Operation[list[int]]:
    enrolments: list[int] = []
    stream = _requests(header, parts)
    if not bulk and (first := next(stream)).total_rows:
        return list((yield Call("Enrol", first)).enrolments)
    stream = stream if bulk else chain([first], stream)
    yield Call("Enrol", stream, lambda response: enrolments.extend(response.enrolments[:]), bulk)
    return enrolments


def _newest(self: GalleryHandle, templates: Sequence[Templates]) -> Operation[Templates]:
    if len(templates) > 1:
        formats = yield from live_formats(self)
        templates = [each for each in templates if each.format == formats[-1]] or templates
    return templates[-1]


def enrol(
    self: GalleryHandle,
    subjects: str | Iterable[str],
    templates: Probe,
    *,
    groups: Groups = None,
    attributes: Attributes = None,
    replace: bool = False,
    keep_groups: bool = False,
    force: bool = False,
    request_id: str | None = None,
) -> Operation[list[int]]:
    """Enrol all the templates or none, and return their enrolment ids.

    `subjects`, `groups` and `attributes` each take one value for all rows, or a list with one for each.
    Groups and attributes replace the subject's own, and are kept where left out; with `keep_groups`, the
    groups join the subject's own. With `replace`, the subjects' other templates are deleted. Sending a
    `request_id` again changes nothing.

    Without `force` it raises `UnsafeChangeError` if replacements are of other people than their labels
    say, or if a gallery's first people show that its threshold would admit strangers.
    """
    mode = pb.ENROL_MODE_REPLACE if replace else pb.ENROL_MODE_UNSPECIFIED
    header = _header(self, mode, request_id, keep_groups=keep_groups, force=force)
    return _enrol(self, header, subjects, templates, groups, attributes)


def renew(
    self: GalleryHandle,
    subjects: str | Iterable[str],
    templates: Probe,
    *,
    force: bool = False,
    dry_run: bool = False,
    request_id: str | None = None,
) -> Operation[list[int]]:
    """Swap the subjects' templates of the old format for these, in one commit.

    Without `force` it raises `UnsafeChangeError` if the templates are of other people than their labels say.
    Given both formats, as by a `KeyRing` with both keys, it checks each row against its subject. Otherwise
    it checks who resembles whom, which takes some dozens of subjects in one call. A `dry_run` only checks.
    """
    header = _header(self, pb.ENROL_MODE_RENEW, request_id, force=force, dry_run=dry_run)
    return _enrol(self, header, subjects, templates, None, None)


def _enrol(
    self: GalleryHandle, header: pb.EnrolRequest, subjects: Any, probe: Probe, groups: Any, attributes: Any
) -> Operation[list[int]]:
    subjects, groups, attributes = _plain(subjects), _plain(groups), _plain(attributes)
    is_checked = header.mode != pb.ENROL_MODE_UNSPECIFIED and not header.force

    def attempt(templates: Sequence[Templates]) -> Operation[list[int]]:
        newest = yield from _newest(self, templates)
        old = [each for each in templates if each is not newest and is_checked]
        part = _Part(_rows(subjects, newest, groups, attributes), old)
        return (yield from _send(header, [part], len(newest) > _PROMPT_ROWS_MAX))

    return with_templates(
        self, probe, attempt, wanted=formats_of_newest_model if is_checked else newest_format
    )


def enrol_batches(
    self: GalleryHandle,
    batches: Iterable[Rows],
    *,
    replace: bool = False,
    keep_groups: bool = False,
    force: bool = False,
    request_id: str | None = None,
) -> Operation[list[int]]:
    """`enrol` for more than fits in memory. If `batches` raises, nothing is enrolled."""
    sent: dict[TemplateFormat, None] = {}

    def noted() -> Iterator[_Part]:
        for batch in batches:
            sent[batch.templates.format] = None
            yield _Part(batch)

    mode = pb.ENROL_MODE_REPLACE if replace else pb.ENROL_MODE_UNSPECIFIED
    header = _header(self, mode, request_id, keep_groups=keep_groups, force=force)
    try:
        return (yield from _send(header, noted(), True))
    except FormatMismatchError as error:
        raise explained(error, (yield from live_formats(self)), list(sent)) from None


def _if_new_requests(rows: Rows, others: Sequence[Templates], done: int) -> Iterator[pb.EnrolIfNewRequest]:
    """For the subjects after the first `done`. Each subject's rows travel together."""
    subjects: list[str] = []
    for message in wire.rows_messages(rows):  # Refuse a malformed batch before any of it is enrolled.
        subjects += message.subjects
        for details in message.details:
            names.groups(details.groups.names)
            names.attributes(details.attributes.values)
    by_subject: dict[str, list[int]] = {}
    for row, subject in enumerate(subjects):
        by_subject.setdefault(names.subject(subject, row), []).append(row)
    waiting, step = list(by_subject.values())[done:], limits.IF_NEW_SUBJECTS_MAX
    while waiting:
        chosen = [row for own in waiting[:step] for row in own]
        columns: Any = [
            c and [c[row] for row in chosen] for c in (rows.subjects, rows.groups, rows.attributes)
        ]
        request = pb.EnrolIfNewRequest(
            rows=wire.rows_message(Rows(columns[0], rows.templates[chosen], *columns[1:]), 0, len(chosen)),
            old_templates=[wire.templates_message(each[chosen]) for each in others],
        )
        if step > 1 and request.ByteSize() > wire.PAYLOAD_BYTES_MAX:
            step //= 2
        else:
            yield request
            del waiting[:step]


def enrol_if_new_many(
    self: GalleryHandle,
    subjects: str | Iterable[str],
    templates: Probe,
    *,
    groups: Groups = None,
    attributes: Attributes = None,
    force: bool = False,
    request_id: str | None = None,
) -> Operation[list[Admission]]:
    """`enrol_if_new` for each distinct subject, in order, as if one after another."""
    subjects, groups, attributes = _plain(subjects), _plain(groups), _plain(attributes)
    request_id, admissions = request_id or new_request_id(), list[Admission]()

    def attempt(probes: Sequence[Templates]) -> Operation[None]:
        newest = yield from _newest(self, probes)
        others = [each for each in probes if each is not newest]
        # Some are answered already if the formats changed in the middle of the batch.
        for request in _if_new_requests(_rows(subjects, newest, groups, attributes), others, len(admissions)):
            part_id = f"{request_id}/{len(admissions)}"
            request.MergeFrom(
                wire.build(pb.EnrolIfNewRequest, gallery=self.name, request_id=part_id, force=force)
            )
            for each in (yield Call("EnrolIfNew", request, lengthy=len(newest) > 1)).admissions:
                candidates = list(map(wire.candidate_from, each.candidates))
                admissions.append(
                    Admission(each.subject, list(each.enrolments), candidates, each.subject_exists)
                )

    yield from with_templates(self, templates, attempt)
    return admissions


def enrol_if_new(
    self: GalleryHandle,
    subject: str,
    templates: Probe,
    *,
    groups: str | Iterable[str] | None = None,
    attributes: Mapping[str, str] | None = None,
    force: bool = False,
    request_id: str | None = None,
) -> Operation[Admission]:
    """Enrol a subject unless their id is taken or one of their templates matches somebody, atomically.

    The search is exact and includes suspended subjects. During a renewal, pass both formats.
    """
    if not isinstance(subject, str):
        raise InvalidInputError("expected one subject id; use enrol_if_new_many for several")
    groups = groups if groups is None or isinstance(groups, str) else set(groups)
    options: dict[str, Any] = {
        "groups": groups,
        "attributes": attributes,
        "force": force,
        "request_id": request_id,
    }
    admissions = yield from enrol_if_new_many(self, subject, templates, **options)
    if not admissions:
        raise InvalidInputError("expected at least one template, received none")
    return admissions[0]


def delete(
    self: GalleryHandle, *subjects: str, missing_ok: bool = False, request_id: str | None = None
) -> Operation[int]:
    """Delete all the subjects or none, and return how many. They stop matching at once."""
    header = {"gallery": self.name, "missing_ok": missing_ok, "request_id": request_id or new_request_id()}
    longest = max((len(each) for each in subjects if isinstance(each, str)), default=0)
    step = max(wire.PAYLOAD_BYTES_MAX // (4 * longest + 4), 1)  # A character takes up to four bytes.
    parts = [subjects[at : at + step] for at in range(0, len(subjects), step)]
    requests = [wire.build(pb.DeleteSubjectsRequest, subjects=part, **header) for part in parts or [()]]
    requests[-1].total_rows = len(subjects)
    bulk = len(requests) > 1 or len(subjects) > _PROMPT_ROWS_MAX
    return int((yield Call("DeleteSubjects", iter(requests) if bulk else requests[0], lengthy=bulk)).deleted)
