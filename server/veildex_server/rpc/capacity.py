"""Limits on callers: how many calls each may have open, and how many probes it may send a second.

Only the event loop uses these.
"""

import time
from collections import Counter

from veildex.errors import OverloadedError, RateLimitError

_BATCH_WAIT_S_MAX = 10.0


class Slots:
    """A bound on open calls of one kind. No token gets more than half, so one cannot shut out the rest."""

    def __init__(self, kind: str, total: int) -> None:
        self.taken = 0
        self._kind, self._total = kind, total
        self._by_token = Counter[str]()

    def take(self, token: str) -> None:
        held = self._by_token[token]
        if 2 * held >= self._total:
            raise OverloadedError(f"this token has {held:,} {self._kind} open already; try again later")
        if self.taken >= self._total:
            raise OverloadedError(f"the server has {self._total:,} {self._kind} open; try again later")
        self._by_token[token] = held + 1
        self.taken += 1

    def give_back(self, token: str) -> None:
        self._by_token[token] -= 1
        self.taken -= 1


class Rate:
    """Credit for probes. It grows steadily, up to one second's worth."""

    def __init__(self, probes_per_s: int) -> None:
        self._per_s = probes_per_s
        self._credit, self._counted_at = float(probes_per_s), time.monotonic()

    def spend(self, probes: int) -> float:
        """Returns the seconds to wait first. A batch is slowed to the rate; a single probe never waits."""
        now = time.monotonic()
        credit = min(self._credit + (now - self._counted_at) * self._per_s, self._per_s) - probes
        wait_s = -credit / self._per_s if credit < 0 else 0.0
        if wait_s > (_BATCH_WAIT_S_MAX if probes > 1 else 0):
            advice = "send smaller batches" if probes > 1 else "try again later"
            raise RateLimitError(f"this token is limited to {self._per_s:,} probes a second; {advice}")
        self._credit, self._counted_at = credit, now
        return wait_s
