"""Health checks and reflection, which need no token. So that they cannot be hoarded, the oldest gives way."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from veildex import wire

_CALLS_MAX = 128

Answer = Callable[[AsyncIterator[Any], Any], Awaitable[None]]  # takes the requests and the call's context


class Public:
    def __init__(self) -> None:
        self._open: dict[asyncio.Task[Any] | None, None] = {}  # in order of age
        self._health = health.aio.HealthServicer()
        self._service_names = [service.full_name for service in wire.SERVICES]
        described = [*self._service_names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        self._reflection = reflection.aio.ReflectionServicer(described)

    async def report(self, is_serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in (health.OVERALL_HEALTH, *self._service_names):
            await self._health.set(name, statuses.SERVING if is_serving else statuses.NOT_SERVING)

    async def report_stopping(self) -> None:
        await self._health.enter_graceful_shutdown()

    def handlers(self) -> dict[str, dict[str, Any]]:
        """By service and method."""
        return {
            health.SERVICE_NAME: {
                "Check": self._handler(health_pb2.HealthCheckRequest, self._check),
                "Watch": self._handler(health_pb2.HealthCheckRequest, self._watch),
            },
            reflection.SERVICE_NAME: {
                "ServerReflectionInfo": self._handler(reflection_pb2.ServerReflectionRequest, self._describe)
            },
        }

    async def _check(self, requests: AsyncIterator[Any], context: Any) -> None:
        if (request := await anext(requests, None)) is not None:
            await context.write(await self._health.Check(request, context))

    async def _watch(self, requests: AsyncIterator[Any], context: Any) -> None:
        if (request := await anext(requests, None)) is not None:
            await self._health.Watch(request, context)

    async def _describe(self, requests: AsyncIterator[Any], context: Any) -> None:
        async for response in self._reflection.ServerReflectionInfo(requests, context):
            await context.write(response)

    def _handler(self, request_class: Any, answer: Answer) -> Any:
        async def handle(incoming: AsyncIterator[bytes], context: Any) -> None:
            task = asyncio.current_task()
            self._open[task] = None
            if len(self._open) > _CALLS_MAX and (oldest := next(iter(self._open))):
                del self._open[oldest]
                oldest.cancel()
            try:
                await answer((request_class.FromString(data) async for data in incoming), context)
            except DecodeError:
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the message is malformed")
            except asyncio.CancelledError:
                if task not in self._open:
                    await context.abort(grpc.StatusCode.CANCELLED, "too many calls without a token are open")
                raise
            finally:
                self._open.pop(task, None)

        return grpc.stream_stream_rpc_method_handler(
            handle, None, lambda response: response.SerializeToString()
        )
