"""Find and open the files, tell their formats by content, and turn any failure into our own error."""

import io
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

from veildex.errors import InputFileError, VeildexError
from veildex.files.layout import PICKLE_ADVICE, FilePath

PIPE = "-"
_MAGIC = {
    b"\x93NUMPY": "npy",
    b"PK\x03\x04": "npz",
    b"PAR1\x15": "parquet",
    b"MATLAB 5.0": "mat5",
    b"MATLAB 7.3": "mat73",
}
_NOT_DATA = re.compile(
    r"readme.*|thumbs\.db|desktop\.ini|_success|.*\.(md|jpe?g|png|bmp|gif|tiff?|webp)", re.I
)


def name_of(path: FilePath) -> str:
    return "standard input" if path == PIPE else os.fspath(path)


def list_files(paths: Sequence[FilePath], labels: FilePath | None) -> list[FilePath]:
    """Replace each folder with its files, in order of name."""
    files: list[FilePath] = []
    for path in paths:
        if path == PIPE or not os.path.isdir(path):
            files.append(path)
        elif found := list(_walk(Path(path), Path(labels).resolve() if labels else None)):
            files += found
        else:
            raise InputFileError(f"{name_of(path)}: the folder has no files of embeddings")
    if [*files, labels].count(PIPE) > 1:
        raise InputFileError("standard input can be read only once; put one of the inputs in a file")
    return files


def _walk(folder: Path, labels: Path | None) -> Iterator[Path]:
    with _explained(str(folder)):
        for path in sorted(folder.iterdir()):
            if path.name.startswith(".") or path.name == "__MACOSX":
                continue
            if path.is_dir():
                yield from _walk(path, labels)
            elif not _NOT_DATA.fullmatch(path.name) and not (labels and path.resolve() == labels):
                yield path


@contextmanager
def _explained(file: str) -> Iterator[None]:
    try:
        yield
    except VeildexError:
        raise
    except Exception as error:  # The parsers raise all sorts for a damaged file.
        reason = getattr(error, "strerror", None) or f"it may be damaged or cut short ({str(error)[:120]!r})"
        raise InputFileError(f"{file} cannot be read: {reason}") from error


class _Rewound(io.RawIOBase):
    """A pipe with its first bytes put back."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._head.readinto(buffer) or int(self._rest.readinto1(buffer))


class Source:
    """An open file. Its `kind` is one of the binary formats, or "text"."""

    def __init__(self, file: str, stream: IO[bytes], *, borrowed: bool = False) -> None:
        self.file, self._head = file, stream.read(16)
        self.kind = next((kind for magic, kind in _MAGIC.items() if self._head.startswith(magic)), "text")
        if stream.seekable() and not borrowed:  # Standard input is never closed, so it is always wrapped.
            stream.seek(-len(self._head), os.SEEK_CUR)
        elif self.kind in ("text", "npy"):
            stream = io.BufferedReader(_Rewound(self._head, stream))
        else:  # These formats need to seek, and embeddings must not be left in a temporary file.
            stream = io.BytesIO(self._head + stream.read())
        self.stream = stream

    def lines(self, encoding: str | None) -> tuple[str, Iterator[str]]:
        """The first line that holds anything, and all the lines."""
        if re.match(rb"\x80[\x02-\x05]", self._head) or self.file.endswith((".pkl", ".pickle")):
            raise InputFileError(f"{self.file} {PICKLE_ADVICE}")
        marked = json.detect_encoding(self._head)
        lines, top = self._decoded(encoding if encoding and marked == "utf-8" else marked), []
        for line in lines:
            top.append(line)
            if line.strip():
                break
        return "".join(top).strip(), chain(top, lines)

    def _decoded(self, encoding: str) -> Iterator[str]:
        # Bad bytes are let through the decoder, which reads ahead, so that their row can be named.
        text = io.TextIOWrapper(self.stream, encoding, errors="surrogateescape")
        self._text = text  # Collecting it would close the stream.
        for row, line in enumerate(text, 1):
            if "\0" in line:
                raise InputFileError(
                    f"{self.file}, row {row}: expected text, NumPy, Parquet or MATLAB data, received other "
                    "binary data; decompress or convert it, or give --templates raw for bare templates"
                )
            if not line.isascii() and re.search("[\udc80-\udcff]", line):
                raise InputFileError(
                    f"{self.file}, row {row}: this is not {encoding} text; "
                    "save it as UTF-8, or name its encoding, as in --encoding cp1252"
                )
            yield line


@contextmanager
def opened(path: FilePath) -> Iterator[Source]:
    with _explained(name_of(path)):
        if path == PIPE:
            yield Source(name_of(path), sys.stdin.buffer, borrowed=True)
        else:
            with open(path, "rb") as stream:
                yield Source(name_of(path), stream)
