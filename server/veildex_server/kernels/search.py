"""Run a search: `begin` once, `work` on any number of threads, then `nearest_subjects` or `rows_within`.

The work is a list of tasks that the threads claim one at a time. A range of rows is one task for all
the probes, so that they share it while it is in cache. A walk through the bins, or through one block's
trees, is a task for each probe. Only a thread that holds a task follows the addresses in the plan.

Every call takes `plan` as an array of one `records.PLAN`, and the workspace that `begin` returned.
"""

from typing import Any, NamedTuple

import numpy as np

from veildex_server.kernels import records, tiles
from veildex_server.kernels.jit import INT, Bytes, Ints, Words, inline, kernel, reads, signed, step, writes
from veildex_server.kernels.machine import array_at, atomic_add
from veildex_server.kernels.nearest import (
    BITS_READ,
    COMPARED,
    HITS,
    IN_TREES,
    KEYS,
    SIEVED,
    ProbeSearch,
    enrolment_of,
    offer,
    text_of,
    unpack,
)
from veildex_server.kernels.records import PLAN, RANGE, SEGMENT, PlanRecord
from veildex_server.kernels.rows import TEMPLATES
from veildex_server.kernels.scan import pick_symbols, picks_length, scan
from veildex_server.kernels.walks import walk_bins, walk_trees

# The first words of a workspace. The arrays of `_Parts` follow.
_CLAIMED = 0  # tasks
_DONE = 1  # tasks
_THREADS = 2
_BUSY = 3  # From here, a word for each thread, which is 1 while it may hold a task.

_GAP_WORDS = 8  # between parts, so that writing one does not take a cache line from the readers of another
_CALLED_OFF = 1 << 48  # more tasks than any search has
_WAIT_SPINS = 50_000  # a few hundred microseconds: the time that another thread's last task should take
_LINGER_SPINS = 25_000  # about 100 microseconds

SUMMARY_NUMBERS = 4  # for each probe, in what `nearest_subjects` returns

_PLAN, _HINTS, _WORDS = reads(PLAN), reads(np.uint8, 2), writes(np.int64)


class _Parts(NamedTuple):
    radii: Ints  # by probe
    tallies: Ints  # by thread and probe
    picks: Any  # by probe


@inline
def _layout(plan: PlanRecord, probe_count: int, threads: int) -> tuple[int, int, int, int]:
    """The words of a workspace at which the radii, the tallies and the picks start, and its length."""
    radii = _BUSY + threads + _GAP_WORDS
    tallies = radii + probe_count + _GAP_WORDS
    picks = tallies + threads * probe_count * (KEYS + 2 * plan.keep) + _GAP_WORDS
    return radii, tallies, picks, picks + (probe_count * picks_length(plan) + 3) // 4


@inline
def _parts(plan: PlanRecord, probe_count: int, workspace: Ints) -> _Parts:
    start, threads = signed(workspace.ctypes.data), workspace[_THREADS]
    radii, tallies, picks, _ = _layout(plan, probe_count, threads)
    return _Parts(
        radii=array_at(start + 8 * radii, probe_count, np.int64),
        tallies=array_at(start + 8 * tallies, (threads, probe_count, KEYS + 2 * plan.keep), np.int64),
        picks=array_at(start + 8 * picks, (probe_count, picks_length(plan)), np.int16),
    )


@inline
def _add(words: Ints, index: int, amount: int) -> int:
    """Atomically. Returns the value before, so adding 0 reads what other threads have written."""
    return signed(atomic_add(signed(words.ctypes.data) + 8 * index, amount))


@step
def _search_for(plan: PlanRecord, probes: Words, parts: _Parts, number: int, thread: int) -> ProbeSearch:
    return ProbeSearch(
        plan=plan,
        segments=array_at(plan.segments, plan.segment_count, SEGMENT),
        probe=probes[number],
        radius=parts.radii[number : number + 1],
        tally=parts.tallies[thread, number],
    )


