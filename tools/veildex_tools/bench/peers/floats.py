"""FAISS on the unprotected embeddings: what one would run who had no need to protect them.

Each approximate index ranks its best candidates again by their true distances, from one flat index.
"""

import math
import os
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import faiss
import numpy as np
from threadpoolctl import threadpool_limits

from veildex_tools.bench.methods import Found, K, Method
from veildex_tools.bench.peers.libraries import cached_index, steps
from veildex_tools.bench.stage import Stage
from veildex_tools.bench.timing import timed
from veildex_tools.bench.workload import Floats, Workload

_TRAINING_ROWS_A_LIST = 64
_REFINED = (20, 60, 160)  # candidates


class Index(NamedTuple):
    recipe: str
    index: Any
    build_s: float
    size_bytes: int
    efforts: list[int]  # lists to probe, or the breadth of a walk through the graph


def recipes(peer: str, size: int, dimension: int) -> list[str]:
    """The indexes of one kind that an expert would try, as FAISS's factory names them."""
    root = 1 << round(math.log2(size) / 2)
    lists = sorted(
        {min(count, size // _TRAINING_ROWS_A_LIST) for count in (root // 4, root // 2, root, 4 * root)}
    )
    widths = sorted({min(width, dimension // 4 * 4) for width in (64, 96, 128)})
    return {
        "faiss-ivfpq": [f"PCA{width},IVF{n},PQ{width // 2}x4fs" for width in widths for n in lists],
        "faiss-rabitq": [f"PCAR{widths[-1]},IVF{n},RaBitQfs" for n in lists],
        "faiss-float-hnsw": [f"PCA{widths[-1]},HNSW32,SQ8"],
    }.get(peer, [])


class FloatSearch:
    """The gallery's embeddings, with the threshold at which as many strangers get a hit as in ours."""

    def __init__(self, stage: Stage, work: Workload, strangers_hit: int) -> None:
        self.version: str = faiss.__version__
        self._stage, self._work = stage, work
        # On unit vectors the Euclidean order is the cosine's, and unlike an inner product it survives PCA.
        self._flat = faiss.IndexFlatL2(len(work.people.mean))
        self.flat_build_s = sum(timed(self._flat.add, part).seconds for part in work.embeddings())
        self.flat_bytes: int = self._flat.ntotal * self._flat.d * 4
        with threadpool_limits(os.cpu_count()):
            nearest = self._flat.search(work.people.strangers, 1)[0]
        self._squared_radius = float(np.sort(nearest.ravel())[strangers_hit])  # A hit is within it.
        self.threshold = 1 - self._squared_radius / 2  # as a cosine

    def build(self, recipe: str) -> Index:
        count, dimension = self._flat.ntotal, self._flat.d
        rows = faiss.rev_swig_ptr(self._flat.get_xb(), count * dimension).reshape(count, dimension)
        empty = faiss.index_factory(dimension, recipe)
        inverted = faiss.try_extract_index_ivf(empty)
        lists = inverted.nlist if inverted else 0

        def fill() -> Any:
            empty.train(rows[: _TRAINING_ROWS_A_LIST * max(lists, 1024)])
            empty.add(rows)
            return faiss.serialize_index(empty)

        stored, seconds = cached_index(self._stage, self._work, f"{recipe} {self.version}", fill)
        efforts = steps(1, lists, 4) if lists else steps(16, 16_384, 4)
        return Index(recipe, faiss.deserialize_index(stored), seconds, len(stored) + self.flat_bytes, efforts)

    def _read(self, answer: tuple[Floats, Any]) -> list[Found]:
        return [
            Found(self._work.subjects(rows[(rows >= 0) & (squared < self._squared_radius)]))
            for squared, rows in zip(*answer, strict=True)
        ]

    def exact(self, batch: int) -> Method:
        return Method(
            "FAISS float flat", "", partial(self._search, self._flat, None), self._read, batch=batch
        )

    def ladders(self, built: Index, batch: int) -> Iterator[list[Method]]:
        """For each number of candidates to refine, the settings from the quickest to the most thorough."""
        refined = faiss.IndexRefine(built.index, self._flat)
        for candidates in _REFINED:
            yield [self._method(built, refined, effort, candidates, batch) for effort in built.efforts]

    def _method(self, built: Index, refined: Any, effort: int, candidates: int, batch: int) -> Method:
        is_graph = "HNSW" in built.recipe
        inner = (
            faiss.SearchParametersHNSW(efSearch=effort)
            if is_graph
            else faiss.IVFSearchParameters(nprobe=effort)
        )
        options = faiss.IndexRefineSearchParameters(k_factor=candidates / K, base_index_params=inner)
        setting = f"{'efSearch' if is_graph else 'nprobe'} {effort}, {candidates} refined"
        ask = partial(self._search, refined, options)
        return Method(f"FAISS {built.recipe},RFlat", setting, ask, self._read, batch=batch)

    def _search(self, index: Any, options: Any, probes: Floats) -> Any:
        faiss.omp_set_num_threads(self._stage.settings.threads)
        return index.search(probes, K, params=options)
