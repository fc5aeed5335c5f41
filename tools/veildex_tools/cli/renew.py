"""The command that moves a gallery to a new key while it goes on serving."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import click

from veildex import Client, Gallery, Key, TemplateFormat, Templates
from veildex.errors import FormatMismatchError, RenewalError, SubjectNotFoundError, VeildexError
from veildex.files import Batch, Layout
from veildex.names import normal
from veildex.protection.arithmetic import Vectors
from veildex_tools.cli import centering
from veildex_tools.cli.calibration import say_if_calibration_is_due
from veildex_tools.cli.centering import Sample
from veildex_tools.cli.connection import with_client
from veildex_tools.cli.exits import Exit
from veildex_tools.cli.inputs import Inputs, with_inputs
from veildex_tools.cli.keys import Keys, joined, with_keys_and_secret
from veildex_tools.cli.options import EXISTING_FILE, force_option, gallery_argument, yes_option
from veildex_tools.cli.output import Printer, confirm, counted, progress, say, with_printer
from veildex_tools.cli.reading import files_argument, tracked
from veildex_tools.cli.renew_from_templates import renew_from_templates
from veildex_tools.cli.settings import (
    GallerySettings,
    Threshold,
    no_center_option,
    with_settings,
    with_threshold,
)

_COMMIT_ROWS = 1 << 20


@click.command()
@gallery_argument
@files_argument(required=False)
@click.option("--new-key", type=EXISTING_FILE, help="The key file to move to.")
@with_keys_and_secret
@click.option("--from-templates", is_flag=True, help="Take no files: estimate the embeddings with --key.")
@click.option("--pending", is_flag=True, help="Only list the subjects who are still to be renewed.")
@click.option("--cancel", is_flag=True, help="Only withdraw the new format, if it holds nobody.")
@click.option("--drop-pending", is_flag=True, help="Finish by deleting the subjects who were not renewed.")
@click.option("--missing-ok", is_flag=True, help="Pass over subjects who are not enrolled.")
@force_option
@yes_option
@with_threshold
@with_settings
@no_center_option
@with_inputs(labelled=True, templates=True, pool="Make one template of each subject's rows.")
@with_printer
@with_client
def renew(
    client: Client,
    name: str,
    files: Sequence[str],
    new_key: Path | None,
    keys: Keys,
    from_templates: bool,
    pending: bool,
    cancel: bool,
    drop_pending: bool,
    missing_ok: bool,
    force: bool,
    yes: bool,
    threshold: Threshold,
    settings: GallerySettings,
    no_center: bool,
    inputs: Inputs,
    printer: Printer,
) -> None:
    """Move a gallery to a new key, and if wanted a new scheme or model.

    The files hold the subjects' photographs or embeddings, and are checked before anything changes. The
    gallery serves throughout, to clients that have both keys. After an interruption, run the same command
    again. Once nobody is pending the old templates are erased; until then the exit code is 3.

    Labels that disagree with the gallery are refused. With the old --key each row is checked against its
    subject. Without it only who resembles whom can be checked, which takes some dozens of subjects.

    Settings that are left out stay as they are. A centre carries over, which takes the old --key. The
    threshold carries over if only the key changes.

    If no embeddings were kept, --from-templates estimates them from a biohash gallery's templates and the
    old --key, in memory only. That loses a little accuracy each time, so it asks first. Only the key, the
    width and the threshold can then change.

    \b
    Examples:
      veildex renew staff faces.csv --key old.key --new-key new.key --data ./data
      veildex renew staff --from-templates --key old.key --new-key new.key --yes --data ./data
      veildex renew staff --pending --data ./data
    """
    if pending + cancel + bool(files or drop_pending or from_templates) > 1:
        raise click.UsageError("--pending and --cancel each go alone")
    gallery = client.gallery(name)
    if from_templates:
        _refuse_with_from_templates(
            {
                "files": bool(files),
                "options for reading files": inputs != Inputs(Layout(labels_required=True)),
                "--missing-ok": missing_ok,
                "--drop-pending": drop_pending,
                "--no-center": no_center,
                "--secret": bool(keys.secret),
            }
        )
        renew_from_templates(gallery, keys, new_key, settings, threshold, force=force, yes=yes)
        return say_if_calibration_is_due(gallery.info())
    formats = gallery.formats
    if not files and len(formats) == 1:
        raise RenewalError(
            f"gallery {name!r} is not in renewal; to begin one, give --new-key, and files or --from-templates"
        )
    if pending:
        return printer.rows(["subject"], ({"subject": each} for each in gallery.pending_renewal()))
    if cancel:
        gallery.cancel_renewal()
        return say(f"Cancelled the renewal of {name!r}.")
    if files:
        new_keys, resuming = Keys([new_key] if new_key else []), len(formats) > 1
        new_keys.secret = keys.secret
        first, batches = inputs.read(files, lambda: formats)
        settings = settings.with_model(first.model)
        sample, batches = (None, batches) if first.bits else centering.sample(batches)
        if resuming:
            format = _running(gallery.name, formats[-1], first, new_keys, settings)
        else:
            center = None if no_center else _center(formats[0], keys, new_keys, settings, threshold, sample)
            format = _new_format(formats[0], first, new_keys.single(), settings, center)
        distance = threshold.distance(new_keys, format, sample)
        if resuming and distance not in (None, held := gallery.info().threshold):
            raise RenewalError(
                f"the running renewal has the threshold {held}, but the options give {distance}"
            )
        keys_by_format = {format: new_keys}
        if sample and not force and _can_make_too(keys, formats[0], format):
            keys_by_format[formats[0]] = keys
        commits = _commits(_due(gallery, batches, resuming, missing_ok), keys_by_format)
        with ExitStack() as undo:
            if not resuming:
                gallery.begin_renewal(format, threshold=distance)
                undo.callback(_cancel_if_unused, gallery)
            _send(gallery, commits, force, allow_offset=no_center and bool(sample and sample.has_offset))
            undo.pop_all()
    _finish(gallery, drop_pending, yes)


def _refuse_with_from_templates(given: Mapping[str, bool]) -> None:
    if names := [name for name, is_given in given.items() if is_given]:
        raise click.UsageError(
            "--from-templates renews everyone from what the gallery holds, with its centre and no secrets; "
            f"leave out {' and '.join(names)}"
        )


def _running(
    name: str, format: TemplateFormat, first: Batch, new_keys: Keys, settings: GallerySettings
) -> TemplateFormat:
    key = new_keys.single()
    if not first.bits and format.key_id != (key.id if key else ""):
        raise RenewalError(
            f"gallery {name!r} is already in renewal, to the key {format.key_id}; give that as --new-key, "
            "or end it with --cancel"
        )
    return settings.require(format, "the running renewal")


def _center(
    old: TemplateFormat,
    keys: Keys,
    new_keys: Keys,
    settings: GallerySettings,
    threshold: Threshold,
    sample: Sample | None,
) -> Vectors | None:
    """A centre carries over. Another model has an offset of its own, as may a gallery that never had one."""
    if not sample or not new_keys.keys:
        return None
    if old.center and settings.model in (None, old.model):
        return keys.protector([old]).center
    threshold_is_for_new_format = settings.model not in (None, old.model) or threshold.is_in_models_units
    return sample.announced_center() if threshold_is_for_new_format else None


def _new_format(
    old: TemplateFormat, first: Batch, key: Key | None, settings: GallerySettings, center: Vectors | None
) -> TemplateFormat:
    if first.bits:
        return settings.format_for(key, first, None)
    if not key and settings.scheme != "sign":
        raise click.UsageError("give the key to move to as --new-key FILE; `veildex key new FILE` makes one")
    if key and key.id == old.key_id:
        raise RenewalError(
            "the gallery has this key already, so a renewal to it is done; another needs a new key"
        )
    settings, dimension = settings.over(old), first.values.shape[1]
    if settings.model == old.model and old.dimension not in (0, dimension):
        raise FormatMismatchError(
            f"{first.where(0)}: expected {old.dimension} values, received {dimension}; "
            "if they are another face model's, name it with --model"
        )
    return settings.format(key, dimension, center)


def _can_make_too(keys: Keys, old: TemplateFormat, new: TemplateFormat) -> bool:
    """Whether the files' embeddings can be protected in the old format too, to check their labels by."""
    has_key = any(key.id == old.key_id for key in keys.keys)
    return has_key and not old.per_subject and (old.model, old.dimension) == (new.model, new.dimension)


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


