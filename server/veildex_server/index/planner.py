"""Turn a question about a collection into a plan for the kernels, choosing a strategy for each block.

exact   filter on the planes with a bound that no hit can exceed
sieve   filter on a few symbols, with a bound that a mate keeps with the chance `recall`
tree    compare the rows of the likeliest leaves, until a mate is among them with that chance
bins    the exact filter on the bins of the probe's frequent patterns
"""

from collections import Counter
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from veildex_server.index import filters, views
from veildex_server.index.recall import ErrorModel, band_ends
from veildex_server.kernels import planes
from veildex_server.kernels.jit import Ints
from veildex_server.kernels.job import SEGMENT, SETTINGS
from veildex_server.kernels.machine import VECTOR_LANES
from veildex_server.storage.segment import Segment
from veildex_server.storage.state import Collection

STRATEGIES = ("exact", "sieve", "tree", "bins")
_RECALL_MIN = 0.75  # Below this the models are not known to err on the safe side, so we give more.
_SHARED_RANGE_BYTES = 1 << 19  # of planes, which a batch keeps in a core's own cache
_PLANS_MAX = 64
_NO_SPREAD = filters.Spread(0.5, 0.0)


class Question(NamedTuple):
    keep: int  # subjects for each probe
    recall: float = 1.0
    strategy: str = ""  # one to force
    audience: views.Audience = views.Audience()
    pattern_bits: int = 0
    max_bins: int = 0


class Plan(NamedTuple):
    settings: NDArray[Any]
    segments: NDArray[Any]
    filters: NDArray[Any]
    ranges: Ints
    forests: Ints
    band_ends: Ints
    uses_hints: bool
    strategy: str
    visible: int
    probe_ns: float  # a guess, to decide on threads
    held: object  # what `segments` points into


@lru_cache(4096)
def _ranges(index: int, count: int, bits: int, small: bool) -> Ints:
    """Stripes, or for an exact batch parts of them. A sieve reads too little to repay so many ranges."""
    stripe_rows = step = planes.stripe_shape(count, bits)[0]
    if small:
        step = max(_SHARED_RANGE_BYTES * 8 // bits // VECTOR_LANES, 4) * VECTOR_LANES
    firsts = (np.arange(0, count, stripe_rows)[:, None] + np.arange(0, stripe_rows, step)).ravel()
    firsts = firsts[firsts < count]
    return np.stack((np.full(len(firsts), index), firsts, np.append(firsts[1:], count)), axis=1)


def _by_tree(
    segment: Segment, question: Question, need: filters.Need, row_ns: float, decides: bool
) -> float | None:
    """The cost of the block's trees, if it is to be searched by them."""
    tree = segment.block and segment.block.tree
    if not tree or need.recall == 1 or question.strategy == "sieve":
        return None
    scan_ns = len(segment.rows) * row_ns
    if not decides:  # The radius is not known in time to plan on it.
        return scan_ns if question.strategy == "tree" else None
    tree_ns = filters.tree_ns(need, len(segment.rows), *tree.symbols.shape)
    return min(tree_ns, 8 * scan_ns) if question.strategy == "tree" or tree_ns < scan_ns else None


def _make(
    collection: Collection, question: Question, threshold: int | None, hinted: bool, batched: bool
) -> Plan:
    format, forced = collection.format, question.strategy
    seen = [(segment, views.view(segment, format, question.audience)) for segment in collection.segments]
    # Largest first: the threads then end on small tasks, and the radius tightens before the tail.
    seen = sorted((each for each in seen if each[1].visible), key=lambda each: -len(each[0].rows))
    largest = next((segment for segment, _ in seen if segment.block), None)
    spread = views.spread(largest, format) if largest else _NO_SPREAD
    radius = format.symbols if threshold is None else threshold
    recall = 1.0 if forced in ("exact", "bins") else max(question.recall, _RECALL_MIN)
    model = ErrorModel.of(format, hinted and recall < 1)
    need = filters.Need(model, format.symbol_bits, spread, radius, recall, batched)
    chosen = filters.choose(need, forced == "sieve")
    likely_radius = radius
    if threshold is None:
        likely_radius = max(int((spread.mean - 4 * spread.deviation) * format.symbols), 0)
    scan = "sieve" if chosen.table[likely_radius]["width"] else "exact"
    if scan == "exact" and recall < 1:  # So that what is called exact is exact at every radius.
        chosen = chosen._replace(table=filters.without_sieve(need))
    row_ns = float(chosen.row_ns[likely_radius])

    ranges, forests, probe_ns = [np.empty((0, 3), np.int64)], [], 0.0
    approximate = Counter[str]()  # rows, by strategy
    for index, (segment, _) in enumerate(seen):
        count, tree_ns = len(segment.rows), _by_tree(segment, question, need, row_ns, threshold is not None)
        if tree_ns is not None:
            forests.append(index)
        elif forced != "bins":
            ranges.append(_ranges(index, count, format.bits, batched and scan == "exact"))
        if tree_ns is not None or (segment.block and scan == "sieve"):
            approximate[scan if tree_ns is None else "tree"] += count
        probe_ns += tree_ns or count * (row_ns if segment.block else need.row_ns / 2)
    strategy = max(approximate, key=approximate.__getitem__, default="exact")
    if forced == "bins" or (forced and recall < 1):
        strategy = forced

    settings = (
        *(format.bits, format.symbol_bits, question.keep, radius, chosen.widest if scan == "sieve" else 0),
        *(question.pattern_bits, question.max_bins, threshold is not None, batched, 1 - recall),
    )
    return Plan(
        settings=np.array([settings], SETTINGS),
        segments=np.array([view.record for _, view in seen], SEGMENT),
        filters=chosen.table,
        ranges=np.concatenate(ranges),
        forests=np.array(forests, np.int64),
        band_ends=band_ends(format.symbols),
        uses_hints=bool(model.choices),
        strategy=strategy,
        visible=sum(view.visible for _, view in seen),
        probe_ns=probe_ns,
        held=seen,
    )


def plan(
    collection: Collection, question: Question, threshold: int | None, hinted: bool, batched: bool
) -> Plan:
    """With no threshold, the plan finds the nearest subjects at any distance."""
    plans = collection.memo
    made: Plan | None = plans.get((question, threshold, hinted, batched))
    if made is None:
        if len(plans) >= _PLANS_MAX:
            plans.clear()
        made = plans[question, threshold, hinted, batched] = _make(
            collection, question, threshold, hinted, batched
        )
    return made
