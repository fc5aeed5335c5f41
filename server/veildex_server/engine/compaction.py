"""Rewrite segments as a block, beside the writer and the searches; and decide which need it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np

from veildex.errors import DamageError
from veildex_server.engine.writer import Writer
from veildex_server.storage import blocks, disk
from veildex_server.storage.draft import Draft
from veildex_server.storage.segment import Segment, copying
from veildex_server.storage.state import Collection, Gallery
from veildex_server.storage.store import Store

_SMALL_ROWS = 1 << 13  # A block under this is merged with every tail that is sealed.
_TIER_BLOCKS = 4  # So many blocks of about one size become one of the next.


def due(gallery: Gallery, collection: Collection) -> Iterator[list[Segment]]:
    """Sets of segments that should become one block, the most pressing first. Act on one and ask again."""
    sealed = [segment for segment in collection.segments if segment.block]
    if closed := [segment for segment in collection.segments if not segment.block and not segment.appendable]:
        yield closed + [block for block in sealed if block.live_count < _SMALL_ROWS]
    tiers = defaultdict(list)
    for block in sorted(sealed, key=lambda block: block.live_count):
        tiers[(block.live_count // _SMALL_ROWS * 2).bit_length() // 2].append(block)
    for tier in tiers.values():
        fitting = np.cumsum([block.live_count for block in tier]) <= blocks.capacity(collection.format)
        if fitting.sum() >= _TIER_BLOCKS:
            yield tier[: fitting.sum()]
    for segment in sealed:
        wants_tree = gallery.tree and len(segment.rows) >= blocks.TREE_ROWS_MIN
        if 3 * segment.dead_count > len(segment.rows) or wants_tree != bool(
            segment.block and segment.block.tree
        ):
            yield [segment]


def close_tails(draft: Draft, numbers: set[int]) -> None:
    """Make later writes start a new tail, so that these can be rewritten."""
    for name, gallery in draft.state.galleries.items():
        for place, segment in gallery.segments():
            if segment.number in numbers and segment.appendable:
                current, closed = draft.state.galleries[name], [replace(segment, appendable=False)]
                draft.put(
                    current.with_collection(place, current.collections[place].with_segments(closed, closed))
                )


def _copy(store: Store, gallery: Gallery, collection: Collection, old: Sequence[Segment]) -> list[Segment]:
    """The live rows as a new block, if there are any."""
    store.require_writable()
    parts = [segment.rows.take(segment.live_rows()) for segment in old if segment.live_count]
    with disk.clear_errors(store.folder), ExitStack() as undo:
        with copying(old):
            if not parts:
                return []
            disk.require_room(store.folder, 2 * sum(map(len, parts)) * collection.format.row_bytes)
            settings = collection.format, gallery.pattern_bits, gallery.tree
            block = blocks.write(store.folder, store.next_number(), parts, *settings)
            undo.callback((store.folder / block.file_name).unlink)
        disk.failpoint("compaction.before_swap")
        undo.pop_all()
    return [block]


def rewrite(
    store: Store, writer: Writer, gallery: Gallery, collection: Collection, old: Sequence[Segment]
) -> None:
    """Replace segments that take no more rows by one block of those that are live."""
    try:
        new = _copy(store, gallery, collection, old)
    except DamageError as error:
        writer.between_commits(partial(store.mark_damaged, gallery, str(error)))
        raise DamageError(f"gallery {gallery.name!r} is damaged: {error}") from None

    def swap(draft: Draft) -> None:
        draft.new_files += [block.file_name for block in new]
        for block in new:  # A failed commit removes the file, and may then be tried again.
            (store.folder / block.file_name).stat()
        current = draft.state.galleries.get(gallery.name)
        now = {segment.number: (place, segment) for place, segment in current.segments()} if current else {}
        if not current or any(segment.number not in now for segment in old):
            draft.owe_erasure()  # Dropped meanwhile. The new block is discarded, since nothing names it.
            return
        died = []
        for segment in old:
            if (later := now[segment.number][1]).dead_count != segment.dead_count:
                rows = segment.live_rows()
                died.append(segment.rows.enrolments[rows[~later.is_live(rows)]])
        settled = new
        if died:
            settled = [new[0].killing(np.flatnonzero(np.isin(new[0].rows.enrolments, np.concatenate(died))))]
        place = now[old[0].number][0]
        draft.put(current.with_collection(place, current.collections[place].with_segments(old, settled)))

    writer.write(swap)
