"""The machine operations that Numba does not offer: wide vectors, prefetching, atomics, raw addresses.

Loads and stores by address escape every bounds check. Their callers say why the memory is there.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model
from numpy.typing import NDArray

from veildex_server.kernels.jit import inline

VECTOR_BYTES = 64
VECTOR_LANES = 512
PASS_PLANES = 16  # added in one pass: enough streams to fill the memory bus, few enough for registers

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(_I64, VECTOR_BYTES // 8)


class _Lanes(types.Type):  # type: ignore[misc]
    """512 one-bit lanes, which LLVM lowers to AVX-512, AVX2, SSE or NEON."""


_LANES, _INT, _WORD = _Lanes("Lanes"), types.int64, types.uint64
_PASS = types.UniTuple(_INT, PASS_PLANES)
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _operation(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make an intrinsic from a function of the IR builder and the arguments' values."""

    def define(emit: Callable[..., Any]) -> Any:
        typed = result(*arguments), lambda context, builder, signature, values: emit(builder, *values)
        typers: list[Callable[..., Any]] = [
            lambda _, a: typed,
            lambda _, a, b: typed,
            lambda _, a, b, c: typed,
            lambda _, a, b, c, d: typed,
            lambda _, a, b, c, d, e: typed,
        ]
        return intrinsic(typers[len(arguments) - 1])

    return define


def _load(builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, _VECTOR.as_pointer()), align=8)


def _store(builder: Any, address: Any, lanes: Any) -> None:
    builder.store(lanes, builder.inttoptr(address, _VECTOR.as_pointer()), align=8)


def _splat(builder: Any, word: Any) -> Any:
    vector = ir.Constant(_VECTOR, None)
    for index in range(_VECTOR.count):
        vector = builder.insert_element(vector, word, _I32(index))
    return vector


def _prefetch(builder: Any, address: Any, nearness: int = 3) -> None:
    pointer = ir.IntType(8).as_pointer()
    kind = ir.FunctionType(ir.VoidType(), [pointer, _I32, _I32, _I32])
    hint = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
    builder.call(hint, [builder.inttoptr(address, pointer), _I32(0), _I32(nearness), _I32(1)])


def _word_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _I64.as_pointer())


load = _operation(_LANES, _INT)(_load)
store = _operation(types.void, _INT, _LANES)(_store)
splat = _operation(_LANES, _INT)(_splat)
prefetch = _operation(types.void, _INT)(_prefetch)  # Never faults, whatever the address.
prefetch_far = _operation(types.void, _INT)(partial(_prefetch, nearness=2))  # More can be under way.
xor = _operation(_LANES, _LANES, _LANES)(ir.IRBuilder.xor)
both = _operation(_LANES, _LANES, _LANES)(ir.IRBuilder.and_)
either = _operation(_LANES, _LANES, _LANES)(ir.IRBuilder.or_)
popcount = _operation(_INT, _WORD)(ir.IRBuilder.ctpop)
swap_bytes = _operation(_WORD, _WORD)(ir.IRBuilder.bswap)
lowest_bit = _operation(_INT, _INT)(lambda builder, word: builder.cttz(word, ir.IntType(1)(0)))
peek = _operation(_INT, _INT)(lambda builder, address: builder.load(_word_at(builder, address)))
_pointer = _operation(types.voidptr, _INT)(
    lambda builder, address: builder.inttoptr(address, ir.IntType(8).as_pointer())
)


@_operation(_INT, _INT, _INT)
def atomic_add(builder: Any, address: Any, amount: Any) -> Any:
    """Returns the value before."""
    return builder.atomic_rmw("add", _word_at(builder, address), amount, "seq_cst")


@_operation(types.void, _INT, _LANES)
def mark_words_with_zeros(builder: Any, address: Any, lanes: Any) -> None:
    """Store a byte with a bit for each 64-lane word that is not all ones."""
    differs = builder.icmp_unsigned("!=", lanes, ir.Constant(_VECTOR, [-1] * _VECTOR.count))
    byte = ir.IntType(_VECTOR.count)
    builder.store(builder.bitcast(differs, byte), builder.inttoptr(address, byte.as_pointer()))


@_operation(_PASS, _INT)
def pass_at(builder: Any, address: Any) -> Any:
    """Sixteen integers as values, which the compiler can keep in registers across a loop's stores."""
    return builder.load(builder.inttoptr(address, ir.ArrayType(_I64, PASS_PLANES).as_pointer()), align=8)


def _add(builder: Any, counter: Any, vector_of: Callable[[int], Any]) -> Any:
    """Add 16 vectors to the four low digits of a counter, and return the carry: 15 carry-save adders."""
    addresses = [builder.add(counter, _I64(level * VECTOR_BYTES)) for level in range(4)]
    digits = [_load(builder, address) for address in addresses]

    def carry_of(level: int, first: int) -> Any:
        if level < 0:
            return vector_of(first)
        a, b = carry_of(level - 1, first), carry_of(level - 1, first + (1 << level))
        digit, half = digits[level], builder.xor(digits[level], a)
        digits[level] = builder.xor(half, b)
        return builder.or_(builder.and_(digit, a), builder.and_(half, b))

    carry = carry_of(3, 0)
    for address, digit in zip(addresses, digits, strict=True):
        _store(builder, address, digit)
    return carry


@_operation(_LANES, _PASS, _PASS, _PASS, _INT, _INT)
def add_planes(builder: Any, planes: Any, flips: Any, ahead: Any, offset: Any, counter: Any) -> Any:
    """Add the vectors at `planes[i] + offset`, inverted where `flips[i]` is -1, and prefetch from `ahead`."""

    def vector_of(slot: int) -> Any:
        _prefetch(builder, builder.add(builder.extract_value(ahead, slot), offset))
        vector = _load(builder, builder.add(builder.extract_value(planes, slot), offset))
        return builder.xor(vector, _splat(builder, builder.extract_value(flips, slot)))

    return _add(builder, counter, vector_of)


@_operation(_LANES, _PASS, _LANES, _INT, _INT)
def add_cached_planes(builder: Any, planes: Any, flip: Any, offset: Any, counter: Any) -> Any:
    """The same with one flip for all and no prefetching, which is a quarter quicker from the cache."""

    def vector_of(slot: int) -> Any:
        return builder.xor(_load(builder, builder.add(builder.extract_value(planes, slot), offset)), flip)

    return _add(builder, counter, vector_of)


@inline
def array_at(address: int, shape: Any, dtype: Any) -> Any:
    return numba.carray(_pointer(address), shape, dtype)


def aligned_zeros(count: int, dtype: Any) -> NDArray[Any]:
    """So many 64-bit words, starting on a cache line, so that no vector straddles two."""
    memory = np.zeros(count + VECTOR_BYTES // 8, dtype)
    return memory[-memory.ctypes.data % VECTOR_BYTES // 8 :][:count]
