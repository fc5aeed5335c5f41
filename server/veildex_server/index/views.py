"""A segment as the kernels see it: its arrays' addresses, with the rows that a search must pass over."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from veildex.templates import TemplateFormat
from veildex_server.index.filters import Spread
from veildex_server.kernels import planes
from veildex_server.kernels.jit import Bytes
from veildex_server.kernels.rows import distances
from veildex_server.storage.segment import Segment, bitmap
from veildex_server.storage.texts import Texts

_VIEWS_MAX = 64  # kept for each segment; one takes up to two bits a row
_SAMPLE_PAIRS = 2048


class Audience(NamedTuple):
    """Whom a search may find."""

    groups: tuple[str, ...] | None = None
    suspended_too: bool = False


class View(NamedTuple):
    record: tuple[Any, ...]  # of `kernels.job.SEGMENT`
    visible: int
    hidden: Bytes | None
    excluded: Bytes | None  # the part of `hidden` that no deletion changes
    dead: Bytes | None


def _address(array: NDArray[Any] | None) -> int:
    return 0 if array is None else array.ctypes.data


def _texts(column: Texts) -> tuple[int, ...]:
    return (
        _address(column.codes),
        _address(column.offsets),
        _address(column.data),
        column.entries,
        len(column.data),
    )


def _excluded(segment: Segment, audience: Audience) -> Bytes | None:
    suspended, masks = segment.rows.suspended, []
    if audience.groups is not None:
        masks.append(~segment.in_groups(audience.groups))
    if not audience.suspended_too and len(suspended.data) > suspended.entries:
        masks.append(suspended.containing("1"))
    if not masks or not (mask := np.logical_or.reduce(masks)).any():
        return None
    return bitmap(len(mask), np.packbits(mask, bitorder="little"))


def view(segment: Segment, format: TemplateFormat, audience: Audience) -> View:
    """The record holds addresses: use it only while both the segment and the view are held."""
    views: dict[Audience, View] = segment.memo.setdefault("views", {})
    known = views.get(audience)
    if known and known.dead is segment.dead:
        return known
    excluded = known.excluded if known else _excluded(segment, audience)
    hidden = (
        segment.dead if excluded is None else excluded if segment.dead is None else excluded | segment.dead
    )
    rows, block = segment.rows, segment.block
    stripes, bins = (0, 0, 0), (_address(segment.patterns), 0, 0)
    forest: tuple[int, ...] = (0, 0, 0, 0, 0)
    if block:
        stripe_rows, _, plane_bytes = planes.stripe_shape(len(rows), format.bits)
        stripes = _address(block.planes), stripe_rows, plane_bytes
        bins = _address(segment.patterns), len(segment.patterns), _address(block.bin_starts)
        if tree := block.tree:
            forest = _address(tree.nodes), _address(tree.leaves), _address(tree.symbols), *tree.symbols.shape
    record = (
        *(len(rows), _address(rows.source), _address(rows.enrolments), _address(hidden)),
        *(*stripes, *bins, *forest, _texts(rows.subjects), _texts(rows.attributes)),
    )
    visible = segment.live_count
    if excluded is not None and hidden is not None:
        visible = len(rows) - int(np.bitwise_count(hidden.view(np.uint64)).sum())
    if len(views) >= _VIEWS_MAX:
        views.clear()
    made = views[audience] = View(record, visible, hidden, excluded, segment.dead)
    return made


def spread(block: Segment, format: TemplateFormat) -> Spread:
    """Measured on random pairs of rows, and rounded so that similar blocks share their filters."""
    if "spread" not in block.memo:
        a, b = np.random.default_rng(0).integers(len(block.rows), size=(2, _SAMPLE_PAIRS))
        shares = distances(block.rows.words(a), block.rows.words(b), format.symbol_bits) / format.symbols
        low, middle = np.quantile(shares, [0.0228, 0.5])  # Only the lower tail gets through a filter.
        block.memo["spread"] = Spread(round(float(middle), 2), round(float(middle - low) / 2, 3))
    return Spread(*block.memo["spread"])
