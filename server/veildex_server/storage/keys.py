"""Every LMDB key in the catalog. Changing one changes the on-disk format.

Integers are big-endian, so a segment's keys are one range. Every value starts with the XXH3-64 of its
key and the rest of the value. Nothing personal belongs here: LMDB cannot erase.

    key                              value
    "m"                              JSON: format version, commit number, gallery count, next enrolment id
    "g" name                         JSON: a gallery's settings, live formats and segments
    "s" number u64, "b"              a block's bins: its patterns, the first row of each, its row count (u32)
    "s" number u64, "d", page u32    4,096 bytes of the bitmap of a segment's dead rows
    "s" number u64, "t", tree u32    the nodes of one of a block's trees (u32)
    "q" commit u64                   the receipts of that commit's requests, until they are archived
    "r" hash of a request id         one receipt, as format 1 kept them

A cluster's member has three more. Only the first is the same on every member.

    "t"                              the tokens' hashes, as in tokens.json
    "n"                              JSON: the member's name, and the folder's random id
    "p"                              the changes of a commit that is prepared, and may not be decided yet
"""

import struct

META = b"m"
GALLERIES = b"g"
SEGMENTS = b"s"
RECEIPTS = b"q"
FORMAT_1_RECEIPT = b"r"
TOKENS = b"t"
MEMBER = b"n"
PREPARED = b"p"


def gallery(name: str) -> bytes:
    return GALLERIES + name.encode()


def gallery_name(key: bytes) -> str:
    return key[len(GALLERIES) :].decode(errors="replace")


def segment(number: int) -> bytes:
    return SEGMENTS + struct.pack(">Q", number)


def segment_number(key: bytes) -> int:
    return int.from_bytes(key[len(SEGMENTS) :][:8])


def bins(number: int) -> bytes:
    return segment(number) + b"b"


def dead(number: int, page: int) -> bytes:
    return segment(number) + struct.pack(">cI", b"d", page)


def nodes(number: int, tree: int) -> bytes:
    return segment(number) + struct.pack(">cI", b"t", tree)


def receipts(commit: int) -> bytes:
    return RECEIPTS + struct.pack(">Q", commit)
