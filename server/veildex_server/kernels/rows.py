"""Compare templates stored as rows.

A row is a template's packed bytes, padded with zeros to whole little-endian 64-bit words.
"""

from typing import Any

import numpy as np

from veildex_server.kernels.jit import INT, Codes, Ints, Words, inner, kernel, reads, signed
from veildex_server.kernels.machine import popcount, swap_bytes

TEMPLATES = reads(np.uint64, 2)


@inner
def bit_of(row: Words, position: int) -> int:
    return signed(row[position >> 6]) >> ((position & 63) ^ 7) & 1


@inner
def _mix(state: int) -> int:
    """Scramble 64 bits, as SplitMix64 does."""
    word = np.uint64(state)
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return signed(word ^ (word >> np.uint64(31)))


@inner
def _digest(row: Words, state: int) -> int:
    for word in row:
        state = _mix(state + signed(word) + 1)
    return state


@inner
def draw(probe: Words, count: int, choices: Any) -> None:
    """Put in `choices[:count]` a random sample of the numbers below `len(choices)`, seeded by the probe."""
    for index in range(len(choices)):
        choices[index] = index
    seed = _digest(probe, 0)
    for index in range(count):
        other = index + ((_mix(seed + index) & 0xFFFFFFFF) * (len(choices) - index) >> 32)
        choices[index], choices[other] = choices[other], choices[index]


# For each symbol width, a word with a bit at the start of each symbol, the first at the top.
_SYMBOL_STARTS = np.array(
    [sum(1 << bit for bit in range(63, -1, -max(width, 1))) for width in range(9)], np.uint64
)


@inner
def distance(a: Words, b: Words, symbol_bits: int) -> int:
    """The number of symbols that differ."""
    total = 0
    if symbol_bits == 1:
        for word in range(len(a)):
            total += popcount(a[word] ^ b[word])
        return total
    phase, drift = 0, -64 % symbol_bits  # Symbols may straddle words.
    differing = swap_bytes(a[0] ^ b[0])
    for word in range(1, len(a) + 1):
        following = swap_bytes(a[word] ^ b[word]) if word < len(a) else np.uint64(0)
        folded = differing
        for shift in range(1, symbol_bits):
            folded |= differing << np.uint64(shift) | following >> np.uint64(64 - shift)
        total += popcount(folded & _SYMBOL_STARTS[symbol_bits] >> np.uint64(phase))
        differing, phase = following, phase + drift
        phase -= symbol_bits if phase >= symbol_bits else 0
    return total


@kernel(TEMPLATES, TEMPLATES, INT, nogil=False)
def distances(a: Words, b: Words, symbol_bits: int) -> Ints:
    """The distance between each row of `a` and the same row of `b`, or its only row."""
    apart = np.empty(len(a), np.int64)
    for row in range(len(a)):
        apart[row] = distance(a[row], b[row % len(b)], symbol_bits)
    return apart


@kernel(TEMPLATES, TEMPLATES, reads(np.uint32))
def first_copies(head: Words, rest: Words, owners: Codes) -> Ints:
    """For each row of `head` and then `rest`, the first with the same owner and the same bits."""
    firsts = np.arange(len(owners))
    rows_of_owner = np.zeros(signed(owners.max()) + 1, np.uint32)
    for owner in owners:
        rows_of_owner[owner] += 1
    slots = np.full(2 * len(owners), -1, np.int32)  # a hash table of rows, with linear probing
    for index, owner in enumerate(owners):
        if rows_of_owner[owner] == 1:
            continue
        row = head[index] if index < len(head) else rest[index - len(head)]
        slot = _digest(row, signed(owner)) % len(slots)
        while firsts[index] == index and slots[slot] >= 0:
            other = slots[slot]
            known = head[other] if other < len(head) else rest[other - len(head)]
            if owners[other] == owner and distance(row, known, 1) == 0:
                firsts[index] = other
            slot = (slot + 1) % len(slots)
        if firsts[index] == index:
            slots[slot] = index
    return firsts
