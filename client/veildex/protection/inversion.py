"""Estimate the unit vectors behind `biohash` templates, given the directions that the key makes.

A template's signs confine its vector to a narrow cell, and the best estimate is that cell's centre of mass.
Vector approximate message passing (VAMP) finds it by taking turns: the signs correct each projection, and
then the projections are made to agree with one vector. It also tells how far off it expects to be.

Many face models use far fewer dimensions than they have. A sample of templates shows which, as the
covariance of a Gaussian prior, and that makes the cell much smaller.
"""

import math
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from veildex.protection import center as centers
from veildex.protection.arithmetic import Vectors, chunks

Bits = NDArray[np.uint8]
Doubles = NDArray[np.float64]

_STEPS = 5  # of message passing; more gain nothing
_PRIOR_ROUNDS = 2
_FOLDS = 4
# Among fewer people than either of these, the spectrum is mostly noise.
_PRIOR_PEOPLE_MIN, _PRIOR_PEOPLE_PER_DIMENSION_MIN = 64, 0.25
_EVEN_SHARE = 0.005  # of a prior's power, which is spread over all dimensions so that none is ruled out
_SURPRISE_MAX = 4  # times the sample's median. Past it, somebody is better estimated with no prior.
_CHUNK_VALUES = 1 << 20  # Few, large products, since BLAS threads wait for each other after every one.
_MARGIN_MAX, _TABLE_STEPS = 8, 256  # in standard deviations, and to each of them


class _Posterior(NamedTuple):
    """Each field has an item for each template."""

    unit: Vectors  # the estimate
    similarity: Vectors  # the cosine to expect between it and the true vector
    surprise: Vectors  # the estimate's squared length, in the prior's standard deviations
    evidence: Vectors  # the true vector plus noise, with the prior's pull left out
    noise: Vectors  # the variance of that noise in one projection


class _Solver:
    """VAMP under one prior, in coordinates where both the prior and the projections are diagonal."""

    def __init__(self, directions: Vectors, prior_root: Vectors) -> None:
        """The prior's covariance is `prior_root @ prior_root.T`, and its trace is 1."""
        whitened = (directions @ prior_root).astype(np.float64)
        gains, rotation = np.linalg.eigh(whitened.T @ whitened)
        self._gains = gains.astype(np.float32)
        self._axes = (prior_root @ rotation).astype(np.float32)
        self._axis_powers = np.vecdot(self._axes.T, self._axes.T)
        self._projections = directions @ self._axes

    def solve(self, bits: Bits) -> _Posterior:
        parts = [
            self._solve(bits[chunk]) for chunk in chunks(len(bits), len(self._projections), _CHUNK_VALUES)
        ]
        return _Posterior(*map(np.concatenate, zip(*parts, strict=True)))

    def _solve(self, bits: Bits) -> _Posterior:
        width = len(self._projections)
        signs = np.unpackbits(bits, axis=1, count=width).astype(np.float32) * 2 - 1
        expected = np.zeros_like(signs)
        variance: Vectors = np.full((len(signs), 1), self._gains.sum() / width, np.float32)
        for _ in range(_STEPS):
            observed, noise = _corrected_by_signs(expected, variance, signs)
            correlations = observed @ self._projections
            coordinates = correlations / (noise + self._gains)
            uncertainties = noise / (noise + self._gains)
            # What the signs said is taken out again, or the next step would count it twice.
            echo = (uncertainties @ self._gains)[:, None] / (width * noise)
            expected = (coordinates @ self._projections.T - echo * observed) / (1 - echo)
            variance = (noise * echo / (1 - echo)).astype(np.float32)
        means = coordinates @ self._axes.T
        powers = np.vecdot(means, means)
        return _Posterior(
            unit=means / np.sqrt(powers)[:, None],
            similarity=np.sqrt(powers / (powers + uncertainties @ self._axis_powers)),
            surprise=np.vecdot(coordinates, coordinates) / powers,
            evidence=(correlations / self._gains) @ self._axes.T,
            noise=noise[:, 0],
        )


