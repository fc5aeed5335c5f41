"""The bands in which a probe ranks its symbols by reliability.

A probe's hints give each symbol a band: 0 for the most reliable few, the last for the less reliable
half. The bands' sizes depend on the number of symbols alone, so hints carry no magnitudes.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray


@cache
def band_ends(symbols: int) -> tuple[int, ...]:
    """How many symbols lie in each band or a more reliable one."""
    fine = [end for end in (8, 16, 24, 32, 48, 64) if end < symbols // 2]
    coarse = [end for end in (symbols // 8, symbols // 4) if end > 64]
    return (*fine, *coarse, *([symbols // 2] if symbols > 1 else []), symbols)


@cache
def _band_of_rank(symbols: int) -> NDArray[np.uint8]:
    ends = band_ends(symbols)
    return np.repeat(np.arange(len(ends), dtype=np.uint8), np.diff(ends, prepend=0))


def from_margins(margins: NDArray[np.floating]) -> NDArray[np.uint8]:
    """Turn (probes, symbols) margins, larger for more reliable symbols, into bands."""
    hints = np.empty(margins.shape, np.uint8)
    hints[np.arange(len(hints))[:, None], np.argsort(-margins, axis=1)] = _band_of_rank(margins.shape[1])
    return hints
