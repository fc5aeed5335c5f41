"""Turn messages into the engine's terms, checking their names. The engine checks the templates."""

from collections.abc import Sequence
from typing import Any

from veildex import limits, moments, names, wire
from veildex.errors import InvalidInputError
from veildex.v1 import types_pb2
from veildex_server.engine.values import Details, Packed, Pair, Query, RowBatch, WriteIdentity
from veildex_server.rpc.caller import Caller

_REQUEST_ID_BYTES_MAX = 2 * limits.NAME_BYTES_MAX


def request(message: Any, caller: Caller, content: bytes | None = None) -> WriteIdentity:
    """What tells this write from others is its whole message, or else `content` and the rows that follow."""
    id = message.request_id
    limits.within("the bytes of a request id", len(id.encode()), 0, _REQUEST_ID_BYTES_MAX)
    content = message.SerializeToString(deterministic=True) if content is None else content
    return WriteIdentity(id, message.DESCRIPTOR.name.encode() + content, caller.check)


def group_filter(message: Any) -> tuple[str, ...] | None:
    if not message.HasField("groups"):
        return None
    if not message.groups.names:
        raise InvalidInputError(
            "a filter of no groups would find nobody; name a group, or leave the filter out"
        )
    return names.groups(message.groups.names)


def details(message: types_pb2.Details) -> Details:
    return Details(
        names.groups(message.groups.names) if message.HasField("groups") else None,
        names.attributes(message.attributes.values) if message.HasField("attributes") else None,
        wire.optional(message, "suspended"),
        moments.checked(message.expires_at) if message.HasField("expires_at") else None,
    )


def pairs(messages: Sequence[types_pb2.Pair]) -> list[Pair]:
    return [(names.subject(each.subject_a), names.subject(each.subject_b)) for each in messages]


def batch(
    rows: types_pb2.Rows, old_templates: Sequence[Packed] = (), from_enrolments: Sequence[int] = ()
) -> RowBatch:
    table = [details(each) for each in rows.details]
    columns = {name: each.values[:] for name, each in rows.attribute_columns.items()}
    return RowBatch(
        rows.subjects[:],
        rows.templates,
        table,
        rows.detail_indexes[:],
        old_templates,
        from_enrolments,
        columns,
    )


def query(message: types_pb2.Query, decides: bool) -> Query:
    has = message.HasField
    return Query(
        names.normal(message.gallery),
        decides,
        message.k if has("k") else None,
        message.threshold if has("threshold") else None,
        message.recall if has("recall") else None,
        message.strategy,
        message.max_bins if has("max_bins") else None,
        *((group_filter(message), not message.groups.literal) if has("groups") else ()),
    )
