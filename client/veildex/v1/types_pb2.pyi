from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TemplateFormat(_message.Message):
    __slots__ = ("scheme", "bits", "symbol_bits", "dimension", "model", "key_id", "parameters", "center", "per_subject", "parts")
    class ParametersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    SCHEME_FIELD_NUMBER: _ClassVar[int]
    BITS_FIELD_NUMBER: _ClassVar[int]
    SYMBOL_BITS_FIELD_NUMBER: _ClassVar[int]
    DIMENSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    KEY_ID_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    CENTER_FIELD_NUMBER: _ClassVar[int]
    PER_SUBJECT_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    scheme: str
    bits: int
    symbol_bits: int
    dimension: int
    model: str
    key_id: str
    parameters: _containers.ScalarMap[str, int]
    center: bytes
    per_subject: bool
    parts: _containers.RepeatedCompositeFieldContainer[TemplateFormat]
    def __init__(self, scheme: _Optional[str] = ..., bits: _Optional[int] = ..., symbol_bits: _Optional[int] = ..., dimension: _Optional[int] = ..., model: _Optional[str] = ..., key_id: _Optional[str] = ..., parameters: _Optional[_Mapping[str, int]] = ..., center: _Optional[bytes] = ..., per_subject: bool = ..., parts: _Optional[_Iterable[_Union[TemplateFormat, _Mapping]]] = ...) -> None: ...

class Templates(_message.Message):
    __slots__ = ("format_id", "bits", "hints")
    FORMAT_ID_FIELD_NUMBER: _ClassVar[int]
    BITS_FIELD_NUMBER: _ClassVar[int]
    HINTS_FIELD_NUMBER: _ClassVar[int]
    format_id: str
    bits: bytes
    hints: bytes
    def __init__(self, format_id: _Optional[str] = ..., bits: _Optional[bytes] = ..., hints: _Optional[bytes] = ...) -> None: ...

class Groups(_message.Message):
    __slots__ = ("names", "literal")
    NAMES_FIELD_NUMBER: _ClassVar[int]
    LITERAL_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    literal: bool
    def __init__(self, names: _Optional[_Iterable[str]] = ..., literal: bool = ...) -> None: ...

class Attributes(_message.Message):
    __slots__ = ("values",)
    class ValuesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.ScalarMap[str, str]
    def __init__(self, values: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Details(_message.Message):
    __slots__ = ("groups", "attributes", "suspended", "expires_at", "aliases", "distinct_from")
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    SUSPENDED_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_AT_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    DISTINCT_FROM_FIELD_NUMBER: _ClassVar[int]
    groups: Groups
    attributes: Attributes
    suspended: bool
    expires_at: float
    aliases: _containers.RepeatedScalarFieldContainer[str]
    distinct_from: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, groups: _Optional[_Union[Groups, _Mapping]] = ..., attributes: _Optional[_Union[Attributes, _Mapping]] = ..., suspended: bool = ..., expires_at: _Optional[float] = ..., aliases: _Optional[_Iterable[str]] = ..., distinct_from: _Optional[_Iterable[str]] = ...) -> None: ...

class Rows(_message.Message):
    __slots__ = ("subjects", "templates", "details", "detail_indexes", "attribute_columns")
    class AttributeColumnsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Column
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Column, _Mapping]] = ...) -> None: ...
    SUBJECTS_FIELD_NUMBER: _ClassVar[int]
    TEMPLATES_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    DETAIL_INDEXES_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTE_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    subjects: _containers.RepeatedScalarFieldContainer[str]
    templates: Templates
    details: _containers.RepeatedCompositeFieldContainer[Details]
    detail_indexes: _containers.RepeatedScalarFieldContainer[int]
    attribute_columns: _containers.MessageMap[str, Column]
    def __init__(self, subjects: _Optional[_Iterable[str]] = ..., templates: _Optional[_Union[Templates, _Mapping]] = ..., details: _Optional[_Iterable[_Union[Details, _Mapping]]] = ..., detail_indexes: _Optional[_Iterable[int]] = ..., attribute_columns: _Optional[_Mapping[str, Column]] = ...) -> None: ...

class Column(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, values: _Optional[_Iterable[str]] = ...) -> None: ...

