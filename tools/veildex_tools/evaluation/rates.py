"""Error rates (ISO/IEC 19795-1) and unlinkability, from distances."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from veildex_server.engine.comparing import Ints

FPIR = 0.01  # at which a single FNIR is quoted
ADVISED_FPIRS = (FPIR, 0.001)  # for which a threshold is given
FMR = 0.001  # at which a single FNMR is quoted


def is_countable(rate: float, trials: int) -> bool:
    """Whether one error in so many trials is within the rate."""
    return trials * rate >= 1


def _errors_allowed(rate: float, trials: int) -> int:
    return int(rate * trials + 1e-9)  # 0.29 * 100 is just below 29.


def fnir(mates: Ints, strangers: Ints, fpir: float) -> float:
    """The share of mates missed at the loosest threshold that lets in at most `fpir` of the strangers."""
    allowed = _errors_allowed(fpir, len(strangers))
    nearest_refused = np.partition(strangers, allowed)[allowed]
    return float(np.mean(mates >= nearest_refused))


class Verification(NamedTuple):
    """One-to-one comparisons. Item d of each array is the number of pairs at distance d."""

    mated_counts: Ints
    non_mated_counts: Ints

    def eer(self) -> float:
        """The mean of the FMR and the FNMR, at the threshold where they are closest."""
        fmrs = self.non_mated_counts.cumsum() / self.non_mated_counts.sum()
        fnmrs = 1 - self.mated_counts.cumsum() / self.mated_counts.sum()
        threshold = np.argmin(np.abs(fmrs - fnmrs))
        return float(fmrs[threshold] + fnmrs[threshold]) / 2

    def fnmrs(self, fmrs: Sequence[float]) -> dict[float, float]:
        """For each FMR that can be counted, the share of mates refused at the loosest threshold for it."""
        false_matches = self.non_mated_counts.cumsum()
        pairs = int(false_matches[-1])
        by_fmr = {}
        for fmr in fmrs:
            if is_countable(fmr, pairs):
                nearest_refused = np.searchsorted(false_matches, _errors_allowed(fmr, pairs), side="right")
                by_fmr[fmr] = float(self.mated_counts[nearest_refused:].sum() / self.mated_counts.sum())
        return by_fmr


def linkability(mated: Ints, non_mated: Ints) -> float:
    """D_sys of Gomez-Barrero et al.: 0 if a distance says nothing of a link, 1 if it always tells.

    The densities are histograms, whose number of bins follows Rice's rule for the mated sample.
    """
    bin_count = math.ceil(2 * len(mated) ** (1 / 3))
    edges = np.histogram_bin_edges(np.concatenate((mated, non_mated)), bin_count)
    mated_shares = np.histogram(mated, edges)[0] / len(mated)
    non_mated_shares = np.histogram(non_mated, edges)[0] / len(non_mated)
    has_mates = mated_shares > 0
    mated_shares, non_mated_shares = mated_shares[has_mates], non_mated_shares[has_mates]
    local_linkability = np.maximum(2 * mated_shares / (mated_shares + non_mated_shares) - 1, 0)
    return float(mated_shares @ local_linkability)
