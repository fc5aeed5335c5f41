from veildex.v1 import types_pb2 as _types_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class EnrolMode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ENROL_MODE_UNSPECIFIED: _ClassVar[EnrolMode]
    ENROL_MODE_REPLACE: _ClassVar[EnrolMode]
    ENROL_MODE_RENEW: _ClassVar[EnrolMode]
ENROL_MODE_UNSPECIFIED: EnrolMode
ENROL_MODE_REPLACE: EnrolMode
ENROL_MODE_RENEW: EnrolMode

class CreateGalleryRequest(_message.Message):
    __slots__ = ("gallery", "format", "threshold", "pattern_bits", "tree", "request_id")
    GALLERY_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    PATTERN_BITS_FIELD_NUMBER: _ClassVar[int]
    TREE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    gallery: str
    format: _types_pb2.TemplateFormat
    threshold: int
    pattern_bits: int
    tree: bool
    request_id: str
    def __init__(self, gallery: _Optional[str] = ..., format: _Optional[_Union[_types_pb2.TemplateFormat, _Mapping]] = ..., threshold: _Optional[int] = ..., pattern_bits: _Optional[int] = ..., tree: bool = ..., request_id: _Optional[str] = ...) -> None: ...

class CreateGalleryResponse(_message.Message):
    __slots__ = ("info",)
    INFO_FIELD_NUMBER: _ClassVar[int]
    info: _types_pb2.GalleryInfo
    def __init__(self, info: _Optional[_Union[_types_pb2.GalleryInfo, _Mapping]] = ...) -> None: ...

class GetGalleryRequest(_message.Message):
    __slots__ = ("gallery", "formats_only")
    GALLERY_FIELD_NUMBER: _ClassVar[int]
    FORMATS_ONLY_FIELD_NUMBER: _ClassVar[int]
    gallery: str
    formats_only: bool
    def __init__(self, gallery: _Optional[str] = ..., formats_only: bool = ...) -> None: ...

class GetGalleryResponse(_message.Message):
    __slots__ = ("info",)
    INFO_FIELD_NUMBER: _ClassVar[int]
    info: _types_pb2.GalleryInfo
    def __init__(self, info: _Optional[_Union[_types_pb2.GalleryInfo, _Mapping]] = ...) -> None: ...

class ListGalleriesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListGalleriesResponse(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class UpdateGalleryRequest(_message.Message):
    __slots__ = ("gallery", "threshold", "tree", "request_id", "force")
    GALLERY_FIELD_NUMBER: _ClassVar[int]
    THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    TREE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    gallery: str
    threshold: int
    tree: bool
    request_id: str
    force: bool
    def __init__(self, gallery: _Optional[str] = ..., threshold: _Optional[int] = ..., tree: bool = ..., request_id: _Optional[str] = ..., force: bool = ...) -> None: ...

class UpdateGalleryResponse(_message.Message):
    __slots__ = ("previous_threshold", "sampled", "matching", "mates")
    PREVIOUS_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    SAMPLED_FIELD_NUMBER: _ClassVar[int]
    MATCHING_FIELD_NUMBER: _ClassVar[int]
    MATES_FIELD_NUMBER: _ClassVar[int]
    previous_threshold: int
    sampled: int
    matching: int
    mates: _types_pb2.Mates
    def __init__(self, previous_threshold: _Optional[int] = ..., sampled: _Optional[int] = ..., matching: _Optional[int] = ..., mates: _Optional[_Union[_types_pb2.Mates, _Mapping]] = ...) -> None: ...

class DropGalleryRequest(_message.Message):
    __slots__ = ("gallery", "request_id")
    GALLERY_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    gallery: str
    request_id: str
    def __init__(self, gallery: _Optional[str] = ..., request_id: _Optional[str] = ...) -> None: ...

class DropGalleryResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class EnrolRequest(_message.Message):
    __slots__ = ("gallery", "mode", "request_id", "rows", "total_rows", "old_templates", "keep_groups", "force", "dry_run", "from_enrolments")
    GALLERY_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_ROWS_FIELD_NUMBER: _ClassVar[int]
    OLD_TEMPLATES_FIELD_NUMBER: _ClassVar[int]
    KEEP_GROUPS_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    FROM_ENROLMENTS_FIELD_NUMBER: _ClassVar[int]
    gallery: str
    mode: EnrolMode
    request_id: str
    rows: _types_pb2.Rows
    total_rows: int
    old_templates: _containers.RepeatedCompositeFieldContainer[_types_pb2.Templates]
    keep_groups: bool
    force: bool
    dry_run: bool
    from_enrolments: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, gallery: _Optional[str] = ..., mode: _Optional[_Union[EnrolMode, str]] = ..., request_id: _Optional[str] = ..., rows: _Optional[_Union[_types_pb2.Rows, _Mapping]] = ..., total_rows: _Optional[int] = ..., old_templates: _Optional[_Iterable[_Union[_types_pb2.Templates, _Mapping]]] = ..., keep_groups: bool = ..., force: bool = ..., dry_run: bool = ..., from_enrolments: _Optional[_Iterable[int]] = ...) -> None: ...

