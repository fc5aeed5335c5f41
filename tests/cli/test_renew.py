import numpy as np
import pytest

import veildex
from veildex_tools.cli import renew

RENEW = "renew staff faces.npz --new-key b.key"
FROM_TEMPLATES = "renew staff --from-templates --key a.key --new-key b.key"
RIGHT = ["007", "s01", None]


def save_part(rows):
    faces = np.load("faces.npz")
    np.savez("part.npz", embeddings=faces["embeddings"][rows], subjects=faces["subjects"][rows])


def test_renewal_retires_the_old_key(each_way, staff, run, matches):
    run(RENEW)
    assert matches("--key b.key") == RIGHT
    assert "wrong key" in run("identify staff probes.npy --key a.key", 1).stderr
    assert "this key already" in run(RENEW, 1).stderr


def test_it_resumes_and_keeps_a_subjects_rows_together(staff, run, matches, monkeypatch):
    np.savez("more.npz", embeddings=np.load("probes.npy")[:1], subjects=["007"])
    monkeypatch.setattr(renew, "_COMMIT_ROWS", 1)
    real = veildex.Gallery.renew

    def interrupted(*arguments, dry_run=False, **options):
        real(*arguments, dry_run=dry_run, **options)
        if not dry_run:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(veildex.Gallery, "renew", interrupted)
        run(f"{RENEW} more.npz", 130)
    assert len(run("renew staff --pending --json").records) == 19
    assert matches("--key a.key --key b.key") == RIGHT
    assert "new format too" in run("identify staff probes.npy --key a.key", 1).stderr
    run("key new c.key")
    assert "already in renewal" in run("renew staff faces.npz --new-key c.key", 1).stderr
    assert "Renewed 19 subjects" in run(f"{RENEW} more.npz").stderr
    [info] = run("info staff --json").records
    assert (info["subjects"], info["templates"], info["renewing"]) == (20, 21, False)


def test_those_left_out_are_dropped_only_on_request(staff, run, matches):
    save_part(slice(1, None))
    assert "1 subject pending" in run("renew staff part.npz --new-key b.key", 3).stderr
    assert run("renew staff --pending --json").records == [{"subject": "007"}]
    run("renew staff --cancel", 1)
    run("renew staff --drop-pending", 2)
    run("renew staff --drop-pending --yes")
    assert matches("--key b.key") == [None, "s01", None]


def test_bad_input_does_not_begin_a_renewal(staff, run):
    run("delete staff s05 --yes")
    assert "faces.npz, row 6" in run(RENEW, 4).stderr
    np.savez("zero.npz", embeddings=np.zeros((1, 64)), subjects=["007"])
    assert "zero.npz, row 1" in run(f"{RENEW} zero.npz --missing-ok", 2).stderr
    assert "threshold of its own" in run(f"{RENEW} --missing-ok --bits 512", 1).stderr
    assert "not in renewal" in run("renew staff --pending", 1).stderr
    run(f"{RENEW} --missing-ok")


def test_cancel(staff, run, matches):
    with veildex.open("data") as client:
        client.gallery("staff").begin_renewal(
            veildex.Protector(veildex.Key.load("b.key"), dimension=64).format
        )
    run("renew staff --cancel")
    assert matches() == RIGHT


@pytest.mark.parametrize("options", ["--scheme iom-grp", "--bits 512", "--model new"])
def test_more_than_the_key_may_change(staff, run, matches, options):
    run(f"{RENEW} {options} --cosine-similarity 0.7")
    name, value = options[2:].split()
    assert str(run("info staff --json").records[0][name]) == value
    assert matches("--key b.key") == RIGHT


def test_a_centre_and_the_threshold_carry_over(run, random):
    faces = random.standard_normal((120, 64)) + 2
    np.savez("faces.npz", embeddings=faces, subjects=np.arange(120).astype(str))
    run("enrol staff faces.npz --key a.key --create --cosine-similarity 0.95 --bits 512")
    [before] = run("info staff --json").records
    assert "--key FILE" in run(RENEW, 1).stderr
    run(f"{RENEW} --key a.key")
    [after] = run("info staff --json").records
    assert (after["bits"], after["threshold"]) == (512, before["threshold"])
    with veildex.open("data") as client:
        center = veildex.Protector.for_format(
            veildex.Key.load("b.key"), client.gallery("staff").formats[0]
        ).center
    assert np.allclose(center, (faces / np.linalg.norm(faces, axis=1, keepdims=True)).mean(axis=0), atol=1e-6)


