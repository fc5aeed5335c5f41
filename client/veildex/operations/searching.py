"""The requests of `identify` and `search`, single and in batches."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from veildex import wire
from veildex.templates import Templates
from veildex.v1 import types_pb2

ENROLMENT_ID_TYPES = (int, np.integer)
PROMPT_PROBES_MAX = 64  # A larger batch has no deadline.
_MESSAGE_PROBES_MAX = 512  # The server starts on one message while the next is sent.


def query(
    gallery: str,
    k: int,
    threshold: int | None,
    recall: float | None,
    strategy: str | None,
    max_bins: int | None,
    groups: str | Iterable[str] | None,
) -> types_pb2.Query:
    """A query that has no probes yet."""
    return wire.build(
        types_pb2.Query,
        gallery=gallery,
        k=k,
        threshold=threshold,
        recall=recall,
        strategy=strategy,
        max_bins=max_bins,
        groups=wire.groups_message(groups),
    )


def request(request_class: Any, query: types_pb2.Query, by_format: Sequence[Templates]) -> Any:
    # Hints tell the server more than the template does, so only an approximate search sends them.
    is_approximate = 0 < query.recall < 1 and query.strategy != "exact"
    message = request_class(query=query)
    for probes in by_format:
        hints = probes.hints.tobytes() if is_approximate and probes.hints is not None else None
        message.query.probes.add(format_id=probes.format.id, bits=probes.bits.tobytes(), hints=hints)
    return message


def batch_requests(
    request_class: Any, query: types_pb2.Query, by_format: Sequence[Templates], *, start: int
) -> Iterator[Any]:
    """For the probes from row `start` on. Even with none there is a request, so that the query is checked."""
    probe_bytes = sum(probes.format.row_bytes + probes.format.symbols for probes in by_format)  # with hints
    probes_that_fit = (wire.PAYLOAD_BYTES_MAX - query.ByteSize()) // probe_bytes
    probes_per_message = max(min(probes_that_fit, _MESSAGE_PROBES_MAX), 1)
    for first in range(start, len(by_format[0]), probes_per_message) or [start]:
        rows = slice(first, first + probes_per_message)
        yield request(request_class, query, [probes[rows] for probes in by_format])
