"""Write a file of biometric data: for its owner alone, and whole or absent."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from veildex.errors import AlreadyExistsError, StorageError


@contextmanager
def private_file(
    path: str | os.PathLike[str], *, text: bool = False, overwrite: bool = False
) -> Iterator[IO[Any]]:
    path = Path(path)
    if path.exists() and not overwrite:
        raise AlreadyExistsError(f"{path} exists already; choose another name, or ask to overwrite it")
    options: dict[str, Any] = {"mode": "w", "encoding": "utf-8", "newline": ""} if text else {}
    try:
        with tempfile.NamedTemporaryFile(
            dir=path.parent, prefix=f".{path.name}.", delete=False, **options
        ) as file:
            try:
                yield file
                file.flush()
                os.fsync(file.fileno())
                file.close()
                os.replace(file.name, path)
            finally:
                Path(file.name).unlink(missing_ok=True)
        if os.name == "posix":
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from None
