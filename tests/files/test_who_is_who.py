"""Layouts in which it is easy to take one person for another: each reads rightly, or says what to do."""

import base64
import gzip
import json
import sqlite3
import struct
import subprocess
import sys

import h5py
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.io import savemat

import veildex
from saving import delimited, saved, write
from veildex.errors import InputFileError
from veildex.files import read_embeddings, read_subjects

X = np.random.default_rng(3).standard_normal((4, 8)).round(4)
V = X.tolist()
FOUR, TWO = ["ann", "bob", "cy", "di"], ["ann", "ann", "bob", "bob"]
PAIRS = list(zip(FOUR, V, strict=True))
HALVES = [("ann", V[:2]), ("bob", V[2:])]
ROWS = [[name, *vector] for name, vector in PAIRS]
HEADER = ["name", *(f"e{number}" for number in range(8))]
FRAME = pd.DataFrame(X, index=FOUR)


def hdf5(arrays):
    def save(stream):
        with h5py.File(stream, "w") as root:
            root.update(arrays)

    return saved(save)


def workbook(**sheets):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return saved(book.save)


def parquet(**columns):
    return saved(lambda stream: pq.write_table(pa.table(columns), stream))


def lines(pattern, separator):
    return "".join(pattern.format(name, separator.join(map(str, vector))) for name, vector in PAIRS)


def read(content, **options):
    found = read_embeddings(
        write(content if isinstance(content, str | bytes) else json.dumps(content)), **options
    )
    return found.subjects, found.embeddings.tolist()


READ = {
    "several descriptors": ([{"label": name, "descriptors": both} for name, both in HALVES], TWO),
    "a matcher": (
        {
            "distanceThreshold": 0.6,
            "labeledDescriptors": [{"label": n, "descriptors": [v]} for n, v in PAIRS],
        },
        FOUR,
    ),
    "typed arrays": ([{"label": name, "descriptor": dict(enumerate(v))} for name, v in PAIRS], FOUR),
    "one record of several": ({"name": "ann", "embeddings": V}, ["ann"] * 4),
    "photos in people": (
        {
            "v2": {
                "people": [
                    {"name": n, "photos": [{"file": "a.jpg", "vector": v} for v in both]}
                    for n, both in HALVES
                ]
            }
        },
        TWO,
    ),
    "known faces": ({"known_face_encodings": V, "known_face_names": FOUR}, FOUR),
    "landmarks": (
        [{"name": n, "bbox": [1.5, 2.5], "kps": [[1.0, 2.0]] * 5, "normed_embedding": v} for n, v in PAIRS],
        FOUR,
    ),
    "wrapped rows": ({"version": 2, "rows": ROWS}, FOUR),
    "pandas split": (FRAME.to_json(orient="split"), FOUR),
    "names under a number": (delimited([range(9), *([*v, n] for n, v in PAIRS)]), FOUR),
    "one or several by name": (saved(np.savez, ann=X[:2], bob=X[2], cy=X[3]), ["ann", "ann", "bob", "cy"]),
    "colon and commas": (lines("{}:{}\n", ","), FOUR),
    "colon below remarks": ("# a\n" * 5 + lines("{}:{}\n", ","), FOUR),
    "numbered labels below MATLAB's columns": (saved(savemat, {"X": X.T, "labels": [1, 2, 3, 4]}), [*"1234"]),
    "colon and spaces": (lines("{}: {}\n", " "), FOUR),
    "space and commas": (lines("{} {}\n", ","), FOUR),
    "a tensor in a cell": (lines("{},\"tensor([{}], device='cuda:0')\"\n", ", "), FOUR),
    "a time with colons": (lines("{}-10:00:00.5,{}\n", ","), [f"{name}-10:00:00.5" for name in FOUR]),
    "a surname that is also a heading": (dict(zip(["Key", *FOUR[1:]], V, strict=True)), ["Key", *FOUR[1:]]),
    "short header": (delimited([["Name", "Encoding"], *ROWS]), FOUR),
    "title, no header": (delimited([["Faces", *[""] * 8], [""] * 9, *ROWS]), FOUR),
    "arrays in a cell": (
        delimited([["name", "encoding"], *([n, list(np.array(both))] for n, both in HALVES)]),
        TWO,
    ),
    "HDF5 compound": (hdf5({"faces": np.array(PAIRS, [("name", "S3"), ("vector", float, 8)])}), FOUR),
    "HDF5": (hdf5({"faces/embeddings": X, "faces/names": FOUR}), FOUR),
    "workbook": (workbook(notes=[["Made in", 2024]], faces=[[], HEADER, *ROWS], empty=[]), FOUR),
    "numbers as ids in a workbook": (
        workbook(a=[HEADER, *([1001 + i, *v] for i, v in enumerate(V))]),
        ["1001", "1002", "1003", "1004"],
    ),
    "Parquet lists of lists": (parquet(name=["ann", "bob"], embeddings=[V[:2], V[2:]]), TWO),
    "Parquet structs": (parquet(face=[{"name": n, "vector": v} for n, v in PAIRS]), FOUR),
}


