"""Find the loosest threshold that keeps a false-positive identification rate (FPIR), at every size.

The evidence is each probe's distance to its nearest subject. Where enough probes were seen, the rate
is counted, with a Clopper-Pearson bound. Beyond that the tail is taken to be exponential, which falls
more slowly than the near-Gaussian tails of strangers' distances do. A gallery n times larger has at
most n times the rate. This module is arithmetic alone: `thresholds` measures a gallery and applies it.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from veildex.errors import CalibrationError
from veildex_server.kernels.jit import Ints
from veildex_server.storage.state import StoredCalibration

_RISK, _RISK_Z = 0.05, 1.645
_PROBES_MIN = 100
_EXTRAPOLATION_MAX = 100  # how many times below the smallest rate that could be counted
_OUTLYING_EXCESS = 4  # how many times more probes than chance puts so near
_CAPACITY_MAX = 1 << 34


class Evidence(NamedTuple):
    threshold: int
    calibration: StoredCalibration
    probes: int
    false_matches: int
    fpir_bound: float
    extrapolated: bool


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


def require_probes(count: int, fpir: float, copies: int) -> None:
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
    distinct, indexes = np.unique(-(-seen // copies), return_inverse=True)
    counted = np.array([upper_bound(int(events), probes // copies) for events in distinct])[indexes]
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
    calibration = StoredCalibration(
        fpir, capacities[capacities < _CAPACITY_MAX].astype(np.int64).tolist(), templates
    )
    return Evidence(
        threshold, calibration, probes, int(seen[threshold]), float(bound[threshold]), extrapolated
    )


class Outliers(NamedTuple):
    """The probes that are nearer to somebody than chance explains: look-alikes, or the very people."""

    distance_max: int  # -1 if there are none
    threshold_without: int | None  # if they decide the threshold: what it would be without them


def outliers(nearest: Ints, fpir: float, copies: int) -> Outliers:
    """Going down from the median, chance resemblances at least halve with each step of one quartile."""
    nearest = np.sort(nearest)
    quartile, median = np.quantile(nearest, [0.25, 0.5])
    step = max(median - quartile, 1)
    by_chance = len(nearest) / 2 * np.exp2(np.minimum(nearest + 1 - median, 0) / step)
    outlying = np.flatnonzero(np.arange(1, len(nearest) + 1) >= _OUTLYING_EXCESS * by_chance)
    if not len(outlying):
        return Outliers(-1, None)
    distance_max = int(nearest[outlying[-1]])
    with_them, without = (_loosest(each, fpir, copies) for each in (nearest, nearest[nearest > distance_max]))
    return Outliers(distance_max, without if without - with_them > 2 * step else None)


def _loosest(nearest: Ints, fpir: float, copies: int) -> int:
    try:
        return fit(nearest, fpir, 1, copies).threshold
    except CalibrationError:
        return -1
