"""What is in deploy/, against the real tools and a real server."""

import json
import re
import shutil
import socket
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

import veildex
from cluster.members import Cluster, Etcd
from operations.containers import Network
from operations.tools import Authority, eventually
from support import ROOT, VEILDEX, Server, external, near, program, random_templates
from veildex_tools.bench import overload
from veildex_tools.cli.gateway import gateway
from veildex_tools.cli.serve import serve

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/veildex"
GROUPS = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"]
RULES = [rule for group in GROUPS for rule in group["rules"]]
COMPOSE = yaml.safe_load((DEPLOY / "compose.cluster.yaml").read_text())
IMAGE_ENVIRONMENT = dict(re.findall(r"(VEILDEX_\w+)=(\S+)", (DEPLOY / "Dockerfile").read_text()))
AS_CLUSTER = (
    f"cluster.enabled=true,cluster.etcd.urls={{{COMPOSE['x-member']['environment']['VEILDEX_SERVE_ETCD']}}}"
)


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
    run("promtool", "check", "config", "--syntax-only", *DEPLOY.glob("prometheus/prometheus*.yml"))


@pytest.fixture(params=["single server", "member"])
def watched(request, tmp_path):
    """A server with TLS, and a function that queries the Prometheus which scrapes it."""
    authority = Authority(tmp_path, "ca")
    certificate, key = authority.issue("server")
    tls = "--tls-certificate", certificate, "--tls-key", key
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def ask(expression):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError):  # It may still be starting.
            answer = json.load(
                opener.open(f"http://{address}/api/v1/query?{urlencode({'query': expression})}")
            )
            return [float(each["value"][1]) for each in answer["data"]["result"] if each["value"][1] != "NaN"]

    with ExitStack() as running:
        if request.param == "member":
            etcd = running.enter_context(Etcd(tmp_path / "etcd"))
            server = running.enter_context(Cluster(tmp_path / "cluster", etcd, "a", *tls))["a"]
        else:
            server = running.enter_context(Server(tmp_path / "data", *tls))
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
    shown = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    waiting = [
        each.replace("$instance", server.metrics_address).replace("$__rate_interval", "1m") for each in shown
    ]
    waiting += [watched_by(rule) for rule in RULES]
    if type(server) is Server:
        assert not any(ask(each) for each in waiting if "veildex_cluster_" in each)
        waiting = [each for each in waiting if "veildex_cluster_" not in each]
    else:
        assert all(
            name in " ".join(shown) for name in re.findall(r"\n(veildex_cluster_\w+)", server.metrics())
        )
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


def rendered(values, chart=CHART):
    """The chart's objects by kind. The service that has no address of its own is "Headless"."""
    run("helm", "lint", "--strict", chart, "--set", values)
    text = run("helm", "template", "faces", chart, "--namespace", "doors", "--set", values).stdout
    return {
        "Headless" if each["spec"].get("clusterIP") == "None" else each["kind"]: each
        for each in yaml.safe_load_all(text)
    }


def test_the_chart_is_valid_and_passes_settings_that_exist():
    made = rendered("metrics.serviceMonitor=true,tls.mutual=true,settings.erasure_deadline_s=600")
    assert made.keys() == {"Service", "NetworkPolicy", "ServiceMonitor", "StatefulSet"}
    assert made["StatefulSet"]["spec"]["replicas"] == 1
    pod = made["StatefulSet"]["spec"]["template"]
    assert made["Service"]["spec"]["selector"] == pod["metadata"]["labels"]
    assert made["Service"]["spec"]["ipFamilyPolicy"] == "PreferDualStack"
    assert made["ServiceMonitor"]["spec"]["selector"]["matchLabels"] == made["Service"]["metadata"]["labels"]
    flags = {each.partition("=")[0] for each in pod["spec"]["containers"][0]["args"][1:]}
    assert flags == {"--tls-client-ca", "--erasure-deadline-s"} <= {each.opts[0] for each in serve.params}


