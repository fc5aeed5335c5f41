"""What the tests of operations share: bare gRPC calls, metrics, the audit log and certificates."""

import ipaddress
import json
import threading
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from prometheus_client.parser import text_string_to_metric_families

from veildex import wire
from veildex.v1 import gallery_pb2 as pb


def eventually(condition, limit_s=30):
    end = time.monotonic() + limit_s
    while not (value := condition()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.05)
    return value


@contextmanager
def bare(server, *options):
    """Yields `start(method, messages, token, hold=False)`, which neither retries nor checks anything.

    With `hold`, the client's side stays open after the messages.
    """
    finished = threading.Event()

    def start(method, messages, token, hold=False, timeout=60):
        def encoded():
            yield from (each if isinstance(each, bytes) else each.SerializeToString() for each in messages)
            if hold:
                finished.wait()

        path = method if "/" in method else f"/{wire.METHODS[method].containing_service.full_name}/{method}"
        metadata = [("authorization", f"Bearer {token}")] if token else []
        return channel.stream_stream(path)(encoded(), timeout, metadata)

    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1), *options]
    with grpc.insecure_channel(server.address, options) as channel:
        try:
            yield start
        finally:
            finished.set()


def ending(call):
    """The name of a call's status code, once its answers are read."""
    try:
        list(call)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def query(gallery, probes, **options):
    """Its bytes are those of any of the four kinds of search request."""
    return pb.IdentifyRequest(
        query={"gallery": gallery, "probes": [wire.templates_message(probes)], **options}
    )


def metric(server, name, **labels):
    families = text_string_to_metric_families(server.metrics())
    samples = (sample for family in families for sample in family.samples)
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


def audit_text(server):
    return "".join(path.read_text() for path in sorted(server.data.glob("audit-*.jsonl")))


def audited(server, **fields):
    records = (json.loads(line) for line in audit_text(server).split("\n")[:-1])
    return [record for record in records if fields.items() <= record.items()]


class Authority:
    def __init__(self, folder, name):
        self._folder, self._name = folder, x509.Name.from_rfc4514_string(f"CN={name}")
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.path = self._sign(name, self._key, 30, x509.BasicConstraints(True, None))

    def _sign(self, name, key, days, extension):
        now, path = datetime.now(UTC), self._folder / f"{name}.crt"
        subject = x509.Name.from_rfc4514_string(f"CN={name}")
        period = now - timedelta(9), now + timedelta(days)
        builder = x509.CertificateBuilder(
            self._name, subject, key.public_key(), x509.random_serial_number(), *period
        )
        certificate = builder.add_extension(extension, False).sign(self._key, hashes.SHA256())
        path.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
        return path

    def issue(self, name, days=30):
        """The paths of a certificate for 127.0.0.1 and localhost, and of its key."""
        key, path = ec.generate_private_key(ec.SECP256R1()), self._folder / f"{name}.key"
        form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        path.write_bytes(key.private_bytes(*form))
        hosts = [x509.IPAddress(ipaddress.ip_address("127.0.0.1")), x509.DNSName("localhost")]
        return self._sign(name, key, days, x509.SubjectAlternativeName(hosts)), path
