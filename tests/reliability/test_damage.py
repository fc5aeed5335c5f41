"""Flipped bits, and truncated, missing or misplaced files: named, and never a crash or a wrong answer."""

import itertools
import os
import random
import re
import shutil
import time
from dataclasses import replace
from itertools import product

import lmdb
import pytest

import veildex
from reliability import formats, harness
from reliability.harness import SEED, amount, flip, report, segment_files, state_of
from reliability.model import Workload, assert_answers, close_anyway, contents, format_of, templates
from support import random_templates
from veildex_server.engine.engine import Engine


@pytest.fixture
def workload(folder, small):
    """Two galleries with trees, mapped blocks, tails and dead rows, in a folder that a crash left."""
    workload, source = Workload(SEED), folder.with_name("source")
    with veildex.open(source) as db:
        for kind in ("create", "create"):
            workload.do(db, workload.plan(kind))
        while min(len(each.rows) for each in workload.world.values()) < 80:
            workload.do(db, workload.plan("enrol_many"))
        for name, gallery in workload.world.items():
            gallery.tree = True
            db.gallery(name).configure(tree=True)
        db.compact()
        while len(list(source.glob("*.tail"))) < 2:
            for kind in ("delete_enrolment", "enrol", "regroup"):
                workload.do(db, workload.plan(kind))
        shutil.copytree(source, folder)
    return workload


def largest_block(db, name="a"):
    block = max(
        (each for _, each in state_of(db).galleries[name].segments()), key=lambda each: len(each.rows)
    )
    assert block.block.mapping is not None
    return block


def assert_refused_by_name(db, workload, *clues):
    """One gallery is refused, and the other serves."""
    (name,) = [name for name in db.galleries() if state_of(db).galleries[name].damage]
    with pytest.raises(veildex.DamageError) as raised:
        db.gallery(name)
    for clue in (repr(name), *clues):
        assert clue in str(raised.value)
        assert clue in db.check()[0]
    with pytest.raises(veildex.DamageError):
        contents(db)  # A backup does not leave it out in silence.
    db.drop_gallery(name)
    (sound,) = db.galleries()
    assert contents(db)[0] == {sound: workload.world[sound]}
    assert_answers(db, {sound: workload.world[sound]})


def copies(folder, count):
    copy = folder.with_name("copy")
    for _ in range(count):
        shutil.copytree(folder, copy)
        yield copy
        shutil.rmtree(copy)


def meaningful_bytes(path):
    """All of a block, and the bundles of a tail without their padding."""
    data, at, found = path.read_bytes(), 0, []
    while any(data[at : at + 8]):
        size = formats.HEADER.unpack_from(data, at)[1]
        found += range(at, at + size)
        at += size + -size % formats.TAIL_ALIGNMENT
    return found


def test_a_damaged_file_is_named_at_the_start(folder, workload):
    chance, count = random.Random(SEED), amount(60, 2000)
    for copy in copies(folder, count):
        path = chance.choice(segment_files(copy))
        places = meaningful_bytes(path)
        match chance.choice(["flip", "flip", "header", "cut", "empty", "remove", "swap"]):
            case "flip":
                flip(path, chance.choice(places), chance.randrange(8))
            case "header":
                flip(path, chance.randrange(formats.HEADER.size), chance.randrange(8))
            case "cut":
                os.truncate(path, chance.choice(places))
            case "empty":
                os.truncate(path, 0)
            case "remove":
                path.unlink()
            case "swap":
                shutil.copy(chance.choice([other for other in segment_files(copy) if other != path]), path)
        before = segment_files(copy)
        with veildex.open(copy) as db:
            assert segment_files(copy) == before  # Nothing is swept that might be mended.
            assert_refused_by_name(db, workload, path.name)
    report("damage", files=count)


