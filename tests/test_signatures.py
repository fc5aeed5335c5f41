"""The client's methods are ordinary ones that `help` and editors can read, and are written once."""

import inspect
import pydoc
import subprocess
import sys

import pytest

import veildex
from support import ROOT


@pytest.mark.parametrize("owner", [veildex.Client, veildex.Gallery, veildex.aio.Client, veildex.aio.Gallery])
def test_every_method_names_its_keywords_and_result(owner):
    methods = [method for name, method in inspect.getmembers(owner, inspect.isfunction) if name[0] != "_"]
    assert len(methods) > 10
    for method in methods:
        signature = inspect.signature(method, eval_str=True)
        assert method.__doc__, method
        assert all(each.kind is not each.VAR_KEYWORD for each in signature.parameters.values()), method
        assert signature.return_annotation is not signature.empty, method


@pytest.mark.parametrize("gallery", [veildex.Gallery, veildex.aio.Gallery])
def test_help_shows_what_identify_takes_and_gives(gallery):
    shown = pydoc.plain(pydoc.render_doc(gallery.identify))
    assert all(
        f"{name}: " in shown for name in ("k", "threshold", "recall", "strategy", "max_bins", "groups")
    )
    assert "-> 'Identification'" in shown


def test_blocking_client_is_generated_from_the_asyncio_one(tmp_path):
    def texts(folder):
        return {path.name: path.read_text() for path in folder.glob("*.py")}

    subprocess.run([sys.executable, ROOT / "scripts" / "generate_blocking.py", tmp_path], check=True)
    assert texts(tmp_path) == texts(ROOT / "client" / "veildex" / "blocking"), "run `make blocking`"
