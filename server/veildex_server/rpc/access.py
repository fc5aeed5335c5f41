"""The roles, and what the narrower ones may ask and are shown. `policy` says which method has which view.

What is not listed is denied or hidden, so a new field is closed until it is opened here.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from veildex import names
from veildex.errors import PermissionDeniedError
from veildex.v1 import gallery_pb2 as pb
from veildex.v1 import types_pb2

IDENTIFY, SEARCH, ENROL, BACKUP, ADMIN = ROLES = ("identify", "search", "enrol", "backup", "admin")


class View(NamedTuple):
    """One role's use of one method."""

    ask: Callable[[Any], None] | None = None  # refuses or narrows each request
    show: Callable[[Any], None] | None = None  # strips each response
    unknown_subject: Callable[[], Any] | None = None  # makes an answer to stand in for that error


def _keeping(kind: Any, *shown: str) -> Callable[[Any], None]:
    hidden = [field.name for field in kind.DESCRIPTOR.fields if field.name not in shown]

    def strip(message: Any) -> None:
        for name in hidden:
            message.ClearField(name)

    return strip


def _require_only(message: Any, allowed: Collection[str]) -> None:
    for field, _ in message.ListFields():
        if field.name not in allowed:
            raise PermissionDeniedError(f"a token with the role 'identify' may not choose {field.name}")


_strip_match = _keeping(types_pb2.Candidate, "subject", "enrolment", "attributes")
_strip_blocker = _keeping(types_pb2.Candidate, "subject", "enrolment")
_strip_result = _keeping(types_pb2.Result, "candidates", "ambiguous")
_strip_verdict = _keeping(pb.VerifyResponse, "match")


def _ask_formats(request: pb.GetGalleryRequest) -> None:
    if not request.formats_only:
        raise PermissionDeniedError("a token with the role 'identify' may see only a gallery's formats")


def _ask_decision(request: Any) -> None:
    # An approximate search decides on a few bits that the caller can choose, and so would give them away.
    # An exact one does not read hints.
    _require_only(request.query, ("gallery", "probes", "groups", "k"))
    request.query.k = 1


def _ask_verdict(request: pb.VerifyRequest) -> None:
    _require_only(request, ("gallery", "subject", "probes", "groups"))


def _show_decision(result: types_pb2.Result) -> None:
    _strip_result(result)
    if result.candidates:
        _strip_match(result.candidates[0])


def _show_decisions(response: pb.IdentifyStreamResponse) -> None:
    for result in response.results:
        _show_decision(result)


def _show_verdict(response: pb.VerifyResponse) -> None:
    _strip_verdict(response)
    if response.HasField("match"):
        _strip_match(response.match)


def _show_admissions(response: pb.EnrolIfNewResponse) -> None:
    for admission in response.admissions:
        for candidate in admission.candidates:
            _strip_blocker(candidate)
        admission.candidates.sort(key=lambda each: each.subject)  # Their order compared the distances.


def confine(message: Any, groups: frozenset[str]) -> None:
    """Keep a message that has a filter of `groups` to those of its token."""
    if isinstance(message, types_pb2.Query) and message.HasField("enrolment"):
        raise PermissionDeniedError("a token that is limited to groups may not search by a stored enrolment")
    if not message.HasField("groups"):
        message.groups.names.extend(groups)
    message.groups.literal = True  # Or the error would name a group beyond them.
    for name in message.groups.names:
        if names.normal(name) not in groups:
            raise PermissionDeniedError(f"the token may not use a group named {name[:200]!r}")


WHOLE = View()
FORMATS_ONLY = View(ask=_ask_formats)
DECISION_ONLY = View(ask=_ask_decision, show=lambda response: _show_decision(response.result))
DECISIONS_ONLY = View(ask=_ask_decision, show=_show_decisions)
VERDICT_ONLY = View(ask=_ask_verdict, show=_show_verdict, unknown_subject=pb.VerifyResponse)
NO_DISTANCES = View(show=_show_admissions)
