import pytest

from cluster.members import Cluster, Etcd


@pytest.fixture(scope="session")
def etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture
def trio(tmp_path, etcd):
    """The members "a", which leads, "b" and "c"."""
    with Cluster(tmp_path, etcd, "abc") as cluster:
        yield cluster
        for member in cluster.members.values():
            assert "Traceback" not in member.log.read_text()
