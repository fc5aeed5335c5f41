"""Look after a gallery: its subjects, its threshold, its renewal and its export."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TextIO, cast

from veildex import limits, wire
from veildex.calls import Call, Operation, new_request_id
from veildex.errors import CalibrationError, InvalidInputError
from veildex.files import Batch
from veildex.operations.handle import GalleryHandle, Probe, live_formats, newest_format, with_templates
from veildex.output import private_file
from veildex.results import Calibration, Rows, Subject, ThresholdChange
from veildex.templates import TemplateFormat, Templates
from veildex.v1 import gallery_pb2 as pb


def _write(self: GalleryHandle, method: str, request_id: str | None, **values: Any) -> Call:
    kind = getattr(pb, f"{method}Request")
    return Call(
        method, wire.build(kind, gallery=self.name, request_id=request_id or new_request_id(), **values)
    )


def configure(
    self: GalleryHandle,
    *,
    threshold: int | None = None,
    tree: bool | None = None,
    force: bool = False,
    request_id: str | None = None,
) -> Operation[ThresholdChange | None]:
    """Set the threshold, in place of any calibration, or switch the tree on or off.

    Returns what a new threshold does to a sample of the gallery's people. Without `force`, one under which
    most strangers match, or most mates do not, raises `UnsafeChangeError`.
    """
    response = yield _write(self, "UpdateGallery", request_id, threshold=threshold, tree=tree, force=force)
    if threshold is None:
        return None
    previous, mates = wire.optional(response, "previous_threshold"), wire.mates_from(response.mates)
    return ThresholdChange(previous, int(threshold), response.sampled, response.matching, mates)


def subject(self: GalleryHandle, subject: str) -> Operation[Subject]:
    """One subject's enrolment ids, groups, attributes and suspension."""
    found = (
        yield Call("GetSubject", wire.build(pb.GetSubjectRequest, gallery=self.name, subject=subject))
    ).subject
    details = found.details
    groups, attributes = list(details.groups.names), dict(details.attributes.values)
    return Subject(found.id, list(found.enrolments), groups, attributes, details.suspended)


def _list(self: GalleryHandle, after: str, limit: int | None, **values: Any) -> Operation[list[str]]:
    found: list[str] = []
    while True:
        size = (
            limits.PAGE_SUBJECTS_MAX if limit is None else min(limit - len(found), limits.PAGE_SUBJECTS_MAX)
        )
        request = wire.build(pb.ListSubjectsRequest, gallery=self.name, after=after, limit=size, **values)
        page = (yield Call("ListSubjects", request)).subjects[:]
        found += page
        if len(page) < size or len(found) == limit:
            return found
        after = page[-1]


def subjects(
    self: GalleryHandle,
    *,
    after: str = "",
    limit: int | None = None,
    groups: str | Iterable[str] | None = None,
) -> Operation[list[str]]:
    """Subject ids in the order of their UTF-8 bytes: all, or the `limit` that follow the id `after`."""
    return _list(self, after, limit, groups=wire.groups_message(groups))


def pending_renewal(
    self: GalleryHandle, *, after: str = "", limit: int | None = None
) -> Operation[list[str]]:
    """The subjects who still have a template of the old format. Pages as in `subjects`."""
    return _list(self, after, limit, pending_renewal=True)


def update(
    self: GalleryHandle,
    subject: str,
    *,
    groups: str | Iterable[str] | None = None,
    attributes: Mapping[str, str] | None = None,
    request_id: str | None = None,
) -> Operation[None]:
    """Replace a subject's groups, their attributes, or both."""
    yield _write(
        self,
        "UpdateSubject",
        request_id,
        subject=subject,
        details=wire.details_message(groups, attributes, None),
    )


def suspend(self: GalleryHandle, subject: str, *, request_id: str | None = None) -> Operation[None]:
    """Stop a subject from matching, but keep their templates. They still prevent `enrol_if_new`."""
    yield _write(
        self, "UpdateSubject", request_id, subject=subject, details=wire.details_message(None, None, True)
    )


def resume(self: GalleryHandle, subject: str, *, request_id: str | None = None) -> Operation[None]:
    """End a suspension."""
    yield _write(
        self, "UpdateSubject", request_id, subject=subject, details=wire.details_message(None, None, False)
    )


def merge(self: GalleryHandle, subject: str, *, into: str, request_id: str | None = None) -> Operation[None]:
    """Give all of `subject`'s templates to `into`, with their groups, suspension and other attributes."""
    yield _write(self, "MergeSubjects", request_id, subject=subject, into=into)