@pytest.mark.parametrize("layout", READ)
@pytest.mark.parametrize("required", [True, False])
def test_read(layout, required):
    content, subjects = READ[layout]
    assert read(content, labels_required=required) == (subjects, V)


POINTS = [{"id": i, "payload": {"name": TWO[i]}, "vector": V[i]} for i in range(4)]
ASKED = {
    "class and student": (
        delimited([["Student Name", "Class", "Encoding"], *([n, "10A", v] for n, v in PAIRS)]),
        "'Student Name', 'Class'",
        {"subject_column": "student name"},
        FOUR,
    ),
    "namesakes": (
        delimited([["employee_id", "name", "vector"], *([n, "Lee", v] for n, v in PAIRS)]),
        "'employee_id', 'name'",
        {"subject_column": "employee_id"},
        FOUR,
    ),
    "an unfamiliar id": (
        delimited([["Matrikel", "name", "vector"], *([n, "Lee", v] for n, v in PAIRS)]),
        "'Matrikel', 'name'",
        {"subject_column": "Matrikel"},
        FOUR,
    ),
    "points": ({"points": POINTS}, "'id', 'payload.name'", {"subject_column": "name"}, TWO),
    "one person's numbered faces": (
        {"ann": [{"id": i, "vector": V[i]} for i in range(4)]},
        "'id'",
        {"subjects_from": "keys"},
        ["ann"] * 4,
    ),
    "label under a number": (
        delimited([range(9), *([*v, 7 + i] for i, v in enumerate(V))]),
        "'8'",
        {"subject_column": "8"},
        ["7", "8", "9", "10"],
    ),
    "pandas JSON": (FRAME.to_json(), "either level", {"embeddings_in": "columns"}, FOUR),
    "pandas by index": (FRAME.to_json(orient="index"), "either level", {"subjects_from": "keys"}, FOUR),
    "keys both ways": (pd.DataFrame(X).to_json(), "either level", {"embeddings_in": "columns"}, None),
    "HDF5 groups": (hdf5({f"{n}/embedding": v for n, v in PAIRS}), "ann", {"subjects_from": "keys"}, FOUR),
    "a struct each": (
        saved(savemat, {n: {"feat": v} for n, v in PAIRS}),
        "one name",
        {"subjects_from": "keys"},
        FOUR,
    ),
    "two sheets": (
        workbook(old=[HEADER, *ROWS[:2]], new=[HEADER, *ROWS]),
        "'old', 'new'",
        {"sheet": "new"},
        FOUR,
    ),
}


@pytest.mark.parametrize("layout", ASKED)
def test_asked(layout):
    content, cause, option, subjects = ASKED[layout]
    with pytest.raises(InputFileError, match=f"{cause}.*--{next(iter(option)).replace('_', '-')}"):
        read(content)
    assert read(content, **option) == (subjects, V)


@pytest.mark.parametrize(
    "save", [lambda members: saved(np.savez, **members), json.dumps], ids=["npz", "JSON"]
)
def test_labels_that_index_class_names(save):
    content = save({"embeddings": V, "labels": [1, 1, 0, 0], "class_names": ["bob", "ann"]})
    with pytest.raises(InputFileError, match=r"class_names.*--labels"):
        read(content)
    assert read(content, labels=write("\n".join(TWO), "names.txt")) == (TWO, V)
    assert read(content, subject_column="labels") == (["1", "1", "0", "0"], V)


