"""The fault test's checker finds each kind of violation, and allows what the promises allow."""

import math

import pytest

from cluster.history import History, Read, Write


@pytest.fixture
def history():
    history = History()
    history.writes["fact"] += [Write("old", 1, 2), Write("new", 4, 6), Write("unanswered", 8, math.inf)]
    return history


def kinds(history):
    return [each.kind for each in history.violations()]


@pytest.mark.parametrize(
    ("value", "began", "ended", "expected"),
    [
        (None, 1.5, 9, []),
        (None, 3, 3.5, ["stale answer"]),
        ("old", 5, 7, []),
        ("new", 3, 5, []),
        ("old", 7, 9, ["stale answer"]),
        ("new", 2.5, 3, ["wrong answer"]),
        ("new", 20, 21, []),
        ("unanswered", 20, 21, []),
        ("never written", 0, 21, ["wrong answer"]),
    ],
)
def test_a_read_is_judged_by_the_writes_around_it(history, value, began, ended, expected):
    history.reads.append(Read("a", "fact", value, began, ended))
    assert kinds(history) == expected


def test_a_write_is_lost_if_no_surviving_disk_has_it(history):
    behind, current = [Read("a", "fact", "old", 7, 7)], [Read("b", "fact", "new", 7, 7)]
    history.survivors += [[behind, current], [behind, behind]]
    assert kinds(history) == ["lost write"]


def test_races_ids_and_repeats_are_judged(history):
    history.races += [["x"], [], ["x", "y"]]
    history.enrolments |= {(1, "x"), (1, "y"), (2, "z"), (3, "z"), (4, "w")}
    history.repeats += [("same", [1], [1]), ("other", [1], [2])]
    assert kinds(history) == [*["not one winner"] * 2, "id used twice", "enrolled twice", "repeat differs"]
