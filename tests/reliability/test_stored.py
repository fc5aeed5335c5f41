"""What a release has stored, every later one reads. Never make `stored/1` again: add `stored/2` beside it.

`python -m reliability.test_stored FOLDER`, run in tests/, makes the files of a new format.
"""

import hashlib
import shutil
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

import veildex
from reliability import formats, harness
from reliability.harness import state_of
from support import brute_force, listed, unpack
from veildex_server.engine import compaction
from veildex_server.storage import blocks, manifest, tails

STORED = Path(__file__).parent / "stored"
KEY = veildex.Key(hashlib.sha256(b"a key for tests, and for nothing else").digest())
PEOPLE, DELETED, RENEWED, THRESHOLD = 40, {3, 38}, {5, 6}, 20
EXPIRY = datetime(2200, 1, 1, tzinfo=UTC)


def protectors(key):
    return [veildex.Protector(key.derive(name), dimension=32, bits=64) for name in ("old", "new")]


def faces(people):
    streams = [hashlib.shake_256(b"face %d" % person).digest(32) for person in people]
    return np.array([list(stream) for stream in streams]) - 127.5


def make(target):
    tails._ROWS_MAX, blocks.TREE_ROWS_MIN, compaction._BLOCK_ROWS_MIN = 8, 16, 4
    harness.stop_background()
    target.mkdir(parents=True)
    KEY.save(target / "staff.key")
    old, new = protectors(KEY)
    with tempfile.TemporaryDirectory() as folder, veildex.open(folder) as db:
        staff = db.create_gallery("staff", old.format, threshold=THRESHOLD, tree=True)
        for people in (range(36), range(36, PEOPLE)):
            db.compact()
            details = {
                "groups": [[f"site {p % 2}"] for p in people],
                "attributes": [{"n": str(p)} for p in people],
            }
            staff.enrol([f"é{person}" for person in people], old.protect(faces(people)), **details)
        staff.delete(*(f"é{person}" for person in DELETED))
        staff.suspend("é7")
        staff.begin_renewal(new.format)
        staff.renew([f"é{person}" for person in sorted(RENEWED)], new.protect(faces(sorted(RENEWED))))
        db.backup(target / "staff.backup")
        db._transport.engine._store._trim_tails()
        shutil.copytree(folder, target / "folder", ignore=shutil.ignore_patterns("reserve", "audit-*"))
    make_calibrated(target, keep_strangers=True)
    make_adjudicated(target)


def make_adjudicated(target):
    """An alias, marks and an expiry, after a renewal from templates."""
    old, new = protectors(KEY)
    with tempfile.TemporaryDirectory() as folder:
        with veildex.open(folder) as db:
            register = db.create_gallery("register", old.format, threshold=THRESHOLD)
            enrolments = register.enrol(list("aébc"), old.protect(faces(range(4))))
            register.adjudicate(same=[("a", "é")], different=[("a", "b"), ("c", "applicant")])
            register.update("c", expires_at=EXPIRY)
            register.begin_renewal(new.format)
            register.renew(list("aabc"), new.protect(faces(range(4))), from_enrolments=enrolments)
            register.finish_renewal()
            db.backup(target / "adjudicated.backup")
        shutil.copytree(folder, target / "adjudicated", ignore=shutil.ignore_patterns("reserve", "audit-*"))


def make_calibrated(target, **options):
    """A calibration, and the request id of an enrolment whose subject was then deleted."""
    old = protectors(KEY)[0]
    with tempfile.TemporaryDirectory() as folder:
        with veildex.open(folder) as db:
            gallery = db.create_gallery("door", old.format)
            gallery.enrol([f"é{person}" for person in range(1, 9)], old.protect(faces(range(1, 9))))
            gallery.calibrate(old.protect(faces(range(100, 200))), fpir=0.1, **options)
            gallery.enrol("leaver", old.protect(faces([0])), request_id="import-1")
            gallery.delete("leaver")
            db.backup(target / "calibrated.backup")
        shutil.copytree(folder, target / "calibrated", ignore=shutil.ignore_patterns("reserve", "audit-*"))


def assert_answers(db, key):
    old, new = protectors(key)
    staff, living = db.gallery("staff"), sorted(set(range(PEOPLE)) - DELETED)
    assert staff.formats == [old.format, new.format]
    assert staff.pending_renewal() == sorted(f"é{person}" for person in living if person not in RENEWED)
    assert staff.subject("é7") == veildex.Subject("é7", [8], ["site 1"], {"n": "7"}, True)
    assert staff.subject("é6").enrolments == [PEOPLE + 2]
    for person in range(PEOPLE):
        probes, expected = [each.probe(faces([person])) for each in (old, new)], []
        for protector, probe, people in zip(
            (old, new), probes, (set(living) - RENEWED - {7}, RENEWED), strict=True
        ):
            people = sorted(people)
            ids = [PEOPLE + 1 + people.index(p) if p in RENEWED else p + 1 for p in people]
            stored = unpack(protector.protect(faces(people)))
            expected += brute_force([f"é{p}" for p in people], ids, stored, unpack(probe)[0], 100)
        expected.sort(key=lambda hit: (hit[2], hit[0]))
        assert listed(staff.search(probes, k=100)) == expected
        if expected[0][2] == 0:
            for options in ({"strategy": "tree", "recall": 0.9}, {"strategy": "bins"}):
                assert staff.identify(probes, **options).match[:3] == expected[0]
    assert db.check() == []


