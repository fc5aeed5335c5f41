"""Certificates: which are served, how they are replaced, and when a client's stops admitting it."""

import asyncio
import http.client
import shutil
import socket
import ssl
import subprocess
from contextlib import closing
from datetime import UTC, datetime

import grpc
import pytest
from click.testing import CliRunner
from cryptography import x509
from grpc.experimental import session_cache
from prometheus_client import CollectorRegistry

import veildex
from operations.tools import Authority, audited, eventually, metric
from support import Server, program
from veildex_server.rpc import tls
from veildex_server.rpc.monitor import Monitor
from veildex_server.rpc.tls import Certificate
from veildex_tools.cli import veildex as command

P_256 = "ec -pkeyopt ec_paramgen_curve:P-256"
# By the name that the refusal gives, the options of `openssl req -newkey`.
UNSERVABLE = {
    "Ed25519": "ed25519",
    "Ed448": "ed448",
    "P-521": "ec -pkeyopt ec_paramgen_curve:P-521",
    "secp256k1": "ec -pkeyopt ec_paramgen_curve:secp256k1",
    "RSA-PSS of 2,048 bits": "rsa-pss -pkeyopt rsa_keygen_bits:2048",
    "RSA of 1,024 bits": "rsa:1024",
}


def self_signed(folder, key_options, names="IP:127.0.0.1"):
    """The paths of a certificate and its key, made as docs/security.md says."""
    line = f"req -x509 -newkey {key_options} -nodes -keyout tls.key -out tls.crt -subj /CN=veildex"
    if names:
        line += f" -addext subjectAltName={names}"
    subprocess.run([program("openssl"), *line.split()], cwd=folder, check=True, capture_output=True)
    return folder / "tls.crt", folder / "tls.key"


def test_an_unusable_certificate_is_refused_at_the_start(tmp_path):
    authority = Authority(tmp_path, "ca")
    good, expired = authority.issue("good"), authority.issue("expired", days=-1)
    for paths, complaint in [
        ((*expired, None), "valid only from"),
        ((good[0], expired[1], None), "its unencrypted key"),
        ((*good, good[1]), "expected PEM certificates"),
        ((good[0], tmp_path / "absent", None), "cannot read"),
        ((good[0], __file__.replace("test_tls", "conftest"), None), "expected PEM"),
    ]:
        with pytest.raises(veildex.InvalidInputError, match=complaint):
            Certificate(*paths)


def test_mutual_tls_with_certificates_replaced_while_serving(tmp_path):
    old, new = Authority(tmp_path, "old"), Authority(tmp_path, "new")
    (certificate, key), trusted = old.issue("server"), shutil.copy(old.path, tmp_path / "trusted.crt")
    flags = "--tls-certificate", certificate, "--tls-key", key, "--tls-client-ca", trusted
    before, after = (veildex.Tls(each.path, *each.issue(f"client-{each.path.stem}")) for each in (old, new))

    def accepted(tls):
        with server.connect(tls=tls) as client:
            try:
                return bool(client.rotate_token("spare"))  # which is not retried
            except veildex.UnavailableError:
                return False

    async def listed():
        async with veildex.aio.connect(server.address, server.token, tls=before) as client:
            return await client.galleries()

    with Server(tmp_path / "data", *flags) as server, server.connect(tls=before) as connected:
        connected.create_token("spare", "search")
        assert asyncio.run(listed()) == []
        files = "--tls-ca", before.ca, "--tls-certificate", before.certificate, "--tls-key", before.key
        arguments = ["token", "list", "--server", server.address, *map(str, files)]
        assert "spare" in CliRunner().invoke(command, arguments, env={"VEILDEX_TOKEN": server.token}).stdout
        for refused in [
            None,
            veildex.Tls(old.path),
            veildex.Tls(old.path, *old.issue("expired", days=-1)),
            veildex.Tls(old.path, after.certificate, after.key),
            veildex.Tls(new.path, before.certificate, before.key),
        ]:
            assert not accepted(refused)
        assert not audited(server, method="RotateToken")

        old.issue("server", days=-1)
        eventually(lambda: metric(server, "veildex_certificate_stale"))
        assert accepted(before)
        shutil.copy(new.path, trusted)
        new.issue("server")
        eventually(lambda: not metric(server, "veildex_certificate_stale"))
        assert accepted(after)
        assert not accepted(before)
        assert connected.galleries() == []


