"""What the routes do with embeddings, checked against the Python client and the templates' own bits."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

import veildex
from gateway.parts import KEY, NEXT_KEY, PROTECTOR, THRESHOLD, status_of
from operations.tools import eventually
from support import external
from veildex_server.rpc.access import ROLES

JSON = {"Content-Type": "application/json"}
READERS, WRITERS = {"search", "enrol", "admin"}, {"enrol", "admin"}
ALLOWED = {
    "POST identify": {"identify", "search", "admin"},
    "POST search": {"search", "admin"},
    "POST verify": {"identify", "search", "admin"},
    "POST enrol-if-new": WRITERS,
    "POST enrol": WRITERS,
    "GET subjects": READERS,
    "GET subject": READERS,
    "PATCH subject": WRITERS,
    "POST suspend": WRITERS,
    "POST resume": WRITERS,
    "DELETE subject": WRITERS,
}


def distance(one, other):
    return int(np.unpackbits(PROTECTOR.protect(one).bits ^ PROTECTOR.protect(other).bits).sum())


def who(answer):
    return answer["match"] and answer["match"]["subject"]


def every_route(faces):
    """Each with a body and a query that are about ann, or enrol cy."""
    for route in ALLOWED:
        name = route.split()[1]
        body = {"groups": ["x"]} if "PATCH" in route else faces[2] if "enrol" in name else None
        body = faces[0] if name in ("identify", "search", "verify") else body
        subject = "cy" if "enrol" in name else "ann"
        yield route, body, {} if name in ("identify", "search", "subjects") else {"subject": subject}


def test_probes_get_the_distances_of_their_templates(call, staff, faces):
    probe = faces[0] + 0.5 * faces[9]
    near, far = distance(probe, faces[0]), distance(probe, faces[1])
    ann = {
        "subject": "ann",
        "enrolment": staff.subject("ann").enrolments[0],
        "distance": near,
        "attributes": {},
    }
    assert call("POST identify", probe) == {
        "match": ann,
        "ambiguous": False,
        "truncated": False,
        "candidates": [ann],
        "faces": [],
    }
    assert who(call("POST identify", faces[5])) is None
    assert who(call("POST identify", probe, recall=0.9999)) == "ann"
    assert who(call("POST identify", probe, group="night")) is None
    assert who(call("POST identify", probe, group=["night", "day"])) == "ann"
    assert who(call("POST identify", probe, threshold=0)) is None
    loose = call("POST identify", probe, threshold=far, k=1)
    assert (loose["ambiguous"], loose["truncated"], loose["candidates"]) == (True, True, [ann])
    assert [each["distance"] for each in call("POST search", probe)["candidates"]] == [near, far]
    assert call("POST search", probe, k=1)["candidates"] == [ann]
    assert [each["subject"] for each in call("POST search", probe, group="night")["candidates"]] == ["bob"]
    assert call("POST verify", probe, subject="ann") == {"match": ann, "distance": near, "suspended": False}
    assert call("POST verify", probe, subject="bob") == {"match": None, "distance": far, "suspended": False}
    assert who(call("POST verify", probe, subject="ann", threshold=near - 1)) is None


def test_a_subjects_life(call, staff, faces):
    made = call("POST enrol", faces[2], 201, subject="cy", group=["a", "b"], attribute=["sum=1+1=2", "no="])
    held = staff.subject("cy")
    assert made == {"subject": "cy", "enrolments": held.enrolments}
    assert (held.groups, held.attributes) == (["a", "b"], {"sum": "1+1=2", "no": ""})
    assert staff.identify(PROTECTOR.protect(faces[2])).match.distance == 0
    call("POST enrol", faces[2] + 0.1 * faces[9], subject="cy")
    assert len(staff.subject("cy").enrolments) == 2
    last = call("POST enrol", faces[2], subject="cy", replace=True)["enrolments"]

    call("PATCH subject", {"groups": []}, 204, subject="cy")
    shown = call("GET subject", subject="cy")
    assert (shown["enrolments"], shown["groups"], shown["attributes"]) == (last, [], held.attributes)
    call("POST suspend", subject="cy")
    assert who(call("POST identify", faces[2])) is None and call("GET subject", subject="cy")["suspended"]
    call("POST resume", subject="cy")
    assert call("POST identify", faces[2])["match"]["attributes"] == held.attributes
    assert call("GET subjects", after="ann", limit=1) == {"subjects": ["bob"]}
    assert call("GET subjects", group="day") == {"subjects": ["ann"]}
    call("DELETE subject", status=204, subject="cy")
    assert call("GET subject", status=404, subject="cy")["error"] == "SubjectNotFoundError"


@pytest.mark.parametrize("route", ["POST enrol", "POST enrol-if-new"])
def test_a_visitor_expires(call, staff, faces, route):
    for unclear in "2090-01-31T18:00:00", "2090-01-31", "20900131":
        assert "with its zone" in call(route, faces[2], 422, subject="cy", expires_at=unclear)["message"]
    call(route, faces[2], subject="cy", expires_at="2090-01-31T18:00:00+02:00")
    assert staff.subject("cy").expires_at == datetime(2090, 1, 31, 16, tzinfo=UTC)
    call("PATCH subject", {"expires_at": "2091-01-01T00:00:00Z"}, subject="cy")
    assert call("GET subject", subject="cy")["expires_at"] == "2091-01-01T00:00:00Z"
    for extreme in "0001-01-01T00:00:00+23:00", 5:
        call("PATCH subject", {"expires_at": extreme}, 422, subject="cy")
    call("PATCH subject", {"expires_at": "never"}, subject="cy")
    assert staff.subject("cy").expires_at is None


def test_a_token_for_a_group_sees_only_its_people(gateway, call, staff, faces, new_token):
    door = gateway.caller(new_token("identify", groups="night"))
    assert [who(door("POST identify", face)) for face in faces[:2]] == [None, "bob"]
    assert who(door("POST verify", faces[0], subject="ann")) is None
    door("POST identify", faces[0], 403, group="day")
    call("POST verify", faces[0], 404, subject="ann", group="night")


def test_enrol_if_new_says_who_prevented_it(call, staff, faces):
    same_face = call("POST enrol-if-new", faces[0], 409, subject="cy")
    assert [each["subject"] for each in same_face["candidates"]] == ["ann"] and not same_face[
        "subject_exists"
    ]
    assert call("POST enrol-if-new", faces[2], 409, subject="ann")["subject_exists"]
    call("POST enrol-if-new", faces[2], 201, subject="cy", group="day")
    assert staff.subjects(groups="day") == ["ann", "cy"] and staff.info().templates == 3


@pytest.mark.parametrize("route", ["POST enrol", "POST enrol-if-new"])
def test_a_write_that_is_sent_again_changes_nothing(call, staff, faces, route):
    once, deleting = {"Idempotency-Key": "one"}, {"Idempotency-Key": "two"}
    first = call(route, faces[2], 201, once, subject="cy")
    assert call(route, faces[2], 201, once, subject="cy") == first and staff.info().templates == 3
    assert "different write" in call(route, faces[3], 422, once, subject="di")["message"]
    call("DELETE subject", headers=deleting, subject="cy")
    call(route, faces[2], subject="cy")
    call("DELETE subject", headers=deleting, subject="cy")
    assert "cy" in staff.subjects()


def test_names_may_be_any_text(gateway, shared_server, grpc_client, faces):
    gallery = grpc_client.create_gallery("é/subjects %2F", PROTECTOR.format, threshold=THRESHOLD)
    call = gateway.caller(shared_server.token, gallery.name)
    ids = ["a/b", "..", "a", "a\n", "a+b c&d=%2F?#", "李 🙂", "007"]
    for id, face in zip(ids, faces, strict=False):
        call("POST enrol", face, subject=id)
    assert gallery.subjects() == sorted(ids) == call("GET subjects")["subjects"]
    for id, face in zip(ids, faces, strict=False):
        assert who(call("POST verify", face, subject=id)) == id
        call("DELETE subject", subject=id)
    assert gallery.subjects() == []


@pytest.mark.parametrize("role", [*ROLES, "another gallery's", "unknown"])
def test_every_role_against_every_route(gateway, staff, faces, new_token, role):
    paths = gateway.http.get("/openapi.json").json()["paths"]
    routes = {f"{method.upper()} {path.split('/')[-1]}" for path in paths for method in paths[path]}
    assert routes == ALLOWED.keys()
    if role in ROLES:
        token = new_token(role)
    else:
        token = "vdx_wrong" if role == "unknown" else new_token("admin", galleries="other")
    call = gateway.caller(token)
    for route, body, query in every_route(faces):
        roles = ALLOWED[route]
        call(route, body, None if role in roles else 401 if role == "unknown" else 403, **query)
    assert staff.subjects() == (["bob", "cy"] if role in WRITERS else ["ann", "bob"])


def test_no_route_shows_or_changes_another_groups_subject(gateway, staff, faces, new_token):
    call, before = gateway.caller(new_token("search", groups="night")), staff.subject("ann")
    for route, body, query in every_route(faces):
        if not query:
            assert '"ann"' not in json.dumps(call(route, body, 200, **query))
            call(route, body, 403, group="day")
        else:
            call(route, body, 404 if "search" in ALLOWED[route] else 403, **query)
    assert call("GET subject", subject="bob")["groups"] == ["night"]
    assert staff.subject("ann") == before and staff.subjects() == ["ann", "bob"]


def test_a_token_that_expires_while_it_is_remembered(gateway, staff, faces, new_token):
    end = datetime.now(UTC) + timedelta(seconds=3)
    token = new_token("admin", expires_at=end)
    headers = {"Authorization": f"Bearer {token}"}
    status = gateway.http.get("/v1/galleries/staff/subjects", headers=headers).status_code
    assert status == 200 or datetime.now(UTC) >= end - timedelta(seconds=1)
    eventually(lambda: datetime.now(UTC) > end)
    for route, body, query in every_route(faces):
        gateway.caller(token)(route, body, 401, **query)
    assert status_of(gateway.begin(token, "Content-Type: image/jpeg", "Content-Length: 1000")) == 401
    assert staff.subjects() == ["ann", "bob"]


def test_callers_who_share_the_connection_keep_their_own_tokens(
    gateway, shared_server, staff, faces, new_token
):
    door, admin = gateway.caller(new_token("identify")), gateway.caller(shared_server.token)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda call: call("POST identify", faces[0]), [door, admin] * 20))
    assert [each["match"]["distance"] for each in answers] == [None, 0] * 20


def test_a_revoked_token_stops_at_once_and_its_photograph_is_not_read(
    gateway, grpc_client, staff, faces, new_token
):
    token = new_token("identify")
    gateway.caller(token)("POST identify", faces[0])
    grpc_client.revoke_token("gateway-identify")
    for each in token, "vdx_wrong", "", "é":
        for kind in "image/jpeg", "application/json":
            assert status_of(gateway.begin(each, f"Content-Type: {kind}", "Content-Length: 1000000")) == 401
    gateway.caller(token)("POST identify", faces[0], 401)


def test_a_token_past_its_rate_is_told_to_wait(gateway, staff, faces, new_token):
    headers = {"Authorization": f"Bearer {new_token('identify', probes_per_s=1)}"}

    def identify(_):
        body = {"embedding": faces[0].tolist()}
        return gateway.http.post("/v1/galleries/staff/identify", json=body, headers=headers)

    with ThreadPoolExecutor(16) as pool:
        answers = {
            (each.status_code, each.headers.get("Retry-After")) for each in pool.map(identify, range(16))
        }
    assert answers == {(200, None), (429, "1")}


def test_it_follows_a_renewal_with_both_keys(call, staff, faces):
    renewed = veildex.Protector(NEXT_KEY, dimension=64, model="ours")
    assert who(call("POST identify", faces[0])) == "ann"
    staff.begin_renewal(renewed.format)
    staff.renew("ann", renewed.protect(faces[0]))
    call("POST enrol", faces[2], subject="cy")
    assert [who(call("POST identify", face)) for face in faces[:3]] == ["ann", "bob", "cy"]
    assert staff.pending_renewal() == ["bob"]
    staff.finish_renewal(drop_pending=True)
    assert [who(call("POST identify", face)) for face in faces[:3]] == ["ann", None, "cy"]


def test_an_embedding_of_another_model_is_an_error(call, grpc_client, staff, faces):
    ours = {"embedding": faces[0].tolist(), "model": "ours"}
    assert who(call("POST identify", ours)) == "ann"
    assert "'ours', received 'x'" in call("POST enrol", ours | {"model": "x"}, 409, subject="cy")["message"]
    assert "64 dimensions, received 32" in call("POST identify", faces[0, :32], 409)["message"]

    theirs = veildex.Protector(NEXT_KEY, dimension=64, model="theirs")
    staff.begin_renewal(theirs.format, threshold=THRESHOLD)
    staff.renew("ann", theirs.protect(faces[9]))
    assert "another face model" in call("POST identify", ours, 409)["message"]
    assert "'theirs', received 'ours'" in call("POST enrol", ours, 409, subject="cy")["message"]

    grpc_client.drop_gallery("staff")
    grpc_client.create_gallery("staff", veildex.Protector(KEY, dimension=32).format, threshold=THRESHOLD)
    assert who(call("POST identify", faces[0, :32])) is None


@pytest.mark.parametrize(
    ("format", "complaint"),
    [
        (veildex.Protector(KEY.derive("other"), dimension=64).format, "needs the key"),
        (veildex.Protector(None, dimension=64, scheme="sign").format, "unprotected"),
        (veildex.Protector(KEY, dimension=64, per_subject=True).format, "secret"),
        (external(), "made elsewhere"),
    ],
)
def test_a_gallery_whose_templates_it_cannot_make(call, grpc_client, faces, format, complaint):
    grpc_client.create_gallery("staff", format, threshold=1)
    assert complaint in call("POST enrol", faces[0], 409, subject="cy")["message"]


def test_bad_input_is_named_and_never_repeated(gateway, shared_server, call, staff, faces):
    values = [0.987654321, *faces[2, 1:].tolist()]
    text = json.dumps({"embedding": values})
    for body, complaint in [
        (json.dumps({"embeding": values}), "embeding"),
        (json.dumps({"embedding": [values]}), "embedding.0"),
        (json.dumps({"embedding": list(map(str, values))}), "valid number"),
        (json.dumps({"embedding": [*values[:-1], float("nan")]}), "NaN"),
        (json.dumps({"embedding": values, "photograph": "AAAA"}), "either"),
        (json.dumps({"photograph": "0.987654321"}), "base64"),
        (json.dumps(values), "object"),
        (text[:-1], "Invalid JSON"),
        ("[" * 5000, "Invalid JSON"),
        ("", "Invalid JSON"),
    ]:
        message = call("POST enrol", body.encode(), 422, JSON, subject="cy")["message"]
        assert complaint in message and "87654" not in message
    assert "groups" in call("POST identify", faces[0], 422, groups="night")["message"]
    assert "repeated" in call("DELETE subject", status=422, subject=["ann", "bob"])["message"]
    call("POST identify", faces[0], 422, group="")
    call("POST enrol", faces[2], 422, subject="cy", attribute="no value")
    call("POST enrol", faces[2], 415, {"Content-Type": "text/plain"}, subject="cy")
    call("POST enrol", faces[2], 415, {"Content-Encoding": "gzip"}, subject="cy")
    latin_1 = "/v1/galleries/staff/enrol?subject=J%F6rg"
    assert status_of(gateway.begin(shared_server.token, target=latin_1)) == 400
    assert staff.subjects() == ["ann", "bob"]
    call(
        "POST enrol",
        text.encode("utf-8-sig"),
        201,
        {"Content-Type": "Application/JSON; charset=utf-8"},
        subject="cy",
    )


def test_a_body_past_the_limit_is_refused_unread(gateway, shared_server, call, staff, faces):
    limit, token = 32 << 20, shared_server.token
    assert status_of(gateway.begin(token, "Content-Type: image/png", f"Content-Length: {limit + 1}")) == 413
    endless = gateway.begin(token, "Content-Type: application/json", "Transfer-Encoding: chunked")
    endless.sendall(b"%x\r\n" % (2 * limit) + b" " * (limit + 1))
    assert status_of(endless) == 413
    assert "values" in call("POST identify", np.ones(20_000), 413)["message"]
    padded = json.dumps({"embedding": faces[0].tolist()}).encode() + b" " * 200_000
    assert who(call("POST identify", padded, headers=JSON)) == "ann"


def test_a_web_page_cannot_use_it(gateway, call, staff, faces):
    for header in {"Origin": "https://pages.example"}, {"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}:
        call("POST identify", faces[0], 403, header)
        assert gateway.http.get("/metrics", headers=header).status_code == 403
    assert [gateway.http.get(page).status_code for page in ("/docs", "/redoc")] == [404, 404]
    assert gateway.http.get("/healthz").headers["Cache-Control"] == "no-store"


def test_metrics_count_routes_and_name_nobody(gateway, call, staff):
    before = gateway.metric("veildex_gateway_requests_total", route="get_subject", status="404")
    call("GET subject", status=404, subject="secret-agent")
    gateway.http.get("/secret-agent")
    assert gateway.metric("veildex_gateway_requests_total", route="get_subject", status="404") == before + 1
    text = gateway.http.get("/metrics").text
    assert "secret-agent" not in text and "staff" not in text
