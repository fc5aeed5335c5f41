"""Backup files: a run of bundles with the live rows of every gallery, and no index.

The first bundle describes the galleries, each later one has some rows, and the last counts them all.
"""

import mmap
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from veildex.errors import DamageError, FolderError, InputFileError
from veildex_server.storage import blocks, bundle, check, disk, manifest
from veildex_server.storage.damage import naming, require
from veildex_server.storage.draft import Draft
from veildex_server.storage.rows import Rows
from veildex_server.storage.state import State
from veildex_server.storage.store import Store

_PIECE_BYTES = 1 << 21

_Parts = dict[tuple[str, int], list[Rows]]  # by gallery and collection


def stream(state: State) -> Iterator[bytes]:
    galleries = [state.gallery(name) for name in sorted(state.galleries)]  # Raises for a damaged one.
    facts = {"version": manifest.FORMAT_VERSION, "next_enrolment": state.next_enrolment}
    yield _padded(bundle.pack(facts | {"galleries": [manifest.describe(each) for each in galleries]}, {}))
    for gallery in galleries:
        for place, segment in gallery.segments():
            for rows in segment.live_pieces(_PIECE_BYTES // gallery.collections[place].format.row_bytes):
                yield _padded(bundle.pack({"gallery": gallery.name, "collection": place}, rows.sections()))
    yield bundle.pack({"rows": sum(gallery.templates for gallery in galleries)}, {})


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 8)


def _parse(data: memoryview) -> tuple[State, _Parts]:
    """Verify a whole backup. The galleries come back without their rows."""
    bundles, offset = list[bundle.Bundle](), 0
    while offset < len(data) or not bundles:
        bundles.append(bundle.read(data[offset:]))
        offset += bundles[-1].size + -bundles[-1].size % 8
    require("galleries" in bundles[0].facts, "is not a veildex backup")
    manifest.require_known_version(bundles[0].facts["version"], "the backup")
    require("rows" in bundles[-1].facts, "is cut short")
    galleries = {each["name"]: manifest.from_description(each) for each in bundles[0].facts["galleries"]}
    parts: _Parts = defaultdict(list)
    for facts, sections, _, _ in bundles[1:-1]:
        collections = galleries[facts["gallery"]].collections
        place = manifest.whole(facts["collection"], 0, len(collections) - 1)
        parts[facts["gallery"], place].append(Rows.from_sections(sections, collections[place].format.bits))
    count = sum(len(rows) for each in parts.values() for rows in each)
    require(count == bundles[-1].facts["rows"], "lacks some of its rows")
    return State(galleries, manifest.whole(bundles[0].facts["next_enrolment"], 1)), parts


def _fill(draft: Draft, parts: _Parts) -> None:
    for (name, place), pieces in parts.items():
        capacity = blocks.capacity(draft.state.gallery(name).collections[place].format)
        step = max(capacity // max(map(len, pieces)), 1)
        for at in range(0, len(pieces), step):
            draft.mutate(draft.state.gallery(name), add=[(place, rows) for rows in pieces[at : at + step]])


def restore(path: Path, folder: Path) -> None:
    """Fill an unused data folder from a backup, whole or not at all."""
    try:
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) if path.stat().st_size else b""
    except OSError as error:
        raise InputFileError(f"cannot read {path}: {error.strerror}") from None
    refusal = f"nothing was restored: the backup {path}"
    with naming(refusal):
        state, parts = _parse(memoryview(data))
    with closing(Store(folder)) as store, disk.clear_errors(folder):
        if store.state.galleries or store.state.next_enrolment > 1:
            raise FolderError(f"{folder} has been used as a data folder; restore into a new one")
        draft = store.draft(state)
        try:
            _fill(draft, parts)
            for name, gallery in draft.state.galleries.items():
                for problem in check.row_problems(gallery, state.next_enrolment):
                    raise DamageError(f"{refusal} is malformed in gallery {name!r}: {problem}")
            store.commit([draft])
        finally:
            store.discard([draft])
