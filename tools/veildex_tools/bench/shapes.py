"""Shapes that nothing was tuned to. Each fills a gallery, and returns its probes and who they are."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from veildex import Client, Gallery, Templates, limits
from veildex_tools.bench.workload import Workload

Probes = tuple[list[Templates], list[str]]
_SINGLES_MAX = 50_000
_CROWD_MAX = 5000
_WRITERS = 32


class Shape(NamedTuple):
    fill: Callable[[Client, Gallery, Workload], Probes]
    bits: int = 0  # With it, the embeddings are synthetic and have 128 dimensions.
    size_max: int = limits.STAGED_ROWS_MAX
    also_small: bool = True
    compacted: bool = True  # or else left as the writes left it


def _mates(work: Workload) -> Probes:
    return [work.mated], work.subjects(work.mate_rows)


def plain(db: Client, gallery: Gallery, work: Workload) -> Probes:
    gallery.enrol(work.subjects(), work.templates)
    return _mates(work)


def _fifty_each(db: Client, gallery: Gallery, work: Workload) -> Probes:
    gallery.enrol(work.subjects(np.arange(work.size) // 50), work.templates)
    return [work.mated], work.subjects(work.mate_rows // 50)


def _singles(db: Client, gallery: Gallery, work: Workload) -> Probes:
    with ThreadPoolExecutor(_WRITERS) as pool:
        list(pool.map(gallery.enrol, work.subjects(), work.templates))
    return _mates(work)


def _half_deleted(db: Client, gallery: Gallery, work: Workload) -> Probes:
    probes = plain(db, gallery, work)
    gallery.delete(*work.subjects(np.setdiff1d(np.arange(work.size), work.mate_rows)[: work.size // 2]))
    return probes


def _mid_renewal(db: Client, gallery: Gallery, work: Workload) -> Probes:
    known, half = plain(db, gallery, work)[1], slice(work.size // 2)
    gallery.begin_renewal(work.rekeyed.format)
    gallery.renew(work.subjects(half), work.rekeyed[half])
    return [work.mated, Templates(work.mated.bits, work.rekeyed.format, work.mated.hints)], known


def _crowded_subject(db: Client, gallery: Gallery, work: Workload) -> Probes:
    plain(db, gallery, work)
    noise = work.people.draw(_CROWD_MAX, np.random.default_rng(0))
    images = work.protector.probe(work.people.references[0] + noise / 2)
    gallery.enrol("crowd", images)
    return [images], ["crowd"]


def _identical(db: Client, gallery: Gallery, work: Workload) -> Probes:
    plain(db, gallery, work)
    twins = [f"twin-{number}" for number in range(_CROWD_MAX)]
    gallery.enrol(twins, work.mated[[0] * _CROWD_MAX])
    return [work.mated[0]], twins


def _many_galleries(db: Client, gallery: Gallery, work: Workload) -> Probes:
    def make(number: int) -> None:
        db.create_gallery(f"other-{number}", work.format).enrol("one", work.mated[0])

    with ThreadPoolExecutor(_WRITERS) as pool:
        list(pool.map(make, range(limits.GALLERIES_MAX - 1)))
    return plain(db, gallery, work)


SHAPES = {
    "128 dimensions, 100 bits": Shape(plain, bits=100),
    "128 dimensions, 3,072 bits": Shape(plain, bits=3072),
    "50 templates a subject": Shape(_fifty_each),
    "built by single enrolments": Shape(_singles, size_max=_SINGLES_MAX, compacted=False),
    "half deleted": Shape(_half_deleted),
    "mid-renewal": Shape(_mid_renewal),
    "a subject with 5,000 templates": Shape(_crowded_subject, also_small=False),
    "5,000 identical templates": Shape(_identical, also_small=False),
    "1,000 galleries": Shape(_many_galleries, size_max=100),
}
