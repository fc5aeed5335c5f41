"""Gather the parts of a streamed enrolment into one set of rows, before the writer sees any of it."""

import ctypes
import mmap
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np
import xxhash

from veildex import limits
from veildex.errors import LimitError
from veildex_server.kernels.jit import Words
from veildex_server.storage import disk
from veildex_server.storage.rows import COLUMNS, Rows
from veildex_server.storage.texts import Texts

UNSET = "\x01"  # in a column of details: the subject keeps what they have
_MEMORY_BYTES_MAX = 1 << 24
# glibc keeps the hundreds of megabytes that a bulk load has freed, unless asked.
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", int)


class Staging:
    """Large enrolments wait in a file that has no name, so not even a crash leaves it behind."""

    def __init__(self, folder: Path) -> None:
        self.count = 0
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._words: list[Words] = []
        self._texts: list[Sequence[Texts]] = []
        self._digests = [xxhash.xxh3_64() for _ in range(1 + len(COLUMNS))]
        self._text_bytes = self._word_bytes = self._width = 0

    def close(self) -> None:
        if self._file:
            self._file.close()
            _trim_heap(0)

    def add(self, words: Words, texts: Sequence[Texts]) -> None:
        """`texts` has the columns of `storage.rows.COLUMNS`."""
        if not len(words):
            return
        self.count, self._width = self.count + len(words), words.shape[1]
        self._text_bytes += sum(len(column.data) for column in texts)
        if self.count > limits.STAGED_ROWS_MAX or self._text_bytes > limits.STAGED_TEXT_BYTES_MAX:
            raise LimitError(
                f"one enrolment takes at most {limits.STAGED_ROWS_MAX:,} templates and "
                f"{limits.STAGED_TEXT_BYTES_MAX >> 30} GiB of ids and attributes; split it"
            )
        self._digests[0].update(words.data)
        for digest, column in zip(self._digests[1:], texts, strict=True):
            if column.entries > 1 or column.entry(0) != UNSET:
                digest.update(column.data.data)
                digest.update(np.ascontiguousarray(column.codes).data if column is not texts[0] else b"")
        self._texts.append(texts)
        self._words.append(words)
        self._word_bytes += words.nbytes
        if self._word_bytes > _MEMORY_BYTES_MAX:
            with disk.clear_errors(self._folder):
                self._file = self._file or tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
                disk.failpoint("staging.before_write")
                for held in self._words:
                    rest = held.data.cast("B")
                    while rest:
                        rest = rest[self._file.write(rest) :]
            self._words.clear()

    def digest(self) -> bytes:
        """Tells a replay from another enrolment."""
        return b"".join(digest.digest() for digest in self._digests)

    def rows(self) -> Rows:
        """With ranked subjects, and as yet no enrolment ids."""
        if self._file:
            with disk.clear_errors(self._folder):
                mapping = mmap.mmap(self._file.fileno(), 0, prot=mmap.PROT_READ)
            words = np.frombuffer(mapping, np.uint64).reshape(-1, self._width)
        else:
            words = np.concatenate(self._words)
        subjects, *details = (Texts.concatenate(parts) for parts in zip(*self._texts, strict=True))
        self._texts.clear()
        return Rows(words, None, np.zeros(self.count, np.int64), subjects.canonical(), *details)
