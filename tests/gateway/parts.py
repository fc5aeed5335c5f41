"""A real gateway process, and a caller of it."""

import re
import socket
import subprocess
from urllib.parse import quote

import httpx
from prometheus_client.parser import text_string_to_metric_families

import veildex
from support import VEILDEX

KEY, NEXT_KEY = veildex.Key(b"a" * 32), veildex.Key(b"b" * 32)
PROTECTOR = veildex.Protector(KEY, dimension=64, model="ours")
THRESHOLD = PROTECTOR.threshold(cosine_similarity=0.6)


class Gateway:
    """A `veildex gateway` with both keys, on a free loopback port. Its log is the file `log`."""

    def __init__(self, folder, server, *flags, command=VEILDEX, verify=True):
        self.log = folder / "gateway.log"
        for name, key in ("old.key", KEY), ("new.key", NEXT_KEY):
            key.save(folder / name)
        keys = "--key", folder / "old.key", "--key", folder / "new.key"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "gateway", *keys, "--server", server, "--listen", "127.0.0.1:0", *flags],
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        ready = re.fullmatch(r"ready on (\S+:(\d+))\n", self.process.stdout.readline())
        assert ready, self.log.read_text()
        self.url, self.port = ready[1], int(ready[2])
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=60, verify=verify)

    def caller(self, token, gallery="staff"):
        """Returns `call("METHOD route", body, status=..., **query)`, which gives the answer's JSON."""

        def call(route, body=None, status=None, headers=None, **query):
            method, name = route.split()
            headers = {"Authorization": f"Bearer {token}"} | (headers or {})
            if isinstance(body, bytes):
                sent = {"content": body, "headers": {"Content-Type": "image/jpeg"} | headers}
            else:
                as_json = {"embedding": body.tolist()} if hasattr(body, "tolist") else body
                sent = {"json": as_json, "headers": headers}
            path = f"/v1/galleries/{quote(gallery, safe='')}/{name}"
            response = self.http.request(method, path, params=query, **sent)
            assert response.status_code == status if status else response.is_success, response.text
            return response.json() if response.content else None

        return call

    def begin(self, token, *headers, target="/v1/galleries/staff/identify"):
        """A connection on which a request's head has been sent, and none of its body."""
        connection = socket.create_connection(("127.0.0.1", self.port), 60)
        lines = f"POST {target} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {token}", *headers
        connection.sendall("\r\n".join([*lines, "", ""]).encode())
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [each for family in families for each in family.samples if each.name == name]
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.http.close()
        self.process.terminate()
        self.printed = self.process.communicate(timeout=60)[0]


def status_of(connection):
    with connection, connection.makefile("rb") as answer:
        return int(answer.readline().split()[1])