class _Commit(NamedTuple):
    subjects: list[str]
    templates: list[Templates]  # in each format


def _commits(batches: Iterable[Batch], keys_by_format: Mapping[TemplateFormat, Keys]) -> list[_Commit]:
    """A subject's rows share a commit, or resuming after a crash would pass over the rest of them."""
    parts, rows_by_subject, count = [], defaultdict(list), 0
    for batch in batches:
        parts.append([keys.templates(batch, [format])[0] for format, keys in keys_by_format.items()])
        for format, templates in zip(keys_by_format, parts[-1], strict=True):
            if templates.format != format:
                raise FormatMismatchError(f"{batch.where(0)}: {format.differences(templates.format)}")
        for row, subject in enumerate(batch.subjects or (), count):
            rows_by_subject[subject].append(row)
        count += len(batch)
    every_format, commits = joined(parts), []
    subjects, chosen = list[str](), list[int]()
    for number, (subject, rows) in enumerate(rows_by_subject.items(), 1):
        subjects += [subject] * len(rows)
        chosen += rows
        if len(chosen) >= _COMMIT_ROWS or number == len(rows_by_subject):
            commits.append(_Commit(subjects, [templates[chosen] for templates in every_format]))
            subjects, chosen = [], []
    return commits


def _send(gallery: Gallery, commits: Sequence[_Commit], force: bool, *, allow_offset: bool) -> None:
    if not force and (len(commits) > 1 or allow_offset):  # No commit is made until all have been checked.
        for subjects, templates in commits:
            gallery.renew(subjects, templates, dry_run=True)
    with progress("Renewing", sum(len(commit.subjects) for commit in commits)) as advance:
        for subjects, templates in commits:
            gallery.renew(subjects, templates, force=force or allow_offset)
            advance(len(subjects))
    say(f"Renewed {counted(sum(len(set(commit.subjects)) for commit in commits), 'subject')}.")


def _cancel_if_unused(gallery: Gallery) -> None:
    with suppress(VeildexError):  # The server refuses if anybody has been renewed.
        gallery.cancel_renewal()


def _finish(gallery: Gallery, drop_pending: bool, yes: bool) -> None:
    info = gallery.info()
    left = info.pending_renewal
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
    say(f"Its threshold is {info.thresholds[-1]}, and was {info.thresholds[0]}.")
    say_if_calibration_is_due(gallery.info())
