import os
import signal

os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")  # Servers started by the tests inherit these.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
import pytest

import veildex
from support import Server, lfw_path

# A shell's background job ignores Ctrl-C, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def random():
    return np.random.default_rng(7)


@pytest.fixture(scope="session")
def lfw():
    """Real embeddings and their subjects."""
    with np.load(lfw_path()) as data:
        return data["embeddings"], data["subjects"]


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server") / "data") as server:
        yield server


@pytest.fixture
def embedded_client(tmp_path):
    with veildex.open(tmp_path / "data") as client:
        yield client
        assert client.check() == []


@pytest.fixture
def grpc_client(shared_server):
    with shared_server.connect() as client:
        yield client
        problems = client.check()
        for name in client.galleries():
            client.drop_gallery(name)
        assert problems == []


@pytest.fixture(params=["embedded", "grpc"])
def client(request):
    """An empty data folder, reached each way."""
    return request.getfixturevalue(f"{request.param}_client")
