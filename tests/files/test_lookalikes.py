"""What looks like a value, a field or a signature, and is not."""

import io
import json
import zipfile

import numpy as np
import openpyxl
import pytest

from saving import delimited, saved, write
from veildex.errors import InputFileError, LimitError
from veildex.files import read_embeddings, read_subjects

RAW = np.random.default_rng(6).standard_normal((20, 128)).round(4)
UNIT = (RAW / 11).round(4)
SCORES = np.linspace(0.8, 0.99, 20).round(3)
NAMES = [f"p{row}" for row in range(20)]


def headerless(*columns):
    return write(delimited([name, *row] for name, row in zip(NAMES, np.c_[columns].tolist(), strict=False)))


@pytest.mark.parametrize(
    ("columns", "odd", "span", "values"),
    [
        ((UNIT, SCORES), 130, "2:129", UNIT),
        ((SCORES[:1], UNIT[:1]), 2, "3:130", UNIT[:1]),
        ((RAW, SCORES), 130, "2:129", RAW),
        ((SCORES + 1.7e9, RAW, 100 * SCORES + 0.5), 2, "3:130", RAW),
    ],
    ids=["score last", "score first in one row", "score among larger values", "time and percentage"],
)
def test_an_odd_number_beside_the_values_is_refused(columns, odd, span, values):
    file = headerless(*columns)
    with pytest.raises(InputFileError, match=f"column {odd} .*--embedding-columns"):
        read_embeddings(file)
    assert np.array_equal(read_embeddings(file, embedding_columns=span).embeddings, values)


@pytest.mark.parametrize("width", [128, 129, 130])
@pytest.mark.parametrize("rows", [1, 3, 20])
def test_values_of_an_unusual_width_are_read(width, rows):
    normal = np.random.default_rng(7).standard_normal((rows, width))
    for values in (normal, abs(normal), normal / np.arange(1, width + 1) ** 0.5):
        assert np.array_equal(read_embeddings(headerless(values)).embeddings, values)


@pytest.mark.parametrize("first", ["a.name", "ann.rep", "j.pose", "Box", "ann/emb"])
@pytest.mark.parametrize("form", ["npz", "json"])
def test_a_subject_that_ends_as_a_heading_does(first, form):
    people = {first: RAW[0].tolist(), "bob": RAW[1].tolist()}
    found = read_embeddings(write(saved(np.savez, **people) if form == "npz" else json.dumps(people)))
    assert dict(zip(found.subjects, found.embeddings.tolist(), strict=True)) == people


@pytest.mark.parametrize("subject", ["FEA1207", "ARROW12", "IxMp3Qa", "PGDMP01"])
def test_a_subject_that_starts_as_a_signature_does(subject):
    assert read_embeddings(write(delimited([[subject, *RAW[0]]]))).subjects == [subject]


def small_workbook():
    book = openpyxl.Workbook()
    book.active.append(["ann", *RAW[0]])
    return book


def test_a_workbook_past_the_limit_is_refused_unread():
    stream = io.BytesIO(saved(small_workbook().save))
    with (
        zipfile.ZipFile(stream, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("xl/worksheets/sheet2.xml", "w") as sheet,
    ):
        for _ in range(256):
            sheet.write(b" " * (1 << 20))
    with pytest.raises(LimitError, match=r"256 MiB.*CSV"):
        read_embeddings(write(stream.getvalue()))


@pytest.mark.parametrize("first", ["Box", "Key"])
@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: {"embedding": v}], ids=["list", "record"])
def test_a_surname_that_is_a_heading_above_nested_values(first, wrap):
    people = {first: wrap(RAW[0].tolist()), "bob": wrap(RAW[1].tolist())}
    assert read_embeddings(write(json.dumps(people))).subjects == [first, "bob"]


def test_a_matrix_under_a_surname_is_not_taken_for_boxes():
    with pytest.raises(InputFileError, match="--subjects-from keys"):
        read_embeddings(write(saved(np.savez, Box=RAW[:2], bob=RAW[2:5])))


def test_one_of_two_people_with_no_embedding_is_reported():
    people = {"ann": {"embedding": RAW[0].tolist()}, "bob": {"embedding": None}}
    with pytest.raises(InputFileError, match=r"row 2.*received nothing"):
        read_embeddings(write(json.dumps(people)))


@pytest.mark.parametrize("first", ["jo@example.id", "a.name"])
def test_a_first_subject_that_ends_as_a_heading_does(first):
    assert read_subjects(write(f"{first}\nbob\n")) == [first, "bob"]


def test_a_repeated_header_is_nobody():
    header = ["name", *range(128)]
    found = read_embeddings(write(delimited([header, ["ann", *RAW[0]], header, ["bob", *RAW[1]]])))
    assert (found.subjects, found.embeddings.tolist()) == (["ann", "bob"], RAW[:2].tolist())


def test_a_file_whose_name_ends_as_a_heading_does():
    assert read_embeddings(write(saved(np.save, RAW[0]), "sales.rep.npy")).subjects == ["sales.rep"]


@pytest.mark.parametrize("name", ["people.json", "people.npz"])
def test_a_person_who_is_called_like_a_field_drops_nobody(tmp_path, name):
    people, path = dict(zip(["Ann", "Rep", "Bob"], UNIT.tolist(), strict=False)), tmp_path / name
    path.write_text(json.dumps(people)) if name.endswith("json") else np.savez(path, **people)
    with pytest.raises(InputFileError, match="--subjects-from keys"):
        read_embeddings(path)
    assert read_embeddings(path, subjects_from="keys").subjects == list(people)
    assert np.allclose(read_embeddings(path, embedding_columns=["Rep"]).embeddings, UNIT[1:2])
