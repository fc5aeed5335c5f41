"""Pass a write on to the leader, byte for byte. The leader vets it, audits it and counts it."""

import asyncio
from collections.abc import Sequence
from typing import Any

import grpc

from veildex import remote
from veildex.errors import InvalidInputError, UnavailableError
from veildex_server.rpc.guard import ServerCall


async def forward(call: ServerCall, channel: Any, metadata: Sequence[tuple[str, str]]) -> bytes:
    """Returns the last response."""
    method, connection = call.method, call.connection
    first = await connection.read(paced=method.is_upload)
    if first is None:
        raise InvalidInputError(f"{method.name} needs a message, and received none")
    second = await connection.read(paced=True) if method.is_upload else None
    options = {"metadata": metadata, "timeout": call.context.time_remaining()}
    pump = None
    if second is None:
        rpc = channel.unary_stream(method.path)(first, **options)
    else:
        rpc = channel.stream_stream(method.path)(**options)
        pump = asyncio.create_task(_pump(call, rpc, [first, second]))
        # Or its next write would fail, and grpc.aio put an error of its own in place of the leader's.
        rpc.add_done_callback(lambda _: pump.cancel())
    call.has_request = False
    try:
        last: bytes = await rpc.read()
        while (following := await rpc.read()) is not grpc.aio.EOF:
            await connection.write(last, paced=True)
            last = following
        return last
    except grpc.aio.AioRpcError as error:
        if named := remote.error_named_by_server(error):
            raise named(error.details()) from None
        call.has_request = True
        raise UnavailableError(
            f"the leader did not answer, and the write may stand: {error.details()}"
        ) from None
    finally:
        rpc.cancel()


async def _pump(call: ServerCall, rpc: Any, begun: list[bytes]) -> None:
    try:
        while begun:
            await rpc.write(begun.pop(0))
        while (data := await call.connection.read(paced=True)) is not None:
            await rpc.write(data)
        await call.connection.require_clean_end()
        await rpc.done_writing()
    except (grpc.aio.AioRpcError, asyncio.InvalidStateError):  # Reading its response says why.
        return
    except grpc.aio.BaseError:  # The client has gone.
        rpc.cancel()