@pytest.mark.parametrize(
    "save", [json.dumps, lambda rows: "\n".join(map(json.dumps, rows))], ids=["JSON", "lines"]
)
def test_a_key_that_first_appears_late(save):
    records = [{"name": f"p{row}", "embedding": [row + 0.5, 1.5]} for row in range(1500)]
    records[-1] |= {"site": "north", "desk": 7}
    found = read_embeddings(write(save(records)), group_columns="site", attribute_columns="desk")
    assert (found.groups, found.attributes) == ([[]] * 1499 + [["north"]], [{}] * 1499 + [{"desk": "7"}])
    with pytest.raises(InputFileError, match="--group-column names 'sight'"):
        read_embeddings("input", group_columns="sight")


def test_a_colon_before_whole_numbers():
    assert read("ann:81,-3,7,2\nbob:-34,5,1,9\n") == (["ann", "bob"], [[81, -3, 7, 2], [-34, 5, 1, 9]])


def test_probes_need_no_certain_subject():
    assert read({"points": POINTS}, probes=True) == (None, V)


def test_one_record_reads_as_many_would():
    assert read({"people": [{"employee": "ann", "embedding": V[0]}]}) == (["ann"], V[:1])
    for number, (name, vector) in enumerate(PAIRS):
        write(json.dumps({"name": name, "embeddings": [vector]}), f"records/export_{number}.json")
    assert read_embeddings("records").subjects == FOUR


def test_a_key_that_all_files_share_is_not_taken_for_their_subject():
    for name, vector in PAIRS:
        write(json.dumps({"arcface": vector}), f"faces/{name}.json")
    with pytest.raises(InputFileError, match="--subjects-from file"):
        read_embeddings("faces")
    assert read_embeddings("faces", subjects_from="file").subjects == FOUR


def test_one_persons_groups_are_not_dealt_among_their_embeddings():
    record = {"name": "ann", "sites": ["n", "s"], "embeddings": V[:2]}
    assert read_embeddings(write(json.dumps(record)), group_columns="sites").groups == [["n", "s"]] * 2


LOST = {
    "failed first row": (delimited([["name", "embedding"], ["eve", "failed"], *PAIRS]), "row 2"),
    "no faces": ([{"name": "ann", "embeddings": V}, {"name": "eve", "embeddings": []}], "row 5"),
    "bad value by name": ({"eve": ["n/a", *V[0][1:]], "ann": V[1]}, "received 'n/a'"),
    "empty last column": (delimited([["", *range(9)], *([*row, ""] for row in ROWS)]), "column '8'"),
    "double-spaced rows": (delimited([["eve", *[""] * 8], *ROWS]).replace("\n", "\n\n"), "row 1"),
}


@pytest.mark.parametrize("layout", LOST)
def test_nobody_is_dropped_in_silence(layout):
    content, message = LOST[layout]
    with pytest.raises(InputFileError, match=message):
        read(content, labels_required=True)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([["1.15757E+18", *vector] for vector in V], "rounded"),
        ([[f"11575712345678{i}0000", *V[i]] for i in range(4)], "rounded"),
        ([[name, *V[0]] for name in FOUR], "same embedding"),
        ([[f"p{i}", *(X[0] + (i if i < 2000 else 0))] for i in range(5000)], "same embedding"),
    ],
    ids=["exponent", "zeros", "all the same", "the same from the middle on"],
)
def test_broken_export(rows, message):
    content = delimited([HEADER, *rows])
    with pytest.raises(InputFileError, match=f"{message}.*--skip-export-checks"):
        read(content)
    assert read(content, skip_export_checks=True)[0] == [row[0] for row in rows]


def test_a_few_duplicates_are_ordinary():
    rows = [*ROWS, ["ann again", *V[0]], *[ROWS[1]] * 9]
    assert read(delimited(rows))[0] == [row[0] for row in rows]


def sqlite_file():
    database = sqlite3.connect(":memory:")
    database.execute("create table faces (name, embedding)")
    return database.serialize()


NAMED = {
    "SQLite.*sqlite3 -csv": sqlite_file(),
    "safetensors.*load_file": struct.pack("<Q", 2) + b"{}",
    "Kaldi.*kaldiio": b"ann \0BFV \4" + X.tobytes(),
    "SQL dump.*copy": "--\n-- PostgreSQL database dump\n--\n",
    "psql displays.*copy": " name | embedding\n------+----\n" + lines(" {} | [{}]\n", ","),
    "printed Python.*savez": repr([[name, np.array(vector)] for name, vector in PAIRS]),
    "compressed; unpack": gzip.compress(b"a,1,2"),
    "row 2.*DeepFace": delimited(
        [["name", "embedding"], *([n, [{"embedding": v, "x": 1, "y": 2}]] for n, v in PAIRS)]
    ),
    "row 2.*base64": delimited([["name", "encoding"], ["ann", base64.b64encode(X[0]).decode()]]),
    "row 1, .*not valid JSON": "// faces\n" + json.dumps({"subject": "ann", "embedding": V[0]}),
    "no rows": "name,encoding\n",
}


