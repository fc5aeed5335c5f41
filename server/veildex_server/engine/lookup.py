"""Search a gallery across its live formats, and verify one subject."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction

from veildex import limits
from veildex.errors import InvalidInputError, NoThresholdError
from veildex_server.engine import groups, subjects
from veildex_server.engine.galleries import checked_threshold, require_one_format
from veildex_server.engine.probes import ByCollection, Probes, count_of, part, require_every_format
from veildex_server.engine.values import CallerCheck, Query, Verdict
from veildex_server.index.planner import STRATEGIES, Question
from veildex_server.index.searcher import Answer, Hit, Searcher
from veildex_server.index.views import Audience
from veildex_server.kernels.jit import Words
from veildex_server.kernels.rows import distances
from veildex_server.storage.state import Gallery

EVERYONE = Audience(suspended_too=True)
_K_DEFAULT = 10
_BATCH_PROBES_MIN, _BATCH_PROBES_MAX = 32, 512
_BATCH_HITS_MAX = 1 << 16
_BATCH_BITS_MAX = 1 << 38  # of templates times probes: about 0.1 s of work between looks at the deadline
_APPROXIMATE_SPEEDUP = 16
_QUERIES_MAX = 64  # remembered for each snapshot

Thresholds = Sequence[int | None]  # for each of a gallery's collections


def thresholds_for(gallery: Gallery, override: int | None, *, tightened: bool = True) -> Thresholds:
    """What decides a match: the call's own threshold, or else the gallery's."""
    if override is not None:
        return [checked_threshold(override, require_one_format(gallery, "a call's own threshold").format)]
    thresholds = gallery.thresholds if tightened else [each.threshold for each in gallery.collections]
    if None in thresholds:
        raise NoThresholdError(
            f"gallery {gallery.name!r} has no threshold, so it cannot decide; calibrate it, or set or pass "
            "one, such as protector.threshold(cosine_similarity=...)"
        )
    return thresholds


def _strategy_and_bins(gallery: Gallery, query: Query) -> tuple[str, int]:
    if query.strategy and query.strategy not in STRATEGIES:
        raise InvalidInputError(
            f"strategy must be one of {', '.join(STRATEGIES)}; received {query.strategy[:50]!r}"
        )
    if query.strategy == "tree" and not gallery.tree:
        raise InvalidInputError(
            f"gallery {gallery.name!r} has no tree; switch it on with configure(tree=True)"
        )
    if query.strategy != "bins" and query.max_bins is None:
        return query.strategy, 0
    if query.strategy not in ("", "bins") or query.recall is not None:
        raise InvalidInputError("max_bins goes with the strategy 'bins', which promises no recall")
    every_bin = 1 << limits.PATTERN_BITS_MAX
    max_bins = every_bin if query.max_bins is None else query.max_bins
    return "bins", limits.within("max_bins", max_bins, 1, every_bin)


def _interpret(gallery: Gallery, query: Query) -> tuple[Question, Thresholds | None]:
    if not query.decides and query.threshold is not None:
        raise InvalidInputError("search takes no threshold; use identify for a decision")
    thresholds = thresholds_for(gallery, query.threshold) if query.decides else None
    k = limits.within("k", _K_DEFAULT if query.k is None else query.k, 1, limits.K_MAX)
    recall = 1.0 if query.recall is None else query.recall
    if not 0 < recall <= 1:
        raise InvalidInputError(f"recall must be above 0 and at most 1, such as 0.99; received {recall}")
    strategy, max_bins = _strategy_and_bins(gallery, query)
    if query.groups is not None and query.checks_spelling:
        groups.require_spelt_right(gallery, query.groups)
    keep = k + 1 if query.decides else k  # One subject more shows whether a decision's list is cut short.
    return Question(
        keep, recall, strategy, Audience(query.groups), gallery.pattern_bits, max_bins
    ), thresholds


def interpret(gallery: Gallery, query: Query) -> tuple[Question, Thresholds | None]:
    """Check a query, and put it as the index takes it."""
    known: tuple[Question, Thresholds | None] | None = gallery.memo.get(query)
    if known is None:
        if len(gallery.memo) >= _QUERIES_MAX:
            gallery.memo.clear()
        known = gallery.memo[query] = _interpret(gallery, query)
    return known


def _ranking(gallery: Gallery, thresholds: Thresholds) -> Callable[[tuple[int, Hit]], tuple[Fraction, str]]:
    """Two formats' distances compare as shares of their thresholds, or failing that of their lengths."""
    scales = [each.format.symbols for each in gallery.collections] if None in thresholds else thresholds

    def rank(entry: tuple[int, Hit]) -> tuple[Fraction, str]:
        collection, hit = entry
        return Fraction(hit.distance, scales[collection] or 1), hit.subject

    return rank


