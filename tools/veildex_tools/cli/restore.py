"""The command that makes a data folder from a backup, and says what that undoes."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import click

import veildex
from veildex_tools.cli.options import EXISTING_FILE
from veildex_tools.cli.output import Printer, Record, counted, say, with_printer

_OUTCOMES = {
    "deleted": "deleted again",
    "suspended": "suspended again",
    "resumed": "resumed again",
    "changed": "as in the backup; changed since",
}


def _describe(gallery: veildex.RestoredGallery) -> Iterator[str]:
    name = repr(gallery.name)
    if gallery.dropped:
        yield f"{name} was dropped later, and is dropped again."
        return
    yield f"{name} has {counted(gallery.subjects, 'subject')}, and the threshold {gallery.threshold}."
    if gallery.deleted or gallery.suspended or gallery.resumed:
        yield (
            f"Repeated in {name}: {len(gallery.deleted):,} deleted, {len(gallery.suspended):,} suspended, "
            f"{len(gallery.resumed):,} resumed."
        )
    if gallery.changed:
        subjects = counted(len(gallery.changed), "subject")
        yield f"Undone in {name}: later changes to the groups, expiry, templates or ids of {subjects}."
    if gallery.renewed:
        yield f"Undone in {name}: a renewal. It is back under its old key; renew it again."
    if gallery.later_threshold not in (None, gallery.threshold):
        yield f"Undone in {name}: a later threshold of {gallery.later_threshold}."


def _records(restoration: veildex.Restoration) -> Iterator[Record]:
    for gallery in restoration.galleries:
        for field, outcome in _OUTCOMES.items():
            for subject in getattr(gallery, field):
                yield {"gallery": gallery.name, "subject": subject, "outcome": outcome}


@click.command()
@click.argument("file", type=EXISTING_FILE)
@click.option(
    "--data",
    type=click.Path(file_okay=False, path_type=Path),
    envvar="VEILDEX_DATA",
    required=True,
    help="The data folder to make.",
)
@click.option(
    "--audit-folder",
    "audit_folders",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    multiple=True,
    help="Holds the audit log since the backup, as the old data folder does. May be repeated.",
)
@with_printer
def restore(file: Path, data: Path, audit_folders: Sequence[Path], printer: Printer) -> None:
    """Make a new data folder from a backup, whole or not at all.

    A backup undoes all that happened after it. With --audit-folder the later deletions, suspensions and
    revocations are repeated, and the subjects concerned are listed.

    \b
    Example:
      veildex restore monday.backup --data ./restored --audit-folder ./data
    """
    restoration = veildex.restore(file, data, audit_folder=audit_folders)
    made = f"{restoration.made_at:%F %T} UTC" if restoration.made_at else "a time that it does not record"
    say(f"Restored {file}, which was made at {made}, to {data}.")
    for gallery in restoration.galleries:
        for sentence in _describe(gallery):
            say(sentence)
    for name in restoration.missing:
        say(f"The backup lacks the gallery {name!r}, which was damaged.")
    if restoration.later_writes is None:
        say(
            "This undoes all that happened since: later enrolments are lost, and people who were deleted "
            "or suspended match again, as revoked tokens work if an older tokens.json is copied in. To "
            "repeat the deletions, suspensions and revocations, restore again with --audit-folder."
        )
        return
    say(f"The audit log has {counted(restoration.later_writes, 'later write')}. Later enrolments are lost.")
    if restoration.revoked_tokens:
        say(f"Secrets of these tokens stay revoked: {', '.join(map(repr, restoration.revoked_tokens))}.")
    if records := list(_records(restoration)):
        printer.rows(["gallery", "subject", "outcome"], records)