def test_a_flipped_bit_in_any_record_of_the_catalog_is_named(folder, workload):
    with (
        lmdb.open(str(folder / "catalog.lmdb"), subdir=False, lock=False) as catalog,
        catalog.begin() as reading,
    ):
        records = [(key, value) for key, value in reading.cursor() if key[:1] in b"gs"]
    kinds = {key[:1] + key[9:10]: (key, value) for key, value in records}
    assert kinds.keys() == {b"g", b"sb", b"sd", b"st"}
    for copy, (key, value) in zip(copies(folder, len(kinds)), kinds.values(), strict=True):
        catalog = lmdb.open(str(copy / "catalog.lmdb"), subdir=False, lock=False)
        with catalog, catalog.begin(write=True) as writing:
            writing.put(key, value[:-1] + bytes([value[-1] ^ 1]))
        with veildex.open(copy) as db:
            assert_refused_by_name(db, workload, "checksum in the catalog")


def test_damage_anywhere_in_the_catalog_is_harmless_or_named(folder, workload):
    chance, data = random.Random(SEED), (folder / "catalog.lmdb").read_bytes()
    used = [at for at, byte in enumerate(data) if byte]
    structure = [at for at in range(len(data)) if at % 4096 < (152 if at < 8192 else 32)]
    outcomes = dict.fromkeys(["harmless", "folder_refused", "gallery_refused", "reported"], 0)
    for copy in copies(folder, amount(150, 6000)):
        if chance.random() < 0.1:
            os.truncate(copy / "catalog.lmdb", chance.randrange(1, len(data)))
        else:
            flip(copy / "catalog.lmdb", chance.choice(chance.choice([used, structure])), chance.randrange(8))
        try:
            db = veildex.open(copy)
        except veildex.DamageError as error:
            assert "catalog.lmdb" in str(error)
            assert len(segment_files(copy)) == len(segment_files(folder))
            outcomes["folder_refused"] += 1
            continue
        with db:
            findings = db.check()  # A rotten key in a branch page hides a record from lookups alone.
            if any(each.damage for each in state_of(db).galleries.values()):
                assert_refused_by_name(db, workload)
                outcomes["gallery_refused"] += 1
            else:
                outcomes["reported" if findings else "harmless"] += 1
                db.purge()
                workload.verify(db)
        veildex.open(copy).close()
    report("damage to the catalog", **outcomes)
    assert outcomes["folder_refused"] and outcomes["gallery_refused"]


@pytest.mark.parametrize("page", [0, 1])
def test_lmdb_cannot_fall_back_on_an_earlier_commit_unnoticed(folder, workload, page):
    for copy, bit in zip(copies(folder, 8), range(8), strict=True):
        flip(copy / "catalog.lmdb", page * 4096 + 144, bit)  # the transaction id of a meta page
        try:
            with veildex.open(copy) as db:
                workload.verify(db)
        except veildex.DamageError as error:
            assert "catalog.lmdb" in str(error)


def test_an_old_or_missing_catalog_does_not_sweep_the_templates_away(folder, workload):
    old = (folder / "catalog.lmdb").read_bytes()
    with veildex.open(folder) as db:
        workload.do(db, workload.plan("enrol_many"))
    files = segment_files(folder)
    (folder / "catalog.lmdb").write_bytes(old)
    with pytest.raises(veildex.DamageError, match="older than the last write"):
        veildex.open(folder)
    (folder / "catalog.lmdb").unlink()
    with pytest.raises(veildex.FolderError, match="no catalog"):
        veildex.open(folder)
    assert segment_files(folder) == files


def test_a_lost_file_is_not_replaced_by_another_gallerys(folder, small):
    with veildex.open(folder) as db:
        db.create_gallery("visitors", format_of("key"))
        db.create_gallery("staff", format_of("key")).enrol("ada", templates([b"a" * 16], "key"))
    segment_files(folder)[0].unlink()
    with veildex.open(folder) as db:
        db.gallery("visitors").enrol("eve", templates([b"e" * 16], "key"))
    with veildex.open(folder) as db, pytest.raises(veildex.DamageError, match="is missing"):
        db.gallery("staff")


