"""Every layout, saved by the library that users save it with, gives the same rows."""

import io
import json
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from saving import delimited, saved, write
from veildex.errors import InputFileError, LimitError
from veildex.files import Layout, read_batches, read_embeddings, read_subjects

X = np.random.default_rng(1).standard_normal((3, 12)).round(4)
NAMES = ["007", "Åsa", "de la Cruz, M."]
HEADER = [f"e{i}" for i in range(1, 13)]
PAIRS = list(zip(NAMES, X.tolist(), strict=True))
ROWS = [[name, *row] for name, row in PAIRS]
RECORDS = [{"subject": name, "embedding": row, "bbox": [1, 2, 3, 4], "score": 0.9} for name, row in PAIRS]
WIDE = pd.DataFrame(X, columns=HEADER).assign(Name=NAMES)


def mat73(matrix):
    """Laid out as by MATLAB's `save -v7.3`: transposed, with a cell array of names."""
    with h5py.File(stream := io.BytesIO(), "w", userblock_size=512) as root:
        root["features"] = matrix.T
        cells = root.create_dataset("labels", (1, 3), h5py.ref_dtype)
        for at, name in enumerate(NAMES):
            root[f"#refs#/{at}"] = np.frombuffer(name.encode("utf-16-le"), "<u2")[:, None]
            root[f"#refs#/{at}"].attrs["MATLAB_class"] = np.bytes_("char")
            cells[0, at] = root[f"#refs#/{at}"].ref
    return b"MATLAB 7.3" + stream.getvalue()[10:]


CLEAN = delimited([["subject", *HEADER], *ROWS])
LABELLED = {
    "header": CLEAN,
    "no header": delimited(ROWS),
    "label last, no header": delimited([[*row, name] for name, row in PAIRS]),
    "Excel's separator line": "sep=,\n" + delimited(ROWS),
    "tabs": delimited(ROWS, "\t"),
    "spaces": delimited(ROWS, " "),
    "upper case": delimited([["SUBJECT", *map(str.upper, HEADER)], *ROWS], "|"),
    "unfamiliar label": delimited([["Mitarbeiter", *HEADER], *ROWS]),
    "title and empty rows": "Faces, 2024\n\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "decimal commas": "Export;;\n" + WIDE.to_csv(sep=";", decimal=",", index=False),
    "quoted decimal commas": WIDE.to_csv(decimal=",", index=False),
    "pandas index": pd.DataFrame(X).assign(label=NAMES).to_csv(),
    "numbered headings with a point": pd.DataFrame(X, columns=np.arange(12.0)).assign(label=NAMES).to_csv(),
    "names as the index": pd.DataFrame(X, index=NAMES).to_csv(),
    "extra columns": WIDE.assign(age=[30, 41, 52], score=0.5, camera="door").to_csv(),
    "columns sorted as text": WIDE.sort_index(axis=1).to_csv(index=False),
    "list in a cell": pd.DataFrame(RECORDS).to_csv(),
    "array in a cell": pd.DataFrame({"identity": NAMES, "embedding": list(X)}).to_csv(index=False),
    "scalars in a cell": delimited([[name, list(row)] for name, row in zip(NAMES, X, strict=True)]),
    "repr in a cell": delimited([[name, repr(np.array(row))] for name, row in PAIRS]),
    "bare list in a cell": delimited([[name, " ".join(map(str, row))] for name, row in PAIRS]),
    "JSON by name": json.dumps(dict(PAIRS), indent=2),
    "JSON several by name": json.dumps({name: [row] for name, row in PAIRS}),
    "JSON faces by name": json.dumps({name: [{"embedding": row, "facial_area": {}}] for name, row in PAIRS}),
    "JSON records": json.dumps(RECORDS),
    "JSON wrapped": json.dumps({"model": "m", "results": RECORDS}),
    "JSON columns": json.dumps({"encodings": X.tolist(), "names": NAMES}),
    "JSON pairs": json.dumps(PAIRS),
    "JSON from pandas": pd.DataFrame(RECORDS).to_json(),
    "JSON wide": WIDE.to_json(orient="records"),
    "JSON Lines": "\n\n".join(map(json.dumps, RECORDS)),
    "npz": saved(np.savez_compressed, embeddings=X, subjects=NAMES, boxes=np.ones((3, 4))),
    "npz unnamed": saved(np.savez, X, NAMES),
    "npz X and y": saved(np.savez, X=np.asfortranarray(X), y=NAMES),
    "npz by name": saved(np.savez, **dict(PAIRS)),
    "npy records": saved(np.save, np.array(PAIRS, [("name", "U20"), ("vector", float, 12)])),
    "Parquet lists": pd.DataFrame(RECORDS).to_parquet(row_group_size=2),
    "Parquet wide": WIDE.astype({"Name": "category"}).set_axis([5, 9, 2]).to_parquet(),
    "MATLAB chars": saved(savemat, {"features": X, "labels": NAMES}),
    "MATLAB struct": saved(savemat, {"faces": {"X": X.T, "names": np.array(NAMES, object)}}),
    "MATLAB 7.3": mat73(X),
    "MATLAB 7.3 by column": mat73(X.T),
}
UNLABELLED = {
    "npy": saved(np.save, X),
    "npy in Fortran order": saved(np.save, np.asfortranarray(X)),
    "npy stacked, big-endian": saved(np.save, X[:, None].astype(">f8")),
    "CSV": "\n" + delimited(X.tolist()),
    "savetxt": saved(np.savetxt, X, header=" ".join(HEADER)),
    "pandas": pd.DataFrame(X).to_csv(),
    "JSON": json.dumps(X.tolist()),
    "JSON Lines": "\n".join(map(json.dumps, X.tolist())),
    "JSON under one key": json.dumps({"output": X.tolist()}),
}


