"""Map a file so that the map holds no descriptor, and can give the file up while arrays still view it.

Python's own map of a file keeps a descriptor open, and cannot be closed under an array. So Python maps
empty address space, whose lifetime it manages, and the file is laid over that.
"""

import ctypes
import mmap
import os
from pathlib import Path

import numpy as np

from veildex_server.storage.disk import HUGE_PAGE_BYTES

_MAP_FIXED = 0x10
_MAP_FAILED = ctypes.c_void_p(-1).value
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)


class FileMap:
    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            space = mmap.mmap(-1, size + HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
            base = np.frombuffer(space, np.uint8).ctypes.data
            padding = -base % HUGE_PAGE_BYTES  # Only an aligned map can use huge pages.
            self._address = base + padding
            self.data = memoryview(space)[padding : padding + size]
            self._lay_over(mmap.MAP_SHARED, file.fileno())

    def _lay_over(self, flags: int, descriptor: int) -> None:
        size = len(self.data)
        if _libc.mmap(self._address, size, mmap.PROT_READ, flags | _MAP_FIXED, descriptor, 0) == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def is_cut_short(self) -> bool:
        """Reading past the end of a truncated file is a bus error."""
        try:
            return self._path.stat().st_size < len(self.data)
        except FileNotFoundError:  # The map keeps a file that was removed.
            return False

    def release(self) -> None:
        """Give up the file. Any array that still views it reads zeros."""
        self._lay_over(mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
