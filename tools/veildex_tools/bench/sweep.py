"""The sweep: every call and command, each way, on a small gallery and a large one, beside its floor."""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

import veildex
from veildex_tools.bench import cases, commands, shapes, workload
from veildex_tools.bench.cases import Case
from veildex_tools.bench.report import Row, note
from veildex_tools.bench.scene import Floors, Scene, Thunk
from veildex_tools.bench.stage import BenchSettings, Stage
from veildex_tools.bench.timing import Timed, heap_readings, median_ms, race

_SMALL = 100
_USUAL = "usual"
_ON_SERVER = [*cases.FIRST, *cases.CALLS, *cases.LIFE]
_WAYS = {
    "embedded": [*cases.FIRST, *cases.CALLS, *cases.IN_PROCESS, *cases.LIFE],
    "gRPC": _ON_SERVER,
    "asyncio": _ON_SERVER,
    "command": commands.ALONE,
    "command with --server": commands.REMOTE,
    "command with --data": commands.EMBEDDED,
}


async def _awaited(thunk: Thunk) -> Timed:
    began = perf_counter()
    value = await thunk()
    return Timed(perf_counter() - began, value)


def _command(words: Sequence[object], **variables: str) -> Timed:
    """Its value is the command's peak heap."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("VEILDEX_")}
    with tempfile.TemporaryFile("w+") as errors:
        streams: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": errors}
        began, command = perf_counter(), [sys.executable, "-P", "-m", "veildex", *map(str, words)]
        with (
            subprocess.Popen(command, env=environment | variables, **streams) as process,
            heap_readings(process.pid) as readings,
        ):
            process.wait()
            seconds = perf_counter() - began
        if process.returncode:
            errors.seek(0)
            raise veildex.VeildexError(errors.read().strip())
    return Timed(seconds, max(readings))


class Sweep:
    """Of one gallery, which is built only if a row needs it."""

    def __init__(self, stage: Stage, shape_name: str, shape: shapes.Shape) -> None:
        self.stage, self.settings, self.shape_name, self.shape = stage, stage.settings, shape_name, shape

    def wanted(self, way: str, listed: Sequence[Case]) -> list[Case]:
        suffix = f"; {way}; {self.shape_name}; {self.settings.size}"
        return [case for case in listed if re.search(self.settings.only, case.name + suffix)]

    def rows(self, ways: dict[str, list[Case]]) -> Iterator[Row]:
        ways = {way: own for way, listed in ways.items() if (own := self.wanted(way, listed))}
        if not ways:
            return
        self.work, self.folder = self.settings.workload(), self.stage.folder()
        self.floors = Floors(self.stage, self.work, self.folder)
        with veildex.open(self.folder, self.settings.threads) as db:
            threshold = self.work.protector.threshold(cosine_similarity=0.65)
            gallery = db.create_gallery("bench", self.work.format, threshold=threshold)
            self.probes, self.known = self.shape.fill(db, gallery, self.work)
            if self.shape.compacted:
                db.compact()
            if self.shape_name != _USUAL:  # Closing the folder would tidy the shape away.
                yield from self.measure_all(self.embedded(self.stage, db), "embedded", ways["embedded"])
                return
        for way, listed in ways.items():
            with Stage(self.settings) as stage:
                yield from self.measure_all(self.scene(stage, way), way, listed)

    def typical_ms(self, task: Any) -> float:
        return median_ms(race([task], self.settings.seconds / 3, 1)[0])

    def embedded(self, stage: Stage, db: veildex.Client) -> Scene:
        gallery = db.gallery("bench")
        empty = "empty call", self.typical_ms(lambda turn: db.tokens())  # the least that the service does
        return Scene(stage, self.work, self.floors, db, db, gallery, self.probes, self.known, empty=empty)

    def scene(self, stage: Stage, way: str) -> Scene:
        if way == "embedded":
            return self.embedded(stage, stage.open(self.folder))
        server, db = stage.serve(self.folder)
        check = health_pb2_grpc.HealthStub(stage.enter_context(grpc.insecure_channel(server.address))).Check
        empty = "empty RPC", self.typical_ms(lambda turn: check(health_pb2.HealthCheckRequest()))
        scene = replace(self.embedded(stage, db), empty=empty, pid=server.process.pid)
        if way == "asyncio":

            async def connect() -> veildex.aio.Client:
                return veildex.aio.connect(server.address, server.token)

            loop = stage.enter_context(closing(asyncio.new_event_loop()))
            scene.clock = lambda thunk: loop.run_until_complete(_awaited(thunk))
            scene.db = scene.clock(connect).value
            stage.callback(scene.clock, scene.db.close)
            scene.gallery = scene.clock(partial(scene.db.gallery, "bench")).value
        elif way.startswith("command"):
            scene.empty = "Python start", self.floors.ms("Python start")
            scene.clock = _command
            if way.endswith("--server"):
                scene.clock = partial(_command, VEILDEX_SERVER=server.address, VEILDEX_TOKEN=server.token)
            elif way.endswith("--data"):
                scene.clock = partial(self.on_a_copy, scene)
        return scene

    def on_a_copy(self, scene: Scene, words: Sequence[object]) -> Timed:
        """The server holds the folder itself."""
        scene.admin_db.backup(backup := scene.path())
        veildex.restore(backup, data := scene.path())
        return _command(words, VEILDEX_DATA=str(data))

    def measure_all(self, scene: Scene, way: str, listed: list[Case]) -> Iterator[Row]:
        yield from (self.measure(scene, way, case) for case in listed if case not in cases.LIFE)
        if any(case in cases.LIFE for case in listed):
            scene.gallery = scene.clock(partial(scene.db.create_gallery, "life", self.work.format)).value
            rows = [self.measure(scene, way, case) for case in cases.LIFE]
            yield from (row for row, case in zip(rows, cases.LIFE, strict=True) if case in listed)

    def measure(self, scene: Scene, way: str, case: Case) -> Row:
        is_command = way.startswith("command")
        row: Row = {"table": "Commands" if is_command else "Calls", "name": case.name, "way": way}
        row |= {"shape": self.shape_name, "size": self.settings.size}
        floors = case.floor.split(" + ")
        floor_ms = scene.empty[1] + case.times(self.settings.size) * sum(map(self.floors.ms, floors))
        with scene.undo:
            try:
                made = case.make(scene)
                with heap_readings(scene.pid) as readings:
                    first = scene.clock(made)
                ms = 1000 * first.seconds
                if not case.once:
                    ms = self.typical_ms(lambda turn: scene.clock(case.make(scene)))
            except veildex.VeildexError as error:  # One refusal should not cost the other rows.
                return row | {"table": "Failed", "error": str(error)}
        return row | {
            "gap": ms / floor_ms,
            "ms": ms,
            "first_ms": None if case.once else 1000 * first.seconds,
            "floor_ms": floor_ms,
            "floor": " + ".join(filter(None, [scene.empty[0], *floors])),
            "heap_growth_mb": None if is_command else max(readings) - readings[0],
            "peak_heap_mb": first.value if is_command else None,
        }


def _galleries(settings: BenchSettings) -> Iterator[tuple[BenchSettings, str, shapes.Shape]]:
    for name, shape in {_USUAL: shapes.Shape(shapes.plain), **shapes.SHAPES}.items():
        own = settings
        if shape.bits:
            own = replace(own, people=workload.synthetic(own.seed, 128), scheme="biohash", bits=shape.bits)
        largest = min(settings.size, shape.size_max)
        for size in sorted({_SMALL if shape.also_small else largest, largest}):
            yield replace(own, size=size), name, shape


def run(stage: Stage) -> Iterator[Row]:
    yield note("scan", "FAISS flat's ten nearest, or without FAISS a copy of the templates; scans are 100")
    settings = replace(stage.settings, cache=stage.settings.cache or stage.folder())
    for own, name, shape in _galleries(settings):
        with Stage(own) as inner:
            yield from Sweep(inner, name, shape).rows(_WAYS if name == _USUAL else {"embedded": cases.CORE})
