import csv
import io
from pathlib import Path

import numpy as np

import veildex
from support import brute_force, unpack


def test_search_agrees_with_brute_force(each_way, staff, run):
    protector, faces = veildex.Protector(veildex.Key.load("a.key"), dimension=64), np.load("faces.npz")
    stored, probes = (
        unpack(protector.protect(each)) for each in (faces["embeddings"], np.load("probes.npy"))
    )
    records = run("search staff probes.npy --key a.key --k 3 --json").records
    assert [(each["probe"], each["match"]) for each in records] == [("1", None), ("2", None), ("3", None)]
    for record, probe in zip(records, probes, strict=True):
        expected = brute_force(faces["subjects"].tolist(), range(20), stored, probe, 3)
        assert [(each["subject"], each["distance"]) for each in record["candidates"]] == [
            (subject, distance) for subject, _, distance in expected
        ]
    table = run("search staff faces.npz --key a.key --k 2").stdout.splitlines()
    assert len(table) == 41 and table[1].split()[:4] == ["007", "1", "007", "0"]


def test_identify_takes_the_search_options(staff, run, matches):
    assert matches("--key a.key --threshold 0") == [None] * 3
    assert matches("--key b.key --key a.key --recall 0.99") == ["007", "s01", None]
    loose = "identify staff probes.npy --key a.key --threshold 2048 --k 2 --json"
    first = run(f"{loose} --strategy exact").records[0]
    assert (first["decision"], first["truncated"], len(first["others"])) == ("ambiguous", True, 1)
    assert run(f"{loose} --strategy bins --max-bins 1").records[0]["strategy"] == "bins"


def test_a_stored_enrolment_is_a_probe(staff, run):
    np.savez("twin.npz", embeddings=np.load("probes.npy")[:1], subjects=["twin"])
    run("enrol staff twin.npz --key a.key")
    [enrolment] = run("subject show staff twin --json").records[0]["enrolments"]
    assert run(f"identify staff --enrolment {enrolment} --json").records[0]["match"] == "007"
    run("identify staff", 2)


def test_verify_ends_well_only_if_all_match(staff, run):
    records = run("verify staff s01 probes.npy --key a.key --json", 3).records
    assert [each["match"] for each in records] == [None, "s01", None]
    run("verify staff s01 probes.npy --key a.key --threshold 2048")
    run("verify staff nobody probes.npy --key a.key", 4)


def test_a_bad_probe_is_named_once(staff, run):
    np.save("bad.npy", [np.arange(64.0), np.ones(64)])
    np.save("narrow.npy", np.eye(3))
    for command in ("identify staff", "verify staff 007"):
        result = run(f"{command} bad.npy --key a.key", 2)
        assert result.stderr.startswith("Error: bad.npy, row 2: expected finite") and not result.stdout
        assert (
            "narrow.npy, row 1: expected embeddings of 64"
            in run(f"{command} narrow.npy --key a.key", 2).stderr
        )


def test_ids_stay_text_in_terminals_and_spreadsheets(run, random):
    ids = ["007", "=1+1", "a\x1b[2J\nb", "é,\u202e"]
    np.savez("odd.npz", embeddings=random.standard_normal((4, 8)), subjects=ids)
    run("enrol staff odd.npz --key a.key --create")
    assert [each["subject"] for each in run("subject list staff --json").records] == ids
    shown = ["007", "=1+1", r"a\x1b[2J\nb", r"é,\u202e"]
    assert run("subject list staff").stdout.splitlines() == ["subject", *shown]
    written = run("subject list staff --csv").stdout
    assert '"007"' in written
    assert [row["subject"] for row in csv.DictReader(io.StringIO(written))] == ["007", "'=1+1", *shown[2:]]
    Path("x\x1b.csv").touch()
    assert "x\\x1b.csv" in run("search staff x\x1b.csv --key a.key", 2).stderr


def test_a_threshold_in_the_wrong_unit_is_refused(staff, run, matches):
    assert "--cosine-similarity" in run("configure staff --threshold 0.55", 2).stderr
    for option in ("--cosine-distance 1.1", "--cosine-similarity 0"):
        assert "strangers" in run(f"configure staff {option} --key a.key", 2).stderr
    assert matches() == ["007", "s01", None]


def test_a_token_for_an_absent_gallery_says_so(staff, run):
    made = run("token create door --role identify --gallery staff --gallery stafff")
    assert made.stderr == "There is no gallery 'stafff' yet.\n" and len(made.stdout.split()) == 1


def test_tls_to_a_plain_server_gets_advice(remote, run):
    assert "--tls-ca signed" in run("info --tls", 5).stderr
