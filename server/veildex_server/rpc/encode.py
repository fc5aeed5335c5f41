"""Turn the engine's answers into messages."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from veildex import results, wire
from veildex.templates import TemplateFormat, Templates
from veildex.v1 import types_pb2
from veildex_server.engine.galleries import pending_count
from veildex_server.index.searcher import Answer, Hit
from veildex_server.storage.rows import Rows
from veildex_server.storage.state import Gallery
from veildex_server.storage.texts import Texts


def _groups(stored: str) -> list[str]:
    return stored.split("\n")[1:-1]


def _attributes(stored: str) -> Any:
    return json.loads(stored) if stored else {}


def details(stored: Mapping[str, str]) -> types_pb2.Details:
    return wire.details_message(
        _groups(stored["groups"]), _attributes(stored["attributes"]), bool(stored["suspended"])
    )


def candidate(message: types_pb2.Candidate, hit: Hit) -> None:
    message.distance, message.subject, message.enrolment, attributes = hit
    if attributes:
        message.attributes.update(_attributes(attributes))


def result(message: types_pb2.Result, answer: Answer, gallery: Gallery, k: int, decides: bool) -> None:
    hits, compared, bits_read, message.strategy = answer
    message.compared = compared
    message.penetration = compared / (gallery.templates or 1)
    message.bits_read = bits_read / (gallery.template_bits or 1)
    if hits:
        add = message.candidates.add
        for hit in hits[:k]:
            candidate(add(), hit)
        if decides and len(hits) > 1:
            message.ambiguous, message.truncated = True, len(hits) > k


def info(gallery: Gallery, *, formats_only: bool = False) -> types_pb2.GalleryInfo:
    message = types_pb2.GalleryInfo(name=gallery.name)
    for collection, threshold in zip(gallery.collections, gallery.thresholds, strict=True):
        live = message.formats.add(
            format=wire.format_message(collection.format), format_id=collection.format.id
        )
        if not formats_only:
            live.MergeFrom(types_pb2.LiveFormat(threshold=threshold, templates=collection.live_count))
            if collection.calibration:
                message.fpir = collection.calibration.fpir
    if not formats_only:
        message.subjects, message.pending_renewal = gallery.subjects, pending_count(gallery)
        message.pattern_bits, message.tree = gallery.pattern_bits, gallery.tree
        message.disk_bytes, message.damage = gallery.disk_bytes, gallery.damage
    return message


def rows(stored: Rows, format: TemplateFormat) -> results.Rows:
    """Of detached rows."""

    def column(texts: Texts, read: Any) -> list[Any] | None:
        if len(texts.data) == texts.entries:
            return None
        table = [read(texts.entry(code)) for code in range(texts.entries)]
        return [table[code] for code in texts.codes.tolist()]

    templates = Templates(stored.source.view(np.uint8)[:, : format.row_bytes], format)
    columns = (
        column(stored.groups, _groups),
        column(stored.attributes, _attributes),
        column(stored.suspended, bool),
    )
    return results.Rows(stored.subjects.tolist(), templates, *columns)
