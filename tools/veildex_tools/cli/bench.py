"""The command that measures veildex beside its peers."""

import re
from pathlib import Path
from typing import Any

import click

from veildex.files import Embeddings
from veildex_tools.cli.inputs import Inputs, with_inputs
from veildex_tools.cli.options import Decorator
from veildex_tools.cli.output import say
from veildex_tools.cli.reading import files_argument

_SUITES = ("headline", "exact", "search", "write", "sweep", "overload", "dedupe", "cluster", "gateway")
_PEERS = ("faiss-flat", "faiss-ivf", "faiss-hnsw", "usearch", "pgvector", "milvus")
_FLOAT_PEERS = ("faiss-rabitq", "faiss-float-hnsw")  # for the headline, which always has IVF-PQ and flat
_FOLDER = click.Path(file_okay=False, path_type=Path)


def _repeated(flag: str, kind: Any, default: object, help: str) -> Decorator:
    help += " May be repeated."
    return click.option(f"--{flag}", f"{flag}s", type=kind, multiple=True, default=[default], help=help)


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise click.BadParameter(f"expected a regular expression: {error}") from None


@click.command(context_settings={"show_default": True})
@files_argument(required=False)
@_repeated("suite", click.Choice(_SUITES), "search", "What to measure.")
@_repeated("size", click.IntRange(100, 1 << 24), 1_000_000, "Templates in the gallery.")
@_repeated(
    "peer",
    click.Choice(_PEERS + _FLOAT_PEERS),
    "faiss-flat",
    "A system to compare with; skipped if it is missing.",
)
@click.option("--scheme", type=click.Choice(["biohash", "iom-grp", "iom-urp"]), default="biohash")
@click.option("--bits", type=click.IntRange(32, 16_384), default=2048, help="A template's width.")
@click.option("--threads", type=click.IntRange(1), default=1, help="For one search, ours or a peer's.")
@click.option("--tree", is_flag=True, help="Give the search suite's gallery the tree, and measure it too.")
@click.option("--easy", is_flag=True, help="Make up a model with fewer dimensions and nearer mates.")
@click.option("--only", type=_pattern, default="", metavar="PATTERN", help="Selects rows of the sweep.")
@click.option("--seconds", type=click.FloatRange(0, 60), default=0.3, help="For each measurement.")
@click.option("--seed", type=click.IntRange(0), default=0)
@click.option("--out", type=_FOLDER, help="A folder for results.md, results.jsonl and recall.png.")
@click.option("--cache", type=_FOLDER, help="Keeps templates and peers' indexes. Guard it as you do FILE.")
@click.option("--postgres-bin", type=_FOLDER, help="The folder of pg_ctl, if it is not on PATH.")
@click.option("--milvus-python", type=click.Path(exists=True, path_type=Path), help="A Python with pymilvus.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object on each line.")
@with_inputs(labelled=True)
def bench(
    files: tuple[str, ...],
    inputs: Inputs,
    suites: tuple[str, ...],
    sizes: tuple[int, ...],
    out: Path | None,
    easy: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure speed and accuracy on this machine, beside other systems.

    The mates and strangers are FILE's, hidden among distractors fitted to them; without FILE, all are
    synthetic. Galleries are built under TMPDIR, which should be on the disk that you mean to measure.

    \b
    Example:
      veildex bench faces.npz --peer faiss-flat --peer faiss-ivf --out results
    """
    from veildex_tools.bench import report, stage, workload
    from veildex_tools.bench import suites as runner

    if files:
        read = Embeddings.of(inputs.read(files)[1])
        people = workload.fitted(read.embeddings, read.subjects or [], options["seed"])
    else:
        people = workload.synthetic(options["seed"], is_easy=easy)
    if out:
        out.mkdir(parents=True, exist_ok=True)
    rows: list[report.Row] = []
    try:
        for row in runner.run(stage.BenchSettings(people, sizes[0], **options), suites, sizes):
            if all(row["table"] != each["table"] for each in rows):
                say(f"Measured: {row['table']}")
            rows.append(row)
    finally:  # A long run that is cut short still shows what it had.
        click.echo((report.json_lines if as_json else report.markdown)(rows), nl=False)
        if out:
            report.save(rows, out)
