"""The client's side of a server that restarts, freezes or refuses."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import veildex
from veildex import remote, wire
from veildex.v1 import gallery_pb2 as pb


def test_the_client_repeats_a_write_unchanged_but_not_a_change_of_tokens():
    received = []

    def flaky(request, context):
        received.append(request)
        if received.count(request) < 3:
            context.abort(grpc.StatusCode.UNAVAILABLE, "restarting")
        return b""

    server, handler = grpc.server(ThreadPoolExecutor(1)), grpc.unary_unary_rpc_method_handler(flaky)
    for service, method in zip(wire.SERVICES, ("DropGallery", "RotateToken"), strict=True):
        server.add_registered_method_handlers(service.full_name, {method: handler})
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with veildex.connect(f"127.0.0.1:{port}") as client:
        client.drop_gallery("a")
        with pytest.raises(veildex.UnavailableError):
            client.rotate_token("a")
    server.stop(None).wait()
    assert len(received) == 4
    assert pb.DropGalleryRequest.FromString(received[0]).request_id


def test_a_stream_to_a_frozen_server_ends(site, monkeypatch):
    for name in (
        "keepalive_time_ms",
        "keepalive_timeout_ms",
        "http2.ping_timeout_ms",
        "min_reconnect_backoff_ms",
    ):
        assert f"grpc.{name}" in remote._OPTIONS
        monkeypatch.setitem(remote._OPTIONS, f"grpc.{name}", 1000)
    with site.server.connect() as client:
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