def test_a_mended_file_brings_its_gallery_back(folder, workload):
    path = segment_files(folder)[0]
    flip(path, 100)
    db = veildex.open(folder)
    with pytest.raises(veildex.DamageError, match="erasure cannot finish"):
        db.purge()
    close_anyway(db)
    flip(path, 100)
    with veildex.open(folder) as db:
        workload.verify(db)


COPIERS = {
    "compact": lambda db: (db.gallery("a").configure(tree=False), db.compact()),
    "purge": lambda db: db.purge(),
    "backup": contents,
    "export": lambda db: db.gallery("a").export_rows(id),
}


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("how", ["flip", "cut"])
def test_rows_that_rot_while_mapped_never_get_a_fresh_checksum(folder, workload, copier, how):
    db = veildex.open(folder)
    block = largest_block(db)
    db.gallery("a").delete_enrolment(int(block.rows.enrolments[block.live_rows()[-1]]))
    path = folder / block.file_name
    flip(path, formats.HEADER.size) if how == "flip" else os.truncate(path, 100)
    with pytest.raises(veildex.DamageError):
        COPIERS[copier](db)
    assert path.name in db.check()[0]
    close_anyway(db)
    with veildex.open(folder) as db:
        assert_refused_by_name(db, workload, path.name)


def test_a_rotten_row_that_was_moved_does_not_outlive_the_evidence(folder, small):
    db = veildex.open(folder)
    gallery = db.create_gallery("a", format_of("key"))
    gallery.enrol("ada", templates([bytes([row]) * 16 for row in range(100)], "key"))
    flip(folder / largest_block(db).file_name, formats.HEADER.size)
    gallery.suspend("ada")  # Every row is copied, and the block has none left alive.
    with pytest.raises(veildex.DamageError, match="fails its checksum"):
        db.compact()
    close_anyway(db)


def test_a_block_of_junk_under_the_map_crashes_nothing_and_invents_nobody(folder, workload):
    chance, model = random.Random(f"not the templates' {SEED}"), workload.world["a"]
    for copy in copies(folder, amount(5, 200)):
        with veildex.open(copy) as db:
            path, gallery = copy / largest_block(db).file_name, db.gallery("a")
            with path.open("r+b") as file:
                size = path.stat().st_size
                file.write(chance.choice([bytes(size), b"\xff" * size, chance.randbytes(size)]))
            probes = templates(list(model.rows), model.keys[0])
            for options in [
                {},
                {"strategy": "bins"},
                *({"strategy": s, "recall": 0.9} for s in ("sieve", "tree")),
            ]:
                results = gallery.identify_many(probes, **options)
                for (owner, _), result in zip(model.rows.values(), results, strict=True):
                    assert {each.subject for each in result.candidates} <= {owner}
                assert len(gallery.search_many(probes, **options)) == len(probes)
            assert gallery.subjects() == sorted(model.details)
            gallery.delete(*model.details)
            assert path.name in db.check()[0]
            assert_refused_by_name(db, workload, path.name)


def test_the_scheduled_check_finds_rot_unasked(folder, workload, monkeypatch):
    monkeypatch.undo()
    harness.shrink(monkeypatch.setattr, background=True)
    with veildex.open(folder) as db:
        db.compact()
        db.purge()
        name = largest_block(db).file_name
    engine = Engine(folder, erasure_deadline_s=0.1, scrub_interval_s=0.01)
    try:
        flip(folder / name, 100)
        for _ in range(3000):
            if damage := engine._store.state.galleries["a"].damage:
                break
            time.sleep(0.01)
        assert damage == f"{name} fails its checksum"
    finally:
        engine.close()


