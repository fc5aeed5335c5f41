from veildex.v1 import types_pb2 as _types_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class FollowRequest(_message.Message):
    __slots__ = ("hello", "order", "failure", "suspects_leader", "damaged")
    class Hello(_message.Message):
        __slots__ = ("member", "folder_id", "epoch", "term", "number", "made_at")
        MEMBER_FIELD_NUMBER: _ClassVar[int]
        FOLDER_ID_FIELD_NUMBER: _ClassVar[int]
        EPOCH_FIELD_NUMBER: _ClassVar[int]
        TERM_FIELD_NUMBER: _ClassVar[int]
        NUMBER_FIELD_NUMBER: _ClassVar[int]
        MADE_AT_FIELD_NUMBER: _ClassVar[int]
        member: str
        folder_id: str
        epoch: int
        term: str
        number: int
        made_at: float
        def __init__(self, member: _Optional[str] = ..., folder_id: _Optional[str] = ..., epoch: _Optional[int] = ..., term: _Optional[str] = ..., number: _Optional[int] = ..., made_at: _Optional[float] = ...) -> None: ...
    HELLO_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    SUSPECTS_LEADER_FIELD_NUMBER: _ClassVar[int]
    DAMAGED_FIELD_NUMBER: _ClassVar[int]
    hello: FollowRequest.Hello
    order: int
    failure: str
    suspects_leader: bool
    damaged: bool
    def __init__(self, hello: _Optional[_Union[FollowRequest.Hello, _Mapping]] = ..., order: _Optional[int] = ..., failure: _Optional[str] = ..., suspects_leader: bool = ..., damaged: bool = ...) -> None: ...

class FollowResponse(_message.Message):
    __slots__ = ("id", "prepare", "apply", "install", "receipts", "share", "await_readers")
    class Append(_message.Message):
        __slots__ = ("file", "offset", "data")
        FILE_FIELD_NUMBER: _ClassVar[int]
        OFFSET_FIELD_NUMBER: _ClassVar[int]
        DATA_FIELD_NUMBER: _ClassVar[int]
        file: str
        offset: int
        data: bytes
        def __init__(self, file: _Optional[str] = ..., offset: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...
    class Prepare(_message.Message):
        __slots__ = ("changes", "appends", "ends_erasure")
        CHANGES_FIELD_NUMBER: _ClassVar[int]
        APPENDS_FIELD_NUMBER: _ClassVar[int]
        ENDS_ERASURE_FIELD_NUMBER: _ClassVar[int]
        changes: bytes
        appends: _containers.RepeatedCompositeFieldContainer[FollowResponse.Append]
        ends_erasure: bool
        def __init__(self, changes: _Optional[bytes] = ..., appends: _Optional[_Iterable[_Union[FollowResponse.Append, _Mapping]]] = ..., ends_erasure: bool = ...) -> None: ...
    class Apply(_message.Message):
        __slots__ = ("term", "number")
        TERM_FIELD_NUMBER: _ClassVar[int]
        NUMBER_FIELD_NUMBER: _ClassVar[int]
        term: str
        number: int
        def __init__(self, term: _Optional[str] = ..., number: _Optional[int] = ...) -> None: ...
    class Receipts(_message.Message):
        __slots__ = ("keys", "values")
        KEYS_FIELD_NUMBER: _ClassVar[int]
        VALUES_FIELD_NUMBER: _ClassVar[int]
        keys: _containers.RepeatedScalarFieldContainer[bytes]
        values: _containers.RepeatedScalarFieldContainer[bytes]
        def __init__(self, keys: _Optional[_Iterable[bytes]] = ..., values: _Optional[_Iterable[bytes]] = ...) -> None: ...
    class Share(_message.Message):
        __slots__ = ("file", "size_bytes")
        FILE_FIELD_NUMBER: _ClassVar[int]
        SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
        file: str
        size_bytes: int
        def __init__(self, file: _Optional[str] = ..., size_bytes: _Optional[int] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    PREPARE_FIELD_NUMBER: _ClassVar[int]
    APPLY_FIELD_NUMBER: _ClassVar[int]
    INSTALL_FIELD_NUMBER: _ClassVar[int]
    RECEIPTS_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    AWAIT_READERS_FIELD_NUMBER: _ClassVar[int]
    id: int
    prepare: FollowResponse.Prepare
    apply: FollowResponse.Apply
    install: bytes
    receipts: FollowResponse.Receipts
    share: FollowResponse.Share
    await_readers: bool
    def __init__(self, id: _Optional[int] = ..., prepare: _Optional[_Union[FollowResponse.Prepare, _Mapping]] = ..., apply: _Optional[_Union[FollowResponse.Apply, _Mapping]] = ..., install: _Optional[bytes] = ..., receipts: _Optional[_Union[FollowResponse.Receipts, _Mapping]] = ..., share: _Optional[_Union[FollowResponse.Share, _Mapping]] = ..., await_readers: bool = ...) -> None: ...

class FetchRequest(_message.Message):
    __slots__ = ("file", "start", "end")
    FILE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    file: str
    start: int
    end: int
    def __init__(self, file: _Optional[str] = ..., start: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...

class FetchResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class ReadAuditRequest(_message.Message):
    __slots__ = ("enrolments",)
    ENROLMENTS_FIELD_NUMBER: _ClassVar[int]
    enrolments: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, enrolments: _Optional[_Iterable[int]] = ...) -> None: ...

class ReadAuditResponse(_message.Message):
    __slots__ = ("history",)
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    history: _types_pb2.AuditHistory
    def __init__(self, history: _Optional[_Union[_types_pb2.AuditHistory, _Mapping]] = ...) -> None: ...
