"""The commands that look after a data folder, and take data out of it."""

import sys
from pathlib import Path

import click

import veildex
from veildex_tools.cli.connection import with_client
from veildex_tools.cli.exits import Exit
from veildex_tools.cli.options import NEW_FILE, gallery_argument, overwrite_option
from veildex_tools.cli.output import Printer, counted, say, with_printer


@click.command()
@with_client
def purge(client: veildex.Client) -> None:
    """Erase from the disk, now, all that was deleted or replaced.

    \b
    Example:
      veildex purge --server 127.0.0.1:7443
    """
    client.purge()
    say("Nothing that was deleted remains in the data folder.")


@click.command()
@with_client
def compact(client: veildex.Client) -> None:
    """Merge blocks, build trees and recalibrate now, not in the background.

    \b
    Example:
      veildex compact --data ./data
    """
    client.compact()
    say("Compacted.")


@click.command()
@with_printer
@with_client
def check(client: veildex.Client, printer: Printer) -> None:
    """Verify every checksum and invariant, and name what is damaged.

    \b
    Example:
      veildex check --data ./data
    """
    if problems := client.check():
        printer.rows(["problem"], ({"problem": each} for each in problems))
        say(f"Found {counted(len(problems), 'problem')}.")
        sys.exit(Exit.FAILED)
    say("No damage found.")


@click.command()
@click.argument("file", type=NEW_FILE)
@overwrite_option
@click.option("--skip-damaged", is_flag=True, help="Leave out damaged galleries, and note which in the file.")
@with_client
def backup(client: veildex.Client, file: Path, overwrite: bool, skip_damaged: bool) -> None:
    """Write every gallery, as it is at one moment, to FILE.

    \b
    Example:
      veildex backup monday.backup --server 127.0.0.1:7443
    """
    try:
        missing = client.backup(file, overwrite=overwrite, skip_damaged=skip_damaged)
    except veildex.DamageError as error:
        raise veildex.DamageError(f"{error}. --skip-damaged backs up the other galleries") from None
    say(f"Wrote {file}.")
    for name in missing:
        say(f"It lacks the gallery {name!r}, which is damaged.")


@click.command()
@gallery_argument
@click.argument("file", type=NEW_FILE)
@overwrite_option
@with_client
def export(client: veildex.Client, name: str, file: Path, overwrite: bool) -> None:
    """Write a gallery to a file that `enrol` reads.

    The file has templates, subjects, groups, attributes, suspensions and expiries, but no
    aliases, marks or threshold.

    \b
    Example:
      veildex export staff staff.jsonl --data ./data
    """
    say(f"Wrote {counted(client.gallery(name).export(file, overwrite=overwrite), 'template')} to {file}.")
