"""The command that makes a gallery equal a roster."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import click

from veildex import Client, Gallery, Listed, RosterChanges, Rows
from veildex.errors import InputFileError
from veildex.files import Batch, Layout, read_batches
from veildex.files.photographs import list_photographs
from veildex.moments import NEVER
from veildex.results import ROSTER_KINDS
from veildex_tools.cli import pooling
from veildex_tools.cli.connection import with_client
from veildex_tools.cli.inputs import Inputs, with_inputs
from veildex_tools.cli.keys import Keys, with_keys
from veildex_tools.cli.options import force_option, gallery_argument, yes_option
from veildex_tools.cli.output import Printer, Record, confirm, counted, say, with_printer
from veildex_tools.cli.reading import files_argument, tracked


@click.command()
@gallery_argument
@files_argument()
@with_keys
@click.option("--dry-run", is_flag=True, help="Only print the difference.")
@click.option(
    "--max-removed",
    type=click.IntRange(0, 1 << 60),
    metavar="N",
    help="Refuse to remove more subjects.  [default: a tenth, or ten if that is more]",
)
@force_option
@yes_option
@with_inputs(labelled=True, templates=True, details=True, pool="Make one template of each subject's rows.")
@with_printer
@with_client
def sync(
    client: Client,
    name: str,
    files: Sequence[str],
    keys: Keys,
    dry_run: bool,
    max_removed: int | None,
    force: bool,
    yes: bool,
    inputs: Inputs,
    printer: Printer,
) -> None:
    """Make a gallery equal the roster in the files, in one commit, and print the difference.

    Whoever is in none of the files, or has expired, is deleted. A subject gets just the templates that their
    rows give, and keeps their own if those give none. Groups, attributes and expiry change only if an option
    names their column. Suspensions stay. It asks before it deletes or replaces a template.

    \b
    Example:
      veildex sync staff roster.csv joiners/ --key staff.key --group-column site --data ./data
    """
    if inputs.unusable.skip:
        raise click.UsageError("a sync would delete whoever --skip-unusable left out; mend those files")
    gallery = client.gallery(name)
    batches = tracked("Reading", _batches(gallery, files, keys, inputs))
    roster = [_rows(gallery, batch, keys) for batch in batches]
    if dry_run or not yes:
        changes = gallery.sync_batches(roster, max_removed=max_removed, force=force, dry_run=True)
        _print(changes, printer)
        removed = changes.counts["removed"]
        if dry_run:
            say(f"It would make these changes: {_summary(changes)}.")
            if removed > changes.max_removed:
                say(f"That removes more than {changes.max_removed:,}, and so needs --max-removed {removed}.")
            return
        if removed <= changes.max_removed:  # Otherwise the server refuses, and says why.
            if removed or changes.counts["replaced"]:
                confirm(f"Make these changes to {name!r}: {_summary(changes)}?", yes)
            max_removed = removed  # Nobody goes who was enrolled while the question waited.
    changes = gallery.sync_batches(roster, max_removed=max_removed, force=force)
    if yes:
        _print(changes, printer)
    say(f"Synced {name!r}: {_summary(changes)}." if changes else f"Nothing to change in {name!r}.")


def _batches(gallery: Gallery, files: Sequence[str], keys: Keys, inputs: Inputs) -> Iterator[Batch]:
    """Unlike other commands it takes tables and photographs together, since a roster lists who is in them."""
    listings = {file: list_photographs([file]) for file in files}
    has_option = bool(inputs.faces or inputs.face_model)
    photographs = [f for f, each in listings.items() if each.photographs and (has_option or not each.others)]
    tables = [file for file in files if file not in photographs]
    layout, formats = inputs.layout, gallery.formats[-1:]
    if tables:
        of_tables = replace(layout, roster=True, subjects_from=None if photographs else layout.subjects_from)
        batches = _with_named_details(read_batches(tables, of_tables), layout)
        yield from _pooled(batches, keys, gallery, inputs) if inputs.pool else batches
    if photographs:
        bare = Layout(labels_required=True, skip_export_checks=layout.skip_export_checks)
        own = replace(bare, subjects_from=layout.subjects_from) if tables else layout
        yield from replace(inputs, layout=own).read(photographs, lambda: formats, keys)[1]


def _with_named_details(batches: Iterator[Batch], layout: Layout) -> Iterator[Batch]:
    """One file may lack the columns that the options name, but not all."""
    has_details = False
    for batch in batches:
        has_details |= any(each is not None for each in (batch.groups, batch.attributes, batch.expires_at))
        yield batch
    named = [*layout.group_columns, *layout.attribute_columns, *filter(None, [layout.expires_column])]
    if named and not has_details:
        raise InputFileError(f"no file has a column {named[0]!r}")


def _pooled(batches: Iterator[Batch], keys: Keys, gallery: Gallery, inputs: Inputs) -> Iterator[Batch]:
    every = list(batches)
    frames, listed = [b for b in every if b.values.shape[1]], [b for b in every if not b.values.shape[1]]
    pools = pooling.pooled(frames, keys.protector(gallery.formats[-1:]), inputs.unusable) if frames else ()
    return chain(pools, listed)


def _rows(gallery: Gallery, batch: Batch, keys: Keys) -> Rows | Listed:
    subjects = batch.subjects or []
    expiries = [moment or NEVER for moment in batch.expires_at] if batch.expires_at else None
    if not batch.values.shape[1]:
        return Listed(subjects, batch.groups, batch.attributes, expiries)
    [templates] = keys.templates(batch, gallery.formats[-1:])
    return Rows(subjects, templates, batch.groups, batch.attributes, batch.suspended, expires_at=expiries)


def _summary(changes: RosterChanges) -> str:
    return ", ".join(f"{changes.counts[kind]:,} {kind}" for kind in ROSTER_KINDS if kind != "missing")


def _print(changes: RosterChanges, printer: Printer) -> None:
    former_ids = {joiner: leaver for leaver, joiner in changes.likely_renames}
    records: list[Record] = [
        {"change": kind, "subject": subject, "likely_rename_of": former_ids.get(subject)}
        for kind in ROSTER_KINDS
        for subject in getattr(changes, kind)
    ]
    if records:
        printer.rows(["change", "subject", "likely_rename_of"], records)
    if unlisted := sum(changes.counts.values()) - len(records):
        say(f"The list leaves out {unlisted:,} more.")
    if former_ids:
        say(
            f"{counted(len(former_ids), 'joiner')} with a leaver's face. To keep a person's history, run "
            "`veildex subject rename` before the sync. Where the leaver was suspended, so is the joiner."
        )
    if missing := changes.counts["missing"]:
        say(f"Missing: {counted(missing, 'subject')} on the roster, with no face there or in the gallery.")
