"""Write a file of biometric data: for its owner alone, and whole or absent.

The bytes go to a draft, which gets the file's name once it is synced. On Linux the draft has no name of
its own, so a killed process leaves nothing. Where it needs one, its writer locks it, and the next write
to that folder removes every draft that nobody has locked.
"""

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from veildex.errors import AlreadyExistsError, InvalidInputError, StorageError

if sys.platform != "win32":
    import fcntl

KEY_FILE_PREFIX = "veildex-key-1"
_DRAFT_PREFIX = ".veildex-draft-"
_OWNER_ONLY = 0o600
_OPEN_FILES = "/proc/self/fd"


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
    draft_path = path.parent / f"{_DRAFT_PREFIX}{secrets.token_hex(8)}"
    options: dict[str, Any] = {"mode": "w", "encoding": "utf-8", "newline": ""} if text else {"mode": "wb"}
    try:
        if path.exists() and not path.is_file():
            raise InvalidInputError(f"{path} is a folder, device or pipe; name a file")
        if path.exists() and _is_key_file(path):
            raise AlreadyExistsError(f"{path} exists already and is a key, which is never overwritten")
        if path.exists() and not overwrite:
            raise FileExistsError
        _remove_abandoned_drafts(path.parent)
        nameless = _open_nameless(path.parent)
        try:
            with open(draft_path if nameless is None else nameless, opener=_create, **options) as file:
                with suppress(OSError):  # With no locks on this file system, no draft is removed either.
                    _lock(file)
                yield file
                file.flush()
                os.fsync(file.fileno())
                if nameless is None:
                    _name_draft(file, draft_path, path, overwrite)
                else:
                    _name_nameless(nameless, draft_path, path, overwrite)
        finally:
            draft_path.unlink(missing_ok=True)
        sync_folder(path.parent)
    except FileExistsError:
        raise AlreadyExistsError(
            f"{path} exists already; choose another name, or overwrite it (--overwrite, or overwrite=True)"
        ) from None
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from None


def _is_key_file(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(KEY_FILE_PREFIX)) == KEY_FILE_PREFIX.encode()


def _open_nameless(folder: Path) -> int | None:
    """The descriptor of a new file that has no name, or None where there are no such files."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OPEN_FILES):
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, _OWNER_ONLY)
    return None


def _create(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_EXCL, _OWNER_ONLY)


def _name_nameless(descriptor: int, draft_path: Path, path: Path, overwrite: bool) -> None:
    def link(name: Path) -> None:
        # Only with a `src_dir_fd` does Python follow the link in /proc. An absolute path ignores its value.
        os.link(f"{_OPEN_FILES}/{descriptor}", name, src_dir_fd=descriptor)

    try:
        link(path)
    except FileExistsError:
        if not overwrite:
            raise
        link(draft_path)  # Only a rename replaces a file in one step, and it needs a name to start from.
        os.replace(draft_path, path)


def _name_draft(file: IO[Any], draft_path: Path, path: Path, overwrite: bool) -> None:
    if sys.platform == "win32":
        file.close()  # An open file cannot be renamed there.
    if not overwrite:
        try:
            os.link(draft_path, path)  # Unlike a rename, it spares a file that has appeared meanwhile.
            return
        except OSError:  # The name is taken, or this file system has no links, as FAT has none.
            if os.path.lexists(path):
                raise FileExistsError from None
    os.replace(draft_path, path)


def _lock(file: IO[Any]) -> None:
    """Raises OSError if it is locked already. Windows needs no lock, as it removes no file that is open."""
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_abandoned_drafts(folder: Path) -> None:
    for draft_path in folder.glob(f"{_DRAFT_PREFIX}*"):
        with suppress(OSError):  # It is being written, or is another user's.
            if draft_path.stat().st_size > 0:  # An empty one may be new, and about to be locked.
                with draft_path.open("r+b") as draft:
                    _lock(draft)
                draft_path.unlink()
