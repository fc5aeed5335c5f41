"""The command that shows the whole product at work, on a real server that it then removes."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import click
import numpy as np
from numpy.typing import NDArray

import veildex
from veildex.names import normal
from veildex.protection.arithmetic import Vectors
from veildex.protection.embeddings import unit_rows
from veildex_tools.cli import centering
from veildex_tools.cli.inputs import Inputs, with_inputs
from veildex_tools.cli.local_server import local_server
from veildex_tools.cli.output import Printer, Record, say, with_printer
from veildex_tools.cli.reading import files_argument, located

_FPIR = 0.01
_PROBES_MAX = 4000  # of mates, and of strangers
_TIMED_PROBES = 300
_SYNTHETIC_DIMENSION = 512


class _Trial(NamedTuple):
    subjects: list[str]
    enrolled: NDArray[Any]
    mate_subjects: list[str]
    mates: NDArray[Any]
    strangers: NDArray[Any]  # one embedding a person
    center: Vectors | None = None


def _synthetic(count: int) -> _Trial:
    """Independent identities, whose second captures have a cosine of 0.66 +- 0.1 with their first."""
    random, probes = np.random.default_rng(0), min(count, _PROBES_MAX // 2)
    enrolled, noise, strangers = (
        random.standard_normal((rows, _SYNTHETIC_DIMENSION), np.float32)
        for rows in (count, probes, _PROBES_MAX)
    )
    cosines = random.normal(0.66, 0.1, (probes, 1)).clip(0, 1)
    subjects = [f"s{number}" for number in range(count)]
    mates = cosines * enrolled[:probes] + np.sqrt(1 - cosines**2) * noise
    return _Trial(subjects, enrolled, subjects[:probes], mates, strangers)


def _from_files(files: Sequence[str], inputs: Inputs) -> _Trial:
    """Enrol each subject's first row and probe with the others. Those with the fewest are the strangers."""
    center, batches = centering.find(inputs.read(files)[1])
    parts, labels, rows = [], list[str](), dict[str, list[int]]()
    for batch in batches:
        with located(batch):
            parts.append(unit_rows(batch.values, None, 0))
        labels += batch.subjects or ()
    for row, subject in enumerate(labels):
        rows.setdefault(subject, []).append(row)
    embeddings, people = np.concatenate(parts), sorted(rows.values(), key=len)
    singles = sum(len(own) == 1 for own in people)
    if len(people) < 3 or singles == len(people):
        raise veildex.InputFileError(
            f"the demo needs 3 subjects or more, and one with 2 embeddings or more; received {len(labels):,} "
            f"embeddings of {len(people):,}. `veildex enrol --create` takes any number"
        )
    held_out = max(2, len(people) // 4, min(singles, len(people) * 3 // 4))
    random, firsts = np.random.default_rng(0), [own[0] for own in people]
    mates = random.permutation([row for own in people[held_out:] for row in own[1:]])[:_PROBES_MAX]
    return _Trial(
        [labels[row] for row in firsts[held_out:]],
        embeddings[firsts[held_out:]],
        [labels[row] for row in mates],
        embeddings[mates],
        embeddings[random.permutation(firsts[:held_out])[:_PROBES_MAX]],
        center,
    )


def _set_threshold(gallery: veildex.Gallery, strangers: veildex.Templates) -> None:
    try:
        threshold = gallery.calibrate(strangers, fpir=_FPIR).threshold
        say(f"Calibrated on {len(strangers):,} strangers to an FPIR of {_FPIR:.0%}: threshold {threshold}.")
    except veildex.CalibrationError:
        nearest = min(each.candidates[0].distance or 0 for each in gallery.search_many(strangers, k=1))
        gallery.configure(threshold=(threshold := max(nearest - 1, 0)))
        say(f"{len(strangers):,} strangers are too few to calibrate; {threshold} just keeps them out.")


def _measure(
    gallery: veildex.Gallery,
    subjects: Sequence[str],
    mates: veildex.Templates,
    strangers: veildex.Templates,
    recall: float | None,
) -> Record:
    found, intruders = (gallery.identify_many(probes, recall=recall) for probes in (mates, strangers))
    matches = [each.match and each.match.subject for each in found]
    right = sum(match == normal(own) for match, own in zip(matches, subjects, strict=True))
    times_s = []
    for probe in mates[:_TIMED_PROBES]:
        start = time.perf_counter()
        gallery.identify(probe, recall=recall)
        times_s.append(time.perf_counter() - start)
    return {
        "search": f"recall {recall}" if recall else "exact",
        "strategy": found[0].strategy,
        "mates_found_%": 100 * right / len(found),
        "mates_mistaken_%": 100 * (sum(map(bool, found)) - right) / len(found),
        "strangers_matched_%": 100 * sum(map(bool, intruders)) / len(intruders),
        "latency_median_ms": 1000 * float(np.median(times_s)),
        "latency_p99_ms": 1000 * float(np.quantile(times_s, 0.99)),
        "penetration_%": 100 * sum(each.penetration or 0 for each in found) / len(found),
        "bits_read_%": 100 * sum(each.bits_read or 0 for each in found) / len(found),
    }


@click.command()
@files_argument(required=False)
@click.option(
    "--subjects",
    type=click.IntRange(1, 1_000_000),
    default=50_000,
    show_default=True,
    help="The synthetic identities to enrol.",
)
@click.option(
    "--recall",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=0.9,
    show_default=True,
    help="Of the approximate search.",
)
@with_inputs(labelled=True)
@with_printer
def demo(files: Sequence[str], subjects: int, recall: float, inputs: Inputs, printer: Printer) -> None:
    """Start a server, enrol, identify, and print accuracy and speed.

    The server runs in a temporary folder, and nothing is kept. Without labelled photographs or embeddings
    the identities are synthetic.

    \b
    Examples:
      veildex demo
      veildex demo faces.npz
    """
    if not files:
        say("No file was given, so the identities are synthetic: easier to tell apart than real faces.")
    trial = _from_files(files, inputs) if files else _synthetic(subjects)
    protector = veildex.Protector(
        veildex.Key.generate(), dimension=trial.enrolled.shape[1], center=trial.center
    )
    say("Starting a server. Its first start on a machine compiles the kernels, which takes a while.")
    with local_server() as server, veildex.connect(server.address, server.token) as client:
        gallery = client.create_gallery("demo", protector.format)
        gallery.enrol(trial.subjects, protector.protect(trial.enrolled))
        client.compact()
        say(f"Enrolled {len(trial.subjects):,} subjects at {server.address}, under a new key.")
        _set_threshold(gallery, protector.protect(trial.strangers[::2]))
        mates, strangers = protector.probe(trial.mates), protector.probe(trial.strangers[1::2])
        say(f"Identifying {len(mates):,} new captures of them, and {len(strangers):,} other strangers.")
        records = [_measure(gallery, trial.mate_subjects, mates, strangers, each) for each in (None, recall)]
    if printer.as_json or printer.as_csv:
        return printer.rows(list(records[0]), records)
    columns = ["measure", *(record["search"] for record in records)]
    lines = ([name.replace("_", " "), *(record[name] for record in records)] for name in list(records[0])[1:])
    printer.rows(columns, (dict(zip(columns, line, strict=True)) for line in lines))
