"""Moments, as callers give them and as they travel: in Unix seconds, where 0 is never."""

from datetime import UTC, datetime
from typing import Literal

from veildex.errors import InvalidInputError

NEVER: Literal["never"] = "never"
SECONDS_MAX = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC).timestamp()

Expiry = datetime | float | Literal["never"]  # A datetime with no zone is local time, as elsewhere in Python.


def checked(seconds: float) -> float:
    if not 0 <= seconds <= SECONDS_MAX:
        raise InvalidInputError(f"expected a moment from 1970 to 9999 in Unix seconds, received {seconds}")
    return seconds


def to_seconds(moment: Expiry | None) -> float | None:
    if isinstance(moment, datetime):
        try:  # People write the last day of 9999 for no end, and a zone may carry that past the year.
            return min(moment.timestamp(), SECONDS_MAX) or 1.0
        except (ValueError, OverflowError):
            raise InvalidInputError(f"expected a moment from 1970 to 9999, received {moment}") from None
    if isinstance(moment, int | float) and not isinstance(moment, bool) and moment > 0:
        return float(moment)
    if moment is None or moment == NEVER:
        return None if moment is None else 0.0
    raise InvalidInputError(
        f"expected a datetime, Unix seconds or {NEVER!r} as an expiry, received {moment!r}"
    )


def from_seconds(seconds: float | None) -> datetime | None:
    return datetime.fromtimestamp(seconds, UTC) if seconds else None
