"""`sync`, on rosters as personnel systems and spreadsheets write them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

IDS = ["007", *(f"s{row:02}" for row in range(1, 20))]
OPTIONS = "--key a.key --group-column site --json"


def changes(result):
    return [(each["change"], each["subject"]) for each in result.records]


def wide(table, faces):
    values = [faces.get(id, np.full(64, np.nan)) for id in table["subject"]]
    return table.join(pd.DataFrame(values, columns=[f"e{number}" for number in range(64)]))


def listed(table, faces):
    return table.assign(embedding=[faces[id].tolist() if id in faces else None for id in table["subject"]])


def as_records(table, faces):
    records = listed(table, faces).to_dict("records")
    Path("r.jsonl").write_text("".join(json.dumps({k: v for k, v in r.items() if v}) + "\n" for r in records))


def beside(table, faces):
    table.to_csv("r.csv", index=False)
    np.savez("r.npz", embeddings=list(faces.values()), subjects=list(faces))


WRITERS = {
    "wide CSV": lambda *roster: wide(*roster).to_csv("r.csv", index=False),
    "European CSV": lambda *roster: wide(*roster).to_csv("r.csv", index=False, sep=";", decimal=","),
    "CSV of lists": lambda *roster: listed(*roster).to_csv("r.csv", index=False, encoding="utf-8-sig"),
    "workbook": lambda *roster: wide(*roster).to_excel("r.xlsx", index=False),
    "wide Parquet": lambda *roster: wide(*roster).to_parquet("r.parquet"),
    "Parquet of lists": lambda *roster: listed(*roster).to_parquet("r.parquet"),
    "JSON Lines": as_records,
    "two files": beside,
}


@pytest.mark.parametrize("step", [1, -1], ids=["joiner last", "joiner first"])
@pytest.mark.parametrize("writer", WRITERS)
def test_rows_without_embeddings_keep_their_templates(run, staff, matches, writer, step):
    probes, subjects = np.load("probes.npy"), [*IDS[2:], "007", "late", "joiner"][::step]
    table = pd.DataFrame({"subject": subjects, "site": ["leeds" if id == "s05" else "" for id in subjects]})
    WRITERS[writer](table, {"007": probes[0], "joiner": probes[2]})
    files = " ".join(map(str, Path().glob("r.*")))
    assert changes(run(f"sync staff {files} {OPTIONS} -y")) == [
        ("added", "joiner"),
        ("removed", "s01"),
        ("replaced", "007"),
        ("updated", "s05"),
        ("missing", "late"),
    ]
    assert matches() == ["007", None, "joiner"]
    again = run(f"sync staff {files} {OPTIONS}")
    assert changes(again) == [("missing", "late")] and "Nothing to change" in again.stderr


def test_a_plain_list_of_numbers_is_a_roster_and_no_embedding(run):
    faces = np.load("faces.npz")["embeddings"]
    np.savez("numbered.npz", embeddings=faces, subjects=[str(1000 + row) for row in range(20)])
    run("enrol staff numbered.npz --key a.key --create --cosine-similarity 0.7")
    Path("ids.txt").write_text("".join(f"{1000 + row}\n" for row in range(19)))
    assert changes(run("sync staff ids.txt -y --json")) == [("removed", "1019")]


def test_it_asks_before_deleting_and_refuses_to_delete_many(each_way, run, staff):
    Path("most.txt").write_text("\n".join(IDS[1:]))
    Path("few.txt").write_text("\n".join(IDS[11:]))
    assert "give --yes" in run("sync staff most.txt", 2).stderr
    assert "needs --max-removed 11" in run("sync staff few.txt --dry-run").stderr
    for confirmation in ("", "-y"):
        assert "would remove 11 of the 20" in run(f"sync staff few.txt {confirmation}", 1).stderr
    assert run("info staff --json").records[0]["subjects"] == 20
    assert len(run("sync staff few.txt --max-removed 11 -y --json").records) == 11


def test_a_column_that_no_file_has_is_an_error(run, staff):
    assert "no file has a column 'site'" in run(f"sync staff faces.npz {OPTIONS} -y", 2).stderr
    assert "would delete" in run("sync staff faces.npz --key a.key --skip-unusable", 2).stderr


def test_a_column_of_dates_means_the_same_in_every_format(run, staff):
    table = pd.DataFrame({"subject": IDS, "until": pd.to_datetime(["2099-04-03"] * 19 + [None])})
    table.to_csv("r.csv", index=False)
    assert len(run("sync staff r.csv --expires-column until --json").records) == 19
    table.to_excel("r.xlsx", index=False)
    for unit in ("us", "ns"):
        table.astype({"until": f"datetime64[{unit}]"}).to_parquet(f"{unit}.parquet")
    for file in ("r.xlsx", "us.parquet", "ns.parquet"):
        assert not run(f"sync staff {file} --expires-column until --json").records
    Path("r.csv").write_text(Path("r.csv").read_text().replace("2099-04-03", "1900-01-01", 1))
    assert "stand-in for no date" in run("sync staff r.csv --expires-column until -y", 2).stderr
