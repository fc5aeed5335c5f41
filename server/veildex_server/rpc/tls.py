"""The server's certificate, read again when its files change. A bad replacement is never used."""

import logging
import ssl
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import grpc
from cryptography import x509

from veildex.errors import InvalidInputError
from veildex.remote import read_pem

_log = logging.getLogger(__name__)


class Certificate:
    def __init__(self, chain: Path, key: Path, client_ca: Path | None) -> None:
        self.stale = False  # The files hold something that cannot be used.
        self._paths = chain, key, client_ca
        self._load(self._read())

    def _read(self) -> list[bytes | None]:
        return [read_pem(path) for path in self._paths]

    def _load(self, contents: list[Any]) -> None:
        chain_path, key_path, ca_path = self._paths
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            leaf = x509.load_pem_x509_certificates(contents[0])[0]
            context.load_cert_chain(chain_path, key_path, password=b"")
        except (OSError, ValueError):
            raise InvalidInputError(
                f"expected a PEM certificate in {chain_path}, and its unencrypted key in {key_path}"
            ) from None
        try:
            if ca_path:
                x509.load_pem_x509_certificates(contents[2])
        except ValueError:
            raise InvalidInputError(f"expected PEM certificates in {ca_path}") from None
        start, end = leaf.not_valid_before_utc, leaf.not_valid_after_utc
        if not start <= datetime.now(UTC) <= end:
            raise InvalidInputError(f"the certificate in {chain_path} is valid only from {start} to {end}")
        if self._read() != contents:
            raise InvalidInputError(f"{chain_path} or its key changed while being read")
        self._contents, self.expires_at, self.context = contents, end.timestamp(), context
        self._configuration = grpc.ssl_server_certificate_configuration(
            [(contents[1], contents[0])], contents[2]
        )

    def refresh(self) -> None:
        try:
            if (contents := self._read()) != self._contents:
                self._load(contents)
                _log.info("the certificate was reloaded")
            self.stale = False
        except InvalidInputError as error:
            if not self.stale:
                _log.error("the old certificate stays in use: %s", error)
            self.stale = True

    def credentials(self) -> grpc.ServerCredentials:
        in_use = self._configuration

        def fetch() -> Any:  # gRPC asks before each handshake.
            nonlocal in_use
            before, in_use = in_use, self._configuration
            return None if in_use is before else in_use

        return grpc.dynamic_ssl_server_credentials(in_use, fetch, self._paths[2] is not None)
