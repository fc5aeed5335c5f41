"""Tell whether templates under a new key belong to the same people as those under the old.

Templates of two keys cannot be compared, but each person keeps their resemblances. A template's *profile*
is its distances to a sample of people, the *anchors*. A person's old and new profiles correlate at about
0.9 from the same embedding and 0.4 from a new capture, and at 0 if the label is wrong.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from veildex_server.engine import sampling
from veildex_server.engine.values import CallerCheck
from veildex_server.kernels.jit import Ints, Words
from veildex_server.storage.rows import StoredRows
from veildex_server.storage.state import Collection, Selection

Floats = NDArray[np.float32]

_PEOPLE_MIN = 12
_ANCHORS_MAX = 192
_EXAMINED_ROWS_MAX = 4096
_STORED_TEMPLATES_MAX = 4  # of one subject
_SUSPECTS_MAX = 64
_STEP_ROWS = 4096
# The least correlation to expect of right labels, were the templates free of noise.
_SAME_MODEL_CORRELATION, _OTHER_MODEL_CORRELATION = 0.3, 0.15
_SWAPPED_SHARE_MAX = 0.02


class Mismatch(NamedTuple):
    subjects: list[str]  # some whose new templates do not fit
    swaps: list[tuple[str, str]]  # a label and who its row really is, where that can be told


class _Anchors:
    """The anchors' templates in one format."""

    def __init__(self, words: Words, owners: Ints, symbol_bits: int) -> None:
        self._words, self._owners, self._symbol_bits = words, owners, symbol_bits
        among = sampling.distance_matrix(words, words, symbol_bits)
        self._means = (among.sum(axis=0) / (len(words) - 1)).astype(np.float32)

    def profiles(self, words: Words, owners: Ints) -> Floats:
        """Of length 1, so that the product of two is their correlation."""
        apart = sampling.distance_matrix(words, self._words, self._symbol_bits).astype(np.float32)
        apart -= self._means  # Some faces are near everybody, which says nothing of any one.
        counts = owners[:, None] != self._owners
        apart -= np.mean(apart, axis=1, keepdims=True, where=counts)
        apart *= counts
        profiles: Floats = apart / np.maximum(np.linalg.norm(apart, axis=1, keepdims=True), 1e-6)
        return profiles

    def reliability(self) -> float:
        """The share of a profile that is resemblance and not noise, from two halves of the templates."""
        half = self._words.shape[1] // 2
        if not half:
            return 0.0
        half -= half % self._symbol_bits if half >= self._symbol_bits else 0  # Symbols straddle words.
        halves = (np.ascontiguousarray(part) for part in np.hsplit(self._words, [half]))
        first, second = (
            _Anchors(part, self._owners, self._symbol_bits).profiles(part, self._owners) for part in halves
        )
        correlation = float(np.vecdot(first, second).mean())
        # Less three standard errors, so that chance cannot pass for resemblance.
        correlation = max(correlation - 3 * _standard_error(len(self._words)), 0)
        return 2 * correlation / (1 + correlation)


def _standard_error(anchors: int) -> float:
    """Of the anchors' mean correlation, when there is none."""
    return math.sqrt(2 / (anchors * (anchors - 3)))


def _stretched(correlations: Floats) -> Floats:
    """Fisher's transform, after which a correlation's error is the same at every level."""
    stretched: Floats = np.arctanh(correlations.clip(-0.999, 0.999))
    return stretched


class _Comparison:
    """The examined rows' new profiles beside their subjects' old ones."""

    def __init__(
        self, old: Collection, new: Collection, owners: Ints, words: Words, held: sampling.OwnedWords
    ) -> None:
        self._old, self._new, self._held = old, new, held
        self.owners, self._words = owners, words
        self.partners = np.searchsorted(held.owners, owners)  # the stored template that fits each row best

    def measure(self, eligible: Ints) -> None:
        """With anchors from among the eligible rows."""
        one_each = eligible[np.unique(self.owners[eligible], return_index=True)[1]]
        self.anchors = one_each[sampling.some_of(len(one_each), _ANCHORS_MAX)]
        owners, stored = self.owners[self.anchors], self._held.words[self.partners[self.anchors]]
        self.old_anchors = _Anchors(stored, owners, self._old.format.symbol_bits)
        self.new_anchors = _Anchors(self._words[self.anchors], owners, self._new.format.symbol_bits)
        self.new_profiles = self.new_anchors.profiles(self._words, self.owners)
        old_profiles = self.old_anchors.profiles(self._held.words, self._held.owners)
        crossed = self.new_profiles[self.anchors] @ old_profiles[self.partners[self.anchors]].T
        self.anchors_correlation = float(crossed.diagonal().mean())
        self.chance_spread = float(_stretched(crossed[~np.eye(len(crossed), dtype=bool)]).std())
        self.fit = np.full(len(self.owners), -np.inf, np.float32)  # of each row to its own subject
        for rows, templates in self._held.alternatives(self.owners):
            fit = _stretched(np.vecdot(self.new_profiles[rows], old_profiles[templates]))
            better = fit > self.fit[rows]
            self.fit[rows[better]], self.partners[rows[better]] = fit[better], templates[better]

    @property
    def good_fit(self) -> float:
        """That of a row which is labelled right, as long as a quarter of them are."""
        return float(np.quantile(self.fit, 0.75))

    def is_unrelated(self) -> bool:
        """Whether the correlation is both no better than chance, and clearly below that of right labels."""
        reliability = math.sqrt(self.old_anchors.reliability() * self.new_anchors.reliability())
        old, new = self._old.format, self._new.format
        same_model = (old.model, old.dimension) == (new.model, new.dimension) and old.dimension
        expected = reliability * (_SAME_MODEL_CORRELATION if same_model else _OTHER_MODEL_CORRELATION)
        error = _standard_error(len(self.anchors))
        limit = min(max(4 * error, 0.05 * reliability), expected - 3 * error)
        return reliability > 0 and self.anchors_correlation < limit


