"""The rules for names, subject ids and details. The server enforces them; a client may look ahead."""

import unicodedata
from collections.abc import Mapping, Sequence

from veildex import limits
from veildex.errors import InvalidInputError


def normal(text: str) -> str:
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def name(text: str, kind: str) -> str:
    """Of a gallery or a group."""
    text = normal(text)
    limits.within(f"the bytes of a {kind}'s name", len(text.encode()), 1, limits.NAME_BYTES_MAX)
    if not text.isprintable():
        raise InvalidInputError(f"a {kind}'s name must be printable, received {text!r}")
    return text


def subject(id: str, row: int | None = None) -> str:
    id, what = normal(id), "the subject id" if row is None else f"the subject id in row {row}"
    if "\0" in id:
        raise InvalidInputError(f"{what} holds a NUL character")
    limits.within(f"the bytes of {what}", len(id.encode()), 1, limits.SUBJECT_BYTES_MAX)
    return id


def groups(names: Sequence[str]) -> tuple[str, ...]:
    limits.within("the number of groups", len(names), 0, limits.SUBJECT_GROUPS_MAX)
    return tuple(sorted({name(each, "group") for each in names}))


def attributes(values: Mapping[str, str]) -> dict[str, str]:
    limits.within("the number of attributes", len(values), 0, limits.SUBJECT_ATTRIBUTES_MAX)
    ordered = dict(sorted(values.items()))
    size = len("".join([*ordered, *ordered.values()]).encode())
    limits.within("the bytes of a subject's attributes", size, 0, limits.ATTRIBUTE_BYTES_MAX)
    return ordered
