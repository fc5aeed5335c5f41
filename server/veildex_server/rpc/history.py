"""Read from audit logs what they have about one person.

A log names only enrolments. The lines of renewals and replacements say which succeeded which, and following
those back gives all the enrolments that the person has had.
"""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from veildex.errors import FolderError, UnavailableError
from veildex.v1.types_pb2 import AuditEvent, AuditHistory
from veildex_server.engine.values import CallerCheck
from veildex_server.rpc import audit

Reader = Callable[[Sequence[int], CallerCheck], AuditHistory]  # given a person's enrolments

_READ_BYTES = 1 << 22
_PART_EVENTS = 200  # One may list 10,000 enrolments, though hardly any does.
_SUCCESSION = re.compile(rb'"succeeded"')


def _lines(folder: Path, pattern: re.Pattern[bytes], check_caller: CallerCheck) -> Iterator[audit.Fields]:
    """Those that have the pattern, which spares parsing all the others."""
    try:
        for path in audit.files_in(folder):
            with suppress(FileNotFoundError), path.open("rb") as file:  # The retention may take it.
                while text := file.read(_READ_BYTES) + file.readline():
                    check_caller()
                    end = 0
                    while found := pattern.search(text, end):
                        start = text.rfind(b"\n", 0, found.end()) + 1
                        end = text.find(b"\n", start) + 1 or len(text)
                        with suppress(ValueError):  # A crash has cut it short.
                            yield json.loads(text[start:end])
    except OSError as error:
        raise FolderError(f"cannot read the audit log in {folder}: {error.strerror}") from None


def _within(ids: Sequence[int], first: int, last: int) -> Sequence[int]:
    return ids[bisect_left(ids, first) : bisect_right(ids, last)]


def _with_predecessors(folder: Path, enrolments: Sequence[int], check_caller: CallerCheck) -> list[int]:
    ids, lines = sorted(enrolments), _lines(folder, _SUCCESSION, check_caller)
    successions = [(line.get("made_at", 0), line.get("succeeded", ())) for line in lines]
    for _, runs in sorted(successions, key=lambda each: each[0], reverse=True):
        earlier = [
            first + id - successor
            for first, last, successor in runs
            for id in _within(ids, successor, successor + last - first)
        ]
        ids = sorted({*ids, *earlier})
    return ids


def _event(line: audit.Fields, ids: Sequence[int]) -> AuditEvent | None:
    """It tells nothing of the other people in the line."""

    def own_in(field: str) -> set[int]:
        return {id for first, last, *_ in line.get(field, ()) for id in _within(ids, first, last)}

    effects = {name: own for name in (*audit.CONSEQUENCES, "succeeded") if (own := own_in(name))}
    concerned = own_in("enrolment_ranges").union(
        set(line.get("enrolments", ())) & set(ids), *effects.values()
    )
    if not concerned:
        return None
    call = {name: line[name] for name in ("time", "method", "token", "peer")}
    return AuditEvent(**call, enrolments=sorted(concerned), effects=effects)


def read(log: audit.Audit, enrolments: Sequence[int], check_caller: CallerCheck) -> AuditHistory:
    """From one server's log."""
    log.flush()
    ids = _with_predecessors(log.folder, enrolments, check_caller)
    numbers = "|".join(map(str, ids))
    listed_or_in_ranges = re.compile(rf"\[(?:\[|(?:\d+,)*(?:{numbers})[,\]])".encode())
    events = (_event(line, ids) for line in _lines(log.folder, listed_or_in_ranges, check_caller))
    return AuditHistory(
        enrolments=ids, events=filter(None, events), removed_before=audit.removed_before(log.folder)
    )


def read_all(
    readers: dict[str, Reader], enrolments: Sequence[int], check_caller: CallerCheck
) -> AuditHistory:
    """From the logs of a cluster's members, by name. One log may show what to look for in another."""
    ids = set(enrolments)
    while True:
        whole, asked = AuditHistory(), sorted(ids)
        for member, reader in readers.items():
            try:
                own = reader(asked, check_caller)
            except UnavailableError:
                whole.members_away.append(member)
                continue
            ids.update(own.enrolments)
            whole.events.extend(own.events)
            whole.removed_before = max(whole.removed_before, own.removed_before)
        if len(ids) == len(asked):
            whole.enrolments.extend(asked)
            return whole


def parts(whole: AuditHistory) -> Iterator[AuditHistory]:
    """Each fits a message. The events come in order of time."""
    yield AuditHistory(
        enrolments=whole.enrolments, removed_before=whole.removed_before, members_away=whole.members_away
    )
    events = sorted(whole.events, key=lambda event: event.time)
    for first in range(0, len(events), _PART_EVENTS):
        yield AuditHistory(events=events[first : first + _PART_EVENTS])
