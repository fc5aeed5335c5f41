"""A restore says what it undoes, and with the audit log repeats what must not be undone."""

import json
import shutil
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

import veildex
from operations.tools import bare, ending
from support import ROOT, Server, external, ids, random_templates

OLD, NEW = external(name="old"), external(name="new")


@pytest.fixture
def site(client, request, tmp_path, random):
    """A gallery of twelve with two templates each, and its backup."""
    log = tmp_path / "data"
    if "grpc" in request.node.name:
        log = request.getfixturevalue("shared_server").data
    elif "follower" in request.node.name:
        log = request.getfixturevalue("shared_cluster").leader().data
    gallery, faces = client.create_gallery("staff", OLD, threshold=60), random_templates(random, 24, OLD)
    gallery.enrol(ids(12) * 2, faces)
    gallery.suspend("s11")
    client.backup(tmp_path / "backup")

    def restore(name="restored", **options):
        return veildex.restore(tmp_path / "backup", tmp_path / name, **options or {"audit_folder": log})

    def admitted():
        with veildex.open(tmp_path / "restored") as restored:
            assert restored.check() == []
            results = restored.gallery("staff").identify_many(faces)
        return {int(result.match.subject[1:]) for result in results if result}

    return SimpleNamespace(
        gallery=gallery, faces=faces, restore=restore, admitted=admitted, folder=tmp_path, log=log
    )


def test_an_enrolment_id_is_never_given_again(site, random):
    def enrol_into(name):
        veildex.restore(site.folder / "backup", site.folder / name)
        with veildex.open(site.folder / name) as restored:
            return restored.gallery("staff").enrol(ids(500, "b"), random_templates(random, 500, OLD))

    given = [
        *site.gallery.enrol("a", random_templates(random, 1, OLD)),
        *enrol_into("one"),
        *enrol_into("two"),
    ]
    assert len(set(given)) == 1001 and max(given) < 2**53


def test_without_the_log_it_says_when_the_backup_was_made(site):
    site.gallery.delete("s0")
    report = site.restore(audit_folder=[])
    assert 0 <= (datetime.now(UTC) - report.made_at).total_seconds() < 600
    assert (report.later_writes, report.galleries[0].subjects, site.admitted()) == (None, 12, set(range(11)))


def test_later_deletions_and_suspensions_are_repeated_and_erased(site):
    gallery = site.gallery
    gallery.delete("s10")
    gallery.suspend("s1")
    gallery.suspend("s2")
    gallery.resume("s2")
    gallery.resume("s11")
    gallery.update("s3", groups="banned")
    gallery.delete_enrolment(gallery.subject("s4").enrolments[0])
    gallery.configure(threshold=55)
    [staff] = site.restore().galleries
    assert (staff.deleted, staff.suspended, staff.resumed) == (["s10"], ["s1"], ["s11", "s2"])
    assert (staff.subjects, staff.changed, staff.later_threshold) == (11, ["s3"], 55)
    stored = b"".join(path.read_bytes() for path in (site.folder / "restored").iterdir())
    assert b"s10\0" not in stored
    assert [bits.tobytes() in stored for bits in site.faces.bits[[10, 22, 4, 16]]] == [
        False,
        False,
        False,
        True,
    ]
    assert site.admitted() == set(range(12)) - {1, 10}


def test_they_are_repeated_across_a_replacement_a_merge_and_a_renewal(site, random):
    gallery = site.gallery
    gallery.enrol(["s0", "s5"], random_templates(random, 2, OLD), replace=True)
    gallery.merge("s1", into="s2")
    gallery.merge("s11", into="s6")
    gallery.begin_renewal(NEW, threshold=60)
    gallery.enrol("s8", random_templates(random, 1, NEW))
    renewed = [subject for subject in gallery.subjects() if subject not in ("s8", "s9")] * 2
    gallery.renew(renewed, random_templates(random, len(renewed), NEW))
    gallery.finish_renewal(drop_pending=True)
    for subject in ("s3", "s7"):
        gallery.delete_enrolment(gallery.subject(subject).enrolments[-1])
    gallery.delete("s0", "s2", "s3")
    gallery.suspend("s4")
    gallery.suspend("s8")
    [staff] = site.restore().galleries
    assert (staff.deleted, staff.suspended) == (["s0", "s1", "s2", "s3", "s9"], ["s11", "s4", "s6", "s8"])
    assert staff.renewed and "s5" in staff.changed and site.admitted() == {5, 7, 10}


