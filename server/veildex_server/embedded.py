"""The service in the caller's own process, as a transport for the ordinary client."""

import atexit
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from veildex.calls import Call
from veildex.errors import UnavailableError
from veildex_server.engine.engine import Engine
from veildex_server.rpc.service import Service
from veildex_server.rpc.tokens import Tokens
from veildex_server.storage.backup import restore

__all__ = ["EmbeddedTransport", "restore"]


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
        return serve(call.request, self._check)

    def close(self) -> None:
        if self._process == os.getpid():
            self._process = None
            atexit.unregister(self.close)
            self.engine.close()
