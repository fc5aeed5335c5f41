"""From an embedding to an answer: protection and search, against the best index of unprotected floats.

Both sides let as many strangers through, and take their quickest setting that keeps 99% of the mates that
their own exact search finds.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from veildex import Gallery
from veildex_tools.bench.methods import Method, compare, mates_found, quickest, score
from veildex_tools.bench.report import Row, note, target
from veildex_tools.bench.search import RECALLS, one_in_ten, ours
from veildex_tools.bench.stage import Stage, disk_bytes
from veildex_tools.bench.timing import median_ms, race, timed

_BATCH, _TUNING_BATCH = 512, 128
_FINAL_SHARE = 6  # times the seconds of one measurement
_LEAST_RATIOS = {(1_000_000, 1): 2.5, (500_000, 1): 2.0, (1_000_000, _BATCH): 3.0}  # by size and batch
_LEAST_RATIOS_IF_EASY = {(500_000, 1): 1.2, (1_000_000, 1): 1.2}


class Headline:
    def __init__(self, stage: Stage) -> None:
        self.stage, self.settings = stage, stage.settings
        self.work = self.settings.workload().with_embeddings_as_probes()
        self.title = f"{self.work.size:,} templates"

    def _ours(self, name: str, gallery: Gallery, batch: int, **options: Any) -> Method:
        """An exact search has no use for hints, so it is spared making them."""
        method, protector = ours(name, gallery, batch=batch, **options), self.work.protector
        protect = protector.probe if options else protector.protect
        return replace(method, ask=lambda embeddings: method.ask(protect(embeddings)))

    def _findable(self, exact: Method) -> NDArray[np.bool_]:
        return mates_found(self.work, exact.answers(self.work.mated))

    def _first_to_keep(self, ladder: Sequence[Method], findable: NDArray[np.bool_]) -> Method | None:
        place = bisect_left(ladder, True, key=lambda rung: score(rung, self.work, findable, 0, thorough=True))
        return ladder[place] if place < len(ladder) else None

    def _built(self, name: str, seconds: float, size_bytes: int) -> Row:
        values = {"name": name, "build_s": seconds, "bytes_a_template": size_bytes / self.work.size}
        return {"table": f"Building from embeddings on every core, {self.title}", **values}

    def run(self) -> Iterator[Row]:
        from veildex_tools.bench.peers import floats

        work, folder = self.work, self.stage.folder()
        db = self.stage.open(folder)
        gallery = db.create_gallery("bench", work.format)
        subjects, templates = work.subjects(), work.templates
        seconds = timed(gallery.enrol, subjects, templates).seconds + timed(db.compact).seconds
        sample = next(work.embeddings())
        seconds += timed(work.protector.protect, sample).seconds * work.size / len(sample)
        yield self._built("veildex, with protection on one core", seconds, disk_bytes(folder))
        nearest = gallery.search_many(work.protector.protect(work.strangers), k=1)
        distances = [each.candidates[0].distance or 0 for each in nearest]
        gallery.configure(threshold=(threshold := one_in_ten(distances)))
        strangers_hit = sum(distance <= threshold for distance in distances)

        peer = floats.FloatSearch(self.stage, work, strangers_hit)
        yield self._built("FAISS float flat", peer.flat_build_s, peer.flat_bytes)
        indexes = []
        for name in {"faiss-ivfpq", *self.settings.peers}:
            for recipe in floats.recipes(name, work.size, len(work.people.mean)):
                indexes.append(built := peer.build(recipe))
                yield self._built(f"FAISS {recipe},RFlat", built.build_s, built.size_bytes)
        by_us, by_peer = self._findable(self._ours("", gallery, _BATCH)), self._findable(peer.exact(_BATCH))
        yield note(
            f"from embeddings, {self.title}",
            f"FAISS {peer.version}. {strangers_hit} of {len(distances):,} strangers get a hit at the "
            f"distance {threshold} and at the cosine {peer.threshold:.3f}. Of {len(by_us):,} mates, exact "
            f"search then finds {by_us.sum():,} among templates and {by_peer.sum():,} among floats",
        )
        # An index finds the same whatever the batch, so its settings are sought in batches, which is quicker.
        ladders = [peer.ladders(built, _TUNING_BATCH) for built in indexes]
        keeping = [[rung for each in own if (rung := self._first_to_keep(each, by_peer))] for own in ladders]
        for batch in 1, _BATCH:
            ladder = [self._ours("fast", gallery, batch, recall=recall) for recall in RECALLS]
            exact = self._ours("exact", gallery, batch)
            fast = next((rung for rung in ladder if score(rung, work, by_us, 0, thorough=True)), exact)
            shaped = [[replace(rung, batch=batch) for rung in own] for own in keeping if own]
            rivals = [quickest(own, work, self.settings.seconds) for own in shaped]
            rivals.append(peer.exact(batch))
            score(exact, work, by_us, 0)
            score(rivals[-1], work, by_peer, 0)
            yield from self._race(fast, exact, rivals, batch)
        probes = [lambda turn: work.protector.probe(work.mated[turn % len(work.mated)])]
        yield note("one probe's protection and hints, ms", median_ms(race(probes, self.settings.seconds)[0]))

    def _race(self, fast: Method, exact: Method, rivals: list[Method], batch: int) -> Iterator[Row]:
        shape = "single" if batch == 1 else f"in batches of {batch}"
        rows = compare([fast, exact, *rivals], self.work, _FINAL_SHARE * self.settings.seconds)
        best_ms = min(rows[rival]["median_ms"] for rival in rivals)
        for row in rows.values():
            table = f"From an embedding to an answer, {shape}, {self.title}"
            yield row | {"times_best_peer": best_ms / row["median_ms"], "table": table}
        targets = _LEAST_RATIOS_IF_EASY if self.work.people.is_easy else _LEAST_RATIOS
        if self.work.format.bits == 2048 and (least := targets.get((self.work.size, batch))):
            title = f"From an embedding to an answer, {shape}, {self.title}: times the best peer"
            yield target(title, best_ms / rows[fast]["median_ms"], least=least)


def run(stage: Stage) -> Iterator[Row]:
    if find_spec("faiss"):
        yield from Headline(stage).run()
    else:
        yield note("headline", "skipped: it needs faiss-cpu")
