"""Measure a new threshold on a gallery, whether given or calibrated, and refuse one that would do harm."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from veildex import limits, results
from veildex.errors import CalibrationError, InvalidInputError, StateError, UnsafeChangeError
from veildex.templates import TemplateFormat
from veildex_server.engine import calibration, first_people, lookup, sampling
from veildex_server.engine.first_people import FORCE
from veildex_server.engine.galleries import checked_threshold, require_one_format
from veildex_server.engine.probes import Probes
from veildex_server.engine.subjects import known_among, require_all_known
from veildex_server.engine.values import CalibrationOptions, CallerCheck, Effect
from veildex_server.index.planner import Question
from veildex_server.index.searcher import Hit, Searcher
from veildex_server.kernels.jit import Ints, Words
from veildex_server.storage.draft import Draft
from veildex_server.storage.rows import StoredRows
from veildex_server.storage.state import Gallery, distinct_subjects
from veildex_server.storage.store import Store

_REVIEWED_ROWS = 200
_MATES_MIN = 10  # Fewer prove nothing about a threshold.
_OWN_PROBES_MIN, _OWN_PROBES_MAX = 5000, 200_000
_LISTED_MAX, _NAMED_MAX = 1000, 5


def _mate_counts(apart: Ints, previous: int | None, threshold: int) -> results.Mates:
    missed_before = None if previous is None else int(np.count_nonzero(apart > previous))
    return results.Mates(len(apart), missed_before, int(np.count_nonzero(apart > threshold)))


def review(
    searcher: Searcher, gallery: Gallery, threshold: int, force: bool, check_caller: CallerCheck
) -> results.ThresholdChange:
    """What a fixed threshold would do to a sample of the gallery's own people."""
    collection, previous = require_one_format(gallery, "a new threshold"), gallery.thresholds[0]
    format = collection.format
    checked_threshold(threshold, format)
    mates = _mate_counts(sampling.mate_distances(collection), previous, threshold)
    change = results.ThresholdChange(previous, threshold, 0, 0, mates)
    if gallery.subjects > 1 and not format.per_subject:
        people = sampling.one_each(sampling.some_rows(collection, _REVIEWED_ROWS))
        others = lookup.nearest_others(
            searcher, gallery, people.subjects.tolist(), people.words, check_caller
        )
        matching = sum(other.distance <= threshold for other in others)
        change = replace(change, sampled=len(others), matching=matching)
        if len(others) >= first_people.PEOPLE_MIN and not force:
            strangers = sampling.StrangerDistances.among(people, format.symbol_bits)
            if 2 * matching > len(others) and first_people.admits_strangers(
                strangers, threshold, gallery.templates
            ):
                raise first_people.too_loose(gallery, threshold, matching, len(others))
            if previous is None:
                first_people.require_no_offset(gallery, format, strangers)
    matched_before = mates.tried - (mates.missed_before or 0)
    if not force and previous is not None and _MATES_MIN <= matched_before > 2 * (mates.tried - mates.missed):
        raise UnsafeChangeError(
            f"of {mates.tried:,} sampled templates of gallery {gallery.name!r}, {mates.missed:,} would not "
            f"match their own subject's others at the threshold {threshold}, where {mates.missed_before:,} "
            f"do not at {previous}; most people would be locked out, so nothing was changed. {FORCE}"
        )
    return change


class Measurement(NamedTuple):
    evidence: calibration.Evidence
    report: results.Calibration


def _current(gallery: Gallery, format: TemplateFormat) -> Gallery:
    if require_one_format(gallery, "calibration").format != format:
        raise CalibrationError(f"the format of gallery {gallery.name!r} changed meanwhile; calibrate again")
    if not gallery.templates:
        raise CalibrationError(f"gallery {gallery.name!r} is empty; enrol before calibrating")
    return gallery


