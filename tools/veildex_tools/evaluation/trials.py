"""What searches would return, from the kernels that the server searches with.

Each probe is compared with each reference once. The answer for every number of bins follows from that.
A comparison is kept as a score: distance x the number of references + the reference's row. So the least
score is the nearest reference, and a tie goes to the first subject, as in a gallery.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from veildex.protection.arithmetic import Vectors, chunks
from veildex.templates import Templates
from veildex_server.engine.comparing import Ints, distances, most_frequent, to_words, visiting_order
from veildex_tools.evaluation.rates import Verification

PATTERN_BITS = 4  # of the open set
BINS = 1 << PATTERN_BITS
NOBODY = 1 << 30  # the distance of a search that finds no one
_EMPTY_BIN = BINS  # one past the real ones, which a probe visits once it has run out of patterns
_COSINE_STEPS = 1 << 20  # makes a cosine distance a whole number, as a template's is
_CHUNK_DISTANCES = 1 << 19
_NON_MATES_LINKED = 50  # with each reference


class Answers(NamedTuple):
    """Each search's first candidate. The first `enrolled` searches have a mate, whose row is their own."""

    distances: Ints
    references: Ints
    enrolled: int

    @property
    def mates(self) -> Ints:
        """The distance at which each mated probe is rightly identified."""
        is_right = self.references[: self.enrolled] == np.arange(self.enrolled)
        return np.where(is_right, self.distances[: self.enrolled], NOBODY)

    @property
    def strangers(self) -> Ints:
        return self.distances[self.enrolled :]


class BinnedSearch(NamedTuple):
    answers: Answers
    penetration: float


class Trial(NamedTuple):
    exhaustive: Answers
    ranks: Ints  # of each mate, from 1
    verification: Verification
    binned: list[BinnedSearch]  # for max_bins from 1


class _Comparison(NamedTuple):
    best_scores: Ints  # a row for each search, and a column for each bin
    searchers: Ints  # the probe that makes each search
    ranks: Ints
    verification: Verification


def _compare(
    distances_of: Callable[[slice], Ints],
    *,
    distance_max: int,
    probes: int,
    reference_bins: NDArray[Any],
    mates_as_strangers: bool,
) -> _Comparison:
    """`distances_of` takes a range of the probes, and gives each one's distance from every reference."""
    enrolled = len(reference_bins)
    best_scores, best_without_mate, mate_distances, ranks = [], [], [], []
    pair_counts = np.zeros(distance_max + 1, np.int64)
    for chunk in chunks(probes, enrolled, _CHUNK_DISTANCES):
        chunk_distances = distances_of(chunk)
        pair_counts += np.bincount(chunk_distances.ravel(), minlength=len(pair_counts))
        scores = chunk_distances * enrolled + np.arange(enrolled)
        best_scores.append(_best_in_each_bin(scores, reference_bins))

        mate_columns = np.arange(chunk.start, min(chunk.stop, enrolled))
        mated_rows = mate_columns - chunk.start
        mate_distances.append(chunk_distances[mated_rows, mate_columns])
        ranks.append((scores[mated_rows] <= scores[mated_rows, mate_columns][:, None]).sum(axis=1))
        if mates_as_strangers:
            scores[mated_rows, mate_columns] = NOBODY * enrolled
            best_without_mate.append(_best_in_each_bin(scores[mated_rows], reference_bins))

    mated_counts = np.bincount(np.concatenate(mate_distances), minlength=len(pair_counts))
    return _Comparison(
        best_scores=np.concatenate(best_scores + best_without_mate),
        searchers=np.concatenate((np.arange(probes), np.arange(enrolled if mates_as_strangers else 0))),
        ranks=np.concatenate(ranks),
        verification=Verification(mated_counts, non_mated_counts=pair_counts - mated_counts),
    )


def _best_in_each_bin(scores: Ints, reference_bins: NDArray[Any]) -> Ints:
    best = np.full((len(scores), BINS + 1), NOBODY * len(reference_bins))
    for pattern in np.unique(reference_bins):
        best[:, pattern] = scores[:, reference_bins == pattern].min(axis=1)
    return best


