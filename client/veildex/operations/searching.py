"""Identify, search and verify."""

from __future__ import annotations  # Or each call would evaluate those of its inner functions.

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypedDict, TypeVar, Unpack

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


_OPTIONS = IdentifyOptions.__optional_keys__


def _query(self: GalleryHandle, options: Any) -> types_pb2.Query:
    if options:
        if not options.keys() <= _OPTIONS:
            raise TypeError(f"unexpected keyword argument {min(options.keys() - _OPTIONS)!r}")
        if "groups" in options:
            options["groups"] = wire.groups_message(options["groups"])
    return wire.build(types_pb2.Query, gallery=self.name, **options)


def _add_probes(query: types_pb2.Query, probes: Sequence[Templates], rows: slice) -> None:
    # Hints tell the server more than the template does, so only an approximate search sends them.
    approximate = 0 < query.recall < 1 and query.strategy != "exact"
    query.ClearField("probes")
    for probe in probes:
        hints = probe.hints[rows].tobytes() if approximate and probe.hints is not None else None
        query.probes.add(format_id=probe.format.id, bits=probe.bits[rows].tobytes(), hints=hints)


def _one(self: GalleryHandle, method: str, kind: Any, probe: Probe | int, options: Any) -> Operation[Any]:
    def attempt(probes: Sequence[Templates]) -> Operation[Any]:
        if len(probes[0].bits) != 1:
            raise InvalidInputError(
                f"expected one probe, received {len(probes[0]):,}; use {method.lower()}_many"
            )
        _add_probes(request.query, probes, slice(None))
        return (yield Call(method, request))

    request = kind(query=_query(self, options))
    if isinstance(probe, int):
        request.query.MergeFrom(wire.build(types_pb2.Query, enrolment=probe))
        return (yield Call(method, request)).result
    return (yield from with_templates(self, probe, attempt)).result


def _many(
    self: GalleryHandle, method: str, kind: Any, batch: Probe, options: Any, read: Callable[[Any], R]
) -> Operation[list[R]]:
    query = _query(self, options)

    def requests(probes: Sequence[Templates]) -> Iterator[Any]:
        probe_bytes = sum(each.format.row_bytes + each.format.symbols for each in probes)
        step = min((wire.PAYLOAD_BYTES_MAX - query.ByteSize()) // probe_bytes, _MESSAGE_PROBES_MAX)
        for first in range(0, len(probes[0]) or 1, max(step, 1)):
            request = kind(query=query)
            _add_probes(request.query, probes, slice(first, first + max(step, 1)))
            yield request

    def attempt(probes: Sequence[Templates]) -> Operation[list[R]]:
        found: list[R] = []
        bulk = len(probes[0]) > _PROMPT_PROBES_MAX
        yield Call(
            method, requests(probes), lambda response: found.extend(map(read, response.results[:])), bulk
        )
        return found

    return (yield from with_templates(self, batch, attempt))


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
