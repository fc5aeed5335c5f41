"""Backup files: a run of bundles with the live rows of every gallery, and no index.

The first bundle describes the galleries, each later one has some rows or a calibration's strangers, and
the last counts them all.
"""

import mmap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from veildex.errors import DamageError, InputFileError
from veildex_server.kernels.jit import Words
from veildex_server.storage import blocks, bundle, check, manifest, strangers
from veildex_server.storage.damage import naming, require
from veildex_server.storage.draft import Draft
from veildex_server.storage.rows import StoredRows
from veildex_server.storage.segment import copying
from veildex_server.storage.state import Gallery, State

_ALIGNMENT = 8
_PIECE_BYTES = 1 << 20
_TIME_MAX = 1 << 36  # in Unix seconds: far off, but a date that Python can show


@dataclass
class Backup:
    """A backup that has been verified. Its rows view the file."""

    refusal: str  # how an error about it begins
    state: State  # the galleries, without their rows
    made_at: float | None  # in Unix seconds; format 1 did not record it
    missing: list[str]  # the damaged galleries that were left out
    rows: dict[tuple[str, int], list[StoredRows]] = field(default_factory=lambda: defaultdict(list))
    strangers: dict[str, Words] = field(default_factory=dict)


def damaged_galleries(state: State) -> list[str]:
    """Those known to be damaged, and those whose mapped files have rotted since they were verified."""
    names = []
    for name, gallery in sorted(state.galleries.items()):
        try:
            with copying(segment for _, segment in gallery.segments()):
                require(not gallery.damage)
        except DamageError:
            names.append(name)
    return names


def _bundles_of(gallery: Gallery) -> Iterator[bytes]:
    for index, segment in gallery.segments():
        piece_rows = _PIECE_BYTES // gallery.collections[index].format.row_bytes
        for rows in segment.pieces(segment.live_rows(), piece_rows):
            yield bundle.pack({"gallery": gallery.name, "collection": index}, rows.sections(), _ALIGNMENT)
    if kept := gallery.collections[0].strangers:
        yield bundle.pack({"strangers_of": gallery.name}, {"templates": kept.words}, _ALIGNMENT)


def stream(state: State, made_at: float, missing: Sequence[str] = ()) -> Iterator[bytes]:
    """The file's bytes. A damaged gallery that is not among `missing` raises."""
    galleries = [state.gallery(name) for name in sorted(state.galleries) if name not in missing]
    facts = {
        "version": manifest.FORMAT_VERSION,
        "made_at": made_at,
        "next_enrolment": state.next_enrolment,
        "galleries": [manifest.describe(gallery) for gallery in galleries],
        "missing": missing,
    }
    yield bundle.pack(facts, {}, _ALIGNMENT)
    for gallery in galleries:
        yield from _bundles_of(gallery)
    totals = {
        "rows": sum(gallery.templates for gallery in galleries),
        "strangers": sum(len(kept.words) for each in galleries if (kept := each.collections[0].strangers)),
    }
    yield bundle.pack(totals, {})


def _parse(data: memoryview, refusal: str) -> Backup:
    bundles: list[bundle.Bundle] = []
    offset = 0
    while offset < len(data) or not bundles:
        bundles.append(bundle.read(data[offset:]))
        offset += bundles[-1].size + -bundles[-1].size % _ALIGNMENT
    header, totals = bundles[0].facts, bundles[-1].facts
    require("galleries" in header, "is not a veildex backup")
    manifest.require_known_version(header["version"], "the backup")
    require("rows" in totals, "is cut short")
    galleries = {each["name"]: manifest.from_description(each) for each in header["galleries"]}
    state = State(galleries, manifest.whole(header["next_enrolment"], 1, 1 << 61))
    made_at = header.get("made_at")
    require(made_at is None or 0 <= made_at < _TIME_MAX)
    backup = Backup(refusal, state, made_at, [str(name) for name in header.get("missing", ())])

    for piece in bundles[1:-1]:
        if "strangers_of" in piece.facts:
            name = piece.facts["strangers_of"]
            backup.strangers[name] = strangers.words_in(piece, galleries[name].collections[0].format)
        else:
            name = piece.facts["gallery"]
            collections = galleries[name].collections
            index = manifest.whole(piece.facts["collection"], 0, len(collections) - 1)
            backup.rows[name, index].append(
                StoredRows.from_sections(piece.sections, collections[index].format.bits)
            )
    rows = sum(len(piece) for pieces in backup.rows.values() for piece in pieces)
    require(rows == totals["rows"], "lacks some of its rows")
    require(sum(map(len, backup.strangers.values())) == totals.get("strangers", 0), "lacks some of its rows")
    return backup


def read(path: Path) -> Backup:
    """Verify a whole backup."""
    try:
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) if path.stat().st_size else b""
    except OSError as error:
        raise InputFileError(f"cannot read {path}: {error.strerror}") from None
    refusal = f"nothing was restored: the backup {path}"
    with naming(refusal):
        return _parse(memoryview(data), refusal)


def fill(draft: Draft, backup: Backup) -> None:
    """Give a backup's rows to a draft of its state."""
    for (name, index), pieces in backup.rows.items():
        capacity = blocks.capacity(draft.state.gallery(name).collections[index].format)
        step = max(capacity // max(map(len, pieces)), 1)
        for first in range(0, len(pieces), step):
            draft.mutate(
                draft.state.gallery(name), add=[(index, rows) for rows in pieces[first : first + step]]
            )
    for name, words in backup.strangers.items():
        gallery = draft.state.gallery(name)
        kept = draft.keep_strangers(words, gallery.collections[0].format)
        draft.put(gallery.with_collection(0, replace(gallery.collections[0], strangers=kept)))
    for name, gallery in draft.state.galleries.items():
        for problem in check.row_problems(gallery, backup.state.next_enrolment):
            raise DamageError(f"{backup.refusal} is malformed in gallery {name!r}: {problem}")