class Candidate(_message.Message):
    __slots__ = ("subject", "enrolment", "distance", "attributes")
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    ENROLMENT_FIELD_NUMBER: _ClassVar[int]
    DISTANCE_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    subject: str
    enrolment: int
    distance: int
    attributes: _containers.ScalarMap[str, str]
    def __init__(self, subject: _Optional[str] = ..., enrolment: _Optional[int] = ..., distance: _Optional[int] = ..., attributes: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("candidates", "compared", "penetration", "bits_read", "strategy", "ambiguous", "truncated")
    CANDIDATES_FIELD_NUMBER: _ClassVar[int]
    COMPARED_FIELD_NUMBER: _ClassVar[int]
    PENETRATION_FIELD_NUMBER: _ClassVar[int]
    BITS_READ_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    AMBIGUOUS_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_FIELD_NUMBER: _ClassVar[int]
    candidates: _containers.RepeatedCompositeFieldContainer[Candidate]
    compared: int
    penetration: float
    bits_read: float
    strategy: str
    ambiguous: bool
    truncated: bool
    def __init__(self, candidates: _Optional[_Iterable[_Union[Candidate, _Mapping]]] = ..., compared: _Optional[int] = ..., penetration: _Optional[float] = ..., bits_read: _Optional[float] = ..., strategy: _Optional[str] = ..., ambiguous: bool = ..., truncated: bool = ...) -> None: ...

class Query(_message.Message):
    __slots__ = ("gallery", "probes", "k", "threshold", "recall", "strategy", "max_bins", "groups", "enrolment")
    GALLERY_FIELD_NUMBER: _ClassVar[int]
    PROBES_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    RECALL_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    MAX_BINS_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    ENROLMENT_FIELD_NUMBER: _ClassVar[int]
    gallery: str
    probes: _containers.RepeatedCompositeFieldContainer[Templates]
    k: int
    threshold: int
    recall: float
    strategy: str
    max_bins: int
    groups: Groups
    enrolment: int
    def __init__(self, gallery: _Optional[str] = ..., probes: _Optional[_Iterable[_Union[Templates, _Mapping]]] = ..., k: _Optional[int] = ..., threshold: _Optional[int] = ..., recall: _Optional[float] = ..., strategy: _Optional[str] = ..., max_bins: _Optional[int] = ..., groups: _Optional[_Union[Groups, _Mapping]] = ..., enrolment: _Optional[int] = ...) -> None: ...

class LiveFormat(_message.Message):
    __slots__ = ("format", "format_id", "threshold", "templates")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    FORMAT_ID_FIELD_NUMBER: _ClassVar[int]
    THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    TEMPLATES_FIELD_NUMBER: _ClassVar[int]
    format: TemplateFormat
    format_id: str
    threshold: int
    templates: int
    def __init__(self, format: _Optional[_Union[TemplateFormat, _Mapping]] = ..., format_id: _Optional[str] = ..., threshold: _Optional[int] = ..., templates: _Optional[int] = ...) -> None: ...

class GalleryInfo(_message.Message):
    __slots__ = ("name", "formats", "subjects", "pattern_bits", "tree", "fpir", "disk_bytes", "damage", "pending_renewal", "calibration_due", "kept_strangers", "renewals_from_templates", "last_enrolment")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FORMATS_FIELD_NUMBER: _ClassVar[int]
    SUBJECTS_FIELD_NUMBER: _ClassVar[int]
    PATTERN_BITS_FIELD_NUMBER: _ClassVar[int]
    TREE_FIELD_NUMBER: _ClassVar[int]
    FPIR_FIELD_NUMBER: _ClassVar[int]
    DISK_BYTES_FIELD_NUMBER: _ClassVar[int]
    DAMAGE_FIELD_NUMBER: _ClassVar[int]
    PENDING_RENEWAL_FIELD_NUMBER: _ClassVar[int]
    CALIBRATION_DUE_FIELD_NUMBER: _ClassVar[int]
    KEPT_STRANGERS_FIELD_NUMBER: _ClassVar[int]
    RENEWALS_FROM_TEMPLATES_FIELD_NUMBER: _ClassVar[int]
    LAST_ENROLMENT_FIELD_NUMBER: _ClassVar[int]
    name: str
    formats: _containers.RepeatedCompositeFieldContainer[LiveFormat]
    subjects: int
    pattern_bits: int
    tree: bool
    fpir: float
    disk_bytes: int
    damage: str
    pending_renewal: int
    calibration_due: str
    kept_strangers: int
    renewals_from_templates: int
    last_enrolment: int
    def __init__(self, name: _Optional[str] = ..., formats: _Optional[_Iterable[_Union[LiveFormat, _Mapping]]] = ..., subjects: _Optional[int] = ..., pattern_bits: _Optional[int] = ..., tree: bool = ..., fpir: _Optional[float] = ..., disk_bytes: _Optional[int] = ..., damage: _Optional[str] = ..., pending_renewal: _Optional[int] = ..., calibration_due: _Optional[str] = ..., kept_strangers: _Optional[int] = ..., renewals_from_templates: _Optional[int] = ..., last_enrolment: _Optional[int] = ...) -> None: ...

class Subject(_message.Message):
    __slots__ = ("id", "details", "enrolments")
    ID_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    ENROLMENTS_FIELD_NUMBER: _ClassVar[int]
    id: str
    details: Details
    enrolments: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, id: _Optional[str] = ..., details: _Optional[_Union[Details, _Mapping]] = ..., enrolments: _Optional[_Iterable[int]] = ...) -> None: ...

