"""The search suite: every strategy and transport, beside the peers, in accuracy and in speed."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import veildex
from veildex import Gallery, SearchResult, Templates
from veildex_tools.bench import peers
from veildex_tools.bench.methods import Found, K, Method, compare, mates_found, quickest, score
from veildex_tools.bench.report import Row, note
from veildex_tools.bench.stage import Stage, disk_bytes
from veildex_tools.bench.timing import timed

RECALLS = (0.75, 0.8, 0.85, 0.9, 0.95, 0.99, 0.999)
_HEADLINE_SHARE = 4  # times the seconds of a ladder's rung
_FAST_MAX = 3  # rungs that are tried for the quickest; later ones only do more work
_LADDER_SLOWDOWN_MAX = 8  # times our exact search, past which a peer's ladder ends


def one_in_ten(nearest: Sequence[int]) -> int:
    """The loosest threshold that at most a tenth of these distances are within."""
    return max(sorted(nearest)[len(nearest) // 10] - 1, 0)


def ours(
    name: str, gallery: Gallery, call: str = "identify", batch: int = 1, hints: bool = True, **options: Any
) -> Method:
    def read(answer: Any) -> list[Found]:
        results: list[SearchResult] = answer if batch > 1 else [answer]
        return [
            Found([each.subject for each in r.candidates], r.penetration, r.bits_read, r.strategy)
            for r in results
        ]

    def prepare(probes: Any) -> Any:
        return probes if hints else Templates(probes.bits, probes.format)

    setting = ", ".join(f"{key} {value}" for key, value in options.items() if key != "strategy")
    ask = partial(getattr(gallery, f"{call}_many" if batch > 1 else call), **options)
    return Method(f"veildex {name}", setting, ask, read, prepare, batch)


class Search:
    def __init__(self, stage: Stage) -> None:
        self.stage, self.settings, self.work = stage, stage.settings, stage.settings.workload()
        self.seconds, self.title = self.settings.seconds, f"{self.work.size:,} templates"
        self.batch = int(np.clip((1 << 37) // (self.work.size * self.work.format.bits), 64, 256))
        self.peers: list[peers.Peer] = []
        self.exact: dict[str, NDArray[np.bool_]] = {}  # for each call, the mates that exact search finds

    def build(self) -> Iterator[Row]:
        """Three copies of the gallery, since a folder has one owner and an owner one number of threads."""
        stage, work, folder = self.stage, self.work, self.stage.folder()
        subjects, templates = work.subjects(), work.templates
        with veildex.open(folder) as db:
            db.create_gallery("warm", work.format).enrol(subjects[:10_000], templates[:10_000])
            db.drop_gallery("warm")
            gallery = db.create_gallery("bench", work.format, tree=self.settings.tree)
            seconds = timed(gallery.enrol, subjects, templates).seconds + timed(db.compact).seconds
            nearest = [each.candidates[0].distance or 0 for each in gallery.search_many(work.strangers, k=1)]
            self.threshold = one_in_ten(nearest)
            gallery.configure(threshold=self.threshold)
            for call in "identify", "search":
                self.exact[call] = mates_found(work, ours("", gallery, call, self.batch).answers(work.mated))
        del subjects
        self.other_threads = 2 if self.settings.threads == 1 else 1
        self.remote = stage.serve(stage.copy(folder))[1].gallery("bench")
        self.stream = stage.enter_context(self.remote.stream())
        self.other = stage.open(stage.copy(folder), self.other_threads).gallery("bench")
        self.local = stage.open(folder).gallery("bench")
        hit = sum(distance <= self.threshold for distance in nearest)
        yield note(
            self.title,
            f"threshold {self.threshold}, at which {hit} of {len(nearest):,} strangers get a hit and exact "
            f"search finds {self.exact['identify'].sum():,} of {len(work.mated):,} mates; "
            f"batches of {self.batch}",
        )
        built = [("veildex" + " with the tree" * self.settings.tree, seconds, disk_bytes(folder))]
        for name in self.settings.peers:
            loaded, remark = peers.load(name, stage, work)
            self.peers += loaded
            built += [(peer.name, peer.build_s, peer.size_bytes) for peer in loaded]
            yield remark
        for name, seconds, size in built:
            values = {"name": name, "build_s": seconds, "bytes_a_template": size / work.size}
            yield {"table": f"Building on every core, {self.title}", **values}

    def scored(self, method: Method, call: str = "identify") -> Method:
        fast = method.name.startswith("veildex fast")  # That name is earned on all the mates.
        due = method.score.get("mates_tried", 0) < (len(self.work.mated) if fast else 1)
        if due and (method.name.startswith("veildex") or self.work.format.symbol_bits == 1):
            score(method, self.work, self.exact[call], self.seconds, thorough=fast)
        return method

    def references(self, threshold: int | None, batch: int, threads: int = 0) -> list[Method]:
        """Each exact peer's quickest call. With `threads`, FAISS flat's alone."""
        calls = [
            peer.calls(threshold, batch, threads or self.settings.threads)
            for peer in self.peers
            if peer.calls and (peer.name == "FAISS flat" or not threads)
        ]
        return [quickest(ways, self.work, self.seconds) for ways in calls if ways]

    def climb(self, rungs: Iterable[Method], slowest_ms: float | None = None) -> tuple[list[Method], Method]:
        """The rungs that were scored, and the quickest to keep 99% of all the mates, or else the last.

        With `slowest_ms`, the ladder ends at the first rung that keeps them, or that is slower than this.
        """
        climbed, fast = [], list[Method]()
        for rung in rungs:
            climbed.append(rung)
            if score(rung, self.work, self.exact["identify"], self.seconds, thorough=len(fast) < _FAST_MAX):
                fast.append(rung)
            if slowest_ms and (fast or compare([rung], self.work, 0)[rung]["median_ms"] > slowest_ms):
                break
        return climbed, quickest(fast[:_FAST_MAX] or climbed[-1:], self.work, self.seconds)

    def table(self, title: str, methods: list[Method], share: int = 1, call: str = "identify") -> list[Row]:
        """Race the methods, and set each against the FAISS flat that last came before it."""
        methods = [self.scored(method, call) for method in methods]
        rows, flat_ms = list(compare(methods, self.work, share * self.seconds).values()), None
        for row in rows:
            flat_ms = row["median_ms"] if row["name"].startswith("FAISS flat") else flat_ms
            row |= {"times_flat": flat_ms and flat_ms / row["median_ms"], "table": f"{title}, {self.title}"}
        return rows

    def ladder(self, name: str, gallery: Gallery, **options: Any) -> list[Method]:
        return [ours(name, gallery, recall=recall, **options) for recall in RECALLS]

    def single(self) -> Iterator[Row]:
        local, threshold, threads = self.local, self.threshold, self.settings.threads
        exact, flat = ours("exact", local), self.references(threshold, 1, threads)
        planner, fast = self.climb(self.ladder("planner", local))
        forced = self.ladder("sieve", local, strategy="sieve")
        forced += self.ladder("tree", local, strategy="tree") if self.settings.tree else []
        if self.work.mated.hints is not None:
            forced += self.ladder("sieve without hints", local, strategy="sieve", hints=False)
        bins = [ours("bins", local, strategy="bins", max_bins=most) for most in (1, 2, 4, 8, 16)]
        slowest_ms = _LADDER_SLOWDOWN_MAX * compare([exact], self.work, 0)[exact]["median_ms"]
        climbs = [self.climb(peer.ladder(threshold), slowest_ms) for peer in self.peers if peer.ladder]
        rungs = [rung for climbed, _ in climbs for rung in climbed]
        yield from self.table("Recall against speed", [*flat, exact, *planner, *forced, *bins, *rungs])

        remote = self.ladder("planner, gRPC", self.remote) + self.ladder("planner, stream", self.stream)
        remote.append(ours("bins, gRPC", self.remote, strategy="bins"))
        yield from self.table("Recall over gRPC", [*flat, *remote])

        recall, suffix = RECALLS[planner.index(fast)], f", threads {self.other_threads}"
        methods = [*flat, exact, replace(fast, name="veildex fast"), *(best for _, best in climbs)]
        for path, gallery in ("gRPC", self.remote), ("stream", self.stream):
            methods += [ours(f"exact, {path}", gallery), ours(f"fast, {path}", gallery, recall=recall)]
        methods += [each for each in self.references(threshold, 1) if each.name != "FAISS flat"]
        for each in self.references(threshold, 1, self.other_threads):
            methods.append(replace(each, name=each.name + suffix))
        methods += [ours(f"exact{suffix}", self.other), ours(f"fast{suffix}", self.other, recall=recall)]
        yield from self.table("Identify, single", methods, _HEADLINE_SHARE)

    def batched(self) -> Iterator[Row]:
        batch, flat = self.batch, self.references(self.threshold, self.batch)
        planner, fast = self.climb(self.ladder("planner", self.local, batch=batch))
        remote = self.ladder("planner, gRPC", self.remote, batch=batch)
        yield from self.table("Recall in batches", [*flat, *planner, *remote])

        suffix, over_grpc = f", threads {self.other_threads}", remote[planner.index(fast)]
        methods = [*flat, ours("exact", self.local, batch=batch), replace(fast, name="veildex fast")]
        methods += [
            ours("exact, gRPC", self.remote, batch=batch),
            replace(over_grpc, name="veildex fast, gRPC"),
        ]
        for each in self.references(self.threshold, batch, self.other_threads):
            methods.append(replace(each, name=each.name + suffix))
        methods.append(ours(f"exact{suffix}", self.other, batch=batch))
        yield from self.table("Identify, batched", methods, _HEADLINE_SHARE)

    def nearest(self) -> Iterator[Row]:
        for title, batch in ("single", 1), ("batched", self.batch):
            methods = self.references(None, batch)
            methods.append(ours("exact", self.local, "search", batch, k=K))
            methods.append(ours("planner", self.local, "search", batch, k=K, recall=0.9))
            methods.append(ours("exact, gRPC", self.remote, "search", batch, k=K))
            yield from self.table(f"Search, {title}", methods, _HEADLINE_SHARE, "search")


def run(stage: Stage) -> Iterator[Row]:
    search = Search(stage)
    for part in search.build, search.single, search.batched, search.nearest:
        yield from part()
