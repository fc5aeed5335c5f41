"""`veildex evaluate`: accuracy and workload on labelled embeddings."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import click
import numpy as np

from veildex import limits
from veildex.errors import AlreadyExistsError, InputFileError, StorageError
from veildex.files import Batch
from veildex.names import normal
from veildex.output import private_file
from veildex.protection.arithmetic import Vectors
from veildex.protection.embeddings import unit_rows
from veildex_tools.cli import centering
from veildex_tools.cli.inputs import Inputs, with_inputs
from veildex_tools.cli.output import Printer, progress, say, write_csv
from veildex_tools.cli.reading import files_argument, located

_REPORT = "report.html"


@click.command(context_settings={"show_default": True})
@files_argument()
@click.option(
    "--out", required=True, type=click.Path(file_okay=False, path_type=Path), help="For the results."
)
@click.option(
    "--scheme",
    "schemes",
    metavar="NAME",
    multiple=True,
    help="sign, biohash, iom-grp or iom-urp, with the paper's parameters unless others follow, as in "
    "iom-urp,p=2; or module:Class. May be repeated. All four by default.",
)
@click.option("--rounds", type=click.IntRange(1, 1000), default=10, help="Each draws new images and keys.")
@click.option("--seed", type=click.IntRange(0), default=0, help="The same seed gives the same results.")
@click.option(
    "--max-subjects",
    type=click.IntRange(2),
    default=5000,
    help="The most that a round takes of subjects with several images, and of those with one.",
)
@click.option(
    "--pool", "pooling", is_flag=True, help="Measure with probes that are pooled from several frames."
)
@click.option("--frames", type=click.IntRange(1, 100), help="Of a pooled probe: 3 unless given.")
@click.option("--enrolled-frames", type=click.IntRange(1, 100), help="Of a pooled enrolment: 1 unless given.")
@click.option("--overwrite", is_flag=True, help="Replace the results of an earlier run.")
@with_inputs(labelled=True)
def evaluate(
    files: Sequence[str],
    out: Path,
    schemes: Sequence[str],
    rounds: int,
    seed: int,
    max_subjects: int,
    pooling: bool,
    frames: int | None,
    enrolled_frames: int | None,
    overwrite: bool,
    inputs: Inputs,
) -> None:
    """Measure accuracy on labelled photographs or embeddings, and recommend a threshold.

    Writes report.html and CSV tables. It needs no gallery and no key, and stores no template.

    Every run also measures "cosine", the unprotected embeddings, and "default", biohash with 2,048 bits.
    The results give each other scheme's parameters.

    \b
    Example:
      veildex evaluate faces.npz --out results --rounds 3 --scheme biohash,bits=1024 --scheme iom-grp
    """
    from veildex_tools.evaluation import report
    from veildex_tools.evaluation.experiment import Experiment
    from veildex_tools.evaluation.splits import Images

    if (frames or enrolled_frames) and not pooling:
        raise click.UsageError("--frames and --enrolled-frames go with --pool")
    images = Images(reference=enrolled_frames or 1, probe=(frames or 3) if pooling else 1)
    center, batches = centering.find(map(_embeddings_only, inputs.read(files)[1]))
    experiment = Experiment(
        *_read(batches), schemes, center=center, rounds=rounds, seed=seed, limit=max_subjects, images=images
    )
    tables = {f"{name}.csv": table for name, table in experiment.tables.items()}
    _prepare(out, [] if overwrite else [_REPORT, *tables])
    with progress("Evaluating", experiment.steps, "steps") as advance:
        for _ in experiment.run():
            advance(1)
    page = report.page(experiment)
    for name, table in tables.items():  # An empty table is written too, so that no earlier one is left.
        with private_file(out / name, text=True, overwrite=overwrite) as file:
            write_csv(file, table.columns, table.rows())
    with private_file(out / _REPORT, text=True, overwrite=overwrite) as file:
        file.write(page)

    summary = report.summary(experiment)
    Printer().rows(list(summary[0]), summary)
    for row in experiment.tables["thresholds"].rows():
        click.echo(
            f"Threshold for the default protector{', centred' if experiment.centred else ''}, "
            f"{row['templates']:,} templates and an FPIR under {100 * row['target_fpir']:g}%: "
            f"{row['threshold']} ({'extrapolated; ' if row['extrapolated'] else ''}FNIR {row['fnir']:.1%})"
        )
    for note in experiment.notes:
        say(note)
    say(f"Open {out / _REPORT}")


def _embeddings_only(batch: Batch) -> Batch:
    if batch.format:
        raise InputFileError(f"{batch.where(0)}: expected embeddings, received protected templates")
    limits.within("the embeddings' dimension", batch.values.shape[1], 2, limits.DIMENSION_MAX)
    return batch


def _read(batches: Iterable[Batch]) -> tuple[Vectors, list[str]]:
    """Embeddings of length 1, and their subjects as a gallery would spell them."""
    parts, subjects = [], []
    for batch in batches:
        with located(batch):
            parts.append(unit_rows(batch.values, None, 0))
        subjects += [normal(subject) for subject in batch.subjects or ()]
    return np.concatenate(parts), subjects


def _prepare(folder: Path, kept: Sequence[str]) -> None:
    """Find out before the long run that its results cannot be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise StorageError(f"cannot write in {folder}: {error.strerror}") from None
    for path in (folder / name for name in kept):
        if path.exists():
            raise AlreadyExistsError(f"{path} exists already; choose another --out, or give --overwrite")
