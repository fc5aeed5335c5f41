"""Tell a file's format from its first bytes, and name the formats that we do not read."""

import re

from veildex.errors import InputFileError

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


def format_of(file: str, head: bytes) -> str:
    """One of the binary formats, or "text"."""
    known = next((name for signature, name in _BINARY.items() if head.startswith(signature)), "text")
    extension = file.rpartition(".")[2].lower() if "." in file and known in ("text", "zip") else None
    for signature, extensions, advice in _NOT_READ:
        if (known == "text" and re.match(signature, head)) or extension in extensions.split():
            raise InputFileError(f"{file} {advice}")
    return known
