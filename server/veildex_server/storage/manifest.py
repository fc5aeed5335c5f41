"""Translate between snapshots and the catalog's values: write what differs, and load what is named."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from veildex import limits
from veildex.errors import DamageError, FolderError
from veildex.templates import TemplateFormat
from veildex_server.storage import blocks, keys, strangers, tails
from veildex_server.storage.catalog import verified
from veildex_server.storage.damage import naming, require
from veildex_server.storage.segment import Segment, bitmap, file_name
from veildex_server.storage.state import Collection, Gallery, Stamp, State, StoredCalibration

FORMAT_VERSION = 2
_DEAD_PAGE_BYTES = 4096

Changes = dict[bytes, bytes | None]  # values to put in the catalog, and None for each key to delete
File = Segment | strangers.Strangers


class Stored(Protocol):
    """The catalog's values, not yet verified."""

    def get(self, key: bytes, /) -> bytes | None: ...


class NamedFile(NamedTuple):
    """What a gallery's record says of a file."""

    name: str
    size_bytes: int
    checksum: int | None  # None for a tail, which may grow


def meta(state: State, commit: int, stamp: Stamp | None = None) -> bytes:
    values: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "commit": commit,
        "galleries": len(state.galleries),
        "next_enrolment": state.next_enrolment,
        "unerased_since": state.unerased_since,
    }
    if stamp:
        values["stamp"] = stamp._asdict()
    return json.dumps(values).encode()


def read_meta(stored: bytes | None) -> Any:
    with naming("has a first record that"):
        values = json.loads(verified(keys.META, stored))
        require_known_version(values["version"], "the data folder")
        for name in ("commit", "galleries", "next_enrolment"):
            whole(values[name])
        require(isinstance(values["unerased_since"], float | None))
        values["stamp"] = Stamp(**values["stamp"]) if "stamp" in values else None
    return values


def whole(value: object, low: int = 0, high: int = 1 << 62) -> int:
    return limits.within("a stored number", value, low, high)


def require_known_version(version: int, what: str) -> None:
    if whole(version, 1) > FORMAT_VERSION:
        raise FolderError(
            f"{what} has format {version}, and this release reads up to {FORMAT_VERSION}; upgrade veildex"
        )


def describe(gallery: Gallery) -> dict[str, Any]:
    """A gallery without its segments, as JSON values."""
    collections = [
        {
            "format": each.format.to_dict(),
            "threshold": each.threshold,
            "calibration": each.calibration,
            "renewals_from_templates": each.renewals_from_templates,
            "retired_keys": each.retired_keys,
        }
        for each in gallery.collections
    ]
    settings = {name: getattr(gallery, name) for name in ("name", "id", "pattern_bits", "tree", "subjects")}
    return settings | {"collections": collections}


def _calibration(values: Sequence[Any]) -> StoredCalibration:
    fpir, capacities = float(values[0]), [whole(each) for each in values[1]]
    if len(values) == 2:  # Format 1 did not record the size. The first capacity is at least that.
        return StoredCalibration(fpir, capacities, capacities[0] if capacities else 1)
    return StoredCalibration(fpir, capacities, whole(values[2]), bool(values[3]))


def _collection(values: Mapping[str, Any]) -> Collection:
    format, threshold = TemplateFormat.from_dict(values["format"]), values["threshold"]
    require(all(isinstance(value, int) for value in (format.per_subject, *format.parameters.values())))
    calibration = None if values["calibration"] is None else _calibration(values["calibration"])
    threshold = None if threshold is None else whole(threshold, 0, format.symbols)
    renewals = whole(values.get("renewals_from_templates", 0), 0, 1 << 31)
    retired_keys = tuple(map(str, values.get("retired_keys", ())))
    return Collection(
        format, threshold, calibration, renewals_from_templates=renewals, retired_keys=retired_keys
    )


def from_description(values: Mapping[str, Any]) -> Gallery:
    collections = tuple(map(_collection, values["collections"]))
    require(values["name"].isprintable() and len(collections) in (1, 2))
    pattern_bits = whole(values["pattern_bits"], 1, limits.PATTERN_BITS_MAX)
    subjects, id = whole(values["subjects"]), str(values.get("id", ""))
    return Gallery(values["name"], pattern_bits, bool(values["tree"]), collections, subjects, id=id)


def _entry(collection: int, segment: Segment) -> dict[str, Any]:
    """What the catalog knows of a segment, and so what its file must turn out to hold."""
    entry = {"collection": collection, "number": segment.number, "bytes": segment.size_bytes}
    entry |= {"rows": len(segment.rows), "dead": segment.dead_count}
    if block := segment.block:
        entry |= {"checksum": block.checksum, "trees": len(block.tree.nodes) if block.tree else 0}
    return entry


def _values(segment: Segment, before: Segment | None) -> Iterator[tuple[bytes, bytes]]:
    """A segment's own values, where they differ from those of an earlier form of it."""
    if before is None and (block := segment.block):
        yield keys.bins(segment.number), np.concatenate((segment.patterns, block.bin_starts)).tobytes()
        for tree, nodes in enumerate(block.tree.nodes if block.tree else ()):
            yield keys.nodes(segment.number, tree), nodes.tobytes()
    if segment.dead is not None and segment.dead_count != (before.dead_count if before else 0):
        changed = segment.dead ^ bitmap(len(segment.rows), before.dead if before else None)
        starts = np.arange(0, len(changed), _DEAD_PAGE_BYTES)
        for page in np.flatnonzero(np.bitwise_or.reduceat(changed, starts)).tolist():
            yield keys.dead(segment.number, page), segment.dead[starts[page] :][:_DEAD_PAGE_BYTES].tobytes()


def _segments(gallery: Gallery | None) -> dict[int, Segment]:
    return {segment.number: segment for _, segment in gallery.segments()} if gallery else {}


