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


def band_by_rank(symbols: int) -> NDArray[np.uint8]:
    """From the least reliable symbol to the most."""
    ends = band_ends(symbols)
    return np.repeat(np.arange(len(ends), dtype=np.uint8), np.diff(ends, prepend=0))[::-1].copy()


@cache
def _layout(symbols: int) -> tuple[np.int32, NDArray[np.int32], NDArray[np.uint8]]:
    """A mask that holds any symbol's index, the indexes, and by rising rank the bands but the last."""
    mask = np.int32((1 << (symbols - 1).bit_length()) - 1)
    return mask, np.arange(symbols, dtype=np.int32), band_by_rank(symbols)[symbols - symbols // 2 :]


def from_margins(margins: NDArray[np.floating]) -> NDArray[np.uint8]:
    """Turn (probes, symbols) margins, larger for more reliable symbols, into bands.

    Sorting is several times quicker than ranking, so each margin carries its index in its lowest bits.
    Negative margins, which are too few to leave the last band, are not ranked among themselves.
    """
    probes, symbols = margins.shape
    mask, indexes, bands = _layout(symbols)
    hints = np.full(margins.shape, len(band_ends(symbols)) - 1, np.uint8)
    step = max(_CACHED_MARGINS // symbols, 1)
    for first in range(0, probes, step):
        tagged = margins[first : first + step].astype(np.float32, copy=False).view(np.int32) & ~mask
        tagged |= indexes
        tagged.sort()
        reliable = np.bitwise_and(tagged[:, symbols - len(bands) :], mask, dtype=np.intp)
        for row, chosen in enumerate(reliable, first):
            hints[row][chosen] = bands
    return hints
