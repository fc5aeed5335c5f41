from pathlib import Path

import numpy as np

import veildex


def listed(run, options=""):
    return [each["subject"] for each in run(f"subject list staff {options} --json").records]


def test_a_key_is_never_overwritten(run):
    run("key new c.key")
    run("key new c.key", 2)
    assert run("key id c.key").stdout == veildex.Key.load("c.key").id + "\n"


def test_delete_takes_names_and_a_file_and_needs_consent(each_way, staff, run, matches):
    Path("leavers.txt").write_text("007\nnobody\n")
    assert "--yes" in run("delete staff s01", 2).stderr
    run("delete staff s01 --file leavers.txt --yes", 4)
    assert matches() == ["007", "s01", None]
    assert "Deleted 2 subjects" in run("delete staff s01 --file leavers.txt --yes --missing-ok").stderr
    run("purge")
    run("compact")
    assert matches() == [None] * 3
    run("drop staff", 2)
    run("drop staff --yes")
    run("info staff", 4)


def test_subjects_are_listed_and_changed(staff, run, matches):
    assert listed(run, "--after 007 --limit 2") == ["s01", "s02"]
    run("subject update staff 007 --group night --attribute desk=12")
    assert listed(run, "--group night") == ["007"]
    run("subject update staff 007 --no-groups")
    run("subject suspend staff 007")
    [shown] = run("subject show staff 007 --json").records
    assert (shown["groups"], shown["attributes"], shown["suspended"]) == ([], {"desk": "12"}, True)
    assert matches() == [None, "s01", None]
    run("subject resume staff 007")
    run("subject merge staff s01 --into 007 --yes")
    assert matches() == ["007", "007", None]
    run(f"subject move-enrolment staff {shown['enrolments'][0]} --to new")
    assert matches() == ["new", "007", None]
    run(f"subject delete-enrolment staff {shown['enrolments'][0]} --yes")
    assert matches() == [None, "007", None]


def test_an_export_enrols_with_its_details(each_way, staff, run, matches):
    run("subject update staff s01 --group night")
    run("subject suspend staff 007")
    run("export staff staff.jsonl")
    run("enrol copy staff.jsonl --create --threshold 500")
    assert (
        matches(gallery="copy") == matches("--key a.key --group night", gallery="copy") == [None, "s01", None]
    )


def test_a_backup_restores_only_whole_and_into_a_new_folder(remote, staff, run, matches):
    run("backup a.backup")
    run("backup a.backup", 1)
    Path("short.backup").write_bytes(Path("a.backup").read_bytes()[:-100])
    run("restore short.backup --data copy", 1)
    run("restore a.backup --data copy")
    run("restore a.backup --data copy", 1)
    run("drop staff --yes")
    assert matches("--key a.key --data copy") == ["007", "s01", None]


def test_check_names_damage(staff, run):
    run("compact")
    run("check")
    victim = max(
        [*Path("data").glob("*.block"), *Path("data").glob("*.tail")],
        key=lambda path: path.suffix == ".block",
    )
    victim.write_bytes(b"")
    assert victim.name in run("check", 1).stdout
    assert run("info --json").records[0]["damage"]
    run("drop staff --yes")


def test_calibrate_counts_each_stranger_once(staff, run, random):
    subjects = np.repeat(np.arange(400), 2).astype(str)
    np.savez("others.npz", embeddings=random.standard_normal((800, 64)), subjects=subjects)
    [found] = run("calibrate staff others.npz --fpir 0.05 --key a.key --json").records
    [info] = run("info staff --json").records
    assert (found["probes"], found["threshold"], info["fpir"]) == (400, info["threshold"], 0.05)


def test_calibrate_by_itself_lists_duplicates(run, random):
    faces = random.standard_normal((400, 64))
    faces[1] = faces[0] + 0.1 * faces[1]
    np.savez("faces.npz", embeddings=faces, subjects=[f"s{row}" for row in range(400)])
    run("enrol staff faces.npz --key a.key --create")
    assert ["s0", "s1"] in [
        line.split()[:2] for line in run("calibrate staff --fpir 0.05").stdout.splitlines()
    ]
