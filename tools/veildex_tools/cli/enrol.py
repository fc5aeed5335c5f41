"""The command that puts a file's rows into a gallery, and makes the gallery if asked to."""

import heapq
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from veildex import Admission, Client, Gallery, GalleryInfo, Rows, TemplateFormat
from veildex.errors import (
    AlreadyExistsError,
    EnrolmentNotFoundError,
    GalleryNotFoundError,
    NotFoundError,
    StateError,
    VeildexError,
)
from veildex.files import Batch, verdicts
from veildex.moments import Expiry
from veildex.output import private_file
from veildex_tools.cli import centering
from veildex_tools.cli.calibration import say_if_calibration_is_due
from veildex_tools.cli.connection import Connect, with_connect
from veildex_tools.cli.exits import THRESHOLD_ADVICE, Exit
from veildex_tools.cli.inputs import Inputs, with_inputs
from veildex_tools.cli.keys import Keys, joined, with_keys_and_secret
from veildex_tools.cli.options import (
    NEW_FILE,
    expires_option,
    force_option,
    gallery_argument,
    overwrite_option,
    pairs,
)
from veildex_tools.cli.output import Printer, Record, counted, say, with_printer, write_csv
from veildex_tools.cli.reading import files_argument, summarised, tracked
from veildex_tools.cli.settings import (
    GallerySettings,
    Threshold,
    no_center_option,
    with_indexes,
    with_settings,
    with_threshold,
)

_SAMPLE_SUBJECTS = 100
_MATCHING_SHARE_MAX = 0.1


@click.command()
@gallery_argument
@files_argument()
@with_keys_and_secret
@click.option("--create", is_flag=True, help="Make the gallery to suit the files, unless it exists.")
@click.option("--replace", "replacing", is_flag=True, help="Delete these subjects' other templates.")
@click.option(
    "--if-new", is_flag=True, help="Enrol only the subjects who match nobody, and list the results."
)
@click.option(
    "--refusals", type=NEW_FILE, help="With --if-new: write them to this CSV file, for `adjudicate`."
)
@overwrite_option
@click.option("--request-id", metavar="ID", help="Sent again within 24 hours, the enrolment changes nothing.")
@force_option
@click.option("--group", "groups", metavar="NAME", multiple=True, help="A group for all. May be repeated.")
@click.option("--attribute", metavar="NAME=VALUE", multiple=True, help="One for all. May be repeated.")
@expires_option("When they all stop matching and are erased, as 2027-04-03T17:30. A bare date means its end.")
@with_threshold
@with_settings
@no_center_option
@with_indexes
@with_inputs(labelled=True, templates=True, details=True, pool="Make one template of each subject's rows.")
@with_printer
@with_connect
def enrol(
    connect: Connect,
    name: str,
    files: Sequence[str],
    keys: Keys,
    create: bool,
    replacing: bool,
    if_new: bool,
    refusals: Path | None,
    overwrite: bool,
    request_id: str | None,
    force: bool,
    expires_at: Expiry | None,
    groups: Sequence[str],
    attribute: tuple[str, ...],
    threshold: Threshold,
    settings: GallerySettings,
    no_center: bool,
    indexes: Mapping[str, Any],
    inputs: Inputs,
    printer: Printer,
) -> None:
    """Enrol every row of the files, or none.

    A FILE is a file or folder of photographs, embeddings or templates, or - for standard input. Templates
    need no key. Photographs are named after their subject, or lie in a folder for each.

    Running the same command again makes no duplicates. A subject who is enrolled already keeps their groups
    and any suspension, and gains the groups that are given.

    --create takes the dimension from the files, and centres embeddings that share an offset. --replace
    refuses rows that are of other people than their labels say.

    \b
    Example:
      veildex enrol staff faces.csv --key staff.key --create --cosine-similarity 0.55 --data ./data
    """
    if if_new and replacing:
        raise click.UsageError("give either --if-new or --replace")
    if refusals and not if_new:
        raise click.UsageError("--refusals goes with --if-new")
    if expires_at and inputs.layout.expires_column:
        raise click.UsageError("give either --expires or --expires-column")
    if not create and (threshold != Threshold() or indexes["tree"]):
        raise click.UsageError("a threshold or --tree goes with --create; `veildex configure` changes them")
    attributes = pairs("--attribute", attribute)
    first, batches = inputs.read(files, lambda: _newest_format(connect, name, create), keys)
    settings = settings.with_model(first.model)
    embeddings, batches = centering.sample(batches) if create and not first.bits else (None, batches)
    with connect(create) as client, ExitStack() as undo:
        if create and name not in client.galleries():
            center = None
            if embeddings and keys.keys and not no_center:
                if threshold != Threshold() and not force:
                    embeddings.offset.require_centred("give --no-center")
                center = embeddings.announced_center()
            format = settings.format_for(keys.single(), first, center)
            distance = threshold.distance(keys, format, embeddings)
            with suppress(AlreadyExistsError):  # Somebody else was quicker.
                client.create_gallery(name, format, threshold=distance, **indexes)
                undo.callback(_drop_if_empty, client, name)
                # The server would refuse the offset. Its other check, of the threshold, has just been made.
                force |= no_center and bool(embeddings and embeddings.has_offset)
        gallery = _existing(client, name)
        format = settings.require(gallery.formats[-1], f"gallery {name!r}")
        distance, before = threshold.distance(keys, format, embeddings), gallery.info()
        if distance is not None and (held := before.threshold) != distance:
            if held is not None:
                raise StateError(
                    f"gallery {name!r} has the threshold {held}, but the options give {distance}; "
                    "leave it out, or change it with `veildex configure`"
                )
            gallery.configure(threshold=distance, force=force)
        batches = summarised(tracked("Enrolling", batches))
        batches = (_with_details(batch, groups, attributes) for batch in batches)
        if if_new:
            # It is opened first, so that a name that is taken stops the command before anybody is enrolled.
            with (
                private_file(refusals, text=True, overwrite=overwrite) if refusals else nullcontext() as file
            ):
                admissions = _enrol_if_new(gallery, batches, keys, expires_at, request_id, force)
                if file:
                    write_csv(file, verdicts.COLUMNS, _refused_pairs(admissions))
            return _report_admissions(gallery, before, admissions, printer)
        sample = _Sample()
        rows = (
            _rows(sample.noted(batch) if create else batch, keys, format, expires_at) for batch in batches
        )
        enrolments = gallery.enrol_batches(
            rows, replace=replacing, keep_groups=True, force=force, request_id=request_id
        )
        undo.pop_all()
        outcome: dict[str, Any] = {"gallery": gallery.name, "rows": len(enrolments)}
        say(f"Enrolled {counted(len(enrolments), 'row')} in {gallery.name!r}.")
        if before.subjects:
            _say_what_changed(gallery, before)
        if create:
            enrolments = [enrolments[row] for row in sample.rows.values()]  # Lets go of the rest.
            outcome |= _review(gallery, enrolments)
        if printer.as_json or printer.as_csv:
            printer.record(outcome)


