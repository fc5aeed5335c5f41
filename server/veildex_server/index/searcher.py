"""Run plans on the caller's thread, helped by a pool when there are cores to spare.

The caller starts at once and never waits for a helper that has not begun, so one urgent search gets
every core while many concurrent ones each keep their own.

A helper is never given a segment or a `Plan`, only addresses, and follows those only while it holds a
task. `search` neither returns nor raises while a task is held or can be claimed. So whatever keeps the
caller's snapshot mapped during the call is enough.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Mapping
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from veildex.errors import InvalidInputError
from veildex.hints import band_ends
from veildex_server.index.planner import STRATEGIES, Question, plan_for
from veildex_server.kernels import search as kernels
from veildex_server.kernels.counting import new_scratch
from veildex_server.kernels.jit import Bytes, Ints, Words
from veildex_server.storage.details import decode_attributes
from veildex_server.storage.state import Collection

_HELPER_NS_MIN = 40_000  # of work for each thread, which is what waking one takes
_BATCH_PROBES_MIN = 8
_POLL_S = 1e-4


class Hit(NamedTuple):
    distance: int
    subject: str
    enrolment: int
    attributes: Mapping[str, str]


class Answer(NamedTuple):
    hits: list[Hit]
    compared: int
    bits_read: int
    strategy: str  # what ran for this probe


class _Job(NamedTuple):
    """One search, as its threads share it."""

    plan_record: NDArray[Any]
    probes: Words
    hints: Bytes
    workspace: Ints
    failures: list[BaseException]  # of the helpers


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Searcher:
    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads or usable_cores()
        self._requests: SimpleQueue[tuple[_Job, int] | None] = SimpleQueue()  # with the thread's number in it
        self._bell = np.zeros(1, np.int64)
        self._scratches: deque[Ints] = deque()
        self._running: list[None] = []  # Its length counts the searches, with no lock.
        self._helpers = [
            threading.Thread(target=self._help, name="search", daemon=True) for _ in range(1, self.threads)
        ]
        for helper in self._helpers:
            helper.start()

    def close(self) -> None:
        for _ in self._helpers:
            self._requests.put(None)
        for helper in self._helpers:
            helper.join()

    def search(
        self,
        collection: Collection,
        question: Question,
        threshold: int | None,
        probes: Words,
        hints: Bytes | None,
    ) -> list[Answer]:
        """Answer each probe. The caller has checked that the shapes are those of the collection's format."""
        plan = plan_for(collection, question, threshold, hints is not None, len(probes) >= _BATCH_PROBES_MIN)
        if hints is None or not plan.uses_hints:
            hints = np.empty((len(probes), 0), np.uint8)
        threads = self._threads_for(plan.probe_ns * len(probes))
        workspace = kernels.begin(plan.record, probes, hints, threads)
        if not len(workspace):
            raise InvalidInputError(
                f"malformed hints: the bands must end after {list(band_ends(collection.format.symbols))} "
                "symbols; make probes with Protector.probe, or send no hints"
            )
        self._run(_Job(plan.record, probes, hints, workspace, []), threads)
        numbers, text = kernels.nearest_subjects(plan.record, probes, workspace)
        return _answers(numbers.tolist(), text.tobytes().decode(errors="replace").split("\0"))

    def _threads_for(self, work_ns: float) -> int:
        spare = self.threads - len(self._running)
        return max(min(spare, int(work_ns) // _HELPER_NS_MIN), 1) if spare > 1 else 1

    def _run(self, job: _Job, threads: int) -> None:
        self._running.append(None)
        try:
            for thread in range(1, threads):
                self._requests.put((job, thread))
            while not self._work(job, 0):
                if job.failures:
                    raise job.failures.pop()
                time.sleep(_POLL_S)
        except BaseException:
            kernels.call_off(job.workspace)
            raise
        finally:
            self._running.pop()

    def _work(self, job: _Job, thread: int) -> bool:
        try:
            scratch = self._scratches.pop()
        except IndexError:
            scratch = new_scratch()
        done = kernels.work(
            job.plan_record, job.probes, job.hints, job.workspace, self._bell, scratch, thread
        )
        self._scratches.append(scratch)
        return done

    def _help(self) -> None:
        while self._help_once():
            pass

    def _help_once(self) -> bool:
        """False once the searcher is closed. A job lives only in this call, so an idle helper has none."""
        request = self._requests.get()
        if request is None:
            return False
        job, thread = request
        try:
            self._work(job, thread)
        except BaseException as error:
            kernels.drop_out(job.workspace, thread)
            job.failures.append(error)
        return True


def _answers(numbers: list[int], texts: list[str]) -> list[Answer]:
    """See `kernels.search.nearest_subjects`."""
    next_text = iter(texts).__next__
    new = tuple.__new__  # It takes half the time of a named tuple's own constructor.
    answers, start = [], 0
    while start < len(numbers):
        first_hit = start + kernels.SUMMARY_NUMBERS
        hit_count, compared, bits_read, strategy = numbers[start:first_hit]
        start, hits = first_hit + 2 * hit_count, []
        for index in range(first_hit, start, 2):
            subject, attributes = next_text(), decode_attributes(next_text())
            hits.append(new(Hit, (numbers[index], subject, numbers[index + 1], attributes)))
        answers.append(new(Answer, (hits, compared, bits_read, STRATEGIES[strategy])))
    return answers
