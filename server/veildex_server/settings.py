"""How a server is to run. The `serve` command gathers these, and has their defaults and meanings."""

from dataclasses import dataclass
from pathlib import Path

from veildex.errors import InvalidInputError
from veildex.remote import is_loopback


@dataclass(frozen=True)
class Settings:
    data: Path
    listen: str
    metrics_listen: str
    tls_certificate: Path | None
    tls_key: Path | None
    tls_client_ca: Path | None
    audit_folder: Path | None
    threads: int | None
    search_queue: int
    streams_max: int
    idle_timeout_s: float
    stall_timeout_s: float
    erasure_deadline_s: float
    scrub_interval_s: float
    log_level: str

    def __post_init__(self) -> None:
        if bool(self.tls_certificate) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_key):
            raise InvalidInputError("TLS needs both --tls-certificate and --tls-key")
        for address in (self.listen, self.metrics_listen):
            if not is_loopback(address) and not self.tls_certificate:
                raise InvalidInputError(
                    f"{address} is not a loopback address, and its traffic would travel in clear; "
                    "give --tls-certificate and --tls-key"
                )
