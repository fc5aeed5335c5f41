"""A file of biometric data appears whole or not at all, and a killed writer leaves nothing behind."""

import errno
import os
import signal
import subprocess
import sys

import pytest

import veildex
from support import external, missing, random_templates
from veildex.output import private_file

# The process kills itself at the last moment before its file would get a name: when it is synced.
KILLED_WRITER = """
import os, signal, sys, threading, veildex

def die(descriptor):
    if threading.current_thread() is threading.main_thread():  # The others sync the data folder.
        os.kill(os.getpid(), signal.SIGKILL)

db, path = veildex.open(sys.argv[1]), sys.argv[2]
os.fsync = die
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def kill_during(tmp_path, folder, random):
    with veildex.open(tmp_path / "data") as db:
        db.create_gallery("staff", external()).enrol(["a", "b"], random_templates(random, 2, external()))

    def run(statement):
        command = [sys.executable, "-c", KILLED_WRITER + statement, tmp_path / "data", folder / "file"]
        assert subprocess.run(command).returncode == -signal.SIGKILL

    return run


@pytest.fixture
def nameless_files(folder):
    try:
        os.close(os.open(folder, os.O_TMPFILE | os.O_WRONLY))
    except (AttributeError, OSError):
        missing("a file system with O_TMPFILE")


@pytest.fixture(params=["as it is", "no O_TMPFILE", "O_TMPFILE refused", "no links"])
def any_system(request, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EPERM, "Operation not permitted")

    if request.param == "O_TMPFILE refused":
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY, raising=False)  # as an old kernel reads it
    elif request.param != "as it is":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    if request.param == "no links":
        monkeypatch.setattr(os, "link", refuse)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    "statement", ["db.backup(path)", "db.gallery('staff').export(path)", "veildex.Key.generate().save(path)"]
)
def test_a_killed_writer_leaves_nothing(nameless_files, kill_during, folder, statement):
    kill_during(statement)
    assert contents(folder) == {}


def test_a_killed_overwrite_leaves_only_the_old_file(nameless_files, kill_during, folder):
    (folder / "file").write_bytes(b"old")
    kill_during("db.backup(path, overwrite=True)")
    assert contents(folder) == {"file": b"old"}


def test_where_a_draft_needs_a_name_the_next_write_removes_it(kill_during, folder):
    kill_during("vars(os).pop('O_TMPFILE', None); db.backup(path)")
    assert len(contents(folder)) == 1
    with private_file(folder / "next") as file:
        file.write(b"next")
    assert contents(folder) == {"next": b"next"}


def test_a_draft_that_is_being_written_is_spared(any_system, folder):
    with private_file(folder / "slow") as slow:
        slow.write(b"slow")
        slow.flush()
        with private_file(folder / "quick") as quick:
            quick.write(b"quick")
    assert contents(folder) == {"slow": b"slow", "quick": b"quick"}


def test_a_file_is_private_and_is_replaced_whole(any_system, folder):
    for text in "old\n", "né\n":
        with private_file(folder / "file", text=True, overwrite=text != "old\n") as file:
            file.write(text)
        assert contents(folder) == {"file": text.encode()}
        assert (folder / "file").stat().st_mode & 0o777 == 0o600
    with pytest.raises(KeyboardInterrupt), private_file(folder / "file", overwrite=True) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert contents(folder) == {"file": "né\n".encode()}


def test_a_file_that_appears_meanwhile_is_not_overwritten(any_system, folder):
    with pytest.raises(veildex.AlreadyExistsError), private_file(folder / "file") as file:
        file.write(b"ours")
        (folder / "file").write_bytes(b"theirs")
    assert contents(folder) == {"file": b"theirs"}


def test_a_key_is_never_overwritten(tmp_path):
    (key := veildex.Key.generate()).save(path := tmp_path / "staff.key")
    with pytest.raises(veildex.AlreadyExistsError, match="is a key"), private_file(path, overwrite=True):
        pass
    assert veildex.Key.load(path).id == key.id
