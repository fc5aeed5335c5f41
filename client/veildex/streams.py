"""Transports that send single `identify` and `search` calls down a stream that stays open.

That spares each call the setting up of an RPC. A stream that fails is opened again by the next call.
"""

import math
import threading
import time
from collections.abc import Iterator
from queue import Empty, SimpleQueue
from typing import Any

from veildex.calls import Call
from veildex.errors import DeadlineError, UnavailableError
from veildex.remote import RemoteTransport
from veildex.v1 import gallery_pb2 as pb

STREAMED = {
    "Identify": ("IdentifyStream", pb.IdentifyStreamRequest, pb.IdentifyResponse),
    "Search": ("SearchStream", pb.SearchStreamRequest, pb.SearchResponse),
}
LATE = "the server did not answer in time"


def sole_result(answer: Any) -> Any:
    """Of a stream's next answer, which is None if the stream has ended."""
    if answer is None:
        raise UnavailableError("the server ended the stream without an answer")
    return answer.results[0]


class StreamTransport:
    """Once closed it makes ordinary calls, since nothing would end another stream."""

    def __init__(self, inner: RemoteTransport) -> None:
        self._inner, self._turn, self._closed = inner, threading.Lock(), False
        self._open: dict[str, tuple[SimpleQueue[Any], Iterator[Any]]] = {}
        self._asked_at = math.inf  # when the call that is waiting began

    def call(self, call: Call) -> Any:
        if call.method not in STREAMED:
            return self._inner.call(call)
        with self._turn:
            if self._closed:
                return self._inner.call(call)
            try:
                return self._exchange(call)
            except UnavailableError:
                # The server may have closed an idle stream, and a search is safe to repeat.
                return self._exchange(call)

    def _requests(self, queue: SimpleQueue[Any]) -> Iterator[Any]:
        """gRPC's thread waits here between probes, so it also keeps each one's deadline."""
        timeout_s = self._inner.timeout_s
        while True:
            try:
                if (request := queue.get(timeout=timeout_s)) is None:
                    return
                yield request
            except Empty:
                if time.monotonic() - self._asked_at >= (timeout_s or 0):
                    raise DeadlineError(LATE) from None

    def _exchange(self, call: Call) -> Any:
        method, request, response = STREAMED[call.method]
        if method not in self._open:
            queue: SimpleQueue[Any] = SimpleQueue()
            opening = Call(method, self._requests(queue), id, lengthy=True)
            self._open[method] = queue, self._inner.call(opening)
        queue, answers = self._open[method]
        try:
            self._asked_at = time.monotonic()
            queue.put(request(query=call.request.query))
            return response(result=sole_result(next(answers, None)))
        except BaseException:  # An answer that came late would be taken for the next probe's.
            self._end(method)
            raise
        finally:
            self._asked_at = math.inf

    def _end(self, method: str) -> None:
        queue, answers = self._open.pop(method)
        queue.put(None)
        answers.close()  # type: ignore[attr-defined]

    def close(self) -> None:
        with self._turn:
            self._closed = True
            for method in list(self._open):
                self._end(method)
