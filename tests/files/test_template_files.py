import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from veildex.errors import InputFileError, TemplateSizeError
from veildex.files import Batch, Layout, read_batches, read_embeddings
from veildex.files.template_lines import write_templates
from veildex.templates import TemplateFormat

BITS = np.random.default_rng(2).integers(0, 2, (3, 44))
STRINGS = ["".join(map(str, row)) for row in BITS]
MSB = [[int(text[at : at + 8].ljust(8, "0"), 2) for at in range(0, 44, 8)] for text in STRINGS]
LSB = [[int(text[at : at + 8][::-1], 2) for at in range(0, 44, 8)] for text in STRINGS]
NAMES = ["007", 'Å "b"\n', "c"]
FORMAT = TemplateFormat.external("iris", bits=44)


def column(cells):
    return pd.DataFrame({"id": ["12345678", "b", "c"], "code": cells})


@pytest.mark.parametrize(
    ("save", "options"),
    [
        (lambda f: np.save(f, np.array(MSB, np.uint8)), {"templates": "packed"}),
        (lambda f: np.save(f, np.array(MSB, np.uint8).view(np.int8)), {"templates": "packed"}),
        (lambda f: np.save(f, np.array(LSB, np.uint8)), {"templates": "packed", "bit_order": "lsb"}),
        (lambda f: column(list(map(bytes, MSB))).to_parquet(f), {"templates": "packed"}),
        (lambda f: f.write(b"".join(map(bytes, LSB))), {"templates": "raw", "bit_order": "lsb"}),
        (lambda f: column([bytes(row).hex() for row in MSB]).to_csv(f), {"templates": "hex"}),
        (lambda f: f.writelines(b"0x%s\n" % bytes(row).hex().encode() for row in MSB), {"templates": "hex"}),
        (lambda f: np.savetxt(f, BITS, "%d", ","), {"templates": "bits"}),
        (lambda f: np.save(f, BITS.astype(bool)), {"templates": "bits"}),
        (lambda f: pd.DataFrame(BITS).assign(name=["a", "b", "c"]).to_csv(f), {"templates": "bits"}),
        (lambda f: f.write("\n".join(STRINGS).encode()), {"templates": "bits"}),
    ],
)
def test_templates_made_elsewhere(save, options):
    with open("input", "wb") as stream:
        save(stream)
    (batch,) = read_batches("input", Layout(template_bits=44, **options))
    assert (batch.values.tolist(), batch.values.dtype, batch.bits) == (MSB, np.uint8, 44)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("00ff00ff\n00ff00fg\n", {"templates": "hex"}, "row 2: expected hexadecimal"),
        ("a0ff00fg\n00ff00ff\n", {"templates": "hex"}, "row 1: expected hexadecimal"),
        ("00ff00ff0f\n", {"templates": "hex", "template_bits": 36}, "past bit 36; check --bit-order"),
        ("00ff00ff\n", {"templates": "hex", "template_bits": 64}, "expected 64 bits"),
        ("[1, 2, 3, 256]", {"templates": "packed"}, "value 4: expected a byte"),
        (json.dumps([0] * 31 + [2]), {"templates": "bits"}, "value 32: expected 0 or 1"),
        ("abcdef", {"templates": "raw", "template_bits": 32}, "row 2: expected 4 bytes, received 2"),
    ],
)
def test_bad_templates(text, options, message):
    Path("input").write_text(text)
    with pytest.raises(InputFileError, match=message):
        read_embeddings("input", **options)


def written(**fields):
    batch = Batch(np.array(MSB, np.uint8), **fields)
    stream = io.StringIO()
    assert write_templates(stream, FORMAT, [batch]) == 3
    Path("input").write_text(stream.getvalue())
    return stream.getvalue().splitlines(keepends=True)


def test_our_own_file_keeps_everything():
    fields = {
        "subjects": NAMES,
        "groups": [["a"], [], ["a", "b"]],
        "attributes": [{}, {"desk": "01"}, {}],
        "suspended": [False, False, True],
    }
    lines = list(map(json.loads, written(hints=BITS.astype(np.uint8), **fields)))
    assert (lines[0], lines[-1]) == ({"format": FORMAT.to_dict()}, {"rows": 3})
    assert lines[1] == {
        "subject": "007",
        "format_id": FORMAT.id,
        "template": bytes(MSB[0]).hex(),
        "hints": bytes(BITS[0].tolist()).hex(),
        "groups": ["a"],
    }
    (batch,) = read_batches("input")
    assert {name: getattr(batch, name) for name in fields} == fields
    assert (batch.format, batch.values.tolist(), batch.hints.tolist()) == (FORMAT, MSB, BITS.tolist())
    assert batch.where(2) == "input, row 4"


def test_our_own_probes_have_no_subjects_and_are_not_embeddings():
    written()
    assert [(batch.subjects, batch.hints) for batch in read_batches("input")] == [(None, None)]
    with pytest.raises(InputFileError, match="received protected templates"):
        read_embeddings("input")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda lines: lines[:-1], "cut short"),
        (lambda lines: lines[:1] + lines[2:], "expected 3 templates, received 2"),
        (lambda lines: lines * 2, "row 6: expected the end"),
        (lambda lines: [lines[0].replace("iris", "face"), *lines[1:]], "row 2: .*format_id"),
        (lambda lines: [line.replace('"template": "', '"template": "00') for line in lines], "6 bytes"),
        (lambda lines: ['{"format": {}}\n', *lines[1:]], "not a template format"),
    ],
)
def test_our_own_file_is_refused_when_damaged(spoil, message):
    Path("input").write_text("".join(spoil(written(subjects=NAMES))))
    with pytest.raises(InputFileError, match=message):
        list(read_batches("input"))


def test_writer_refuses_another_width():
    with pytest.raises(TemplateSizeError):
        write_templates(io.StringIO(), FORMAT, [Batch(np.zeros((1, 8), np.uint8))])
