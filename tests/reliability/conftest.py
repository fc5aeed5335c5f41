import pytest

from reliability import harness

pytest.register_assert_rewrite("reliability.model", "reliability.fuzz")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def small(monkeypatch):
    harness.shrink(monkeypatch.setattr)


@pytest.fixture
def no_background(monkeypatch):
    harness.stop_background(monkeypatch.setattr)