class EnrolResponse(_message.Message):
    __slots__ = ("enrolments",)
    ENROLMENTS_FIELD_NUMBER: _ClassVar[int]
    enrolments: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, enrolments: _Optional[_Iterable[int]] = ...) -> None: ...

class EnrolIfNewRequest(_message.Message):
    __slots__ = ("gallery", "request_id", "rows", "old_templates", "force")
    GALLERY_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    OLD_TEMPLATES_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    gallery: str
    request_id: str
    rows: _types_pb2.Rows
    old_templates: _containers.RepeatedCompositeFieldContainer[_types_pb2.Templates]
    force: bool
    def __init__(self, gallery: _Optional[str] = ..., request_id: _Optional[str] = ..., rows: _Optional[_Union[_types_pb2.Rows, _Mapping]] = ..., old_templates: _Optional[_Iterable[_Union[_types_pb2.Templates, _Mapping]]] = ..., force: bool = ...) -> None: ...

class Admission(_message.Message):
    __slots__ = ("subject", "enrolments", "candidates", "subject_exists")
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    ENROLMENTS_FIELD_NUMBER: _ClassVar[int]
    CANDIDATES_FIELD_NUMBER: _ClassVar[int]
    SUBJECT_EXISTS_FIELD_NUMBER: _ClassVar[int]
    subject: str
    enrolments: _containers.RepeatedScalarFieldContainer[int]
    candidates: _containers.RepeatedCompositeFieldContainer[_types_pb2.Candidate]
    subject_exists: bool
    def __init__(self, subject: _Optional[str] = ..., enrolments: _Optional[_Iterable[int]] = ..., candidates: _Optional[_Iterable[_Union[_types_pb2.Candidate, _Mapping]]] = ..., subject_exists: bool = ...) -> None: ...

class EnrolIfNewResponse(_message.Message):
    __slots__ = ("admissions",)
    ADMISSIONS_FIELD_NUMBER: _ClassVar[int]
    admissions: _containers.RepeatedCompositeFieldContainer[Admission]
    def __init__(self, admissions: _Optional[_Iterable[_Union[Admission, _Mapping]]] = ...) -> None: ...

class DeleteSubjectsRequest(_message.Message):
    __slots__ = ("gallery", "missing_ok", "request_id", "subjects", "total_rows")
    GALLERY_FIELD_NUMBER: _ClassVar[int]
    MISSING_OK_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SUBJECTS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_ROWS_FIELD_NUMBER: _ClassVar[int]
    gallery: str
    missing_ok: bool
    request_id: str
    subjects: _containers.RepeatedScalarFieldContainer[str]
    total_rows: int
    def __init__(self, gallery: _Optional[str] = ..., missing_ok: bool = ..., request_id: _Optional[str] = ..., subjects: _Optional[_Iterable[str]] = ..., total_rows: _Optional[int] = ...) -> None: ...

class DeleteSubjectsResponse(_message.Message):
    __slots__ = ("deleted",)
    DELETED_FIELD_NUMBER: _ClassVar[int]
    deleted: int
    def __init__(self, deleted: _Optional[int] = ...) -> None: ...

class SyncRequest(_message.Message):
    __slots__ = ("gallery", "request_id", "rows", "total_rows", "max_removed", "force", "dry_run")
    GALLERY_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_ROWS_FIELD_NUMBER: _ClassVar[int]
    MAX_REMOVED_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    gallery: str
    request_id: str
    rows: _types_pb2.Rows
    total_rows: int
    max_removed: int
    force: bool
    dry_run: bool
    def __init__(self, gallery: _Optional[str] = ..., request_id: _Optional[str] = ..., rows: _Optional[_Union[_types_pb2.Rows, _Mapping]] = ..., total_rows: _Optional[int] = ..., max_removed: _Optional[int] = ..., force: bool = ..., dry_run: bool = ...) -> None: ...

