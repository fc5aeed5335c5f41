# Generated from veildex/aio/gallery.py by `make blocking`. Edit that file, not this one.
"""The calls on one gallery. The requests that take some building are built in `operations`."""

from __future__ import annotations  # Or each call would evaluate those of its inner functions.

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TextIO, TypeVar, cast

from veildex import limits, wire
from veildex.blocking.draining import drain
from veildex.blocking.retrying import RetryingTransport
from veildex.blocking.streaming import StreamTransport
from veildex.calls import Call, Resumable, Transport, new_request_id
from veildex.errors import CalibrationError, FormatMismatchError, InvalidInputError
from veildex.files import Batch
from veildex.keyring import Capture
from veildex.moments import Expiry
from veildex.operations import calibrating, enrolling, probing, searching
from veildex.operations.enrolling import Attributes, Expiries, Groups
from veildex.operations.probing import Probe
from veildex.output import private_file
from veildex.results import (
    Adjudication,
    Admission,
    Calibration,
    GalleryInfo,
    Identification,
    Listed,
    RosterChanges,
    Rows,
    SearchResult,
    Subject,
    SubjectRecord,
    ThresholdChange,
    Verification,
)
from veildex.templates import TemplateFormat, Templates
from veildex.v1 import gallery_pb2 as pb
from veildex.v1 import types_pb2

T = TypeVar("T")


