"""One gallery as the sweep reaches it: fresh inputs for each call, and the floors to set the call beside."""

import itertools
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from veildex import Client, Gallery, Templates
from veildex_tools.bench import peers
from veildex_tools.bench.stage import Stage
from veildex_tools.bench.timing import Timed, median_ms, race, timed
from veildex_tools.bench.workload import Workload

Thunk = Callable[[], Any]
BATCH = 100
PROJECTED_ROWS = 1000
_names = itertools.count()


def new_name() -> str:
    return f"new-{next(_names)}"


class Floors:
    """The least that the machine needs for each kind of work on one workload, measured when first wanted."""

    def __init__(self, stage: Stage, work: Workload, folder: Path) -> None:
        self._stage, self._work, self._folder, self._known = stage, work, folder, {"": 0.0}

    def ms(self, name: str) -> float:
        if name not in self._known:
            with Stage(self._stage.settings) as stage:
                thunk = self._thunk(name, stage)
                self._known[name] = median_ms(race([lambda turn: thunk()], stage.settings.seconds / 3, 1)[0])
        return self._known[name]

    @cached_property
    def _flat(self) -> list[peers.Peer]:
        return peers.load("faiss-flat", self._stage, self._work)[0]

    def _thunk(self, name: str, stage: Stage) -> Thunk:
        work, scratch = self._work, stage.folder() / "floor"
        if name.startswith("scan"):  # by FAISS flat, or without it a copy of the templates for each probe
            probes = work.strangers.bits[: BATCH if name == "scans" else 1]
            if not self._flat or not self._flat[0].calls:
                return lambda: [work.templates.bits.copy().size for _ in probes]
            return partial(self._flat[0].calls(None, len(probes), stage.settings.threads)[0].ask, probes)

        def write(data: Any) -> None:
            os.pwrite(file.fileno(), data, 0)
            os.fsync(file.fileno())

        def copy() -> Timed:
            with Stage(stage.settings) as inner:
                return timed(inner.copy, self._folder)

        file = stage.enter_context(scratch.open("wb"))
        embeddings = work.people.draw(PROJECTED_ROWS, np.random.default_rng(0))
        matrix = np.ones((embeddings.shape[1], work.format.bits), np.float32)
        thunks: dict[str, Callable[[], Thunk]] = {
            "sync": lambda: partial(write, bytes(4096)),
            "write of the templates": lambda: partial(write, work.templates.bits.data),
            "cp of the folder": lambda: copy,
            "read of the folder": lambda: (
                lambda: [len(p.read_bytes()) for p in self._folder.rglob("*.block")]
            ),
            "list of the ids": lambda: " ".join(work.subjects()).split,
            "projection": lambda: partial(np.matmul, embeddings[:1], matrix),
            "projections": lambda: partial(np.matmul, embeddings, matrix),
            "Python start": lambda: partial(subprocess.run, [sys.executable, "-c", ""], check=True),
        }
        return thunks[name]()


@dataclass
class Scene:
    stage: Stage
    work: Workload
    floors: Floors
    admin_db: Client  # blocking, for what comes before and after the call that is timed
    db: Any  # by the way that is timed, as is `gallery`
    gallery: Any
    probes: Sequence[Templates]  # in each live format
    known: Sequence[str]  # who the probes are
    clock: Callable[[Any], Timed] = timed
    empty: tuple[str, float] = ("", 0.0)  # the name and the milliseconds of this way's emptiest call
    pid: int = field(default_factory=os.getpid)  # of the process that holds the gallery
    undo: ExitStack = field(default_factory=ExitStack)  # closed after each measurement
    stream: Any = None
    _turn: int = 0
    _added: list[str] = field(default_factory=list)

    @cached_property
    def admin(self) -> Gallery:
        return self.admin_db.gallery("bench")

    def probe(self, count: int = 1) -> list[Templates]:
        self._turn += count
        return [each[np.arange(self._turn - count, self._turn) % len(each)] for each in self.probes]

    def someone(self) -> str:
        """Who the next probe is."""
        return self.known[self._turn % len(self.known)]

    def path(self) -> Path:
        return self.undo.enter_context(Stage(self.stage.settings)).folder() / "file"

    def embeddings(self, count: int) -> Any:
        return self.work.people.draw(count, np.random.default_rng([self.stage.settings.seed, next(_names)]))

    def name(self) -> str:
        """An id for a subject who is deleted after the measurement."""
        if not self._added:
            self.undo.callback(self._added.clear)
            self.undo.callback(lambda: self.admin.delete(*self._added, missing_ok=True))
        self._added.append(new_name())
        return self._added[-1]

    def fresh(self, count: int = 1) -> tuple[Any, list[Templates]]:
        """Arguments for `enrol`."""
        bits = self.work.protector.protect(self.embeddings(count)).bits
        names = self.name() if count == 1 else [self.name() for _ in range(count)]
        return names, [Templates(bits, each.format) for each in self.probes]

    def spare(self) -> tuple[str, int]:
        """A subject and their enrolment, which a call may change or delete."""
        subject, templates = self.fresh()
        return subject, self.admin.enrol(subject, templates)[0]

    def suspended(self) -> str:
        self.admin.suspend(subject := self.spare()[0])
        return subject

    def gallery_name(self, *, made: bool) -> str:
        name = new_name()
        if made:
            self.admin_db.create_gallery(name, self.work.format)
        self.undo.callback(
            lambda: self.admin_db.drop_gallery(name) if name in self.admin_db.galleries() else None
        )
        return name

    def token_name(self, *, made: bool) -> str:
        name, db = new_name(), self.admin_db
        if made:
            db.create_token(name, "identify")
        self.undo.callback(
            lambda: db.revoke_token(name) if name in [each.name for each in db.tokens()] else None
        )
        return name

    def keeping_threshold(self, thunk: Any) -> Any:
        self.undo.callback(self.admin.configure, threshold=self.admin.info().threshold)
        return thunk

    def after_a_delete(self, thunk: Any) -> Any:
        """Of a subject in the largest block, so that there is something to erase."""
        self.admin.delete(next(each for each in self.admin.subjects(limit=100) if each not in self.known))
        return thunk
