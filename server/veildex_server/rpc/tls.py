"""The server's certificate, read again when its files change, and the expiry of its clients' certificates.

A bad replacement is never used. All of this serves a `grpc.aio` server as it does a threaded one.
"""

import logging
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import grpc
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID

from veildex.errors import InvalidInputError, UnavailableError
from veildex.remote import read_pem

_log = logging.getLogger(__name__)
_HANDSHAKE_TIMEOUT_S = 10.0
_RETRY_INTERVAL_S = 10.0  # Files that were refused may become valid unchanged, as their start date comes.
_CLIENTS_CACHED = 4096


class _Pems(NamedTuple):
    chain: bytes
    key: bytes
    client_ca: bytes | None


class Certificate:
    def __init__(self, chain: Path, key: Path, client_ca: Path | None) -> None:
        self._chain_path, self._key_path, self._client_ca_path = chain, key, client_ca
        self._complaint: str | None = None
        self._last_tried: _Pems | None = None
        self._retry_at = 0.0
        self._load(self._read())

    @property
    def stale(self) -> bool:
        """The files hold something that cannot be used."""
        return self._complaint is not None

    def _read(self) -> _Pems:
        chain, key = read_pem(self._chain_path), read_pem(self._key_path)
        assert chain and key
        return _Pems(chain, key, read_pem(self._client_ca_path))

    def _load(self, pems: _Pems) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            leaf = x509.load_pem_x509_certificates(pems.chain)[0]
            context.load_cert_chain(self._chain_path, self._key_path, password=b"")
        except (OSError, ValueError) as error:
            if isinstance(error, ssl.SSLError) and error.reason == "EE_KEY_TOO_SMALL":
                raise self._unservable(leaf) from None
            raise InvalidInputError(
                f"expected a PEM certificate in {self._chain_path}, "
                f"and its unencrypted key in {self._key_path}"
            ) from None
        try:
            if pems.client_ca:
                x509.load_pem_x509_certificates(pems.client_ca)
        except ValueError:
            raise InvalidInputError(f"expected PEM certificates in {self._client_ca_path}") from None
        start, end = leaf.not_valid_before_utc, leaf.not_valid_after_utc
        if not start <= datetime.now(UTC) <= end:
            raise InvalidInputError(
                f"the certificate in {self._chain_path} is valid only from {start} to {end}"
            )
        usages = _extension(leaf, x509.ExtendedKeyUsage)
        if usages and ExtendedKeyUsageOID.SERVER_AUTH not in usages:
            raise InvalidInputError(
                f"expected a server's certificate in {self._chain_path}, but its usage lacks serverAuth"
            )
        if self._read() != pems:
            raise InvalidInputError(f"{self._chain_path} or its key changed while being read")
        if not _grpc_can_serve(pems, leaf):
            raise self._unservable(leaf)
        self._in_use, self.expires_at, self.context = pems, end.timestamp(), context
        self._configuration = grpc.ssl_server_certificate_configuration(
            [(pems.key, pems.chain)], pems.client_ca
        )

    def _unservable(self, leaf: x509.Certificate) -> InvalidInputError:
        return InvalidInputError(
            f"gRPC cannot serve the certificate in {self._chain_path}, whose key is {_key_type(leaf)}; "
            "expected one that names its host, with a P-256 or P-384 key, "
            "or a plain RSA key of 2,048 bits or more"
        )

    def refresh(self) -> None:
        """Take up the files if they have changed. It then blocks for a handshake over loopback."""
        try:
            pems = self._read()
            if pems != self._in_use:
                if pems == self._last_tried and time.monotonic() < self._retry_at:
                    return
                self._last_tried, self._retry_at = pems, time.monotonic() + _RETRY_INTERVAL_S
                self._load(pems)
                _log.info("the certificate was reloaded")
            self._complaint = self._last_tried = None
        except InvalidInputError as error:
            if str(error) != self._complaint:
                _log.error("the old certificate stays in use: %s", error)
            self._complaint = str(error)

    def credentials(self) -> grpc.ServerCredentials:
        served = self._configuration

        def fetch() -> Any:  # gRPC asks before each handshake.
            nonlocal served
            before, served = served, self._configuration
            return None if served is before else served

        return grpc.dynamic_ssl_server_credentials(served, fetch, self._client_ca_path is not None)


