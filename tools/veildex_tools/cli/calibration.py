"""The command that calibrates a threshold, and the words in which every command reports a new one."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import click

from veildex import Calibration, CalibrationError, Client, GalleryInfo, Mates, Rows, TemplateFormat, Templates
from veildex.files import Batch
from veildex_tools.cli.connection import with_client
from veildex_tools.cli.inputs import Inputs, with_inputs
from veildex_tools.cli.keys import Keys, joined, with_keys
from veildex_tools.cli.options import force_option, gallery_argument
from veildex_tools.cli.output import Printer, say, with_printer
from veildex_tools.cli.reading import files_argument, tracked


def say_threshold_change(
    name: str, previous: int | None, threshold: int, mates: Mates, verb: str = "is"
) -> None:
    say(
        f"The threshold of {name!r} {verb} {threshold}"
        + ("." if previous is None else f", and was {previous}.")
    )
    if mates.tried:
        before = (
            "" if mates.missed_before is None else f", against {mates.missed_before / mates.tried:.1%} before"
        )
        say(
            f"It rejects {mates.missed:,} of {mates.tried:,} mates: {mates.missed / mates.tried:.1%}{before}."
        )


def say_if_calibration_is_due(info: GalleryInfo) -> None:
    if info.calibration_due:
        say(f"Calibration of {info.name!r} is due: {info.calibration_due}. Run `veildex calibrate`.")


class _Strangers(NamedTuple):
    templates: Templates
    sources: list[tuple[Batch, int]]  # of each template: its batch without the values, and its row there


def _read_strangers(files: Sequence[str], inputs: Inputs, keys: Keys, format: TemplateFormat) -> _Strangers:
    """Each person's first row, since two rows of one person are not two independent trials."""
    parts, sources, seen = [], [], set[str]()
    layout = replace(inputs.layout, labels_required=inputs.pool)
    _, batches = replace(inputs, layout=layout, for_calibration=True).read(files, lambda: [format], keys)
    for batch in tracked("Reading", batches):
        firsts = []
        for row, subject in enumerate(batch.subjects or [""] * len(batch)):
            if not subject or subject not in seen:
                seen.add(subject)
                firsts.append(row)
        parts.append([keys.templates(batch, [format])[0][firsts]])
        bare = replace(batch, values=batch.values[:0].copy())
        sources += [(bare, row) for row in firsts]
    return _Strangers(joined(parts)[0], sources)


def _read_mates(files: Sequence[str], inputs: Inputs, keys: Keys, format: TemplateFormat) -> Rows:
    parts, subjects = [], list[str]()
    layout = replace(inputs.layout, labels=None, labels_required=True)
    _, batches = replace(inputs, layout=layout, for_calibration=True).read(files, lambda: [format], keys)
    for batch in tracked("Reading", batches):
        parts.append(keys.templates(batch, [format]))
        subjects += batch.subjects or ()
    return Rows(subjects, joined(parts)[0])


def _look_alikes(found: Calibration, strangers: _Strangers | None) -> list[dict[str, Any]]:
    if not strangers:
        return []
    records = []
    for row, subject, distance in found.look_alikes:
        batch, row_in_batch = strangers.sources[row]
        label = batch.subjects[row_in_batch] if batch.subjects else None
        records.append(
            {"stranger": label, "source": batch.where(row_in_batch), "subject": subject, "distance": distance}
        )
    return records


def _print(found: Calibration, strangers: _Strangers | None, printer: Printer) -> None:
    lists = {
        "duplicates": [each._asdict() for each in found.duplicates],
        "look_alikes": _look_alikes(found, strangers),
    }
    mates = found.mates
    record = vars(found) | {
        "mates": mates.tried,
        "mates_missed_before": mates.missed_before,
        "mates_missed": mates.missed,
    }
    if printer.as_json or printer.as_csv:
        return printer.record(record | lists)
    printer.record(record | {name: len(records) for name, records in lists.items()})
    for records in filter(None, lists.values()):
        print()
        printer.rows(list(records[0]), records)


@click.command()
@gallery_argument
@files_argument(required=False)
@click.option("--fpir", type=float, required=True, help="The share of strangers that may match, as 0.01.")
@click.option("--keep-strangers", is_flag=True, help="Store their templates, to measure again as it grows.")
@click.option(
    "--mates",
    "mate_files",
    type=click.Path(),
    multiple=True,
    help="New captures of enrolled subjects, to count how many are rejected. May be repeated.",
)
@click.option("--dry-run", is_flag=True, help="Only measure.")
@force_option
@with_keys
@with_inputs(templates=True, pool="Pool each person's rows, for a door that pools as many frames.")
@with_printer
@with_client
def calibrate(
    client: Client,
    name: str,
    files: Sequence[str],
    fpir: float,
    keep_strangers: bool,
    mate_files: Sequence[str],
    dry_run: bool,
    force: bool,
    keys: Keys,
    inputs: Inputs,
    printer: Printer,
) -> None:
    """Set the loosest threshold that keeps a false-positive rate.

    The files hold people who are not enrolled. Where they have labels, each person's first row is used.
    Without files the gallery's own subjects are compared with each other, and suspected duplicates are
    listed. A threshold that a few look-alikes or duplicates would decide is refused.

    \b
    Example:
      veildex calibrate staff strangers.npy --fpir 0.01 --key staff.key --data ./data
    """
    gallery = client.gallery(name)
    format = gallery.formats[-1]
    strangers = _read_strangers(files, inputs, keys, format) if files else None
    templates = strangers.templates if strangers else None
    mates = _read_mates(mate_files, inputs, keys, format) if mate_files else None
    try:
        found = gallery.calibrate(
            templates, fpir=fpir, mates=mates, keep_strangers=keep_strangers, dry_run=dry_run, force=force
        )
    except CalibrationError as error:
        if not strangers:
            raise
        raise _in_the_files_terms(error, strangers) from None
    _print(found, strangers, printer)
    say_threshold_change(
        name, found.previous_threshold, found.threshold, found.mates, "would be" if dry_run else "is"
    )


def _in_the_files_terms(error: CalibrationError, strangers: _Strangers) -> CalibrationError:
    """The server numbers the strangers from 0, and knows neither their files nor their labels."""

    def source(match: re.Match[str]) -> str:
        batch, row = strangers.sources[int(match[1])]
        return batch.where(row) + (f" ({batch.subjects[row]!r})" if batch.subjects else "")

    return CalibrationError(re.sub(r"(?<=[:;] )row (\d+)(?= is \d+ from )", source, str(error)))
