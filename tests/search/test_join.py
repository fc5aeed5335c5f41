"""A join of templates in memory equals brute force, however many rows a probe matches."""

import numpy as np
import pytest

from support import external, random_templates, unpack
from veildex_server.engine.comparing import Criteria, Join, to_words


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
