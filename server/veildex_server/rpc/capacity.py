"""What keeps a backlog from growing: turns at the cores, places for open calls, and rate limits."""

import threading
import time
from collections import deque
from collections.abc import Hashable
from typing import Generic, TypeVar

from veildex.errors import OverloadedError, RateLimitError

_QUEUE_WAIT_S_MAX = 1.0
_BATCH_WAIT_S_MAX = 10.0

T = TypeVar("T", bound=Hashable)


class Gate:
    """Lets so many run at once. The rest wait in order, in a queue that is bounded in length and age."""

    def __init__(self, running_max: int, waiting_max: int) -> None:
        self._free, self._waiting_max = running_max, waiting_max
        self._queue: deque[tuple[float, threading.Lock]] = deque()
        self._lock = threading.Lock()

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def require_room(self) -> None:
        if not self._free:
            with self._lock:
                self._require_room()

    def _require_room(self) -> None:
        stale = self._queue and time.monotonic() - self._queue[0][0] > _QUEUE_WAIT_S_MAX
        if not self._free and (stale or len(self._queue) >= self._waiting_max):
            raise OverloadedError("the server has too many searches waiting; try again later")

    def enter(self, patient: bool = False) -> bool:
        """Returns whether it had to wait. A patient caller is part way through, and is not refused."""
        with self._lock:
            if self._free:
                self._free -= 1
                return False
            if not patient:
                self._require_room()
            turn = threading.Lock()
            turn.acquire()
            self._queue.append((time.monotonic(), turn))
        return turn.acquire()

    def leave(self) -> None:
        with self._lock:
            if self._queue:
                self._queue.popleft()[1].release()
            else:
                self._free += 1


class Places(Generic[T]):
    """A bounded set of open calls. No owner gets more than half, so one client cannot shut out the rest."""

    def __init__(self, kind: str, total: int) -> None:
        self._kind, self._total = kind, total
        self._owners: dict[T, str] = {}
        self._held: dict[str, int] = {}
        self._lock = threading.Lock()

    def holders(self) -> list[T]:
        with self._lock:
            return list(self._owners)

    def take(self, holder: T, owner: str) -> None:
        with self._lock:
            held = self._held.get(owner, 0)
            if 2 * held >= self._total:
                raise OverloadedError(f"this token has {held} {self._kind} open already; try again later")
            if len(self._owners) >= self._total:
                raise OverloadedError(f"the server has {self._total} {self._kind} open; try again later")
            self._owners[holder], self._held[owner] = owner, held + 1

    def give_up(self, holder: T) -> None:
        with self._lock:
            if (owner := self._owners.pop(holder, None)) is not None:
                self._held[owner] -= 1


class Rate:
    """Credit for probes. It grows steadily, up to one second's worth."""

    def __init__(self, probes_per_s: int) -> None:
        self._per_s = probes_per_s
        self._credit, self._counted_at = float(probes_per_s), time.monotonic()
        self._lock = threading.Lock()

    def spend(self, probes: int) -> float:
        """Returns the seconds to wait first. A batch is slowed to the rate; a single probe never waits."""
        with self._lock:
            now = time.monotonic()
            credit = min(self._credit + (now - self._counted_at) * self._per_s, self._per_s) - probes
            wait_s = -credit / self._per_s if credit < 0 else 0.0
            if wait_s > (_BATCH_WAIT_S_MAX if probes > 1 else 0):
                advice = "send smaller batches" if probes > 1 else "try again later"
                raise RateLimitError(f"this token is limited to {self._per_s:,} probes a second; {advice}")
            self._credit, self._counted_at = credit, now
            return wait_s
