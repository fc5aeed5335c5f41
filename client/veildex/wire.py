"""Translate between the public types and the protobuf messages. Users never meet the latter."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from datetime import UTC, datetime
from itertools import chain
from typing import Any, TypeVar

import numpy as np
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from veildex import limits, moments, results
from veildex.errors import InvalidInputError, LimitError
from veildex.templates import TemplateFormat, Templates
from veildex.v1 import cluster_pb2, gallery_pb2, token_pb2, types_pb2

SERVICES = (
    gallery_pb2.DESCRIPTOR.services_by_name["GalleryService"],
    token_pb2.DESCRIPTOR.services_by_name["TokenService"],
    cluster_pb2.DESCRIPTOR.services_by_name["ClusterService"],
)
METHODS = {method.name: method for service in SERVICES for method in service.methods}
ERROR_KEY = "veildex-error"
PAYLOAD_BYTES_MAX = limits.MESSAGE_BYTES_MAX - 4096  # The rest is for the fields around it.
_ENROLMENT_ID_BYTES_MAX = 10  # as a varint
_USUAL_LABEL_BYTES = 64  # a first guess at a row's subject id and details
# Those of a gallery's description that are the same in the message and in `results.GalleryInfo`.
INFO_FIELDS = (
    "subjects",
    "pending_renewal",
    "pattern_bits",
    "tree",
    "disk_bytes",
    "damage",
    "calibration_due",
    "kept_strangers",
    "renewals_from_templates",
    "last_enrolment",
)

_DETAIL_FIELDS = ("groups", "attributes", "suspended", "expires_at", "distinct_from")  # of rows

AnyRows = results.Rows | results.Listed
M = TypeVar("M", bound=Message)


def path(method: MethodDescriptor) -> str:
    return f"/{method.containing_service.full_name}/{method.name}"


def build(kind: type[M], /, **values: Any) -> M:
    """A message of the values that are not None. Protobuf's complaints about them become ours."""
    try:
        return kind(**values)
    except (TypeError, ValueError, OverflowError):
        for name, value in values.items():
            try:
                kind(**{name: value})
            except (TypeError, ValueError, OverflowError):
                raise InvalidInputError(_complaint(kind, name, value)) from None
        raise


def _complaint(kind: type[Message], name: str, value: object) -> str:
    field = kind.DESCRIPTOR.fields_by_name[name]
    if field.cpp_type in (field.CPPTYPE_STRING, field.CPPTYPE_MESSAGE):
        return f"{name} must be valid Unicode text; convert numbers with str()"
    if field.cpp_type == field.CPPTYPE_BOOL:
        return f"{name} must be True or False, received {value!r}"
    if field.cpp_type == field.CPPTYPE_DOUBLE:
        return f"{name} must be a number, received {value!r}"
    return f"{name} must be a whole number that is not negative, received {value!r}"


