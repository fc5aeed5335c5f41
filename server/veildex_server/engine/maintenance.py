"""The background thread, and the same jobs on demand: compaction, erasure and checking.

The thread also deletes the subjects who have expired, and archives the receipts of request ids.

They take turns under one lock, so that no block is in the making while the folder is swept.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

from veildex.errors import DamageError, StorageError, UnavailableError
from veildex_server.engine import compaction
from veildex_server.engine.values import CallerCheck
from veildex_server.engine.writer import Writer
from veildex_server.storage import check, disk, keys, manifest
from veildex_server.storage.draft import Draft
from veildex_server.storage.state import Gallery
from veildex_server.storage.store import Store

_log = logging.getLogger(__name__)

_TICK_S = 1.0
_RETRY_S = 10.0
_IDLE_TAIL_S = 30.0
_IDLE_TAIL_BYTES_MIN = 1 << 15
_READERS_WAIT_S = 60.0
_SUSPICION_S = 60.0
_CHECKS_MAX = 8


class Maintenance:
    def __init__(
        self, store: Store, writer: Writer, erasure_deadline_s: float, scrub_interval_s: float
    ) -> None:
        self.on_job: Callable[[str, float, bool], None] = lambda job, seconds, succeeded: None
        self._wake = writer.upkeep_due
        self._store, self._writer = store, writer
        self._erasure_deadline_s, self._scrub_interval_s = erasure_deadline_s, scrub_interval_s
        self._turn = threading.RLock()
        self._stopping = threading.Event()
        self._scrubbed = self._sampled = time.monotonic()
        self._suspects_damage, self._suspected = False, -math.inf
        self._sampled_sizes: dict[int, int] = {}
        self._thread = threading.Thread(target=self._run, name="maintenance", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Finish the job in hand, and erase what is still owed."""
        self._stopping.set()
        self._wake.set()
        self._thread.join()
        if self._store.takes_no_writes:
            return
        try:
            self._writer.delete_expired()
            if self._store.state.unerased_since is not None:
                self.erase()
        except StorageError as error:
            raise type(error)(
                f"the data folder is closed, but deleted templates are still to be erased from it: {error}"
            ) from None

    def _run(self) -> None:
        # A job that fails waits its own time, and holds up no other.
        timed_jobs = (
            self._writer.delete_expired,
            self._erase_if_due,
            self._scrub_if_due,
            self._close_idle_tails,
        )
        not_before = dict.fromkeys((*timed_jobs, self._archive_receipts, self._compact_once), 0.0)
        while not self._stopping.is_set():
            self._wake.clear()
            busy = False
            for job in [self._scrub_if_due] if self._store.takes_no_writes else not_before:
                try:
                    busy |= bool(time.monotonic() >= not_before[job] and job())
                except UnavailableError:  # The next leader takes it up.
                    continue
                except Exception as error:
                    not_before[job] = time.monotonic() + _RETRY_S
                    # Only our own storage errors are known to name no subject.
                    cause = error if isinstance(error, StorageError) else type(error).__name__
                    _log.error("background work failed: %s", str(cause))
            if not busy and not self._stopping.is_set():
                self._wake.wait(min(_TICK_S, self._erasure_deadline_s / 4))

    def _erase_if_due(self) -> None:
        """Half the deadline is left for the work itself. A clock that was set back must not delay it."""
        since = self._store.state.unerased_since
        if since is not None and not 0 <= time.time() - since < self._erasure_deadline_s / 2:
            self.erase()

    def _scrub_if_due(self) -> None:
        if self._suspects_damage or time.monotonic() - self._scrubbed > self._scrub_interval_s:
            self._suspects_damage, self._scrubbed = False, time.monotonic()
            self.check(invariants=False)
            if not self._store.takes_no_writes:
                self.erase()  # which also drops the catalog's expired receipts

    def suspect_damage(self) -> None:
        """Scrub ahead of time, though not again and again."""
        if time.monotonic() - self._suspected > _SUSPICION_S:
            self._suspects_damage, self._suspected = True, time.monotonic()
            self._wake.set()

    def _timed(self, job: str, action: Callable[[], None]) -> None:
        began, succeeded = time.monotonic(), False
        try:
            action()
            succeeded = True
        finally:
            self.on_job(job, time.monotonic() - began, succeeded)

    def _tail_sizes(self) -> dict[int, int]:
        """Of the tails that take rows, by their numbers."""
        segments = (
            each for gallery in self._store.state.galleries.values() for _, each in gallery.segments()
        )
        return {segment.number: segment.size_bytes for segment in segments if segment.appendable}

    def _close_idle_tails(self) -> None:
        if time.monotonic() - self._sampled < _IDLE_TAIL_S:
            return
        before, now = self._sampled_sizes, self._tail_sizes()
        self._sampled_sizes, self._sampled = now, time.monotonic()
        idle = {number for number, size in now.items() if _IDLE_TAIL_BYTES_MIN <= size == before.get(number)}
        if idle:
            self._writer.write(partial(compaction.close_tails, numbers=idle))

    def _archive_receipts(self) -> bool:
        def forget(draft: Draft) -> None:
            draft.archived_receipts = archived

        if not self._store.receipts.archiving_is_due:
            return False
        with disk.clear_errors(self._store.folder):
            archived = self._store.receipts.archive_oldest()
        self._writer.write(forget)
        return True

    def _compact_once(self) -> bool:
        with self._turn, self._store.snapshot() as state:
            for gallery in state.galleries.values():
                for collection in gallery.collections:
                    for old in compaction.due(gallery, collection):
                        job = partial(compaction.rewrite, self._store, self._writer, gallery, collection, old)
                        self._timed("compaction", job)
                        return True
        return False

    def compact(self, check_caller: CallerCheck) -> None:
        """Seal the tails, and do all the compaction that is then due."""
        self._writer.write(partial(compaction.close_tails, numbers=set(self._tail_sizes())))
        while self._compact_once():
            check_caller()

    def erase(self) -> None:
        with self._turn:
            self._timed("erasure", self._rewrite_dead)

    def _to_erase(self) -> list[tuple[str, int]]:
        """The gallery and number of each segment. Those that need least room to rewrite come first."""
        found = [
            (segment.live_count, gallery.name, segment.number)
            for gallery in self._store.state.galleries.values()
            for _, segment in gallery.segments()
            if compaction.needs_erasing(gallery, segment)
        ]
        return [(name, number) for _, name, number in sorted(found)]

    def _rewrite_segment(self, name: str, number: int) -> None:
        with self._store.snapshot() as state:  # One for each, so that each old block is let go at once.
            if gallery := state.galleries.get(name):
                for index, segment in gallery.segments():
                    if segment.number == number:
                        collection = gallery.collections[index]
                        compaction.rewrite(self._store, self._writer, gallery, collection, [segment])

    def _rewrite_dead(self) -> None:
        store, began, owed = self._store, time.time(), self._to_erase()
        self._writer.write(partial(compaction.close_tails, numbers={number for _, number in owed}))
        for name, number in owed:
            with suppress(DamageError):  # The other galleries go on, and `finish` names this one.
                self._rewrite_segment(name, number)

        def finish() -> None:
            owed_since = store.state.unerased_since
            damaged = [name for name, gallery in store.state.galleries.items() if gallery.damage]
            if not damaged:
                store.rewrite_catalog(began if self._to_erase() else None)  # Some may have died meanwhile.
                return
            store.rewrite_catalog(owed_since)
            if owed_since is not None:
                raise DamageError(f"erasure cannot finish while gallery {damaged[0]!r} is damaged; drop it")

        self._writer.between_commits(finish)

    def purge(self) -> None:
        """Erase now, and wait until no search or backup still reads an erased file."""
        self._writer.delete_expired()
        self.erase()
        self._store.confirm_erasure(_READERS_WAIT_S)

    def _check_gallery(self, name: str, invariants: bool) -> list[str]:
        """A follower's leader may replace a file before it is read, and the check must then start again."""
        store = self._store
        for _ in range(_CHECKS_MAX):
            state, records = self._writer.between_commits(lambda: (store.state, store.records_of(name)))
            gallery = state.galleries.get(name)
            if not gallery or gallery.damage:
                return [gallery.damage] if gallery else []
            loaded = manifest.load_gallery(store.folder, keys.gallery(name), records)
            if not loaded.damage:
                return self._problems(loaded, invariants)
            self._writer.between_commits(partial(store.mark_damaged, gallery, loaded.damage))
        return ["its files changed too often to be verified; check again"]

    def _problems(self, loaded: Gallery, invariants: bool) -> list[str]:
        with ExitStack() as maps:
            for _, segment in loaded.segments():
                if segment.mapping:
                    maps.callback(segment.mapping.release)
            return list(check.problems(loaded, self._store.state.next_enrolment)) if invariants else []

    def check(self, *, invariants: bool = True) -> list[str]:
        """Read everything from the disk again. A gallery that fails a checksum is refused from then on."""
        store = self._store
        with self._turn, disk.clear_errors(store.folder):
            try:
                problems = self._writer.between_commits(store.check_catalog)
            except DamageError as error:
                problems = [str(error)]
            else:
                for name in store.state.galleries:
                    problems += [
                        f"gallery {name!r}: {each}" for each in self._check_gallery(name, invariants)
                    ]
        problems += store.receipts.problems()
        for problem in problems:
            _log.error("%s", problem)
        return problems
