"""A segment as one audience sees it: its record for the kernels, with the rows that they must pass over."""

from typing import NamedTuple

import numpy as np

from veildex.templates import TemplateFormat
from veildex_server.index.recall import ErrorModel, tree_stretch
from veildex_server.kernels import planes
from veildex_server.kernels.jit import Bytes
from veildex_server.kernels.records import (
    BinsRecord,
    ForestRecord,
    PlanesRecord,
    SegmentRecord,
    TextRecord,
    address_of,
)
from veildex_server.storage import details
from veildex_server.storage.segment import Segment, Tree, bitmap
from veildex_server.storage.texts import Texts

_AUDIENCES_MAX = 64  # remembered for each segment; one takes up to two bits a row


class Audience(NamedTuple):
    """Whom a search may find."""

    groups: tuple[str, ...] | None = None
    suspended_too: bool = False


class SegmentView(NamedTuple):
    """The record has addresses: use it only while both the segment and this are held."""

    record: SegmentRecord
    visible_rows: int
    dead: Bytes | None  # Bitmaps: the deleted rows,
    excluded: Bytes | None  # those outside the audience,
    hidden: Bytes | None  # and the two together.


def _text_record(column: Texts) -> TextRecord:
    return TextRecord(
        codes=address_of(column.codes) if column.entries > 1 else 0,
        offsets=address_of(column.offsets),
        data=address_of(column.data),
        entries=column.entries,
        data_bytes=len(column.data),
    )


def _forest_record(tree: Tree, format: TemplateFormat) -> ForestRecord:
    trees, depth = tree.symbols.shape
    return ForestRecord(
        nodes=address_of(tree.nodes),
        leaves=address_of(tree.leaves),
        symbols=address_of(tree.symbols),
        trees=trees,
        depth=depth,
        stretch=tree_stretch(ErrorModel.of(format, hinted=True), trees * depth),
    )


_NO_PLANES, _NO_FOREST = PlanesRecord(), ForestRecord()


def _record(segment: Segment, format: TemplateFormat, hidden: Bytes | None) -> SegmentRecord:
    rows, block = segment.rows, segment.block
    return SegmentRecord(
        row_count=len(rows),
        rows=address_of(rows.source),
        planes=planes.record(block.planes, len(rows), format.bits) if block else _NO_PLANES,
        hidden=address_of(hidden),
        bins=BinsRecord(
            patterns=address_of(segment.patterns),
            starts=address_of(block.bin_starts) if block else 0,
            bin_count=len(segment.patterns) if block else 0,
        ),
        forest=_forest_record(block.tree, format) if block and block.tree else _NO_FOREST,
        enrolments=address_of(rows.enrolments),
        subjects=_text_record(rows.subjects),
        attributes=_text_record(rows.column("attributes")),
    )


def _excluded(segment: Segment, audience: Audience) -> Bytes | None:
    suspended, masks = segment.rows.column("suspended"), []
    if audience.groups is not None:
        masks.append(~segment.in_groups(audience.groups))
    if not audience.suspended_too and details.may_be_suspended(suspended):
        masks.append(details.is_suspended(suspended))
    if not masks or not (mask := np.logical_or.reduce(masks)).any():
        return None
    return bitmap(len(mask), np.packbits(mask, bitorder="little"))


def view_of(segment: Segment, format: TemplateFormat, audience: Audience) -> SegmentView:
    views: dict[Audience, SegmentView] = segment.memo.setdefault("views", {})
    known = views.get(audience)
    if known and known.dead is segment.dead:
        return known
    excluded = known.excluded if known else _excluded(segment, audience)  # No deletion changes it.
    if excluded is None:
        hidden, visible_rows = segment.dead, segment.live_count
    else:
        hidden = excluded if segment.dead is None else excluded | segment.dead
        visible_rows = len(segment.rows) - int(np.bitwise_count(hidden.view(np.uint64)).sum())
    view = SegmentView(_record(segment, format, hidden), visible_rows, segment.dead, excluded, hidden)
    if len(views) >= _AUDIENCES_MAX:
        views.clear()
    views[audience] = view
    return view
