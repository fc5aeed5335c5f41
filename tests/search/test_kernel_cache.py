"""Whatever state the cache of compiled kernels is in, they load and are right."""

import os
import shutil
import subprocess
import sys

import pytest

PROGRAM = """
import resource, sys
if sys.argv[1:]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
import numpy as np
from veildex_server.kernels.rows import distances
(apart,) = distances(np.array([[7]], np.uint64), np.array([[1]], np.uint64), 1)
print(apart, len(distances.stats.cache_hits))
"""


def start(cache, *, disk_full=False):
    """Returns whether the kernel came from the cache."""
    command = [sys.executable, "-B", "-c", PROGRAM, *["full"] * disk_full]
    ended = subprocess.run(command, env=os.environ | {"NUMBA_CACHE_DIR": str(cache)}, capture_output=True)
    assert ended.returncode == 0, ended.stderr.decode()[-500:]
    distance, hits = ended.stdout.split()
    assert distance == b"2"
    return hits == b"1"


@pytest.fixture(scope="module")
def sound_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    assert not start(folder)
    return folder


def damaged_copy(sound_cache, folder, suffix, damage):
    shutil.copytree(sound_cache, folder, dirs_exist_ok=True)
    (file,) = folder.rglob(f"*distances*{suffix}")
    file.write_bytes(damage(file.read_bytes()))


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        pytest.param(".nbi", lambda data: b"", id="empty index"),
        pytest.param(".nbc", lambda data: data[: len(data) // 2], id="code cut short"),
        pytest.param(".nbc", lambda data: data[:512] + bytes(4096) + data[4608:], id="code with a lost page"),
    ],
)
def test_a_damaged_cache_is_compiled_again_and_mended(sound_cache, tmp_path, suffix, damage):
    damaged_copy(sound_cache, tmp_path, suffix, damage)
    assert not start(tmp_path)
    assert start(tmp_path)


def test_kernels_load_where_the_cache_cannot_be_saved(tmp_path):
    assert not start(tmp_path, disk_full=True)


def test_kernels_load_where_a_damaged_cache_cannot_be_mended(sound_cache, tmp_path):
    damaged_copy(sound_cache, tmp_path, ".nbi", lambda data: b"")
    assert not start(tmp_path, disk_full=True)
