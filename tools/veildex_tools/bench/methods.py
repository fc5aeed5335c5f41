"""One way to answer probes, ours or a peer's: how many mates it finds, and how fast."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from veildex import Templates
from veildex_tools.bench.report import Row
from veildex_tools.bench.timing import Samples, Task, median_ms, p99_ms, race, timed
from veildex_tools.bench.workload import Workload

K = 10
KEPT_MIN = 0.99
_ROTATION_PROBES_MAX = 1024  # of each kind
_SCORED_PROBES_MIN = 16


class Found(NamedTuple):
    subjects: Collection[str]
    penetration: float | None = None
    bits_read: float | None = None
    strategy: str | None = None


@dataclass(eq=False)
class Method:
    name: str
    setting: str
    ask: Callable[[Any], Any]  # the part that is timed
    read: Callable[[Any], list[Found]]  # from what `ask` returned
    prepare: Callable[[Templates], Any] = lambda probes: probes  # into what `ask` takes
    batch: int = 1
    score: Row = field(default_factory=dict)

    def answers(self, probes: Templates) -> list[Found]:
        return self.read(timed(self.ask, self.prepare(probes)).value)

    def task(self, work: Workload) -> Task:
        """Mated probes on even turns and strangers on odd ones, each batch unlike the last."""

        def batches(probes: Templates) -> list[Any]:
            firsts = range(0, max(min(len(probes), _ROTATION_PROBES_MAX), self.batch), self.batch)
            return [self.prepare(probes[np.arange(at, at + self.batch) % len(probes)]) for at in firsts]

        kinds, ask = (cycle(batches(work.mated)), cycle(batches(work.strangers))), self.ask
        return lambda turn: ask(next(kinds[turn % 2]))


def mates_found(work: Workload, answers: Sequence[Found], first: int = 0) -> NDArray[np.bool_]:
    mates = work.subjects(work.mate_rows[first : first + len(answers)])
    return np.array([mate in found.subjects for mate, found in zip(mates, answers, strict=True)])


def _mean(values: list[float | None]) -> float | None:
    return None if None in values else float(np.mean(np.array(values)))


def score(
    method: Method, work: Workload, exact: NDArray[np.bool_], seconds: float, *, thorough: bool = False
) -> bool:
    """Fill in `method.score` from as many mates as `seconds` allow. `exact` marks those that can be found.

    If `thorough`, go on for as long as the method may yet keep 99% of them. Returns whether it is shown to.
    """
    began, answers, found = perf_counter(), list[Found](), np.zeros(len(exact), np.bool_)
    hopeful = True
    for first in range(0, len(exact), method.batch):
        answers += method.answers(work.mated[first : first + method.batch])
        count = len(answers)
        found[first:count] = mates_found(work, answers[first:], first)
        hopeful = bool(exact.sum() - (exact & ~found)[:count].sum() >= KEPT_MIN * exact.sum())
        if count >= _SCORED_PROBES_MIN and perf_counter() - began > seconds and not (thorough and hopeful):
            break
    strangers = list[Found]()
    if answers[0].penetration is not None:
        for first in range(0, min(_SCORED_PROBES_MIN, len(work.strangers)), method.batch):
            strangers += method.answers(work.strangers[first : first + method.batch])
    findable = max(exact[:count].sum(), 1)
    method.score = {
        "strategy": answers[0].strategy,
        "mates_tried": count,
        "mates_found": float(found.sum() / findable * exact.mean()),  # scaled up, if not all were tried
        "kept": float((exact & found).sum() / findable),
        "penetration": _mean([each.penetration for each in answers]),
        "strangers_penetration": _mean([each.penetration for each in strangers] or [None]),
        "bits_read": _mean([each.bits_read for each in answers]),
    }
    return hopeful and count == len(exact)


def _speed(samples: Samples) -> Row:
    """Of one probe. The two kinds count equally, however far apart their times lie."""
    mated, strangers = samples[0::2], samples[1::2]
    return {
        "median_ms": (median_ms(mated) + median_ms(strangers)) / 2,
        "mated_ms": median_ms(mated),
        "mated_p99_ms": p99_ms(mated),
        "strangers_ms": median_ms(strangers),
        "strangers_p99_ms": p99_ms(strangers),
        "per_second": 1 / float(np.nanmean(samples)),
    }


def compare(methods: Sequence[Method], work: Workload, seconds: float) -> dict[Method, Row]:
    """Race the methods against each other. A batch's time is divided among its probes."""
    samples = race([method.task(work) for method in methods], seconds)
    return {
        method: {"name": method.name, "setting": method.setting, **method.score, **_speed(own / method.batch)}
        for method, own in zip(methods, samples, strict=True)
    }


def quickest(methods: Sequence[Method], work: Workload, seconds: float) -> Method:
    if len(methods) == 1:
        return methods[0]
    rows = compare(methods, work, seconds)
    return min(methods, key=lambda method: rows[method]["median_ms"])
