"""The one container of stored arrays: a block is a bundle, and a tail or a backup is a run of them.

header    64 bytes: magic, then as little-endian u64 the bundle's size, the table's offset, and the
          XXH3-64 of all that follows the header; then zeros
sections  little-endian arrays, each starting on a multiple of 64 bytes
table     JSON: {"facts": ..., "sections": {name: [offset, bytes]}}
"""

import io
import json
import mmap
import struct
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from veildex_server.storage import disk
from veildex_server.storage.damage import require

HEADER = struct.Struct("<8sQQQ32s")
_MAGIC, _SPARE = b"veildex1", bytes(32)
_ALIGNMENT = 64
_RESIDENT_BYTES_MAX = 1 << 25
# By the last part of a section's name.
_TYPES = {
    **dict.fromkeys(("templates", "planes"), "<u8"),
    **dict.fromkeys(("enrolments", "offsets"), "<i8"),
    **dict.fromkeys(("codes", "by_subject", "tree_symbols", "leaves"), "<u4"),
    "data": "u1",
}

Section = NDArray[Any] | Iterable[NDArray[Any]]


class Bundle(NamedTuple):
    facts: Any
    sections: dict[str, NDArray[Any]]
    size: int
    checksum: int


def write(file: IO[bytes], facts: Any, sections: Mapping[str, Section]) -> None:
    """Write a bundle to an empty file. A large section can come as an iterator of pieces."""
    digest, table, size = xxhash.xxh3_64(), {}, file.write(bytes(HEADER.size))

    def add(data: Any) -> int:
        digest.update(data)
        if isinstance(file, io.BytesIO):
            return file.write(data)
        # Written a whole huge page at a time, a file is cached and mapped in such pages.
        rest = memoryview(data).cast("B") if len(data) else b""
        cuts = [0, *range(-size % disk.HUGE_PAGE_BYTES, len(rest), disk.HUGE_PAGE_BYTES), len(rest)]
        return sum(file.write(rest[start:end]) for start, end in pairwise(cuts))

    for name, section in sections.items():
        start = size
        for piece in [section] if isinstance(section, np.ndarray) else section:
            size += add(np.ascontiguousarray(piece).data)
        table[name] = [start, size - start]
        size += add(bytes(-size % _ALIGNMENT))
    total = size + add(json.dumps({"facts": facts, "sections": table}).encode())
    file.seek(0)
    file.write(HEADER.pack(_MAGIC, total, size, digest.intdigest(), _SPARE))


def pack(facts: Any, sections: Mapping[str, Section], alignment: int = 1) -> bytes:
    """With zeros after it, up to a multiple of `alignment`."""
    file = io.BytesIO()
    write(file, facts, sections)
    file.write(bytes(-file.seek(0, io.SEEK_END) % alignment))
    return file.getvalue()


def read_header(data: bytes | memoryview) -> tuple[int, int, int]:
    """The size, the table's offset and the checksum."""
    require(len(data) >= HEADER.size, "is cut short")
    magic, size, table_at, checksum, spare = HEADER.unpack_from(data)
    require(magic == _MAGIC, "has a damaged header, or is another kind of file")
    require(spare == _SPARE and HEADER.size <= table_at < size, "has a damaged header")
    return size, table_at, checksum


def _checksum(data: memoryview) -> int:
    """Lets go of a large map's pages on the way. They stay cached, but no longer count against us."""
    digest = xxhash.xxh3_64()
    for at in range(0, len(data), _RESIDENT_BYTES_MAX):
        if at and isinstance(data.obj, mmap.mmap):
            data.obj.madvise(mmap.MADV_DONTNEED)
        digest.update(data[at : at + _RESIDENT_BYTES_MAX])
    return digest.intdigest()


def read(data: memoryview) -> Bundle:
    """Verify the bundle that `data` starts with, and view its arrays. Call it under `damage.naming`."""
    size, table_at, checksum = read_header(data)
    require(size <= len(data), "is cut short")
    require(_checksum(data[HEADER.size : size]) == checksum, "fails its checksum")
    table, sections = json.loads(bytes(data[table_at:size])), {}
    for name, (start, length) in table["sections"].items():
        require(HEADER.size <= start <= start + length <= table_at and start % _ALIGNMENT == 0)
        sections[name] = np.frombuffer(data[start : start + length], _TYPES[name.rpartition(".")[2]])
    return Bundle(table["facts"], sections, size, checksum)