@pytest.mark.parametrize("message", NAMED)
def test_what_is_not_read_is_named(message):
    with pytest.raises(InputFileError, match=message):
        read(NAMED[message])


def test_a_format_with_no_signature_is_named_by_its_extension():
    with pytest.raises(InputFileError, match="Kaldi"):
        read_embeddings(write(lines("{}  [ {} ]\n", " "), "voices.ark"))


def test_a_first_line_that_may_be_a_surname():
    file = write("Key\nSmith\nJones\n", "leavers.txt")
    with pytest.raises(InputFileError, match="--subject-column 1"):
        read_subjects(file)
    assert read_subjects(file, column="1") == ["Key", "Smith", "Jones"]
    assert read_subjects(file, column="Key") == ["Smith", "Jones"]


def test_an_empty_list_of_subjects():
    assert read_subjects(write("[]")) == []


ROSTER = pd.DataFrame({"name": ["007", "bob"], "site": ["n", "s"], "desk": [12, 14]})


@pytest.mark.parametrize(
    "content",
    [
        "Staff\n\n" + ROSTER.to_csv(sep=";", index=False),
        json.dumps({"staff": ROSTER.to_dict("records")}),
        json.dumps(ROSTER.set_index("name").to_dict("index")),
        ROSTER.to_parquet(),
        saved(ROSTER.to_excel, index=False),
    ],
    ids=["CSV", "JSON", "JSON by name", "Parquet", "workbook"],
)
def test_details_with_no_embeddings(content):
    found = read_embeddings(write(content), details_only=True, group_columns="site", attribute_columns="desk")
    assert (found.subjects, found.groups) == (["007", "bob"], [["n"], ["s"]])
    assert (found.attributes, found.embeddings.shape) == ([{"desk": "12"}, {"desk": "14"}], (2, 0))


def test_npy_with_a_field_for_each_of_512_values():
    values = np.arange(1024).reshape(2, 512) + 0.5
    fields = [("name", "U3"), *((f"feature_{number}", float) for number in range(512))]
    records = np.array([("ann", *values[0]), ("bob", *values[1])], fields)
    assert read(saved(np.save, records)) == (["ann", "bob"], values.tolist())


def test_npy_with_field_names_outside_latin_1():
    records = np.array(PAIRS, [("имя", "U3"), ("лицо", float, 8)])
    assert read(saved(np.lib.format.write_array, records, (3, 0)), subject_column="имя") == (FOUR, V)


def run_python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.strip()


def test_parquet_dataset_without_pandas():
    unused = {
        "tags": pa.array([[("a", 1)]] * 4, pa.map_(pa.string(), pa.int8())),
        "seen": pa.array([10**18 + 1] * 4, pa.timestamp("ns")),
    }
    write(parquet(name=FOUR, embedding=V, **unused), "faces/part-1.parquet")
    schema = pq.read_schema("faces/part-1.parquet")
    pq.write_table(schema.empty_table(), "faces/part-0.parquet")
    pq.write_metadata(schema, "faces/_common_metadata")
    write("raise ImportError", "pandas.py")
    assert run_python("import veildex; print(veildex.read_embeddings('faces').subjects)") == str(FOUR)


def test_a_long_cell_leaves_the_limit_of_csv_alone():
    write(delimited([["name", "embedding"], ["ann", (np.arange(16_000) / 7).tolist()]]))
    script = """if True:
        import csv, veildex
        csv.field_size_limit(1000)
        print(veildex.read_embeddings("input").embeddings.shape, csv.field_size_limit())"""
    assert run_python(script) == "(1, 16000) 1000"


def test_a_series_of_arrays_is_protected_as_the_matrix():
    protector = veildex.Protector(veildex.Key(bytes(32)), dimension=8)
    assert np.array_equal(protector.protect(pd.Series(list(X))).bits, protector.protect(X).bits)
