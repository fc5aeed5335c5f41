"""What the reliability tests share: their size, small segments, failpoints and processes that start fast."""

import errno
import multiprocessing
import os
import re
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest

import veildex_server
from veildex_server.engine import compaction, maintenance, staging
from veildex_server.storage import blocks, disk, manifest, store, tails

SCALE = float(os.environ.get("VEILDEX_TORTURE", 0))  # 1 is the long form, and 0 the quick one
SEED = int(os.environ.get("VEILDEX_SEED", 0))
FAILPOINTS = {
    name
    for source in Path(veildex_server.__file__).parent.rglob("*.py")
    for name in re.findall(r'failpoint\("(.+?)"\)', source.read_text())
}

# Children are forked from a process that has imported the kernels, and started neither gRPC nor a thread.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    ["pytest", "veildex_tools.cli", "veildex_server.app", "veildex_server.embedded"]
)


def amount(quick, long):
    return max(quick, round(long * SCALE))


def report(part, **figures):
    print(f"\n{part} (seed {SEED}):", ", ".join(f"{n.replace('_', ' ')} {v}" for n, v in figures.items()))


def shrink(patch=setattr, *, background=False):
    """Make a few dozen rows go through tails, blocks, maps, merges and trees."""
    patch(tails, "_ROWS_MAX", 8)
    patch(blocks, "_ROWS_MAX", 256)
    patch(blocks, "TREE_ROWS_MIN", 16)
    patch(blocks, "_MAPPED_BYTES_MIN", 6000)
    patch(compaction, "_SMALL_ROWS", 16)
    patch(compaction, "_BLOCK_ROWS_MIN", 4)
    patch(manifest, "_DEAD_PAGE_BYTES", 4)
    patch(staging, "_MEMORY_BYTES_MAX", 256)
    patch(store, "_RESERVE_BYTES", 4096)
    if not background:
        stop_background(patch)


def stop_background(patch=setattr):
    """Compaction and erasure then happen only when asked for, so that a seed replays."""
    patch(maintenance.Maintenance, "_run", lambda self: None)


def io_error():
    raise OSError(errno.EIO, os.strerror(errno.EIO))


def no_room():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@contextmanager
def failing_at(name, fault=io_error):
    """Every time that the failpoint is reached, which must be at least once."""
    reached = Counter()

    def failpoint(here):
        reached[here] += 1
        if here == name:
            fault()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk, "failpoint", failpoint)
        yield
    assert reached[name]


def state_of(db):
    return db._transport.engine._store.state


def segment_files(folder):
    return sorted([*folder.glob("*.block"), *folder.glob("*.tail")])


def assert_no_garbage(db, folder):
    named = {each.file_name for g in state_of(db).galleries.values() for _, each in g.segments()}
    assert {path.name for path in segment_files(folder)} == named
    assert not (folder / "catalog.fresh").exists()


def flip(path, byte, bit=0):
    """In place, as a disk would, so that a map sees it."""
    with path.open("r+b") as file:
        old = os.pread(file.fileno(), 1, byte)[0]
        os.pwrite(file.fileno(), bytes([old ^ 1 << bit]), byte)
