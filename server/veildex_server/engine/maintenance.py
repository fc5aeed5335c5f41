"""The background thread, and the same jobs on demand: compaction, erasure and checking.

They take turns under one lock, so that no block is in the making while the folder is swept.
"""

import gc
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from veildex.errors import DamageError, DeadlineError, StorageError, VeildexError
from veildex_server.engine import compaction
from veildex_server.engine.writer import Writer
from veildex_server.storage import check, disk, keys, manifest
from veildex_server.storage.state import State
from veildex_server.storage.store import Store

_log = logging.getLogger(__name__)

_TICK_S = 1.0
_RETRY_S = 10.0
_IDLE_TAIL_S = 30.0
_IDLE_TAIL_BYTES_MIN = 1 << 15
_READERS_WAIT_S = 60.0


class Maintenance:
    def __init__(
        self, store: Store, writer: Writer, erasure_deadline_s: float, scrub_interval_s: float
    ) -> None:
        self.on_job: Callable[[str, float, bool], None] = lambda job, seconds, succeeded: None
        self._wake = writer.new_file
        self._store, self._writer = store, writer
        self._erasure_deadline_s, self._scrub_interval_s = erasure_deadline_s, scrub_interval_s
        self._turn = threading.RLock()
        self._stopping = threading.Event()
        self._scrubbed = self._sampled = time.monotonic()
        self._sampled_sizes: dict[int, int] = {}
        self._thread = threading.Thread(target=self._run, name="maintenance", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Finish the job in hand, and erase what is still owed."""
        self._stopping.set()
        self._wake.set()
        self._thread.join()
        try:
            if self._store.state.unerased_since is not None:
                self.erase()
        except StorageError as error:
            raise type(error)(
                f"the data folder is closed, but deleted templates are still to be erased from it: {error}"
            ) from None

    def _run(self) -> None:
        # A job that fails waits its own time, and holds up no other.
        not_before = dict.fromkeys(
            (self._erase_if_due, self._scrub_if_due, self._close_idle_tails, self._compact_once), 0.0
        )
        while not self._stopping.is_set():
            self._wake.clear()
            busy = False
            for job in not_before:
                try:
                    busy = bool(time.monotonic() >= not_before[job] and job())
                except Exception as error:
                    not_before[job] = time.monotonic() + _RETRY_S
                    # Only our own storage errors are known to name no subject.
                    cause = error if isinstance(error, VeildexError) else type(error).__name__
                    _log.error("background work failed: %s", str(cause))
            if not busy and not self._stopping.is_set():
                self._wake.wait(min(_TICK_S, self._erasure_deadline_s / 4))

    def _erase_if_due(self) -> None:
        """Half the deadline is left for the work itself. A clock that was set back must not delay it."""
        since = self._store.state.unerased_since
        if since is not None and not 0 <= time.time() - since < self._erasure_deadline_s / 2:
            self.erase()

    def _scrub_if_due(self) -> None:
        if time.monotonic() - self._scrubbed > self._scrub_interval_s:
            self._scrubbed = time.monotonic()
            self.check(invariants=False)
            self.erase()  # which also drops expired request ids

    def _timed(self, job: str, action: Callable[[], None]) -> None:
        began, succeeded = time.monotonic(), False
        try:
            action()
            succeeded = True
        finally:
            self.on_job(job, time.monotonic() - began, succeeded)

    def _tail_sizes(self) -> dict[int, int]:
        galleries = self._store.state.galleries.values()
        return {
            s.number: s.size_bytes for gallery in galleries for _, s in gallery.segments() if s.appendable
        }

    def _close_idle_tails(self) -> None:
        if time.monotonic() - self._sampled > _IDLE_TAIL_S:
            before, self._sampled_sizes, self._sampled = (
                self._sampled_sizes,
                self._tail_sizes(),
                time.monotonic(),
            )
            sizes = self._sampled_sizes.items()
            if idle := {n for n, size in sizes if size == before.get(n) and size >= _IDLE_TAIL_BYTES_MIN}:
                self._writer.write(partial(compaction.close_tails, numbers=idle))

    def _compact_once(self) -> bool:
        with self._turn:
            for gallery in self._store.state.galleries.values():
                for collection in gallery.collections:
                    for old in compaction.due(gallery, collection):
                        job = partial(compaction.rewrite, self._store, self._writer, gallery, collection, old)
                        self._timed("compaction", job)
                        return True
        return False

    def compact(self, check_caller: Callable[[], None]) -> None:
        """Seal the tails, and do all the compaction that is then due."""
        self._writer.write(partial(compaction.close_tails, numbers=set(self._tail_sizes())))
        while self._compact_once():
            check_caller()

    def erase(self) -> None:
        with self._turn:
            self._timed("erasure", self._rewrite_dead)

    def _with_dead(self) -> list[tuple[int, str, int]]:
        """Live rows, gallery and number: those that need least room to rewrite come first."""
        galleries = self._store.state.galleries.values()
        return sorted(
            (s.live_count, g.name, s.number) for g in galleries for _, s in g.segments() if s.dead_count
        )

    def _rewrite_dead(self) -> None:
        store, began, owed = self._store, time.time(), self._with_dead()
        self._writer.write(partial(compaction.close_tails, numbers={number for *_, number in owed}))
        for _, name, number in owed:
            gallery = store.state.galleries.get(name)  # Afresh, so that each old block is let go at once.
            for place, segment in gallery.segments() if gallery else ():
                if gallery and segment.number == number:
                    with suppress(DamageError):  # The other galleries go on, and `finish` names this one.
                        compaction.rewrite(
                            store, self._writer, gallery, gallery.collections[place], [segment]
                        )

        def finish() -> None:
            since = store.state.unerased_since
            damaged = [name for name, gallery in store.state.galleries.items() if gallery.damage]
            store.rewrite_catalog(since if damaged else began if self._with_dead() else None)
            if damaged and since is not None:
                raise DamageError(f"erasure cannot finish while gallery {damaged[0]!r} is damaged; drop it")

        self._writer.between_commits(finish)

    def purge(self) -> None:
        """Erase now, and wait until no search or backup still maps an erased file."""
        self.erase()
        began, waiting = time.monotonic(), self._writer.between_commits(self._store.retired_maps.copy)
        while waiting:
            if time.monotonic() - began > _READERS_WAIT_S:
                raise DeadlineError(
                    "the files are removed, but a backup or export still reads them; purge again later"
                )
            if time.monotonic() - began > 0.02:
                gc.collect()
                time.sleep(0.1)
            time.sleep(0.001)

    def check(self, *, invariants: bool = True) -> list[str]:
        """Read everything from the disk again. A gallery that fails a checksum is refused from then on."""
        store = self._store
        with self._turn, disk.clear_errors(store.folder):
            try:
                problems, state, stored = self._writer.between_commits(
                    lambda: (store.check_catalog(), store.state, store.manifest())
                )
            except DamageError as error:
                problems, state, stored = [str(error)], State(), {}
            for name, gallery in state.galleries.items():
                loaded = (
                    gallery
                    if gallery.damage
                    else manifest.load_gallery(store.folder, keys.gallery(name), stored)
                )
                if loaded.damage:
                    self._writer.between_commits(partial(store.mark_damaged, gallery, loaded.damage))
                    found = [
                        each.damage for each in [store.state.galleries.get(name)] if each and each.damage
                    ]
                else:
                    found = list(check.problems(loaded, state.next_enrolment)) if invariants else []
                problems += [f"gallery {name!r}: {problem}" for problem in found]
        for problem in problems:
            _log.error("%s", problem)
        return problems
