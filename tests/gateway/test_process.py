"""The gateway as a whole: its start, TLS, its server's absence, fuzzing, and the benchmark."""

import json
import os
import shutil
import socket
import ssl
import subprocess
import sys
from functools import partial

import pytest
from click.testing import CliRunner

import veildex
from gateway.parts import KEY, PROTECTOR, THRESHOLD, Gateway, status_of
from operations.tools import Authority, eventually
from support import Server
from veildex.photos.sources import _recipe_of
from veildex_tools import cli

# As where only the extra `gateway` is installed.
ABSENT = ["cv2", "onnxruntime", "PIL", "huggingface_hub", "numba", "lmdb", "grpc_health", "pythonjsonlogger"]
BARE = f"""
import sys
sys.modules.update(dict.fromkeys({ABSENT}))

import veildex.aio
async def fail(self, subject):
    raise KeyError(subject)
veildex.aio.Gallery.subject = fail

from veildex_tools.gateway import process
process._IDLE_S = 6

from veildex_tools.cli import main
main()
"""
# Left alone, schemathesis never makes an embedding that gets past the gateway.
FITTING = """
import itertools, schemathesis
turns = itertools.count()

@schemathesis.hook
def before_call(context, case, kwargs):
    if case.method == "POST" and case.operation.body and next(turns) % 2:
        case.media_type, case.body = "application/json", {"embedding": list(range(64))}
"""


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--key a.key --server 127.0.0.1:1 --listen 192.0.2.1:8443", "give --tls-certificate and --tls-key"),
        ("--key a.key --server 127.0.0.1:1 --tls-key a.key", "needs both"),
        ("--server 127.0.0.1:1", "--key FILE"),
    ],
)
def test_it_refuses_to_start_unsafely(tmp_path, monkeypatch, flags, complaint):
    monkeypatch.chdir(tmp_path)
    KEY.save("a.key")
    result = CliRunner().invoke(cli.veildex, ["gateway", *flags.split()])
    assert result.exit_code == 2 and complaint in result.stderr


def test_with_tls_both_ways_and_a_member_that_is_down(tmp_path, faces):
    authority = Authority(tmp_path, "ca")
    ours, theirs = authority.issue("gateway"), authority.issue("server")
    serving = "--tls-certificate", theirs[0], "--tls-key", theirs[1], "--tls-client-ca", authority.path
    flags = "--tls-certificate", ours[0], "--tls-key", ours[1], "--tls-ca", authority.path, "--timeout-s", "6"
    flags += "--client-certificate", theirs[0], "--client-key", theirs[1]
    trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trust.load_verify_locations(authority.path)

    def served():
        with trust.wrap_socket(socket.socket(), server_hostname="127.0.0.1") as connection:
            connection.connect(("127.0.0.1", gateway.port))
            return ssl.DER_cert_to_PEM_cert(connection.getpeercert(True))

    with socket.socket() as down, Server(tmp_path / "data", *serving) as server:
        down.bind(("127.0.0.1", 0))
        with server.connect(tls=veildex.Tls(authority.path, *theirs)) as client:
            client.create_gallery("staff", PROTECTOR.format, threshold=THRESHOLD)
        members = f"127.0.0.1:{down.getsockname()[1]},{server.address}"
        with Gateway(tmp_path, members, *flags, verify=trust) as gateway:
            call = gateway.caller(server.token)
            assert call("POST identify", faces[0])["match"] is None
            for new, old in zip(authority.issue("renewed"), ours, strict=True):
                shutil.copy(new, old)
            eventually(lambda: served() == ours[0].read_text())

            server.kill()
            assert call("POST identify", faces[0], 503)["error"] == "UnavailableError"
            assert gateway.http.get("/healthz").status_code == 200


def test_with_no_other_extra_and_a_fault_of_its_own(shared_server, grpc_client, staff, faces, tmp_path):
    named = veildex.Protector(KEY, dimension=128, model=_recipe_of("sface").id)
    grpc_client.create_gallery("photos", named.format)
    bare = [sys.executable, "-c", BARE]
    with Gateway(tmp_path, shared_server.address, "--timeout-s", "6", command=bare) as gateway:
        call, token = gateway.caller(shared_server.token), shared_server.token
        stalled = gateway.begin(token, "Content-Type: application/json", "Content-Length: 10")
        silent, unfinished = (socket.create_connection(("127.0.0.1", gateway.port), 30) for _ in range(2))
        unfinished.sendall(b"POST / HTTP/1.1\r\nHost: ")
        refused = gateway.begin("vdx_wrong", "Content-Length: 10")
        assert refused.recv(12) == b"HTTP/1.1 401"
        refused.sendall(b"{")
        assert call("POST identify", faces[0])["match"]["subject"] == "ann"
        assert "veildex[photos]" in gateway.caller(token, "photos")("POST search", b"JPEG", 409)["message"]
        assert call("GET subject", status=500, subject="secret-agent")["error"] == "InternalError"
        assert status_of(stalled) == 408
        for connection in silent, unfinished, refused:
            with connection, connection.makefile("rb") as rest:
                assert b"HTTP" not in rest.read()  # It times out unless the gateway closes the connection.
    assert "KeyError" in gateway.log.read_text() and "secret-agent" not in gateway.log.read_text()


def test_schemathesis_finds_no_server_error_and_no_answer_outside_the_schema(
    gateway, shared_server, staff, tmp_path
):
    (tmp_path / "fitting.py").write_text(FITTING)
    (tmp_path / "schemathesis.toml").write_text(
        'hooks = "fitting"\nparameters = {"path.gallery" = "staff"}\n'
    )
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{gateway.url}/openapi.json"]
    command += ["--header", f"Authorization: Bearer {shared_server.token}", "--checks", checks]
    command += ["--phases", "fuzzing", "--max-examples", "20", "--generation-deterministic"]
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    answered = partial(gateway.metric, "veildex_gateway_requests_total", route="search", status="200")
    before = answered()
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert answered() > before


def test_the_benchmark_runs():
    words = "bench --suite gateway --size 200 --seconds 0 --json"
    result = CliRunner().invoke(cli.veildex, words.split(), catch_exceptions=False)
    rows = {row["name"]: row for row in map(json.loads, result.stdout.splitlines())}
    assert rows["share of the gateway's answers that are Python's"]["measured"] == 1
    added = rows["identify through the gateway"]["median_ms"] - rows["identify from Python"]["median_ms"]
    assert rows["time that the gateway adds (ms)"]["measured"] == added
