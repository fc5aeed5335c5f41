"""What searches would return, from the kernels that the server searches with.

Each probe is compared with each reference once. The answer for every number of bins follows from that.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from veildex.protection.arithmetic import Rows, chunks
from veildex.templates import Templates
from veildex_server.kernels.jit import Ints
from veildex_server.kernels.patterns import most_frequent, visiting_order
from veildex_server.kernels.rows import distances
from veildex_server.storage.rows import to_words

PATTERN_BITS = 4  # of the open set
BINS = 1 << PATTERN_BITS
NOBODY = 1 << 30  # the distance of a search that finds no one
_COSINE_STEPS = 1 << 20  # makes a cosine distance a whole number, as a template's is
_CHUNK_DISTANCES = 1 << 19


class Answers(NamedTuple):
    """Each probe's first candidate. The first `enrolled` probes have a mate, whose row is their own."""

    distances: Ints
    references: Ints
    enrolled: int

    @property
    def mates(self) -> Ints:
        """The distance at which each mated probe is rightly identified."""
        right = self.references[: self.enrolled] == np.arange(self.enrolled)
        return np.where(right, self.distances[: self.enrolled], NOBODY)

    @property
    def strangers(self) -> Ints:
        return self.distances[self.enrolled :]


class Trial(NamedTuple):
    exhaustive: Answers
    ranks: Ints  # of each mate, from 1
    binned: list[tuple[Answers, float]]  # with the penetration, for max_bins from 1


def _compare(apart: Callable[[slice], NDArray[Any]], probes: int, bins: NDArray[Any]) -> tuple[Ints, Ints]:
    """Each probe's best entry in each bin, and each mate's rank. `bins` has the bin of each reference.

    An entry is distance x references + row, so that a tie goes to the first subject, as in a gallery.
    """
    enrolled = len(bins)
    best, ranks = np.full((probes, BINS), NOBODY * enrolled), []
    for chunk in chunks(probes, enrolled, _CHUNK_DISTANCES):
        entries = apart(chunk) * enrolled + np.arange(enrolled)
        for pattern in np.unique(bins):
            best[chunk, pattern] = entries[:, bins == pattern].min(axis=1)
        mates = entries.diagonal(chunk.start)[:, None]
        ranks.append((entries[: len(mates)] <= mates).sum(axis=1))
    return best, np.concatenate(ranks)


def _answers(entries: Ints, enrolled: int) -> Answers:
    return Answers(entries // enrolled, entries % enrolled, enrolled)


def cosine(references: Rows, probes: Rows) -> Trial:
    """The unprotected baseline, on unit embeddings."""

    def apart(chunk: slice) -> Ints:
        return np.asarray(np.rint((1 - probes[chunk] @ references.T) * _COSINE_STEPS), np.int64)

    best, ranks = _compare(apart, len(probes), np.zeros(len(references), np.int64))
    return Trial(_answers(best[:, 0], len(references)), ranks, [])


def open_set(references: Templates, probes: Templates) -> Trial:
    """Search all the references, and then the first z bins of each probe for every z."""
    format, stored, asked = references.format, to_words(references.bits), to_words(probes.bits)

    def apart(chunk: slice) -> Ints:
        return np.array([distances(stored, probe[None], format.symbol_bits) for probe in asked[chunk]])

    bins = most_frequent(stored, format.bits, PATTERN_BITS)
    best, ranks = _compare(apart, len(asked), bins)
    orders = np.full((len(asked), BINS), BINS)  # A probe that runs out of patterns visits an empty bin.
    for row, probe in zip(orders, asked, strict=True):
        order = visiting_order(probe, format.bits, PATTERN_BITS)
        row[: len(order)] = order
    padded = np.pad(best, ((0, 0), (0, 1)), constant_values=NOBODY * len(stored))
    found = np.minimum.accumulate(np.take_along_axis(padded, orders, axis=1), axis=1)
    shares = np.bincount(bins, minlength=BINS + 1)[orders].cumsum(axis=1).mean(axis=0) / len(stored)
    binned = [(_answers(found[:, z], len(stored)), float(shares[z])) for z in range(BINS)]
    return Trial(_answers(best.min(axis=1), len(stored)), ranks, binned)


def closed_set(references: Templates, probes: Templates, pattern_bits: int) -> dict[str, float]:
    """Walk each probe's bins as far as the one that holds its mate. Probe i is the mate of reference i."""
    bits, count = references.format.bits, len(references)
    bins = most_frequent(to_words(references.bits), bits, pattern_bits)
    sizes = np.bincount(bins, minlength=1 << pattern_bits)
    walks = []
    for probe, home in zip(to_words(probes.bits[:count]), bins, strict=True):
        order = visiting_order(probe, bits, pattern_bits)
        place = np.flatnonzero(order == home)
        visited = order[: place[0] + 1] if len(place) else order
        walks.append((len(place), len(order), len(visited), sizes[visited].sum()))
    hit, patterns, steps, work = np.array(walks).T
    return {
        "bins": float(np.count_nonzero(sizes)),
        "probe_patterns": patterns.mean(),
        "visited": steps[hit == 1].mean() if hit.any() else np.nan,
        "hit_rate": hit.mean(),
        "penetration": (work * hit).mean() / count,  # The paper counts a miss as no work.
        "true_penetration": work.mean() / count,
    }


def linkage(references: Templates, probes: Templates, others: int = 50) -> tuple[Ints, Ints]:
    """Distances from each reference to its mate and to `others` other probes, whatever their keys."""
    stored, asked = to_words(references.bits), to_words(probes.bits[: len(references)])
    shifts = range(min(others + 1, len(stored)))
    apart = [distances(stored, np.roll(asked, by, axis=0), references.format.symbol_bits) for by in shifts]
    return apart[0], np.concatenate(apart[1:])
