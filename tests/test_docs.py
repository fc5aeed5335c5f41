"""The manual's examples run, and its links lead somewhere."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import click
import numpy as np
import pytest
from click.testing import CliRunner

import veildex
from gateway.parts import Gateway
from support import ROOT, Server, face_model_path, photos_path, program
from veildex_tools import cli
from veildex_tools.cli import reference

PAGES = [*ROOT.glob("*.md"), *sorted((ROOT / "docs").glob("*.md"))]
ADDRESS = "127.0.0.1:7443"
# These serve, run for minutes, or need another machine. Their options are checked here, and they have tests.
NOT_RUN = re.compile(r"veildex (serve|demo|bench|evaluate|cluster|gateway)|\.example|--scheduler")
ASKS_FIRST = re.compile(r"veildex (drop|delete|sync|adjudicate|subject (merge|delete-enrolment)) ")
KEY = veildex.Key(bytes(32))
FACES = np.random.default_rng(0).standard_normal((700, 512))
IMAGES = FACES[[699, 699]] + 0.5 * np.random.default_rng(1).standard_normal((2, 512))
SUBJECTS = [f"badge-{number:03}" for number in range(100)]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if line.startswith("veildex ")]


@pytest.fixture(scope="module")
def examples_folder(tmp_path_factory):
    """The files and galleries that the examples speak of."""
    folder, ids = tmp_path_factory.mktemp("examples"), [*SUBJECTS[:97], "007", "008", "007-again"]
    for name, rows in (("faces.csv", range(100)), ("probes.csv", [7])):
        lines = [
            ["subject", "site", *(f"e{at}" for at in range(512))],
            *([ids[row], "a", *FACES[row]] for row in rows),
        ]
        (folder / name).write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    (folder / "leavers.csv").write_text("subject\n008\n")
    (folder / "roster.csv").write_text("subject,site\n" + "".join(f"{id},a\n" for id in ids[1:]))
    (folder / "joiners").mkdir()
    np.savez(folder / "joiners" / "monday.npz", embeddings=FACES[699:], subjects=["009"])
    (folder / "probe.json").write_text(json.dumps(FACES[97].tolist()))
    np.savez(folder / "faces.npz", embeddings=FACES[:100], subjects=ids)
    np.savez(folder / "strangers.npz", embeddings=FACES[100:699])
    for name, rows in (("strangers", FACES[100:699]), ("probes", FACES[:2]), ("probe", FACES[97])):
        np.save(folder / f"{name}.npy", rows)
    for name, key in (("staff", KEY), ("old", KEY), ("new", KEY.derive("new"))):
        key.save(folder / f"{name}.key")
    protector = veildex.Protector(KEY, dimension=512)
    with veildex.open(folder / "data") as db:
        for name in ("staff", "voters", "visitors"):
            gallery = db.create_gallery(
                name, protector.format, threshold=protector.threshold(cosine_similarity=0.55)
            )
            gallery.enrol(ids, protector.protect(FACES[:100]))
    return folder


@pytest.fixture
def here(examples_folder, tmp_path, monkeypatch):
    shutil.copytree(examples_folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for name in ("VEILDEX_DATA", "VEILDEX_SERVER", "VEILDEX_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


def run(line, address=ADDRESS):
    words, _, source = line.replace(ADDRESS, address).partition(" < ")
    arguments = shlex.split(words, comments=True)[1:]
    if NOT_RUN.search(line):
        command = cli.veildex.commands[arguments[0]]
        command = command.commands[arguments[1]] if hasattr(command, "commands") else command
        options = {name for option in command.params for name in option.opts}
        assert {word for word in arguments if word.startswith("--")} <= options
        return ""
    if ASKS_FIRST.match(line):
        arguments.append("--yes")
    result = CliRunner().invoke(
        cli.veildex, arguments, source and Path(source).read_bytes(), catch_exceptions=False
    )
    assert result.exit_code == 0, f"{line}\n{result.output}"
    return result.stdout


def test_readme(tmp_path, monkeypatch):
    """With the tests' face model in place of the default, which would be downloaded."""
    photos, model, readme = photos_path(), face_model_path(), ROOT / "README.md"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    people = sorted(path.name for path in (photos / "enrol").iterdir())[:3]
    for person in people:
        shutil.copytree(photos / "enrol" / person, Path("photos", person))
    shutil.copy(min((photos / "probes" / people[1]).iterdir()), "visitor.jpg")

    new_key, enrol, identify, *serving = commands(readme)
    run(new_key)
    run(f"{enrol} --face-model {model}")
    assert people[1] in run(f"{identify} --face-model {model}").splitlines()[-1].split()[1:]

    for line in serving:
        run(line)
    program("curl")
    curl = re.search(r"^curl .*", blocks(readme, "sh")[-1], re.DOTALL | re.MULTILINE)[0]
    flags = "--key", "staff.key", "--face-model", model
    with Server("data") as server, Gateway(tmp_path, server.address, *flags) as gateway:
        answer = subprocess.check_output(curl.replace("http://127.0.0.1:8443", gateway.url), shell=True)
    assert json.loads(answer)["match"]["subject"] == people[1]


