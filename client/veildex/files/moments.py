"""Read a moment as a person types it, or as a cell of a table holds it."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from typing import Any

import numpy as np

from veildex.errors import InvalidInputError
from veildex.files.cells import describe, to_text

# `fromisoformat` takes any character between date and time, and would read a count of seconds as a date.
_ISO = re.compile(r"(?P<day>\d{4}-\d\d-\d\d|\d{8})([T ](?P<time>\d.*))?", re.I | re.A)
_DAY_OR_MONTH_FIRST = re.compile(r"\d\d?[-./]\d\d?[-./]\d\d")
_EXPECTED = "expected a moment as 2027-04-03, 2027-04-03T17:30 or 2027-04-03T17:30+02:00"
_LAST_MOMENT = datetime.max.replace(microsecond=0, tzinfo=UTC)


def parse_moment(text: str) -> datetime:
    """An ISO 8601 date or time, in UTC. With no offset it is local time; a bare date is that day's end."""
    text = text.strip()
    if re.match(r"0000|0001|1753|1899|1900|1970", text):  # where the calendars of databases begin
        raise InvalidInputError(f"{describe(text)} looks like a stand-in for no date; leave it empty")
    if match := _ISO.fullmatch(text):
        with suppress(ValueError, OverflowError):
            day = date.fromisoformat(match["day"])
            if day == date.max:  # how personnel systems say "never"; the day after does not exist
                return _LAST_MOMENT
            if match["time"]:
                return datetime.fromisoformat(text.upper()).astimezone(UTC)
            return datetime.combine(day + timedelta(days=1), time()).astimezone(UTC)
    is_ambiguous = _DAY_OR_MONTH_FIRST.match(text)
    cause = ", where either the day or the month could be first" if is_ambiguous else ""
    raise InvalidInputError(f"{_EXPECTED}, received {describe(text)}{cause}")


def to_moment(cell: Any) -> datetime | None:
    """None for an empty cell. The dates of Python and NumPy print as ISO 8601."""
    text = to_text(cell)
    # A column of dates may be stored as times with no zone, at midnight. Parquet's nanoseconds come as text.
    if isinstance(cell, datetime | np.datetime64) or text.endswith(":00.000000000"):
        text = re.sub(r"[T ]00:00(:00(\.0+)?)?$", "", text)
    return parse_moment(text) if text else None
