"""Where tasks run: on local threads, or on Dask, which then schedules, moves data and retries."""

import gc
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from veildex.errors import InvalidInputError, StateError, UnavailableError
from veildex.remote import is_loopback, split_address
from veildex_server.engine.comparing import usable_cores
from veildex_tools.dedupe.tasks import Chunk

CONNECT_TIMEOUT_S = 15.0
_PART_BYTES = 1 << 22  # of a chunk in one task. Dask takes a task of over 10 MB for a mistake.


class Runner(NamedTuple):
    executor: Executor
    share: Callable[[Chunk], Any]  # gives what stands for a chunk among a task's arguments


class Tls(NamedTuple):
    """Each file that is left out comes from Dask's own configuration."""

    tls_ca_file: Path | None = None
    tls_client_cert: Path | None = None
    tls_client_key: Path | None = None


def _same(chunk: Chunk) -> Chunk:
    return chunk


def _joined(*parts: Chunk) -> Chunk:
    return Chunk(
        np.concatenate([each.words for each in parts]),
        np.concatenate([each.starts for each in parts]),
        np.concatenate([each.planes for each in parts]),
    )


def _send(client: Any, chunk: Chunk) -> Any:
    """As a task's result, which Dask makes again if its worker dies. Scattered data would be lost."""
    count = -(-sys.getsizeof(chunk) // _PART_BYTES)
    parts = map(Chunk, *(np.array_split(each, count) for each in (chunk.words, chunk.starts, chunk.planes)))
    sent = [client.submit(_same, part, pure=False) for part in parts]
    return sent[0] if count == 1 else client.submit(_joined, *sent, pure=False)


def _version() -> str:
    return metadata.version("veildex")


@contextmanager
def on_threads(threads: int | None = None) -> Iterator[Runner]:
    pool = ThreadPoolExecutor(threads or usable_cores(), "dedupe")
    try:
        yield Runner(pool, _same)
    finally:
        pool.shutdown(cancel_futures=True)


def _require_private(role: str, address: str) -> None:
    scheme, _, host_port = address.rpartition("://")
    split_address(host_port)
    if scheme != "tls" and not (scheme in ("", "tcp") and is_loopback(host_port)):
        raise InvalidInputError(
            f"expected the {role} at tls://HOST:PORT or on loopback, received {address}; templates must not "
            "travel in clear, so start Dask with TLS and give --dask-ca-file, --dask-cert and --dask-key"
        )


def _connect(address: str, tls: Tls) -> Any:
    try:
        import distributed
    except ModuleNotFoundError:
        raise UnavailableError("a scheduler needs Dask; install 'veildex[cluster]'") from None
    gc.collect()  # If a client that failed earlier is collected while the next starts, Dask deadlocks.
    try:
        files = {name: str(path) for name, path in tls._asdict().items() if path}
        security = distributed.Security(require_encryption=address.startswith("tls://") or None, **files)
        return distributed.Client(address, security=security, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, TypeError, RuntimeError) as error:  # The last two are Dask's for TLS that is half set.
        raise UnavailableError(
            f"cannot connect to the scheduler at {address}: {error}; check the address and the TLS files"
        ) from None


def _check_workers(client: Any) -> None:
    try:
        client.wait_for_workers(1, timeout=CONNECT_TIMEOUT_S)
    except TimeoutError:
        raise UnavailableError("the scheduler has no workers; start some with `dask worker`") from None
    try:
        versions = client.run(_version)
    except Exception as error:  # Dask raises whatever a worker did.
        raise StateError(
            f"a worker cannot run veildex: {error}; install 'veildex[cluster]' on each"
        ) from None
    for address, version in versions.items():
        _require_private("worker", address)
        if version != _version():
            raise StateError(f"expected veildex {_version()} on the worker at {address}, found {version}")


@contextmanager
def on_dask(address: str, tls: Tls = Tls()) -> Iterator[Runner]:  # noqa: B008
    _require_private("scheduler", address)
    client = _connect(address, tls)
    try:
        _check_workers(client)
        yield Runner(client.get_executor(pure=False), partial(_send, client))
    finally:
        client.close()
