"""The server's Prometheus metrics. No label or value comes from a subject, a template or a key."""

import platform
import shutil
import time
from collections.abc import Callable, Container, Iterator, Sequence
from importlib.metadata import version
from itertools import product
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Info, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from veildex import errors
from veildex_server.engine.engine import Engine
from veildex_server.index.searcher import Answer
from veildex_server.storage.state import Gallery

_SECONDS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)
_SHARES = (1e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 1)
_JOB_SECONDS = (0.01, 0.1, 1, 10, 60, 600)
_REFUSALS: dict[type[Exception], str] = {
    errors.AuthenticationError: "unauthenticated",
    errors.PermissionDeniedError: "forbidden",
    errors.RateLimitError: "rate_limit",
    errors.OverloadedError: "overload",
}


class _Stored(Collector):
    """Gauges read from the current snapshot at each scrape."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        state = self._engine.store.state
        for name, meaning, read in (
            ("subjects", "Subjects enrolled.", lambda each: each.subjects),
            ("templates", "Live templates.", lambda each: each.templates),
            ("disk_bytes", "Size of the gallery's blocks and tails.", lambda each: each.disk_bytes),
            ("damaged", "1 if the gallery is refused for damage.", lambda each: bool(each.damage)),
            ("in_renewal", "1 while two formats are live.", lambda each: each.in_renewal),
            (
                "renewal_pending_templates",
                "Templates of the old format that are still live.",
                lambda each: each.in_renewal and each.collections[0].live_count,
            ),
            (
                "threshold",
                "The newest format's threshold at the present size; NaN if it has none.",
                lambda each: next((t for t in each.thresholds[-1:] if t is not None), float("nan")),
            ),
        ):
            family = GaugeMetricFamily(f"veildex_gallery_{name}", meaning, labels=["gallery"])
            for gallery in state.galleries.values():
                family.add_metric([gallery.name], read(gallery))
            yield family
        age = 0 if state.unerased_since is None else time.time() - state.unerased_since
        yield GaugeMetricFamily(
            "veildex_erasure_age_seconds", "Age of the oldest deletion still on the disk.", age
        )
        room = shutil.disk_usage(self._engine.store.folder)
        yield GaugeMetricFamily("veildex_disk_free_bytes", "Room left for the data folder.", room.free)
        yield GaugeMetricFamily("veildex_disk_size_bytes", "Size of the data folder's disk.", room.total)


class _Watched(Collector):
    def __init__(self) -> None:
        self.readings: list[tuple[str, str, Callable[[], float]]] = []

    def collect(self) -> Iterator[Metric]:
        for name, meaning, read in self.readings:
            yield (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
                name, meaning, read()
            )


class _Series(dict[tuple[str, ...], Any]):
    """A metric's series by their labels. A look-up here is several times quicker than `labels`."""

    def __init__(self, metric: Counter | Histogram) -> None:
        self._metric = metric

    def __missing__(self, labels: tuple[str, ...]) -> Any:
        return self.setdefault(labels, self._metric.labels(*labels))

    def keep_galleries(self, names: Container[str]) -> None:
        for labels in list(self):
            if labels[0] not in names:
                self._metric.remove(*labels)
                del self[labels]


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        self._store, self._watched = engine.store, _Watched()
        ProcessCollector(registry=registry)
        registry.register(_Stored(engine))
        registry.register(self._watched)
        Info("veildex_build", "What is running.", registry=registry).info(
            {"version": version("veildex"), "python": platform.python_version()}
        )

        def counter(name: str, meaning: str, *labels: str) -> _Series:
            return _Series(Counter(f"veildex_{name}", meaning, labels, registry=registry))

        def histogram(name: str, meaning: str, buckets: Sequence[float], *labels: str) -> Histogram:
            return Histogram(f"veildex_{name}", meaning, labels, buckets=buckets, registry=registry)

        meaning = "Time to answer a call, or one message of a search stream."
        self._requests = _Series(histogram("request_duration_seconds", meaning, _SECONDS, "method", "code"))
        meaning = "Share of the gallery compared in full with one probe."
        self._penetration = _Series(
            histogram("search_penetration_ratio", meaning, _SHARES, "gallery", "strategy")
        )
        meaning = "Time of a compaction or an erasure."
        self._jobs = _Series(histogram("job_duration_seconds", meaning, _JOB_SECONDS, "kind", "outcome"))
        meaning = "Time to write and sync one group of writes."
        self.observe_commit = histogram("commit_duration_seconds", meaning, _SECONDS).observe
        self._comparisons = counter("comparisons", "Templates compared in full.", "gallery", "strategy")
        self._decisions = counter("decisions", "Decisions made.", "gallery", "kind", "outcome")
        self._refusals = counter("refused_calls", "Calls refused or cut off.", "reason")
        self.watch("write_queue_depth", "Writes waiting for the writer.", lambda: engine.writer.waiting)
        # `rate` misses the first event of a series that did not start at zero.
        for reason in (*_REFUSALS.values(), "stalled"):
            self._refusals[reason,]
        for labels in product(("compaction", "erasure"), ("failed", "ok")):
            self._jobs[labels]

    def watch(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        """Add a value that is read at each scrape."""
        self._watched.readings.append((f"veildex_{name}", meaning, read))

    def forget_dropped(self) -> None:
        for series in (self._penetration, self._comparisons, self._decisions):
            series.keep_galleries(self._store.state.galleries)

    def observe_call(self, method: str, code: str, seconds: float) -> None:
        self._requests[method, code].observe(seconds)

    def observe_error(self, error: Exception) -> None:
        if reason := _REFUSALS.get(type(error)):
            self.observe_refusal(reason)

    def observe_refusal(self, reason: str) -> None:
        self._refusals[reason,].inc()

    def observe_job(self, kind: str, seconds: float, succeeded: bool) -> None:
        self._jobs[kind, "ok" if succeeded else "failed"].observe(seconds)

    def observe_answers(self, gallery: Gallery, answers: Sequence[Answer], decided: bool) -> None:
        labels = gallery.name, answers[0].strategy
        observe, templates = self._penetration[labels].observe, gallery.templates or 1
        compared, outcomes = 0, dict[str, int]()
        for answer in answers:
            observe(answer.compared / templates)
            compared += answer.compared
            if decided:
                outcome = "ambiguous" if len(answer.hits) > 1 else "match" if answer.hits else "no_match"
                outcomes[outcome] = outcomes.get(outcome, 0) + 1
        self._comparisons[labels].inc(compared)
        for outcome, count in outcomes.items():
            self._decisions[gallery.name, "identify", outcome].inc(count)

    def observe_decision(self, gallery: Gallery, kind: str, outcome: str) -> None:
        self._decisions[gallery.name, kind, outcome].inc()
