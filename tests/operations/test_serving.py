"""Starting and stopping: settings, health, reflection and signals."""

import json
import subprocess

import grpc
import pytest
from click.testing import CliRunner

import veildex
from operations.tools import audited, bare, ending, query
from support import Server, program
from veildex_server import app
from veildex_tools.cli import veildex as command


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Runs the command up to where it would start. Returns the settings, or else what it said."""

    def run(*flags, toml="", **env):
        started = []
        monkeypatch.setattr(app, "serve", started.append)
        (tmp_path / "veildex.toml").write_text(f'data = "d"\n{toml}')
        result = CliRunner().invoke(
            command, ["serve", "--config", f"{tmp_path}/veildex.toml", *flags], env=env
        )
        assert result.exit_code == (0 if started else 2)
        return started[0] if started else result.stderr

    return run


def test_a_flag_beats_the_environment_which_beats_the_file(serve):
    toml = "threads = 1\nsearch_queue = 1\nscrub_interval_s = 1.5"
    settings = serve("--threads", "3", toml=toml, VEILDEX_SERVE_THREADS="2", VEILDEX_SERVE_SEARCH_QUEUE="2")
    assert (settings.threads, settings.search_queue, settings.scrub_interval_s) == (3, 2, 1.5)


def test_bad_settings_are_refused(serve):
    assert "unknown setting 'thread'" in serve(toml="thread = 2")
    assert "unknown setting 'VEILDEX_SERVE_THREAD'" in serve(VEILDEX_SERVE_THREAD="2")
    assert "not TOML" in serve(toml="threads")
    assert "--threads" in serve(toml="threads = 1.5")
    assert "text or a number" in serve(toml="listen = [1]")
    assert "finite" in serve(toml="erasure_deadline_s = nan")
    assert "expected an address" in serve("--listen", "7443")
    assert "both" in serve("--tls-key", __file__)


@pytest.mark.parametrize(
    "address", ["0.0.0.0:1", "[::]:1", "192.0.2.1:1", "localhost.example:1", "127.0.0.1.example:1"]
)
def test_nothing_travels_in_clear_beyond_loopback(serve, monkeypatch, address):
    for module in (grpc, grpc.aio):  # So that even a failure makes no socket.
        monkeypatch.delattr(module, "insecure_channel")
    for flag in ("--listen", "--metrics-listen"):
        assert "would travel in clear" in serve(flag, address)
    for connect in (veildex.connect, veildex.aio.connect):
        with pytest.raises(veildex.InvalidInputError, match="would travel in clear"):
            connect(address, "vdx_secret")


def test_grpcurl_lists_and_calls_the_services(site):
    def grpcurl(*arguments):
        header = f"authorization: Bearer {site.tokens['identify']}"
        line = [program("grpcurl"), "-plaintext", "-H", header, site.server.address, *arguments]
        return subprocess.run(line, capture_output=True, text=True, check=True).stdout

    assert {"veildex.v1.GalleryService", "veildex.v1.TokenService"} <= set(grpcurl("list").split())
    assert json.loads(grpcurl("veildex.v1.GalleryService/ListGalleries")) == {"names": ["café"]}
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}


def test_sigterm_tells_watchers_ends_idle_streams_and_erases(tmp_path, site):
    with Server(tmp_path / "data") as server, server.connect() as client, bare(server) as start:
        gallery = client.create_gallery("a", site.format, threshold=9)
        gallery.enrol(["kept-person", "gone-person"], site.faces[:2])
        gallery.delete("gone-person")
        watcher = start("/grpc.health.v1.Health/Watch", [b""], None)
        idle = start("IdentifyStream", [query("a", site.faces[0])], server.token, hold=True)
        assert next(watcher) == b"\x08\x01" and next(idle)
        server.process.terminate()
        assert next(watcher) == b"\x08\x02"  # NOT_SERVING
        watcher.cancel()
        assert ending(idle) in ("CANCELLED", "UNAVAILABLE")
        assert server.process.wait(60) == 0
    stored = b"".join(path.read_bytes() for path in server.data.iterdir())
    assert b"kept-person" in stored and b"gone-person" not in stored
    assert audited(server, method="IdentifyStream", code="OK")
    assert [json.loads(line)["message"] for line in server.log.read_text().splitlines()] == [
        "ready",
        "stopping",
    ]
