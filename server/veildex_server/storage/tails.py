"""Tails: small files that take a gallery's newest rows, a bundle for each write, until they are sealed.

Each bundle starts on a page of its own, so an append never rewrites a page with acknowledged rows.
The catalog says how many bytes of a tail count. Its rows are kept in memory.
"""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from veildex.templates import TemplateFormat
from veildex_server.kernels.patterns import most_frequent
from veildex_server.storage import bundle, disk
from veildex_server.storage.damage import require
from veildex_server.storage.rows import StoredRows
from veildex_server.storage.segment import Segment, bitmap, file_name

PAGE_BYTES = 4096
_BYTES_MAX = 1024 * PAGE_BYTES
_ROWS_MAX = 2048  # Every search compares them all in full.
_TEMPLATE_BYTES_MAX = 1 << 19
_PREALLOCATED_BYTES_MAX = 1 << 18


def capacity(format: TemplateFormat) -> int:
    return min(_ROWS_MAX, _TEMPLATE_BYTES_MAX // format.row_bytes)


def in_memory(
    number: int, size_bytes: int, rows: StoredRows, format: TemplateFormat, pattern_bits: int
) -> Segment:
    """A searchable segment of detached rows."""
    patterns = most_frequent(rows.source, format.bits, pattern_bits)
    return Segment(number, size_bytes, rows, rows.subjects.canonical().order(), patterns)


def _facts(format: TemplateFormat, number: int, offset: int) -> dict[str, object]:
    """A bundle says where it belongs, so that one in another's place is noticed."""
    return {"format_id": format.id, "number": number, "offset": offset}


def _record(rows: StoredRows, format: TemplateFormat, number: int, offset: int) -> tuple[StoredRows, bytes]:
    """The rows as they are stored, and their bundle padded to whole pages."""
    rows = rows.with_subjects(rows.subjects.canonical()).detached()
    return rows, bundle.pack(_facts(format, number, offset), rows.sections(), PAGE_BYTES)


def _joined(tail: Segment | None, added: Segment) -> Segment:
    if tail is None:
        return added
    subjects = added.rows.subjects.canonical()
    insert_before = tail.locate(subjects)[1][subjects.codes[added.by_subject]]
    return Segment(
        tail.number,
        tail.size_bytes + added.size_bytes,
        StoredRows.concatenate([tail.rows, added.rows]),
        np.insert(tail.by_subject, insert_before, added.by_subject + len(tail.rows)),
        np.concatenate((tail.patterns, added.patterns)),
        bundles=tail.bundles + added.bundles,
        dead=None if tail.dead is None else bitmap(len(tail.rows) + len(added.rows), tail.dead),
        dead_count=tail.dead_count,
    )


def append(
    tail: Segment | None, number: int, rows: StoredRows, format: TemplateFormat, pattern_bits: int
) -> tuple[Segment, bytes]:
    """The tail with more rows, or a new one, and the bytes that its file must gain."""
    rows, record = _record(rows, format, number, tail.size_bytes if tail else 0)
    grown = _joined(tail, in_memory(number, len(record), rows, format, pattern_bits))
    has_room = len(grown.rows) < capacity(format) and grown.size_bytes < _BYTES_MAX
    return replace(grown, appendable=has_room), record


def write_closed(
    folder: Path, number: int, rows: StoredRows, format: TemplateFormat, pattern_bits: int
) -> Segment:
    """Write a synced tail that takes no more rows, for those that are too few to be worth a block."""
    rows, record = _record(rows, format, number, 0)
    with disk.new_file(folder / file_name(number, is_block=False)) as file:
        file.write(record)
    return in_memory(number, len(record), rows, format, pattern_bits)


def write(path: Path, offset: int, data: bytes) -> None:
    """Append durably. Zeros written ahead spare most syncs a change of the file's size."""
    with open(path, "r+b", opener=disk.private) as file:
        end = offset + len(data)
        ahead = min(end, _PREALLOCATED_BYTES_MAX) if end > os.fstat(file.fileno()).st_size else 0
        disk.failpoint("tail.before_write")
        file.seek(offset)
        file.write(data + bytes(ahead))
        file.flush()
        disk.failpoint("tail.before_sync")
        os.fsync(file.fileno())


def read(
    folder: Path,
    number: int,
    size_bytes: int,
    format: TemplateFormat,
    pattern_bits: int,
    known: Segment | None = None,
) -> Segment:
    """Verify and load a tail, or what it has gained since it was `known`.

    It takes no more rows: after a restart or a change of leader, writes start a new one.
    """
    start = known.size_bytes if known else 0
    with (folder / file_name(number, is_block=False)).open("rb") as file:
        file.seek(start)
        data = memoryview(file.read(min(size_bytes - start, os.fstat(file.fileno()).st_size)))
    parts, offset = [], 0
    while offset < size_bytes - start:
        record = bundle.read(data[offset:])
        is_in_place = record.facts == _facts(format, number, start + offset)
        require(is_in_place, "is not the tail that the catalog describes")
        parts.append(StoredRows.from_sections(record.sections, format.bits))
        offset += record.size + -record.size % PAGE_BYTES
    require(parts)
    added = in_memory(number, offset, StoredRows.concatenate(parts), format, pattern_bits)
    return _joined(known, replace(added, bundles=len(parts)))
