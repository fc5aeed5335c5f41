"""What the tests share: real servers, made-up templates, and things that may be missing here."""

import os
import re
import shutil
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pytest

import veildex

ROOT = Path(__file__).resolve().parent.parent
VEILDEX = [sys.executable, "-m", "veildex"]
# For each program whose older releases lack what the tests use: how to ask its version, and the oldest.
_OLDEST_VERSIONS = {
    "etcd": ("--version", "3.4"),
    "helm": ("version", "3"),
    "node": ("--version", "20.11"),
    "openssl": ("version", "3"),
    "promtool": ("--version", "2.33"),
    "systemd-analyze": ("--version", "250"),
}


def missing(what):
    """Skip the test by naming what it lacks. In CI nothing may be lacking."""
    in_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
    (pytest.fail if in_ci else pytest.skip)(f"needs {what}")


def program(name):
    """The path of an outside program that is new enough, on PATH or where `.ci/run` installs it."""
    search = os.pathsep.join([str(ROOT / ".tools" / "conda" / "bin"), os.environ.get("PATH", "")])
    path = shutil.which(name, path=search) or missing(name)
    if name in _OLDEST_VERSIONS:
        asking, oldest = _OLDEST_VERSIONS[name]
        said = subprocess.run([path, asking], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        version = re.search(r"\d+(\.\d+)*", said.stdout)
        if said.returncode or not version or _numbers(version[0]) < _numbers(oldest):
            missing(f"{name} {oldest} or later")
    return path


def _numbers(version):
    return [int(part) for part in version.split(".")]


def lfw_path():
    """Embeddings of Labeled Faces in the Wild, which are not ours to distribute."""
    path = Path(os.environ.get("VEILDEX_TEST_LFW", "lfw.npz"))
    return path if path.is_file() else missing("the LFW embeddings, named by VEILDEX_TEST_LFW")


def photos_path():
    """Photographs from Labeled Faces in the Wild, in the folders enrol, probes and strangers."""
    return _folder_named_by("VEILDEX_TEST_PHOTOS", "the LFW photographs")


def face_model_path():
    return _folder_named_by("VEILDEX_TEST_FACE_MODEL", "a face model's folder")


def _folder_named_by(variable, what):
    path = os.environ.get(variable, "")
    return Path(path) if os.path.isdir(path) else missing(f"{what}, named by {variable}")


class Server:
    """A `veildex serve` process on free loopback ports. Its log is the file `log`."""

    token = None

    def __init__(self, data, *flags, env=None, command=VEILDEX):
        self.data, self.log = Path(data), Path(f"{data}.log")
        self._command, self._env = [*command, "serve", "--data", str(data), *flags], env
        self.address, self.metrics_address = self.addresses()
        self.start()

    def addresses(self):
        return "127.0.0.1:0", "127.0.0.1:0"

    def start(self):
        """Start again on the same folder and ports."""
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*self._command, "--listen", self.address, "--metrics-listen", self.metrics_address],
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=self._env and {**os.environ, **self._env},
            )
        ready = re.fullmatch(r"ready on (\S+), metrics on (\S+)\n", self.process.stdout.readline())
        assert ready, self.log.read_text()
        self.address, self.metrics_address = ready.groups()
        if (self.data / "admin.token").exists():  # Of a cluster's members, only the founder has it.
            self.token = (self.data / "admin.token").read_text().strip()

    def connect(self, **options):
        return veildex.connect(self.address, **{"token": self.token, **options})

    def metrics(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.metrics_address}/metrics") as response:
            return response.read().decode()

    def stop(self, how=signal.SIGTERM):
        """Returns the exit status."""
        self.process.send_signal(how)
        self.process.stdout.close()
        return self.process.wait(60)

    def kill(self):
        return self.stop(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()


def external(bits=256, symbol_bits=1, name="test"):
    return veildex.TemplateFormat.external(name, bits=bits, symbol_bits=symbol_bits)


def pack(symbols, format):
    """Templates from an array of symbols, each written most significant bit first."""
    symbols = np.atleast_2d(symbols).astype(np.uint8)
    bits = symbols[:, :, None] >> np.arange(format.symbol_bits - 1, -1, -1, dtype=np.uint8) & 1
    return veildex.Templates(np.packbits(bits.reshape(len(symbols), format.bits), axis=1), format)


def unpack(templates):
    """The symbols of templates, one row each."""
    format = templates.format
    bits = np.unpackbits(templates.bits, axis=1, count=format.bits)
    if format.symbol_bits == 1:
        return bits
    weights = 1 << np.arange(format.symbol_bits - 1, -1, -1, dtype=np.uint8)
    return bits.reshape(len(bits), format.symbols, format.symbol_bits) @ weights


def random_templates(random, count, format):
    return pack(
        random.integers(1 << format.symbol_bits, size=(count, format.symbols), dtype=np.uint8), format
    )


def near(random, templates, distance):
    """Templates at exactly `distance` from the given ones."""
    format, symbols = templates.format, unpack(templates).astype(int)
    for row in symbols:
        row[random.permutation(len(row))[:distance]] ^= random.integers(1, 1 << format.symbol_bits, distance)
    return pack(symbols, format)


def brute_force(subjects, enrolments, stored, probe, k, threshold=None):
    """The k nearest subjects as (subject, enrolment, distance), from arrays of symbols."""
    distances, nearest, last = (stored != probe).sum(axis=1), {}, None
    rows = np.argsort(distances, kind="stable")
    for row in rows if threshold is None else rows[distances[rows] <= threshold]:
        key = int(distances[row]), subjects[row].encode(), enrolments[row]
        if len(nearest) >= k and key[0] > last[0]:
            break
        nearest[subjects[row]], last = min(key, nearest.get(subjects[row], key)), key
    return [
        (subject.decode(), enrolment, distance) for distance, subject, enrolment in sorted(nearest.values())
    ][:k]


def listed(result):
    return [candidate[:3] for candidate in result.candidates]


def faces_like(random, count, dimension=64):
    """Made-up embeddings. As with real ones, a few directions carry most of what tells people apart."""
    return random.standard_normal((count, dimension)) / np.sqrt(1 + np.arange(dimension) / 16)


def captures_of(random, faces):
    """Other images of the same people, at a cosine of about 0.8."""
    return faces + 0.75 * faces_like(random, *faces.shape)


def off_centre(random, count):
    """As dlib's: 128 values of length 1.4, with strangers at a cosine of 0.83 and a distance of 0.82."""
    shared = np.random.default_rng(128).standard_normal(128)
    faces = 2.2 * shared + random.standard_normal((count, 128))
    return 1.4 * faces / np.linalg.norm(faces, axis=1, keepdims=True)


def ids(count, prefix="s"):
    return [f"{prefix}{row}" for row in range(count)]
