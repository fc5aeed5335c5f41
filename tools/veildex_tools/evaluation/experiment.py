"""Run every protocol for every scheme, a round at a time, and keep the measurements."""

import math
import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from veildex import Key, Protector, Templates, fuse
from veildex.errors import CalibrationError, InvalidInputError
from veildex.protection.arithmetic import Vectors
from veildex.protection.biohash import BioHash
from veildex.protection.pooling import mean_direction
from veildex_server.engine import calibration
from veildex_server.engine.comparing import Ints
from veildex_tools.evaluation import rates, shortfalls, splits, trials
from veildex_tools.evaluation.settings import COSINE, DEFAULT, PAPER, Setting
from veildex_tools.evaluation.splits import Images, Split
from veildex_tools.evaluation.tables import empty_tables
from veildex_tools.evaluation.trials import Answers, Trial

NORMAL = "normal"  # the scenario with a secret for each person
STOLEN_TOKEN = "stolen_token"  # the scenario with one key for all
_CLOSED_SET_PATTERN_BITS = range(3, 12)
_ADVISED_FNIR_MAX = 0.5  # A threshold that locks most people out is no advice.
_RANKS = (1, 2, 3, 5, 10, 20, 30, 50, 100)
_DET_FPIRS = (
    *(0.001, 0.0015, 0.002, 0.003, 0.005, 0.007),
    *(0.01, 0.015, 0.02, 0.03, 0.05, 0.07),
    *(0.1, 0.15, 0.2, 0.3, 0.5, 0.7, 0.9),
)
_DET_FMRS = (
    *(1e-6, 2e-6, 5e-6, 1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4),
    *(0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5),
)


