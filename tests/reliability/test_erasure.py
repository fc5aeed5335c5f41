"""After an erasure no byte of the folder, LMDB's free pages included, holds a trace of the subject."""

import shutil
import time
from contextlib import closing, nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import veildex
from reliability import formats, harness
from reliability.harness import failing_at, segment_files, state_of
from support import Server, external, random_templates
from veildex.calls import Call
from veildex.v1 import gallery_pb2
from veildex_server.engine import enrolment, maintenance
from veildex_server.storage import draft

OLD, NEW = external(256, name="old"), external(256, name="new")
CROWD = [f"person-{number:05d}" for number in range(3000)]
VICTIM, GROUP, ATTRIBUTE = "victim-7f3a", "ward-91c2", "born-55e1"
PERSONAL = {"id", "group", "attribute"}
BIOMETRIC = {"row in a block", "row in a tail", "planes", "tree nodes", "leaves", "bins"}


@pytest.fixture
def db(folder, no_background):
    with veildex.open(folder) as db:
        yield db


def populate(db, folder, random):
    """Returns the gallery and the victim's traces."""
    gallery, own = db.create_gallery("g", OLD, tree=True), random_templates(random, 2, OLD)
    batch = veildex.Templates.concatenate([random_templates(random, len(CROWD), OLD), own[0]])
    details = {"groups": [[]] * len(CROWD) + [[GROUP]], "attributes": [{}] * len(CROWD) + [{"a": ATTRIBUTE}]}
    gallery.enrol([*CROWD, VICTIM], batch, **details)
    db.compact()
    gallery.enrol(
        [VICTIM, "neighbour"], veildex.Templates.concatenate([own[1], random_templates(random, 1, OLD)])
    )

    ((_, sections),) = formats.bundles(next(folder.glob("*.block")).read_bytes())
    stored = np.frombuffer(sections["templates"], np.uint8).reshape(len(batch), -1)
    row = int(np.flatnonzero((stored == own.bits[0]).all(axis=1))[0])
    # The victim's bit of each plane, with its neighbours'. Taking a row out shifts all that follow it.
    first = min(max(row // 8 - 8, 0), len(batch) // 8 - 16) * 8
    window = np.unpackbits(stored[first : first + 128], axis=1)
    block = next(each for _, each in state_of(db).galleries["g"].segments() if each.block).block
    return gallery, {
        "id": [VICTIM.encode()],
        "group": [GROUP.encode()],
        "attribute": [ATTRIBUTE.encode()],
        "row in a block": [own.bits[0].tobytes()],
        "row in a tail": [own.bits[1].tobytes()],
        "planes": [np.packbits(plane, bitorder="little").tobytes() for plane in window.T[::8]],
        "tree nodes": [nodes.tobytes() for nodes in block.tree.nodes],
        "leaves": [leaves.tobytes() for leaves in block.tree.leaves],
        "bins": [block.bin_starts.tobytes()],
    }


def found(folder, traces):
    """The kinds of trace in any file that is not all zeros."""
    data = b"".join(filter(any, (path.read_bytes() for path in folder.rglob("*") if path.is_file())))
    return {kind for kind, needles in traces.items() if any(needle in data for needle in needles)}


def renew(db, gallery, random, subjects):
    gallery.begin_renewal(NEW)
    gallery.renew(subjects, random_templates(random, len(subjects), NEW))


def replace(db, gallery, random):
    gallery.enrol(VICTIM, random_templates(random, 1, OLD), replace=True)


def fail_to_enrol_again(db, gallery, random):
    with failing_at("commit.before_catalog"), pytest.raises(veildex.StorageError):
        gallery.enrol(VICTIM, random_templates(random, 1, OLD))
    gallery.delete(VICTIM)


@pytest.mark.parametrize(
    "change, kept",
    [
        (lambda db, gallery, random: gallery.delete(VICTIM), set()),
        (fail_to_enrol_again, set()),
        (replace, PERSONAL),
        (lambda db, gallery, random: renew(db, gallery, random, [VICTIM]), PERSONAL),
        (lambda db, gallery, random: db.drop_gallery("g"), set()),
    ],
    ids=["delete", "failed write", "replace", "renew", "drop"],
)
def test_purge_leaves_no_trace(db, folder, random, change, kept):
    gallery, traces = populate(db, folder, random)
    assert found(folder, traces) == PERSONAL | BIOMETRIC
    change(db, gallery, random)
    assert found(folder, traces) >= (BIOMETRIC if db.galleries() else {"tree nodes"})
    db.purge()
    assert found(folder, traces) == kept
    assert db.check() == []


def test_finishing_a_renewal_erases_the_old_format(db, folder, random):
    gallery, traces = populate(db, folder, random)
    renew(db, gallery, random, CROWD)
    assert found(folder, traces) == PERSONAL | BIOMETRIC
    assert gallery.finish_renewal(drop_pending=True) == 2
    assert found(folder, traces) == set()


def test_old_details_are_erased(db, folder, random):
    gallery, traces = populate(db, folder, random)
    gallery.update(VICTIM, groups=[], attributes={})
    gallery.rename(VICTIM, to="somebody")
    assert found(folder, traces) >= PERSONAL
    db.purge()
    assert not found(folder, traces) & PERSONAL


def leave_by_sync(gallery):
    gallery.sync([*CROWD, "neighbour"])


def leave_by_enrolments(gallery):
    for id in gallery.subject(VICTIM).enrolments:
        gallery.delete_enrolment(id)


def leave_by_renewal(gallery):
    renew(None, gallery, np.random.default_rng(1), [*CROWD, "neighbour"])
    gallery.finish_renewal(drop_pending=True)


@pytest.mark.parametrize(
    "leave",
    [
        lambda gallery: gallery.delete(VICTIM),
        lambda gallery: gallery.update(VICTIM, expires_at=time.time() - 1),
        leave_by_sync,
        leave_by_enrolments,
        leave_by_renewal,
    ],
    ids=["delete", "expiry", "sync", "last enrolment", "renewal"],
)
def test_aliases_marks_and_times_go_with_their_subject(db, folder, random, monkeypatch, leave):
    gallery, traces = populate(db, folder, random)
    with monkeypatch.context() as patch:
        patch.setattr(enrolment, "time", SimpleNamespace(time=lambda: 1234567891))
        gallery.enrol("alias-c04d", random_templates(random, 1, OLD))
    gallery.merge("alias-c04d", into=VICTIM)
    gallery.update(VICTIM, expires_at=4123456789.25)
    gallery.adjudicate(different=[(CROWD[5], VICTIM), (VICTIM, "applicant-e77b"), (CROWD[5], CROWD[6])])
    db.compact()
    traces |= {"alias": [b"alias-c04d"], "applicant": [b"applicant-e77b"]}
    traces |= {"expiry": [b"4123456789"], "enrolled at": [b"1234567891"]}
    assert found(folder, traces) >= PERSONAL | {"alias", "applicant", "expiry", "enrolled at"}
    leave(gallery)
    db.purge()
    assert found(folder, traces) == set()
    assert gallery.subject(CROWD[5]).distinct_from == [CROWD[6]]


def test_deleting_an_applicant_erases_their_id_from_the_marks(db, folder, random):
    gallery, _ = populate(db, folder, random)
    gallery.mark_distinct(CROWD[5], "applicant-e77b")
    assert gallery.delete("applicant-e77b", missing_ok=True) == 0
    db.purge()
    assert found(folder, {"applicant": [b"applicant-e77b"]}) == set()


def test_closing_erases(db, folder, random):
    gallery, traces = populate(db, folder, random)
    gallery.delete(VICTIM)
    assert found(folder, traces) == PERSONAL | BIOMETRIC
    db.close()
    assert found(folder, traces) == set()


def test_a_crash_at_any_step_of_an_erasure_does_not_cancel_it(db, tmp_path, folder, random, monkeypatch):
    gallery, traces = populate(db, folder, random)
    gallery.delete(VICTIM)
    crashes = [shutil.copytree(folder, tmp_path / "before")]
    with monkeypatch.context() as patch:
        patch.setattr(
            harness.disk,
            "failpoint",
            lambda _: crashes.append(shutil.copytree(folder, tmp_path / str(len(crashes)))),
        )
        db.purge()
    assert found(crashes[0], traces) == PERSONAL | BIOMETRIC
    for crash in crashes:
        veildex.open(crash).close()
        assert found(crash, traces) == set()


def test_a_server_erases_by_its_deadline_also_what_was_owed_at_a_kill(db, folder, random):
    _, traces = populate(db, folder, random)
    db.gallery("g").delete(VICTIM)
    crash = shutil.copytree(folder, folder.with_name("crash"))
    assert found(crash, traces) == PERSONAL | BIOMETRIC
    with Server(crash, "--erasure-deadline-s", "0.2") as server, server.connect() as remote:
        for last in (False, True):
            for _ in range(600):
                if "veildex_erasure_age_seconds 0.0\n" in server.metrics():
                    break
                time.sleep(0.05)
            assert found(crash, traces) == set()
            if not last:
                traces["id"].append(CROWD[0].encode())
                assert found(crash, traces) == {"id"}
                remote.gallery("g").delete(CROWD[0])


def test_a_subject_deleted_during_a_compaction_is_erased_from_its_block(db, folder, random):
    gallery, traces = populate(db, folder, random)
    with failing_at("compaction.before_swap", lambda: gallery.delete(VICTIM, missing_ok=True)):
        db.compact()
    assert VICTIM not in gallery.subjects()
    assert found(folder, traces) >= PERSONAL
    db.purge()
    assert found(folder, traces) == set()


def test_erasing_one_subject_rewrites_only_the_blocks_that_held_them(db, folder, random):
    gallery = db.create_gallery("g", OLD)
    for block in range(3):
        gallery.enrol([VICTIM if block else "other", *CROWD], random_templates(random, len(CROWD) + 1, OLD))
    gallery.enrol("late", random_templates(random, 1, OLD))
    before = {
        path: (path.stat().st_ino, VICTIM.encode() in path.read_bytes()) for path in segment_files(folder)
    }
    gallery.delete(VICTIM)
    db.purge()
    assert [held for _, held in before.values()] == [False, True, True, False]
    for path, (inode, held) in before.items():
        assert not path.exists() if held else path.stat().st_ino == inode
    assert len(segment_files(folder)) == 4


def test_purge_waits_for_a_backup_that_still_maps_the_block(db, folder, random, monkeypatch):
    gallery, _ = populate(db, folder, random)
    with closing(db._transport.call(Call("Backup", gallery_pb2.BackupRequest(), sink=id))) as backup:
        next(backup)
        gallery.delete(VICTIM)
        with monkeypatch.context() as patch, pytest.raises(veildex.DeadlineError, match="still reads"):
            patch.setattr(maintenance, "_READERS_WAIT_S", 0)
            db.purge()
    db.purge()


def test_an_error_in_hand_does_not_hold_up_a_purge(db, folder, random, monkeypatch):
    monkeypatch.setattr(maintenance, "_READERS_WAIT_S", 2)
    gallery, traces = populate(db, folder, random)
    errors = []
    for call in (
        lambda: gallery.delete("nobody"),
        lambda: gallery.enrol("x", random_templates(random, 1, NEW)),
    ):
        with pytest.raises(veildex.VeildexError) as raised:
            call()
        errors.append(raised.value)
    gallery.delete(VICTIM)
    db.purge()
    assert found(folder, traces) == set()


def test_a_suspension_rewrites_no_block_and_a_later_deletion_still_does(db, folder, random):
    gallery, templates = db.create_gallery("g", OLD), random_templates(random, len(CROWD) + 1, OLD)
    gallery.enrol([VICTIM, *CROWD], templates)
    traces = {"id": [VICTIM.encode()], "row in a block": [templates.bits[0].tobytes()]}
    assert found(folder, traces) == set(traces)
    blocks = list(folder.glob("*.block"))
    for change in (gallery.suspend, gallery.resume, gallery.suspend):
        change(VICTIM)
        db.purge()
        assert list(folder.glob("*.block")) == blocks and state_of(db).unerased_since is None
    gallery.delete(VICTIM)
    db.purge()
    assert found(folder, traces) == set()


@pytest.mark.parametrize(
    "change, gone",
    [
        (lambda gallery: gallery.update(VICTIM, groups=[]), "group"),
        (lambda gallery: gallery.update(VICTIM, attributes={}), "attribute"),
        (
            lambda gallery: [gallery.move_enrolment(id, to="x") for id in gallery.subject(VICTIM).enrolments],
            "id",
        ),
    ],
)
def test_each_detail_that_is_removed_is_erased(db, folder, random, change, gone):
    gallery, traces = populate(db, folder, random)
    change(gallery)
    db.purge()
    assert found(folder, traces) & PERSONAL == PERSONAL - {gone}


def test_a_suspension_that_was_lifted_is_erased(db, folder, random):
    gallery, _ = populate(db, folder, random)
    gallery.suspend(VICTIM)
    db.compact()
    gallery.resume(VICTIM)
    db.purge()
    files = [formats.bundles(path.read_bytes(), formats.TAIL_ALIGNMENT) for path in segment_files(folder)]
    assert not any(row[-1] for bundles in files for _, sections in bundles for row in formats.rows(sections))


@pytest.mark.parametrize(
    "change",
    [
        lambda db, gallery, random: gallery.calibrate(random_templates(random, 400, OLD), fpir=0.01),
        lambda db, gallery, random: gallery.calibrate(
            random_templates(random, 400, OLD), fpir=0.01, keep_strangers=True
        ),
        lambda db, gallery, random: gallery.configure(threshold=60),
        lambda db, gallery, random: (
            gallery.begin_renewal(NEW, threshold=9),
            gallery.finish_renewal(drop_pending=True),
        ),
        lambda db, gallery, random: db.drop_gallery("g"),
    ],
    ids=["calibration", "other strangers", "fixed threshold", "renewal", "drop"],
)
@pytest.mark.parametrize("removal_fails", [False, True], ids=["at once", "after a failure"])
def test_kept_strangers_are_erased(db, folder, random, change, removal_fails):
    gallery, _ = populate(db, folder, random)
    strangers = random_templates(random, 400, OLD)
    traces = {"strangers": [row.tobytes() for row in strangers.bits]}
    gallery.calibrate(strangers, fpir=0.01)
    assert found(folder, traces) == set()
    gallery.calibrate(strangers, fpir=0.01, keep_strangers=True)
    db.purge()
    assert found(folder, traces) == {"strangers"}
    with failing_at("commit.before_unlink") if removal_fails else nullcontext():
        change(db, gallery, random)
    assert db.check() == []
    if removal_fails:
        db.close()  # which erases only if that is owed
    assert found(folder, traces) == set()


def test_kept_strangers_are_not_stored_in_the_order_of_their_file(db, folder, random):
    gallery, _ = populate(db, folder, random)
    strangers, stored = random_templates(random, 400, OLD), set()
    for order in (np.arange(400), random.permutation(400)):
        gallery.calibrate(strangers[order], fpir=0.01, keep_strangers=True)
        stored.add(next(folder.glob("*.strangers")).read_bytes())
    assert len(stored) == 1


def test_an_erased_block_is_given_up_whoever_still_refers_to_it(db, folder, random):
    def is_mapped():
        return str(block) in Path("/proc/self/maps").read_text()

    gallery, _ = populate(db, folder, random)
    (block,), forgotten = folder.glob("*.block"), state_of(db)
    assert is_mapped() and gallery.search_many(random_templates(random, 100, OLD))
    gallery.delete(VICTIM)
    db.purge()
    assert forgotten.galleries and not is_mapped()


def test_a_backup_reads_its_own_moment_to_the_end(db, folder, random):
    _, traces = populate(db, folder, random)
    parts = db._transport.call(Call("Backup", gallery_pb2.BackupRequest(), sink=id))
    data = next(parts).data
    db.drop_gallery("g")
    assert traces["row in a block"][0] in data + b"".join(part.data for part in parts)


def test_tiny_galleries_stay_tiny(folder, random):
    wide = external(2048)
    with veildex.open(folder) as db:
        for number in range(20):
            gallery = db.create_gallery(str(number), wide)
            gallery.enrol(["a", "b", "c"], random_templates(random, 3, wide))
            gallery.enrol("d", random_templates(random, 1, wide))
            gallery.delete("a")
        db.purge()
    with veildex.open(folder) as db:
        db.compact()
    assert sum(path.stat().st_size for path in segment_files(folder)) == 20 * 4096


@pytest.mark.parametrize(("seconds_later", "is_erased"), [(1700, False), (1900, True), (-60, True)])
def test_erasure_is_due_half_a_deadline_after_the_first_deletion_or_if_the_clock_goes_back(
    db, folder, random, monkeypatch, seconds_later, is_erased
):
    gallery, traces = populate(db, folder, random)
    gallery.delete(VICTIM)
    now = time.time() + seconds_later
    for module in (maintenance, draft):
        monkeypatch.setattr(module, "time", SimpleNamespace(time=lambda: now, monotonic=time.monotonic))
    gallery.delete(CROWD[0])
    db._transport.engine._maintenance._erase_if_due()
    assert found(folder, traces) == (set() if is_erased else PERSONAL | BIOMETRIC)


def test_an_enrolment_during_an_erasure_is_kept(db, random):
    gallery = db.create_gallery("g", OLD)
    gallery.enrol([VICTIM, "neighbour"], random_templates(random, 2, OLD))
    gallery.delete(VICTIM)
    with failing_at(
        "compaction.before_swap", lambda: gallery.enrol("late", random_templates(random, 1, OLD))
    ):
        db.purge()
    assert gallery.subjects() == ["late", "neighbour"]


def test_a_deletion_during_an_erasure_is_still_owed_afterwards(db, folder, random):
    gallery, traces = populate(db, folder, random)
    gallery.delete(CROWD[0])
    with failing_at("compaction.before_swap", lambda: gallery.delete(VICTIM, missing_ok=True)):
        db.purge()
    assert found(folder, traces) >= PERSONAL
    db.close()
    assert found(folder, traces) == set()


def test_a_rewrite_that_fails_leaves_no_second_copy(db, folder, random):
    populate(db, folder, random)[0].delete(CROWD[0])
    for failpoint in ("compaction.before_swap", "commit.before_catalog", "catalog.before_rename"):
        with failing_at(failpoint), pytest.raises(veildex.StorageError):
            db.purge()
        harness.assert_no_garbage(db, folder)


def test_a_damaged_gallery_holds_up_no_other_erasure_and_is_erased_once_dropped(db, folder, random):
    rotten = db.create_gallery("rotten", OLD, tree=True)
    rotten.enrol(CROWD[:2500], random_templates(random, 2500, OLD))
    db.compact()
    ((_, rotten_segment),) = state_of(db).galleries["rotten"].segments()
    rotten_traces = {"tree nodes": [nodes.tobytes() for nodes in rotten_segment.block.tree.nodes]}
    rotten_block = next(folder.glob("*.block"))
    gallery = db.create_gallery("g", OLD, tree=True)
    gallery.enrol([*CROWD, VICTIM], random_templates(random, len(CROWD) + 1, OLD))
    db.compact()
    ((_, segment),) = state_of(db).galleries["g"].segments()
    traces = {"id": [VICTIM.encode()], "tree nodes": [nodes.tobytes() for nodes in segment.block.tree.nodes]}
    rotten.delete(CROWD[0])
    gallery.delete(VICTIM)
    harness.flip(rotten_block, 5000)
    with pytest.raises(veildex.DamageError, match="erasure cannot finish"):
        db.purge()
    assert (found(folder, traces), found(folder, rotten_traces)) == (set(), {"tree nodes"})
    assert str(rotten_block) not in Path("/proc/self/maps").read_text()
    db.drop_gallery("rotten")
    db.purge()
    assert not rotten_block.exists() and found(folder, rotten_traces) == set()


@pytest.mark.parametrize("by", ["opening", "purging"])
def test_what_an_interrupted_write_left_is_removed(db, folder, random, by):
    db.create_gallery("g", OLD).enrol("neighbour", random_templates(random, 1, OLD))
    if by == "opening":
        db.close()
    (tail,) = folder.glob("*.tail")
    leftovers = [
        tail.name,
        "catalog.fresh",
        *(f"0000009999.{kind}" for kind in ("block", "tail", "strangers")),
    ]
    for name in leftovers:
        with (folder / name).open("ab") as file:
            file.write(f"left in {name}".encode())
    traces = {name: [f"left in {name}".encode()] for name in leftovers}
    assert found(folder, traces) == set(leftovers)
    veildex.open(folder).close() if by == "opening" else db.purge()
    assert found(folder, traces) == set()


def test_rows_whose_commit_failed_are_cut_from_their_tail_at_once(db, folder, random):
    gallery = db.create_gallery("g", OLD)
    gallery.enrol("neighbour", random_templates(random, 1, OLD))
    with failing_at("commit.before_catalog"), pytest.raises(veildex.StorageError):
        gallery.enrol(VICTIM, random_templates(random, 1, OLD))
    assert found(folder, {"id": [VICTIM.encode()]}) == set()


def test_one_who_was_refused_leaves_no_trace_beside_those_admitted(db, folder, random):
    gallery, faces = db.create_gallery("g", OLD, threshold=30), random_templates(random, 2, OLD)
    gallery.enrol("known", faces[0])
    gallery.enrol_if_new_many([VICTIM, "new"], faces, groups=[[GROUP], ["day"]])
    assert found(folder, {"id": [VICTIM.encode()], "group": [GROUP.encode()]}) == set()


def test_a_request_id_is_not_stored_as_it_was_given(db, folder, random):
    db.create_gallery("g", OLD).enrol("a", random_templates(random, 1, OLD), request_id=VICTIM)
    assert found(folder, {"id": [VICTIM.encode()]}) == set()


def test_a_former_id_is_erased_though_every_dead_row_has_a_live_copy(db, folder, random):
    gallery = db.create_gallery("g", OLD)
    gallery.enrol([*CROWD, VICTIM], random_templates(random, len(CROWD) + 1, OLD))
    gallery.suspend(CROWD[0])
    gallery.rename(VICTIM, to="somebody")
    db.purge()
    assert found(folder, {"id": [VICTIM.encode()]}) == set()


def test_strangers_whose_commit_failed_are_not_kept(db, folder, random):
    gallery, _ = populate(db, folder, random)
    with failing_at("commit.before_catalog"), pytest.raises(veildex.StorageError):
        gallery.calibrate(random_templates(random, 400, OLD), fpir=0.01, keep_strangers=True)
    assert not list(folder.glob("*.strangers"))
