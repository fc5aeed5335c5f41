"""The benchmark's own logic, against plain references. Nothing here depends on how long anything takes."""

import math
import stat

import numpy as np
import pytest

import veildex
from veildex_tools.bench import methods, report, targets, timing, workload
from veildex_tools.bench.methods import Found, Method
from veildex_tools.bench.search import Search, one_in_ten
from veildex_tools.bench.stage import BenchSettings, Stage
from veildex_tools.bench.timing import Timed


@pytest.fixture(scope="module")
def people():
    return workload.synthetic(0, 64)


@pytest.fixture(scope="module")
def work(people):
    return workload.Workload(people, 400, "biohash", 128, 0, None)


def test_threshold_is_the_loosest_that_lets_in_a_tenth(random):
    for count in 10, 19, 100, 1000:
        nearest = random.integers(20, 60, count)
        assert one_in_ten(nearest.tolist()) == max(t for t in range(60) if np.mean(nearest <= t) <= 0.1)


def test_fitted_people_are_the_files_and_distractors_share_their_spread(random):
    centres = random.standard_normal((90, 16)) * np.arange(1, 17) + 5
    owners = [*range(90), *range(40)]
    embeddings = centres[owners] + random.standard_normal((130, 16)) / 100
    people = workload.fitted(embeddings, [str(owner) for owner in owners], seed=1)

    def whose(rows):
        return (rows @ (centres / np.linalg.norm(centres, axis=1, keepdims=True)).T).argmax(axis=1).tolist()

    assert sorted(whose(people.references)) == list(range(40))
    assert whose(people.mated) == whose(people.references)
    assert not (people.mated == people.references).all(axis=1).any()
    assert sorted(whose(people.strangers)) == list(range(40, 90))
    real, drawn = np.concatenate([people.references, people.strangers]), people.draw(50_000, random)
    assert drawn.mean(axis=0) == pytest.approx(real.mean(axis=0), abs=0.01)
    assert np.cov(drawn.T) == pytest.approx(np.cov(real.T), abs=0.005)


def test_a_file_without_mates_is_refused(random):
    with pytest.raises(veildex.InvalidInputError, match="two embeddings"):
        workload.fitted(random.standard_normal((100, 16)), [str(row) for row in range(100)], seed=0)


def test_cache_is_private_and_keyed_by_every_input(people, tmp_path):
    other = workload.synthetic(1, 64)
    usual = {"people": people, "size": 200, "scheme": "biohash", "bits": 128, "seed": 0}
    changes = [{}, {"people": other}, {"size": 300}, {"scheme": "iom-grp"}, {"bits": 64}, {"seed": 1}]
    for change in changes * 2:
        cached, fresh = (workload.Workload(**usual | change, cache=each) for each in (tmp_path / "c", None))
        assert np.array_equal(cached.templates.bits, fresh.templates.bits)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in [tmp_path / "c", *(tmp_path / "c").iterdir()]]
    assert modes == [0o700] + [0o600] * len(changes)


def test_race_interleaves_and_discards_each_blocks_first_turn():
    order = []

    def task(name, seconds):
        return lambda turn: order.append((name, turn)) or Timed(seconds)

    quick, slow = timing.race([task("quick", 0.001), task("slow", 9.0)], 0, 2)
    lap = ["quick"] * 3 + ["slow"]
    assert [name for name, _ in order] == lap * 2
    assert [turn for name, turn in order if name == "quick"] == list(range(6))
    np.testing.assert_array_equal(quick, [math.nan, 0.001, 0.001] * 2)
    assert slow.tolist() == [9.0, 9.0]


def test_a_batchs_time_is_divided_among_distinct_probes_of_each_kind(work):
    mated, seen = {row.tobytes() for row in work.mated.bits}, []

    def ask(probes):
        seen.extend(row.tobytes() for row in probes.bits)
        return Timed(0.004 if seen[-1] in mated else 0.012)

    [row] = methods.compare([Method("", "", ask, list, batch=4)], work, 0).values()
    assert (row["mated_ms"], row["strangers_ms"], row["median_ms"]) == pytest.approx((1, 3, 2))
    assert row["mated_p99_ms"] is None
    assert len(set(seen)) == len(seen)


def test_each_method_is_set_against_the_faiss_flat_before_it(people):
    def taking(name, seconds):
        method = Method(name, "", lambda probes: Timed(seconds), list)
        method.score["mates_tried"] = 1  # so that it is only timed
        return method

    seconds = {"first": 1, "FAISS flat": 8, "ours": 2, "FAISS flat, threads 2": 6, "ours, threads 2": 12}
    with Stage(BenchSettings(people, 400, seconds=0)) as stage:
        rows = Search(stage).table("Identify", [taking(*each) for each in seconds.items()])
    assert [row["times_flat"] for row in rows] == [None, 1, 4, 1, 0.5]


