"""Find the loosest threshold that keeps a false-positive identification rate (FPIR), at every size.

The evidence is each probe's distance to its nearest subject. Where enough probes were seen, the rate
is counted, with a Clopper-Pearson bound. Beyond that the tail is taken to be exponential, which falls
more slowly than the near-Gaussian tails of strangers' distances do. A gallery n times larger has at
most n times the rate.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from veildex.errors import CalibrationError, InvalidInputError, StateError
from veildex.templates import TemplateFormat
from veildex_server.engine import lookup
from veildex_server.engine.galleries import require_one_format
from veildex_server.index.planner import Question
from veildex_server.index.searcher import Hit, Searcher
from veildex_server.index.views import Audience
from veildex_server.kernels.jit import Ints, Words
from veildex_server.storage.draft import Draft
from veildex_server.storage.state import Calibration, Gallery, distinct_subjects

_RISK, _RISK_Z = 0.05, 1.645
_PROBES_MIN = 100
_EXTRAPOLATION_MAX = 100  # how many times below the smallest rate that could be counted
_OWN_PROBES_MIN, _OWN_PROBES_MAX = 5000, 200_000
_DUPLICATES_MAX = 1000
_CAPACITY_MAX = 1 << 34


class Evidence(NamedTuple):
    threshold: int
    calibration: Calibration
    probes: int
    false_matches: int
    fpir_bound: float
    extrapolated: bool
    duplicates: list[tuple[int, str, str]]  # distance and subjects


def upper_bound(events: int, trials: int) -> float:
    """The rate above which so few events would be seen less than 5% of the time."""
    if events >= trials:
        return 1.0
    counts = np.arange(max(events - 10 * math.isqrt(events) - 50, 0), events + 1)  # The rest add nothing.
    first = math.lgamma(trials + 1) - math.lgamma(counts[0] + 1) - math.lgamma(trials - counts[0] + 1)
    ways = first + np.concatenate(([0], np.log((trials - counts[:-1]) / counts[1:]).cumsum()))
    low, high = events / trials, 1.0
    for _ in range(45):
        rate = (low + high) / 2
        chance = np.exp(ways + counts * math.log(rate) + (trials - counts) * math.log1p(-rate)).sum()
        low, high = (rate, high) if chance > _RISK else (low, rate)
    return high


def _tail_model(nearest: Ints, counted: NDArray[Any], copies: int) -> NDArray[Any]:
    """For each distance, a bound on the rate, from how fast the nearest few probes thin out."""
    anchor = int(nearest[min(max(len(nearest) // 20, 30), 200)])
    excess = anchor - nearest[nearest <= anchor]
    size = len(excess) / copies
    mean = (excess.mean() + 1 / size) / (1 - 1 / (9 * size) - _RISK_Z / (3 * math.sqrt(size))) ** 3
    steps = np.maximum(anchor - np.arange(len(counted)), 0)
    model = np.where(steps, counted[anchor] * (mean / (1 + mean)) ** steps, 1)
    seen = np.searchsorted(nearest, np.arange(len(counted)), side="right")
    proven = (seen - 2 * np.sqrt(seen) - 1) / len(nearest)
    return np.asarray(np.maximum(model, proven))


def _require_probes(count: int, fpir: float, copies: int) -> None:
    countable = copies * math.ceil(math.log(_RISK) / math.log1p(-fpir))
    needed = max(_PROBES_MIN, math.ceil(countable / _EXTRAPOLATION_MAX))
    if count < needed:
        people = "subjects" if copies > 1 else "strangers"
        raise CalibrationError(
            f"a rate of {fpir:g} needs {max(countable, needed):,} {people} "
            f"to be counted, or {needed:,} to be extrapolated; received {count:,}"
        )


def fit(nearest: Ints, fpir: float, templates: int, copies: int = 1) -> Evidence:
    """`copies` is how many of the probes one chance resemblance can show up in."""
    nearest, probes = np.sort(nearest), len(nearest)
    seen = np.searchsorted(nearest, np.arange(nearest[-1] + 1), side="right")
    distinct, places = np.unique(-(-seen // copies), return_inverse=True)
    counted = np.array([upper_bound(int(events), probes // copies) for events in distinct])[places]
    bound = np.maximum.accumulate(np.minimum(counted, _tail_model(nearest, counted, copies)))
    extrapolated = upper_bound(0, probes // copies) > fpir
    threshold = int(np.count_nonzero((bound <= fpir) & (seen == 0) if extrapolated else counted <= fpir)) - 1
    if threshold < 0:
        raise CalibrationError(
            f"no threshold keeps a rate of {fpir:g}: the nearest of the {probes:,} probes lie at distances "
            f"{nearest[:3].tolist()}; check that none of them is somebody enrolled"
        )
    if not extrapolated:
        bound[threshold] = counted[threshold]
    capacities = templates * fpir / np.maximum(bound[threshold:0:-1], 1e-30)
    calibration = Calibration(fpir, capacities[capacities < _CAPACITY_MAX].astype(np.int64).tolist())
    return Evidence(
        threshold, calibration, probes, int(seen[threshold]), float(bound[threshold]), extrapolated, []
    )


def _own_probes(gallery: Gallery, count: int) -> tuple[list[str], Words]:
    """One template each of a random sample of the subjects."""
    everyone = distinct_subjects(gallery.collections[0].segments)
    sample = everyone.recoded(
        np.sort(np.random.default_rng(0).permutation(everyone.entries)[:count])
    ).pruned()
    words = np.empty((len(sample), -(-gallery.collections[0].format.bits // 64)), np.uint64)
    for found in gallery.find(sample):
        owners, firsts = np.unique(found.owners, return_index=True)
        words[owners] = found.segment.rows.words(found.at[firsts])
    return sample.tolist(), words


def measure(
    searcher: Searcher,
    gallery: Gallery,
    strangers: Words | None,
    fpir: float,
    check_caller: Callable[[], None],
) -> Evidence:
    format = require_one_format(gallery, "calibration").format
    if not 0 < fpir <= 0.5:
        raise InvalidInputError(f"fpir must be above 0 and at most 0.5, such as 0.01 for 1%; received {fpir}")
    if not gallery.templates:
        raise CalibrationError(f"gallery {gallery.name!r} is empty; enrol before calibrating")

    def nearest_to(words: Words, keep: int) -> list[list[Hit]]:
        question = Question(keep, audience=Audience(suspended_too=True))
        batches = lookup.search_batches(
            searcher, gallery, {0: lookup.Probes(words)}, question, None, check_caller
        )
        return [answer.hits for batch in batches for answer in batch]

    if strangers is not None:
        _require_probes(len(strangers), fpir, 1)
        return fit(np.array([hits[0].distance for hits in nearest_to(strangers, 1)]), fpir, gallery.templates)
    if format.per_subject:
        raise StateError(
            f"gallery {gallery.name!r} has a secret for each subject, so its subjects say nothing of an "
            "impostor who has one of them; calibrate with strangers protected under subjects' secrets"
        )
    count = min(gallery.subjects, int(np.clip(100 / fpir, _OWN_PROBES_MIN, _OWN_PROBES_MAX)))
    _require_probes(count, fpir, 2)
    subjects, words = _own_probes(gallery, count)
    others = [hits[hits[0].subject == own] for own, hits in zip(subjects, nearest_to(words, 2), strict=True)]
    nearest = np.array([hit.distance for hit in others])
    evidence = fit(nearest, fpir, gallery.templates, copies=2)
    # Chance resemblances halve with each step of this size below the median, so none should reach the cut.
    quartile, median = np.quantile(nearest, [0.25, 0.5])
    cut = max(median - (median - quartile) * (math.log2(count) + 1), evidence.threshold)
    pairs = zip(subjects, others, strict=True)
    near = {(h.distance, min(own, h.subject), max(own, h.subject)) for own, h in pairs if h.distance <= cut}
    closest = {(a, b): (distance, a, b) for distance, a, b in sorted(near, reverse=True)}
    return evidence._replace(duplicates=sorted(closest.values())[:_DUPLICATES_MAX])


def apply(draft: Draft, name: str, format: TemplateFormat, evidence: Evidence) -> None:
    gallery = draft.state.gallery(name)
    only = require_one_format(gallery, "calibration")
    if only.format != format:
        raise CalibrationError(f"the format of gallery {gallery.name!r} changed meanwhile; calibrate again")
    draft.put(
        gallery.with_collection(
            0, replace(only, threshold=evidence.threshold, calibration=evidence.calibration)
        )
    )
