"""Seeded mutations of each parser's input; in the long form, atheris too."""

import os
import random
import re
import subprocess
import sys
from contextlib import closing

import pytest

from reliability import fuzz
from reliability.harness import SCALE, SEED, amount, report
from support import ROOT

EXTREMES = [b"\0", b"\xff", b"\x80", b"\x01", b"\x7f", b"\xff" * 4, b"\xff" * 9 + b"\x01", bytes(8)]
VALUES = [
    b"0",
    b"-1",
    b"1",
    b"2",
    b"17",
    b"99",
    b"1e99",
    b"0.5",
    b"NaN",
    b"null",
    b"true",
    b"[]",
    b"{}",
    b'""',
]


def mutated(chance, data):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 1, 2, 8])):
        at = chance.randrange(len(data) + 1)
        tokens = list(re.finditer(rb'(?<=[\[ ])(\d+|null|true|false|"\w*")(?=[,\]}])', bytes(data)))
        match chance.choice(["flip", "flip", "extreme", "extreme", "cut", "repeat", "json", "json", "json"]):
            case "json" if tokens:  # Keeping the length keeps a bundle's table whole.
                start, end = chance.choice(tokens).span()
                data[start:end] = chance.choice(VALUES).ljust(end - start)
            case "extreme":
                data[at : at + len(extreme)] = (extreme := chance.choice(EXTREMES))
            case "cut":
                del data[at : at + chance.choice([1, 4, 8, len(data)])]
            case "repeat":
                data[at:at] = data[at : at + chance.choice([1, 4, 64])]
            case _ if at < len(data):
                data[at] ^= 1 << chance.randrange(8)
    return bytes(data)


@pytest.mark.parametrize("name", fuzz.TARGETS)
def test_mutated_input_is_refused_or_safe_to_use(tmp_path, small, name):
    chance, accepted = random.Random(SEED), 0
    count = amount(*{"backup": (150, 3000), "requests": (3000, 60_000)}.get(name, (300, 6000)))
    with closing(fuzz.Targets(tmp_path)) as targets:
        target, seeds = getattr(targets, name), targets.seeds[name]
        assert sum(map(target, seeds)) >= (1 if name == "requests" else len(seeds))
        for _ in range(count):
            accepted += target(mutated(chance, chance.choice(seeds)))
    report(f"mutations of {name}", inputs=count, accepted=accepted)
    assert accepted < count


if SCALE:

    @pytest.mark.parametrize("name", fuzz.TARGETS)
    def test_atheris_finds_nothing(tmp_path, name):
        command = [sys.executable, "-m", "reliability.fuzz", name, str(amount(2, 60)), tmp_path]
        environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
        run = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
        assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-2000:]
        inputs, edges = re.search(r"#(\d+)\s+DONE\s+cov: (\d+)", run.stderr).groups()
        report(f"atheris on {name}", inputs=inputs, edges=edges)