def _corrected_by_signs(expected: Vectors, variance: Vectors, signs: Vectors) -> tuple[Vectors, Vectors]:
    """Restate the signs as noisy readings of the projections: their values, and each row's variance."""
    deviation = np.sqrt(variance)
    margins = np.clip(signs * expected / deviation, -_MARGIN_MAX, _MARGIN_MAX)
    shifts = _truncation_shifts().take(np.rint((margins + _MARGIN_MAX) * _TABLE_STEPS).astype(np.intp))
    variance_removed = np.clip(np.vecdot(shifts, shifts + margins)[:, None] / signs.shape[1], 1e-4, 0.99)
    observed = expected + signs * shifts * (deviation / variance_removed)
    return observed, variance * (1 - variance_removed) / variance_removed


@cache
def _truncation_shifts() -> Vectors:
    """By a unit normal's mean, how far that moves once it is known to be positive. NumPy has no erfc."""
    margins = np.linspace(-_MARGIN_MAX, _MARGIN_MAX, 2 * _MARGIN_MAX * _TABLE_STEPS + 1)
    shares_positive = np.array([math.erfc(-margin / math.sqrt(2)) / 2 for margin in margins])
    densities = np.exp(-(margins**2) / 2) / math.sqrt(2 * math.pi)
    return np.asarray(densities / shares_positive, np.float32)


def _prior_root(evidence: Vectors, noise_covariance: Doubles) -> Vectors:
    """The sample's principal axes, each scaled by its power among people who had no part in finding it.

    A sample's own spectrum is uneven by chance. Held out, a model that uses all dimensions shows an even one.
    """
    people, dimension = evidence.shape

    def signal(rows: Vectors) -> Doubles:
        return rows.T @ rows - len(rows) * noise_covariance

    whole, powers = signal(evidence), np.zeros(dimension)
    for fold in range(_FOLDS):
        held_out = signal(evidence[fold::_FOLDS])
        axes = np.linalg.eigh(whole - held_out).eigenvectors
        powers += np.vecdot(axes.T, axes.T @ held_out)
    powers = np.maximum(powers, 0) + people * _EVEN_SHARE / dimension
    root: Doubles = np.linalg.eigh(whole).eigenvectors * np.sqrt(powers / powers.sum())
    return root.astype(np.float32)


class Inverter:
    """Estimates for one gallery. `directions` has a unit row for each bit, and no more columns than rows.

    `sample` has one template each of one or more people.
    """

    def __init__(self, directions: Vectors, sample: Bits) -> None:
        dimension = directions.shape[1]
        self._plain = _Solver(directions, np.eye(dimension, dtype=np.float32) / math.sqrt(dimension))
        self._informed: _Solver | None = None
        self._of_sample = self._plain.solve(sample)
        if len(sample) >= max(_PRIOR_PEOPLE_MIN, _PRIOR_PEOPLE_PER_DIMENSION_MIN * dimension):
            noise_shape = np.linalg.inv((directions.T @ directions).astype(np.float64))
            for _ in range(_PRIOR_ROUNDS):
                root = _prior_root(self._of_sample.evidence, self._of_sample.noise.mean() * noise_shape)
                self._informed = _Solver(directions, root)
                self._of_sample = self._informed.solve(sample)
        self._offset = centers.measure(self._of_sample.unit)

    @cached_property
    def similarity(self) -> float:
        """The cosine to expect between an estimate and the truth, leaving out an offset that all share."""
        error = 1 - float(self._of_sample.similarity.mean()) ** 2
        shared = 0.0 if self._offset.center is None else self._offset.shared
        return math.sqrt(max(1 - error / (1 - shared), 0))

    def estimate(self, bits: Bits) -> Vectors:
        """A unit vector for each of one or more templates."""
        if not self._informed:
            return self._plain.solve(bits).unit
        informed = self._informed.solve(bits)
        unit = informed.unit
        if (offset := self._offset.center) is not None:
            # A prior draws estimates towards what all share, which would bring strangers nearer.
            unit = centers.restore(unit * informed.similarity[:, None] - offset, offset)
        unlike_sample = informed.surprise > _SURPRISE_MAX * np.median(self._of_sample.surprise)
        if unlike_sample.any():
            unit[unlike_sample] = self._plain.solve(bits[unlike_sample]).unit
        return unit
