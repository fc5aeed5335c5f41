"""How members know and reach one another: proofs made from the cluster's secret, and gRPC channels."""

import hmac

import grpc

from veildex.errors import InvalidInputError
from veildex.remote import FAILOVER_OPTIONS, read_pem
from veildex_server.settings import ClusterSettings, Settings

CREDENTIAL_KEY = "veildex-member"  # in a call's metadata
_SECRET_BYTES_MIN = 32
_OPTIONS = FAILOVER_OPTIONS | {
    "grpc.enable_retries": 0,  # They are for the client to make.
    "grpc.max_receive_message_length": -1,
}


class Peers:
    def __init__(self, settings: Settings, cluster: ClusterSettings) -> None:
        self._settings, self._cluster = settings, cluster
        try:
            self._secret = cluster.secret_file.read_bytes().strip()
        except OSError as error:
            raise InvalidInputError(f"cannot read {cluster.secret_file}: {error.strerror}") from None
        if len(self._secret) < _SECRET_BYTES_MIN:
            raise InvalidInputError(
                f"expected a secret of {_SECRET_BYTES_MIN} bytes or more in {cluster.secret_file}, found "
                f"{len(self._secret)}; make one with `openssl rand -hex 32`"
            )
        read_pem(cluster.ca)
        self.secret_proof = self._proof(
            "secret"
        )  # for etcd, which gets neither the secret nor the credential
        self._credential = self._proof("member")
        self.metadata = ((CREDENTIAL_KEY, self._credential),)

    def _proof(self, purpose: str) -> str:
        return hmac.new(self._secret, f"{self._cluster.name} {purpose}".encode(), "sha256").hexdigest()

    def address_proof(self, address: str) -> str:
        return self._proof(f"address {address}")

    def is_credential(self, text: str) -> bool:
        return hmac.compare_digest(text.encode(), self._credential.encode())

    def channel(self, address: str) -> grpc.Channel:
        """A member that serves with TLS calls with it, and shows its own certificate if clients must."""
        settings, target, options = self._settings, f"dns:///{address}", [*_OPTIONS.items()]
        if not settings.tls_certificate:
            return grpc.insecure_channel(target, options)
        own = (settings.tls_key, settings.tls_certificate) if settings.tls_client_ca else ()
        credentials = grpc.ssl_channel_credentials(read_pem(self._cluster.ca), *map(read_pem, own))
        return grpc.secure_channel(target, credentials, options)
