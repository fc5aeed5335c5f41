"""Turn a question about a collection into a plan for the kernels, choosing a strategy for each block.

exact   filter on the planes with a bound that no hit can exceed
sieve   filter on a few symbols, with a bound that a mate keeps with the chance `recall`
tree    compare the rows of enough leaves that a mate is among them with that chance
bins    the exact filter on the bins of the probe's frequent patterns

A plan says what to try. The kernels report what ran.
"""

from enum import IntEnum, auto
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from veildex.templates import TemplateFormat
from veildex_server.index import filters
from veildex_server.index.recall import ErrorModel, bands_of, promised
from veildex_server.index.views import Audience, SegmentView, view_of
from veildex_server.kernels import planes, records
from veildex_server.kernels.machine import VECTOR_LANES
from veildex_server.kernels.records import PLAN, RANGE, SEGMENT, PlanRecord, address_of
from veildex_server.storage.segment import Segment
from veildex_server.storage.state import Collection

STRATEGIES = records.STRATEGIES
_SHARED_RANGE_BYTES = 1 << 19  # of planes, which a batch keeps in a core's own cache
_PLANS_MAX = 64
_BATCH_PROBES_MIN = 8
_TILED_PLANES_A_PROBE = 6  # Copying so many planes costs less than a probe's own reading of a few dozen.
_TILED_ROWS_MIN = 8192  # Fewer are in the cache as they are.


class Question(NamedTuple):
    keep: int  # subjects for each probe
    recall: float = 1.0
    strategy: str = ""  # one to force
    audience: Audience = Audience()
    pattern_bits: int = 0
    max_bins: int = 0


class Plan(NamedTuple):
    record: NDArray[Any]  # one `kernels.records.PLAN`
    uses_hints: bool
    probe_ns: float  # a guess, to decide on threads
    referents: object  # all that the addresses in `record` lead to


class _Crowd(IntEnum):
    """How many probes are searched at once."""

    FEW = auto()
    BATCH = auto()  # enough to share an exact filter's planes
    TILES = auto()  # enough to share a sieve's

    @classmethod
    def of(cls, probes: int, bits: int) -> "_Crowd":
        if probes < _BATCH_PROBES_MIN:
            return cls.FEW
        return cls.TILES if probes * _TILED_PLANES_A_PROBE >= bits else cls.BATCH


class _Visible(NamedTuple):
    segment: Segment
    view: SegmentView


class _Tasks(NamedTuple):
    ranges: NDArray[Any]  # of `kernels.records.RANGE`
    forests: NDArray[np.int64]  # the indexes of the segments to search by their trees
    probe_ns: float


