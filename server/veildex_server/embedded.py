"""The service in the caller's own process, as a client's transport; and restoring a backup."""

import atexit
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from datetime import UTC, datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from veildex import names, wire
from veildex.calls import Call
from veildex.errors import InvalidInputError, UnavailableError
from veildex.results import Restoration
from veildex_server.engine.engine import Engine
from veildex_server.engine.restoration import Restore
from veildex_server.rpc import history, replay, tokens
from veildex_server.rpc.audit import Audit
from veildex_server.rpc.caller import Caller
from veildex_server.rpc.policy import POLICIES
from veildex_server.rpc.service import NoCluster, Service

_PEER = "embedded"


def _messages(call: Call) -> Iterator[Any]:
    return call.request if isinstance(call.request, Iterator) else iter([call.request])


class EmbeddedTransport:
    """Whoever can open the folder can do everything, so there are no tokens. Only writes are audited."""

    def __init__(self, folder: Path, threads: int | None) -> None:
        self._audit = Audit(folder)
        self.engine = Engine(folder, threads=threads, on_expiry=self._audit.record_expiry)
        self._service = Service(self.engine, partial(history.read, self._audit))
        self._reader = Caller(self._check)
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
    def _tokens(self) -> tokens.Tokens:
        return tokens.Tokens(self.engine.folder)

    def call(self, call: Call) -> Any:
        self._check()
        serve = getattr(self._service, call.method, None) or getattr(NoCluster(), call.method, None)
        serve = serve or getattr(self._tokens, call.method)
        if POLICIES[call.method].writes:
            responses = self._write(call, serve)
            return (response for response in responses) if call.sink else responses[-1]
        return self._read_streams(call, serve) if call.sink else serve(call.request, self._reader)

    def _read_streams(self, call: Call, serve: Any) -> Generator[Any]:
        for request in _messages(call):
            yield from serve(request, self._reader)

    def _write(self, call: Call, serve: Any) -> list[Any]:
        caller, requests = Caller(self._check), _messages(call)
        first = next(requests, None)
        if first is None:
            raise InvalidInputError(f"{call.method} needs a message, and received none")
        if wire.METHODS[call.method].client_streaming:
            with closing(serve(first, caller)) as upload:
                upload.add(first)
                for request in requests:
                    upload.add(request)
                responses: list[Any] = upload.finish()
        else:
            responses = [serve(first, caller)]
        if caller.written is not None:
            gallery = names.normal(getattr(first, "gallery", "")) or None
            self._audit.record(None, _PEER, call.method, gallery, "OK", caller.written)
            self._audit.flush()
        return responses

    def close(self) -> None:
        if self._process == os.getpid():
            self._process = None
            atexit.unregister(self.close)
            with closing(self._audit), closing(self.engine):
                self.engine.recalibrate(lambda: None)  # A short program would never get to it.


def restore(backup: Path, folder: Path, audit_folders: Sequence[Path]) -> Restoration:
    source = Restore(backup)
    later = replay.read(audit_folders, source.made_at, source.gallery_ids)

    def keep_revoked() -> None:
        if later.revoked:
            tokens.keep_revoked(folder, later.revoked)

    galleries = source.fill(folder, later.galleries, keep_revoked)
    if later.writes or any(gallery.deleted for gallery in galleries):
        Engine(folder, threads=1).close()  # which erases what was deleted again
    return Restoration(
        made_at=None if source.made_at is None else datetime.fromtimestamp(source.made_at, UTC),
        galleries=galleries,
        missing=source.missing,
        later_writes=later.writes if audit_folders else None,
        revoked_tokens=sorted(set(later.revoked.values())),
    )
