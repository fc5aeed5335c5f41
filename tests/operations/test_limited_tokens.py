"""Tokens that are limited to groups, to a time, or to backups."""

import time

import pytest

import veildex
from operations.tools import bare, ending, query
from support import external, near, random_templates


@pytest.fixture
def sites(grpc_client, random):
    """One face is in both sites, and nearer to its probe in Paris."""
    faces = random_templates(random, 2, external())
    gallery = grpc_client.create_gallery("staff", external(), threshold=40)
    gallery.enrol(["paris-1", "paris-2"], faces, groups="paris")
    gallery.enrol("london-1", near(random, faces[0], 10), groups={"london", "night"})
    gallery.mark_distinct("london-1", "paris-1")
    return faces


@pytest.mark.parametrize("role", ["identify", "search"])
def test_a_door_finds_only_its_own_sites_people(grpc_client, shared_server, sites, role):
    token = grpc_client.create_token(f"london-{role}", role, groups=["london", "leeds"])
    with shared_server.connect(token=token) as door:
        staff = door.gallery("staff")
        found = staff.identify(sites[0])
        assert found.match.subject == "london-1" and not found.ambiguous
        assert [bool(each) for each in staff.identify_many(sites)] == [True, False]
        assert staff.verify("london-1", sites[0]) and not staff.identify(sites[0], groups="leeds")
        with staff.stream() as camera:
            assert not camera.identify(sites[1])
        for attempt in (
            lambda: staff.identify(sites[1], groups=["london", "paris"]),
            lambda: staff.verify("paris-2", sites[1], groups="paris"),
            lambda: staff.identify(found.match.enrolment),
        ):
            with pytest.raises(veildex.PermissionDeniedError):
                attempt()
        if role == "identify":
            assert staff.verify("paris-2", sites[1]) == staff.verify("nobody", sites[1])
            return
        assert (
            [each.subject for each in staff.search(sites[1]).candidates] == staff.subjects() == ["london-1"]
        )
        assert staff.subject("london-1").distinct_from == []
        for id in ("paris-2", "nobody"):
            for attempt in (lambda id=id: staff.subject(id), lambda id=id: staff.verify(id, sites[1])):
                with pytest.raises(veildex.SubjectNotFoundError, match=f"no subject '{id}' in those groups"):
                    attempt()


def test_expiry_ends_an_open_stream_and_a_rotation_does_not_undo_it(grpc_client, shared_server, sites):
    grpc_client.create_token("contractor", "search", groups="paris", expires_at=(end := time.time() + 3))
    token = grpc_client.rotate_token("contractor")
    [info] = (each for each in grpc_client.tokens() if each.name == "contractor")
    assert (info.groups, info.expires_at.timestamp()) == (["paris"], pytest.approx(end, abs=1e-3))
    with bare(shared_server) as start:
        stream = start("SearchStream", [query("staff", sites[0])], token, hold=True)
        assert next(stream)
        assert ending(stream) == "CANCELLED" and time.time() >= end
    with (
        shared_server.connect(token=token) as late,
        pytest.raises(veildex.AuthenticationError, match="expired"),
    ):
        late.galleries()
    with pytest.raises(veildex.InvalidInputError, match="has passed"):
        grpc_client.rotate_token("contractor")


def test_limits_that_could_not_be_kept_are_refused(embedded_client):
    for role, limited in [
        ("enrol", {"groups": "paris"}),
        ("admin", {"groups": "paris"}),
        ("identify", {"groups": []}),
        ("backup", {"galleries": "staff"}),
    ]:
        with pytest.raises(veildex.InvalidInputError):
            embedded_client.create_token("door", role, **limited)
    embedded_client.create_token("locum", "admin", expires_at=time.time() + 1000)
    with pytest.raises(veildex.StateError, match="last token"):
        embedded_client.revoke_token("admin")


def test_a_token_for_an_empty_group_is_not_told_of_a_similar_one(grpc_client, shared_server, sites):
    with shared_server.connect(token=grpc_client.create_token("capital", "search", groups="Paris")) as door:
        assert not door.gallery("staff").identify(sites[0]) and door.gallery("staff").subjects() == []
