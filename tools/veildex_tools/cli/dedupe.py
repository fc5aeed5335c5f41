"""The command that finds who is enrolled twice."""

from pathlib import Path
from typing import Any

import click

from veildex import Client
from veildex.errors import AlreadyExistsError, UnavailableError
from veildex.limits import THREADS_MAX
from veildex.output import private_file
from veildex_tools.cli import output
from veildex_tools.cli.connection import with_client
from veildex_tools.cli.keys import Keys, with_keys
from veildex_tools.cli.options import EXISTING_FILE, NEW_FILE, gallery_argument, overwrite_option
from veildex_tools.cli.settings import Threshold, with_threshold

_POSITIVE = click.IntRange(1, 1 << 60)


@click.command()
@gallery_argument
@click.option("--out", type=NEW_FILE, required=True, help="The CSV file of pairs.")
@overwrite_option
@click.option("--against", metavar="OTHER", help="List the pairs between GALLERY and this gallery.")
@with_keys
@with_threshold
@click.option("--recall", type=float, help="The chance of finding a pair at the threshold.  [default: exact]")
@click.option(
    "--since",
    type=click.IntRange(0, 1 << 61),
    metavar="ENROLMENT",
    help="Compare only what was enrolled after this id, which an earlier run has printed.",
)
@click.option("--max-pairs", type=_POSITIVE, metavar="N", help="Keep the nearest N pairs.")
@click.option(
    "--hub-subjects",
    type=_POSITIVE,
    metavar="N",
    help="A template that matches more subjects is printed, and chains none into a group.  [default: 20]",
)
@click.option(
    "--allow-matches",
    type=_POSITIVE,
    metavar="N",
    help="Refuse to start if a sample foretells more matches.  [default: 20 for each template]",
)
@click.option("--chunk-rows", type=click.IntRange(64, 1 << 24), help="Sizes a task.  [default: by the plan]")
@click.option("--threads", type=click.IntRange(1, THREADS_MAX), help="Local threads.  [default: every core]")
@click.option("--scheduler", metavar="ADDRESS", help="Run on Dask. Beyond loopback, tls://HOST:PORT.")
@click.option("--dask-ca-file", type=EXISTING_FILE, help="The authority that signed Dask's certificates.")
@click.option("--dask-cert", type=EXISTING_FILE, help="The certificate to show the scheduler.")
@click.option("--dask-key", type=EXISTING_FILE, help="That certificate's private key.")
@output.with_printer
@with_client
def dedupe(
    client: Client,
    name: str,
    out: Path,
    overwrite: bool,
    against: str | None,
    keys: Keys,
    threshold: Threshold,
    threads: int | None,
    scheduler: str | None,
    printer: output.Printer,
    **given: Any,
) -> None:
    """List every pair of subjects within the threshold, and group those that pairs connect.

    The threshold is the gallery's unless one is given; a cosine needs the gallery's --key.
    The pairs go to the file. Templates that match very many subjects are printed.
    Pairs that are marked as different people are left out; `adjudicate` takes the file with your verdicts.
    After an interruption, the same command resumes.

    \b
    Example:
      veildex dedupe voters --data ./data --out pairs.csv
    """
    try:
        from veildex_tools.dedupe import dedupe, report, runners
    except ModuleNotFoundError as error:
        raise UnavailableError(f"dedupe needs {error.name}; install 'veildex[server]'") from None

    tls = runners.Tls(*(given.pop(f"dask_{part}") for part in ("ca_file", "cert", "key")))
    if (scheduler and threads) or (not scheduler and any(tls)):
        raise click.UsageError("--threads is for local work, and the --dask options are for --scheduler")
    if out.exists() and not overwrite:
        raise AlreadyExistsError(f"{out} exists already; choose another name, or give --overwrite")
    galleries = [client.gallery(each) for each in (name, against) if each is not None]
    given["threshold"] = threshold.distance(keys, galleries[0].formats[-1])
    options = dedupe.Options(**{option: value for option, value in given.items() if value is not None})
    with (
        runners.on_dask(scheduler, tls) if scheduler else runners.on_threads(threads) as runner,
        dedupe.find_duplicates(galleries, Path(f"{out}.resume"), runner, options, output.progress) as done,
    ):
        findings = done.report
        with private_file(out, text=True, overwrite=overwrite) as file:
            output.write_csv(file, report.Pair._fields, (pair._asdict() for pair in findings.pairs()))
        if done.rounds:
            output.say(f"Compared within buckets, in {output.counted(done.rounds, 'round')}.")
        if done.resumed:
            output.say(f"Resumed: {done.resumed:,} of {output.counted(done.tasks, 'task')} were done before.")
        pairs, groups = (
            output.counted(findings.pair_count, "pair"),
            output.counted(findings.group_count, "group"),
        )
        output.say(f"Wrote {pairs} within distance {done.radius}, in {groups}, to {out}.")
        if options.since >= done.last_enrolment > 0:
            output.say(f"Nothing was compared: the latest enrolment id is {done.last_enrolment}.")
        elif findings.pair_count != options.max_pairs:  # Or a later run would hide the pairs that were cut.
            output.say(f"To compare only what is enrolled after this, give --since {done.last_enrolment}.")
        if findings.hub_count:
            hubs = output.counted(findings.hub_count, "template")
            output.say(f"To review, for matching over {options.hub_subjects} subjects: {hubs}.")
            printer.rows(report.Hub._fields, (hub._asdict() for hub in findings.hubs()))