@pytest.mark.parametrize("layout", LABELLED)
def test_labelled(layout):
    found = read_embeddings(write(LABELLED[layout]), labels_required=True)
    assert (found.subjects, found.embeddings.tolist()) == (NAMES, X.tolist())


@pytest.mark.parametrize("layout", UNLABELLED)
def test_unlabelled(layout):
    probes = read_embeddings(write(UNLABELLED[layout]))
    assert (probes.subjects, probes.embeddings.tolist()) == (None, X.tolist())
    assert read_embeddings("input", labels=write("\n".join(NAMES), "labels.txt")).subjects == NAMES
    with pytest.raises(InputFileError, match="--labels"):
        read_embeddings("input", labels_required=True)


def test_folder_of_one_embedding_each():
    contents = [saved(np.savetxt, X[0]), str(X[1]), saved(np.save, X[2])]
    for name, content in zip(NAMES, contents, strict=True):
        write(content, f"faces/{name}.txt")
    write(b"\xff\xd8", "faces/007.jpg")
    found = read_embeddings("faces", labels_required=True)
    assert dict(zip(found.subjects, found.embeddings.tolist(), strict=True)) == dict(PAIRS)


def test_files_in_a_folder_each_are_not_named_by_guess():
    write(json.dumps({"embedding": X[0].tolist(), "model": "m"}), "faces/a/1.json")
    write(json.dumps(X[1].tolist()), "faces/b/1.json")
    with pytest.raises(InputFileError, match="--subjects-from"):
        read_embeddings("faces", labels_required=True)
    assert read_embeddings("faces", subjects_from="folder").subjects == ["a", "b"]


@pytest.mark.parametrize(
    "content", [CLEAN.encode("utf-16"), LABELLED["npz"], LABELLED["npy records"]], ids=len
)
def test_pipe_on_the_base_install(content):
    script = """if True:
        import json, sys
        sys.modules.update(dict.fromkeys(["pyarrow", "scipy", "h5py", "pandas", "numba"]))
        from veildex.files import read_embeddings
        found = read_embeddings("-")
        print(json.dumps([found.subjects, found.embeddings.tolist()]))"""
    done = subprocess.run([sys.executable, "-c", script], input=content, capture_output=True, check=True)
    assert json.loads(done.stdout) == [NAMES, X.tolist()]


def test_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(InputFileError, match=r"veildex\[files\]"):
        read_embeddings(write(LABELLED["Parquet lists"]))


NUMBERED = [[7 + at, *row] for at, row in enumerate(X.tolist())]


