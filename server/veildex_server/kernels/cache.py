"""Keep compiled kernels on disk, such that no state of that disk can stop a start.

Numba's own cache raises on a file that a power cut emptied and on a disk that is full, and runs
whatever machine code a damaged file holds.
"""

import contextlib
import hashlib
import pickle
from typing import Any

from numba.core import caching, serialize


class _Checksummed(caching.CompileResultCacheImpl):  # type: ignore[misc]
    def reduce(self, compiled: Any) -> tuple[bytes, bytes]:
        payload = serialize.dumps(super().reduce(compiled))
        return hashlib.sha256(payload).digest(), payload

    def rebuild(self, context: Any, stored: tuple[bytes, bytes]) -> Any:
        checksum, payload = stored
        if hashlib.sha256(payload).digest() != checksum:
            raise ValueError("a cached kernel is damaged")
        return super().rebuild(context, pickle.loads(payload))


class ForgivingCache(caching.FunctionCache):  # type: ignore[misc]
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
