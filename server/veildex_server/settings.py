"""How a server is to run. The `serve` command gathers these, and has their defaults and meanings."""

from dataclasses import dataclass
from pathlib import Path

from veildex import names
from veildex.errors import InvalidInputError
from veildex.remote import is_loopback, split_address


@dataclass(frozen=True)
class ClusterSettings:
    etcd_urls: list[str]
    etcd_ca: Path | None
    etcd_certificate: Path | None
    etcd_key: Path | None
    name: str
    member: str
    secret_file: Path
    ca: Path | None
    advertise: str | None
    stale_reads_s: float

    def __post_init__(self) -> None:
        for name, kind in ((self.name, "cluster"), (self.member, "member")):
            if names.name(name, kind) != name or "/" in name:
                raise InvalidInputError(f"expected a plain name for the {kind}, received {name!r}")
        if bool(self.etcd_certificate) != bool(self.etcd_key):
            raise InvalidInputError("mutual TLS with etcd needs both --etcd-certificate and --etcd-key")
        for url in self.etcd_urls:
            scheme, _, address = url.rstrip("/").partition("://")
            if scheme not in ("http", "https"):
                raise InvalidInputError(
                    f"expected a URL like http://127.0.0.1:2379 for etcd, received {url!r}"
                )
            if not is_loopback(address) and scheme != "https":
                raise InvalidInputError(f"{url} is not on loopback, so it must be https://")


@dataclass(frozen=True)
class Settings:
    data: Path
    listen: str
    metrics_listen: str
    tls_certificate: Path | None
    tls_key: Path | None
    tls_client_ca: Path | None
    audit_folder: Path | None
    audit_retention_days: int | None
    threads: int | None
    search_queue: int
    streams_max: int
    idle_timeout_s: float
    stall_timeout_s: float
    erasure_deadline_s: float
    scrub_interval_s: float
    log_level: str
    cluster: ClusterSettings | None = None

    def __post_init__(self) -> None:
        if bool(self.tls_certificate) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_key):
            raise InvalidInputError("TLS needs both --tls-certificate and --tls-key")
        advertised = [self.cluster.advertise or self.listen] if self.cluster else []
        for address in (self.listen, self.metrics_listen, *advertised):
            if not is_loopback(address) and not self.tls_certificate:
                raise InvalidInputError(
                    f"{address} is not a loopback address, and its traffic would travel in clear; "
                    "give --tls-certificate and --tls-key"
                )
        if advertised and split_address(advertised[0])[0] in ("0.0.0.0", "::"):
            raise InvalidInputError(
                f"the other members cannot call {advertised[0]}; give --advertise the HOST:PORT that they can"
            )
