import hashlib
import json
import shutil
import subprocess

import numpy as np

from support import ROOT, missing, program
from veildex import TemplateFormat, hints
from veildex.protection.scheme import pack

VECTORS = json.loads((ROOT / "examples" / "node" / "vectors.json").read_text())


def test_python_keeps_to_the_published_vectors():
    for each in VECTORS["packing"]:
        assert pack(np.array([each["symbols"]]), each["symbol_bits"]).tobytes().hex() == each["template"]
    for each in VECTORS["formats"]:
        digest = hashlib.sha256(each["canonical"].encode()).hexdigest()
        assert TemplateFormat.from_dict(each["format"]).id == each["format_id"] == digest[:32]
    for each in VECTORS["hints"]:
        assert hints.from_margins(np.array([each["margins"]], float))[0].tolist() == each["bands"]
    for each in VECTORS["band_sizes"]:
        assert np.diff(hints.band_ends(each["symbols"]), prepend=0).tolist() == each["sizes"]


def test_the_node_client_agrees_with_python(remote, run, folder, random):
    node, example = program("node"), folder / "examples" / "node"
    shutil.copytree(ROOT / "protos", folder / "protos")
    shutil.copytree(ROOT / "examples" / "node", example, ignore=shutil.ignore_patterns("node_modules"))
    install = [program("npm"), "install", "--no-audit", "--no-fund", "--fetch-retries=1"]
    if subprocess.run(install, cwd=example).returncode:
        missing("the example's packages from an npm registry")
    subprocess.run([node, example / "vectors.test.js"], check=True)

    np.savez("more.npz", embeddings=random.standard_normal((1500, 64)), subjects=np.arange(1500).astype(str))
    run("protect more.npz faces.npz --key a.key --model modèle --out faces.jsonl")
    run("protect probes.npy --key a.key --model modèle --hints --out probes.jsonl")
    command = [node, example / "main.js", "staff", "400", "faces.jsonl", "probes.jsonl", "0.99"]
    found = [json.loads(line) for line in subprocess.check_output(command).splitlines()]
    expected = run("identify staff probes.npy --key a.key --json").records
    assert [each["match"] for each in found] == ["007", "s01", None]
    assert [each.get("distance") for each in found] == [each["distance"] for each in expected]
    assert run("info staff --json").records[0]["templates"] == 1520
    again = subprocess.run(command, capture_output=True, text=True)
    assert again.returncode == 1 and "AlreadyExistsError" in again.stderr
