"""The bands in which a probe ranks its symbols by reliability.

A probe's hints give each symbol a band: 0 for the most reliable few, the last for the less reliable
half. The bands' sizes depend on the number of symbols alone, so hints carry no magnitudes.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

_CACHED_MARGINS = 1 << 15


@cache
def band_ends(symbols: int) -> tuple[int, ...]:
    """How many symbols lie in each band or a more reliable one."""
    fine = [end for end in (8, 16, 24, 32, 48, 64) if end < symbols // 2]
    coarse = [end for end in (symbols // 8, symbols // 4) if end > 64]
    return (*fine, *coarse, *([symbols // 2] if symbols > 1 else []), symbols)


@cache
def _cuts(symbols: int) -> NDArray[np.intp]:
    """Among margins in rising order: where each band but the last begins, and the place before that."""
    firsts = symbols - np.array(band_ends(symbols)[:-1], np.intp)
    return np.array([firsts, firsts - 1])


def from_margins(margins: NDArray[np.floating]) -> NDArray[np.uint8]:
    """Turn (probes, symbols) margins, larger for more reliable symbols, into bands."""
    hints = np.empty(margins.shape, np.uint8)
    step = max(_CACHED_MARGINS // margins.shape[1], 1)
    for first in range(0, len(margins), step):
        _fill(hints[first : first + step], margins[first : first + step])
    return hints


def _fill(hints: NDArray[np.uint8], margins: NDArray[np.floating]) -> None:
    """A symbol's band is the number of bands whose least margin exceeds its own.

    Sorting the margins is several times quicker than ranking them, which only a tie between two bands needs.
    """
    least, next_below = np.sort(margins).take(_cuts(margins.shape[1]), axis=1).swapaxes(0, 1)
    is_below = margins[:, None, :] < least[:, :, None]
    np.add.reduce(is_below.view(np.uint8), axis=1, out=hints)
    for row in (least == next_below).nonzero()[0]:
        ends = band_ends(margins.shape[1])
        hints[row, np.argsort(-margins[row])] = np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0))
