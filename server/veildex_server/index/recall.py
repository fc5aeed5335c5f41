"""How often a mate at a given distance differs from the probe, in the symbols that a filter looks at.

Nothing here is learned from faces. Without hints the symbols are a uniform sample, so the errors are
hypergeometric. With hints the chances follow from the key being random: the projections of two
embeddings at an angle are Gaussians whose correlation is that angle's cosine. A symbol's margin is
the size of the projection that decided it, and hints rank the symbols by margin, in bands.
"""

import math
from functools import cache, lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from veildex import hints
from veildex.templates import TemplateFormat

Floats = NDArray[np.float64]

_Z = np.linspace(-9, 9, 3601)
_CDF = np.array([0.5 * math.erfc(-z / math.sqrt(2)) for z in _Z])
_ANGLES = np.linspace(0.01, 0.8 * math.pi, 48)
_SLOPES = np.cos(_ANGLES) / np.sin(_ANGLES)  # of a margin's signal against the noise
_MARGIN_EDGES = np.linspace(5.5, -5.5, 177)  # most reliable first
_MARGINS = (_MARGIN_EDGES[1:] + _MARGIN_EDGES[:-1]) / 2
_CHANCE_MIN = 1e-9
_RECALL_MIN = 0.75  # Below this the models are not known to err on the safe side, so we give more.


def promised(recall: float) -> float:
    return max(recall, _RECALL_MIN)


def normal_cdf(z: Any) -> Floats:
    return np.asarray(np.interp(z, _Z, _CDF))


class _Reliability(NamedTuple):
    """From the most reliable symbols down: their running share, and by angle that of those that differ."""

    share: Floats
    differing: Floats


def _flips_of_largest(choices: int) -> Floats:
    """By angle and margin, the chance that the largest of several projections is no longer the largest."""
    mass = -np.diff(normal_cdf(_MARGIN_EDGES))
    noise, weights = np.polynomial.hermite_e.hermegauss(12)
    # A rival's margin is below the winner's; ties on the grid count half.
    rivals = (np.triu(np.ones((len(mass), len(mass)))) - np.eye(len(mass)) / 2) * mass
    rivals /= np.maximum(rivals.sum(axis=1, keepdims=True), 1e-300)
    steps = np.arange(len(mass))
    gaps, steps_apart = _MARGINS[0] - _MARGINS, np.abs(steps[:, None] - steps)
    flips = np.empty((len(_ANGLES), len(mass)))
    for angle, slope in enumerate(_SLOPES):
        beaten = (normal_cdf(gaps[:, None] * slope + noise)[steps_apart] * rivals[:, :, None]).sum(axis=1)
        flips[angle] = 1 - beaten ** (choices - 1) @ weights / weights.sum()
    return flips


@cache
def _reliability(choices: int) -> _Reliability:
    """For the sign of one projection (`choices` 1), or for the largest of several."""
    if choices == 1:
        below = np.maximum(2 * normal_cdf(_MARGIN_EDGES) - 1, 0)
        flips = normal_cdf(-_MARGINS * _SLOPES[:, None])
    else:
        below = normal_cdf(_MARGIN_EDGES) ** choices
        flips = _flips_of_largest(choices)
    differing = np.cumsum(flips * -np.diff(below), axis=1)
    return _Reliability(below[0] - below, np.pad(differing, ((0, 0), (1, 0))))


@cache
def _log_factorials() -> Floats:
    return np.concatenate(([0], np.log(np.arange(1, 2**14 + 1)).cumsum()))


def _log_choose(n: Any, k: Any) -> Floats:
    possible, logs = (k >= 0) & (k <= n), _log_factorials()
    return np.where(possible, logs[n] - logs[k * possible] - logs[(n - k) * possible], -np.inf)


class ErrorModel(NamedTuple):
    symbols: int
    choices: int = 0  # of each symbol's projection, as in `_reliability`; 0 without hints

    @property
    def hinted(self) -> bool:
        return self.choices > 0

    @classmethod
    def of(cls, format: TemplateFormat, hinted: bool) -> Self:
        choices = {"biohash": 1, "iom-grp": format.parameters.get("q", 0)}.get(format.scheme, 0)
        return cls(format.symbols, choices if hinted and 0 < choices <= 256 else 0)

    def widths(self) -> list[int]:
        """The numbers of symbols that a sieve can count."""
        if self.hinted:
            return [end for end in hints.band_ends(self.symbols)[:-1] if end <= 256]
        steps = (8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256, 384, 512, 768)
        return [width for width in steps if width < self.symbols]

    def differing(self, distances: NDArray[Any], shares: Floats) -> Floats:
        """Of all symbols, the share that are among the most reliable `shares` and differ."""
        share, differing = _reliability(self.choices)
        by_angle = np.array([np.interp(shares, share, row) for row in differing])
        rates = np.maximum.accumulate(differing[:, -1])
        return np.array(
            [np.interp(distances / self.symbols, [0, *rates], [0, *each]) for each in by_angle.T]
        ).T

    def errors_cdf(self, width: int, distances: NDArray[Any]) -> Floats:
        """For each distance, the chance of at most 0, 1, ... `width` errors in the sieve's symbols."""
        errors, symbols = np.arange(width + 1), self.symbols
        if not self.hinted:
            apart = distances[:, None]
            ways = _log_choose(apart, errors) + _log_choose(symbols - apart, width - errors)
            return np.asarray(np.exp(ways - _log_choose(symbols, width)).cumsum(axis=1))
        # Given the share of margins above the first symbol left out, which is Beta distributed,
        # the symbols taken differ independently.
        cuts = (width + 1 + np.linspace(-3, 3, 7) * math.sqrt(width * (1 - width / symbols))) / (symbols + 1)
        cuts = cuts.clip(1e-6, 1 - 1e-6)
        density = width * np.log(cuts) + (symbols - width - 1) * np.log1p(-cuts)
        weights = np.exp(density - density.max())
        flips = (self.differing(distances, cuts) / cuts).clip(_CHANCE_MIN, 1 - _CHANCE_MIN)[..., None]
        logs = _log_choose(width, errors) + errors * np.log(flips) + (width - errors) * np.log1p(-flips)
        return np.asarray((weights / weights.sum()) @ np.exp(logs)).cumsum(axis=1)


class Bands(NamedTuple):
    ends: NDArray[np.int64]  # see `veildex.hints`
    flips: Floats  # for each distance from 0 up, the chance that a symbol of each band differs


@lru_cache(64)
def bands_of(model: ErrorModel) -> Bands:
    """Of a model with hints."""
    ends = np.array(hints.band_ends(model.symbols), np.int64)
    edges = np.append(0, ends) / model.symbols
    flips = np.diff(model.differing(np.arange(model.symbols + 1), edges)) / np.diff(edges)
    return Bands(ends, np.ascontiguousarray(flips.clip(_CHANCE_MIN, 1 - 1e-3)))


@lru_cache(256)
def tree_stretch(model: ErrorModel, in_trees: int) -> float:
    """How many times the radius a block's trees must allow for, when they go by hints.

    If mates all move one way, as under another camera, each symbol has its own rate of errors, which goes
    with how far that move pulls its projections apart: a chi variable. The trees hold one fixed sample of
    the symbols, whose mean rate may be above that of all. This covers three standard errors of that mean.
    """
    freedom = max(model.choices - 1, 1)
    mean_squared = 2 * math.exp(2 * (math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)))
    variation = math.sqrt(freedom / mean_squared - 1)  # the chi variable's deviation, over its mean
    return 1 + 3 * variation * math.sqrt(max(1 / in_trees - 1 / model.symbols, 0))
