import math
from pathlib import Path

import numpy as np
import pytest

import veildex


def test_create_suits_the_file_and_a_second_run_changes_nothing(each_way, run, matches):
    line = "enrol staff faces.npz --key a.key --create --cosine-similarity 0.7 --model m --json"
    first, second = run(line), run(line)
    threshold = round(2048 * math.acos(0.7) / math.pi)
    assert first.records == second.records
    assert "0 of 20 sampled subjects match another" in first.stderr
    [info] = run("info staff --json").records
    assert (info["subjects"], info["templates"], info["threshold"]) == (20, 20, threshold)
    assert (info["dimension"], info["model"], info["centered"]) == (64, "m", False)
    assert matches() == ["007", "s01", None]


@pytest.mark.parametrize(
    "options, complaint",
    [
        ("--key b.key", "wrong key"),
        ("", "--key FILE"),
        ("--key a.key --bits 512", "has bits 2048"),
        ("--key a.key --model other", "has model ''"),
        ("--key a.key --threshold 3", "veildex configure"),
    ],
)
def test_create_again_with_other_settings_is_refused(staff, run, options, complaint):
    assert complaint in run(f"enrol staff faces.npz --create {options}", 1).stderr
    assert run("info staff --json").records[0]["templates"] == 20


def test_a_loose_threshold_is_refused(run):
    said = run("enrol staff faces.npz --key a.key --create --cosine-distance 0.99", 1).stderr
    assert "20 of 20 sampled subjects" in said and run("info --json").records == []
    said = run("enrol staff faces.npz --key a.key --create --cosine-distance 0.99 --force").stderr
    assert "20 of 20 sampled subjects match" in said and "too loose" in said


def test_without_a_threshold_the_way_to_one_is_given(run, matches):
    closing = run("enrol staff faces.npz --key a.key --create").stderr
    for said in (closing, run("identify staff probes.npy --key a.key", 1).stderr):
        assert all(word in said for word in ("--cosine-similarity", "veildex configure", "veildex calibrate"))
    assert matches("--key a.key --cosine-similarity 0.7") == ["007", "s01", None]
    run("configure staff --cosine-distance 0.3 --key a.key --tree")
    assert matches() == ["007", "s01", None]
    assert run("info staff --json").records[0]["tree"]


@pytest.mark.parametrize("mode", ["--create", "--create --if-new --threshold 9"])
def test_a_late_bad_row_is_named_and_leaves_no_gallery(each_way, run, random, mode):
    faces = random.standard_normal((9000, 8))
    faces[8500] = 0
    np.savez("bad.npz", embeddings=faces, subjects=np.arange(9000).astype(str))
    said = run(f"enrol staff bad.npz --key a.key --bits 32 {mode}", 2).stderr
    assert "bad.npz, row 8501: " in said and "this one is all zeros" in said
    assert run("info --json").records == []


@pytest.mark.parametrize(
    "subjects, options, centered", [(150, "", True), (12, "", True), (150, "--no-center", False)]
)
def test_a_shared_offset_is_removed_and_cosines_stay_the_models(
    run, random, matches, subjects, options, centered
):
    faces = random.standard_normal((subjects + 1, 128)) + 2 * random.standard_normal(128)  # strangers at 0.8
    np.savez("dlib.npz", embeddings=faces[1:], subjects=np.arange(subjects).astype(str))
    np.save("probes.npy", faces[:2] + 0.4 * random.standard_normal((2, 128)))
    said = run(f"enrol staff dlib.npz --key a.key --create --cosine-similarity 0.93 {options}").stderr
    assert ("They are centred" in said) == centered == run("info staff --json").records[0]["centered"]
    assert matches() == [None, "0"]


def test_replace_deletes_the_other_templates(staff, run, matches):
    np.savez("new.npz", embeddings=np.load("probes.npy")[2:], subjects=["007"])
    run("enrol staff new.npz --key a.key --replace")
    assert matches() == [None, "s01", "007"]


def test_a_replayed_request_does_not_undo_a_delete(staff, run, matches):
    run("enrol staff faces.npz --key a.key --request-id one")
    run("delete staff 007 --yes")
    run("enrol staff faces.npz --key a.key --request-id one")
    assert matches() == [None, "s01", None]


