"""Write a file of biometric data: for its owner alone, and whole or absent."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from veildex.errors import AlreadyExistsError, InvalidInputError, StorageError


def sync_folder(path: Path) -> None:
    if os.name == "posix":  # Elsewhere a folder cannot be opened.
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def private_file(
    path: str | os.PathLike[str], *, text: bool = False, overwrite: bool = False
) -> Iterator[IO[Any]]:
    path = Path(path)
    if path.exists() and not path.is_file():
        raise InvalidInputError(f"{path} is a folder, device or pipe; name a file")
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
        sync_folder(path.parent)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from None
