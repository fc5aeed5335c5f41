"""The ways to get a blocking client: over gRPC, or in this process. Its methods are in `blocking`."""

import os
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from veildex import limits
from veildex.blocking.client import Client
from veildex.blocking.retrying import RetryingTransport
from veildex.errors import UnavailableError
from veildex.remote import TIMEOUT_S, RemoteTransport, Tls
from veildex.results import Restoration


def connect(
    address: str | Iterable[str],
    token: str | None = None,
    *,
    timeout_s: float | None = TIMEOUT_S,
    tls: Tls | None = None,
) -> Client:
    """A client of the server at HOST:PORT. Beyond loopback it needs `tls`.

    For a cluster, give its members' addresses, as a list or with commas. The client picks one at random, and
    moves to another when that fails.

    `timeout_s` bounds each call but those that move bulk data. Once the server has answered, it is also
    how long a call waits for the server to come back.
    """
    remote = RemoteTransport(address, token, tls)
    return Client(RetryingTransport(remote, timeout_s, len(remote.addresses)))


def _embedded() -> ModuleType:
    try:
        from veildex_server import embedded
    except ModuleNotFoundError as error:
        raise UnavailableError(f"using a data folder needs {error.name}; install 'veildex[server]'") from None
    return embedded


def open(path: str | os.PathLike[str], threads: int | None = None) -> Client:
    """A client of the data folder at `path`, served in this process. `threads` bounds one search's cores."""
    threads = None if threads is None else limits.within("threads", threads, 1, limits.THREADS_MAX)
    return Client(_embedded().EmbeddedTransport(Path(path).absolute(), threads))


def restore(
    backup: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    audit_folder: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
) -> Restoration:
    """Make a new data folder at `path` from a backup file, whole or not at all.

    A backup undoes all that happened after it. Given the folder of the audit log, or several, this repeats
    the later deletions, suspensions and revocations, and lists what it cannot repeat.
    """
    folders = [audit_folder] if isinstance(audit_folder, str | os.PathLike) else audit_folder
    restoration: Restoration = _embedded().restore(
        Path(backup), Path(path), [*dict.fromkeys(map(Path, folders))]
    )
    return restoration
