"""The asyncio client. Its methods are those of `veildex.Client` and `veildex.Gallery`, awaited.

The other modules here are also the source of `veildex.blocking`: after a change, run `make blocking`.
"""

from collections.abc import Iterable

from veildex.aio.client import Client
from veildex.aio.gallery import Gallery
from veildex.aio.retrying import RetryingTransport
from veildex.remote import TIMEOUT_S, AsyncRemoteTransport, Tls

__all__ = ["Client", "Gallery", "connect"]


def connect(
    address: str | Iterable[str],
    token: str | None = None,
    *,
    timeout_s: float | None = TIMEOUT_S,
    tls: Tls | None = None,
) -> Client:
    """As `veildex.connect`. Call it inside the event loop that will use the client."""
    remote = AsyncRemoteTransport(address, token, tls)
    return Client(RetryingTransport(remote, timeout_s, len(remote.addresses)))