class Experiment:
    """Exhaust `run`, which yields `steps` times; then read `tables`. `notes` says what was left out."""

    def __init__(
        self,
        embeddings: Vectors,
        subjects: Sequence[str],
        schemes: Sequence[str],
        *,
        center: Vectors | None,
        rounds: int,
        seed: int,
        limit: int,
        images: Images = splits.SINGLE,
    ) -> None:
        """The embeddings have length 1. With no `schemes`, the paper's are run.

        Only the default protector uses `center`: the paper has none. `limit` is that of `splits.draw`.
        Where a template has several `images`, they are pooled.
        """
        self.embeddings = embeddings
        self.dimension = embeddings.shape[1]
        self.people = splits.rows_by_subject(subjects)
        self.rounds, self.seed, self._limit = rounds, seed, limit
        self._images = images
        self.centred = center is not None
        self._default = Setting(DEFAULT, BioHash, {"center": center})
        # Every round's split has the same sizes, so any one can stand for them all.
        self.sizes = splits.draw(self.people, np.random.default_rng(0), limit, images)
        self.fusion_sizes = splits.draw(self.people, np.random.default_rng(0), limit, splits.FUSED)
        shortfalls.require_mates(self.sizes)
        self.notes = shortfalls.notes(len(self.people), self.sizes, self.fusion_sizes)
        self.settings = self._usable_settings(schemes)
        self.steps = rounds * (len(self.settings) + 1)
        self.tables = empty_tables()

    def _usable_settings(self, schemes: Sequence[str]) -> list[Setting]:
        """A scheme that was asked for by name must run. The others may not suit the dimension."""
        by_label: dict[str, Setting] = {}
        for setting in map(Setting.parse, schemes or PAPER):
            try:
                setting.protector(Key(bytes(32)), self.dimension).protect(self.embeddings[:1])
            except InvalidInputError as error:
                reason = f"{setting.label} cannot run on these {self.dimension} dimensions: {error}"
                if schemes:
                    raise InvalidInputError(reason) from None
                self.notes.append(f"Left out: {reason}.")
                continue
            if setting.label in by_label and by_label[setting.label] != setting:
                raise InvalidInputError(f"two of the schemes are named {setting.label!r}; rename one")
            by_label[setting.label] = setting
        return list(by_label.values())

    def run(self) -> Iterator[None]:
        default_answers = []  # of each round
        for number in range(self.rounds):
            random = np.random.default_rng([self.seed, number])
            key = Key(random.bytes(32))
            split = splits.draw(self.people, random, self._limit, self._images)
            references, probes = self._pooled(split.references), self._pooled(split.probes)
            for setting in self.settings:
                self._measure_scheme(setting, key, references, probes)
                yield
            baseline = trials.cosine(
                references[: split.enrolled], probes, mates_as_strangers=split.mates_as_strangers
            )
            self._record(COSINE, STOLEN_TOKEN, baseline)
            default_answers.append(self._measure_scheme(self._default, key, references, probes))
            if self.fusion_sizes.mated >= shortfalls.MATED_MIN:
                self._measure_fusion(key, splits.draw(self.people, random, self._limit, splits.FUSED))
            yield
        for fpir in rates.ADVISED_FPIRS:
            if rates.is_countable(fpir, self.sizes.strangers):
                self._advise(fpir, default_answers)
        self._note_lookalikes(default_answers)

    def _pooled(self, rows: Ints) -> Vectors:
        return self.embeddings[rows[:, 0]] if rows.shape[1] == 1 else mean_direction(self.embeddings[rows])

    def _measure_scheme(self, setting: Setting, key: Key, references: Vectors, probes: Vectors) -> Answers:
        """Returns the answers of an exhaustive search under one key."""
        mated = self.sizes.mated
        one_key = setting.protector(key, self.dimension)
        reference_templates, probe_templates = one_key.protect(references), one_key.protect(probes)
        stolen_token = _open_set(self.sizes, reference_templates, probe_templates)
        normal = stolen_token  # A scheme without a key has no secrets either.
        pairs_to_link = {"one_key": (reference_templates, probe_templates)}
        if setting.kind.keyed:
            personal = setting.protector(key, self.dimension, per_subject=True)
            personal_references = _with_secrets(personal, references, "first")
            normal = _open_set(self.sizes, personal_references, _with_secrets(personal, probes, "first"))
            other_key = setting.protector(key.derive("other"), self.dimension)
            mates = probes[:mated]
            pairs_to_link["two_keys"] = reference_templates, other_key.protect(mates)
            pairs_to_link["two_secrets"] = personal_references, _with_secrets(personal, mates, "second")

        measures_bins = setting.label != DEFAULT  # They are for the schemes that were asked for.
        for scenario, trial in (NORMAL, normal), (STOLEN_TOKEN, stolen_token):
            self._record(setting.label, scenario, trial)
            if measures_bins:
                self._record_bins(setting.label, scenario, trial)
        if measures_bins:
            for pattern_bits in _CLOSED_SET_PATTERN_BITS:
                workload = trials.closed_set(reference_templates, probe_templates, pattern_bits)
                self.tables["closed_set"].add(setting.label, pattern_bits, **workload)
        if mated >= shortfalls.LINKED_MIN:
            linkability = {
                name: rates.linkability(*trials.linkage(*pair)) for name, pair in pairs_to_link.items()
            }
            self.tables["unlinkability"].add(setting.label, **linkability)
        return stolen_token.exhaustive

    def _record(self, label: str, scenario: str, trial: Trial) -> None:
        """What an exhaustive search gives, and a comparison with one named person."""
        self.tables["exhaustive"].add(label, scenario, **_accuracy(trial))
        for rank in _RANKS:
            self.tables["ranks"].add(label, scenario, rank, identification_rate=np.mean(trial.ranks <= rank))
        self._record_det(label, scenario, None, trial.exhaustive)
        fnmrs = trial.verification.fnmrs(_DET_FMRS)
        quoted_fnmr = fnmrs.get(rates.FMR, math.nan)
        self.tables["verification"].add(label, scenario, eer=trial.verification.eer(), fnmr=quoted_fnmr)
        for fmr, fnmr in fnmrs.items():
            self.tables["verification_det"].add(label, scenario, fmr, fnmr=fnmr)

    def _record_bins(self, label: str, scenario: str, trial: Trial) -> None:
        for max_bins, (answers, penetration) in enumerate(trial.binned, 1):
            self.tables["open_set"].add(
                label, scenario, max_bins, fnir=_fnir(answers), penetration=penetration
            )
            self._record_det(label, scenario, max_bins, answers)

    def _record_det(self, label: str, scenario: str, max_bins: int | None, answers: Answers) -> None:
        for fpir in _DET_FPIRS:
            self.tables["det"].add(label, scenario, max_bins, fpir, fnir=_fnir(answers, fpir))

    def _measure_fusion(self, key: Key, split: Split) -> None:
        """A second image, under a key of its own, stands in for a second characteristic."""
        first = self._default.protector(key.derive("first"), self.dimension)
        second = self._default.protector(key.derive("second"), self.dimension)
        first_references = first.protect(self.embeddings[split.references[:, 0]])
        first_probes = first.protect(self.embeddings[split.probes[:, 0]])
        fused_references = fuse(first_references, second.protect(self.embeddings[split.references[:, 1]]))
        fused_probes = fuse(first_probes, second.protect(self.embeddings[split.probes[:, 1]]))
        by_images = {1: (first_references, first_probes), 2: (fused_references, fused_probes)}
        for images, (references, probes) in by_images.items():
            trial = _open_set(split, references, probes)
            workload = trials.closed_set(references, probes, trials.PATTERN_BITS)
            self.tables["fusion"].add(images, **_accuracy(trial), **workload)

    def _advise(self, fpir: float, rounds: Sequence[Answers]) -> None:
        """The middle one of the thresholds that `calibrate` would set, and how it fares in each round."""
        # Two enrolled people who look alike are each a false match for the other.
        copies = 2 if self.sizes.mates_as_strangers else 1
        try:
            fits = [calibration.fit(each.strangers, fpir, each.enrolled, copies) for each in rounds]
        except CalibrationError as error:
            self.notes.append(f"Left out: a threshold, as {error}.")
            return
        threshold = statistics.median_low(fit.threshold for fit in fits)
        missed = np.mean([answers.mates > threshold for answers in rounds])
        if missed > _ADVISED_FNIR_MAX:
            self.notes.append(
                f"Left out: a threshold at an FPIR of {100 * fpir:g}%. It would be {threshold}, "
                f"and would miss {missed:.0%} of the enrolled."
            )
            return
        for answers in rounds:
            self.tables["thresholds"].add(
                fpir,
                threshold,
                answers.enrolled,
                fits[0].extrapolated,
                fpir=np.mean(answers.strangers <= threshold),
                fnir=np.mean(answers.mates > threshold),
            )

    def _note_lookalikes(self, rounds: Sequence[Answers]) -> None:
        """They are the usual reason why no threshold can be advised."""
        lookalikes = max(_count_lookalikes(answers) for answers in rounds)
        if lookalikes:
            self.notes.append(
                f"In a round, up to {lookalikes:,} of the {self.sizes.strangers:,} strangers are closer to "
                "somebody than a typical mate is. Check for one person under two labels: a few such pairs "
                "decide the threshold at a low FPIR."
            )


def _open_set(split: Split, references: Templates, probes: Templates) -> Trial:
    return trials.open_set(references[: split.enrolled], probes, mates_as_strangers=split.mates_as_strangers)


def _count_lookalikes(answers: Answers) -> int:
    typical_mate = np.median(answers.distances[: answers.enrolled])
    return int(np.sum(answers.strangers < typical_mate))


def _with_secrets(protector: Protector, embeddings: Vectors, purpose: str) -> Templates:
    """Row i is person i among references and probes alike, so each presents a secret of their own."""
    return protector.protect(embeddings, secret=[f"{purpose} {row}" for row in range(len(embeddings))])


def _fnir(answers: Answers, fpir: float = rates.FPIR) -> float:
    if not rates.is_countable(fpir, len(answers.strangers)):
        return math.nan
    return rates.fnir(answers.mates, answers.strangers, fpir)


def _accuracy(trial: Trial) -> dict[str, float]:
    return {"fnir": _fnir(trial.exhaustive), "rank_1": float(np.mean(trial.ranks == 1))}
