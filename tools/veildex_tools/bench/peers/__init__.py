"""Other systems, given the same templates. None is a dependency, so each is imported only when asked for.

A peer's module has `load(name, stage, work)`, which builds its index and raises `MissingPeerError` or
`ModuleNotFoundError` if it cannot.
"""

from collections.abc import Callable, Iterable
from importlib import import_module
from typing import NamedTuple

from veildex_tools.bench.methods import Method
from veildex_tools.bench.report import Row, note
from veildex_tools.bench.stage import Stage
from veildex_tools.bench.workload import Workload

FLOAT_PEERS = ("faiss-rabitq", "faiss-float-hnsw")
_MODULES = {"pgvector": "postgres", "milvus": "milvus"}


class MissingPeerError(Exception):
    pass


class Peer(NamedTuple):
    name: str
    version: str
    build_s: float
    size_bytes: int
    # From a threshold, or None for the k nearest, the probes in a call and the threads: equivalent calls.
    # FAISS flat also takes k.
    calls: Callable[..., list[Method]] | None = None
    # Of an approximate index, from a threshold: its settings, from the quickest to the most thorough.
    ladder: Callable[[int], Iterable[Method]] | None = None


def load(name: str, stage: Stage, work: Workload) -> tuple[list[Peer], Row]:
    """The peer's indexes, or none; and a note that gives its version, or why it is skipped."""
    if name in FLOAT_PEERS:
        return [], note(name, "it searches floats, and so is in the headline suite")
    if work.format.symbol_bits > 1 and name != "faiss-flat":
        return [], note(name, "skipped: it counts bits, and these templates have wider symbols")
    try:
        found = import_module(f"{__name__}.{_MODULES.get(name, 'libraries')}").load(name, stage, work)
    except (ModuleNotFoundError, MissingPeerError) as error:
        return [], note(name, f"skipped: {error}")
    caveat = "; it counts bits, not symbols, so it is a speed reference only" * (work.format.symbol_bits > 1)
    return found, note(name, found[0].version + caveat)
