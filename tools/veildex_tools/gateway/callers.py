"""Admit callers by asking the server, and make their calls over the one connection that all share.

The server checks the token of every call. The gateway has it checked before it reads a body too, so that a
stranger costs little. That would double the time of an embedding's call, so recent callers are remembered.
"""

import hashlib
from collections import OrderedDict
from typing import Any, NamedTuple

from veildex.aio import Gallery
from veildex.aio.retrying import RetryingTransport
from veildex.calls import Call
from veildex.remote import AsyncRemoteTransport, token_metadata
from veildex.templates import TemplateFormat

_REMEMBERED_MAX = 1024


class _WithToken:
    """The shared transport, as one caller uses it."""

    def __init__(self, shared: AsyncRemoteTransport, token: str) -> None:
        self._shared, self._metadata = shared, token_metadata(token)

    async def call(self, call: Call) -> Any:
        return await self._shared.call(call._replace(metadata=self._metadata))

    async def close(self) -> None:
        """The other callers still need it."""


class Caller(NamedTuple):
    """One token's use of one gallery."""

    token_hash: str
    gallery: Gallery
    # If the server was asked for this request, the live formats that it gave.
    fresh_formats: list[TemplateFormat] | None


class Callers:
    def __init__(self, shared: AsyncRemoteTransport, timeout_s: float) -> None:
        self._shared, self._timeout_s = shared, timeout_s
        self._remembered = OrderedDict[tuple[str, str], Gallery]()  # by token hash and name, oldest first

    async def admit(self, token: str, name: str) -> Caller:
        token_hash = hashlib.sha256(token.encode()).hexdigest()
        if gallery := self._remembered.get((token_hash, name)):
            return Caller(token_hash, gallery, None)
        members = len(self._shared.addresses)
        transport = RetryingTransport(_WithToken(self._shared, token), self._timeout_s, members)
        gallery = Gallery(transport, name, [])
        formats = await gallery.formats()
        self._remembered[token_hash, name] = gallery
        if len(self._remembered) > _REMEMBERED_MAX:
            self._remembered.popitem(last=False)
        return Caller(token_hash, gallery, formats)
