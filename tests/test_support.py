"""A test that lacks something is skipped by name, except in CI."""

import pytest

import support


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Starts with no programs at all. Installs one that only prints a line."""
    monkeypatch.setattr(support, "ROOT", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CI", raising=False)

    def add(name, line):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{line}'\n")
        (tmp_path / name).chmod(0o700)

    return add


def outcome(name):
    try:
        support.program(name)
    except (pytest.skip.Exception, pytest.fail.Exception) as ending:
        return f"{type(ending).__name__}: {ending}"
    return "found"


@pytest.mark.parametrize(("ci", "ending"), [("", "Skipped"), ("false", "Skipped"), ("true", "Failed")])
def test_a_program_that_is_absent_or_too_old_is_named(install, monkeypatch, ci, ending):
    monkeypatch.setenv("CI", ci)
    assert outcome("node") == f"{ending}: needs node"
    install("node", "v20.9.0")
    assert outcome("node") == f"{ending}: needs node 20.11 or later"
    install("node", "v20.11.0")
    assert outcome("node") == "found"