def test_protected_templates_renew_with_no_key(staff, run, matches):
    run("protect faces.npz --key b.key --out b.jsonl")
    run("renew staff b.jsonl")
    assert matches("--key b.key") == RIGHT


def test_options_that_contradict_the_gallery_begin_no_renewal(staff, run):
    np.savez("wide.npz", embeddings=np.eye(1, 65), subjects=["007"])
    assert "each go alone" in run(f"{RENEW} --cancel", 2).stderr
    assert "--new-key FILE" in run("renew staff faces.npz", 2).stderr
    assert "name it with --model" in run("renew staff wide.npz --new-key b.key --threshold 500", 1).stderr
    assert not run("info staff --json").records[0]["renewing"]


def test_a_renewal_is_resumed_only_as_it_began(staff, run):
    save_part(slice(1, None))
    run("renew staff part.npz --new-key b.key", 3)
    run("protect faces.npz --key a.key --out old.jsonl")
    assert "but the options give 300" in run(f"{RENEW} --threshold 300", 1).stderr
    assert "but the options say 512" in run(f"{RENEW} --bits 512", 1).stderr
    assert "old.jsonl" in run("renew staff old.jsonl", 1).stderr
    assert run("renew staff --pending --json").records == [{"subject": "007"}]


def test_from_templates_asks_and_counts(each_way, staff, run, matches):
    asked = run(FROM_TEMPLATES, 2).stderr
    assert "has had 0 renewals from templates" in asked and "Renew 20 subjects" in asked
    assert not run("info staff --json").records[0]["renewing"]
    assert "Renewed 20 subjects" in run(f"{FROM_TEMPLATES} -y").stderr
    assert matches("--key b.key") == RIGHT
    assert "this key already" in run(f"{FROM_TEMPLATES} -y", 1).stderr
    run("key new c.key")
    again = run("renew staff --from-templates --key a.key --key b.key --new-key c.key -y").stderr
    assert "has had 1 renewal from templates" in again
    assert matches("--key c.key") == RIGHT


def test_from_templates_completes_a_renewal_and_changes_the_width(staff, run, matches):
    save_part(slice(5, None))
    run("renew staff part.npz --new-key b.key --bits 512 --cosine-similarity 0.7", 3)
    assert "Renewed 5 subjects" in run(f"{FROM_TEMPLATES} -y").stderr
    run("key new c.key")
    run("renew staff --from-templates --key b.key --new-key c.key -y --bits 1024 --cosine-similarity 0.5")
    [info] = run("info staff --json").records
    assert (info["bits"], info["threshold"]) == (1024, 341)  # 60 degrees of 180
    assert matches("--key c.key") == RIGHT


def test_from_templates_refuses_narrow_templates_unless_forced(run):
    run("enrol staff faces.npz --key a.key --create --cosine-similarity 0.7 --bits 128")
    assert "would be missed" in run(f"{FROM_TEMPLATES} -y", 1).stderr
    run(f"{FROM_TEMPLATES} -y --force")


def test_from_templates_refuses_what_it_cannot_honour(staff, run):
    for options, code, words in (
        ("faces.npz", 2, "leave out files"),
        ("--subject-column id", 2, "options for reading files"),
        ("--missing-ok --no-center", 2, "--missing-ok and --no-center"),
        ("--drop-pending", 2, "--drop-pending"),
        ("--secret b.key", 2, "--secret"),
        ("--cancel", 2, "each go alone"),
        ("--scheme iom-grp", 1, "'iom-grp'"),
        ("--model other", 1, "'other'"),
        ("--per-subject", 1, "per-subject"),
        ("--bits 512", 1, "threshold of its own"),
    ):
        assert words in run(f"{FROM_TEMPLATES} -y {options}", code).stderr
    assert "--key FILE" in run("renew staff --from-templates --new-key b.key -y", 2).stderr
    assert "--new-key FILE" in run("renew staff --from-templates --key a.key -y", 2).stderr
    assert not run("info staff --json").records[0]["renewing"]
    run("create bare --scheme external --bits 256")
    assert "'external'" in run("renew bare --from-templates --new-key b.key -y", 1).stderr
