"""Serve the service over gRPC: authenticate, parse, time, and turn errors into status codes."""

import logging
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from veildex import limits, wire
from veildex.errors import DeadlineError, InvalidInputError, UnavailableError, VeildexError
from veildex.remote import is_loopback
from veildex_server.rpc.access import Access
from veildex_server.rpc.metrics import Metrics
from veildex_server.rpc.service import Service

_log = logging.getLogger(__name__)
_CALLS_MAX = 512  # An open stream holds a thread, busy or not.


class _Method:
    def __init__(self, descriptor: Any, service: Service, access: Access, metrics: Metrics) -> None:
        self._descriptor, self._access, self._metrics = descriptor, access, metrics
        self._serve = getattr(service, descriptor.name)
        self._request = GetMessageClass(descriptor.input_type)

    def handler(self) -> Any:
        takes, gives = self._descriptor.client_streaming, self._descriptor.server_streaming
        make = getattr(
            grpc, f"{'stream' if takes else 'unary'}_{'stream' if gives else 'unary'}_rpc_method_handler"
        )
        serialize = GetMessageClass(self._descriptor.output_type).SerializeToString
        return make(self._stream if gives else self._unary, response_serializer=serialize)

    def _parse(self, data: bytes) -> Any:
        try:
            return self._request.FromString(data)
        except DecodeError:
            raise InvalidInputError(f"the message is not a valid {self._request.DESCRIPTOR.name}") from None

    def _start(self, data: Any, context: Any) -> Any:
        def check() -> None:
            if not context.is_active():
                raise DeadlineError("the caller stopped waiting")

        self._access.authenticate(dict(context.invocation_metadata()).get("authorization", ""))
        return self._serve(
            map(self._parse, data) if self._descriptor.client_streaming else self._parse(data), check
        )

    @contextmanager
    def _answering(self, context: Any) -> Iterator[None]:
        began, code = time.perf_counter(), "CANCELLED"
        try:
            yield
            code = "OK"
        except grpc.RpcError:  # The caller has gone.
            raise
        except Exception as error:
            if not isinstance(error, VeildexError):
                # The error's own text may quote a subject, so only its kind and place are logged.
                where = "".join(traceback.format_tb(error.__traceback__))
                _log.error("%s failed with %s\n%s", self._descriptor.name, type(error).__name__, where)
                error = VeildexError("internal error; the server's log has more")
            code = error.status
            context.set_trailing_metadata([(wire.ERROR_KEY, type(error).__name__)])
            context.abort(grpc.StatusCode[code], str(error))
        finally:
            self._metrics.requests.labels(self._descriptor.name, code).observe(time.perf_counter() - began)

    def _unary(self, data: Any, context: Any) -> Any:
        with self._answering(context):
            return self._start(data, context)

    def _stream(self, data: Any, context: Any) -> Iterator[Any]:
        with self._answering(context):
            yield from self._start(data, context)


class Server:
    def __init__(self, address: str, service: Service, access: Access, metrics: Metrics) -> None:
        if not is_loopback(address):
            raise InvalidInputError(f"{address} is not a loopback address, and calls would travel in clear")
        self._workers = ThreadPoolExecutor(_CALLS_MAX, "rpc")
        options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", limits.MESSAGE_BYTES_MAX)]
        self._grpc = grpc.server(self._workers, options=options, maximum_concurrent_rpcs=_CALLS_MAX)
        names = [each.full_name for each in wire.SERVICES]
        for each in wire.SERVICES:
            handlers = {
                method.name: _Method(method, service, access, metrics).handler() for method in each.methods
            }
            self._grpc.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(each.full_name, handlers)]
            )
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        for name in names:
            self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        reflection.enable_server_reflection(
            [*names, health.SERVICE_NAME, reflection.SERVICE_NAME], self._grpc
        )
        try:
            port = self._grpc.add_insecure_port(address)
        except RuntimeError:
            raise UnavailableError(f"cannot listen on {address}; is another server there?") from None
        self.address = f"{address.rpartition(':')[0]}:{port}"
        self._grpc.start()

    def stop(self, grace_s: float) -> None:
        """Take no more calls, and give those in hand so long to finish."""
        self._health.enter_graceful_shutdown()
        self._grpc.stop(grace_s).wait()
        self._workers.shutdown()