def _best_fits(
    comparison: _Comparison, suspects: Ints, old: Collection, rows: StoredRows, check_caller: CallerCheck
) -> tuple[Floats, list[str]]:
    """For each suspect row, the subject of the whole old collection whose profile fits it best."""
    fits, subjects = np.full(len(suspects), -np.inf, np.float32), [""] * len(suspects)
    for segment in old.segments:
        owners = np.full(len(segment.rows), -1)
        positions, known = segment.find(rows.subjects)
        owners[positions] = known
        live = segment.live_rows()
        for first in range(0, len(live), _STEP_ROWS):
            check_caller()
            some = live[first : first + _STEP_ROWS]
            profiles = comparison.old_anchors.profiles(segment.rows.words(some), owners[some])
            crossed = _stretched(comparison.new_profiles[suspects] @ profiles.T)
            for suspect in np.flatnonzero(crossed.max(axis=1) > fits):
                best = crossed[suspect].argmax()
                fits[suspect], subjects[suspect] = crossed[suspect, best], segment.rows.subjects[some[best]]
    return fits, subjects


def _swaps(
    comparison: _Comparison, old: Collection, rows: StoredRows, check_caller: CallerCheck
) -> list[tuple[str, str]]:
    """A poor capture fits nobody. A swapped row fits somebody else, as well as the others fit their own."""
    good, chance = comparison.good_fit, comparison.chance_spread
    beyond_chance = chance * NormalDist().inv_cdf(1 - 0.01 / old.live_count)
    poor = np.flatnonzero(comparison.fit < min(3 * chance, good / 2))
    if not len(poor) or good < 0.8 * beyond_chance:
        return []
    suspects = poor[sampling.some_of(len(poor), _SUSPECTS_MAX)]
    fits, others = _best_fits(comparison, suspects, old, rows, check_caller)
    labels = [rows.subjects.entry(owner) for owner in comparison.owners[suspects]]
    is_another = np.array([label != other for label, other in zip(labels, others, strict=True)])
    likely = is_another & (fits > max(beyond_chance, 0.7 * good))
    certain = likely & (fits > 7 * chance)
    estimate = likely.sum() * len(poor) / len(suspects)
    if not certain.any() and estimate <= max(2, _SWAPPED_SHARE_MAX * len(comparison.owners)):
        return []
    return [(labels[suspect], others[suspect]) for suspect in np.argsort(-fits) if likely[suspect]]


def mismatch(
    old: Collection, new: Collection, rows: StoredRows, stored: Sequence[Selection], check_caller: CallerCheck
) -> Mismatch | None:
    """`rows` have the new format, and `stored` are their subjects' templates of the old."""
    has_old = np.zeros(rows.subjects.entries, bool)
    for each in stored:
        has_old[each.owners] = True
    comparable = np.flatnonzero(has_old[rows.subjects.codes])
    examined = comparable[sampling.some_of(len(comparable), _EXAMINED_ROWS_MAX)]
    owners = rows.subjects.codes[examined].astype(np.int64)
    is_examined = np.zeros(rows.subjects.entries, bool)
    is_examined[owners] = True
    if is_examined.sum() < _PEOPLE_MIN:
        return None
    held = sampling.OwnedWords.of(
        [each.where(is_examined[each.owners]) for each in stored], _STORED_TEMPLATES_MAX
    )
    comparison = _Comparison(old, new, owners, rows.words(examined), held)
    comparison.measure(np.arange(len(examined)))
    if comparison.is_unrelated():
        return Mismatch([rows.subjects.entry(owner) for owner in owners[np.argsort(comparison.fit)[:10]]], [])
    # Anchors with wrong labels blur every profile, so measure again without the doubtful ones.
    trusted = np.flatnonzero(comparison.fit > comparison.good_fit / 2)
    if len(np.unique(owners[trusted])) >= _PEOPLE_MIN and len(trusted) < len(examined):
        comparison.measure(trusted)
    swaps = _swaps(comparison, old, rows, check_caller)
    return Mismatch([label for label, _ in swaps], swaps) if swaps else None
