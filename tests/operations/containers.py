"""In place of a container engine: programs in network namespaces, on a bridge that leads nowhere else.

Each has a host name, an address and all its ports to itself, so it runs with the settings that it would have
in a container. Only the paths of its mounts are rewritten.
"""

import os
import re
import subprocess
import sys

from support import missing, program

_SUBNET = "192.0.2"  # reserved for examples
_PROBE = """
import http.client, ssl, sys
context = ssl._create_unverified_context()
connection = http.client.HTTPSConnection(sys.argv[1], 9464, timeout=5, context=context)
connection.request("GET", sys.argv[2])
print(connection.getresponse().status)
"""


def _holder(*command):
    """A process that only keeps alive the namespaces that the command makes."""
    process = subprocess.Popen(
        [*command, "sh", "-c", "echo made; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    if not process.stdout.readline():
        process.communicate()
        missing("the right to make a network namespace")
    return process


def _inside(holder):
    spaces = "--user", "--net", "--mount", "--preserve-credentials"
    return [program("nsenter"), f"--target={holder.pid}", *spaces]


def _ip(holder, *commands):
    subprocess.run(
        [*_inside(holder), program("ip"), "-batch", "-"], input="\n".join(commands), text=True, check=True
    )


class Network:
    def __init__(self, folder):
        self.folder, self._hosts, self._running = folder, {}, {}
        self._names = folder / "hosts"
        self._names.write_text("127.0.0.1 localhost\n")
        self._hub = _holder(program("unshare"), "--map-root-user", "--net", "--mount")
        try:
            self.run(program("mount"), "--bind", self._names, "/etc/hosts")
            _ip(
                self._hub,
                "link add hub up type bridge",
                f"address add {_SUBNET}.1/24 dev hub",
                "link set lo up",
            )
        except (AssertionError, subprocess.CalledProcessError):
            self.__exit__()
            missing("the right to mount and to make a bridge in a namespace")

    def _add_host(self, host):
        self._hosts[host] = holder = _holder(*_inside(self._hub), program("unshare"), "--net")
        number = len(self._hosts) + 1
        _ip(self._hub, f"link add v{number} up master hub type veth peer name eth0 netns {holder.pid}")
        _ip(holder, f"address add {_SUBNET}.{number}/24 dev eth0", "link set eth0 up", "link set lo up")
        with self._names.open("a") as names:
            names.write(f"{_SUBNET}.{number} {host}\n")

    def start(self, host, command, environment, mounts):
        """`mounts` maps the container's paths to real ones. Its output is the file HOST.log."""

        def real(text):
            found = re.fullmatch(rf"(--[\w.-]+=)?({'|'.join(map(re.escape, mounts))})(/.*)?", str(text))
            return f"{found[1] or ''}{mounts[found[2]]}{found[3] or ''}" if found else text

        if host not in self._hosts:
            self._add_host(host)
        with (self.folder / f"{host}.log").open("a") as log:
            self._running[host] = subprocess.Popen(
                [*_inside(self._hosts[host]), *map(real, command)],
                env=self._environment() | {name: real(value) for name, value in environment.items()},
                stdout=log,
                stderr=log,
            )

    def _environment(self):
        return {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}

    def run(self, *command, check=True):
        """What a command prints, from a host of its own."""
        done = subprocess.run(
            [*_inside(self._hub), *command],
            env=self._environment(),
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout

    def probe(self, host, path):
        """The status that a kubelet would get, or 0. Every program must still be running."""
        for name, process in self._running.items():
            assert process.poll() is None, (self.folder / f"{name}.log").read_text()
        return int(self.run(sys.executable, "-c", _PROBE, host, path, check=False) or 0)

    def kill(self, host):
        process = self._running.pop(host)
        process.kill()
        process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for host in list(self._running):
            self.kill(host)
        for holder in (*self._hosts.values(), self._hub):
            holder.communicate()
