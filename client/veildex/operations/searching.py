"""Identify, search and verify."""

from __future__ import annotations  # Or each call would evaluate those of its inner functions.

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypedDict, TypeVar, Unpack

import numpy as np

from veildex import wire
from veildex.calls import Call, Operation
from veildex.errors import InvalidInputError
from veildex.operations.handle import GalleryHandle, Probe, with_templates
from veildex.results import Identification, SearchResult, Verification
from veildex.templates import Templates
from veildex.v1 import gallery_pb2 as pb
from veildex.v1 import types_pb2

R = TypeVar("R")
_MESSAGE_PROBES_MAX = 512  # The server starts on one message while the next is sent.
_PROMPT_PROBES_MAX = 64  # A larger batch has no deadline.


class SearchOptions(TypedDict, total=False):
    k: int  # the most candidates; 10 by default
    recall: float | None  # the chance of finding a mate right at the threshold; exact by default
    strategy: str | None  # forces "exact", "sieve", "tree" or "bins"
    max_bins: int | None
    groups: str | Iterable[str] | None  # only subjects in one of these


class IdentifyOptions(SearchOptions, total=False):
    threshold: int | None  # in place of the gallery's


_ENROLMENT_ID = (int, np.integer)
_OPTIONS = IdentifyOptions.__optional_keys__


def _request(self: GalleryHandle, kind: Any, options: Any, probes: Sequence[Templates]) -> Any:
    if options and not options.keys() <= _OPTIONS:
        raise TypeError(f"unexpected keyword argument {min(options.keys() - _OPTIONS)!r}")
    if options.get("groups") is not None and not isinstance(options["groups"], types_pb2.Groups):
        options["groups"] = wire.groups_message(options["groups"])
    request = kind(query=wire.build(types_pb2.Query, gallery=self.name, **options))
    # Hints tell the server more than the template does, so only an approximate search sends them.
    approximate = (options.get("recall") or 1) < 1 and options.get("strategy") != "exact"
    for probe in probes:
        hints = probe.hints.tobytes() if approximate and probe.hints is not None else None
        request.query.probes.add(format_id=probe.format.id, bits=probe.bits.tobytes(), hints=hints)
    return request


def _one(self: GalleryHandle, method: str, kind: Any, probe: Any, options: Any) -> Operation[Any]:
    def attempt(probes: Sequence[Templates]) -> Operation[Any]:
        if probes and len(probes[0].bits) != 1:
            raise InvalidInputError(
                f"expected one probe, received {len(probes[0]):,}; use {method.lower()}_many"
            )
        request = _request(self, kind, options, probes)
        if not probes:
            request.query.MergeFrom(wire.build(types_pb2.Query, enrolment=probe))
        return (yield Call(method, request)).result

    return attempt(()) if isinstance(probe, _ENROLMENT_ID) else with_templates(self, probe, attempt)


def _many(
    self: GalleryHandle, method: str, kind: Any, batch: Probe, options: Any, read: Callable[[Any], R]
) -> Operation[list[R]]:
    def attempt(probes: Sequence[Templates]) -> Operation[list[R]]:
        room = wire.PAYLOAD_BYTES_MAX - _request(self, kind, options, ()).ByteSize()
        probe_bytes = sum(each.format.row_bytes + each.format.symbols for each in probes)
        step, count = max(min(room // probe_bytes, _MESSAGE_PROBES_MAX), 1), len(probes[0])
        parts = ([each[first : first + step] for each in probes] for first in range(0, count or 1, step))
        requests = (_request(self, kind, options, part) for part in parts)
        found: list[R] = []
        bulk = count > _PROMPT_PROBES_MAX
        yield Call(method, requests, lambda response: found.extend(map(read, response.results[:])), bulk)
        return found

    return with_templates(self, batch, attempt)


def identify(
    self: GalleryHandle, probe: Probe | int, **options: Unpack[IdentifyOptions]
) -> Operation[Identification]:
    """Decide who one probe is, or that it is nobody.

    Options: `k`, `threshold`, `recall`, `strategy`, `max_bins` and `groups`. An enrolment id in place
    of the probe asks who else that stored template matches.
    """
    return wire.identification_from((yield from _one(self, "Identify", pb.IdentifyRequest, probe, options)))


def identify_many(
    self: GalleryHandle, probes: Probe, **options: Unpack[IdentifyOptions]
) -> Operation[list[Identification]]:
    """`identify` for each probe, in order. A batch is several times faster than single calls."""
    return _many(self, "IdentifyStream", pb.IdentifyStreamRequest, probes, options, wire.identification_from)


def search(
    self: GalleryHandle, probe: Probe | int, **options: Unpack[SearchOptions]
) -> Operation[SearchResult]:
    """The `k` subjects nearest to one probe, with no decision. It has `identify`'s other options."""
    return wire.search_result_from((yield from _one(self, "Search", pb.SearchRequest, probe, options)))


def search_many(
    self: GalleryHandle, probes: Probe, **options: Unpack[SearchOptions]
) -> Operation[list[SearchResult]]:
    """`search` for each probe, in order."""
    return _many(self, "SearchStream", pb.SearchStreamRequest, probes, options, wire.search_result_from)


def verify(
    self: GalleryHandle, subject: str, probe: Probe, *, threshold: int | None = None
) -> Operation[Verification]:
    """Decide whether one probe is the named subject."""

    def attempt(probes: Sequence[Templates]) -> Operation[Any]:
        messages = [wire.templates_message(each) for each in probes]
        request = wire.build(
            pb.VerifyRequest, gallery=self.name, subject=subject, probes=messages, threshold=threshold
        )
        return (yield Call("Verify", request))

    response = yield from with_templates(self, probe, attempt)
    match = wire.candidate_from(response.match) if response.HasField("match") else None
    return Verification(match, wire.optional(response, "distance"), response.suspended)
