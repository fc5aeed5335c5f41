"""A real etcd and real members, on loopback."""

import base64
import itertools
import os
import signal
import socket
import subprocess
from pathlib import Path

import requests

import veildex
from operations.tools import eventually
from support import VEILDEX, Server, program

# Below the range that the system gives out, so that nobody takes a port while its server is down.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_PORTS, _PORTS_EACH = itertools.count(os.getpid() * 499), 2_750


def free_address():
    while True:
        port = 10_000 + _WORKER % 8 * _PORTS_EACH + next(_PORTS) % _PORTS_EACH
        with socket.socket() as trial:
            if trial.connect_ex(("127.0.0.1", port)):
                return f"127.0.0.1:{port}"


def _http(method, url, **options):
    with requests.Session() as session:
        session.trust_env = False
        return session.request(method, url, timeout=30, **options)


class EtcdNode:
    def __init__(self, folder, *flags, scheme="http"):
        self.folder, self.flags = Path(folder), flags
        self.address, self.peer_address = free_address(), free_address()
        self.url = f"{scheme}://{self.address}"

    def start(self):
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        command = [program("etcd"), "--name", self.folder.name, "--data-dir", self.folder]
        command += ["--listen-client-urls", self.url, "--advertise-client-urls", self.url]
        command += ["--listen-peer-urls", f"http://{self.peer_address}", *self.flags]
        with open(f"{self.folder}.log", "a") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Etcd:
    """`advertised` gives the address at which the other nodes call a node, such as a relay's."""

    def __init__(self, folder, size=1, *flags, scheme="http", advertised=lambda node: node.peer_address):
        self.folder = Path(folder)
        self.nodes = [EtcdNode(self.folder / f"node{index}", scheme=scheme) for index in range(size)]
        peers = {node.folder.name: f"http://{advertised(node)}" for node in self.nodes}
        everyone = ",".join(f"{name}={url}" for name, url in peers.items())
        for node in self.nodes:
            own = peers[node.folder.name]
            node.flags = [*flags, "--initial-cluster", everyone, "--initial-advertise-peer-urls", own]
            node.start()
        self.urls = ",".join(node.url for node in self.nodes)

    def _post(self, path, **texts):
        body = {name: base64.b64encode(text.encode()).decode() for name, text in texts.items()}
        return _http("POST", f"{self.nodes[0].url}/v3/{path}", json=body).json()

    def value(self, key):
        return base64.b64decode(self._post("kv/range", key=key)["kvs"][0]["value"]).decode()

    def put(self, key, value):
        self._post("kv/put", key=key, value=value)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for node in self.nodes:
            node.kill()


class Member(Server):
    def __init__(self, cluster, name, *flags, data=None, **options):
        self.name, self.token = name, cluster.token
        super().__init__(data or cluster.folder / name, *cluster.flags(name), *flags, **options)

    def addresses(self):
        return free_address(), free_address()

    @property
    def is_running(self):
        return self.process.poll() is None

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def is_ready(self):
        return _http("GET", f"http://{self.metrics_address}/readyz").ok

    def metric(self, name):
        return float(self.metrics().split(f"\nveildex_{name} ")[1].split()[0])


class Cluster:
    """The first member founds it. Several may share an etcd, since each has a name of its own."""

    def __init__(self, folder, etcd, names="", *flags, **options):
        self.folder, self.etcd, self.members, self.token = Path(folder), etcd, {}, None
        self.name, self.secret = self.folder.name, self.folder / "secret"
        self.folder.mkdir(exist_ok=True)
        self.secret.write_text(os.urandom(24).hex() + "\n")
        try:
            for name in names:
                self.add(name, *flags, **options)
        except BaseException:
            self.__exit__()
            raise

    def flags(self, name):
        return [
            "--etcd",
            self.etcd.urls,
            "--cluster",
            self.name,
            "--member",
            name,
            "--cluster-secret",
            self.secret,
        ]

    def add(self, name, *flags, **options):
        self.members[name] = member = Member(self, name, *flags, **options)
        self.token = member.token
        return member

    def refusal(self, name, data, *flags):
        """What a member says when it is not let in."""
        ports = ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]
        command = [*VEILDEX, "serve", "--data", data, *ports, *self.flags(name), *flags]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert ended.returncode and not ended.stdout and "Traceback" not in ended.stderr, ended
        return ended.stderr.splitlines()[-1]

    def __getitem__(self, name):
        return self.members[name]

    def connect(self, **options):
        addresses = [member.address for member in self.members.values()]
        return veildex.connect(addresses, **{"token": self.token, **options})

    def roles(self):
        with self.connect() as client:
            return {member.name: member.role for member in client.members()}

    def leader(self):
        return eventually(lambda: [self[name] for name, role in self.roles().items() if role == "leader"])[0]

    def followers(self):
        self.leader()
        return [self[name] for name, role in self.roles().items() if role == "follower"]

    def settle(self):
        """Until there is a leader, and every member that runs is up to date."""
        running = [name for name, member in self.members.items() if member.is_running]
        eventually(
            lambda: (roles := self.roles()) and all(roles.get(name, "away") != "away" for name in running)
        )
        self.leader()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for member in self.members.values():
            member.kill()