class SyncResponse(_message.Message):
    __slots__ = ("added", "removed", "replaced", "updated", "missing", "likely_renames", "max_removed")
    class Subjects(_message.Message):
        __slots__ = ("count", "ids")
        COUNT_FIELD_NUMBER: _ClassVar[int]
        IDS_FIELD_NUMBER: _ClassVar[int]
        count: int
        ids: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, count: _Optional[int] = ..., ids: _Optional[_Iterable[str]] = ...) -> None: ...
    ADDED_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    REPLACED_FIELD_NUMBER: _ClassVar[int]
    UPDATED_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    LIKELY_RENAMES_FIELD_NUMBER: _ClassVar[int]
    MAX_REMOVED_FIELD_NUMBER: _ClassVar[int]
    added: SyncResponse.Subjects
    removed: SyncResponse.Subjects
    replaced: SyncResponse.Subjects
    updated: SyncResponse.Subjects
    missing: SyncResponse.Subjects
    likely_renames: _containers.RepeatedCompositeFieldContainer[_types_pb2.Pair]
    max_removed: int
    def __init__(self, added: _Optional[_Union[SyncResponse.Subjects, _Mapping]] = ..., removed: _Optional[_Union[SyncResponse.Subjects, _Mapping]] = ..., replaced: _Optional[_Union[SyncResponse.Subjects, _Mapping]] = ..., updated: _Optional[_Union[SyncResponse.Subjects, _Mapping]] = ..., missing: _Optional[_Union[SyncResponse.Subjects, _Mapping]] = ..., likely_renames: _Optional[_Iterable[_Union[_types_pb2.Pair, _Mapping]]] = ..., max_removed: _Optional[int] = ...) -> None: ...

class IdentifyRequest(_message.Message):
    __slots__ = ("query",)
    QUERY_FIELD_NUMBER: _ClassVar[int]
    query: _types_pb2.Query
    def __init__(self, query: _Optional[_Union[_types_pb2.Query, _Mapping]] = ...) -> None: ...

class IdentifyResponse(_message.Message):
    __slots__ = ("result",)
    RESULT_FIELD_NUMBER: _ClassVar[int]
    result: _types_pb2.Result
    def __init__(self, result: _Optional[_Union[_types_pb2.Result, _Mapping]] = ...) -> None: ...

class IdentifyStreamRequest(_message.Message):
    __slots__ = ("query",)
    QUERY_FIELD_NUMBER: _ClassVar[int]
    query: _types_pb2.Query
    def __init__(self, query: _Optional[_Union[_types_pb2.Query, _Mapping]] = ...) -> None: ...

class IdentifyStreamResponse(_message.Message):
    __slots__ = ("results",)
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[_types_pb2.Result]
    def __init__(self, results: _Optional[_Iterable[_Union[_types_pb2.Result, _Mapping]]] = ...) -> None: ...

class SearchRequest(_message.Message):
    __slots__ = ("query",)
    QUERY_FIELD_NUMBER: _ClassVar[int]
    query: _types_pb2.Query
    def __init__(self, query: _Optional[_Union[_types_pb2.Query, _Mapping]] = ...) -> None: ...

class SearchResponse(_message.Message):
    __slots__ = ("result",)
    RESULT_FIELD_NUMBER: _ClassVar[int]
    result: _types_pb2.Result
    def __init__(self, result: _Optional[_Union[_types_pb2.Result, _Mapping]] = ...) -> None: ...

class SearchStreamRequest(_message.Message):
    __slots__ = ("query",)
    QUERY_FIELD_NUMBER: _ClassVar[int]
    query: _types_pb2.Query
    def __init__(self, query: _Optional[_Union[_types_pb2.Query, _Mapping]] = ...) -> None: ...

class SearchStreamResponse(_message.Message):
    __slots__ = ("results",)
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[_types_pb2.Result]
    def __init__(self, results: _Optional[_Iterable[_Union[_types_pb2.Result, _Mapping]]] = ...) -> None: ...

