"""Judge the search suite's rows against the project's targets, each only at the size that it is set for."""

from collections.abc import Iterator, Sequence

from veildex_tools.bench.methods import KEPT_MIN
from veildex_tools.bench.report import Row, target

_1M, _10M = 1_000_000, 10_000_000
_SPEEDUPS = [  # size, bits, table, ours, the start of the others' names, the least ratio
    (_1M, 512, "Identify, single", "exact", ("FAISS flat",), 2.5),
    (_1M, 512, "Identify, batched", "exact", ("FAISS flat",), 2.5),
    (_1M, 512, "Search, single", "exact", ("FAISS flat",), 2.5),
    (_1M, 512, "Search, batched", "exact", ("FAISS flat",), 2.5),
    (_1M, 512, "Identify, single", "exact, threads 2", ("veildex exact",), 1.6),
    (_1M, 512, "Identify, single", "fast", ("FAISS flat",), 15),
    (_10M, 512, "Identify, single", "fast", ("FAISS flat",), 15),
    (_1M, 2048, "Identify, single", "fast", ("FAISS flat",), 50),
    (_1M, 512, "Identify, single", "fast", ("FAISS IVF", "FAISS HNSW"), 5),
    (_1M, 512, "Identify, batched", "fast, gRPC", ("FAISS flat",), 10),
    (_1M, 512, "Identify, single", "exact, gRPC", ("pgvector",), 40),
    (_1M, 512, "Identify, single", "exact, gRPC", ("Milvus Lite",), 4),
    (10_000, 512, "Identify, batched", "exact", ("FAISS flat",), 1),
]


def _rows(rows: Sequence[Row], table: str, size: int) -> list[Row]:
    return [row for row in rows if row["table"] == f"{table}, {size:,} templates"]


def planner_against_forced(rows: Sequence[Row], size: int) -> Iterator[Row]:
    """Exact search keeps every recall, so it is one of the strategies to beat."""
    ladder = _rows(rows, "Recall against speed", size)
    for planned in (row for row in ladder if row["name"] == "veildex planner"):
        rivals = {("veildex exact", ""), *((f"veildex {s}", planned["setting"]) for s in ("sieve", "tree"))}
        best = min((r for r in ladder if (r["name"], r["setting"]) in rivals), key=lambda r: r["median_ms"])
        yield {
            "table": f"The planner against the best forced strategy, {size:,} templates",
            "setting": planned["setting"],
            "chosen": planned["strategy"],
            "best": best["strategy"],
            "time_over_best": planned["median_ms"] / best["median_ms"],
        }


def _speedups(rows: Sequence[Row], bits: int) -> Iterator[Row]:
    for size, width, table, name, others, least in _SPEEDUPS:
        own = _rows(rows, table, size) if width == bits else []
        found = next((row for row in own if row["name"] == f"veildex {name}"), None)
        rivals = [r for r in own if r["name"].startswith(others) and ", threads" not in r["name"]]
        rivals = [r for r in rivals if r["name"] in others] or rivals
        if "FAISS IVF" in others:  # One that is quicker only by losing mates is no rival.
            rivals = [r for r in rivals if r["kept"] >= KEPT_MIN]
        if found and rivals:
            rival = min(rivals, key=lambda row: row["median_ms"])
            title = f"{table}, {size:,} of {bits} bits: {name}, times {rival['name']}"
            yield target(title, rival["median_ms"] / found["median_ms"], least=least)
            if name == "fast" and others == ("FAISS flat",):
                title = f"{table}, {size:,} of {bits} bits: fast is {found['setting']}"
                yield target(f"{title}; % of mates kept", 100 * found["kept"], least=100 * KEPT_MIN)
                if bits == 512:
                    worst = max(found["penetration"], found["strangers_penetration"])
                    yield target(f"{title}; % penetration", 100 * worst, most=0.5)


def judge(rows: Sequence[Row], sizes: Sequence[int], scheme: str, bits: int) -> Iterator[Row]:
    for size in sizes:
        if plans := list(planner_against_forced(rows, size)):
            yield from plans
            worst = max(row["time_over_best"] for row in plans)
            yield target(f"{size:,}: the planner's time over the best forced, at worst", worst, most=1.2)
    if scheme == "biohash":
        yield from _speedups(rows, bits)
        trees = [
            row["median_ms"]
            for size in (_1M, _10M)
            for row in _rows(rows, "Recall against speed", size)
            if (row["name"], row["setting"]) == ("veildex tree", "recall 0.9")
        ]
        if len(trees) == 2 and bits == 512:
            yield target("tree at recall 0.9: time at 10M over time at 1M", trees[1] / trees[0], most=5)
