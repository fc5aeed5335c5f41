import pytest

from support import external, random_templates


@pytest.fixture
def templates(random):
    """Strangers to each other: about 128 bits apart."""
    return random_templates(random, 3000, external())


@pytest.fixture
def gallery(client):
    return client.create_gallery("staff", external(), threshold=60)
