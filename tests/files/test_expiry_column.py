import io
import json
import time
from datetime import UTC, date, datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest

import veildex
from support import external
from veildex.files import Batch, parse_moment
from veildex.files.template_lines import write_templates

END_OF_APRIL_3 = datetime(2027, 4, 3, 22, tzinfo=UTC)
HALF_PAST_FIVE = datetime(2027, 4, 3, 15, 30, tzinfo=UTC)
VALUES = [0.5, 0.25, -0.75]


@pytest.fixture(autouse=True)
def in_central_europe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


def expiries(path):
    return veildex.read_embeddings(
        path, expires_column="until", labels_required=True, skip_export_checks=True
    ).expires_at


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        ("2027-04-03", END_OF_APRIL_3),
        (" 20270403 ", END_OF_APRIL_3),
        ("2027-03-28", datetime(2027, 3, 28, 22, tzinfo=UTC)),  # a day of 23 hours
        ("2027-04-03 17:30", HALF_PAST_FIVE),
        ("2027-04-03t15:30:00z", HALF_PAST_FIVE),
        ("2027-04-03T10:30-05:00", HALF_PAST_FIVE),
        ("9999-12-31", datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)),
    ],
)
def test_moments(text, moment):
    assert parse_moment(text) == moment


@pytest.mark.parametrize("text", ["", "46480", "1801011212345", "2027-02-30", "2027-04-03+02:00", "17:30"])
def test_what_is_no_moment(text):
    with pytest.raises(veildex.InvalidInputError, match="expected a moment"):
        parse_moment(text)


def test_csv_names_the_row_of_an_ambiguous_date(tmp_path):
    text = "name,until,e1,e2,e3\nann,2027-04-03,.5,.2,.1\nbob,,.1,.2,.5\n"
    (tmp_path / "a.csv").write_text(text)
    assert expiries("a.csv") == [END_OF_APRIL_3, None]
    assert veildex.read_embeddings("a.csv", subject_column="name").expires_at is None
    (tmp_path / "a.csv").write_text(text + "cy,03/04/2027,.3,.2,.5\n")
    with pytest.raises(veildex.InputFileError, match=r"row 4, column 'until'.*day or the month"):
        expiries("a.csv")


def test_date_cells():
    cells = [date(2027, 4, 3), datetime(2027, 4, 3, 17, 30), None]
    workbook = openpyxl.Workbook()
    for row in [["name", "until", "e1", "e2", "e3"], *([f"s{n}", at, *VALUES] for n, at in enumerate(cells))]:
        workbook.active.append(row)
    workbook.save("a.xlsx")
    assert expiries("a.xlsx") == [END_OF_APRIL_3, HALF_PAST_FIVE, None]

    times = pd.Series(cells[1:], dtype="datetime64[ns]")
    for column, moment in (
        ([cells[0], None], END_OF_APRIL_3),
        (times, HALF_PAST_FIVE),
        (times.dt.tz_localize("Etc/GMT-3"), HALF_PAST_FIVE.replace(hour=14)),
    ):
        pd.DataFrame({"name": ["a", "b"], "until": column, "embedding": [VALUES] * 2}).to_parquet("a.parquet")
        assert expiries("a.parquet") == [moment, None]


def test_a_key_may_come_late_but_must_come(tmp_path):
    records = [{"subject": f"s{row}", "embedding": [row + 0.5, 1.5, 2.5]} for row in range(600)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    with pytest.raises(veildex.InputFileError, match="--expires-column names 'until'"):
        expiries("a.jsonl")
    records[-1] |= {"until": "2027-04-03", "embedding": [VALUES, VALUES]}
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert expiries("a.jsonl") == [None] * 599 + [END_OF_APRIL_3] * 2


def test_files_of_templates_keep_it(tmp_path):
    stream = io.StringIO()
    batch = Batch(np.ones((2, 32), np.uint8), ["a", "b"], expires_at=[None, HALF_PAST_FIVE])
    write_templates(stream, external(), [batch])
    (tmp_path / "a.jsonl").write_text(stream.getvalue())
    [read] = veildex.files.read_batches("a.jsonl")
    assert read.expires_at == [None, HALF_PAST_FIVE]


def test_dates_that_few_subjects_have_are_no_id(tmp_path, random):
    table = pd.DataFrame(random.standard_normal((3, 16))).add_prefix("e")
    table.assign(id=["a7", "a8", "a9"], until=["", "2027-04-03", ""]).to_csv(tmp_path / "r.csv", index=False)
    assert veildex.read_embeddings(tmp_path / "r.csv", labels_required=True).subjects == ["a7", "a8", "a9"]
