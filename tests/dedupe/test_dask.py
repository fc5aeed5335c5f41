"""Real schedulers and workers, as processes on loopback."""

import json
import socket
import subprocess
import sys
import time
import warnings
from contextlib import ExitStack, contextmanager

import distributed
import pytest

import veildex
from support import external, near, random_templates
from veildex_tools.cli import output
from veildex_tools.dedupe import dedupe as module
from veildex_tools.dedupe import runners


@contextmanager
def cluster(folder, workers, *tls):
    """Yields the scheduler's address, and the processes: the scheduler's, then the workers'."""
    with ExitStack() as stack:
        log, processes = stack.enter_context((folder / "dask.log").open("w")), []

        def start(*arguments):
            loopback = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
            command = [sys.executable, "-m", "dask", *arguments, *loopback, *tls]
            processes.append(stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log)))
            stack.callback(processes[-1].kill)

        def wait_until(ready):
            while not ready():
                assert all(each.poll() is None for each in processes), (folder / "dask.log").read_text()
                time.sleep(0.05)

        contact = folder / "scheduler.json"
        start("scheduler", "--port", "0", "--scheduler-file", contact)
        wait_until(lambda: contact.exists() and contact.read_text().endswith("}"))
        address = json.loads(contact.read_text())["address"]
        for _ in range(workers):
            start("worker", address, "--nthreads", "1", "--no-nanny", "--local-directory", folder)
        wait_until(lambda: (folder / "dask.log").read_text().count("Registered to:") == workers)
        yield address, processes


def killing_halfway(monkeypatch, process):
    @contextmanager
    def progress(title, total, unit):
        steps = iter(range(total))
        yield lambda _: unit == "tasks" and next(steps) == total // 2 and process.kill()

    monkeypatch.setattr(module, "TASKS_IN_FLIGHT", 8)  # So that work is left when half is recorded.
    monkeypatch.setattr(output, "progress", progress)


def certificate(folder, name):
    made = distributed.Security.temporary()
    (folder / f"{name}.crt").write_text(made.tls_client_cert)
    (folder / f"{name}.key").write_text(made.tls_client_key)
    return folder / f"{name}.crt", folder / f"{name}.key"


def test_faces_equal_brute_force_as_a_worker_and_then_the_scheduler_die(
    face_gallery, faces, dedupe, tmp_path, monkeypatch
):
    with cluster(tmp_path, 2) as (address, (scheduler, worker, _)):
        arguments = "faces", "--chunk-rows", 2048, "--overwrite"
        whole = dedupe(*arguments, "--scheduler", address).pairs
        assert [pair[:3] for pair in whole] == faces.pairs

        killing_halfway(monkeypatch, worker)
        assert dedupe(*arguments, "--scheduler", address).pairs == whole
        assert worker.poll() == -9

        killing_halfway(monkeypatch, scheduler)
        assert "run again to resume" in dedupe(*arguments, "--scheduler", address).stderr
    resumed = dedupe(*arguments)
    assert resumed.pairs == whole
    assert "Resumed" in resumed.stderr


def test_large_chunks_travel_without_a_warning(grpc_client, dedupe, random, tmp_path):
    people = random_templates(random, 5200, external(16384))  # 10.6 MB
    templates = veildex.Templates.concatenate([people, near(random, people[[0, 2600, 5199]], 9)])
    gallery = grpc_client.create_gallery("g", templates.format, threshold=100)
    gallery.enrol([*(f"s{row}" for row in range(5200)), "x", "y", "z"], templates)
    with cluster(tmp_path, 1) as (address, _), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        result = dedupe("g", "--chunk-rows", 1 << 20, "--scheduler", address)
        spill_folders = [each for each in tmp_path.glob("*/worker-*") if each.is_dir()]
        assert [each.stat().st_mode & 0o777 for each in spill_folders] == [0o700]
    assert [str(each.message) for each in caught if each.category is UserWarning] == []
    assert result.pairs == [("s0", "x", 9, 1), ("s2600", "y", 9, 2), ("s5199", "z", 9, 3)]


def test_tls_needs_the_clusters_own_certificates(face_gallery, faces, dedupe, tmp_path, monkeypatch):
    (cert, key), (other_cert, other_key) = certificate(tmp_path, "ours"), certificate(tmp_path, "other")
    with cluster(tmp_path, 1, "--tls-ca-file", cert, "--tls-cert", cert, "--tls-key", key) as (address, _):
        assert address.startswith("tls://")

        def run(*files):
            flags = (
                f"--dask-{flag}={file}" for flag, file in zip(("ca-file", "cert", "key"), files, strict=False)
            )
            return dedupe("faces", "--scheduler", address, "--overwrite", *flags)

        assert [pair[:3] for pair in run(cert, cert, key).pairs] == faces.pairs
        monkeypatch.setattr(runners, "CONNECT_TIMEOUT_S", 0.5)
        for files in [
            (),
            (cert,),
            (other_cert, cert, key),
            (cert, other_cert, other_key),
            (cert, cert, other_key),
        ]:
            assert "cannot connect to the scheduler" in run(*files).stderr, files


@pytest.mark.parametrize("address", ["tcp://scheduler.invalid:8786", "192.0.2.1:8786", "ws://127.0.0.1:8786"])
def test_a_scheduler_in_clear_is_refused_before_connecting(grpc_client, dedupe, monkeypatch, address):
    grpc_client.create_gallery("g", external(), threshold=50)
    monkeypatch.setattr(distributed, "Client", lambda *_, **__: pytest.fail("tried to connect"))
    assert "must not travel in clear" in dedupe("g", "--scheduler", address).stderr


def test_a_cluster_that_cannot_work_is_refused(grpc_client, dedupe, tmp_path, monkeypatch):
    grpc_client.create_gallery("g", external(), threshold=50)
    with cluster(tmp_path, 0) as (address, _), monkeypatch.context() as patch:
        patch.setattr(distributed.Client, "wait_for_workers", lambda *_, **__: None)
        for workers, message in [
            ({"tcp://192.0.2.1:1": runners._version()}, "expected the worker at tls://"),
            ({"tcp://127.0.0.1:1": "0.0.1"}, "found 0.0.1"),
        ]:
            patch.setattr(distributed.Client, "run", lambda *_, workers=workers: workers)
            assert message in dedupe("g", "--scheduler", address).stderr
        patch.undo()
        monkeypatch.setattr(runners, "CONNECT_TIMEOUT_S", 1.0)
        assert "has no workers" in dedupe("g", "--scheduler", address).stderr
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert "cannot connect to the scheduler" in dedupe("g", "--scheduler", address).stderr
    assert dedupe.files() == []


def test_rounds_find_the_same_pairs_on_dask_and_resume_locally(large_gallery, dedupe, tmp_path, monkeypatch):
    arguments = "large", "--recall", 0.99, "--overwrite"
    local = dedupe(*arguments)
    assert "within buckets" in local.stderr
    with cluster(tmp_path, 1) as (address, (scheduler, _)):
        assert dedupe(*arguments, "--scheduler", address).pairs == local.pairs
        killing_halfway(monkeypatch, scheduler)
        monkeypatch.setattr(module, "TASKS_IN_FLIGHT", 1)
        assert "run again to resume" in dedupe(*arguments, "--scheduler", address).stderr
    resumed = dedupe(*arguments)
    assert resumed.pairs == local.pairs
    assert "Resumed" in resumed.stderr
