"""`veildex evaluate`, as a user runs it."""

import csv
import json
import re
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from support import ROOT, lfw_path
from veildex import Key, Protector
from veildex_tools.cli import veildex
from veildex_tools.evaluation import figures, published


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    """Runs in an empty folder. Plots take most of a small run's time, so they are drawn only on request."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*options, file="faces.npz", rounds=1, plots=False, code=0):
        with monkeypatch.context() as patch:
            if not plots:
                patch.setattr(figures, "_svg", lambda figure: b"")
            arguments = ["evaluate", str(file), "--out", "out", "--rounds", str(rounds), *options]
            result = CliRunner().invoke(veildex, arguments, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    return run


def save_faces(random, counts, dimension=64, noise=0.7, offset=0.0):
    owners = np.repeat(np.arange(len(counts)), counts)
    embeddings = random.normal(size=(len(counts), dimension))[owners]
    embeddings += noise * random.normal(size=embeddings.shape) + offset * random.normal(size=dimension)
    np.savez("faces.npz", embeddings=embeddings, subjects=[f"person-{owner}" for owner in owners])
    return embeddings, owners


def rows(name, **wanted):
    with open(f"out/{name}.csv", newline="") as file:
        return [row for row in csv.DictReader(file) if wanted.items() <= row.items()]


def value(name, column, **wanted):
    (row,) = rows(name, **wanted)
    return float(row[column])


def test_a_whole_run_writes_every_table_and_a_page_that_stands_alone(evaluate, random, tmp_path):
    save_faces(random, [4] * 30 + [2] * 180)
    output = evaluate(rounds=2, plots=True)
    assert "105 others are held out" in output
    assert "FPIR of 0.1%. That needs 1,000 strangers, which any 2,000 subjects provide" in output
    schemes = ("sign", "biohash", "iom-grp", "iom-urp")
    assert [(row["scheme"], float(row["pattern_bits"])) for row in rows("closed_set")] == [
        (scheme, bits) for scheme in schemes for bits in range(3, 12)
    ]
    assert len(rows("open_set")) == 4 * 2 * 16
    for scheme in ("biohash", "iom-grp"):
        every_bin = {"scheme": scheme, "scenario": "stolen_token", "max_bins": "16"}
        assert value("open_set", "penetration", **every_bin) == 1
        assert value("unlinkability", "one_key", scheme=scheme) > 0.9
        for column in ("two_keys", "two_secrets"):
            assert value("unlinkability", column, scheme=scheme) < 0.2  # 210 pairs are a noisy sample.
    assert value("closed_set", "penetration_ci95", scheme="biohash", pattern_bits="4") > 0
    page = (tmp_path / "out" / "report.html").read_text()
    assert f"Recommended threshold: {value('thresholds', 'threshold'):.0f}<" in page
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 6
    assert not any("person-" in path.read_text() for path in (tmp_path / "out").iterdir())


def test_a_second_image_helps(evaluate, random):
    save_faces(random, [4] * 250, noise=1.0)
    assert "two labels" not in evaluate("--scheme", "sign")
    assert value("fusion", "fnir", images="2") < value("fusion", "fnir", images="1") - 0.2


def test_one_person_under_two_labels_is_pointed_out_and_told_apart_only_by_a_secret(evaluate, random):
    embeddings, _ = save_faces(random, [4] * 125)
    np.savez("faces.npz", embeddings=embeddings, subjects=np.arange(500) // 2)
    assert "one person under two labels" in evaluate("--scheme", "sign")
    assert value("exhaustive", "fnir", scheme="default", scenario="stolen_token") > 0.5
    assert value("exhaustive", "fnir", scheme="default", scenario="normal") < 0.05


def test_a_threshold_that_locks_most_people_out_is_not_recommended(evaluate, random, tmp_path):
    embeddings, owners = save_faces(random, [2] * 200 + [1] * 400)
    embeddings[-10:] = embeddings[:10] + 0.3 * random.normal(size=(10, 64))  # five people under new labels
    np.savez("faces.npz", embeddings=embeddings, subjects=owners)
    output = evaluate("--scheme", "sign")
    assert rows("thresholds") == []
    assert "Left out: a threshold" in output and "one person under two labels" in output
    assert "No threshold is recommended" in (tmp_path / "out" / "report.html").read_text()


def test_off_centre_embeddings_are_centred_and_the_threshold_serves_a_real_gallery(evaluate, random):
    embeddings, owners = save_faces(random, [2] * 300 + [1] * 600, dimension=128, noise=1.0, offset=3)
    assert "default protector, centred" in evaluate("--scheme", "biohash", rounds=2)
    fnir = {row["scheme"]: float(row["fnir"]) for row in rows("exhaustive", scenario="stolen_token")}
    assert fnir["default"] < fnir["cosine"] + 0.03 < fnir["biohash"]

    np.savez("enrolled.npz", embeddings=embeddings[:600:2], subjects=owners[:600:2])
    np.savez("probes.npz", embeddings=np.concatenate((embeddings[1:600:2], embeddings[600:])))
    threshold = rows("thresholds")[0]["threshold"]
    for command in (
        "key new key",
        f"enrol staff enrolled.npz --create --threshold {threshold} --key key --data data",
        "identify staff probes.npz --key key --data data --json",
    ):
        result = CliRunner().invoke(veildex, command, catch_exceptions=False)
    matched = np.array([json.loads(line)["match"] is not None for line in result.stdout.splitlines()])
    assert 1 - matched[:300].mean() == pytest.approx(value("thresholds", "fnir"), abs=0.1)
    assert matched[300:].mean() < 0.025


def test_a_small_file_runs_what_it_can_and_says_what_the_rest_needs(evaluate, random):
    save_faces(random, [2] * 3, dimension=16)
    output = evaluate(plots=True)
    for expected in (
        "needs 100 strangers, which any 100 subjects provide; this run has 3",
        "unlinkability. That needs 100 subjects with two images; this run has 3",
        "fusion. That needs 2 subjects with four images; this run has 0",
        "sign cannot run on these 16 dimensions",
        "iom-urp cannot run on these 16 dimensions",
    ):
        assert expected in output
    assert {row["scheme"] for row in rows("closed_set")} == {"biohash", "iom-grp"}
    assert rows("thresholds") == []
    assert {row["fpir"] for row in rows("det") if row["fnir"]} == {"0.5", "0.7", "0.9"}  # of 3 strangers
    assert {row["fmr"] for row in rows("verification_det")} == {"0.2", "0.5"}  # of 6 pairs
    assert value("exhaustive", "rank_1", scheme="cosine") == 1


def test_158_people_with_ten_images_each_get_curves_and_a_threshold_that_holds(evaluate, random):
    embeddings, _ = save_faces(random, [10] * 158, noise=0.85)
    output = evaluate("--scheme", "biohash", rounds=3)
    default = {"scheme": "default", "scenario": "stolen_token"}
    assert min(float(row["fpir"]) for row in rows("det", **default) if row["fnir"]) == 0.007  # of 158
    assert min(float(row["fmr"]) for row in rows("verification_det", **default)) == 5e-5  # of 158 x 157
    assert "EER %" in output and "bits = 512" in output

    unit = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
    same_person = np.kron(np.eye(158), np.ones((10, 10))) > 0
    cosines, is_pair = unit @ unit.T, ~np.eye(len(unit), dtype=bool)
    mated, non_mated = cosines[same_person & is_pair], cosines[~same_person]
    eer = min(max(np.mean(mated < cut), np.mean(non_mated >= cut)) for cut in np.arange(0.2, 0.5, 0.002))
    assert value("verification", "eer", scheme="cosine") == pytest.approx(eer, rel=0.5)

    protector, threshold = Protector(Key(bytes(32)), dimension=64), value("thresholds", "threshold")
    templates = protector.protect(unit).bits.reshape(158, 10, -1)
    strangers, enrolled = protector.protect(random.normal(size=(1000, 64))).bits, templates[:, 0]
    nearest = np.bitwise_count(strangers[:, None] ^ enrolled).sum(axis=2).min(axis=1)
    assert np.mean(nearest <= threshold) <= 0.01
    mates = np.bitwise_count(templates[:, 1:] ^ enrolled[:, None]).sum(axis=2)
    assert value("thresholds", "fnir") == pytest.approx(np.mean(mates > threshold), abs=0.1)


def test_the_report_opens_with_the_answer_and_then_the_bins(evaluate, random, tmp_path):
    save_faces(random, [2] * 200)
    evaluate("--scheme", "sign")
    body = (tmp_path / "out" / "report.html").read_text().partition("<body>")[2]
    assert "Recommended threshold" in re.search(r"<p.*?</p>", body, re.DOTALL)[0]
    assert re.findall(r"<h2>([\w ]+)", body)[:3] == ["What to expect", "Closed set", "Open set"]


def test_a_seed_repeats_a_run_and_results_are_replaced_only_on_request(evaluate, random):
    save_faces(random, [3] * 20)
    options = ("--scheme", "biohash,bits=64")
    evaluate(*options)
    first = rows("closed_set", scheme="biohash,bits=64")
    assert "--overwrite" in evaluate(*options, "--seed", "1", code=1)
    assert rows("closed_set") == first
    evaluate(*options, "--seed", "1", "--overwrite")
    assert rows("closed_set") != first
    evaluate(*options, "--overwrite")
    assert rows("closed_set") == first


def test_the_documented_plug_in_runs_and_its_name_stays_text(evaluate, random, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "schemes.md").read_text(), re.DOTALL)
    (source,) = (block for block in blocks if "(veildex.Scheme)" in block)
    (tmp_path / "documented.py").write_text(source + "\nclass Odd(Pairs):\n    name = '=<b>$x_$'\n")
    save_faces(random, [2] * 20, noise=0.3)
    evaluate("--scheme", "documented:Pairs", "--scheme", "documented:Odd", plots=True)
    assert value("exhaustive", "rank_1", scheme="pairs", scenario="stolen_token") == 1
    assert len(rows("closed_set", scheme="'=<b>$x_$")) == 9
    page = (tmp_path / "out" / "report.html").read_text()
    assert "=&lt;b&gt;$x_$" in page and "=<b>" not in page


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        ("bloom", "expected one of sign, biohash"),
        ("no_such_module:Scheme", "cannot load the scheme"),
        ("json:JSONDecoder", "subclass of veildex.Scheme"),
        ("biohash,bits=many", "whole-number parameters"),
        ("biohash,dimension=3", "only the scheme's own"),
        ("iom-urp,k=100", "cannot exceed the dimension"),
    ],
)
def test_a_bad_scheme_is_refused_before_anything_is_written(evaluate, random, tmp_path, scheme, expected):
    save_faces(random, [2] * 3)
    assert expected in evaluate("--scheme", scheme, code=2)
    assert not (tmp_path / "out").exists()


def test_a_bad_file_or_folder_is_refused(evaluate, random, tmp_path):
    embeddings, owners = save_faces(random, [2, 1, 1])
    assert "at least 2 subjects with two embeddings each, received 1" in evaluate(code=2)
    np.save("bare.npy", embeddings)
    assert "--labels" in evaluate(file="bare.npy", code=2)
    embeddings[2] = 0
    np.savez("faces.npz", embeddings=embeddings, subjects=owners)
    assert re.search(r"faces.npz.*row 3.*all zeros", evaluate(code=2))
    save_faces(random, [2] * 3)
    assert "cannot write in" in evaluate("--out", "faces.npz/out", code=1)


def test_real_faces_give_the_papers_workload_and_nearly_the_cosines_accuracy(evaluate):
    evaluate("--scheme", "biohash", file=lfw_path(), rounds=2)
    for bits in range(3, 12):
        ours = [
            100 * value("closed_set", name, pattern_bits=str(bits)) for name in ("hit_rate", "penetration")
        ]
        assert ours == pytest.approx(published.CLOSED_SET["biohash", bits][-2:], abs=6)
    for scenario in ("normal", "stolen_token"):
        assert value("open_set", "penetration", scenario=scenario, max_bins="11") == pytest.approx(
            0.663, abs=0.03
        )
    fnir = {row["scheme"]: float(row["fnir"]) for row in rows("exhaustive", scenario="stolen_token")}
    assert fnir["default"] < fnir["cosine"] + 0.03
    assert value("unlinkability", "two_keys", scheme="biohash") < 0.1
