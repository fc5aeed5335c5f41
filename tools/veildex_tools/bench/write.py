"""The write suite: bulk enrolment, search beside a writer, footprint, renewal, groups, erasure and backup."""

import itertools
import math
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from veildex import Client, Templates
from veildex_tools.bench.load import Callers
from veildex_tools.bench.methods import compare
from veildex_tools.bench.overload import SERVICE, enrolments
from veildex_tools.bench.peers import MissingPeerError
from veildex_tools.bench.peers.postgres import Postgres
from veildex_tools.bench.report import Row, note, target
from veildex_tools.bench.search import one_in_ten, ours
from veildex_tools.bench.stage import Stage, disk_bytes
from veildex_tools.bench.timing import Task, Timed, heap_mb, median_ms, p99_ms, race, timed

_ENROLMENTS_A_SECOND = 1000
_WRITERS = 16  # whose single enrolments may share a commit
_LOAD_SHARE = 30  # times the seconds of one measurement, so that several tails are sealed meanwhile
_BLOCKS = 3  # A fourth of the same size would have them all merged.


def _enrol_steadily(address: str, token: str, templates: Templates, batch: int, seconds: float) -> float:
    """Runs in a process of its own. Returns the templates a second that it reached."""
    with Callers(address, token, f"{SERVICE}Enrol", _WRITERS) as writers:
        calls = writers.steadily(enrolments("bench", templates, batch), _ENROLMENTS_A_SECOND / batch, seconds)
    return batch * sum(call.is_answered for call in calls) / max(calls[-1].ended - calls[0].began, seconds)


def _blocks(folder: Path) -> set[str]:
    return {path.name for path in folder.rglob("*.block")}