def test_if_new_lists_who_was_refused_and_why(staff, run, matches):
    np.savez("new.npz", embeddings=np.load("probes.npy"), subjects=["again", "s01", "new"])
    records = run("enrol staff new.npz --key a.key --if-new --group g --json", 3).records
    assert [
        (each["subject"], each["enrolled"], each["subject_exists"], each["matches"]) for each in records
    ] == [
        ("again", False, False, ["007"]),
        ("s01", False, True, ["s01"]),
        ("new", True, False, []),
    ]
    assert matches("--key a.key --group g") == [None, None, "new"]


def test_groups_and_attributes_come_from_columns_and_options(run):
    Path("a.csv").write_text("subject,site,desk,e1,e2,e3\n007,x|y,012,0.1,0.5,-0.2\n")
    columns = "--group-column site --group-separator '|' --attribute-column desk"
    run(f"enrol staff a.csv --key a.key --create {columns} --group all --attribute from=a=b")
    [shown] = run("subject show staff 007 --json").records
    assert (sorted(shown["groups"]), shown["attributes"]) == (
        ["all", "x", "y"],
        {"desk": "012", "from": "a=b"},
    )


def test_external_templates_need_no_key(run):
    Path("a.csv").write_text("subject,template\n007,01000000ff\n008,fffffff000\n")
    Path("p.csv").write_text("subject,template\np,80000001ff\n")
    run("enrol irises a.csv --templates hex --bit-order lsb --create --model vendor --threshold 4")
    [found] = run("identify irises p.csv --templates hex --json").records
    assert (found["match"], found["distance"]) == ("007", 1)
    assert "--templates" in run("identify irises probes.npy --key a.key", 1).stderr
    Path("p.csv").write_text("subject,template\np,80000001\n")
    assert "expected 40 bits, received 32" in run("identify irises p.csv --templates hex", 2).stderr


def test_bare_templates_do_not_enter_a_keyed_gallery(staff, run):
    Path("a.csv").write_text(f"subject,template\nx,{'ab' * 256}\n")
    assert "veildex protect" in run("enrol staff a.csv --templates hex", 1).stderr


def test_protected_files_are_enrolled_and_identified_with_no_key(run, matches):
    piped = run("protect - --key a.key", input=Path("faces.npz").read_bytes()).stdout
    run("enrol staff - --create --threshold 500", input=piped)
    run("protect probes.npy --key a.key --gallery staff --hints --out p.jsonl")
    assert Path("p.jsonl").stat().st_mode & 0o777 == 0o600
    assert matches("--recall 0.9", "p.jsonl") == ["007", "s01", None]
    run("subject suspend staff 007")
    run("enrol staff -", input=piped)
    assert matches() == [None, "s01", None]
    run("protect probes.npy --key b.key --out p.jsonl", 1)
    run("protect probes.npy --key b.key --out p.jsonl --overwrite")
    assert "expected key" in run("identify staff p.jsonl", 1).stderr


def test_a_secret_belongs_to_one_subject(run):
    probes = np.load("probes.npy")
    np.savez("one.npz", embeddings=probes[:1], subjects=["007"])
    Path("pin").write_bytes(b"4711\r\n")
    run("create staff --dimension 64 --key a.key --per-subject --cosine-similarity 0.7")
    assert "--secret FILE" in run("enrol staff one.npz --key a.key", 2).stderr
    assert "several subjects" in run("enrol staff faces.npz --key a.key --secret pin", 2).stderr
    run("enrol staff one.npz --key a.key --secret pin")
    run("verify staff 007 one.npz --key a.key --secret pin")
    run("verify staff 007 one.npz --key a.key --secret b.key", 3)
    with veildex.open("data") as client:
        probe = veildex.KeyRing(veildex.Key.load("a.key")).probe(probes[0], secret="4711")
        assert client.gallery("staff").verify("007", probe).distance == 0


@pytest.mark.parametrize(
    "options, bits",
    [("--key a.key --scheme iom-grp --parameter m=64 --parameter q=4", 128), ("--scheme sign", 64)],
)
def test_other_schemes(run, matches, options, bits):
    run(f"enrol staff faces.npz --create --cosine-similarity 0.7 {options}")
    assert run("info staff --json").records[0]["bits"] == bits
    assert matches("--key a.key" if "--key" in options else "") == ["007", "s01", None]
