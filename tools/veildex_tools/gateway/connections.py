"""Put a time limit on a connection that has no request in hand."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol


class Connection(H11Protocol):
    """A request's whole head must come within the keep-alive time of the start, or of the last answer.

    Uvicorn's own timer starts only after an answer, and any byte stops it. So a head that never ends, or the
    rest of a refused body, would hold a socket for ever.
    """

    _limit: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_limit()

    def on_response_complete(self) -> None:
        self._limit.cancel()
        self._start_limit()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._limit.cancel()
        super().connection_lost(exc)

    def _start_limit(self) -> None:
        self._limit = self.loop.call_later(self.timeout_keep_alive, self._close_if_waiting)

    def _close_if_waiting(self) -> None:
        if not self.cycle or self.cycle.response_complete:
            self.transport.close()
