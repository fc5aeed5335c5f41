"""GalleryService: a method for each RPC, named as in the protos. gRPC and embedded mode both call it.

Each decodes its request, calls one method of the engine, and encodes the answer. One whose answer is a
stream is a generator, which must be closed. One whose request is a stream returns an `Upload`, except that
a search stream's method is called for each message.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any, NoReturn

from veildex import limits, names, results, wire
from veildex.errors import InvalidInputError, StateError
from veildex.v1 import gallery_pb2 as pb
from veildex.v1 import types_pb2
from veildex_server.engine.engine import Engine
from veildex_server.engine.values import Answers, Packed, Query
from veildex_server.rpc import decode, encode, history, uploads
from veildex_server.rpc.caller import Caller

_MESSAGE_CANDIDATES_MAX = 2000  # of the largest that there can be
_MESSAGE_BYTES = 3 << 20  # A piece of a backup mostly fits, and so need not be copied.
_PATTERN_BITS_DEFAULT = 4


class Service:
    def __init__(self, engine: Engine, read_history: history.Reader) -> None:
        self.on_answers: Callable[[Query, Answers], None] = lambda query, answers: None
        self.on_decision: Callable[[str, str, str], None] = lambda gallery, kind, outcome: None
        self._engine, self._read_history = engine, read_history

    # Galleries

    def CreateGallery(self, request: pb.CreateGalleryRequest, caller: Caller) -> pb.CreateGalleryResponse:
        name = names.name(request.gallery, "gallery")
        effect = self._engine.create_gallery(
            name,
            wire.format_from(request.format),
            decode.request(request, caller),
            threshold=wire.optional(request, "threshold"),
            pattern_bits=request.pattern_bits if request.HasField("pattern_bits") else _PATTERN_BITS_DEFAULT,
            tree=request.tree,
        )
        caller.wrote(effect)
        return pb.CreateGalleryResponse(info=encode.info(self._engine.describe(name)))

    def GetGallery(self, request: pb.GetGalleryRequest, caller: Caller) -> pb.GetGalleryResponse:
        name = names.normal(request.gallery)
        if request.formats_only:
            return pb.GetGalleryResponse(info=encode.formats_only(name, self._engine.formats(name)))
        return pb.GetGalleryResponse(info=encode.info(self._engine.describe(name)))

    def ListGalleries(self, request: pb.ListGalleriesRequest, caller: Caller) -> pb.ListGalleriesResponse:
        every, known = self._engine.gallery_names(), caller.galleries
        return pb.ListGalleriesResponse(names=[name for name in every if known is None or name in known])

    def UpdateGallery(self, request: pb.UpdateGalleryRequest, caller: Caller) -> pb.UpdateGalleryResponse:
        change, effect = self._engine.configure(
            names.normal(request.gallery),
            decode.request(request, caller),
            threshold=wire.optional(request, "threshold"),
            tree=wire.optional(request, "tree"),
            force=request.force,
        )
        caller.wrote(effect)
        return encode.threshold_change(change) if change else pb.UpdateGalleryResponse()

    def DropGallery(self, request: pb.DropGalleryRequest, caller: Caller) -> pb.DropGalleryResponse:
        caller.wrote(
            self._engine.drop_gallery(names.normal(request.gallery), decode.request(request, caller))
        )
        return pb.DropGalleryResponse()

    # Enrolment

    def Enrol(self, first: pb.EnrolRequest, caller: Caller) -> uploads.Upload:
        return uploads.EnrolmentUpload(self._engine, first, caller)

    def EnrolIfNew(self, request: pb.EnrolIfNewRequest, caller: Caller) -> pb.EnrolIfNewResponse:
        name, batch = names.normal(request.gallery), decode.batch(request.rows, request.old_templates)
        write = decode.request(request, caller, name.encode())
        admissions, effect = self._engine.enrol_if_new(name, batch, write, force=request.force)
        caller.wrote(effect)
        for each in admissions:
            self.on_decision(name, "enrol_if_new", "enrolled" if each.enrolments else "refused")
        return pb.EnrolIfNewResponse(admissions=map(encode.admission, admissions))

    def DeleteSubjects(self, first: pb.DeleteSubjectsRequest, caller: Caller) -> uploads.Upload:
        return uploads.DeletionUpload(self._engine, first, caller)

    def Sync(self, first: pb.SyncRequest, caller: Caller) -> uploads.Upload:
        return uploads.SyncUpload(self._engine, first, caller)

    # Searching

    def answer_probes(self, query: Query, templates: Sequence[Packed], count: int = 1) -> Answers:
        """The gRPC server calls this for the single probes of several callers at once."""
        answers = self._engine.search(query, templates, count)
        self.on_answers(query, answers)
        return answers

    def _answer_enrolment(self, query: Query, message: types_pb2.Query) -> Answers:
        if message.probes:
            raise InvalidInputError("a query has probes or an enrolment id, not both")
        answers = self._engine.search_by_enrolment(query, message.enrolment)
        self.on_answers(query, answers)
        return answers

    def _search_one(self, message: types_pb2.Query, result: types_pb2.Result, decides: bool) -> None:
        query = decode.query(message, decides)
        if message.HasField("enrolment"):
            batch = self._answer_enrolment(query, message)
        else:
            batch = self.answer_probes(query, message.probes[:])
        encode.result(result, batch.answers[0], batch, decides)

    def _batches(self, query: Query, message: types_pb2.Query) -> Generator[Answers]:
        if message.HasField("enrolment"):
            yield self._answer_enrolment(query, message)
            return
        for answers in self._engine.search_in_batches(query, message.probes[:]):
            self.on_answers(query, answers)
            yield answers

    def _search_many(
        self, message: types_pb2.Query, kind: Any, decides: bool, caller: Caller
    ) -> Generator[Any]:
        for batch in self._batches(decode.query(message, decides), message):
            results_per_message = _MESSAGE_CANDIDATES_MAX // batch.k
            for first in range(0, len(batch.answers), results_per_message):
                response = kind()
                add = response.results.add
                for answer in batch.answers[first : first + results_per_message]:
                    encode.result(add(), answer, batch, decides)
                yield response
            caller.check()

    def Identify(self, request: pb.IdentifyRequest, caller: Caller) -> pb.IdentifyResponse:
        """Over gRPC a probe goes to `answer_probes` instead, so that it can join a batch."""
        response = pb.IdentifyResponse()
        self._search_one(request.query, response.result, True)
        return response

    def IdentifyStream(
        self, request: pb.IdentifyStreamRequest, caller: Caller
    ) -> Generator[pb.IdentifyStreamResponse]:
        return self._search_many(request.query, pb.IdentifyStreamResponse, True, caller)

    def Search(self, request: pb.SearchRequest, caller: Caller) -> pb.SearchResponse:
        response = pb.SearchResponse()
        self._search_one(request.query, response.result, False)
        return response

    def SearchStream(
        self, request: pb.SearchStreamRequest, caller: Caller
    ) -> Generator[pb.SearchStreamResponse]:
        return self._search_many(request.query, pb.SearchStreamResponse, False, caller)

    def Verify(self, request: pb.VerifyRequest, caller: Caller) -> pb.VerifyResponse:
        name, subject = names.normal(request.gallery), names.subject(request.subject)
        threshold, groups = wire.optional(request, "threshold"), decode.group_filter(request)
        verdict = self._engine.verify(name, subject, request.probes[:], threshold, groups)
        response = pb.VerifyResponse(distance=verdict.nearest.distance, suspended=verdict.suspended)
        if verdict.matched:
            encode.candidate(response.match, verdict.nearest)
        self.on_decision(name, "verify", "match" if verdict.matched else "no_match")
        return response

    # Subjects

    def GetSubject(self, request: pb.GetSubjectRequest, caller: Caller) -> pb.GetSubjectResponse:
        name, subject = names.normal(request.gallery), names.subject(request.subject)
        found = self._engine.subject(name, subject, decode.group_filter(request))
        return pb.GetSubjectResponse(subject=encode.subject(found))

    def ExportSubject(
        self, request: pb.ExportSubjectRequest, caller: Caller
    ) -> Generator[pb.ExportSubjectResponse]:
        name, subject = names.normal(request.gallery), names.subject(request.subject)
        found, times = self._engine.subject_with_times(name, subject)
        logged = self._read_history(found.enrolments, caller.check)
        yield pb.ExportSubjectResponse(subject=encode.subject(found), enrolled_at=times)
        for part in history.parts(logged):
            yield pb.ExportSubjectResponse(history=part)

    def ListSubjects(self, request: pb.ListSubjectsRequest, caller: Caller) -> pb.ListSubjectsResponse:
        page = self._engine.subjects(
            names.normal(request.gallery),
            after=request.after and names.subject(request.after),
            limit=request.limit if request.HasField("limit") else limits.PAGE_SUBJECTS_MAX,
            in_groups=decode.group_filter(request),
            checks_spelling=not request.groups.literal,
            pending=request.pending_renewal,
        )
        return pb.ListSubjectsResponse(subjects=page)

    def UpdateSubject(self, request: pb.UpdateSubjectRequest, caller: Caller) -> pb.UpdateSubjectResponse:
        name, subject = names.normal(request.gallery), names.subject(request.subject)
        details = decode.details(request.details)
        caller.wrote(self._engine.update_subject(name, subject, details, decode.request(request, caller)))
        return pb.UpdateSubjectResponse()

    def RenameSubject(self, request: pb.RenameSubjectRequest, caller: Caller) -> pb.RenameSubjectResponse:
        subject, to = names.subject(request.subject), names.subject(request.to)
        name = names.normal(request.gallery)
        caller.wrote(self._engine.rename(name, subject, to, decode.request(request, caller)))
        return pb.RenameSubjectResponse()

    def Adjudicate(self, request: pb.AdjudicateRequest, caller: Caller) -> pb.AdjudicateResponse:
        applicants, effect = self._engine.adjudicate(
            names.normal(request.gallery),
            decode.pairs(request.same),
            decode.pairs(request.different),
            decode.request(request, caller),
            dry_run=request.dry_run,
            require_alike=request.require_alike,
        )
        merged, marked = caller.wrote(effect).answer.tolist()
        return pb.AdjudicateResponse(merged=merged, marked=marked, applicants=applicants)

    def MergeSubjects(self, request: pb.MergeSubjectsRequest, caller: Caller) -> pb.MergeSubjectsResponse:
        subject, into = names.subject(request.subject), names.subject(request.into)
        name = names.normal(request.gallery)
        caller.wrote(self._engine.merge(name, subject, into, decode.request(request, caller)))
        return pb.MergeSubjectsResponse()

    def MoveEnrolment(self, request: pb.MoveEnrolmentRequest, caller: Caller) -> pb.MoveEnrolmentResponse:
        name, to = names.normal(request.gallery), names.subject(request.to)
        caller.wrote(
            self._engine.move_enrolment(name, request.enrolment, to, decode.request(request, caller))
        )
        return pb.MoveEnrolmentResponse()

    def DeleteEnrolment(
        self, request: pb.DeleteEnrolmentRequest, caller: Caller
    ) -> pb.DeleteEnrolmentResponse:
        name = names.normal(request.gallery)
        caller.wrote(self._engine.delete_enrolment(name, request.enrolment, decode.request(request, caller)))
        return pb.DeleteEnrolmentResponse()

    # Calibration and renewal

    def Calibrate(self, first: pb.CalibrateRequest, caller: Caller) -> uploads.Upload:
        return uploads.CalibrationUpload(self._engine, first, caller)

    def BeginRenewal(self, request: pb.BeginRenewalRequest, caller: Caller) -> pb.BeginRenewalResponse:
        format, threshold = wire.format_from(request.format), wire.optional(request, "threshold")
        name = names.normal(request.gallery)
        caller.wrote(self._engine.begin_renewal(name, format, threshold, decode.request(request, caller)))
        return pb.BeginRenewalResponse()

    def FinishRenewal(self, request: pb.FinishRenewalRequest, caller: Caller) -> pb.FinishRenewalResponse:
        name = names.normal(request.gallery)
        effect = self._engine.finish_renewal(name, request.drop_pending, decode.request(request, caller))
        return pb.FinishRenewalResponse(dropped=int(caller.wrote(effect).answer[0]))

    def CancelRenewal(self, request: pb.CancelRenewalRequest, caller: Caller) -> pb.CancelRenewalResponse:
        caller.wrote(
            self._engine.cancel_renewal(names.normal(request.gallery), decode.request(request, caller))
        )
        return pb.CancelRenewalResponse()

    # The data folder

    def Export(self, request: pb.ExportRequest, caller: Caller) -> Generator[pb.ExportResponse]:
        only = list(map(names.subject, request.subjects))
        with closing(self._engine.export(names.normal(request.gallery), only)) as parts:
            for part in parts:
                caller.check()
                if isinstance(part, results.GalleryInfo):
                    yield pb.ExportResponse(info=encode.info(part))
                    continue
                first, enrolments = 0, part.enrolments or ()
                for message in wire.rows_messages(part):
                    end = first + len(message.subjects)
                    yield pb.ExportResponse(rows=message, enrolments=enrolments[first:end])
                    first = end

    def Backup(self, request: pb.BackupRequest, caller: Caller) -> Generator[pb.BackupResponse]:
        with closing(self._engine.backup(skip_damaged=request.skip_damaged)) as parts:
            for part in parts:
                caller.check()
                if isinstance(part, list):
                    yield pb.BackupResponse(missing=part)
                    continue
                for first in range(0, len(part), _MESSAGE_BYTES):
                    yield pb.BackupResponse(data=part[first : first + _MESSAGE_BYTES])

    def Purge(self, request: pb.PurgeRequest, caller: Caller) -> pb.PurgeResponse:
        self._engine.purge()
        return pb.PurgeResponse()

    def Compact(self, request: pb.CompactRequest, caller: Caller) -> pb.CompactResponse:
        self._engine.compact(caller.check)
        return pb.CompactResponse()

    def Check(self, request: pb.CheckRequest, caller: Caller) -> pb.CheckResponse:
        return pb.CheckResponse(problems=self._engine.check())


class NoCluster:
    """ClusterService, where there is none. A member has `membership.ClusterService`."""

    def GetCluster(self, request: Any, caller: Caller) -> NoReturn:
        raise StateError("this is not a cluster's member; call a server that was started with --etcd")

    RemoveMember = StepDown = GetCluster
