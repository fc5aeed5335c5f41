"""Run every protocol for every scheme, a round at a time, and keep the measurements."""

import math
import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from veildex import Key, Protector, Templates, fuse
from veildex.errors import CalibrationError, InvalidInputError
from veildex.protection.arithmetic import Rows
from veildex.protection.biohash import BioHash
from veildex_server.engine import calibration
from veildex_tools.evaluation import rates, splits, trials
from veildex_tools.evaluation.settings import COSINE, DEFAULT, PAPER, Setting
from veildex_tools.evaluation.splits import STRANGERS_MIN, Split
from veildex_tools.evaluation.tables import Table
from veildex_tools.evaluation.trials import Answers, Trial

FPIR = 0.01
NORMAL, STOLEN_TOKEN = "normal", "stolen_token"  # a secret for each person; one key for all
_PATTERN_BITS = range(3, 12)
_ADVISED_FPIRS = (FPIR, 0.001)
_DET_FPIRS = [*(round(step * scale, 4) for scale in (0.001, 0.01, 0.1) for step in (1, 1.5, 2, 3, 5, 7)), 0.9]
_RANKS = (1, 2, 3, 5, 10, 20, 30, 50, 100)
_LINKED_MIN = 100  # mated pairs, for a histogram of them to mean anything
_CLOSED_MEASURES = "hit_rate penetration true_penetration bins probe_patterns visited"


