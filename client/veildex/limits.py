"""The stated limits, shared by client and server."""

import operator

from veildex.errors import InvalidInputError, LimitError

TEMPLATE_BITS_MIN = 32
TEMPLATE_BITS_MAX = 16_384
SYMBOL_BITS_MAX = 8
DIMENSION_MAX = 16_384
PATTERN_BITS_MAX = 16
SUBJECT_BYTES_MAX = 256
NAME_BYTES_MAX = 128  # of a gallery, group, model, scheme or request id
SUBJECT_TEMPLATES_MAX = 10_000
SUBJECT_GROUPS_MAX = 64
SUBJECT_ATTRIBUTES_MAX = 64
SUBJECT_ALIASES_MAX = 1000
SUBJECT_MARKS_MAX = 1000
ATTRIBUTE_BYTES_MAX = 1024
THREADS_MAX = 1024
K_MAX = 1000
GALLERIES_MAX = 1000
MESSAGE_BYTES_MAX = 4 << 20
STAGED_ROWS_MAX = 1 << 24  # templates in one enrolment, or subjects in one delete
STAGED_TEXT_BYTES_MAX = 2 << 30  # of ids, groups and attributes in one enrolment
IF_NEW_SUBJECTS_MAX = 200  # in one message; the client splits a larger batch
PAGE_SUBJECTS_MAX = 10_000
CALIBRATION_PROBES_MAX = 1_000_000
KEPT_STRANGERS_MAX = 100_000  # They are held in memory, and searched for again as the gallery grows.
PHOTOGRAPH_BYTES_MAX = 64 << 20
PHOTOGRAPH_PIXELS_MAX = 80_000_000
FACE_PIXELS_MIN = 32  # of a face's width


def within(name: str, value: object, low: int, high: int) -> int:
    """Return `value` as an int, or say which limit it is past."""
    try:
        number = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        raise InvalidInputError(f"{name} must be a whole number, received {value!r}") from None
    if not low <= number <= high:
        raise LimitError(f"{name} must be from {low:,} to {high:,}, received {number:,}")
    return number