class Calibrator:
    """Measures one gallery. It takes a new snapshot for each batch of strangers, so erasure need not wait."""

    def __init__(
        self, store: Store, searcher: Searcher, name: str, format: TemplateFormat, check_caller: CallerCheck
    ) -> None:
        self._store, self._searcher, self._check_caller = store, searcher, check_caller
        self._name, self._format = name, format

    def _nearest_to_strangers(self, strangers: Words) -> list[Hit]:
        question, nearest = Question(1, audience=lookup.EVERYONE), list[Hit]()
        while len(nearest) < len(strangers):
            self._check_caller()
            with self._store.snapshot() as state:
                gallery = _current(state.gallery(self._name), self._format)
                batch = Probes(strangers[len(nearest) :][: lookup.batch_size(gallery, question)])
                answers = lookup.search(self._searcher, gallery, {0: batch}, question, None)
            nearest += [answer.hits[0] for answer in answers]
        return nearest

    def _nearest_to_subjects(self, fpir: float) -> tuple[list[str], list[Hit]]:
        """A random sample of the subjects, and the nearest other subject to each."""
        if self._format.per_subject:
            raise StateError(
                f"gallery {self._name!r} has a secret for each subject, so its subjects say nothing of an "
                "impostor who has one of them; calibrate with strangers protected under subjects' secrets"
            )
        with self._store.snapshot() as state:
            gallery = _current(state.gallery(self._name), self._format)
            count = min(gallery.subjects, int(np.clip(100 / fpir, _OWN_PROBES_MIN, _OWN_PROBES_MAX)))
            calibration.require_probes(count, fpir, 2)
            everyone = distinct_subjects(gallery.collections[0].segments)
            sample = everyone.recoded(sampling.some_of(everyone.entries, count)).pruned()
            subjects, words = sample.tolist(), sampling.OwnedWords.of(gallery.find(sample), 1).words
            return subjects, lookup.nearest_others(
                self._searcher, gallery, subjects, words, self._check_caller
            )

    def _mate_distances(self, mates: StoredRows | None) -> Ints:
        with self._store.snapshot() as state:
            gallery = _current(state.gallery(self._name), self._format)
            if mates is None:
                return sampling.mate_distances(gallery.collections[0])
            stored = gallery.find(mates.subjects)
            require_all_known(gallery, mates.subjects, known_among(mates.subjects, stored))
            held = sampling.OwnedWords.of(stored, limits.SUBJECT_TEMPLATES_MAX)
            return held.distances_from(mates.subjects.codes, mates.words(), self._format.symbol_bits)

    def measure(
        self, strangers: Words | None, mates: StoredRows | None, options: CalibrationOptions
    ) -> Measurement:
        fpir = options.fpir
        if not 0 < fpir <= 0.5:
            raise InvalidInputError(
                f"fpir must be above 0 and at most 0.5, such as 0.01 for 1%; received {fpir}"
            )
        if strangers is None and options.keep_strangers:
            raise InvalidInputError("keep_strangers needs strangers, and received none")
        gallery = _current(self._store.state.gallery(self._name), self._format)
        mate_distances = self._mate_distances(mates)
        if strangers is None:
            subjects, nearest = self._nearest_to_subjects(fpir)
        else:
            calibration.require_probes(len(strangers), fpir, 1)
            subjects, nearest = [], self._nearest_to_strangers(strangers)

        copies = 2 if subjects else 1  # A resemblance between two subjects shows in both.
        apart = np.array([hit.distance for hit in nearest])
        outliers = calibration.outliers(apart, fpir, copies)
        duplicates = _duplicates(subjects, nearest, outliers.distance_max)
        look_alikes = [] if subjects else _look_alikes(nearest, outliers.distance_max)
        if outliers.threshold_without is not None and not options.force:
            raise _decided_by(duplicates, look_alikes, outliers.threshold_without)
        evidence = calibration.fit(apart, fpir, gallery.templates, copies)
        report = results.Calibration(
            threshold=evidence.threshold,
            probes=evidence.probes,
            false_matches=evidence.false_matches,
            fpir_bound=evidence.fpir_bound,
            extrapolated=evidence.extrapolated,
            duplicates=_duplicates(subjects, nearest, max(outliers.distance_max, evidence.threshold))[
                :_LISTED_MAX
            ],
            previous_threshold=gallery.thresholds[0],
            mates=_mate_counts(mate_distances, gallery.thresholds[0], evidence.threshold),
            look_alikes=look_alikes[:_LISTED_MAX],
        )
        return Measurement(evidence, report)


def _duplicates(
    subjects: Sequence[str], nearest: Sequence[Hit], distance_max: int
) -> list[results.SuspectedDuplicate]:
    """The nearest first."""
    pairs: dict[tuple[str, str], int] = {}
    for subject, hit in zip(subjects, nearest, strict=False):
        if hit.distance <= distance_max:
            pair = min(subject, hit.subject), max(subject, hit.subject)
            pairs[pair] = min(hit.distance, pairs.get(pair, hit.distance))
    found = [results.SuspectedDuplicate(*pair, distance) for pair, distance in sorted(pairs.items())]
    return sorted(found, key=lambda each: each.distance)


def _look_alikes(nearest: Sequence[Hit], distance_max: int) -> list[results.LookAlike]:
    """The nearest first."""
    near = [(row, hit) for row, hit in enumerate(nearest) if hit.distance <= distance_max]
    found = [results.LookAlike(row, hit.subject, hit.distance) for row, hit in near]
    return sorted(found, key=lambda each: each.distance)


def _decided_by(
    duplicates: Sequence[results.SuspectedDuplicate], look_alikes: Sequence[results.LookAlike], without: int
) -> CalibrationError:
    if duplicates:
        who = f"{len(duplicates):,} suspected duplicates"
        examples = [f"{a!r} and {b!r} are {distance} apart" for a, b, distance in duplicates[:_NAMED_MAX]]
        advice = "Find them with dedupe at the face model's own threshold, merge them, and calibrate again"
    else:
        who = f"{len(look_alikes):,} of the strangers, who may be somebody enrolled,"
        examples = [
            f"row {row} is {apart} from {subject!r}" for row, subject, apart in look_alikes[:_NAMED_MAX]
        ]
        advice = "Check them, and calibrate again without those who are enrolled or are a twin of somebody"
    return CalibrationError(
        f"{who} would decide the threshold, which would be {without} without them: {'; '.join(examples)}. "
        f"Nothing was changed. {advice}. {FORCE}"
    )


def apply(
    draft: Draft, name: str, format: TemplateFormat, evidence: calibration.Evidence, strangers: Words | None
) -> Effect:
    """Set a calibration in place of any other, and keep these strangers in place of any others."""
    gallery = _current(draft.state.gallery(name), format)
    if gallery.collections[0].strangers:
        draft.owe_erasure()
    kept = None
    if strangers is not None:  # Sorted, so that the file does not say which row of the input each was.
        kept = draft.keep_strangers(strangers[np.argsort(strangers[:, 0])], format)
    calibrated = replace(
        gallery.collections[0], threshold=evidence.threshold, calibration=evidence.calibration, strangers=kept
    )
    draft.put(gallery.with_collection(0, calibrated))
    return Effect(np.array([evidence.threshold]), threshold=evidence.threshold)
