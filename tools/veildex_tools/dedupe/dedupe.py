"""Find the pairs of subjects that match: check, export, sample, plan, run the tasks, report.

A match is two templates within the radius, which is the distance searched. A pair is two subjects
that have a match.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from veildex import Gallery, errors, limits
from veildex.templates import TemplateFormat
from veildex_server.engine.comparing import Criteria, JoinSize, Rounds, distances, pair_ns, plan_rounds
from veildex_tools.dedupe.export import Export, Piece, with_planes
from veildex_tools.dedupe.journal import Journal, open_journal, working_in
from veildex_tools.dedupe.report import Report
from veildex_tools.dedupe.runners import Runner
from veildex_tools.dedupe.tasks import MATCH, SomeRounds, compare

TASKS_IN_FLIGHT = 1024
_TILE_CHUNKS = 64  # Tasks go in squares of so many chunks a side, so a cluster holds only a few squares'.
_MATCHES_FOR_A_TEMPLATE, _MATCHES_MIN = 20, 100_000  # the default for `allow_matches`
_SAMPLE_BATCH_PAIRS = 1 << 14
_ALL_PAIRS_CHUNK_ROWS = 32_768
_ROUNDS_CHUNK_ROWS = 1 << 24  # Rounds save work only inside a task, so their chunks are large.
_TASK_ROUNDS = 4  # They share the cost of allocating a task's arrays.
_TASK_MATCHES = 1 << 22  # The first rounds find all the close matches, and a task holds its own in memory.

# Given a title, a total and its unit, yields a function that is told of each step.
Progress = Callable[[str, int, str], AbstractContextManager[Callable[[int], object]]]


@dataclass(frozen=True, kw_only=True)
class Options:
    threshold: int | None = None  # or the first gallery's
    recall: float = 1.0
    since: int = 0  # Compare only the templates with a higher enrolment id, each with all the others.
    max_pairs: int | None = None
    hub_subjects: int = 20
    allow_matches: int | None = None
    chunk_rows: int | None = None  # or what suits the plan


class Outcome(NamedTuple):
    report: Report
    radius: int  # the threshold, or less where the nearest `max_pairs` need no more
    tasks: int
    resumed: int  # tasks that an earlier run had finished
    rounds: int  # 0 if all pairs were compared
    last_enrolment: int  # `since` for the next run


class _Plan(NamedTuple):
    chunk_rows: int
    rounds: Rounds | None  # None to go through all pairs


class _Task(NamedTuple):
    digest: bytes
    a: Piece
    b: Piece | None  # None for the pairs inside `a`
    rounds: SomeRounds | None


def _checked(galleries: Sequence[Gallery], options: Options) -> tuple[TemplateFormat, int, int, int]:
    """The format, the threshold, the number of templates, and an id below all that are enrolled later."""
    if not 0 < options.recall <= 1:
        raise errors.InvalidInputError(f"recall must be above 0 and at most 1, received {options.recall}")
    if len({gallery.name for gallery in galleries}) < len(galleries):
        raise errors.InvalidInputError("to compare a gallery with itself, leave out --against")
    infos = [gallery.info() for gallery in galleries]
    first, format = infos[0], infos[0].formats[0]
    for info in infos:
        if len(info.formats) > 1:
            raise errors.RenewalError(f"gallery {info.name!r} is in renewal; finish or cancel that first")
        if info.formats[0] != format:
            raise errors.FormatMismatchError(
                f"gallery {info.name!r} must have the format of {first.name!r}: "
                f"{format.differences(info.formats[0])}"
            )
    if any(each.per_subject for each in (format, *format.parts)):
        raise errors.StateError(
            f"gallery {first.name!r} has a secret for each subject, so one person's templates under two ids "
            "are as far apart as strangers'; look for duplicates in a gallery under one key"
        )
    threshold = first.threshold if options.threshold is None else options.threshold
    if threshold is None:
        raise errors.NoThresholdError(
            f"gallery {first.name!r} has no threshold; give --threshold, or set one with `veildex calibrate`"
        )
    threshold = limits.within("threshold", threshold, 0, format.symbols)
    templates, last_enrolment = sum(info.templates for info in infos), max(i.last_enrolment for i in infos)
    return format, threshold, templates, last_enrolment


def _pair_count(left: Export, right: Export) -> int:
    """Those that are to be compared."""
    old_pairs = (len(left) - left.new_rows) * (len(right) - right.new_rows)
    return (len(left) * len(right) - old_pairs) // (2 if left is right else 1)


def _sample_distances(left: Export, right: Export, format: TemplateFormat) -> NDArray[np.float64]:
    """How many pairs of different subjects' templates a random sample foretells at each distance."""
    counts, pairs = np.zeros(format.symbols + 1), _pair_count(left, right)
    if not pairs:
        return counts
    templates = len(left) + (0 if left is right else len(right))
    # At the default limit, three pairs for each template hold over a hundred matches.
    random, batches = np.random.default_rng(0), 4 + 3 * templates // _SAMPLE_BATCH_PAIRS
    for _ in range(batches):
        a, b = (random.integers(len(side), size=_SAMPLE_BATCH_PAIRS) for side in (left, right))
        apart = distances(left.words.take(a, axis=0), right.words.take(b, axis=0), format.symbol_bits)
        if left is right:
            apart = apart[left.subjects.codes[a] != left.subjects.codes[b]]
        counts += np.bincount(apart, minlength=len(counts))
    return counts * pairs / (batches * _SAMPLE_BATCH_PAIRS)