def test_the_chart_keeps_a_clusters_members_apart_and_reachable():
    made = rendered(f"{AS_CLUSTER},cluster.etcd.mutual=false")
    members, headless = made["StatefulSet"]["spec"], made["Headless"]["spec"]
    labels, pod = members["template"]["metadata"]["labels"], members["template"]["spec"]
    assert (members["replicas"], members["podManagementPolicy"]) == (3, "Parallel")
    assert headless["publishNotReadyAddresses"] and headless["selector"] == labels
    assert [port["name"] for port in headless["ports"]] == ["grpc"]
    assert made["PodDisruptionBudget"]["spec"] == {"maxUnavailable": 1, "selector": {"matchLabels": labels}}
    [apart] = pod["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert apart == {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": labels}}
    [container] = pod["containers"]
    paths = [container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness", "readiness")]
    assert paths == ["/healthz", "/healthz", "/readyz"]
    assert not any(each.startswith("--etcd-key") for each in container["args"])


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ("cluster.enabled=true", "cluster.etcd.urls must be a list"),
        ("cluster.enabled=true,cluster.etcd.urls=https://etcd:2379", "cluster.etcd.urls must be a list"),
        ("cluster.enabled=true,cluster.etcd.urls={http://etcd:2379}", "received http://etcd:2379"),
        (f"{AS_CLUSTER},cluster.members=10", "from 1 to 9"),
        (f"{AS_CLUSTER},cluster.secret=", "cluster.secret must name"),
    ],
)
def test_the_chart_refuses_a_cluster_that_could_not_start(values, complaint):
    command = [program("helm"), "template", "faces", CHART, "--set", values]
    assert complaint in subprocess.run(command, capture_output=True, text=True).stderr


def make_secrets(folder, *hosts):
    program("openssl")
    run("sh", shutil.copy(DEPLOY / "make-secrets.sh", folder), *hosts)
    return folder / "secrets"


def test_the_secrets_are_private_and_only_the_certificates_are_made_again(tmp_path):
    def contents():
        return {str(path.relative_to(secrets)): path.read_bytes() for path in secrets.glob("*/*")}

    secrets = make_secrets(tmp_path)
    before = contents()
    make_secrets(tmp_path, "faces.example", "192.0.2.7", "2001:db8::7")
    changed = {name for name, content in contents().items() if content != before[name]}
    assert changed == {"tls/tls.crt", "etcd/tls.crt", "etcd-client/tls.crt"}
    assert secrets.stat().st_mode & 0o777 == 0o700
    for check in (
        ("-verify_hostname", "faces.example"),
        ("-verify_ip", "192.0.2.7"),
        ("-verify_ip", "2001:db8::7"),
    ):
        run("openssl", "verify", "-x509_strict", "-CAfile", "ca.crt", *check, "tls.crt", cwd=secrets / "tls")


def start_service(network, name):
    """As Compose would, from a copy of deploy/ in the network's folder."""
    service, mounts = COMPOSE["services"][name], {}
    for source, target, *_ in (each.split(":") for each in service["volumes"]):
        assert source in COMPOSE["volumes"] or (network.folder / source).exists()
        mounts[target] = network.folder / source
    for secret in service.get("secrets", ()):
        mounts[f"/run/secrets/{secret}"] = network.folder / COMPOSE["secrets"][secret]["file"]
    kind = name.partition("-")[0]
    environment = (IMAGE_ENVIRONMENT if kind == "veildex" else {}) | service.get("environment", {})
    command = [*(VEILDEX if kind == "veildex" else [program(kind)]), *service.get("command", ())]
    network.start(name, command, environment, mounts)


@pytest.fixture
def network(tmp_path):
    """It runs the Compose file's etcd."""
    make_secrets(tmp_path, "*.faces-members.doors.svc")
    with Network(tmp_path) as network:
        for name in COMPOSE["x-member"]["depends_on"]:
            start_service(network, name)
        yield network


def ask_members(network, hosts, *arguments):
    """What a command prints, given the one token that the members have written."""
    [token] = network.folder.glob("*/data/admin.token")
    tls, servers = network.folder / "secrets/tls", ",".join(f"{host}:7443" for host in hosts)
    flags = "--tls-ca", tls / "ca.crt", "--tls-certificate", tls / "tls.crt", "--tls-key", tls / "tls.key"
    return network.run(*VEILDEX, *arguments, "--server", servers, "--token-file", token, *flags)


def await_members(network, hosts):
    """Until all are ready, and one of them leads. Returns that one."""

    def leader():
        lines = ask_members(network, hosts, "cluster", "status", "--json").splitlines()
        roles = {each["address"]: each["role"] for each in map(json.loads, lines)}
        return next((host for host in hosts if roles.get(f"{host}:7443") == "leader"), None)

    eventually(lambda: all(network.probe(host, "/readyz") == 200 for host in hosts), 180)
    return eventually(leader)


