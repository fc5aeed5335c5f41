"""The client's side of a server that freezes or refuses, and of a fork."""

import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest

import veildex
from operations.tools import eventually
from veildex import remote, wire
from veildex.v1 import gallery_pb2 as pb


@contextmanager
def scripted(method, *codes):
    """A client, and the requests that its server gets for `method`.

    The server answers with each code in turn, and then repeats the last. For None it never answers.
    """
    received = []

    def answer(request, context):
        code = codes[min(len(received), len(codes) - 1)]
        received.append(request)
        if code is None:
            eventually(lambda: not context.is_active())
        elif code != "OK":
            context.abort(grpc.StatusCode[code], code)
        return b""

    server = grpc.server(ThreadPoolExecutor(1))
    for name, handler in ((method, answer), ("ListGalleries", lambda request, context: b"")):
        server.add_registered_method_handlers(
            wire.METHODS[name].containing_service.full_name,
            {name: grpc.unary_unary_rpc_method_handler(handler)},
        )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        with veildex.connect(f"127.0.0.1:{port}") as client:
            client.galleries()
            yield client, received
    finally:
        server.stop(None).wait()


def test_the_client_repeats_a_write_unchanged_but_not_a_change_of_tokens():
    with scripted("DropGallery", "UNAVAILABLE", "UNAVAILABLE", "OK") as (client, received):
        client.drop_gallery("a")
    assert received == received[:1] * 3
    assert pb.DropGalleryRequest.FromString(received[0]).request_id
    with scripted("RotateToken", "UNAVAILABLE", "OK") as (client, received):
        with pytest.raises(veildex.UnavailableError):
            client.rotate_token("a")
        assert len(received) == 1


def test_retries_do_not_feed_an_overload():
    with scripted("DropGallery", "RESOURCE_EXHAUSTED") as (client, received):
        for _ in range(50):
            with pytest.raises(veildex.OverloadedError):
                client.drop_gallery("a")
    assert 50 < len(received) <= 60
    with scripted("DropGallery", "CANCELLED") as (client, received), pytest.raises(veildex.OverloadedError):
        client.drop_gallery("a")
    assert len(received) == 2


def test_a_call_that_a_stopping_server_drops_waits_for_the_next():
    with scripted("DropGallery", "CANCELLED", "UNAVAILABLE", "OK") as (client, received):
        client.drop_gallery("a")
    assert len(received) == 3


def test_a_write_that_may_stand_is_never_reported_as_refused():
    with (
        scripted("DropGallery", "UNAVAILABLE", "RESOURCE_EXHAUSTED") as (client, _),
        pytest.raises(veildex.UnavailableError, match="may have been committed"),
    ):
        client.drop_gallery("a")


def test_closing_the_client_during_a_call_is_no_overload():
    with scripted("DropGallery", None) as (client, received), ThreadPoolExecutor(1) as pool:
        call = pool.submit(client.drop_gallery, "a")
        eventually(lambda: received)
        client.close()
        with pytest.raises(veildex.UnavailableError, match="closed"):
            call.result()


# A server that accepts no call once it has said its port, so that gRPC's own queue stays full.
STUCK_SERVER = """
import asyncio, grpc, sys

async def main():
    limits = [(f"grpc.server.max_pending_requests{kind}", 1) for kind in ("", "_hard_limit")]
    server = grpc.aio.server(options=limits)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(port, flush=True)
    sys.stdin.read()

asyncio.run(main())
"""


def test_a_refusal_by_grpcs_own_queue_is_an_overload():
    async def asynchronously():
        async with veildex.aio.connect(address) as client:
            await client.galleries()

    command = [sys.executable, "-c", STUCK_SERVER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        address = f"127.0.0.1:{process.stdout.readline().strip()}"
        try:
            with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
                queued = [channel.unary_unary("/any/Method").future(b"") for _ in range(20)]
                eventually(lambda: any(call.done() for call in queued))
                with veildex.connect(address) as client, pytest.raises(veildex.OverloadedError) as raised:
                    client.galleries()
                assert raised.type is veildex.OverloadedError
                with pytest.raises(veildex.OverloadedError, match="too many calls"):
                    asyncio.run(asynchronously())
        finally:
            process.kill()


def test_a_stream_to_a_frozen_server_ends(site, monkeypatch):
    for name in (
        "keepalive_time_ms",
        "keepalive_timeout_ms",
        "http2.ping_timeout_ms",
        "min_reconnect_backoff_ms",
    ):
        assert f"grpc.{name}" in remote._OPTIONS
        monkeypatch.setitem(remote._OPTIONS, f"grpc.{name}", 1000)
    with site.server.connect(timeout_s=3) as client:
        client.galleries()
        thaw = threading.Timer(60, site.server.process.send_signal, [signal.SIGCONT])
        thaw.start()
        site.server.process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(veildex.UnavailableError):
                client.purge()
        finally:
            thaw.cancel()
            site.server.process.send_signal(signal.SIGCONT)


FORKING = """
import os, sys, veildex

def child(action):
    if (pid := os.fork()) == 0:
        try:
            print("café" in action(), flush=True)
        except veildex.UnavailableError as error:
            print("fork" in str(error) and "refused", flush=True)
        sys.exit()
    os.waitpid(pid, 0)

child(lambda: veildex.connect(*sys.argv[1:]).galleries())
client = veildex.connect(*sys.argv[1:])
client.galleries()
child(client.galleries)
child(lambda: veildex.connect(*sys.argv[1:]).galleries())
print("café" in client.galleries())
"""


def test_a_forked_child_works_or_is_refused_and_never_hangs(site):
    command = [sys.executable, "-c", FORKING, site.server.address, site.server.token]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == ["True", "refused", "refused", "True"], done.stderr
