"""What every suite stands on: the settings, a scratch folder, and the things that it must close."""

import os
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import veildex
from veildex_tools.bench.workload import People, Workload
from veildex_tools.cli.local_server import LocalServer, local_server


@dataclass(frozen=True)
class BenchSettings:
    people: People
    size: int
    scheme: str = "biohash"
    bits: int = 2048
    threads: int = 1
    seconds: float = 0.3  # for one measurement; those that decide a target take a multiple
    seed: int = 0
    tree: bool = False
    peers: tuple[str, ...] = ("faiss-flat",)
    only: str = ""  # a regular expression, which selects rows of the sweep
    cache: Path | None = None
    postgres_bin: Path | None = None
    milvus_python: Path | None = None

    def workload(self) -> Workload:
        return Workload(self.people, self.size, self.scheme, self.bits, self.seed, self.cache)


class Stage(ExitStack):
    def __init__(self, settings: BenchSettings) -> None:
        super().__init__()
        self.settings = settings

    def folder(self) -> Path:
        return Path(self.enter_context(tempfile.TemporaryDirectory(prefix="veildex-bench-")))

    def open(self, folder: Path, threads: int | None = None) -> veildex.Client:
        return self.enter_context(veildex.open(folder, threads or self.settings.threads))

    def serve(self, folder: Path) -> tuple[LocalServer, veildex.Client]:
        server = self.enter_context(local_server(folder, "--threads", str(self.settings.threads)))
        return server, self.enter_context(veildex.connect(server.address, server.token))

    def copy(self, folder: Path) -> Path:
        """`cp` and a sync."""
        copy = self.folder()
        subprocess.run(["cp", "-R", f"{folder}/.", copy], check=True)
        for path in [*copy.rglob("*"), copy]:
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
        return copy


def disk_bytes(folder: Path) -> int:
    return sum(512 * path.stat().st_blocks for path in folder.rglob("*"))
