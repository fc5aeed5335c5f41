"""Find and open the files, tell their format, and turn any failure into our own error."""

import io
import json
import os
import re
import select
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, NamedTuple

from veildex.errors import InputFileError, VeildexError
from veildex.files.layout import FilePath, Layout

PIPE = "-"
PAUSE = ""  # among the lines of live input: the next has not arrived, so pass on what there is
_PAUSE_S = 0.002  # A shorter gap may be just the writer waiting for a core.
CLUTTER = re.compile(r"\..*|~\$.*|readme.*|thumbs\.db|desktop\.ini|_success|(_common)?_metadata|.*\.md", re.I)
IMAGE = re.compile(r"(?s).*\.(jpe?g|jfif|png|webp|hei[cf]|avif|bmp|gif|tiff?|dng)", re.I)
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
    (
        rb"\xff\xd8\xff|\x89PNG|GIF8[79]a",
        "webp",
        "is a picture; give a command its file, or use veildex.FaceModel",
    ),
    (rb"<\?xml|<!DOCTYPE|%YAML", "xml html yaml yml", "is XML, HTML or YAML; save its records as JSON"),
    (rb"RDX\d\n|Obj\x01", "rds rdata avro orc", "is an R, Avro or ORC file; save its table as CSV"),
]


def name_of(path: FilePath) -> str:
    return "standard input" if path == PIPE else os.fspath(path)


def list_files(paths: Sequence[FilePath], labels: FilePath | None) -> list[FilePath]:
    """Replace each folder with its files, in order of name."""
    files, labels_file = list[FilePath](), Path(labels).resolve() if labels else None
    for path in paths:
        found = _data_files(Path(path), labels_file) if path != PIPE and os.path.isdir(path) else [path]
        if not found:
            raise InputFileError(f"{name_of(path)}: the folder has no files of embeddings")
        files += found
    if [*files, labels].count(PIPE) > 1:
        raise InputFileError("standard input can be read only once; put one of the inputs in a file")
    return files


def _data_files(folder: Path, labels: Path | None) -> list[FilePath]:
    files = (
        path for path in walk(folder) if not (CLUTTER.fullmatch(path.name) or IMAGE.fullmatch(path.name))
    )
    return [path for path in files if not (labels and path.resolve() == labels)]


def walk(folder: Path) -> Iterator[Path]:
    """The files at any depth, in order of name, but for those in hidden folders."""
    with _explained(str(folder)):
        for path in sorted(folder.iterdir()):
            if not path.is_dir():
                yield path
            elif not path.name.startswith((".", "__MACOSX", "@eaDir")):
                yield from walk(path)


@contextmanager
def _explained(file: str) -> Iterator[None]:
    try:
        yield
    except VeildexError:
        raise
    except ImportError as error:
        raise InputFileError(
            f'{file}: reading this needs {error.name}; pip install "veildex[files]"'
        ) from None
    except Exception as error:  # The parsers raise all sorts for a damaged file.
        reason = getattr(error, "strerror", None) or f"it may be damaged or cut short ({str(error)[:120]!r})"
        raise InputFileError(f"{file} cannot be read: {reason}") from error


class Source(NamedTuple):
    file: str
    format: str  # one of the binary formats, "raw" or "text"
    stream: IO[bytes]
    lines: Iterator[str]


@contextmanager
def opened(path: FilePath, layout: Layout, *, live: bool = False) -> Iterator[Source]:
    file = name_of(path)
    with _explained(file), nullcontext(sys.stdin.buffer) if path == PIPE else open(path, "rb") as binary:
        stream: Any = binary if hasattr(binary, "peek") else io.BufferedReader(io.BytesIO(binary.read()))
        head = stream.peek(512)[:512]
        format = "raw" if layout.templates == "raw" else _format_of(file, head)
        if format not in ("text", "raw", "npy") and not stream.seekable():
            stream = io.BytesIO(stream.read())  # Embeddings must not be left in a temporary file.
        marked = json.detect_encoding(head)  # Knows every byte-order mark.
        encoding = layout.encoding if layout.encoding and marked == "utf-8" else marked
        # Bad bytes are let through the decoder, which reads ahead, so that their row can be named.
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        try:
            yield Source(file, format, stream, _lines(file, text, live=live and not stream.seekable()))
        finally:
            text.detach()  # Standard input stays open.


def _lines(file: str, text: io.TextIOWrapper, *, live: bool) -> Iterator[str]:
    for row, line in enumerate(text, 1):
        if "\0" in line or (not line.isascii() and re.search("[\udc80-\udcff]", line)):
            raise InputFileError(
                f"{file}, row {row}: this is not {text.encoding} text; save it as UTF-8, or name its "
                "encoding, as in --encoding cp1252; for bare binary templates, give --templates raw"
            )
        yield line
        # Windows cannot tell whether a pipe has more.
        if live and (sys.platform == "win32" or not select.select([text], [], [], _PAUSE_S)[0]):
            yield PAUSE


def _format_of(file: str, head: bytes) -> str:
    known = next((name for signature, name in _BINARY.items() if head.startswith(signature)), "text")
    extension = Path(file).suffix[1:].lower()
    for signature, extensions, advice in _NOT_READ if known in ("text", "zip") else ():
        if (known == "text" and re.match(signature, head)) or extension in extensions.split():
            raise InputFileError(f"{file} {advice}")
    return known