class Write:
    def __init__(self, stage: Stage) -> None:
        self.stage, self.settings, self.work = stage, stage.settings, stage.settings.workload()
        self.subjects, self.seconds = self.work.subjects(), self.settings.seconds
        self.folder, self.served = stage.folder(), stage.folder()
        self.db = stage.open(self.folder)

    def row(self, name: str, value: float | None, unit: str) -> Row:
        return {"table": f"Writing, {self.work.size:,} templates", "name": name, "value": value, "unit": unit}

    def judged(self, name: str, value: float | None, unit: str, **bound: float) -> Iterator[Row]:
        yield self.row(name, value, unit)
        if value is not None and (self.work.size, self.work.format.bits) == (1_000_000, 512):
            yield target(f"{name} ({unit})", value, **bound)

    def _load(self, db: Client, turn: int) -> Timed:
        for name in db.galleries():
            db.drop_gallery(name)
        db.purge()
        return timed(db.create_gallery("bench", self.work.format).enrol, self.subjects, self.work.templates)

    def _renew(self, turn: int) -> Timed:
        self._load(self.db, turn)
        gallery, templates = self.db.gallery("bench"), self.work.rekeyed
        steps = [
            timed(gallery.begin_renewal, templates.format),
            timed(gallery.renew, self.subjects, templates),
            timed(gallery.finish_renewal),
        ]
        return Timed(sum(step.seconds for step in steps))

    def bulk(self) -> Iterator[Row]:
        with Stage(self.settings) as stage:
            server, remote = stage.serve(self.served)
            tasks: dict[str, Task] = {
                "renewal, begun to finished": self._renew,
                "bulk enrolment, embedded": partial(self._load, self.db),
                "bulk enrolment, gRPC": partial(self._load, remote),
            }
            try:
                if "pgvector" in self.settings.peers:
                    postgres = Postgres(stage, self.work)
                    tasks["pgvector COPY"] = lambda turn: postgres.copy()
                    yield note("pgvector", postgres.version)
            except (ModuleNotFoundError, MissingPeerError) as error:
                yield note("pgvector", f"skipped: {error}")
            rates = [1000 * self.work.size / median_ms(each) for each in race(list(tasks.values()), 0, 3)]
            yield from (self.row(name, rate, "a second") for name, rate in zip(tasks, rates, strict=True))
            renewal, embedded, over_grpc, *copies = rates
            for (path, rate), copy in itertools.product(
                (("embedded", embedded), ("gRPC", over_grpc)), copies
            ):
                yield from self.judged(f"bulk enrolment, {path}", rate / copy, "times pgvector", least=2)
            yield from self.judged("renewal", renewal / embedded, "times the bulk rate", least=0.5)
            nearest = remote.gallery("bench").search_many(self.work.strangers, k=1)
            self.threshold = one_in_ten([each.candidates[0].distance or 0 for each in nearest])
            remote.gallery("bench").configure(threshold=self.threshold)
            remote.compact()
            remote.purge()
            yield from self.judged("heap after the bulk loads", heap_mb(server.process.pid), "MB", most=400)
        yield from self.judged("disk", disk_bytes(self.served) / self.work.size, "bytes a template", most=180)

    def serving(self) -> Iterator[Row]:
        seconds = _LOAD_SHARE * self.seconds
        spawn = multiprocessing.get_context("spawn")
        with Stage(self.settings) as stage, ProcessPoolExecutor(1, spawn) as writer:
            ready_s, (server, remote) = timed(stage.serve, self.served)
            yield from self.judged("restart to ready", ready_s, "seconds", most=3)
            gallery = remote.gallery("bench")
            methods = {"exact": ours("", gallery), "recall 0.9": ours("", gallery, recall=0.9)}
            tasks = [method.task(self.work) for method in methods.values()]
            random = np.random.default_rng([self.settings.seed, 3])
            embeddings = self.work.people.draw(math.ceil(seconds * _ENROLMENTS_A_SECOND) + 10, random)
            load = partial(
                _enrol_steadily, server.address, server.token, self.work.protector.protect(embeddings)
            )
            writer.submit(_blocks, self.served).result()  # The writer's imports are now behind it.
            for batch, how in (1, "singly"), (10, "in tens"):
                remote.compact()
                idle, busy = race(tasks, seconds / 4), list[list[np.ndarray]]()
                writing = writer.submit(load, batch, seconds)
                while not busy or not writing.done():
                    busy.append(race(tasks, seconds / 20, 1))
                how += f" at {writing.result():,.0f} a second"
                for name, before, parts in zip(methods, idle, zip(*busy, strict=True), strict=True):
                    title, calm, loaded = f"p99 of {name}", p99_ms(before), p99_ms(np.concatenate(parts))
                    yield self.row(f"{title}, idle", calm, "ms")
                    yield self.row(f"{title}, while enrolling {how}", loaded, "ms")
                    ratio = calm and loaded and loaded / calm
                    yield from self.judged(f"{title}, while enrolling {how}", ratio, "times idle", most=2.5)
            yield from self.judged(
                "heap after searches and writes", heap_mb(server.process.pid), "MB", most=400
            )

    def groups(self) -> Iterator[Row]:
        """Leaves a gallery of several blocks, for `upkeep`."""
        self.db.drop_gallery("bench")
        gallery, size = (
            self.db.create_gallery("bench", self.work.format, threshold=self.threshold),
            self.work.size,
        )
        groups = [["half", "thousandth"] if row % 1000 == 0 else ["half"][row % 2 :] for row in range(size)]
        for part in range(_BLOCKS):
            rows = slice(size * part // _BLOCKS, size * (part + 1) // _BLOCKS)
            gallery.enrol(self.subjects[rows], self.work.templates[rows], groups=groups[rows])
            self.db.compact()
        self.db.purge()
        for name, recall in ("exact", None), ("recall 0.9", 0.9):
            methods = [ours("", gallery, recall=recall, groups=each) for each in (None, "half", "thousandth")]
            everyone, *some = (
                row["median_ms"] for row in compare(methods, self.work, 4 * self.seconds).values()
            )
            for group, ms in zip(("half", "a thousandth"), some, strict=True):
                yield from self.judged(f"{name}, among {group}", ms / everyone, "times unfiltered", most=1.2)

    def upkeep(self) -> Iterator[Row]:
        def backup(turn: int) -> Timed:
            with Stage(self.settings) as stage:
                return timed(self.db.backup, stage.folder() / "backup")

        def copy(turn: int) -> Timed:
            with Stage(self.settings) as stage:
                return timed(stage.copy, self.folder)

        backup_ms, copy_ms = map(median_ms, race([backup, copy], 0, 5))
        yield self.row("backup", backup_ms, "ms")
        yield from self.judged("backup", backup_ms / copy_ms, "times cp and a sync", most=2)
        before = _blocks(self.folder)
        self.db.gallery("bench").delete(self.subjects[0])
        yield self.row("erasing one subject", 1000 * timed(self.db.purge).seconds, "ms")
        rewritten = len(before - _blocks(self.folder))
        yield from self.judged(
            "erasing one subject", rewritten, f"blocks rewritten of {len(before)}", least=1, most=1
        )


def run(stage: Stage) -> Iterator[Row]:
    write = Write(stage)
    for part in write.bulk, write.serving, write.groups, write.upkeep:
        yield from part()