def test_a_damaged_gallery_does_not_hold_up_the_compaction_of_others(folder, workload, monkeypatch):
    with veildex.open(shutil.copytree(folder, folder.with_name("copy"))) as db:
        flip(folder / largest_block(db).file_name, 100)
    monkeypatch.undo()
    harness.shrink(monkeypatch.setattr, background=True)
    monkeypatch.setattr("veildex_server.engine.maintenance._RETRY_S", 3600)
    engine = Engine(folder, erasure_deadline_s=0.001)  # An erasure is overdue, and cannot finish.
    try:
        engine._writer.write(lambda draft: draft.put(replace(draft.state.gallery("b"), tree=False)))
        for _ in range(3000):
            segments = [each for _, each in engine._store.state.gallery("b").segments()]
            if done := all(each.block and not each.block.tree for each in segments):
                break
            time.sleep(0.01)
        assert done
    finally:
        with pytest.raises(veildex.DamageError, match="erasure cannot finish"):
            engine.close()


@pytest.mark.parametrize("how", ["flip", "remove"])
def test_a_catalog_lost_while_open_stops_writes_but_not_a_backup(folder, workload, how):
    db, path = veildex.open(folder), folder / "catalog.lmdb"
    flip(path, 16) if how == "flip" else path.unlink()
    assert "catalog.lmdb" in db.check()[0]
    with pytest.raises(veildex.StorageError, match="take a backup"):
        workload.plan("enrol").run(db)
    workload.settle(contents(db))
    close_anyway(db)


def test_a_damaged_backup_restores_nothing(tmp_path, folder, workload):
    chance, path = random.Random(SEED), tmp_path / "backup"
    with veildex.open(folder) as db:
        db.backup(path)
    data, ends = path.read_bytes(), [0]
    while ends[-1] < len(data):
        ends.append(ends[-1] + -(-formats.HEADER.unpack_from(data, ends[-1])[1] // 8) * 8)
    flipped = [at + chance.randrange(100) for at in chance.choices(ends[:-1], k=amount(30, 1000))]
    for damaged in [
        *(data[:end] for end in [*ends[:-1], len(data) - 1]),
        *(data[:start] + data[end:] for start, end in itertools.pairwise(ends)),
        *(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in flipped if at < len(data)),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(veildex.DamageError, match="nothing was restored"):
            veildex.restore(path, tmp_path / "restored")
        assert not (tmp_path / "restored").exists()


@pytest.mark.parametrize("noticed", [True, False], ids=["at opening", "not yet"])
def test_the_sound_galleries_can_be_backed_up_on_request(tmp_path, folder, workload, noticed):
    db = veildex.open(folder)
    flip(folder / largest_block(db).file_name, formats.HEADER.size)
    if noticed:
        close_anyway(db)
        db = veildex.open(folder)
    with pytest.raises(veildex.DamageError):
        db.backup(tmp_path / "backup")
    assert db.backup(tmp_path / "backup", skip_damaged=True) == ["a"]
    close_anyway(db)
    assert veildex.restore(tmp_path / "backup", tmp_path / "restored").missing == ["a"]
    with veildex.open(tmp_path / "restored") as restored:
        assert contents(restored)[0] == {"b": workload.world["b"]}


def test_damaged_strangers_are_named(folder, random):
    with veildex.open(folder) as db:
        gallery = db.create_gallery("a", format_of("key"))
        gallery.enrol("ada", random_templates(random, 1, format_of("key")))
        gallery.calibrate(random_templates(random, 400, format_of("key")), fpir=0.01, keep_strangers=True)
        flip(path := next(folder.glob("*.strangers")), 100)
        assert db.check() == [f"gallery 'a': {path.name} fails its checksum"]


@pytest.mark.parametrize("key", [b"ga", b"gb"])
def test_dropping_a_gallery_whose_record_has_a_wrong_size_harms_no_other(folder, workload, key):
    """LMDB would close the gap by the sizes in the record's header, and so cut into its neighbours."""
    data = (folder / "catalog.lmdb").read_bytes()
    headers = [found.start() - 8 for found in re.finditer(b"(?<=\x02\x00)" + key, data)]
    for copy, (byte, bit) in zip(copies(folder, 6), product((0, 6), range(3)), strict=True):
        for header in headers:
            flip(copy / "catalog.lmdb", header + byte, bit)
        try:
            db = veildex.open(copy)
        except veildex.DamageError:  # Even its pages do not add up.
            continue
        with db:
            assert_refused_by_name(db, workload)