def _existing(client: Client, name: str) -> Gallery:
    try:
        return client.gallery(name)
    except GalleryNotFoundError:
        raise GalleryNotFoundError(f"there is no gallery {name!r}; --create makes it") from None


def _newest_format(connect: Connect, name: str, create: bool) -> Sequence[TemplateFormat]:
    """A list of that one, or an empty list for a gallery that is still to be made."""
    try:
        with connect() as client:
            return _existing(client, name).formats[-1:]
    except NotFoundError:
        if create:
            return []
        raise


def _say_what_changed(gallery: Gallery, before: GalleryInfo) -> None:
    after = gallery.info()
    say(
        f"It had {counted(before.templates, 'template')} of {counted(before.subjects, 'subject')}, "
        f"and has {after.templates:,} of {after.subjects:,}."
    )
    if after.kept_strangers:
        return  # Its threshold is measured again in the background.
    if after.threshold != before.threshold:
        say(f"To keep its rate, its threshold went from {before.threshold} to {after.threshold}.")
    say_if_calibration_is_due(after)


def _drop_if_empty(client: Client, name: str) -> None:
    """The enrolment may have been committed all the same, or somebody else's may."""
    with suppress(VeildexError):
        if not client.gallery(name).info().templates:
            client.drop_gallery(name)


def _with_details(batch: Batch, groups: Sequence[str], attributes: dict[str, str]) -> Batch:
    if groups:
        batch = replace(batch, groups=[[*own, *groups] for own in batch.groups or [[]] * len(batch)])
    if attributes:
        batch = replace(batch, attributes=[own | attributes for own in batch.attributes or [{}] * len(batch)])
    return batch


