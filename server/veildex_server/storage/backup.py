"""Backup files: a run of bundles with the live rows of every gallery, and no index.

The first bundle describes the galleries, each later one has some rows, and the last counts them all.
"""

import mmap
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from veildex.errors import DamageError, FolderError, InputFileError, InvalidInputError
from veildex_server.storage import blocks, bundle, disk, manifest
from veildex_server.storage.rows import Rows
from veildex_server.storage.state import State
from veildex_server.storage.store import Store

_PIECE_BYTES = 1 << 21

_Parts = dict[tuple[str, int], list[Rows]]  # by gallery and collection


def stream(state: State) -> Iterator[bytes]:
    galleries = [
        state.gallery(name) for name in sorted(state.galleries)
    ]  # Refuses rather than leave one out.
    facts = {"version": manifest.FORMAT_VERSION, "next_enrolment": state.next_enrolment}
    yield _padded(bundle.pack(facts | {"galleries": [manifest.describe(each) for each in galleries]}, {}))
    for gallery in galleries:
        for place, segment in gallery.segments():
            for rows in segment.live_pieces(_PIECE_BYTES // gallery.collections[place].format.row_bytes):
                yield _padded(bundle.pack({"gallery": gallery.name, "collection": place}, rows.sections()))
    yield bundle.pack({"rows": sum(gallery.templates for gallery in galleries)}, {})


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 8)


def parse(data: memoryview) -> tuple[State, _Parts]:
    """Verify a whole backup. The galleries come back without their rows."""
    bundles, offset = list[bundle.Bundle](), 0
    while offset < len(data) or not bundles:
        bundles.append(bundle.read(data[offset:]))
        offset += bundles[-1].size + -bundles[-1].size % 8
    try:
        manifest.require_known_version(bundles[0].facts["version"], "the backup")
        galleries = {each["name"]: manifest.from_description(each) for each in bundles[0].facts["galleries"]}
        state, parts = State(galleries, int(bundles[0].facts["next_enrolment"])), defaultdict(list)
        if "rows" not in bundles[-1].facts:
            raise DamageError("is cut short")
        for facts, sections, _, _ in bundles[1:-1]:
            format = galleries[facts["gallery"]].collections[facts["collection"]].format
            rows = Rows.from_sections(sections, format.bits)
            if not rows.is_well_formed() or not np.all(rows.enrolments < state.next_enrolment):
                raise DamageError("has malformed rows")
            parts[facts["gallery"], facts["collection"]].append(rows)
        if sum(len(rows) for each in parts.values() for rows in each) != bundles[-1].facts["rows"]:
            raise DamageError("lacks some of its rows")
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, InvalidInputError):
        raise DamageError("is not a veildex backup") from None
    return state, parts


def restore(path: Path, folder: Path) -> None:
    """Fill an unused data folder from a backup, whole or not at all."""
    try:
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) if path.stat().st_size else b""
        state, parts = parse(memoryview(data))
    except OSError as error:
        raise InputFileError(f"cannot read {path}: {error.strerror}") from None
    except DamageError as error:
        raise DamageError(f"the backup {path} {error}; nothing was restored") from None
    with closing(Store(folder)) as store, disk.clear_errors(folder):
        if store.state.galleries or store.state.next_enrolment > 1:
            raise FolderError(f"{folder} has been used as a data folder; restore into a new one")
        draft = store.draft(state)
        try:
            for (name, place), pieces in parts.items():
                step = max(
                    blocks.capacity(state.galleries[name].collections[place].format) // max(map(len, pieces)),
                    1,
                )
                for at in range(0, len(pieces), step):
                    draft.mutate(
                        draft.state.gallery(name), add=[(place, rows) for rows in pieces[at : at + step]]
                    )
            store.commit([draft])
        finally:
            store.discard([draft])
