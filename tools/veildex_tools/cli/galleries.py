"""The commands that make, describe, tune and drop a gallery."""

from collections.abc import Mapping
from typing import Any

import click

from veildex import Client, DamageError, FaceModel, GalleryInfo
from veildex_tools.cli.calibration import say_if_calibration_is_due, say_threshold_change
from veildex_tools.cli.connection import Connect, with_client, with_connect
from veildex_tools.cli.exits import THRESHOLD_ADVICE
from veildex_tools.cli.keys import Keys, with_keys
from veildex_tools.cli.options import force_option, gallery_argument, yes_option
from veildex_tools.cli.output import Printer, confirm, counted, say, with_printer
from veildex_tools.cli.settings import GallerySettings, Threshold, with_indexes, with_settings, with_threshold


@click.command()
@gallery_argument
@click.option("--dimension", type=int, help="The number of values in an embedding.")
@click.option(
    "--face-model", metavar="NAME|FOLDER", help="Or the model for photographs: sface, auraface or a folder."
)
@with_keys
@with_threshold
@with_settings
@with_indexes
@with_connect
def create(
    connect: Connect,
    name: str,
    dimension: int | None,
    face_model: str | None,
    keys: Keys,
    threshold: Threshold,
    settings: GallerySettings,
    indexes: Mapping[str, Any],
) -> None:
    """Make an empty gallery.

    With a file at hand, prefer `enrol --create`, which also notices embeddings that need centring.

    \b
    Examples:
      veildex create staff --dimension 512 --key staff.key --cosine-similarity 0.55 --data ./data
      veildex create irises --scheme external --model vendor-2 --bits 2048 --threshold 650 --data ./data
    """
    if face_model:
        if dimension is not None:
            raise click.UsageError("give either --dimension or --face-model")
        model = FaceModel.load(face_model)
        settings, dimension = settings.with_model(model.id), model.dimension
    format = settings.format(keys.single(), dimension)
    distance = threshold.distance(keys, format)
    with connect(create=True) as client:
        client.create_gallery(name, format, threshold=distance, **indexes)
    advice = f" It has no threshold yet. {THRESHOLD_ADVICE}" if distance is None else ""
    say(f"Created {name!r}.{advice}")


def _described(info: GalleryInfo, whole_formats: bool) -> dict[str, Any]:
    record = {name: getattr(info, name) for name in ("name", "subjects", "templates", "threshold", "fpir")}
    record |= {"calibration_due": bool(info.calibration_due), "kept_strangers": info.kept_strangers}
    record |= {name: getattr(info, name) for name in ("renewals_from_templates", "last_enrolment")}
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
        described = client.gallery(name).info()
        printer.record(_described(described, printer.as_json))
        return say_if_calibration_is_due(described)

    def listed(name: str) -> dict[str, Any]:
        try:
            return _described(client.gallery(name).info(), printer.as_json)
        except DamageError as error:
            return {"name": name, "damage": str(error)}

    columns = [
        "name",
        "subjects",
        "templates",
        "threshold",
        "scheme",
        "model",
        "renewing",
        "damage",
        "calibration_due",
    ]
    printer.rows(columns, map(listed, client.galleries()))


@click.command()
@gallery_argument
@with_threshold
@click.option("--tree/--no-tree", default=None, help="Build the tree, or drop it.")
@force_option
@with_keys
@with_client
def configure(
    client: Client, name: str, threshold: Threshold, tree: bool | None, force: bool, keys: Keys
) -> None:
    """Set a gallery's threshold, or switch its tree on or off.

    A threshold replaces any calibration, and one in the model's units needs --key. It is first tried on the
    gallery's own people, and refused if most strangers would match, or most mates would not.

    \b
    Example:
      veildex configure staff --cosine-similarity 0.6 --key staff.key --data ./data
    """
    if threshold == Threshold() and tree is None:
        raise click.UsageError("give a threshold, --tree or --no-tree")
    gallery = client.gallery(name)
    distance = threshold.distance(keys, gallery.formats[-1])
    if change := gallery.configure(threshold=distance, tree=tree, force=force):
        say_threshold_change(name, change.previous_threshold, change.threshold, change.mates)
        if change.sampled:
            say(f"{change.matching:,} of {counted(change.sampled, 'sampled subject')} match another subject.")
    if tree is not None:
        say("The tree is on; `veildex compact` builds it now." if tree else "The tree is off.")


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
