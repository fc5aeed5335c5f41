"""The commands that compare probes with a gallery: identify, search and verify."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, TypeVar

import click

from veildex import Client, Gallery, Identification, SearchResult, Verification, limits
from veildex.files import Batch
from veildex_tools.cli.connection import with_client
from veildex_tools.cli.exits import Exit
from veildex_tools.cli.inputs import Inputs, with_inputs
from veildex_tools.cli.keys import Keys, with_keys_and_secret
from veildex_tools.cli.options import bundle, gallery_argument
from veildex_tools.cli.output import Printer, Record, with_printer
from veildex_tools.cli.reading import files_argument, located, tracked
from veildex_tools.cli.settings import Threshold, with_threshold
from veildex_tools.cli.subjects import say_which_groups_are_empty

R = TypeVar("R")
_POOL_HELP = "Make one probe of the frames that share a label or a folder, or else of them all."

with_query = bundle(
    "query",
    lambda groups, **values: values | {"groups": groups or None},
    click.option(
        "--k",
        "-k",
        type=click.IntRange(1, limits.K_MAX),
        default=10,
        show_default=True,
        help="The most candidates.",
    ),
    click.option("--recall", type=float, help="The chance of finding a mate at the threshold. Else exact."),
    click.option("--strategy", type=click.Choice(["exact", "sieve", "tree", "bins"]), help="Force this one."),
    click.option("--max-bins", type=click.IntRange(1), help="The most bins that --strategy bins visits."),
    click.option(
        "--group", "groups", metavar="NAME", multiple=True, help="Only this group. May be repeated."
    ),
    click.option(
        "--enrolment", type=click.IntRange(1), help="In place of files, probe with a stored template."
    ),
)


def _probes(gallery: Gallery, files: Sequence[str], inputs: Inputs, keys: Keys) -> Iterator[Batch]:
    inputs.unusable.fail_at_finish = True  # The other probes still get their answers.
    return inputs.read(files, lambda: gallery.formats, keys)[1]


def _answers(batches: Iterator[Batch], answer: Callable[[Batch], Sequence[R]]) -> Iterator[tuple[Record, R]]:
    """Each probe's name, which is its label or else its number from 1, with its answer."""
    numbers = count(1)
    for batch in batches if sys.stdout.isatty() else tracked("Searching", batches):
        for row, (each, number) in enumerate(zip(answer(batch), numbers, strict=False)):
            label = batch.subjects and batch.subjects[row]
            yield {"probe": label or str(number), "source": batch.where(row)}, each
        sys.stdout.flush()


def _ask(
    gallery: Gallery, method: str, files: Sequence[str], inputs: Inputs, keys: Keys, query: dict[str, Any]
) -> Iterator[tuple[Record, Any]]:
    enrolment = query.pop("enrolment")
    if bool(enrolment) == bool(files):
        raise click.UsageError("give either files of probes or --enrolment")
    say_which_groups_are_empty(gallery, query["groups"] or ())
    if enrolment:
        named = {"probe": str(enrolment), "source": f"enrolment {enrolment}"}
        return iter([(named, getattr(gallery, method)(enrolment, **query))])
    many, formats, hinted = getattr(gallery, f"{method}_many"), gallery.formats, query["recall"] is not None

    def answer(batch: Batch) -> Any:
        with located(batch):
            return many(keys.probe(batch, formats, hinted=hinted), **query)

    return _answers(_probes(gallery, files, inputs, keys), answer)


def _found(result: SearchResult) -> dict[str, Any]:
    work = {name: getattr(result, name) for name in ("compared", "penetration", "bits_read", "strategy")}
    return {"match": None, "candidates": [each._asdict() for each in result.candidates], **work}