@kernel(_PLAN, TEMPLATES, _HINTS, INT, nogil=False)
def begin(plan: Any, probes: Words, hints: Bytes, threads: int) -> Ints:
    """Returns the workspace, which is empty if some hints are malformed.

    `hints` has a row for each probe, with a column for each symbol or with none.
    """
    workspace = np.empty(_layout(plan[0], len(probes), threads)[-1], np.int64)
    workspace[: _BUSY + threads] = 0
    workspace[_THREADS] = threads
    parts, cursors = _parts(plan[0], len(probes), workspace), np.empty(plan[0].band_count, np.int64)
    for number in range(len(probes)):
        parts.radii[number] = plan[0].radius
        for thread in range(threads):
            for field in range(KEYS):
                parts.tallies[thread, number, field] = 0
        if not pick_symbols(plan[0], probes[number], hints[number], cursors, parts.picks[number]):
            return workspace[:0]
    return workspace


@step
def _walk(
    plan: PlanRecord, probes: Words, hints: Bytes, parts: _Parts, task: int, scratch: Ints, thread: int
) -> None:
    number = task % len(probes)
    search = _search_for(plan, probes, parts, number, thread)
    if plan.max_bins:
        walk_bins(search, parts.picks[number], scratch)
    else:
        index = array_at(plan.forests, plan.forest_count, np.int64)[task // len(probes)]
        walk_trees(search, index, hints[number], parts.picks[number], scratch)


@step
def _scan_range(
    plan: PlanRecord, probes: Words, parts: _Parts, task: int, scratch: Ints, thread: int
) -> None:
    rows = array_at(plan.ranges, plan.range_count, RANGE)[task]
    first_tiled = rows.end
    if plan.tiled and array_at(plan.segments, plan.segment_count, SEGMENT)[rows.segment].planes.address:
        # With no threshold, `scan` finds each probe a radius first.
        lacks_radius = parts.radii[0] == plan.bits
        first_tiled = min(rows.first + tiles.ROWS, rows.end) if lacks_radius else rows.first
    for number in range(len(probes) if first_tiled > rows.first else 0):
        search = _search_for(plan, probes, parts, number, thread)
        scan(search, rows.segment, rows.first, first_tiled, parts.picks[number], scratch)
    if first_tiled < rows.end:
        batch = tiles.ProbeBatch(probes, parts.radii, parts.tallies[thread], parts.picks)
        tiles.scan(plan, batch, rows.segment, first_tiled, rows.end, scratch)


@inline
def _linger(bell: Ints, rings: int) -> None:
    for _ in range(_LINGER_SPINS):
        if _add(bell, 0, 0) != rings:
            break


@kernel(_PLAN, TEMPLATES, _HINTS, _WORDS, _WORDS, _WORDS, INT)
def work(
    plan: Any, probes: Words, hints: Bytes, workspace: Ints, bell: Ints, scratch: Ints, thread: int
) -> bool:
    """Do tasks until none is left, and return whether all are done. It waits briefly for that.

    Thread 0 rings `bell`, by counting it up, as it starts. Another thread that is done listens for that
    for a moment, since being woken from sleep would cost it, and the next caller, a tenth of a search.
    """
    rings = _add(bell, 0, thread == 0)
    parts = _parts(plan[0], len(probes), workspace)
    walks = len(probes) * (1 if plan[0].max_bins else plan[0].forest_count)
    tasks = walks + plan[0].range_count

    _add(workspace, _BUSY + thread, 1)
    task = _add(workspace, _CLAIMED, 1)
    while task < tasks:
        if task < walks:
            _walk(plan[0], probes, hints, parts, task, scratch, thread)
        else:
            _scan_range(plan[0], probes, parts, task - walks, scratch, thread)
        _add(workspace, _DONE, 1)
        task = _add(workspace, _CLAIMED, 1)
    _add(workspace, _BUSY + thread, -1)

    for _ in range(_WAIT_SPINS):
        if _add(workspace, _DONE, 0) == tasks:
            if thread:
                _linger(bell, rings)
            return True
    return False


def drop_out(workspace: Ints, thread: int) -> None:
    """For a thread whose `work` has raised, so that `call_off` does not wait for it."""
    workspace[_BUSY + thread] = 0


@kernel(_WORDS)
def call_off(workspace: Ints) -> None:
    """For thread 0: let no task be claimed any more, and wait until no other thread holds one.

    It waits here, and not in Python, where a signal could cut the wait short.
    """
    _add(workspace, _CLAIMED, _CALLED_OFF)
    for thread in range(1, workspace[_THREADS]):
        while _add(workspace, _BUSY + thread, 0):
            pass


@step
def _merge(search: ProbeSearch, other_tally: Ints) -> None:
    for field in range(COMPARED, KEYS):
        search.tally[field] += other_tally[field]
    for key in other_tally[KEYS : KEYS + other_tally[HITS]]:
        offer(search, key)


@inline
def _strategy_that_ran(plan: PlanRecord, tally: Ints) -> int:
    """The approximate one that searched most rows; exact only if nothing else searched any."""
    if plan.max_bins:
        return records.BINS
    if tally[IN_TREES] > tally[SIEVED]:
        return records.TREE
    return records.SIEVE if tally[SIEVED] else records.EXACT


@inline
def _texts_of(segments: Any, key: int) -> tuple[Bytes, Bytes]:
    _, index, row = unpack(key)
    segment = segments[index]
    return text_of(segment.subjects, segment.row_count, row), text_of(
        segment.attributes, segment.row_count, row
    )


@step
def _numbers(plan: PlanRecord, segments: Any, tallies: Ints) -> Ints:
    length = 0
    for tally in tallies:
        length += SUMMARY_NUMBERS + 2 * tally[HITS]
    numbers, cursor = np.empty(length, np.int64), 0
    for tally in tallies:
        strategy = _strategy_that_ran(plan, tally)
        # An exact search decides on every row, though it need not read them all.
        compared = plan.visible_rows if strategy == records.EXACT else min(tally[COMPARED], plan.visible_rows)
        numbers[cursor], numbers[cursor + 1] = tally[HITS], compared
        numbers[cursor + 2], numbers[cursor + 3] = tally[BITS_READ], strategy
        cursor += SUMMARY_NUMBERS
        for key in tally[KEYS : KEYS + tally[HITS]]:
            numbers[cursor], numbers[cursor + 1] = unpack(key)[0], enrolment_of(segments, key)
            cursor += 2
    return numbers


@step
def _text(segments: Any, tallies: Ints) -> Bytes:
    length = 0
    for tally in tallies:
        for key in tally[KEYS : KEYS + tally[HITS]]:
            for entry in _texts_of(segments, key):
                length += len(entry)
    text, cursor = np.empty(length, np.uint8), 0
    for tally in tallies:
        for key in tally[KEYS : KEYS + tally[HITS]]:
            for entry in _texts_of(segments, key):
                for byte in entry:
                    text[cursor] = byte
                    cursor += 1
    return text


@kernel(_PLAN, TEMPLATES, _WORDS, nogil=False)
def nearest_subjects(plan: Any, probes: Words, workspace: Ints) -> tuple[Ints, Bytes]:
    """The results of a plan by subject, as numbers and text.

    The numbers are, for each probe: how many hits, rows compared, bits read and the strategy's index, and
    then each hit's distance and enrolment. The text has each hit's subject and attributes, ended by NULs.
    """
    parts = _parts(plan[0], len(probes), workspace)
    for number in range(len(probes)):
        for thread in range(1, len(parts.tallies)):
            _merge(_search_for(plan[0], probes, parts, number, 0), parts.tallies[thread, number])
    segments = array_at(plan[0].segments, plan[0].segment_count, SEGMENT)
    return _numbers(plan[0], segments, parts.tallies[0]), _text(segments, parts.tallies[0])


@kernel(_PLAN, TEMPLATES, _WORDS, nogil=False)
def rows_within(plan: Any, probes: Words, workspace: Ints) -> tuple[Ints, Ints]:
    """The results of a plan by row that one thread ran: each probe's number of hits, and the hits.

    A hit is its probe's number, its row and its distance. None is listed for a probe with over `keep`.
    """
    tallies = _parts(plan[0], len(probes), workspace).tallies[0]
    counts, listed = np.empty(len(probes), np.int64), 0
    for number, tally in enumerate(tallies):
        counts[number] = tally[HITS]
        listed += tally[HITS] if tally[HITS] <= plan[0].keep else 0
    hits, cursor = np.empty((listed, 3), np.int64), 0
    for number, tally in enumerate(tallies):
        if tally[HITS] <= plan[0].keep:
            for key in tally[KEYS : KEYS + tally[HITS]]:
                apart, _, row = unpack(key)
                hits[cursor, 0], hits[cursor, 1], hits[cursor, 2] = number, row, apart
                cursor += 1
    return counts, hits
