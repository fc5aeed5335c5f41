"""Exact search of many shapes, each against FAISS `IndexBinaryFlat` on the same bits."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from veildex import Gallery
from veildex_tools.bench import peers
from veildex_tools.bench.methods import compare, quickest
from veildex_tools.bench.report import Row, target
from veildex_tools.bench.search import one_in_ten, ours
from veildex_tools.bench.stage import Stage
from veildex_tools.bench.workload import Workload

_BATCH = 64
_STEP_ROWS = 100
_TEMPLATES_EACH = 30


def _at_once(gallery: Gallery, work: Workload) -> None:
    gallery.enrol(work.subjects(), work.templates)


def _several_each(gallery: Gallery, work: Workload) -> None:
    gallery.enrol(work.subjects(np.arange(work.size) // _TEMPLATES_EACH), work.templates)


def _in_small_steps(gallery: Gallery, work: Workload) -> None:
    for first in range(0, work.size, _STEP_ROWS):
        rows = slice(first, first + _STEP_ROWS)
        gallery.enrol(work.subjects(rows), work.templates[rows])


class _Shape(NamedTuple):
    fill: Callable[[Gallery, Workload], None] = _at_once
    scheme: str = "biohash"
    bits: int = 2048


_SHAPES = {
    "the default": _Shape(),
    f"{_TEMPLATES_EACH} templates a subject": _Shape(_several_each),
    f"grown by {_STEP_ROWS} at a time": _Shape(_in_small_steps),
    "512 bits": _Shape(bits=512),
    "1,000 bits": _Shape(bits=1000),
    "iom-grp": _Shape(scheme="iom-grp"),
}


def _race(stage: Stage, shape: _Shape) -> Iterator[Row]:
    settings = replace(stage.settings, scheme=shape.scheme, bits=shape.bits)
    work = settings.workload()
    loaded, remark = peers.load("faiss-flat", stage, work)
    if not loaded or not loaded[0].calls:
        yield remark
        return
    gallery = stage.open(stage.folder()).create_gallery("bench", work.format)
    shape.fill(gallery, work)
    nearest = gallery.search_many(work.strangers, k=1)
    threshold = one_in_ten([each.candidates[0].distance or 0 for each in nearest])
    row: Row = {}
    for batch in 1, _BATCH:
        for k in None, 10, 100:
            if k is None:
                own = ours("", gallery, "identify", batch, threshold=threshold)
            else:
                own = ours("", gallery, "search", batch, k=k)
            ways = loaded[0].calls(None if k else threshold, batch, settings.threads, k or 1)
            rival = quickest(ways, work, settings.seconds / 3)
            times = compare([own, rival], work, settings.seconds)
            column = ("identify" if k is None else f"top {k}") + ", batched" * (batch > 1)
            row[column] = times[rival]["median_ms"] / times[own]["median_ms"]
    yield row


def run(stage: Stage) -> Iterator[Row]:
    title, ratios = f"Exact search, times FAISS flat, {stage.settings.size:,} templates", list[float]()
    for name, shape in _SHAPES.items():
        with Stage(stage.settings) as own_stage:
            for row in _race(own_stage, shape):
                yield {"table": title, "name": name} | row
                ratios += [] if "table" in row else row.values()
    if ratios:
        yield target(f"{title}: the worst shape", min(ratios), least=2)
