"""Compile Numba kernels, and keep them on disk such that no state of that disk can stop a start.

Numba's own cache raises on a file that a power cut emptied and on a disk that is full, and runs
whatever machine code a damaged file holds.
"""

import contextlib
import hashlib
import pickle
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import numba
import numpy as np
from numba.core import caching, serialize, types

Function = TypeVar("Function", bound=Callable[..., Any])
_PART = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}


class _Checksummed(caching.CompileResultCacheImpl):  # type: ignore[misc]
    def reduce(self, compiled: Any) -> tuple[bytes, bytes]:
        payload = serialize.dumps(super().reduce(compiled))
        return hashlib.sha256(payload).digest(), payload

    def rebuild(self, context: Any, stored: tuple[bytes, bytes]) -> Any:
        checksum, payload = stored
        if hashlib.sha256(payload).digest() != checksum:
            raise ValueError("a cached kernel is damaged")
        return super().rebuild(context, pickle.loads(payload))


class _ForgivingCache(caching.FunctionCache):  # type: ignore[misc]
    """What cannot be loaded is compiled again, and what cannot be saved is used all the same."""

    _impl_class = _Checksummed

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # Unpickling damaged bytes can raise anything.
            with contextlib.suppress(OSError):
                self.flush()  # Saving reads the index first, so it needs a sound one.
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(Exception):  # The disk is full, or a damaged index could not be replaced.
            super().save_overload(signature, compiled)


def reads(dtype: Any, dimensions: int = 1) -> Any:
    """The type of a contiguous array that a kernel only reads, and that may be a read-only map."""
    return types.Array(numba.from_dtype(np.dtype(dtype)), dimensions, "C", readonly=True)


def writes(dtype: Any, dimensions: int = 1) -> Any:
    return reads(dtype, dimensions).copy(readonly=False)


class Kernel(Protocol):
    def __call__(self, *arguments: Any, nogil: bool = True) -> Callable[[Function], Function]:
        """An entry point from Python, compiled on import.

        One that is always brief keeps the GIL: getting it back from a busy thread can take 5 ms.
        """


def kernels_of(sources: Iterable[Path]) -> Kernel:
    """The decorator for the kernels in some files.

    Numba's cache notices neither a change in a callee's file nor the bounds-check setting, so both go into
    the name that each kernel is cached under.
    """
    text = b"".join(path.read_bytes() for path in (Path(__file__), *sorted(sources)))
    version = hashlib.sha256(text + bytes([bool(numba.config.BOUNDSCHECK)])).hexdigest()[:8]

    def kernel(*arguments: Any, nogil: bool = True) -> Callable[[Function], Function]:
        def compile(function: Function) -> Function:
            function.__qualname__ += f"_{version}"
            dispatcher = numba.njit(nogil=nogil, error_model="numpy")(function)
            with contextlib.suppress(RuntimeError):  # No folder is writable: compile on every start.
                dispatcher._cache = _ForgivingCache(function)
            dispatcher.compile(arguments)
            dispatcher.disable_compile()
            return cast(Function, dispatcher)

        return compile

    return kernel


def inner(function: Function) -> Function:
    """A part of a kernel that allocates nothing, so that it need not count references to its arrays."""
    return cast(Function, numba.njit(_nrt=False, **_PART)(function))


def inline(function: Function) -> Function:
    """A small part of a kernel, always inlined. Unlike `inner`, it may return a view of an array."""
    return cast(Function, numba.njit(_nrt=True, forceinline=True, **_PART)(function))


def step(function: Function) -> Function:
    """A part that is pasted into its caller before compiling, so its callees are optimised only once."""
    return cast(Function, numba.njit(inline="always", **_PART)(function))


def unordered(function: Function) -> Function:
    """An `inner` part over finite numbers, whose sums and comparisons may be made in any order."""
    return cast(Function, numba.njit(_nrt=False, fastmath={"reassoc", "nnan", "nsz"}, **_PART)(function))
