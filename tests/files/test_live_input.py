import json
import subprocess
import sys
import threading

import numpy as np
import pytest

import veildex

KEY = veildex.Key(bytes(32))
X = np.random.default_rng(5).standard_normal((3, 16)).round(4)
NAMES = ["ann", "bob", "cy"]
LAYOUTS = {
    "JSON Lines": ("", lambda name, row: json.dumps({"subject": name, "embedding": row}) + "\n"),
    "CSV": ("", lambda name, row: f"{name},{','.join(map(str, row))}\r\n\r\n"),
    "CSV with a header": ("name,embedding\n", lambda name, row: f'{name},"{np.array(row)}"\n'),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_protect_answers_each_line_before_the_next_is_sent(layout):
    header, line = LAYOUTS[layout]
    KEY.save("a.key")
    command = [sys.executable, "-m", "veildex", "protect", "-", "--key", "a.key"]
    expected = veildex.Protector(KEY, dimension=16).protect(X).bits
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        watchdog = threading.Timer(30, process.kill)  # Ends a wait that would otherwise last for ever.
        watchdog.start()
        try:
            process.stdin.write(header)
            for index, name in enumerate(NAMES):
                process.stdin.write(line(name, X[index].tolist()))
                process.stdin.flush()
                if index == 0:
                    assert "format" in process.stdout.readline()
                answer = json.loads(process.stdout.readline())
                assert (answer["subject"], answer["template"]) == (name, expected[index].tobytes().hex())
            process.stdin.close()
            assert json.loads(process.stdout.read()) == {"rows": 3}
        finally:
            watchdog.cancel()
