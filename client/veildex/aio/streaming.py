"""A transport that sends single `identify` and `search` calls down a stream that stays open.

That spares each call the setting up of an RPC. A stream that fails is opened again by the next attempt.
"""

from asyncio import Lock
from typing import Any

from veildex.calls import AsyncTransport, Call
from veildex.retries import CallInterruptedError
from veildex.streams import AsyncStream
from veildex.v1 import gallery_pb2 as pb

# For each single call: the method that streams it, that method's request, and the single call's response.
_STREAMED = {
    "Identify": ("IdentifyStream", pb.IdentifyStreamRequest, pb.IdentifyResponse),
    "Search": ("SearchStream", pb.SearchStreamRequest, pb.SearchResponse),
}


class StreamTransport:
    """Once closed it makes ordinary calls, since nothing would end another stream."""

    def __init__(self, inner: AsyncTransport) -> None:
        self._inner = inner
        self._turn = Lock()
        self._open: dict[str, AsyncStream] = {}
        self._closed = False

    async def call(self, call: Call) -> Any:
        if call.method in _STREAMED:
            async with self._turn:
                if not self._closed:
                    return await self._exchange(call)
        return await self._inner.call(call)

    async def _exchange(self, call: Call) -> Any:
        method, request_class, response_class = _STREAMED[call.method]
        if method not in self._open:
            self._open[method] = await AsyncStream.open(self._inner, method)
        try:
            answer = await self._open[method].exchange(request_class(query=call.request.query), call.deadline)
            if answer is None:
                raise CallInterruptedError("the server ended the stream without an answer")
        except BaseException:  # An answer that came late would be taken for the next probe's.
            await self._open.pop(method).close()
            raise
        return response_class(result=answer.results[0])

    async def close(self) -> None:
        self._closed = True
        async with self._turn:
            while self._open:
                _, stream = self._open.popitem()
                await stream.close()
