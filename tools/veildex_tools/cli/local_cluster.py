"""A real etcd and real members for the length of a `with` block, on loopback and in a temporary folder."""

import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import tenacity

import veildex
from veildex_tools.cli.local_server import LocalServer, local_server

_SETTLE_S = 120


def _free_urls(count: int) -> list[str]:
    with ExitStack() as listeners:
        sockets = [listeners.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"http://127.0.0.1:{each.getsockname()[1]}" for each in sockets]


class LocalCluster(ExitStack):
    def __init__(self, *flags: str) -> None:
        """`flags` are for every member's `serve`. Add the members inside the block."""
        super().__init__()
        etcd = shutil.which("etcd")
        if not etcd:
            raise veildex.UnavailableError("this needs etcd on PATH; on Debian, install etcd-server")
        self.members: dict[str, LocalServer] = {}
        self.token = ""
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="veildex-")))
        secret, (url, peer_url) = self._folder / "secret", _free_urls(2)
        secret.write_text(secrets.token_hex(32))
        self._flags = ["--etcd", url, "--cluster-secret", str(secret), *flags]
        command = [etcd, "--data-dir", str(self._folder / "etcd"), "--initial-cluster", f"default={peer_url}"]
        command += ["--listen-client-urls", url, "--advertise-client-urls", url]
        command += ["--listen-peer-urls", peer_url, "--initial-advertise-peer-urls", peer_url]
        process = self.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        self.callback(process.kill)

    def start(self, name: str) -> LocalServer:
        """Returns once the member has caught up."""
        member = self.enter_context(local_server(self._folder / name, *self._flags, "--member", name))
        self.members[name], self.token = member, self.token or member.token
        return member

    def connect(self, *names: str) -> veildex.Client:
        """To some members, or to all."""
        addresses = [self.members[name].address for name in names or self.members]
        return self.enter_context(veildex.connect(addresses, self.token))

    def roles(self) -> list[str]:
        """The members' names with the leader's first, once it leads and all the others follow."""
        patiently = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda members: _roles(members) != {"leader", "follower"}),
            stop=tenacity.stop_after_delay(_SETTLE_S),
            wait=tenacity.wait_fixed(0.05),
        )
        try:
            with self.connect() as client:
                members = patiently(client.members)
        except tenacity.RetryError:
            raise veildex.UnavailableError(f"the cluster did not settle in {_SETTLE_S} seconds") from None
        return [member.name for member in sorted(members, key=lambda member: member.role != "leader")]


def _roles(members: list[veildex.Member]) -> set[str]:
    return {member.role for member in members}