class SuspectedDuplicate(_message.Message):
    __slots__ = ("subject_a", "subject_b", "distance")
    SUBJECT_A_FIELD_NUMBER: _ClassVar[int]
    SUBJECT_B_FIELD_NUMBER: _ClassVar[int]
    DISTANCE_FIELD_NUMBER: _ClassVar[int]
    subject_a: str
    subject_b: str
    distance: int
    def __init__(self, subject_a: _Optional[str] = ..., subject_b: _Optional[str] = ..., distance: _Optional[int] = ...) -> None: ...

class LookAlike(_message.Message):
    __slots__ = ("row", "subject", "distance")
    ROW_FIELD_NUMBER: _ClassVar[int]
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    DISTANCE_FIELD_NUMBER: _ClassVar[int]
    row: int
    subject: str
    distance: int
    def __init__(self, row: _Optional[int] = ..., subject: _Optional[str] = ..., distance: _Optional[int] = ...) -> None: ...

class Mates(_message.Message):
    __slots__ = ("tried", "missed_before", "missed")
    TRIED_FIELD_NUMBER: _ClassVar[int]
    MISSED_BEFORE_FIELD_NUMBER: _ClassVar[int]
    MISSED_FIELD_NUMBER: _ClassVar[int]
    tried: int
    missed_before: int
    missed: int
    def __init__(self, tried: _Optional[int] = ..., missed_before: _Optional[int] = ..., missed: _Optional[int] = ...) -> None: ...

class Pair(_message.Message):
    __slots__ = ("subject_a", "subject_b")
    SUBJECT_A_FIELD_NUMBER: _ClassVar[int]
    SUBJECT_B_FIELD_NUMBER: _ClassVar[int]
    subject_a: str
    subject_b: str
    def __init__(self, subject_a: _Optional[str] = ..., subject_b: _Optional[str] = ...) -> None: ...

class AuditEvent(_message.Message):
    __slots__ = ("time", "method", "token", "peer", "enrolments", "effects")
    TIME_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    ENROLMENTS_FIELD_NUMBER: _ClassVar[int]
    EFFECTS_FIELD_NUMBER: _ClassVar[int]
    time: str
    method: str
    token: str
    peer: str
    enrolments: _containers.RepeatedScalarFieldContainer[int]
    effects: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, time: _Optional[str] = ..., method: _Optional[str] = ..., token: _Optional[str] = ..., peer: _Optional[str] = ..., enrolments: _Optional[_Iterable[int]] = ..., effects: _Optional[_Iterable[str]] = ...) -> None: ...

class AuditHistory(_message.Message):
    __slots__ = ("enrolments", "events", "removed_before", "members_away")
    ENROLMENTS_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    REMOVED_BEFORE_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_AWAY_FIELD_NUMBER: _ClassVar[int]
    enrolments: _containers.RepeatedScalarFieldContainer[int]
    events: _containers.RepeatedCompositeFieldContainer[AuditEvent]
    removed_before: str
    members_away: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, enrolments: _Optional[_Iterable[int]] = ..., events: _Optional[_Iterable[_Union[AuditEvent, _Mapping]]] = ..., removed_before: _Optional[str] = ..., members_away: _Optional[_Iterable[str]] = ...) -> None: ...
