"""One record for each RPC: who may call it and what they see, where it waits, and what is audited.

A method that has no record is denied to everyone.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from veildex_server.engine.values import Packed
from veildex_server.rpc import access
from veildex_server.rpc.access import ADMIN, BACKUP, ENROL, IDENTIFY, SEARCH, View


class Queue(Enum):
    """Where a call's work waits for a thread. Each has threads of its own, so that none starves another."""

    NONE = auto()  # It is so brief that the event loop does it.
    SEARCH = auto()  # `searches.SearchQueue`. The others are each a `lanes.Lane`.
    READ = auto()
    WRITE = auto()
    ADMISSION = auto()  # It searches, and then writes.
    UPKEEP = auto()  # It may take minutes.
    TOKENS = auto()


class Policy(NamedTuple):
    views: Mapping[str, View]  # by role
    queue: Queue
    writes: bool = False  # In a cluster it then goes to the leader.
    needs_majority: bool = True  # of a cluster's members, if it writes
    whole_folder: bool = False  # It needs a token for all galleries.
    scopes_itself: bool = False  # It names no gallery, and the service applies `Caller.galleries`.
    decides: bool | None = None  # Of a search: whether it finds only subjects within the threshold.
    filtered: Callable[[Any], Any] | None = None  # of a request: the message with its filter of `groups`
    shows_nobody: bool = False  # With neither this nor a filter, a token limited to groups is refused.
    probes: Callable[[Any], Sequence[Packed]] | None = None  # of a request; they count against the rate
    reads: Callable[[Any], list[int]] | None = None  # the enrolments that a response shows, for the audit log


def _roles(*whole: str, **narrowed: View) -> dict[str, View]:
    """An admin may call every method that is here."""
    return dict.fromkeys((*whole, ADMIN), access.WHOLE) | narrowed


def _nearest(results: Any) -> list[int]:
    return [result.candidates[0].enrolment for result in results if result.candidates]


def _search(views: Mapping[str, View], *, decides: bool, streamed: bool) -> Policy:
    return Policy(
        views,
        Queue.SEARCH,
        decides=decides,
        filtered=lambda request: request.query,
        probes=lambda request: request.query.probes,
        reads=lambda response: _nearest(response.results if streamed else (response.result,)),
    )


_ADMIN = _roles()
_SUBJECT_WRITE = Policy(_roles(ENROL), Queue.WRITE, writes=True)
_GALLERY_WRITE = Policy(_ADMIN, Queue.WRITE, writes=True)
_LONG_GALLERY_WRITE = Policy(_ADMIN, Queue.UPKEEP, writes=True)
_FOLDER_WRITE = Policy(_ADMIN, Queue.UPKEEP, writes=True, whole_folder=True)
_TOKEN_WRITE = Policy(_ADMIN, Queue.TOKENS, writes=True, whole_folder=True)

POLICIES = {
    "ListGalleries": Policy(
        _roles(IDENTIFY, SEARCH, ENROL, BACKUP), Queue.NONE, scopes_itself=True, shows_nobody=True
    ),
    "GetGallery": Policy(_roles(SEARCH, ENROL, identify=access.FORMATS_ONLY), Queue.READ, shows_nobody=True),
    "Identify": _search(_roles(SEARCH, identify=access.DECISION_ONLY), decides=True, streamed=False),
    "IdentifyStream": _search(_roles(SEARCH, identify=access.DECISIONS_ONLY), decides=True, streamed=True),
    "Search": _search(_roles(SEARCH), decides=False, streamed=False),
    "SearchStream": _search(_roles(SEARCH), decides=False, streamed=True),
    "Verify": Policy(
        _roles(SEARCH, identify=access.VERDICT_ONLY),
        Queue.NONE,
        filtered=lambda request: request,
        probes=lambda request: request.probes,
        reads=lambda response: [response.match.enrolment] if response.HasField("match") else [],
    ),
    "GetSubject": Policy(
        _roles(SEARCH, ENROL),
        Queue.NONE,
        filtered=lambda request: request,
        reads=lambda response: response.subject.enrolments[:],
    ),
    "ListSubjects": Policy(_roles(SEARCH, ENROL), Queue.READ, filtered=lambda request: request),
    "ExportSubject": Policy(_ADMIN, Queue.UPKEEP, reads=lambda response: response.subject.enrolments[:]),
    "Enrol": _SUBJECT_WRITE,
    "EnrolIfNew": Policy(
        _roles(enrol=access.NO_DISTANCES),
        Queue.ADMISSION,
        writes=True,
        probes=lambda request: [request.rows.templates],
    ),
    "UpdateSubject": _SUBJECT_WRITE,
    "RenameSubject": _SUBJECT_WRITE,
    "MergeSubjects": _SUBJECT_WRITE,
    "Adjudicate": _SUBJECT_WRITE,
    "Sync": _SUBJECT_WRITE,
    "MoveEnrolment": _SUBJECT_WRITE,
    "DeleteEnrolment": _SUBJECT_WRITE,
    "DeleteSubjects": _SUBJECT_WRITE,
    "CreateGallery": _GALLERY_WRITE,
    "UpdateGallery": _GALLERY_WRITE,
    "DropGallery": _GALLERY_WRITE,
    "Calibrate": _LONG_GALLERY_WRITE,
    "BeginRenewal": _GALLERY_WRITE,
    "FinishRenewal": _LONG_GALLERY_WRITE,
    "CancelRenewal": _GALLERY_WRITE,
    "Export": Policy(_ADMIN, Queue.READ),
    "Backup": Policy(_roles(BACKUP), Queue.READ, whole_folder=True),
    "Check": Policy(_ADMIN, Queue.UPKEEP, whole_folder=True),
    "Purge": _FOLDER_WRITE,
    "Compact": _FOLDER_WRITE,
    "ListTokens": Policy(_ADMIN, Queue.TOKENS, whole_folder=True),
    "CreateToken": _TOKEN_WRITE,
    "RotateToken": _TOKEN_WRITE,
    "RevokeToken": _TOKEN_WRITE,
    "GetCluster": Policy(_ADMIN, Queue.READ, whole_folder=True),
    "RemoveMember": _FOLDER_WRITE._replace(needs_majority=False),
    "StepDown": _FOLDER_WRITE,
}
CLOSED = Policy({}, Queue.NONE)
