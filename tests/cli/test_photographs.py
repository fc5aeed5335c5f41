import hashlib
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support import VEILDEX, face_model_path, photos_path

MODEL = "--key a.key --face-model model --faces largest"
CREATE = f"{MODEL} --create --cosine-similarity 0.45"


@pytest.fixture(autouse=True)
def place(folder):
    """Copies photographs to the given paths. `model` and `lfw` are linked in the working folder."""
    Path("model").symlink_to(face_model_path())
    Path("lfw").symlink_to(photos_path())
    people = sorted(Path("lfw/enrol").iterdir())

    def place(paths):
        """Each path with the number of a person, or of a person and one of their three photographs."""
        for path, which in paths.items():
            person, number = which if isinstance(which, tuple) else (which, 0)
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(sorted(Path("lfw").glob(f"*/{people[person].name}/*"))[number], path)

    return place


def subjects(run):
    return [each["subject"] for each in run("subject list staff --json").records]


def test_from_photographs_to_identifications(run, remote, face_model):
    run(f"enrol staff lfw/enrol {CREATE}")
    assert run("info staff --json").records[0]["model"] == face_model.id
    probes = run(f"identify staff lfw/probes {MODEL} --json").records
    owned = [each["match"] == each["probe"].split("/")[0] for each in probes if each["match"]]
    assert len(probes) == 120 and len(owned) >= 100 and all(owned)
    strangers = run(f"identify staff lfw/strangers {MODEL} --json").records
    assert [each["match"] for each in strangers] == [None] * 40


def test_a_folder_as_people_keep_it(run, place):
    place(
        {
            "in/Zoe\u0308/IMG_1.JPG": 0,
            "in/007/a b.jpeg": 1,
            "in/007/@eaDir/thumb.jpg": 2,
            "in/.trash/x.jpg": 3,
        }
    )
    for clutter in (".DS_Store", "Thumbs.db", "007/._a b.jpeg", "007/IMG_2.MOV", "Icon\r", "README.txt"):
        Path("in", clutter).write_bytes(b"\0\5\26\7")
    run(f"enrol staff in/ {CREATE}")
    assert subjects(run) == ["007", "Zo\u00eb"]
    place({"no extension": 1})
    [found] = run(f"identify staff 'no extension' {MODEL} --json").records
    assert (found["probe"], found["match"]) == ("no extension", "007")


@pytest.mark.parametrize(
    ("paths", "given"),
    [
        ({"in/ann.jpg": 0, "in/old/bob.jpg": 1}, "in"),
        ({"in/2026/ann/1.jpg": 0, "in/2026/bob/1.jpg": 1}, "in"),
        ({"in/ann/1.jpg": 0, "in/bob/1.jpg": 1}, "in/ann in/bob"),
        ({"in/sales/ann.jpg": 0, "in/sales/bob.jpg": 1, "in/legal/cy.jpg": 2}, "in"),
        ({"in/sales/ann.jpg": 0, "in/legal/bob.jpg": 1}, "in"),
        ({"in/ann/1.jpg": (0, 0), "in/ann/2.jpg": (0, 1)}, "in/ann"),
        ({"in/ann.jpg": (0, 0), "in/ann (2).jpg": (0, 1), "in/bob.jpg": 1}, "in"),
    ],
)
def test_who_is_who_is_never_guessed(run, place, paths, given):
    place(paths)
    assert "--subjects-from" in run(f"enrol staff {given} {CREATE}", 2).stderr
    assert not Path("data").exists()
    run(f"enrol staff {given} {CREATE} --subjects-from folder")
    assert set(subjects(run)) == {Path(path).parent.name for path in paths}


@pytest.mark.parametrize("names", [("photo", "photo"), ("Ann", "bob smith"), ("IMG_1", "IMG_2")])
def test_one_photograph_in_each_persons_folder(run, place, names):
    place({f"in/ann/{names[0]}.jpg": 0, f"in/bob/{names[1]}.jpg": 1})
    run(f"enrol staff in {CREATE}")
    assert subjects(run) == ["ann", "bob"]


@pytest.mark.parametrize(
    ("paths", "option"),
    [
        (["sales/ann/1.jpg", "legal/ann/1.jpg", "sales/bob/1.jpg"], "--subjects-from folder"),
        (["sales/ann.jpg", "legal/ann.jpg", "sales/bob.jpg"], "--subjects-from file"),
        (["ann.jpg", "ann.jpeg", "bob.jpg"], ""),
    ],
)
def test_two_people_of_one_name_do_not_become_one_subject(run, place, paths, option):
    place({f"in/{path}": person for person, path in enumerate(paths)})
    said = run(f"enrol staff in {CREATE} {option}", 2).stderr
    assert paths[0] in said and paths[1] in said and not Path("data").exists()
    run(f"enrol staff in {CREATE} {option} --skip-unusable")
    assert subjects(run) == ["bob"]


def test_a_strangers_photograph_in_one_folder_is_not_enrolled(run, place):
    place({f"in/p{person}/{number}.jpg": (person, number) for person in range(3) for number in range(2)})
    place({"in/p0/stray.jpg": 3})
    assert "stray.jpg: it does not look like" in run(f"enrol staff in {CREATE}", 2).stderr
    assert not Path("data").exists()
    assert "Check in/p0/stray.jpg" in run(f"enrol staff in {CREATE} --subjects-from folder").stderr


def test_the_libraries_print_nothing(place):
    place({"in/ann.jpg": 0})
    Image.new("1", (10_000, 10_000)).save("in/huge.png")
    command = [*VEILDEX, "protect", "in", *MODEL.split()]
    said = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    assert [line.split(":")[0] for line in said] == ["in/huge.png", "Error"]


