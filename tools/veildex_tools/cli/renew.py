"""The command that moves a gallery to a new key while it goes on serving."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import click
import numpy as np

from veildex import Client, Gallery, TemplateFormat, Templates
from veildex.errors import FormatMismatchError, RenewalError, SubjectNotFoundError
from veildex.files import Batch, Layout
from veildex.names import normal
from veildex_tools.cli.connection import with_client
from veildex_tools.cli.exits import Exit
from veildex_tools.cli.keys import Keys, with_keys_and_secret
from veildex_tools.cli.options import EXISTING_FILE, gallery_argument, yes_option
from veildex_tools.cli.output import Printer, confirm, counted, progress, say, with_printer
from veildex_tools.cli.reading import files_argument, started, tracked, with_layout
from veildex_tools.cli.settings import Settings, Threshold, no_center_option, with_settings, with_threshold

_COMMIT_ROWS = 1 << 16


@click.command()
@gallery_argument
@files_argument(required=False)
@click.option("--new-key", type=EXISTING_FILE, help="The key file to move to.")
@with_keys_and_secret
@click.option("--pending", is_flag=True, help="Only list the subjects who are still to be renewed.")
@click.option("--cancel", is_flag=True, help="Only withdraw the new format, if it holds nobody.")
@click.option("--drop-pending", is_flag=True, help="Finish by deleting the subjects who were not renewed.")
@click.option("--missing-ok", is_flag=True, help="Pass over subjects who are not enrolled.")
@yes_option
@with_threshold
@with_settings
@no_center_option
@with_layout(labelled=True, templates=True)
@with_printer
@with_client
def renew(
    client: Client,
    name: str,
    files: Sequence[str],
    new_key: Path | None,
    keys: Keys,
    pending: bool,
    cancel: bool,
    drop_pending: bool,
    missing_ok: bool,
    yes: bool,
    threshold: Threshold,
    settings: Settings,
    no_center: bool,
    layout: Layout,
    printer: Printer,
) -> None:
    """Move a gallery to a new key, and if wanted a new scheme or model.

    The files hold the subjects' embeddings, and are checked in full before anything changes. The gallery
    serves throughout, to clients that have both keys. After an interruption, run the same command again.
    Once nobody is pending the old templates are erased; until then the exit code is 3.

    Settings that are left out stay as they are. A centre carries over, which takes the old --key. The
    threshold carries over if only the key changes.

    \b
    Examples:
      veildex renew staff faces.csv --key old.key --new-key new.key --data ./data
      veildex renew staff --pending --data ./data
    """
    if pending + cancel + bool(files or drop_pending) > 1:
        raise click.UsageError("--pending and --cancel each go alone")
    gallery = client.gallery(name)
    formats = gallery.formats
    if not files and len(formats) == 1:
        raise RenewalError(f"gallery {name!r} is not in renewal; to begin one, give files and --new-key")
    if pending:
        return printer.rows(["subject"], ({"subject": each} for each in gallery.pending_renewal()))
    if cancel:
        gallery.cancel_renewal()
        return say(f"Cancelled the renewal of {name!r}.")
    if files:
        new_keys, resuming = Keys([new_key] if new_key else []), len(formats) > 1
        new_keys.secret = keys.secret
        first, batches = started(files, layout)
        if resuming:
            format = _running(gallery.name, formats[-1], first, new_keys, settings)
        else:
            format, batches = _new_format(formats[0], first, batches, keys, new_keys, settings, no_center)
        distance = threshold.distance(new_keys, format)
        if resuming and distance not in (None, held := gallery.info().threshold):
            raise RenewalError(
                f"the running renewal has the threshold {held}, but the options give {distance}"
            )
        rows, templates = _gathered(_due(gallery, batches, resuming, missing_ok), new_keys, format)
        if not resuming:
            gallery.begin_renewal(format, threshold=distance)
        _send(gallery, rows, templates)
    _finish(gallery, drop_pending, yes)


def _running(
    name: str, format: TemplateFormat, first: Batch, new_keys: Keys, settings: Settings
) -> TemplateFormat:
    key = new_keys.single()
    if not first.bits and format.key_id != (key.id if key else ""):
        raise RenewalError(
            f"gallery {name!r} is already in renewal, to the key {format.key_id}; give that as --new-key, "
            "or end it with --cancel"
        )
    return settings.require(format, "the running renewal")


def _new_format(
    old: TemplateFormat,
    first: Batch,
    batches: Iterator[Batch],
    keys: Keys,
    new_keys: Keys,
    settings: Settings,
    no_center: bool,
) -> tuple[TemplateFormat, Iterator[Batch]]:
    key = new_keys.single()
    if first.bits:
        return settings.format_for(key, first, batches, find_center=False)
    if not key and settings.scheme != "sign":
        raise click.UsageError("give the key to move to as --new-key FILE; `veildex key new FILE` makes one")
    if key and key.id == old.key_id:
        raise RenewalError("the gallery has this key already; a renewal needs a new one")
    settings, dimension = settings.over(old), first.values.shape[1]
    if settings.model != old.model:  # Another model's embeddings have an offset of their own.
        return settings.format_for(key, first, batches, find_center=not no_center)
    if old.dimension not in (0, dimension):
        raise FormatMismatchError(
            f"{first.where(0)}: expected {old.dimension} values, received {dimension}; "
            "if they are another face model's, name it with --model"
        )
    center = keys.protector([old]).center if old.center and key and not no_center else None
    return settings.format(key, dimension, center), batches


def _due(gallery: Gallery, batches: Iterable[Batch], resuming: bool, missing_ok: bool) -> Iterator[Batch]:
    """The rows of the subjects who are still to be renewed."""
    enrolled = set(gallery.subjects())
    pending = set(gallery.pending_renewal()) if resuming else enrolled
    for batch in tracked("Protecting", batches):
        subjects = [normal(each) for each in batch.subjects or ()]
        if not missing_ok and not enrolled.issuperset(subjects):
            row = next(row for row, subject in enumerate(subjects) if subject not in enrolled)
            raise SubjectNotFoundError(
                f"{batch.where(row)}: gallery {gallery.name!r} has no subject {subjects[row]!r}; "
                "nothing was changed, and --missing-ok passes over such rows"
            )
        if rows := [row for row, subject in enumerate(subjects) if subject in pending]:
            yield _taken(replace(batch, subjects=subjects), rows)


def _taken(batch: Batch, rows: Sequence[int]) -> Batch:
    subjects = batch.subjects and [batch.subjects[row] for row in rows]
    values = batch.values if len(rows) == len(batch) else batch.values[rows]
    return Batch(
        values, subjects, bits=batch.bits, format=batch.format, where=lambda at: batch.where(rows[at])
    )


def _gathered(
    batches: Iterable[Batch], keys: Keys, format: TemplateFormat
) -> tuple[Mapping[str, list[int]], Templates]:
    """All the new templates, and each subject's rows among them."""
    bits, rows = bytearray(), defaultdict(list)
    for batch in batches:
        [templates] = keys.templates(batch, [format])
        if templates.format != format:
            raise FormatMismatchError(f"{batch.where(0)}: {format.differences(templates.format)}")
        for row, subject in enumerate(batch.subjects or (), len(bits) // format.row_bytes):
            rows[subject].append(row)
        bits += templates.bits.data
    return rows, Templates(np.frombuffer(bits, np.uint8).reshape(-1, format.row_bytes), format)


def _send(gallery: Gallery, rows: Mapping[str, list[int]], templates: Templates) -> None:
    """A subject's rows share a commit, or resuming after a crash would pass over the rest of them."""
    subjects, chosen = list[str](), list[int]()
    with progress("Renewing", len(templates)) as advance:
        for number, (subject, own) in enumerate(rows.items(), 1):
            subjects += [subject] * len(own)
            chosen += own
            if len(chosen) >= _COMMIT_ROWS or number == len(rows):
                gallery.renew(subjects, templates[chosen])
                advance(len(chosen))
                subjects, chosen = [], []
    say(f"Renewed {counted(len(rows), 'subject')}.")


def _finish(gallery: Gallery, drop_pending: bool, yes: bool) -> None:
    left = gallery.info().pending_renewal
    if left and not drop_pending:
        say(
            f"The renewal goes on, with {counted(left, 'subject')} pending. --pending lists them; "
            "renew them from another file, or delete them with --drop-pending."
        )
        sys.exit(Exit.NO)
    if left:
        confirm(f"Delete the old templates of {counted(left, 'subject')} who were not renewed?", yes)
    dropped = gallery.finish_renewal(drop_pending=bool(left))
    say(f"Finished the renewal of {gallery.name!r}, dropping {counted(dropped, 'subject')}.")
