"""Measure `veildex dedupe` beside FAISS, on Dask, and at few and at many pairs, and as a gallery grows.

Our times are of a whole run, from the export to the last pair read. FAISS starts with its index built.
"""

import itertools
import math
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import veildex
from veildex_server.engine.comparing import Bytes
from veildex_tools.dedupe import runners
from veildex_tools.dedupe.dedupe import Options, find_duplicates

_BITS, _THREADS, _REPEATS = 512, 2, 3
_THRESHOLD = 161  # what a cosine similarity of 0.55 gives
_FORMAT = veildex.TemplateFormat.external("bench", bits=_BITS)


def _templates(size: int) -> Bytes:
    """Random bits. One template in a hundred has a duplicate that differs in about a quarter of them."""
    random, planted = np.random.default_rng(0), size // 100
    bits = random.integers(256, size=(size, _BITS // 8), dtype=np.uint8)
    bits[:planted] = bits[planted : 2 * planted] ^ np.packbits(random.random((planted, _BITS)) < 0.25, axis=1)
    return random.permutation(bits)


def _loose_threshold(size: int) -> int:
    """The loosest at which strangers give at most ten pairs for each template."""
    ways = itertools.accumulate(math.comb(_BITS, distance) for distance in range(_BITS))
    return sum(within * size // 2 <= 10 << _BITS for within in ways) - 1


def _dedupe(
    gallery: veildex.Gallery,
    folder: Path,
    runner: runners.Runner,
    clock: Callable[[], float] = time.perf_counter,
    **options: Any,
) -> dict[str, float]:
    phases = {}

    @contextmanager
    def timed(title: str, *_: object) -> Iterator[Callable[[int], object]]:
        began = clock()
        yield lambda _: None
        phases[f"{title}_s"] = clock() - began

    with (
        timed("total"),
        find_duplicates([gallery], folder / "resume", runner, Options(**options), timed) as done,
    ):
        pairs = sum(1 for _ in done.report.pairs())
    return {"pairs": pairs, **phases}


def _best(attempt: Callable[[], dict[str, float]]) -> dict[str, float]:
    return min((attempt() for _ in range(_REPEATS)), key=lambda measured: measured["total_s"])


def _faiss(bits: Bytes) -> dict[str, float]:
    import faiss

    faiss.omp_set_num_threads(_THREADS)
    index = faiss.IndexBinaryFlat(_BITS)
    index.add(bits)
    began = time.perf_counter()
    found = index.range_search(bits, _THRESHOLD + 1)[2]  # Its radius is exclusive.
    return {"pairs": (len(found) - len(bits)) // 2, "total_s": time.perf_counter() - began}


@contextmanager
def _two_workers(folder: Path) -> Iterator[runners.Runner]:
    from distributed import LocalCluster

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": None}
    with (
        LocalCluster(
            n_workers=_THREADS,
            threads_per_worker=1,
            scheduler_kwargs={"dashboard": False},
            local_directory=folder,
            **loopback,
        ) as cluster,
        runners.on_dask(cluster.scheduler_address) as runner,
    ):
        yield runner


def _with_peak(folder: Path, threshold: int) -> dict[str, float]:
    """In a fresh process. `getrusage` would count the parent's peak too."""
    with veildex.open(folder / "data") as client, runners.on_threads(_THREADS) as runner:
        measured = _dedupe(client.gallery("bench"), folder, runner, threshold=threshold)
    (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return {**measured, "threshold": threshold, "peak_mib": int(peak_kib) / 1024}


def growth(size: int, recall: float = 0.9) -> dict[str, float]:
    """One run on one thread, in CPU seconds, at the default width and a cosine similarity of 0.6.

    The bits are random, but for some pairs that are half the gallery apart and right at the threshold.
    """
    format, threshold = veildex.TemplateFormat.external("bench", bits=2048), 604
    random, planted = np.random.default_rng(0), min(size // 100, 2000)
    bits = random.integers(256, size=(size, format.bits // 8), dtype=np.uint8)
    errors = random.permuted(np.tile(np.arange(format.bits) < threshold, (planted, 1)), axis=1)
    bits[size // 2 :][:planted] = bits[:planted] ^ np.packbits(errors, axis=1)
    with (
        tempfile.TemporaryDirectory() as folder,
        veildex.open(Path(folder, "data")) as client,
        runners.on_threads(1) as runner,
    ):
        gallery = client.create_gallery("bench", format, threshold=threshold)
        gallery.enrol([f"s{row}" for row in range(size)], veildex.Templates(bits, format))
        return {
            "planted": planted,
            **_dedupe(gallery, Path(folder), runner, time.process_time, recall=recall),
        }


def run(size: int) -> list[dict[str, Any]]:
    """Leaves out FAISS and Dask where they are not installed, and peak memory off Linux."""
    bits, results = _templates(size), {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        with veildex.open(folder / "data") as client:
            gallery = client.create_gallery("bench", _FORMAT, threshold=_THRESHOLD)
            gallery.enrol([f"s{row}" for row in range(size)], veildex.Templates(bits, _FORMAT))
            if find_spec("faiss"):
                results["faiss range_search"] = _best(lambda: _faiss(bits))
            with runners.on_threads(_THREADS) as runner:
                results["exact"] = _best(lambda: _dedupe(gallery, folder, runner))
                results["recall 0.9"] = _best(lambda: _dedupe(gallery, folder, runner, recall=0.9))
            if find_spec("distributed"):
                with _two_workers(folder) as runner:
                    results["exact on dask"] = _best(lambda: _dedupe(gallery, folder, runner))
        if Path("/proc/self/status").exists():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
                for name, threshold in (("few pairs", _THRESHOLD), ("many pairs", _loose_threshold(size))):
                    results[name] = pool.submit(_with_peak, folder, threshold).result()
    return [{"name": name, "templates": size, "threads": _THREADS, **each} for name, each in results.items()]
