"""The service in the caller's own process, as a transport for the ordinary client."""

import atexit
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from veildex import wire
from veildex.calls import Call
from veildex.errors import UnavailableError, VeildexError
from veildex_server.engine.engine import Engine
from veildex_server.rpc.service import Service
from veildex_server.rpc.tokens import Tokens
from veildex_server.storage.backup import restore

__all__ = ["EmbeddedTransport", "restore"]


_STREAMING = {name for name, method in wire.METHODS.items() if method.client_streaming}


def _detached(error: VeildexError) -> VeildexError:
    """Its frames hold a snapshot, and so would hold up a purge for as long as the caller kept it."""
    error.__context__ = None
    return error.with_traceback(None)


def _answers(answers: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from answers
    except VeildexError as error:
        raise _detached(error) from None


class EmbeddedTransport:
    def __init__(self, folder: Path, threads: int | None) -> None:
        self.engine = Engine(folder, threads=threads)
        self._service = Service(self.engine)
        self._process: int | None = os.getpid()  # None once closed
        atexit.register(self.close)  # What was deleted is erased even if the program forgets to close.

    def _check(self) -> None:
        if self._process is None:
            raise UnavailableError("the client is closed")
        if self._process != os.getpid():
            raise UnavailableError(
                "an open data folder cannot be used after a fork; run a server, and connect to it"
            )

    @cached_property
    def _tokens(self) -> Tokens:
        return Tokens(self.engine.store.folder)

    def call(self, call: Call) -> Any:
        self._check()
        serve = getattr(self._service, call.method, None) or getattr(self._tokens, call.method)
        try:
            if call.method in _STREAMING and not isinstance(call.request, Iterator):
                answer = serve(iter([call.request]), self._check)
                return list(answer).pop() if isinstance(answer, Iterator) else answer
            answer = serve(call.request, self._check)
        except VeildexError as error:
            raise _detached(error) from None
        return _answers(answer) if call.sink else answer

    def close(self) -> None:
        if self._process == os.getpid():
            self._process = None
            atexit.unregister(self.close)
            self.engine.close()
