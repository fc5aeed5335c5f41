"""Read users' files of embeddings, templates and labels, and write our own file of templates.

Each format's module gives its records as a `Table`. For all of them alike, `columns` decides what each
column is for and `values` makes a `Batch`. `reader` joins those steps.
A file library is imported only when a file needs it.
"""

from veildex.files.layout import Batch, Layout
from veildex.files.reader import Embeddings, read_batches, read_embeddings, read_subjects

__all__ = [
    "Batch",
    "Embeddings",
    "Layout",
    "read_batches",
    "read_embeddings",
    "read_subjects",
]