def _merge(gallery: Gallery, answers: Mapping[int, Answer], keep: int) -> Answer:
    hits = ((collection, hit) for collection, answer in answers.items() for hit in answer.hits)
    nearest: dict[str, Hit] = {}
    for _, hit in sorted(hits, key=_ranking(gallery, gallery.thresholds)):
        nearest.setdefault(hit.subject, hit)

    def weight(collection: int) -> tuple[bool, int]:
        """The whole is exact only if both parts were. Otherwise it has the strategy of the larger."""
        return answers[collection].strategy != "exact", gallery.collections[collection].live_count

    return Answer(
        list(nearest.values())[:keep],
        sum(answer.compared for answer in answers.values()),
        sum(answer.bits_read for answer in answers.values()),
        answers[max(answers, key=weight)].strategy,
    )


def search(
    searcher: Searcher,
    gallery: Gallery,
    probes: ByCollection,
    question: Question,
    thresholds: Thresholds | None,
) -> list[Answer]:
    """One batch. With `thresholds`, only the subjects within them."""
    answers = {}
    for index, (words, hints) in probes.items():
        threshold = thresholds[index] if thresholds else None
        answers[index] = searcher.search(gallery.collections[index], question, threshold, words, hints)
        if len(probes) == 1:
            return answers[index]
    by_probe = zip(*answers.values(), strict=True)
    return [_merge(gallery, dict(zip(answers, both, strict=True)), question.keep) for both in by_probe]


def batch_size(gallery: Gallery, question: Question) -> int:
    """How many probes to search at once, so that time and memory are bounded."""
    bits_max = _BATCH_BITS_MAX * (_APPROXIMATE_SPEEDUP if question.recall < 1 else 1)
    by_time = max(bits_max // (gallery.template_bits + 1), _BATCH_PROBES_MIN)
    return min(_BATCH_PROBES_MAX, _BATCH_HITS_MAX // question.keep or 1, by_time)


def search_all(
    searcher: Searcher,
    gallery: Gallery,
    probes: ByCollection,
    question: Question,
    thresholds: Thresholds | None,
    check_caller: CallerCheck,
) -> Iterator[list[Hit]]:
    """The hits of each of any number of probes."""
    step = batch_size(gallery, question)
    for first in range(0, count_of(probes), step):
        check_caller()
        batch = part(probes, first, first + step)
        yield from (answer.hits for answer in search(searcher, gallery, batch, question, thresholds))


def nearest_others(
    searcher: Searcher, gallery: Gallery, owners: Sequence[str], words: Words, check_caller: CallerCheck
) -> list[Hit]:
    """For stored templates of a gallery with one format and several subjects, the nearest other subject."""
    found = search_all(
        searcher, gallery, {0: Probes(words)}, Question(2, audience=EVERYONE), None, check_caller
    )
    return [hits[hits[0].subject == owner] for owner, hits in zip(owners, found, strict=True)]


def stored_probe(gallery: Gallery, enrolment: int) -> tuple[Gallery, ByCollection]:
    """A stored template as a probe, and the gallery without its subject."""
    row = subjects.row_of(gallery, enrolment)
    gallery = gallery.without(subjects.rows_of(gallery, subjects.subject_of(row)))
    probes = {row.collection: Probes(row.words)}
    require_every_format(gallery, probes)
    return gallery, probes


def verify(
    gallery: Gallery,
    subject: str,
    probes: ByCollection,
    threshold: int | None,
    in_groups: Sequence[str] | None,
) -> Verdict:
    # One comparison does not grow with the gallery, so a calibrated threshold is not tightened.
    thresholds = thresholds_for(gallery, threshold, tightened=False)
    found = subjects.rows_of(gallery, subject, in_groups)
    details = subjects.details_of(found)
    hits = []
    for rows in found:
        symbol_bits = gallery.collections[rows.collection].format.symbol_bits
        apart = distances(rows.words, probes[rows.collection].words, symbol_bits)
        distance, enrolment = min(zip(apart.tolist(), rows.enrolments.tolist(), strict=True))
        hits.append((rows.collection, Hit(distance, subject, enrolment, details.attributes or {})))
    within = [(index, hit) for index, hit in hits if hit.distance <= (thresholds[index] or 0)]
    _, nearest = hits[0]
    if len(hits) > 1:
        by_enrolment = sorted(within or hits, key=lambda entry: entry[1].enrolment)
        _, nearest = min(by_enrolment, key=_ranking(gallery, thresholds))
    return Verdict(nearest, bool(within) and not details.suspended, bool(details.suspended))
