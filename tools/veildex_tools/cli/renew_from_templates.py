"""`renew --from-templates`: turn the command's options into a call, and tell and ask the operator."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import click

from veildex import Gallery, renewal
from veildex_tools.cli.keys import Keys
from veildex_tools.cli.output import confirm, counted, progress, say
from veildex_tools.cli.settings import GallerySettings, Threshold


def renew_from_templates(
    gallery: Gallery,
    keys: Keys,
    new_key_file: Path | None,
    settings: GallerySettings,
    threshold: Threshold,
    *,
    force: bool,
    yes: bool,
) -> None:
    info = gallery.info()
    old_format = info.formats[0]
    renewal.require_invertible(old_format)
    replace(settings, bits=None).require(
        old_format, "only --bits can change with --from-templates; the gallery"
    )
    if not keys.keys or not new_key_file:
        raise click.UsageError(
            "--from-templates takes the gallery's key as --key FILE, and the key to move to as --new-key "
            "FILE; `veildex key new FILE` makes one"
        )
    # If none is the gallery's, the first is refused by name.
    old_key = next((key for key in keys.keys if key.id == old_format.key_id), keys.keys[0])
    new_keys = Keys([new_key_file])
    [new_key] = new_keys.keys
    _, new = renewal.protectors(info, old_key, new_key, settings.bits)
    distance = threshold.distance(new_keys, new.format)

    with ExitStack() as stack:
        advance: Callable[[int], object]

        def ask(forecast: renewal.RenewalForecast) -> None:
            nonlocal advance
            _ask(gallery.name, forecast, yes)
            advance = stack.enter_context(progress("Renewing", forecast.subjects, "subjects"))

        renewed = renewal.renew_from_templates(
            gallery,
            old_key,
            new_key,
            bits=settings.bits,
            threshold=distance,
            force=force,
            confirm=ask,
            progress=lambda subjects: advance(subjects),
        )
    say(f"Renewed {counted(renewed, 'subject')}, and finished the renewal of {gallery.name!r}.")
    say(f"Its threshold is {gallery.info().threshold}, and was {info.thresholds[0]}.")


def _ask(name: str, forecast: renewal.RenewalForecast, yes: bool) -> None:
    say(f"Gallery {name!r} has had {counted(forecast.earlier_renewals, 'renewal')} from templates before.")
    say("The losses of renewals from templates add up, and only a renewal from embeddings undoes them.")
    say(forecast.loss)
    confirm(f"Renew {counted(forecast.subjects, 'subject')} from their templates?", yes)