def test_quick_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, parts = {}, blocks(ROOT / "docs" / "quickstart.md", "python")
    exec("".join(parts[:2]), names)
    with Server("data") as server:
        exec("".join(parts[2:]).replace(ADDRESS, server.address), names)
    assert len(names["results"]) == 100


@pytest.mark.parametrize("page", ["strategies", "subjects", "calibration", "renewal", "erasure", "files"])
def test_python_of_a_how_to(here, page):
    protector = veildex.Protector(KEY, dimension=512, model="buffalo_l")
    with veildex.open("own") as db:
        gallery = db.create_gallery(
            "staff", protector.format, threshold=protector.threshold(cosine_similarity=0.55)
        )
        gallery.enrol(SUBJECTS, protector.protect(FACES[:100]))
        given = {"veildex": veildex, "db": db, "gallery": gallery, "key": KEY, "protector": protector}
        given |= {
            "subjects": SUBJECTS,
            "embeddings": FACES[:100],
            "strangers": FACES[100:699],
            "images": IMAGES,
        }
        source = "".join(blocks(ROOT / "docs" / f"{page}.md", "python"))
        assert source
        exec(source, given)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if commands(p) and p.stem != "README"], ids=lambda p: p.stem
)
def test_commands_of_a_page(here, page, monkeypatch):
    with Server("data") as server:
        monkeypatch.setenv("VEILDEX_SERVER", server.address)
        monkeypatch.setenv("VEILDEX_TOKEN", server.token)
        for line in commands(page):
            run(line, server.address)
            monkeypatch.setenv("VEILDEX_TOKEN", Path("data/admin.token").read_text())


def test_examples_in_the_help(here, monkeypatch):
    contexts = reference.commands(click.Context(cli.veildex, info_name="veildex"))
    helps = "\n".join([cli.veildex.help, *(context.command.help for context in contexts)])
    lines = list(dict.fromkeys(re.findall(r"^ +(veildex .*)", helps, re.MULTILINE)))
    assert len(lines) > 40
    with Server("data") as server:
        monkeypatch.setenv("VEILDEX_TOKEN", server.token)
        for line in (each for each in lines if "--server" in each):
            run(line, server.address)
    run("veildex token create front-door --role identify --data data")
    shutil.copytree(here, template := here.with_name(f"{here.name}-template"))
    for line in (each for each in lines if "--server" not in each):
        monkeypatch.chdir(shutil.copytree(template, here / str(lines.index(line))))
        before = {
            "key new": lambda: Path("staff.key").unlink(),
            "create staff": lambda: shutil.rmtree("data"),
            "token create": lambda: run("veildex token revoke front-door --data data"),
            "--pending": begin_renewal,
            "adjudicate": write_verdicts,
        }
        for words, prepare in before.items():
            if words in line:
                prepare()
        run(line)


def write_verdicts():
    Path("pairs.csv").write_text("subject_a,subject_b,verdict\n007,007-again,same\n007,008,different\n")


def begin_renewal():
    with veildex.open("data") as db:
        db.gallery("staff").begin_renewal(veildex.Protector(KEY.derive("new"), dimension=512).format)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
        ]
