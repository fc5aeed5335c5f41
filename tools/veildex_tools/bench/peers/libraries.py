"""The peers that run in this process: FAISS and USearch. Slow indexes are built on every core, and cached."""

import math
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from veildex import Templates
from veildex.output import private_file
from veildex_tools.bench.methods import Found, K, Method
from veildex_tools.bench.peers import Peer
from veildex_tools.bench.stage import Stage
from veildex_tools.bench.timing import timed
from veildex_tools.bench.workload import Workload, cache_path

_LINKS = 32
_LIST_TRAINING_ROWS = 40  # the fewest that FAISS accepts without a warning


def steps(first: int, last: int, to_double: int = 2) -> list[int]:
    """From `first` to `last` by equal factors, of which so many make two."""
    count = 1 + round(to_double * math.log2(last / first))
    return sorted({round(step) for step in np.geomspace(first, last, count)})


def _bits(probes: Templates) -> NDArray[np.uint8]:
    return probes.bits


def _within(work: Workload, threshold: int | None, distances: Any, rows: Any) -> Found:
    return Found(work.subjects(rows[(rows >= 0) & (threshold is None or distances <= threshold)]))


def cached_index(stage: Stage, work: Workload, recipe: str, build: Callable[[], Any]) -> tuple[Any, float]:
    """A serialised index, and the seconds that it took when it was built."""
    path = cache_path(stage.settings.cache, "index", recipe, work.templates.bits)
    if path and path.exists():
        with np.load(path) as stored:
            return stored["index"], float(stored["seconds"])
    with threadpool_limits(os.cpu_count()):
        seconds, index = timed(build)
    if path:
        with private_file(path, overwrite=True) as file:
            np.savez(file, index=index, seconds=seconds)
    return index, seconds


def _faiss_call(
    name: str, setting: str, index: Any, work: Workload, threshold: int | None, batch: int, threads: int,
    *, k: int = K, ranged: bool = False, **tuning: Any,
) -> Method:  # fmt: skip
    import faiss

    tuned = getattr(index, "hnsw", index)

    def ask(probes: NDArray[np.uint8]) -> Any:
        faiss.omp_set_num_threads(threads)
        for knob, value in tuning.items():
            setattr(tuned, knob, value)
        # The radius of FAISS is exclusive.
        return index.range_search(probes, (threshold or 0) + 1) if ranged else index.search(probes, k)

    def read(answer: Any) -> list[Found]:
        columns = [np.split(each, answer[0][1:-1].astype(int)) for each in answer[1:]] if ranged else answer
        return [_within(work, threshold, *each) for each in zip(*columns, strict=True)]

    return Method(name, setting, ask, read, _bits, batch)


def _faiss_flat(stage: Stage, work: Workload) -> Iterator[Peer]:
    import faiss

    index = faiss.IndexBinaryFlat(8 * work.format.row_bytes)
    seconds = timed(index.add, work.templates.bits).seconds

    def calls(threshold: int | None, batch: int, threads: int, k: int = K) -> list[Method]:
        ways: dict[str, Any] = {"search": {"use_heap": True}, "search by counting": {"use_heap": False}}
        ways |= {} if threshold is None else {"range_search": {"ranged": True}}
        # FAISS divides the work by probes, so for one probe more threads may only cost it time.
        return [
            _faiss_call(
                "FAISS flat", f"{way}, threads {used}", index, work, threshold, batch, used, k=k, **options
            )
            for used in sorted({threads, threads if batch > 1 else 1})
            for way, options in ways.items()
        ]

    yield Peer("FAISS flat", faiss.__version__, seconds, work.templates.bits.nbytes, calls)


def _faiss_approximate(
    stage: Stage, work: Workload, name: str, make: Callable[[int], Any], knob: str, efforts: list[int]
) -> Peer:
    import faiss

    def build() -> Any:
        index, rows = make(8 * work.format.row_bytes), work.templates.bits
        index.train(rows[: _LIST_TRAINING_ROWS * getattr(index, "nlist", 1)])
        index.add(rows)
        return faiss.serialize_index_binary(index)

    stored, seconds = cached_index(stage, work, f"{name} {faiss.__version__}", build)
    index, threads = faiss.deserialize_index_binary(stored), stage.settings.threads

    def ladder(threshold: int) -> Iterator[Method]:
        for step in efforts:
            tuning: Any = {knob: step, "ranged": knob == "nprobe"}
            yield _faiss_call(name, f"{knob} {step}", index, work, threshold, 1, threads, **tuning)

    return Peer(name, faiss.__version__, seconds, len(stored), ladder=ladder)


def _faiss_ivf(stage: Stage, work: Workload) -> Iterator[Peer]:
    import faiss

    def make(lists: int, bits: int) -> Any:
        return faiss.IndexBinaryIVF(faiss.IndexBinaryFlat(bits), bits, lists)

    root, most = 1 << round(math.log2(work.size) / 2), work.size // _LIST_TRAINING_ROWS
    for lists in sorted({min(root, most), min(4 * root, most)}):
        name, efforts = f"FAISS IVF, {lists:,} lists", steps(max(lists // 64, 1), lists)
        yield _faiss_approximate(stage, work, name, partial(make, lists), "nprobe", efforts)


def _faiss_hnsw(stage: Stage, work: Workload) -> Iterator[Peer]:
    import faiss

    name, efforts = f"FAISS HNSW, M {_LINKS}", steps(16, 16384)
    yield _faiss_approximate(
        stage, work, name, lambda bits: faiss.IndexBinaryHNSW(bits, _LINKS), "efSearch", efforts
    )


def _usearch(stage: Stage, work: Workload) -> Iterator[Peer]:
    import usearch
    from usearch.index import Index

    def build() -> Any:
        index = Index(ndim=8 * work.format.row_bytes, metric="hamming", dtype="b1")
        index.add(np.arange(work.size), work.templates.bits)
        return np.frombuffer(index.save(), np.uint8)

    stored, seconds = cached_index(stage, work, f"USearch {usearch.__version__}", build)
    index = Index.restore(stored.data)

    def ask(expansion: int, probe: NDArray[np.uint8]) -> Any:
        index.expansion_search = expansion
        return index.search(probe, K, threads=stage.settings.threads)

    def ladder(threshold: int) -> Iterator[Method]:
        def read(matches: Any) -> list[Found]:
            return [_within(work, threshold, matches.distances, matches.keys)]

        for step in steps(16, 16384):
            yield Method("USearch", f"expansion {step}", partial(ask, step), read, _bits)

    yield Peer("USearch", usearch.__version__, seconds, len(stored), ladder=ladder)


def load(name: str, stage: Stage, work: Workload) -> list[Peer]:
    makers = {"faiss-flat": _faiss_flat, "faiss-ivf": _faiss_ivf, "faiss-hnsw": _faiss_hnsw}
    return list((makers | {"usearch": _usearch})[name](stage, work))
