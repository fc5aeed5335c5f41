"""Read users' files of embeddings, templates and labels, and write our own file of templates.

`text`, `documents`, `arrays`, `parquet` and `matlab` turn a file into tables; `columns` decides what
each column is for; `values` converts the cells; `kinds` and `reader` join those steps. A file library
is imported only when a file needs it.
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