class Gallery:
    """A handle on one gallery, from `Client.gallery`. Any number of callers may use it at once."""

    def __init__(self, transport: Transport, name: str, formats: list[TemplateFormat]) -> None:
        self._transport = transport
        self.name = name
        self._formats = formats  # as last seen

    def __repr__(self) -> str:
        return f"<Gallery {self.name!r}>"

    def info(self) -> GalleryInfo:
        """The gallery's size and settings, as they are now."""
        request = wire.build(pb.GetGalleryRequest, gallery=self.name)
        response = self._transport.call(Call("GetGallery", request))
        info = wire.info_from(response.info)
        self._formats = info.formats
        return info

    @property
    def formats(self) -> list[TemplateFormat]:
        """The live formats as they are now: one, or during a renewal the old and then the new."""
        return self._refresh_formats()

    # Searching

    def identify(
        self,
        probe: Probe | int,
        *,
        k: int = 10,
        threshold: int | None = None,
        recall: float | None = None,
        strategy: str | None = None,
        max_bins: int | None = None,
        groups: str | Iterable[str] | None = None,
    ) -> Identification:
        """Decide who one probe is, or that it is nobody.

        Args:
            probe: One template. Or an enrolment id, to ask who else that stored template matches.
            k: The most candidates to return.
            threshold: The largest distance that matches, in place of the gallery's.
            recall: The chance of finding a mate right at the threshold. Without it the search is exact.
            strategy: Forces "exact", "sieve", "tree" or "bins".
            max_bins: For "bins", the most bins to visit.
            groups: Search only the subjects who are in one of these.
        """
        query = searching.query(self.name, k, threshold, recall, strategy, max_bins, groups)
        return wire.identification_from(self._search_one("Identify", pb.IdentifyRequest, query, probe))

    def identify_many(
        self,
        probes: Probe,
        *,
        k: int = 10,
        threshold: int | None = None,
        recall: float | None = None,
        strategy: str | None = None,
        max_bins: int | None = None,
        groups: str | Iterable[str] | None = None,
    ) -> list[Identification]:
        """`identify` for each probe, in order. A batch is several times faster than single calls."""
        query = searching.query(self.name, k, threshold, recall, strategy, max_bins, groups)
        return self._search_many(
            "IdentifyStream", pb.IdentifyStreamRequest, query, probes, wire.identification_from
        )

    def search(
        self,
        probe: Probe | int,
        *,
        k: int = 10,
        recall: float | None = None,
        strategy: str | None = None,
        max_bins: int | None = None,
        groups: str | Iterable[str] | None = None,
    ) -> SearchResult:
        """The `k` subjects nearest to one probe, with no decision. The arguments are as for `identify`."""
        query = searching.query(self.name, k, None, recall, strategy, max_bins, groups)
        return wire.search_result_from(self._search_one("Search", pb.SearchRequest, query, probe))

    def search_many(
        self,
        probes: Probe,
        *,
        k: int = 10,
        recall: float | None = None,
        strategy: str | None = None,
        max_bins: int | None = None,
        groups: str | Iterable[str] | None = None,
    ) -> list[SearchResult]:
        """`search` for each probe, in order."""
        query = searching.query(self.name, k, None, recall, strategy, max_bins, groups)
        return self._search_many(
            "SearchStream", pb.SearchStreamRequest, query, probes, wire.search_result_from
        )

    def verify(
        self,
        subject: str,
        probe: Probe,
        *,
        threshold: int | None = None,
        groups: str | Iterable[str] | None = None,
    ) -> Verification:
        """Decide whether one probe is the named subject.

        `threshold` stands in for the gallery's. A subject who is in none of the `groups` counts as unknown.
        """
        group_filter = wire.groups_message(groups)

        def attempt(by_format: Sequence[Templates]) -> Any:
            probes = [wire.templates_message(templates) for templates in by_format]
            request = wire.build(
                pb.VerifyRequest,
                gallery=self.name,
                subject=subject,
                probes=probes,
                threshold=threshold,
                groups=group_filter,
            )
            return self._transport.call(Call("Verify", request))

        return wire.verification_from(self._with_templates(probe, attempt))

    @contextmanager
    def stream(self) -> Iterator[Gallery]:
        """This gallery, with `identify` and `search` going down one open stream. For a camera."""
        if not isinstance(self._transport, RetryingTransport):
            yield self  # In this process a stream would save nothing, and keep a snapshot while idle.
            return
        streams = StreamTransport(self._transport.inner)
        retrying = RetryingTransport(streams, self._transport.timeout_s, self._transport.members)
        try:
            yield Gallery(retrying, self.name, self._formats)
        finally:
            streams.close()

    def _search_one(self, method: str, request_class: Any, query: types_pb2.Query, probe: Probe | int) -> Any:
        def attempt(by_format: Sequence[Templates]) -> Any:
            if len(by_format[0].bits) != 1:
                raise InvalidInputError(
                    f"expected one probe, received {len(by_format[0]):,}; use {method.lower()}_many"
                )
            request = searching.request(request_class, query, by_format)
            return self._transport.call(Call(method, request))

        if isinstance(probe, searching.ENROLMENT_ID_TYPES):
            query.MergeFrom(wire.build(types_pb2.Query, enrolment=probe))
            response = self._transport.call(Call(method, request_class(query=query)))
        else:
            response = self._with_templates(probe, attempt)
        return response.result

    def _search_many(
        self,
        method: str,
        request_class: Any,
        query: types_pb2.Query,
        probes: Probe,
        result_from: Callable[[types_pb2.Result], T],
    ) -> list[T]:
        def attempt(by_format: Sequence[Templates]) -> list[T]:
            results: list[T] = []

            def unanswered() -> Iterator[Any]:
                return searching.batch_requests(request_class, query, by_format, start=len(results))

            def collect(response: Any) -> None:
                results.extend(map(result_from, response.results[:]))

            lengthy = len(by_format[0]) > searching.PROMPT_PROBES_MAX
            drain(self._transport, Call(method, Resumable(unanswered), collect, lengthy))
            return results

        return self._with_templates(probes, attempt)

    # Enrolling

    def enrol(
        self,
        subjects: str | Iterable[str],
        templates: Probe,
        *,
        groups: Groups = None,
        attributes: Attributes = None,
        expires_at: Expiries = None,
        replace: bool = False,
        keep_groups: bool = False,
        force: bool = False,
        request_id: str | None = None,
    ) -> list[int]:
        """Enrol all the templates or none, and return their enrolment ids.

        `subjects`, `groups`, `attributes` and `expires_at` each take one value for all rows, or a list with
        one for each. The last three replace the subject's own, and are kept where left out; with
        `keep_groups`, the groups join the subject's own. At `expires_at` a subject stops matching, and is
        erased. With `replace`, the subjects' other templates are deleted. Sending a `request_id` again
        changes nothing.

        Without `force` it raises `UnsafeChangeError` if replacements are of other people than their labels
        say, or if a gallery's first people show that its threshold would admit strangers.
        """
        mode = pb.ENROL_MODE_REPLACE if replace else pb.ENROL_MODE_UNSPECIFIED
        header = self._write_request(
            pb.EnrolRequest, request_id, mode=mode, keep_groups=keep_groups, force=force
        )
        return self._enrol(header, enrolling.Labels(subjects, groups, attributes, expires_at), templates)

    def enrol_batches(
        self,
        batches: Iterable[Rows],
        *,
        replace: bool = False,
        keep_groups: bool = False,
        force: bool = False,
        request_id: str | None = None,
    ) -> list[int]:
        """`enrol` for more than fits in memory. If `batches` raises, nothing is enrolled.

        `batches` is read once, so a restart of the server in the middle raises `UnavailableError`. Call it
        again with the same rows and `request_id`.
        """
        mode = pb.ENROL_MODE_REPLACE if replace else pb.ENROL_MODE_UNSPECIFIED
        header = self._write_request(
            pb.EnrolRequest, request_id, mode=mode, keep_groups=keep_groups, force=force
        )
        formats_sent: dict[TemplateFormat, None] = {}  # an ordered set
        enrolments: list[int] = []

        def parts() -> Iterator[enrolling.Part]:
            for batch in batches:
                formats_sent[batch.templates.format] = None
                yield enrolling.Part(batch)

        def collect(response: pb.EnrolResponse) -> None:
            enrolments.extend(response.enrolments[:])

        self._refresh_formats()  # This call can wait for a restarting server, and the upload cannot.
        requests = enrolling.enrol_requests(header, parts())
        try:
            drain(self._transport, Call("Enrol", requests, collect, lengthy=True))
        except FormatMismatchError as error:
            raise probing.explained(error, self._refresh_formats(), list(formats_sent)) from None
        return enrolments

    def enrol_if_new(
        self,
        subject: str,
        templates: Probe,
        *,
        groups: str | Iterable[str] | None = None,
        attributes: Mapping[str, str] | None = None,
        expires_at: Expiry | None = None,
        force: bool = False,
        request_id: str | None = None,
    ) -> Admission:
        """Enrol a subject unless their id is taken or one of their templates matches somebody, atomically.

        The search is exact, and includes suspended subjects but not those marked as other people. During a
        renewal, pass both formats. The keywords are as for `enrol`.
        """
        if not isinstance(subject, str):
            raise InvalidInputError("expected one subject id; use enrol_if_new_many for several")
        if groups is not None and not isinstance(groups, str):
            groups = set(groups)  # A list could be taken for a group for each template.
        admissions = self.enrol_if_new_many(
            subject,
            templates,
            groups=groups,
            attributes=attributes,
            expires_at=expires_at,
            force=force,
            request_id=request_id,
        )
        if not admissions:
            raise InvalidInputError("expected at least one template, received none")
        return admissions[0]

    def enrol_if_new_many(
        self,
        subjects: str | Iterable[str],
        templates: Probe,
        *,
        groups: Groups = None,
        attributes: Attributes = None,
        expires_at: Expiries = None,
        force: bool = False,
        request_id: str | None = None,
    ) -> list[Admission]:
        """`enrol_if_new` for each distinct subject, in order, as if one after another."""
        labels = enrolling.Labels(subjects, groups, attributes, expires_at)
        batch_id = request_id or new_request_id()
        admissions: list[Admission] = []

        def attempt(by_format: Sequence[Templates]) -> None:
            newest, older = self._newest_and_older(by_format)
            # Some are answered already if the formats changed in the middle of the batch.
            for request in enrolling.if_new_requests(labels.rows(newest), older, start=len(admissions)):
                part_id = f"{batch_id}/{len(admissions)}"
                request.MergeFrom(self._write_request(pb.EnrolIfNewRequest, part_id, force=force))
                response = self._transport.call(Call("EnrolIfNew", request, lengthy=len(newest) > 1))
                admissions.extend(map(wire.admission_from, response.admissions))

        self._with_templates(templates, attempt)
        return admissions

    def delete(self, *subjects: str, missing_ok: bool = False, request_id: str | None = None) -> int:
        """Delete all the subjects or none, and return how many. They stop matching at once.

        An unknown subject raises `SubjectNotFoundError`, or with `missing_ok` is passed over.
        """
        header = self._write_request(pb.DeleteSubjectsRequest, request_id, missing_ok=missing_ok)
        requests = enrolling.delete_requests(header, subjects)
        if len(requests) == 1 and len(subjects) <= enrolling.PROMPT_ROWS_MAX:
            call = Call("DeleteSubjects", requests[0])
        else:
            call = Call("DeleteSubjects", Resumable(lambda: iter(requests)), lengthy=True)
        response = self._transport.call(call)
        return int(response.deleted)

    def sync(
        self,
        subjects: Iterable[str],
        templates: Probe | None = None,
        *,
        groups: Groups = None,
        attributes: Attributes = None,
        expires_at: Expiries = None,
        max_removed: int | None = None,
        dry_run: bool = False,
        force: bool = False,
        request_id: str | None = None,
    ) -> RosterChanges:
        """Make the gallery equal a roster, in one commit, and return the difference.

        Subjects whom it does not list, or whose expiry has passed, are deleted. Those who are listed get just
        the templates and details that are given, as in `enrol`, and keep the rest and any suspension.

        It raises `UnsafeChangeError` rather than delete more than `max_removed` subjects: by default a tenth,
        or ten if that is more. A `dry_run` changes nothing. `force` is as for `enrol`.
        """
        labels = enrolling.Labels(subjects, groups, attributes, expires_at)

        def attempt(by_format: Sequence[Templates]) -> RosterChanges:
            rows = labels.rows((self._newest_and_older(by_format))[0]) if by_format else labels.listed()
            return self.sync_batches(
                [rows], max_removed=max_removed, dry_run=dry_run, force=force, request_id=request_id
            )

        if templates is None:
            return attempt([])
        return self._with_templates(templates, attempt, probing.newest_format)

    def sync_batches(
        self,
        roster: Iterable[Rows | Listed],
        *,
        max_removed: int | None = None,
        dry_run: bool = False,
        force: bool = False,
        request_id: str | None = None,
    ) -> RosterChanges:
        """`sync` for a roster in parts, some of which may have no templates.

        If `roster` raises, nothing is changed. Unless it is a list it is read once, as in `enrol_batches`.
        """
        header = self._write_request(
            pb.SyncRequest, request_id, max_removed=max_removed, dry_run=dry_run, force=force
        )
        requests = enrolling.sync_requests(header, roster)
        if isinstance(roster, Sequence):
            requests = Resumable(lambda: enrolling.sync_requests(header, roster))
        self._refresh_formats()
        return wire.roster_changes_from(self._transport.call(Call("Sync", requests, lengthy=True)))

    def _enrol(
        self,
        header: pb.EnrolRequest,
        labels: enrolling.Labels,
        templates: Probe,
        from_enrolments: Sequence[int] = (),
    ) -> list[int]:
        checks_labels = header.mode != pb.ENROL_MODE_UNSPECIFIED and not (header.force or from_enrolments)

        def attempt(by_format: Sequence[Templates]) -> list[int]:
            newest, older = self._newest_and_older(by_format)
            part = enrolling.Part(labels.rows(newest), older if checks_labels else (), from_enrolments)
            return self._send_enrolment(header, part)

        wanted = probing.formats_of_newest_model if checks_labels else probing.newest_format
        return self._with_templates(templates, attempt, wanted)

    def _send_enrolment(self, header: pb.EnrolRequest, part: enrolling.Part) -> list[int]:
        lengthy = len(part.rows.templates) > enrolling.PROMPT_ROWS_MAX
        if not lengthy:
            first = next(enrolling.enrol_requests(header, [part]))
            if first.total_rows:  # It is also the last.
                response = self._transport.call(Call("Enrol", first))
                return list(response.enrolments)
        enrolments: list[int] = []

        def from_the_start() -> Iterator[pb.EnrolRequest]:
            enrolments.clear()  # A repeat is answered in full.
            return enrolling.enrol_requests(header, [part])

        def collect(response: pb.EnrolResponse) -> None:
            enrolments.extend(response.enrolments[:])

        drain(self._transport, Call("Enrol", Resumable(from_the_start), collect, lengthy))
        return enrolments

    # Subjects

    def subject(self, subject: str) -> Subject:
        """One subject's enrolment ids and details."""
        request = wire.build(pb.GetSubjectRequest, gallery=self.name, subject=subject)
        response = self._transport.call(Call("GetSubject", request))
        return wire.subject_from(response.subject)

    def export_subject(self, subject: str) -> SubjectRecord:
        """All that is held on one person: details, enrolment times, and what the audit log has about them."""
        request = wire.build(pb.ExportSubjectRequest, gallery=self.name, subject=subject)
        merged = pb.ExportSubjectResponse()
        drain(self._transport, Call("ExportSubject", request, merged.MergeFrom, lengthy=True))
        return wire.subject_record_from(merged)

    def subjects(
        self, *, after: str = "", limit: int | None = None, groups: str | Iterable[str] | None = None
    ) -> list[str]:
        """Subject ids in the order of their UTF-8 bytes: all, or the `limit` that follow the id `after`.

        With `groups`, only the subjects who are in one of them.
        """
        return self._list_subjects(after, limit, groups=wire.groups_message(groups))

    def update(
        self,
        subject: str,
        *,
        groups: str | Iterable[str] | None = None,
        attributes: Mapping[str, str] | None = None,
        expires_at: Expiry | None = None,
        request_id: str | None = None,
    ) -> None:
        """Replace those of a subject's details that are given. An expiry of "never" lifts theirs."""
        details = wire.details_message(groups, attributes, None, expires_at)
        self._update_subject(subject, details, request_id)

    def suspend(self, subject: str, *, request_id: str | None = None) -> None:
        """Stop a subject from matching, but keep their templates. They still prevent `enrol_if_new`."""
        self._update_subject(subject, types_pb2.Details(suspended=True), request_id)

    def resume(self, subject: str, *, request_id: str | None = None) -> None:
        """End a suspension."""
        self._update_subject(subject, types_pb2.Details(suspended=False), request_id)

    def rename(self, subject: str, *, to: str, request_id: str | None = None) -> None:
        """Change a subject's id. Everything else stays, and the old id is erased."""
        request = self._write_request(pb.RenameSubjectRequest, request_id, subject=subject, to=to)
        self._transport.call(Call("RenameSubject", request))

    def mark_distinct(self, subject_a: str, subject_b: str, *, request_id: str | None = None) -> None:
        """Record that two are different people, so that `dedupe` and `enrol_if_new` pass over the pair.

        One of them may be an applicant whom `enrol_if_new` has refused.
        """
        self.adjudicate(different=[(subject_a, subject_b)], request_id=request_id)

    def adjudicate(
        self,
        *,
        same: Iterable[tuple[str, str]] = (),
        different: Iterable[tuple[str, str]] = (),
        require_alike: bool = False,
        dry_run: bool = False,
        request_id: str | None = None,
    ) -> Adjudication:
        """Merge the second of each pair in `same` into the first, and mark those in `different`: all or none.

        An applicant who is the same as a subject becomes their alias. With `require_alike`, merging two who
        are no more alike than strangers raises `UnsafeChangeError`. A `dry_run` changes nothing.
        """
        request = self._write_request(
            pb.AdjudicateRequest,
            request_id,
            same=wire.pair_messages(same),
            different=wire.pair_messages(different),
            require_alike=require_alike,
            dry_run=dry_run,
        )
        lengthy = len(request.same) + len(request.different) > enrolling.PROMPT_ROWS_MAX
        response = self._transport.call(Call("Adjudicate", request, lengthy=lengthy))
        return Adjudication(response.merged, response.marked, list(response.applicants))

    def merge(self, subject: str, *, into: str, request_id: str | None = None) -> None:
        """Give all of `subject`'s templates to `into`, with their groups, suspension and other attributes.

        Their id stays as an alias: what is enrolled under it later goes to `into`.
        """
        request = self._write_request(pb.MergeSubjectsRequest, request_id, subject=subject, into=into)
        self._transport.call(Call("MergeSubjects", request))

    def move_enrolment(self, enrolment: int, *, to: str, request_id: str | None = None) -> None:
        """Give one template to another subject, who may be new.

        Its id, its groups and any suspension go with it.
        """
        request = self._write_request(pb.MoveEnrolmentRequest, request_id, enrolment=enrolment, to=to)
        self._transport.call(Call("MoveEnrolment", request))

    def delete_enrolment(self, enrolment: int, *, request_id: str | None = None) -> None:
        """Delete one template, and its subject if it was their last."""
        request = self._write_request(pb.DeleteEnrolmentRequest, request_id, enrolment=enrolment)
        self._transport.call(Call("DeleteEnrolment", request))

    def _update_subject(self, subject: str, details: types_pb2.Details, request_id: str | None) -> None:
        request = self._write_request(pb.UpdateSubjectRequest, request_id, subject=subject, details=details)
        self._transport.call(Call("UpdateSubject", request))

    def _list_subjects(self, after: str, limit: int | None, **filters: Any) -> list[str]:
        subjects: list[str] = []
        while True:
            page_size = limits.PAGE_SUBJECTS_MAX
            if limit is not None:
                page_size = min(limit - len(subjects), page_size)
            request = wire.build(
                pb.ListSubjectsRequest, gallery=self.name, after=after, limit=page_size, **filters
            )
            response = self._transport.call(Call("ListSubjects", request))
            subjects += response.subjects[:]
            if len(response.subjects) < page_size or len(subjects) == limit:
                return subjects
            after = subjects[-1]

    # The threshold

    def configure(
        self,
        *,
        threshold: int | None = None,
        tree: bool | None = None,
        force: bool = False,
        request_id: str | None = None,
    ) -> ThresholdChange | None:
        """Set the threshold, in place of any calibration, or switch the tree on or off.

        Returns what a new threshold does to a sample of the gallery's people. Without `force`, one under
        which most strangers match, or most mates do not, raises `UnsafeChangeError`.
        """
        request = self._write_request(
            pb.UpdateGalleryRequest, request_id, threshold=threshold, tree=tree, force=force
        )
        response = self._transport.call(Call("UpdateGallery", request))
        return None if threshold is None else wire.threshold_change_from(response, request.threshold)

    def calibrate(
        self,
        strangers: Probe | None = None,
        *,
        fpir: float,
        mates: Rows | None = None,
        keep_strangers: bool = False,
        dry_run: bool = False,
        force: bool = False,
        request_id: str | None = None,
    ) -> Calibration:
        """Set the loosest threshold at which at most `fpir` of strangers match, with 95% confidence.

        `strangers` has one template each of people who are not enrolled. Without them, the gallery's own
        subjects are compared with each other. The threshold then tightens as the gallery grows; with
        `keep_strangers` the server stores their templates, and measures it again instead.

        `mates` are new captures of enrolled subjects, to count how many the threshold rejects. A `dry_run`
        changes nothing. Without `force`, a threshold that a few look-alikes or duplicates decide raises
        `CalibrationError`.
        """
        if not isinstance(mates, Rows | None):
            raise InvalidInputError(
                f"expected mates as Rows(subjects, templates), received {type(mates).__name__}"
            )
        header = self._write_request(
            pb.CalibrateRequest,
            request_id,
            fpir=fpir,
            keep_strangers=keep_strangers,
            dry_run=dry_run,
            force=force,
        )

        def attempt(by_format: Sequence[Templates]) -> Calibration:
            if by_format and len(by_format[0]) == 0:
                raise CalibrationError("received no strangers; pass None to compare the gallery with itself")
            requests = Resumable(lambda: calibrating.requests(header, by_format, mates))
            response = self._transport.call(Call("Calibrate", requests, lengthy=True))
            return wire.calibration_from(response)

        if strangers is None:
            return attempt([])
        return self._with_templates(strangers, attempt, probing.newest_format)

    # Renewal

    def begin_renewal(
        self, format: TemplateFormat, *, threshold: int | None = None, request_id: str | None = None
    ) -> None:
        """Make a second format live. It needs a threshold unless only the key changes."""
        request = self._write_request(
            pb.BeginRenewalRequest, request_id, format=wire.format_message(format), threshold=threshold
        )
        self._transport.call(Call("BeginRenewal", request))
        self._refresh_formats()

    def renew(
        self,
        subjects: str | Iterable[str],
        templates: Probe,
        *,
        from_enrolments: Sequence[int] = (),
        force: bool = False,
        dry_run: bool = False,
        request_id: str | None = None,
    ) -> list[int]:
        """Swap the subjects' templates of the old format for these, in one commit. Returns the new ids.

        Without `force` it raises `UnsafeChangeError` if the templates are of other people than their labels
        say. Given both formats, as by a `KeyRing` with both keys, it checks each row against its subject.
        Otherwise it checks who resembles whom, which takes some dozens of subjects in one call. A `dry_run`
        only checks.

        `from_enrolments` says which stored template each of these was made from, if not from a face. It
        raises `EnrolmentNotFoundError` unless those are still just what the subjects have of the old format.
        """
        header = self._write_request(
            pb.EnrolRequest, request_id, mode=pb.ENROL_MODE_RENEW, force=force, dry_run=dry_run
        )
        return self._enrol(header, enrolling.Labels(subjects), templates, list(from_enrolments))

    def pending_renewal(self, *, after: str = "", limit: int | None = None) -> list[str]:
        """The subjects who still have a template of the old format. Pages as in `subjects`."""
        return self._list_subjects(after, limit, pending_renewal=True)

    def finish_renewal(self, *, drop_pending: bool = False, request_id: str | None = None) -> int:
        """Erase the old format, and return how many subjects that dropped.

        It refuses to drop any without `drop_pending`.
        """
        request = self._write_request(pb.FinishRenewalRequest, request_id, drop_pending=drop_pending)
        response = self._transport.call(Call("FinishRenewal", request, lengthy=True))
        self._refresh_formats()
        return int(response.dropped)

    def cancel_renewal(self, *, request_id: str | None = None) -> None:
        """Withdraw the new format, if it holds nobody."""
        request = self._write_request(pb.CancelRenewalRequest, request_id)
        self._transport.call(Call("CancelRenewal", request))
        self._refresh_formats()

    # Export

    def export_rows(
        self, receive: Callable[[Rows], object], *, subjects: Sequence[str] | None = None
    ) -> TemplateFormat:
        """Pass the live rows, as they were at one moment, to `receive` in batches. Returns their format.

        No row is passed twice, so a restart of the server in the middle raises `UnavailableError`.
        With up to 10,000 `subjects` it passes only theirs, and during a renewal those of the old format.
        """
        if subjects is not None and (isinstance(subjects, str) or not len(subjects)):
            raise InvalidInputError("expected a list of one or more subjects, or None for all")
        formats: list[TemplateFormat] = []

        def pass_on(response: pb.ExportResponse) -> None:
            if response.HasField("info"):
                formats.extend(wire.info_from(response.info).formats)
            else:
                receive(wire.rows_from(response.rows, formats[0], response.enrolments[:]))

        request = wire.build(pb.ExportRequest, gallery=self.name, subjects=subjects)
        drain(self._transport, Call("Export", request, pass_on, lengthy=True))
        return formats[0]

    def export(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> int:
        """Write the live rows to a JSON Lines file that `veildex enrol` reads back. Returns how many."""
        from veildex.files.template_lines import TemplateWriter  # It brings the parsers with it.

        def write(rows: Any) -> None:
            batch = Batch(
                rows.templates.bits,
                format=rows.templates.format,
                subjects=rows.subjects,
                groups=rows.groups,
                attributes=rows.attributes,
                suspended=rows.suspended,
                expires_at=rows.expires_at,
            )
            writer.write(batch)

        formats = self._refresh_formats()
        with private_file(path, text=True, overwrite=overwrite) as file:
            writer = TemplateWriter(cast(TextIO, file), formats[-1])
            self.export_rows(write)
            return writer.finish()

    # What the calls share

    def _write_request(self, request_class: type[wire.M], request_id: str | None, **values: Any) -> wire.M:
        """The id is chosen here, once, so that every attempt at the write carries the same one."""
        request_id = request_id or new_request_id()
        return wire.build(request_class, gallery=self.name, request_id=request_id, **values)

    def _refresh_formats(self) -> list[TemplateFormat]:
        request = wire.build(pb.GetGalleryRequest, gallery=self.name, formats_only=True)
        response = self._transport.call(Call("GetGallery", request))
        self._formats = wire.info_from(response.info).formats
        return self._formats

    def _newest_and_older(self, by_format: Sequence[Templates]) -> tuple[Templates, list[Templates]]:
        """Tell the templates of the gallery's newest format from the rest."""
        newest = by_format[-1]
        if len(by_format) > 1:
            live = self._refresh_formats()
            newest = {templates.format: templates for templates in by_format}.get(live[-1], newest)
        return newest, [templates for templates in by_format if templates is not newest]

    def _with_templates(
        self,
        probe: Probe,
        attempt: Callable[[Sequence[Templates]], T],
        wanted: Callable[[Sequence[TemplateFormat]], Sequence[TemplateFormat]] | None = None,
    ) -> T:
        """Run `attempt`; again, for a key ring's capture, if the gallery's formats turn out to have changed.

        A key ring protects in the `wanted` ones among the live formats, or else in all.
        """
        while True:
            known = self._formats
            by_format: Sequence[Templates] = ()
            try:
                by_format = probing.templates_by_format(probe, wanted(known) if wanted else known)
                return attempt(by_format)
            except FormatMismatchError as error:
                live = self._refresh_formats()
                if live == known or not isinstance(probe, Capture):
                    sent = [templates.format for templates in by_format]
                    raise probing.explained(error, live, sent) from None
