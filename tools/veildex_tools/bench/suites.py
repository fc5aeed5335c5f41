"""Run the chosen suites at each size, and write down the results."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from threadpoolctl import threadpool_limits

from veildex_tools.bench import cluster, exact, gateway, headline, report, search, sweep, targets, write
from veildex_tools.bench.report import Row, note
from veildex_tools.bench.stage import BenchSettings, Stage

_OVERLOAD_SHARE = 20  # times the seconds of one measurement
_DEDUPE_SIZE_MAX = 200_000  # Its work grows with the square.


def _overload(stage: Stage) -> Iterator[Row]:
    from veildex_tools.bench import overload

    return overload.run(_OVERLOAD_SHARE * stage.settings.seconds, stage.settings.size)


def _dedupe(stage: Stage) -> list[Row]:
    from veildex_tools.bench import dedupe

    return [{"table": "Duplicates", **row} for row in dedupe.run(min(stage.settings.size, _DEDUPE_SIZE_MAX))]


SUITES: dict[str, Callable[[Stage], Iterable[Row]]] = {
    "headline": headline.run,
    "exact": exact.run,
    "search": search.run,
    "write": write.run,
    "sweep": sweep.run,
    "overload": _overload,
    "dedupe": _dedupe,
    "cluster": cluster.run,
    "gateway": gateway.run,
}


def run(settings: BenchSettings, suites: Sequence[str], sizes: Sequence[int]) -> Iterator[Row]:
    yield from report.machine()
    yield note("data", settings.people.origin)
    bits = settings.workload().format.bits
    yield note(
        "settings", f"{settings.scheme}, {bits} bits, threads {settings.threads}, seed {settings.seed}"
    )
    rows = []
    for suite in suites:
        for size in sizes:
            with threadpool_limits(1, "blas"), Stage(replace(settings, size=size)) as stage:
                for row in SUITES[suite](stage):
                    rows.append(row)
                    yield row
    yield from targets.judge(rows, sizes, settings.scheme, bits)
