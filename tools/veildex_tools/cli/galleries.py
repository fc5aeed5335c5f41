"""The commands that make, describe, tune and drop a gallery."""

from collections.abc import Mapping, Sequence
from typing import Any

import click

from veildex import Client, DamageError, GalleryInfo
from veildex.files import Layout, read_batches
from veildex_tools.cli.connection import Connect, with_client, with_connect
from veildex_tools.cli.exits import THRESHOLD_ADVICE
from veildex_tools.cli.keys import Keys, joined, with_keys
from veildex_tools.cli.options import gallery_argument, yes_option
from veildex_tools.cli.output import Printer, confirm, counted, say, with_printer
from veildex_tools.cli.reading import files_argument, tracked, with_layout
from veildex_tools.cli.settings import Settings, Threshold, with_indexes, with_settings, with_threshold


@click.command()
@gallery_argument
@click.option("--dimension", type=int, help="The number of values in an embedding.")
@with_keys
@with_threshold
@with_settings
@with_indexes
@with_connect
def create(
    connect: Connect,
    name: str,
    dimension: int | None,
    keys: Keys,
    threshold: Threshold,
    settings: Settings,
    indexes: Mapping[str, Any],
) -> None:
    """Make an empty gallery.

    With a file at hand, prefer `enrol --create`, which also notices embeddings that need centring.

    \b
    Examples:
      veildex create staff --dimension 512 --key staff.key --cosine-similarity 0.55 --data ./data
      veildex create irises --scheme external --model vendor-2 --bits 2048 --threshold 650 --data ./data
    """
    format = settings.format(keys.single(), dimension)
    distance = threshold.distance(keys, format)
    with connect(create=True) as client:
        client.create_gallery(name, format, threshold=distance, **indexes)
    advice = f" It has no threshold yet. {THRESHOLD_ADVICE}" if distance is None else ""
    say(f"Created {name!r}.{advice}")


def _described(info: GalleryInfo, whole_formats: bool) -> dict[str, Any]:
    record = {name: getattr(info, name) for name in ("name", "subjects", "templates", "threshold", "fpir")}
    if info.formats:
        format = info.formats[-1]
        shown = ("scheme", "model", "dimension", "bits", "symbol_bits", "per_subject", "key_id")
        record |= {name: getattr(format, name) for name in shown}
        record |= {"centered": bool(format.center), "format_id": format.id}
    record |= {"renewing": len(info.formats) > 1} | {
        name: getattr(info, name)
        for name in ("pending_renewal", "pattern_bits", "tree", "disk_bytes", "damage")
    }
    if whole_formats:
        record["formats"] = [
            {"format": format.to_dict(), "format_id": format.id, "threshold": threshold}
            for format, threshold in zip(info.formats, info.thresholds, strict=True)
        ]
    return record


@click.command()
@click.argument("name", metavar="[GALLERY]", required=False)
@with_printer
@with_client
def info(client: Client, name: str | None, printer: Printer) -> None:
    """Describe a gallery, or list them all.

    \b
    Example:
      veildex info staff --server 127.0.0.1:7443 --token-file data/admin.token
    """
    if name is not None:
        return printer.record(_described(client.gallery(name).info(), printer.as_json))

    def listed(name: str) -> dict[str, Any]:
        try:
            return _described(client.gallery(name).info(), printer.as_json)
        except DamageError as error:
            return {"name": name, "damage": str(error)}

    columns = ["name", "subjects", "templates", "threshold", "scheme", "model", "renewing", "damage"]
    printer.rows(columns, map(listed, client.galleries()))


@click.command()
@gallery_argument
@with_threshold
@click.option("--tree/--no-tree", default=None, help="Build the tree, or drop it.")
@with_keys
@with_client
def configure(client: Client, name: str, threshold: Threshold, tree: bool | None, keys: Keys) -> None:
    """Set a gallery's threshold, or switch its tree on or off.

    A threshold replaces any calibration. A cosine needs --key.

    \b
    Example:
      veildex configure staff --cosine-similarity 0.6 --key staff.key --data ./data
    """
    if threshold == Threshold() and tree is None:
        raise click.UsageError("give a threshold, --tree or --no-tree")
    gallery = client.gallery(name)
    distance = threshold.distance(keys, gallery.formats[-1])
    gallery.configure(threshold=distance, tree=tree)
    if distance is not None:
        say(f"The threshold of {name!r} is {distance}.")
    if tree is not None:
        say("The tree is on; `veildex compact` builds it now." if tree else "The tree is off.")


@click.command()
@gallery_argument
@files_argument(required=False)
@click.option("--fpir", type=float, required=True, help="The share of strangers that may match, as 0.01.")
@with_keys
@with_layout(templates=True)
@with_printer
@with_client
def calibrate(
    client: Client, name: str, files: Sequence[str], fpir: float, keys: Keys, layout: Layout, printer: Printer
) -> None:
    """Set the loosest threshold that keeps a false-positive rate.

    The files hold people who are not enrolled, and are not stored. Where they have labels, each person's
    first row is used. Without files the gallery's own subjects are compared with each other, and suspected
    duplicates are listed. The threshold then tightens as the gallery grows.

    \b
    Example:
      veildex calibrate staff strangers.npy --fpir 0.01 --key staff.key --data ./data
    """
    gallery, strangers = client.gallery(name), None
    if files:
        formats, parts, people = gallery.formats[-1:], [], list[object]()
        for batch in tracked("Reading", read_batches(files, layout)):
            parts.append(keys.templates(batch, formats))
            people += [subject or object() for subject in batch.subjects or [""] * len(batch)]
        # Two rows of one person are not two independent trials.
        firsts = {person: row for row, person in reversed(list(enumerate(people)))}
        strangers = joined(parts)[0][sorted(firsts.values())]
    found = gallery.calibrate(strangers, fpir=fpir)
    duplicates = [each._asdict() for each in found.duplicates]
    if printer.as_json or printer.as_csv:
        return printer.record(vars(found) | {"duplicates": duplicates})
    printer.record(vars(found) | {"duplicates": len(duplicates)})
    if duplicates:
        print()
        printer.rows(list(duplicates[0]), duplicates)


@click.command()
@gallery_argument
@yes_option
@with_client
def drop(client: Client, name: str, yes: bool) -> None:
    """Delete a gallery with all its subjects.

    \b
    Example:
      veildex drop visitors --data ./data
    """
    try:
        held = f"its {counted(client.gallery(name).info().subjects, 'subject')}"
    except DamageError:
        held = "all that it holds"
    confirm(f"Delete {name!r} and {held}?", yes)
    client.drop_gallery(name)
    say(f"Dropped {name!r}.")
