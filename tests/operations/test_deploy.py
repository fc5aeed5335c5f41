"""What is in deploy/, against the real tools and a real server."""

import json
import re
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

import veildex
from operations.tools import Authority, eventually
from support import ROOT, Server, external, near, program, random_templates
from veildex_tools.bench import overload
from veildex_tools.cli.serve import serve

DEPLOY = ROOT / "deploy"
RULES = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]


def run(name, *arguments, **options):
    done = subprocess.run([program(name), *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_every_alert_has_a_runbook_and_passes_its_unit_tests():
    cases = yaml.safe_load((DEPLOY / "prometheus/alerts.test.yml").read_text())["tests"]
    fired = {each["alertname"] for case in cases for each in case["alert_rule_test"] if "exp_alerts" in each}
    assert fired == {rule["alert"] for rule in RULES if rule["annotations"]["runbook"]}
    assert all(name in (ROOT / "docs/operations.md").read_text() for name in fired)
    run("promtool", "test", "rules", DEPLOY / "prometheus/alerts.test.yml")
    run("promtool", "check", "config", "--syntax-only", DEPLOY / "prometheus/prometheus.yml")


@pytest.fixture
def watched(tmp_path):
    """A server with TLS, and a function that queries the Prometheus which scrapes it."""
    authority = Authority(tmp_path, "ca")
    certificate, key = authority.issue("server")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def ask(expression):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError):  # It may still be starting.
            answer = json.load(
                opener.open(f"http://{address}/api/v1/query?{urlencode({'query': expression})}")
            )
            return [float(each["value"][1]) for each in answer["data"]["result"] if each["value"][1] != "NaN"]

    with Server(tmp_path / "data", "--tls-certificate", certificate, "--tls-key", key) as server:
        job = {"job_name": "veildex", "static_configs": [{"targets": [server.metrics_address]}]}
        config = {"global": {"scrape_interval": "300ms"}, "scrape_configs": [job]}
        (tmp_path / "prometheus.yml").write_text(json.dumps(config))
        flags = "--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", f"--web.listen-address={address}"
        with subprocess.Popen([program("prometheus"), *flags], cwd=tmp_path) as prometheus:
            try:
                with server.connect(tls=veildex.Tls(authority.path)) as client:
                    yield server, client, ask
            finally:
                prometheus.kill()


def watched_by(rule):
    """The expression that a rule compares with a bound, or whose absence it reports."""
    found = re.fullmatch(r"(.+) (?:[<>]|==) [\d.]+|absent\((.+)\)", rule["expr"])
    return found[1] or found[2]


def test_prometheus_answers_every_query_and_agrees_with_the_responses(watched, random):
    server, client, ask = watched
    faces = random_templates(random, 5000, external(512))
    gallery = client.create_gallery("staff", faces.format, threshold=60)
    gallery.enrol(map(str, range(len(faces))), faces)
    client.compact()
    eventually(lambda: ask("up") == [1], 60)

    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    shown = [target["expr"] for panel in panels for target in panel["targets"]]
    waiting = [
        each.replace("$instance", server.metrics_address).replace("$__rate_interval", "1m") for each in shown
    ]
    waiting += [watched_by(rule) for rule in RULES]
    results = []

    def load():
        probes = near(random, faces[:20], 30)
        results.extend(gallery.identify_many(probes, strategy="sieve", recall=0.9))
        results.extend([gallery.search(probes[0], max_bins=1), gallery.identify(probes[1])])
        gallery.enrol("visitor", faces[-1])
        gallery.delete("visitor")
        waiting[:] = [each for each in waiting if not ask(each)]
        return not waiting

    with suppress(AssertionError):  # The next line names the queries.
        eventually(load)
    assert waiting == []
    for strategy in ("sieve", "bins", "exact"):
        said = [each.penetration for each in results if each.strategy == strategy]
        series = f'veildex_search_penetration_ratio_%s{{gallery="staff",strategy="{strategy}"}}'
        eventually(lambda series=series, said=said: ask(series % "count") == [len(said)])
        assert ask(series % "sum") == [pytest.approx(sum(said))]
        assert (0 < max(said) < 1) == (strategy != "exact")
    assert [
        rule["alert"] for rule in RULES if rule["labels"]["severity"] == "critical" and ask(rule["expr"])
    ] == []
    run("promtool", "check", "metrics", input=server.metrics())


def test_the_chart_is_valid_and_passes_settings_that_exist():
    chart = DEPLOY / "helm/veildex"
    run("helm", "lint", "--strict", chart)
    values = "metrics.serviceMonitor=true,tls.mutual=true,settings.erasure_deadline_s=600"
    text = run("helm", "template", "faces", chart, "--set", values).stdout
    made = {each["kind"]: each for each in yaml.safe_load_all(text)}
    pod = made["StatefulSet"]["spec"]["template"]
    assert made["Service"]["spec"]["selector"] == pod["metadata"]["labels"]
    assert made["Service"]["spec"]["ipFamilyPolicy"] == "PreferDualStack"
    assert made["ServiceMonitor"]["spec"]["selector"]["matchLabels"] == made["Service"]["metadata"]["labels"]
    flags = {each.partition("=")[0] for each in pod["spec"]["containers"][0]["args"][1:]}
    assert flags == {"--tls-client-ca", "--erasure-deadline-s"} <= {each.opts[0] for each in serve.params}


def test_the_image_and_compose_name_what_exists():
    variables = set(re.findall(r"VEILDEX_SERVE_(\w+)=", (DEPLOY / "Dockerfile").read_text()))
    assert variables and variables <= {each.name.upper() for each in serve.params}
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"].values()
    sources = {
        each.partition(":")[0] for service in services for each in service["volumes"] if each[0] == "."
    }
    assert {each for each in sources if not (DEPLOY / each).exists()} <= {"./tls"}


def test_the_systemd_unit_is_valid_and_hardened(tmp_path):
    unit, text = tmp_path / "veildex.service", (DEPLOY / "systemd/veildex.service").read_text()
    unit.write_text(text.replace("/opt/veildex/bin", str(Path(sys.executable).parent)))
    assert "veildex" not in run("systemd-analyze", "verify", unit).stderr
    run("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)
    assert serve.make_context("serve", ["--config", str(DEPLOY / "systemd/veildex.toml")]).params["data"]


def test_the_overload_benchmark_runs():
    rows = overload.run(0.3, templates=20_000, idle_streams=200)
    found = {row["name"]: row.get("value", row.get("measured")) for row in rows}
    assert found["200 idle streams on 100 connections: share still open"] == 1
    assert found["a durable enrolment, calls/s"] > 0 and found["served in overload, calls/s"] > 0
    assert found.get("share of refusals counted as overload", 1) == 1