class VerifyRequest(_message.Message):
    __slots__ = ("gallery", "subject", "probes", "threshold", "groups")
    GALLERY_FIELD_NUMBER: _ClassVar[int]
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    PROBES_FIELD_NUMBER: _ClassVar[int]
    THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    gallery: str
    subject: str
    probes: _containers.RepeatedCompositeFieldContainer[_types_pb2.Templates]
    threshold: int
    groups: _types_pb2.Groups
    def __init__(self, gallery: _Optional[str] = ..., subject: _Optional[str] = ..., probes: _Optional[_Iterable[_Union[_types_pb2.Templates, _Mapping]]] = ..., threshold: _Optional[int] = ..., groups: _Optional[_Union[_types_pb2.Groups, _Mapping]] = ...) -> None: ...

class VerifyResponse(_message.Message):
    __slots__ = ("match", "distance", "suspended")
    MATCH_FIELD_NUMBER: _ClassVar[int]
    DISTANCE_FIELD_NUMBER: _ClassVar[int]
    SUSPENDED_FIELD_NUMBER: _ClassVar[int]
    match: _types_pb2.Candidate
    distance: int
    suspended: bool
    def __init__(self, match: _Optional[_Union[_types_pb2.Candidate, _Mapping]] = ..., distance: _Optional[int] = ..., suspended: bool = ...) -> None: ...

class GetSubjectRequest(_message.Message):
    __slots__ = ("gallery", "subject", "groups")
    GALLERY_FIELD_NUMBER: _ClassVar[int]
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    gallery: str
    subject: str
    groups: _types_pb2.Groups
    def __init__(self, gallery: _Optional[str] = ..., subject: _Optional[str] = ..., groups: _Optional[_Union[_types_pb2.Groups, _Mapping]] = ...) -> None: ...

class GetSubjectResponse(_message.Message):
    __slots__ = ("subject",)
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    subject: _types_pb2.Subject
    def __init__(self, subject: _Optional[_Union[_types_pb2.Subject, _Mapping]] = ...) -> None: ...

class ExportSubjectRequest(_message.Message):
    __slots__ = ("gallery", "subject")
    GALLERY_FIELD_NUMBER: _ClassVar[int]
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    gallery: str
    subject: str
    def __init__(self, gallery: _Optional[str] = ..., subject: _Optional[str] = ...) -> None: ...

class ExportSubjectResponse(_message.Message):
    __slots__ = ("subject", "enrolled_at", "history")
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    ENROLLED_AT_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    subject: _types_pb2.Subject
    enrolled_at: _containers.RepeatedScalarFieldContainer[float]
    history: _types_pb2.AuditHistory
    def __init__(self, subject: _Optional[_Union[_types_pb2.Subject, _Mapping]] = ..., enrolled_at: _Optional[_Iterable[float]] = ..., history: _Optional[_Union[_types_pb2.AuditHistory, _Mapping]] = ...) -> None: ...

class ListSubjectsRequest(_message.Message):
    __slots__ = ("gallery", "after", "limit", "groups", "pending_renewal")
    GALLERY_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    PENDING_RENEWAL_FIELD_NUMBER: _ClassVar[int]
    gallery: str
    after: str
    limit: int
    groups: _types_pb2.Groups
    pending_renewal: bool
    def __init__(self, gallery: _Optional[str] = ..., after: _Optional[str] = ..., limit: _Optional[int] = ..., groups: _Optional[_Union[_types_pb2.Groups, _Mapping]] = ..., pending_renewal: bool = ...) -> None: ...

class ListSubjectsResponse(_message.Message):
    __slots__ = ("subjects",)
    SUBJECTS_FIELD_NUMBER: _ClassVar[int]
    subjects: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, subjects: _Optional[_Iterable[str]] = ...) -> None: ...

class UpdateSubjectRequest(_message.Message):
    __slots__ = ("gallery", "subject", "details", "request_id")
    GALLERY_FIELD_NUMBER: _ClassVar[int]
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    gallery: str
    subject: str
    details: _types_pb2.Details
    request_id: str
    def __init__(self, gallery: _Optional[str] = ..., subject: _Optional[str] = ..., details: _Optional[_Union[_types_pb2.Details, _Mapping]] = ..., request_id: _Optional[str] = ...) -> None: ...

class UpdateSubjectResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RenameSubjectRequest(_message.Message):
    __slots__ = ("gallery", "subject", "to", "request_id")
    GALLERY_FIELD_NUMBER: _ClassVar[int]
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    TO_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    gallery: str
    subject: str
    to: str
    request_id: str
    def __init__(self, gallery: _Optional[str] = ..., subject: _Optional[str] = ..., to: _Optional[str] = ..., request_id: _Optional[str] = ...) -> None: ...

class RenameSubjectResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class AdjudicateRequest(_message.Message):
    __slots__ = ("gallery", "same", "different", "request_id", "dry_run", "require_alike")
    GALLERY_FIELD_NUMBER: _ClassVar[int]
    SAME_FIELD_NUMBER: _ClassVar[int]
    DIFFERENT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    REQUIRE_ALIKE_FIELD_NUMBER: _ClassVar[int]
    gallery: str
    same: _containers.RepeatedCompositeFieldContainer[_types_pb2.Pair]
    different: _containers.RepeatedCompositeFieldContainer[_types_pb2.Pair]
    request_id: str
    dry_run: bool
    require_alike: bool
    def __init__(self, gallery: _Optional[str] = ..., same: _Optional[_Iterable[_Union[_types_pb2.Pair, _Mapping]]] = ..., different: _Optional[_Iterable[_Union[_types_pb2.Pair, _Mapping]]] = ..., request_id: _Optional[str] = ..., dry_run: bool = ..., require_alike: bool = ...) -> None: ...

class AdjudicateResponse(_message.Message):
    __slots__ = ("merged", "marked", "applicants")
    MERGED_FIELD_NUMBER: _ClassVar[int]
    MARKED_FIELD_NUMBER: _ClassVar[int]
    APPLICANTS_FIELD_NUMBER: _ClassVar[int]
    merged: int
    marked: int
    applicants: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, merged: _Optional[int] = ..., marked: _Optional[int] = ..., applicants: _Optional[_Iterable[str]] = ...) -> None: ...

class MergeSubjectsRequest(_message.Message):
    __slots__ = ("gallery", "subject", "into", "request_id")
    GALLERY_FIELD_NUMBER: _ClassVar[int]
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    INTO_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    gallery: str
    subject: str
    into: str
    request_id: str
    def __init__(self, gallery: _Optional[str] = ..., subject: _Optional[str] = ..., into: _Optional[str] = ..., request_id: _Optional[str] = ...) -> None: ...

class MergeSubjectsResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class MoveEnrolmentRequest(_message.Message):
    __slots__ = ("gallery", "enrolment", "to", "request_id")
    GALLERY_FIELD_NUMBER: _ClassVar[int]
    ENROLMENT_FIELD_NUMBER: _ClassVar[int]
    TO_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    gallery: str
    enrolment: int
    to: str
    request_id: str
    def __init__(self, gallery: _Optional[str] = ..., enrolment: _Optional[int] = ..., to: _Optional[str] = ..., request_id: _Optional[str] = ...) -> None: ...

class MoveEnrolmentResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DeleteEnrolmentRequest(_message.Message):
    __slots__ = ("gallery", "enrolment", "request_id")
    GALLERY_FIELD_NUMBER: _ClassVar[int]
    ENROLMENT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    gallery: str
    enrolment: int
    request_id: str
    def __init__(self, gallery: _Optional[str] = ..., enrolment: _Optional[int] = ..., request_id: _Optional[str] = ...) -> None: ...

class DeleteEnrolmentResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CalibrateRequest(_message.Message):
    __slots__ = ("gallery", "fpir", "request_id", "strangers", "total_rows", "mates", "keep_strangers", "force", "dry_run")
    GALLERY_FIELD_NUMBER: _ClassVar[int]
    FPIR_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    STRANGERS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_ROWS_FIELD_NUMBER: _ClassVar[int]
    MATES_FIELD_NUMBER: _ClassVar[int]
    KEEP_STRANGERS_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    gallery: str
    fpir: float
    request_id: str
    strangers: _types_pb2.Templates
    total_rows: int
    mates: _types_pb2.Rows
    keep_strangers: bool
    force: bool
    dry_run: bool
    def __init__(self, gallery: _Optional[str] = ..., fpir: _Optional[float] = ..., request_id: _Optional[str] = ..., strangers: _Optional[_Union[_types_pb2.Templates, _Mapping]] = ..., total_rows: _Optional[int] = ..., mates: _Optional[_Union[_types_pb2.Rows, _Mapping]] = ..., keep_strangers: bool = ..., force: bool = ..., dry_run: bool = ...) -> None: ...

