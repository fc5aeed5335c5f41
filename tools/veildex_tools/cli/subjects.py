"""The commands that look after subjects and their enrolments."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import click

from veildex import Client, Gallery, InvalidInputError, PermissionDeniedError, limits
from veildex.files import read_subjects
from veildex.moments import Expiry
from veildex.output import private_file
from veildex_tools.cli.connection import with_client
from veildex_tools.cli.exits import Exit
from veildex_tools.cli.options import (
    NEW_FILE,
    expires_option,
    gallery_argument,
    overwrite_option,
    pairs,
    yes_option,
)
from veildex_tools.cli.output import Printer, Record, confirm, counted, say, with_printer, write_json
from veildex_tools.cli.reading import encoding_option, subject_column_option

subject_argument = click.argument("id", metavar="SUBJECT")
enrolment_argument = click.argument("enrolment", type=click.IntRange(1))


def say_which_groups_are_empty(gallery: Gallery, groups: Sequence[str]) -> None:
    for group in groups:
        # A door's role may not list subjects, and a misspelling is for the command's own call to refuse.
        with suppress(PermissionDeniedError, InvalidInputError):
            if not gallery.subjects(groups=group, limit=1):
                say(f"Nobody in {gallery.name!r} is in the group {group!r}.")


def _say_standing(gallery: Gallery, id: str) -> None:
    """What a subject may have gained with a face."""
    found = gallery.subject(id)
    if found.groups:
        say(f"{id!r} is in the groups {', '.join(map(repr, found.groups))}.")
    if found.suspended:
        say(f"{id!r} is suspended.")


@click.command()
@gallery_argument
@click.argument("ids", metavar="[SUBJECT]...", nargs=-1)
@click.option("--file", type=click.Path(allow_dash=True), help="A file of subjects: one a line, or a table.")
@subject_column_option
@encoding_option
@click.option("--missing-ok", is_flag=True, help="Pass over subjects who are not enrolled.")
@yes_option
@with_client
def delete(
    client: Client,
    name: str,
    ids: Sequence[str],
    file: str | None,
    subject_column: str | None,
    encoding: str | None,
    missing_ok: bool,
    yes: bool,
) -> None:
    """Delete all the subjects, or none.

    They stop matching at once. They leave the disk when the command ends (--data), or at the server's
    erasure deadline or the next `purge` (--server).

    \b
    Examples:
      veildex delete staff 007 008 --data ./data
      veildex delete staff --file leavers.csv --yes --data ./data
    """
    if not ids and not file:
        raise click.UsageError("name the subjects, or give --file")
    listed = read_subjects(file, column=subject_column, encoding=encoding) if file else []
    gallery, subjects = client.gallery(name), dict.fromkeys([*ids, *listed])
    confirm(f"Delete {counted(len(subjects), 'subject')} from {name!r}?", yes)
    say(f"Deleted {counted(gallery.delete(*subjects, missing_ok=missing_ok), 'subject')}.")


@click.group()
def subject() -> None:
    """List, show and change subjects and their enrolments."""


@subject.command("list")
@gallery_argument
@click.option("--after", metavar="SUBJECT", default="", help="Start after this id, the last of a page.")
@click.option("--limit", type=click.IntRange(1), help="List at most this many.")
@click.option("--group", "groups", metavar="NAME", multiple=True, help="Only this group. May be repeated.")
@with_printer
@with_client
def list_subjects(
    client: Client, name: str, after: str, limit: int | None, groups: Sequence[str], printer: Printer
) -> None:
    """List subjects in the order of their ids' UTF-8 bytes.

    \b
    Example:
      veildex subject list staff --limit 100 --after 007 --data ./data
    """
    gallery = client.gallery(name)
    say_which_groups_are_empty(gallery, groups)

    def records(last: str) -> Iterator[Record]:
        while page := gallery.subjects(after=last, limit=limits.PAGE_SUBJECTS_MAX, groups=groups or None):
            yield from ({"subject": each} for each in page)
            last = page[-1]

    printer.rows(["subject"], islice(records(after), limit))


@subject.command()
@gallery_argument
@subject_argument
@with_printer
@with_client
def show(client: Client, name: str, id: str, printer: Printer) -> None:
    """Show a subject's enrolments, groups, attributes, suspension, expiry, aliases and marks.

    \b
    Example:
      veildex subject show staff 007 --data ./data
    """
    details = dict(vars(client.gallery(name).subject(id)))
    printer.record({"subject": details.pop("id"), **details})


@subject.command()
@gallery_argument
@subject_argument
@click.option("--out", type=NEW_FILE, help="Write to this private file, and not to standard output.")
@overwrite_option
@click.option("--json", "as_json", is_flag=True, help="Print it all on one line.")
@with_client
def export(client: Client, name: str, id: str, out: Path | None, overwrite: bool, as_json: bool) -> None:
    """Give all that is held on one person as JSON: details, enrolment times and audit history.

    It is meant for that person, so it names nobody else. If a member of a cluster is away, the history lacks
    its part, and the exit code is 3.

    \b
    Example:
      veildex subject export staff 007 --data ./data
    """
    gallery = client.gallery(name)
    found = gallery.export_subject(id)
    details = dict(vars(found.subject))
    record = {
        "gallery": gallery.name,
        "subject": details.pop("id"),
        "marked_as_different_from": len(details.pop("distinct_from")),
        **details,
        "enrolments": [{"enrolment": each, "enrolled_at": at} for each, at in found.enrolled_at.items()],
        "earlier_enrolments": found.earlier_enrolments,
        "history_removed_before": found.history_removed_before or None,
        "history": [event._asdict() for event in found.history],
    }
    if out:
        with private_file(out, text=True, overwrite=overwrite) as file:
            write_json(file, record)
        say(f"Wrote {out}.")
    elif as_json:
        Printer(as_json=True).record(record)
    else:
        write_json(sys.stdout, record)
    if found.members_away:
        say(f"The history lacks the calls that were served by {', '.join(found.members_away)}.")
        sys.exit(Exit.NO)


@subject.command()
@gallery_argument
@subject_argument
@click.option("--to", metavar="SUBJECT", required=True, help="The new id.")
@with_client
def rename(client: Client, name: str, id: str, to: str) -> None:
    """Change a subject's id. Everything else stays.

    \b
    Example:
      veildex subject rename staff 007 --to E-007 --data ./data
    """
    client.gallery(name).rename(id, to=to)
    say(f"Renamed {id!r} to {to!r}.")


@subject.command()
@gallery_argument
@subject_argument
@click.option("--group", "groups", metavar="NAME", multiple=True, help="Their groups become these.")
@click.option("--attribute", metavar="NAME=VALUE", multiple=True, help="Their attributes become these.")
@expires_option("When they stop matching and are erased, as 2027-04-03T17:30; or never.")
@click.option("--no-groups", is_flag=True, help="Take them out of every group.")
@click.option("--no-attributes", is_flag=True, help="Remove all their attributes.")
@with_client
def update(
    client: Client,
    name: str,
    id: str,
    groups: Sequence[str],
    attribute: tuple[str, ...],
    expires_at: Expiry | None,
    no_groups: bool,
    no_attributes: bool,
) -> None:
    """Replace all of a subject's groups, all of their attributes, or their expiry.

    \b
    Example:
      veildex subject update staff 007 --group london --group night --attribute desk=12 --data ./data
    """
    if (groups and no_groups) or (attribute and no_attributes):
        raise click.UsageError("--no-groups and --no-attributes cannot go with what they remove")
    if not (groups or attribute or expires_at or no_groups or no_attributes):
        raise click.UsageError("give --group, --attribute, --expires, --no-groups or --no-attributes")
    client.gallery(name).update(
        id,
        groups=groups if groups or no_groups else None,
        attributes=pairs("--attribute", attribute) if attribute or no_attributes else None,
        expires_at=expires_at,
    )
    say(f"Updated {id!r}.")


@subject.command()
@gallery_argument
@subject_argument
@with_client
def suspend(client: Client, name: str, id: str) -> None:
    """Stop a subject from matching, but keep their templates.

    \b
    Example:
      veildex subject suspend staff 007 --data ./data
    """
    client.gallery(name).suspend(id)
    say(f"Suspended {id!r}.")


@subject.command()
@gallery_argument
@subject_argument
@with_client
def resume(client: Client, name: str, id: str) -> None:
    """End a suspension.

    \b
    Example:
      veildex subject resume staff 007 --data ./data
    """
    client.gallery(name).resume(id)
    say(f"Resumed {id!r}.")


@subject.command()
@gallery_argument
@subject_argument
@click.option("--into", metavar="SUBJECT", required=True, help="Who stays.")
@yes_option
@with_client
def merge(client: Client, name: str, id: str, into: str, yes: bool) -> None:
    """Give all of a subject's templates to another.

    Their groups and any suspension go with them, as do the attributes that the other lacks. Their id
    stays as an alias: what is enrolled under it later goes to the other.

    \b
    Example:
      veildex subject merge staff 007-again --into 007 --data ./data
    """
    gallery = client.gallery(name)
    confirm(f"Give the templates of {id!r} to {into!r}, and make {id!r} their alias?", yes)
    gallery.merge(id, into=into)
    say(f"Merged {id!r} into {into!r}.")
    _say_standing(gallery, into)


@subject.command()
@gallery_argument
@enrolment_argument
@click.option("--to", metavar="SUBJECT", required=True, help="Who gets it. They may be new.")
@with_client
def move_enrolment(client: Client, name: str, enrolment: int, to: str) -> None:
    """Give one template to another subject.

    Its subject's groups and any suspension go with it.

    \b
    Example:
      veildex subject move-enrolment staff 42 --to 008 --data ./data
    """
    gallery = client.gallery(name)
    gallery.move_enrolment(enrolment, to=to)
    say(f"Moved enrolment {enrolment} to {to!r}.")
    _say_standing(gallery, to)


@subject.command()
@gallery_argument
@enrolment_argument
@yes_option
@with_client
def delete_enrolment(client: Client, name: str, enrolment: int, yes: bool) -> None:
    """Delete one template, and its subject if it was their last.

    \b
    Example:
      veildex subject delete-enrolment staff 42 --data ./data
    """
    gallery = client.gallery(name)
    confirm(f"Delete enrolment {enrolment} from {name!r}?", yes)
    gallery.delete_enrolment(enrolment)
    say(f"Deleted enrolment {enrolment}.")
