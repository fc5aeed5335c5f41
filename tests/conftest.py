import os
import signal

os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")  # Servers started by the tests inherit these.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
import pytest

import veildex
from cluster.members import Cluster, Etcd
from support import Server, face_model_path, lfw_path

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
def face_model():
    return veildex.FaceModel.load(face_model_path())


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server") / "data") as server:
        yield server


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with Etcd(folder / "etcd") as etcd, Cluster(folder, etcd, "abc") as cluster:
        yield cluster


@pytest.fixture
def embedded_client(tmp_path):
    with veildex.open(tmp_path / "data") as client:
        yield client
        assert client.check() == []


def _emptied_afterwards(server):
    with server.connect() as client:
        yield client
        problems = client.check()
        for name in client.galleries():
            client.drop_gallery(name)
        assert problems == []


@pytest.fixture
def grpc_client(shared_server):
    yield from _emptied_afterwards(shared_server)


@pytest.fixture
def follower_client(shared_cluster):
    yield from _emptied_afterwards(shared_cluster.followers()[0])


@pytest.fixture(params=["embedded", "grpc"])
def client(request):
    """An empty data folder, reached each way."""
    return request.getfixturevalue(f"{request.param}_client")