def optional(message: Message, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None


def format_message(format: TemplateFormat) -> types_pb2.TemplateFormat:
    if not isinstance(format, TemplateFormat):
        raise InvalidInputError(
            f"expected a TemplateFormat, such as protector.format; received {type(format).__name__}"
        )
    values = {each.name: getattr(format, each.name) for each in fields(format)}
    values["parts"] = [format_message(part) for part in format.parts]
    return build(types_pb2.TemplateFormat, **values)


def format_from(message: types_pb2.TemplateFormat) -> TemplateFormat:
    values = {each.name: getattr(message, each.name) for each in fields(TemplateFormat)}
    parts = tuple(format_from(part) for part in message.parts)
    values.update(parameters=dict(message.parameters), parts=parts)
    return TemplateFormat(**values)


def templates_message(templates: Templates) -> types_pb2.Templates:
    return types_pb2.Templates(format_id=templates.format.id, bits=templates.bits.tobytes())


def groups_message(groups: str | Iterable[str] | None) -> types_pb2.Groups | None:
    if groups is None:
        return None
    return build(types_pb2.Groups, names=[groups] if isinstance(groups, str) else groups)


def details_message(
    groups: str | Iterable[str] | None,
    attributes: Mapping[str, str] | None,
    suspended: bool | None,
    expires_at: moments.Expiry | None = None,
    distinct_from: Sequence[str] | None = None,
) -> types_pb2.Details:
    if attributes is not None and not (
        isinstance(attributes, Mapping)
        and all(isinstance(text, str) for pair in attributes.items() for text in pair)
    ):
        raise InvalidInputError("attributes must map text to text; convert numbers with str()")
    values = None if attributes is None else build(types_pb2.Attributes, values=attributes)
    return build(
        types_pb2.Details,
        groups=groups_message(groups),
        attributes=values,
        suspended=suspended,
        expires_at=moments.to_seconds(expires_at),
        distinct_from=distinct_from,
    )


def _details_table(rows: AnyRows, first: int, end: int) -> tuple[list[types_pb2.Details], list[int]]:
    """The distinct details of some rows, and each row's index among them."""
    columns = [getattr(rows, name, None) for name in _DETAIL_FIELDS]
    if all(column is None for column in columns):
        return [], []
    table: list[types_pb2.Details] = []
    indexes: list[int] = []
    index_by_key: dict[object, int] = {}
    blank = [None] * (end - first)
    slices = [blank if column is None else column[first:end] for column in columns]
    for groups, attributes, suspended, expires_at, distinct_from in zip(*slices, strict=True):
        try:  # `len` refuses a generator, which would be empty when read again.
            key = (
                groups if groups is None or isinstance(groups, str) else (len(groups), *groups),
                attributes if attributes is None else tuple(attributes.items()),
                suspended,
                expires_at,
                tuple(distinct_from or ()),
            )
            indexes.append(index_by_key.setdefault(key, len(table)))
        except (TypeError, AttributeError):
            raise InvalidInputError(
                "groups must be lists of text, and attributes must map text to text"
            ) from None
        if indexes[-1] == len(table):
            table.append(details_message(groups, attributes, suspended, expires_at, distinct_from))
    return table, indexes


def _attribute_columns(by_row: Sequence[Any]) -> dict[str, types_pb2.Column]:
    """Empty if columns cannot say the same, as where a row keeps its attributes or has an empty value."""
    if set(map(type, by_row)) != {dict} or len(names := set().union(*by_row)) > limits.SUBJECT_ATTRIBUTES_MAX:
        return {}
    columns = {name: [row.get(name, "") for row in by_row] for name in names}
    filled = sum(len(values) - values.count("") for values in columns.values())
    if filled != sum(map(len, by_row)) or set(map(type, chain(names, *columns.values()))) != {str}:
        return {}
    return {name: build(types_pb2.Column, values=values) for name, values in columns.items()}


def rows_message(rows: AnyRows, first: int, end: int, *, by_column: bool = False) -> types_pb2.Rows:
    """`by_column` is only for a call that release 0.1.0 lacks, which would pass over such attributes."""
    subjects = rows.subjects[first:end]
    columns = (
        _attribute_columns(rows.attributes[first:end]) if by_column and rows.attributes is not None else None
    )
    details, indexes = _details_table(replace(rows, attributes=None) if columns else rows, first, end)
    templates = None
    if isinstance(rows, results.Rows):
        bits = rows.templates.bits[first:end].tobytes()
        templates = types_pb2.Templates(format_id=rows.templates.format.id, bits=bits)
    return build(
        types_pb2.Rows,
        subjects=subjects.tolist() if isinstance(subjects, np.ndarray) else subjects,
        templates=templates,
        details=details,
        detail_indexes=indexes,
        attribute_columns=columns,
    )


def _row_count(rows: AnyRows) -> int:
    counted = "templates" if isinstance(rows, results.Rows) else "subjects"
    count = len(getattr(rows, counted))
    for name in ("subjects", *_DETAIL_FIELDS):
        column = getattr(rows, name, None)
        if isinstance(column, str):
            raise InvalidInputError(f"expected {name} as a list with a value for each row, received one text")
        if column is not None and len(column) != count:
            raise InvalidInputError(f"received {count:,} {counted}, but {name} for {len(column):,}")
    return count


def rows_messages(
    rows: AnyRows, spare_row_bytes: int = 0, *, by_column: bool = False
) -> Iterator[types_pb2.Rows]:
    """Any number of rows, in messages that leave room for their enrolment ids, and more if asked."""
    count = _row_count(rows)
    template_bytes = rows.templates.format.row_bytes if isinstance(rows, results.Rows) else 0
    rows_per_message = PAYLOAD_BYTES_MAX // (template_bytes + spare_row_bytes + _USUAL_LABEL_BYTES)
    first = 0
    while first < count:
        end = min(first + rows_per_message, count)
        message = rows_message(rows, first, end, by_column=by_column)
        spare_bytes = (_ENROLMENT_ID_BYTES_MAX + spare_row_bytes) * (end - first)
        if message.ByteSize() + spare_bytes <= PAYLOAD_BYTES_MAX:
            yield message
            first = end
        elif end - first == 1:
            raise LimitError(f"row {first} is larger than a message's {limits.MESSAGE_BYTES_MAX >> 20} MiB")
        else:
            rows_per_message = (end - first) // 2


def rows_from(message: types_pb2.Rows, format: TemplateFormat, enrolments: Sequence[int]) -> results.Rows:
    bits = np.frombuffer(message.templates.bits, np.uint8).reshape(-1, format.row_bytes)
    subjects, templates = list(message.subjects), Templates(bits, format)
    if not message.details:
        return results.Rows(subjects, templates, enrolments=enrolments)
    table = [
        (
            list(details.groups.names),
            dict(details.attributes.values),
            details.suspended,
            moments.from_seconds(details.expires_at),
            list(details.distinct_from),
        )
        for details in message.details
    ]
    columns = zip(*(table[index] for index in message.detail_indexes), strict=True)
    by_name = dict(zip(_DETAIL_FIELDS, columns, strict=True))
    return results.Rows(subjects, templates, enrolments=enrolments, **by_name)


def candidate_from(message: types_pb2.Candidate) -> results.Candidate:
    distance = message.distance
    attributes = message.attributes
    values = (
        message.subject,
        message.enrolment,
        distance if distance or message.HasField("distance") else None,
        dict(attributes) if attributes else {},
    )
    return tuple.__new__(results.Candidate, values)  # Twice as quick as the class's own constructor.


def _search_values(message: types_pb2.Result) -> tuple[Any, ...]:
    candidates = list(map(candidate_from, message.candidates[:]))
    if message.HasField("compared"):
        return candidates, message.compared, message.penetration, message.bits_read, message.strategy
    return candidates, None, None, None, message.strategy


def search_result_from(message: types_pb2.Result) -> results.SearchResult:
    return results.SearchResult(*_search_values(message))


def identification_from(message: types_pb2.Result) -> results.Identification:
    return results.Identification(*_search_values(message), message.ambiguous, message.truncated)  # type: ignore[call-arg]


def verification_from(message: gallery_pb2.VerifyResponse) -> results.Verification:
    match = candidate_from(message.match) if message.HasField("match") else None
    return results.Verification(match, optional(message, "distance"), message.suspended)


def admission_from(message: gallery_pb2.Admission) -> results.Admission:
    candidates = [candidate_from(candidate) for candidate in message.candidates]
    return results.Admission(message.subject, list(message.enrolments), candidates, message.subject_exists)


def subject_from(message: types_pb2.Subject) -> results.Subject:
    return results.Subject(
        id=message.id,
        enrolments=list(message.enrolments),
        groups=list(message.details.groups.names),
        attributes=dict(message.details.attributes.values),
        suspended=message.details.suspended,
        expires_at=moments.from_seconds(message.details.expires_at),
        aliases=list(message.details.aliases),
        distinct_from=list(message.details.distinct_from),
    )


def subject_record_from(message: gallery_pb2.ExportSubjectResponse) -> results.SubjectRecord:
    """From all the responses, merged."""
    subject, history = subject_from(message.subject), message.history
    events = [
        results.AuditEvent(
            datetime.fromisoformat(each.time),
            each.method,
            each.token,
            each.peer,
            list(each.enrolments),
            list(each.effects),
        )
        for each in history.events
    ]
    return results.SubjectRecord(
        subject,
        enrolled_at=dict(
            zip(subject.enrolments, map(moments.from_seconds, message.enrolled_at), strict=True)
        ),
        earlier_enrolments=sorted(set(history.enrolments) - set(subject.enrolments)),
        history=events,
        history_removed_before=history.removed_before,
        members_away=list(history.members_away),
    )


def roster_changes_from(message: gallery_pb2.SyncResponse) -> results.RosterChanges:
    by_kind = {kind: getattr(message, kind) for kind in results.ROSTER_KINDS}
    return results.RosterChanges(
        **{kind: list(subjects.ids) for kind, subjects in by_kind.items()},
        counts={kind: subjects.count for kind, subjects in by_kind.items()},
        likely_renames=[
            results.LikelyRename(each.subject_a, each.subject_b) for each in message.likely_renames
        ],
        max_removed=message.max_removed,
    )


def pair_messages(pairs: Iterable[tuple[str, str]]) -> list[types_pb2.Pair]:
    listed = list(pairs)
    if any(isinstance(pair, str) or len(pair) != 2 for pair in listed):
        raise InvalidInputError("expected a list of pairs of subject ids, such as [('007', '008')]")
    return [build(types_pb2.Pair, subject_a=first, subject_b=second) for first, second in listed]


def token_from(message: token_pb2.Token) -> results.TokenInfo:
    return results.TokenInfo(
        message.name,
        message.role,
        list(message.galleries) or None,
        message.probes_per_s,
        message.created,
        list(message.groups) or None,
        moments.from_seconds(message.expires_at),
    )


def info_from(message: types_pb2.GalleryInfo) -> results.GalleryInfo:
    thresholds = [optional(live, "threshold") for live in message.formats]
    return results.GalleryInfo(
        name=message.name,
        templates_by_format=[live.templates for live in message.formats],
        templates=sum(live.templates for live in message.formats),
        threshold=thresholds[-1] if thresholds else None,
        formats=[format_from(live.format) for live in message.formats],
        thresholds=thresholds,
        fpir=optional(message, "fpir"),
        **{name: getattr(message, name) for name in INFO_FIELDS},
    )


def mates_from(message: types_pb2.Mates) -> results.Mates:
    return results.Mates(message.tried, optional(message, "missed_before"), message.missed)


def threshold_change_from(
    message: gallery_pb2.UpdateGalleryResponse, threshold: int
) -> results.ThresholdChange:
    return results.ThresholdChange(
        previous_threshold=optional(message, "previous_threshold"),
        threshold=threshold,
        sampled=message.sampled,
        matching=message.matching,
        mates=mates_from(message.mates),
    )


def calibration_from(message: gallery_pb2.CalibrateResponse) -> results.Calibration:
    return results.Calibration(
        threshold=message.threshold,
        probes=message.probes,
        false_matches=message.false_matches,
        fpir_bound=message.fpir_bound,
        extrapolated=message.extrapolated,
        duplicates=[
            results.SuspectedDuplicate(pair.subject_a, pair.subject_b, pair.distance)
            for pair in message.duplicates
        ],
        previous_threshold=optional(message, "previous_threshold"),
        mates=mates_from(message.mates),
        look_alikes=[
            results.LookAlike(each.row, each.subject, each.distance) for each in message.look_alikes
        ],
    )


def member_from(message: cluster_pb2.Member) -> results.Member:
    since = optional(message, "unerased_since")
    unerased_since = None if since is None else datetime.fromtimestamp(since, UTC)
    return results.Member(message.name, message.role, message.address, message.reason, unerased_since)