def _radius(
    left: Export, right: Export, by_distance: NDArray[np.float64], threshold: int, options: Options
) -> int:
    """How far to search. Refuses a threshold at which random pairs foretell too many matches."""
    templates = len(left) + (0 if left is right else len(right))
    allowed = options.allow_matches or max(_MATCHES_FOR_A_TEMPLATE * templates, _MATCHES_MIN)
    if _pair_count(left, right) <= allowed:
        return threshold
    expected, radius = by_distance.cumsum(), threshold
    if expected[radius] > allowed and options.max_pairs:
        radius = min(int(expected.searchsorted(max(4 * options.max_pairs, 2 * templates))), threshold)
    if expected[radius] > allowed:
        tightest = int(expected.searchsorted(allowed, "right"))
        advice = f"give a --threshold well below {tightest}" if tightest else "delete the identical templates"
        raise errors.LimitError(
            f"a sample foretells about {expected[threshold]:,.0f} matching pairs of templates at threshold "
            f"{threshold}, and the limit is {allowed:,}; {advice}, or raise --allow-matches"
        )
    return radius


class _Chunks(NamedTuple):
    every: int
    new: int

    @classmethod
    def of(cls, export: Export, chunk_rows: int) -> "_Chunks":
        new = math.ceil(export.new_rows / chunk_rows)
        return cls(new + math.ceil((len(export) - export.new_rows) / chunk_rows), new)


def _join_count(left: _Chunks, right: _Chunks, is_one_gallery: bool) -> int:
    if is_one_gallery:
        return math.comb(left.every + 1, 2) - math.comb(left.every - left.new + 1, 2)
    return left.every * right.every - (left.every - left.new) * (right.every - right.new)


def _joined_rows(export: Export, others: _Chunks) -> int:
    """A new row meets every chunk, and an old one only the new."""
    return export.new_rows * others.every + (len(export) - export.new_rows) * others.new


def _plan(
    left: Export, right: Export, by_distance: NDArray[np.float64], criteria: Criteria, chunk_rows: int | None
) -> _Plan:
    """Rounds, or all pairs if that costs less."""
    all_pairs = _Plan(chunk_rows or _ALL_PAIRS_CHUNK_ROWS, None)
    if not by_distance.any():
        return all_pairs
    if not chunk_rows:
        chunk_rows, matches = _ROUNDS_CHUNK_ROWS, by_distance[: criteria.radius + 1].sum()
        while matches * min(chunk_rows / len(left), 1) * min(chunk_rows / len(right), 1) > _TASK_MATCHES:
            chunk_rows //= 2
    left_chunks, right_chunks = _Chunks.of(left, chunk_rows), _Chunks.of(right, chunk_rows)
    rows = _joined_rows(left, right_chunks) + (0 if left is right else _joined_rows(right, left_chunks))
    workload = JoinSize(_join_count(left_chunks, right_chunks, left is right), rows, by_distance)
    rounds = plan_rounds(criteria, workload, budget_ns=by_distance.sum() * pair_ns(right.words, criteria))
    return _Plan(chunk_rows, rounds) if rounds else all_pairs


def _pieces(export: Export, journal: Journal, chunk_rows: int) -> list[Piece]:
    layout = f"{export.name} in chunks of {chunk_rows}" + (f" since {export.since}" if export.since else "")
    cuts = export.cuts(journal.cuts(layout), chunk_rows)
    journal.add_cuts(layout, cuts)
    return export.pieces(cuts)


