"""Run plans on the caller's thread, helped by a pool when there are cores to spare.

The caller starts at once and never waits for a helper that has not begun, so one urgent search gets
every core while many concurrent ones each keep their own.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Mapping
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from veildex.errors import InvalidInputError
from veildex_server.index.planner import Plan, Question, plan
from veildex_server.kernels import search as kernels
from veildex_server.kernels.jit import Bytes, Ints, Words
from veildex_server.kernels.planes import SCRATCH_WORDS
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
    strategy: str


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Searcher:
    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads or usable_cores()
        self._jobs: SimpleQueue[tuple[Plan, tuple[Any, ...], int, list[BaseException]] | None] = SimpleQueue()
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
            self._jobs.put(None)
        for helper in self._helpers:
            helper.join()

    def _work(self, arguments: tuple[Any, ...], thread: int) -> bool:
        try:
            scratch = self._scratches.pop()
        except IndexError:
            memory = np.zeros(SCRATCH_WORDS + 8, np.int64)
            scratch = memory[-memory.ctypes.data % 64 // 8 :]
        done = kernels.work(*arguments, self._bell, scratch, thread)  # type: ignore[call-arg]
        self._scratches.append(scratch)
        return done

    def _help(self) -> None:
        while job := self._jobs.get():
            try:
                self._work(job[1], job[2])
            except BaseException as error:
                job[3].append(error)
            del job  # Or an idle helper would keep erased blocks mapped.

    def search(
        self,
        collection: Collection,
        question: Question,
        threshold: int | None,
        probes: Words,
        hints: Bytes | None,
    ) -> list[Answer]:
        """Answer each probe. The caller has checked that the shapes are those of the collection's format."""
        made = plan(collection, question, threshold, hints is not None, len(probes) >= _BATCH_PROBES_MIN)
        if hints is None or not made.uses_hints:
            hints = np.empty((len(probes), 0), np.uint8)
        shared, tallies = self.run(made, probes, hints)
        numbers, text = kernels.finish(made.settings, made.segments, probes, shared, tallies)
        return _answers(made, numbers.tolist(), text.tobytes().decode(errors="replace").split("\0"))

    def run(self, made: Plan, probes: Words, hints: Bytes) -> tuple[Ints, Ints]:
        """The kernels' shared words, and each thread's tally for each probe (see `kernels.job`)."""
        spare = self.threads - len(self._running)
        threads = max(min(spare, int(made.probe_ns * len(probes)) // _HELPER_NS_MIN), 1) if spare > 1 else 1
        malformed, picks, shared, tallies = kernels.begin(
            made.settings, probes, hints, made.band_ends, threads
        )
        if malformed >= 0:
            raise InvalidInputError(
                f"malformed hints: the bands must end after {made.band_ends.tolist()} symbols; "
                "make probes with Protector.probe, or send no hints"
            )
        failures: list[BaseException]
        arguments, failures = (*made[:5], probes, hints, picks, shared, tallies), []
        self._running.append(None)
        try:
            for thread in range(1, threads):
                self._jobs.put((made, arguments, thread, failures))
            while not self._work(arguments, 0):
                if failures:
                    raise failures[0]
                time.sleep(_POLL_S)
        finally:
            self._running.pop()
        return shared, tallies


def _answers(made: Plan, numbers: list[int], texts: list[str]) -> list[Answer]:
    answers, at, next_text, new = [], 0, iter(texts).__next__, tuple.__new__
    exact, strategy = made.strategy == "exact", made.strategy
    while at < len(numbers):
        end = at + 3 + 2 * numbers[at]
        hits = []
        for i in range(at + 3, end, 2):
            hits.append(new(Hit, (numbers[i + 1], next_text(), numbers[i], decode_attributes(next_text()))))
        # An exact search decides on every row, though it need not read them all.
        compared = made.visible if exact else min(numbers[at + 1], made.visible)
        answers.append(new(Answer, (hits, compared, numbers[at + 2], strategy)))
        at = end
    return answers
