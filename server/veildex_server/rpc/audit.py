"""The audit log: a JSON line for each call, in a file for each day. It names enrolments, never subjects."""

import json
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from veildex.errors import FolderError, VeildexError
from veildex_server.rpc import decode
from veildex_server.storage import disk
from veildex_server.storage.state import Gallery

_log = logging.getLogger(__name__)
_LISTED_IDS_MAX = 1000
_PENDING_LINES_MAX = 100_000
_STRANGERS_PER_S_MAX = 10  # Someone with no token must not be able to fill the disk.

Ids = Sequence[int]
quoted = lru_cache(4096)(json.dumps)


def _nearest(results: Any) -> Ids:
    return [result.candidates[0].enrolment for result in results if result.candidates]


# The enrolments that a response is about.
ANSWERED: dict[str, Callable[[Any], Ids]] = {
    "Identify": lambda response: _nearest((response.result,)),
    "Search": lambda response: _nearest((response.result,)),
    "IdentifyStream": lambda response: _nearest(response.results),
    "SearchStream": lambda response: _nearest(response.results),
    "Verify": lambda response: [response.match.enrolment] if response.HasField("match") else [],
    "GetSubject": lambda response: response.subject.enrolments,
    "Enrol": lambda response: response.enrolments[:],
    "EnrolIfNew": lambda response: [id for each in response.admissions for id in each.enrolments],
}


def _of_subjects(gallery: Gallery | None, subjects: Sequence[str]) -> Any:
    with suppress(VeildexError):  # It is for the service to refuse a malformed id.
        if gallery and subjects and (found := gallery.find(decode.subjects(subjects).canonical())):
            return np.concatenate([each.segment.rows.enrolments[each.at] for each in found])
    return []


# The enrolments that a request is about to change.
ASKED: dict[str, Callable[[Gallery | None, Any], Ids]] = {
    "DeleteSubjects": lambda gallery, request: _of_subjects(gallery, request.subjects[:]),
    "UpdateSubject": lambda gallery, request: _of_subjects(gallery, [request.subject]),
    "MergeSubjects": lambda gallery, request: _of_subjects(gallery, [request.subject, request.into]),
    "MoveEnrolment": lambda gallery, request: [request.enrolment],
    "DeleteEnrolment": lambda gallery, request: [request.enrolment],
}


def _about_token(name: str, **more: object) -> str:
    return "," + json.dumps({"target": name[:200], **more}, separators=(",", ":"))[1:-1]


# Further fields, from a request that succeeded.
DETAILS: dict[str, Callable[[Any], str]] = {
    "CreateToken": lambda request: _about_token(
        request.token.name, role=request.token.role, galleries=request.token.galleries[:] or None
    ),
    "RotateToken": lambda request: _about_token(request.name),
    "RevokeToken": lambda request: _about_token(request.name),
}


def enrolments_field(parts: Sequence[Ids]) -> str:
    if len(parts) == 1 and len(parts[0]) == 1:
        return f',"enrolments":[{parts[0][0]}]'
    if sum(map(len, parts)) <= _LISTED_IDS_MAX:
        return f',"enrolments":[{",".join(str(id) for part in parts for id in part)}]'
    ids = np.concatenate([np.array(part, np.int64) for part in parts])
    ids.sort(kind="stable")
    gaps = np.flatnonzero(np.diff(ids) > 1)
    ranges = np.column_stack((ids[np.r_[0, gaps + 1]], ids[np.r_[gaps, -1]]))
    return f',"enrolment_ranges":{json.dumps(ranges.tolist(), separators=(",", ":"))}'


class Audit:
    """Lines wait in memory for `flush`, and reach the disk itself at `sync`."""

    def __init__(self, folder: Path) -> None:
        self.failures = 0
        self._folder = folder
        self._lines: deque[str] = deque(maxlen=_PENDING_LINES_MAX)
        self._second, self._strangers = (0, ""), 0
        self._day, self._descriptor = "", -1
        self._unwritten, self._unsynced, self._failing = b"", False, False
        self._writing = threading.Lock()
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._open_today()
        except OSError as error:
            raise FolderError(f"cannot keep the audit log in {folder}: {error.strerror}") from None

    def record(
        self, token: str | None, peer: str, method: str, gallery: str | None, code: str, more: str
    ) -> None:
        now = time.time()
        second, stamp = self._second
        if int(now) != second:
            self._second = second, stamp = int(now), time.strftime("%FT%T", time.gmtime(now))
            self._strangers = 0
        if token is None:
            self._strangers += 1
            if self._strangers > _STRANGERS_PER_S_MAX:
                return
        self._lines.append(
            f'{{"time":"{stamp}.{int((now - second) * 1000):03}Z","token":{quoted(token)},'
            f'"peer":{quoted(peer)},"method":"{method}","gallery":{quoted(gallery)},"code":"{code}"{more}}}\n'
        )

    def _open_today(self) -> None:
        if (day := time.strftime("%F", time.gmtime())) == self._day:
            return
        descriptor = disk.private(str(self._folder / f"audit-{day}.jsonl"), os.O_RDWR | os.O_APPEND)
        old, self._descriptor, self._day = self._descriptor, descriptor, day
        if (size := os.fstat(descriptor).st_size) and os.pread(descriptor, 1, size - 1) != b"\n":
            self._unwritten = b"\n"  # A crash cut the last line short.
        if old >= 0:
            with open(old, "rb") as finished:
                os.fsync(finished)
        disk.sync(self._folder)

    def _failed(self, error: OSError) -> None:
        # Calls go on: deleting has to work on a full disk.
        self.failures += 1
        if not self._failing:
            _log.error("cannot write the audit log: %s", error.strerror)
        self._failing = True

    def flush(self) -> None:
        """Hand the lines to the system, where they outlive this process."""
        with self._writing:
            try:
                self._write_out()
                if self._lines:
                    self._open_today()
                    self._unwritten += "".join(
                        [self._lines.popleft() for _ in range(len(self._lines))]
                    ).encode()
                    self._write_out()
            except OSError as error:
                self._failed(error)

    def _write_out(self) -> None:
        while self._unwritten:
            self._unwritten = self._unwritten[os.write(self._descriptor, self._unwritten) :]
            self._unsynced, self._failing = True, False

    def sync(self) -> None:
        self.flush()
        try:
            with self._writing:  # The copy lets writes go on meanwhile.
                if not self._unsynced:
                    return
                self._unsynced, copy = False, os.dup(self._descriptor)
            with open(copy, "rb") as file:
                os.fsync(file)
        except OSError as error:
            self._failed(error)

    def close(self) -> None:
        self.sync()
        os.close(self._descriptor)
