"""Bring a member to the leader's state. There is no log to replay, since it would hold erased people.

The member is sent the catalog, and fetches the files that it lacks, while writes go on. That is repeated
until little is left, and only the last round holds up the writer.
"""

import math
import time
from collections.abc import Callable

from veildex.v1 import replication_pb2 as pb
from veildex_server.cluster.links import Link
from veildex_server.engine.replica import Position, ReplicaEngine

_QUICK_ROUND_S = 0.3
_CLOCK_ERROR_S_MAX = 3600  # between leaders, who date the receipts


class CatchUp:
    def __init__(self, engine: ReplicaEngine, link: Link, require_office: Callable[[], None]) -> None:
        self._engine, self._link, self._require_office = engine, link, require_office
        self._receipts_row = 0  # the last of the archive that has been sent

    def run(self, enlist: Callable[[], None]) -> None:
        """`enlist` is called between commits, once the member has the last."""
        took_before_s = math.inf
        while True:
            began = time.monotonic()
            self._send(*self._engine.between_commits(self._state), timeout_s=None)
            took_s = time.monotonic() - began
            if took_s < _QUICK_ROUND_S or took_s > 0.7 * took_before_s:
                break
            took_before_s = took_s

        def last_round() -> None:
            self._send(*self._state(), timeout_s=1 + 2 * min(took_s, took_before_s))
            enlist()

        self._engine.between_commits(last_round)

    def _state(self) -> tuple[Position, bytes]:
        self._require_office()  # Or our state might not be the head.
        return self._engine.position, self._engine.records()

    def _send(self, position: Position, records: bytes, timeout_s: float | None) -> None:
        link = self._link
        # If the head counts on what the member has prepared, installing must not discard that.
        link.order(apply=pb.FollowResponse.Apply(term=position.term, number=position.number))
        # A receipt that has left the records is in the archive by now.
        while True:
            since = link.hello.made_at - _CLOCK_ERROR_S_MAX
            last_row, entries = self._engine.archived_receipts(self._receipts_row, since)
            if last_row == self._receipts_row:
                break
            self._receipts_row = last_row
            if entries:
                keys, values = zip(*entries, strict=True)
                link.require(
                    link.order(receipts=pb.FollowResponse.Receipts(keys=keys, values=values)), timeout_s
                )
        link.require(link.order(install=records), timeout_s)
