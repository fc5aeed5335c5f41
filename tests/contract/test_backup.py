"""Backups and exports hold what was live at one moment, and come back whole."""

import stat

import numpy as np
import pytest

import veildex
from support import external, random_templates
from veildex.files import Layout, read_batches


@pytest.fixture
def filled(gallery, templates):
    gallery.enrol([f"s{row // 2}" for row in range(2500)], templates[:2500], groups="day")
    gallery.enrol("late", templates[2500], attributes={"name": "Zoë"})
    gallery.enrol("departed", templates[2501])
    gallery.delete("departed", "s9")
    gallery.suspend("s3")
    return gallery


def test_restored_backup_gives_the_same_answers(client, filled, templates, random, tmp_path):
    other = client.create_gallery("other", external(33), threshold=3, tree=True)
    other.enrol("x", random_templates(random, 1, external(33)))
    other.begin_renewal(external(40, name="next"), threshold=4)
    client.backup(tmp_path / "backup")
    assert stat.S_IMODE((tmp_path / "backup").stat().st_mode) == 0o600
    assert b"departed" not in (data := (tmp_path / "backup").read_bytes()) and b"late" in data
    assert templates.bits[18].tobytes() not in data and templates.bits[20].tobytes() in data
    veildex.restore(tmp_path / "backup", tmp_path / "restored")
    with veildex.open(tmp_path / "restored") as restored:
        staff, probes = restored.gallery("staff"), templates[[6, 18, 20, 2500, 2501]]
        assert [r.candidates for r in staff.search_many(probes)] == [
            r.candidates for r in filled.search_many(probes)
        ]
        assert staff.subject("s3") == filled.subject("s3")
        assert restored.gallery("other").pending_renewal() == ["x"]
        assert restored.check() == []


def test_bad_restores_and_backups_change_nothing(client, filled, tmp_path):
    client.backup(tmp_path / "backup")
    whole = (tmp_path / "backup").read_bytes()
    with pytest.raises(veildex.AlreadyExistsError):
        client.backup(tmp_path / "backup")
    for size in (0, 10, len(whole) // 2, whole.rindex(b"veildex1"), len(whole) - 1):
        (tmp_path / "cut").write_bytes(whole[:size])
        with pytest.raises(veildex.DamageError, match="cut short"):
            veildex.restore(tmp_path / "cut", tmp_path / "restored")
        assert not (tmp_path / "restored").exists()
    veildex.restore(tmp_path / "backup", tmp_path / "restored")
    with pytest.raises(veildex.FolderError, match="new one"):
        veildex.restore(tmp_path / "backup", tmp_path / "restored")


def test_export_is_read_back(client, filled, templates, tmp_path):
    assert filled.export(tmp_path / "staff.jsonl") == 2499
    copy = client.create_gallery("copy", templates.format, threshold=60)
    copy.enrol_batches(
        veildex.Rows(b.subjects, veildex.Templates(b.values, b.format), b.groups, b.attributes, b.suspended)
        for b in read_batches([tmp_path / "staff.jsonl"], Layout())
    )
    assert copy.subjects(groups="day") == filled.subjects(groups="day")
    assert copy.subject("s3").suspended and copy.identify(templates[2500]).match.attributes == {"name": "Zoë"}


def test_exported_rows_keep_their_enrolments(filled, templates):
    batches = []
    filled.export_rows(batches.append)
    row = {
        id: bits for rows in batches for id, bits in zip(rows.enrolments, rows.templates.bits, strict=True)
    }
    assert len(row) == 2499
    assert np.array_equal([row[id] for id in filled.subject("s7").enrolments], templates.bits[14:16])
