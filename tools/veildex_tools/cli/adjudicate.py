"""The command that applies a reviewer's verdicts on suspected duplicates."""

import click

from veildex import Client
from veildex.errors import SubjectNotFoundError
from veildex.files.verdicts import read_verdicts
from veildex.names import normal
from veildex_tools.cli.connection import with_client
from veildex_tools.cli.options import force_option, gallery_argument, yes_option
from veildex_tools.cli.output import confirm, counted, say
from veildex_tools.cli.reading import encoding_option

_NAMED_MAX = 5


@click.command()
@gallery_argument
@click.argument("file", type=click.Path(allow_dash=True))
@encoding_option
@click.option("--dry-run", is_flag=True, help="Only say what would change.")
@force_option
@yes_option
@with_client
def adjudicate(
    client: Client, name: str, file: str, encoding: str | None, dry_run: bool, force: bool, yes: bool
) -> None:
    """Apply the verdicts in FILE, all or none.

    FILE has the columns subject_a, subject_b and verdict, and may come from `dedupe` or `enrol --refusals`.
    `same` merges b into a, and keeps b's id as an alias. `different` marks the two, so that `dedupe` and
    `enrol --if-new` pass over the pair. An empty verdict is skipped. Running it again changes nothing.

    \b
    Example:
      veildex adjudicate voters pairs.csv --data ./data
    """
    gallery, rows = client.gallery(name), read_verdicts(file, encoding=encoding)
    same = [(row.subject_a, row.subject_b) for row in rows if row.verdict == "same"]
    different = [(row.subject_a, row.subject_b) for row in rows if row.verdict == "different"]
    # `dedupe` lists only people who are alike. If they are not, these ids are of others.
    require_alike = not force and any(row.from_dedupe for row in rows)
    foreseen = gallery.adjudicate(same=same, different=different, require_alike=require_alike, dry_run=True)
    applicants = set(foreseen.applicants)
    for row in rows:
        unknown = applicants.intersection(map(normal, (row.subject_a, row.subject_b)))
        if unknown and row.verdict and row.from_dedupe:
            raise SubjectNotFoundError(
                f"{row.where}: gallery {name!r} has no subject {min(unknown)!r}; nothing was changed. "
                "A spreadsheet may have changed the id, or else clear that verdict"
            )
    if skipped := len(rows) - len(same) - len(different):
        say(f"Skipped {counted(skipped, 'pair')} with no verdict.")
    if applicants:
        named = ", ".join(map(repr, foreseen.applicants[:_NAMED_MAX]))
        say(f"Taken for refused applicants, as they are not enrolled: {len(applicants):,}, such as {named}.")
    plan = f"{counted(foreseen.merged, 'pair')}, and mark {foreseen.marked:,} as different people"
    if dry_run:
        return say(f"It would merge {plan}.")
    if foreseen.merged or foreseen.marked:
        confirm(f"Merge {plan}?", yes)
    done = gallery.adjudicate(same=same, different=different)
    say(f"Merged {counted(done.merged, 'pair')}, and marked {done.marked:,} as different people.")
