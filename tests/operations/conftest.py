import asyncio
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

import veildex
from support import Server, external, near, random_templates

ROLES = ("identify", "search", "enrol", "admin")


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A server with the galleries "café" and "other", and for each role a token for "café" alone.

    In both, "twin-a" and "twin-b" are 10 bits apart, and "barred" is suspended.
    """
    with Server(tmp_path_factory.mktemp("site") / "data") as server, server.connect() as admin:
        random, format = np.random.default_rng(3), external()
        faces = random_templates(random, 3, format)
        for name in ("café", "other"):
            gallery = admin.create_gallery(name, format, threshold=40)
            gallery.enrol(["alice", "twin-b", "barred"], faces, attributes={"desk": "north-wing"})
            gallery.enrol("twin-a", near(random, faces[1], 10))
            gallery.suspend("barred")
        tokens = {role: admin.create_token(f"{role}-1", role, galleries="cafe\u0301") for role in ROLES}
        yield SimpleNamespace(server=server, admin=admin, faces=faces, format=format, tokens=tokens)


class Blocking:
    """Runs a call to its end, so that one test serves both clients."""

    connect = staticmethod(veildex.connect)

    def run(self, call):
        return call()

    def entered(self, manager):
        return manager


class Asyncio:
    def __init__(self, loop):
        self._loop = loop

    def connect(self, *arguments, **options):
        async def connect():
            return veildex.aio.connect(*arguments, **options)

        return self.entered(self.run(connect))

    def run(self, call):
        return asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    @contextmanager
    def entered(self, manager):
        try:
            yield self.run(manager.__aenter__)
        finally:
            self.run(lambda: manager.__aexit__(None, None, None))


@pytest.fixture(params=["blocking", "asyncio"])
def form(request):
    if request.param == "blocking":
        yield Blocking()
        return
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield Asyncio(loop)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