def test_composes_cluster_forms_is_scraped_and_outlives_its_leader(network):
    def ask(expression):
        answer = network.run(
            program("promtool"),
            "query",
            "instant",
            "-o",
            "json",
            "http://prometheus:9090",
            expression,
            check=False,
        )
        return sorted(float(each["value"][1]) for each in json.loads(answer or "[]"))

    hosts = [name for name in COMPOSE["services"] if name.startswith("veildex-")]
    for host in hosts:
        start_service(network, host)
    config = shutil.copytree(DEPLOY / "prometheus", network.folder / "prometheus") / "prometheus.cluster.yml"
    text = config.read_text().replace("15s", "1s")
    config.write_text(text.replace("/run/secrets", str(network.folder / "secrets/tls")))
    start_service(network, "prometheus")
    leader = await_members(network, hosts)
    rules = {rule["alert"]: rule["expr"] for rule in GROUPS[1]["rules"]}
    eventually(lambda: ask("veildex_cluster_members_current") == [3, 3, 3], 60)
    eventually(lambda: ask("veildex_cluster_leader") == [0, 0, 1])
    # One slow answer from etcd makes an expression true for a moment, which its rule's `for` sits out.
    eventually(lambda: not any(map(ask, rules.values())), 60)

    for name in (leader, "etcd-1"):
        network.kill(name)
    hosts.remove(leader)
    await_members(network, hosts)
    eventually(lambda: ask(rules["VeildexMemberAway"]) == [1] and not ask(rules["VeildexNoQuorum"]))
    ask_members(network, hosts, "token", "create", "door", "--role", "identify")

    network.kill("etcd-2")
    eventually(lambda: ask(rules["VeildexNoQuorum"]) == [0] and ask(rules["VeildexEtcdUnusable"]) == [0, 0])
    eventually(lambda: network.probe(hosts[0], "/readyz") == 503)
    assert network.probe(hosts[0], "/healthz") == 200


