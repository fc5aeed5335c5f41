"""Error rates (ISO/IEC 19795-1) and unlinkability, from distances."""

import math

import numpy as np

from veildex_server.kernels.jit import Ints


def fnir(mates: Ints, strangers: Ints, fpir: float) -> float:
    """The share of mates missed at the loosest threshold that lets in at most `fpir` of the strangers."""
    allowed = int(fpir * len(strangers) + 1e-9)  # 0.29 * 100 is just below 29.
    return float(np.mean(mates >= np.partition(strangers, allowed)[allowed]))


def linkability(mated: Ints, non_mated: Ints) -> float:
    """D_sys of Gomez-Barrero et al.: 0 if a distance says nothing of a link, 1 if it always tells.

    The densities are histograms, whose number of bins follows Rice's rule for the mated sample.
    """
    edges = np.histogram_bin_edges(np.concatenate((mated, non_mated)), math.ceil(2 * len(mated) ** (1 / 3)))
    same, other = (np.histogram(each, edges)[0] / len(each) for each in (mated, non_mated))
    same, other = same[same > 0], other[same > 0]
    return float(same @ np.maximum(2 * same / (same + other) - 1, 0))