def _record(gallery: Gallery) -> bytes:
    values = describe(gallery) | {"segments": [_entry(*each) for each in gallery.segments()]}
    if kept := gallery.collections[0].strangers:  # The new format of a renewal cannot be calibrated.
        values["strangers"] = {"number": kept.number, "bytes": kept.size_bytes, "checksum": kept.checksum}
    return json.dumps(values).encode()


def _changed_galleries(old: State, new: State) -> Iterator[tuple[str, Gallery | None, Gallery | None]]:
    for name in old.galleries.keys() | new.galleries.keys():
        before, after = old.galleries.get(name), new.galleries.get(name)
        if after is not before and not (after and after.damage):  # Damage is found again at each start.
            yield name, before, after


def changes(old: State, new: State) -> Changes:
    """The values that turn one state into the next."""
    values: Changes = {} if new.tokens == old.tokens else {keys.TOKENS: new.tokens}
    for name, before, after in _changed_galleries(old, new):
        values[keys.gallery(name)] = _record(after) if after else None
        earlier = _segments(before)
        for number, segment in _segments(after).items():
            values.update(_values(segment, earlier.get(number)))
    return values


def retired(old: State, new: State) -> list[File]:
    """The files that one state has, and the next has not."""
    files: list[File] = []
    for _, before, after in _changed_galleries(old, new):
        kept = {file.number for file in after.files()} if after else set()
        files += [file for file in before.files() if file.number not in kept] if before else []
    return files


def named_files(values: Changes) -> Iterator[NamedFile]:
    """Those of every gallery that has its record among the values."""
    for key, value in values.items():
        if key.startswith(keys.GALLERIES) and value:
            record = json.loads(value)
            for entry in record["segments"]:
                name = file_name(entry["number"], is_block="checksum" in entry)
                yield NamedFile(name, entry["bytes"], entry.get("checksum"))
            if kept := record.get("strangers"):
                yield NamedFile(strangers.file_name(kept["number"]), kept["bytes"], kept["checksum"])


def _array(stored: Stored, key: bytes, dtype: Any) -> Any:
    with naming("has a record that"):
        return np.frombuffer(verified(key, stored.get(key)), dtype)


def _with_dead(segment: Segment, stored: Stored) -> Segment:
    rows = len(segment.rows)
    dead = bitmap(rows)
    for page, start in enumerate(range(0, len(dead), _DEAD_PAGE_BYTES)):
        key = keys.dead(segment.number, page)
        if stored.get(key) is not None:
            bits = _array(stored, key, np.uint8)[: len(dead) - start]
            dead[start : start + len(bits)] = bits
    past_the_end = np.unpackbits(dead[rows // 8 :], bitorder="little")[rows % 8 :]
    require(not past_the_end.any())
    count = int(np.bitwise_count(dead).sum())
    return replace(segment, dead=dead, dead_count=count) if count else segment


def _load_segment(
    folder: Path, entry: Mapping[str, Any], gallery: Gallery, stored: Stored, known: Segment | None
) -> Segment:
    number, format = entry["number"], gallery.collections[entry["collection"]].format
    if known and known.size_bytes == entry["bytes"]:
        segment = known
    elif "checksum" in entry:
        nodes = np.array([_array(stored, keys.nodes(number, tree), "<u4") for tree in range(entry["trees"])])
        segment = blocks.read(folder, number, format, _array(stored, keys.bins(number), "<u4"), nodes)
        require(segment.patterns.max() < 1 << gallery.pattern_bits)
    else:
        segment = tails.read(folder, number, entry["bytes"], format, gallery.pattern_bits, known)
    if not known or known.dead_count != entry["dead"]:  # Rows only ever die, so an equal count is enough.
        segment = _with_dead(segment, stored)
    require(_entry(entry["collection"], segment) == entry, "does not agree with the catalog")
    return segment


def _with_strangers(
    folder: Path, gallery: Gallery, entry: Mapping[str, Any], known: Gallery | None
) -> Gallery:
    with naming("its record"):
        number, checksum = whole(entry["number"]), entry["checksum"]
    kept = known.collections[0].strangers if known and known.collections else None
    with naming(strangers.file_name(number)):
        if not kept or kept.number != number:
            kept = strangers.read(folder, number, gallery.collections[0].format)
        require(kept.checksum == checksum, "does not agree with the catalog")
    return gallery.with_collection(0, replace(gallery.collections[0], strangers=kept))


def load_gallery(folder: Path, key: bytes, stored: Stored, known: Gallery | None = None) -> Gallery:
    """Verify and open a gallery's files. If any is damaged, the gallery comes back empty and says so.

    What an earlier form of the gallery has in memory is not read again.
    """
    try:
        with naming("its record"):
            values = json.loads(verified(key, stored.get(key)))
            gallery = from_description(values)
            require(keys.gallery(gallery.name) == key)
            entries = {file_name(whole(e["number"]), is_block="checksum" in e): e for e in values["segments"]}
            for entry in entries.values():
                whole(entry["collection"], 0, len(gallery.collections) - 1)
        known_segments = _segments(known)
        loaded: list[list[Segment]] = [[] for _ in gallery.collections]
        for name, entry in entries.items():
            with naming(name):
                segment = _load_segment(folder, entry, gallery, stored, known_segments.get(entry["number"]))
            loaded[entry["collection"]].append(segment)
        for index, segments in enumerate(loaded):
            gallery = gallery.with_collection(index, gallery.collections[index].with_segments([], segments))
        if "strangers" in values:
            gallery = _with_strangers(folder, gallery, values["strangers"], known)
    except DamageError as error:
        return Gallery(keys.gallery_name(key), 0, False, (), damage=str(error))
    return gallery
