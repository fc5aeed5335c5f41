"""Refuse the signs that an export went wrong, which would otherwise make one person of many."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from veildex.errors import InputFileError
from veildex.files.layout import Batch

_SAMPLED_ROWS_MAX = 1024
_EXPONENT = re.compile(r"\d([.,]\d{1,14})?E\+(1[1-9]|[2-9]\d)", re.I)  # as shown from 12 digits on
_OVERRIDE = "or give --skip-export-checks if the file is right"
_ROUNDED = "a spreadsheet has rounded the ids; export them again as text"


def require_unrounded(subjects: list[str], where: Callable[[int], str], advice: str = "") -> None:
    if "+" in "".join(subjects) and (bad := next(filter(_EXPONENT.fullmatch, subjects), None)):
        raise InputFileError(f"{where(subjects.index(bad))}: {bad!r} shows that {_ROUNDED}{advice}")


def checked(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Pass the batches on, and at their end judge a sample of rows spread evenly over them."""
    sample: list[tuple[str, int, str]] = []  # a row's subject, the hash of its values, and its place
    stride, rows_seen = 1, 0
    for batch in batches:
        if (subjects := batch.subjects) and not batch.format:  # Our own files were checked when made.
            require_unrounded(subjects, batch.where, f", {_OVERRIDE}")
            while (rows_seen + len(batch)) // stride > _SAMPLED_ROWS_MAX:
                sample, stride = sample[::2], 2 * stride
            for row in range(-rows_seen % stride, len(batch), stride):
                values = batch.values[row].tobytes() or subjects[row]  # A roster has none to share.
                sample.append((subjects[row], hash(values), batch.where(row)))
            rows_seen += len(batch)
        yield batch
    last_digits = "".join(subject[15:] for subject in {row[0] for row in sample} if subject.isdecimal())
    if len(last_digits) >= 4 and not last_digits.strip("0"):  # A spreadsheet keeps 15. Fewer could be chance.
        raise InputFileError(
            f"{sample[0][2]}: with only zeros after their 15th digit, {_ROUNDED}, {_OVERRIDE}"
        )
    sharers = Counter(values for _, values in {row[:2] for row in sample})
    sharers_max = max(2, len({row[0] for row in sample}) / 2)  # Two ids for one face are for dedupe to find.
    if place := next((place for _, values, place in sample if sharers[values] > sharers_max), None):
        raise InputFileError(f"{place}: most subjects have this same embedding; extract again, {_OVERRIDE}")
