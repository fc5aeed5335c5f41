"""Search a gallery across its live formats, and verify one subject."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from veildex.errors import FormatMismatchError, InvalidInputError, NoThresholdError
from veildex_server.engine import subjects
from veildex_server.engine.galleries import checked_threshold, require_one_format
from veildex_server.index.planner import Question
from veildex_server.index.searcher import Answer, Hit, Searcher
from veildex_server.kernels.jit import Bytes, Words
from veildex_server.kernels.rows import distances
from veildex_server.storage.state import Gallery

_BATCH_PROBES_MAX = 512
_BATCH_HITS_MAX = 1 << 16
_BATCH_BITS_MAX = 1 << 38  # of templates times probes: about 0.1 s of work between looks at the deadline
_BATCH_PROBES_MIN = 32

Thresholds = Sequence[int | None]  # for each of a gallery's collections


class Probes(NamedTuple):
    words: Words
    hints: Bytes | None = None

    def part(self, first: int, end: int) -> "Probes":
        return Probes(self.words[first:end], None if self.hints is None else self.hints[first:end])


ByCollection = Mapping[int, Probes]  # by the collection's place in the gallery


def require_probes(gallery: Gallery, probes: ByCollection) -> None:
    """A format that holds somebody and gets no probe would be a silent miss."""
    if len(probes) == len(gallery.collections):
        return
    missing = [
        place for place, each in enumerate(gallery.collections) if each.live_count and place not in probes
    ]
    if gallery.in_renewal and missing:
        raise FormatMismatchError(
            f"gallery {gallery.name!r} is in renewal, and the probe needs a template "
            f"of the {('old', 'new')[missing[0]]} format too; give the client both keys"
        )
    if not probes:
        raise FormatMismatchError(f"the probe does not have the format of gallery {gallery.name!r}")


def require_one(probes: ByCollection) -> None:
    for own in probes.values():
        if len(own.words) != 1:
            raise InvalidInputError(f"expected one probe, received {len(own.words):,}")


def thresholds_for(gallery: Gallery, own: int | None, *, tightened: bool = True) -> Thresholds:
    """What decides a match: the call's own threshold, or else the gallery's."""
    if own is not None:
        return [checked_threshold(own, require_one_format(gallery, "a call's own threshold").format)]
    thresholds = gallery.thresholds if tightened else [each.threshold for each in gallery.collections]
    if None in thresholds:
        raise NoThresholdError(
            f"gallery {gallery.name!r} has no threshold, so it cannot decide; calibrate it, or set or pass "
            "one, such as protector.threshold(cosine_similarity=...)"
        )
    return thresholds


def _ranking(gallery: Gallery, thresholds: Thresholds) -> Callable[[tuple[int, Hit]], tuple[Fraction, str]]:
    """Two formats' distances compare as shares of their thresholds, or failing that of their lengths."""
    scales = [each.format.symbols for each in gallery.collections] if None in thresholds else thresholds
    return lambda each: (Fraction(each[1].distance, scales[each[0]] or 1), each[1].subject)


def _merge(gallery: Gallery, answers: Mapping[int, Answer], keep: int) -> Answer:
    hits = ((place, hit) for place, answer in answers.items() for hit in answer.hits)
    nearest: dict[str, Hit] = {}
    for _, hit in sorted(hits, key=_ranking(gallery, gallery.thresholds)):
        nearest.setdefault(hit.subject, hit)
    # Exact only if both were; otherwise the strategy of the larger part.
    main = max(answers, key=lambda at: (answers[at].strategy != "exact", gallery.collections[at].live_count))
    return Answer(
        list(nearest.values())[:keep],
        sum(answer.compared for answer in answers.values()),
        sum(answer.bits_read for answer in answers.values()),
        answers[main].strategy,
    )


def search(
    searcher: Searcher,
    gallery: Gallery,
    probes: ByCollection,
    question: Question,
    thresholds: Thresholds | None,
) -> list[Answer]:
    """One batch. With `thresholds`, only the subjects within them."""
    found = {}
    for place, own in probes.items():
        threshold = thresholds[place] if thresholds else None
        found[place] = searcher.search(gallery.collections[place], question, threshold, *own)
        if len(probes) == 1:
            return found[place]
    rows = zip(*found.values(), strict=True)
    return [_merge(gallery, dict(zip(found, answers, strict=True)), question.keep) for answers in rows]


def search_batches(
    searcher: Searcher,
    gallery: Gallery,
    probes: ByCollection,
    question: Question,
    thresholds: Thresholds | None,
    check_caller: Callable[[], None],
) -> Iterator[list[Answer]]:
    """Any number of probes, in batches that are bounded in time and memory."""
    step = min(
        _BATCH_PROBES_MAX,
        _BATCH_HITS_MAX // question.keep,
        max(_BATCH_BITS_MAX // (gallery.template_bits + 1), _BATCH_PROBES_MIN),
    )
    for first in range(0, len(next(iter(probes.values())).words), step):
        check_caller()
        batch = {place: own.part(first, first + step) for place, own in probes.items()}
        yield search(searcher, gallery, batch, question, thresholds)


def stored_probe(gallery: Gallery, enrolment: int) -> tuple[Gallery, ByCollection]:
    """A stored template as a probe, and the gallery without its subject."""
    row = subjects.row_of(gallery, enrolment)
    for found in subjects.rows_of(gallery, subjects.subject_of(row)):
        hidden = [found.segment.killing(found.at)]
        collection = gallery.collections[found.collection].with_segments(hidden, hidden)
        gallery = gallery.with_collection(found.collection, collection)
    probes = {row.collection: Probes(row.segment.rows.words(row.at))}
    require_probes(gallery, probes)
    return gallery, probes


class Verdict(NamedTuple):
    nearest: Hit
    matched: bool
    suspended: bool


def verify(gallery: Gallery, subject: str, probes: ByCollection, threshold: int | None) -> Verdict:
    # One comparison does not grow with the gallery, so a calibrated threshold is not tightened.
    thresholds, hits = thresholds_for(gallery, threshold, tightened=False), []
    found = subjects.rows_of(gallery, subject)
    details = subjects.details_of(found[0])
    for place, segment, rows, _ in found:
        apart = distances(
            segment.rows.words(rows), probes[place].words, gallery.collections[place].format.symbol_bits
        )
        distance = int(apart.min())
        enrolment = min(segment.rows.enrolments[rows[apart == distance]].tolist())
        hits.append((place, Hit(distance, subject, enrolment, details["attributes"])))
    within = [(place, hit) for place, hit in hits if hit.distance <= (thresholds[place] or 0)]
    nearest = (
        min(sorted(within or hits), key=_ranking(gallery, thresholds))[1] if len(hits) > 1 else hits[0][1]
    )
    return Verdict(nearest, bool(within) and not details["suspended"], bool(details["suspended"]))
