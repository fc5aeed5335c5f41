"""The image's listeners and health check, on hosts with and without IPv6.

They are wildcard addresses, so each server runs in a network namespace that has only a loopback device.
"""

import errno
import json
import os
import re
import socket
import subprocess
import sys
import urllib.request
from contextlib import closing
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry

from operations.tools import Authority
from support import ROOT, VEILDEX, missing, program
from veildex_server.rpc.monitor import Monitor

DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
LISTENERS = dict(re.findall(r"(VEILDEX_SERVE_\w*LISTEN)=(\S+)", DOCKERFILE))
HEALTH_CHECK = json.loads(re.search(r"^HEALTHCHECK .* CMD (.*)", DOCKERFILE, re.MULTILINE)[1])


def in_namespace(function, *arguments):
    """Call a function of this file in a new network namespace, and return what it returns."""
    unshare = [program("unshare"), "--map-root-user", "--net"]
    loopback_up = [program("ip"), "link", "set", "lo", "up"]
    if subprocess.run([*unshare, *loopback_up], capture_output=True).returncode:
        missing("the right to make a network namespace")
    code = (
        f"import json, subprocess; subprocess.run({loopback_up}, check=True); "
        "from operations import test_address_families as here; "
        f"print(json.dumps(here.{function.__name__}(*{arguments})))"
    )
    return json.loads(subprocess.check_output([*unshare, sys.executable, "-c", code], cwd=ROOT / "tests"))


def accepts(host, port):
    try:
        socket.create_connection((host, port), 30).close()
    except OSError:
        return False
    return True


def reach_the_images_server(folder, sysctls):
    """For gRPC's port and for the probes', the loopback addresses at which it answers."""
    for name, value in sysctls.items():
        Path("/proc/sys/net/ipv6", name).write_text(value)
    certificate, key = Authority(Path(folder), "ca").issue("server")
    flags = "--data", f"{folder}/data", "--tls-certificate", certificate, "--tls-key", key
    environment = os.environ | LISTENERS
    with subprocess.Popen([*VEILDEX, "serve", *flags], env=environment, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline().startswith(b"ready")
            subprocess.run([sys.executable, *HEALTH_CHECK[1:]], check=True)
            return [[host for host in ("127.0.0.1", "::1") if accepts(host, port)] for port in (7443, 9464)]
        finally:
            server.terminate()


@pytest.mark.parametrize(
    ("sysctls", "expected"),
    [
        ({"bindv6only": "0"}, ["127.0.0.1", "::1"]),
        ({"bindv6only": "1"}, ["127.0.0.1", "::1"]),
        ({"conf/all/disable_ipv6": "1"}, ["127.0.0.1"]),
    ],
    ids=["both", "both, bound apart by default", "IPv6 off"],
)
def test_the_image_serves_every_family_that_the_host_has(tmp_path, sysctls, expected):
    if (
        not os.access("/proc/sys/net/ipv6/bindv6only", os.R_OK)
        or os.statvfs("/proc/sys").f_flag & os.ST_RDONLY
    ):
        missing("a kernel with IPv6, and a writable /proc/sys")
    assert in_namespace(reach_the_images_server, str(tmp_path), sysctls) == [expected, expected]


def health_with_no_ipv6_in_the_kernel():
    class Ipv4Socket(socket.socket):
        def __init__(self, family=-1, *arguments, **options):
            if family == socket.AF_INET6:
                raise OSError(errno.EAFNOSUPPORT, "Address family not supported by protocol")
            super().__init__(family, *arguments, **options)

    socket.socket = Ipv4Socket
    with closing(Monitor("[::]:9464", None, CollectorRegistry(), {"/healthz": lambda: True})):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return opener.open("http://127.0.0.1:9464/healthz").status


def test_the_probes_port_opens_on_a_kernel_without_ipv6():
    assert in_namespace(health_with_no_ipv6_in_the_kernel) == 200