@pytest.mark.parametrize(
    ("content", "option", "subjects"),
    [
        (delimited(NUMBERED), {"subject_column": "1"}, ["7", "8", "9"]),
        (saved(np.savetxt, np.roll(NUMBERED, -1, 1), "%g"), {"subject_column": "last"}, ["7", "8", "9"]),
        (WIDE.assign(id=[1, 2, 3]).to_csv(), {"subject_column": "NAME"}, NAMES),
        (delimited([["id", *"abcdefghijkl"], *ROWS]), {"embedding_columns": "a:l"}, NAMES),
        (
            json.dumps([{"id": n, "a": [1, 2], "b": row} for n, row in PAIRS]),
            {"embedding_columns": "b"},
            NAMES,
        ),
        (saved(np.savez, a=X, b=X[:0]), {"subjects_from": "keys"}, ["a", "a", "a"]),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}, NAMES),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_ambiguity_names_the_option_that_settles_it(content, option, subjects):
    with pytest.raises(InputFileError, match="--" + next(iter(option)).replace("_", "-")):
        read_embeddings(write(content), labels_required=True)
    found = read_embeddings("input", labels_required=True, **option)
    assert (found.subjects, found.embeddings.tolist()) == (subjects, X.tolist())


def spoilt(row, column, cell, header=True):
    rows = [list(each) for each in ROWS]
    rows[row][column] = cell
    return delimited([["subject", *HEADER]] * header + rows)


BAD = [
    (spoilt(1, 3, "oops"), "input, row 3, column 'e3': expected a number, received 'oops'"),
    (spoilt(0, 12, ""), "row 2, column 'e12': expected a number, received nothing"),
    (spoilt(0, 1, "x", header=False), "row 1, column 2: expected a number"),
    (spoilt(2, 5, "inf"), "row 4, column 'e5': expected a finite number"),
    (spoilt(1, 0, ""), "row 3, column 'subject': expected a subject"),
    (CLEAN.replace('"', ""), "row 4: expected 13 columns, received 14"),
    (LABELLED["pandas index"].replace(",0,", ",,", 1), "missing or repeated at '1'"),
    (LABELLED["pandas index"].replace(",0,", ",n/a,", 1), "repeated at '1'"),
    (CLEAN.replace("e5", "x"), "missing or repeated at 'e6'"),
    ("a" + "," * 12 + "\n" + delimited(ROWS), "row 1, column 2: expected a number"),
    (delimited([["a", "None"], *PAIRS]), "row 1, column 2: expected a number"),
    (delimited([["a", np.arange(2000.0)]]), "cut short with '...'"),
    (json.dumps({"a": [1, 2, 3], "b": [1, 2]}), "row 2, column 'embedding': expected 3 values"),
    (json.dumps({"a": [1, 2, 3], "b": []}), "row 2, column 'embedding': expected a list"),
    (json.dumps({"a": [1, 2, 3], "b": None}), "row 2, column 'embedding': expected a list"),
    ('{"a": [1, 2], "a": [3, 4]}', "'a' appears twice"),
    (LABELLED["JSON Lines"][:-9], "row 5, column .*not valid JSON"),
    (saved(np.savez, embeddings=X, subjects=NAMES[:2]), "3 rows, but 'subjects' has 2"),
    (saved(np.savez, embeddings=X, ids=[1.0, 2.0**60, 3.0]), "row 2, column 'ids': .*exact whole number"),
    (saved(savemat, {"features": np.eye(4)}), "--embeddings-in"),
    (UNLABELLED["npy"][:-1], "cut short"),
    (UNLABELLED["npy"] * 2, "goes on after its first array"),
    (LABELLED["Parquet lists"][:-20], "damaged"),
    (LABELLED["npz"][:-20], "damaged"),
    (pickle.dumps(PAIRS), "never loaded"),
    (saved(np.save, dict(PAIRS)), "never loaded"),
    ("", "at least one row"),
    (CLEAN + delimited([["Total", *X.sum(0)]]), "row 5: 'Total' looks like"),
    (CLEAN.splitlines()[0], "it has no rows"),
    (f"a,{X[0].tolist()}", "row 1: a list runs over several columns"),
]


@pytest.mark.parametrize(("content", "message"), BAD, ids=[message for _, message in BAD])
def test_bad_input_is_named(content, message):
    with pytest.raises(InputFileError, match=message):
        read_embeddings(write(content), labels_required=True)