def test_unusable_photographs_are_all_named(run, place):
    place({"in/ann.jpg": 0, "in/bob.jpg": 1})
    if sys.platform == "linux":
        place({"in/Jos\udce9.jpg": 0})  # in Latin-1
    Path("in/cut.jpg").write_bytes(Path("in/ann.jpg").read_bytes()[:3000])
    Image.new("RGB", (200, 200)).save("in/wall.png")
    Image.fromarray(np.hstack([Image.open("in/ann.jpg"), Image.open("in/bob.jpg")])).save("in/two.webp")
    options = "--key a.key --face-model model"
    said = run(f"enrol staff in {options} --create", 2).stderr
    for line in ("cut.jpg: the image is damaged", "wall.png: no face", "two.webp: expected one face"):
        assert line in said
    assert not Path("data").exists()

    run(f"enrol staff in {options} --create --cosine-similarity 0.45 --skip-unusable")
    assert subjects(run) == ["ann", "bob"]
    found = run(f"identify staff in/two.webp in/wall.png {options} --faces all --json", 2).records
    assert {(each["probe"], each["match"]) for each in found} - {("two", None)} == {
        ("two", "ann"),
        ("two", "bob"),
    }
    run(f"verify staff ann in/ann.jpg in/wall.png {options}", 2)


def test_another_model_is_an_error(run, place):
    place({"in/ann.jpg": 0})
    run("create staff --key a.key --face-model model --cosine-similarity 0.45")
    run(f"enrol staff in {MODEL}")
    shutil.copytree("model", "other", copy_function=shutil.copyfile)
    Path("other/model.toml").write_text(Path("model/model.toml").read_text().replace("rgb", "bgr"))
    for command in ("enrol staff", "search staff", "protect --gallery staff", "calibrate staff --fpir 0.1"):
        assert "expected the face model" in run(f"{command} in --key a.key --face-model other", 1).stderr
    assert "give that folder" in run("identify staff in --key a.key", 1).stderr
    run("create bare --key a.key --dimension 512")
    assert "unnamed model" in run(f"enrol bare in {MODEL}", 1).stderr


def test_images_beside_embeddings_are_passed_over(run, place):
    place({"in/ann.jpg": 0})
    shutil.move("faces.npz", "in")
    run("enrol staff in --key a.key --create")
    assert len(subjects(run)) == 20
    Path("in/notes.txt").write_text("Taken on Monday\n")
    assert "--faces one" in run("enrol staff in --key a.key", 2).stderr
    assert "not 2 other files" in run(f"enrol photos in {CREATE}").stderr


def test_the_other_commands(run, place):
    place({f"in/p{person}/{number}.jpg": (person, number) for person in range(4) for number in range(2)})
    place({"door/a.jpg": (1, 1), "door/b.jpg": (1, 2)})
    run(f"protect in {MODEL} --pool --out in.jsonl")
    run("enrol staff in.jsonl --create --threshold 700")
    assert run("info staff --json").records[0]["templates"] == 4
    [found] = run(f"identify staff door {MODEL} --pool --json").records
    assert (found["probe"], found["match"]) == ("door", "p1")
    run(f"verify staff p2 door {MODEL}", 3)
    run("evaluate in --face-model model --faces largest --out results --rounds 1 --scheme sign")
    assert "8 embeddings of 512 dimensions, from 4 subjects" in Path("results/report.html").read_text()


@contextmanager
def stand_in_hub(files):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            data = files.get(self.path.rpartition("/")[2], b"")
            self.send_response(200 if data else 403)
            self.send_header("X-Repo-Commit", "1" * 40)
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
            self.send_header("Content-Length", len(data))
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


# The command, with the test model in the place of the default one.
WITH_TEST_MODEL = """
from pathlib import Path
from veildex.photos import sources
from veildex_tools.cli import main
files = [Path("model", name) for name in ("detector.onnx", "recogniser.onnx")]
pinned = [sources.HubFile("test/" + file.stem, file.name, sources._sha256(file)) for file in files]
sources.NAMED["sface"] = sources.NamedModel(*pinned, 127.0, 128.0)
main()
"""


def test_a_named_model_is_downloaded_checked_and_found_again(remote, place):
    place({"in/ann.jpg": 0})
    served = {}
    with stand_in_hub(served) as address:
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": address, "HF_HOME": "hub", "no_proxy": "127.0.0.1"}

        def output(line):
            command = [sys.executable, "-c", WITH_TEST_MODEL, *line.split()]
            result = subprocess.run(command, env=env, capture_output=True, text=True)
            return result.stdout + result.stderr

        enrol = "enrol staff in --key a.key --create --cosine-similarity 0.45"
        assert "or fetch the model elsewhere and give --face-model" in output(enrol)
        served |= {file.name: file.read_bytes() for file in Path("model").glob("*.onnx")}
        assert "Enrolled 1 row" in output(enrol)
        served.clear()
        assert '"match": "ann"' in output("identify staff in --key a.key --json")
        next(Path("hub").rglob("recogniser.onnx")).write_text("another model")
        assert "to have the SHA-256" in output("identify staff in --key a.key")


def test_renewal_from_photographs(run, place, face_model):
    place({"in/ann.jpg": 0, "in/bob.jpg": 1, "door/ann.jpg": (0, 1)})
    np.savez("old.npz", embeddings=np.eye(2, 512), subjects=["ann", "bob"])
    run("enrol staff old.npz --key a.key --create")
    renew = "renew staff in --new-key b.key --faces largest --cosine-similarity 0.45"
    assert "--face-model" in run(renew, 1).stderr
    run(f"{renew} --face-model model --pool")
    assert run("info staff --json").records[0]["model"] == face_model.id
    run("verify staff ann door --key b.key --face-model model --faces largest")
