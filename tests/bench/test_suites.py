"""Each suite at a tiny size, through the command."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from support import missing, program
from veildex_tools.bench import cases, commands, shapes, workload
from veildex_tools.bench.peers.postgres import Postgres
from veildex_tools.bench.timing import Timed
from veildex_tools.bench.write import Write
from veildex_tools.cli import veildex


def bench(*words):
    result = CliRunner().invoke(veildex, ["bench", "--json", "--seconds", "0", *map(str, words)])
    assert result.exit_code == 0, (result.stderr, result.exception)
    return [json.loads(line) for line in result.stdout.splitlines()]


def table(rows, title):
    return {row["name"]: row for row in rows if row["table"].startswith(title)}


def peers(*names):
    for module in "faiss", "usearch":
        find_spec(module) or missing(module)
    return [f"--peer={name}" for name in names]


def bench_with_pgvector(*words):
    """Only starting PostgreSQL shows whether it can run here, and whether it has the extension."""
    rows = bench(*words, "--peer=pgvector", "--postgres-bin", Path(program("pg_ctl")).parent)
    note = table(rows, "Run")["pgvector"]["value"]
    if note.startswith("skipped"):
        missing(f"PostgreSQL with pgvector ({note})")
    return rows


@pytest.fixture
def scripted_writes(monkeypatch):
    """The writes are real, but each reports a set time, so that the rates are known beforehand."""

    def report(owner, name, seconds_of):
        real = getattr(owner, name)

        def scripted(*arguments):
            real(*arguments)
            return Timed(seconds_of(*arguments))

        monkeypatch.setattr(owner, name, scripted)

    report(Write, "_load", lambda write, db, turn: 1.0 if db is write.db else 2.0)
    report(Write, "_renew", lambda write, turn: 4.0)
    report(Postgres, "copy", lambda postgres: 10.0)


def by_name_and_unit(rows):
    return {(row["name"], row["unit"]): row["value"] for row in rows if "unit" in row}


def test_search_agrees_with_brute_force(random, tmp_path):
    centres = random.standard_normal((300, 64))
    owners = [*range(300), *range(150)]
    embeddings = centres[owners] + 0.7 * random.standard_normal((450, 64))
    subjects = [f"p{owner}" for owner in owners]
    np.savez(tmp_path / "faces.npz", embeddings=embeddings, subjects=subjects)
    every = peers("faiss-flat", "faiss-ivf", "faiss-hnsw", "usearch", "milvus")
    rows = bench(tmp_path / "faces.npz", "--size", 2000, "--bits", 256, "--tree", "--out", tmp_path, *every)

    work = workload.Workload(workload.fitted(embeddings, subjects, 0), 2000, "biohash", 256, 0, None)
    stored = work.templates.bits
    nearest = np.bitwise_count(work.strangers.bits[:, None] ^ stored).sum(axis=2).min(axis=1)
    threshold = max(each for each in range(256) if np.mean(nearest <= each) <= 0.1)
    findable = np.bitwise_count(work.mated.bits ^ stored[work.mate_rows]).sum(axis=1) <= threshold
    assert 0.2 < findable.mean() < 0.95
    notes = {name: row["value"] for name, row in table(rows, "Run").items()}
    assert notes["2,000 templates"].startswith(
        f"threshold {threshold}, at which {sum(nearest <= threshold)} "
    )
    assert f"finds {findable.sum()} of 150 mates" in notes["2,000 templates"]
    assert notes["data"].startswith("real mates")
    assert notes["milvus"].startswith("skipped: give --milvus-python")

    single, batched = table(rows, "Identify, single"), table(rows, "Identify, batched")
    exact = [single[name] for name in ("FAISS flat", "veildex exact", "veildex exact, stream")]
    for row in [*exact, batched["FAISS flat"], batched["veildex exact, gRPC"]]:
        assert (row["kept"], row["mates_found"]) == (1, pytest.approx(findable.mean())), row["name"]
    for name in "veildex fast", "FAISS IVF, 32 lists":
        assert single[name]["kept"] >= 0.99 and single[name]["mates_tried"] == 150
    assert single["USearch"]["kept"] > 0.5 and single["FAISS HNSW, M 32"]["kept"] > 0.5
    assert {"FAISS flat, threads 2", "veildex exact, threads 2"} <= single.keys()
    assert table(rows, "Recall against speed")["veildex tree"]["strategy"] == "tree"
    assert (tmp_path / "recall.png").read_bytes().startswith(b"\x89PNG")
    assert "## Identify, single, 2,000 templates" in (tmp_path / "results.md").read_text()


def test_faiss_is_only_a_speed_reference_for_wide_symbols():
    rows = bench("--size", 100, "--scheme", "iom-grp", "--bits", 128, *peers("faiss-flat", "faiss-ivf"))
    notes, flat = table(rows, "Run"), table(rows, "Identify, single")["FAISS flat"]
    assert "speed reference only" in notes["faiss-flat"]["value"]
    assert notes["faiss-ivf"]["value"].startswith("skipped")
    assert notes["data"]["value"] == "all synthetic"
    assert "kept" not in flat and flat["median_ms"] > 0


def test_pgvector_finds_the_mates_that_exact_search_does():
    single = table(bench_with_pgvector("--size", 1000, "--bits", 256), "Identify, single")
    assert single["pgvector"]["kept"] == 1
    assert single["pgvector"]["mates_found"] > 0


def test_a_postgres_that_cannot_be_started_is_skipped(tmp_path):
    (tmp_path / "pg_ctl").write_bytes(b"not a program")
    (tmp_path / "pg_ctl").chmod(0o700)
    rows = bench("--size", 100, "--peer=pgvector", "--postgres-bin", tmp_path)
    assert table(rows, "Run")["pgvector"]["value"].startswith("skipped: cannot start PostgreSQL")


def test_write_sets_bulk_enrolment_against_pgvector(scripted_writes):
    found = by_name_and_unit(bench_with_pgvector("--suite", "write", "--size", 1000, "--bits", 64))
    assert found["pgvector COPY", "a second"] == pytest.approx(100)
    assert found["bulk enrolment, embedded", "times pgvector"] == pytest.approx(10)
    assert found["bulk enrolment, gRPC", "times pgvector"] == pytest.approx(5)


def test_write_reports_its_rates_and_what_it_rewrote(scripted_writes):
    rows = bench("--suite", "write", "--size", 30_000, "--bits", 64, "--seconds", 0.01)
    found = by_name_and_unit(rows)
    assert found["bulk enrolment, embedded", "a second"] == pytest.approx(30_000)
    assert found["bulk enrolment, gRPC", "a second"] == pytest.approx(15_000)
    assert found["renewal, begun to finished", "a second"] == pytest.approx(7500)
    assert found["renewal", "times the bulk rate"] == pytest.approx(0.25)
    assert found["erasing one subject", "blocks rewritten of 3"] == 1
    assert found["disk", "bytes a template"] > 2 * 8
    assert any(re.search(r"in tens at [1-9]", name) for name, _ in found)
    assert not table(rows, "Targets")  # They are set for a million templates.


def test_sweep_runs_every_case_and_sorts_by_the_gap():
    only = (
        r"embedded|asyncio|^info; (gRPC|command)"  # gRPC has asyncio's cases, and commands are slow to start
    )
    rows = bench("--suite", "sweep", "--size", 100, "--only", only)
    assert not table(rows, "Failed")
    calls = [row for row in rows if row["table"] == "Calls"]
    assert {row["shape"] for row in calls} == {"usual", *shapes.SHAPES}
    remote = {case.name for case in cases.FIRST + cases.CALLS + cases.LIFE}
    assert {row["name"] for row in calls if row["way"] == "asyncio"} == remote
    assert [row["name"] for row in calls if row["way"] == "gRPC"] == ["info"]
    gaps = [row["ms"] / row["floor_ms"] for row in calls]
    assert gaps == sorted(gaps, reverse=True)
    assert len([row for row in rows if row["table"] == "Commands"]) == 2


def test_sweep_has_a_case_for_each_everyday_command():
    def names(group, prefix=""):
        for name, command in group.commands.items():
            yield from names(command, f"{name} ") if hasattr(command, "commands") else [prefix + name]

    swept = {case.name.partition(",")[0] for case in commands.ALONE + commands.REMOTE}
    everyday = {name for name in names(veildex) if not name.startswith("cluster ")}
    assert everyday - swept == {"bench", "dedupe", "demo", "evaluate", "gateway", "serve"}


def test_a_bad_pattern_is_refused():
    result = CliRunner().invoke(veildex, ["bench", "--suite", "sweep", "--only", "("])
    assert result.exit_code == 2 and "expected a regular expression" in result.stderr


def test_the_headline_holds_both_sides_to_their_own_mates():
    peers()
    rows = bench("--suite", "headline", "--size", 600, "--bits", 256, "--easy")
    for shape in ("single", "in batches"):
        raced = table(rows, f"From an embedding to an answer, {shape}")
        assert {"veildex fast", "veildex exact", "FAISS float flat"} < raced.keys()
        assert all(row["kept"] >= 0.99 and row["mates_found"] > 0.9 for row in raced.values())


def test_every_exact_shape_is_raced():
    peers()
    raced = table(bench("--suite", "exact", "--size", 300), "Exact search")
    assert len(raced) == 6 and all(row["top 100, batched"] > 0 for row in raced.values())


def test_the_cluster_suite_measures_each_target():
    program("etcd")
    rows = bench("--suite=cluster", "--size=3000", "--bits=256")
    targets = table(rows, "Targets")
    assert len(targets) == 14 and all(row["measured"] > 0 for row in targets.values())
    # A killed leader's place is held for its lease, which one that steps down gives up.
    assert targets["writes resume after the leader is killed (seconds)"]["measured"] > 1
