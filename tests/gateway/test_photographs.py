"""Photographs through the gateway, from Python and from a generated client."""

import base64
import io
import os
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

import veildex
from gateway.parts import KEY, status_of
from operations.tools import eventually
from support import ROOT, missing, photos_path, program


def encoded(image, format="PNG"):
    image.save(data := io.BytesIO(), format)
    return data.getvalue()


@pytest.fixture(scope="module")
def portraits(face_model):
    """Of two people, each alone in the picture."""
    paths = sorted((photos_path() / "enrol").rglob("*.jpg"))
    alone = (path for path in paths if len(face_model.faces(path)) == 1)
    return next(alone), next(alone)


@pytest.fixture
def protector(face_model):
    return veildex.Protector(KEY, dimension=face_model.dimension, model=face_model.id)


@pytest.fixture
def gallery(grpc_client, protector):
    return grpc_client.create_gallery(
        "staff", protector.format, threshold=protector.threshold(cosine_similarity=0.45)
    )


def test_a_photograph_gives_the_template_that_python_makes(call, gallery, protector, face_model, portraits):
    ann, bob = (path.read_bytes() for path in portraits)
    call("POST enrol", ann, 201, subject="ann")
    assert gallery.identify(protector.protect(face_model.embed(ann))).match.distance == 0
    assert call("POST identify", bob)["match"] is None
    assert call("POST verify", {"photograph": base64.b64encode(ann).decode()}, subject="ann")["distance"] == 0
    call("POST enrol-if-new", ann, 409, subject="ann again")
    call("POST enrol-if-new", bob, 201, subject="bob")

    both = Image.new("RGB", (625, 375))
    both.paste(Image.open(portraits[0]), (0, 0))
    both.paste(Image.open(portraits[1]).resize((375, 375)), (250, 0))
    assert call("POST identify", encoded(both), 422)["cause"] == "several_faces"
    assert call("POST search", encoded(both), faces="largest")["candidates"][0]["subject"] == "bob"
    found = call("POST identify", encoded(both), faces="all")
    assert found["match"]["subject"] == "bob"
    assert [(each["match"]["subject"], each["box"][0] > 250) for each in found["faces"]] == [
        ("bob", True),
        ("ann", False),
    ]
    call("POST enrol", encoded(both), 422, subject="both", faces="all")


def test_an_unusable_photograph_says_why(call, gallery, portraits):
    for data, status, cause in [
        (encoded(Image.new("RGB", (200, 200))), 422, "no_face"),
        (b"not an image", 422, "unreadable"),
        (b"", 422, "unreadable"),
        (portraits[0].read_bytes()[:2000], 422, "unreadable"),
        (encoded(Image.new("1", (10_000, 10_000))), 413, "too_large"),
    ]:
        assert call("POST enrol", data, status, subject="ann")["cause"] == cause
    assert gallery.subjects() == []


def test_a_crowd_past_the_limit_is_refused(call, gallery, portraits):
    face = Image.open(portraits[0]).crop((65, 50, 185, 200)).resize((48, 58))
    crowd = Image.fromarray(np.tile(face, (11, 11, 1)))
    assert "at most 100 faces" in call("POST identify", encoded(crowd), 413, faces="all")["message"]


@pytest.mark.parametrize("model", ["", "another@sha256:0"])
def test_a_photograph_for_another_models_gallery_is_an_error(call, grpc_client, face_model, portraits, model):
    grpc_client.create_gallery(
        "staff", veildex.Protector(KEY, dimension=face_model.dimension, model=model).format
    )
    problem = call("POST enrol", portraits[0].read_bytes(), 409, subject="ann")
    assert problem["error"] == "FormatMismatchError" and face_model.id in problem["message"]


def test_one_tokens_uploads_cannot_shut_out_the_rest(
    gateway, call, gallery, face_model, portraits, new_token
):
    head = new_token("identify"), "Content-Type: image/jpeg", "Content-Length: 1000"
    with gateway.begin(*head), gateway.begin(*head):
        eventually(lambda: gateway.metric("veildex_gateway_photographs") == 2)
        assert status_of(gateway.begin(*head)) == 503
        gateway.caller(head[0])("POST identify", face_model.embed(portraits[0]))
        call("POST identify", portraits[0].read_bytes())
    eventually(lambda: gateway.metric("veildex_gateway_photographs") == 0)


def test_a_generated_client_enrols_and_identifies(gateway, shared_server, gallery, portraits, tmp_path):
    program("node")
    leftovers = shutil.ignore_patterns("node_modules", "api.ts")
    folder = shutil.copytree(ROOT / "examples/gateway", tmp_path / "example", ignore=leftovers)
    install = [program("npm"), "install", "--no-audit", "--no-fund", "--fetch-retries=1"]
    if subprocess.run(install, cwd=folder).returncode:
        missing("the example's packages from an npm registry")

    def run(tool, *arguments):
        environment = os.environ | {"VEILDEX_TOKEN": shared_server.token}
        command = [folder / "node_modules/.bin" / tool, *arguments]
        return subprocess.check_output(command, cwd=folder, env=environment, text=True)

    (folder / "openapi.json").write_bytes(gateway.http.get("/openapi.json").content)
    run("oazapfts", "--optimistic", "openapi.json", "api.ts")
    (mirrored := tmp_path / "probe.png").write_bytes(encoded(Image.open(portraits[0]).transpose(0)))
    assert run("tsx", "main.ts", gateway.url, "staff", "é/007", portraits[0], mirrored) == "é/007\n"
    assert run("tsx", "main.ts", gateway.url, "staff", "é/007", mirrored, portraits[1]) == "a stranger\n"
    assert len(gallery.subject("é/007").enrolments) == 2
