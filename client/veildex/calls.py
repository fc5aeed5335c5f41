"""What passes between a client's methods and a transport: gRPC, or the service itself in this process."""

import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

Metadata = tuple[tuple[str, str], ...]


class Call(NamedTuple):
    method: str
    # A message, or an iterator of them. A lone message to a method that streams gets a lone answer:
    # that is the same on the wire, and spares gRPC a thread or two.
    request: Any
    sink: Callable[[Any], object] | None = None  # gets each answer where the method returns a stream
    lengthy: bool = False  # It takes as long as its data is large, so it has no default deadline.
    deadline: float | None = None  # by `time.monotonic`; all attempts at a remote call share it
    metadata: Metadata | None = None  # in place of the transport's own, to pass on another caller's token


class Resumable(Iterator[Any]):
    """A stream of requests that can be sent again if its call is cut off. Any other iterator cannot.

    `remaining` is called before each attempt, and gives the requests that still need an answer.
    """

    def __init__(self, remaining: Callable[[], Iterator[Any]]) -> None:
        self.remaining = remaining
        self._requests = remaining()

    def __next__(self) -> Any:
        return next(self._requests)


class Transport(Protocol):
    def call(self, call: Call) -> Any:
        """The answer, or for a call with a sink a generator of them, which must be closed."""

    def close(self) -> None: ...


class AsyncTransport(Protocol):
    async def call(self, call: Call) -> Any:
        """The answer, or for a call with a sink an asynchronous generator of them, which must be closed."""

    async def close(self) -> None: ...


def seconds_until(deadline: float | None) -> float | None:
    return None if deadline is None else max(deadline - time.monotonic(), 0)


def new_request_id() -> str:
    return secrets.token_hex(16)
