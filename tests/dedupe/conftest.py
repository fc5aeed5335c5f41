import csv
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

import veildex
from support import external, near, random_templates
from veildex_tools.cli import veildex as program


@pytest.fixture
def dedupe(shared_server, tmp_path):
    """Runs the command against the shared server, writing into a folder of its own."""
    (tmp_path / "out").mkdir()

    def run(*arguments):
        arguments = ["dedupe", *arguments, "--out", run.out, "--server", shared_server.address]
        result = CliRunner().invoke(
            program, list(map(str, arguments)), env={"VEILDEX_TOKEN": shared_server.token}
        )
        if result.exit_code == 0:
            with run.out.open(newline="", encoding="utf-8") as file:
                header, *rows = csv.reader(file)
            assert header == ["subject_a", "subject_b", "distance", "group"]
            result.pairs = [(a, b, int(apart), int(group) if group else None) for a, b, apart, group in rows]
        return result

    run.out = tmp_path / "out" / "pairs.csv"
    run.files = lambda: sorted(path.name for path in run.out.parent.iterdir())
    return run


@pytest.fixture(scope="session")
def faces(lfw):
    """LFW, in which every tenth image is enrolled under another id, among distractors."""
    embeddings, people = lfw
    random = np.random.default_rng(3)
    subjects = [f"{person}-again" if row % 10 == 0 else str(person) for row, person in enumerate(people)]
    strangers = random.normal(embeddings.mean(axis=0), embeddings.std(axis=0), (4000, embeddings.shape[1]))
    subjects += [f"stranger{row}" for row in range(len(strangers))]
    protector = veildex.Protector(veildex.Key.generate(), dimension=embeddings.shape[1], bits=512)
    templates = protector.protect(np.concatenate((embeddings, strangers)))

    threshold, signs, nearest = 140, np.unpackbits(templates.bits, axis=1).astype(np.float32) * 2 - 1, {}
    for first in range(0, len(signs), 1024):
        agreement = signs[first : first + 1024] @ signs[first:].T
        for a, b in zip(*np.nonzero(agreement >= 512 - 2 * threshold), strict=True):
            pair = tuple(sorted((subjects[first + a], subjects[first + b])))
            if pair[0] != pair[1]:
                nearest[pair] = min(int(512 - agreement[a, b]) // 2, nearest.get(pair, threshold))
    assert len(nearest) > 300
    pairs = sorted(((*pair, apart) for pair, apart in nearest.items()), key=lambda pair: (pair[2], pair))
    return SimpleNamespace(subjects=subjects, templates=templates, threshold=threshold, pairs=pairs)


@pytest.fixture
def face_gallery(grpc_client, faces):
    gallery = grpc_client.create_gallery("faces", faces.templates.format, threshold=faces.threshold)
    gallery.enrol(faces.subjects, faces.templates)
    return gallery


@pytest.fixture
def large_gallery(grpc_client, random):
    """Enough for rounds to pay. For i below 3,000, a{i} and b{i} are right at the threshold."""
    people = random_templates(random, 37_000, external(512))
    templates = veildex.Templates.concatenate([people, near(random, people[:3000], 110)])
    gallery = grpc_client.create_gallery("large", templates.format, threshold=110)
    gallery.enrol([*(f"a{row}" for row in range(37_000)), *(f"b{row}" for row in range(3000))], templates)
    return gallery
