"""Check what a request holds and turn it into the engine's terms. Nothing unchecked gets past here."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from veildex import limits, names
from veildex.errors import InvalidInputError, LimitError, TemplateSizeError
from veildex.templates import TemplateFormat, Templates
from veildex.v1 import types_pb2
from veildex_server.engine import lookup
from veildex_server.engine.staging import UNSET
from veildex_server.index.planner import STRATEGIES, Question
from veildex_server.index.views import Audience
from veildex_server.kernels.jit import Words
from veildex_server.storage.rows import DETAILS, to_words
from veildex_server.storage.state import Gallery
from veildex_server.storage.texts import Texts, zero_codes

M = TypeVar("M")
_K_DEFAULT = 10
_UNSET_COLUMN = Texts.of([UNSET])


def subjects(ids: Sequence[str], first_row: int = 0) -> Texts:
    """`names.subject` for a whole column at once."""
    column = Texts.from_bytes(names.normal("\0".join([*ids, ""])).encode())
    sizes = column.offsets[1:] - column.offsets[:-1] - 1
    if len(column) != len(ids) or (ids and not 0 < sizes.min() <= sizes.max() <= limits.SUBJECT_BYTES_MAX):
        for row, id in enumerate(ids, first_row):
            names.subject(id, row)
    return column


def group_filter(request: Any) -> tuple[str, ...] | None:
    if not request.HasField("groups"):
        return None
    if not request.groups.names:
        raise InvalidInputError(
            "a filter of no groups would find nobody; name a group, or leave the filter out"
        )
    return names.groups(request.groups.names)


def details(message: types_pb2.Details) -> dict[str, str]:
    """Those that are present, as `storage.rows.Rows` holds them."""
    found = {}
    if message.HasField("groups"):
        groups = names.groups(message.groups.names)
        found["groups"] = "\n".join(["", *groups, ""]) if groups else ""
    if message.HasField("attributes"):
        values = names.attributes(message.attributes.values)
        found["attributes"] = json.dumps(values, ensure_ascii=False, separators=(",", ":")) if values else ""
    if message.HasField("suspended"):
        found["suspended"] = "1" if message.suspended else ""
    return found


def words(message: types_pb2.Templates, format: TemplateFormat) -> Words:
    packed = np.frombuffer(message.bits, np.uint8)
    if len(packed) % format.row_bytes:
        raise TemplateSizeError(
            f"expected {format.row_bytes} bytes for each template of {format.bits} bits, "
            f"received {len(packed):,} in all"
        )
    packed = packed.reshape(-1, format.row_bytes)
    return to_words(Templates(packed, format).bits if format.bits % 8 else packed)  # That checks the padding.


def rows(message: types_pb2.Rows, format: TemplateFormat, first_row: int) -> tuple[Words, list[Texts]]:
    """The templates, and the columns of `storage.rows.COLUMNS`."""
    templates, count = words(message.templates, format), len(message.subjects)
    if len(templates) != count:
        raise TemplateSizeError(
            f"received {count:,} subjects, but {len(templates):,} templates of {format.bits} bits"
        )
    indexes = np.array(message.detail_indexes, np.uint32) if message.detail_indexes else zero_codes(count)
    if len(indexes) != count or (message.detail_indexes and indexes.max() >= len(message.details)):
        raise InvalidInputError("detail_indexes must have a place in details for each row")
    if len(message.details) > 1 and not message.detail_indexes:
        raise InvalidInputError("several details need detail_indexes, to say which row has which")
    table = [details(each) for each in message.details]
    columns = [
        Texts.of([each.get(field, UNSET) for each in table])
        if any(field in each for each in table)
        else _UNSET_COLUMN
        for field in DETAILS
    ]
    return templates, [
        subjects(message.subjects[:], first_row),
        *(column.recoded(indexes) for column in columns),
    ]


def counted(first: M, rest: Iterator[M], size: Any) -> Iterator[M]:
    """The messages of a stream, which is whole only if its last one has the right `total_rows`."""
    message: Any = first
    total = 0
    while message is not None:
        yield message
        total += size(message)
        if total > limits.STAGED_ROWS_MAX:
            raise LimitError(f"one call takes at most {limits.STAGED_ROWS_MAX:,} rows; split it")
        if message.HasField("total_rows"):
            if message.total_rows != total or next(rest, None) is not None:
                raise InvalidInputError(
                    f"total_rows is {message.total_rows:,}, which is not what the stream holds"
                )
            return
        message = next(rest, None)
    raise InvalidInputError("the stream ended without total_rows, so nothing was changed")


def first_of(requests: Iterator[M]) -> M:
    for request in requests:
        return request
    raise InvalidInputError("the stream has no message")


def probes(gallery: Gallery, messages: Sequence[types_pb2.Templates]) -> lookup.ByCollection:
    """For each live format that has any. Templates of other formats are ignored."""
    found: dict[int, lookup.Probes] = {}
    for message in messages:
        for place, collection in enumerate(gallery.collections):
            format = collection.format
            if format.id != message.format_id:
                continue
            if place in found:
                raise InvalidInputError(
                    "a query has one entry for each format; join a batch's templates end to end"
                )
            own, hints = words(message, format), message.hints
            if hints and len(hints) != len(own) * format.symbols:
                raise InvalidInputError(
                    f"malformed hints: expected {format.symbols} bytes for each probe, or none"
                )
            found[place] = lookup.Probes(
                own, np.frombuffer(hints, np.uint8).reshape(len(own), -1) if hints else None
            )
    lookup.require_probes(gallery, found)
    if len(found) > 1 and len(found[0].words) != len(found[1].words):
        raise InvalidInputError("each format needs as many templates as the other")
    return found


def question(gallery: Gallery, query: types_pb2.Query, spare: int) -> Question:
    """`spare` more subjects than k are kept."""
    k = query.k
    if not 0 < k <= limits.K_MAX:
        k = limits.within("k", k, 1, limits.K_MAX) if query.HasField("k") else _K_DEFAULT
    recall, strategy, max_bins = query.recall if query.HasField("recall") else 1.0, query.strategy, 0
    if not 0 < recall <= 1:
        raise InvalidInputError(f"recall must be above 0 and at most 1, such as 0.99; received {recall}")
    if strategy and strategy not in STRATEGIES:
        raise InvalidInputError(
            f"strategy must be one of {', '.join(STRATEGIES)}; received {strategy[:50]!r}"
        )
    if strategy == "tree" and not gallery.tree:
        raise InvalidInputError(
            f"gallery {gallery.name!r} has no tree; switch it on with configure(tree=True)"
        )
    if strategy == "bins" or query.HasField("max_bins"):
        if strategy not in ("", "bins") or query.HasField("recall"):
            raise InvalidInputError("max_bins goes with the strategy 'bins', which promises no recall")
        strategy, max_bins = "bins", 1 << limits.PATTERN_BITS_MAX
        if query.HasField("max_bins"):
            max_bins = limits.within("max_bins", query.max_bins, 1, max_bins)
    audience = (group_filter(query), False)
    values = k + spare, recall, strategy, tuple.__new__(Audience, audience), gallery.pattern_bits, max_bins
    return tuple.__new__(Question, values)