def test_https_health_follows_the_certificate_and_waits_for_no_silent_client(tmp_path):
    def status(authority):
        context = ssl.create_default_context(cafile=authority.path)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        with closing(http.client.HTTPSConnection(monitor.address, context=context, timeout=30)) as connection:
            connection.request("GET", "/healthz")
            return connection.getresponse().status

    old, new, serving = Authority(tmp_path, "old"), Authority(tmp_path, "new"), [False, True]
    certificate = Certificate(*old.issue("server"), None)
    monitor = Monitor("127.0.0.1:0", certificate, CollectorRegistry(), {"/healthz": serving.pop})
    with closing(monitor), socket.create_connection(monitor.server_address):
        assert status(old) == 200
        new.issue("server")
        certificate.refresh()
        assert status(new) == 503


@pytest.mark.parametrize("name", UNSERVABLE)
def test_a_certificate_that_grpc_cannot_serve_is_refused_by_name_at_the_start(tmp_path, name):
    with pytest.raises(veildex.InvalidInputError, match=f"gRPC cannot serve .*tls.crt.*{name}"):
        Certificate(*self_signed(tmp_path, UNSERVABLE[name]), None)


def test_a_clients_certificate_is_refused_as_the_servers(tmp_path):
    with pytest.raises(veildex.InvalidInputError, match="lacks serverAuth"):
        Certificate(*self_signed(tmp_path, f"{P_256} -addext extendedKeyUsage=clientAuth"), None)


def test_a_replacement_is_served_only_if_grpc_can_serve_it(tmp_path):
    def is_served(authority):
        with server.connect(tls=veildex.Tls(authority)) as client:
            return client.galleries() == []

    certificate, key = self_signed(tmp_path, P_256)
    first = shutil.copy(certificate, tmp_path / "first.crt")
    with Server(tmp_path / "data", "--tls-certificate", certificate, "--tls-key", key) as server:
        for name in "Ed25519", "P-521", "RSA-PSS of 2,048 bits":
            self_signed(tmp_path, UNSERVABLE[name])
            eventually(lambda name=name: f"whose key is {name}" in server.log.read_text())
            assert metric(server, "veildex_certificate_stale") == 1
            assert is_served(first)
        assert "reloaded" not in server.log.read_text()
        for count, key_options in enumerate(["rsa:2048", "ec -pkeyopt ec_paramgen_curve:P-384"], 1):
            self_signed(tmp_path, key_options)
            eventually(lambda count=count: server.log.read_text().count("reloaded") == count)
            assert is_served(certificate)
        assert metric(server, "veildex_certificate_stale") == 0


@pytest.mark.parametrize(
    "names", ["DNS:faces.example", "DNS:*.faces.example", "DNS:*.local,DNS:faces", "IP:2001:db8::1", None]
)
def test_a_certificate_may_name_any_host(tmp_path, names):
    certificate, key = self_signed(tmp_path, P_256, names)
    assert Certificate(certificate, key, None).expires_at == expiry_of(certificate).timestamp()


def expiry_of(path):
    return x509.load_pem_x509_certificate(path.read_bytes()).not_valid_after_utc


def credentials_of(authority, certificate, key):
    return grpc.ssl_channel_credentials(*(path.read_bytes() for path in (authority.path, key, certificate)))


