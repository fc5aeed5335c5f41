"""The read lease: until when this member's state is sure to have every write that was acknowledged.

A member takes it from etcd, by reading a head that lists it as a holder and that it has applied. The leader
acknowledges a write only when each holder of the head before has applied it, or a whole lease has passed.
Only lengths of time are compared, so the members' clocks need not agree.
"""

import math
import time
from collections.abc import Callable
from functools import partial

READ_LEASE_S = 1.5
LAPSE_S = READ_LEASE_S * 1.05  # as the leader counts it, whose clock may run faster

# Unlike the monotonic clock, Linux's boot clock counts the time for which a machine was suspended.
clock = partial(time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class ReadLease:
    """One thread at a time may offer or end it, and any may ask."""

    def __init__(self, last_applied: Callable[[], int]) -> None:
        self._last_applied, self._made_at = last_applied, clock()
        self._until = -math.inf
        self._offer = (
            0,
            -math.inf,
        )  # the commit that must first be applied, and the end that the lease then has
        self._has_ended = False

    def offer(self, number: int, asked_at: float) -> None:
        """A head that was asked for at that time has this commit, and lists us as a holder."""
        self._until = self.until
        self._offer = number, asked_at + READ_LEASE_S

    def end(self) -> None:
        self._has_ended = True

    @property
    def until(self) -> float:
        if self._has_ended:
            return -math.inf
        number, offered_until = self._offer
        return offered_until if self._last_applied() >= number else self._until

    def is_held(self) -> bool:
        return clock() < self.until

    def lapsed_for_s(self) -> float:
        return max(clock() - max(self.until, self._made_at), 0)
