"""What any good tool does, mostly seen from outside its process."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import termios
import time
from importlib.metadata import version
from pathlib import Path

import click
import numpy as np
import pytest

from support import ROOT, VEILDEX, lfw_path
from veildex_tools import cli
from veildex_tools.cli import reference

HEAVY = ("numba", "lmdb", "veildex_server", "pyarrow", "scipy", "h5py", "pandas", "matplotlib", "tqdm")
COMMANDS = list(reference.commands(click.Context(cli.veildex, info_name="veildex")))


def without(modules, line):
    """Run a command where importing any of `modules` fails."""
    code = f"import sys; sys.modules.update(dict.fromkeys({modules})); import veildex.__main__"
    return subprocess.run([sys.executable, "-c", code, *line.split()], capture_output=True, text=True)


def test_the_reference_is_current():
    assert (ROOT / "docs" / "commands.md").read_text() == reference.page(), "run `make docs`"


@pytest.mark.parametrize("context", COMMANDS, ids=lambda context: context.command_path)
def test_help_has_an_example(context):
    assert context.command_path in context.get_help().partition("\n")[2]


def test_version_and_completion(run):
    assert run("--version").stdout == f"veildex {version('veildex')}\n"
    asked = {"_VEILDEX_COMPLETE": "bash_complete", "COMP_WORDS": "veildex ident", "COMP_CWORD": "1"}
    assert subprocess.check_output(VEILDEX, env=os.environ | asked) == b"plain,identify\n"


def test_help_and_a_remote_info_import_nothing_heavy(remote, staff):
    assert "identify" in without(HEAVY, "--help").stdout
    assert json.loads(without(HEAVY, "info staff --json").stdout)["subjects"] == 20


def test_a_camera_needs_only_the_base_install(remote, staff):
    found = without(HEAVY[:-1], "identify staff probes.npy --key a.key --json").stdout
    assert [json.loads(line)["match"] for line in found.splitlines()] == ["007", "s01", None]


@pytest.mark.parametrize("line", ["serve --data data", "create g --scheme sign --dimension 64 --data data"])
def test_a_missing_extra_is_named(folder, line):
    result = without(("numba",), line)
    assert result.returncode == 5 and "veildex[server]" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("line", ["info", "enrol staff faces.npz --key a.key", "check", "backup b", "purge"])
def test_a_mistyped_folder_is_not_made(run, line):
    assert "typo is not a data folder" in run(f"{line} --data typo", 4).stderr
    assert not Path("typo").exists()


def test_a_flag_beats_the_others_variable(remote, staff, run, shared_server, monkeypatch):
    run("create local --scheme external --bits 64 --data data")
    monkeypatch.setenv("VEILDEX_DATA", "data")
    assert [each["name"] for each in run("info --data data --json").records] == ["local"]
    assert [each["name"] for each in run(f"info --server {shared_server.address} --json").records] == [
        "staff"
    ]
    run("info", 2)


def test_a_broken_pipe_is_silent(remote, staff):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*VEILDEX, "subject", "list", "staff"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


@contextlib.contextmanager
def at_terminal(line, **streams):
    """Yields the process, and a function that waits for some text on its terminal and then types."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    with subprocess.Popen(
        [*VEILDEX, *line.split()], **{"stdin": theirs, "stderr": theirs} | streams
    ) as process:
        os.close(theirs)

        def expect(text, typed=b""):
            seen = b""
            while text not in seen:
                seen += os.read(ours, 4096)
            os.write(ours, typed)

        try:
            yield process, expect
        finally:
            process.kill()
            os.close(ours)


@pytest.mark.parametrize("answer, left", [(b"\n", ["staff"]), (b"y\n", [])])
def test_a_terminal_is_asked_before_a_drop(remote, staff, grpc_client, answer, left):
    with at_terminal("drop staff") as (process, expect):
        expect(b"20 subjects?", answer)
        assert process.wait(30) == len(left)
    assert grpc_client.galleries() == left


@pytest.mark.parametrize("number, code", [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_during_create_leaves_no_gallery(remote, grpc_client, number, code):
    rows = "".join(f"s{row},0.5,-1.5,{row}.25\n" for row in range(20_000)).encode()
    with at_terminal("enrol staff - --key a.key --create --bits 32", stdin=subprocess.PIPE) as (
        process,
        expect,
    ):
        for _ in range(2):  # The bar shows once the work has lasted a while.
            process.stdin.write(rows * 3)
            process.stdin.flush()
            time.sleep(0.7)
        expect(b"Enrolling")
        assert grpc_client.galleries() == ["staff"]
        process.send_signal(number)
        assert process.wait(30) == code
    assert grpc_client.galleries() == []


@pytest.fixture
def temporary(folder, monkeypatch):
    """Where temporary files go, which must be empty again at the end."""
    (path := folder / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(path))
    yield path
    assert list(path.iterdir()) == []


def test_the_demo_says_when_it_is_synthetic(run, temporary):
    result = run("demo --subjects 500 --json")
    assert "synthetic" in result.stderr
    exact, approximate = result.records
    assert exact["mates_found_%"] > 98 and exact["strangers_matched_%"] < 2
    assert (exact["penetration_%"], approximate["search"]) == (100, "recall 0.9")


def test_the_demo_on_real_faces(run, temporary):
    result = run(f"demo {lfw_path()} --json")
    assert "Enrolled 1,680" in result.stderr and "synthetic" not in result.stderr
    assert all(each["mates_found_%"] > 75 and each["strangers_matched_%"] < 2 for each in result.records)


def test_the_demo_on_a_small_file(run, temporary):
    assert "one with 2 embeddings" in run("demo faces.npz", 2).stderr
    np.savez("more.npz", embeddings=np.load("probes.npy")[:2], subjects=["007", "s01"])
    table = run("demo faces.npz more.npz").stdout
    assert ["mates", "found", "%", "100", "100"] in [line.split() for line in table.splitlines()]
