"""The steps that make writes durable, with a named failpoint between each two."""

import os
import resource
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from errno import EDQUOT, EMFILE, ENFILE, ENOMEM, ENOSPC
from pathlib import Path
from typing import IO

import lmdb

from veildex.errors import DiskFullError, StorageError

HUGE_PAGE_BYTES = 1 << 21
_FULL_BELOW_BYTES = 1 << 20
FULL = "the data folder's disk is full; free some room and try again"

# Tests replace this to fail, or die, at a named moment.
failpoint: Callable[[str], None] = lambda name: None  # noqa: E731


def sync(path: Path) -> None:
    """Make a file's contents, or a folder's entries, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_parents(folder: Path) -> None:
    """Make durable the entries that lead to a folder, wherever we could have made them."""
    for parent in folder.resolve().parents:
        if parent.stat().st_dev == folder.stat().st_dev and os.access(parent, os.R_OK | os.W_OK):
            sync(parent)


def require_room(folder: Path, size_bytes: int) -> None:
    """Refuse a file that would fill the disk before it failed, and so fail the deletes beside it."""
    if shutil.disk_usage(folder).free < size_bytes:
        raise DiskFullError(FULL)


def private(path: str, flags: int) -> int:
    """An `opener` that creates files for their owner alone."""
    return os.open(path, flags | os.O_CREAT, 0o600)


@contextmanager
def new_file(path: Path) -> Iterator[IO[bytes]]:
    """Create, fill and sync a file, or leave none. Its folder is still to be synced."""
    with open(path, "xb", HUGE_PAGE_BYTES, opener=private) as file:
        try:
            failpoint("file.before_write")
            yield file
            file.flush()
            failpoint("file.before_sync")
            os.fsync(file.fileno())
        except BaseException:
            path.unlink()
            raise


def _limit_reached(error: Exception) -> str:
    """The limit of the process or the system that an error shows, if any."""
    number = getattr(error, "errno", 0)
    if number == EMFILE:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return f"this process has reached its limit of {limit:,} open files; raise it with `ulimit -n`"
    if number == ENFILE:
        return "the system has reached its limit of open files; raise fs.file-max"
    if number == ENOMEM or isinstance(error, lmdb.MemoryError):
        return "this process cannot map more memory; raise `ulimit -v`, or else vm.max_map_count"
    if isinstance(error, lmdb.MapFullError):
        return "the catalog has filled its share of this process's address space; raise `ulimit -v`"
    return ""


@contextmanager
def clear_errors(folder: Path) -> Iterator[None]:
    """Raise the disk's and LMDB's errors as ours. LMDB reports a full disk as any I/O error."""
    try:
        yield
    except (OSError, lmdb.Error) as error:
        if limit := _limit_reached(error):
            raise StorageError(limit) from error
        refused = isinstance(error, lmdb.DiskError) or getattr(error, "errno", 0) in (ENOSPC, EDQUOT)
        if refused or (folder.is_dir() and shutil.disk_usage(folder).free < _FULL_BELOW_BYTES):
            raise DiskFullError(FULL) from error
        cause = error.strerror if isinstance(error, OSError) else type(error).__name__
        raise StorageError(f"the data folder's disk failed: {cause}") from error
