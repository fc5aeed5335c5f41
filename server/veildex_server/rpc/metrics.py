"""The server's Prometheus metrics. No label or value comes from a subject, a template or a key."""

import asyncio
import math
import platform
import shutil
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator, Sequence
from importlib.metadata import version
from itertools import product
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Info, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from veildex import errors
from veildex_server.engine.engine import Engine
from veildex_server.engine.values import Answers, Query

_SECONDS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)
_SHARES = (1e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 1)
_JOB_SECONDS = (0.01, 0.1, 1, 10, 60, 600)
_REFUSALS: dict[type[Exception], str] = {
    errors.AuthenticationError: "unauthenticated",
    errors.PermissionDeniedError: "forbidden",
    errors.RateLimitError: "rate_limit",
    errors.OverloadedError: "overload",
}


_GALLERY_GAUGES = {
    "subjects": "Subjects enrolled.",
    "templates": "Live templates.",
    "disk_bytes": "Size of the gallery's blocks and tails.",
    "damaged": "1 if the gallery is refused for damage.",
    "in_renewal": "1 while two formats are live.",
    "renewal_pending_templates": "Templates of the old format that are still live.",
    "threshold": "The newest format's threshold at the present size; NaN if it has none.",
    "calibration_due": "1 if the gallery has doubled, or been renewed, since it was calibrated.",
}


class _Stored(Collector):
    """Gauges read from the current snapshot at each scrape."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        figures = self._engine.figures()
        for name, meaning in _GALLERY_GAUGES.items():
            family = GaugeMetricFamily(f"veildex_gallery_{name}", meaning, labels=["gallery"])
            for gallery in figures.galleries:
                value = getattr(gallery, name)
                family.add_metric([gallery.name], math.nan if value is None else value)
            yield family
        age = 0 if figures.unerased_since is None else time.time() - figures.unerased_since
        room = shutil.disk_usage(self._engine.folder)
        for name, meaning, value in (
            ("erasure_age_seconds", "Age of the oldest deletion still on the disk.", age),
            ("disk_free_bytes", "Room left for the data folder.", room.free),
            ("disk_size_bytes", "Size of the data folder's disk.", room.total),
            ("write_queue_depth", "Writes waiting for the writer.", figures.writes_waiting),
            ("writes_stopped", "1 if a failure of the disk has stopped all writes.", figures.writes_stopped),
        ):
            yield GaugeMetricFamily(f"veildex_{name}", meaning, value)


class _Watched(Collector):
    def __init__(self, before_scrape: Callable[[], None]) -> None:
        self._before_scrape = before_scrape
        self.readings: list[tuple[str, str, Callable[[], float]]] = []

    def collect(self) -> Iterator[Metric]:
        self._before_scrape()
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
        self._engine, self._watched = engine, _Watched(self.catch_up)
        self._uncounted: deque[tuple[Any, ...]] = deque()  # each a function, and its arguments
        self._counting = threading.Lock()
        ProcessCollector(registry=registry)
        registry.register(_Stored(engine))
        registry.register(self._watched)  # before the series that it brings up to date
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
        engine.observe(self.observe_commit, self.observe_job)
        # `rate` misses the first event of a series that did not start at zero.
        for reason in (*_REFUSALS.values(), "stalled"):
            self._refusals[reason,]
        for labels in product(("compaction", "erasure"), ("failed", "ok")):
            self._jobs[labels]

    def watch(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        """Add a value that is read at each scrape."""
        self._watched.readings.append((f"veildex_{name}", meaning, read))

    def forget_dropped(self) -> None:
        self.catch_up()
        names = set(self._engine.gallery_names())
        for series in (self._penetration, self._comparisons, self._decisions):
            series.keep_galleries(names)

    def observe_call(self, method: str, code: str, seconds: float) -> None:
        """On the event loop. Counting waits until the answer is on its way, or until a scrape."""
        self._uncounted.append((self._requests[method, code].observe, seconds))
        asyncio.get_running_loop().call_soon(self.catch_up)

    def catch_up(self) -> None:
        with self._counting:
            while self._uncounted:
                count, *values = self._uncounted.popleft()
                count(*values)

    def observe_error(self, error: Exception) -> None:
        if reason := _REFUSALS.get(type(error)):
            self.observe_refusal(reason)

    def observe_refusal(self, reason: str) -> None:
        self._refusals[reason,].inc()

    def observe_job(self, kind: str, seconds: float, succeeded: bool) -> None:
        self._jobs[kind, "ok" if succeeded else "failed"].observe(seconds)

    def observe_answers(self, query: Query, batch: Answers) -> None:
        """They are counted with their call."""
        self._uncounted.append((self._count_answers, query, batch))

    def _count_answers(self, query: Query, batch: Answers) -> None:
        templates = batch.gallery_templates or 1
        compared, outcomes = defaultdict[str, int](int), defaultdict[str, int](int)
        for answer in batch.answers:
            self._penetration[query.gallery, answer.strategy].observe(answer.compared / templates)
            compared[answer.strategy] += answer.compared
            outcomes["ambiguous" if len(answer.hits) > 1 else "match" if answer.hits else "no_match"] += 1
        for strategy, count in compared.items():
            self._comparisons[query.gallery, strategy].inc(count)
        for outcome, count in outcomes.items() if query.decides else ():
            self._decisions[query.gallery, "identify", outcome].inc(count)

    def observe_decision(self, gallery: str, kind: str, outcome: str) -> None:
        self._decisions[gallery, kind, outcome].inc()