def _answers(scores: Ints, enrolled: int) -> Answers:
    return Answers(distances=scores // enrolled, references=scores % enrolled, enrolled=enrolled)


def _exhaustive_trial(comparison: _Comparison, enrolled: int) -> Trial:
    answers = _answers(comparison.best_scores.min(axis=1), enrolled)
    return Trial(answers, comparison.ranks, comparison.verification, binned=[])


def cosine(references: Vectors, probes: Vectors, *, mates_as_strangers: bool = False) -> Trial:
    """The unprotected baseline, on unit embeddings."""

    def distances_of(chunk: slice) -> Ints:
        cosine_distances = np.clip(1 - probes[chunk] @ references.T, 0, 2)  # Rounding can pass either end.
        return np.asarray(np.rint(cosine_distances * _COSINE_STEPS), np.int64)

    comparison = _compare(
        distances_of,
        distance_max=2 * _COSINE_STEPS,
        probes=len(probes),
        reference_bins=np.zeros(len(references), np.int64),
        mates_as_strangers=mates_as_strangers,
    )
    return _exhaustive_trial(comparison, len(references))


def open_set(references: Templates, probes: Templates, *, mates_as_strangers: bool = False) -> Trial:
    """Search all the references, and then the first z bins of each probe for every z.

    With `mates_as_strangers`, the probes' searches are followed by one more for each mated probe, from
    which its mate is left out.
    """
    format, enrolled = references.format, len(references)
    reference_words, probe_words = to_words(references.bits), to_words(probes.bits)

    def distances_of(chunk: slice) -> Ints:
        rows = [distances(reference_words, probe[None], format.symbol_bits) for probe in probe_words[chunk]]
        return np.array(rows)

    reference_bins = most_frequent(reference_words, format.bits, PATTERN_BITS)
    comparison = _compare(
        distances_of,
        distance_max=format.symbols,
        probes=len(probes),
        reference_bins=reference_bins,
        mates_as_strangers=mates_as_strangers,
    )

    # From here on, column z of an array is about a probe's first z + 1 bins.
    orders = _visiting_orders(probes)[comparison.searchers]
    best_so_far = np.minimum.accumulate(np.take_along_axis(comparison.best_scores, orders, axis=1), axis=1)
    bin_sizes = np.bincount(reference_bins, minlength=BINS + 1)
    penetrations = bin_sizes[orders[: len(probes)]].cumsum(axis=1).mean(axis=0) / enrolled
    binned = [
        BinnedSearch(_answers(best_so_far[:, z], enrolled), float(penetrations[z])) for z in range(BINS)
    ]
    return _exhaustive_trial(comparison, enrolled)._replace(binned=binned)


def _visiting_orders(probes: Templates) -> Ints:
    """A row for each probe: the bins that it visits, in order."""
    orders = np.full((len(probes), BINS), _EMPTY_BIN)
    for row, probe in enumerate(to_words(probes.bits)):
        order = visiting_order(probe, probes.format.bits, PATTERN_BITS)
        orders[row, : len(order)] = order
    return orders


def closed_set(references: Templates, probes: Templates, pattern_bits: int) -> dict[str, float]:
    """Walk each probe's bins as far as the one that holds its mate. Probe i is the mate of reference i."""
    bits, enrolled = references.format.bits, len(references)
    reference_bins = most_frequent(to_words(references.bits), bits, pattern_bits)
    bin_sizes = np.bincount(reference_bins, minlength=1 << pattern_bits)
    is_hit = np.zeros(enrolled, bool)
    patterns, bins_visited, references_compared = np.zeros((3, enrolled), np.int64)
    for row, probe in enumerate(to_words(probes.bits[:enrolled])):
        order = visiting_order(probe, bits, pattern_bits)
        steps_to_mate = np.flatnonzero(order == reference_bins[row])
        is_hit[row] = len(steps_to_mate) > 0
        visited = order[: steps_to_mate[0] + 1] if is_hit[row] else order
        patterns[row] = len(order)
        bins_visited[row] = len(visited)
        references_compared[row] = bin_sizes[visited].sum()
    return {
        "bins": float(np.count_nonzero(bin_sizes)),
        "probe_patterns": patterns.mean(),
        "visited": bins_visited[is_hit].mean() if is_hit.any() else np.nan,
        "hit_rate": is_hit.mean(),
        "penetration": (references_compared * is_hit).mean() / enrolled,  # To the paper, a miss is no work.
        "true_penetration": references_compared.mean() / enrolled,
    }


def linkage(references: Templates, probes: Templates) -> tuple[Ints, Ints]:
    """Distances from each reference to its mate, and to some other probes, whatever their keys."""
    reference_words, probe_words = to_words(references.bits), to_words(probes.bits[: len(references)])

    def distances_when_shifted(rows: int) -> Ints:
        return distances(reference_words, np.roll(probe_words, rows, axis=0), references.format.symbol_bits)

    shifts = range(1, min(_NON_MATES_LINKED + 1, len(references)))
    return distances_when_shifted(0), np.concatenate([distances_when_shifted(rows) for rows in shifts])