def _decided(result: Identification) -> dict[str, Any]:
    match = result.match
    return _found(result) | {
        "match": match and match.subject,
        "decision": "ambiguous" if result.ambiguous else "match" if match else "no match",
        "distance": match and match.distance,
        "attributes": match and match.attributes,
        "others": [each.subject for each in result.candidates[1:]],
        "ambiguous": result.ambiguous,
        "truncated": result.truncated,
    }


@click.command()
@gallery_argument
@files_argument(required=False)
@with_keys_and_secret
@with_threshold
@with_query
@with_inputs(templates=True, pool=_POOL_HELP, crowds=True)
@with_printer
@with_client
def identify(
    client: Client,
    name: str,
    files: Sequence[str],
    keys: Keys,
    threshold: Threshold,
    query: dict[str, Any],
    inputs: Inputs,
    printer: Printer,
) -> None:
    """Say who each probe is, or that it is nobody.

    In JSON, "probe" is the photograph's name, the row's label or else its number, "match" is the nearest
    subject within the threshold or null, and "candidates" has all who are within it, up to --k.

    \b
    Example:
      veildex identify staff probes.npy --key staff.key --data ./data
    """
    gallery = client.gallery(name)
    query["threshold"] = threshold.distance(keys, gallery.formats[-1])
    answers = _ask(gallery, "identify", files, inputs, keys, query)
    columns = ["probe", "decision", "match", "distance", "attributes", "others"]
    printer.rows(columns, ({**probe, **_decided(result)} for probe, result in answers))
    inputs.unusable.finish()


@click.command()
@gallery_argument
@files_argument(required=False)
@with_keys_and_secret
@with_query
@with_inputs(templates=True, pool=_POOL_HELP, crowds=True)
@with_printer
@with_client
def search(
    client: Client,
    name: str,
    files: Sequence[str],
    keys: Keys,
    query: dict[str, Any],
    inputs: Inputs,
    printer: Printer,
) -> None:
    """List the subjects nearest to each probe, with no decision.

    The JSON is as that of `identify`, and its "match" is always null.

    \b
    Example:
      veildex search staff probes.npy --k 5 --key staff.key --data ./data
    """
    answers = _ask(client.gallery(name), "search", files, inputs, keys, query)
    records = ({**probe, **_found(result)} for probe, result in answers)
    ranked = (
        {"probe": record["probe"], "rank": rank, **candidate}
        for record in records
        for rank, candidate in enumerate(record["candidates"], 1)
    )
    columns = ["probe", "rank", "subject", "distance", "enrolment", "attributes"]
    printer.rows(columns, records if printer.as_json else ranked)
    inputs.unusable.finish()


@click.command()
@gallery_argument
@click.argument("subject")
@files_argument()
@with_keys_and_secret
@with_threshold
@with_inputs(templates=True, pool=_POOL_HELP, crowds=True)
@with_printer
@with_client
def verify(
    client: Client,
    name: str,
    subject: str,
    files: Sequence[str],
    keys: Keys,
    threshold: Threshold,
    inputs: Inputs,
    printer: Printer,
) -> None:
    """Say whether each probe is SUBJECT. The exit code is 3 unless all are.

    \b
    Example:
      veildex verify staff 007 probe.npy --key staff.key --data ./data
    """
    gallery, failures = client.gallery(name), []
    formats = gallery.formats
    distance = threshold.distance(keys, formats[-1])

    def answer(batch: Batch) -> list[Verification]:
        probes = zip(*keys.templates(replace(batch, subjects=None), formats), strict=True)
        results = [gallery.verify(subject, probe, threshold=distance) for probe in probes]
        failures.append(not all(results))
        return results

    printer.rows(
        ["probe", "decision", "match", "distance", "suspended"],
        (
            {**probe, **vars(result)}
            | {"match": result.match and result.match.subject, "decision": "match" if result else "no match"}
            for probe, result in _answers(_probes(gallery, files, inputs, keys), answer)
        ),
    )
    inputs.unusable.finish()
    if any(failures):
        sys.exit(Exit.NO)
