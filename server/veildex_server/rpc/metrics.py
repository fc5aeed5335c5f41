"""The server's Prometheus metrics. No label or value comes from a subject, a template or a key."""

import time
from collections import Counter as Tally
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from veildex_server.engine.engine import Engine
from veildex_server.index.searcher import Answer
from veildex_server.storage.state import Gallery

_SECONDS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)
_SHARES = (1e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 1)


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


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Stored(engine))
        self.requests = Histogram(
            "veildex_request_duration_seconds",
            "Time to answer a call.",
            ["method", "code"],
            buckets=_SECONDS,
            registry=registry,
        )
        by_search = ["gallery", "strategy"]
        self._penetration = Histogram(
            "veildex_search_penetration_ratio",
            "Share of the gallery compared in full with one probe.",
            by_search,
            buckets=_SHARES,
            registry=registry,
        )
        self._comparisons = Counter(
            "veildex_comparisons", "Templates compared in full.", by_search, registry=registry
        )
        self._decisions = Counter(
            "veildex_decisions", "Decisions made.", ["gallery", "kind", "outcome"], registry=registry
        )

    def observe_answers(self, gallery: Gallery, answers: Sequence[Answer], decided: bool) -> None:
        labels = gallery.name, answers[0].strategy
        observe = self._penetration.labels(*labels).observe
        for answer in answers:
            observe(answer.compared / (gallery.templates or 1))
        self._comparisons.labels(*labels).inc(sum(answer.compared for answer in answers))
        if decided:
            for matches, count in Tally(min(len(answer.hits), 2) for answer in answers).items():
                self.observe_decision(gallery, "identify", ("no_match", "match", "ambiguous")[matches], count)

    def observe_decision(self, gallery: Gallery, kind: str, outcome: str, count: int = 1) -> None:
        self._decisions.labels(gallery.name, kind, outcome).inc(count)