def short_lived_client(authority):
    """Its credentials, and a function that tells whether they have expired."""
    certificate, key = authority.issue("client", days=5 / 86_400)
    return credentials_of(authority, certificate, key), lambda: datetime.now(UTC) > expiry_of(certificate)


def resuming_options():
    """Channels that share these each have their own connection, and resume the last one's session."""
    sessions = session_cache.ssl_session_cache_lru(1)
    return [
        ("grpc.ssl_session_cache", sessions),
        ("grpc.ssl_target_name_override", "localhost"),  # gRPC keeps no session for a bare address.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", 0),
    ]


def test_an_expired_client_is_refused_on_its_connection_and_on_a_resumed_session(tmp_path):
    def call(channel):
        list_galleries = channel.unary_unary("/veildex.v1.GalleryService/ListGalleries")
        ended = list_galleries.future(b"", 30, [("authorization", f"Bearer {server.token}")])
        return ended.code().name, "the client's certificate expired" in (ended.details() or "")

    authority, options = Authority(tmp_path, "ca"), resuming_options()
    certificate, key = authority.issue("server")
    flags = "--tls-certificate", certificate, "--tls-key", key, "--tls-client-ca", authority.path
    with Server(tmp_path / "data", *flags) as server:
        credentials, has_expired = short_lived_client(authority)
        with grpc.secure_channel(server.address, credentials, options) as connected:
            assert call(connected) == ("OK", False)
            eventually(has_expired)
            with grpc.secure_channel(server.address, credentials, options) as resumed:
                assert call(resumed) == ("UNAVAILABLE", True)  # A full handshake would not give our words.
            assert call(connected) == ("UNAVAILABLE", True)


def test_a_session_is_not_resumed_once_its_authority_is_no_longer_trusted(tmp_path):
    def status():
        with grpc.secure_channel(server.address, credentials, options) as channel:
            return channel.unary_unary("/grpc.health.v1.Health/Check").future(b"", 30).code().name

    authority, options = Authority(tmp_path, "ca"), resuming_options()
    (certificate, key), trusted = authority.issue("server"), shutil.copy(authority.path, tmp_path / "trusted")
    flags = "--tls-certificate", certificate, "--tls-key", key, "--tls-client-ca", trusted
    credentials = credentials_of(authority, *authority.issue("client"))
    with Server(tmp_path / "data", *flags) as server:
        assert status() == "OK"
        shutil.copy(Authority(tmp_path, "other").path, trusted)
        eventually(lambda: "reloaded" in server.log.read_text())
        assert status() == "UNAVAILABLE"


def test_an_asyncio_server_reloads_its_certificate_and_refuses_an_expired_client(tmp_path):
    authority, options = Authority(tmp_path, "ca"), resuming_options()

    async def answer(request, context):
        resumed = context.auth_context()["ssl_session_reused"] == [b"true"]
        try:
            tls.require_unexpired_client(context)
        except veildex.UnavailableError:
            return f"refused, {resumed=}".encode()
        return f"admitted, {resumed=}".encode()

    async def call(port, credentials):
        async with grpc.aio.secure_channel(f"127.0.0.1:{port}", credentials, options) as channel:
            return await channel.unary_unary("/test/Call")(b"", timeout=30)

    async def run():
        stranger = Authority(tmp_path, "other")
        certificate, server = Certificate(*stranger.issue("server"), authority.path), grpc.aio.server()
        handlers = {"Call": grpc.unary_unary_rpc_method_handler(answer)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", handlers)])
        port = server.add_secure_port("127.0.0.1:0", certificate.credentials())
        await server.start()
        try:
            authority.issue("server")
            certificate.refresh()
            credentials, has_expired = short_lived_client(authority)
            assert await call(port, credentials) == b"admitted, resumed=False"
            await asyncio.to_thread(eventually, has_expired)
            assert await call(port, credentials) == b"refused, resumed=True"
        finally:
            await server.stop(None)

    asyncio.run(run())
