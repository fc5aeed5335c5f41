"""One open stream that answers a request at a time, blocking and asyncio. `aio.streaming` uses it.

The stream has no deadline and each request has one, which the two forms keep in different ways.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from queue import Empty, SimpleQueue
from typing import Any, Self

from veildex.calls import AsyncTransport, Call, Transport, seconds_until
from veildex.errors import DeadlineError

_LATE = "the server did not answer in time"


def _opening_call(method: str, requests: Iterator[Any] | AsyncIterator[Any]) -> Call:
    return Call(method, requests, sink=lambda answer: None)  # `exchange` reads the answers itself.


class Stream:
    _answers: Generator[Any]

    def __init__(self) -> None:
        self._queue: SimpleQueue[Any] = SimpleQueue()  # None ends it.
        self._deadline: float | None = None  # of the request that awaits its answer

    @classmethod
    def open(cls, transport: Transport, method: str) -> Self:
        stream = cls()
        stream._answers = transport.call(_opening_call(method, stream._requests()))
        return stream

    def _requests(self) -> Iterator[Any]:
        """gRPC's thread waits here between requests, so it also keeps each one's deadline."""
        while True:
            try:
                request = self._queue.get(timeout=seconds_until(self._deadline))
            except Empty:
                if seconds_until(self._deadline) == 0:
                    raise DeadlineError(_LATE) from None
                continue
            if request is None:
                return
            yield request

    def exchange(self, request: Any, deadline: float | None) -> Any:
        """The answer, or None if the stream has ended."""
        self._deadline = deadline
        try:
            self._queue.put(request)
            return next(self._answers, None)
        finally:
            self._deadline = None

    def close(self) -> None:
        self._queue.put(None)
        self._answers.close()


class AsyncStream:
    _answers: AsyncGenerator[Any]

    def __init__(self) -> None:
        self._queue: asyncio.Queue[Any] = asyncio.Queue()  # None ends it.

    @classmethod
    async def open(cls, transport: AsyncTransport, method: str) -> Self:
        stream = cls()
        stream._answers = await transport.call(_opening_call(method, stream._requests()))
        return stream

    async def _requests(self) -> AsyncIterator[Any]:
        while (request := await self._queue.get()) is not None:
            yield request

    async def exchange(self, request: Any, deadline: float | None) -> Any:
        """The answer, or None if the stream has ended."""
        self._queue.put_nowait(request)
        try:
            async with asyncio.timeout(seconds_until(deadline)):
                return await anext(self._answers, None)
        except TimeoutError:
            raise DeadlineError(_LATE) from None

    async def close(self) -> None:
        self._queue.put_nowait(None)
        await self._answers.aclose()