@pytest.mark.parametrize("shape", [(2, 16_385), (10**10, 512)])
def test_header_past_the_limits_is_refused_unread(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    with pytest.raises(LimitError, match="input"):
        read_embeddings(write(saved(np.lib.format.write_array_header_1_0, header)))


@pytest.mark.parametrize("count", [2, 4])
def test_labels_must_be_as_many_as_the_rows(count):
    with pytest.raises(InputFileError, match=f"{count} labels for 3 rows"):
        read_embeddings(write(UNLABELLED["npy"]), labels=write("a\n" * count, "labels.txt"))


def test_files_must_agree_in_width():
    with pytest.raises(InputFileError, match="b, row 1: expected 12 values as in a, row 1, received 11"):
        read_embeddings([write(saved(np.save, X), "a"), write(saved(np.save, X[:, 1:]), "b")])


@pytest.mark.parametrize("save", ["to_csv", "to_parquet", "to_json"])
def test_groups_and_attributes(save):
    frame = WIDE.assign(site=["n;s", None, "n"], teams=[["a", "b"], [], ["n"]], desk=["01", "2", None])
    content = frame.to_json(orient="records") if save == "to_json" else getattr(frame, save)()
    found = read_embeddings(
        write(content), group_columns=["site", "teams"], group_separator=";", attribute_columns="desk"
    )
    assert found.groups == [["n", "s", "a", "b"], [], ["n"]]
    assert found.attributes == [{"desk": "01"}, {"desk": "2"}, {}]


@pytest.mark.parametrize("mark", ";,|")
def test_a_cell_that_may_be_several_groups_needs_a_separator(mark):
    file = write(WIDE.assign(site=["n", f"n{mark}s", "s"]).to_csv())
    with pytest.raises(InputFileError, match=r"row 3.*--group-separator"):
        read_embeddings(file, group_columns="site")
    assert read_embeddings(file, group_columns="site", group_separator=mark).groups[1] == ["n", "s"]
    assert read_embeddings(file, group_columns="site", group_separator="").groups[1] == [f"n{mark}s"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\r\n".join(NAMES).encode("utf-16")),
        ("a.txt", "Subject\n" + "\n\n".join(NAMES)),
        ("a.csv", delimited([[name] for name in NAMES])),
        ("a.csv", "Leavers\n" + pd.DataFrame({"name": NAMES, "day": 3}).to_csv(sep=";")),
        ("a.json", json.dumps(NAMES)),
        ("a.npy", saved(np.save, NAMES)),
        ("a.parquet", WIDE.to_parquet()),
    ],
    ids=lambda value: value if len(value) < 10 else "",
)
def test_read_subjects(name, content):
    assert read_subjects(write(content, name)) == NAMES


@pytest.mark.parametrize("form", ["npy", "fortran", "npz", "parquet", "csv", "jsonl"])
def test_rows_and_labels_stay_together_across_batches(form):
    values = np.arange(9000 * 4).reshape(-1, 4) + 0.5
    frame = pd.DataFrame({"embedding": values.tolist()})
    content = {
        "npy": lambda: saved(np.save, values),
        "fortran": lambda: saved(np.save, np.asfortranarray(values)),
        "npz": lambda: saved(np.savez, embeddings=values),
        "parquet": frame.to_parquet,
        "csv": lambda: delimited(values.tolist()),
        "jsonl": lambda: frame.to_json(orient="records", lines=True),
    }[form]()
    names = [f"{row:05}" for row in range(9000)]
    batches = list(read_batches(write(content), Layout(labels=write("\n".join(names), "labels.txt"))))
    assert len(batches) > 1
    assert np.array_equal(np.concatenate([batch.values for batch in batches]), values)
    assert [name for batch in batches for name in batch.subjects] == names
    assert batches[-1].where(len(batches[-1]) - 1) == "input, row 9000"


@pytest.mark.parametrize("order", "CF")
def test_large_array_is_never_held_whole(order):
    np.save("large.npy", np.ones((40_000, 512), np.float32, order))
    tracemalloc.start()
    rows = sum(map(len, read_batches("large.npy")))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert rows == 40_000
    assert peak < Path("large.npy").stat().st_size / 3


def test_number_in_a_name_is_not_taken_for_a_value():
    found = read_embeddings(write(delimited([[f"Agent {at}", *row] for at, row in enumerate(X)])))
    assert (found.subjects, found.embeddings.tolist()) == (["Agent 0", "Agent 1", "Agent 2"], X.tolist())


def test_wide_parquet_is_whole_across_windows_and_row_groups(monkeypatch):
    monkeypatch.setattr("veildex.files.parquet._WINDOW_BYTES", 1)
    values = np.arange(30_000 * 40).reshape(-1, 40) + 0.5
    frame = pd.DataFrame(values).add_prefix("e").assign(id=range(30_000))
    found = read_embeddings(write(frame.to_parquet(row_group_size=20_000)))
    assert np.array_equal(found.embeddings, values)
    assert found.subjects == list(map(str, range(30_000)))