def _tasks_of(a: Piece, b: Piece | None, criteria: Criteria, rounds: Rounds | None) -> Iterator[_Task]:
    # Resume files hold these digests: if a task's result ever changes for the same inputs, so must they.
    digest = hashlib.sha256(repr(criteria).encode() + a.digest + (b.digest if b else b"")).digest()
    if not rounds:
        yield _Task(digest, a, b, None)
        return
    for first in range(0, rounds.rounds, _TASK_ROUNDS):
        some = SomeRounds(rounds, seed=digest, numbers=range(rounds.rounds)[first : first + _TASK_ROUNDS])
        yield _Task(hashlib.sha256(repr(some).encode()).digest(), a, b, some)


def _tasks(
    lefts: list[Piece], rights: list[Piece], criteria: Criteria, rounds: Rounds | None
) -> Iterator[_Task]:
    def tiles(count: int) -> list[range]:
        return [range(count)[first : first + _TILE_CHUNKS] for first in range(0, count, _TILE_CHUNKS)]

    for tile in itertools.product(tiles(len(lefts)), tiles(len(rights))):
        for i, j in itertools.product(*tile):
            if (lefts is not rights or i <= j) and (lefts[i].is_new or rights[j].is_new):
                yield from _tasks_of(lefts[i], None if lefts[i] is rights[j] else rights[j], criteria, rounds)


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A lost scheduler shows as any of several.
        raise errors.UnavailableError(f"a task could not be run: {error!r}; run again to resume") from error


def _run(
    tasks: Iterator[_Task],
    criteria: Criteria,
    runner: Runner,
    journal: Journal,
    advance: Callable[[int], object],
) -> int:
    """Put every task's matches in the journal. Returns how many were there already."""
    share = lru_cache(2 * _TILE_CHUNKS)(runner.share)
    running: dict[Future[bytes], bytes] = {}  # with each task's digest
    finished: SimpleQueue[Future[bytes]] = SimpleQueue()
    resumed = 0

    def record() -> None:
        future = finished.get()
        with _resumable():
            matches = future.result()
        journal.add_matches(running.pop(future), matches)
        advance(1)

    for digest, a, b, rounds in tasks:
        if journal.matches(digest) is not None:
            resumed += 1
            advance(1)
            continue
        with _resumable():
            future = runner.executor.submit(compare, share(a.chunk), b and share(b.chunk), criteria, rounds)
        running[future] = digest
        future.add_done_callback(finished.put)
        while len(running) >= TASKS_IN_FLIGHT or not finished.empty():
            record()
    while running:
        record()
    return resumed


@contextmanager
def find_duplicates(
    galleries: Sequence[Gallery],
    resume_file: Path,
    runner: Runner,
    options: Options,
    progress: Progress = lambda *_: nullcontext(lambda _: None),
) -> Iterator[Outcome]:
    """The pairs within one gallery, or between two. Read the report inside the block."""
    format, threshold, templates, last_enrolment = _checked(galleries, options)
    with open_journal(resume_file) as journal:
        with working_in(resume_file.parent), progress("exporting", templates, "templates") as advance:
            exports = [
                Export(gallery, format, resume_file.parent, options.since, advance) for gallery in galleries
            ]
        left, right = exports[0], exports[-1]
        by_distance = _sample_distances(left, right, format)
        radius = _radius(left, right, by_distance, threshold, options)
        criteria = Criteria(format.bits, format.symbol_bits, radius, options.recall)
        chunk_rows, rounds = _plan(left, right, by_distance, criteria, options.chunk_rows)
        pieces = [_pieces(export, journal, chunk_rows) for export in exports]
        if rounds:
            with working_in(resume_file.parent):
                pieces = [[with_planes(each, format, resume_file.parent) for each in side] for side in pieces]
        lefts, rights = pieces[0], pieces[-1]
        chunks = [_Chunks(len(side), sum(piece.is_new for piece in side)) for side in pieces]
        count = _join_count(chunks[0], chunks[-1], left is right)
        count *= math.ceil(rounds.rounds / _TASK_ROUNDS) if rounds else 1
        with progress("comparing", count, "tasks") as advance:
            resumed = _run(_tasks(lefts, rights, criteria, rounds), criteria, runner, journal, advance)
        results = (
            (a.first, (b or a).first, np.frombuffer(journal.matches(digest) or b"", MATCH))
            for digest, a, b, _ in _tasks(lefts, rights, criteria, rounds)
        )
        report = Report(journal.database, left, right, results, options.hub_subjects, options.max_pairs)
        if radius < threshold and report.pair_count < (options.max_pairs or 0):
            raise errors.LimitError(
                f"only {report.pair_count:,} pairs lie within {radius}, and threshold {threshold} gives "
                "too many matches to search; give a --threshold between the two, or a lower --max-pairs"
            )
        yield Outcome(report, radius, count, resumed, rounds.rounds if rounds else 0, last_enrolment)