def test_a_drop_is_repeated_and_a_namesake_is_not_confused(client, site, random):
    client.drop_gallery("staff")
    client.create_gallery("staff", OLD).enrol("s0", site.faces[0])
    assert site.restore().galleries[0].dropped
    with veildex.open(site.folder / "restored") as restored:
        assert restored.galleries() == []
    (site.folder / "backup").unlink()
    client.backup(site.folder / "backup")
    [staff] = site.restore("again").galleries
    assert (staff.dropped, staff.subjects) == (False, 1)


def test_another_servers_log_is_refused(site, random):
    with veildex.open(site.folder / "elsewhere") as other:
        gallery = other.create_gallery("staff", OLD)
        gallery.enrol(ids(30_000), random_templates(random, 30_000, OLD))
        gallery.delete(*ids(30_000))
    with pytest.raises(veildex.InputFileError, match="another data folder's"):
        site.restore(audit_folder=site.folder / "elsewhere")
    assert not (site.folder / "restored").exists()
    assert site.restore(audit_folder=[site.folder / "elsewhere", site.log]).galleries[0].deleted == []


def test_a_folder_with_no_log_is_refused(site):
    with pytest.raises(veildex.InvalidInputError, match="has no audit log"):
        site.restore(audit_folder=site.folder)
    assert not (site.folder / "restored").exists()


def test_a_revoked_secret_is_not_restored_with_its_face(embedded_client, tmp_path, random):
    protector, face = (
        veildex.Protector(veildex.Key(bytes(32)), dimension=64, per_subject=True),
        random.normal(size=64),
    )
    gallery = embedded_client.create_gallery("vault", protector.format, threshold=500)
    gallery.enrol("ann", protector.protect(face, secret="stolen card"))
    embedded_client.backup(tmp_path / "backup")
    gallery.enrol("ann", protector.protect(face, secret="new card"), replace=True)
    report = veildex.restore(tmp_path / "backup", tmp_path / "restored", audit_folder=tmp_path / "data")
    assert report.galleries[0].deleted == ["ann"]


def test_revoked_tokens_stay_revoked_in_an_older_file_of_tokens(tmp_path):
    with Server(tmp_path / "data") as server, server.connect() as client:
        secrets = {name: client.create_token(name, "search") for name in ("kept", "revoked", "rotated")}
        secrets["admin"] = server.token
        client.backup(tmp_path / "backup")
        shutil.copy(server.data / "tokens.json", tmp_path)
        client.revoke_token("revoked")
        client.rotate_token("rotated")
        client.rotate_token("admin")
    report = veildex.restore(tmp_path / "backup", tmp_path / "restored", audit_folder=server.data)
    assert report.revoked_tokens == ["admin", "revoked", "rotated"]
    shutil.copy(tmp_path / "tokens.json", tmp_path / "restored")
    with Server(tmp_path / "restored") as server, bare(server) as start:
        secrets["new admin"] = server.token
        working = {
            name for name, secret in secrets.items() if ending(start("ListGalleries", [b""], secret)) == "OK"
        }
    assert working == {"kept", "new admin"}


def test_kept_strangers_are_restored(client, site, random):
    site.gallery.calibrate(random_templates(random, 400, OLD), fpir=0.01, keep_strangers=True)
    client.backup(site.folder / "backup", overwrite=True)
    site.restore()
    with veildex.open(site.folder / "restored") as restored:
        assert restored.gallery("staff").info().kept_strangers == 400


def test_a_suspension_or_group_that_came_with_an_enrolment_is_not_forgotten(site, random):
    faces = random_templates(random, 2, OLD)
    site.gallery.enrol_batches([veildex.Rows(["s1"], faces[0], suspended=[True])])
    site.gallery.enrol("s2", faces[1], groups="banned")
    [staff] = site.restore().galleries
    assert (staff.suspended, staff.changed) == (["s1"], ["s2"])


def test_a_merge_is_listed_as_undone(site):
    site.gallery.merge("s1", into="s2")
    assert site.restore().galleries[0].changed == ["s1", "s2"]


def test_a_subject_is_followed_through_several_replacements(site, random):
    for _ in range(3):
        site.gallery.enrol("s0", random_templates(random, 1, OLD), replace=True)
    site.gallery.delete("s0")
    assert site.restore().galleries[0].deleted == ["s0"]


def test_a_face_stays_suspended_though_its_former_subject_was_resumed(site):
    moved, _ = site.gallery.subject("s11").enrolments
    site.gallery.move_enrolment(moved, to="other")
    site.gallery.resume("s11")
    [staff] = site.restore().galleries
    assert (staff.suspended, staff.resumed) == (["s11"], []) and 11 not in site.admitted()


