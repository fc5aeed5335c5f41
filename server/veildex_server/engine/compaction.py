"""Rewrite segments as one, beside the writer and the searches; and decide which need it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np

from veildex.errors import DamageError, UnavailableError
from veildex_server.engine.writer import Writer
from veildex_server.storage import blocks, disk, tails
from veildex_server.storage.draft import Draft
from veildex_server.storage.rows import StoredRows
from veildex_server.storage.segment import Segment, copying
from veildex_server.storage.state import Collection, Gallery
from veildex_server.storage.store import Store
from veildex_server.storage.texts import Texts

_BLOCK_ROWS_MIN = 256  # A block's planes take the room of 512 rows at least, so fewer rows stay a tail.
_SMALL_ROWS = 1 << 13  # A block under this is merged with every tail that is sealed.
_TIER_BLOCKS = 4  # So many blocks of about one size become one of the next.


def _tier(block: Segment) -> int:
    """0 for a small block, and one more each time that its size grows fourfold."""
    return (block.live_count // _SMALL_ROWS * 2).bit_length() // 2


def due(gallery: Gallery, collection: Collection) -> Iterator[list[Segment]]:
    """Sets of segments that should become one, the most pressing first. Act on one and ask again."""
    sealed = [segment for segment in collection.segments if segment.block]
    if closed := [segment for segment in collection.segments if not segment.block and not segment.appendable]:
        small = closed + [block for block in sealed if block.live_count < _SMALL_ROWS]
        if (
            len(small) > 1
            or small[0].bundles > 1
            or small[0].dead_count
            or len(small[0].rows) >= _BLOCK_ROWS_MIN
        ):
            yield small
    tiers = defaultdict(list)
    for block in sorted(sealed, key=lambda block: block.live_count):
        tiers[_tier(block)].append(block)
    for tier in tiers.values():
        fitting = np.cumsum([block.live_count for block in tier]) <= blocks.capacity(collection.format)
        if fitting.sum() >= _TIER_BLOCKS:
            yield tier[: fitting.sum()]
    for segment in sealed:
        wants_tree = gallery.tree and len(segment.rows) >= blocks.TREE_ROWS_MIN
        has_tree = bool(segment.block and segment.block.tree)
        if 3 * segment.dead_count > len(segment.rows) or wants_tree != has_tree:
            yield [segment]


def needs_erasing(gallery: Gallery, segment: Segment) -> bool:
    """Whether a dead row holds anything that no live row does. One that was only suspended does not."""
    if not segment.dead_count:
        return False
    dead = segment.rows.take(segment.dead_rows())
    if len(dead) > segment.live_count:  # Rewriting it costs less than finding out.
        return True
    found = gallery.find(dead.subjects.canonical())
    copies = [each.rows.take(np.flatnonzero(np.isin(each.enrolments, dead.enrolments))) for each in found]
    if sum(map(len, copies)) != len(dead):
        return True
    dead_order, live_order = (
        np.argsort(dead.enrolments),
        np.argsort(np.concatenate([c.enrolments for c in copies])),
    )

    def has_lost(was: Texts, now: Iterable[Texts]) -> bool:
        now_in_order = Texts.concatenate([column.pruned() for column in now]).take(live_order)
        pairs = zip(was.take(dead_order).tolist(), now_in_order.tolist(), strict=True)
        return any(before and before != after for before, after in pairs)

    return has_lost(dead.subjects, (rows.subjects for rows in copies)) or any(
        has_lost(column, (rows.column(name) for rows in copies)) for name, column in dead.columns.items()
    )


def close_tails(draft: Draft, numbers: set[int]) -> None:
    """Make later writes start a new tail, so that these can be rewritten."""
    for name, gallery in draft.state.galleries.items():
        for index, segment in gallery.segments():
            if segment.number in numbers and segment.appendable:
                current, closed = draft.state.galleries[name], [replace(segment, appendable=False)]
                collection = current.collections[index].with_segments(closed, closed)
                draft.put(current.with_collection(index, collection))


def _write(store: Store, gallery: Gallery, collection: Collection, parts: Sequence[StoredRows]) -> Segment:
    format, count = collection.format, sum(map(len, parts))
    disk.require_room(store.folder, 2 * count * format.row_bytes)
    if count < _BLOCK_ROWS_MIN:
        rows = StoredRows.concatenate([part.detached() for part in parts])
        return tails.write_closed(store.folder, store.next_number(), rows, format, gallery.pattern_bits)
    return blocks.write(store.folder, store.next_number(), parts, format, gallery.pattern_bits, gallery.tree)


def _copy(store: Store, gallery: Gallery, collection: Collection, old: Sequence[Segment]) -> list[Segment]:
    """The live rows as a new segment, if there are any."""
    store.require_writable()
    parts = [segment.rows.take(segment.live_rows()) for segment in old if segment.live_count]
    with disk.clear_errors(store.folder), ExitStack() as undo:
        with copying(old):
            if not parts:
                return []
            copy = _write(store, gallery, collection, parts)
            undo.callback((store.folder / copy.file_name).unlink)
        disk.failpoint("compaction.before_swap")
        undo.pop_all()
    return [copy]


def _swap(draft: Draft, store: Store, name: str, old: Sequence[Segment], new: list[Segment]) -> None:
    """Put the copy in place of the old segments, with the deletions that were made while it was written."""
    for copy in new:
        draft.new_files[copy.file_name] = copy.mapping
        (store.folder / copy.file_name).stat()  # A failed commit removes the file, and may be tried again.
    gallery = draft.state.galleries.get(name)
    now = {segment.number: (index, segment) for index, segment in gallery.segments()} if gallery else {}
    # They may have been dropped meanwhile, or in a cluster have grown under another leader.
    sizes = {number: segment.size_bytes for number, (_, segment) in now.items()}
    if not gallery or any(sizes.get(segment.number) != segment.size_bytes for segment in old):
        draft.owe_erasure()  # The copy is discarded, since nothing names it.
        return
    died = []
    for segment in old:
        index, later = now[segment.number]
        if later.dead_count != segment.dead_count:
            rows = segment.live_rows()
            died.append(segment.rows.enrolments[rows[~later.is_live(rows)]])
    if died:
        new = [new[0].killing(np.flatnonzero(np.isin(new[0].rows.enrolments, np.concatenate(died))))]
    draft.put(gallery.with_collection(index, gallery.collections[index].with_segments(old, new)))


def rewrite(
    store: Store, writer: Writer, gallery: Gallery, collection: Collection, old: Sequence[Segment]
) -> None:
    """Replace segments that take no more rows by one of their live rows. The caller holds their snapshot."""
    try:
        new = _copy(store, gallery, collection, old)
    except DamageError as error:
        writer.between_commits(partial(store.mark_damaged, gallery, str(error)))
        raise DamageError(f"gallery {gallery.name!r} is damaged: {error}") from None
    try:
        for copy in new:
            store.share(copy)
        writer.write(partial(_swap, store=store, name=gallery.name, old=old, new=new))
    except UnavailableError:  # This member has ceased to lead.
        writer.between_commits(partial(store.discard_files, {copy.file_name: copy.mapping for copy in new}))
        raise
