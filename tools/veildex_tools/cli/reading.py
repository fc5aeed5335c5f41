"""The arguments and options that say which files to read, and how they are laid out."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import click

from veildex.errors import EmbeddingError
from veildex.files import read_batches
from veildex.files.layout import CHOICES, Batch, Layout
from veildex_tools.cli.options import Decorator, bundle
from veildex_tools.cli.output import progress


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
    _choice("embeddings_in", "Which way a NumPy or MATLAB matrix lies."),
    encoding_option,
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
)


def with_layout(*, labelled: bool = False, templates: bool = False, details: bool = False) -> Decorator:
    """Give a command a `layout` for `read_batches`, or for `read_embeddings` as `**vars(layout)`.

    `labelled` demands a subject for each row. `templates` adds the options for templates made elsewhere,
    and `details` those for groups and attributes.
    """
    options = (*_EMBEDDINGS, *(_TEMPLATES if templates else ()), *(_DETAILS if details else ()))
    return bundle("layout", lambda **values: Layout(labels_required=labelled, **values), *options)


def started(files: Sequence[str], layout: Layout) -> tuple[Batch, Iterator[Batch]]:
    """The first batch, which shows what the files hold, and all the batches."""
    batches = read_batches(files, layout)
    first = next(batches)
    return first, chain([first], batches)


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