def test_the_charts_cluster_forms_and_returns_from_a_full_stop(network):
    made = rendered(f"{AS_CLUSTER},tls.mutual=true")
    members = made["StatefulSet"]["spec"]
    assert members["serviceName"] == made["Headless"]["metadata"]["name"]
    pod = members["template"]["spec"]
    [container] = pod["containers"]
    assert container["env"] == [
        {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
    ]
    secrets = {"veildex-tls": "tls", "veildex-cluster": "cluster", "veildex-etcd": "etcd-client"}
    sources = {each["name"]: f"secrets/{secrets[each['secret']['secretName']]}" for each in pod["volumes"]}
    hosts = [f"faces-{index}.{members['serviceName']}.doors.svc" for index in range(members["replicas"])]

    def start(host):
        name = host.partition(".")[0]
        mounts = {
            each["mountPath"]: network.folder / (sources | {"data": name})[each["name"]]
            for each in container["volumeMounts"]
        }
        arguments = [each.replace("$(POD_NAME)", name) for each in container["args"]]
        network.start(host, [*VEILDEX, *arguments], IMAGE_ENVIRONMENT, mounts)

    for host in hosts:
        start(host)
    await_members(network, hosts)
    network.kill(hosts[0])
    await_members(network, hosts[1:])
    ask_members(network, hosts[1:], "token", "create", "door", "--role", "identify")
    for host in hosts[1:]:
        network.kill(host)

    start(hosts[0])  # It lacks the last write, so pods that started in order would wait here for ever.
    eventually(lambda: network.probe(hosts[0], "/healthz") == 200, 120)
    assert network.probe(hosts[0], "/readyz") == 503
    for host in hosts[1:]:
        start(host)
    await_members(network, hosts)
    assert "door" in ask_members(network, hosts[:1], "token", "list")


@pytest.mark.parametrize("file", ["compose.yaml", "compose.cluster.yaml"])
def test_the_image_and_compose_name_what_exists(file):
    assert "'.[cluster]'" in (DEPLOY / "Dockerfile").read_text()
    variables = set(re.findall(r"VEILDEX_SERVE_(\w+)=", (DEPLOY / "Dockerfile").read_text()))
    assert variables and variables <= {each.name.upper() for each in serve.params}
    services = yaml.safe_load((DEPLOY / file).read_text())["services"].values()
    sources = {
        each.partition(":")[0] for service in services for each in service["volumes"] if each[0] == "."
    }
    assert {each.split("/")[1] for each in sources if not (DEPLOY / each).exists()} <= {"tls", "secrets"}


@pytest.mark.parametrize("name", ["veildex.service", "veildex-gateway.service"])
def test_a_systemd_unit_is_valid_and_hardened(tmp_path, name):
    unit, text = tmp_path / name, (DEPLOY / "systemd" / name).read_text()
    unit.write_text(text.replace("/opt/veildex/bin", str(Path(sys.executable).parent)))
    assert "veildex" not in run("systemd-analyze", "verify", unit).stderr
    run("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)


def test_the_units_settings_exist():
    assert serve.make_context("serve", ["--config", str(DEPLOY / "systemd/veildex.toml")]).params["data"]
    variables = set(re.findall(r"^(\w+)=", (DEPLOY / "systemd/gateway.env").read_text(), re.MULTILINE))
    assert variables and variables <= {each.envvar for each in gateway.params}


_ASK_GATEWAY = """
import httpx, pathlib, ssl, sys
host, authority, token = sys.argv[1:]
print(httpx.post(
    f"https://{host}:8443/v1/galleries/staff/enrol?subject={host}",
    json={"embedding": list(range(64))},
    headers={"Authorization": f"Bearer {pathlib.Path(token).read_text().strip()}"},
    verify=ssl.create_default_context(cafile=authority),
).status_code)
"""


def test_the_gateways_of_compose_and_the_chart_reach_a_server(tmp_path):
    tls = make_secrets(tmp_path, "faces", "composed", "charted") / "tls"
    own = shutil.copytree(tls, tmp_path / "gateway")
    veildex.Key.generate().save(own / "gallery.key")
    [service] = yaml.safe_load((DEPLOY / "compose.gateway.yaml").read_text())["services"].values()
    image = (ROOT / service["build"]["dockerfile"]).read_text()
    command = [*VEILDEX, *json.loads(re.search(r"ENTRYPOINT (.*)", image)[1])[1:]]
    made = rendered(
        "server.addresses={faces:7444,faces:7443},server.mutual=true", DEPLOY / "helm/veildex-gateway"
    )
    pod = made["Deployment"]["spec"]["template"]
    [container] = pod["spec"]["containers"]
    assert made["Service"]["spec"]["selector"] == pod["metadata"]["labels"]
    assert {each["name"] for each in container["volumeMounts"]} == {
        each["name"] for each in pod["spec"]["volumes"]
    }

    with Network(tmp_path) as network:
        mounts = {"/var/lib/veildex": tmp_path / "faces", "/etc/veildex/tls": tls}
        network.start("faces", [*VEILDEX, "serve"], IMAGE_ENVIRONMENT, mounts)
        mounts = {each.split(":")[1]: tmp_path / each.split(":")[0] for each in service["volumes"]}
        network.start("composed", [*command, *service["command"]], {"VEILDEX_SERVER": "faces:7443"}, mounts)
        mounts = {each["mountPath"]: own for each in container["volumeMounts"]}
        network.start("charted", [*command, *container["args"]], {}, mounts)
        eventually(lambda: network.probe("faces", "/healthz") == 200, 180)
        ask_members(network, ["faces"], "create", "staff", "--dimension", "64", "--key", own / "gallery.key")
        for host in "composed", "charted":
            eventually(lambda host=host: "ready on https" in (tmp_path / f"{host}.log").read_text(), 60)
            asking = host, tls / "ca.crt", tmp_path / "faces/data/admin.token"
            assert network.run(sys.executable, "-c", _ASK_GATEWAY, *asking) == "201\n"


def test_the_overload_benchmark_runs():
    rows = overload.run(0.3, templates=20_000, idle_streams=200)
    found = {row["name"]: row.get("value", row.get("measured")) for row in rows}
    assert found["200 idle streams on 100 connections: share still open"] == 1
    assert found["a durable enrolment, calls/s"] > 0 and found["served in overload, calls/s"] > 0
    assert found.get("share of refusals counted as overload", 1) == 1
