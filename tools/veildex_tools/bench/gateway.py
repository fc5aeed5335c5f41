"""The gateway suite: an embedding's call over HTTP, beside the same call from Python."""

import http.client
import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace

from veildex import KeyRing
from veildex.errors import UnavailableError
from veildex_tools.bench.report import Row, target
from veildex_tools.bench.search import one_in_ten
from veildex_tools.bench.stage import Stage
from veildex_tools.bench.timing import median_ms, p99_ms, race

_ADDED_MS_MAX = 1.5
_SIZE_MAX = 10_000  # The added time does not depend on it, and a long search would drown it in noise.
_PROBES = 100


def _start(stage: Stage, *flags: str) -> http.client.HTTPConnection:
    command = [sys.executable, "-P", "-m", "veildex", "gateway", "--listen", "127.0.0.1:0", *flags]
    process = stage.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stage.callback(process.terminate)
    assert process.stdout
    address = process.stdout.readline().strip().partition("ready on http://")[2]
    if not address:
        raise UnavailableError("the gateway did not start")
    connection = http.client.HTTPConnection(address)
    stage.callback(connection.close)
    return connection


def run(stage: Stage) -> Iterator[Row]:
    work = replace(stage.settings, size=min(stage.settings.size, _SIZE_MAX)).workload()
    server, client = stage.serve(stage.folder())
    gallery = client.create_gallery("bench", work.format)
    gallery.enrol(work.subjects(), work.templates)
    nearest = gallery.search_many(work.strangers, k=1)
    gallery.configure(threshold=one_in_ten([each.candidates[0].distance or 0 for each in nearest]))
    client.compact()
    work.key.save(key_file := stage.folder() / "bench.key")
    connection = _start(stage, "--key", str(key_file), "--server", server.address)

    ring, embeddings = KeyRing(work.key), work.people.mated[:_PROBES]
    bodies = [json.dumps({"embedding": each.tolist()}).encode() for each in embeddings]
    headers = {"Authorization": f"Bearer {server.token}", "Content-Type": "application/json"}

    def from_python(turn: int) -> str | None:
        match = gallery.identify(ring.protect(embeddings[turn % len(embeddings)])).match
        return match.subject if match else None

    def over_http(turn: int) -> str | None:
        connection.request("POST", "/v1/galleries/bench/identify", bodies[turn % len(bodies)], headers)
        match = json.load(connection.getresponse())["match"]
        return str(match["subject"]) if match else None

    agreed = sum(from_python(turn) == over_http(turn) for turn in range(len(bodies))) / len(bodies)
    direct, through = race([from_python, over_http], 10 * stage.settings.seconds)
    table = f"Gateway, {work.size:,} templates"
    for name, samples in ("identify from Python", direct), ("identify through the gateway", through):
        yield {"table": table, "name": name, "median_ms": median_ms(samples), "p99_ms": p99_ms(samples)}
    yield target("share of the gateway's answers that are Python's", agreed, least=1, most=1)
    yield target(
        "time that the gateway adds (ms)", median_ms(through) - median_ms(direct), most=_ADDED_MS_MAX
    )