@lru_cache(4096)
def ranges_of(index: int, count: int, bits: int, exact_batch: bool) -> NDArray[Any]:
    """A segment's `RANGE`s: its stripes, or for an exact batch parts of them that fit the cache.

    A sieve reads too little to repay so many ranges, and `kernels.tiles` cuts up a stripe itself.
    """
    stripe_rows = range_rows = planes.stripe_shape(count, bits)[0]
    if exact_batch:
        range_rows = max(_SHARED_RANGE_BYTES * 8 // bits // VECTOR_LANES, 4) * VECTOR_LANES
    firsts = [
        first
        for stripe in range(0, count, stripe_rows)
        for first in range(stripe, min(stripe + stripe_rows, count), range_rows)
    ]
    return np.array([(index, first, end) for first, end in pairwise([*firsts, count])], RANGE)


def _visible_segments(collection: Collection, audience: Audience) -> list[_Visible]:
    """Largest first: the threads then end on small tasks, and the radius tightens before the tail."""
    segments = sorted(collection.segments, key=lambda segment: -len(segment.rows))
    views = (_Visible(segment, view_of(segment, collection.format, audience)) for segment in segments)
    return [each for each in views if each.view.visible_rows]


def _spread(visible: list[_Visible], format: TemplateFormat) -> filters.Spread:
    """That of the largest block."""
    for segment, _ in visible:
        if segment.block:
            if "spread" not in segment.memo:
                segment.memo["spread"] = filters.Spread.of(
                    segment.rows.source, format.bits, format.symbol_bits
                )
            spread: filters.Spread = segment.memo["spread"]
            return spread
    return filters.Spread()


def _likely_radius(need: filters.Need, threshold: int | None) -> int:
    """With no threshold, the radius soon falls to the distance of the nearest strangers."""
    if threshold is not None:
        return threshold
    return max(int((need.spread.mean - 4 * need.spread.deviation) * need.model.symbols), 0)


def _by_tree(
    segment: Segment, forced: str, need: filters.Need, scan_ns: float, has_threshold: bool
) -> float | None:
    """The cost of the block's trees, if it is to be searched by them."""
    tree = segment.block and segment.block.tree
    if not tree or need.recall == 1 or forced == "sieve":
        return None
    if not has_threshold:  # The radius is not known in time to plan on it.
        return scan_ns if forced == "tree" else None
    trees_ns = filters.trees_ns(need, len(segment.rows), *tree.symbols.shape)
    if trees_ns < (np.inf if forced == "tree" else scan_ns):
        return min(trees_ns, 8 * scan_ns)
    return None


def _tasks(
    visible: list[_Visible], forced: str, need: filters.Need, chosen: filters.Filters, threshold: int | None
) -> _Tasks:
    """Give each segment to its trees or to a scan. The bins are walked with no list of tasks."""
    bits = need.model.symbols * need.symbol_bits
    exact_batch = need.batched and not chosen.sieve_width and not need.tiled
    block_row_ns = float(chosen.row_ns[_likely_radius(need, threshold)])
    ranges, forests, probe_ns = [], [], 0.0
    for index, (segment, _) in enumerate(visible):
        count = len(segment.rows)
        scan_ns = count * (block_row_ns if segment.block else need.row_ns / 2)
        trees_ns = _by_tree(segment, forced, need, scan_ns, threshold is not None)
        if trees_ns is not None:
            forests.append(index)
        elif forced != "bins":
            ranges.append(ranges_of(index, count, bits, exact_batch))
        probe_ns += trees_ns or scan_ns
    all_ranges = np.frombuffer(b"".join(each.tobytes() for each in ranges), RANGE)  # quicker than concatenate
    return _Tasks(all_ranges, np.array(forests, np.int64), probe_ns)


def _make(
    collection: Collection, question: Question, threshold: int | None, hinted: bool, crowd: _Crowd
) -> Plan:
    format, forced = collection.format, question.strategy
    visible = _visible_segments(collection, question.audience)
    recall = 1.0 if forced in ("exact", "bins") else promised(question.recall)
    batched = crowd >= _Crowd.BATCH
    visible_rows = sum(each.view.visible_rows for each in visible)
    may_tile = batched and format.symbol_bits == 1 and visible_rows >= _TILED_ROWS_MIN
    need = filters.Need(
        model=ErrorModel.of(format, hinted and recall < 1),
        symbol_bits=format.symbol_bits,
        spread=_spread(visible, format),
        radius=format.symbols if threshold is None else threshold,
        recall=recall,
        batched=batched,
        tiled=may_tile and crowd == _Crowd.TILES and threshold is not None,
    )
    chosen = filters.choose(need, _likely_radius(need, threshold), forced == "sieve")
    is_tiled = need.tiled if chosen.sieve_width else may_tile
    tasks = _tasks(visible, forced, need._replace(tiled=is_tiled), chosen, threshold)
    segments = np.array([each.view.record for each in visible], SEGMENT)
    bands = bands_of(need.model) if need.model.hinted else None
    record = PlanRecord(
        bits=format.bits,
        symbol_bits=format.symbol_bits,
        radius=need.radius,
        keep=question.keep,
        by_subject=True,
        batched=batched,
        filters=address_of(chosen.table),
        sieve_width=chosen.sieve_width,
        segments=address_of(segments),
        segment_count=len(segments),
        ranges=address_of(tasks.ranges),
        range_count=len(tasks.ranges),
        tiled=is_tiled,
        visible_rows=visible_rows,
        band_ends=address_of(bands.ends) if bands else 0,
        band_count=len(bands.ends) if bands else 0,
        band_flips=address_of(bands.flips) if bands else 0,
        forests=address_of(tasks.forests),
        forest_count=len(tasks.forests),
        miss=1 - recall,
        max_bins=question.max_bins,
        pattern_bits=question.pattern_bits,
        stop_at_match=threshold is not None,
    )
    referents = visible, chosen, tasks, segments, bands
    return Plan(np.array([record], PLAN), need.model.hinted, tasks.probe_ns, referents)


def plan_for(
    collection: Collection, question: Question, threshold: int | None, hinted: bool, probes: int
) -> Plan:
    """With no threshold, the plan finds the nearest subjects at any distance. The snapshot caches it."""
    crowd = _Crowd.of(probes, collection.format.bits)
    plans, key = collection.memo, (question, threshold, hinted, crowd)
    plan: Plan | None = plans.get(key)
    if plan is None:
        if len(plans) >= _PLANS_MAX:
            plans.clear()
        plan = plans[key] = _make(collection, question, threshold, hinted, crowd)
    return plan
