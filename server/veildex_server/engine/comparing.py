"""Compare templates that are in memory and in no gallery, with the kernels that searches use.

This is what dedupe and evaluation take from the server. The functions check no shape: give them
templates of one format, as `to_words` returns them.
"""

from veildex_server.index.join import Criteria, Join, RowPairs, pair_ns
from veildex_server.index.rounds import JoinSize, Rounds, Side, join_in_rounds, plan_rounds, stripes_of
from veildex_server.index.searcher import usable_cores
from veildex_server.kernels.jit import Bytes, Ints, Words
from veildex_server.kernels.patterns import most_frequent, visiting_order
from veildex_server.kernels.rows import distances
from veildex_server.storage.rows import to_words
from veildex_server.storage.texts import Texts

__all__ = [
    "Bytes",
    "Criteria",
    "Ints",
    "Join",
    "JoinSize",
    "Rounds",
    "RowPairs",
    "Side",
    "Texts",
    "Words",
    "distances",
    "join_in_rounds",
    "most_frequent",
    "pair_ns",
    "plan_rounds",
    "stripes_of",
    "to_words",
    "usable_cores",
    "visiting_order",
]
