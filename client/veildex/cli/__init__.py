"""The `veildex` command. A command imports what is heavy only when it runs, so that help is quick."""

import click

from veildex.cli import (
    bench,
    dedupe,
    demo,
    enrol,
    evaluate,
    exits,
    galleries,
    keys,
    match,
    protect,
    renew,
    serve,
    subjects,
    token,
    upkeep,
)


@click.group(
    cls=exits.Program,
    context_settings={"help_option_names": ["-h", "--help"]},
    commands=[
        bench.bench,
        dedupe.dedupe,
        demo.demo,
        enrol.enrol,
        evaluate.evaluate,
        galleries.calibrate,
        galleries.configure,
        galleries.create,
        galleries.drop,
        galleries.info,
        keys.key,
        match.identify,
        match.search,
        match.verify,
        protect.protect,
        renew.renew,
        subjects.delete,
        subjects.subject,
        upkeep.backup,
        upkeep.check,
        upkeep.compact,
        upkeep.export,
        upkeep.purge,
        upkeep.restore,
        serve.serve,
        token.token,
    ],
)
@click.version_option(package_name="veildex", message="%(package)s %(version)s")
def veildex() -> None:
    """Keep a gallery of protected biometric templates, and say who a probe is.

    \b
    Example:
      veildex key new staff.key
      veildex enrol staff faces.csv --key staff.key --create --cosine-similarity 0.55 --data ./data
      veildex identify staff probes.csv --key staff.key --data ./data

    \b
    Completion, in bash (zsh has zsh_source):
      eval "$(_VEILDEX_COMPLETE=bash_source veildex)"
    """


def main() -> None:
    exits.run(veildex)
