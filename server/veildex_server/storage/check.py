"""The invariants of a gallery whose files have passed their checksums. No message names a subject."""

from collections.abc import Iterator

import numpy as np

from veildex import moments
from veildex.templates import TemplateFormat
from veildex_server.kernels.jit import Codes, Words
from veildex_server.kernels.patterns import most_frequent
from veildex_server.storage import blocks
from veildex_server.storage.details import DECODERS, DETAIL_COLUMNS, decode_time
from veildex_server.storage.rows import ENROLLED_AT
from veildex_server.storage.segment import Segment
from veildex_server.storage.state import Gallery, distinct_subjects
from veildex_server.storage.texts import Texts


def _block_problems(segment: Segment, format: TemplateFormat, pattern_bits: int) -> Iterator[str]:
    rows, block = segment.rows, segment.block
    assert block

    def pieces(count: int) -> Iterator[Words]:
        return (rows.source[at : at + count] for at in range(0, len(rows), count))

    subjects = Texts(rows.subjects.codes, rows.subjects.offsets, rows.subjects.data).canonical()
    if not np.array_equal(subjects.data, rows.subjects.data):
        yield "has a subject table that is not sorted, or has strays"
    if not np.array_equal(segment.by_subject, subjects.order()):
        yield "has a wrong index by subject"
    binned = segment.patterns.repeat(np.diff(block.bin_starts))
    if not np.array_equal(binned, most_frequent(rows.source, format.bits, pattern_bits)):
        yield "has rows in the wrong bin"
    at = 0
    for stripe in blocks.stripes(pieces, len(rows), format.bits):
        if not np.array_equal(stripe.ravel(), block.planes[at : at + stripe.size]):
            yield "has bit planes that do not match its rows"
            break
        at += stripe.size
    if tree := block.tree:
        nodes: list[Codes] = []
        leaves = blocks.plant(pieces, tree.symbols, format.symbol_bits, nodes)
        if not all(map(np.array_equal, leaves, tree.leaves)) or not np.array_equal(nodes, tree.nodes):
            yield "has a tree that does not match its rows"


def _is_well_formed(name: str, text: str) -> bool:
    try:
        if name in ("expires_at", ENROLLED_AT):
            return 0 <= decode_time(text) <= moments.SECONDS_MAX
        value = DECODERS[name](text)
        texts = value.values() if name == "attributes" else () if name == "suspended" else value
        return all(isinstance(each, str) for each in texts)
    except (ValueError, TypeError, AttributeError, RecursionError):
        return False


def problems(gallery: Gallery, next_enrolment: int) -> Iterator[str]:
    for index, segment in gallery.segments():
        if segment.block:
            found = _block_problems(segment, gallery.collections[index].format, gallery.pattern_bits)
            yield from (f"{segment.file_name} {problem}" for problem in found)
    yield from row_problems(gallery, next_enrolment)


def row_problems(gallery: Gallery, next_enrolment: int) -> Iterator[str]:
    """Those that are not of an index."""
    segments = [segment for _, segment in gallery.segments()]
    for segment in segments:
        for name, column in segment.rows.columns.items():
            if not all(_is_well_formed(name, text) for text in column.table()):
                yield f"{segment.file_name} has malformed {name}"
                return
    subjects = distinct_subjects(segments)
    if subjects.entries != gallery.subjects:
        yield f"its record counts {gallery.subjects} subjects, and its rows hold {subjects.entries}"
    if not len(subjects):
        return
    live = [segment.rows.take(segment.live_rows()) for segment in segments]
    enrolments = np.sort(np.concatenate([rows.enrolments for rows in live]))
    if enrolments[0] < 1 or enrolments[-1] >= next_enrolment or not np.diff(enrolments).all():
        yield "an enrolment id is used twice, or could be"
    for name in DETAIL_COLUMNS:
        codes = Texts.concatenate([rows.column(name) for rows in live]).canonical().codes
        settled = np.empty(subjects.entries, np.uint32)
        settled[subjects.codes] = codes
        if not np.array_equal(settled[subjects.codes], codes):
            yield f"the rows of a subject disagree on {name!r}"
    if gallery.mentioning("aliases", subjects):
        yield "an id is both a subject's and an alias"
