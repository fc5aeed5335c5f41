# Generated from veildex/aio/streaming.py by `make blocking`. Edit that file, not this one.
"""A transport that sends single `identify` and `search` calls down a stream that stays open.

That spares each call the setting up of an RPC. A stream that fails is opened again by the next attempt.
"""

from threading import Lock
from typing import Any

from veildex.calls import Call, Transport
from veildex.retries import CallInterruptedError
from veildex.streams import Stream
from veildex.v1 import gallery_pb2 as pb

# For each single call: the method that streams it, that method's request, and the single call's response.
_STREAMED = {
    "Identify": ("IdentifyStream", pb.IdentifyStreamRequest, pb.IdentifyResponse),
    "Search": ("SearchStream", pb.SearchStreamRequest, pb.SearchResponse),
}


class StreamTransport:
    """Once closed it makes ordinary calls, since nothing would end another stream."""

    def __init__(self, inner: Transport) -> None:
        self._inner = inner
        self._turn = Lock()
        self._open: dict[str, Stream] = {}
        self._closed = False

    def call(self, call: Call) -> Any:
        if call.method in _STREAMED:
            with self._turn:
                if not self._closed:
                    return self._exchange(call)
        return self._inner.call(call)

    def _exchange(self, call: Call) -> Any:
        method, request_class, response_class = _STREAMED[call.method]
        if method not in self._open:
            self._open[method] = Stream.open(self._inner, method)
        try:
            answer = self._open[method].exchange(request_class(query=call.request.query), call.deadline)
            if answer is None:
                raise CallInterruptedError("the server ended the stream without an answer")
        except BaseException:  # An answer that came late would be taken for the next probe's.
            self._open.pop(method).close()
            raise
        return response_class(result=answer.results[0])

    def close(self) -> None:
        self._closed = True
        with self._turn:
            while self._open:
                _, stream = self._open.popitem()
                stream.close()