def _rows(batch: Batch, keys: Keys, format: TemplateFormat, expires_at: Expiry | None) -> Rows:
    [templates] = keys.templates(batch, [format])
    return Rows(
        batch.subjects or [],
        templates,
        batch.groups,
        batch.attributes,
        batch.suspended,
        expires_at=[expires_at] * len(batch) if expires_at else batch.expires_at,
    )


def _enrol_if_new(
    gallery: Gallery,
    batches: Iterable[Batch],
    keys: Keys,
    expires_at: Expiry | None,
    request_id: str | None,
    force: bool,
) -> list[Admission]:
    """All is read first, so that a bad row enrols nobody and a subject's rows are judged together."""
    formats, subjects, parts = gallery.formats, list[str](), []
    groups, attributes, expiries = list[Any](), list[Any](), list[Any]()
    for batch in batches:
        if any(batch.suspended or ()):
            raise click.UsageError("the file has suspended subjects, and --if-new would enrol them as active")
        parts.append(keys.templates(batch, formats))
        subjects += batch.subjects or ()
        groups += batch.groups or [None] * len(batch)
        attributes += batch.attributes or [None] * len(batch)
        expiries += batch.expires_at or [None] * len(batch)
    return gallery.enrol_if_new_many(
        subjects,
        joined(parts),
        groups=groups,
        attributes=attributes,
        expires_at=expires_at or expiries,
        force=force,
        request_id=request_id,
    )


def _refused_pairs(admissions: Iterable[Admission]) -> Iterator[Record]:
    """Somebody whose id is enrolled already is no applicant, and needs no verdict."""
    for each in admissions:
        for candidate in () if each.subject_exists else each.candidates:
            yield {"subject_a": candidate.subject, "subject_b": each.subject, "verdict": ""}


def _report_admissions(
    gallery: Gallery, before: GalleryInfo, admissions: Sequence[Admission], printer: Printer
) -> None:
    printer.rows(
        ["subject", "enrolled", "subject_exists", "matches"],
        (
            vars(each)
            | {
                "enrolled": each.enrolled,
                "matches": [found.subject for found in each.candidates],
                "candidates": [found._asdict() for found in each.candidates],
            }
            for each in admissions
        ),
    )
    say(f"Enrolled {sum(map(bool, admissions)):,} of {counted(len(admissions), 'subject')}.")
    _say_what_changed(gallery, before)
    if not all(admissions):
        sys.exit(Exit.NO)


class _Sample:
    """A row each of the subjects whose ids hash lowest: a fair sample, in bounded memory."""

    def __init__(self) -> None:
        self.rows: dict[str, int] = {}
        self._seen = 0

    def noted(self, batch: Batch) -> Batch:
        rows = {subject: row for row, subject in enumerate(batch.subjects or (), self._seen)} | self.rows
        lowest = heapq.nsmallest(_SAMPLE_SUBJECTS, rows, lambda id: zlib.crc32(id.encode(errors="replace")))
        self.rows, self._seen = {subject: rows[subject] for subject in lowest}, self._seen + len(batch)
        return batch


def _review(gallery: Gallery, sample: Sequence[int]) -> dict[str, Any]:
    """Say how many of the sampled enrolments match another subject, which exposes a wrong threshold."""
    info, matching = gallery.info(), None
    say(f"It holds {counted(info.templates, 'template')} of {counted(info.subjects, 'subject')}.")
    if info.threshold is None:
        say(f"It has no threshold, so `search` works and `identify` does not yet. {THRESHOLD_ADVICE}")
    elif len(info.formats) == 1:
        with suppress(EnrolmentNotFoundError):  # deleted since, or since the request that this one replays
            matching = sum(bool(gallery.identify(enrolment, k=1)) for enrolment in sample)
            say(
                f"At the threshold of {info.threshold} in {info.formats[0].symbols:,}, {matching} of "
                f"{counted(len(sample), 'sampled subject')} match another subject."
            )
        if (matching or 0) > _MATCHING_SHARE_MAX * len(sample):
            say(f"The threshold is too loose, or people are enrolled under several ids. {THRESHOLD_ADVICE}")
    sizes = {"subjects": info.subjects, "templates": info.templates, "threshold": info.threshold}
    return sizes | {"sampled": len(sample), "matching": matching}
