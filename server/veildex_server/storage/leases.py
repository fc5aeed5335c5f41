"""Count who is reading which snapshots, so that a file is given up exactly when its last reader is done.

Time is cut into eras, each ended by a commit that retires files. A reader takes a lease on the current
era and then reads the current snapshot, so it can see only files that this era or a later one retires.
"""

import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from veildex_server.storage.mapping import FileMap


@dataclass(eq=False, slots=True)
class Era:
    readers: int = 0
    retired: list[FileMap] = field(default_factory=list)
    drained: threading.Event = field(default_factory=threading.Event)  # of this era and all before it


class Leases:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._releasing = threading.Lock()  # Whoever holds it looks for more once it has let go.
        self._current = Era()
        self._ended: deque[Era] = deque()

    def take(self) -> Era:
        with self._lock:
            self._current.readers += 1
            return self._current

    def give_back(self, era: Era) -> None:
        with self._lock:
            era.readers -= 1
        if self._ended:
            self._release_drained()

    def retire(self, maps: Iterable[FileMap]) -> None:
        """Call this once the current snapshot no longer has the files."""
        with self._lock:
            self._current.retired.extend(maps)
            self._ended.append(self._current)
            self._current = Era()
        self._release_drained()

    def _release_drained(self) -> None:
        """Unmapping a large file takes a while, so it holds no lock that a reader needs."""
        while self._has_drained_era() and self._releasing.acquire(blocking=False):
            try:
                if self._has_drained_era():
                    era = self._ended[0]
                    for file_map in era.retired:
                        file_map.release()
                    with self._lock:
                        self._ended.popleft()
                    era.drained.set()
            finally:
                self._releasing.release()

    def _has_drained_era(self) -> bool:
        with self._lock:
            return bool(self._ended) and not self._ended[0].readers

    def wait_for_readers(self, timeout_s: float) -> bool:
        """Wait until nobody reads a file that has been retired so far. False if that took too long."""
        with self._lock:
            last = self._ended[-1] if self._ended else None
        return last is None or last.drained.wait(timeout_s)
