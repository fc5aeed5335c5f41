"""Time tasks in short interleaved blocks, so that a machine's drift falls on all of them alike."""

import gc
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Task = Callable[[int], object]  # takes its turn's number, from 0, by which to rotate its inputs
Samples = NDArray[np.float64]  # seconds for each turn; NaN for one that only warmed up
_BLOCK_S = 0.05
_P99_SAMPLES_MIN = 100


class Timed(NamedTuple):
    """What a task returns if only a part of it counts, or if another process held the clock."""

    seconds: float
    value: Any = None


def timed(call: Callable[..., object], *arguments: Any, **options: Any) -> Timed:
    began = perf_counter()
    value = call(*arguments, **options)
    seconds = perf_counter() - began
    return value if isinstance(value, Timed) else Timed(seconds, value)


def race(tasks: Sequence[Task], seconds: float, rounds_min: int = 4) -> list[Samples]:
    """Give each task about `seconds`, and at least `rounds_min` turns that count.

    The first turn of a block refills the caches that the other tasks emptied, and is discarded unless it
    is too long for that to matter.
    """
    rounds = max(rounds_min, round(seconds / _BLOCK_S))
    samples: list[list[float]] = [[] for _ in tasks]
    spent = [0.0] * len(tasks)
    gc.freeze()  # Or a collection that walks the benchmark's own data would count against a task.
    for lap in range(rounds):
        for place, (task, own) in enumerate(zip(tasks, samples, strict=True)):
            if lap >= rounds_min and spent[place] > seconds * (lap + 1) / rounds:
                continue  # A slow task is ahead of its share.
            began, turns = perf_counter(), 0
            if (first := timed(task, len(own)).seconds) > _BLOCK_S or perf_counter() - began > 4 * _BLOCK_S:
                own.append(first)
            else:
                own.append(math.nan)
                while turns < 2 or perf_counter() - began < seconds / rounds:
                    own.append(timed(task, len(own)).seconds)
                    turns += 1
            spent[place] += perf_counter() - began
    gc.unfreeze()
    return [np.array(own) for own in samples]


def median_ms(samples: Samples) -> float:
    return 1000 * float(np.nanmedian(samples))


def p99_ms(samples: Samples) -> float | None:
    """None where the samples are too few to show it."""
    enough = np.isfinite(samples).sum() >= _P99_SAMPLES_MIN
    return 1000 * float(np.nanquantile(samples, 0.99)) if enough else None


def heap_mb(pid: int) -> float | None:
    """A process's own memory, without the files that it maps. None if it has ended, or off Linux."""
    try:
        return int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) * 1024 / 1e6
    except (OSError, IndexError):
        return None


@contextmanager
def heap_readings(pid: int) -> Iterator[list[float]]:
    """Yields a list that gains a reading of `heap_mb` every 10 ms."""
    readings, done = [heap_mb(pid) or 0.0], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            readings.append(heap_mb(pid) or 0.0)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield readings
    finally:
        done.set()
        watcher.join()
