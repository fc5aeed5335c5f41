"""The machine operations that Numba does not offer: wide vectors, prefetching, atomics, raw addresses.

Loads and stores by address escape every bounds check. Their callers say why the memory is there.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, registry
from numba.extending import intrinsic, models, register_model
from numpy.typing import NDArray

from veildex_server.kernels.jit import inline

VECTOR_BYTES = 64
VECTOR_LANES = 512
PASS_PLANES = 16  # added in one pass: enough streams to fill the memory bus, few enough for registers

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(_I64, VECTOR_BYTES // 8)
_HAS_AVX512 = "+avx512f" in registry.cpu_target.target_context.codegen().magic_tuple()[2].split(",")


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


def _splat(builder: Any, word: Any, kind: Any = _VECTOR) -> Any:
    vector = ir.Constant(kind, None)
    for index in range(kind.count):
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


def _full_add(builder: Any, a: Any, b: Any, c: Any) -> tuple[Any, Any]:
    """The sum and the carry. AVX-512 has one instruction for each, where LLVM left alone takes two."""
    if _HAS_AVX512:
        kind = ir.FunctionType(_VECTOR, [_VECTOR, _VECTOR, _VECTOR, _I32])
        by_truth_table = cgutils.get_or_insert_function(
            builder.module, kind, "llvm.x86.avx512.pternlog.q.512"
        )
        total, carry = (builder.call(by_truth_table, [a, b, c, _I32(table)]) for table in (0x96, 0xE8))
        return total, carry
    half = builder.xor(a, b)
    return builder.xor(half, c), builder.or_(builder.and_(a, b), builder.and_(half, c))


def _add_to_each(builder: Any, counters: list[Any], vectors_of: Callable[[int], list[Any]]) -> list[Any]:
    """Add 16 vectors to the four low digits of each counter, and return the carries: 15 full adders each."""
    addresses = [[builder.add(each, _I64(level * VECTOR_BYTES)) for each in counters] for level in range(4)]
    digits = [[_load(builder, address) for address in level] for level in addresses]

    def carries_of(level: int, first: int) -> list[Any]:
        if level < 0:
            return vectors_of(first)
        a, b = carries_of(level - 1, first), carries_of(level - 1, first + (1 << level))
        added = [_full_add(builder, *inputs) for inputs in zip(digits[level], a, b, strict=True)]
        digits[level] = [total for total, _ in added]
        return [carry for _, carry in added]

    carries = carries_of(3, 0)
    for address, digit in zip(chain(*addresses), chain(*digits), strict=True):
        _store(builder, address, digit)
    return carries


def _add(builder: Any, counter: Any, vector_of: Callable[[int], Any]) -> Any:
    return _add_to_each(builder, [counter], lambda slot: [vector_of(slot)])[0]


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


@_operation(types.UniTuple(_LANES, 2), _INT, _INT, _INT, _INT)
def add_tiled_planes(builder: Any, slots: Any, base: Any, counter: Any, next_counter: Any) -> Any:
    """The same for two neighbouring vectors of each plane of a tile, which `slots` lists as pairs of int32.

    A pair is the plane's offset from `base`, and -1 if it is to be inverted.
    """

    def vectors_of(slot: int) -> list[Any]:
        offset, flip = (
            builder.load(builder.inttoptr(builder.add(slots, _I64(8 * slot + at)), _I32.as_pointer()))
            for at in (0, 4)
        )
        flips = builder.bitcast(_splat(builder, flip, ir.VectorType(_I32, VECTOR_BYTES // 4)), _VECTOR)
        plane = builder.add(base, builder.zext(offset, _I64))
        return [builder.xor(_load(builder, builder.add(plane, _I64(at))), flips) for at in (0, VECTOR_BYTES)]

    return cgutils.pack_array(builder, _add_to_each(builder, [counter, next_counter], vectors_of))


@inline
def array_at(address: int, shape: Any, dtype: Any) -> Any:
    return numba.carray(_pointer(address), shape, dtype)


def aligned_zeros(count: int, dtype: Any) -> NDArray[Any]:
    """So many 64-bit words, starting on a cache line, so that no vector straddles two."""
    memory = np.zeros(count + VECTOR_BYTES // 8, dtype)
    return memory[-memory.ctypes.data % VECTOR_BYTES // 8 :][:count]
