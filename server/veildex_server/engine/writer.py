"""The one thread that writes. It groups the writes that are waiting into a single commit."""

import contextlib
import hashlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

import numpy as np

from veildex.errors import InvalidInputError, OverloadedError, UnavailableError
from veildex_server.kernels.jit import Ints
from veildex_server.storage import disk, keys
from veildex_server.storage.draft import Draft
from veildex_server.storage.store import Store

WAITING_MAX = 256
_GROUP_S_MAX = 0.05  # A group that has taken this long commits without waiting to take in more.
_FINGERPRINT_BYTES = 4  # enough to tell two requests apart, and too few to rebuild anything from

T = TypeVar("T")
# A change may be run again if its commit fails. Its numbers are all that a replay gets back.
Change = Callable[[Draft], Ints | None]


class Request(NamedTuple):
    """A client's write."""

    id: str  # may be empty
    content: bytes  # a digest of what it asks for
    check: Callable[[], None]  # raises if the client has stopped waiting


@dataclass
class _Job:
    action: Callable[..., Any]
    request: Request | None = None
    alone: bool = False
    outcome: Future[Any] = field(default_factory=Future)


def _pack(numbers: Ints) -> bytes:
    """As runs of consecutive numbers: the first of each, then the length of each."""
    starts = (
        np.flatnonzero(np.diff(numbers, prepend=numbers[:1]) != 1)
        if len(numbers) > 1
        else np.arange(len(numbers))
    )
    return np.concatenate((numbers[starts], starts[1:] - starts[:-1], len(numbers) - starts[-1:])).tobytes()


def _unpack(data: bytes) -> Ints:
    firsts, lengths = np.frombuffer(data, np.int64).reshape(2, -1)
    numbers: Ints = np.arange(lengths.sum()) + (firsts - lengths.cumsum() + lengths).repeat(lengths)
    return numbers


class Writer:
    def __init__(self, store: Store) -> None:
        self.on_commit: Callable[[float], None] = lambda seconds: None
        self.new_file = threading.Event()  # Compaction may be due.
        self._store = store
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._closing, self._closed = threading.Lock(), False
        self._thread = threading.Thread(target=self._run, name="writer", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        return self._jobs.qsize()

    def write(self, change: Change, request: Request | None = None) -> Ints:
        """Return once the change is durable and visible, or was so already under this request id."""
        if request and self.waiting >= WAITING_MAX:
            raise OverloadedError(f"{WAITING_MAX} writes are waiting already; try again later")
        numbers: Ints = self._submit(_Job(change, request))
        return numbers

    def between_commits(self, action: Callable[[], T]) -> T:
        """Run something that needs the store to itself."""
        result: T = self._submit(_Job(action, alone=True))
        return result

    def close(self) -> None:
        """Finish the writes that are waiting."""
        with self._closing:
            self._closed = True
            self._jobs.put(None)
        self._thread.join()

    def _submit(self, job: _Job) -> Any:
        with self._closing:
            if self._closed:
                raise UnavailableError("veildex is shutting down")
            self._jobs.put(job)
        try:
            return job.outcome.result()
        finally:
            del job  # An error's traceback would otherwise form a cycle, and keep a snapshot.

    def _run(self) -> None:
        while self._take_turn():
            pass

    def _take_turn(self) -> bool:
        group: list[tuple[_Job, Draft, Ints]] = []
        job, began = self._jobs.get(), time.monotonic()
        while job and not job.alone:
            self._add(job, group)
            if self._jobs.empty() or time.monotonic() - began > _GROUP_S_MAX:
                break
            job = self._jobs.get()
        self._commit(group)
        if job and job.alone:
            try:
                job.outcome.set_result(job.action())
            except Exception as error:
                job.outcome.set_exception(error)
        return job is not None

    def _add(self, job: _Job, group: list[tuple[_Job, Draft, Ints]]) -> None:
        try:
            draft = self._store.draft(group[-1][1].state if group else self._store.state)
            with disk.clear_errors(self._store.folder):
                try:
                    group.append((job, draft, self._apply(job, draft, [each[1] for each in group])))
                except Exception:
                    self._store.discard([draft])
                    raise
        except Exception as error:
            expected = group[-1][1].state if group else self._store.state
            self._commit(group)  # A refusal may rest on these writes, so they must be real before it is told.
            group.clear()
            if self._store.state is expected:
                job.outcome.set_exception(error)
            else:
                self._add(job, group)

    def _apply(self, job: _Job, draft: Draft, earlier: list[Draft]) -> Ints:
        key = fingerprint = b""
        if job.request:
            job.request.check()
        if job.request and job.request.id:
            id = job.request.id.encode()
            key = keys.request(hashlib.sha256(id).digest()[:16])
            fingerprint = hashlib.sha256(job.request.content + id).digest()[:_FINGERPRINT_BYTES]
            receipt = next(
                (d.receipts[key] for d in earlier if key in d.receipts), None
            ) or self._store.receipt(key)
            if receipt and not receipt.startswith(fingerprint):
                raise InvalidInputError(
                    "this request id was used for a different write; give each write its own"
                )
            if receipt:
                return _unpack(receipt[_FINGERPRINT_BYTES:])
        numbers: Ints | None = job.action(draft)
        numbers = np.empty(0, np.int64) if numbers is None else numbers
        if key:
            draft.receipts[key] = fingerprint + _pack(numbers)
        return numbers

    def _commit(self, group: list[tuple[_Job, Draft, Ints]]) -> None:
        if not group:
            return
        drafts, began = [draft for _, draft, _ in group], time.monotonic()
        try:
            if drafts[-1].state is not self._store.state or any(draft.receipts for draft in drafts):
                self._store.commit(drafts)
        except Exception as error:
            with contextlib.suppress(OSError):  # The next erasure sweeps what is left.
                self._store.discard(drafts)
            if len(group) == 1:
                group[0][0].outcome.set_exception(error)
                return
            for job, _, _ in group:  # One at a time: a delete can succeed where an enrolment cannot.
                self._add(job, single := list[tuple[_Job, Draft, Ints]]())
                self._commit(single)
            return
        self.on_commit(time.monotonic() - began)
        for job, _, numbers in group:
            job.outcome.set_result(numbers)
        if any(draft.new_files for draft in drafts):
            self.new_file.set()
