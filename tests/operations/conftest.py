from types import SimpleNamespace

import numpy as np
import pytest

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
