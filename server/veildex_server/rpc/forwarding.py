"""Pass a write on to the leader, byte for byte. The leader vets it, audits it and counts it.

It uses gRPC's blocking API, since `grpc.aio` loses the leader's error if that comes while it is sending.
"""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from veildex import remote
from veildex.errors import InvalidInputError, UnavailableError
from veildex_server.rpc.capacity import Slots
from veildex_server.rpc.guard import ServerCall

_STREAMS_MAX = 32  # Each holds two threads.
_LONE_BYTES_MAX = 1 << 20  # One message of no more than this is sure to get one response.


class NotSentError(UnavailableError):
    """The leader could not be reached, and the same write may be offered to the next."""


class Forwarder:
    def __init__(self) -> None:
        self._streams = Slots("forwarded streams", _STREAMS_MAX)
        self._threads = ThreadPoolExecutor(_STREAMS_MAX, "forwarding")

    async def forward(
        self, call: ServerCall, channel: grpc.Channel, metadata: Sequence[tuple[str, str]]
    ) -> bytes:
        """Returns the last response. After `NotSentError`, the request is in `call.unread`."""
        await _read_ahead(call)
        is_lone = len(call.unread) == 1 and len(call.unread[0]) <= _LONE_BYTES_MAX
        options = {"metadata": metadata, "timeout": call.context.time_remaining()}
        try:
            responses = await (_send_lone if is_lone else self._send_stream)(call, channel, options)
        except grpc.RpcError as error:
            raise _failure(call, error, is_lone) from None
        call.has_request = False
        for response in responses[:-1]:
            await call.connection.write(response, paced=True)
        return responses[-1]

    async def _send_stream(self, call: ServerCall, channel: Any, options: dict[str, Any]) -> list[bytes]:
        def messages() -> Iterator[bytes]:  # for a thread of gRPC's
            while call.unread:
                yield call.unread.pop(0)
            while (data := asyncio.run_coroutine_threadsafe(_read(call), loop).result()) is not None:
                yield data

        loop = asyncio.get_running_loop()
        call.take(self._streams)
        rpc = channel.stream_stream(call.method.path)(messages(), **options)
        try:
            return await loop.run_in_executor(self._threads, list, rpc)
        finally:
            rpc.cancel()


async def _read(call: ServerCall) -> bytes | None:
    return await call.connection.read(paced=call.method.is_upload)


async def _read_ahead(call: ServerCall) -> None:
    """Far enough to tell a lone message from a stream."""
    if call.unread:
        return
    while len(call.unread) < 1 + call.method.is_upload and (data := await _read(call)) is not None:
        call.unread.append(data)
    if not call.unread:
        raise InvalidInputError(f"{call.method.name} needs a message, and received none")


async def _send_lone(call: ServerCall, channel: Any, options: dict[str, Any]) -> list[bytes]:
    loop, done = asyncio.get_running_loop(), asyncio.Event()
    rpc = channel.unary_unary(call.method.path).future(call.unread[0], **options)
    rpc.add_done_callback(lambda _: loop.call_soon_threadsafe(done.set))
    try:
        await done.wait()
    finally:
        rpc.cancel()
    return [rpc.result()]


def _failure(call: ServerCall, error: Any, is_lone: bool) -> Exception:
    if named := remote.error_named_by_server(error):
        call.has_request = False
        return named(error.details())
    if is_lone and error.details().startswith(remote.NOT_SENT):
        return NotSentError()
    return UnavailableError(f"the leader did not answer, and the write may stand: {error.details()}")
