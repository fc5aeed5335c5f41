"""Pass a write on to the leader, byte for byte. The leader vets it, audits it and counts it.

It uses gRPC's blocking API, since `grpc.aio` loses the leader's error if that comes while it is sending.
"""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Any

import grpc

from veildex import remote
from veildex.errors import InvalidInputError, UnavailableError
from veildex_server.rpc.guard import ServerCall

_LONE_BYTES_MAX = 1 << 20  # One message of no more than this is sure to get one response.


class NotSentError(UnavailableError):
    """The leader could not be reached, and the same write may be offered to the next."""


class ForwardedWrite:
    def __init__(self, call: ServerCall) -> None:
        self._call, self._loop = call, asyncio.get_running_loop()
        self._begun = call.unread

    async def _read(self) -> bytes | None:
        return await self._call.connection.read(paced=self._call.method.is_upload)

    async def _begin(self) -> None:
        """Read enough to tell a lone message from a stream."""
        while len(self._begun) < 1 + self._call.method.is_upload and (data := await self._read()) is not None:
            self._begun.append(data)
        if not self._begun:
            raise InvalidInputError(f"{self._call.method.name} needs a message, and received none")

    def _messages(self) -> Iterator[bytes]:
        """For a thread of gRPC's."""
        while self._begun:
            yield self._begun.pop(0)
        while (data := asyncio.run_coroutine_threadsafe(self._read(), self._loop).result()) is not None:
            yield data

    async def _lone_response(self, rpc: Any) -> list[bytes]:
        done = asyncio.Event()
        rpc.add_done_callback(lambda _: self._loop.call_soon_threadsafe(done.set))
        await done.wait()
        return [rpc.result()]

    async def send(self, channel: grpc.Channel, metadata: Sequence[tuple[str, str]]) -> bytes:
        """Returns the last response."""
        if not self._begun:
            await self._begin()
        call, is_lone = self._call, len(self._begun) == 1 and len(self._begun[0]) <= _LONE_BYTES_MAX
        options = {"metadata": metadata, "timeout": call.context.time_remaining()}
        rpc: Any = (
            channel.unary_unary(call.method.path) if is_lone else channel.stream_stream(call.method.path)
        )
        rpc = rpc.future(self._begun[0], **options) if is_lone else rpc(self._messages(), **options)
        try:
            responses: list[bytes] = await (
                self._lone_response(rpc) if is_lone else asyncio.to_thread(list, rpc)
            )
        except grpc.RpcError as error:
            raise self._failure(error, is_lone) from None
        finally:
            rpc.cancel()
        call.has_request = False
        for response in responses[:-1]:
            await call.connection.write(response, paced=True)
        return responses[-1]

    def _failure(self, error: Any, is_lone: bool) -> Exception:
        if named := remote.error_named_by_server(error):
            self._call.has_request = False
            return named(error.details())
        if is_lone and error.details().startswith(remote.NOT_SENT):
            return NotSentError()
        return UnavailableError(f"the leader did not answer, and the write may stand: {error.details()}")
