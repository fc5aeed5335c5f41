"""Write a block file, and map one as read-only arrays.

A block has its rows sorted by bin, their bit planes, its own sorted table of subjects and, if the
gallery has trees, their leaf lists. Its bins and tree nodes are kept in the catalog.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from veildex.templates import TemplateFormat
from veildex_server.kernels import forest, planes
from veildex_server.kernels.jit import Codes, Words
from veildex_server.kernels.patterns import most_frequent
from veildex_server.kernels.texts import order_by
from veildex_server.storage import bundle, disk
from veildex_server.storage.damage import require
from veildex_server.storage.mapping import FileMap
from veildex_server.storage.rows import StoredRows, columns_in
from veildex_server.storage.segment import Block, Segment, Tree, file_name
from veildex_server.storage.texts import Texts

TREE_ROWS_MIN = 1024
_ROWS_MAX = 1 << 24
_TEMPLATE_BYTES_MAX = 1 << 32
_TREES_MAX = 32
_TREES_AT_ONCE = 4  # Each takes four bytes a row while it is planted.
_LEAF_ROWS = 16
_MAPPED_BYTES_MIN = 1 << 18  # A process may have only so many maps, so a small block is read into memory.
# The rest is copied into memory, so that rot under the map can neither rename a row nor misdirect a kernel.
_MAPPED_SECTIONS = ("templates", "planes", "leaves")
_PIECE_BYTES = 1 << 22

Pieces = Callable[[int], Iterator[Words]]  # the block's templates in order, so many rows at a time


def capacity(format: TemplateFormat) -> int:
    """The rows past which blocks are not merged: erasing one row rewrites its whole block."""
    return min(_ROWS_MAX, _TEMPLATE_BYTES_MAX // format.row_bytes)


def stripes(pieces: Pieces, count: int, bits: int) -> Iterator[Words]:
    stripe_rows, plane_count, plane_bytes = planes.stripe_shape(count, bits)
    for words in pieces(stripe_rows):
        stripe = np.zeros((plane_count, plane_bytes // 8), np.uint64)
        planes.slice_stripe(words, bits, stripe)
        yield stripe


def plant(pieces: Pieces, symbols: Codes, symbol_bits: int, nodes: list[Codes]) -> Iterator[Codes]:
    """Yield each tree's leaf lists, and add its nodes to `nodes`."""
    for first in range(0, len(symbols), _TREES_AT_ONCE):
        some = symbols[first : first + _TREES_AT_ONCE]
        found = [forest.leaves_of(words, some, symbol_bits) for words in pieces(planes.STRIPE_ROWS_MAX)]
        for leaf_of_row in np.concatenate(found, axis=1):
            sizes = np.bincount(leaf_of_row, minlength=1 << symbols.shape[1] * symbol_bits)
            nodes.append(np.concatenate(([0], sizes.cumsum())).astype(np.uint32))
            yield order_by(leaf_of_row)


