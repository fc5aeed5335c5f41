"""The arguments and options that say which files to read, and how they are laid out."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import click
import numpy as np

from veildex.errors import EmbeddingError
from veildex.files.layout import CHOICES, Batch, Layout
from veildex.names import normal
from veildex_tools.cli.options import Decorator
from veildex_tools.cli.output import counted, progress, say


def files_argument(*, required: bool = True) -> Decorator:
    """`files`: any number of files and folders, or `-` for standard input."""
    kind, shown = click.Path(allow_dash=True), "FILE..." if required else "[FILE]..."
    return click.argument("files", metavar=shown, nargs=-1, required=required, type=kind)


def _choice(name: str, help: str, **more: Any) -> Decorator:
    return click.option(f"--{name.replace('_', '-')}", type=click.Choice(CHOICES[name]), help=help, **more)


def _columns(flag: str, name: str, help: str) -> Decorator:
    return click.option(flag, name, metavar="COLUMN", multiple=True, help=f"{help} May be repeated.")


encoding_option = click.option("--encoding", metavar="NAME", help="Of text that is not Unicode, as cp1252.")
subject_column_option = click.option(
    "--subject-column", metavar="COLUMN", help="The subjects' column: a name, a number from 1, first or last."
)
_EMBEDDINGS = (
    click.option("--labels", type=click.Path(allow_dash=True), help="A file with a subject for each row."),
    subject_column_option,
    _choice("subjects_from", "Name subjects after their file, their folder or the file's keys."),
    _columns("--embedding-columns", "embedding_columns", "The values' column, or a range such as e1:e512."),
    _choice("embeddings_in", "Which way a matrix lies."),
    encoding_option,
    click.option("--sheet", metavar="NAME", help="The sheet, of a workbook that has several tables."),
)
_skip_checks_option = click.option(
    "--skip-export-checks", is_flag=True, help="Accept ids that look rounded, or one embedding for most."
)
_TEMPLATES = (
    _choice("templates", "The files hold templates made elsewhere, in this form."),
    click.option("--template-bits", type=int, help="Their width, where the file does not show it."),
    _choice("bit_order", "Which bit of their bytes is the first.", default="msb", show_default=True),
)
_DETAILS = (
    _columns("--group-column", "group_columns", "A column of groups."),
    click.option("--group-separator", metavar="TEXT", help="What parts several groups in one cell."),
    _columns("--attribute-column", "attribute_columns", "A column to keep as an attribute."),
    click.option("--expires-column", metavar="COLUMN", help="A column that says when each subject expires."),
)


def layout_options(
    *, labelled: bool = False, templates: bool = False, details: bool = False
) -> tuple[Callable[..., Layout], list[Decorator]]:
    """A function from the options' values to a `Layout`, and the options.

    `labelled` demands a subject for each row. `templates` adds the options for templates made elsewhere,
    and `details` those for groups and attributes. With neither `labelled` nor `details`, rows are probes.
    """
    probes = not (labelled or details)
    options = [*_EMBEDDINGS, *(_TEMPLATES if templates else ()), *(_DETAILS if details else ())]
    options += [] if probes else [_skip_checks_option]
    return partial(Layout, labels_required=labelled, probes=probes), options


def summarised(batches: Iterable[Batch]) -> Iterator[Batch]:
    """At the end, say where the subjects came from and how many there were, so that a wrong column shows."""
    # Hashes take 8 bytes a subject, where a set of millions of ids would take gigabytes.
    rows, hashes, sources = 0, array("q"), dict[str, None]()
    for batch in batches:
        rows += len(batch)
        hashes.extend(hash(normal(subject)) for subject in set(batch.subjects or ()))
        sources[batch.subjects_source or "the file of templates"] = None
        yield batch
    subjects = 1 + np.count_nonzero(np.diff(np.sort(hashes)))
    say(f"Read {counted(rows, 'row')} of {counted(int(subjects), 'subject')}, from {' and '.join(sources)}.")


def tracked(title: str, batches: Iterable[Batch]) -> Iterator[Batch]:
    with progress(title) as advance:
        for batch in batches:
            yield batch
            advance(len(batch))


@contextmanager
def located(batch: Batch) -> Iterator[None]:
    """Make the protector's complaint about a row of `batch` name the file and the row there."""
    try:
        yield
    except EmbeddingError as error:
        row = getattr(error, "row", None) or 0
        raise EmbeddingError(
            f"{batch.where(row)}: {error}".replace(f"but row {row}", "but this one")
        ) from None