class CalibrateResponse(_message.Message):
    __slots__ = ("threshold", "probes", "false_matches", "fpir_bound", "extrapolated", "duplicates", "previous_threshold", "mates", "look_alikes")
    THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    PROBES_FIELD_NUMBER: _ClassVar[int]
    FALSE_MATCHES_FIELD_NUMBER: _ClassVar[int]
    FPIR_BOUND_FIELD_NUMBER: _ClassVar[int]
    EXTRAPOLATED_FIELD_NUMBER: _ClassVar[int]
    DUPLICATES_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    MATES_FIELD_NUMBER: _ClassVar[int]
    LOOK_ALIKES_FIELD_NUMBER: _ClassVar[int]
    threshold: int
    probes: int
    false_matches: int
    fpir_bound: float
    extrapolated: bool
    duplicates: _containers.RepeatedCompositeFieldContainer[_types_pb2.SuspectedDuplicate]
    previous_threshold: int
    mates: _types_pb2.Mates
    look_alikes: _containers.RepeatedCompositeFieldContainer[_types_pb2.LookAlike]
    def __init__(self, threshold: _Optional[int] = ..., probes: _Optional[int] = ..., false_matches: _Optional[int] = ..., fpir_bound: _Optional[float] = ..., extrapolated: bool = ..., duplicates: _Optional[_Iterable[_Union[_types_pb2.SuspectedDuplicate, _Mapping]]] = ..., previous_threshold: _Optional[int] = ..., mates: _Optional[_Union[_types_pb2.Mates, _Mapping]] = ..., look_alikes: _Optional[_Iterable[_Union[_types_pb2.LookAlike, _Mapping]]] = ...) -> None: ...

class BeginRenewalRequest(_message.Message):
    __slots__ = ("gallery", "format", "threshold", "request_id")
    GALLERY_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    gallery: str
    format: _types_pb2.TemplateFormat
    threshold: int
    request_id: str
    def __init__(self, gallery: _Optional[str] = ..., format: _Optional[_Union[_types_pb2.TemplateFormat, _Mapping]] = ..., threshold: _Optional[int] = ..., request_id: _Optional[str] = ...) -> None: ...

class BeginRenewalResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FinishRenewalRequest(_message.Message):
    __slots__ = ("gallery", "drop_pending", "request_id")
    GALLERY_FIELD_NUMBER: _ClassVar[int]
    DROP_PENDING_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    gallery: str
    drop_pending: bool
    request_id: str
    def __init__(self, gallery: _Optional[str] = ..., drop_pending: bool = ..., request_id: _Optional[str] = ...) -> None: ...

class FinishRenewalResponse(_message.Message):
    __slots__ = ("dropped",)
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    dropped: int
    def __init__(self, dropped: _Optional[int] = ...) -> None: ...

class CancelRenewalRequest(_message.Message):
    __slots__ = ("gallery", "request_id")
    GALLERY_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    gallery: str
    request_id: str
    def __init__(self, gallery: _Optional[str] = ..., request_id: _Optional[str] = ...) -> None: ...

class CancelRenewalResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ExportRequest(_message.Message):
    __slots__ = ("gallery", "subjects")
    GALLERY_FIELD_NUMBER: _ClassVar[int]
    SUBJECTS_FIELD_NUMBER: _ClassVar[int]
    gallery: str
    subjects: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, gallery: _Optional[str] = ..., subjects: _Optional[_Iterable[str]] = ...) -> None: ...

class ExportResponse(_message.Message):
    __slots__ = ("info", "rows", "enrolments")
    INFO_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    ENROLMENTS_FIELD_NUMBER: _ClassVar[int]
    info: _types_pb2.GalleryInfo
    rows: _types_pb2.Rows
    enrolments: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, info: _Optional[_Union[_types_pb2.GalleryInfo, _Mapping]] = ..., rows: _Optional[_Union[_types_pb2.Rows, _Mapping]] = ..., enrolments: _Optional[_Iterable[int]] = ...) -> None: ...

class BackupRequest(_message.Message):
    __slots__ = ("skip_damaged",)
    SKIP_DAMAGED_FIELD_NUMBER: _ClassVar[int]
    skip_damaged: bool
    def __init__(self, skip_damaged: bool = ...) -> None: ...

class BackupResponse(_message.Message):
    __slots__ = ("data", "missing")
    DATA_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    missing: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, data: _Optional[bytes] = ..., missing: _Optional[_Iterable[str]] = ...) -> None: ...

class PurgeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PurgeResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CompactRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CompactResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CheckRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CheckResponse(_message.Message):
    __slots__ = ("problems",)
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    problems: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, problems: _Optional[_Iterable[str]] = ...) -> None: ...
