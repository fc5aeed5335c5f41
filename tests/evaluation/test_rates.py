"""Rates, intervals and splits, against cases worked out by hand."""

import numpy as np
import pytest

from support import external, pack
from veildex_tools.evaluation import rates, splits, trials
from veildex_tools.evaluation.tables import summarise


@pytest.mark.parametrize(
    ("fpir", "expected"),
    [
        (0.05, 4 / 5),  # No stranger may match: the threshold is 9.
        (0.1, 2 / 5),  # One may: 19.
        (0.2, 2 / 5),  # Two may, but 20 would let in three.
        (0.3, 1 / 5),  # Three may: 29.
    ],
)
def test_fnir_is_taken_at_the_loosest_threshold_that_keeps_the_fpir(fpir, expected):
    strangers = np.array([50, 20, 10, 20, 30, 50, 50, 50, 50, 50])
    assert rates.fnir(np.array([9, 10, 19, 20, 30]), strangers, fpir) == pytest.approx(expected)


def test_verification_rates_of_ten_pairs_of_each_kind():
    mated, non_mated = [1, 1, 2, 2, 3, 3, 4, 5, 6, 8], [3, 5, 7, 7, 8, 8, 9, 9, 9, 9]
    verification = rates.Verification(np.bincount(mated, minlength=10), np.bincount(non_mated))
    assert verification.eer() == pytest.approx(0.2)  # At 5, two of each are wrong.
    # The thresholds are 4, 6, 6 and 8. Ten pairs cannot show 5%.
    assert verification.fnmrs([0.05, 0.1, 0.2, 0.3, 0.6]) == pytest.approx(
        {0.1: 0.3, 0.2: 0.1, 0.3: 0.1, 0.6: 0}
    )


def test_a_mate_who_is_not_found_is_missed_even_if_no_stranger_finds_anyone():
    assert rates.fnir(np.array([3, trials.NOBODY]), np.full(100, trials.NOBODY), 0.01) == 0.5


@pytest.mark.parametrize(
    ("non_mated", "expected"),
    [
        ([0, 0, 0, 9], 0),
        ([5, 5, 5, 5], 1),
        ([0, 9, 9, 9], 0.375),  # At 0, LR = 3 and D = 1/2, for 3/4 of the mates. At 9, LR < 1.
    ],
)
def test_linkability(non_mated, expected):
    assert rates.linkability(np.array([0, 0, 0, 9]), np.array(non_mated)) == pytest.approx(expected)


def test_an_interval_is_students():
    assert summarise([1, 2, 3, np.nan]) == pytest.approx((2, 4.303 / 3**0.5), abs=1e-3)
    assert summarise([1]) == (1, None)
    assert summarise([np.nan]) == (None, None)


def test_closed_set_counts_a_miss_as_no_work_and_also_as_what_it_cost():
    def templates(*rows):
        return pack(np.array([list(map(int, row)) for row in rows]), external(32))

    zeros, ones = "0" * 32, "1" * 32
    references = templates(zeros, zeros, ones, ones)  # in the bins 000 and 111
    probes = templates(
        zeros,  # 000: a hit after 2 references
        "1" * 20 + "0" * 12,  # 111, 000: a hit after 4
        "01" * 13 + "111111",  # 010, 101, 111: a hit after 2, in its third bin
        "0" * 29 + "111",  # 000, and 111 only once: a miss after 2
    )
    assert trials.closed_set(references, probes, 3) == pytest.approx(
        {
            "bins": 2,
            "probe_patterns": 7 / 4,
            "visited": 2,
            "hit_rate": 3 / 4,
            "penetration": 8 / 16,
            "true_penetration": 10 / 16,
        }
    )


def test_cosine_misses_a_mate_when_another_subject_is_nearer():
    probes = np.array([[0.8, 0.6], [0.8, 0.6], [-0.6, -0.8]], np.float32)
    trial = trials.cosine(np.eye(2, dtype=np.float32), probes)
    assert trial.ranks.tolist() == [1, 2]
    assert trial.exhaustive.mates[1] == trials.NOBODY
    assert trial.exhaustive.strangers[0] / trial.exhaustive.mates[0] == pytest.approx(1.6 / 0.2, rel=1e-4)


@pytest.mark.parametrize(
    ("counts", "images", "limit", "expected"),  # mated, enrolled, strangers
    [
        ([3] * 50 + [1] * 200, 1, 5000, (50, 50, 200)),
        ([2] * 300, 1, 5000, (300, 150, 150)),
        ([2] * 290 + [1] * 10, 1, 5000, (290, 150, 150)),
        ([2] * 199, 1, 5000, (199, 199, 199)),
        ([2] * 300 + [1] * 300, 1, 120, (120, 120, 120)),
        ([5] * 20 + [3] * 30 + [1] * 9, 2, 5000, (20, 20, 50)),
    ],
)
def test_a_split_uses_no_image_twice_and_enrols_no_stranger(random, counts, images, limit, expected):
    subjects = random.permutation(np.repeat(np.arange(len(counts)), counts))
    split = splits.draw(
        splits.rows_by_subject(subjects.tolist()), random, limit, splits.Images(images, images)
    )
    assert (split.mated, split.enrolled, split.strangers) == expected
    rows = np.concatenate((split.references, split.probes))
    assert len(np.unique(rows)) == rows.size == len(rows) * images
    assert (subjects[rows] == subjects[rows[:, :1]]).all()
    assert (subjects[split.references] == subjects[split.probes[: split.mated]]).all()
    assert len(set(subjects[split.probes[:, 0]])) == len(split.probes)
