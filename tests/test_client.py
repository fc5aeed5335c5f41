"""What differs between the ways in: asyncio, closing, forking, and the exported names."""

import asyncio
import inspect
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

import veildex
from support import Server, external, random_templates


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_exports_are_listed():
    assert {name for name in public(veildex) if not inspect.ismodule(getattr(veildex, name))} <= set(
        veildex.__all__
    )
    assert all(hasattr(veildex, name) for name in veildex.__all__)


def test_asyncio_has_every_method():
    assert public(veildex.aio.Gallery) == public(veildex.Gallery)
    assert public(veildex.aio.Client) == public(veildex.Client)


def test_asyncio_client(shared_server, grpc_client, random, tmp_path):
    templates = random_templates(random, 700, external())
    subjects = [str(row) for row in range(700)]

    def failing():
        yield veildex.Rows(subjects, templates)
        raise ZeroDivisionError

    async def main():
        async with veildex.aio.connect(shared_server.address, shared_server.token) as db:
            gallery = await db.create_gallery("g", templates.format, threshold=60)
            with pytest.raises(ZeroDivisionError):
                await gallery.enrol_batches(failing())
            await gallery.enrol(subjects, templates)
            singles = await asyncio.gather(*map(gallery.identify, templates[:10]))
            assert [result.match.subject for result in singles] == subjects[:10]
            assert [result.match.subject for result in await gallery.identify_many(templates)] == subjects
            async with gallery.stream() as camera:
                assert await asyncio.gather(*map(camera.identify, templates[:10])) == singles
                with pytest.raises(veildex.LimitError):
                    await camera.identify(templates[0], k=0)
                assert await camera.identify(templates[0]) == singles[0]
            with pytest.raises(veildex.FormatMismatchError, match="expected bits 256, received 64"):
                await gallery.identify_many(random_templates(random, 1, external(64)))
            with pytest.raises(veildex.SubjectNotFoundError):
                await gallery.delete("nobody")
            assert await gallery.delete("0") == 1
            assert await gallery.formats() == [templates.format]
            await db.backup(tmp_path / "backup")

    asyncio.run(main())
    veildex.restore(tmp_path / "backup", tmp_path / "restored")
    with veildex.open(tmp_path / "restored") as restored:
        assert restored.gallery("g").info().subjects == 699


def test_asyncio_client_gets_an_error_that_comes_while_it_is_sending(shared_server, grpc_client, random):
    templates = random_templates(random, 5000, external(2048))
    grpc_client.create_gallery("g", templates.format)
    batches = [veildex.Rows([subject] * len(templates), templates) for subject in ("", *"abcdefghijklmno")]

    async def main():
        async with veildex.aio.connect(shared_server.address, shared_server.token) as db:
            gallery = await db.gallery("g")
            for _ in range(10):
                with pytest.raises(veildex.LimitError, match="subject"):
                    await gallery.enrol_batches(batches)

    asyncio.run(main())


def stop_iteration(rows):
    raise StopIteration


def test_stop_iteration_in_an_export_callback_reaches_the_caller(client, random):
    gallery = client.create_gallery("g", external())
    gallery.enrol("a", random_templates(random, 1, external()))
    with pytest.raises(StopIteration):
        gallery.export_rows(stop_iteration)


def test_stop_iteration_in_an_asyncio_export_callback_reaches_the_caller(shared_server, grpc_client, random):
    grpc_client.create_gallery("g", external()).enrol("a", random_templates(random, 1, external()))

    async def main():
        async with veildex.aio.connect(shared_server.address, shared_server.token) as db:
            gallery = await db.gallery("g")
            with pytest.raises(RuntimeError, match="StopIteration"):  # as from any coroutine
                await gallery.export_rows(stop_iteration)

    asyncio.run(main())


@pytest.mark.parametrize(("raised", "seen"), [(StopIteration, RuntimeError), (SystemExit, SystemExit)])
def test_batches_that_stop_with_an_error_enrol_nobody(client, random, raised, seen):
    def batches():
        for subject in "abc":
            yield veildex.Rows([subject], random_templates(random, 1, external()))
        raise raised

    gallery = client.create_gallery("g", external())
    with pytest.raises(seen):
        gallery.enrol_batches(batches())
    assert gallery.subjects() == []


def test_stream_keeps_each_probes_deadline_but_may_idle(tmp_path, random):
    probe = random_templates(random, 1, external())

    @contextmanager
    def frozen():
        server.process.send_signal(signal.SIGSTOP)
        os.waitpid(server.process.pid, os.WUNTRACED)
        try:
            with pytest.raises(veildex.DeadlineError):
                yield
        finally:
            server.process.send_signal(signal.SIGCONT)

    async def asynchronously():
        async with veildex.aio.connect(server.address, server.token, timeout_s=1) as db:
            gallery = await db.gallery("g")
            async with gallery.stream() as camera:
                assert await camera.identify(probe)
                with frozen():
                    await camera.identify(probe)
                assert await camera.identify(probe)

    with Server(tmp_path / "data") as server:
        with server.connect() as db:
            gallery = db.create_gallery("g", probe.format, threshold=0)
            assert gallery.enrol("s", probe) and gallery.identify(probe)
        with server.connect(timeout_s=1) as db, db.gallery("g").stream() as camera:
            assert camera.identify(probe)
            time.sleep(1.2)
            assert camera.identify(probe)
            with frozen():
                camera.identify(probe)
            assert camera.identify(probe)
        asyncio.run(asynchronously())


def test_closed_client_says_so(tmp_path, shared_server):
    for client in (veildex.open(tmp_path), shared_server.connect()):
        client.close()
        client.close()
        with pytest.raises(veildex.UnavailableError, match="closed"):
            client.galleries()


def test_folder_is_opened_once_and_keeps_its_answers(tmp_path, random):
    templates = random_templates(random, 2, external())
    with veildex.open(tmp_path) as client:
        gallery = client.create_gallery("g", templates.format, threshold=0)
        gallery.enrol("s", templates[0])
        gallery.delete("s")
        gallery.enrol("s", templates[1])
        with pytest.raises(veildex.FolderError, match="open already"):
            veildex.open(tmp_path)
    with veildex.open(tmp_path) as client:
        assert [bool(result) for result in client.gallery("g").identify_many(templates)] == [False, True]


FORKING = """
import os, sys, veildex
with veildex.open(sys.argv[1]) as client:
    if (child := os.fork()) == 0:
        try:
            client.create_gallery("g", veildex.TemplateFormat.external("test", bits=256))
        except veildex.UnavailableError as error:
            print(error, flush=True)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
"""


def test_embedded_store_refuses_a_forked_child_and_never_hangs(tmp_path):
    """In a process of its own, since other tests' gRPC threads can crash a child of this one."""
    said = subprocess.check_output([sys.executable, "-c", FORKING, tmp_path], text=True, timeout=200)
    assert "cannot be used after a fork" in said


def test_client_imports_nothing_of_the_server():
    code = "import sys, veildex; print(*{'veildex_server', 'numba', 'lmdb'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"
