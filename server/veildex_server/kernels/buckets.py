"""One round of a join by buckets. `index.rounds` says how many rounds a recall needs.

A round files the rows by a *key*, a few random symbols, and compares the *sketches* of those that share
it. A sketch is a few words of random *checks*. A check is the parity of some bits of one symbol, so for
binary templates it is just a bit. Two rows whose sketches are near are compared in full.

`scan` does not serve here: it takes longer to set up for a probe than this takes to finish with one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from veildex_server.kernels.jit import INT, Codes, Ints, Words, inline, inner, kernel, reads, signed, writes
from veildex_server.kernels.machine import (
    array_at,
    either,
    load,
    lowest_bit,
    peek,
    prefetch,
    prefetch_far,
    splat,
    xor,
)
from veildex_server.kernels.planes import transpose
from veildex_server.kernels.rows import TEMPLATES, bit_of, distance, draw

STEP_ROWS = 32  # A sketch is compared with so many others at a time, which is four vectors of words.
_AHEAD_ROWS = 48  # how far ahead a bucket's sketches are prefetched
_HELD_MAX = 32  # Pairs wait for their full comparison, so that their rows are fetched together.
_MASK_BITS = 8  # A check is stored as its symbol's position, above a mask of the bits that count.


_intrinsic = cast(Callable[[Any], Any], intrinsic)


@_intrinsic
def _add_popcounts(_: Any, totals: Any, words: Any) -> Any:
    """Add to each word of a vector the number of ones in the same word of another."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = values[0].type
        count = builder.module.declare_intrinsic("llvm.ctpop.v8i64", (), ir.FunctionType(vector, [vector]))
        return builder.add(values[0], builder.call(count, [values[1]]))

    return totals(totals, words), emit


@_intrinsic
def _negatives(_: Any, words: Any) -> Any:
    """A bit for each word of a vector, set if the word is negative."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        negative = builder.icmp_signed("<", values[0], ir.Constant(values[0].type, None))
        return builder.zext(builder.bitcast(negative, ir.IntType(8)), ir.IntType(64))

    return types.int64(words), emit


@kernel(reads(np.uint64), INT, INT, writes(np.uint32, 2), writes(np.uint32, 2))
def draw_rounds(seed: Words, symbols: int, symbol_bits: int, keys: Codes, sketches: Codes) -> None:
    """Fill in each round's checks: every bit of some symbols, and a sample of all the others' checks."""
    masks, key_symbols = (1 << symbol_bits) - 1, keys.shape[1] // symbol_bits
    shuffled, checks = np.empty(symbols, np.int32), np.empty((symbols - key_symbols) * masks, np.int32)
    state = np.append(seed, np.uint64(0))
    for round in range(len(keys)):
        state[-1] = 2 * round
        draw(state, key_symbols, shuffled)
        for index in range(keys.shape[1]):
            first_bit = shuffled[index // symbol_bits] * symbol_bits
            keys[round, index] = first_bit << _MASK_BITS | 1 << index % symbol_bits
        state[-1] = 2 * round + 1
        draw(state, sketches.shape[1], checks)
        for index in range(sketches.shape[1]):
            first_bit = shuffled[key_symbols + checks[index] // masks] * symbol_bits
            sketches[round, index] = first_bit << _MASK_BITS | 1 + checks[index] % masks


@inner
def _gather_word(stripe: Words, first_word: int, checks: Codes, square: Words) -> None:
    """Up to 64 checks of 512 rows. Row r's word is left in `square[r % 64 * 8 + r // 64]`."""
    square[:] = 0
    for index in range(len(checks)):
        mask = signed(checks[index]) & (1 << _MASK_BITS) - 1
        while mask:
            plane = (signed(checks[index]) >> _MASK_BITS) + lowest_bit(mask)
            mask &= mask - 1
            prefetch(signed(stripe.ctypes.data) + plane * stripe.strides[0] + 8 * first_word + 128)
            for part in range(8):
                square[8 * index + part] ^= stripe[plane, first_word + part]
    transpose(square)


