"""Each operation is written once, as a generator that yields its calls and is sent their answers.

`blocking` and `awaitable` run such a generator over a transport: gRPC, asyncio gRPC, or the service
itself in this process.
"""

import functools
import secrets
from collections.abc import Callable, Coroutine, Generator
from contextlib import aclosing, closing
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

from veildex.errors import VeildexError

P = ParamSpec("P")
T = TypeVar("T")


class Call(NamedTuple):
    method: str
    # A message, or an iterator of them. A lone message to a method that streams gets a lone answer:
    # that is the same on the wire, and spares gRPC a thread or two.
    request: Any
    sink: Callable[[Any], object] | None = None  # gets each answer where the method returns a stream
    lengthy: bool = False  # It takes as long as its data is large, so it has no default deadline.


Operation = Generator[Call, Any, T]


class Transport(Protocol):
    def call(self, call: Call) -> Any:
        """The answer, or a generator of them. An asyncio transport's are awaitable and asynchronous."""

    def close(self) -> Any: ...


class Handle(Protocol):
    """A client or a gallery."""

    _transport: Transport


H = TypeVar("H", bound=Handle)


def new_request_id() -> str:
    return secrets.token_hex(16)


def blocking(operation: Callable[Concatenate[H, P], Operation[T]]) -> Callable[Concatenate[H, P], T]:
    @functools.wraps(operation)
    def method(self: H, /, *args: P.args, **kwargs: P.kwargs) -> T:
        steps = operation(self, *args, **kwargs)
        resume, outcome = steps.send, None
        try:
            while True:
                try:
                    call = resume(outcome)
                except StopIteration as finished:
                    return finished.value  # type: ignore[no-any-return]
                try:
                    resume, outcome = steps.send, self._transport.call(call)
                    if call.sink:
                        with closing(outcome):  # That gives back the call's snapshot.
                            for each in outcome:
                                call.sink(each)
                except VeildexError as error:
                    resume, outcome = steps.throw, error
        finally:
            steps.close()

    return method


def awaitable(
    operation: Callable[Concatenate[H, P], Operation[T]],
) -> Callable[Concatenate[H, P], Coroutine[Any, Any, T]]:
    @functools.wraps(operation)
    async def method(self: H, /, *args: P.args, **kwargs: P.kwargs) -> T:
        steps = operation(self, *args, **kwargs)
        try:
            call = next(steps)
            while True:
                try:
                    answer = await self._transport.call(call)
                    if call.sink:
                        async with aclosing(answer):
                            async for each in answer:
                                call.sink(each)
                except VeildexError as error:
                    call = steps.throw(error)
                else:
                    call = steps.send(answer)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]
        finally:
            steps.close()

    return method
