"""GalleryService: a method for each RPC, named as in the protos. gRPC and embedded mode both call it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

import numpy as np
import xxhash

from veildex import limits, names, wire
from veildex.errors import FormatMismatchError, InvalidInputError, StorageError
from veildex.v1 import gallery_pb2 as pb
from veildex.v1 import types_pb2
from veildex_server.engine import admission, calibration, enrolment, galleries, lookup, subjects
from veildex_server.engine.engine import Engine
from veildex_server.engine.staging import Staging
from veildex_server.engine.writer import Request
from veildex_server.index.planner import Question
from veildex_server.index.searcher import Answer
from veildex_server.kernels.jit import Ints
from veildex_server.rpc import decode, encode
from veildex_server.storage import backup
from veildex_server.storage.state import Gallery
from veildex_server.storage.texts import Texts

CallerCheck = Callable[[], None]  # raises if the caller has stopped waiting
_REQUEST_ID_BYTES_MAX = 2 * limits.NAME_BYTES_MAX
_MESSAGE_CANDIDATES_MAX = 2000  # of the largest that there can be
_MESSAGE_ENROLMENTS_MAX = 1 << 18
_MESSAGE_BYTES = 1 << 20
_EXPORT_ROWS = 1 << 14


def _request(message: Any, check: CallerCheck, content: bytes | None = None) -> Request:
    limits.within("the bytes of a request id", len(message.request_id.encode()), 0, _REQUEST_ID_BYTES_MAX)
    content = message.SerializeToString(deterministic=True) if content is None else content
    return Request(message.request_id, message.DESCRIPTOR.name.encode() + content, check)


class Service:
    def __init__(self, engine: Engine) -> None:
        self.on_answers: Callable[[Gallery, Sequence[Answer], bool], None] | None = None
        self.on_decision: Callable[[Gallery, str, str], None] = lambda gallery, kind, outcome: None
        self._engine = engine

    def _gallery(self, name: str) -> Gallery:
        return self._engine.store.state.gallery(names.normal(name))

    def _write(
        self, request: Any, check: CallerCheck, change: Callable[..., Ints | None], *arguments: Any
    ) -> Ints:
        name = names.normal(request.gallery)
        return self._engine.writer.write(
            lambda draft: change(draft, name, *arguments), _request(request, check)
        )

    # Galleries

    def CreateGallery(self, request: pb.CreateGalleryRequest, check: CallerCheck) -> pb.CreateGalleryResponse:
        name, format = names.name(request.gallery, "gallery"), wire.format_from(request.format)
        pattern_bits = request.pattern_bits if request.HasField("pattern_bits") else 4
        settings = format, wire.optional(request, "threshold"), pattern_bits, request.tree
        self._write(request, check, galleries.create, *settings)
        return pb.CreateGalleryResponse(info=encode.info(self._gallery(name)))

    def GetGallery(self, request: pb.GetGalleryRequest, check: CallerCheck) -> pb.GetGalleryResponse:
        state, brief = self._engine.store.state, request.formats_only
        gallery = state.gallery(names.normal(request.gallery), even_damaged=not brief)
        return pb.GetGalleryResponse(info=encode.info(gallery, formats_only=brief))

    def ListGalleries(self, request: pb.ListGalleriesRequest, check: CallerCheck) -> pb.ListGalleriesResponse:
        return pb.ListGalleriesResponse(names=sorted(self._engine.store.state.galleries))

    def UpdateGallery(self, request: pb.UpdateGalleryRequest, check: CallerCheck) -> pb.UpdateGalleryResponse:
        threshold, tree = wire.optional(request, "threshold"), wire.optional(request, "tree")
        self._write(request, check, galleries.update, threshold, tree)
        return pb.UpdateGalleryResponse()

    def DropGallery(self, request: pb.DropGalleryRequest, check: CallerCheck) -> pb.DropGalleryResponse:
        self._write(request, check, galleries.drop)
        return pb.DropGalleryResponse()

    # Enrolment

    def Enrol(self, requests: Iterator[pb.EnrolRequest], check: CallerCheck) -> Iterator[pb.EnrolResponse]:
        first = decode.first_of(requests)
        if first.mode not in pb.EnrolMode.values():
            raise InvalidInputError(f"the mode {first.mode} is unknown")
        name, mode = names.normal(first.gallery), enrolment.Mode(first.mode)
        with closing(Staging(self._engine.store.folder)) as staging:
            # No snapshot is held while we wait for the client, since that would hold up an erasure.
            format = enrolment.require_format(self._gallery(name), None, mode)
            for request in decode.counted(first, requests, lambda each: len(each.rows.subjects)):
                check()
                if request.HasField("rows"):
                    if request.rows.templates.format_id != format.id:
                        enrolment.require_format(self._gallery(name), request.rows.templates.format_id, mode)
                        raise FormatMismatchError("the templates of one enrolment must all have one format")
                    staging.add(*decode.rows(request.rows, format, staging.count))
            if not staging.count:
                return
            change = partial(enrolment.enrol, name=name, format_id=format.id, rows=staging.rows(), mode=mode)
            ids = self._engine.writer.write(
                change, _request(first, check, f"{mode}{name}".encode() + staging.digest())
            )
            del change
        for at in range(0, len(ids), _MESSAGE_ENROLMENTS_MAX):
            yield pb.EnrolResponse(enrolments=ids[at : at + _MESSAGE_ENROLMENTS_MAX].tolist())

    def EnrolIfNew(self, request: pb.EnrolIfNewRequest, check: CallerCheck) -> pb.EnrolIfNewResponse:
        state = self._engine.store.state
        gallery = state.gallery(names.normal(request.gallery))
        format = enrolment.require_format(gallery, request.rows.templates.format_id, enrolment.Mode.ADD)
        probes = decode.probes(gallery, [request.rows.templates, *request.old_templates])
        limits.within("the number of rows", len(request.rows.subjects), 1, limits.STAGED_ROWS_MAX)
        with closing(Staging(self._engine.store.folder)) as staging:
            staging.add(*decode.rows(request.rows, format, 0))
            rows, write = staging.rows(), _request(request, check, gallery.name.encode() + staging.digest())
        response = pb.EnrolIfNewResponse()
        for each in admission.enrol_if_new(self._engine, state, gallery.name, rows, probes, write):
            message = response.admissions.add(
                subject=each.subject, enrolments=each.enrolments, subject_exists=each.subject_exists
            )
            self.on_decision(gallery, "enrol_if_new", "enrolled" if each.enrolments else "refused")
            for hit in each.candidates:
                encode.candidate(message.candidates.add(), hit)
        return response

    def DeleteSubjects(
        self, requests: Iterator[pb.DeleteSubjectsRequest], check: CallerCheck
    ) -> pb.DeleteSubjectsResponse:
        first, parts, count = decode.first_of(requests), [], 0
        name = self._gallery(first.gallery).name
        for request in decode.counted(first, requests, lambda each: len(each.subjects)):
            check()
            parts.append(decode.subjects(request.subjects[:], count))
            count += len(request.subjects)
        wanted = Texts.concatenate(parts).canonical()
        change = partial(subjects.delete, name=name, subjects=wanted, missing_ok=first.missing_ok)
        write = _request(first, check, name.encode() + xxhash.xxh3_64_digest(wanted.data.data))
        return pb.DeleteSubjectsResponse(deleted=int(self._engine.writer.write(change, write)[0]))

    # Searching

    def _query(
        self, query: types_pb2.Query, decides: bool
    ) -> tuple[Gallery, lookup.ByCollection, Question, lookup.Thresholds | None]:
        gallery, own, thresholds = self._gallery(query.gallery), wire.optional(query, "threshold"), None
        if decides:
            thresholds = lookup.thresholds_for(gallery, own)
        elif own is not None:
            raise InvalidInputError("search takes no threshold; use identify for a decision")
        if query.HasField("enrolment"):
            if query.probes:
                raise InvalidInputError("a query has probes or an enrolment id, not both")
            gallery, probes = lookup.stored_probe(gallery, query.enrolment)
        else:
            probes = decode.probes(gallery, query.probes[:])
        # One subject more than k shows whether the list is cut short.
        return gallery, probes, decode.question(gallery, query, spare=decides), thresholds

    def _search_one(self, query: types_pb2.Query, result: types_pb2.Result, decides: bool) -> None:
        gallery, probes, question, thresholds = self._query(query, decides)
        lookup.require_one(probes)
        answers = lookup.search(self._engine.searcher, gallery, probes, question, thresholds)
        encode.result(result, answers[0], gallery, question.keep - decides, decides)
        if self.on_answers:
            self.on_answers(gallery, answers, decides)

    def _search_many(
        self, query: types_pb2.Query, kind: Any, decides: bool, check: CallerCheck
    ) -> Iterator[Any]:
        gallery, probes, question, thresholds = self._query(query, decides)
        k = question.keep - decides
        step = _MESSAGE_CANDIDATES_MAX // k
        for answers in lookup.search_batches(
            self._engine.searcher, gallery, probes, question, thresholds, check
        ):
            if self.on_answers:
                self.on_answers(gallery, answers, decides)
            for first in range(0, len(answers), step):
                response = kind()
                add = response.results.add
                for answer in answers[first : first + step]:
                    encode.result(add(), answer, gallery, k, decides)
                yield response

    def Identify(self, request: pb.IdentifyRequest, check: CallerCheck) -> pb.IdentifyResponse:
        response = pb.IdentifyResponse()
        self._search_one(request.query, response.result, True)
        return response

    def IdentifyStream(
        self, requests: Iterator[pb.IdentifyStreamRequest], check: CallerCheck
    ) -> Iterator[pb.IdentifyStreamResponse]:
        for request in requests:
            yield from self._search_many(request.query, pb.IdentifyStreamResponse, True, check)

    def Search(self, request: pb.SearchRequest, check: CallerCheck) -> pb.SearchResponse:
        response = pb.SearchResponse()
        self._search_one(request.query, response.result, False)
        return response

    def SearchStream(
        self, requests: Iterator[pb.SearchStreamRequest], check: CallerCheck
    ) -> Iterator[pb.SearchStreamResponse]:
        for request in requests:
            yield from self._search_many(request.query, pb.SearchStreamResponse, False, check)

    def Verify(self, request: pb.VerifyRequest, check: CallerCheck) -> pb.VerifyResponse:
        gallery = self._gallery(request.gallery)
        probes = decode.probes(gallery, request.probes[:])
        lookup.require_one(probes)
        verdict = lookup.verify(
            gallery, names.subject(request.subject), probes, wire.optional(request, "threshold")
        )
        response = pb.VerifyResponse(distance=verdict.nearest.distance, suspended=verdict.suspended)
        if verdict.matched:
            encode.candidate(response.match, verdict.nearest)
        self.on_decision(gallery, "verify", "match" if verdict.matched else "no_match")
        return response

    # Subjects

    def GetSubject(self, request: pb.GetSubjectRequest, check: CallerCheck) -> pb.GetSubjectResponse:
        subject = names.subject(request.subject)
        found = subjects.rows_of(self._gallery(request.gallery), subject)
        enrolments = sorted(id for each in found for id in each.segment.rows.enrolments[each.at].tolist())
        details = encode.details(subjects.details_of(found[0]))
        return pb.GetSubjectResponse(
            subject=types_pb2.Subject(id=subject, details=details, enrolments=enrolments)
        )

    def ListSubjects(self, request: pb.ListSubjectsRequest, check: CallerCheck) -> pb.ListSubjectsResponse:
        limit = request.limit if request.HasField("limit") else limits.PAGE_SUBJECTS_MAX
        selection = (
            request.after and names.subject(request.after),
            limits.within("limit", limit, 1, limits.PAGE_SUBJECTS_MAX),
            decode.group_filter(request),
            request.pending_renewal,
        )
        return pb.ListSubjectsResponse(subjects=subjects.page(self._gallery(request.gallery), *selection))

    def UpdateSubject(self, request: pb.UpdateSubjectRequest, check: CallerCheck) -> pb.UpdateSubjectResponse:
        self._write(
            request, check, subjects.update, names.subject(request.subject), decode.details(request.details)
        )
        return pb.UpdateSubjectResponse()

    def MergeSubjects(self, request: pb.MergeSubjectsRequest, check: CallerCheck) -> pb.MergeSubjectsResponse:
        self._write(
            request, check, subjects.merge, names.subject(request.subject), names.subject(request.into)
        )
        return pb.MergeSubjectsResponse()

    def MoveEnrolment(self, request: pb.MoveEnrolmentRequest, check: CallerCheck) -> pb.MoveEnrolmentResponse:
        self._write(request, check, subjects.move, request.enrolment, names.subject(request.to))
        return pb.MoveEnrolmentResponse()

    def DeleteEnrolment(
        self, request: pb.DeleteEnrolmentRequest, check: CallerCheck
    ) -> pb.DeleteEnrolmentResponse:
        self._write(request, check, subjects.delete_enrolment, request.enrolment)
        return pb.DeleteEnrolmentResponse()

    # Thresholds and renewal

    def Calibrate(self, requests: Iterator[pb.CalibrateRequest], check: CallerCheck) -> pb.CalibrateResponse:
        first = decode.first_of(requests)
        format, parts = galleries.require_one_format(self._gallery(first.gallery), "calibration").format, []

        def current() -> Gallery:  # Not held while we wait for the client, as in Enrol.
            gallery = self._gallery(first.gallery)
            if [each.format for each in gallery.collections] != [format]:
                raise FormatMismatchError(f"the formats of gallery {gallery.name!r} changed during the call")
            return gallery

        for request in decode.counted(
            first, requests, lambda each: len(each.strangers.bits) // format.row_bytes
        ):
            if request.HasField("strangers"):
                parts.append(decode.probes(current(), [request.strangers])[0].words)
                limits.within(
                    "the number of strangers", sum(map(len, parts)), 0, limits.CALIBRATION_PROBES_MAX
                )
        strangers = np.concatenate(parts) if parts else None
        evidence = calibration.measure(self._engine.searcher, current(), strangers, first.fpir, check)
        self._write(first, check, calibration.apply, format, evidence)
        same = ("threshold", "probes", "false_matches", "fpir_bound", "extrapolated")
        response = pb.CalibrateResponse(**{name: getattr(evidence, name) for name in same})
        for distance, a, b in evidence.duplicates:
            response.duplicates.add(subject_a=a, subject_b=b, distance=distance)
        return response

    def BeginRenewal(self, request: pb.BeginRenewalRequest, check: CallerCheck) -> pb.BeginRenewalResponse:
        format, threshold = wire.format_from(request.format), wire.optional(request, "threshold")
        self._write(request, check, galleries.begin_renewal, format, threshold)
        return pb.BeginRenewalResponse()

    def FinishRenewal(self, request: pb.FinishRenewalRequest, check: CallerCheck) -> pb.FinishRenewalResponse:
        dropped = self._write(request, check, galleries.finish_renewal, request.drop_pending)
        # The old format's files are gone. If this fails, the rest is done within the erasure deadline.
        with suppress(StorageError):
            self._engine.maintenance.erase()
        return pb.FinishRenewalResponse(dropped=int(dropped[0]))

    def CancelRenewal(self, request: pb.CancelRenewalRequest, check: CallerCheck) -> pb.CancelRenewalResponse:
        self._write(request, check, galleries.cancel_renewal)
        return pb.CancelRenewalResponse()

    # The data folder

    def Export(self, request: pb.ExportRequest, check: CallerCheck) -> Iterator[pb.ExportResponse]:
        gallery = self._gallery(request.gallery)
        collection = galleries.require_one_format(gallery, "an export")
        yield pb.ExportResponse(info=encode.info(gallery))
        for rows in (piece for segment in collection.segments for piece in segment.live_pieces(_EXPORT_ROWS)):
            check()
            enrolments = rows.enrolments.tolist()
            for message in wire.rows_messages(encode.rows(rows, collection.format)):
                yield pb.ExportResponse(rows=message, enrolments=enrolments[: len(message.subjects)])
                del enrolments[: len(message.subjects)]

    def Backup(self, request: pb.BackupRequest, check: CallerCheck) -> Iterator[pb.BackupResponse]:
        for data in backup.stream(self._engine.store.state):
            check()
            for at in range(0, len(data), _MESSAGE_BYTES):
                yield pb.BackupResponse(data=data[at : at + _MESSAGE_BYTES])

    def Purge(self, request: pb.PurgeRequest, check: CallerCheck) -> pb.PurgeResponse:
        self._engine.maintenance.purge()
        return pb.PurgeResponse()

    def Compact(self, request: pb.CompactRequest, check: CallerCheck) -> pb.CompactResponse:
        self._engine.maintenance.compact(check)
        return pb.CompactResponse()

    def Check(self, request: pb.CheckRequest, check: CallerCheck) -> pb.CheckResponse:
        return pb.CheckResponse(problems=self._engine.maintenance.check())
