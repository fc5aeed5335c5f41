"""A plain reader of bundles and backups, written from docs/formats.md and sharing no code with the server."""

import json
import struct

import numpy as np
import xxhash

HEADER = struct.Struct("<8sQQQ32x")
BACKUP_ALIGNMENT, TAIL_ALIGNMENT = 8, 4096
DECODERS = {
    "groups": str.split,
    "attributes": lambda text: json.loads(text or "{}"),
    "suspended": bool,
    "expires_at": lambda text: float(text) if text else None,
    "aliases": lambda text: json.loads(text or "[]"),
    "distinct_from": lambda text: json.loads(text or "[]"),
}


def bundles(data, alignment=BACKUP_ALIGNMENT):
    """The facts of each, and its sections as bytes."""
    found = []
    while any(data[:8]):
        magic, size, table_at, checksum = HEADER.unpack_from(data)
        assert (magic, checksum) == (b"veildex1", xxhash.xxh3_64_intdigest(data[HEADER.size : size]))
        table = json.loads(data[table_at:size])
        sections = {name: data[at : at + length] for name, (at, length) in table["sections"].items()}
        found.append((table["facts"], sections))
        data = data[size + -size % alignment :]
    return found


def column(sections, name, count):
    entries = sections.get(f"{name}.data", b"\0").decode().split("\0")
    return [entries[code] for code in np.frombuffer(sections.get(f"{name}.codes", bytes(4 * count)), "<u4")]


def rows(sections):
    """Each row's template with its padding, enrolment id, subject and details."""
    enrolments = np.frombuffer(sections["enrolments"], "<i8").tolist()
    count = len(enrolments)
    templates = [row.tobytes() for row in np.frombuffer(sections["templates"], "u1").reshape(count, -1)]
    texts = [column(sections, name, count) for name in ("subjects", *DECODERS)]
    for template, enrolment, subject, *details in zip(templates, enrolments, *texts, strict=True):
        decoded = (decode(text) for decode, text in zip(DECODERS.values(), details, strict=True))
        yield template, enrolment, subject, *decoded
