"""The one thread that writes. The writes that are waiting share a commit, and small enrolments an append."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

from veildex.errors import OverloadedError, UnavailableError
from veildex_server.engine import enrolment, expiry, requests
from veildex_server.engine.staging import StagedRows
from veildex_server.engine.values import Effect, WriteIdentity
from veildex_server.storage import disk
from veildex_server.storage.draft import Draft
from veildex_server.storage.state import State
from veildex_server.storage.store import Store

_ENROLMENTS_WAITING_MAX = 256
_TICK_S = 1e-6  # between the times of two writes, at least
_GROUP_S_MAX = 0.05  # A group that has taken this long commits without waiting to take in more.
_GATHER_S_MAX = 0.01
_GATHERED_MAX = 64

T = TypeVar("T")
Change = Callable[[Draft], Effect | None]  # It may be run again if its commit fails.


@dataclass(slots=True, eq=False)
class _Job:
    change: Change
    gallery: str = ""  # that a client's write is to
    request: WriteIdentity | None = None
    joinable: StagedRows | None = None  # the rows of a small enrolment, which may join its neighbours
    outcome: Future[Effect] = field(default_factory=Future)


class _Exclusive(NamedTuple):
    action: Callable[[], Any]
    outcome: Future[Any]


class _Step(NamedTuple):
    """A draft, and the jobs that it is of with what each did."""

    draft: Draft
    done: list[tuple[_Job, Effect]]


class Writer:
    def __init__(self, store: Store, on_expiry: Callable[[str, Effect], None]) -> None:
        self.on_commit: Callable[[float], None] = lambda seconds: None
        self.upkeep_due = threading.Event()  # There is a new file to compact, or receipts to archive.
        self._store, self._on_expiry = store, on_expiry
        self._queue: deque[_Job | _Exclusive] = deque()
        self._arrival = threading.Condition()
        self._closed = False
        self._turn_began_at: float | None = None
        self._last_made_at = 0.0
        self._expected = 1  # small enrolments: as many as were in hand at the last commit
        self._thread = threading.Thread(target=self._run, name="writer", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        return len(self._queue)

    @property
    def settled_until(self) -> float:
        """Every write whose `made_at` is earlier than this is in the current snapshot."""
        now = time.time()
        return min(now, self._turn_began_at or now)

    def require_room_for_enrolment(self) -> None:
        """Any other write holds a thread while it waits, which bounds them, so none of those is refused."""
        if self.waiting >= _ENROLMENTS_WAITING_MAX:
            raise OverloadedError(f"{_ENROLMENTS_WAITING_MAX} writes are waiting already; try again later")

    def write(self, change: Change, gallery: str = "", request: WriteIdentity | None = None) -> Effect:
        """Return once the change is durable and visible, or was so already under this request id."""
        job = _Job(change, gallery, request)
        self._enqueue(job)
        return job.outcome.result()

    def enrol(self, staged: StagedRows, request: WriteIdentity) -> Future[Effect]:
        """Begin a small enrolment that only adds. It needs no thread to wait for it."""
        self.require_room_for_enrolment()
        job = _Job(partial(_enrol, [staged]), staged.gallery, request, staged)
        self._enqueue(job)
        return job.outcome

    def delete_expired(self) -> None:
        for name, gallery in self._store.state.galleries.items():
            if expiry.is_due(gallery):
                self._enqueue(job := self._expiry_job(name))
                job.outcome.result()

    def _expiry_job(self, name: str) -> _Job:
        def tell(outcome: Future[Effect]) -> None:
            if not outcome.exception() and outcome.result().deleted is not None:
                self._on_expiry(name, outcome.result())

        job = _Job(partial(expiry.delete_expired, name=name), name)
        job.outcome.add_done_callback(tell)
        return job

    def has_seen(self, name: str, request: WriteIdentity) -> bool:
        """Whether a write is a repeat, to which checks on the gallery as it now is do not apply."""
        return bool(requests.repeats(self._store, (), self._store.state.galleries.get(name), name, [request]))

    def between_commits(self, action: Callable[[], T]) -> T:
        """Run something that needs the store to itself."""
        return self.begin_between_commits(action).result()

    def begin_between_commits(self, action: Callable[[], T]) -> Future[T]:
        outcome: Future[T] = Future()
        self._enqueue(_Exclusive(action, outcome))
        return outcome

    @property
    def latest_time(self) -> float:
        """Later than every write so far."""
        return max(time.time(), self._last_made_at + _TICK_S)

    def keep_times_after(self, moment: float) -> None:
        """An earlier leader's clock may have been ahead of ours, and a restore sorts writes by time."""
        self._last_made_at = max(self._last_made_at, moment)

    def close(self) -> None:
        """Finish the writes that are waiting."""
        with self._arrival:
            self._closed = True
            self._arrival.notify()
        self._thread.join()

    def _enqueue(self, job: _Job | _Exclusive) -> None:
        with self._arrival:
            if self._closed:
                raise UnavailableError("veildex is shutting down")
            self._queue.append(job)
            if self._is_ready():
                self._arrival.notify()

    def _is_ready(self) -> bool:
        if self._closed or len(self._queue) >= self._expected:
            return True
        return any(isinstance(job, _Exclusive) or not job.joinable for job in self._queue)

    def _run(self) -> None:
        while True:
            with self._arrival:
                # Callers who shared a commit mostly come again. A short wait for them saves commits, each of
                # which keeps Python's lock from the searches. One who enrolled alone never waits.
                self._arrival.wait_for(self._is_ready, _GATHER_S_MAX)
                self._expected = 1
                self._arrival.wait_for(self._is_ready)
            if not self._queue:
                return
            self._take_turn()

    def _take_turn(self) -> None:
        if isinstance(first := self._queue[0], _Exclusive):
            self._queue.popleft()
            try:
                first.outcome.set_result(first.action())
            except Exception as error:
                first.outcome.set_exception(error)
            return
        group: list[_Step] = []
        began, self._turn_began_at = time.monotonic(), time.time()
        while time.monotonic() - began < _GROUP_S_MAX and (jobs := self._next_jobs()):
            self._add(jobs, group)
        self._commit(group)
        self._turn_began_at = None

    def _next_jobs(self) -> list[_Job]:
        """One job, or a run of enrolments that come to the same whether they are made apart or as one."""
        jobs: list[_Job] = []
        taken: set[bytes | str] = set()  # their subjects and request ids
        while self._queue and isinstance(job := self._queue[0], _Job):
            rows, names = job.joinable, set[bytes | str]()
            if rows and job.request:
                names.update(filter(None, (*b"".join(rows.subject_ids).split(b"\0"), job.request.id)))
            if jobs and not (rows and rows.can_join(jobs[0].joinable) and taken.isdisjoint(names)):
                break
            jobs.append(job)
            taken |= names
            self._queue.popleft()
        return jobs

    def _base(self, group: list[_Step]) -> State:
        return group[-1].draft.state if group else self._store.state

    def _add(self, jobs: list[_Job], group: list[_Step]) -> None:
        base = self._base(group)
        # Or a client's write could revive somebody who has expired, or give their expiry to a newcomer.
        if jobs[0].request and (gallery := base.galleries.get(jobs[0].gallery)) and expiry.is_due(gallery):
            self._add([self._expiry_job(gallery.name)], group)
            base = self._base(group)
        try:
            group.append(self._draft(jobs, base, group))
        except Exception as error:
            if len(jobs) > 1:  # Find out whose fault it is.
                for job in jobs:
                    self._add([job], group)
                return
            self._refuse(jobs[0], error, base, group)

    def _refuse(self, job: _Job, error: Exception, base: State, group: list[_Step]) -> None:
        """A refusal may rest on the writes before it, so they must be real before it is told."""
        self._commit(group)
        group.clear()
        if self._store.state is base:
            job.outcome.set_exception(error)
        else:
            self._add([job], group)

    def _draft(self, jobs: list[_Job], base: State, group: list[_Step]) -> _Step:
        draft = self._store.draft(base)
        with disk.clear_errors(self._store.folder):
            try:
                return _Step(draft, self._apply(jobs, draft, [step.draft for step in group]))
            except Exception:
                self._store.discard([draft])
                raise

    def _apply(self, jobs: list[_Job], draft: Draft, earlier: list[Draft]) -> list[tuple[_Job, Effect]]:
        """The jobs are all to one gallery."""
        name, before = jobs[0].gallery, draft.state
        client_requests = [job.request for job in jobs if job.request]
        for request in client_requests:
            request.check()
        repeats = requests.repeats(self._store, earlier, before.galleries.get(name), name, client_requests)
        new = [job for job in jobs if job.request not in repeats]
        effects: list[Effect] = []
        if len(new) == 1:
            effects = [new[0].change(draft) or Effect()]
        elif new:
            effects = _enrol_joined([job.joinable for job in new if job.joinable], draft)

        gallery = draft.state.galleries.get(name)
        concerned = gallery or before.galleries.get(name)
        for job, effect in zip(new, effects, strict=True):
            effect.gallery_id = concerned.id if concerned else ""
            effect.made_at = self._last_made_at = self.latest_time
            if job.request:
                requests.file_receipt(draft, gallery, name, job.request, effect)
        repeated = [(job, repeats[job.request]) for job in jobs if job.request and job.request in repeats]
        return [*zip(new, effects, strict=True), *repeated]

    def _commit(self, group: list[_Step]) -> None:
        if not group:
            return
        drafts, began = [step.draft for step in group], time.monotonic()
        done = [each for step in group for each in step.done]
        try:
            has_receipts = any(draft.receipts or draft.archived_receipts for draft in drafts)
            if has_receipts or drafts[-1].state is not self._store.state:
                self._store.commit(drafts)
        except Exception as error:
            with contextlib.suppress(OSError):  # The next erasure sweeps what is left.
                self._store.discard(drafts)
            if len(done) == 1:
                done[0][0].outcome.set_exception(error)
            else:
                self._try_singly([job for job, _ in done])
            return
        self.on_commit(time.monotonic() - began)
        self._turn_began_at = time.time()  # All so far are settled, before their callers hear.
        if done[-1][0].joinable:
            self._expected = min(len(done) + self.waiting, _GATHERED_MAX)
        for job, effect in done:
            job.outcome.set_result(effect)
        if self._store.receipts.archiving_is_due or any(draft.new_files for draft in drafts):
            self.upkeep_due.set()

    def _try_singly(self, jobs: list[_Job]) -> None:
        """After their commit has failed. A delete can succeed where an enrolment cannot."""
        for job in jobs:
            alone: list[_Step] = []
            self._add([job], alone)
            self._commit(alone)


def _enrol(enrolments: Sequence[StagedRows], draft: Draft) -> Effect:
    staged = StagedRows.joined(enrolments)
    return enrolment.enrol(draft, staged.gallery, staged.format, staged.rows(), staged.options)


def _enrol_joined(enrolments: Sequence[StagedRows], draft: Draft) -> list[Effect]:
    whole, effects, first = _enrol(enrolments, draft), [], 0
    if any(changed is not None and len(changed) for changed in (whole.suspended, whole.regrouped)):
        raise _NotJoinableError
    for staged in enrolments:
        ids = whole.answer[first : first + staged.count]
        effects.append(Effect(ids, about=ids))
        first += staged.count
    return effects


class _NotJoinableError(Exception):
    """A change to a subject's details is recorded with the request that made it, so each must run alone."""