def _grpc_can_serve(pems: _Pems, leaf: x509.Certificate) -> bool:
    """Try it on a server with no methods. gRPC's TLS library takes fewer kinds of key than Python's."""
    with ThreadPoolExecutor(1) as workers:
        server = grpc.server(workers, options=[("grpc.so_reuseport", 0)])
        credentials = grpc.ssl_server_credentials([(pems.key, pems.chain)], pems.client_ca)
        try:
            port = server.add_secure_port("127.0.0.1:0", credentials)
        except RuntimeError:
            return False
        server.start()
        try:
            return any(_shakes_hands(port, pems.chain, host) for host in _host_names(leaf))
        finally:
            server.stop(None).wait()


def _shakes_hands(port: int, trusted: bytes, host: str) -> bool:
    options = [("grpc.ssl_target_name_override", host), ("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(f"127.0.0.1:{port}", grpc.ssl_channel_credentials(trusted), options) as channel:
        no_such_method: Any = channel.unary_unary("/veildex.Trial/Handshake")
        status = no_such_method.future(b"", _HANDSHAKE_TIMEOUT_S).code()
        return status is grpc.StatusCode.UNIMPLEMENTED  # The server can say so only after a handshake.


def _extension(leaf: x509.Certificate, kind: type[x509.ExtensionType]) -> Any:
    """Its value, or None if it is absent or cannot be read."""
    try:
        return leaf.extensions.get_extension_for_class(kind).value
    except (x509.ExtensionNotFound, x509.DuplicateExtension, x509.UnsupportedGeneralNameType, ValueError):
        return None


def _host_names(leaf: x509.Certificate) -> list[str]:
    """The names by which a client might know the server."""
    hosts: list[object] = []
    if alternatives := _extension(leaf, x509.SubjectAlternativeName):
        hosts += alternatives.get_values_for_type(x509.DNSName)
        hosts += alternatives.get_values_for_type(x509.IPAddress)
    hosts += [name.value for name in leaf.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)]
    return [str(host).replace("*", "any") for host in hosts]


def _key_type(leaf: x509.Certificate) -> str:
    try:
        key = leaf.public_key()
    except (UnsupportedAlgorithm, ValueError):
        return "of an unknown type"
    if isinstance(key, ec.EllipticCurvePublicKey):
        nist_names = {"secp256r1": "P-256", "secp384r1": "P-384", "secp521r1": "P-521"}
        return nist_names.get(key.curve.name, key.curve.name)
    if isinstance(key, rsa.RSAPublicKey):
        algorithm = getattr(leaf, "public_key_algorithm_oid", None)  # cryptography 42 lacks it.
        padding = "-PSS" if algorithm == x509.SignatureAlgorithmOID.RSASSA_PSS else ""
        return f"RSA{padding} of {key.key_size:,} bits"
    return type(key).__name__.removesuffix("PublicKey")


def require_unexpired_client(context: Any) -> None:
    """Refuse the call if its client's certificate has expired. It never blocks.

    A handshake is not enough: a connection outlasts it, and a resumed session skips its checks.
    """
    for pem in context.auth_context().get("x509_pem_cert", ()):
        expiry = _expiry(pem)
        if datetime.now(UTC) > expiry:
            raise UnavailableError(
                f"the client's certificate expired at {expiry}; connect again with a new one"
            )


@lru_cache(_CLIENTS_CACHED)
def _expiry(pem: bytes) -> datetime:
    try:
        return x509.load_pem_x509_certificate(pem).not_valid_after_utc
    except (ValueError, x509.InvalidVersion):
        raise UnavailableError("the client's certificate is malformed; connect with a new one") from None
