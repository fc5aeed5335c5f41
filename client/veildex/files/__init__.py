"""Read users' files of embeddings, templates and labels, and write our own file of templates.

A library parses each format, `records` unwraps what is nested, and the result is a `Table`. For all formats
alike, `columns` decides what each column is for and `values` makes a `Batch`. `reader` joins those steps.
"""

from veildex.files.layout import Batch, Layout
from veildex.files.moments import parse_moment
from veildex.files.reader import Embeddings, read_batches, read_embeddings, read_subjects

__all__ = [
    "Batch",
    "Embeddings",
    "Layout",
    "parse_moment",
    "read_batches",
    "read_embeddings",
    "read_subjects",
]
