"""Find and open the files, tell their format, and turn any failure into our own error."""

import importlib
import io
import json
import os
import re
import select
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

from veildex.errors import InputFileError, VeildexError
from veildex.files.layout import FilePath

PIPE = "-"
PAUSE = ""  # among the lines of live input: the next has not arrived, so pass on what there is
_LIVE_DELAY_S = 0.02  # Lines that arrive within this time share a batch.
_NOT_DATA = re.compile(
    r"\..*|~\$.*|readme.*|thumbs\.db|desktop\.ini|_success|(_common)?_metadata"
    r"|.*\.(md|jpe?g|png|bmp|gif|tiff?|webp)",
    re.I,
)
PICKLE_ADVICE = (
    "holds pickled Python objects, which can run code and are never loaded; if you trust it, load it "
    "yourself and call numpy.savez(path, embeddings=numpy.stack(vectors), "
    "subjects=numpy.array(names, dtype=str))"
)
_BINARY = {
    b"\x93NUMPY": "npy",
    b"PK\x03\x04": "zip",
    b"PAR1\x15": "parquet",
    b"MATLAB 5": "mat5",
    b"MATLAB 7": "mat73",
    b"\x89HDF": "hdf5",
}
_SAVE = "and save the embeddings and subjects with numpy.savez"
_COPY = "in psql, export it with \\copy (SELECT ...) TO 'faces.csv' CSV HEADER"
# A signature, the extensions that give the format away without one, and what to say.
_NOT_READ = [
    (rb"\x80[\x02-\x05]", "pkl pickle joblib pt pth", PICKLE_ADVICE),
    (rb"SQLite f", "", 'is an SQLite database; export it with sqlite3 -csv -header FILE "SELECT ..."'),
    (rb"(?s).{3}\0{5}\{", "", f"is a safetensors file; load it with safetensors.numpy.load_file, {_SAVE}"),
    (rb"\S+ \0B[FDC][VM]", "ark scp", f"is a Kaldi archive; load it with kaldiio.load_ark, {_SAVE}"),
    (rb"(ARROW1|FEA1)\0", "arrow", "is an Arrow or Feather file; save it with pyarrow.parquet.write_table"),
    (rb"(?s)Ix(F[2I]|M[p2])..\0", "faiss index", f"is a FAISS index; call its reconstruct_n, {_SAVE}"),
    (rb"PGDMP\x01|--\s+-- PostgreSQL", "sql", f"is an SQL dump; restore it and, {_COPY}"),
    (rb".*\|.*\n-+\+-", "", f"is a table as psql displays it; {_COPY}"),
    (rb"[\[({]+'|[\[(]+(array|tensor)\(.*\n?.*\), ", "", f"is printed Python; run it again {_SAVE}"),
    (rb"\xd0\xcf\x11\xe0", "ods numbers xlsb", "is an office document; save its table as .xlsx or CSV"),
    (rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf", "tar rar", "is compressed; unpack it"),
    (rb"\xff\xd8\xff|\x89PNG|GIF8[79]a", "webp", f"is a picture; run a face model on it, {_SAVE}"),
    (rb"<\?xml|<!DOCTYPE|%YAML", "xml html yaml yml", "is XML, HTML or YAML; save its records as JSON"),
    (rb"RDX\d\n|Obj\x01", "rds rdata avro orc", "is an R, Avro or ORC file; save its table as CSV"),
]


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
            if path.is_dir():
                yield from () if path.name.startswith((".", "__MACOSX")) else _walk(path, labels)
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


def library(name: str, file: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputFileError(
            f'{file}: reading this needs {name.partition(".")[0]}; run: pip install "veildex[files]"'
        ) from None


class _Pipe(io.RawIOBase):
    """A pipe with its first bytes put back, which can tell whether another line is on its way."""

    def __init__(self, head: bytes, rest: Any, *, live: bool) -> None:
        self._head, self._rest, self._live = io.BytesIO(head), rest, live
        self._lines_read, self._deadline = 0, 0.0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._rest.read1(len(buffer))
        buffer[: len(data)] = data
        if self._live:
            self._lines_read += data.count(b"\n")
            self._deadline = self._deadline or time.monotonic() + _LIVE_DELAY_S
        return len(data)

    def pauses_after(self, line_number: int) -> bool:
        if not self._live or line_number < self._lines_read:
            return False
        try:
            more, _, _ = select.select([self._rest], [], [], max(0, self._deadline - time.monotonic()))
        except (OSError, ValueError):  # Windows cannot ask this of a pipe.
            more = []
        self._deadline = self._deadline if more else 0.0
        return not more


class Source:
    """An open file. Its `format` is one of the binary formats, "raw" or "text"."""

    def __init__(self, file: str, stream: Any, *, raw: bool, live: bool) -> None:
        self.file, self._pipe = file, None
        self._head = stream.read1(512)
        self._head += stream.read(max(0, 8 - len(self._head)))  # A slow pipe may give less than a signature.
        self.format = "raw" if raw else _format_of(file, self._head)
        if stream.seekable() and file != name_of(PIPE):  # Standard input is wrapped, so that it stays open.
            stream.seek(-len(self._head), os.SEEK_CUR)
        elif self.format in ("text", "raw", "npy"):
            self._pipe = _Pipe(self._head, stream, live=live)
            stream = io.BufferedReader(self._pipe)
        else:  # These formats need to seek, and embeddings must not be left in a temporary file.
            stream = io.BytesIO(self._head + stream.read())
        self.stream: IO[bytes] = stream

    def lines(self, encoding: str | None) -> Iterator[str]:
        marked = json.detect_encoding(self._head)  # Knows every byte-order mark.
        encoding = encoding if encoding and marked == "utf-8" else marked
        # Bad bytes are let through the decoder, which reads ahead, so that their row can be named.
        with io.TextIOWrapper(self.stream, encoding, errors="surrogateescape") as text:
            for row, line in enumerate(text, 1):
                if "\0" in line:
                    raise InputFileError(
                        f"{self.file}, row {row}: expected text, received a NUL byte; if the file is binary, "
                        "convert it to CSV or NumPy, or give --templates raw for bare templates"
                    )
                if not line.isascii() and re.search("[\udc80-\udcff]", line):
                    raise InputFileError(
                        f"{self.file}, row {row}: this is not {encoding} text; "
                        "save it as UTF-8, or name its encoding, as in --encoding cp1252"
                    )
                yield line
                if self._pipe and self._pipe.pauses_after(row):
                    yield PAUSE


@contextmanager
def opened(path: FilePath, *, raw: bool = False, live: bool = False) -> Iterator[Source]:
    with (
        _explained(name_of(path)),
        nullcontext(sys.stdin.buffer) if path == PIPE else open(path, "rb") as stream,
    ):
        yield Source(name_of(path), stream, raw=raw, live=live)


def _format_of(file: str, head: bytes) -> str:
    """One of the binary formats, or "text"."""
    known = next((name for signature, name in _BINARY.items() if head.startswith(signature)), "text")
    if known in ("text", "zip"):
        extension = Path(file).suffix[1:].lower()
        for signature, extensions, advice in _NOT_READ:
            if (known == "text" and re.match(signature, head)) or extension in extensions.split():
                raise InputFileError(f"{file} {advice}")
    return known
