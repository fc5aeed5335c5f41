"""Catch a filter that misspells a group. A group exists only through its members, so it would find nobody."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from veildex.errors import InvalidInputError
from veildex_server.storage import details
from veildex_server.storage.segment import Segment
from veildex_server.storage.state import Gallery

_REMEMBERED_MAX = 256  # names, for each segment or snapshot
_SLIP_LETTERS_MIN = 5  # Shorter names are often one letter apart on purpose.


def _has_member(segment: Segment, name: str) -> bool:
    """Remembers a row that is a member, or that there is none. Rows only ever die."""
    members: dict[str, int | None] = segment.memo.setdefault("a member of", {})
    member = members.get(name, -1)
    if member is not None and (member < 0 or not segment.is_live(np.array([member]))[0]):
        rows = segment.live_among(np.flatnonzero(segment.in_groups([name])))
        if len(members) >= _REMEMBERED_MAX:
            members.clear()
        member = members[name] = int(rows[-1]) if len(rows) else None
    return member is not None


def _has_members(gallery: Gallery, name: str) -> bool:
    return any(_has_member(segment, name) for _, segment in gallery.segments())


def _folded(name: str) -> str:
    """Without case, accents, spaces or punctuation. Digits keep what parts them, as in 1-12 and 11-2."""
    plain = "".join(each for each in unicodedata.normalize("NFKD", name.casefold()) if not _is_accent(each))
    return " ".join(re.findall(r"\d+|\D+", re.sub(r"(?<!\d)[\s_.-]+|[\s_.-]+(?!\d)", "", plain)))


def _is_accent(character: str) -> bool:
    return "\u0300" <= character <= "\u036f"


def _slips(name: str) -> Iterator[str]:
    """The name with one letter left out, or two neighbours swapped. Digits tell floors and doors apart."""
    for index, letter in enumerate(name if len(name) >= _SLIP_LETTERS_MIN else ""):
        if letter.isalpha():
            yield name[:index] + name[index + 1 :]
            yield name[:index] + name[index + 1 : index + 2] + letter + name[index + 2 :]


def _near_names(segment: Segment, name: str) -> list[tuple[bool, str]]:
    """The segment's groups that resemble a name, each after whether it takes a slip to get there."""
    near: dict[str, list[tuple[bool, str]]] = segment.memo.setdefault("groups near", {})
    found = near.get(name)
    if found is None:
        asked, found = _folded(name), []
        asked_slips = set(_slips(asked))
        for held in details.group_names(segment.rows.column("groups")):
            folded = _folded(held)
            if folded == asked or folded in asked_slips or asked in _slips(folded):
                found.append((folded != asked, held))
        if len(near) >= _REMEMBERED_MAX:
            near.clear()
        near[name] = found
    return found


def require_spelt_right(gallery: Gallery, names: Sequence[str]) -> None:
    """A slip of a letter counts only where the filter would otherwise find nobody at all."""
    empty = [name for name in names if not _has_members(gallery, name)]
    for name in empty:
        near = {each for _, segment in gallery.segments() for each in _near_names(segment, name)}
        for by_slip, meant in sorted(near):
            excused = meant in names or (by_slip and len(empty) < len(names))
            if not excused and _has_members(gallery, meant):
                raise InvalidInputError(
                    f"nobody in gallery {gallery.name!r} is in the group {name!r}; did you mean {meant!r}?"
                )
