"""Verdicts on what `dedupe` and `enrol --if-new` report."""

from pathlib import Path

import numpy as np
import pytest


def with_verdicts(path, *verdicts):
    header, *rows = Path(path).read_text().splitlines()
    rows = [f"{row},{verdict}" for row, verdict in zip(rows, verdicts, strict=True)]
    Path(path).write_text("\n".join([f"{header},verdict", *rows]))


@pytest.fixture
def doubles(run, staff):
    """Three of the staff again, under ids that a spreadsheet must not take for formulas."""
    faces = np.load("faces.npz")["embeddings"][:3]
    np.savez("doubles.npz", embeddings=faces, subjects=["=twin", "z-again", "z-unsure"])


def test_a_merge_outlasts_another_import_and_a_mark_another_dedupe(each_way, run, doubles):
    run("enrol staff doubles.npz --key a.key")
    run("dedupe staff --out pairs.csv")
    with_verdicts("pairs.csv", "different", " Same", "")
    assert "would merge 1 pair, and mark 1" in run("adjudicate staff pairs.csv --dry-run").stderr
    run("adjudicate staff pairs.csv", 2)
    run("adjudicate staff pairs.csv -y")
    assert "Merged 0 pairs, and marked 0" in run("adjudicate staff pairs.csv").stderr
    run("enrol staff doubles.npz --key a.key")
    run("dedupe staff --out again.csv")
    assert Path("again.csv").read_text().splitlines()[1:] == ['"s02","z-unsure",0,1']
    assert run("subject show staff 007 --json").records[0]["distinct_from"] == ["=twin"]


def test_refusals_go_to_a_reviewer_and_back(each_way, run, doubles):
    run("enrol staff doubles.npz --key a.key --if-new --refusals refused.csv", 3)
    lines = Path("refused.csv").read_text().splitlines()
    assert lines[:2] == ["subject_a,subject_b,verdict", '"007","\'=twin",""']
    Path("refused.csv").write_text("\n".join([lines[0], lines[1][:-2] + "different", lines[2][:-2] + "same"]))
    assert "not enrolled: 2" in run("adjudicate staff refused.csv -y").stderr
    again = run("enrol staff doubles.npz --key a.key --if-new --refusals refused.csv --overwrite --json", 3)
    assert [each["enrolled"] for each in again.records] == [True, False, False]
    assert Path("refused.csv").read_text().splitlines()[1:] == ['"s02","z-unsure",""']


@pytest.mark.parametrize(
    "text, code, cause",
    [
        ("subject_a,subject_b\ns01,s02", 2, "expected the columns"),
        ("subject_a,subject_b,verdict\ns01,s02,same\ns03,s04,yes", 2, "row 3, column 'verdict'"),
        ("subject_a,subject_b,verdict\ns01,s02,same\n7,s04,same", 4, "no subject '7'"),
        ("subject_a,subject_b,distance,group,verdict\ns01,7,5,1,same", 4, "row 2: gallery 'staff' has no"),
        ("subject_a,subject_b,distance,group,verdict\ns01,s02,5,1,same", 1, "no more alike than strangers"),
        ("subject_a,subject_b,verdict\ns01,1.23457E+12,same", 2, "rounded"),
    ],
)
def test_a_faulty_file_changes_nothing(run, staff, text, code, cause):
    Path("verdicts.csv").write_text(text)
    assert cause in run("adjudicate staff verdicts.csv -y", code).stderr
    assert run("info staff --json").records[0]["subjects"] == 20
