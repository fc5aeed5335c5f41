"""How often a mate at a given distance differs from the probe, in the symbols that a filter looks at.

Nothing here is learned from faces. Without hints the symbols are a uniform sample, so the errors are
hypergeometric. With hints the chances follow from the key being random: the projections of two
embeddings at an angle are Gaussians whose correlation is that angle's cosine.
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
_MARGIN_EDGES = np.linspace(5.5, -5.5, 177)  # most reliable first
_MARGINS = (_MARGIN_EDGES[1:] + _MARGIN_EDGES[:-1]) / 2
_CHANCE_MIN = 1e-9


def normal_cdf(z: Any) -> Floats:
    return np.asarray(np.interp(z, _Z, _CDF))


class _Reliability(NamedTuple):
    """From the most reliable symbols down: their running share, and by angle that of those that differ."""

    share: Floats
    differing: Floats


@cache
def _reliability(choices: int) -> _Reliability:
    """For the sign of one projection (`choices` 1), or for the largest of several."""
    cos, sin = np.cos(_ANGLES)[:, None], np.sin(_ANGLES)[:, None]
    if choices == 1:
        below = np.maximum(2 * normal_cdf(_MARGIN_EDGES) - 1, 0)
        flips = normal_cdf(-_MARGINS * cos / sin)
    else:
        below = normal_cdf(_MARGIN_EDGES) ** choices
        mass = -np.diff(normal_cdf(_MARGIN_EDGES))
        noise, weights = np.polynomial.hermite_e.hermegauss(12)
        # A rival's own margin is below the winner's; ties on the grid count half.
        rivals = (np.triu(np.ones((len(mass),) * 2)) - np.eye(len(mass)) / 2) * mass
        rivals /= np.maximum(rivals.sum(axis=1, keepdims=True), 1e-300)
        gaps = _MARGINS[:, None] - _MARGINS
        lags = np.abs(np.subtract.outer(*(np.arange(len(mass)),) * 2))
        flips = np.empty((len(_ANGLES), len(mass)))
        for angle, slope in enumerate((cos / sin)[:, 0]):
            beaten = (normal_cdf(gaps[0, :, None] * slope + noise)[lags] * rivals[:, :, None]).sum(axis=1)
            flips[angle] = 1 - beaten ** (choices - 1) @ weights / weights.sum()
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
    choices: int  # of each symbol's projection, as in `_reliability`; 0 without hints

    @classmethod
    def of(cls, format: TemplateFormat, hinted: bool) -> Self:
        choices = {"biohash": 1, "iom-grp": format.parameters.get("q", 0)}.get(format.scheme, 0)
        return cls(format.symbols, choices if hinted and 0 < choices <= 256 else 0)

    def widths(self) -> list[int]:
        """The numbers of symbols that a sieve can count."""
        if self.choices:
            return [end for end in hints.band_ends(self.symbols)[:-1] if end <= 256]
        steps = (8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256, 384, 512, 768)
        return [width for width in steps if width < self.symbols]

    def _differing(self, distances: NDArray[Any], shares: Floats) -> Floats:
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
        if not self.choices:
            apart = distances[:, None]
            ways = _log_choose(apart, errors) + _log_choose(symbols - apart, width - errors)
            return np.asarray(np.exp(ways - _log_choose(symbols, width)).cumsum(axis=1))
        # Given the share of margins above the first symbol left out, which is Beta distributed,
        # the symbols taken differ independently.
        cuts = (width + 1 + np.linspace(-3, 3, 7) * math.sqrt(width * (1 - width / symbols))) / (symbols + 1)
        cuts = cuts.clip(1e-6, 1 - 1e-6)
        density = width * np.log(cuts) + (symbols - width - 1) * np.log1p(-cuts)
        weights = np.exp(density - density.max())
        flips = (self._differing(distances, cuts) / cuts).clip(_CHANCE_MIN, 1 - _CHANCE_MIN)[..., None]
        logs = _log_choose(width, errors) + errors * np.log(flips) + (width - errors) * np.log1p(-flips)
        return np.asarray((weights / weights.sum()) @ np.exp(logs)).cumsum(axis=1)

    def band_flips(self, distances: NDArray[Any]) -> Floats:
        """For each distance, the chance that a symbol of each band differs. Without hints there is one."""
        flips = distances[:, None] / self.symbols
        if self.choices:
            edges = np.array([0, *hints.band_ends(self.symbols)]) / self.symbols
            flips = np.diff(self._differing(distances, edges)) / np.diff(edges)
        return np.asarray(flips.clip(_CHANCE_MIN, 1 - 1e-3))


@lru_cache(256)
def band_ends(symbols: int) -> NDArray[np.int64]:
    return np.array(hints.band_ends(symbols), np.int64)
