"""Translate between snapshots and the catalog's values: write what differs, and load what is named."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from veildex import limits
from veildex.errors import DamageError, FolderError
from veildex.templates import TemplateFormat
from veildex_server.storage import blocks, keys, strangers, tails
from veildex_server.storage.catalog import verified
from veildex_server.storage.damage import naming, require
from veildex_server.storage.segment import Segment, bitmap, file_name
from veildex_server.storage.state import Calibration, Collection, Gallery, State

FORMAT_VERSION = 2
_DEAD_PAGE_BYTES = 4096

Stored = Mapping[bytes, bytes]  # the catalog's values, not yet verified


def meta(state: State, commit: int) -> bytes:
    values = {
        "version": FORMAT_VERSION,
        "commit": commit,
        "galleries": len(state.galleries),
        "next_enrolment": state.next_enrolment,
        "unerased_since": state.unerased_since,
    }
    return json.dumps(values).encode()


def read_meta(stored: bytes | None) -> Any:
    with naming("has a first record that"):
        values = json.loads(verified(keys.META, stored))
        require_known_version(values["version"], "the data folder")
        for name in ("commit", "galleries", "next_enrolment"):
            whole(values[name])
        require(isinstance(values["unerased_since"], float | None))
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
        {"format": each.format.to_dict(), "threshold": each.threshold, "calibration": each.calibration}
        for each in gallery.collections
    ]
    settings = {name: getattr(gallery, name) for name in ("name", "id", "pattern_bits", "tree", "subjects")}
    return settings | {"collections": collections}


def _calibration(values: Sequence[Any]) -> Calibration:
    fpir, capacities = float(values[0]), [whole(each) for each in values[1]]
    if len(values) == 2:  # Format 1 did not record the size. The first capacity is at least that.
        return Calibration(fpir, capacities, capacities[0] if capacities else 1)
    return Calibration(fpir, capacities, whole(values[2]), bool(values[3]))


def _collection(values: Mapping[str, Any]) -> Collection:
    format, threshold = TemplateFormat.from_dict(values["format"]), values["threshold"]
    require(all(isinstance(value, int) for value in (format.per_subject, *format.parameters.values())))
    calibration = None if values["calibration"] is None else _calibration(values["calibration"])
    return Collection(format, None if threshold is None else whole(threshold, 0, format.symbols), calibration)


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
        values["strangers"] = {"number": kept.number, "checksum": kept.checksum}
    return json.dumps(values).encode()


def changes(old: State, new: State) -> tuple[dict[bytes, bytes | None], list[Segment | strangers.Strangers]]:
    """The values that turn one state into the next, and the files that it no longer has."""
    values: dict[bytes, bytes | None] = {}
    retired: list[Segment | strangers.Strangers] = []
    for name in old.galleries.keys() | new.galleries.keys():
        before, after = old.galleries.get(name), new.galleries.get(name)
        if after is before or (after and after.damage):  # Damage is found again at each start, or mended.
            continue
        values[keys.gallery(name)] = _record(after) if after else None
        earlier = _segments(before)
        for number, segment in _segments(after).items():
            values.update(_values(segment, earlier.get(number)))
        kept = {file.number for file in after.files()} if after else set()
        retired += [file for file in before.files() if file.number not in kept] if before else []
    return values, retired


def _load_segment(
    folder: Path, entry: Mapping[str, Any], format: TemplateFormat, pattern_bits: int, stored: Stored
) -> Segment:
    number = entry["number"]

    def array(key: bytes, dtype: Any) -> Any:
        with naming("has a record that"):
            return np.frombuffer(verified(key, stored.get(key)), dtype)

    if "checksum" in entry:
        nodes = np.array([array(keys.nodes(number, tree), "<u4") for tree in range(entry["trees"])])
        segment = blocks.read(folder, number, format, array(keys.bins(number), "<u4"), nodes)
        require(segment.patterns.max() < 1 << pattern_bits)
    else:
        segment = tails.read(folder, number, entry["bytes"], format, pattern_bits)
    dead = bitmap(len(segment.rows))
    for page, start in enumerate(range(0, len(dead), _DEAD_PAGE_BYTES)):
        if keys.dead(number, page) in stored:
            bits = array(keys.dead(number, page), np.uint8)[: len(dead) - start]
            dead[start : start + len(bits)] = bits
    if count := int(np.bitwise_count(dead).sum()):
        segment = replace(segment, dead=dead, dead_count=count)
        require(len(segment.live_rows()) == segment.live_count)
    require(_entry(entry["collection"], segment) == entry, "does not agree with the catalog")
    return segment


def _with_strangers(folder: Path, gallery: Gallery, entry: Mapping[str, Any]) -> Gallery:
    with naming("its record"):
        number, checksum = whole(entry["number"]), entry["checksum"]
    with naming(strangers.file_name(number)):
        kept = strangers.read(folder, number, gallery.collections[0].format)
        require(kept.checksum == checksum, "does not agree with the catalog")
    return gallery.with_collection(0, replace(gallery.collections[0], strangers=kept))


def load_gallery(folder: Path, key: bytes, stored: Stored) -> Gallery:
    """Verify and open a gallery's files. If any is damaged, the gallery comes back empty and says so."""
    try:
        with naming("its record"):
            values = json.loads(verified(key, stored.get(key)))
            gallery = from_description(values)
            require(keys.gallery(gallery.name) == key)
            entries = {file_name(whole(e["number"]), is_block="checksum" in e): e for e in values["segments"]}
            for entry in entries.values():
                whole(entry["collection"], 0, len(gallery.collections) - 1)
        for name, entry in entries.items():
            collection = gallery.collections[entry["collection"]]
            with naming(name):
                segment = _load_segment(folder, entry, collection.format, gallery.pattern_bits, stored)
            gallery = gallery.with_collection(entry["collection"], collection.with_segments([], [segment]))
        if "strangers" in values:
            gallery = _with_strangers(folder, gallery, values["strangers"])
    except DamageError as error:
        return Gallery(keys.gallery_name(key), 0, False, (), damage=str(error))
    return gallery