class Experiment:
    """Exhaust `run`, which yields `steps` times; then read `tables`. `notes` says what was left out."""

    def __init__(
        self,
        unit: Rows,
        subjects: Sequence[str],
        schemes: Sequence[str],
        *,
        center: Rows | None,
        rounds: int,
        seed: int,
        limit: int,
    ) -> None:
        """`unit` has embeddings of length 1. With no `schemes`, the paper's are run.

        Only the default protector uses `center`: the paper has none.
        """
        self.unit, self.rounds, self.seed, self._limit = unit, rounds, seed, limit
        self.dimension = unit.shape[1]
        self.people = splits.rows_by_subject(subjects)
        self.notes: list[str] = []
        self.centred = center is not None
        self._default = Setting(DEFAULT, BioHash, {"center": center})
        # The sizes of a split are the same in every round.
        self.sizes, self.pair_sizes = (
            splits.draw(self.people, np.random.default_rng(0), limit, images) for images in (1, 2)
        )
        self._note_shortfalls()
        self.settings = self._usable(schemes)
        self.steps = rounds * (len(self.settings) + 1)
        self.tables = {
            "closed_set": Table("scheme pattern_bits", _CLOSED_MEASURES),
            "open_set": Table("scheme scenario max_bins", "fnir penetration"),
            "exhaustive": Table("scheme scenario", "fnir rank_1"),
            "det": Table("scheme scenario max_bins fpir", "fnir"),
            "ranks": Table("scheme scenario rank", "identification_rate"),
            "unlinkability": Table("scheme", "two_keys two_secrets one_key"),
            "fusion": Table("images", "fnir rank_1 hit_rate penetration"),
            "thresholds": Table("target_fpir threshold templates extrapolated", "fpir fnir"),
        }

    def _note_shortfalls(self) -> None:
        sizes, pairs = self.sizes, self.pair_sizes
        if sizes.mated < 2:
            raise InvalidInputError(
                f"an evaluation needs at least 2 subjects with two embeddings each, received {sizes.mated}; "
                f"{2 * STRANGERS_MIN} such subjects are enough for the open set too"
            )
        taken = len(sizes.probes)
        if taken < len(self.people):
            self.notes.append(f"Each round samples {taken:,} of the subjects; raise --max-subjects for more.")
        if held_out := sizes.mated - sizes.enrolled:
            self.notes.append(
                f"Few subjects have a single image, so {held_out:,} others are held out as strangers."
            )
        needs = [
            (
                sizes.strangers * fpir >= 1,
                f"error rates and a threshold at an FPIR of {100 * fpir:g}%",
                f"{1 / fpir:,.0f} strangers, which any {2 / fpir:,.0f} subjects provide",
                taken,
            )
            for fpir in _ADVISED_FPIRS
        ]
        needs += [
            (
                sizes.mated >= _LINKED_MIN,
                "unlinkability",
                f"{_LINKED_MIN} subjects with two images",
                sizes.mated,
            ),
            (pairs.mated >= 2, "fusion", "2 subjects with four images", pairs.mated),
            (
                pairs.mated < 2 or pairs.strangers >= STRANGERS_MIN,
                "the FNIR of fusion",
                f"{STRANGERS_MIN} strangers, which any {2 * STRANGERS_MIN} subjects with two images provide",
                len(pairs.probes),
            ),
        ]
        self.notes += [
            f"Left out: {part}. That needs {need}; this run has {count:,} subjects."
            for met, part, need, count in needs
            if not met
        ]

    def _usable(self, schemes: Sequence[str]) -> list[Setting]:
        """A scheme that was asked for by name must run. The others may not suit the dimension."""
        usable: dict[str, Setting] = {}
        for setting in map(Setting.parse, schemes or PAPER):
            try:
                setting.protector(Key(bytes(32)), self.dimension).protect(self.unit[:1])
            except InvalidInputError as error:
                reason = f"{setting.label} cannot run on these {self.dimension} dimensions: {error}"
                if schemes:
                    raise InvalidInputError(reason) from None
                self.notes.append(f"Left out: {reason}.")
                continue
            if usable.setdefault(setting.label, setting) != setting:
                raise InvalidInputError(f"two of the schemes are named {setting.label!r}; rename one")
        return list(usable.values())

    def run(self) -> Iterator[None]:
        operated = []
        for number in range(self.rounds):
            random = np.random.default_rng([self.seed, number])
            key, split = Key(random.bytes(32)), splits.draw(self.people, random, self._limit)
            references, probes = self.unit[split.references[:, 0]], self.unit[split.probes[:, 0]]
            for setting in self.settings:
                self._scheme(setting, key, references, probes)
                yield
            self._record(COSINE, STOLEN_TOKEN, trials.cosine(references[: split.enrolled], probes))
            operated.append(self._scheme(self._default, key, references, probes))
            if self.pair_sizes.mated >= 2:
                self._fusion(key, splits.draw(self.people, random, self._limit, images=2))
            yield
        for fpir in _ADVISED_FPIRS:
            if self.sizes.strangers * fpir >= 1:
                self._advise(fpir, operated)
        self._note_lookalikes(operated)

    def _note_lookalikes(self, rounds: Sequence[Answers]) -> None:
        """They would otherwise show only as a threshold that misses nearly everyone."""
        if near := max(
            np.sum(each.strangers < np.median(each.distances[: each.enrolled])) for each in rounds
        ):
            self.notes.append(
                f"In a round, up to {near:,} of the {self.sizes.strangers:,} strangers are closer to "
                "somebody than a typical mate is. Check for one person under two labels: a few such pairs "
                "decide the threshold at a low FPIR."
            )

    def _scheme(self, setting: Setting, key: Key, references: Rows, probes: Rows) -> Answers:
        """Returns the answers of an exhaustive search under one key."""
        label, mated, enrolled = setting.label, self.sizes.mated, self.sizes.enrolled
        shared = setting.protector(key, self.dimension)
        stored, asked = shared.protect(references), shared.protect(probes)
        stolen = normal = trials.open_set(stored[:enrolled], asked)
        links = {"one_key": (stored, asked)}
        if setting.kind.keyed:
            personal = setting.protector(key, self.dimension, per_subject=True)
            own = _with_secrets(personal, references, "first")
            normal = trials.open_set(own[:enrolled], _with_secrets(personal, probes, "first"))
            other = setting.protector(key.derive("other"), self.dimension)
            links["two_keys"] = stored, other.protect(probes[:mated])
            links["two_secrets"] = own, _with_secrets(personal, probes[:mated], "second")
        for scenario, trial in ((NORMAL, normal), (STOLEN_TOKEN, stolen)):
            self._record(label, scenario, trial._replace(binned=[]) if label == DEFAULT else trial)
        for bits in () if label == DEFAULT else _PATTERN_BITS:
            self.tables["closed_set"].add(label, bits, **trials.closed_set(stored, asked, bits))
        if mated >= _LINKED_MIN:
            found = {name: rates.linkability(*trials.linkage(*pair)) for name, pair in links.items()}
            self.tables["unlinkability"].add(label, **found)
        return stolen.exhaustive

    def _record(self, label: str, scenario: str, trial: Trial) -> None:
        tables = self.tables
        tables["exhaustive"].add(label, scenario, **_accuracy(trial))
        for rank in _RANKS:
            tables["ranks"].add(label, scenario, rank, identification_rate=np.mean(trial.ranks <= rank))
        if self.sizes.strangers < STRANGERS_MIN:
            return
        curves: dict[int | None, Answers] = {None: trial.exhaustive}
        for max_bins, (answers, penetration) in enumerate(trial.binned, 1):
            tables["open_set"].add(label, scenario, max_bins, fnir=_fnir(answers), penetration=penetration)
            curves[max_bins] = answers
        for bins, answers in curves.items():
            for fpir in _DET_FPIRS:
                tables["det"].add(label, scenario, bins, fpir, fnir=_fnir(answers, fpir))

    def _fusion(self, key: Key, split: Split) -> None:
        """A second image, under a key of its own, stands in for a second characteristic."""
        protectors = [
            self._default.protector(key.derive(part), self.dimension) for part in ("first", "second")
        ]
        stored, asked = (
            [protector.protect(self.unit[rows[:, image]]) for image, protector in enumerate(protectors)]
            for rows in (split.references, split.probes)
        )
        for images, references, probes in ((1, stored[0], asked[0]), (2, fuse(*stored), fuse(*asked))):
            trial = trials.open_set(references[: split.enrolled], probes)
            walks = trials.closed_set(references, probes, trials.PATTERN_BITS)
            self.tables["fusion"].add(images, **_accuracy(trial), **walks)

    def _advise(self, fpir: float, rounds: Sequence[Answers]) -> None:
        """The middle one of the thresholds that `calibrate` would set, and how it fares in each round."""
        try:
            fits = [calibration.fit(each.strangers, fpir, each.enrolled) for each in rounds]
        except CalibrationError as error:
            self.notes.append(f"Left out: a threshold, as {error}.")
            return
        threshold = statistics.median_low(fit.threshold for fit in fits)
        for each in rounds:
            self.tables["thresholds"].add(
                *(fpir, threshold, each.enrolled, fits[0].extrapolated),
                fpir=np.mean(each.strangers <= threshold),
                fnir=np.mean(each.mates > threshold),
            )


def _with_secrets(protector: Protector, embeddings: Rows, purpose: str) -> Templates:
    """Row i is person i among references and probes alike, so each presents a secret of their own."""
    return protector.protect(embeddings, secret=[f"{purpose} {row}" for row in range(len(embeddings))])


def _fnir(answers: Answers, fpir: float = FPIR) -> float:
    countable = len(answers.strangers) * fpir >= 1
    return rates.fnir(answers.mates, answers.strangers, fpir) if countable else math.nan


def _accuracy(trial: Trial) -> dict[str, float]:
    return {"fnir": _fnir(trial.exhaustive), "rank_1": float(np.mean(trial.ranks == 1))}
