import json
import shlex

import numpy as np
import pytest
from click.testing import CliRunner

import veildex
from veildex_tools import cli


@pytest.fixture
def folder(tmp_path, monkeypatch, random):
    """The working folder. It has two keys, 20 faces, and probes: 007 and s01 again, then a stranger."""
    monkeypatch.chdir(tmp_path)
    for name in ("VEILDEX_DATA", "VEILDEX_SERVER", "VEILDEX_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    for name, byte in (("a.key", b"a"), ("b.key", b"b")):
        veildex.Key(byte * 32).save(name)
    faces = random.standard_normal((21, 64))
    np.savez("faces.npz", embeddings=faces[:20], subjects=["007", *(f"s{row:02}" for row in range(1, 20))])
    np.save("probes.npy", faces[[0, 1, 20]] + 0.3 * random.standard_normal((3, 64)))
    return tmp_path


@pytest.fixture
def run(folder, monkeypatch):
    """Runs a command line in this process on ./data. With --json, the result has `.records`."""
    monkeypatch.setenv("VEILDEX_DATA", "data")

    def run(line, code=0, input=None):
        result = CliRunner().invoke(cli.veildex, shlex.split(line), input, catch_exceptions=False)
        assert result.exit_code == code, result.output
        if "--json" in line:
            result.records = [json.loads(each) for each in result.stdout.splitlines()]
        return result

    return run


@pytest.fixture
def remote(run, grpc_client, shared_server, monkeypatch):
    """Turns `run` to a server."""
    monkeypatch.delenv("VEILDEX_DATA")
    monkeypatch.setenv("VEILDEX_SERVER", shared_server.address)
    monkeypatch.setenv("VEILDEX_TOKEN", shared_server.token)


@pytest.fixture(params=["embedded", "grpc"])
def each_way(request):
    if request.param == "grpc":
        request.getfixturevalue("remote")


@pytest.fixture
def staff(run):
    run("enrol staff faces.npz --key a.key --create --cosine-similarity 0.7")


@pytest.fixture
def matches(run):
    """Who the probes are."""

    def matches(options="--key a.key", probes="probes.npy", gallery="staff"):
        return [each["match"] for each in run(f"identify {gallery} {probes} {options} --json").records]

    return matches
