"""The records that describe a search to the kernels.

Numba takes 0.4 microseconds to recognise a named tuple in a call, and a small search takes only a few.
So each tuple here is packed once into a NumPy record with the same fields, in which arrays stand as
their addresses. Whoever packs a record keeps those arrays alive. An address of 0 means no array.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

STRATEGIES = ("exact", "sieve", "tree", "bins")
EXACT, SIEVE, TREE, BINS = range(len(STRATEGIES))
SCREEN_BITS = 512  # one cache line of a row


class TextRecord(NamedTuple):
    """A column of text: see `texts`."""

    codes: int = 0
    offsets: int = 0
    data: int = 0
    entries: int = 0
    data_bytes: int = 0


class PlanesRecord(NamedTuple):
    """See `planes`."""

    address: int = 0
    stripe_rows: int = 0
    plane_bytes: int = 0


class BinsRecord(NamedTuple):
    patterns: int = 0  # the address of each bin's pattern; in a tail, of each row's
    starts: int = 0  # the address of each bin's first row, followed by the row count
    bin_count: int = 0


class ForestRecord(NamedTuple):
    """See `forest`."""

    nodes: int = 0
    leaves: int = 0
    symbols: int = 0
    trees: int = 0
    depth: int = 0
    stretch: float = 1.0  # With hints, the trees allow for a mate at so many times the radius.


class SegmentRecord(NamedTuple):
    row_count: int
    rows: int
    planes: PlanesRecord  # A tail has none.
    hidden: int = 0  # the address of a bit for each row to pass over, padded to whole vectors
    bins: BinsRecord = BinsRecord()
    forest: ForestRecord = ForestRecord()
    enrolments: int = 0
    subjects: TextRecord = TextRecord()
    attributes: TextRecord = TextRecord()


class PlanRecord(NamedTuple):
    """What to look for, and where. It serves any number of probes and of calls."""

    bits: int
    symbol_bits: int
    radius: int  # the largest distance of interest: the threshold, or else the number of symbols
    keep: int  # how many hits each probe has room for
    by_subject: bool  # Hits are the nearest subjects; otherwise they are all the rows within the radius.
    batched: bool  # Enough probes share each range that its planes are read from the cache.

    filters: int  # the address of a `FILTER` for each radius from 0 up
    sieve_width: int  # the most symbols that the sieve counts at any radius
    segments: int  # the address of the `SEGMENT`s
    segment_count: int
    ranges: int  # the address of the `RANGE`s to scan
    range_count: int

    tiled: bool = False  # The blocks' ranges are whole stripes, to be scanned by `tiles`.
    visible_rows: int = 0
    band_ends: int = 0  # the address of how many symbols lie in each band of hints or a more reliable one
    band_count: int = 0
    band_flips: int = 0  # the address of a mate's chance to differ in a symbol, by distance and band
    forests: int = 0  # the address of the indexes of the segments to search by their trees
    forest_count: int = 0
    miss: float = 0.0  # the chance that the trees may leave of missing a mate
    max_bins: int = 0  # 0 unless the strategy is bins
    pattern_bits: int = 0
    stop_at_match: bool = False


def _record_type(fields: Any) -> np.dtype[Any]:
    scalars = {int: np.int64, bool: np.int64, float: np.float64}
    kinds = fields.__annotations__.items()
    return np.dtype([(name, scalars.get(kind) or _record_type(kind)) for name, kind in kinds])


SEGMENT = _record_type(SegmentRecord)
PLAN = _record_type(PlanRecord)

# The rows from `first` up to `end` of the segment with the index `segment`.
RANGE = np.dtype([("segment", np.int64), ("first", np.int64), ("end", np.int64)])

FILTER = np.dtype(
    [
        ("width", np.int64),  # the sieve: how many symbols to count,
        ("allowed", np.int64),  # and how many errors to let through
        ("screen", np.int64),  # and, unless 0, how many in a survivor's first `SCREEN_BITS`
        ("skipped", np.int64),  # where `width` is 0, the exact filter: how many symbols it leaves unread
    ]
)


def address_of(array: NDArray[Any] | None) -> int:
    return 0 if array is None or not array.size else array.ctypes.data
