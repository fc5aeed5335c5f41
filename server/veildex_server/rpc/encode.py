"""Turn the engine's answers into messages."""

from collections.abc import Sequence

from veildex import results, wire
from veildex.templates import TemplateFormat
from veildex.v1 import gallery_pb2 as pb
from veildex.v1 import types_pb2
from veildex_server.engine.values import Admission, Answer, Answers, Hit


def candidate(message: types_pb2.Candidate, hit: Hit) -> None:
    message.distance, message.subject, message.enrolment, attributes = hit
    if attributes:
        message.attributes.update(attributes)


def result(message: types_pb2.Result, answer: Answer, batch: Answers, decides: bool) -> None:
    hits = answer.hits
    message.strategy = answer.strategy
    message.compared = answer.compared
    message.penetration = answer.compared / (batch.gallery_templates or 1)
    message.bits_read = answer.bits_read / (batch.gallery_bits or 1)
    if hits:
        add = message.candidates.add
        for hit in hits[: batch.k]:
            candidate(add(), hit)
        if decides and len(hits) > 1:
            message.ambiguous, message.truncated = True, len(hits) > batch.k


def formats_only(name: str, formats: Sequence[TemplateFormat]) -> types_pb2.GalleryInfo:
    live = [types_pb2.LiveFormat(format=wire.format_message(each), format_id=each.id) for each in formats]
    return types_pb2.GalleryInfo(name=name, formats=live)


def info(gallery: results.GalleryInfo) -> types_pb2.GalleryInfo:
    message = formats_only(gallery.name, gallery.formats)
    for live, threshold, templates in zip(
        message.formats, gallery.thresholds, gallery.templates_by_format, strict=True
    ):
        live.MergeFrom(types_pb2.LiveFormat(threshold=threshold, templates=templates))
    settings = {name: getattr(gallery, name) for name in wire.INFO_FIELDS}
    message.MergeFrom(types_pb2.GalleryInfo(fpir=gallery.fpir, **settings))
    return message


def subject(found: results.Subject) -> types_pb2.Subject:
    details = wire.details_message(
        found.groups, found.attributes, found.suspended, found.expires_at, found.distinct_from
    )
    details.aliases.extend(found.aliases)
    return types_pb2.Subject(id=found.id, details=details, enrolments=found.enrolments)


def roster_changes(changes: results.RosterChanges) -> pb.SyncResponse:
    response = pb.SyncResponse(max_removed=changes.max_removed)
    for kind, count in changes.counts.items():
        getattr(response, kind).MergeFrom(pb.SyncResponse.Subjects(count=count, ids=getattr(changes, kind)))
    for leaver, joiner in changes.likely_renames:
        response.likely_renames.add(subject_a=leaver, subject_b=joiner)
    return response


def admission(found: Admission) -> pb.Admission:
    message = pb.Admission(
        subject=found.subject, enrolments=found.enrolments, subject_exists=found.subject_exists
    )
    for hit in found.candidates:
        candidate(message.candidates.add(), hit)
    return message


def threshold_change(change: results.ThresholdChange) -> pb.UpdateGalleryResponse:
    return pb.UpdateGalleryResponse(
        previous_threshold=change.previous_threshold,
        sampled=change.sampled,
        matching=change.matching,
        mates=change.mates._asdict(),
    )


def calibration(report: results.Calibration) -> pb.CalibrateResponse:
    return pb.CalibrateResponse(
        threshold=report.threshold,
        probes=report.probes,
        false_matches=report.false_matches,
        fpir_bound=report.fpir_bound,
        extrapolated=report.extrapolated,
        duplicates=[each._asdict() for each in report.duplicates],
        previous_threshold=report.previous_threshold,
        mates=report.mates._asdict(),
        look_alikes=[each._asdict() for each in report.look_alikes],
    )