def move_enrolment(
    self: GalleryHandle, enrolment: int, *, to: str, request_id: str | None = None
) -> Operation[None]:
    """Give one template to another subject, who may be new. Its id, groups and any suspension go with it."""
    yield _write(self, "MoveEnrolment", request_id, enrolment=enrolment, to=to)


def delete_enrolment(
    self: GalleryHandle, enrolment: int, *, request_id: str | None = None
) -> Operation[None]:
    """Delete one template, and its subject if it was their last."""
    yield _write(self, "DeleteEnrolment", request_id, enrolment=enrolment)


def calibrate(
    self: GalleryHandle,
    strangers: Probe | None = None,
    *,
    fpir: float,
    mates: Rows | None = None,
    keep_strangers: bool = False,
    dry_run: bool = False,
    force: bool = False,
    request_id: str | None = None,
) -> Operation[Calibration]:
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
    options = {"fpir": fpir, "keep_strangers": keep_strangers, "dry_run": dry_run, "force": force}
    header = _write(self, "Calibrate", request_id, **options).request

    def requests(probes: Sequence[Templates]) -> Iterator[pb.CalibrateRequest]:
        yield header
        for probe in probes:
            step = wire.PAYLOAD_BYTES_MAX // probe.format.row_bytes
            for first in range(0, len(probe), step):
                yield pb.CalibrateRequest(strangers=wire.templates_message(probe[first : first + step]))
        for message in wire.rows_messages(mates) if mates else ():
            yield pb.CalibrateRequest(mates=message)
        yield pb.CalibrateRequest(total_rows=sum(map(len, probes)) + (len(mates.templates) if mates else 0))

    def attempt(probes: Sequence[Templates]) -> Operation[Calibration]:
        if probes and not len(probes[0]):
            raise CalibrationError("received no strangers; pass None to compare the gallery with itself")
        return wire.calibration_from((yield Call("Calibrate", requests(probes), lengthy=True)))

    return (
        attempt([]) if strangers is None else with_templates(self, strangers, attempt, wanted=newest_format)
    )


def begin_renewal(
    self: GalleryHandle,
    format: TemplateFormat,
    *,
    threshold: int | None = None,
    request_id: str | None = None,
) -> Operation[None]:
    """Make a second format live. It needs a threshold unless only the key changes."""
    yield _write(self, "BeginRenewal", request_id, format=wire.format_message(format), threshold=threshold)
    yield from live_formats(self)


def finish_renewal(
    self: GalleryHandle, *, drop_pending: bool = False, request_id: str | None = None
) -> Operation[int]:
    """Erase the old format, and return how many subjects that dropped. Refuses to drop any unless told to."""
    dropped = (
        yield _write(self, "FinishRenewal", request_id, drop_pending=drop_pending)._replace(lengthy=True)
    ).dropped
    yield from live_formats(self)
    return int(dropped)


def cancel_renewal(self: GalleryHandle, *, request_id: str | None = None) -> Operation[None]:
    """Withdraw the new format, if it holds nobody."""
    yield _write(self, "CancelRenewal", request_id)
    yield from live_formats(self)


def export_rows(self: GalleryHandle, receive: Callable[[Rows], object]) -> Operation[TemplateFormat]:
    """Pass the live rows, as they were at one moment, to `receive` in batches. Returns their format."""

    def sink(response: pb.ExportResponse) -> None:
        if response.HasField("info"):
            formats.extend(wire.info_from(response.info).formats)
        else:
            receive(wire.rows_from(response.rows, formats[0], response.enrolments[:]))

    formats: list[TemplateFormat] = []
    yield Call("Export", wire.build(pb.ExportRequest, gallery=self.name), sink, lengthy=True)
    return formats[0]


def export(self: GalleryHandle, path: str | os.PathLike[str], *, overwrite: bool = False) -> Operation[int]:
    """Write the live rows to a JSON Lines file that `veildex enrol` reads back. Returns how many."""
    from veildex.files.template_lines import TemplateWriter  # It brings the parsers with it.

    def write(rows: Any) -> None:
        details = {name: getattr(rows, name) for name in ("subjects", "groups", "attributes", "suspended")}
        writer.write(Batch(rows.templates.bits, format=rows.templates.format, **details))

    format = (yield from live_formats(self))[-1]
    with private_file(path, text=True, overwrite=overwrite) as file:
        writer = TemplateWriter(cast(TextIO, file), format)
        yield from export_rows(self, write)
        return writer.finish()
