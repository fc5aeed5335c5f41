"""Compare every pair of templates once: check, export, sample, run the tasks, report.

A match is two templates within the radius, which is the distance searched. A pair is two subjects
that have a match.
"""

import hashlib
import itertools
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
from veildex_server.engine.comparing import Criteria, distances
from veildex_tools.dedupe.export import Export, Piece
from veildex_tools.dedupe.journal import Journal, open_journal, working_in
from veildex_tools.dedupe.report import Report
from veildex_tools.dedupe.runners import Runner
from veildex_tools.dedupe.tasks import MATCH, compare

TASKS_IN_FLIGHT = 1024
_TILE_CHUNKS = 64  # Tasks go in squares of so many chunks a side, so a cluster holds only a few squares'.
_MATCHES_FOR_A_TEMPLATE, _MATCHES_MIN = 20, 100_000  # the default for `allow_matches`
_SAMPLE_ROUND_PAIRS = 1 << 14

# Given a title, a total and its unit, yields a function that is told of each step.
Progress = Callable[[str, int, str], AbstractContextManager[Callable[[int], object]]]


@dataclass(frozen=True, kw_only=True)
class Options:
    threshold: int | None = None  # or the first gallery's
    recall: float = 1.0
    max_pairs: int | None = None
    hub_subjects: int = 20
    allow_matches: int | None = None
    chunk_rows: int = 32_768


class Outcome(NamedTuple):
    report: Report
    radius: int  # the threshold, or less where the nearest `max_pairs` need no more
    tasks: int
    resumed: int  # tasks that an earlier run had finished


class _Task(NamedTuple):
    digest: bytes
    a: Piece
    b: Piece | None  # None for the pairs inside `a`


def _checked(galleries: Sequence[Gallery], options: Options) -> tuple[TemplateFormat, int, int]:
    """The format, the threshold and the number of templates."""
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
    return format, threshold, sum(info.templates for info in infos)


def _expected_matches(left: Export, right: Export, format: TemplateFormat, pairs: int) -> NDArray[np.float64]:
    """For each radius, how many matches a random sample foretells among so many pairs of templates."""
    templates = len(left) + (0 if left is right else len(right))
    # At the default limit, three pairs for each template hold over a hundred matches.
    random, rounds = np.random.default_rng(0), 4 + 3 * templates // _SAMPLE_ROUND_PAIRS
    counts = np.zeros(format.symbols + 1)
    for _ in range(rounds):
        a, b = (random.integers(len(side), size=_SAMPLE_ROUND_PAIRS) for side in (left, right))
        apart = distances(left.words.take(a, axis=0), right.words.take(b, axis=0), format.symbol_bits)
        if left is right:
            apart = apart[left.subjects.codes[a] != left.subjects.codes[b]]
        counts += np.bincount(apart, minlength=len(counts))
    return np.asarray(counts.cumsum() * pairs / (rounds * _SAMPLE_ROUND_PAIRS))


def _radius(left: Export, right: Export, format: TemplateFormat, threshold: int, options: Options) -> int:
    """How far to search. Refuses a threshold at which random pairs foretell too many matches."""
    templates = len(left) + (0 if left is right else len(right))
    pairs = len(left) * len(right) // (2 if left is right else 1)
    allowed = options.allow_matches or max(_MATCHES_FOR_A_TEMPLATE * templates, _MATCHES_MIN)
    if pairs <= allowed:
        return threshold
    expected, radius = _expected_matches(left, right, format, pairs), threshold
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


def _pieces(export: Export, journal: Journal, chunk_rows: int) -> list[Piece]:
    layout = f"{export.name} in chunks of {chunk_rows}"
    cuts = export.cuts(journal.cuts(layout), chunk_rows)
    journal.add_cuts(layout, cuts)
    return export.pieces(cuts)


def _tasks(lefts: list[Piece], rights: list[Piece], criteria: Criteria) -> Iterator[_Task]:
    def tiles(count: int) -> list[range]:
        return [range(count)[first : first + _TILE_CHUNKS] for first in range(0, count, _TILE_CHUNKS)]

    for tile in itertools.product(tiles(len(lefts)), tiles(len(rights))):
        for i, j in itertools.product(*tile):
            if lefts is not rights or i <= j:
                a, b = lefts[i], None if lefts[i] is rights[j] else rights[j]
                inputs = repr(criteria).encode() + a.digest + (b.digest if b else b"")
                yield _Task(hashlib.sha256(inputs).digest(), a, b)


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

    for digest, a, b in tasks:
        if journal.matches(digest) is not None:
            resumed += 1
            advance(1)
            continue
        with _resumable():
            future = runner.executor.submit(compare, share(a.chunk), b and share(b.chunk), criteria)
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
    format, threshold, templates = _checked(galleries, options)
    with open_journal(resume_file) as journal:
        with working_in(resume_file.parent), progress("exporting", templates, "templates") as advance:
            exports = [Export(gallery, format, resume_file.parent, advance) for gallery in galleries]
        left, right = exports[0], exports[-1]
        radius = _radius(left, right, format, threshold, options)
        criteria = Criteria(format.bits, format.symbol_bits, radius, options.recall)
        pieces = [_pieces(export, journal, options.chunk_rows) for export in exports]
        lefts, rights = pieces[0], pieces[-1]
        count = len(lefts) * (len(lefts) + 1) // 2 if left is right else len(lefts) * len(rights)
        with progress("comparing", count, "tasks") as advance:
            resumed = _run(_tasks(lefts, rights, criteria), criteria, runner, journal, advance)
        results = (
            (a.first, (b or a).first, np.frombuffer(journal.matches(digest) or b"", MATCH))
            for digest, a, b in _tasks(lefts, rights, criteria)
        )
        report = Report(journal.database, left, right, results, options.hub_subjects, options.max_pairs)
        if radius < threshold and report.pair_count < (options.max_pairs or 0):
            raise errors.LimitError(
                f"only {report.pair_count:,} pairs lie within {radius}, and threshold {threshold} gives "
                "too many matches to search; give a --threshold between the two, or a lower --max-pairs"
            )
        yield Outcome(report, radius, count, resumed)
