"""No ordinary command swaps people, locks them out or brings them back, and each says what it did."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import veildex
from support import captures_of, faces_like, ids, off_centre
from veildex_tools.cli import renew

CREATE = "enrol staff people.npz --key a.key --create --cosine-similarity 0.65"


def save(name, embeddings, subjects=None):
    np.savez(name, embeddings=embeddings, subjects=ids(len(embeddings)) if subjects is None else subjects)


def info(run):
    return run("info staff --json").records[0]


@pytest.fixture
def people(run, random):
    save("people.npz", faces := faces_like(random, 120))
    run(CREATE)
    return faces


@pytest.mark.parametrize("old_key", ["", "--key a.key"])
def test_a_renewal_from_shifted_labels_changes_nothing(each_way, people, run, matches, random, old_key):
    before = info(run)
    save("shifted.npz", np.roll(people, 1, axis=0))
    assert "'s" in run(f"renew staff shifted.npz --new-key b.key {old_key}", 1).stderr
    assert info(run) == before and matches(probes="people.npz") == ids(120)
    save("captures.npz", captures_of(random, people))
    said = run(f"renew staff captures.npz --new-key b.key {old_key}").stderr
    assert "Renewed 120 subjects" in said and f"threshold is {before['threshold']}, and was" in said


def test_with_the_old_key_even_a_few_subjects_are_checked(run, random):
    save("people.npz", faces := faces_like(random, 4))
    run(CREATE)
    save("swapped.npz", faces[[0, 2, 1, 3]])
    assert "'s1' looks like 's2'" in run("renew staff swapped.npz --key a.key --new-key b.key", 1).stderr
    run("renew staff swapped.npz --key a.key --new-key b.key --force")


def test_no_commit_of_a_renewal_is_made_until_all_are_checked(people, run, monkeypatch):
    monkeypatch.setattr(renew, "_COMMIT_ROWS", 50)
    save("late.npz", people[[*range(118), 119, 118]])
    run("renew staff late.npz --key a.key --new-key b.key", 1)
    assert not info(run)["renewing"]


def test_replace_refuses_shifted_labels_and_counts_people(people, run, matches, random):
    save("shifted.npz", np.roll(people, 1, axis=0))
    assert "'s1' looks like 's0'" in run("enrol staff shifted.npz --key a.key --replace", 1).stderr
    assert matches(probes="people.npz") == ids(120)
    save("captures.npz", captures_of(random, people[[*range(30)] * 2]), ids(30) * 2)
    said = run("enrol staff captures.npz --key a.key --replace").stderr
    assert "had 120 templates of 120 subjects, and has 150 of 120" in said


def test_calibrate_names_a_look_alike_by_file_and_label(people, run, random):
    strangers = faces_like(random, 400)
    strangers[17] = people[5] + 0.2 * strangers[17]
    save("strangers.npz", strangers, ids(400, "visitor"))
    before, line = info(run)["threshold"], "calibrate staff strangers.npz --fpir 0.01 --key a.key"
    said = run(line, 1).stderr
    assert "strangers.npz, row 18 ('visitor17') is" in said and "from 's5'" in said
    save("mates.npz", captures_of(random, people))
    result = run(f"{line} --force --dry-run --mates mates.npz --json")
    [found] = result.records
    assert (found["previous_threshold"], found["mates"], found["mates_missed"]) == (before, 120, 120)
    assert found["look_alikes"][0]["stranger"] == "visitor17" and f"and was {before}" in result.stderr
    assert info(run)["threshold"] == before


@pytest.mark.parametrize("keep", [False, True])
def test_growth_is_followed_or_else_announced(people, run, random, keep):
    np.save("strangers.npy", faces_like(random, 1000))
    line = "calibrate staff strangers.npy --fpir 0.01 --key a.key"
    run(line + " --keep-strangers" * keep)
    save("more.npz", faces_like(random, 1000), ids(1000, "more"))
    assert ("is due" in run("enrol staff more.npz --key a.key").stderr) != keep
    assert ("is due" in run("info staff").stderr) == info(run)["calibration_due"] != keep
    assert (info(run)["threshold"] == run(f"{line} --dry-run --json").records[0]["threshold"]) == keep


@pytest.mark.parametrize("centring", ["", "--no-center"])
def test_a_euclidean_tolerance_is_refused_as_a_cosine_and_works_as_itself(run, matches, random, centring):
    faces = off_centre(random, 15)
    save("dlib.npz", faces[:10])
    np.save("probes.npy", np.concatenate([faces[:2] + 0.035 * random.standard_normal((2, 128)), faces[10:]]))
    line = f"enrol staff dlib.npz --key a.key --create {centring}"
    assert "Euclidean" in run(f"{line} --cosine-distance 0.6", 2).stderr
    assert run("info --json").records == []
    run(f"{line} --euclidean-distance 0.6")
    assert matches() == ["s0", "s1", *[None] * 5]
    threshold = info(run)["threshold"]
    run("configure staff --cosine-distance 0.6 --key a.key", 1 if centring else 2)
    assert "--embedding-length" in run("configure staff --euclidean-distance 0.6 --key a.key", 2).stderr
    said = run("configure staff --euclidean-distance 0.6 --embedding-length 1.4 --key a.key").stderr
    assert f"is {threshold}, and was {threshold}" in said and "0 of 10 sampled subjects" in said


def test_a_few_dozen_people_are_enough_to_centre_on(run, random):
    save("dlib.npz", off_centre(random, 30))
    run("enrol staff dlib.npz --key a.key --create --cosine-similarity 0.92")
    assert info(run)["centered"]


def test_an_offset_among_too_few_people_is_refused(run, random):
    save("dlib.npz", off_centre(random, 4))
    line = "enrol staff dlib.npz --key a.key --create --euclidean-distance 0.6"
    assert "10 people or more" in run(line, 2).stderr
    run(f"{line} --no-center")


def test_a_renewal_centres_a_gallery_that_never_was(run, random, matches):
    save("dlib.npz", off_centre(random, 40))
    run("enrol staff dlib.npz --key a.key --create --euclidean-distance 0.6 --no-center")
    run("renew staff dlib.npz --new-key b.key --euclidean-distance 0.6")
    assert info(run)["centered"] and matches("--key b.key", "dlib.npz") == ids(40)


def test_enrolling_again_drops_no_group(staff, run):
    run("subject update staff 007 --group banned")
    run("enrol staff faces.npz --key a.key --group day")
    assert run("subject show staff 007 --json").records[0]["groups"] == ["banned", "day"]


def test_a_misspelt_group_is_an_error_and_an_empty_one_is_announced(staff, run):
    run("subject update staff 007 --group london")
    line = "identify staff probes.npy --key a.key --group"
    assert "did you mean 'london'" in run(f"{line} London", 2).stderr
    assert "Nobody in 'staff' is in the group 'paris'" in run(f"{line} paris").stderr
    assert "Nobody" not in run(f"{line} london").stderr


def test_restore_says_what_it_undoes_and_lists_what_it_repeats(staff, run, matches):
    run("backup a.backup")
    run("delete staff 007 --yes")
    run("subject suspend staff s01")
    run("subject update staff s02 --group banned")
    said = run("restore a.backup --data plain").stderr
    assert "which was made at 20" in said and "--audit-folder" in said
    listed = run("restore a.backup --data full --audit-folder data --json").records
    assert [(each["subject"], each["outcome"].split()[0]) for each in listed] == [
        ("007", "deleted"),
        ("s01", "suspended"),
        ("s02", "as"),
    ]
    assert matches("--key a.key --data full") == [None] * 3
    lines = [
        json.loads(line) for path in Path("data").glob("audit-*") for line in path.read_text().splitlines()
    ]
    kinds = [{"deleted", "suspended", "resumed", "regrouped", "threshold"} & line.keys() for line in lines]
    assert kinds == [{"threshold"}, set(), {"deleted"}, {"suspended"}, {"regrouped"}]


def test_restore_names_a_drop_a_renewal_a_threshold_and_a_revoked_token(staff, run):
    run("enrol visitors faces.npz --key a.key --create --cosine-similarity 0.7")
    run("token create door --role identify")
    run("backup a.backup")
    run("drop visitors --yes")
    run("token revoke door")
    run("renew staff faces.npz --new-key b.key")
    run("configure staff --threshold 500")
    said = run("restore a.backup --data restored --audit-folder data").stderr
    for words in ("'visitors' was dropped later", "under its old key", "threshold of 500", "revoked: 'door'"):
        assert words in said


def test_restore_names_a_gallery_that_the_backup_lacks(staff, run):
    with next(Path("data").glob("*.tail")).open("r+b") as file:
        file.write(b"rot")
    run("backup a.backup --skip-damaged")
    assert "lacks the gallery 'staff'" in run("restore a.backup --data restored").stderr


def test_a_renewal_that_is_told_not_to_centre_still_checks_its_labels(run, random):
    save("dlib.npz", faces := off_centre(random, 40))
    run("enrol staff dlib.npz --key a.key --create --euclidean-distance 0.6 --no-center")
    save("shifted.npz", np.roll(faces, 1, axis=0))
    said = run("renew staff shifted.npz --key a.key --new-key b.key --no-center", 1).stderr
    assert "labels do not agree" in said


def test_a_renewal_says_that_calibration_is_due(people, run, random):
    np.save("strangers.npy", faces_like(random, 1000))
    run("calibrate staff strangers.npy --fpir 0.01 --key a.key")
    assert "is due" in run("renew staff people.npz --new-key b.key").stderr


def test_a_strangers_several_rows_count_once(people, run, random):
    save("strangers.npz", faces_like(random, 800), ids(400, "visitor") * 2)
    assert run("calibrate staff strangers.npz --fpir 0.01 --key a.key --json").records[0]["probes"] == 400


def test_many_images_of_one_person_are_no_offset(run, random):
    save("people.npz", captures_of(random, faces_like(random, 1)[[0] * 30]), ["ann"] * 30)
    run(CREATE)
    assert not info(run)["centered"]


PLUG_IN = """
import numpy as np, veildex

class Pairs(veildex.Scheme):
    name = "pairs-of-the-commands"

    def __init__(self, key, dimension, *, count=1024):
        super().__init__(dimension, symbols=count)
        places = np.frombuffer(key.stream(8 * count, "p"), "<u4") % dimension
        self.left, self.right = places.reshape(2, count)

    def encode(self, unit):
        return unit[:, self.left] > unit[:, self.right]
"""


def test_a_plug_in_scheme_enrols_and_identifies(run, matches, monkeypatch):
    def forget():
        del sys.modules["my_pairs"], veildex.protection.scheme.DEFINED["pairs-of-the-commands"]

    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("my_pairs.py").write_text(PLUG_IN)
    run(
        "enrol staff faces.npz --key a.key --create --scheme my_pairs:Pairs --parameter count=512 "
        "--cosine-similarity 0.7"
    )
    with veildex.open("data") as client:
        probe = veildex.KeyRing(veildex.Key.load("a.key")).probe(np.load("probes.npy")[0])
        assert client.gallery("staff").identify(probe).match.subject == "007"
    forget()
    assert "--plugin MODULE" in run("identify staff probes.npy --key a.key", 2).stderr
    assert matches("--key a.key --plugin my_pairs") == ["007", "s01", None]
    forget()
