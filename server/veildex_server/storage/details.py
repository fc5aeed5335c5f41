"""A subject's details, and the text that each is stored as. No other module knows that encoding.

groups         "\\n" before and after each name, or empty
attributes     a JSON object, or empty
suspended      "1" or empty
expires_at     Unix seconds, or empty
aliases        a JSON list of ids, or empty
distinct_from  the same
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from veildex_server.storage.texts import Texts

_SUSPENDED = "1"
NEVER = 0.0


class Details(NamedTuple):
    """In a write, a field that is None stays as it is. Tuples are sorted."""

    groups: tuple[str, ...] | None = None
    attributes: Mapping[str, str] | None = None
    suspended: bool | None = None
    expires_at: float | None = None
    aliases: tuple[str, ...] | None = None  # the ids that were merged into this one
    distinct_from: tuple[str, ...] | None = None  # Only one of two people who are marked has the other's id.

    def updated(self, given: "Details") -> "Details":
        return Details._make(old if new is None else new for old, new in zip(self, given, strict=True))


DETAIL_COLUMNS = Details._fields
NO_DETAILS = Details((), {}, False, NEVER, (), ())


def encode_groups(groups: Iterable[str]) -> str:
    lines = "".join(f"{name}\n" for name in groups)
    return f"\n{lines}" if lines else ""


def decode_groups(text: str) -> tuple[str, ...]:
    return tuple(text.split("\n")[1:-1])


def decode_attributes(text: str) -> dict[str, str]:
    attributes: dict[str, str] = json.loads(text) if text else {}
    return attributes


def _compact_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")) if value else ""


def encode_attribute_columns(columns: Mapping[str, Sequence[str]]) -> list[str]:
    """As `encode` would for each row, of a value by name where that is not empty."""
    quoted, members = json.encoder.encode_basestring, []
    for name in sorted(columns):
        start = f",{quoted(name)}:"
        members.append([value and start + quoted(value) for value in columns[name]])
    return [text and f"{{{text[1:]}}}" for text in map("".join, zip(*members, strict=True))]


def decode_ids(text: str) -> tuple[str, ...]:
    return tuple(json.loads(text)) if text else ()


def encode_time(moment: float) -> str:
    return repr(moment) if moment else ""


def decode_time(text: str) -> float:
    return float(text) if text else NEVER


_ENCODERS: dict[str, Callable[[Any], str]] = {
    "groups": encode_groups,
    "attributes": _compact_json,
    "suspended": lambda suspended: _SUSPENDED if suspended else "",
    "expires_at": encode_time,
    "aliases": _compact_json,
    "distinct_from": _compact_json,
}
DECODERS: dict[str, Callable[[str], Any]] = {
    "groups": decode_groups,
    "attributes": decode_attributes,
    "suspended": bool,
    "expires_at": decode_time,
    "aliases": decode_ids,
    "distinct_from": decode_ids,
}


def encode(details: Details) -> dict[str, str]:
    """The text for each column whose field is not None."""
    fields = zip(DETAIL_COLUMNS, details, strict=True)
    return {name: _ENCODERS[name](value) for name, value in fields if value is not None}


def decode(texts: Mapping[str, str]) -> Details:
    """The reverse of `encode`."""
    return Details(**{name: DECODERS[name](text) for name, text in texts.items() if name in DECODERS})


def in_group(groups: Texts, name: str) -> NDArray[np.bool_]:
    """For each row of a column of groups."""
    return groups.containing(encode_groups([name]))


def is_suspended(suspended: Texts) -> NDArray[np.bool_]:
    """For each row of a column of suspensions."""
    return suspended.containing(_SUSPENDED)


def may_be_suspended(suspended: Texts) -> bool:
    """Whether any row can be, told from the column's table alone."""
    return len(suspended.data) > suspended.entries  # Every entry has a NUL.


def group_names(groups: Texts) -> set[str]:
    """Those in a column's table, which may have more than its rows use."""
    return set(groups.data.tobytes().decode().replace("\0", "\n").split("\n")) - {""}
