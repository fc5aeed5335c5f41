"""Power loss at any moment, also after I/O errors and restarts."""

import copy
import itertools
import random
import shutil
import sys

import pytest

import veildex
from reliability import harness, power
from reliability.harness import SEED, amount, report
from reliability.model import Workload, close_anyway
from support import missing
from veildex_server.storage import disk

STEPS = 25
NEEDED = {
    "block in new_file",
    "tail in write",
    "tail in new_file",
    "folder in _write_rows",
    "lmdb in LMDB's commit",
    "fresh in LMDB's commit",
    "folder in _use_fresh_catalog",
    "folder in sync_parents",
    "folder in _recover",
    "file in private_file",
    "folder in private_file",
}
# Two guard against LMDB failing midway through a commit, which is not simulated. The third makes the
# cutting off of a failed write last, which opening the folder does again.
PRECAUTIONS = {"lmdb in _recover", "lmdb in _roll_back", "tail in _trim_tails"}
AUDIT_LOG = {"jsonl in sync", "folder in sync"}  # which these tests do not read


def wrecks_of_one_life(root, seed, skipped, kinds):
    """Wrecks, each with the workload and the last backup's world as they were at that moment."""
    chance, workload, wrecks, backed_up = random.Random(seed), Workload(seed), [], None
    folder = root / "made" / "data"

    def moment(share=0.1):
        if chance.random() < share:
            then = copy.copy(workload)
            then.ids = dict(then.ids)
            wrecks.append((simulated.wreck(), then, backed_up))

    def failpoint(name):
        moment()
        if workload.pending and chance.random() < (0.3 if name == "catalog.before_folder_sync" else 0.02):
            harness.io_error()

    root.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        simulated = power.Disk(root, chance, patch.setattr, moment, skipped)
        patch.setattr(disk, "failpoint", failpoint)
        db = veildex.open(folder)
        plans = [[None], [None], [None], ["purge", "delete"]]  # A delete syncs no folder of its own accord.
        for number, kind in enumerate(kind for _ in range(STEPS) for kind in chance.choice(plans)):
            try:
                workload.do(db, workload.plan(kind) or workload.plan())
            except veildex.StorageError:
                while workload.pending:
                    close_anyway(db)
                    try:
                        db = veildex.open(folder)
                    except veildex.StorageError:
                        continue
                    workload.verify(db)
            if number == STEPS - 1:
                db.backup(folder / "copy")
                backed_up = workload.world
            moment(0.5)
        close_anyway(db)
        simulated.close()
    kinds |= simulated.kinds
    shutil.rmtree(root)
    return wrecks


def lose_power(tmp_path, count, skipped=None):
    """Returns the kinds of sync that were seen."""
    kinds, root, place = set(), tmp_path / "root", tmp_path / "wreck"
    lives = (wrecks_of_one_life(root, f"{SEED}/{life}", skipped, kinds) for life in itertools.count())
    for wreck, workload, backed_up in itertools.islice(itertools.chain.from_iterable(lives), count):
        power.unpack(wreck, place)
        folder = place / "made" / "data"
        with veildex.open(folder) as db:
            workload.verify(db)
            harness.assert_no_garbage(db, folder)
        if backed_up is not None:
            veildex.restore(folder / "copy", place / "restored")
            workload.world = backed_up
            with veildex.open(place / "restored") as db:
                workload.verify(db)
        shutil.rmtree(place)
    return kinds


@pytest.fixture(autouse=True)
def no_real_syncs(small, monkeypatch):
    if sys.platform != "linux":
        missing("Linux's /proc")
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


def test_nothing_acknowledged_is_lost_with_the_power(tmp_path):
    count = amount(200, 1000)
    assert lose_power(tmp_path, count) - PRECAUTIONS - AUDIT_LOG == NEEDED
    report("power", losses=count)


@pytest.mark.parametrize("skipped", sorted(NEEDED))
def test_that_test_fails_without_any_one_sync(tmp_path, skipped):
    with pytest.raises((AssertionError, veildex.DamageError, veildex.FolderError, veildex.InputFileError)):
        lose_power(tmp_path, 1000, skipped)
