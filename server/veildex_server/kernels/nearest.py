"""Compare chosen rows with a probe in full, and keep the nearest.

A hit is kept as a key: one integer that holds its distance, its segment's index and its row.
"""

from typing import Any, NamedTuple

import numpy as np

from veildex_server.kernels.jit import Bytes, Ints, Words, inline, inner, step
from veildex_server.kernels.machine import array_at, popcount, prefetch_far
from veildex_server.kernels.records import SCREEN_BITS, PlanRecord, SegmentRecord, TextRecord
from veildex_server.kernels.rows import distance
from veildex_server.kernels.texts import compare

# A tally is what one thread has done for one probe. These are its words:
HITS = 0
COMPARED = 1  # rows compared in full
BITS_READ = 2
FILTERED = 3  # rows that a filter on the planes has decided on,
SIEVED = 4  # and those of them for which that was the sieve
IN_TREES = 5  # rows of the blocks that were searched by their trees
KEYS = 6  # From here, `keep` keys, nearest first, and then the hashes of their subjects.


class ProbeSearch(NamedTuple):
    """One thread's part in the search for one probe."""

    plan: PlanRecord
    segments: Any
    probe: Words
    # One element, which the threads share: the plan's radius, until `keep` subjects are found, and then
    # the distance of the last. A stale value is only too large, which is safe.
    radius: Ints
    tally: Ints


@inline
def text_of(texts: TextRecord, row_count: int, row: int) -> Bytes:
    """A row's entry with its NUL. The clamps keep a damaged code or offset within the table."""
    last = texts.entries - 1
    code = min(array_at(texts.codes, row_count, np.uint32)[row], last) if last > 0 else 0
    offsets = array_at(texts.offsets, texts.entries + 1, np.int64)
    start = min(max(offsets[code], 0), texts.data_bytes - 1)
    text: Bytes = array_at(texts.data, texts.data_bytes, np.uint8)[start : max(offsets[code + 1], start + 1)]
    return text


@inner
def unpack(key: int) -> tuple[int, int, int]:
    """The distance, the segment's index and the row in a key."""
    return key >> 48, key >> 32 & 0xFFFF, key & 0xFFFFFFFF


@inline
def _subject_of(segments: Any, key: int) -> Bytes:
    _, index, row = unpack(key)
    return text_of(segments[index].subjects, segments[index].row_count, row)


@inner
def enrolment_of(segments: Any, key: int) -> int:
    _, index, row = unpack(key)
    return int(array_at(segments[index].enrolments, segments[index].row_count, np.int64)[row])


@inner
def _precedes(segments: Any, a: int, b: int) -> bool:
    """By distance, then by subject, then by enrolment."""
    if a >> 48 != b >> 48:
        return a < b
    order = compare(_subject_of(segments, a), 0, _subject_of(segments, b), 0)
    return order < 0 if order else enrolment_of(segments, a) < enrolment_of(segments, b)


@step
def _slot_of(segments: Any, keys: Ints, hashes: Ints, hits: int, subject: Bytes, subject_hash: int) -> int:
    """Where the subject is among the first `hits` keys; or `hits`, if it is not."""
    suspects = 0
    for slot in range(hits):  # Without a branch, so that it is vectorised.
        suspects += hashes[slot] == subject_hash
    for slot in range(hits if suspects else 0):
        if hashes[slot] == subject_hash and compare(_subject_of(segments, keys[slot]), 0, subject, 0) == 0:
            return slot
    return hits


@step
def _insert(segments: Any, keys: Ints, hashes: Ints, vacant: int, key: int, subject_hash: int) -> None:
    """Put a key in its sorted position, moving the farther ones down as far as the slot `vacant`."""
    low, high = 0, vacant
    while low < high:
        middle = (low + high) >> 1
        low, high = (low, middle) if _precedes(segments, key, keys[middle]) else (middle + 1, high)
    for slot in range(vacant, low, -1):
        target, source = np.uint64(slot), np.uint64(slot - 1)  # Unsigned, so that none is tested for < 0.
        keys[target], hashes[target] = keys[source], hashes[source]
    keys[low], hashes[low] = key, subject_hash


@inner
def offer(search: ProbeSearch, key: int) -> None:
    """Keep a row if it is its subject's nearest, and that subject is among the nearest."""
    segments, keep, hits = search.segments, search.plan.keep, search.tally[HITS]
    keys, hashes = search.tally[KEYS : KEYS + keep], search.tally[KEYS + keep :]
    if hits == keep and not _precedes(segments, key, keys[keep - 1]):
        return
    subject, subject_hash = _subject_of(segments, key), 0
    for byte in subject:
        subject_hash = subject_hash * 0x100000001B3 + byte
    slot = _slot_of(segments, keys, hashes, hits, subject, subject_hash)
    if slot < hits and not _precedes(segments, key, keys[slot]):
        return
    if slot == hits < keep:
        search.tally[HITS] += 1
    _insert(segments, keys, hashes, min(slot, keep - 1), key, subject_hash)
    if search.tally[HITS] == keep:
        search.radius[0] = min(search.radius[0], keys[keep - 1] >> 48)


@step
def _append(search: ProbeSearch, key: int) -> None:
    """Count a row, and keep it if there is room."""
    if search.tally[HITS] < search.plan.keep:
        search.tally[KEYS + search.tally[HITS]] = key
    search.tally[HITS] += 1


@inner
def is_hidden(segment: SegmentRecord, row: int) -> bool:
    if not segment.hidden:
        return False
    return bool(array_at(segment.hidden, (segment.row_count + 7) >> 3, np.uint8)[row >> 3] >> (row & 7) & 1)


@inner
def prefetch_row(segment: SegmentRecord, row: int, words: int, screen: int) -> None:
    """With a screen, only the part that it reads."""
    for byte in range(0, SCREEN_BITS // 8 if screen else min(words * 8, 512), 64):
        prefetch_far(segment.rows + row * words * 8 + byte)


@inner
def passes_screen(segment: SegmentRecord, row: int, probe: Words, screen: int) -> bool:
    """Whether the row's start has at most so many errors. If so, the rest of it is sent for."""
    start, errors = array_at(segment.rows + row * len(probe) * 8, SCREEN_BITS // 64, np.uint64), 0
    for word in range(SCREEN_BITS // 64):
        errors += popcount(start[word] ^ probe[word])
    if errors <= screen:
        prefetch_row(segment, row, len(probe), 0)
    return errors <= screen


@inner
def compare_rows(search: ProbeSearch, index: int, chosen: Ints) -> None:
    """Compare the chosen rows of the segment with that index."""
    segment, probe, symbol_bits = search.segments[index], search.probe, search.plan.symbol_bits
    rows = array_at(segment.rows, (segment.row_count, len(probe)), np.uint64)
    for row in chosen:
        apart = distance(rows[row], probe, symbol_bits)
        if apart <= search.radius[0]:
            key = apart << 48 | index << 32 | row
            if search.plan.by_subject:
                offer(search, key)
            else:
                _append(search, key)
    search.tally[COMPARED] += len(chosen)
    search.tally[BITS_READ] += len(chosen) * search.plan.bits
