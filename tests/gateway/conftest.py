import os
import re

import pytest

from gateway.parts import PROTECTOR, THRESHOLD, Gateway


@pytest.fixture(scope="session")
def gateway(shared_server, tmp_path_factory):
    """Whatever the tests send it, it must log no request and no fault."""
    model = os.environ.get("VEILDEX_TEST_FACE_MODEL", "")
    flags = ["--photographs-max", "4", *(["--face-model", model] if os.path.isdir(model) else [])]
    with Gateway(tmp_path_factory.mktemp("gateway"), shared_server.address, *flags) as gateway:
        yield gateway
    assert not re.search("/v1/|vdx_|ERROR|Traceback|WARN|Warning", gateway.log.read_text() + gateway.printed)


@pytest.fixture
def faces(random):
    return random.standard_normal((10, 64))


@pytest.fixture
def staff(grpc_client, faces):
    """It has the first two faces."""
    gallery = grpc_client.create_gallery("staff", PROTECTOR.format, threshold=THRESHOLD)
    gallery.enrol(["ann", "bob"], PROTECTOR.protect(faces[:2]), groups=[["day"], ["night"]])
    return gallery


@pytest.fixture
def call(gateway, shared_server):
    return gateway.caller(shared_server.token)


@pytest.fixture
def new_token(grpc_client):
    def new_token(role, **options):
        return grpc_client.create_token(f"gateway-{role}", role, **options)

    yield new_token
    for token in grpc_client.tokens():
        if token.name.startswith("gateway-"):
            grpc_client.revoke_token(token.name)
