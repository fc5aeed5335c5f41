"""Read from the audit log what has happened since a backup, so that a restore can repeat it.

The log names enrolments and never subjects. A renewal or a replacement gives a subject new enrolment ids,
and its line says which succeeded which. Following that back gives the ids that the backup has.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from veildex.errors import InputFileError
from veildex_server.engine.restoration import LaterChanges
from veildex_server.rpc import audit
from veildex_server.rpc.policy import POLICIES

_WRITES = "|".join([audit.EXPIRY, *(name for name, policy in POLICIES.items() if policy.writes)])
_IS_WRITE = re.compile(f'"method":"(?:{_WRITES})"'.encode())
_CONSEQUENCES = {*audit.CONSEQUENCES, "succeeded", "renewing"}
_LOGGED_WITHIN_S = 0.001  # A line's own time is cut to milliseconds.


@dataclass
class History:
    galleries: dict[str, LaterChanges]
    writes: int = 0
    revoked: dict[str, str] = field(default_factory=dict)  # each token's name, by its secret's fingerprint


class _Lineage:
    """Which earlier enrolments each enrolment carries on."""

    def __init__(self) -> None:
        self._predecessors: dict[int, list[int]] = {}

    def succeed(self, runs: Sequence[Sequence[int]]) -> None:
        for first, last, first_successor in runs:
            for successor, id in enumerate(range(first, last + 1), first_successor):
                self._predecessors.setdefault(successor, []).extend([id, *self._predecessors.pop(id, ())])

    def with_predecessors(self, ids: Any) -> list[int]:
        return [each for id in ids for each in (id, *self._predecessors.get(id, ()))]


def _about(line: audit.Fields) -> Any:
    return line.get("enrolments") or audit.expand(line.get("enrolment_ranges", ()))


def _upgraded(line: audit.Fields) -> audit.Fields:
    """A line of release 0.1.0 lists a write's enrolments, and does not say what became of them."""
    ranges = [[id, id] for id in _about(line)]
    if line["method"] in ("DeleteSubjects", "DeleteEnrolment"):
        return line | {"gallery_id": "", "deleted": ranges}
    return line | {"gallery_id": "", "regrouped": ranges if line["method"] == "UpdateSubject" else []}


def _follow(line: audit.Fields, later: LaterChanges, lineage: _Lineage) -> None:
    def named(field: str) -> list[int]:
        return lineage.with_predecessors(audit.expand(line.get(field, ())))

    method, succeeded = line["method"], line.get("succeeded", ())
    if method != "DeleteEnrolment":  # Those that it carried on pass to its successor, and stay.
        later.deleted.update(named("deleted"))
    if method in ("Enrol", "Sync") and not line.get("renewing"):
        later.changed.update(lineage.with_predecessors(audit.expand(run[:2] for run in succeeded)))
    lineage.succeed(succeeded)
    if method == "DeleteEnrolment":
        later.deleted.update(named("deleted"))
    later.suspended |= dict.fromkeys(named("suspended"), True) | dict.fromkeys(named("resumed"), False)
    later.changed.update(named("regrouped"))
    if method in ("MergeSubjects", "MoveEnrolment", "RenameSubject", "Adjudicate"):
        later.changed.update(lineage.with_predecessors(_about(line)))
    later.dropped |= method == "DropGallery"
    later.renewed |= method == "FinishRenewal" or bool(line.get("renewing"))
    later.threshold = line.get("threshold", later.threshold)


def _writes(folders: Sequence[Path], since: float | None) -> Iterator[audit.Fields]:
    """The lines of the writes that were made, from the beginning of that day."""
    paths = [path for folder in folders for path in audit.files_in(folder)]
    first_day = audit.day_of(since or 0)
    for folder in folders:
        if not any(path.parent == folder for path in paths):
            raise InputFileError(
                f"nothing was restored: {folder} has no audit log, such as audit-2027-01-31.jsonl"
            )
        if (kept_from := audit.removed_before(folder)) > first_day:
            raise InputFileError(
                f"nothing was restored: the audit log in {folder} has been removed up to {kept_from}, so "
                "people who were deleted after the backup would return; restore a later backup"
            )
    for path in paths:
        if path.name >= audit.file_name(first_day):
            yield from _lines_of(path)


def _lines_of(path: Path) -> Iterator[audit.Fields]:
    try:
        with path.open("rb") as file:
            for text in filter(_IS_WRITE.search, file):
                # A crash can cut a line short, but only that of a write that was never acknowledged.
                if text.rstrip().endswith(b"}") and (line := json.loads(text))["code"] == "OK":
                    line["logged_at"] = datetime.fromisoformat(line["time"]).timestamp()
                    yield line
    except OSError as error:
        raise InputFileError(f"nothing was restored: cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise InputFileError(f"nothing was restored: {path} has a line that is not an audit record") from None


def _require_own_log(folders: Sequence[Path], gallery_ids: Collection[str]) -> None:
    """Another folder's log would repeat nothing, and deleted people would return unannounced."""
    lines = (line for folder in folders for path in audit.files_in(folder) for line in _lines_of(path))
    if not any(line.get("gallery_id") in gallery_ids for line in lines):
        raise InputFileError(
            "nothing was restored: the audit log has later writes, but never names a gallery of this backup, "
            "so it seems to be another data folder's; give the right one, or none"
        )


def read(folders: Sequence[Path], since: float | None, gallery_ids: Mapping[str, str]) -> History:
    """`since` is when the backup was made, if that is known, and `gallery_ids` are of its galleries."""
    history = History({name: LaterChanges() for name in gallery_ids})
    to_follow: list[tuple[float, audit.Fields]] = []
    seen: set[tuple[str, float]] = set()
    for line in _writes(folders, since):
        if "revoked" in line:  # The file of tokens may be older than the backup.
            history.revoked[line["revoked"]] = line["target"]
        made_at = line.get("made_at", line["logged_at"] + _LOGGED_WITHIN_S)
        if made_at < (since or 0) or (line.get("repeated") and "made_at" not in line):
            continue
        if line["method"] in ("Enrol", "EnrolIfNew") and not line.keys() & _CONSEQUENCES:
            history.writes += not line.get("repeated")
            continue
        if "made_at" in line and (line["gallery"], made_at) in seen:  # A write and its repeat are one.
            continue
        seen.add((line["gallery"], made_at))
        history.writes += 1
        to_follow.append((made_at, line if "gallery_id" in line else _upgraded(line)))

    ids = set(gallery_ids.values())
    is_own_log = any(line["gallery_id"] in ids for _, line in to_follow)
    if history.writes and not is_own_log and ids and all(ids):  # Galleries of format 1 have no id.
        _require_own_log(folders, ids)
    lineages = {name: _Lineage() for name in gallery_ids}
    # Calls end, and so are logged, in another order than their writes were made in.
    for _, line in sorted(to_follow, key=lambda each: each[0]):
        name = line["gallery"]
        if name in gallery_ids and line["gallery_id"] == gallery_ids[name]:
            if line["method"] == "CreateGallery" and since is None:  # What came before was another gallery.
                history.galleries[name] = LaterChanges()
            _follow(line, history.galleries[name], lineages[name])
    return history
