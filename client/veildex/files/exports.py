"""Refuse the signs that an export went wrong, which would otherwise make one person of many."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from veildex.errors import InputFileError
from veildex.files.layout import Batch

_SAMPLED_ROWS_MAX = 1024
_SHARING_SUBJECTS_MIN = 3  # Two ids for one face are a duplicate, which dedupe finds.
_SPREADSHEET_DIGITS = 15
_ROUNDED = re.compile(r"\d([.,]\d{1,14})?E\+(1[1-9]|[2-9]\d)", re.I)  # as shown from 12 digits on
_OVERRIDE = "or give --skip-export-checks if the file is right"
_ROUNDING_ADVICE = f"a spreadsheet has rounded the ids; export them again as text, {_OVERRIDE}"


def checked(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Pass the batches on, and at their end judge a sample of rows spread evenly over them."""
    sample: list[tuple[str, int, str]] = []  # a row's subject, the hash of its values, and its place
    stride, rows_seen = 1, 0
    for batch in batches:
        if batch.subjects and not batch.format:  # Our own files were checked when they were made.
            _refuse_exponents(batch, batch.subjects)
            while (rows_seen + len(batch)) // stride > _SAMPLED_ROWS_MAX:
                sample, stride = sample[::2], 2 * stride
            for row in range(-rows_seen % stride, len(batch), stride):
                values = batch.values[row].tobytes() or batch.subjects[row]  # A roster has none to share.
                sample.append((batch.subjects[row], hash(values), batch.where(row)))
            rows_seen += len(batch)
        yield batch
    if sample:
        _refuse_lost_digits({subject: place for subject, _, place in reversed(sample)})
        _refuse_shared_embedding(sample)


def _refuse_exponents(batch: Batch, subjects: list[str]) -> None:
    if "+" in "".join(subjects):  # Far quicker than the pattern.
        for row, subject in enumerate(subjects):
            if _ROUNDED.fullmatch(subject):
                raise InputFileError(f"{batch.where(row)}: the subject is {subject!r}, so {_ROUNDING_ADVICE}")


def _refuse_lost_digits(places: dict[str, str]) -> None:
    long_ids = [subject for subject in places if subject.isdecimal() and len(subject) > _SPREADSHEET_DIGITS]
    endings = "".join(subject[_SPREADSHEET_DIGITS:] for subject in long_ids)
    if len(endings) >= 4 and not endings.strip("0"):  # Fewer zeros could be chance.
        raise InputFileError(
            f"{places[long_ids[-1]]}: the ids have only zeros after their 15th digit, so {_ROUNDING_ADVICE}"
        )


def _refuse_shared_embedding(sample: list[tuple[str, int, str]]) -> None:
    pairs = {(subject, values) for subject, values, _ in sample}
    [(commonest, sharing)] = Counter(values for _, values in pairs).most_common(1)
    if sharing >= _SHARING_SUBJECTS_MIN and sharing > len({subject for subject, _ in pairs}) / 2:
        place = next(place for _, values, place in sample if values == commonest)
        raise InputFileError(
            f"{place}: most subjects have this same embedding, so the extraction has probably failed; "
            f"extract them again, {_OVERRIDE}"
        )