def test_only_writes_that_were_made_after_the_backup_count(site):
    with pytest.raises(veildex.SubjectNotFoundError):
        site.gallery.delete("nobody")
    for _ in range(2):
        site.gallery.delete("s0", request_id="once")
    assert site.restore().later_writes == 1


def test_the_logs_of_several_folders_and_days_are_read_in_the_order_of_the_writes(site):
    def write_log(folder, day, *lines):
        (site.folder / folder).mkdir(exist_ok=True)
        (site.folder / folder / f"audit-{day}.jsonl").write_text("\n".join(lines))

    def line(like, moment):
        return json.dumps(like | {"time": moment}, separators=(",", ":"))

    site.gallery.suspend("s1")
    site.gallery.resume("s1")
    site.gallery.delete("s2")
    text = "".join(path.read_text() for path in sorted(site.log.glob("audit-*")))
    suspension, resumption, deletion = (
        [json.loads(each) for each in text.splitlines() if f'"{field}"' in each][-1]
        for field in ("suspended", "resumed", "deleted")
    )
    cut_short_by_a_crash = line(deletion, "2090-01-01T12:00:00.000Z")[:-1]
    write_log("first", "2090-01-01", line(resumption, "2090-01-01T11:00:00.000Z"), cut_short_by_a_crash)
    write_log("second", "2090-01-02", line(suspension, "2090-01-02T10:00:00.000Z"))
    [staff] = site.restore(audit_folder=[site.folder / "first", site.folder / "second"]).galleries
    assert (staff.suspended, staff.deleted) == ([], [])
    assert staff.resumed == ["s1"]


def test_a_retry_stands_in_for_a_line_that_a_crash_lost(site):
    site.gallery.suspend("s1", request_id="first")
    site.gallery.resume("s1")
    site.gallery.delete("s2", request_id="second")
    site.gallery.suspend("s1", request_id="first")
    site.gallery.delete("s2", request_id="second")
    (log := site.folder / "log").mkdir()
    for path in site.log.glob("audit-*"):
        lines = path.read_text().splitlines(keepends=True)
        (log / path.name).write_text("".join(x for x in lines if '"deleted"' not in x or '"repeated"' in x))
    report = site.restore(audit_folder=log)
    [staff] = report.galleries
    assert (staff.deleted, staff.suspended, staff.resumed, report.later_writes) == (["s2"], [], ["s1"], 3)


def test_an_id_is_not_given_again_under_a_clock_that_is_wrong(site, random, monkeypatch):
    lost = site.gallery.enrol("a", random_templates(random, 1, OLD))
    monkeypatch.setattr("veildex_server.engine.restoration.time", SimpleNamespace(time=lambda: 0))
    site.restore()
    with veildex.open(site.folder / "restored") as restored:
        assert restored.gallery("staff").enrol("b", random_templates(random, 1, OLD)) > lost


def test_a_folder_whose_galleries_were_all_dropped_is_still_refused(site):
    with veildex.open(site.folder / "used") as used:
        used.create_gallery("g", OLD).enrol("a", site.faces[0])
        used.drop_gallery("g")
    with pytest.raises(veildex.FolderError, match="new one"):
        site.restore("used")


def test_a_log_and_backup_of_the_first_release_are_understood(tmp_path):
    """Its lines say neither which gallery of a name they are about, nor what became of the enrolments."""

    def line(method, *enrolments):
        fields = {"time": "2026-06-01T09:00:00.000Z", "method": method, "gallery": "door", "code": "OK"}
        return json.dumps(fields | {"enrolments": enrolments}, separators=(",", ":")) + "\n"

    backup = ROOT / "tests/reliability/stored/1/calibrated.backup"
    veildex.restore(backup, tmp_path / "plain")
    with veildex.open(tmp_path / "plain") as plain:
        door = plain.gallery("door")
        leaver, regrouped = (door.subject(id) for id in door.subjects()[:2])
    (tmp_path / "audit-2026-06-01.jsonl").write_text(
        line("DropGallery")
        + line("CreateGallery")
        + line("DeleteSubjects", *leaver.enrolments)
        + line("UpdateSubject", *regrouped.enrolments)
    )
    [restored] = veildex.restore(backup, tmp_path / "restored", audit_folder=tmp_path).galleries
    assert (restored.dropped, restored.deleted, restored.changed) == (False, [leaver.id], [regrouped.id])