def _tree_symbols(format: TemplateFormat, count: int, seed: int) -> Codes:
    """Disjoint sets of symbols. They are random, so that errors in neighbouring symbols are spread out."""
    depth = max(round(np.ceil(np.log2(count / _LEAF_ROWS)) / format.symbol_bits), 1)
    trees = min(format.symbols // depth, _TREES_MAX)
    chosen = np.random.default_rng(seed).permutation(format.symbols)[: trees * depth]
    return chosen.reshape(trees, depth).astype(np.uint32)


def write(
    folder: Path,
    number: int,
    parts: Sequence[StoredRows],
    format: TemplateFormat,
    pattern_bits: int,
    tree: bool,
) -> Segment:
    """Write the rows as one synced block. Their templates pass through memory a piece at a time."""
    piece_rows = _PIECE_BYTES // format.row_bytes
    firsts = np.cumsum([0, *map(len, parts)])
    count = int(firsts[-1])

    def gather(rows: NDArray[Any]) -> Words:
        if len(parts) == 1:
            return parts[0].words(rows)
        words = np.empty((len(rows), parts[0].source.shape[1]), np.uint64)
        for part, first in zip(parts, firsts, strict=False):
            own = np.flatnonzero((rows >= first) & (rows < first + len(part)))
            words[own] = part.words(rows[own] - first)
        return words

    unsorted = (gather(np.arange(at, min(at + piece_rows, count))) for at in range(0, count, piece_rows))
    row_patterns = np.concatenate([most_frequent(words, format.bits, pattern_bits) for words in unsorted])
    order = order_by(row_patterns)
    bin_sizes = np.bincount(row_patterns)
    patterns = np.flatnonzero(bin_sizes)
    bins = np.concatenate((patterns, [0], bin_sizes[patterns].cumsum())).astype(np.uint32)

    def pieces(rows: int) -> Iterator[Words]:
        return (gather(order[at : at + rows]) for at in range(0, count, rows))

    def in_order(columns: Iterable[Texts]) -> Texts:
        return Texts.concatenate([column.pruned() for column in columns]).canonical().take(order)

    rows = StoredRows(
        parts[0].source,
        None,
        np.concatenate([part.enrolments for part in parts])[order],
        in_order(part.subjects for part in parts),
        {name: in_order(part.column(name) for part in parts) for name in columns_in(parts)},
    )
    sections: dict[str, bundle.Section] = {
        **rows.sections(),
        "templates": pieces(piece_rows),
        "planes": stripes(pieces, count, format.bits),
        "by_subject": rows.subjects.order(),
    }
    nodes: list[Codes] = []
    if tree and count >= TREE_ROWS_MIN:
        sections["tree_symbols"] = symbols = _tree_symbols(format, count, number)
        sections["leaves"] = plant(pieces, symbols, format.symbol_bits, nodes)
    with disk.new_file(folder / file_name(number, is_block=True)) as file:
        bundle.write(file, {"format_id": format.id, "bits": format.bits, "rows": count}, sections)
        file.flush()
        return read(folder, number, format, bins, np.array(nodes, np.uint32))


def _divides(starts: Codes, count: int) -> bool:
    """Whether the last axis cuts so many rows into ranges."""
    rising = starts[..., 1:] >= starts[..., :-1]
    return bool(
        rising.size and rising.all() and not starts[..., 0].any() and np.all(starts[..., -1] == count)
    )


def _tree(arrays: Mapping[str, NDArray[Any]], nodes: Codes, format: TemplateFormat, count: int) -> Tree:
    symbols = arrays["tree_symbols"].reshape(len(nodes), -1)
    require(
        symbols.max() < format.symbols and nodes.shape[1] == (1 << symbols[0].size * format.symbol_bits) + 1
    )
    require(_divides(nodes, count))
    return Tree(symbols, nodes, arrays["leaves"].reshape(len(nodes), count))


def read(folder: Path, number: int, format: TemplateFormat, bins: Codes, nodes: Codes) -> Segment:
    """Verify a block and view it. `bins` is its patterns, then where each starts, then the row count."""
    path = folder / file_name(number, is_block=True)
    mapping = FileMap(path) if path.stat().st_size >= _MAPPED_BYTES_MIN else None
    stored = bundle.read(mapping.data if mapping else memoryview(path.read_bytes()))
    arrays = {
        name: array if mapping is None or name in _MAPPED_SECTIONS else array.copy()
        for name, array in stored.sections.items()
    }
    rows, by_subject = StoredRows.from_sections(arrays, format.bits, ranked=True), arrays["by_subject"]
    count, patterns, bin_starts = len(rows), bins[: len(bins) // 2], bins[len(bins) // 2 :]
    require(
        stored.facts["format_id"] == format.id and len(bins) % 2 and _divides(bin_starts, count),
        "is not the block that the catalog describes",
    )
    stripe_rows, plane_count, plane_bytes = planes.stripe_shape(count, format.bits)
    require(arrays["planes"].nbytes == -(-count // stripe_rows) * plane_count * plane_bytes)
    require(len(by_subject) == count and by_subject.max() < count)
    tree = _tree(arrays, nodes, format, count) if len(nodes) else None
    block = Block(stored.checksum, arrays["planes"], bin_starts, tree, mapping)
    return Segment(number, stored.size, rows, by_subject, patterns, block)
