"""One set of people, in random layouts with random extra columns, gives those people or a refusal."""

import json
import random
import re

import numpy as np
import pandas as pd

from saving import saved, write
from veildex.errors import InputFileError
from veildex.files import read_embeddings

PEOPLE = ["007", "007", "Åsa", "de la Cruz, M.", "Key", "Key"]
X = np.random.default_rng(4).standard_normal((6, 8)).round(4)
ID_HEADINGS = ["subject", "name", "ID", "label", "employee_id", "Student Name", "Matrikel", "who", "badge"]
EXTRAS = {
    "id": [1, 2, 3, 4, 5, 6],
    "Full Name": ["Lee", "Lee", "Lee", "Kim", "Kim", "Kim"],
    "Class": ["10A"] * 6,
    "Roll No": [11, 11, 12, 13, 14, 14],
    "uuid": [f"f{number}c-9" for number in range(6)],
    "Abteilung": ["Bau", "Bau", "Bau", "IT", "IT", "IT"],
    "camera": ["door"] * 6,
    "path": [f"{number}.jpg" for number in range(6)],
    "taken": [f"2024-01-0{day} 10:00:00.5" for day in range(1, 7)],
    "age": [30, 30, 41, 52, 63, 63],
    "score": [0.9, 0.8, 0.7, 0.6, 0.5, 0.4],
    "bbox": [[1, 2, 3, 4]] * 6,
}


def random_file(rng):
    heading = rng.choice(ID_HEADINGS)
    extras = [name for name in rng.sample(list(EXTRAS), rng.randrange(4)) if name != heading.lower()]
    details = [(heading, PEOPLE), *((name, EXTRAS[name]) for name in extras)]
    rng.shuffle(details)
    details = pd.DataFrame(dict(details))
    column = rng.choice(["embedding", "descriptor", "arcface"])
    listed = details.assign(**{column: X.tolist()})
    wide = pd.concat(
        rng.sample([details, pd.DataFrame(X).add_prefix(rng.choice(["e", "dim_", ""]))], 2), axis=1
    )
    frame, records = rng.choice([listed, wide]), details.to_dict("records")
    rows = list(zip(records, X.tolist(), strict=True))
    wrapper = rng.choice(["data", "people", "export_2024"])
    layouts = [
        lambda: frame.to_csv(sep=rng.choice(",;\t|"), index=rng.random() < 0.5),
        # With no header, nothing can tell a score beside the values from one more value.
        lambda: frame.drop(columns="score", errors="ignore").to_csv(index=False, header=False),
        lambda: ("Faces\r\n\r\n" + wide.to_csv(sep=";", decimal=",", index=False)).encode("utf-16"),
        lambda: frame.to_json(orient=rng.choice(["records", "columns", "split", "index", "table"])),
        lambda: frame.to_json(orient="records", lines=True),
        lambda: json.dumps({wrapper: frame.to_dict("records")}),
        lambda: json.dumps(listed.to_dict("list")),
        lambda: json.dumps({wrapper: [{"payload": record, column: vector} for record, vector in rows]}),
        lambda: json.dumps([record | {"faces": [{column: vector}]} for record, vector in rows]),
        lambda: json.dumps([record | {column: [vector]} for record, vector in rows]),
        lambda: saved(np.savez, **{name: np.array(cells) for name, cells in listed.to_dict("list").items()}),
        lambda: saved(wide.to_excel, index=False),
        frame.to_parquet,
    ]
    return rng.choice(layouts)()


def test_the_people_or_a_refusal():
    files_read = 0
    for seed in range(400):
        try:
            found = read_embeddings(write(random_file(random.Random(seed))), labels_required=True)
        except InputFileError as error:
            assert re.search("--(subject|embedding)", str(error)), f"seed {seed}"
            continue
        assert (found.subjects, found.embeddings.tolist()) == (PEOPLE, X.tolist()), f"seed {seed}"
        files_read += 1
    assert files_read > 150  # Refusing everything would also give no wrong people.
