"""Milvus Lite's exact binary index. Its client clashes with our protobuf, so another Python drives it."""

import json
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from veildex_tools.bench.methods import Found, K, Method
from veildex_tools.bench.peers import MissingPeerError, Peer
from veildex_tools.bench.stage import Stage, disk_bytes
from veildex_tools.bench.timing import Timed
from veildex_tools.bench.workload import Workload


def load(name: str, stage: Stage, work: Workload) -> list[Peer]:
    if not (python := stage.settings.milvus_python):
        raise MissingPeerError("give --milvus-python, of a venv with milvus-lite 2.5 and pymilvus 2.5")
    folder = stage.folder()
    np.save(folder / "rows.npy", work.templates.bits)
    command: Any = [python.absolute(), "-I", "-W", "ignore", Path(__file__).with_name("milvus_driver.py")]
    driver: Any = stage.enter_context(
        subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    )
    if not (ready := driver.stdout.readline()):
        raise MissingPeerError(f"{python} could not start Milvus Lite")
    (folder / "rows.npy").unlink()

    def ask(parameters: dict[str, int], probe: str) -> Timed:
        print(json.dumps([probe, K, parameters]), file=driver.stdin, flush=True)
        return Timed(*json.loads(driver.stdout.readline()))

    def calls(threshold: int | None, batch: int, threads: int) -> list[Method]:
        if batch > 1 or threshold is None:
            return []

        def read(hits: list[tuple[int, float]]) -> list[Found]:
            return [Found(work.subjects([row for row, distance in hits if distance <= threshold]))]

        ways = {"top k": {}, "radius": {"radius": threshold + 1}}
        return [
            Method("Milvus Lite", way, partial(ask, options), read, lambda probe: probe.bits.tobytes().hex())
            for way, options in ways.items()
        ]

    version, seconds = json.loads(ready)
    return [Peer("Milvus Lite", f"{version}, free to use every core", seconds, disk_bytes(folder), calls)]
