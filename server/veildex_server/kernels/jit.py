"""How the kernels are compiled, and the types of their arrays. `cache` keeps them between starts."""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba import types
from numpy.typing import NDArray

from veildex_server.kernels.cache import ForgivingCache

Function = TypeVar("Function", bound=Callable[..., Any])
Bytes = NDArray[np.uint8]
Codes = NDArray[np.uint32]
Ints = NDArray[np.int64]
Words = NDArray[np.uint64]

# Numba's cache notices neither a change in a callee's file nor the bounds-check setting,
# so both go into the name that each kernel is cached under.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_VERSION = hashlib.sha256(_SOURCES + bytes([bool(numba.config.BOUNDSCHECK)])).hexdigest()[:8]

_PART = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}

INT = types.int64
# Numba turns a mix of signed and unsigned 64-bit integers into a float, so kernels convert first.
signed = cast(Callable[[Any], int], np.int64)


def reads(dtype: Any, dimensions: int = 1) -> Any:
    """The type of a contiguous array that a kernel only reads, and that may be a read-only map."""
    return types.Array(numba.from_dtype(np.dtype(dtype)), dimensions, "C", readonly=True)


def writes(dtype: Any, dimensions: int = 1) -> Any:
    return reads(dtype, dimensions).copy(readonly=False)


def kernel(*arguments: Any, nogil: bool = True) -> Callable[[Function], Function]:
    """An entry point from Python, compiled on import.

    One that is always brief keeps the GIL: getting it back from a busy thread can take 5 ms.
    """

    def compile(function: Function) -> Function:
        function.__qualname__ += f"_{_VERSION}"
        dispatcher = numba.njit(nogil=nogil, error_model="numpy")(function)
        with contextlib.suppress(RuntimeError):  # No folder is writable: compile on every start.
            dispatcher._cache = ForgivingCache(function)
        dispatcher.compile(arguments)
        dispatcher.disable_compile()
        return cast(Function, dispatcher)

    return compile


def inner(function: Function) -> Function:
    """A part of a kernel that allocates nothing, so that it need not count references to its arrays."""
    return cast(Function, numba.njit(_nrt=False, **_PART)(function))


def inline(function: Function) -> Function:
    """A small part of a kernel, always inlined. Unlike `inner`, it may return a view of an array."""
    return cast(Function, numba.njit(_nrt=True, forceinline=True, **_PART)(function))


def step(function: Function) -> Function:
    """A part that is pasted into its caller before compiling, so its callees are optimised only once."""
    return cast(Function, numba.njit(inline="always", **_PART)(function))