@pytest.mark.parametrize("version", range(1, manifest.FORMAT_VERSION + 1))
def test_a_stored_folder_backup_and_key_give_the_same_answers(tmp_path, folder, no_background, version):
    stored = STORED / str(version)
    key = veildex.Key.load(stored / "staff.key")
    with veildex.open(shutil.copytree(stored / "folder", folder)) as db:
        tail, block = sorted(
            state_of(db).galleries["staff"].collections[0].segments, key=lambda s: len(s.rows)
        )
        assert block.block.tree and block.dead_count and not tail.block and tail.dead_count
        assert_answers(db, key)
    with veildex.open(folder) as db:  # now that closing has rewritten it
        assert_answers(db, key)
    veildex.restore(stored / "staff.backup", tmp_path / "restored")
    with veildex.open(tmp_path / "restored") as db:
        assert_answers(db, key)


@pytest.mark.parametrize("version", range(1, manifest.FORMAT_VERSION + 1))
def test_a_stored_calibration_and_request_id_still_hold(tmp_path, folder, monkeypatch, version):
    monkeypatch.setattr("veildex_server.storage.receipts.LIFE_S", 1e10)
    old = protectors(KEY)[0]
    veildex.restore(STORED / str(version) / "calibrated.backup", tmp_path / "restored")
    for path in (tmp_path / "restored", shutil.copytree(STORED / str(version) / "calibrated", folder)):
        with veildex.open(path) as db:
            door = db.gallery("door")
            before = door.info()
            assert (before.fpir, before.kept_strangers, before.calibration_due) == (
                0.1,
                100 * (version > 1),
                "",
            )
            if path == folder:
                assert door.enrol("leaver", old.protect(faces([0])), request_id="import-1") == [9]
                assert "leaver" not in door.subjects()
            door.enrol(map(str, range(300)), old.protect(faces(range(300, 600))))
            assert door.info().threshold < before.threshold and db.check() == []


@pytest.mark.parametrize("version", range(2, manifest.FORMAT_VERSION + 1))
def test_stored_verdicts_and_expiries_still_hold(tmp_path, folder, version):
    veildex.restore(STORED / str(version) / "adjudicated.backup", tmp_path / "restored")
    for path in (tmp_path / "restored", shutil.copytree(STORED / str(version) / "adjudicated", folder)):
        with veildex.open(path) as db:
            register = db.gallery("register")
            assert register.subject("a") == veildex.Subject("a", [5, 6], [], {}, False, None, ["é"], ["b"])
            assert register.subject("c") == veildex.Subject(
                "c", [8], [], {}, False, EXPIRY, [], ["applicant"]
            )
            assert all(register.export_subject("a").enrolled_at.values())
            assert register.info().renewals_from_templates == 1 and db.check() == []


def test_format_1_survives_a_crash_at_any_step_of_its_first_writes(
    tmp_path, folder, no_background, monkeypatch
):
    def crash(failpoint):
        crashes.append(shutil.copytree(folder, tmp_path / f"crash{len(crashes)}"))

    crashes = []
    with monkeypatch.context() as patch:
        patch.setattr(harness.disk, "failpoint", crash)
        with veildex.open(shutil.copytree(STORED / "1" / "folder", folder)) as db:
            db.gallery("staff").adjudicate(same=[("é1", "alias")], different=[("é1", "é2")])
            assert db.gallery("staff").export_subject("é1").enrolled_at == {2: None}
    verdicts = set()
    for path in crashes:
        with veildex.open(path) as db:
            subject = db.gallery("staff").subject("é1")
            verdicts.add((*subject.aliases, *subject.distinct_from))
            assert db.gallery("staff").info().templates == PEOPLE - len(DELETED) and db.check() == []
    assert verdicts == {(), ("alias", "é2")}


def test_the_documented_format_is_enough_to_read_the_rows():
    old, found = protectors(KEY)[0], {}
    for path in harness.segment_files(STORED / "1" / "folder"):
        for facts, sections in formats.bundles(path.read_bytes(), formats.TAIL_ALIGNMENT):
            if facts["format_id"] == old.format.id:
                found |= {subject: bits for bits, _, subject, *_ in formats.rows(sections)}
    assert found == {f"é{person}": old.protect(faces([person])).bits.tobytes() for person in range(PEOPLE)}


def test_a_newer_format_is_refused_untouched(tmp_path, folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "FORMAT_VERSION", manifest.FORMAT_VERSION + 1)
        with veildex.open(folder) as db:
            db.backup(tmp_path / "backup")
    (stray := folder / "0000000001.block").touch()
    with pytest.raises(veildex.FolderError, match="upgrade veildex"):
        veildex.open(folder)
    assert stray.exists()
    with pytest.raises(veildex.FolderError, match="upgrade veildex"):
        veildex.restore(tmp_path / "backup", tmp_path / "restored")


if __name__ == "__main__":
    make(Path(sys.argv[1]))
