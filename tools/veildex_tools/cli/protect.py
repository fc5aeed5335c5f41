"""The command that makes templates for a program which has no protector of its own."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path

import click

from veildex import TemplateFormat
from veildex.errors import InputFileError
from veildex.files import Batch
from veildex.output import private_file
from veildex_tools.cli.connection import Connect, with_connect
from veildex_tools.cli.inputs import Inputs, with_inputs
from veildex_tools.cli.keys import Keys, with_keys_and_secret
from veildex_tools.cli.options import NEW_FILE, overwrite_option
from veildex_tools.cli.reading import files_argument, tracked
from veildex_tools.cli.settings import GallerySettings, with_settings


@click.command()
@files_argument()
@with_keys_and_secret
@click.option("--gallery", metavar="NAME", help="Use this gallery's format, with its centre if it has one.")
@click.option("--hints", is_flag=True, help="Add hints, for probes of an approximate search.")
@click.option("--out", type=NEW_FILE, help="Write here, not to standard output.")
@overwrite_option
@with_settings
@with_inputs(details=True, pool="Make one template of each subject's rows, or of all if they have none.")
@with_connect
def protect(
    connect: Connect,
    files: Sequence[str],
    keys: Keys,
    gallery: str | None,
    hints: bool,
    out: Path | None,
    overwrite: bool,
    settings: GallerySettings,
    inputs: Inputs,
) -> None:
    """Turn photographs or embeddings into protected templates, as JSON Lines.

    `enrol` and `identify` read the result with no key. Without --gallery it needs no server, and the
    options alone decide the format. From a pipe, each template is printed as its line arrives.

    \b
    Examples:
      veildex protect faces.csv --key staff.key --out faces.jsonl
      veildex protect - --key staff.key --gallery staff --server 127.0.0.1:7443 < probe.json
    """

    @cache
    def formats() -> Sequence[TemplateFormat]:
        if not gallery:
            return []
        with connect() as client:
            return client.gallery(gallery).formats

    first, batches = inputs.read(files, formats, keys, live=True)
    settings = settings.with_model(first.model)
    if first.format:
        raise InputFileError(f"{first.where(0)}: expected embeddings, received protected templates")
    if gallery:
        format = keys.protector(formats()).format
        settings.require(format, f"gallery {gallery!r}")
    else:
        format = settings.format(keys.single(), first.values.shape[1])

    def protected() -> Iterator[Batch]:
        for batch in tracked("Protecting", batches):
            [templates] = keys.templates(batch, [format], hinted=hints)
            yield replace(batch, values=templates.bits, hints=templates.hints)

    from veildex.files.template_lines import write_templates

    with private_file(out, text=True, overwrite=overwrite) if out else nullcontext(sys.stdout) as stream:
        write_templates(stream, format, protected())  # type: ignore[arg-type]
