"""Named lists or arrays that lie side by side, in JSON, NumPy, HDF5 and MATLAB files alike."""

from typing import Any

import numpy as np

from veildex.errors import InputFileError
from veildex.files.headings import means
from veildex.files.layout import Layout


def parallel_columns(file: str, members: dict[str, Any], main: str, layout: Layout) -> dict[str, Any]:
    """The members that have an item for each row of `main`. Labels must."""
    if not (layout.subject_column or layout.labels):
        members = _with_class_names(file, members)
    rows = len(members[main])
    for name, member in members.items():
        if len(member) != rows and means("subject", name) and not (layout.subject_column or layout.labels):
            raise InputFileError(f"{file}: {main!r} has {rows:,} rows, but {name!r} has {len(member):,}")
    return {name: member for name, member in members.items() if len(member) == rows}


def _with_class_names(file: str, members: dict[str, Any]) -> dict[str, Any]:
    """Replace labels that index a list of names, as scikit-learn and PyTorch keep them, with the names."""
    name_lists = [name for name in members if means("class names", name)]
    label_lists = [name for name in members if means("class numbers", name)]
    if len(name_lists) != 1 or len(label_lists) != 1:
        return members
    names, labels = (np.asarray(members[name][0 : len(members[name])]) for name in name_lists + label_lists)
    others = {name: member for name, member in members.items() if name not in name_lists + label_lists}
    if labels.dtype.kind not in "iuf":
        return others | {label_lists[0]: labels}
    # Python counts from 0 and MATLAB from 1. Only a label at the very end of the range shows which it is.
    start = 0 if labels.min() == 0 else 1 if labels.max() == len(names) else None
    if start is None or not np.isin(labels, np.arange(len(names)) + start).all():
        raise InputFileError(
            f"{file}: cannot tell how {label_lists[0]!r} indexes {name_lists[0]!r}; give --labels with a "
            f"name for each row, or --subject-column {label_lists[0]} to take the numbers as the subjects"
        )
    heading = label_lists[0] if means("subject", label_lists[0]) else "label"
    return others | {heading: names[labels.astype(int) - start]}
