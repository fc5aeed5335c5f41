"""Measure renewal from templates against renewal from embeddings: mates lost, linkability and speed.

    python scripts/measure_renewal.py FACES.npz [--seeds 5] [--renewals 5] [--bits 2048]

The file has the arrays `embeddings` and `subjects`. Each subject with several images is enrolled with one and
sought with the others, and those with one image are the strangers. A seed chooses the keys and the images.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

import veildex
from veildex.renewal import renew_from_templates
from veildex_tools.evaluation import rates

Floats = NDArray[np.floating]


def signs(templates: veildex.Templates) -> Floats:
    return np.unpackbits(templates.bits, axis=1, count=templates.format.bits).astype(np.float32) * 2 - 1


def distances(first: Floats, second: Floats) -> NDArray[np.int64]:
    return ((first.shape[1] - first @ second.T) / 2).astype(np.int64)


def stored(gallery: veildex.Gallery) -> Floats:
    """The gallery's templates, in the order of its subjects' numbers."""
    batches: list[veildex.Rows] = []
    gallery.export_rows(batches.append)
    order = np.argsort([int(subject) for rows in batches for subject in rows.subjects])
    return signs(veildex.Templates.concatenate([rows.templates for rows in batches]))[order]


def renewals(
    embeddings: Floats, subjects: NDArray[np.str_], seed: int, count: int, bits: int
) -> Iterator[dict[str, float]]:
    """The figures after each further renewal."""
    random = np.random.default_rng(seed)
    shuffled = random.permutation(len(subjects))
    embeddings, subjects = embeddings[shuffled], subjects[shuffled]
    _, first, labels, counts = np.unique(subjects, return_index=True, return_inverse=True, return_counts=True)
    references, singles = first[counts > 1], first[counts == 1]
    others = np.setdiff1d(np.arange(len(subjects)), first)
    owners = np.searchsorted(labels[references], labels[others])
    weights = 1 / np.bincount(owners)[owners]  # Each person counts the same, however many images they have.

    def search(templates: Floats, protector: veildex.Protector) -> tuple[Floats, NDArray[np.int64]]:
        """Each mate's distance, infinite unless it is the nearest; and each stranger's nearest."""
        mated = distances(signs(protector.protect(embeddings[others])), templates)
        own = mated[np.arange(len(others)), owners]
        strangers = distances(signs(protector.protect(embeddings[singles])), templates)
        return np.where(own == mated.min(axis=1), own, np.inf), strangers.min(axis=1)

    def missed(mates: Floats, strangers: NDArray[np.int64]) -> float:
        """At the threshold for 1% FPIR among these strangers."""
        return 100 * float(np.average(mates >= np.quantile(strangers, rates.FPIR), weights=weights))

    key = veildex.Key(random.bytes(32))
    protector = veildex.Protector(key, dimension=embeddings.shape[1], bits=bits)
    with tempfile.TemporaryDirectory() as folder, veildex.open(folder) as client:
        gallery = client.create_gallery("faces", protector.format)
        gallery.enrol(map(str, range(len(references))), protector.protect(embeddings[references]))
        for _ in range(count):
            old_key, key, before = key, veildex.Key(random.bytes(32)), stored(gallery)
            started, started_cpu = time.perf_counter(), time.process_time()
            renew_from_templates(gallery, old_key, key, force=True)
            seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - started_cpu
            protector, after = veildex.Protector.for_format(key, gallery.formats[0]), stored(gallery)
            ideal_mates, ideal_strangers = search(signs(protector.protect(embeddings[references])), protector)
            mates, strangers = search(after, protector)
            baseline, across = missed(ideal_mates, ideal_strangers), distances(before, after)
            yield {
                "missed %": baseline,
                "lost": missed(mates, strangers) - baseline,
                "lost, same threshold": missed(mates, ideal_strangers) - baseline,
                "FPIR %, same threshold": 100 * np.mean(strangers < np.quantile(ideal_strangers, rates.FPIR)),
                "D_sys": rates.linkability(across.diagonal(), across[~np.eye(len(across), dtype=bool)]),
                "templates/s": len(references) / seconds,
                "templates/CPU s": len(references) / cpu_seconds,
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("faces")
    for flag, default in (("--seeds", 5), ("--renewals", 5), ("--bits", 2048)):
        parser.add_argument(flag, type=int, default=default)
    options = parser.parse_args()
    with np.load(options.faces) as data:
        embeddings, subjects = data["embeddings"], data["subjects"]
    runs = [
        list(renewals(embeddings, subjects, seed, options.renewals, options.bits))
        for seed in range(options.seeds)
    ]
    for number, by_seed in enumerate(zip(*runs, strict=True), 1):
        print(f"After renewal {number}: mean (least to most)")
        for name in by_seed[0]:
            values = [each[name] for each in by_seed]
            print(f"  {name:24}{np.mean(values):8.2f} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
