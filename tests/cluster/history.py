"""What clients did and saw, and the check of that against the cluster's promises. It knows no veildex.

A fact is anything that a read can observe, such as whom a face matches or whether a token works. Each has
one writer, who repeats a write until it is acknowledged and only then begins the next. So its values have a
known order, and a read must give the last that was acknowledged before the read began, or a later one whose
write had begun before the read ended. Every fact is None until its first write.
"""

import math
import time
from bisect import bisect_left
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass
class Write:
    value: Any
    began: float
    acknowledged: float = math.inf


class Read(NamedTuple):
    member: str
    fact: Any
    value: Any
    began: float
    ended: float


class Violation(NamedTuple):
    kind: str
    detail: str


class History:
    """Any thread may add to it."""

    def __init__(self):
        self._started = time.monotonic()
        self.writes = defaultdict(lambda: [Write(None, -math.inf, -math.inf)])  # by fact
        self.reads = []
        self.survivors = []  # for each loss of a disk, the reads of each disk that was left
        self.races = []  # for each, its winners
        self.enrolments = set()  # an id, and the template that it was given to or found on
        self.repeats = []  # a request id, its first answer, and a later one
        self.errors = []  # that no fault can excuse

    def now(self):
        return time.monotonic() - self._started

    @contextmanager
    def writing(self, values):
        """Of one or more facts. The write counts as acknowledged if the block ends without an error."""
        writes = {fact: Write(value, self.now()) for fact, value in values.items()}
        for fact, write in writes.items():
            self.writes[fact].append(write)
        yield
        for write in writes.values():
            write.acknowledged = self.now()

    def violations(self):
        checks = self._wrong_reads, self._lost_writes, self._wrong_races, self._wrong_ids, self._wrong_repeats
        return [each for check in checks for each in check()] + [Violation("error", e) for e in self.errors]

    def _judge(self, read):
        writes = self.writes[read.fact]
        due = bisect_left(writes, read.began, key=lambda write: write.acknowledged) - 1
        begun = bisect_left(writes, read.ended, key=lambda write: write.began)
        if any(write.value == read.value for write in writes[due:begun]):
            return None
        return Violation(
            "stale answer" if any(write.value == read.value for write in writes[:due]) else "wrong answer",
            f"{read.member} gave {read.value!r} for {read.fact} from {read.began:.3f} to {read.ended:.3f} s; "
            f"{writes[due].value!r} was acknowledged at {writes[due].acknowledged:.3f} s",
        )

    def _wrong_reads(self):
        return filter(None, map(self._judge, self.reads.copy()))

    def _lost_writes(self):
        for disks in self.survivors:
            lacks = [next(filter(None, map(self._judge, reads)), None) for reads in disks]
            if all(lacks):
                yield Violation("lost write", "; ".join(each.detail for each in lacks))

    def _wrong_races(self):
        for race, winners in enumerate(self.races):
            if len(winners) != 1:
                yield Violation("not one winner", f"race {race} was won by {winners}")

    def _wrong_ids(self):
        templates, ids = {}, {}
        for enrolment, template in sorted(self.enrolments.copy()):
            if (other := templates.setdefault(enrolment, template)) != template:
                yield Violation("id used twice", f"{enrolment} is the id of {other} and of {template}")
            if (other := ids.setdefault(template, enrolment)) != enrolment:
                yield Violation("enrolled twice", f"{template} has the ids {other} and {enrolment}")

    def _wrong_repeats(self):
        for request_id, first, later in self.repeats:
            if later != first:
                yield Violation("repeat differs", f"{request_id} was answered {first!r}, and then {later!r}")
