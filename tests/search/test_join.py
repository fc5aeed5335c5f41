"""A join of templates in memory equals brute force, and one in rounds keeps its recall."""

import numpy as np
import pytest

from support import external, near, pack, random_templates, unpack
from veildex_server.engine.comparing import (
    Criteria,
    Join,
    JoinSize,
    Rounds,
    Side,
    distances,
    join_in_rounds,
    plan_rounds,
    stripes_of,
    to_words,
)


@pytest.mark.parametrize(
    ("bits", "symbol_bits", "radius", "rows", "probes", "first_row"),
    [
        (64, 1, 64, 1, 3, 0),
        (33, 1, 9, 5000, 1100, 0),  # About 35 matches for a probe,
        (33, 1, 10, 3700, 300, 0),  # and about as many as a batch has room for.
        (33, 1, 33, 700, 5, 650),
        (60, 3, 12, 3000, 50, 513),
        (64, 1, 18, 66_000, 10, 33_001),
    ],
)
def test_join_equals_brute_force(random, bits, symbol_bits, radius, rows, probes, first_row):
    stored, asked = (random_templates(random, count, external(bits, symbol_bits)) for count in (rows, probes))
    join = Join(to_words(stored.bits), Criteria(bits, symbol_bits, radius, recall=1.0))
    listed = np.hstack([np.array(pairs) for pairs in join.pairs(to_words(asked.bits), first_row)]).T.tolist()
    symbols = unpack(stored)
    apart = np.array([(symbols != probe).sum(axis=1) for probe in unpack(asked)])
    expected = [[a, b, apart[a, b]] for a, b in np.argwhere(apart <= radius).tolist() if b >= first_row]
    assert expected and sorted(listed) == expected


def planned(words, criteria, as_if_rows):
    """The plan for a larger gallery of such rows."""
    apart = distances(words[1:], words[:-1], criteria.symbol_bits)
    shares = np.bincount(apart, minlength=criteria.bits // criteria.symbol_bits + 1) / len(apart)
    return plan_rounds(criteria, JoinSize(1, as_if_rows, shares * as_if_rows**2 / 2), budget_ns=np.inf)


def found_in_rounds(words, criteria, plan, seed=0):
    side = Side(words, np.stack(list(stripes_of(words, criteria.bits))), np.arange(len(words)) + 1)
    found = join_in_rounds([side], criteria, plan, seed.to_bytes(8, "little"), range(plan.rounds))
    return np.hstack([np.empty((3, 0), int), *map(np.array, found)]).T


@pytest.mark.parametrize(
    ("bits", "symbol_bits", "radius", "off_centre"),
    [(2048, 1, 604, False), (512, 1, 70, True), (75, 1, 8, False), (900, 3, 130, False), (512, 8, 30, False)],
)
def test_rounds_keep_their_recall_and_fewer_would_not(random, bits, symbol_bits, radius, off_centre):
    format, criteria = external(bits, symbol_bits), Criteria(bits, symbol_bits, radius, recall=0.9)
    people = random_templates(random, 6000, format)
    if off_centre:
        people = pack(random.random((6000, bits)) < 0.2, format)
    words = to_words(np.vstack((people.bits, near(random, people, radius).bits)))
    plan = planned(words, criteria, as_if_rows=200_000)

    def recall(plan):
        a, b, apart = found_in_rounds(words, criteria, plan).T
        assert len(set(zip(a, b, strict=True))) == len(a)
        assert (apart == distances(words[a], words[b], symbol_bits)).all() and apart.max() <= radius
        return (b - a == 6000).sum() / 6000

    assert recall(plan) >= 0.9 > recall(plan._replace(rounds=plan.rounds * 3 // 4))


@pytest.mark.parametrize(("symbol_bits", "change"), [(1, 1), (3, 1), (3, 7)])
def test_rounds_keep_their_recall_wherever_the_errors_fall(random, symbol_bits, change):
    format, radius = external(300 * symbol_bits, symbol_bits), 75
    errors = np.zeros((3, 300), np.uint8)
    errors[0, :radius] = errors[1, -radius:] = errors[2, ::4] = change
    people = unpack(random_templates(random, 3, format))
    words = to_words(pack(np.vstack((people, people ^ errors)), format).bits)
    criteria = Criteria(format.bits, symbol_bits, radius, recall=0.9)
    plan = planned(words, criteria, as_if_rows=20_000)
    found = np.concatenate([found_in_rounds(words, criteria, plan, seed)[:, 0] for seed in range(1000)])
    assert np.bincount(found, minlength=3).min() > 880


def test_identical_templates_are_reported_once_however_many_rounds_meet_them(random):
    people = random_templates(random, 1000, external())
    words = to_words(people[[*range(1, 1000), *[0] * 500]].bits)
    found = found_in_rounds(words, Criteria(256, 1, 40, recall=0.9), Rounds(20, 8, 128, 25))
    assert sorted(found.tolist()) == [[a, b, 0] for a in range(999, 1499) for b in range(a + 1, 1499)]
