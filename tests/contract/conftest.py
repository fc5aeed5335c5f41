import pytest

from support import external, random_templates


@pytest.fixture(params=["embedded", "grpc", "follower"])
def client(request):
    """An empty data folder, reached each way. The last is through a cluster's follower."""
    return request.getfixturevalue(f"{request.param}_client")


@pytest.fixture
def templates(random):
    """Strangers to each other: about 128 bits apart."""
    return random_templates(random, 3000, external())


@pytest.fixture
def gallery(client):
    return client.create_gallery("staff", external(), threshold=60)