@kernel(reads(np.uint64, 3), reads(np.uint32), reads(np.uint32), INT, writes(np.uint32), writes(np.uint64, 2))
def sketch_rows(
    planes: Words, key: Codes, sketch: Codes, bucket_bits: int, buckets: Codes, records: Words
) -> None:
    """Give each row its bucket, a hash of its key, and put its sketch in all but the last word of its record.

    `planes` has shape (stripes, planes, words in a plane). The key has at most 64 checks.
    """
    square, stripe_rows = np.empty(512, np.uint64), 64 * planes.shape[2]
    for first in range(0, len(buckets), 512):
        stripe, first_word = planes[first // stripe_rows], first % stripe_rows // 64
        some_buckets, some_records = buckets[first : first + 512], records[first : first + 512]
        _gather_word(stripe, first_word, key, square)
        for lane in range(len(some_buckets)):
            mixed = square[(lane & 63) * 8 + (lane >> 6)] * np.uint64(0x9E3779B97F4A7C15)
            some_buckets[lane] = mixed >> np.uint64(64 - bucket_bits)
        for word in range(records.shape[1] - 1):
            _gather_word(stripe, first_word, sketch[64 * word : 64 * word + 64], square)
            for lane in range(len(some_records)):
                some_records[lane, word] = square[(lane & 63) * 8 + (lane >> 6)]


@kernel(reads(np.uint32), INT, writes(np.uint32))
def file_rows(buckets: Codes, bucket_bits: int, filed: Codes) -> Codes:
    """Sort the row numbers by bucket, and in a bucket by number. Returns where each bucket ends."""
    cursors, total = np.zeros(1 << bucket_bits, np.uint32), 0
    for bucket in buckets:
        cursors[bucket] += 1
    for bucket in range(len(cursors)):
        cursors[bucket], total = total, total + cursors[bucket]
    for row in range(len(buckets)):
        filed[cursors[buckets[row]]] = row
        cursors[buckets[row]] += 1
    return cursors


class Round(NamedTuple):
    """What decides whether two rows of a bucket are reported."""

    left: Words
    right: Words  # Its rows are numbered after those of `left`.
    key: Codes
    earlier_keys: Codes  # the checks of each round before this one
    earlier_sketches: Codes
    symbol_bits: int
    radius: int
    allowed: int  # the most checks in which two sketches may differ


_ROUND = types.NamedTuple(
    [TEMPLATES, TEMPLATES, reads(np.uint32), reads(np.uint32, 2), reads(np.uint32, 2), INT, INT, INT], Round
)


@inner
def _agree(a: Words, b: Words, checks: Codes, allowed: int) -> bool:
    """Whether two rows differ in at most so many of the checks."""
    for check in checks:
        mask, parity = signed(check) & (1 << _MASK_BITS) - 1, 0
        while mask:
            position = (signed(check) >> _MASK_BITS) + lowest_bit(mask)
            parity ^= bit_of(a, position) ^ bit_of(b, position)
            mask &= mask - 1
        allowed -= parity
        if allowed < 0:
            return False
    return True


@inner
def _is_first_to_find(round: Round, a: Words, b: Words, apart: int) -> bool:
    """Near rows meet in most rounds. Only the first reports them, so the output is no more than the pairs."""
    if apart and not _agree(a, b, round.key, signed(0)):
        return False  # Two keys hashed to one bucket. A later round could not tell that this one found them.
    passes_any_sketch = apart << round.symbol_bits - 1 <= round.allowed
    for earlier in range(len(round.earlier_keys)):
        if (apart == 0 or _agree(a, b, round.earlier_keys[earlier], signed(0))) and (
            passes_any_sketch or _agree(a, b, round.earlier_sketches[earlier], round.allowed)
        ):
            return False
    return True


@inline
def _address_of_row(round: Round, number: int) -> int:
    """Taking a view of the row instead would count references, which costs more than comparing it."""
    if number < len(round.left):
        return signed(round.left.ctypes.data) + number * round.left.strides[0]
    return signed(round.right.ctypes.data) + (number - len(round.left)) * round.right.strides[0]


@inner
def _compare_held(round: Round, held: Ints, found: Codes, count: int) -> int:
    """Add to the `count` pairs in `found` those that are within the radius and new. Returns the new count."""
    words = round.left.shape[1]
    for pair in range(len(held)):
        for side in range(2):
            address = _address_of_row(round, held[pair, side])
            for line in range(address, address + 8 * words, 64):
                prefetch_far(line)
    for pair in range(len(held)):
        a = array_at(_address_of_row(round, held[pair, 0]), words, np.uint64)
        b = array_at(_address_of_row(round, held[pair, 1]), words, np.uint64)
        apart = distance(a, b, round.symbol_bits)
        if apart <= round.radius and _is_first_to_find(round, a, b, apart):
            if count < len(found):
                found[count, 0], found[count, 1], found[count, 2] = held[pair, 0], held[pair, 1], apart
            count += 1
    return count


@inline
def _near_sketches(columns: Words, probe: int, first: int, allowed: int) -> int:
    """A bit for each of the `STEP_ROWS` sketches from `first` on, set if it is near the probe's."""
    a = b = c = d = splat(-1 - allowed)
    address = signed(columns.ctypes.data) + 8 * first
    for word in range(len(columns) - 1):
        checks = splat(signed(columns[word, np.uint64(probe)]))
        a = _add_popcounts(a, xor(checks, load(address)))
        b = _add_popcounts(b, xor(checks, load(address + 64)))
        c = _add_popcounts(c, xor(checks, load(address + 128)))
        d = _add_popcounts(d, xor(checks, load(address + 192)))
        address += columns.strides[0]
    if not _negatives(either(either(a, b), either(c, d))):
        return 0
    return signed(_negatives(a) | _negatives(b) << 8 | _negatives(c) << 16 | _negatives(d) << 24)


@inner
def _gather_bucket(records: Words, rows: Codes, size: int, columns: Words) -> None:
    """Transpose the records of the first `size` rows into `columns`. The next rows' are prefetched."""
    base, record_bytes = signed(records.ctypes.data), records.strides[0]
    for index in range(size):
        ahead = base + signed(rows[min(index + _AHEAD_ROWS, len(rows) - 1)]) * record_bytes
        prefetch_far(ahead)
        prefetch_far(ahead + record_bytes - 1)
        for word in range(len(columns)):
            columns[word, index] = peek(base + signed(rows[index]) * record_bytes + 8 * word)


@kernel(_ROUND, TEMPLATES, reads(np.uint32), reads(np.uint32), writes(np.uint64, 2), writes(np.uint32, 2))
def compare_buckets(
    round: Round, records: Words, filed: Codes, ends: Codes, columns: Words, found: Codes
) -> int:
    """Put two rows and their distance in `found`, as far as it has room, for each pair. Returns the pairs.

    A record's last word is the first row that its own may pair with: a later one, and never less than the
    row before has. `columns` takes a bucket's records, transposed, and needs `STEP_ROWS` to spare.
    """
    held, held_count, count, start = np.empty((_HELD_MAX + STEP_ROWS, 2), np.int64), 0, 0, 0
    first_partners = columns[-1]
    for end in ends:
        rows, size = filed[start:end], signed(end) - start
        _gather_bucket(records, filed[start:], size, columns)
        start, probes = signed(end), 0
        for first in range(0, size, STEP_ROWS):
            last = min(first + STEP_ROWS, size) - 1
            while first_partners[probes] <= rows[last]:  # The last row's own ends this.
                probes += 1
            for probe in range(probes):
                near = _near_sketches(columns, probe, first, round.allowed)
                if not near:
                    continue
                near &= (2 << last - first) - 1 & -1 << max(probe + 1 - first, 0)  # the rows after the probe
                while near:
                    a, b = signed(rows[probe]), signed(rows[first + lowest_bit(near)])
                    near &= near - 1
                    held[held_count, 0], held[held_count, 1] = a, b
                    held_count += b >= signed(first_partners[probe])
                if held_count >= _HELD_MAX:
                    count, held_count = _compare_held(round, held[:held_count], found, count), 0
    return _compare_held(round, held[:held_count], found, count)
