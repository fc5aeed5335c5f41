"""A subject's details, and the text that each is stored as. No other module knows that encoding.

groups      "\\n" before and after each name, or empty
attributes  a JSON object, or empty
suspended   "1" or empty
"""

import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from veildex_server.storage.texts import Texts

_SUSPENDED = "1"


class Details(NamedTuple):
    """In a write, a field that is None stays as it is."""

    groups: tuple[str, ...] | None = None  # sorted
    attributes: Mapping[str, str] | None = None
    suspended: bool | None = None


DETAIL_COLUMNS = Details._fields


def encode_groups(groups: Iterable[str]) -> str:
    lines = "".join(f"{name}\n" for name in groups)
    return f"\n{lines}" if lines else ""


def decode_groups(text: str) -> tuple[str, ...]:
    return tuple(text.split("\n")[1:-1])


def decode_attributes(text: str) -> dict[str, str]:
    attributes: dict[str, str] = json.loads(text) if text else {}
    return attributes


def encode(details: Details) -> dict[str, str]:
    """The text for each column whose field is not None."""
    texts = {}
    if details.groups is not None:
        texts["groups"] = encode_groups(details.groups)
    if details.attributes is not None:
        compact = json.dumps(details.attributes, ensure_ascii=False, separators=(",", ":"))
        texts["attributes"] = compact if details.attributes else ""
    if details.suspended is not None:
        texts["suspended"] = _SUSPENDED if details.suspended else ""
    return texts


def decode(groups: str, attributes: str, suspended: str) -> Details:
    return Details(decode_groups(groups), decode_attributes(attributes), bool(suspended))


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
