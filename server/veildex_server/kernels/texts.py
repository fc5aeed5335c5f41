"""Sort, gather and look up the entries of a text table.

A table is `data`, its entries end to end with a NUL after each, and `offsets`, where each starts,
with the end of the last. Entries are ordered by their bytes.
"""

import numpy as np

from veildex_server.kernels.jit import Bytes, Codes, Ints, inner, kernel, reads, signed, step
from veildex_server.kernels.machine import prefetch

_TABLE = reads(np.int64), reads(np.uint8)
_INSERTION_SORT_MAX = 24


@inner
def compare(a: Bytes, start_a: int, b: Bytes, start_b: int) -> int:
    """Negative, zero or positive as the entry at `a[start_a]` sorts before, with or after the other."""
    while a[start_a] == b[start_b] and a[start_a]:
        start_a += 1
        start_b += 1
    return signed(a[start_a]) - signed(b[start_b])


@kernel(*_TABLE, reads(np.uint32))
def gather(offsets: Ints, data: Bytes, entries: Codes) -> tuple[Ints, Bytes]:
    """A table of the given entries."""
    ends = np.zeros(len(entries) + 1, np.int64)
    for index, entry in enumerate(entries):
        ends[index + 1] = ends[index] + offsets[entry + 1] - offsets[entry]
    gathered = np.empty(ends[-1], np.uint8)
    for index, entry in enumerate(entries):
        prefetch(data.ctypes.data + offsets[entries[min(index + 16, len(entries) - 1)]])
        source, target = offsets[entry], ends[index]
        for byte in range(ends[index + 1] - target):
            gathered[target + byte] = data[source + byte]
    return ends, gathered


@step
def _insertion_sort(data: Bytes, order: Codes, starts: Ints, low: int, high: int, depth: int) -> None:
    """Sort a range of entries whose first `depth` bytes agree."""
    for index in range(low + 1, high):
        entry, start, gap = order[index], starts[index], index
        while gap > low and compare(data, starts[gap - 1] + depth, data, start + depth) > 0:
            order[gap], starts[gap] = order[gap - 1], starts[gap - 1]
            gap -= 1
        order[gap], starts[gap] = entry, start


@step
def _radix_sort(offsets: Ints, data: Bytes) -> tuple[Codes, Ints]:
    """The entries in order, and where each of them starts."""
    count = len(offsets) - 1
    order, spare = np.arange(count, dtype=np.uint32), np.empty(count, np.uint32)
    starts, spare_starts = offsets[:-1].copy(), np.empty(count, np.int64)
    digits, cursors = np.empty(count, np.uint8), np.empty(257, np.int64)
    pending = [(0, count, 0)]  # ranges still to sort, each with the number of bytes that agree in it
    while pending:
        low, high, depth = pending.pop()
        if high - low <= _INSERTION_SORT_MAX:
            _insertion_sort(data, order, starts, low, high, depth)
            continue
        cursors[:] = 0
        for index in range(low, high):
            digits[index] = data[starts[index] + depth]
            cursors[digits[index] + 1] += 1
        all_alike = cursors[digits[low] + 1] == high - low
        cursors[0] = low
        for digit in range(256):
            if digit and cursors[digit + 1] > 1:
                pending.append((cursors[digit], cursors[digit] + cursors[digit + 1], depth + 1))
            cursors[digit + 1] += cursors[digit]
        if not all_alike:
            for index in range(low, high):
                target = cursors[digits[index]]
                spare[target], spare_starts[target] = order[index], starts[index]
                cursors[digits[index]] += 1
            for index in range(low, high):
                order[index], starts[index] = spare[index], spare_starts[index]
    return order, starts


@kernel(*_TABLE)
def rank(offsets: Ints, data: Bytes) -> tuple[Codes, Codes]:
    """Each entry's rank among the distinct entries, and an entry of each rank."""
    order, starts = _radix_sort(offsets, data)
    ranks, distinct = np.empty(len(order), np.uint32), 0
    for index in range(len(order)):
        prefetch(data.ctypes.data + starts[min(index + 16, len(order) - 1)])
        entry = order[index]
        if index == 0 or compare(data, starts[index - 1], data, starts[index]):
            order[distinct] = entry
            distinct += 1
        ranks[entry] = distinct - 1
    return ranks, order[:distinct]


@kernel(*_TABLE, reads(np.uint32), reads(np.uint32), *_TABLE)
def locate(
    offsets: Ints, data: Bytes, codes: Codes, order: Codes, wanted_offsets: Ints, wanted: Bytes
) -> tuple[Ints, Ints]:
    """For each entry of the sorted table `wanted`, the range of `order` whose rows have that text.

    Row r has the entry `codes[r]`, and `order` lists the rows by their text.
    """
    bounds = np.empty((2, len(wanted_offsets) - 1), np.int64)
    low = 0
    for index in range(bounds.shape[1]):
        for side in range(2):
            # Gallop from the last answer, so that a large batch costs one merge.
            stride, high = 1 if index or side else len(order), len(order)
            while low < high:
                middle = min(low + stride - 1, (low + high) // 2)
                if compare(data, offsets[codes[order[middle]]], wanted, wanted_offsets[index]) < side:
                    low, stride = middle + 1, min(2 * stride, len(order))
                else:
                    high = middle
            bounds[side, index] = low
    return bounds[0], bounds[1]


@kernel(*_TABLE, reads(np.uint8))
def containing(offsets: Ints, data: Bytes, needle: Bytes) -> Bytes:
    """1 for each entry that contains `needle`."""
    contains = np.zeros(len(offsets) - 1, np.uint8)
    for entry in range(len(contains)):
        for start in range(offsets[entry], offsets[entry + 1] - len(needle)):
            same = 0
            while same < len(needle) and data[start + same] == needle[same]:
                same += 1
            contains[entry] |= same == len(needle)
    return contains


@kernel(reads(np.uint32))
def order_by(codes: Codes) -> Codes:
    """A stable argsort of small integers, by counting."""
    cursors = np.zeros(signed(codes.max()) + 2 if len(codes) else 1, np.uint32)
    for code in codes:
        cursors[code + 1] += 1
    for code in range(1, len(cursors)):
        cursors[code] += cursors[code - 1]
    order = np.empty(len(codes), np.uint32)
    for row, code in enumerate(codes):
        order[cursors[code]] = row
        cursors[code] += 1
    return order
