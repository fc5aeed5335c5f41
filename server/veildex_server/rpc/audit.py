"""The audit log: a JSON line for each call, in a file for each day. It names enrolments, never subjects."""

import json
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from veildex.errors import FolderError
from veildex.output import sync_folder
from veildex_server.engine.values import Effect, Ints

_log = logging.getLogger(__name__)
EXPIRY = "Expire"  # in place of a method, on the line of subjects who have expired
CONSEQUENCES = ("deleted", "suspended", "resumed", "regrouped")  # fields that hold ranges of enrolments
_REMOVAL_MARK = "audit-removed-before-"  # and a day: the name of an empty file
_DAY_S = 24 * 3600
_LISTED_IDS_MAX = 1000
_PENDING_LINES_MAX = 100_000
_ANONYMOUS_PER_S_MAX = 10  # Someone with no token must not be able to fill the disk.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

Fields = dict[str, Any]


def file_name(day: str) -> str:
    return f"audit-{day}.jsonl"


def files_in(folder: Path) -> list[Path]:
    """The oldest first."""
    return sorted(folder.glob(file_name("????-??-??")))


def removed_before(folder: Path) -> str:
    """The day before which the retention has removed files, or else nothing."""
    marks = folder.glob(f"{_REMOVAL_MARK}*")
    return max((path.name.removeprefix(_REMOVAL_MARK) for path in marks), default="")


def day_of(moment: float) -> str:
    return time.strftime("%F", time.gmtime(moment))


@lru_cache(2)
def _second(moment: int) -> str:
    return time.strftime("%FT%T", time.gmtime(moment))


def timestamp(moment: float) -> str:
    """These sort as their times do."""
    return f"{_second(int(moment))}.{int(moment % 1 * 1000):03}Z"


def _runs(*columns: Ints) -> tuple[Ints, Ints]:
    """The first and last index of each run in which every column counts up by one."""
    breaks = np.flatnonzero(np.logical_or.reduce([np.diff(column) != 1 for column in columns]))
    return np.append(0, breaks + 1), np.append(breaks, len(columns[0]) - 1)


def _ranges(ids: Ints) -> list[list[int]]:
    """As [first, last] pairs."""
    ids = np.sort(ids, kind="stable")
    ids = ids[np.diff(ids, prepend=-1) != 0]
    firsts, lasts = _runs(ids)
    ranges: list[list[int]] = np.column_stack((ids[firsts], ids[lasts])).tolist()
    return ranges


def expand(ranges: Iterable[Sequence[int]]) -> Iterable[int]:
    return (id for first, last in ranges for id in range(first, last + 1))


def enrolment_fields(ids: list[int] | Ints) -> Fields:
    if len(ids) > _LISTED_IDS_MAX:
        return {"enrolment_ranges": _ranges(np.asarray(ids))}
    return {"enrolments": ids if isinstance(ids, list) else ids.tolist()}


def effect_fields(effect: Effect) -> Fields:
    """`replay` reads these back."""
    fields: Fields = {"repeated": True} if effect.repeated else {}
    if effect.made_at is None:  # a dry run, or a repeat whose receipt kept no more
        return fields
    fields |= {"made_at": effect.made_at, "gallery_id": effect.gallery_id}
    if effect.about is not None:
        fields |= enrolment_fields(effect.about)
    if effect.renewing:
        fields["renewing"] = True
    if effect.threshold is not None:
        fields["threshold"] = effect.threshold
    for name in CONSEQUENCES:
        ids = getattr(effect, name)
        if ids is not None and len(ids):
            fields[name] = _ranges(ids)
    if effect.succeeded is not None and effect.successors is not None and len(effect.succeeded):
        order = np.argsort(effect.succeeded)
        old, new = effect.succeeded[order], effect.successors[order]
        firsts, lasts = _runs(old, new)
        fields["succeeded"] = np.column_stack((old[firsts], old[lasts], new[firsts])).tolist()
    return fields


class Audit:
    """Lines wait in memory for `flush`, and reach the disk itself at `sync`."""

    def __init__(self, folder: Path, retention_days: int | None = None) -> None:
        self.failures = 0
        self.folder, self._retention_days = folder, retention_days
        self._retained_from = ""  # the day that the retention was last applied for
        self._lines: deque[Fields] = deque(maxlen=_PENDING_LINES_MAX)
        self._anonymous_second, self._anonymous_lines = 0, 0
        self._day, self._descriptor = "", -1
        self._unwritten, self._unsynced, self._failing = b"", False, False
        self._is_new_file = False  # Its folder is still to be synced.
        self._writing = threading.Lock()

    def open(self) -> None:
        """Find out now, and not at the first line, that the log cannot be kept."""
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._writing:
                self._open_today()
        except OSError as error:
            raise FolderError(f"cannot keep the audit log in {self.folder}: {error.strerror}") from None

    def record(
        self, token: str | None, peer: str, method: str, gallery: str | None, code: str, fields: Fields
    ) -> None:
        now = time.time()
        if token is None and code != "OK":
            if int(now) != self._anonymous_second:
                self._anonymous_second, self._anonymous_lines = int(now), 0
            self._anonymous_lines += 1
            if self._anonymous_lines > _ANONYMOUS_PER_S_MAX:
                return
        call = {"token": token, "peer": peer, "method": method, "gallery": gallery, "code": code}
        self._lines.append({"time": timestamp(now), **call, **fields})

    def record_expiry(self, gallery: str, effect: Effect) -> None:
        self.record(None, "", EXPIRY, gallery, "OK", effect_fields(effect))
        self.flush()

    def apply_retention(self) -> None:
        """Remove the files whose every line is too old. A mark first tells a restore that they are gone."""
        if self._retention_days is None:
            return
        day = day_of(time.time() - self._retention_days * _DAY_S)
        if day == self._retained_from:
            return
        try:
            if old := [path for path in files_in(self.folder) if path.name < file_name(day)]:
                marks = set(self.folder.glob(f"{_REMOVAL_MARK}*"))
                mark = self.folder / f"{_REMOVAL_MARK}{max(day, removed_before(self.folder))}"
                mark.touch(0o600)
                sync_folder(self.folder)
                for path in (*old, *(marks - {mark})):
                    path.unlink()
            self._retained_from = day
        except OSError as error:
            self._failed(error)

    def _open_today(self) -> None:
        if (day := day_of(time.time())) == self._day:
            return
        descriptor = os.open(self.folder / file_name(day), os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        old, self._descriptor, self._day = self._descriptor, descriptor, day
        if (size := os.fstat(descriptor).st_size) and os.pread(descriptor, 1, size - 1) != b"\n":
            self._unwritten = b"\n"  # A crash cut the last line short.
        if old >= 0:
            with open(old, "rb") as finished:
                os.fsync(finished)
        self._is_new_file = not size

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
                    lines = [_encode(self._lines.popleft()) + "\n" for _ in range(len(self._lines))]
                    self._unwritten += "".join(lines).encode()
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
            if self._is_new_file:
                self._is_new_file = False
                sync_folder(self.folder)
        except OSError as error:
            self._failed(error)

    def close(self) -> None:
        self.sync()
        if self._descriptor >= 0:
            os.close(self._descriptor)