@pytest.mark.parametrize(("lost", "enough"), [([], True), ([150], True), ([150, 199], False), ([0, 1], True)])
def test_only_mates_that_exact_search_finds_count_against_a_method(work, lost, enough):
    exact = np.arange(200) >= 100
    mates = dict(zip(map(bytes, work.mated.bits), enumerate(work.subjects(work.mate_rows)), strict=True))

    def ask(probe):
        number, subject = mates[probe.bits.tobytes()]
        return [Found(["somebody else"] + [subject] * (number >= 100 and number not in lost))]

    method = Method("", "", ask, list)
    assert methods.score(method, work, exact, 0, thorough=True) == enough
    found = 100 - sum(number >= 100 for number in lost)
    assert (method.score["kept"], method.score["mates_found"]) == pytest.approx((found / 100, found / 200))
    assert not methods.score(method, work, exact, 0)  # cut short, so nothing is shown


def timings(table, size, *entries):
    usual = {"table": f"{table}, {size:,} templates", "penetration": 0.001, "strangers_penetration": 0.006}
    return [
        usual | {"name": name, "setting": setting, "strategy": name[8:], "median_ms": ms, "kept": kept}
        for name, setting, ms, kept in entries
    ]


def verdicts(rows, sizes, scheme="biohash", bits=512):
    found = [row for row in targets.judge(rows, sizes, scheme, bits) if row["table"] == "Targets"]
    return [(row["target"], round(row["measured"], 2), row["verdict"]) for row in found]


def test_targets_set_like_against_like_at_their_own_size():
    entries = [
        ("FAISS flat", "", 4, 1),
        ("FAISS flat, threads 2", "", 3, 1),
        ("veildex exact", "", 2, 1),
        ("veildex exact, threads 2", "", 1, 1),
        ("veildex fast", "recall 0.9", 0.25, 0.995),
        ("FAISS IVF, 4,096 lists", "", 1.5, 0.991),
        ("FAISS HNSW, M 32", "", 0.5, 0.9),
        ("veildex exact, gRPC", "", 2.5, 1),
        ("pgvector", "", 125, 1),
    ]
    rows = timings("Identify, single", 1_000_000, *entries)
    assert verdicts(rows, [1_000_000]) == [
        ("at least 2.5", 2, "missed"),
        ("at least 1.6", 2, "met"),
        ("at least 15", 16, "met"),
        ("at least 99", 99.5, "met"),
        ("at most 0.5", 0.6, "missed"),
        ("at least 5", 6, "met"),
        ("at least 40", 50, "met"),
    ]
    assert verdicts(rows, [1_000_000], bits=2048)[0] == ("at least 50", 16, "missed")
    assert verdicts(rows, [1_000_000], scheme="iom-grp") == []
    assert verdicts(timings("Identify, single", 20_000, *entries), [20_000]) == []


def test_planner_is_judged_at_its_own_recall_and_the_tree_across_sizes():
    rows = timings(
        "Recall against speed",
        1_000_000,
        ("veildex exact", "", 2, 1),
        ("veildex planner", "recall 0.9", 0.65, 1),
        ("veildex sieve", "recall 0.75", 0.1, 1),
        ("veildex sieve", "recall 0.9", 0.6, 1),
        ("veildex tree", "recall 0.9", 0.5, 1),
    ) + timings("Recall against speed", 10_000_000, ("veildex tree", "recall 0.9", 2, 1))
    assert verdicts(rows, [1_000_000, 10_000_000]) == [
        ("at most 1.2", 1.3, "missed"),
        ("at most 5", 4, "met"),
    ]


def test_markdown_ends_with_the_targets_and_puts_the_widest_gap_first():
    rows = [
        report.target("speed", 3.0, least=2),
        {"table": "Calls", "name": "a|b", "gap": 1.5, "kept": 0.5, "unused": None},
        {"table": "Calls", "name": "c", "gap": 1234.5},
    ]
    assert report.markdown(rows) == (
        "## Calls\n\n| name | gap | kept |\n| --- | --- | --- |\n"
        "| c | 1,234 |  |\n| a\\|b | 1.5 | 50.00% |\n\n"
        "## Targets\n\n| name | target | measured | verdict |\n| --- | --- | --- | --- |\n"
        "| speed | at least 2 | 3 | met |\n\n"
    )
