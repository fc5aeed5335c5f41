"""The records that describe a search to the kernels, and the list of nearest subjects that they keep.

One call searches every segment of a gallery, so a segment's arrays are passed as addresses.
Whoever fills in a record keeps its arrays alive.
"""

from typing import Any, NamedTuple

import numpy as np

from veildex_server.kernels.jit import Bytes, Ints, Words, inline, inner
from veildex_server.kernels.machine import array_at, prefetch_far
from veildex_server.kernels.rows import distance
from veildex_server.kernels.texts import compare


def _integers(*names: str) -> list[tuple[str, Any]]:
    return [(name, np.int64) for name in names]


_TEXTS = np.dtype(_integers("codes", "offsets", "data", "entries", "data_bytes"))

SEGMENT = np.dtype(
    [
        *_integers("count", "rows", "enrolments"),
        *_integers("hidden"),  # a bit for each row to pass over, padded to whole vectors; or 0
        *_integers("planes", "stripe_rows", "plane_bytes"),  # see `planes`; 0 in a tail
        *_integers("patterns", "bins", "bin_starts"),  # a pattern for each bin; in a tail, for each row
        *_integers("nodes", "leaves", "tree_symbols", "trees", "tree_depth"),  # see `forest`
        ("subjects", _TEXTS),
        ("attributes", _TEXTS),
    ]
)

SETTINGS = np.dtype(
    [
        *_integers("bits", "symbol_bits"),
        *_integers("keep"),  # how many subjects to keep for each probe
        *_integers("radius"),  # the largest distance of interest
        *_integers("sieve_width"),  # the most symbols that the sieve counts at any radius
        *_integers("pattern_bits", "max_bins"),  # `max_bins` is 0 unless the strategy is bins
        *_integers("stop_at_match", "batched"),
        ("miss", np.float64),  # the chance that the tree may leave of missing a mate
    ]
)

BANDS_MAX = 10

# How to filter, for each radius from 0 up.
FILTER = np.dtype(
    [
        *_integers("width", "allowed"),  # the sieve: symbols to count, and errors to let through
        *_integers("skipped"),  # where `width` is 0, the exact filter: symbols that it leaves unread
        ("flips", np.float64, BANDS_MAX),  # the tree: the chance that a mate differs in a symbol of each band
    ]
)

# A thread's tally for one probe: these four, then `keep` keys, then their subjects' hashes.
FOUND, COMPARED, BITS_READ, SCANNED, KEYS = range(5)


class Probe(NamedTuple):
    """One thread's view of one probe."""

    settings: Any
    segments: Any
    words: Words
    radius: Ints  # one element, shared by the threads; a stale value is only too large, which is safe
    tally: Ints


@inline
def text_of(texts: Any, count: int, row: int) -> Bytes:
    """A row's entry with its NUL. The clamps keep a damaged code or offset within the table."""
    code = min(array_at(texts.codes, count, np.uint32)[row], texts.entries - 1) if texts.entries > 1 else 0
    offsets = array_at(texts.offsets, texts.entries + 1, np.int64)
    start = min(max(offsets[code], 0), texts.data_bytes - 1)
    text: Bytes = array_at(texts.data, texts.data_bytes, np.uint8)[start : max(offsets[code + 1], start + 1)]
    return text


@inner
def unpack(key: int) -> tuple[int, int, int]:
    """The distance, segment and row in a key."""
    return key >> 48, key >> 32 & 0xFFFF, key & 0xFFFFFFFF


@inline
def _subject_of(segments: Any, key: int) -> Bytes:
    _, index, row = unpack(key)
    return text_of(segments[index].subjects, segments[index].count, row)


@inner
def enrolment_of(segments: Any, key: int) -> int:
    _, index, row = unpack(key)
    return int(array_at(segments[index].enrolments, segments[index].count, np.int64)[row])


@inner
def _precedes(segments: Any, a: int, b: int) -> bool:
    if a >> 48 != b >> 48:
        return a < b
    order = compare(_subject_of(segments, a), 0, _subject_of(segments, b), 0)
    return order < 0 if order else enrolment_of(segments, a) < enrolment_of(segments, b)


@inner
def offer(probe: Probe, key: int) -> None:
    """Keep a row if it is its subject's nearest, and that subject is among the nearest."""
    segments, keep, found = probe.segments, probe.settings.keep, probe.tally[FOUND]
    keys, hashes = probe.tally[KEYS : KEYS + keep], probe.tally[KEYS + keep :]
    if found == keep and not _precedes(segments, key, keys[keep - 1]):
        return
    subject = _subject_of(segments, key)
    subject_hash = 0
    for byte in subject:
        subject_hash = subject_hash * 0x100000001B3 + byte
    suspects = 0
    for at in range(found):  # Without a branch, so that it is vectorised.
        suspects += hashes[at] == subject_hash
    vacant = found
    for at in range(found if suspects else 0):
        if hashes[at] == subject_hash and compare(_subject_of(segments, keys[at]), 0, subject, 0) == 0:
            if not _precedes(segments, key, keys[at]):
                return
            vacant = at
    if vacant == found < keep:
        probe.tally[FOUND] += 1
    low, high = 0, min(vacant, keep - 1)
    vacant = high
    while low < high:
        middle = (low + high) >> 1
        low, high = (low, middle) if _precedes(segments, key, keys[middle]) else (middle + 1, high)
    for at in range(vacant, low, -1):
        keys[np.uint64(at)], hashes[np.uint64(at)] = keys[np.uint64(at - 1)], hashes[np.uint64(at - 1)]
    keys[low], hashes[low] = key, subject_hash
    if probe.tally[FOUND] == keep:
        probe.radius[0] = min(probe.radius[0], keys[keep - 1] >> 48)


@inner
def is_hidden(segment: Any, row: int) -> bool:
    if not segment.hidden:
        return False
    return bool(array_at(segment.hidden, (segment.count + 7) >> 3, np.uint8)[row >> 3] >> (row & 7) & 1)


@inner
def prefetch_row(segment: Any, row: int, words: int) -> None:
    for byte in range(0, min(words * 8, 512), 64):
        prefetch_far(segment.rows + row * words * 8 + byte)


@inner
def compare_rows(probe: Probe, index: int, chosen: Ints) -> None:
    """Compare the chosen rows of a segment in full."""
    segment, words, symbol_bits = probe.segments[index], probe.words, probe.settings.symbol_bits
    rows = array_at(segment.rows, (segment.count, len(words)), np.uint64)
    for row in chosen:
        apart = distance(rows[row], words, symbol_bits)
        if apart <= probe.radius[0]:
            offer(probe, apart << 48 | index << 32 | row)
    probe.tally[COMPARED] += len(chosen)
    probe.tally[BITS_READ] += len(chosen) * probe.settings.bits
